"""The operators and tensors of a recorded call, and the orders in which tensors can be stored."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seer.core import torch_operators as operators
from seer.torch.calls import Sizes

Order = tuple[int, ...]
"""The axes of a tensor that have more than one position, from the outermost to the innermost."""


def order_of(sizes: Sequence[int], strides: Sequence[int]) -> Order:
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    return tuple(sorted(axes, key=lambda axis: -strides[axis]))


def packed_strides(sizes: Sequence[int], axes: Sequence[int]) -> Sizes:
    """Return the strides without gaps for all of a tensor's axes, given from the outermost."""
    strides, stride = [0] * len(sizes), 1
    for axis in reversed(axes):
        strides[axis], stride = stride, stride * max(sizes[axis], 1)
    return tuple(strides)


class TensorSpec(NamedTuple):
    """All that a recording knows of a tensor."""

    sizes: Sizes
    strides: Sizes
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        sizes = tuple(tensor.shape)
        return cls(sizes, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)

    @property
    def order(self) -> Order:
        return order_of(self.sizes, self.strides)

    @property
    def bytes(self) -> int:
        return torch.Size(self.sizes).numel() * self.dtype.itemsize

    @property
    def is_expanded(self) -> bool:
        return any(not self.strides[axis] for axis in self.order)

    @property
    def is_permuted(self) -> bool:
        axes = [axis for axis in self.order if self.strides[axis]]
        return axes != sorted(axes)

    def packed(self) -> "TensorSpec":
        """Return the tensor in the same order, without gaps or repeats."""
        axes = sorted(range(len(self.sizes)), key=lambda axis: -self.strides[axis])
        strides = packed_strides(self.sizes, range(len(axes)) if self.is_expanded else axes)
        is_packed = all(strides[axis] == self.strides[axis] for axis in self.order)
        return self if is_packed else self._replace(strides=strides)

    def with_innermost(self, axis: int) -> "TensorSpec":
        """Return the tensor as channels-last, if `axis` holds its channels."""
        axes = [*(other for other in range(len(self.sizes)) if other != axis), axis]
        return self._replace(strides=packed_strides(self.sizes, axes))


@dataclass(eq=False)
class Value:
    """A tensor between two writes into it. An operator that works in place makes a new value."""

    spec: TensorSpec
    storage: object = field(default_factory=object)
    """The same object for all values that share memory."""
    is_kept_by_writer: bool = False
    """Whether the operator that made it keeps it for the backward pass."""


@dataclass(eq=False)
class Operation:
    """One call of a PyTorch function, with values in place of its tensors."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    """A value, or a sequence of them. After a write, it is the first argument's new value."""
    module: weakref.ref[nn.Module] | None = None
    """The innermost module that was running."""
    writes: bool = False
    is_view: bool = False

    def __post_init__(self) -> None:
        self.operands = list(dict.fromkeys(leaves((self.args, self.kwargs), Value)))
        self.results = list(leaves(self.result, Value))

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)


def changes_nothing(operation: Operation) -> bool:
    """Return whether a call that returned its first argument has left it as it was."""
    if operation.name in operators.DROPOUTS:
        is_training = operation.argument(2, "training", operation.kwargs.get("train", True))
        return not (is_training and operation.argument(1, "p", 0.5))
    return operation.name in operators.CASTS or operation.name == "flatten"


class ListChange(NamedTuple):
    """What a list among a call's arguments holds from one of its operations on."""

    operation_index: int
    list_index: int
    items: list[Any]


class Graph(NamedTuple):
    """The operations of one call of a module."""

    operations: Sequence[Operation]
    inputs: Sequence[Value]
    constants: dict[Value, int]
    """The parameters, buffers and other lasting tensors, by their place among the guard's."""
    result: Any
    lists: Sequence[list[Any]]
    """What each list among the arguments holds after the call."""
    module_calls: int
    list_changes: Sequence[ListChange] = ()

    @property
    def outputs(self) -> list[Value]:
        return list(leaves((self.result, self.lists), Value))

    @property
    def differentiable_outputs(self) -> set[Value]:
        """The caller may ask for their gradients, so their readers must read the returned copy."""
        return {value for value in self.outputs if value.spec.requires_grad}

    @property
    def exposed_inputs(self) -> set[Value]:
        """The inputs to which a replay could hand a gradient in another order than PyTorch does.

        A conversion gives a gradient its tensor's order. PyTorch's own gradient of a permuted
        tensor has that order or the default one, depending on the operators.
        """
        values = {value for item in self.operations for value in (*item.operands, *item.results)}
        if not self.differentiable_outputs or not any(
            value.spec.is_permuted or (value.spec.is_expanded and value in self.inputs)
            for value in values
        ):
            return set()
        return {
            item for item in self.inputs if item.spec.requires_grad and len(item.spec.order) > 1
        }


def _is_plain_dataclass(cls: type) -> bool:
    if cls is Value or not is_dataclass(cls):
        return False
    bases = [base for base in cls.__mro__ if base.__module__ in ("builtins", "collections")]
    is_plain = bases in ([object], [OrderedDict, dict, object]) and not issubclass(cls, nn.Module)
    return is_plain and not hasattr(cls, "__slots__")


def children(value: Any) -> Sequence[Any] | None:
    """Return the items of a container that `mapped` can rebuild, or None for anything else."""
    cls: type = type(value)
    if cls in (tuple, list) or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        return value  # type: ignore[no-any-return]
    if cls in (dict, OrderedDict):
        return list(value.values())
    if _is_plain_dataclass(cls):
        return [*(OrderedDict.values(value) if isinstance(value, OrderedDict) else ()), vars(value)]
    return (value.start, value.stop, value.step) if cls is slice else None


def rebuilt(container: Any, items: Sequence[Any]) -> Any:
    cls = type(container)
    if cls in (dict, OrderedDict):
        return cls(zip(container, items, strict=True))
    if cls is slice:
        return slice(*items)
    if isinstance(container, tuple | list):
        return getattr(cls, "_make", cls)(items)
    # A dataclass, which may also be an ordered dict. Its own code ran when it was recorded.
    copy = (OrderedDict if isinstance(container, OrderedDict) else object).__new__(cls)
    for key, item in zip(container if items[:-1] else (), items[:-1], strict=True):
        OrderedDict.__setitem__(copy, key, item)
    vars(copy).update(items[-1])
    return copy


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to everything in nested containers."""
    if (items := children(value)) is None:
        return function(value)
    return rebuilt(value, [mapped(function, item) for item in items])


def leaves(value: Any, cls: type = object) -> Iterator[Any]:
    """Yield the instances of a class in nested containers."""
    if (items := children(value)) is not None:
        for item in items:
            yield from leaves(item, cls)
    elif isinstance(value, cls):
        yield value
