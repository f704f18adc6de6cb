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
from seer.network.operators import corrections, default_engines, heuristic, store, times
from seer.network.operators.corrections import Corrections
from seer.network.operators.default_engines import DefaultEngine, cudnn_problem
from seer.network.operators.features import COLUMN, feature_matrix
from seer.network.operators.floors import floor_us
from seer.network.operators.heuristic import HeuristicModel
from seer.network.operators.kinds import scored_kind
from seer.network.operators.lowering import (
    CACHE_BYTES,
    CONVOLUTION,
    FUSED,
    OPTIMIZER_TRAFFIC,
    DeviceOp,
    update_in_parts,
)
from seer.network.operators.scaling import as_kernels
from seer.network.operators.times import OperatorTimeModel
from seer.network.step_ops import StepOp
from seer.prediction import registry
from seer.prediction.from_specs import reference_spec, uncertainty
from seer.prediction.geometry import FloatArray
from seer.prediction.lookup import choose_model
from seer.prediction.model import Model
from seer.prediction.scaling import Constants, Scaling, shipped_constants
from seer.prediction.specs import GpuSpec

ModelFolder = str | os.PathLike[str] | None

FUSED_BANDWIDTH_SHARE = 0.85
"""The share of the measured bandwidth that a generated kernel reaches.

It comes from the compiled step times that timm's authors have published for an RTX 4090.
"""
_ROOFLINE_ERROR = 1.0
"""The relative error of an operator that has only a roofline."""
_STREAMING_ERROR = 0.2
"""The same for an unmeasured optimizer or a generated kernel, which only move their bytes."""
_TRANSFER_ERROR = 0.2
"""The further error of a time that is scaled from another GPU."""
_SCALED_ERROR = 0.1
"""The same under fitted constants, without the part that all of a step's operations share."""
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
    parts = {times.FILE: OperatorTimeModel, heuristic.FILE: HeuristicModel}
    return store.load(path, parts.get(path.name, Corrections))


def check_operator_models(folder: Path) -> None:
    """Raise InputError if a part of the operator model in a GPU's folder is damaged."""
    for name in (times.FILE, heuristic.FILE, corrections.FILE):
        _load_first([folder / store.FOLDER], name)


def _load_first(folders: Sequence[Path], name: str) -> Any:
    """Load a file from the first folder that has it, or return None."""
    paths = [path for folder in folders if (path := folder / name).is_file()]
    return _load_cached(paths[0], paths[0].stat().st_mtime_ns) if paths else None


def _is_same_chip(a: GpuSpec, b: GpuSpec) -> bool:
    return a.capability == b.capability and a.flops_per_us() == b.flops_per_us()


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
        self,
        gpu: str | None,
        model: ModelFolder | Model = None,
        deterministic: bool = False,
        constants: Constants | None = None,
    ) -> None:
        """Load a GPU's models. `constants` replaces the shipped ones of the scaling."""
        self.deterministic = deterministic
        folder = None if isinstance(model, Model) else model
        self.model = model if isinstance(model, Model) else choose_model(gpu, folder, "engine")
        self.gpu = self.model.gpu
        # A user may call a PCIe card `A100`, which is also the SXM card's name.
        spec = self.spec = registry.find_spec(self.model.device_name) or registry.find_spec(
            self.gpu
        )
        folders = _search_path(self.gpu, folder)
        operator_model: OperatorTimeModel | None = _load_first(folders, times.FILE)
        if operator_model is None:
            raise InputError(f"there is no operator model in {folders[-1]}")
        self.operator_model = operator_model
        self._is_measured = operator_model.gpu == self.gpu
        self._heuristic = _load_first(folders, heuristic.FILE)
        self.knows_defaults = default_engines.heuristic_applies(self.model, self._heuristic)
        found: Corrections | None = _load_first(folders, corrections.FILE)
        self._corrections = found if found and found.base_gpu == operator_model.gpu else None
        self._source = source = None if self._is_measured else reference_spec(operator_model.gpu)
        """The GPU whose operators were measured, if that is another one."""
        self._scaling, self.uncertainty = None, None
        if source and spec:
            constants = constants or shipped_constants()
            self._scaling = Scaling.between(source, spec, constants)
            if self.model.basis == "spec" or not _is_same_chip(source, spec):
                self.uncertainty = uncertainty(source, spec, constants)
        self._defaults: dict[Conv, DefaultEngine] = {}
        self._estimates: dict[DeviceOp, OpEstimate] = {}

    @property
    def operators_from(self) -> str:
        """The GPU on which the operators were measured, or at least calibrated."""
        return self.gpu if self._corrections else self.operator_model.gpu

    def shared_error(self, train: bool) -> float:
        """Return the log of the factor by which a whole step may be off because it is scaled."""
        if not self.uncertainty or (self._corrections and self.model.basis != "spec"):
            return 0
        return self.uncertainty.training if train else self.uncertainty.inference

    def caveats(self) -> list[str]:
        """Return the warnings that hold for every prediction on this GPU."""
        warnings = []
        if self.uncertainty and self.model.basis == "spec":
            warnings.append(
                f"the {self.gpu} has no model of its own, so its times rest on its "
                f"specifications and on {self.uncertainty.evidence}; `seer calibrate` makes one"
            )
        elif self.operators_from != self.gpu:
            how = "scaled by the GPUs' peak rates" if self._source and self.spec else "unchanged"
            warnings.append(
                f"no operator was measured on the {self.gpu}, so all but cuDNN's convolutions have "
                f"the times of the {self.operator_model.gpu}, {how}; `seer operators` measures them"
            )
        if self.uncertainty and self.spec and self.spec.assumed_rates:
            warnings.append(self.spec.assumed_rates_warning())
        if not self.knows_defaults:
            warnings.append(
                f"the engines that cuDNN picks on the {self.gpu} are unknown, so each convolution "
                "has the time of its fastest candidate, as with cudnn.benchmark. Without that, "
                "PyTorch may be slower"
            )
        return warnings

    def _reread_bytes(self, op: DeviceOp) -> float:
        """Return the bytes of recurrent weights that miss the L2. A time step has two launches."""
        l2_bytes = self.spec.l2_mib * 2**20 if self.spec and self.spec.l2_mib else CACHE_BYTES
        return max(0, op.launches // 2 - 1) * max(0.0, op.recurrent_bytes - l2_bytes)

    def measured_gpu_times(
        self, ops: Sequence[DeviceOp]
    ) -> tuple[np.ndarray, FloatArray, FloatArray]:
        """Return operators' features, and their times and launch times on the measured GPU."""
        model = self.operator_model
        matrix, names = feature_matrix(ops), [op.call.name for op in ops]
        modelled = np.array(list(map(model.covers, names)), dtype=bool)
        matrix[:, COLUMN["flops"]] += [float(op.flops) for op in ops]
        reread = [self._reread_bytes(op) for op in ops]
        for name in ("bytes", "read_bytes"):
            matrix[:, COLUMN[name]] += reread
        launch_us = model.rates.latency_us * np.array([op.launches for op in ops], dtype=float)
        times_us = launch_us + np.maximum(*times.roofline_parts(matrix, model.rates))
        times_us[modelled] = model.times_us(list(filter(model.covers, names)), matrix[modelled])
        for i, name in enumerate(names):
            if name in OPTIMIZER_TRAFFIC and modelled[i]:
                part, parts = update_in_parts(ops[i])
                times_us[i] = parts * model.times_us([name], feature_matrix([part]))[0]
        pairs = zip(ops, matrix[:, COLUMN["flops"]].tolist(), strict=True)
        times_us = np.maximum(times_us, [floor_us(*pair, model.rates) for pair in pairs])
        return matrix, times_us, np.minimum(times_us, launch_us)

    def uncorrected_times(
        self, ops: Sequence[DeviceOp]
    ) -> tuple[np.ndarray, FloatArray, FloatArray]:
        """Return the same for this GPU, before any calibration."""
        (matrix, times_us, launch_us), names = (
            self.measured_gpu_times(ops),
            [x.call.name for x in ops],
        )
        if self._scaling:
            kernels = as_kernels(names, matrix, times_us - launch_us)
            times_us = launch_us + self._scaling.parts_us(kernels).sum(axis=1)
        shares = np.array([FUSED_BANDWIDTH_SHARE if name == FUSED else 1 for name in names])
        return matrix, times_us / shares, launch_us / shares

    def _estimate_operators(self, ops: Sequence[DeviceOp]) -> None:
        if not ops:
            return
        model, fitted = self.operator_model, self._corrections
        matrix, times_us, launch_us = self.uncorrected_times(ops)
        bf16_flops = matrix[:, COLUMN["bfloat"]] * matrix[:, COLUMN["flops"]]
        if bf16_flops.any() and not self.model.has_tf32:  # Both came with Ampere.
            raise InputError(f"the {self.gpu} has no bf16")
        if fitted:
            times_us = fitted.times_us([op.call.name for op in ops], times_us, launch_us)
        if self.model.roofline:
            times_us = np.maximum(times_us, times.floors_us(matrix, self.model.roofline))
        further_error = _SCALED_ERROR if self._scaling or fitted else _TRANSFER_ERROR
        for op, time_us in zip(ops, times_us.tolist(), strict=True):
            kind, is_modelled = scored_kind(op.call.name), model.covers(op.call.name)
            is_streaming = op.call.name in (FUSED, *OPTIMIZER_TRAFFIC)
            error = _STREAMING_ERROR if is_streaming else _ROOFLINE_ERROR
            error = model.errors.get(kind, _DEFAULT_ERROR) if is_modelled else error
            error = error if self._is_measured else math.hypot(error, further_error)
            error = fitted.errors.get(kind, error) if fitted and is_modelled else error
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
            factor = factor if self.knows_defaults or self._is_measured else 1
            error = (isolated.high_us - isolated.low_us) / isolated.time_us / _INTERVAL_DEVIATIONS
            if self.model.basis == "spec" and not self.knows_defaults:
                error = math.hypot(_DEFAULT_ERROR, _SCALED_ERROR)  # The rest is `shared_error`.
            least_us = self.model.floor_us(cudnn_problem(conv, self.model), isolated)
            time_us = max(isolated.time_us * factor, least_us)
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
