"""Name the PyTorch functions that a region of `seer.torch.layouts` may hold, and no others.

Each of them returns tensors whose sizes follow from its arguments' sizes, and has no effect but on
its first argument, a norm's running statistics and the random state. In-place forms count too.
"""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seer.core.torch_private import TORCH_FUNCTION_MODULES

CONV_LAYERS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
LAYERS_WITH_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
"""In inference these take another path, with other results, if they find a torch function mode."""
CONSTANT_TYPES = frozenset(
    {
        *(type(None), type(Ellipsis), bool, int, float, complex, str, bytes, range),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    }
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
CASTS = _names("to float half bfloat16 double type type_as contiguous")
"""These return their argument if it is already as asked."""
POINTWISE = CASTS | _names(
    """add sub rsub mul div truediv true_divide neg abs pow square sqrt rsqrt reciprocal exp expm1
    log log1p sin cos erf tanh sigmoid clamp clamp_min clamp_max clip minimum maximum addcmul
    addcdiv lerp clone relu relu6 leaky_relu prelu elu selu celu gelu silu mish softplus softsign
    hardtanh hardswish hardsigmoid logsigmoid"""
)
NORMS = _names("batch_norm group_norm instance_norm")
RESAMPLING = _names(
    """max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool2d interpolate pixel_shuffle pixel_unshuffle pad glu"""
)
REDUCTIONS = _names("mean sum var std norm vector_norm linalg_vector_norm normalize")
CONCATENATIONS = _names("cat concat concatenate")
OVER_LAST_AXIS = _names("layer_norm rms_norm linear")
SLICES = _names("getitem narrow split chunk")
PERMUTATIONS = _names("permute transpose")
RESHAPES = _names("view reshape flatten")
"""The functions up to here can run channels-last. Those below always see PyTorch's strides."""

DROPOUTS = _names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
LIKE_FIRST = _names("new_empty new_zeros new_ones new_full")
LIKE_SECOND = _names("expand_as view_as reshape_as type_as to")
"""These read no more than the sizes, dtype and device of their first or second argument."""
SETTERS = _names("setitem set_requires_grad")
"""These write into their first argument, and return nothing."""
_TAKE_INTEGERS = _names(
    """embedding gather index_select masked_fill where eq ne lt le gt ge and or invert logical_not
    logical_and logical_or floor_divide floordiv remainder mod stack meshgrid long int bool copy
    cumsum detach scaled_dot_product_attention"""
)
_FIRST_IS_ONLY_TENSOR = _names(
    """unsqueeze squeeze expand repeat tile repeat_interleave unflatten unbind unfold fold movedim
    t T mT data roll flip select as_strided softmax log_softmax amax amin argmax var_mean floor ceil
    round sign tril triu max_pool1d avg_pool1d adaptive_avg_pool1d local_response_norm
    channel_shuffle zeros_like ones_like empty_like full_like rand_like randn_like bernoulli
    uniform normal zero fill requires_grad"""
)
_FACTORIES = _names("zeros ones empty full arange linspace eye rand randn tensor")
_OTHERS = _names("matmul mm bmm addmm baddbmm einsum outer max min grid_sample weight_norm")
_SHAPED_BY_ARGUMENTS = (
    (RESAMPLING | SLICES | PERMUTATIONS | RESHAPES) | LIKE_FIRST | _FIRST_IS_ONLY_TENSOR
)
_ANY_TENSORS = POINTWISE | CONCATENATIONS | LIKE_SECOND | _TAKE_INTEGERS
_FLOAT_TENSORS = CONVOLUTIONS | NORMS | REDUCTIONS | OVER_LAST_AXIS | DROPOUTS | SETTERS | _OTHERS
_KNOWN = _SHAPED_BY_ARGUMENTS | _ANY_TENSORS | _FLOAT_TENSORS | _FACTORIES

QUERIES = _names(
    """shape size dim ndim ndimension numel nelement len dtype device layout is_cuda is_cpu is_meta
    is_sparse is_nested is_quantized is_floating_point is_complex element_size get_device
    requires_grad stride is_contiguous"""
)
"""These return what a region's guard holds constant, so a replay does without them."""

_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def is_pytorchs(function: Any) -> bool:
    """Return whether a built-in function or method is one of PyTorch's own."""
    owner = getattr(function, "__objclass__", function)
    return (getattr(owner, "__module__", None) or "").partition(".")[0] == "torch"


def name_of(function: Any) -> str:
    """Return a function's name without underscores, in-place or reflected forms as the plain one.

    The name is empty if the function is not PyTorch's own, since a custom one may have any name.
    """
    name: str = getattr(function, "__name__", "")
    if isinstance(function, types.MethodWrapperType) and is_pytorchs(function.__self__):
        return ("set_" if name == "__set__" else "") + getattr(function.__self__, "__name__", "")
    is_built_in = isinstance(function, _BUILT_IN) and is_pytorchs(function)
    if not is_built_in and getattr(function, "__module__", "") not in TORCH_FUNCTION_MODULES:
        return ""
    plain = name.strip("_")
    is_variant = name.startswith("__") and plain[0] in "ir" and plain not in _KNOWN
    return plain[1:] if is_variant and plain[1:] in _KNOWN else plain


def is_known(name: str) -> bool:
    return name in _KNOWN


def is_replayable(name: str, args: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    """Return whether a call's result has sizes that do not depend on any tensor's values.

    Among its `tensors`, an integer one may be a size or a mask, and any a bound of `arange`.
    """
    if name in _FACTORIES:
        return not tensors
    if name == "getitem" and len(tensors) == 2 and tensors[1] is args[1]:
        return bool(tensors[1].dtype == torch.int64 and tensors[1].dim())
    if name in _SHAPED_BY_ARGUMENTS | DROPOUTS:  # At a rate of 0, a dropout returns its argument.
        return len(tensors) == 1
    if name in _ANY_TENSORS:
        return name != "where" or len(args) == 3
    return name in _FLOAT_TENSORS and all(item.is_floating_point() for item in tensors)
