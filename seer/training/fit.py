"""Train a GPU's model from its measurements.

The trees and nets learn from the training split. The validation split decides when the trees stop
and how wide the intervals are. The test split is dropped before anything else.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.core.candidates import ALGORITHMS
from seer.core.errors import InputError
from seer.core.version import __version__
from seer.prediction.catalog import Catalog
from seer.prediction.encoding import Encoding
from seer.prediction.features import COLUMN, NAMES, PeakRates, feature_matrix
from seer.prediction.forest import Forest, pack
from seer.prediction.kernel_model import KernelModel, SpreadSettings
from seer.prediction.model import StoredModel
from seer.prediction.registry import TRAINED_FORMAT
from seer.training.algorithm_trees import fit_algorithm_trees
from seer.training.algorithm_variants import (
    draw_fallbacks,
    fit_engine_families,
    with_dispatched_variants,
)
from seer.training.catalog import dtypes_seen, fit_catalog
from seer.training.classifier_targets import (
    ClassifierTargets,
    PassAlgorithm,
    fit_algo_variants,
    measured_targets,
    surveyed_targets,
    unprobed_variants,
)
from seer.training.dataset import Dataset, Survey
from seer.training.distillation import MIN_SURVEYED, distil
from seer.training.encoding import fit_encoding
from seer.training.intervals import fit_intervals, refit_spread
from seer.training.latency_net import LatencyData, measured_data, train_latency_net
from seer.training.launches import with_launches, with_variant_indices, with_variants
from seer.training.peaks import fit_peak_rates
from seer.training.regions import measured_ranges, wrong_engines
from seer.training.variant_classifier import train_variant_classifier
from seer.training.warm_start import BaseModel
from seer.training.workspace_rules import fit_workspace_margins, fit_workspace_rules

MIN_TRAINING_ROWS = 50
WORKSPACE_DOUBT = 0.01
"""The least chance that the trees mistake whether an algorithm needs a workspace."""
SPREADS = SpreadSettings(down_by_slower=0.15, up_by_faster=0, split_k=0.1, sparse_split_k=0.3)

_MEASURED_COPIES = 3
"""A measured problem teaches the classifier more than a surveyed one, so it is oversampled."""
_CLASSIFIER_EPOCHS = 0.5
"""The variant classifier's epochs for each of the latency net's."""
_EVERY_COLUMN = range(len(NAMES))

Progress = Callable[[str, float], None]
"""A callback that takes what is being fitted, and the fraction of it that is done."""


class TrainingData(NamedTuple):
    """The measurements, joined to their kernels and to the catalog by `variant_index`."""

    rows: pd.DataFrame
    """All rows outside the test split."""
    dispatched: pd.DataFrame
    """The timed rows, with each algorithm's `variant` set to the one that it ran."""
    peak_rates: PeakRates
    features: NDArray[np.float32]
    """The features of the measured problems, followed by those of the surveyed ones."""
    catalog: Catalog
    algorithms: list[PassAlgorithm]


def _in_split(split: str, rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["split"] == split]


def _algorithms_that_ran(rows: pd.DataFrame) -> list[PassAlgorithm]:
    """List the algorithms that were timed in training, or raise InputError if rows are too few."""
    timed = rows[rows["timed"] & (rows["level"] == "algo")]
    train = _in_split("train", timed)
    ran = set(zip(train["cudnn_pass"], train["candidate"], strict=True))
    validation = _in_split("validation", timed)
    validation_count = sum(
        key in ran for key in zip(validation["cudnn_pass"], validation["candidate"], strict=True)
    )
    if len(train) < MIN_TRAINING_ROWS or not validation_count:
        raise InputError(
            f"too little to train on: {len(train)} timed algorithms in the training split and "
            f"{validation_count} in the validation split, where {MIN_TRAINING_ROWS} and 1 are "
            "the least"
        )
    return [
        (key, name) for key, names in ALGORITHMS.items() for name in names if (key, name) in ran
    ]


def _prepare(
    dataset: Dataset, kernels: pd.DataFrame, survey: Survey, base: BaseModel | None = None
) -> TrainingData:
    rows, provenance = dataset.rows[dataset.rows["split"] != "test"], dataset.provenance[0]
    algorithms = _algorithms_that_ran(rows)
    if base and base.same_kernels:
        algorithms = base.algorithms
    rows = with_launches(with_variants(rows), kernels)
    timed = rows[rows["timed"]]
    peak_rates = fit_peak_rates(
        _in_split("train", timed),
        dataset.convs,
        provenance["sm_count"],
        base.model if base else None,
    )
    features = feature_matrix([*dataset.convs, *survey.convs], peak_rates)
    dispatched = with_dispatched_variants(timed)
    variants = fit_catalog(
        _in_split("train", dispatched[~dispatched["has_twin"]]), features, provenance
    )
    variants = base.variants(variants) if base else variants
    catalog = Catalog([variant._asdict() for variant in variants], peak_rates.sm_count)
    rows = with_variant_indices(rows, catalog)
    dispatched = with_variant_indices(dispatched, catalog)
    dispatched = dispatched[dispatched["variant_index"] >= 0]
    return TrainingData(rows, dispatched, peak_rates, features, catalog, algorithms)


def _train_nets(
    data: TrainingData, survey: Survey, epochs: int, progress: Progress, base: BaseModel | None
) -> tuple[list[list[int]], LatencyData, dict[str, NDArray[Any]]]:
    """Train both nets. Return each algorithm's variants, the latency net's data, and the arrays."""
    features, catalog, algorithms = data.features, data.catalog, data.algorithms
    rows, dispatched = _in_split("train", data.rows), _in_split("train", data.dispatched)
    measured, count = rows["problem"].unique(), len(features) - len(survey.convs)
    arrays = base.encoding if base else fit_encoding(features[measured])
    inputs = Encoding(arrays, _EVERY_COLUMN).inputs(features).astype(np.float32)

    families = fit_engine_families(rows, dispatched)
    algo_variants = fit_algo_variants(
        dispatched, families, algorithms, catalog, base.algo_variants(catalog) if base else {}
    )
    by_algorithm = dict(zip(algorithms, algo_variants, strict=True))
    unprobed = unprobed_variants(catalog, survey, base.inherited_variants if base else ())
    fallbacks = draw_fallbacks(rows, dispatched, families, features, features[count:])
    targets = (
        measured_targets(rows, dispatched, count, catalog, by_algorithm, unprobed),
        surveyed_targets(survey, catalog, by_algorithm, families, fallbacks, unprobed),
    )
    arrays |= train_variant_classifier(
        inputs,
        ClassifierTargets(*map(np.concatenate, zip(*targets, strict=True))),  # type: ignore[arg-type]
        np.concatenate([measured.repeat(_MEASURED_COPIES), np.arange(count, len(features))]),
        features[:, COLUMN["pass"]].astype(np.intp),
        catalog,
        algo_variants,
        round(epochs * _CLASSIFIER_EPOCHS),
        partial(progress, "the variant classifier"),
        base.variant_classifier(catalog, by_algorithm) if base else None,
    )
    scales = base.arrays["timer_geometry_scales"].astype(np.float32) if base else None
    timed = measured_data(dispatched[~dispatched["has_twin"]], features, inputs, catalog, scales)
    arrays |= train_latency_net(
        timed,
        catalog,
        epochs,
        partial(progress, "the latency net"),
        base.latency_net(catalog) if base else None,
    )
    return algo_variants, timed, arrays


def fit_model(
    dataset: Dataset,
    kernels: pd.DataFrame,
    survey: Survey,
    epochs: int,
    progress: Progress,
    base: BaseModel | None = None,
) -> StoredModel:
    """Train a model. With a base, its nets are fine-tuned, which takes far fewer measurements."""
    data = _prepare(dataset, kernels, survey, base)
    rows, dispatched, peak_rates, features, catalog, algorithms = data
    algo_variants, latency_data, arrays = _train_nets(data, survey, epochs, progress, base)
    dtypes = dtypes_seen(dispatched)
    # The keys here and in the metadata below are those of `model.json`.
    kernel_metadata = {
        "variants": [variant._asdict() for variant in catalog.variants],
        "routes": algo_variants,
        "dtypes": base.dtypes(dtypes) if base else dtypes,
        "wrong": wrong_engines(rows, features, base.inherited_variants if base else ()),
        "intervals": {},
        "workspaces": fit_workspace_rules(_in_split("train", rows), features, catalog),
        "workspace_doubt": WORKSPACE_DOUBT,
        "spreads": SPREADS._asdict(),
    }

    def kernel_model() -> KernelModel:
        return KernelModel(kernel_metadata, arrays, _EVERY_COLUMN, peak_rates.sm_count)

    timed = rows[rows["timed"]]
    validation = _in_split("validation", dispatched[~dispatched["has_twin"]])
    refit_spread(kernel_model(), validation, features, arrays)
    if len(survey.convs) >= MIN_SURVEYED and len(arrays["timer_output"]) > 1:
        report = partial(progress, "the distilled latency net")
        arrays |= distil(kernel_model(), arrays, latency_data, features, survey, algorithms, report)
        refit_spread(kernel_model(), validation, features, arrays)
    kernel_metadata["workspace_margins"] = fit_workspace_margins(
        kernel_model(), _in_split("validation", rows), features
    )
    if base and base.same_kernels:
        entries, trees = base.algorithm_trees(rows, features)
    else:
        progress("the trees", 0)
        entries, ensembles = fit_algorithm_trees(rows, survey, features, algorithms)
        trees = pack(ensembles)
    forest = Forest(trees, _EVERY_COLUMN)
    kernel_metadata["intervals"] = fit_intervals(
        kernel_model(), _in_split("validation", timed), features, entries, forest
    )

    provenance, train = dataset.provenance[0], _in_split("train", timed)
    metadata = {
        "format": TRAINED_FORMAT,
        "seer_version": __version__,
        **{key: provenance[key] for key in ("gpu", "device_name", "capability", "cudnn_version")},
        "memory_bytes": provenance["memory_bytes"],
        "basis": "calibrated" if base else "measured",
        "trained_on": {
            "problems": train["problem"].nunique(),
            "measurements": len(train),
            "surveyed": len(survey.convs),
            "epochs": epochs,
        },
        "machine": peak_rates._asdict(),
        "features": NAMES,
        "algorithms": {
            "heads": [entry._asdict() for entry in entries],
            "ranges": measured_ranges(features[train["problem"].unique()]),
            "seen": sorted(set(zip(train["cudnn_pass"], train["dtype"], strict=True))),
        },
        "kernels": kernel_metadata,
    }
    return StoredModel(base.merged_metadata(metadata) if base else metadata, {**trees, **arrays})
