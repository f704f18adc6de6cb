"""Give the channels-last form of an operation, if it has one and that differs from PyTorch's.

A tensor is channels-last if the axis that holds its channels is the innermost. That is axis 1 until
a permutation moves it. A form computes the same values from operands of any strides, so a wrong
guess at the strides that a kernel returns costs time only.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seer.core import torch_operators as operators
from seer.core.torch_private import unsafe_view
from seer.torch.calls import Sizes
from seer.torch.layouts.conversions import weight_converter
from seer.torch.layouts.graph import Operation, TensorSpec, Value, leaves, packed_strides
from seer.torch.layouts.norms import own_norm


class Form(NamedTuple):
    """A call that stands in for an operation."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: dict[Value, TensorSpec]
    """Those that it takes channels-last. Any other has PyTorch's strides."""
    axis: int | None
    """The channel axis of its results, or None if they are in PyTorch's order."""
    is_timed: bool = True
    """False if it takes the same time in both layouts."""
    prepare_weight: Callable[[Tensor], Tensor] | None = None
    """This is applied to its second argument."""

    def result(self, value: Value) -> TensorSpec:
        return value.spec if self.axis is None else value.spec.with_innermost(self.axis)


def as_layer(self: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call on a module's behalf: `ownership` takes this frame for one of its methods."""
    return function(*args, **kwargs)


def _in_2d(function: Callable[..., Tensor], sizes: Sizes, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a 1D operator at a height of 1, since PyTorch has no channels-last for three axes."""
    x = [item.unsqueeze(2) for item in x] if isinstance(x, list | tuple) else x.unsqueeze(2)
    return unsafe_view(function(x, *args, **kwargs), sizes)


def _lifted(form: Form, operation: Operation) -> Form:
    sizes = operation.results[0].spec.sizes
    return form._replace(function=functools.partial(_in_2d, form.function, sizes))


def _with_height(value: Any, neutral: int) -> Any:
    return value if isinstance(value, str) else (neutral, *leaves(value))


def _neutral(parameter: str) -> int:
    return 0 if "padding" in parameter else 1


def convolution_parameters(operation: Operation) -> dict[str, Any]:
    """Return the arguments that follow the bias, in their order."""
    names = ["stride", "padding", "dilation", "groups"]
    if "transpose" in operation.name:
        names = ["stride", "padding", "output_padding", "groups", "dilation"]
    return {name: operation.argument(i, name, _neutral(name)) for i, name in enumerate(names, 3)}


def _convolution(operation: Operation, form: Form) -> Form | None:
    if len(operation.args) < 2 or operation.args[0] is operation.args[1]:
        return None
    x, w, y = (value.spec for value in (*operation.args[:2], operation.results[0]))
    if len(w.sizes) != len(x.sizes) or w.strides != packed_strides(w.sizes, range(len(w.sizes))):
        return None
    sizes = (*w.sizes[:2], 1, w.sizes[2]) if len(w.sizes) == 3 else w.sizes
    has_gradient = w.requires_grad and y.requires_grad
    # A copy must not add to what the backward pass keeps, so there it only stands in for a cast.
    is_free = w.dtype != y.dtype if y.requires_grad else max(w.sizes[2:]) > 1
    # If the input's strides fit both layouts, only the weight's can ask for channels-last.
    converts = is_free or 1 not in x.order or max(x.order) == 1
    prepare = weight_converter(sizes, has_gradient, y.dtype if converts else None)
    form = form._replace(prepare_weight=prepare)
    if len(x.sizes) > 3:
        return form
    rest = [
        value if name == "groups" else _with_height(value, _neutral(name))
        for name, value in convolution_parameters(operation).items()
    ]
    function = torch.conv_transpose2d if "transpose" in operation.name else torch.conv2d
    args = (*operation.args[:2], operation.argument(2, "bias"), *rest)
    return _lifted(form._replace(function=function, args=args, kwargs={}), operation)


def _padding_in_1d(operation: Operation, form: Form) -> Form | None:
    if len(pad := operation.argument(1, "pad")) != 2:
        return None
    kwargs = {name: item for name, item in form.kwargs.items() if name != "pad"}
    args = (form.args[0], (*pad, 0, 0), *form.args[2:])
    return _lifted(form._replace(args=args, kwargs=kwargs), operation)


def _concatenation(operation: Operation, form: Form, rank: int) -> Form | None:
    if len(form.operands) < len(operation.operands) or operation.kwargs.keys() - {"dim"}:
        return None
    if rank > 3 or form.axis != 1:
        return form
    axis = operation.argument(1, "dim", 0) % rank
    return _lifted(form._replace(args=(form.args[0], axis + (axis == 2)), kwargs={}), operation)


def _view(operation: Operation, form: Form, axis: int) -> Form | None:
    name, source = operation.name, operation.args[0].spec
    results = [value.spec for value in operation.results]
    form = form._replace(is_timed=False)
    if name in operators.PERMUTATIONS:
        is_channels = [
            (size, stride) == (source.sizes[axis], source.strides[axis])
            for size, stride in zip(results[0].sizes, results[0].strides, strict=True)
        ]
        return form._replace(axis=is_channels.index(True))
    if name in operators.SLICES:
        return form if all(len(item.sizes) == len(source.sizes) for item in results) else None
    sizes = results[0].sizes
    keeps_channels = axis == 1 and len(sizes) > 2 and sizes[:2] == source.sizes[:2]
    if name in operators.RESHAPES and keeps_channels and results[0].dtype == source.dtype:
        return form._replace(function=torch.reshape, args=(form.args[0], sizes), kwargs={})
    return None


def data_operands(operation: Operation) -> list[Value]:
    """Return the operands whose values an operation reads."""
    if not operation.results or operation.name in operators.LIKE_FIRST:
        return []
    return operation.operands[:1] if operation.name in operators.LIKE_SECOND else operation.operands


def _form(operation: Operation, axes: Mapping[Value, int]) -> Form | None:
    name, result = operation.name, operation.results[0].spec
    operands = data_operands(operation)
    is_elementwise = name in operators.POINTWISE or name in operators.CONCATENATIONS
    if not is_elementwise:
        operands = [item for item in operation.args[:1] if isinstance(item, Value)]
    rank = len((result if is_elementwise or not operands else operands[0].spec).sizes)
    operands = [v for v in operands if len(v.spec.sizes) == rank and not v.spec.is_expanded]
    if not operands or not 3 <= rank <= 5 or not result.bytes:
        return None
    axis = next((axes[value] for value in operands if value in axes), 1)
    if name in operators.CONVOLUTIONS | operators.NORMS | operators.RESAMPLING:
        axis = 1
    elif name in operators.OVER_LAST_AXIS:
        axis = rank - 1
    specs = {value: value.spec.with_innermost(axis) for value in operands}
    form = Form(operation.function, operation.args, operation.kwargs, specs, axis)
    if operation.is_view:
        return _view(operation, form, axis)
    if any(value.spec != value.spec.packed() for value in operation.results):
        return None
    if name in operators.CONVOLUTIONS:
        return _convolution(operation, form)
    if name in operators.POINTWISE:
        if operation.kwargs.get("memory_format") or name == "contiguous":
            is_copy = name in ("clone", "contiguous")
            return (
                form._replace(function=torch.clone, args=(operands[0],), kwargs={})
                if is_copy
                else None
            )
        shapes = {value.spec[:2] for value in data_operands(operation) if value.spec.sizes}
        return form._replace(is_timed=shapes != {result[:2]})
    if name in operators.CONCATENATIONS:
        return _concatenation(operation, form, rank)
    if name in operators.REDUCTIONS:
        return form if len(result.sizes) == rank else form._replace(axis=None)
    if name in operators.OVER_LAST_AXIS:
        return form
    if name in operators.NORMS:
        if own := own_norm(operation):
            return form._replace(function=own[0], args=own[1], kwargs={})
        return _lifted(form, operation) if rank == 3 else form
    if name in operators.RESAMPLING and len(operation.results) == 1:
        return form if rank > 3 else _padding_in_1d(operation, form) if name == "pad" else None
    return None


def form_of(operation: Operation, axes: Mapping[Value, int]) -> Form | None:
    """`axes` holds the channel axis of the values for which it is known."""
    if not operation.results or not (form := _form(operation, axes)):
        return None
    pairs = [*form.operands.items(), *((item, form.result(item)) for item in operation.results)]
    is_1d_convolution = form.prepare_weight and len(pairs[0][1].sizes) == 3
    if is_1d_convolution or any(value.spec.order != spec.order for value, spec in pairs):
        return form
    return None
