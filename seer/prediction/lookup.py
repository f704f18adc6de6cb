"""Choose and cache the model for a GPU: the user's own, a shipped one, or one from its specs."""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path

from seer.core.errors import InputError, SeerError, quoted
from seer.cuda.gpus import driver_cuda_major, visible_gpus
from seer.prediction import registry, user_models
from seer.prediction.from_specs import from_spec
from seer.prediction.model import Model, StoredModel, Target, load_model, read_model
from seer.prediction.nearest import nearest_folder, proposing_for, with_listed_engines
from seer.prediction.registry import METADATA_FILE, find_spec, is_model_of, known_gpus
from seer.prediction.specs import GpuSpec


def choose_model(
    gpu: str | None,
    folder: str | os.PathLike[str] | None,
    level: str = "algo",
    cudnn_version: str | None = None,
) -> Model:
    """Return the model in `folder`, or else the GPU's preferred model that has the level.

    `gpu` defaults to this machine's first. If a model has the engines of `cudnn_version`, which
    defaults to the installed one, then models with the engines of other versions are skipped.
    """
    if gpu is not None and not isinstance(gpu, str):
        raise InputError(f"gpu must be a name, not {quoted(gpu)}; known GPUs: {known_gpus()}")
    if folder is None:
        return _preferred_model(gpu, level, cudnn_version, user_models.stamp())
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"model must be the path of a folder, not {quoted(folder)}")
    model = _load_cached(registry.folder_of(folder).absolute())
    if gpu is not None and not model.is_of(gpu):
        raise InputError(f"the model in {folder} is for the {model.gpu}, not {quoted(gpu)}")
    return model


def choose_engine_model(
    gpu: str | None,
    folder: str | os.PathLike[str] | None,
    cudnn_version: str | None,
    may_start_cuda: bool = False,
) -> Model:
    """Return the model that ranks a GPU's engines under a cuDNN, or that proposes them.

    The version defaults to the installed one for this machine's GPU, and else to the model's own.
    A GPU that is named counts as this machine's only with `may_start_cuda`.
    """
    local = visible_gpus() if gpu is None and folder is None else []
    if local and (version := cudnn_version or _installed_cudnn()):
        target = Target(local[0].name, local[0].capability, version)
        nearest, spec = nearest_model(target), find_spec(target.gpu)
        if not spec or nearest.capability[0] == target.capability[0]:
            return nearest
        estimated = with_listed_engines(choose_model(spec.gpu, None), version)
        return estimated.for_target(target) if estimated.engines else nearest
    chosen = choose_model(gpu, folder, "engine", cudnn_version)
    model = with_listed_engines(chosen, cudnn_version)
    if not model.engines:
        return model
    if not cudnn_version and may_start_cuda:
        installed = _installed_cudnn()
        differs = installed not in (None, model.cudnn_version)
        if differs and _is_installed(model.gpu, model.device_name):
            cudnn_version, model = installed, with_listed_engines(chosen, installed)
    if cudnn_version in (None, model.cudnn_version):
        return model
    target = Target(model.gpu, model.capability, str(cudnn_version))
    is_measured = folder is None and model.basis != "spec"
    return nearest_model(target) if is_measured else model.for_target(target)


def nearest_model(target: Target) -> Model:
    """Return the model with engines that was measured on a target, or the nearest, to propose."""
    return proposing_for(_load_cached(_nearest_folder(target, user_models.stamp())), target)


@functools.lru_cache(maxsize=16)
def _nearest_folder(target: Target, _stamp: object) -> Path:
    return nearest_folder(target)


def checked_cudnn_version(version: object) -> str | None:
    """Turn a user's version of cuDNN 9, such as `9.24` or `92400`, into the form `9.24.0`."""
    if version is None:
        return None
    if isinstance(version, float):
        raise InputError(f'give cudnn as text, such as "9.20", not as the number {version}')
    text = str(version).strip() if isinstance(version, str | int) else ""
    dotted = re.fullmatch(r"9\.([0-9]{1,2})(?:\.([0-9]{1,2})(?:\.[0-9]+)?)?", text)
    if match := dotted or re.fullmatch(r"9([0-9]{2})([0-9]{2})", text):
        return f"9.{int(match[1])}.{int(match[2] or 0)}"
    raise InputError(
        f"cudnn must be a version of cuDNN 9, such as 9.24, 9.24.0 or 92400, not {quoted(version)}"
    )


def _load_cached(folder: Path) -> Model:
    """Load a model, or reuse the loaded one if its `model.json` has not changed."""
    try:
        status = (folder / METADATA_FILE).stat()
    except OSError:
        return load_model(folder)  # Raises, and says what is wrong.
    return _load_version(folder, (status.st_ino, status.st_mtime_ns))


@functools.lru_cache(maxsize=8)
def _load_version(folder: Path, _version: tuple[int, int]) -> Model:
    return load_model(folder)


@functools.lru_cache(maxsize=16)
def _preferred_model(
    gpu: str | None, level: str, cudnn_version: str | None, _stamp: object
) -> Model:
    if gpu is None:
        gpus = visible_gpus()
        if not gpus:
            raise InputError(f"this machine has no GPU, so name one; known GPUs: {known_gpus()}")
        gpu = gpus[0].name
    if models := registry.models_of(gpu):
        versions = {
            folder: metadata.get("cudnn_version")
            for folder, metadata in models.items()
            if registry.has_engines(metadata)
        }
        if not cudnn_version and len(set(versions.values())) > 1 and _is_installed(gpu, gpu):
            cudnn_version = _installed_cudnn()
        skipped = set()
        if cudnn_version in versions.values():
            skipped = {folder for folder, version in versions.items() if version != cudnn_version}
        eligible = versions if versions and level == "engine" else models
        return _load_cached(next(folder for folder in eligible if folder not in skipped))
    if spec := find_spec(gpu):
        return _model_from_spec(spec)
    raise registry.unknown_gpu(gpu)


@functools.cache
def _reference() -> StoredModel:
    return read_model(registry.find_model(registry.REFERENCE_GPU))


@functools.lru_cache(maxsize=8)
def _model_from_spec(spec: GpuSpec) -> Model:
    return Model(*from_spec(_reference(), spec))


def _installed_cudnn() -> str | None:
    """Return cuDNN's version, if this machine has cuDNN and a driver. This does not start CUDA."""
    if driver_cuda_major():
        from seer.cuda import cudnn

        with suppress(SeerError):
            return cudnn.library().version
    return None


def _is_installed(gpu: str, device_name: str) -> bool:
    """Return whether this machine has the GPU.

    This starts CUDA, which can take longer than all the rest of a command.
    """
    with suppress(SeerError):
        return any(is_model_of(local.name, gpu, device_name) for local in visible_gpus())
    return False
