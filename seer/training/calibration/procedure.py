"""The steps of every calibration: naming the GPU, choosing a base, and adopting the result."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seer.core.errors import InputError, quoted
from seer.core.gpu_names import checked_name, chip_of, short_name
from seer.prediction import registry, user_models
from seer.prediction.model import Model, StoredModel, read_checked, save_model
from seer.training.calibration import report
from seer.training.calibration.previous import ActiveModel, has_engines_of, previous_models
from seer.training.calibration.report import Scores
from seer.training.dataset import Dataset
from seer.training.model_folder import check_folder, describe_saved

Scorer = Callable[[ActiveModel | None], Iterable[Scores]]
"""Scores the new model beside a previous one or, given None, beside its base."""


def measurement_scorer(
    model: StoredModel, base: StoredModel, dataset: Dataset, split: str
) -> Scorer:
    """Return a scorer that uses one split of seer's own measurements."""
    base_engines = base if has_engines_of(base.metadata, model.metadata) else None
    default = ActiveModel("the base", base, base_engines)
    return lambda previous: report.of_measurements(
        Model(*model), previous or default, dataset, split
    )


def shipped_base(target: Mapping[str, Any]) -> Path:
    """Return the GPU's own shipped model, unless only the reference GPU's has the same kernels."""
    reference = registry.find_model(registry.REFERENCE_GPU)
    kernels = list(target.get("capability", ())), target.get("cudnn_version", "")

    def differs(folder: Path) -> bool:
        metadata = registry.read_metadata(folder)
        return (metadata["capability"], metadata["cudnn_version"]) != kernels

    return min((registry.shipped_model(target["device_name"]) or reference, reference), key=differs)


@dataclass(frozen=True)
class Calibration:
    """The options of one calibration, and the callbacks through which it reaches its caller."""

    gpu: str | None
    """The user's name for the GPU."""
    out: Path | None
    base: Path | None
    say: Callable[[str], None]
    warn: Callable[[str], None]
    progress: Callable[[str, float], None]
    protect_inputs: Callable[[Iterable[Path]], None]
    """Receives files that are read, and so must not be written over."""
    before_saving: Callable[[], None]
    """Is called before the last writes, which must all happen or none."""
    on_adopted: Callable[[Path], None] = lambda folder: None
    """Receives the folder of a new model that has taken the place of the earlier ones."""

    def gpu_name(self, device_name: str) -> str:
        """Return the new model's name for its GPU. The user's will do, unless it is another's."""
        spec = self.gpu and registry.find_spec(self.gpu)
        if spec and chip_of(spec.device_name) != chip_of(device_name):
            raise InputError(f"the GPU is the {device_name}, not {quoted(self.gpu)}")
        return self.gpu or short_name(checked_name(device_name))

    def read_base(self, target: Mapping[str, Any]) -> StoredModel:
        """Read the user's base model, or else the shipped one that suits the target GPU."""
        folder = self.base or shipped_base(target)
        self.protect_inputs([folder / registry.METADATA_FILE])
        return read_checked(folder)

    def output_folder(self, metadata: Mapping[str, Any]) -> Path:
        """Return the folder for the new model, after checking that nothing in it would be lost."""
        folder = self.out or Path(user_models.home()) / user_models.name_for(metadata)
        check_folder(folder, {**metadata, "basis": "calibrated"})
        return folder

    def adopt_unless_worse(self, folder: Path, model: StoredModel, score: Scorer) -> list[Scores]:
        """Save and register the model, unless it scores worse than one that it would replace.

        Returns the scores that decided.
        """
        reports = []
        for previous in previous_models(model.metadata, self.out):
            reports.append(list(score(previous)))
            if reason := report.why_worse(reports[-1]):
                self.before_saving()
                self.say(
                    f"keeping {previous.name}, since the new model scores worse on the same "
                    f"held-out rows: {reason}"
                )
                self._save_unregistered(model)
                return reports[-1]
        scores = reports[0] if reports else list(score(None))
        self.before_saving()
        self._save_and_register(folder, model)
        return scores

    def _save_and_register(self, folder: Path, model: StoredModel) -> None:
        save_model(folder, *model)
        self.on_adopted(folder)
        self.say(describe_saved(folder, model.metadata))
        try:
            user_models.add_model(folder, model.metadata)
        except OSError as error:
            self.warn(
                f"{user_models.home()}: {error.strerror}; use the model with --model {folder}"
            )
            return
        if next(iter(registry.models_of(model.metadata["gpu"]))) == folder.resolve():
            self.say("predictions for that GPU use it now; `seer gpus --forget` undoes that")
        else:
            self.say(
                "it predicts only the fastest time and names no candidate, so another model "
                f"stays in use; try --model {folder}"
            )

    def _save_unregistered(self, model: StoredModel) -> None:
        """Save a rejected model, but only if `out` was given and holds no other."""
        if self.out is None or (self.out / registry.METADATA_FILE).exists():
            return
        with suppress(InputError):
            for entry in user_models.entries():
                if entry.model == self.out.resolve():  # It is left from a model that was deleted.
                    entry.path.unlink()
        save_model(self.out, *model)
        self.say(f"the new model is saved, and used only with --model {self.out}")
