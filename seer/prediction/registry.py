"""List the shipped and registered models and specifications, and match GPU names to them."""

import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from seer.core.errors import InputError, quoted
from seer.core.format_version import newer_format
from seer.core.gpu_names import chip_of, display_name, name_key
from seer.prediction import user_models
from seer.prediction.specs import GpuSpec, shipped_specs

FORMAT = 3
"""The format of a model with a transfer to another GPU."""
TRAINED_FORMAT = 2
"""The format of a trained model, and the oldest that any release has written."""
SWEEP_FORMAT = 4
"""The format of a model of a user's own kernels, which `seer.sweep` reads."""
SCALED_FORMAT = 5
"""The format of a model whose transfer starts from a scaling by specifications."""
REFERENCE_GPU = "H100"
"""The GPU whose model the others start from."""
METADATA_FILE = "model.json"

_SHIPPED = Path(__file__).parent.parent / "models"
ESTIMATES = _SHIPPED / "estimates"
"""The folder of what is known about the GPUs that were never measured."""


def folder_of(model: str | os.PathLike[str]) -> Path:
    """Return a model's folder, given either the folder or the `model.json` in it."""
    path = Path(model)
    return path.parent if path.name == METADATA_FILE else path


def read_metadata(folder: Path) -> dict[str, Any]:
    """Read a model's `model.json`, refusing a format that this seer does not read."""
    path = folder / METADATA_FILE
    try:
        metadata = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{folder} is not a model's folder: it has no {METADATA_FILE}") from error
    except (ValueError, RecursionError, OSError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if (
        not isinstance(metadata, dict)
        or type(metadata.get("format")) is not int
        or metadata["format"] < 1
    ):
        raise InputError(f"{path} is damaged: it has no format version")
    if metadata["format"] > SCALED_FORMAT:
        raise newer_format(path, "model", metadata["format"], SCALED_FORMAT)
    if metadata["format"] < TRAINED_FORMAT:
        raise InputError(
            f"{path} has model format {metadata['format']}, which seer no longer reads: run "
            "`seer train` on its tables again, with another --out"
        )
    return metadata


def shipped_folders() -> list[Path]:
    return sorted(path.parent for path in _SHIPPED.glob(f"*/{METADATA_FILE}"))


def shipped_models() -> dict[Path, dict[str, Any]]:
    """Return the metadata of each shipped model, by folder."""
    return {folder: read_metadata(folder) for folder in shipped_folders()}


@functools.cache
def _driver_keys() -> dict[str, str]:
    """Map the key of each shipped GPU's short name to that of the driver's name for it."""
    return {name_key(spec.gpu): name_key(spec.device_name) for spec in shipped_specs()}


def is_model_of(gpu: str, name: str, device_name: str) -> bool:
    """Return whether `gpu` is a spelling of either of a model's two names for its GPU.

    A short name such as `A100` also finds a model that has only the driver's name for that GPU.
    """
    key = name_key(gpu)
    return key == name_key(name) or name_key(device_name) in (key, _driver_keys().get(key))


def shipped_model(gpu: str) -> Path | None:
    """Return the folder of a GPU's shipped model, if it has one.

    Folders are named by the GPU's `name_key`, so that no other model has to be read. The
    specifications lead from the driver's name for a GPU to its short one.
    """
    spec = find_spec(gpu, shipped_specs())
    folder = _SHIPPED / name_key(spec.gpu if spec else gpu)
    return folder if (folder / METADATA_FILE).is_file() else None


def registered_models(gpu: str | None = None) -> dict[Path, dict[str, Any]]:
    """Return the metadata of the user's registered models by folder, newest first.

    A model is left out if its folder is gone, or now holds another GPU's model.
    """
    models = {}
    for entry in user_models.entries():
        wanted = gpu is None or is_model_of(gpu, entry.gpu, entry.device_name)
        if wanted and entry.model and (entry.model / METADATA_FILE).is_file():
            metadata = read_metadata(entry.model)
            if metadata.get("gpu") == entry.gpu:
                models[entry.model] = metadata
    return models


def has_engines(metadata: Mapping[str, Any]) -> bool:
    """Return whether a model ranks engines. Missing keys are reported when it is loaded."""
    transfers_engines = metadata.get("transfer", {}).get("engines", True)
    return bool(transfers_engines and "engine" in metadata.get("kernels", {}).get("intervals", ()))


def is_best_only(metadata: Mapping[str, Any]) -> bool:
    """Return whether a model predicts only the best candidate's time, and so ranks nothing."""
    return bool(metadata.get("transfer", {}).get("best_only"))


def models_of(gpu: str) -> dict[Path, dict[str, Any]]:
    """Return the metadata of a GPU's models by folder, in order of preference.

    The user's come first, then the shipped one, then those of the user's that rank nothing.
    """
    models = registered_models(gpu)
    if folder := shipped_model(gpu):
        models[folder] = read_metadata(folder)
    return dict(sorted(models.items(), key=lambda entry: is_best_only(entry[1])))


def specs() -> list[GpuSpec]:
    """Return the user's GPU specifications, followed by the shipped ones."""
    return [*(entry.spec for entry in user_models.entries() if entry.spec), *shipped_specs()]


def find_spec(gpu: str, among: Sequence[GpuSpec] | None = None) -> GpuSpec | None:
    """Return a GPU's specifications. By default, the user's come before the shipped ones."""
    known = specs() if among is None else among
    return next((spec for spec in known if is_model_of(gpu, spec.gpu, spec.device_name)), None)


def gpu_names() -> list[str]:
    """Return the name of each GPU that has a model or specifications."""
    names = [metadata["gpu"] for metadata in shipped_models().values()]
    names += [entry.gpu for entry in user_models.entries()] + [spec.gpu for spec in shipped_specs()]
    return list(dict.fromkeys(names))


def is_known(gpu: str) -> bool:
    return bool(find_spec(gpu) or models_of(gpu))


def known_gpus() -> str:
    """Return the names of all known GPUs, for an error message."""
    return ", ".join(gpu_names())


def spec_only_gpus(models: Iterable[Mapping[str, Any]]) -> Iterator[GpuSpec]:
    """Yield the specifications of the GPUs that none of these models is for, once each."""
    listed = {name_key(str(model.get(key))) for model in models for key in ("gpu", "device_name")}
    for spec in specs():
        if not {name_key(spec.gpu), name_key(spec.device_name)} & listed:
            listed.add(name_key(spec.gpu))
            yield spec


def forget(gpu: str) -> list[user_models.RegistryEntry]:
    """Unregister the user's models and specifications of a GPU. The models' files stay."""
    entries = [e for e in user_models.entries() if is_model_of(gpu, e.gpu, e.device_name)]
    if not entries:
        raise InputError(f"you have no model or specifications of the GPU {quoted(gpu)}")
    for entry in entries:
        entry.path.unlink()
    return entries


def similar_names(gpu: str) -> str:
    """Return a remark that names the known GPUs with the same model number, if there are any."""
    names = [display_name(name) for name in gpu_names() if chip_of(name) == chip_of(gpu)]
    return f" (did you mean {' or '.join(names)}?)" if names else ""


def unknown_gpu(gpu: str) -> InputError:
    return InputError(
        f"there is no model for the GPU {quoted(gpu)}{similar_names(gpu)}: `seer calibrate` makes "
        f"one, and `seer gpus --add` takes its specifications; known GPUs: {known_gpus()}"
    )


def find_model(gpu: str) -> Path:
    """Return the folder of a GPU's shipped model, or raise InputError."""
    if folder := shipped_model(gpu):
        return folder
    raise unknown_gpu(gpu)
