"""Call PyTorch's own convolution kernels, and tell whether they use cuDNN for a problem."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seer.core.problem import Conv, as_cudnn_runs_it
from seer.core.torch_private import get_cudnn_benchmark, kernel_of, select_conv_backend
from seer.torch import cuda
from seer.torch.calls import (
    DTYPES,
    cudnn_flags,
    parameters_of,
    tensor_layouts,
)

_first_kernel = functools.cache(kernel_of)


def forward_kernel() -> Callable[..., Any]:
    """Return PyTorch's `aten::_convolution`. The first call must come before seer replaces it."""
    return _first_kernel("aten::_convolution", cuda.DISPATCH_KEY)


def backward_kernel() -> Callable[..., Any]:
    return _first_kernel("aten::convolution_backward", cuda.DISPATCH_KEY)


def forward(
    x: Tensor,
    w: Tensor,
    parameters: Sequence[Any],
    bias: Tensor | None = None,
    use_cudnn: bool = True,
) -> Tensor:
    allow_tf32, deterministic = cudnn_flags()
    flags = get_cudnn_benchmark(), deterministic, use_cudnn, allow_tf32
    return forward_kernel()(x, w, bias, *parameters, *flags)  # type: ignore[no-any-return]


def gradient(pass_: str, grad: Tensor, x: Tensor, w: Tensor, parameters: Sequence[Any]) -> Tensor:
    is_wgrad = pass_ == "wgrad"
    results = backward_kernel()(grad, x, w, None, *parameters, (not is_wgrad, is_wgrad, False))
    return results[is_wgrad]  # type: ignore[no-any-return]


def run(problem: Conv, x: Tensor, w: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the result of a problem's pass. The tensor that the pass would write is not read."""
    if problem.pass_ == "fwd":
        return forward(x, w, parameters_of(problem), bias)
    return gradient(problem.pass_, y, x, w, parameters_of(problem))


def add_bias(y: Tensor, bias: Tensor) -> Tensor:
    return y.add_(bias.view(-1, *[1] * (y.dim() - 2)))


def uses_cudnn(problem: Conv, device: int) -> bool:
    """Return whether PyTorch runs a problem in cuDNN, and not in kernels of its own."""
    conv = as_cudnn_runs_it(problem)
    sizes = {name: layout.sizes for name, layout in tensor_layouts(conv).items()}
    parameters = parameters_of(conv)
    # Neither of these goes to the depthwise kernels, which the tensors below would suggest.
    if problem.transposed or problem.layout == "nhwc":
        sizes["w"], parameters = (conv.k, conv.c, *conv.filter_size), parameters._replace(groups=1)
    scalar = torch.empty((), dtype=DTYPES[conv.dtype], device=cuda.device(device))
    x, w = (scalar.expand(sizes[name]) for name in "xw")
    return bool(select_conv_backend(x, w, None, *parameters).name == "Cudnn")
