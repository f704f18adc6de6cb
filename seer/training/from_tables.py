"""Make the model that `seer train` saves: from scratch, or by fine-tuning as calibration does."""

from collections.abc import Callable, Sequence
from pathlib import Path

from seer.prediction.model import Model, StoredModel, read_checked
from seer.training.calibration import report
from seer.training.calibration.finetune import fine_tune
from seer.training.calibration.previous import has_engines_of
from seer.training.calibration.procedure import measurement_scorer, shipped_base
from seer.training.dataset import load_dataset, load_kernels, load_survey
from seer.training.fit import Progress, fit_model
from seer.training.model_folder import check_folder

NEAREST = "nearest"
"""In place of a base's folder: the shipped model that suits the tables' GPU."""
_EPOCHS = 30
_LEAST_GAIN = 0.01
"""A few hundred validation problems cannot tell a smaller gain from a loss."""


def train_for_folder(
    tables: Sequence[Path],
    out: Path,
    base: str | None,
    epochs: int | None,
    say: Callable[[str], None],
    progress: Progress,
) -> StoredModel:
    """Train a model, after checking that it may replace whatever `out` holds.

    A base of the same GPU and cuDNN is returned instead, unless it is clearly beaten.
    """
    dataset = load_dataset(tables)
    target, count = dataset.provenance[0], len(dataset.convs)
    check_folder(out, target | {"basis": "measured" if base is None else "calibrated"})
    if base is None:
        kernels, survey = load_kernels(tables), load_survey(tables, dataset)
        say(f"training on the tables of {count} problems")
        return fit_model(dataset, kernels, survey, epochs or _EPOCHS, progress)
    folder = shipped_base(target) if base == NEAREST else Path(base)
    start = read_checked(folder)
    say(f"fine-tuning the model in {folder} on the tables of {count} problems")
    model = fine_tune(start, tables, dataset, progress, epochs)
    if Model(*start).is_of(target["device_name"]) and has_engines_of(start.metadata, target):
        scores = list(measurement_scorer(model, start, dataset, "validation")(None))
        if reason := report.why_worse(scores, _LEAST_GAIN):
            say(f"keeping the base's weights, since the new ones are not clearly better: {reason}")
            return start._replace(metadata=start.metadata | {"basis": "calibrated"})
    return model
