"""Move tensors into and out of channels-last, so that their gradients come back as they went."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seer.core.torch_private import unsafe_view
from seer.torch.calls import Sizes
from seer.torch.layouts.graph import TensorSpec, packed_strides


def restrided(tensor: Tensor, strides: Sizes) -> Tensor:
    """Return a tensor's values with these strides, as a copy unless it has them."""
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class _Convert(torch.autograd.Function):
    """A plain copy would hand on its gradient in the new layout."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, strides: Sizes, gradient_strides: Sizes) -> Tensor:
        context.strides = gradient_strides
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return restrided(gradient, context.strides), None, None


def _convert(strides: Sizes, gradient_strides: Sizes, tensor: Tensor) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Convert.apply(tensor, strides, gradient_strides)  # type: ignore[no-any-return,no-untyped-call]
    return restrided(tensor, strides)


def _relabel(spec: TensorSpec, tensor: Tensor) -> Tensor:
    """Correct the strides of axes with one position, by which PyTorch chooses layouts too."""
    if tensor.stride() == spec.strides:
        return tensor
    if tensor.is_contiguous() and spec.strides == packed_strides(spec.sizes, range(tensor.dim())):
        return unsafe_view(unsafe_view(tensor, (-1,)), spec.sizes)  # type: ignore[no-any-return]
    return _convert(spec.strides, spec.strides, tensor)


def converter(source: TensorSpec, target: TensorSpec) -> Callable[[Tensor], Tensor]:
    """Return a function whose result has exactly the target's strides, whatever it is given."""
    if source.order == target.order and not source.is_expanded:
        return functools.partial(_relabel, target)
    return functools.partial(_convert, target.strides, source.packed().strides)


def with_gradient_in(strides: Sizes, tensor: Tensor) -> None:
    """Keep the contiguous gradient of a reduction from spreading to the operators before it."""
    if tensor.requires_grad:
        tensor.register_hook(lambda grad: grad if grad is None else restrided(grad, strides))  # type: ignore[no-untyped-call]


def with_contiguous_gradient(tensor: Tensor) -> Tensor:
    """Return a view of a contiguous tensor, whose backward makes the gradient contiguous."""
    return tensor.view(-1).view(tensor.shape)


@functools.lru_cache(maxsize=1024)
def weight_converter(
    sizes: Sizes, has_gradient: bool, dtype: torch.dtype | None
) -> Callable[[Tensor], Tensor]:
    """Return what prepares a contiguous weight for a channels-last convolution, at each call.

    With a `dtype`, the weight is cast and converted in one kernel. Without, the convolution
    converts it, and keeps no copy for the backward pass.
    """
    layout = torch.channels_last if len(sizes) == 4 else torch.channels_last_3d

    def prepare(weight: Tensor) -> Tensor:
        # The backward of these views gives the gradient the parameter's strides, all in C++.
        if has_gradient:
            weight = weight.view(-1).view(sizes)
        elif weight.dim() == 3:
            weight = weight.unsqueeze(2)
        return weight.to(dtype, memory_format=layout) if dtype else weight

    return prepare
