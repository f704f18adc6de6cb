"""Shortlist the engines that are predicted to beat PyTorch's default."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from seer.core.problem import Conv
from seer.plans.builder import PlanBuilder, PlanConstraints
from seer.plans.tuning import CallTime
from seer.prediction.estimates import Estimate, RankedEstimates
from seer.prediction.gains import gain_after_margin_us
from seer.prediction.model import Model
from seer.prediction.ranking import Constraints, estimate_candidates
from seer.torch.launcher import REPLAY_THRESHOLD_US, launch_overhead_us

_WORKSPACE_SLACK = 1 << 20
"""An engine is still tried if its estimated workspace is at most twice the limit plus this."""

_EXTRAPOLATED = "the problem is outside the range that the model has seen"


class RankedEngine(NamedTuple):
    """An entry of a shortlist."""

    candidate: str
    time_us: float | None
    gain_us: float
    """The gain over PyTorch's default, less the margin for prediction error.

    It is infinite if the default must be avoided at any cost.
    """
    compiled: bool = False
    """Whether it is a plain engine that cuDNN compiles at run time."""


class Shortlist(NamedTuple):
    """The engines that are worth running for one problem, best first."""

    engines: Sequence[RankedEngine] = ()
    reason: str = ""
    """What the summary says if there are none."""
    basis: str | None = None
    """Where the times come from: `predicted`, `dynamic`, `measured` or `saved`.

    It is None if the model has no answer.
    """
    pytorch_us: float | None = None
    is_final: bool = False
    """Whether the rewrites were timed too, with the layer's bias if it has one."""


def host_gain_us(host_us: float, pytorch: CallTime) -> float:
    """Return what an engine gains over PyTorch's default on the host, which may be negative.

    Extra host time always counts. Saved host time counts only where PyTorch's call launches many
    kernels, and takes longer on the host than on the device.
    """
    extra_us = max(0, host_us - pytorch.host_us)
    saved_us = max(0, pytorch.host_us - max(pytorch.device_us, host_us, REPLAY_THRESHOLD_US))
    return saved_us - extra_us


def _predicted_gain_us(default: Estimate, engine: Estimate, replay: bool) -> float:
    """Return the gain on the device, by the rule that `seer network` uses, plus the host's."""
    device_gain_us = (
        0 if engine.candidate == default.candidate else gain_after_margin_us(default, engine)
    )
    pytorch = CallTime(default.time_us, launch_overhead_us(default.launches, replay=False))
    return device_gain_us + host_gain_us(launch_overhead_us(engine.launches, replay), pytorch)


def rank_engines(
    model: Model, convs: Sequence[Conv], constraints: PlanConstraints, replay: bool
) -> list[RankedEstimates]:
    """Rank, for each problem, the engines that probably meet the constraints.

    Only building an engine's plan tells for certain.
    """
    query = Constraints("engine", None, constraints.workspace, constraints.deterministic)
    max_workspace = 2 * constraints.workspace + _WORKSPACE_SLACK

    def cost_us(item: Estimate) -> float:
        host_us = launch_overhead_us(item.launches, replay)
        return item.time_us + max(0, host_us - REPLAY_THRESHOLD_US)

    def usable(ranking: RankedEstimates) -> RankedEstimates:
        kept = [
            item
            for item in ranking.estimates
            if item.workspace_bytes <= max_workspace
            and (constraints.may_compile or not item.compiled)
        ]
        return RankedEstimates(sorted(kept, key=cost_us), ranking.extrapolated)

    return (
        list(map(usable, estimate_candidates(model, query, convs, [()] * len(convs))))
        if convs
        else []
    )


def _beating_default(default: Estimate | None, ranking: RankedEstimates, replay: bool) -> Shortlist:
    if ranking.extrapolated:
        return Shortlist(reason=_EXTRAPOLATED)
    if default is None:
        return Shortlist(reason="the model has no time for the engine that PyTorch takes")
    # The default engine itself gains, if it launches many kernels and seer replays them.
    engines = [
        RankedEngine(item.candidate, item.time_us, gain_us, bool(item.compiled))
        for item in dict.fromkeys([*ranking.estimates, default])
        if item.time_us <= default.time_us
        and (gain_us := _predicted_gain_us(default, item, replay)) > 0
    ]
    return Shortlist(
        engines, "no engine is faster by more than the error margin", "predicted", default.time_us
    )


def _replacing_default(ranking: RankedEstimates) -> Shortlist:
    engines = [RankedEngine(item.candidate, item.time_us, math.inf) for item in ranking.estimates]
    return Shortlist(engines, "no engine fits the workspace limit", "predicted")


def predict_shortlists(
    model: Model, builders: Sequence[PlanBuilder], has_user_limit: bool, replay: bool
) -> list[Shortlist]:
    """Shortlist, for each problem, the engines that beat the first one of cuDNN's heuristic.

    If that engine exceeds a workspace limit that the user set, or PyTorch's call may write past its
    result, every engine within the limit is listed.
    """
    convs = [builder.cudnn_problem for builder in builders]
    default_names = [builder.heuristic_engines(1) for builder in builders]
    rankings = rank_engines(model, convs, builders[0].constraints, replay)
    defaults = [
        next((item for item in ranking.estimates if [item.candidate] == names), None)
        for names, ranking in zip(default_names, rankings, strict=True)
    ]
    if unranked := [i for i, names in enumerate(default_names) if names and not defaults[i]]:
        query = [convs[i] for i in unranked], [default_names[i] for i in unranked]
        for i, named in zip(
            unranked, estimate_candidates(model, Constraints("engine"), *query), strict=True
        ):
            defaults[i] = next(iter([*named.estimates, *named.barred]), None)
    return [
        _replacing_default(ranking)
        if (has_user_limit and any(map(builder.exceeds_limit, names)))
        or (builder.may_overrun and not ranking.extrapolated)
        else _beating_default(default, ranking, replay)
        for builder, names, default, ranking in zip(
            builders, default_names, defaults, rankings, strict=True
        )
    ]


class _InputScale(NamedTuple):
    """The part of a problem that changes from call to call when shapes are dynamic."""

    batch: int
    output_positions: int
    """The spatial positions of the output, over the whole batch."""

    def ratio(self, other: "_InputScale") -> float:
        return max(max(a / b, b / a) for a, b in zip(self, other, strict=True))


class DynamicShapeCache:
    """The shortlists for `dynamic=True`, which are made without querying cuDNN's heuristic.

    One prediction serves a layer's inputs from half its size to twice its size.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._layers: dict[tuple[object, ...], dict[_InputScale, Shortlist]] = {}

    def _slot(self, builder: PlanBuilder) -> tuple[dict[_InputScale, Shortlist], _InputScale]:
        """Return the shortlists of a problem's layer, and the key to use, which may be new."""
        conv = builder.cudnn_problem
        layer = (
            *(conv.c, conv.k, conv.filter_size, conv.stride, conv.pad, conv.dilation, conv.groups),
            *(conv.dtype, conv.layout, conv.pass_, builder.constraints),
        )
        cached = self._layers.setdefault(layer, {})
        scale = _InputScale(conv.n, conv.n * math.prod(conv.output_size))
        nearest = min(cached, key=scale.ratio, default=scale)
        return cached, nearest if scale.ratio(nearest) <= 2 else scale

    def shortlists(self, builders: Sequence[PlanBuilder]) -> list[Shortlist]:
        slots = list(map(self._slot, builders))
        if misses := [i for i, (cached, scale) in enumerate(slots) if scale not in cached]:
            convs = [builders[i].cudnn_problem for i in misses]
            rankings = rank_engines(self._model, convs, builders[0].constraints, replay=False)
            for i, ranking in zip(misses, rankings, strict=True):
                cached, scale = slots[i]
                cached[scale] = _dynamic_shortlist(ranking)
        return [cached[scale] for cached, scale in slots]


def _dynamic_shortlist(ranking: RankedEstimates) -> Shortlist:
    if ranking.extrapolated:
        return Shortlist(reason=_EXTRAPOLATED)
    engines = [RankedEngine(item.candidate, None, math.inf) for item in ranking.estimates]
    return Shortlist(engines, "the model knows no precompiled engine for it", "dynamic")
