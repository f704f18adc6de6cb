"""Fit `corrections` to the operators that were measured on a GPU, for `seer operators calibrate`.

Two factors for each kind need a minute of measuring, where a model of its own needs ten.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from seer.core.errors import InputError, require
from seer.network.operators import corrections, store
from seer.network.operators.corrections import OTHER_KINDS
from seer.network.operators.fit_times import usable_rows
from seer.network.operators.kinds import scored_kind
from seer.network.operators.lowering import CONVOLUTION
from seer.network.operators.tables import OperatorTables
from seer.network.step_predictor import StepPredictor
from seer.prediction.geometry import FloatArray

optimize = require("scipy.optimize", "workflow")

MIN_ROWS = 100
_MIN_SCORED_ROWS = 10
_FOLDS = 5
_PRIOR_ROWS = 4
"""A kind's factors are held near those of all kinds, as firmly as this many rows would."""
_ROBUST_ABOVE = 0.1


def _log_factors(parts_us: FloatArray, measured_us: FloatArray, prior: FloatArray) -> FloatArray:
    """Fit factors on the two columns of `parts_us`. Long calls count more, as they do in a step."""
    weights = np.minimum(measured_us, 300) ** 0.25
    weights /= weights.mean()

    def residuals(logs: FloatArray) -> FloatArray:
        errors = np.log(parts_us @ np.exp(logs) / measured_us)
        return np.concatenate([weights * errors, np.tile(logs - prior, _PRIOR_ROWS // 2) / 2])

    settings = {"loss": "soft_l1", "f_scale": _ROBUST_ABOVE, "bounds": (-8, 8)}
    return optimize.least_squares(residuals, prior, **settings).x  # type: ignore[no-any-return]


def _fit(parts_us: FloatArray, measured_us: FloatArray, kinds: Any) -> dict[str, FloatArray]:
    logs = {OTHER_KINDS: (common := _log_factors(parts_us, measured_us, np.zeros(2)))}
    for kind in np.unique(kinds).tolist():
        logs[kind] = _log_factors(parts_us[kinds == kind], measured_us[kinds == kind], common)
    return {kind: np.exp(values) for kind, values in logs.items()}


def fit_corrections(tables: OperatorTables, predictor: StepPredictor, folder: Path) -> pd.DataFrame:
    """Fit and save the factors. Return each kind's cross-validated error, and its error before."""
    if not predictor.model.is_of(measured_on := tables.provenance[0]["device_name"]):
        raise InputError(
            f"the model is of the {predictor.gpu}, and the tables of the {measured_on}"
        )
    rows = usable_rows(tables)
    is_taken = [
        not name.startswith(CONVOLUTION) and predictor.operator_model.covers(name)
        for name in rows["operator"]
    ]
    if len(rows := rows[np.array(is_taken, dtype=bool)]) < MIN_ROWS:
        raise InputError(f"only {len(rows)} operators were measured, of at least {MIN_ROWS}")
    _, before_us, launch_us = predictor.uncorrected_times(list(rows["device_op"]))
    parts_us, measured_us = np.c_[launch_us, before_us - launch_us], rows["time_us"].to_numpy(float)
    kinds = np.array(list(map(scored_kind, rows["operator"])))
    # The calls of one program share their sizes, and so stay in one fold.
    folds = pd.factorize(rows["operands"].str.extract(r":([\dx]*):")[0])[0] % _FOLDS
    after_us = np.empty(len(rows))
    for fold in np.unique(folds):
        out = folds == fold
        factors = _fit(parts_us[~out], measured_us[~out], kinds[~out])
        of_rows = [factors.get(kind, factors[OTHER_KINDS]) for kind in kinds[out]]
        after_us[out] = (parts_us[out] * of_rows).sum(axis=1)
    errors = pd.DataFrame({"error": after_us, "before": before_us}).div(measured_us, axis=0)
    groups = (errors - 1).abs().groupby(kinds)
    scores = pd.concat([groups.size().rename("rows"), groups.mean()], axis=1)
    factors = _fit(parts_us, measured_us, kinds)
    metadata = {
        **{key: tables.provenance[0][key] for key in ("gpu", "torch_version")},
        "base_gpu": predictor.operator_model.gpu,
        "factors": {kind: values.round(4).tolist() for kind, values in factors.items()},
        "errors": scores["error"][scores["rows"] >= _MIN_SCORED_ROWS].round(3).to_dict(),
    }
    store.save(folder / corrections.FILE, metadata, {})
    return scores
