"""Decide which operators of a region run channels-last, from their times in both layouts.

Each operator costs what its layout costs, and each tensor that is read in another layout than it
was written in costs one conversion. The cheapest assignment is a minimum cut of that graph.
`seer.torch` applies this rule to measured times. It needs no PyTorch, and takes predicted ones too.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from seer.prediction.gains import MIN_GAIN_US

MIN_GAIN_SHARE = 0.03
"""What a region must gain, as a share of the moved operators' time, since each is timed alone."""
MAX_MEMORY_SHARE = 0.05
"""How much the tensors that are kept in both layouts may add to those that a region keeps."""
PROMISING_SHARE = 0.5
"""A plan counts another engine or a rewrite only if it should take under this share of a time."""

_HOST_WEIGHTS = (0.25, 1.0, 4.0)
"""What a microsecond on the host is worth on the device. Each weight gives one plan to compare."""
_US_PER_DUPLICATE_BYTE = (0.0, 1e-5, math.inf)
"""Rising prices for keeping a tensor twice, of which the first that meets the limit holds."""
_HOST_SLACK = 0.005
"""Host times are only so exact, and channels-last also saves the launches of cuDNN's transposes."""
_MARGIN_SHARE = 0.02
"""An operator counts as this much slower in channels-last, so that noise alone moves none."""


class Cost(NamedTuple):
    """The time of an operator or a conversion, with its backward pass if there is one."""

    device_us: float = 0.0
    host_us: float = 0.0

    @property
    def wall_us(self) -> float:
        return max(self)


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(math.fsum, zip(Cost(), *costs, strict=True)))


class OperatorCosts(NamedTuple):
    default: Cost
    channels_last: Cost | None = None
    """It is None if the operator must see PyTorch's strides."""


class TensorUse(NamedTuple):
    """A tensor, and the operators around it by their indices."""

    writer: int | None
    """It is None for an input of the region."""
    readers: tuple[int, ...]
    """The operators that read it in whichever layout they run in."""
    is_needed_in_default: bool
    """Whether it is also read in PyTorch's layout in any case, as an output of the region is."""
    to_channels_last: Cost
    to_default: Cost | None
    """It is None if the tensor cannot be converted back, as a view cannot."""
    bytes: int = 0
    keepers: tuple[int | None, ...] = ()
    """Who keeps it for the backward pass. None is anyone who keeps it in PyTorch's layout."""


class LayoutPlan(NamedTuple):
    """The operators that run channels-last, and what the region then takes."""

    channels_last: frozenset[int]
    default: Cost
    planned: Cost
    conversions: int = 0
    refusal: str = ""
    """Why the region stays with PyTorch. The other fields then describe the best plan found."""


class _Cut:
    """A minimum cut between the nodes that run channels-last and the others."""

    def __init__(self, gains: Iterable[float]) -> None:
        self._gains = list(gains)
        self._capacities = defaultdict[int, dict[int, float]](dict)

    def add_node(self, gain: float = 0.0) -> int:
        self._gains.append(gain)
        return len(self._gains) - 1

    def add_edge(self, first: int, second: int, cost: float) -> None:
        """Charge `cost` if the first node runs channels-last and the second does not."""
        self._capacities[first][second] = self._capacities[first].get(second, 0.0) + cost
        self._capacities[second].setdefault(first, 0.0)

    def _search(self, start: int, settled: set[int]) -> tuple[int | None, dict[int, int]]:
        """Return the nearest node that loses in channels-last, and each visited one's parent."""
        parents, queue = {start: start}, deque([start])
        while queue:
            if self._gains[node := queue.popleft()] < 0:
                return node, parents
            for other, capacity in self._capacities[node].items():
                if capacity > 0 and other not in parents and other not in settled:
                    parents[other] = node
                    queue.append(other)
        return None, parents

    def solve(self) -> set[int]:
        """Let each gain flow to the losses that it must pay for. What is left over moves nodes."""
        gains, capacities, chosen = self._gains, self._capacities, set[int]()
        for start in range(len(gains)):
            while gains[start] > 0 and start not in chosen:
                end, parents = self._search(start, chosen)
                if end is None:
                    chosen.update(parents)
                    break
                path, node = [], end
                while node != start:
                    path.append((parents[node], node))
                    node = parents[node]
                flow = min(gains[start], -gains[end], *(capacities[a][b] for a, b in path))
                gains[start] -= flow
                gains[end] += flow
                for a, b in path:
                    capacities[a][b] -= flow
                    capacities[b][a] += flow
        return chosen


def _cheapest(
    operators: Sequence[OperatorCosts],
    tensors: Sequence[TensorUse],
    host_weight: float,
    us_per_byte: float,
) -> frozenset[int]:
    def price(cost: Cost | None, margin: float = 0.0) -> float:
        return cost.device_us * (1 + margin) + host_weight * cost.host_us if cost else math.inf

    cut = _Cut(price(item.default) - price(item.channels_last, _MARGIN_SHARE) for item in operators)
    outside = cut.add_node(-math.inf)
    for tensor in tensors:
        writer = outside if tensor.writer is None else tensor.writer
        may_be_kept_twice = tensor.bytes and len(set(tensor.keepers)) > 1
        memory_us = us_per_byte * tensor.bytes if may_be_kept_twice else 0
        # However many operators read the other layout, the tensor is converted once.
        any_reader, all_readers = cut.add_node(), cut.add_node()
        cut.add_edge(any_reader, writer, price(tensor.to_channels_last) + memory_us)
        cut.add_edge(writer, all_readers, price(tensor.to_default) + memory_us)
        for reader in tensor.readers:
            cut.add_edge(reader, any_reader, math.inf)
            cut.add_edge(all_readers, reader, math.inf)
        if tensor.is_needed_in_default:
            cut.add_edge(all_readers, outside, math.inf)
    return frozenset(node for node in cut.solve() if node < len(operators))


def _conversions(
    tensors: Sequence[TensorUse], chosen: frozenset[int]
) -> Iterator[tuple[Cost, int]]:
    """Yield the cost of each conversion, and the bytes that it makes the region keep twice."""
    for tensor in tensors:
        is_last = tensor.writer in chosen
        alike = [(reader in chosen) == is_last for reader in tensor.readers]
        if not all(alike) or (is_last and tensor.is_needed_in_default):
            cost = tensor.to_default if is_last else tensor.to_channels_last
            assert cost is not None
            yield cost, tensor.bytes * (len({keeper in chosen for keeper in tensor.keepers}) > 1)


def plan_layouts(
    operators: Sequence[OperatorCosts],
    tensors: Sequence[TensorUse],
    kept_bytes: int = 0,
    saved_host_us: float = 0.0,
) -> LayoutPlan:
    """Return the fastest plan that gains enough, or else one with a refusal.

    `kept_bytes` is what the region keeps for the backward pass, and `saved_host_us` the host time
    that it saves under any plan. A region may add host time only while the device hides it.
    """
    default = total(item.default for item in operators)
    plans = []
    for host_weight in _HOST_WEIGHTS:
        for us_per_byte in _US_PER_DUPLICATE_BYTE:
            chosen = _cheapest(operators, tensors, host_weight, us_per_byte)
            conversions = list(_conversions(tensors, chosen))
            if sum(size for _, size in conversions) <= MAX_MEMORY_SHARE * kept_bytes:
                break
        costs = [item[index in chosen] or Cost() for index, item in enumerate(operators)]
        costs += [cost for cost, _ in conversions]
        planned = total([*costs, Cost(0, -saved_host_us)])
        refusal = ""
        moved_us = total(operators[index].default for index in chosen).device_us
        needed_us = max(2 * MIN_GAIN_US, MIN_GAIN_SHARE * moved_us)
        if default.device_us - planned.device_us < needed_us:
            refusal = "channels-last gains too little, with its conversions"
        elif planned.wall_us > (1 + _HOST_SLACK) * default.wall_us:
            refusal = "it waits for the host, which channels-last would give more work"
        paid = sum(cost.device_us > 0 for cost, _ in conversions)
        plans.append(LayoutPlan(chosen, default, planned, paid, refusal))
        costs_no_host_time = planned.host_us <= max(planned.device_us, default.host_us)
        if not chosen or (not refusal and costs_no_host_time):
            break
    return min(plans, key=lambda plan: (bool(plan.refusal), sum(plan.planned)))
