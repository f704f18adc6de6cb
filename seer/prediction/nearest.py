"""Find the model that proposes engines for a GPU and a cuDNN that may have no model of their own.

Most engines keep their names from one version of cuDNN 9 to the next, and many exist on several
GPUs. Their times do not carry over, so such a model's ranking is only a list of engines to time.
On another architecture, that list is made of the engines which a survey found there.
"""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seer.core.errors import InputError
from seer.core.gpu_names import chip_of
from seer.prediction import registry
from seer.prediction.errata import version_number
from seer.prediction.estimates import no_transfer
from seer.prediction.from_specs import reference_spec
from seer.prediction.model import Model, Target, reporting_model_damage


def nearest_folder(target: Target) -> Path:
    """Return the folder of the model with engines that is nearest to a target.

    The same GPU comes before the same architecture, and that before the closest architecture. Then
    the closest cuDNN decides, then the same chip, and last the order of preference in `registry`.
    """
    models = _with_engines(registry.models_of(target.gpu)) or _with_engines(
        registry.registered_models() | registry.shipped_models()
    )

    def distance(folder: Path) -> tuple[float, ...]:
        metadata = models[folder]
        with reporting_model_damage(folder):
            major, minor = metadata["capability"]
            version = version_number(metadata["cudnn_version"])
            return (
                abs(major - target.capability[0]),
                abs(10 * (major - target.capability[0]) + minor - target.capability[1]),
                abs(version - version_number(target.cudnn_version)),
                chip_of(metadata["gpu"]) != chip_of(target.gpu),
            )

    if not models:
        raise InputError("there is no model that ranks engines")
    return min(models, key=distance)


def proposing_for(model: Model, target: Target) -> Model:
    """Return a measured model as it proposes engines for a target, whose GPU will time them."""
    model = model.for_target(target)
    if not model.engines or model.capability[0] == target.capability[0]:
        return model
    from seer.prediction.engine_lists import nearest_lists
    from seer.prediction.listed_engines import ListedEngines

    lists = nearest_lists(target.capability, target.cudnn_version)
    own = nearest_lists(model.capability, model.cudnn_version)
    if not lists or not own:
        return model
    model, tensor_core = copy.copy(model), model.kernel_model.catalog.tensor_core
    model.engines = ListedEngines(
        lists, model.require_engines(), tensor_core, no_transfer, own, will_be_timed=True
    )
    return model


def with_listed_engines(model: Model, cudnn_version: str | None) -> Model:
    """Return a transferred model without engines with those of a survey, if there is one."""
    transfer = model.transfer
    if model.engines or not transfer or not transfer.source_engines:
        return model
    if not registry.find_spec(model.device_name):  # Its architecture is then only assumed.
        return model
    from seer.prediction.engine_lists import nearest_lists
    from seer.prediction.listed_engines import ListedEngines

    base = model.trained_on.get("base", {})
    if not (lists := nearest_lists(model.capability, cudnn_version or base.get("cudnn_version"))):
        return model
    measured = reference_spec(str(base.get("gpu")))
    own = nearest_lists(measured.capability, base.get("cudnn_version")) if measured else None
    model, tensor_core = copy.copy(model), model.kernel_model.catalog.tensor_core
    model.engines = ListedEngines(lists, transfer.source_engines, tensor_core, transfer.apply, own)
    model.cudnn_version, model.basis = lists.cudnn_version, "spec"
    return model


def _with_engines(models: Mapping[Path, dict[str, Any]]) -> dict[Path, dict[str, Any]]:
    return {folder: model for folder, model in models.items() if registry.has_engines(model)}
