"""Measure the error on NeuSight's GPUs given 0, 100 and 300 of their timings, beside XGBoost.

Each GPU is left out in turn: the constants of prediction/from_specs.py are fitted to the others.
Whatever is fitted sees shapes of the training split, and is scored on those of the other splits.

example:
  python benchmarks/other_cards.py a100.csv.gz v100.csv.gz p100.csv.gz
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
from seer.prediction import from_specs, transfer
from seer.prediction.features import COLUMN, feature_matrix
from seer.prediction.geometry import FloatArray
from seer.prediction.model import Model, StoredModel, read_model
from seer.prediction.registry import REFERENCE_GPU, find_model, find_spec
from seer.prediction.specs import GpuSpec
from seer.prediction.transfer import Scale, TimeComponents
from seer.training.calibration.from_timings import fit_transfer
from seer.training.calibration.timings import ConvTiming, ConvTimings, read_timings

ROWS, SEEDS = (100, 300), 5
EFFICIENCIES, OVERHEADS_US = np.arange(1, 2, 0.05), np.arange(0, 800, 10)
BOOSTING = {"eta": 0.05, "max_depth": 5, "subsample": 0.7, "colsample_bynode": 0.3, "nthread": 1}
BASE = read_model(find_model(REFERENCE_GPU))
MODEL = Model(*BASE)


class TimedGpu(NamedTuple):
    """One GPU's timings, with the H100 model's decomposed predictions for the same problems."""

    spec: GpuSpec
    timings: ConvTimings
    components: TimeComponents
    times: FloatArray
    is_train: np.ndarray
    """Whether a row's shape is of the training split."""

    def spec_for_efficiency(self, efficiency: float) -> GpuSpec:
        """Return a specification under which the shipped efficiency amounts to this one."""
        rate = self.spec.fp32_tflops * efficiency / from_specs.EFFICIENCY
        return self.spec._replace(fp32_tflops=rate)

    def estimated(self, efficiency: float) -> FloatArray:
        return Scale(
            **spec_model(self.spec_for_efficiency(efficiency)).metadata["transfer"]["scale"]
        ).times(self.components)


def spec_model(spec: GpuSpec) -> StoredModel:
    return from_specs.from_spec(BASE, spec)


def read_gpu(path: str) -> TimedGpu:
    timings = read_timings([path], None, options.warn)
    spec = find_spec(timings.device_name or "")
    assert spec
    features = feature_matrix([row.conv for row in timings.rows], MODEL.peak_rates)
    results = transfer.with_best(MODEL.engines, features, MODEL.algorithms.estimates(features))
    peaks, tensor_core = (
        spec_model(spec).metadata["transfer"]["peaks"],
        MODEL.kernel_model.catalog.tensor_core,
    )
    components = transfer.decompose(peaks, tensor_core, features, [group[-1:] for group in results])
    is_train = np.array([split_of(row.conv) == "train" for row in timings.rows])
    return TimedGpu(
        spec, timings, components, np.array([row.time_us for row in timings.rows]), is_train
    )


def fit_constants(gpus: Sequence[TimedGpu]) -> tuple[float, list[float]]:
    """Fit the efficiency and the interval. Only its upper end includes host overhead."""

    def errors(gpu: TimedGpu, efficiency: float) -> FloatArray:
        """Return the log errors, under the host overhead that minimizes them."""
        tried = np.log(gpu.times / (gpu.estimated(efficiency) + OVERHEADS_US[:, None]))
        return min(tried[:, gpu.is_train], key=lambda group: np.abs(group).mean())  # type: ignore[no-any-return]

    def pooled(efficiency: float) -> FloatArray:
        return np.concatenate([errors(gpu, efficiency) for gpu in gpus])

    efficiency = min(EFFICIENCIES.tolist(), key=lambda value: np.abs(pooled(value)).mean())
    ratios = np.concatenate([(c.times / c.estimated(efficiency))[c.is_train] for c in gpus])
    low, high = np.exp(np.quantile(pooled(efficiency), 0.05)), np.quantile(ratios, 0.95)
    return efficiency, [float(low), float(high)]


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
    inputs = gpu.components.tree_inputs[:, : len(COLUMN)]
    inputs = np.column_stack([inputs, np.arange(len(inputs))]) if with_position else inputs
    target = np.log(gpu.times)
    settings = BOOSTING | {"base_score": target[rows].mean()}
    booster = xgboost.train(settings, xgboost.DMatrix(inputs[rows], target[rows]), 400)
    predicted = booster.predict(xgboost.DMatrix(inputs[~gpu.is_train]))
    return float(np.abs(np.exp(predicted - target[~gpu.is_train]) - 1).mean())


def score_rows(gpu: TimedGpu, others: Sequence[TimedGpu]) -> Iterator[tuple[object, ...]]:
    efficiency, interval = fit_constants(others)
    spec, rows, pool = (
        gpu.spec_for_efficiency(efficiency),
        gpu.timings.rows,
        gpu.is_train.nonzero()[0],
    )
    held_out = [rows[i] for i in (~gpu.is_train).nonzero()[0]]
    estimate = spec_model(spec)
    estimate.metadata["transfer"] |= {"wide_interval": interval, "best_only": True}
    yield 0, *scores(estimate, held_out), None, None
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
    efficiency, (low, high) = fit_constants(gpus)
    print(f"of all GPUs: efficiency {efficiency:.2f}, interval {low:.2f} to {high:.2f}", flush=True)
    table = [
        (gpu.spec.gpu, (~gpu.is_train).sum().item(), count, *(x and f"{x:.1%}" for x in shares))
        for gpu in gpus
        for count, *shares in score_rows(gpu, [other for other in gpus if other is not gpu])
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
