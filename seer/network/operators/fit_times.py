"""Train the operators' time model on the tables of `seer operators tables`."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.core.errors import InputError, require
from seer.generation.splits import split_of
from seer.network.operators import store, times
from seer.network.operators.calls import call_from_text
from seer.network.operators.default_engines import DefaultEngine, predict_defaults
from seer.network.operators.features import NAMES, feature_matrix
from seer.network.operators.heuristic import HeuristicModel
from seer.network.operators.kinds import MATMUL, base_name, kind_of_name, scored_kind
from seer.network.operators.lowering import (
    CONVOLUTION,
    DEPTHWISE,
    DeviceOp,
    conv_from_tensors,
    pass_op,
)
from seer.network.operators.tables import BOTH_GRADIENTS, OperatorTables, is_validation_network
from seer.parsing.shapes.operands import changed
from seer.prediction.encoding import Arrays
from seer.prediction.forest import pack
from seer.prediction.model import Model
from seer.training import optimizer
from seer.training.optimizer import jnp, optax
from seer.training.trees import Examples, fit_boosted

_SIZE = optimizer.NetSize(width=64, gates=64, blocks={"trunk": 3})
_ENSEMBLE_SIZE = 3
_OPTIMIZER = optimizer.OptimizerConfig(0.025, 0.35)
_BATCH_SIZE = 512
_MIN_STEPS = 50
_MIN_ROWS = 12
"""An operator with fewer training rows is not modelled, and gets a roofline."""
_VALIDATION_ONE_IN = 12
"""One in this many of the random programs' rows is kept for validation."""
_XGBOOST_PARAMETERS = {
    "objective": "reg:pseudohubererror",
    "huber_slope": 0.3,
    "max_depth": 5,
    "eta": 0.05,
    "min_child_weight": 8,
    "subsample": 0.7,
    "colsample_bytree": 0.6,
}
_COSTLY_CALLS = ((MATMUL,), ("attention",), ("batch norm", "layer norm", "group norm"))
"""The kinds that cost the host more than a launch, besides cuDNN's. Each group shares a cost."""
_SCORED_NETWORKS = ("timm:dpn92", "timm:vit_base_patch16_224")
"""benchmarks/real_steps.py scores whole steps of these, so no host cost is fitted to them."""


def _device_op(name: str, operands: str, cold_share: float, dtype: str) -> DeviceOp:
    """Rebuild a device operation from a row of the table."""
    call = call_from_text(name, operands)
    family, _, pass_ = name.partition("_")
    if family not in (CONVOLUTION, DEPTHWISE):
        return DeviceOp(call, cold_share)
    x, w, _, *geometry = call.args
    conv = conv_from_tensors(x, w, geometry, "fp32" if dtype == "fp32" else "float32")
    pass_ = "dgrad" if name == BOTH_GRADIENTS else pass_
    return DeviceOp(call, cold_share, changed(conv, {"pass": pass_}), pass_)


def usable_rows(tables: OperatorTables) -> pd.DataFrame:
    """Return the rows that are not held out, each with its `DeviceOp` and a `validation` flag."""
    steps = tables.steps[["case", "source", "dtype", "held_out"]]
    rows = tables.operators.merge(steps, on="case")
    cells = zip(*(rows[name] for name in ("operator", "operands", "cold", "dtype")), strict=True)
    try:
        ops = [_device_op(*row) for row in cells]
    except (ValueError, TypeError, LookupError) as error:
        raise InputError(f"the table of operators is damaged: {error}") from error
    hashed = rows["operands"].map(lambda text: zlib.crc32(text.encode()) % _VALIDATION_ONE_IN == 0)
    rows["device_op"] = pd.Series(ops, index=rows.index, dtype=object)
    rows["validation"] = rows["source"].map(is_validation_network) | (
        hashed & rows["source"].str.startswith("programs:")
    )
    # Networks share layers, and those of the held-out ones are in the test split.
    in_test = np.array([bool(op.conv and split_of(op.conv) == "test") for op in ops], bool)
    kept: pd.DataFrame = rows[~in_test & ~rows["held_out"].to_numpy(bool) & (rows["time_us"] > 0)]
    return kept


def _batches(columns: Sequence[Any], probabilities: Any, rng: np.random.Generator) -> Iterator[Any]:
    shape = (64, min(_BATCH_SIZE, len(probabilities)))
    while True:
        for indices in rng.choice(len(probabilities), shape, p=probabilities):
            yield [column[indices] for column in columns]


def _fit_mlps(rows: pd.DataFrame, model: Model, epochs: int) -> tuple[list[str], Arrays]:
    """Train the ensemble on log times. Return the labels of its embedding, and its arrays."""
    names = list(rows["operator"])
    labels = sorted({f"({kind_of_name(name)})" for name in names})
    labels += sorted(set(map(base_name, names)))
    matrix = feature_matrix(list(rows["device_op"]))
    logs = np.log1p(np.maximum(matrix, 0), dtype=float)
    scales = np.array([matrix.max(axis=0), logs.mean(axis=0), 2 * logs.std(axis=0) + 0.2])
    measured = rows["time_us"].to_numpy(float)
    columns = [
        times.standardize(matrix, scales),
        times.log_components(matrix, model.peak_rates),
        np.log(measured),
    ]
    columns = [
        times.label_indices(names, labels),
        *(column.astype(np.float32) for column in columns),
    ]
    # Sample long calls more often, since they make up a step, and rare operators too.
    counts = rows.groupby("operator")["operator"].transform("size").to_numpy(float)
    probabilities = np.minimum(measured, 300) ** 0.3 * counts**-0.2

    def loss(weights: optimizer.Weights, batch: Any) -> Any:
        batch_labels, inputs, components, target = batch
        predicted = times.log_time(weights, inputs, batch_labels, components, jnp)
        return optax.huber_loss(predicted, target, delta=0.03).mean() / 0.03

    def new_run(rng: np.random.Generator) -> optimizer.TrainingRun:
        weights = optimizer.initial_weights(rng, len(NAMES), _SIZE) | {
            "labels": (0.1 * rng.normal(size=(len(labels), _SIZE.width))).astype(np.float32),
            "output": optimizer.zeros(_SIZE.width, times.COMPONENTS),
            "output_bias": optimizer.zeros(times.COMPONENTS),
        }
        batches = _batches(columns, probabilities / probabilities.sum(), rng)
        return optimizer.TrainingRun(weights, batches)

    runs = [new_run(np.random.default_rng(seed)) for seed in range(_ENSEMBLE_SIZE)]
    steps = max(_MIN_STEPS, epochs * len(rows) // _BATCH_SIZE)
    arrays = {"scales": scales}
    for i, fitted in enumerate(optimizer.train_nets(runs, loss, steps, _OPTIMIZER, lambda _: None)):
        arrays |= optimizer.to_stored_arrays(f"net{i}", fitted)
    return labels, arrays


def _defaults_of(
    rows: pd.DataFrame, model: Model, heuristic: HeuristicModel | None
) -> list[DefaultEngine]:
    problems = list(dict.fromkeys(op.conv for op in rows["device_op"]))
    defaults = predict_defaults(model, heuristic, problems)
    by_problem = dict(zip(problems, defaults, strict=True))
    return [by_problem[op.conv] for op in rows["device_op"]]


def _split_gradients(
    rows: pd.DataFrame, model: Model, heuristic: HeuristicModel | None
) -> tuple[pd.DataFrame, list[DefaultEngine]]:
    """Split each row that timed both gradients in two, in proportion to their predicted times.

    Also returns the default engine of each resulting row.
    """
    both = rows[rows["operator"] == BOTH_GRADIENTS]
    frames = [rows.drop(both.index)]
    for pass_ in ("dgrad", "wgrad"):
        ops = [
            pass_op(changed(op.conv, {"pass": pass_}), op.cold_share, force_cudnn=True)
            for op in both["device_op"]
        ]
        frames.append(both.assign(device_op=pd.Series(ops, index=both.index, dtype=object)))
    rows = pd.concat(frames)
    defaults = _defaults_of(rows, model, heuristic)
    isolated_us = pd.Series(
        [item.estimate.time_us for item in defaults], index=rows.index, dtype=float
    )
    shares = (isolated_us / isolated_us.groupby(level=0).transform("sum")).to_numpy()
    return rows.assign(time_us=rows["time_us"].to_numpy() * shares), defaults


def _fit_trees(rows: pd.DataFrame, defaults: Sequence[DefaultEngine]) -> Arrays:
    """Train trees on the ratio of a convolution's time within a step to its time in isolation."""
    matrix = times.context_matrix(list(rows["device_op"]), defaults)
    ratios = rows["time_us"].to_numpy(float) / [item.estimate.time_us for item in defaults]
    validation = rows["validation"].to_numpy(bool)
    train, validate = (
        Examples(matrix[mask], np.log(ratios[mask])) for mask in (~validation, validation)
    )
    return pack([fit_boosted(train, validate, 400, _XGBOOST_PARAMETERS)])


def _fit_host_costs(tables: OperatorTables) -> dict[str, float]:
    """Fit `OperatorTimeModel.host_us` to the logs of the host's times, where it never waited."""
    steps = tables.steps.set_index("case")
    steps = steps[steps["operators"].notna() & steps["host_us"].notna()]
    steps = steps[~steps["source"].isin(_SCORED_NETWORKS)]
    steps = steps[
        (steps["host_us"] > steps["device_us"]).fillna(False) | (steps["launches"] < 1000)
    ]
    if steps.empty:
        return {}
    rows = tables.operators
    kinds = rows["operator"].map(scored_kind)

    def calls(*names: str) -> Any:
        totals = rows[kinds.isin(names)].groupby("case")["calls"].sum()
        return totals.reindex(steps.index, fill_value=0)

    counts = {
        ("operators",): steps["operators"],
        ("autograd",): steps["operators"] * steps["train"],
        ("backward",): steps["train"],
        ("pieces",): steps["pieces"],
        (CONVOLUTION,): steps["passes"] - calls(DEPTHWISE),
        **{names: calls(*names) for names in _COSTLY_CALLS},
    }
    counts = {names: column for names, column in counts.items() if column.any()}
    shares = np.array(list(counts.values()), float).T / steps[["host_us"]].to_numpy(float)
    costs = require("scipy.optimize", "workflow").least_squares(
        lambda x: np.log(shares @ x), np.ones(len(counts)), bounds=(0, np.inf), x_scale="jac"
    )
    return {
        name: round(cost, 2)
        for names, cost in zip(counts, costs.x.tolist(), strict=True)
        for name in names
    }


def _scores(rows: pd.DataFrame, predicted: NDArray[Any]) -> pd.DataFrame:
    errors = abs(predicted / rows["time_us"].to_numpy(float) - 1)
    kinds = list(map(scored_kind, rows["operator"]))
    groups = pd.Series(errors).groupby(np.array(kinds, dtype=object))
    return pd.DataFrame({"rows": groups.size(), "error": groups.mean(), "median": groups.median()})


def fit_times(
    tables: OperatorTables,
    model: Model,
    heuristic: HeuristicModel | None,
    folder: Path,
    epochs: int,
) -> pd.DataFrame:
    """Train and save the model. Return its validation errors for each kind of operator."""
    rows = usable_rows(tables)
    in_cudnn = rows["operator"].str.startswith(CONVOLUTION)
    convs, others = rows[in_cudnn], rows[~in_cudnn]
    # cuDNN runs the groups of some layers on several streams, and that time counts once.
    convs = convs.assign(time_us=convs["time_us"] * (1 - convs["overlap"].clip(upper=0.95)))
    operators = others["operator"].map(base_name)
    counts = operators[~others["validation"]].value_counts()
    others = others[operators.isin(counts.index[counts >= _MIN_ROWS])]
    if others.empty:
        raise InputError("the tables have too few measured operators to train on")
    labels, arrays = _fit_mlps(others[~others["validation"]], model, epochs)
    convs, defaults = _split_gradients(convs, model, heuristic)
    arrays = {**arrays, **_fit_trees(convs, defaults)}
    metadata = {
        **{key: tables.provenance[0][key] for key in ("gpu", "torch_version", "cudnn_version")},
        "machine": model.peak_rates._asdict(),
        "features": NAMES,
        "context": times.CONTEXT,
        "labels": labels,
        "nets": _ENSEMBLE_SIZE,
        "host_us": _fit_host_costs(tables),
        "errors": {},
        "trained_on": {"rows": int((~rows["validation"]).sum()), "epochs": epochs},
    }
    fitted, validation = times.OperatorTimeModel(metadata, arrays), others[others["validation"]]
    predicted = fitted.times_us(
        list(validation["operator"]), feature_matrix(list(validation["device_op"]))
    )
    isolated_us = [default.estimate.time_us for default in defaults]
    in_step_us = fitted.in_step_factors(list(convs["device_op"]), defaults) * isolated_us
    scores = _scores(
        pd.concat([validation, convs[convs["validation"]]]),
        np.concatenate([predicted, in_step_us[convs["validation"].to_numpy(bool)]]),
    )
    errors = scores["error"].round(3).to_dict()
    store.save(folder / times.FILE, metadata | {"errors": errors}, arrays)
    return scores
