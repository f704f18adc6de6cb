"""Note which tensors each call of a forward pass reads and writes, for the planning of layouts."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from seer.network.operators.calls import TensorMeta, from_recorded


class StoredTensor(NamedTuple):
    storage: int
    meta: TensorMeta


def _stored(recorded: Any) -> list[StoredTensor]:
    found: list[tuple[int, TensorMeta]] = []
    from_recorded(recorded, found)
    return [StoredTensor(*item) for item in found]


@dataclass(eq=False)
class ForwardCall:
    """A call of an operator that launches kernels. Its values are as `OpRecorder` has them."""

    name: str
    args: list[Any]
    results: list[Any]
    region: Hashable = None
    """What the calls of one region of `seer.torch` share. It is None outside any."""
    is_compiled: bool = False
    backward_args: list[Any] = field(default_factory=list)

    @cached_property
    def reads(self) -> list[StoredTensor]:
        return _stored(self.args)

    @cached_property
    def writes(self) -> list[StoredTensor]:
        return _stored(self.results)

    @cached_property
    def kept(self) -> set[int]:
        """The storages that its backward pass reads."""
        return {item.storage for item in _stored(self.backward_args)}


class Dataflow:
    """The forward calls of a step. A `StepOp` refers to one, and so does its gradient."""

    def __init__(self) -> None:
        self._by_node: dict[Hashable, ForwardCall | None] = {}
        self.calls: list[ForwardCall] = []

    def release(self, node: Hashable) -> None:
        """Let a later call take a node. A profiler gives each call the number of the next one."""
        self._by_node.pop(node, None)

    def add(
        self, recorded: Sequence[Any], node: Hashable, is_backward: bool, launches: bool = True
    ) -> ForwardCall | None:
        """Return the forward call that an operator is, or whose gradient it computes.

        `node` is the autograd node that it runs in, or else the newest one.
        """
        name, args, keywords, results = recorded
        if is_backward:
            if call := self._by_node.get(node):
                call.backward_args.append(args)
            return call
        call = ForwardCall(name.partition(".")[0], [*args, *keywords.values()], results)
        self.calls += [call] * launches
        self._by_node.setdefault(node, call if launches else None)
        return call if launches else None
