"""Predict the engine that PyTorch takes for a convolution by default, and that engine's time."""

from collections.abc import Sequence
from typing import NamedTuple

from seer.core.errors import InputError
from seer.core.problem import Conv, as_cudnn_runs_it, with_resolved_dtype
from seer.network.operators.heuristic import EngineProbability, HeuristicModel
from seer.prediction.estimates import Estimate, RankedEstimates
from seer.prediction.model import Model
from seer.prediction.ranking import Constraints, estimate_candidates

_PLAUSIBLE = 0.15
"""An engine with at least this probability may be warned of."""


class DefaultEngine(NamedTuple):
    """The prediction of PyTorch's default for one problem."""

    estimate: Estimate
    """The likeliest engine, with a time and an interval that allow for the other likely ones."""
    probability: float
    """How likely PyTorch is to take it. It is 0 if the fastest candidate is only a substitute."""
    extrapolated: bool
    slowest: Estimate | None = None
    """The slowest of the engines that PyTorch may plausibly take."""


def cudnn_problem(conv: Conv, model: Model) -> Conv:
    """Return a problem as cuDNN would get it on the model's GPU."""
    return as_cudnn_runs_it(with_resolved_dtype(conv, model.has_tf32))


def _expected_estimate(
    predicted: Sequence[EngineProbability], estimates: Sequence[Estimate]
) -> tuple[Estimate, float] | None:
    """Return the likeliest engine with the probability-weighted time of all, and its probability.

    The mean is geometric: a step adds up many layers, and one unlikely slow engine must not
    dominate it.
    """
    by_name = {item.candidate: item for item in estimates}
    known = [(by_name[name], probability) for name, probability in predicted if name in by_name]
    if not known:
        return None
    total = sum(probability for _, probability in known)
    time_us = low_us = high_us = 1.0
    for item, probability in known:
        time_us *= item.time_us ** (probability / total)
    for item, probability in known:
        weight = probability / total
        low_us *= (min(item.time_us, time_us) * item.low_us / item.time_us) ** weight
        high_us *= (max(item.time_us, time_us) * item.high_us / item.time_us) ** weight
    return known[0][0]._replace(time_us=time_us, low_us=low_us, high_us=high_us), known[0][1]


def heuristic_applies(model: Model, heuristic: HeuristicModel | None) -> bool:
    """Return whether the models share an architecture and a cuDNN, and so their engines' names."""
    if not heuristic or not model.engines:
        return False
    is_same_architecture = model.capability == heuristic.capability
    return is_same_architecture and model.cudnn_version == heuristic.cudnn_version


def rank_candidates(
    model: Model, problems: Sequence[Conv], deterministic: bool = False
) -> list[RankedEstimates]:
    """Rank each problem's engines, or its algorithms on a GPU whose engines are unknown."""
    convs = [cudnn_problem(problem, model) for problem in problems]
    query = Constraints("engine" if model.engines else "algo", deterministic=deterministic)
    rankings = estimate_candidates(model, query, convs, [()] * len(convs)) if convs else []
    return [it._replace(estimates=list(filter(query.met_by, it.estimates))) for it in rankings]


def predict_defaults(
    model: Model,
    heuristic: HeuristicModel | None,
    problems: Sequence[Conv],
    deterministic: bool = False,
) -> list[DefaultEngine]:
    """Predict each problem's default engine. Where that is unknown, take its fastest candidate."""
    defaults: dict[Conv, DefaultEngine] = {}
    if problems and heuristic and heuristic_applies(model, heuristic):
        convs = [cudnn_problem(problem, model) for problem in problems]
        predicted = heuristic.predict(convs)
        names = [[entry.engine for entry in engines] for engines in predicted]
        rankings = estimate_candidates(model, Constraints("engine"), convs, names)
        for problem, engines, ranking in zip(problems, predicted, rankings, strict=True):
            # PyTorch also takes engines that seer would not.
            estimates = [*ranking.estimates, *ranking.barred]
            estimates = [item for item in estimates if item.deterministic or not deterministic]
            if expected := _expected_estimate(engines, estimates):
                plausible = {entry.engine for entry in engines if entry.probability >= _PLAUSIBLE}
                contenders = (item for item in estimates if item.candidate in plausible)
                slowest = max(contenders, key=lambda item: item.time_us, default=None)
                defaults[problem] = DefaultEngine(*expected, ranking.extrapolated, slowest)
    unknown = [problem for problem in problems if problem not in defaults]
    rankings = rank_candidates(model, unknown, deterministic)
    for problem, ranking in zip(unknown, rankings, strict=True):
        if not (estimates := ranking.estimates or list(ranking.barred)):
            raise InputError(
                f"the model of the {model.gpu} has no way to run a convolution of "
                f"{'x'.join(map(str, (problem.n, problem.c, *problem.input_size)))} to {problem.k} "
                f"channels in {problem.dtype}"
            )
        defaults[problem] = DefaultEngine(estimates[0], 0, ranking.extrapolated)
    return [defaults[problem] for problem in problems]
