"""Calibrate the latency net's 90% intervals on the validation split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.core.errors import require
from seer.prediction import nets
from seer.prediction.algorithms import AlgorithmTrees
from seer.prediction.features import COLUMN
from seer.prediction.forest import Forest
from seer.prediction.geometry import FloatArray
from seer.prediction.kernel_model import EncodedProblems, KernelModel, LatencyOutputs

sklearn_linear = require("sklearn.linear_model", "workflow")

_ROWS_PER_WEIGHT = 40
"""With fewer validation rows, the spreads stay as the latency net learnt them."""
_MIN_ERROR = 0.005
_RIDGE = 0.1
_MIN_ROWS_OF_A_DIMENSION = 500
"""With fewer, the algorithms of one number of dimensions take the interval of all."""


def _encode(
    kernel_model: KernelModel, rows: pd.DataFrame, features: NDArray[np.float32]
) -> tuple[EncodedProblems, NDArray[np.intp], NDArray[np.float64]]:
    """Return the rows' distinct problems, each row's index among them, and its log time."""
    problems, problem_of_row = np.unique(rows["problem"].to_numpy(), return_inverse=True)
    roofline = features[problems, COLUMN["roofline_us"]][problem_of_row]
    return (
        kernel_model.encode(features[problems]),
        problem_of_row,
        np.log(rows["time_us"].to_numpy(float) / roofline),
    )


def _residuals(
    kernel_model: KernelModel, rows: pd.DataFrame, features: NDArray[np.float32]
) -> tuple[LatencyOutputs, FloatArray, FloatArray]:
    """Return the latency net's predictions for the rows, their errors and the hidden states."""
    encoded, problem_of_row, measured = _encode(kernel_model, rows, features)
    pairs = encoded, problem_of_row, rows["variant_index"].to_numpy(np.intp)
    latency = kernel_model.latency(*pairs, rows["split_k"].to_numpy(float))
    hidden = kernel_model.hidden_states(*pairs, latency.geometry)
    return latency, measured - latency.log_time, hidden


def refit_spread(
    kernel_model: KernelModel,
    dispatched: pd.DataFrame,
    features: NDArray[np.float32],
    arrays: dict[str, Any],
) -> None:
    """Refit the spread output in `arrays`, and the weight of the ensemble's disagreement in it.

    The net learnt its spreads from training errors, so it is overconfident, most of all on the
    rarest rows.
    """
    members, width, _ = arrays["timer_output"].shape
    if len(dispatched) < _ROWS_PER_WEIGHT * members * width:
        return
    latency, errors, hidden = _residuals(kernel_model, dispatched, features)
    inputs = np.column_stack([*hidden, latency.disagreement])
    mean, scale = inputs.mean(axis=0), inputs.std(axis=0) + 1e-6
    fit = sklearn_linear.GammaRegressor(alpha=_RIDGE, max_iter=300).fit(
        (inputs - mean) / scale, (np.abs(errors) + _MIN_ERROR) / latency.spread
    )
    weights = fit.coef_ / scale
    arrays["timer_output"][..., nets.SPREAD] += members * weights[:-1].reshape(members, width)
    arrays["timer_output_bias"][..., nets.SPREAD] += fit.intercept_ - weights @ mean
    arrays["timer_disagreement"] += weights[-1]


def _quantiles(below: FloatArray, above: FloatArray) -> list[float]:
    """Return an interval's ends, from errors over the spread below the time and over that above."""
    low, high = float(np.quantile(below, 0.05)), float(np.quantile(above, 0.95))
    return [round(min(low, 0), 3), round(max(high, 0), 3)]


def fit_intervals(
    kernel_model: KernelModel,
    timed: pd.DataFrame,
    features: NDArray[np.float32],
    algorithms: Sequence[AlgorithmTrees],
    forest: Forest,
) -> dict[str, list[float]]:
    """Return the ends of the 90% interval, as multiples of the spread, for each level present."""
    indices = {(trees.pass_, trees.candidate): i for i, trees in enumerate(algorithms)}
    algorithm = np.array(
        [indices.get(key, -1) for key in zip(timed["cudnn_pass"], timed["candidate"], strict=True)]
    )
    intervals = {}
    if (algorithm >= 0).any():
        encoded, problem_of_row, measured = _encode(kernel_model, timed[algorithm >= 0], features)
        known = algorithm[algorithm >= 0]
        ensembles = [algorithms[i].needs_workspace for i in known]
        needs = forest.sums(encoded.features, problem_of_row.tolist(), ensembles)
        mixture = kernel_model.mixture(encoded, problem_of_row, known, np.array(needs))
        errors = (measured - mixture.log_time) / mixture.spreads
        intervals["algo"] = _quantiles(*errors)
        for axes in (1, 2, 3):
            chosen = encoded.features[problem_of_row, COLUMN["axes"]] == axes
            if chosen.sum() >= _MIN_ROWS_OF_A_DIMENSION:
                intervals[f"algo {axes}D"] = _quantiles(*errors[:, chosen])
    if len(engines := timed[(timed["level"] == "engine") & (timed["variant_index"] >= 0)]):
        latency, errors, _ = _residuals(kernel_model, engines, features)
        intervals["engine"] = _quantiles(errors / latency.spread, errors / latency.spread)
    return intervals
