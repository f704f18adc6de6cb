"""Plan a step's layouts as `seer.torch` would, with predicted times in place of measured ones."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from seer.core.errors import InputError
from seer.core.problem import element_bytes, element_counts
from seer.network import picking, rewriting, wall_time
from seer.network.layout_graph import GraphCall, GraphTensor, RegionGraph
from seer.network.operators.lowering import DeviceOp
from seer.network.step_ops import StepOp
from seer.network.step_predictor import StepPredictor
from seer.network.workloads import Trace
from seer.prediction.layouts import (
    PROMISING_SHARE,
    Cost,
    OperatorCosts,
    TensorUse,
    plan_layouts,
    total,
)

_CONVERSION_HOST_CALLS = 3
"""A conversion allocates and copies, from an `autograd.Function` in training."""

Replacements = dict[int, list[DeviceOp]]
"""What runs in place of some of a step's operations, by their index."""


class StepLayouts(NamedTuple):
    """The plans of all regions of a step."""

    replacements: Replacements
    conversions: Replacements
    """The copies between the layouts, each with the operation that it is listed under."""
    convolutions: int = 0
    """How many calls of convolutions move to channels-last."""
    conversion_host_us: float = 0


def conversion_step(op: DeviceOp, beside: StepOp) -> StepOp:
    return StepOp(
        op, beside.layer, beside.backward, calls=beside.calls, host_calls=_CONVERSION_HOST_CALLS
    )


class _PredictedCosts:
    """The costs of a step's calls in both layouts, with each convolution on seer's pick."""

    def __init__(
        self, predictor: StepPredictor, ops: Sequence[StepOp], graphs: Sequence[RegionGraph]
    ) -> None:
        self._ops = ops
        calls = [call for graph in graphs for call in graph.calls]
        copies = [op for graph in graphs for x in graph.tensors for op in chain(*x.conversions)]
        device_ops = [ops[i].device_op for call in calls for i in call.indices] + copies
        device_ops += [op for call in calls for group in call.moved or () for op in group]
        steps = [StepOp(op, "", False) for op in dict.fromkeys(device_ops)]
        passes = [op for op in steps if op.conv]
        steps = passes + [op for op in steps if not op.conv]
        estimates = predictor.estimate(steps)
        engines = picking.faster_picks(predictor, steps, estimates)
        times_us = picking.times_us(estimates, engines)
        self._device_us = {op.device_op: us for op, us in zip(steps, times_us, strict=True)}
        for i, pick in rewriting.faster_rewrites(predictor, passes, engines).items():
            op = passes[i].device_op
            time_us = estimates[i].time_us * pick.time_scales[op]
            if time_us < PROMISING_SHARE * self._device_us[op]:
                self._device_us[op] = time_us
        self._host_us = wall_time.host_times_us(ops, predictor)
        conversions = [conversion_step(op, steps[0]) for op in copies[:1]]
        self.conversion_host_us = sum(wall_time.host_times_us(conversions, predictor))

    def _device(self, ops: Iterable[DeviceOp]) -> float:
        return sum(map(self._device_us.__getitem__, ops))

    def of_call(self, call: GraphCall) -> OperatorCosts:
        """The host takes as long in both, since cuDNN's transposes make way for other launches."""
        host_us = sum(self._host_us[i] / self._ops[i].calls for i in call.indices)
        default = Cost(self._device(self._ops[i].device_op for i in call.indices), host_us)
        if call.moved is None:
            return OperatorCosts(default)
        return OperatorCosts(default, Cost(sum(map(self._device, call.moved)), host_us))

    def of_copies(self, copies: Sequence[DeviceOp]) -> Cost:
        return total(Cost(self._device_us[op], self.conversion_host_us) for op in copies)


def _kept_bytes(ops: Sequence[StepOp], graph: RegionGraph) -> int:
    """Return about how much a region keeps for its backward pass."""
    passes = (ops[i].conv for call in graph.calls for i in call.indices)
    return sum(
        element_bytes(conv) * sum(element_counts(conv)[::2])
        for conv in passes
        if conv and conv.pass_ == "wgrad"
    )


def _planned(ops: Sequence[StepOp], graph: RegionGraph, costs: _PredictedCosts) -> set[GraphCall]:
    """Return the calls of a region that run channels-last."""
    numbers: dict[GraphCall | None, int] = {call: i for i, call in enumerate(graph.calls)}
    tensors = [
        TensorUse(
            numbers.get(tensor.writer),
            tuple(numbers[reader] for reader in tensor.readers),
            tensor.is_needed_in_default,
            costs.of_copies(tensor.conversions[0]),
            costs.of_copies(tensor.conversions[1]),
            bytes=tensor.meta.bytes * bool(tensor.conversions[0]),
            keepers=tuple(map(numbers.get, tensor.keepers)),
        )
        for tensor in graph.tensors
    ]
    plan = plan_layouts(list(map(costs.of_call, graph.calls)), tensors, _kept_bytes(ops, graph))
    return set() if plan.refusal else {graph.calls[i] for i in plan.channels_last}


def _conversion(
    tensor: GraphTensor, moved: set[GraphCall]
) -> tuple[GraphCall, list[DeviceOp]] | None:
    """Return the moved call for whose sake a tensor is converted, and the copies."""
    there, back = tensor.conversions
    if tensor.writer and tensor.writer in moved:
        is_needed = tensor.is_needed_in_default or not moved.issuperset(tensor.readers)
        return (tensor.writer, back) if is_needed else None
    return next(((reader, there) for reader in tensor.readers if reader in moved), None)


def plan_step(predictor: StepPredictor, step: Trace) -> StepLayouts:
    """Return what `optimize` is expected to move. Under determinism, that is nothing."""
    ops, replacements, conversions, count = step.ops, Replacements(), Replacements(), 0
    try:
        graphs = [] if predictor.deterministic else step.regions
        costs = _PredictedCosts(predictor, ops, graphs)
    except InputError:  # The GPU has no way to run some layer channels-last.
        return StepLayouts({}, {})
    for graph in graphs:
        moved = _planned(ops, graph, costs)
        if not (convolutions := sum(call.call.name == "convolution" for call in moved)):
            continue
        count += convolutions
        for call in moved:
            replacements |= zip(call.indices, call.moved or (), strict=True)
        for call, copies in filter(None, (_conversion(item, moved) for item in graph.tensors)):
            indices = call.indices or next(item.indices for item in graph.calls if item.indices)
            for index, copy in zip((indices[0], indices[-1]), copies, strict=False):
                conversions.setdefault(index, []).append(copy)
    return StepLayouts(replacements, conversions, count, costs.conversion_host_us)
