"""Score a calibrated model on held-out rows, beside the previous model and cuDNN's heuristic."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import pandas as pd

from seer.core.candidates import LEVELS
from seer.prediction.model import Model
from seer.training.calibration.previous import ActiveModel
from seer.training.dataset import Dataset
from seer.training.evaluate import with_predictions
from seer.training.scores import error_scores, pick_scores, slowdown_scores

COLUMNS = ("level", "method", "rows", "error", "median_error", "problems", "slowdown", "wrong")

_METHODS = ("calibrated", "before", "cudnn")
_ROUNDING = 0.001

Scores = dict[str, Any]
"""One row of the report, with the keys in `COLUMNS`."""


def _row(level: object, method: str, scores: Scores) -> Scores:
    numbers = {name: scores.get(name) for name in COLUMNS[2:]}
    rounded = {n: round(float(v), 4) if isinstance(v, float) else v for n, v in numbers.items()}
    return {"level": level, "method": method, **rounded}


def of_measurements(
    model: Model, previous: ActiveModel, dataset: Dataset, split: str
) -> Iterator[Scores]:
    """Score both models on seer's measurements. Errors are of the rows that both can time."""
    previous_models = (previous.algorithms, previous.engines)
    for level, stored in zip(LEVELS[: 1 + bool(model.engines)], previous_models, strict=False):
        rows = dataset.rows[(dataset.rows["split"] == split) & (dataset.rows["level"] == level)]
        if not rows["timed"].any():
            continue
        predictions = {"calibrated": with_predictions(model, dataset, rows)}
        shared = (
            predictions["calibrated"]["timed"] & predictions["calibrated"]["seer_time_us"].notna()
        )
        if not shared.any():
            continue
        if stored and not (old := Model(*stored)).best_only:
            before = with_predictions(old, dataset, rows)
            if (both := shared & before["seer_time_us"].notna()).any():
                predictions["before"], shared = before, both
        for method, method_rows in predictions.items():
            errors = error_scores(
                method_rows["seer_time_us"][shared], method_rows["time_us"][shared]
            )
            yield _row(level, method, errors | pick_scores(method_rows, "seer_order"))
        yield _row(level, "cudnn", pick_scores(rows, "cudnn_rank"))


def of_timings(held_out: pd.DataFrame) -> Iterator[Scores]:
    """Score the held-out predictions of a table of timings.

    Picks are scored on problems with several candidates, including cuDNN's if the table marks it.
    """
    for level, rows in held_out.groupby("level"):
        if with_before := rows["before"].notna().any():
            rows = rows[rows["before"].notna()]
        by_problem = rows.groupby("problem")
        compared = (by_problem["time_us"].transform("size") > 1) & (level in LEVELS)
        if with_cudnn := rows["cudnn_first"].any():
            compared &= by_problem["cudnn_first"].transform("any")
        candidates = rows[compared].assign(cudnn=~rows["cudnn_first"][compared])
        best = candidates.groupby("problem")["time_us"].min()
        for method in compress(_METHODS, (True, with_before, with_cudnn and len(best))):
            scores = {} if method == "cudnn" else error_scores(rows[method], rows["time_us"])
            if len(best):
                picked = candidates.sort_values(method).groupby("problem")["time_us"].first()
                scores |= slowdown_scores(picked / best)
            yield _row(level, method, scores)


def why_worse(report: Sequence[Scores], margin: float = 0) -> str | None:
    """List the scores in which the new model is behind, unless it gains `margin` overall.

    Overall means in the product of each level's slowdown and one plus its error. If the previous
    model has none of the engines, cuDNN's heuristic has been picking them, and is the baseline.
    """
    rows = {(row["level"], row["method"]): row for row in report}
    factors, behind = [], []
    for new in (row for row in report if row["method"] == "calibrated"):
        level = new["level"]
        old = rows.get((level, "before")) or (level == "engine" and rows.get((level, "cudnn")))
        for score, offset, form in ("error", 1, ".1%"), ("slowdown", 0, ".3f"):
            if old and None not in (new[score], old[score]):
                factors.append((offset + new[score]) / (offset + old[score]))
                if factors[-1] > 1:
                    behind.append(
                        f"{level} {score} {new[score]:{form}} against {old[score]:{form}}"
                    )
    is_worse = math.prod(factors) > 1 + _ROUNDING - margin
    return (", ".join(behind) or "all scores are about equal") if is_worse else None
