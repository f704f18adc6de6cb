"""How good a calibrated model is on rows that it was not fitted to, beside its base and cuDNN."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from seer.candidates import LEVELS
from seer.model.bundle import Model
from seer.training.dataset import Dataset
from seer.training.evaluate import evaluate
from seer.training.scores import error_scores, slowdown_scores

COLUMNS = ("level", "method", "rows", "error", "median_error", "problems", "slowdown", "wrong")

Row = dict[str, Any]


def _row(level: object, method: str, scores: Row) -> Row:
    numbers = {name: scores.get(name) for name in COLUMNS[2:]}
    rounded = {n: round(float(v), 4) if isinstance(v, float) else v for n, v in numbers.items()}
    return {"level": level, "method": method, **rounded}


def of_measurements(model: Model, base: Model, dataset: Dataset, split: str) -> Iterator[Row]:
    """The base's engines are left out where their names do not hold."""
    rows = dataset.rows
    same = (base.capability, base.cudnn_version) == (model.capability, model.cudnn_version)
    for level in LEVELS[: 1 + bool(model.engines)]:
        if not (rows["timed"] & (rows["split"] == split) & (rows["level"] == level)).any():
            continue

        def scores(own: Model, level: str = level) -> dict[str, Row]:
            report = evaluate(own, dataset, split, level)
            return {row["method"]: row for row in report if row["group"] == "all"}

        if not (found := scores(model)):
            continue
        yield _row(level, "calibrated", found["seer"])
        if (level == "algo" or (same and base.engines)) and (before := scores(base)):
            yield _row(level, "before", before["seer"])
        yield _row(level, "cudnn", found["cudnn"])


def of_timings(held_out: pd.DataFrame) -> Iterator[Row]:
    """Picks count where a problem has several candidates and, if any has, cuDNN's among them."""
    for level, rows in held_out.groupby("level"):
        by_problem = rows.groupby("problem")
        compared = (by_problem["time_us"].transform("size") > 1) & (level in LEVELS)
        if with_cudnn := rows["cudnn_first"].any():
            compared &= by_problem["cudnn_first"].transform("any")
        choices = rows[compared].assign(cudnn=~rows["cudnn_first"][compared])
        best = choices.groupby("problem")["time_us"].min()
        for method in ("calibrated", "before", *["cudnn"] * bool(with_cudnn and len(best))):
            scores = {} if method == "cudnn" else error_scores(rows[method], rows["time_us"])
            if len(best):
                picked = choices.sort_values(method).groupby("problem")["time_us"].first()
                scores |= slowdown_scores(picked / best)
            yield _row(level, method, scores)
