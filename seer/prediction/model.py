"""Load and save a GPU's model: a folder with `model.json` and an `.npz` of its trees and nets.

Nothing in it is a pickle.
"""

import copy
import hashlib
import json
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.errors import InputError
from seer.core.gpu_names import short_name
from seer.core.io.files import copy_permissions, replacing, write_text
from seer.core.problem import DTYPES, Conv
from seer.prediction.algorithms import AlgorithmModel
from seer.prediction.archives import decode_arrays, read_members, reporting_damage
from seer.prediction.catalog import Variant
from seer.prediction.encoding import Arrays
from seer.prediction.engines import EngineModel
from seer.prediction.errata import Errata, errata_for, wrong_results
from seer.prediction.estimates import Estimate, TimeTransfer, no_transfer
from seer.prediction.features import COLUMN, PeakRates, feature_matrix
from seer.prediction.forest import Forest
from seer.prediction.kernel_model import KernelModel
from seer.prediction.regions import Coverage
from seer.prediction.registry import METADATA_FILE, find_spec, is_model_of, read_metadata
from seer.prediction.roofline import Roofline, uses_transform
from seer.prediction.specs import shipped_specs
from seer.prediction.transfer import Transfer

_ARRAYS_FILE = "arrays-{}.npz"
_PROBE = Conv(n=8, c=64, h=28, w=28, k=64, r=3, s=3, dtype="fp32")


def _roofline(metadata: Mapping[str, Any], measured: PeakRates) -> Roofline | None:
    """Return the GPU's roofline from its specifications, or else from its measured rates.

    The measured rates in a transferred model are the source GPU's, so they bound nothing.
    """
    transferred = "transfer" in metadata
    if spec := find_spec(metadata["device_name"], None if transferred else shipped_specs()):
        return Roofline.of_spec(spec)
    return None if transferred else Roofline.of_measured(measured)


class Target(NamedTuple):
    """The GPU and the version of cuDNN that engines are wanted for."""

    gpu: str
    capability: tuple[int, ...]
    cudnn_version: str

    def __str__(self) -> str:
        return f"{short_name(self.gpu)} with cuDNN {self.cudnn_version}"


class Model:
    """The model of one GPU under one cuDNN version, validated and ready to estimate.

    `algorithms` and `engines` estimate the two levels. `basis` is `measured`, `calibrated` or
    `spec`, by where its knowledge of the GPU comes from.
    """

    proposes_for: Target | None = None
    """The other GPU or cuDNN that it stands in for. Its engines are then only proposals to time."""

    def __init__(self, metadata: Mapping[str, Any], arrays: Arrays) -> None:
        self.gpu = str(metadata["gpu"])
        self.device_name = str(metadata["device_name"])
        self.cudnn_version = str(metadata["cudnn_version"])
        self.basis = str(metadata["basis"])
        self.trained_on: Mapping[str, Any] = metadata["trained_on"]
        self.capability = tuple(metadata["capability"])
        self.has_tf32 = self.capability >= (8, 0)
        self.peak_rates = peaks = PeakRates(**metadata["machine"])
        rates = [peaks.flops_per_us[dtype] for dtype in DTYPES]
        rates += [peaks.sm_count, peaks.bytes_per_us, peaks.latency_us]
        if not all(0 < rate < math.inf for rate in rates):
            raise ValueError("the GPU's rates are not positive numbers")
        columns = [COLUMN[name] for name in metadata["features"]]
        forest, memory_bytes = Forest(arrays, columns), int(metadata["memory_bytes"])
        algorithms = metadata["algorithms"]["heads"]
        self.coverage = Coverage(metadata["algorithms"])
        self._wrong_results = tuple(wrong_results(metadata))
        self.roofline = _roofline(metadata, peaks)
        self.kernel_model = kernels = KernelModel(
            metadata["kernels"], arrays, columns, peaks.sm_count
        )
        if len(algorithms) != len(metadata["kernels"]["routes"]):
            raise ValueError("its variant classifier does not fit its algorithms")
        # Arrays of the wrong shape show only when they are used.
        kernels.algorithm_times(feature_matrix([_PROBE], peaks), [0], [len(algorithms) - 1], [0])

        self.engines: EngineModel | None = None
        if "engine" in kernels.intervals:
            self.engines = EngineModel(kernels, self.errata, memory_bytes)
        self.transfer: Transfer | None = None
        transfer_algorithms: TimeTransfer = no_transfer
        if "transfer" in metadata:
            self.transfer = transfer = Transfer(
                metadata["transfer"], arrays, columns, self.engines, kernels.catalog.tensor_core
            )
            transfer_algorithms, self.engines = transfer.apply_to_algorithms, None
            if transfer.has_engines:
                self.engines = EngineModel(kernels, self.errata, memory_bytes, transfer.apply)
        self.algorithms = AlgorithmModel(
            algorithms, memory_bytes, forest, kernels, transfer_algorithms
        )

    @property
    def best_only(self) -> bool:
        """Whether the model predicts only the best candidate's time, and so ranks nothing."""
        return bool(self.transfer and self.transfer.best_only)

    def require_engines(self) -> EngineModel:
        """Return `engines`, or raise an InputError that says why the model has none."""
        if self.engines:
            return self.engines
        if self.transfer:
            raise InputError(
                f"no engine was measured on the {self.gpu}, and engines differ between GPUs: "
                "use the level algo, or run `seer calibrate` on that GPU"
            )
        raise InputError("this model ranks algorithms only: use the level algo, or train it anew")

    def is_of(self, gpu: str) -> bool:
        return is_model_of(gpu, self.gpu, self.device_name)

    def for_target(self, target: Target) -> "Model":
        """Return this model if it was measured on a target, or else a copy that proposes for it."""
        if self.is_of(target.gpu) and self.cudnn_version == target.cudnn_version:
            return self
        model = copy.copy(self)
        model.proposes_for, model.has_tf32 = target, target.capability >= (8, 0)
        return model

    def errata(self) -> Errata:
        """Return what is barred where the engines will run, with this model's own wrong results."""
        where = self.proposes_for or self
        return errata_for(where.capability, where.cudnn_version, self._wrong_results)

    def variant_of(self, estimate: Estimate) -> Variant:
        """Return the kernel variant that a candidate most likely runs."""
        return self.kernel_model.catalog.variants[estimate.variant_index]

    def floor_us(self, conv: Conv, estimate: Estimate) -> float:
        """Return the shortest time that the GPU's peak rates allow for a candidate."""
        if not self.roofline:
            return 0
        kernel = self.variant_of(estimate).kernel if estimate.algo is None else ""
        return self.roofline.floor_us(conv, uses_transform(conv.pass_, estimate.candidate, kernel))


class StoredModel(NamedTuple):
    """The contents of a model's two files."""

    metadata: dict[str, Any]
    arrays: dict[str, NDArray[Any]]


def read_model(folder: Path) -> StoredModel:
    """Read a model's files, without checking that their contents fit together."""
    metadata = read_metadata(folder)
    path = folder / Path(str(metadata.get("arrays"))).name
    if not path.is_file():
        raise InputError(f"the model in {folder} is damaged: {path.name} is missing")
    members = read_members(path)
    with reporting_damage(path):
        return StoredModel(metadata, decode_arrays(members))


def read_checked(folder: Path) -> StoredModel:
    """Read a model's files, and check that a `Model` can be built from them."""
    _build(folder, stored := read_model(folder))
    return stored


def load_model(folder: Path) -> Model:
    """Read and build a model, or raise an InputError that says what is wrong with it."""
    return _build(folder, read_model(folder))


def _build(folder: Path, stored: StoredModel) -> Model:
    if "sweep" in stored.metadata:
        raise InputError(f"the model in {folder} is of a sweep, not of cuDNN's convolutions")
    with reporting_model_damage(folder):
        return Model(*stored)


def reporting_model_damage(folder: Path) -> AbstractContextManager[None]:
    """Report the errors that malformed content raises in the block as damage to this model."""
    return reporting_damage(f"the model in {folder}")


def save_model(folder: Path, metadata: Mapping[str, Any], arrays: Arrays) -> None:
    """Write a model atomically.

    The arrays' file is named by its content, so replacing `model.json` switches models at once.
    """
    digest = hashlib.blake2b(b"".join(array.tobytes() for array in arrays.values()), digest_size=4)
    path = folder / _ARRAYS_FILE.format(digest.hexdigest())
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
    write_text(folder / METADATA_FILE, json.dumps({**metadata, "arrays": path.name}) + "\n")
    for old in folder.glob(_ARRAYS_FILE.format("?" * 8)):
        if old != path:
            copy_permissions(old, path)
            old.unlink()
