"""Load one GPU's models, and predict the time of any device operation on it."""

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seer.core.errors import InputError
from seer.core.problem import Conv
from seer.network.operators import default_engines, heuristic, store, times
from seer.network.operators.default_engines import DefaultEngine, cudnn_problem
from seer.network.operators.features import COLUMN, feature_matrix
from seer.network.operators.heuristic import HeuristicModel
from seer.network.operators.kinds import scored_kind
from seer.network.operators.lowering import CONVOLUTION, FUSED, OPTIMIZER_TRAFFIC, DeviceOp
from seer.network.operators.times import OperatorTimeModel
from seer.network.step_ops import StepOp
from seer.prediction import registry
from seer.prediction.features import PeakRates
from seer.prediction.geometry import FloatArray
from seer.prediction.lookup import choose_model
from seer.prediction.rewrites import native_floor_us

ModelFolder = str | os.PathLike[str] | None

FUSED_BANDWIDTH_SHARE = 0.85
"""The share of the measured bandwidth that a generated kernel reaches.

benchmarks/compiled.py fits it to the step times that timm's authors have published.
"""
_ROOFLINE_ERROR = 1.0
"""The relative error of an operator that has only a roofline."""
_STREAMING_ERROR = 0.2
"""The same for an optimizer or a generated kernel, which do little but move their bytes."""
_TRANSFER_ERROR = 0.2
"""The further error of a time that is scaled from another GPU."""
_DEFAULT_ERROR = 0.1
"""The error of a kind of operator that had no validation rows."""
_INTERVAL_DEVIATIONS = 3.3
"""The width of a 90% interval, in standard deviations."""


class OpEstimate(NamedTuple):
    """The predicted time of one call of a device operation, as it runs within a step."""

    time_us: float
    relative_error: float
    modelled: bool = True
    """False if the time is only a roofline."""
    default: DefaultEngine | None = None
    """The engine that PyTorch is expected to take, if this is a pass that cuDNN runs."""

    @property
    def in_step_factor(self) -> float:
        """An engine's time within the step, divided by its time in isolation."""
        return self.time_us / self.default.estimate.time_us if self.default else 1


@functools.lru_cache(maxsize=8)
def _load_cached(path: Path, _mtime_ns: int) -> Any:
    return store.load(path, OperatorTimeModel if path.name == times.FILE else HeuristicModel)


def _load_first(folders: Sequence[Path], name: str) -> Any:
    """Load a file from the first folder that has it, or return None."""
    paths = [path for folder in folders if (path := folder / name).is_file()]
    return _load_cached(paths[0], paths[0].stat().st_mtime_ns) if paths else None


def _peak_rates(gpu: str) -> PeakRates | None:
    spec = registry.find_spec(gpu)
    return PeakRates(1, spec.flops_per_us(), spec.bytes_per_us, 0) if spec else None


def _search_path(gpu: str, model: ModelFolder) -> list[Path]:
    """Return the folders that may hold a GPU's operator model. The last is the reference GPU's."""
    given = [registry.folder_of(model)] if model else []
    folders = [*given, *registry.models_of(gpu), registry.find_model(registry.REFERENCE_GPU)]
    return [folder / store.FOLDER for folder in folders]


def find_heuristic(gpu: str, model: ModelFolder) -> HeuristicModel | None:
    """Return the model of cuDNN's heuristic that predictions for a GPU would use."""
    heuristic_model: HeuristicModel | None = _load_first(_search_path(gpu, model), heuristic.FILE)
    return heuristic_model


class StepPredictor:
    """The convolution, heuristic and operator models of one GPU, with a cache of their results."""

    def __init__(
        self, gpu: str | None, model: ModelFolder = None, deterministic: bool = False
    ) -> None:
        self.deterministic = deterministic
        self.model = choose_model(gpu, model, "engine")
        self.gpu = self.model.gpu
        self.spec = registry.find_spec(self.gpu)
        folders = _search_path(self.gpu, model)
        operator_model: OperatorTimeModel | None = _load_first(folders, times.FILE)
        if operator_model is None:
            raise InputError(f"there is no operator model in {folders[-1]}")
        self.operator_model = operator_model
        self._is_measured = operator_model.gpu == self.gpu
        self._heuristic = _load_first(folders, heuristic.FILE)
        self._knows_defaults = default_engines.heuristic_applies(self.model, self._heuristic)
        self._transfer_rates = (
            None if self._is_measured else (_peak_rates(operator_model.gpu), _peak_rates(self.gpu))
        )
        """The peak rates of the GPU whose operators were measured, and of this one."""
        self._defaults: dict[Conv, DefaultEngine] = {}
        self._estimates: dict[DeviceOp, OpEstimate] = {}

    def caveats(self) -> list[str]:
        """Return the warnings that hold for every prediction on this GPU."""
        warnings = []
        if self._transfer_rates:
            how = "scaled by the GPUs' peak rates" if all(self._transfer_rates) else "unchanged"
            warnings.append(
                f"no operator was measured on the {self.gpu}, so all but cuDNN's convolutions have "
                f"the times of the {self.operator_model.gpu}, {how}; `seer operators` measures them"
            )
        if not self._knows_defaults:
            warnings.append(
                f"the engines that cuDNN picks on the {self.gpu} are unknown, so each convolution "
                "has the time of its fastest candidate, and PyTorch may be slower"
            )
        return warnings

    def _scaled_to_gpu(
        self, times_us: FloatArray, launch_us: FloatArray, matrix: np.ndarray
    ) -> FloatArray:
        """Scale times from the measured GPU to this one.

        Launch time stays, the part that the roofline explains scales with the roofline, and the
        rest scales with the fp32 rate.
        """
        old, new = self._transfer_rates or (None, None)
        if not old or not new:
            return times_us
        before, after = (np.maximum(*times.roofline_parts(matrix, rates)) for rates in (old, new))
        launch_us = np.minimum(times_us, launch_us)
        explained_us = np.minimum(before, times_us - launch_us)
        other_flops = (times_us - launch_us - explained_us) * old.flops_per_us["fp32"]
        ratio = after / np.maximum(before, 1e-9)
        return launch_us + explained_us * ratio + other_flops / new.flops_per_us["fp32"]

    def _estimate_operators(self, ops: Sequence[DeviceOp]) -> None:
        model = self.operator_model
        matrix, names = feature_matrix(ops), [op.call.name for op in ops]
        modelled = np.array(list(map(model.covers, names)), dtype=bool)
        matrix[:, COLUMN["flops"]] += [float(op.flops) for op in ops]
        launch_us = model.rates.latency_us * np.array([op.launches for op in ops], dtype=float)
        times_us = launch_us + np.maximum(*times.roofline_parts(matrix, model.rates))
        times_us[modelled] = model.times_us(list(filter(model.covers, names)), matrix[modelled])
        floors_us = [native_floor_us(op.conv, model.rates) if op.conv else 0 for op in ops]
        times_us = np.maximum(times_us, floors_us)
        times_us = self._scaled_to_gpu(times_us, launch_us, matrix)
        times_us /= np.array([FUSED_BANDWIDTH_SHARE if name == FUSED else 1 for name in names])
        if self.model.roofline:
            times_us = np.maximum(times_us, times.floors_us(matrix, self.model.roofline))
        for op, time_us, is_modelled in zip(ops, times_us.tolist(), modelled.tolist(), strict=True):
            kind = scored_kind(op.call.name)
            is_streaming = op.call.name in (FUSED, *OPTIMIZER_TRAFFIC)
            error = _STREAMING_ERROR if is_streaming else _ROOFLINE_ERROR
            error = model.errors.get(kind, _DEFAULT_ERROR) if is_modelled else error
            error = error if self._is_measured else math.hypot(error, _TRANSFER_ERROR)
            self._estimates[op] = OpEstimate(time_us, error, is_modelled)

    def _estimate_cudnn_passes(self, ops: Sequence[DeviceOp]) -> None:
        convs = [op.conv for op in ops if op.conv]
        new = [conv for conv in dict.fromkeys(convs) if conv not in self._defaults]
        predicted = default_engines.predict_defaults(
            self.model, self._heuristic, new, self.deterministic
        )
        self._defaults.update(zip(new, predicted, strict=True))
        defaults = [self._defaults[conv] for conv in convs]
        factors = self.operator_model.in_step_factors(ops, defaults).tolist()
        for op, conv, default, factor in zip(ops, convs, defaults, factors, strict=True):
            isolated = default.estimate
            factor = factor if self._knows_defaults or self._is_measured else 1
            error = (isolated.high_us - isolated.low_us) / isolated.time_us / _INTERVAL_DEVIATIONS
            floor_us = self.model.floor_us(cudnn_problem(conv, self.model), isolated)
            time_us = max(isolated.time_us * factor, floor_us)
            self._estimates[op] = OpEstimate(time_us, error, True, default)

    def estimate(self, ops: Sequence[StepOp]) -> list[OpEstimate]:
        """Predict one call of each operation. Raise InputError if the GPU cannot run one."""
        # A DeviceOp is slow to hash, and a step repeats the same objects many times.
        by_id = {id(op.device_op): op.device_op for op in ops}
        new = [op for op in dict.fromkeys(by_id.values()) if op not in self._estimates]
        in_cudnn = [op for op in new if op.conv and op.call.name.startswith(CONVOLUTION)]
        self._estimate_cudnn_passes(in_cudnn)
        self._estimate_operators([op for op in new if op not in self._estimates])
        estimates = {key: self._estimates[op] for key, op in by_id.items()}
        return [estimates[id(op.device_op)] for op in ops]

    def total_us(self, ops: Sequence[StepOp]) -> float:
        """Return the predicted device time of all calls of the operations."""
        pairs = zip(ops, self.estimate(ops), strict=True)
        return sum(op.calls * estimate.time_us for op, estimate in pairs)
