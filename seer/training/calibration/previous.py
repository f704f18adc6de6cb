"""Find the models that a calibration would replace, and so must not be worse than."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from seer.core.errors import InputError
from seer.prediction import registry
from seer.prediction.from_specs import from_spec
from seer.prediction.model import StoredModel, read_checked, read_model

Metadata = Mapping[str, Any]


class ActiveModel(NamedTuple):
    """The models that now predict each level for a GPU, with a name for messages."""

    name: str
    algorithms: StoredModel
    engines: StoredModel | None
    """The model that ranks engines, if its engines' names are those of the new model."""


def has_engines_of(old: Metadata, new: Metadata) -> bool:
    """Return whether the old model ranks engines, and their names hold for the new one."""
    return (
        registry.has_engines(old)
        and tuple(old["capability"]) == tuple(new["capability"])
        and old["cudnn_version"] == new["cudnn_version"]
    )


def _folder_in_use(gpu: str, new: Metadata) -> Path | None:
    models = registry.models_of(gpu)
    if registry.is_best_only(new):  # It never comes before a model that ranks.
        models = {
            path: metadata for path, metadata in models.items() if registry.is_best_only(metadata)
        }
    elif any(has_engines_of(metadata, new) for metadata in models.values()):
        models = {
            path: metadata
            for path, metadata in models.items()
            if has_engines_of(metadata, new) or not registry.has_engines(metadata)
        }
    return next(iter(models), None)


def _active_model(gpu: str, new: Metadata) -> ActiveModel | None:
    models = registry.models_of(gpu)
    if folder := _folder_in_use(gpu, new):
        stored = read_checked(folder)
        path = next(
            (path for path, metadata in models.items() if has_engines_of(metadata, new)), None
        )
        engines = stored if path == folder else read_checked(path) if path else None
        return ActiveModel(f"the model in {folder}", stored, engines)
    if not models and (spec := registry.find_spec(gpu)):
        stored = from_spec(read_model(registry.find_model(registry.REFERENCE_GPU)), spec)
        engines = stored if has_engines_of(stored.metadata, new) else None
        return ActiveModel(f"the estimate from the {spec.gpu}'s specifications", stored, engines)
    return None


def previous_models(new: Metadata, out: Path | None) -> list[ActiveModel]:
    """List the models in use for either name of the GPU, and the one that `out` holds.

    A damaged one is skipped, since replacing it loses nothing.
    """
    models = []
    for gpu in dict.fromkeys((new["gpu"], new["device_name"])):
        with suppress(InputError):
            models.append(_active_model(gpu, new))
    if out:
        with suppress(InputError):
            stored = read_checked(out)
            engines = stored if has_engines_of(stored.metadata, new) else None
            models.append(ActiveModel(f"the model in {out.resolve()}", stored, engines))
    distinct: dict[str, ActiveModel] = {}
    for previous in filter(None, models):
        distinct.setdefault(previous.name, previous)
    return list(distinct.values())
