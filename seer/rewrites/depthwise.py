"""A depthwise layer on the kernels that PyTorch does not use for it.

PyTorch gives its own kernel most depthwise layers in NCHW, and cuDNN all in channels-last. With the
setting `native`, its own kernel runs, on NCHW copies if need be. With `nhwc`, cuDNN runs on
channels-last copies. cuDNN's engines for NCHW need no rewrite. With `direct`, seer's own kernels
run a channels-last layer, and add its bias.
"""

from seer.core.problem import Conv, element_bytes
from seer.cuda.tensors import OPERANDS
from seer.rewrites import direct
from seer.rewrites.programs import CUDNN, DIRECT, DIRECT_WITH_BIAS, NATIVE, ProgramBuilder, Rewrite
from seer.rewrites.sizes import changed


def _settings(conv: Conv) -> list[str]:
    if not 1 < conv.groups == conv.c:
        return []
    # In NCHW, PyTorch prefers cuDNN only in fp16. Just a forward call can be told not to.
    may_be_native = conv.pass_ == "fwd" if conv.dtype == "fp16" else conv.layout == "nhwc"
    others = ["nhwc"] if conv.layout == "nchw" else ["direct"] * direct.applies(conv)
    return ["native"] * may_be_native + others


def _write(builder: ProgramBuilder, setting: str) -> None:
    conv = builder.conv
    if setting == "direct":
        method = DIRECT_WITH_BIAS if builder.with_bias else DIRECT
        own_bytes = direct.schedule(conv).workspace_bytes
        return builder.convolve(conv, builder.x, builder.w, builder.y, method, own_bytes)
    layout, method = ("nchw", NATIVE) if setting == "native" else ("nhwc", CUDNN)
    x, w, y = (builder.padded(it, it.sizes, layout) for it in (builder.x, builder.w, builder.y))
    result = {"x": x, "w": w, "y": y}[OPERANDS[conv.pass_][2]]
    own_bytes = (method == NATIVE) * result.elements * element_bytes(conv)
    builder.convolve(changed(conv, layout=layout), x, w, y, method, own_bytes)


REWRITE = Rewrite("depthwise", "on the other depthwise kernels", _settings, _write)
