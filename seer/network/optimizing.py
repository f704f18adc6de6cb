"""Predict a step after `seer.torch.optimize`: its layouts, then its engines, then its rewrites."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from seer.network import layout_planning, picking, rewriting, wall_time
from seer.network.step_ops import StepOp
from seer.network.step_predictor import StepPredictor
from seer.network.workloads import Trace
from seer.prediction import rewrites
from seer.prediction.estimates import Estimate


class OptimizedStep(NamedTuple):
    """A step's operations as seer runs them. The lists have an entry for each."""

    ops: Sequence[StepOp]
    origins: Sequence[int]
    """The index of PyTorch's operation that it is listed under."""
    times_us: Sequence[float]
    """The device time of one call."""
    host_us: Sequence[float]
    """The host time of all calls."""
    engines: Mapping[int, Estimate]
    rewrites: Mapping[int, Estimate] = {}
    """A pass is among these or the `engines` if it does not run on PyTorch's default."""
    moved: int = 0
    """How many calls of convolutions move to channels-last."""

    @property
    def wall_us(self) -> float:
        times_us = [op.calls * us for op, us in zip(self.ops, self.times_us, strict=True)]
        return wall_time.wall_us(self.ops, self.host_us, times_us)

    def times_by_origin(self) -> Mapping[int, float]:
        times_us: dict[int, float] = defaultdict(float)
        for origin, time_us in zip(self.origins, self.times_us, strict=True):
            times_us[origin] += time_us
        return times_us

    def picks_by_origin(self) -> dict[int, Estimate]:
        return {self.origins[i]: pick for i, pick in {**self.engines, **self.rewrites}.items()}


_PLANNED: WeakKeyDictionary[StepPredictor, dict[Trace, OptimizedStep]] = WeakKeyDictionary()


def on_engines(
    predictor: StepPredictor, ops: Sequence[StepOp], engines: Mapping[int, Estimate]
) -> OptimizedStep:
    """Return a step in which nothing changes but some passes' engines."""
    times_us = picking.times_us(predictor.estimate(ops), engines)
    host_us = wall_time.host_times_us(ops, predictor)
    return OptimizedStep(ops, range(len(ops)), times_us, host_us, engines)


def optimized(predictor: StepPredictor, step: Trace) -> OptimizedStep:
    """Return a step as `optimize` is expected to run it with its default options.

    A report and its advice both need it, so it is kept for as long as the predictor lives.
    """
    planned = _PLANNED.setdefault(predictor, {})
    if step not in planned:
        planned[step] = _plan(predictor, step)
    return planned[step]


def _plan(predictor: StepPredictor, step: Trace) -> OptimizedStep:
    layouts = layout_planning.plan_step(predictor, step)
    ops, origins, host_us = list[StepOp](), list[int](), list[float]()
    for i, op_host_us in enumerate(wall_time.host_times_us(step.ops, predictor)):
        op = step.ops[i]
        parts = layouts.replacements.get(i)
        new = [op] if parts is None else [op._replace(device_op=part) for part in parts]
        copies = [layout_planning.conversion_step(x, op) for x in layouts.conversions.get(i, ())]
        host_us += [op.calls * layouts.conversion_host_us for _ in copies]
        host_us += [op_host_us / len(new) for _ in new]
        ops += copies + new
        origins += [i] * len(new + copies)
    estimates = predictor.estimate(ops)
    engines = picking.faster_picks(predictor, ops, estimates)
    times_us, rewritten = picking.times_us(estimates, engines), {}
    for i, pick in rewriting.faster_rewrites(predictor, ops, engines).items():
        for j in range(i, i + len(pick.time_scales)):  # A fused bias is the next operation.
            times_us[j] = estimates[j].time_us * pick.time_scales[ops[j].device_op]
        host_us[i] += ops[i].calls * rewrites.host_us(pick.rewrite.program)
        rewritten[i] = pick.rewrite.estimate
        engines.pop(i, None)
    return OptimizedStep(ops, origins, times_us, host_us, engines, rewritten, layouts.convolutions)
