"""Call some operators in another way in eager mode, where their channels-last kernels are slow.

Inductor writes its own kernels, so a compiled graph has no need of this.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from seer.core.torch_private import unsafe_view
from seer.torch.calls import Sizes
from seer.torch.layouts.forms import Form
from seer.torch.layouts.graph import Operation, leaves


def _without_depth(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run a 3D batch norm in 2D, since only that has all of PyTorch's channels-last kernels."""
    return unsafe_view(function(x.flatten(2, 3), *args, **kwargs), x.shape)


def _mean_of_positions(sizes: Sizes, x: Tensor) -> Any:
    """The gradient of a mean is contiguous, so with the channels moved it is channels-last."""
    return unsafe_view(x.movedim(1, -1).mean(tuple(range(1, x.dim() - 1))), sizes)


def _averages_positions(operation: Operation) -> bool:
    x, y = operation.args[0].spec, operation.results[0].spec
    rank = len(x.sizes)
    is_mean = operation.name == f"adaptive_avg_pool{rank - 2}d"
    if operation.name == "mean":
        axes = leaves(operation.argument(1, "dim"), int)
        is_mean = sorted(axis % rank for axis in axes) == list(range(2, rank))
    return is_mean and x.dtype == y.dtype and math.prod(y.sizes[2:]) == 1


def substituted(operation: Operation, form: Form) -> Form:
    """Return a form that gives the same results as this one, and is no slower."""
    result = operation.results[0].spec
    if operation.name == "batch_norm" and len(result.sizes) == 5:
        return form._replace(function=functools.partial(_without_depth, form.function))
    may_be_mean = operation.name == "mean" or operation.name.startswith("adaptive_avg_pool")
    if may_be_mean and result.requires_grad and _averages_positions(operation):
        (x,) = form.operands.values()
        if x.order == x.with_innermost(1).order:
            function = functools.partial(_mean_of_positions, result.sizes)
            return Form(function, operation.args[:1], {}, form.operands, None)
    return form
