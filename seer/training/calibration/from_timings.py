"""Fit a transfer from a base model to a table of timings, which does not record kernels."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.core.candidates import BEST
from seer.core.errors import InputError
from seer.core.problem import (
    DTYPES,
    PASSES,
    Conv,
    as_cudnn_runs_it,
    problem_id,
    with_resolved_dtype,
)
from seer.generation.splits import signature, split_of
from seer.prediction import transfer
from seer.prediction.estimates import Estimate
from seer.prediction.features import COLUMN, feature_matrix
from seer.prediction.forest import Forest, pack
from seer.prediction.from_specs import WIDE_INTERVAL, from_spec
from seer.prediction.geometry import FloatArray
from seer.prediction.model import Model, StoredModel
from seer.prediction.registry import find_spec
from seer.prediction.specs import GpuSpec
from seer.prediction.transfer import Scale, TimeComponents, kind_of
from seer.training.calibration.correction import fit_correction, select_rows
from seer.training.calibration.plausibility import check_times
from seer.training.calibration.previous import ActiveModel
from seer.training.calibration.timings import ConvTiming, ConvTimings
from seer.training.regions import measured_ranges

MIN_LAYERS = 5
UNKNOWN_VERSION = "unknown"

_MIN_KNOWN_ENGINES = 0.8
"""The base must know this fraction of a table's engines, for them to count as the same cuDNN's."""
_MARGIN = 2
"""The trees apply up to this factor outside the table's ranges."""
_BATCH = 256
_FITTED_KEYS, _FITTED_US = "cross_validation_keys", "cross_validation_us"
"""The stored arrays of the training rows' cross-validated times, for later fair comparisons."""


class FittedTransfer(NamedTuple):
    """A model with a fitted transfer, and its held-out predictions for the table's rows."""

    model: StoredModel
    held_out: pd.DataFrame
    """Each row's `problem`, `level`, `cudnn_first` and `time_us`, with the `calibrated` time from
    a fit that did not see it, and the base's time `before`."""
    rows: list[ConvTiming]

    def held_out_beside(self, previous: ActiveModel) -> pd.DataFrame:
        """Return `held_out`, with another model's times in the column `before`."""
        before = _held_out_times(previous.algorithms, self.rows)
        is_engine = (self.held_out["level"] == "engine").to_numpy()
        if previous.engines is None:
            before[is_engine] = np.nan
        elif previous.engines is not previous.algorithms and is_engine.any():
            before[is_engine] = _held_out_times(previous.engines, self.rows)[is_engine]
        return self.held_out.assign(before=before)


class _BasePredictions(NamedTuple):
    rows: list[ConvTiming]
    """The timings for which the base has an estimate."""
    components: TimeComponents


def _estimate_batches(
    base: Model, rows: Sequence[ConvTiming]
) -> Iterator[tuple[NDArray[np.float32], list[list[Estimate]], list[tuple[int, ConvTiming]]]]:
    """Yield batches of features and estimates, with the timings that have an estimate.

    Each such timing comes with the index of its estimate in the flattened batch.
    """
    by_problem: dict[Conv, list[ConvTiming]] = defaultdict(list)
    for row in rows:
        by_problem[row.conv].append(row)
    convs = list(by_problem)
    for offset in range(0, len(convs), _BATCH):
        batch = [by_problem[conv] for conv in convs[offset : offset + _BATCH]]
        features = feature_matrix(
            [as_cudnn_runs_it(group[0].conv) for group in batch], base.peak_rates
        )
        algorithms = base.algorithms.estimates(features)
        if any(row.candidate == BEST for group in batch for row in group):
            algorithms = transfer.with_best(base.engines, features, algorithms)
        names = [
            [r.candidate for r in group if kind_of(r.candidate) == "engine"] for group in batch
        ]
        # A level at a time, as in prediction.
        engines = [base.engines.named(features, names)] if base.engines else []
        for estimates in [algorithms, *engines]:
            pairs = (
                (row, estimate.candidate)
                for row, group in enumerate(estimates)
                for estimate in group
            )
            indices = {pair: index for index, pair in enumerate(pairs)}
            known = [
                (indices[problem, row.candidate], row)
                for problem, group in enumerate(batch)
                for row in group
                if (problem, row.candidate) in indices
            ]
            yield features, estimates, known


def _base_predictions(
    base: Model, stored: dict[str, Any], rows: Sequence[ConvTiming]
) -> _BasePredictions:
    kept, parts = [], []
    for features, estimates, known in _estimate_batches(base, rows):
        components = transfer.decompose(
            stored, base.kernel_model.catalog.tensor_core, features, estimates
        )
        parts.append(select_rows(components, [index for index, _ in known]))
        kept += [row for _, row in known]
    return _BasePredictions(
        kept, TimeComponents._make(map(np.concatenate, zip(*parts, strict=True)))
    )


def _key(row: ConvTiming) -> int:
    text = f"{problem_id(row.conv)} {row.candidate}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _held_out_times(stored: StoredModel, rows: Sequence[ConvTiming]) -> FloatArray:
    """Return a model's time for each row, or NaN where it has none.

    A row that the model was fitted to gets its cross-validated time.
    """
    times: dict[int, float] = {}
    for _, estimates, known in _estimate_batches(Model(*stored), rows):
        flat = [estimate for group in estimates for estimate in group]
        times |= {_key(row): flat[index].time_us for index, row in known}
    if _FITTED_KEYS in stored.arrays:
        keys, out_of_fold_us = (stored.arrays[name].tolist() for name in (_FITTED_KEYS, _FITTED_US))
        times.update(zip(keys, out_of_fold_us, strict=False))
    return np.array([times.get(_key(row), np.nan) for row in rows])


def _count_engines(rows: Sequence[ConvTiming]) -> int:
    return sum(kind_of(row.candidate) == "engine" for row in rows)


def _without_engines(rows: Sequence[ConvTiming]) -> list[ConvTiming]:
    """Replace each problem's engine rows by one `best` row with the shortest time."""
    best: dict[Conv, ConvTiming] = {}
    for row in rows:
        if kind_of(row.candidate) == "engine":
            best[row.conv] = min(row, best.get(row.conv, row), key=lambda timing: timing.time_us)
    others = [row for row in rows if kind_of(row.candidate) != "engine"]
    return others + [row._replace(candidate=BEST, cudnn_first=False) for row in best.values()]


def _usable_predictions(
    base: StoredModel, spec_model: StoredModel, timings: ConvTimings, warn: Callable[[str], None]
) -> _BasePredictions:
    """Predict the timings with the base, warning of the rows that cannot be used as they are."""
    model, stored = Model(*base), spec_model.metadata["transfer"]
    has_tf32 = "tf32" in spec_model.metadata["transfer"]["dtypes"]
    rows = [row._replace(conv=with_resolved_dtype(row.conv, has_tf32)) for row in timings.rows]
    if lacking := {row.conv.dtype for row in rows} - set(spec_model.metadata["transfer"]["dtypes"]):
        raise InputError(
            f"the {spec_model.metadata['gpu']} has no {min(lacking)}, and some rows are in it"
        )
    predictions = _base_predictions(model, stored, rows)
    if count := _count_engines(rows):
        same = tuple(spec_model.metadata["capability"]) == tuple(base.metadata["capability"])
        same &= timings.cudnn_version in (None, model.cudnn_version)
        if not same or _count_engines(predictions.rows) < _MIN_KNOWN_ENGINES * count:
            warn(
                f"these engines are not those of the {model.gpu} with cuDNN {model.cudnn_version}, "
                "so only each problem's best time is used; `seer calibrate` on the GPU learns them"
            )
            rows = _without_engines(rows)
            predictions = _base_predictions(model, stored, rows)
        elif timings.cudnn_version is None:
            warn(f"by their engines' names, the timings are taken as cuDNN {model.cudnn_version}'s")
    if lost := len(rows) - len(predictions.rows):
        warn(f"leaving out {lost} rows whose candidate the {model.gpu}'s model has no time for")
    return predictions


def _layer_ids(rows: Sequence[ConvTiming]) -> NDArray[np.intp]:
    """Number the rows by layer, so that all rows of a layer can stay in one fold."""
    keys = [f"{signature(row.conv)} {row.conv.input_size}" for row in rows]
    return pd.factorize(np.array(keys, dtype=object))[0]


def _training_mask(rows: Sequence[ConvTiming], warn: Callable[[str], None]) -> NDArray[np.bool_]:
    """Mark the rows outside the test split, or all if the table is mostly of it, like a ResNet."""
    layers = _layer_ids(rows)
    if (count := len(set(layers))) < MIN_LAYERS:
        raise InputError(f"too few timings: {count} different layers, of at least {MIN_LAYERS}")
    is_train = np.array([split_of(row.conv) != "test" for row in rows])
    if is_train.mean() >= 0.5 and len(set(layers[is_train])) >= MIN_LAYERS:
        return is_train
    warn(
        "the table needs its layers of the test split, so that split is not held out of this model"
    )
    return np.ones(len(rows), dtype=bool)


def _coverage(
    rows: Sequence[ConvTiming], components: TimeComponents
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the metadata that says what counts as measured, and where the trees apply."""
    ranges = measured_ranges(components.tree_inputs)
    cases = {(as_cudnn_runs_it(r.conv).pass_, r.conv.dtype, kind_of(r.candidate)) for r in rows}
    familiar = [
        {
            "axes": [float(axes)] * 2,
            **{name: [low / _MARGIN, high * _MARGIN] for name, (low, high) in box.items()},
        }
        for axes, box in ranges.items()
    ]
    numbered = sorted((PASSES.index(p), DTYPES.index(dtype), kind) for p, dtype, kind in cases)
    return (
        {"ranges": ranges, "seen": sorted({case[:2] for case in cases})},
        {"familiar": familiar, "seen": numbered},
    )


def fit_transfer(
    base: StoredModel,
    gpu: str,
    spec: GpuSpec | None,
    timings: ConvTimings,
    warn: Callable[[str], None],
) -> FittedTransfer:
    """Fit a model of the GPU that was timed. `spec` has that GPU's specifications, if known."""
    if "transfer" in base.metadata:
        raise InputError("that model cannot be a base: take one that `seer train` has made")
    if not timings.rows:
        raise InputError("the table has no row with a time")
    known = {key: getattr(timings, key) for key in ("capability", "memory_bytes")}
    target = {key: value for key, value in known.items() if value} | {"gpu": gpu}
    spec_model = from_spec(StoredModel(base.metadata | target, base.arrays), spec)
    rows, components = _usable_predictions(base, spec_model, timings, warn)
    prior = Scale(**spec_model.metadata["transfer"]["scale"])
    is_comparable = find_spec(base.metadata["device_name"]) is not None
    check_times(rows, gpu, spec, prior.times(components) if is_comparable else None)
    is_train = _training_mask(rows, warn)
    train_rows = [row for row, taken in zip(rows, is_train, strict=True) if taken]
    times = np.array([row.time_us for row in rows])
    fit = fit_correction(
        select_rows(components, is_train), times[is_train], _layer_ids(train_rows), prior
    )

    kinds = {kind_of(row.candidate) for row in train_rows}
    measured, familiar = _coverage(train_rows, select_rows(components, is_train))
    metadata = spec_model.metadata
    metadata |= {"gpu": gpu, "basis": "calibrated"}
    metadata["device_name"] = timings.device_name or (spec.device_name if spec else gpu)
    if "engine" not in kinds:
        metadata["cudnn_version"] = timings.cudnn_version or UNKNOWN_VERSION
    metadata["trained_on"] |= {
        "problems": len({row.conv for row in train_rows}),
        "measurements": len(train_rows),
    }
    metadata["algorithms"] = metadata["algorithms"] | measured
    metadata["transfer"] |= {"scale": fit.scale._asdict(), "engines": "engine" in kinds}
    metadata["transfer"] |= {"best_only": kinds == {BEST}, "wide_interval": WIDE_INTERVAL}
    trees = {}
    if fit.interval:
        metadata["transfer"] |= {"interval": fit.interval, **familiar}
        trees = {transfer.ARRAY_PREFIX + name: array for name, array in pack([fit.trees]).items()}

    calibrated, test_rows = fit.scale.times(components), (~is_train).nonzero()[0].tolist()
    forest = Forest.of([fit.trees], len(COLUMN) + transfer.EXTRA_TREE_INPUTS)
    calibrated[test_rows] *= np.exp(
        forest.sums(components.tree_inputs, test_rows, [0] * len(test_rows))
    )
    calibrated[is_train] = fit.out_of_fold_us
    held_out = {
        "problem": pd.factorize(pd.Series([row.conv for row in rows]))[0],
        "level": [kind_of(row.candidate) for row in rows],
        "cudnn_first": [row.cudnn_first for row in rows],
        "time_us": times,
        "calibrated": calibrated,
        "before": prior.times(components),
    }
    fitted: dict[str, NDArray[Any]] = {
        _FITTED_KEYS: np.array(list(map(_key, train_rows)), np.uint64),
        _FITTED_US: fit.out_of_fold_us.astype(np.float32),
    }
    return FittedTransfer(
        StoredModel(metadata, base.arrays | trees | fitted), pd.DataFrame(held_out), rows
    )
