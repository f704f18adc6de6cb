"""Predict the time of a device operation.

An ensemble of MLPs scales four components and adds them: the launch latency, the memory time, the
compute time, and the time of a serial reduction. For a pass that cuDNN runs, boosted trees instead
predict a factor on its engine's time in isolation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seer.core.problem import PASSES
from seer.network.operators.default_engines import DefaultEngine
from seer.network.operators.features import COLUMN, NAMES, feature_matrix
from seer.network.operators.kinds import base_name, kind_of_name
from seer.network.operators.lowering import DeviceOp
from seer.prediction import nets
from seer.prediction.encoding import Arrays
from seer.prediction.features import PeakRates
from seer.prediction.forest import Forest
from seer.prediction.geometry import FloatArray
from seer.prediction.roofline import Roofline
from seer.prediction.weights import arrays_of

FILE = "times.npz"
COMPONENTS = 4
CONTEXT = (*NAMES, "pass", "fp32", "alone_us", "launches", "chance", "lean", "workspace_ratio")
"""The features of the trees.

`alone_us` is the time in isolation, `chance` is the default engine's probability, and `lean` is the
upper end of its interval divided by its time.
"""

_SERIAL_US = 1e-4
"""The time for each element of a reduction that a single block computes."""
_MIN_US = 1e-3


def roofline_parts(matrix: NDArray[np.float32], rates: PeakRates) -> tuple[FloatArray, FloatArray]:
    """Return the memory time and the compute time."""
    peaks = rates.flops_per_us
    rate = np.where(matrix[:, COLUMN["tf32"]] > 0, peaks.get("tf32", peaks["fp32"]), peaks["fp32"])
    rate = np.where(matrix[:, COLUMN["half"]] > 0, peaks["fp16"], rate)
    size = matrix[:, COLUMN["bytes"]].astype(float)
    return size / rates.bytes_per_us, matrix[:, COLUMN["flops"]] / rate


def floors_us(matrix: NDArray[np.float32], roofline: Roofline) -> FloatArray:
    """Return the least times that a GPU's peak rates allow, given that its L2 may hold data."""
    peaks = PeakRates(1, dict(roofline.flops_per_us), roofline.bytes_per_us, 0)
    memory_us, compute_us = roofline_parts(matrix, peaks)
    return np.maximum(memory_us - roofline.l2_bytes / roofline.bytes_per_us, compute_us)


def log_components(matrix: NDArray[np.float32], rates: PeakRates) -> FloatArray:
    """Return the logarithms of the four components, before the MLP scales them."""
    launch = np.full(len(matrix), rates.latency_us)
    serial = _SERIAL_US * matrix[:, COLUMN["reduced"]]
    components = np.stack([launch, *roofline_parts(matrix, rates), serial], axis=1)
    return np.log(np.maximum(components, _MIN_US))  # type: ignore[no-any-return]


def standardize(matrix: NDArray[np.float32], scales: FloatArray) -> FloatArray:
    """Standardize log features, clipped to the training range since an MLP extrapolates badly."""
    maximum, mean, deviation = scales
    return (np.log1p(np.clip(matrix, 0, maximum)) - mean) / deviation  # type: ignore[no-any-return]


def log_time(weights: nets.Weights, inputs: Any, labels: Any, components: Any, xp: Any) -> Any:
    """Return one MLP's log time. `labels` is from `label_indices`, and `xp` is NumPy or JAX."""
    embedded = {
        **weights,
        "input_bias": weights["input_bias"] + weights["labels"][labels].sum(axis=1),
    }
    outputs = nets.trunk(embedded, inputs, xp) @ weights["output"] + weights["output_bias"]
    return nets.log_sum(outputs + components, xp)


def label_indices(names: Sequence[str], labels: Sequence[str]) -> NDArray[np.intp]:
    """Return, for each operator, the embedding rows of its name and of its kind."""
    indices = {label: i for i, label in enumerate(labels)}
    rows = [(indices[base_name(name)], indices[f"({kind_of_name(name)})"]) for name in names]
    return np.array(rows, dtype=np.intp).reshape(-1, 2)


def context_matrix(
    ops: Sequence[DeviceOp], defaults: Sequence[DefaultEngine]
) -> NDArray[np.float32]:
    """Return a row for each pass that cuDNN runs, in the order of `CONTEXT`."""
    matrix = feature_matrix(ops)
    context = [
        (
            PASSES.index(op.role),
            bool(op.conv and op.conv.dtype == "fp32"),
            estimate.time_us,
            estimate.launches,
            probability,
            estimate.high_us / estimate.time_us,
            estimate.workspace_bytes / size,
        )
        for op, (estimate, probability, *_), size in zip(
            ops, defaults, matrix[:, COLUMN["bytes"]], strict=True
        )
    ]
    extra = np.array(context, dtype=np.float32).reshape(len(ops), len(CONTEXT) - len(NAMES))
    return np.hstack([matrix, extra])


class OperatorTimeModel:
    """The trained MLPs, trees and host costs of one GPU."""

    def __init__(self, metadata: Mapping[str, Any], arrays: Arrays) -> None:
        self.gpu = str(metadata["gpu"])
        self.rates = PeakRates(**metadata["machine"])
        self.errors: dict[str, float] = dict(metadata["errors"])
        """The mean relative error on the validation rows, by kind of operator."""
        self.host_us: dict[str, float] = dict(metadata["host_us"])
        """The host's time for each call of `operators`, with more for `autograd` in training; for
        each device operation (`pieces`), with more for `passes` and for some kinds; and for
        starting the `backward` pass. What is not listed costs nothing."""
        self._columns = [COLUMN[name] for name in metadata["features"]]
        self._labels = list(metadata["labels"])
        self._known = set(self._labels)
        self._scales = arrays["scales"]
        self._mlps = [arrays_of(f"net{i}", arrays) for i in range(metadata["nets"])]
        self._forest = Forest(arrays, [CONTEXT.index(name) for name in metadata["context"]])
        # Arrays of the wrong shape show only when they are used.
        if not np.isfinite(self.times_us(self._labels[-1:], np.ones((1, len(NAMES)), "f"))).all():
            raise ValueError("its MLP holds weights that are not numbers")

    def covers(self, name: str) -> bool:
        """Return whether the model was trained on an operator."""
        return base_name(name) in self._known

    def times_us(self, names: Sequence[str], matrix: NDArray[np.float32]) -> FloatArray:
        """Predict times from features, for operators that the model `covers`."""
        inputs = standardize(matrix[:, self._columns], self._scales)
        labels, components = label_indices(names, self._labels), log_components(matrix, self.rates)
        logs = [log_time(weights, inputs, labels, components, np) for weights in self._mlps]
        return np.exp(np.mean(logs, axis=0))  # type: ignore[no-any-return]

    def in_step_factors(
        self, ops: Sequence[DeviceOp], defaults: Sequence[DefaultEngine]
    ) -> FloatArray:
        """Predict each pass's kernel time in a step, divided by its time alone with warm caches."""
        rows = list(range(len(ops)))
        return np.exp(self._forest.sums(context_matrix(ops, defaults), rows, [0] * len(rows)))
