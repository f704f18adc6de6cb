"""A depthwise layer on the kernels that PyTorch does not use for it.

PyTorch gives its own kernel most depthwise layers in NCHW, and cuDNN all in channels-last. With the
setting `native`, its own kernel runs, on NCHW copies if need be. With `nhwc`, cuDNN runs on
channels-last copies. cuDNN's engines for NCHW need no rewrite.
"""

from seer.core.problem import Conv, element_bytes
from seer.cuda.tensors import OPERANDS
from seer.rewrites.programs import CUDNN, NATIVE, ProgramBuilder, Rewrite, changed


def _settings(conv: Conv) -> list[str]:
    if not 1 < conv.groups == conv.c:
        return []
    # In NCHW, PyTorch prefers cuDNN only in fp16. Just a forward call can be told not to.
    may_be_native = conv.pass_ == "fwd" if conv.dtype == "fp16" else conv.layout == "nhwc"
    return ["native"] * may_be_native + ["nhwc"] * (conv.layout == "nchw")


def _write(builder: ProgramBuilder, setting: str) -> None:
    conv = builder.conv
    layout, method = ("nchw", NATIVE) if setting == "native" else ("nhwc", CUDNN)
    x, w, y = (builder.padded(it, it.sizes, layout) for it in (builder.x, builder.w, builder.y))
    result = {"x": x, "w": w, "y": y}[OPERANDS[conv.pass_][2]]
    own_bytes = (method == NATIVE) * result.elements * element_bytes(conv)
    builder.convolve(changed(conv, layout=layout), x, w, y, method, own_bytes)


REWRITE = Rewrite("depthwise", "on the other depthwise kernels", _settings, _write)
