"""Measure the error on NeuSight's GPUs given 100 and 300 of their timings, beside XGBoost.

Whatever is fitted sees shapes of the training split, and is scored on those of the test split.
benchmarks/other_cards.py scores the same GPUs given none.

example:
  python benchmarks/few_timings.py a100.csv.gz v100.csv.gz p100.csv.gz
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xgboost

from seer.cli import options
from seer.core.io.output import write_rows
from seer.generation.splits import split_of
from seer.prediction.features import feature_matrix
from seer.prediction.geometry import FloatArray
from seer.prediction.model import Model, StoredModel, read_model
from seer.prediction.registry import REFERENCE_GPU, find_model, find_spec
from seer.prediction.specs import GpuSpec
from seer.training.calibration.from_timings import fit_transfer
from seer.training.calibration.timings import ConvTiming, ConvTimings, read_timings

ROWS, SEEDS = (100, 300), 5
BOOSTING = {"eta": 0.05, "max_depth": 5, "subsample": 0.7, "colsample_bynode": 0.3, "nthread": 1}
BASE = read_model(find_model(REFERENCE_GPU))
MODEL = Model(*BASE)


class TimedGpu(NamedTuple):
    """One GPU's timings, with their problems' features."""

    spec: GpuSpec
    timings: ConvTimings
    features: np.ndarray
    times: FloatArray
    is_train: np.ndarray
    is_test: np.ndarray


def read_gpu(path: str) -> TimedGpu:
    timings = read_timings([path], None, options.warn)
    spec = find_spec(timings.device_name or "")
    assert spec
    features = feature_matrix([row.conv for row in timings.rows], MODEL.peak_rates)
    times = np.array([row.time_us for row in timings.rows])
    splits = np.array([split_of(row.conv) for row in timings.rows])
    return TimedGpu(spec, timings, features, times, splits == "train", splits == "test")


def scores(stored: StoredModel, rows: Sequence[ConvTiming]) -> tuple[float, float]:
    """Return the mean relative error, and the fraction of times inside the interval."""
    model, times = Model(*stored), np.array([row.time_us for row in rows])
    results = model.algorithms.estimates(
        feature_matrix([row.conv for row in rows], model.peak_rates)
    )
    time, low, high = np.array([min(group)[:3] for group in results]).T
    return np.abs(time / times - 1).mean(), ((low <= times) & (times <= high)).mean()


def xgboost_error(gpu: TimedGpu, rows: np.ndarray, with_position: bool = False) -> float:
    """Return the error of XGBoost on seer's features, with no other GPU's help."""
    inputs = gpu.features
    inputs = np.column_stack([inputs, np.arange(len(inputs))]) if with_position else inputs
    target = np.log(gpu.times)
    settings = BOOSTING | {"base_score": target[rows].mean()}
    booster = xgboost.train(settings, xgboost.DMatrix(inputs[rows], target[rows]), 400)
    predicted = booster.predict(xgboost.DMatrix(inputs[gpu.is_test]))
    return float(np.abs(np.exp(predicted - target[gpu.is_test]) - 1).mean())


def score_rows(gpu: TimedGpu) -> Iterator[tuple[object, ...]]:
    spec, rows, pool = gpu.spec, gpu.timings.rows, gpu.is_train.nonzero()[0]
    held_out = [rows[i] for i in gpu.is_test.nonzero()[0]]
    for count in (*ROWS, len(pool)):
        results = []
        for seed in range(SEEDS if count in ROWS else 1):
            sample = np.random.default_rng(seed).permutation(pool)[:count]
            timings = gpu.timings._replace(rows=[rows[i] for i in sample])
            stored = fit_transfer(BASE, spec.gpu, spec, timings, options.warn).model
            results.append((*scores(stored, held_out), xgboost_error(gpu, sample)))
        yield (
            count,
            *np.mean(results, axis=0),
            None if count in ROWS else xgboost_error(gpu, pool, True),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", help="NeuSight's, one for each GPU")
    gpus = list(map(read_gpu, parser.parse_args().tables))
    table = [
        (gpu.spec.gpu, gpu.is_test.sum().item(), count, *(x and f"{x:.1%}" for x in shares))
        for gpu in gpus
        for count, *shares in score_rows(gpu)
    ]
    columns = (
        "gpu",
        "held_out",
        "rows",
        "seer",
        "in_interval",
        "xgboost",
        "xgboost_with_row_number",
    )
    write_rows(columns, table, "table", sys.stdout)


if __name__ == "__main__":
    main()
