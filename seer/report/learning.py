"""Error against the amount of data, from real fits of a learner that takes a moment."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.model.features import COLUMN, feature_matrix
from seer.report.parts import BLUE, ORANGE, Points, Section, Table
from seer.report.study import Study
from seer.training.scores import error_scores

_QUICK, _OWN = "a quick learner, refitted", "the model of this report"
_PROBLEMS, _MEAN, _MEDIAN = "training data (problems)", "mean error (%)", "median error (%)"
_FEWEST, _MOST, _GROWTH = 30, 30_000, 2
_UNITS, _PENALTY = 128, 1.0

Numbers = NDArray[np.float64]


def _expanded(matrix: NDArray[np.float32], learned: NDArray[np.intp]) -> Numbers:
    """The features' logarithms, scaled on the learned problems, and random hinges of them."""
    logs = np.arcsinh(100 * matrix.astype(float))
    logs = (logs - logs[learned].mean(axis=0)) / (logs[learned].std(axis=0) + 0.1)
    weights = np.random.default_rng(0).normal(size=(logs.shape[1], _UNITS)) / logs.shape[1] ** 0.5
    return np.hstack([logs / 4, np.maximum(logs @ weights, 0)])


def _ridge(inputs: Numbers, target: Numbers, asked: Numbers) -> Numbers:
    middle, level = inputs.mean(axis=0), target.mean()
    inputs = inputs - middle
    gram = inputs.T @ inputs + _PENALTY * np.eye(inputs.shape[1])
    answers = (asked - middle) @ np.linalg.solve(gram, inputs.T @ (target - level)) + level
    return np.asarray(np.clip(answers, target.min(), target.max()))


def _fitted(train: pd.DataFrame, test: pd.DataFrame, inputs: Numbers) -> "pd.Series[float]":
    """The test rows' log times over their rooflines, from a regression for each algorithm."""
    found = pd.Series(train["target"].median(), test.index)
    learned = dict(iter(train.groupby(["cudnn_pass", "candidate"])))
    for key, rows in test.groupby(["cudnn_pass", "candidate"]):
        if (own := learned.get(key)) is not None:
            target = own["target"].to_numpy()
            found[rows.index] = _ridge(inputs[own["place"]], target, inputs[rows["place"]])
    return found


def _point(learner: str, problems: int, times: "pd.Series[float]", test: pd.DataFrame) -> object:
    scores = error_scores(times, test["time_us"])
    return learner, problems, 100 * scores["error"], 100 * scores["median_error"]


def section(study: Study) -> Section:
    title, rows = "Error against amount of data", study.rows
    if not study.model or "algo" not in study.times:
        return Section(title, study.why_unscored)
    train = rows[(rows["split"] == "train") & (rows["level"] == "algo") & rows["timed"]]
    order = np.random.default_rng(0).permutation(train["problem"].unique())[:_MOST]
    if len(order) < _GROWTH * _FEWEST:
        return Section(title, f"{len(order)} training problems are too few for a curve.")
    test = study.times["algo"]
    numbers = pd.Index([*order, *test["problem"].unique()])
    matrix = feature_matrix([study.dataset.convs[at] for at in numbers], study.model.machine)
    inputs = _expanded(matrix, np.arange(len(order)))
    train, test = (
        part.assign(place=numbers.get_indexer(pd.Index(part["problem"])))
        for part in (train[train["problem"].isin(order)], test)
    )
    rooflines = matrix[train["place"], COLUMN["roofline_us"]]
    train = train[["cudnn_pass", "candidate", "place"]].assign(
        target=np.log(train["time_us"] / rooflines)
    )
    points, count = [], len(order)
    while count >= _FEWEST:
        logs = _fitted(train[train["place"] < count], test, inputs)
        points.insert(0, _point(_QUICK, count, test["roofline_time_us"] * np.exp(logs), test))
        count //= _GROWTH
    if study.model.basis == "measured" and isinstance(
        own := study.model.trained_on.get("problems"), int
    ):
        points.append(_point(_OWN, own, test["seer_time_us"], test))
    curve = pd.DataFrame(points, columns=["learner", _PROBLEMS, _MEAN, _MEDIAN])
    colours = {_QUICK: ORANGE, _OWN: BLUE}
    charts = [
        Points(name, curve, _PROBLEMS, y, "learner", colours, log="x", joined=True)
        for name, y in (("Mean", _MEAN), ("Median", _MEDIAN))
    ]
    text = (
        "seer's own nets take minutes to fit, so the curve is that of a quick learner: a ridge "
        "regression for each algorithm on seer's features, fitted anew to random parts of these "
        "tables' training split. It shows how much more data helps, not what seer's model would "
        f"reach. Every point is scored on the same {len(test):,} times of algorithms. "
        f"{study.held_out}"
    )
    return Section(title, text, [*charts, Table("The fits", curve)])
