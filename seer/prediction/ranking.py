"""Rank a problem's candidates under the user's constraints. This module holds `seer.predict`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, make_dataclass
from itertools import compress
from math import floor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.candidates import ALGORITHMS, BEST, LEVELS, REWRITE, candidate_name, level_of
from seer.core.errors import InputError, quoted
from seer.core.problem import Conv, as_cudnn_runs_it, with_resolved_dtype
from seer.core.units import format_bytes, parse_bytes
from seer.prediction.engines import EVERY_VARIANT, SHORTLIST_SIZE, EngineModel
from seer.prediction.errata import reason_against
from seer.prediction.estimates import Estimate, RankedEstimates
from seer.prediction.features import feature_matrix
from seer.prediction.lookup import checked_cudnn_version, choose_engine_model, choose_model
from seer.prediction.model import Model
from seer.prediction.screening import screen

if TYPE_CHECKING:
    from seer.prediction.local_cudnn import LocalCudnn

REFUSED = "cuDNN is expected to refuse it"
PROPOSED = "proposed"
"""The basis of an engine that the model of another GPU or cuDNN proposes."""

_COSTLY_SLOWDOWN = 3
_SEARCHED_TOGETHER = 32
"""The problems whose every variant is estimated in one call, which bounds the memory."""
_TIE = 1.02
_TIE_POWER = 0.15
"""Times tie within 2%, or within this fraction of the slower one's interval, on a log scale."""


@dataclass(frozen=True, slots=True)
class Prediction:
    """The prediction for one candidate on one problem.

    `low_us` and `high_us` are the ends of a 90% interval. A candidate that cannot be picked has no
    rank, time or workspace, and `reason` says why.

    `gpu` and `cudnn_version` are the model's. If another GPU or version was asked for, then
    `proposed_for` names it, `basis` is `proposed`, and the engine still has to be timed there.

    `workspace_bytes` is the likely size, and `max_workspace_bytes` the bound that a limit tests.
    """

    candidate: str
    algo: int | None
    rank: int | None
    time_us: float | None
    low_us: float | None
    high_us: float | None
    workspace_bytes: int | None
    deterministic: bool | None
    extrapolated: bool
    level: str
    gpu: str
    cudnn_version: str
    basis: str
    tied: bool = False
    reason: str | None = None
    proposed_for: str | None = None
    max_workspace_bytes: int | None = None


_MutablePrediction = make_dataclass("_MutablePrediction", Prediction.__slots__, slots=True)
"""A frozen dataclass takes five times as long to fill, so rows start as this and change class."""


def workspace_limit(workspace: float | str | None) -> float | None:
    """Validate a workspace limit, given in bytes or as a size such as "256MiB"."""
    limit = parse_bytes(workspace) if isinstance(workspace, str) else workspace
    if limit is not None and not (hasattr(limit, "__float__") and limit >= 0):
        raise InputError(f"workspace must be a number of bytes from 0, not {quoted(limit)}")
    return limit


@dataclass(frozen=True)
class Constraints:
    """What the user asks of a ranking: its level and length, a workspace limit, and determinism."""

    level: str = "algo"
    top: int | None = None
    workspace: float | None = None
    deterministic: bool = False
    must_fit: bool = False
    """Whether the limit tests a workspace's upper bound, and not its likely size. A caller that
    builds the plans learns their real sizes, and so does better without this."""

    def __post_init__(self) -> None:
        if self.level not in LEVELS:
            raise InputError(f"unknown level {quoted(self.level)}: use {' or '.join(LEVELS)}")
        if self.top is not None and not (hasattr(self.top, "__index__") and self.top >= 1):
            raise InputError(f"top must be a whole number from 1, not {quoted(self.top)}")
        if self.deterministic not in (0, 1):
            raise InputError(
                f"deterministic must be True or False, not {quoted(self.deterministic)}"
            )

    def violation(self, estimate: Estimate) -> str | None:
        """Describe the constraint that a candidate violates, if any."""
        if self.deterministic and not estimate.deterministic:
            return "it is not deterministic"
        if self.workspace is None:
            return None
        if estimate.workspace_bytes > self.workspace:
            return (
                f"its workspace of about {format_bytes(estimate.workspace_bytes)} is over the limit"
            )
        if self.must_fit and (bound := estimate.max_workspace_bytes) > self.workspace:
            return f"its workspace of up to {format_bytes(bound)} may be over the limit"
        return None

    def met_by(self, estimate: Estimate) -> bool:
        return self.violation(estimate) is None


def predict(
    conv: Conv,
    gpu: str | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    level: str = "algo",
    top: int | None = None,
    workspace: int | str | None = None,
    deterministic: bool = False,
    candidate: str | int | None = None,
    cudnn: str | int | None = None,
) -> list[Prediction]:
    """Rank the algorithms, the engines or the rewrites that can run a convolution, fastest first.

    `gpu` is one of `seer gpus` and defaults to the local GPU; `model` is the folder of your own
    model. `workspace` is a limit in bytes, or a size such as "256MiB". With `candidate`, the result
    is that one alone. Its `time_us` is None if it is barred, cannot run or violates a constraint,
    and its `reason` says which. `cudnn` is the version that the engines are for, such as "9.24".
    Where that version or the local GPU has no model, the nearest model proposes engines.
    """
    if not isinstance(conv, Conv):
        raise InputError(f"predict takes a seer.Conv, not {quoted(conv)}")
    is_rewrite, level = level == REWRITE, "engine" if level == REWRITE else level
    constraints = Constraints(level, top, workspace_limit(workspace), deterministic, must_fit=True)
    name = None
    if candidate is not None and str(candidate).lower() != BEST:
        name = candidate_name(candidate, as_cudnn_runs_it(conv).pass_)
    needed_level = level_of(name) if name else level
    version = checked_cudnn_version(cudnn)
    if needed_level == "engine":
        chosen = choose_engine_model(gpu, model, version)
    else:
        chosen = choose_model(gpu, model, needed_level, version)
    if is_rewrite and not name:
        from seer.prediction.rewrite_ranking import rank_rewrites

        chosen.require_engines()
        return rank_rewrites(chosen, constraints, conv)[: None if candidate is None else 1]
    if name and needed_level == "engine" and not chosen.engines:
        raise InputError(f"this model ranks algorithms only, and {name} is an engine")
    local = cudnn_to_ask(chosen, constraints, version, gpu is None and model is None)
    (ranking,) = rank_problems(chosen, constraints, [conv], [[name] if name else []], local)
    if name:
        return [prediction for _, prediction in ranking.of_named([name])]
    return ranking.of_all()[: None if candidate is None else 1]


class Ranking(NamedTuple):
    """One problem's screened estimates, from which the rows that users see are made."""

    model: Model
    constraints: Constraints
    conv: Conv
    """The problem as the user gave it, with `float32` resolved for the model's GPU."""
    cudnn_conv: Conv
    """The problem as cuDNN runs it."""
    screened: RankedEstimates

    def allowed(self) -> list[Estimate]:
        """Return the estimates that are not barred and meet the constraints, best first."""
        constraints, estimates = self.constraints, self.screened.estimates
        if constraints.workspace is None and not constraints.deterministic:
            return estimates
        return [estimate for estimate in estimates if constraints.met_by(estimate)]

    def of_all(self) -> list[Prediction]:
        """Rank all allowed candidates."""
        return self._predictions(self.allowed())

    def of_named(self, names: Sequence[str]) -> list[tuple[int, Prediction]]:
        """Rank the named candidates, and return each with its index in `names`.

        One that cannot be picked keeps its position, and the others fill the rest, fastest first.
        """
        allowed = {estimate.candidate: estimate for estimate in self.allowed()}
        order = {name: rank for rank, name in enumerate(allowed)}
        indices = [i for i, name in enumerate(names) if name in allowed]
        indices.sort(key=lambda i: order[names[i]])
        predictions = self._predictions([allowed[names[i]] for i in indices])
        ranked = zip(indices, predictions, strict=False)
        rows = []
        for i, name in enumerate(names):
            if name not in allowed:
                rows.append((i, self.unranked(name)))
            elif row := next(ranked, None):
                rows.append(row)
        return rows

    def unranked(self, name: str) -> Prediction:
        """Return the row of a candidate without a time or, given "", of a problem without any."""
        model, algorithms = self.model, ALGORITHMS[self.cudnn_conv.pass_]
        return Prediction(
            candidate=name,
            algo=algorithms.index(name) if name in algorithms else None,
            rank=None,
            time_us=None,
            low_us=None,
            high_us=None,
            workspace_bytes=None,
            deterministic=None,
            extrapolated=self.screened.extrapolated or model.basis == "spec",
            level=level_of(name) if name else self.constraints.level,
            reason=self._why_unranked(name),
            **self._origin(),
        )

    def costly_exclusion(self) -> Estimate | None:
        """Return a far faster candidate that only its estimated workspace rules out, if any."""
        fastest = None
        for estimate in self.screened.estimates:
            if self.constraints.met_by(estimate):
                costly = fastest and estimate.time_us > _COSTLY_SLOWDOWN * fastest.time_us
                return fastest if costly else None
            is_allowed = estimate.deterministic or not self.constraints.deterministic
            if fastest is None and is_allowed and estimate.workspace_margin:
                fastest = estimate
        return fastest

    def _origin(self) -> dict[str, Any]:
        """Return the fields of a prediction that say what it rests on."""
        model, target = self.model, self.model.proposes_for
        return {
            "gpu": model.gpu,
            "cudnn_version": model.cudnn_version,
            "basis": PROPOSED if target else model.basis,
            "proposed_for": str(target) if target else None,
        }

    def _why_unranked(self, name: str) -> str:
        model, constraints, barred = self.model, self.constraints, self.screened.barred
        if not name:
            reason = next((barred[e] for e in barred if constraints.met_by(e)), None)
            if reason:
                return f"the fastest candidate is barred: {reason}"
            return "no candidate can run it"
        for estimate in (*barred, *self.screened.estimates):
            if estimate.candidate == name and (
                reason := barred.get(estimate, constraints.violation(estimate))
            ):
                return reason
        features = feature_matrix([self.cudnn_conv], model.peak_rates)[0].tolist()
        return reason_against(model.errata().barred(features), name) or REFUSED

    def _predictions(self, ranked: Sequence[Estimate]) -> list[Prediction]:
        gpu, version, basis, target = self._origin().values()
        is_flagged, ties = self.screened.is_flagged, _ties(ranked)
        predictions: list[Prediction] = []
        for i, e in enumerate(ranked[: self.constraints.top]):
            time_us, low_us, high_us, name, algo, workspace_bytes, deterministic = e[:7]
            prediction = _MutablePrediction(
                name,
                algo,
                i + 1,
                floor(time_us * 100 + 0.5) / 100,  # This is twice as quick as `round`.
                floor(low_us * 100 + 0.5) / 100,
                floor(high_us * 100 + 0.5) / 100,
                workspace_bytes,
                deterministic,
                is_flagged(e),
                level_of(name),
                gpu,
                version,
                basis,
                ties[i],
                None,
                target,
                workspace_bytes + e.workspace_margin,
            )
            if name == BEST:
                prediction.workspace_bytes = prediction.max_workspace_bytes = None
                prediction.deterministic = None
            prediction.__class__ = Prediction
            predictions.append(prediction)
        return predictions


def cudnn_to_ask(
    model: Model, constraints: Constraints, cudnn_version: str | None, may_start_cuda: bool
) -> "LocalCudnn | None":
    """Return this machine's cuDNN, if there is a workspace limit and it can give exact sizes."""
    if constraints.workspace is None:
        return None
    from seer.prediction.local_cudnn import local_cudnn

    return local_cudnn(model, cudnn_version, may_start_cuda)


def _checked_by(
    local: "LocalCudnn", conv: Conv, screened: RankedEstimates, constraints: Constraints, count: int
) -> RankedEstimates:
    """Ask cuDNN for the sizes of the fastest candidates, until `count` meet the constraints."""
    checked = []
    for estimate in local.with_exact_sizes(conv, screened.estimates):
        checked.append(estimate)
        if not (count := count - constraints.met_by(estimate)):
            break
    return screened._replace(estimates=checked)


def rank_problems(
    model: Model,
    constraints: Constraints,
    convs: Sequence[Conv],
    names: Sequence[Sequence[str]],
    local: "LocalCudnn | None" = None,
) -> list[Ranking]:
    """Rank a batch of problems as users give them. `seer.predict` and the command both call this.

    `names` lists the candidates to estimate for each problem, or none for all of the level. With
    `local`, the workspaces are cuDNN's own.
    """
    resolved = [with_resolved_dtype(conv, model.has_tf32) for conv in convs]
    cudnn_convs = [as_cudnn_runs_it(conv) for conv in resolved]
    screened = estimate_candidates(model, constraints, cudnn_convs, names)
    if local:
        count = max(constraints.top or 0, SHORTLIST_SIZE)
        screened = [
            _checked_by(local, conv, result, constraints, len(named) or count)
            for conv, result, named in zip(cudnn_convs, screened, names, strict=True)
        ]
    return [
        Ranking(model, constraints, *problem)
        for problem in zip(resolved, cudnn_convs, screened, strict=True)
    ]


def estimate_candidates(
    model: Model, constraints: Constraints, convs: Sequence[Conv], names: Sequence[Sequence[str]]
) -> list[RankedEstimates]:
    """Estimate and screen the candidates of problems as cuDNN runs them.

    `names` lists the candidates to estimate for each problem, or none for all of the level. The
    constraints guide the search for engines, but the results are not filtered by them.
    """
    engines = model.require_engines() if constraints.level == "engine" else model.engines
    if model.best_only and (constraints.deterministic or constraints.workspace is not None):
        raise InputError(
            f"the timings of the {model.gpu} name no candidates, so its model knows nothing of "
            "workspace or determinism"
        )
    levels = [set(map(level_of, named)) or {constraints.level} for named in names]
    algorithm_rows = [i for i, needed in enumerate(levels) if "algo" in needed]
    engine_rows = [i for i, needed in enumerate(levels) if "engine" in needed]

    def estimator(features: "NDArray[np.float32]") -> "list[list[Estimate]]":
        estimates: list[list[Estimate]] = [[] for _ in convs]

        def add(rows: list[int], results: list[list[Estimate]]) -> None:
            for row, result in zip(rows, results, strict=True):
                estimates[row] += result

        if algorithm_rows:
            add(algorithm_rows, model.algorithms.estimates(features[algorithm_rows]))
        if engines and (rows := [i for i in engine_rows if not names[i]]):
            add(rows, _propose_engines(engines, features[rows], constraints))
        if engines and (rows := [i for i in engine_rows if names[i]]):
            named = [[name for name in names[i] if level_of(name) == "engine"] for i in rows]
            add(rows, engines.named(features[rows], named))
        return estimates

    return screen(model, convs, estimator)


def _propose_engines(
    engines: EngineModel, features: NDArray[np.float32], constraints: Constraints
) -> list[list[Estimate]]:
    """Propose engines from the shortlist or, where a workspace limit binds, from all variants.

    The classifier that makes the shortlist knows nothing of workspace.
    """
    top, deterministic = constraints.top, constraints.deterministic
    proposals = engines.propose(features, max(top or 0, SHORTLIST_SIZE), deterministic)
    limited = constraints.workspace is not None
    rows = [
        row
        for row, shortlist in enumerate(proposals)
        if not shortlist
        or (limited and not all(map(constraints.met_by, sorted(shortlist)[: top or 1])))
    ]
    for start in range(0, len(rows), _SEARCHED_TOGETHER):
        part = rows[start : start + _SEARCHED_TOGETHER]
        found = engines.propose(features[part], EVERY_VARIANT, deterministic)
        for row, estimates in zip(part, found, strict=True):
            proposals[row] = estimates
    return proposals


def _ties(ranked: Sequence[Estimate]) -> list[bool]:
    """Return, for each estimate, whether it is one of several that may be the fastest.

    An uncertain time is not among them if a more certain one ranks above it.
    """
    if len(ranked) < 2:
        return [False] * len(ranked)
    first_us = ranked[0].time_us
    ties = [
        e.time_us <= first_us * _TIE or e.time_us <= first_us * (e.high_us / e.low_us) ** _TIE_POWER
        for e in ranked
    ]
    for i in compress(range(len(ranked)), ties):
        if ranked[i].is_uncertain and not all(e.is_uncertain for e in ranked[:i]):
            ties[i] = False
    return ties if sum(ties) > 1 else [False] * len(ties)
