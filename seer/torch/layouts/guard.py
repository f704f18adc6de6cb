"""Check before each replay that all the state which a recording has read is still the same."""

from collections.abc import Iterable, Sequence
from operator import getitem, is_
from typing import Any

from torch import Tensor, nn

from seer.core.torch_operators import CONSTANT_TYPES
from seer.core.torch_private import tensor_guard
from seer.torch.layouts.state import TENSOR_TYPES, Snapshot, any_is_compiled


def _columns(rows: Iterable[tuple[Any, ...]], width: int) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)] or [[]] * width


class Guard:
    """Many snapshots of one module's call, as tables that loops in C can check.

    A parameter or buffer may be replaced by one with the same sizes, strides and flags, and the
    guard keeps none alive. Nor does it hold the module or its `__dict__`, which holds the guard:
    such a cycle would keep a deleted model's memory until the next garbage collection.
    """

    def __init__(self, module: nn.Module, snapshots: Sequence[Snapshot]) -> None:
        members = vars(module)
        items, attributes, sized, tensors = {}, {}, {}, {}
        for snapshot in snapshots:
            items.update({(id(row[0]), row[1]): row for row in snapshot.items})
            attributes.update({(id(row[0]), row[1]): row for row in snapshot.attributes})
            sized.update({id(row[0]): row for row in snapshot.lengths})
            tensors.update({id(tensor): tensor for tensor in snapshot.tensors})
        # A tensor that is also reached in another way, or whose attributes are read, stays fixed.
        read = {id(row[0]) for row in items.values()}
        pinned = {id(row[2]) for row in items.values() if row[0] is members}
        pinned |= {key for snapshot in snapshots for key in snapshot.fixed_tensors}
        pinned |= {key for key, tensor in tensors.items() if id(vars(tensor)) in read}
        own, fixed, self._tied = [], [], []
        slots: dict[int, tuple[Any, Any]] = {}
        for container, key, value in items.values():
            if container is members:
                own.append((key, value))
            elif type(value) not in TENSOR_TYPES or id(value) in pinned:
                fixed.append((container, key, value))
            elif id(value) in slots:
                self._tied.append((container, key, list(slots).index(id(value))))
            else:
                slots[id(value)] = container, key
        self._class, self._length = type(module), len(members)
        self._own, self._items = _columns(own, 2), _columns(fixed, 3)
        self._slots = _columns(slots.values(), 2)
        self._attributes = _columns((row for row in attributes.values() if row[0] is not module), 3)
        self._lengths = _columns((row for row in sized.values() if row[0] is not members), 2)
        uncompiled = {id(item): item for snapshot in snapshots for item in snapshot.uncompiled}
        self._uncompiled = [item for item in uncompiled.values() if item is not members]
        self._held = [tensor for key, tensor in tensors.items() if key not in slots]
        self._check = tensor_guard(self.tensors())

    def tensors(self) -> list[Tensor]:
        """Return the lasting tensors that the call can reach."""
        found: list[Any] = list(map(getitem, *self._slots))
        return found + self._held

    def keeps_replaced_objects(self, module: nn.Module) -> bool:
        """Return whether it may be all that keeps a former layer, tensor or container alive."""
        rows: list[tuple[Any, ...]] = []
        rows += [(getitem, vars(module), *row) for row in zip(*self._own, strict=True)]
        rows += [(getitem, *row) for row in zip(*self._items, strict=True)]
        rows += [(getattr, *row) for row in zip(*self._attributes, strict=True)]
        try:
            return any(
                type(value) not in CONSTANT_TYPES and read(owner, key) is not value
                for read, owner, key, value in rows
            )
        except (LookupError, AttributeError, ValueError):
            return True

    def checked_tensors(self, module: nn.Module) -> list[Tensor] | None:
        """Return `tensors`, or None if anything has changed."""
        members, (containers, keys, values) = vars(module), self._items
        (owners, names, attributes), (sized, lengths) = self._attributes, self._lengths
        try:
            tensors = self.tensors()
            holds = (
                type(module) is self._class
                and len(members) == self._length
                and all(map(is_, map(members.__getitem__, self._own[0]), self._own[1]))
                and list(map(len, sized)) == lengths
                and all(map(is_, map(getitem, containers, keys), values))
                and all(map(is_, map(getattr, owners, names), attributes))
                and not any_is_compiled(self._uncompiled)
                and all(container[key] is tensors[i] for container, key, i in self._tied)
                and self._check(*tensors)
            )
        except (LookupError, AttributeError, ValueError):
            return None
        return tensors if holds else None
