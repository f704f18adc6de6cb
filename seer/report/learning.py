"""Error against the amount of data, from real fits to nested parts of the training split."""

from collections.abc import Callable, Iterator
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.model.bundle import Model
from seer.report.parts import BLUE, GREEN, ORANGE, Points, Section, Table
from seer.report.quick_fit import QuickFit
from seer.report.study import Study
from seer.training.dataset import Survey, load_survey
from seer.training.evaluate import predicted
from seer.training.scores import error_scores

_QUICK, _REFITTED, _OWN = "a quick learner", "seer's model, refitted", "the model of this report"
_COLOURS = {_QUICK: ORANGE, _REFITTED: GREEN, _OWN: BLUE}
_PROBLEMS, _MEAN, _MEDIAN = "training data (problems)", "mean error (%)", "median error (%)"
_FEWEST, _FEWEST_FOR_NETS, _MOST_FOR_QUICK = 30, 150, 30_000
_EPOCHS = 30
_HOW = {
    _QUICK: (
        "seer's own nets take minutes to fit, so the curve is that of a quick and far weaker "
        "learner: a ridge regression for each algorithm on seer's features, fitted to random parts "
        "of these tables' training split. `seer report --refit` draws it for seer's own model."
    ),
    _REFITTED: (
        f"seer's model is trained anew, for {_EPOCHS} epochs, on random parts of these tables' "
        "training split, with the same share of their surveys."
    ),
}

Fits = Iterator[tuple[str, int, "pd.Series[float]"]]
"""A learner, its number of problems, and its times for the held-out rows."""


def _counts(most: int, least: int, factor: int) -> list[int]:
    return [*_counts(most // factor, least, factor), most] if most >= least else []


def _quick(study: Study, model: Model, order: NDArray[np.intp], held: pd.DataFrame) -> Fits:
    order = order[:_MOST_FOR_QUICK]
    if counts := _counts(len(order), _FEWEST, 2):
        learner = QuickFit(study.dataset, model.machine, order, held)
        yield from ((_QUICK, count, learner.times_us(count)) for count in counts)


def _refitted(
    study: Study, order: NDArray[np.intp], held: pd.DataFrame, progress: Callable[[str], None]
) -> Fits:
    from seer.training.fit import fit_model

    rows, survey = study.rows, load_survey(study.tables, study.dataset)
    chances = np.random.default_rng(0).random(len(survey.convs))
    for count in _counts(len(order), _FEWEST_FOR_NETS, 4):
        progress(f"a fit to {count:,} of {len(order):,} problems")
        kept = rows[(rows["split"] == "validation") | rows["problem"].isin(order[:count])]
        asked = chances < count / len(order)
        part = Survey(survey.rows[asked], list(compress(survey.convs, asked)))
        dataset = study.dataset._replace(rows=kept)
        model = Model(*fit_model(dataset, study.kernels, part, _EPOCHS, lambda *_: None))
        times = predicted(model, dataset, held[rows.columns])["seer_time_us"]
        yield _REFITTED, count, times.set_axis(held.index)


def section(
    study: Study, refit: bool = False, progress: Callable[[str], None] = lambda _: None
) -> Section:
    title, rows, model = "Error against amount of data", study.rows, study.model
    if not model or "algo" not in study.times:
        return Section(title, study.why_unscored)
    held = study.times["algo"]
    train = rows[(rows["split"] == "train") & (rows["level"] == "algo") & rows["timed"]]
    order = np.random.default_rng(0).permutation(train["problem"].unique())
    fits = list(
        _refitted(study, order, held, progress) if refit else _quick(study, model, order, held)
    )
    if not fits:
        return Section(title, f"{len(order)} training problems are too few for a curve.")
    if model.basis == "measured" and isinstance(own := model.trained_on.get("problems"), int):
        fits.append((_OWN, own, held["seer_time_us"]))
    known = pd.concat([times for _, _, times in fits], axis=1).notna().all(axis=1)
    points = []
    for learner, count, times in fits:
        scores = error_scores(times[known], held["time_us"][known])
        points.append((learner, count, 100 * scores["error"], 100 * scores["median_error"]))
    curve = pd.DataFrame(points, columns=["learner", _PROBLEMS, _MEAN, _MEDIAN])
    charts = [
        Points(name, curve, _PROBLEMS, y, "learner", _COLOURS, log="x", joined=True)
        for name, y in (("Mean error of algorithms' times", _MEAN), ("Median error", _MEDIAN))
    ]
    text = (
        f"{_HOW[fits[0][0]]} Every point is scored on the same {known.sum():,} times of "
        f"algorithms. {study.held_out}"
    )
    return Section(title, text, [*charts, Table("The fits", curve, folded=True)])
