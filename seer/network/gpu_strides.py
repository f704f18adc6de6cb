"""Give the results of operators on fake tensors the strides that they have on a GPU.

Strides decide the layout, and so the time, of the operators that follow.
"""

import torch
from torch import Tensor

from seer.network.operators.calls import contiguous_meta
from seer.parsing.shapes.module_runs import CHANNELS_LAST, ObservedOp, layout_of

_ATEN = torch.ops.aten
_ALWAYS_NCHW = (
    _ATEN.reflection_pad2d.default,
    _ATEN.pixel_shuffle.default,
    _ATEN.glu_backward.default,
)
_BINARY = ("add", "sub", "rsub", "mul", "div")
"""These turn a number into a tensor without axes."""


def _restride(tensor: Tensor | None, channels_last: bool) -> None:
    if tensor is not None:
        strides = contiguous_meta("", tensor.shape, channels_last).strides
        if tensor.stride() != strides:  # Any operator on a fake tensor is slow.
            tensor.as_strided_(tensor.shape, strides)


def _is_one_sample_in_channels_last(value: object) -> bool:
    if not isinstance(value, Tensor) or value.dim() not in CHANNELS_LAST or value.shape[0] != 1:
        return False
    layout = CHANNELS_LAST[value.dim()]
    return not value.is_contiguous() and value.is_contiguous(memory_format=layout)


def _batch_stride(op: ObservedOp) -> int:
    """Return the stride of a batch of one, which addresses nothing but still decides the layout.

    Tokens that are reshaped to an image have a short one, and PyTorch takes such an image for NCHW.
    Fake tensors always have the long one.
    """
    x, result = op.args[0], op.result
    if op.function is _ATEN.view.default:
        meta = torch.empty_strided(x.shape, x.stride(), device="meta")
        return meta.view(result.shape).stride(0)
    is_binary = op.function.__name__.partition(".")[0] in _BINARY
    operands = op.args[:2] if is_binary else [item for item in op.args if isinstance(item, Tensor)]
    # Where all operands are alike, the result is plain channels-last. Else it follows the first.
    are_alike = all(_is_one_sample_in_channels_last(y) and y.shape == x.shape for y in operands)
    follows = _is_one_sample_in_channels_last(x) and x.shape == result.shape and not are_alike
    stride: int = (x if follows else result).stride(0)
    return stride


def set_gpu_strides(op: ObservedOp) -> None:
    function, args, result = op.function, op.args, op.result
    if function is _ATEN.convolution_backward.default:
        for gradient in result[:2]:
            _restride(gradient, layout_of(*args[1:3]) == "nhwc")
    elif function is _ATEN.native_batch_norm_backward.default:
        _restride(result[0], args[7] and layout_of(args[1]) == "nhwc")
    elif function in _ALWAYS_NCHW:
        _restride(result, channels_last=False)
    elif _is_one_sample_in_channels_last(result) and (
        function is _ATEN.view.default or torch.Tag.pointwise in function.tags
    ):
        result.as_strided_(result.shape, (_batch_stride(op), *result.stride()[1:]))
