"""Pick engines for a step's convolutions: those that clearly gain, or that fit a limit."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seer.core.errors import InputError
from seer.core.problem import Conv, tensor_bytes
from seer.core.units import format_bytes
from seer.network.operators.default_engines import DefaultEngine, cudnn_problem, rank_candidates
from seer.network.operators.lowering import DEPTHWISE
from seer.network.step_ops import StepOp
from seer.network.step_predictor import OpEstimate, StepPredictor
from seer.network.wall_time import Z_90
from seer.prediction.errata import reason_against
from seer.prediction.estimates import Estimate
from seer.prediction.features import feature_matrix
from seer.prediction.gains import MIN_GAIN_US, gain_after_margin_us
from seer.prediction.ranking import Constraints, estimate_candidates
from seer.prediction.rewrites import bias_us

_ALL_CANDIDATES = 1000
"""A `top` that is large enough to rank every candidate."""
_MAX_STATES = 2000

_Pass = tuple[Conv, Estimate]
"""A problem, and the estimate of its default engine."""


class WorkspaceLimits(NamedTuple):
    """The limits on the workspace of seer's picks, in bytes."""

    layer: float | None = None
    """The limit for each pass of a layer."""
    total: float | None = None
    """The limit for all passes together, as if each of them kept a workspace of its own."""


def default_estimate(op: StepOp, estimate: OpEstimate) -> Estimate:
    """Return the time of PyTorch's pass in isolation, from the measured time if there is one."""
    if not estimate.default:  # It runs a kernel of PyTorch's own.
        time_us, spread = op.measured_us or estimate.time_us, 1 + Z_90 * estimate.relative_error
        return Estimate(time_us, time_us / spread, time_us * spread, "", None, 0, True, 0, 1)
    if op.measured_us is None:
        return estimate.default.estimate
    time_us = op.measured_us / estimate.in_step_factor
    return estimate.default.estimate._replace(
        time_us=time_us, low_us=0.95 * time_us, high_us=1.05 * time_us
    )


def adds_its_bias(op: StepOp) -> bool:
    """Return whether PyTorch's own kernel adds a bias, which an engine leaves to another kernel."""
    has_bias = op.forward_call is not None and len(op.forward_call.reads) > 2
    return has_bias and op.device_op.call.name == f"{DEPTHWISE}_fwd"


def _plus(estimate: Estimate, extra_us: float) -> Estimate:
    return estimate._replace(
        time_us=estimate.time_us + extra_us,
        low_us=estimate.low_us + extra_us,
        high_us=estimate.high_us + extra_us,
    )


def times_us(estimates: Sequence[OpEstimate], picks: Mapping[int, Estimate]) -> list[float]:
    """Return the time of one call of each operation in a step, on its pick if it has one."""
    return [
        picks[i].time_us * estimate.in_step_factor if i in picks else estimate.time_us
        for i, estimate in enumerate(estimates)
    ]


def with_defaults(
    estimates: Sequence[OpEstimate], picks: Mapping[int, Estimate]
) -> list[OpEstimate]:
    """Return the estimates of a step in which PyTorch itself takes other engines."""
    replaced = list(estimates)
    for i, pick in picks.items():
        default = DefaultEngine(pick, probability=0, extrapolated=pick.unfamiliar)
        time_us = pick.time_us * estimates[i].in_step_factor
        replaced[i] = estimates[i]._replace(time_us=time_us, default=default)
    return replaced


def faster_picks(
    predictor: StepPredictor,
    ops: Sequence[StepOp],
    estimates: Sequence[OpEstimate],
    count_host: bool = True,
) -> dict[int, Estimate]:
    """Return the engines that beat the default by the error margin, by their operation's index.

    With `count_host`, a pass's gain must also exceed the host overhead of `seer.torch`, so that
    these are the picks that `optimize` is expected to take. `optimize` also weighs each engine's
    kernel launches (`shortlist.host_gain_us`). That is left out here, since a report is of device
    time.
    """
    model = predictor.model
    passes: dict[int, _Pass] = {}
    biases_us = {}
    for i, (op, estimate) in enumerate(zip(ops, estimates, strict=True)):
        conv, default = op.conv, estimate.default
        is_known = not default or default.probability or op.measured_us is not None
        if model.engines and conv and is_known and not (default and default.extrapolated):
            biases_us[i] = bias_us(conv, model.peak_rates) if adds_its_bias(op) else 0
            passes[i] = conv, _plus(default_estimate(op, estimate), -biases_us[i])

    def gains(default: Estimate, engine: Estimate) -> bool:
        # Only `seer.torch` can put an engine in place of PyTorch's own kernel, which has no name.
        least_gain_us = MIN_GAIN_US * (count_host or not default.candidate)
        return gain_after_margin_us(default, engine) > least_gain_us

    def may_gain(conv: Conv, default: Estimate) -> bool:
        dtype = cudnn_problem(conv, model).dtype
        floor_us = model.peak_rates.roofline_us(dtype, conv.flops, tensor_bytes(conv))
        return gains(default, default._replace(time_us=floor_us, high_us=floor_us))

    # Ranking engines takes most of a prediction's time, so a roofline rules passes out first.
    to_rank = [item for item in dict.fromkeys(passes.values()) if may_gain(*item)]
    rankings = rank_candidates(model, [conv for conv, _ in to_rank], predictor.deterministic)
    best = {
        (conv, default): next((e for e in ranking.estimates if gains(default, e)), None)
        for (conv, default), ranking in zip(to_rank, rankings, strict=True)
        if not ranking.extrapolated
    }
    return {i: _plus(pick, biases_us[i]) for i, item in passes.items() if (pick := best.get(item))}


def _pareto_front(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Return the candidates that beat all those with less workspace, the smallest first."""
    front: list[Estimate] = []
    for item in sorted(estimates, key=lambda item: (item.workspace_bytes, item.time_us)):
        if not front or item.time_us < front[-1].time_us:
            front.append(item)
    return front


def fastest_within(groups: Sequence[Sequence[tuple[int, float]]], max_bytes: float) -> list[int]:
    """Solve a multiple-choice knapsack: choose one (bytes, time) of each group, for the least time.

    Returns the index of each choice. The groups' first entries must fit together. The result is
    exact while there are at most 2,000 Pareto-optimal partial solutions. Beyond that, it keeps
    that many, evenly spaced in time.
    """
    sizes, times = np.zeros(1, dtype=np.int64), np.zeros(1)
    spare_bytes = max_bytes - sum(group[0][0] for group in groups)
    backpointers = []
    for group in groups:
        extra_bytes = np.array([size - group[0][0] for size, _ in group], dtype=np.int64)
        sizes = np.add.outer(sizes, extra_bytes).ravel()
        times = np.add.outer(times, [time for _, time in group]).ravel()
        kept = np.lexsort((times, sizes))
        kept = kept[sizes[kept] <= spare_bytes]
        kept = kept[np.diff(np.minimum.accumulate(times[kept]), prepend=np.inf) < 0]
        if len(kept) > _MAX_STATES:
            fractions = (times[kept] - times[kept[-1]]) / (times[kept[0]] - times[kept[-1]])
            kept = kept[np.diff(np.ceil(fractions * _MAX_STATES), prepend=np.inf) < 0]
        sizes, times = sizes[kept], times[kept]
        backpointers.append(kept)
    state, chosen = len(sizes) - 1, []
    for group, kept in zip(reversed(groups), reversed(backpointers), strict=True):
        state, index = divmod(int(kept[state]), len(group))
        chosen.append(index)
    return chosen[::-1]


def picks_within_limits(
    predictor: StepPredictor,
    ops: Sequence[StepOp],
    estimates: Sequence[OpEstimate],
    limits: WorkspaceLimits,
) -> dict[int, Estimate]:
    """Return the fastest candidates that meet the limits, by the index of their operation."""
    model = predictor.model
    passes: dict[int, _Pass] = {
        i: (cudnn_problem(op.conv, model), estimate.default.estimate)
        for i, (op, estimate) in enumerate(zip(ops, estimates, strict=True))
        if estimate.default and op.conv
    }
    convs = list(dict.fromkeys(conv for conv, _ in passes.values()))
    query = Constraints("engine" if model.engines else "algo", _ALL_CANDIDATES, math.inf)
    rankings = estimate_candidates(model, query, convs, [()] * len(convs)) if convs else []
    candidates = {
        conv: _pareto_front(ranking.estimates)
        for conv, ranking in zip(convs, rankings, strict=True)
    }
    errata = model.errata()
    max_bytes = min(limit for limit in (*limits, math.inf) if limit is not None)
    fronts = {}
    for i, (conv, default) in passes.items():
        barred = errata.barred(feature_matrix([conv], model.peak_rates)[0].tolist())
        may_keep_default = not candidates[conv] or not reason_against(barred, default.candidate)
        allowed = [*candidates[conv], *[default] * may_keep_default]
        fronts[i] = _pareto_front([e for e in allowed if e.max_workspace_bytes <= max_bytes])
        if not fronts[i]:
            raise InputError(
                f"nothing fits the workspace limit for {ops[i].layer or 'the network'} "
                f"({ops[i].device_op.role}): it needs about "
                f"{format_bytes(min(e.max_workspace_bytes for e in allowed))}"
            )
    if limits.total is None:
        return {i: front[-1] for i, front in fronts.items()}
    # A layer that is called several times has one plan for each problem.
    sharing_a_plan: dict[tuple[str, Conv | None], list[int]] = defaultdict(list)
    for i in passes:
        sharing_a_plan[ops[i].layer, ops[i].conv].append(i)
    groups = [
        [
            (item.workspace_bytes, item.time_us * sum(estimates[i].in_step_factor for i in indices))
            for item in fronts[indices[0]]
        ]
        for indices in sharing_a_plan.values()
    ]
    if (min_bytes := sum(group[0][0] for group in groups)) > limits.total:
        raise InputError(f"the layers need a total workspace of at least {format_bytes(min_bytes)}")
    choices = zip(sharing_a_plan.values(), fastest_within(groups, limits.total), strict=True)
    return {i: fronts[indices[0]][choice] for indices, choice in choices for i in indices}
