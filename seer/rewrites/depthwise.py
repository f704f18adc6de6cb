"""A depthwise layer on the kernels that PyTorch does not use for it.

PyTorch gives its own kernel most depthwise layers in NCHW, and cuDNN all in channels-last. With the
setting `native`, its own kernel runs, on NCHW copies if need be. With `direct`, seer's own kernels
run a channels-last layer, and add its bias. cuDNN's engines for NCHW need no rewrite.
"""

from seer.core.problem import Conv, element_bytes
from seer.cuda.tensors import OPERANDS
from seer.rewrites import direct
from seer.rewrites.programs import DIRECT, DIRECT_WITH_BIAS, NATIVE, ProgramBuilder, Rewrite
from seer.rewrites.sizes import changed


def _settings(conv: Conv) -> list[str]:
    if not 1 < conv.groups == conv.c:
        return []
    # In NCHW, PyTorch prefers cuDNN only in fp16. Just a forward call can be told not to.
    may_be_native = conv.pass_ == "fwd" if conv.dtype == "fp16" else conv.layout == "nhwc"
    return ["native"] * may_be_native + ["direct"] * direct.applies(conv)


def _write(builder: ProgramBuilder, setting: str) -> None:
    conv = builder.conv
    if setting == "direct":
        method = DIRECT_WITH_BIAS if builder.with_bias else DIRECT
        own_bytes = direct.schedule(conv).workspace_bytes
        return builder.convolve(conv, builder.x, builder.w, builder.y, method, own_bytes)
    x, w, y = (builder.padded(it, it.sizes, "nchw") for it in (builder.x, builder.w, builder.y))
    result = {"x": x, "w": w, "y": y}[OPERANDS[conv.pass_][2]]
    own_bytes = result.elements * element_bytes(conv)
    builder.convolve(changed(conv, layout="nchw"), x, w, y, NATIVE, own_bytes)


REWRITE = Rewrite("depthwise", "on the other depthwise kernels", _settings, _write)
