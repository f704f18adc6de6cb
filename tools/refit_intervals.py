"""Repeat the last step of training for the shipped models, and keep their weights.

That step fits the intervals, and the rules and margins of the engines' workspaces. Run it in a
checkout after changing how one of them is computed.
"""

from pathlib import Path
from typing import Any

from seer.prediction.algorithms import AlgorithmTrees
from seer.prediction.features import COLUMN, feature_matrix
from seer.prediction.forest import Forest
from seer.prediction.model import Model, read_model, save_model
from seer.prediction.registry import find_model
from seer.training.dataset import load_dataset
from seer.training.fit import SPREADS
from seer.training.intervals import fit_intervals
from seer.training.launches import with_variant_indices, with_variants
from seer.training.workspace_rules import fit_workspace_margins, fit_workspace_rules

DATA = Path(__file__).parent.parent / "data"


def refit(gpu: str, tables: Path, base: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a shipped model's `model.json`, and return its entry `kernels`.

    `base` is that entry of the model that it was fine-tuned from, whose workspaces prevail.
    """
    metadata, arrays = read_model(folder := find_model(gpu))
    stored: dict[str, Any] = metadata["kernels"]
    model, dataset = Model(metadata, arrays), load_dataset([tables])
    catalog, features = model.kernel_model.catalog, feature_matrix(dataset.convs, model.peak_rates)
    rows = with_variant_indices(with_variants(dataset.rows.query("split != 'test'")), catalog)
    rules = fit_workspace_rules(rows.query("split == 'train'"), features, catalog)
    stored |= {"spreads": SPREADS._asdict(), "workspaces": rules, "workspace_margins": {}}
    kernels = Model(metadata, arrays).kernel_model
    rows = rows.query("timed and split == 'validation'")
    algorithms = [AlgorithmTrees(**entry) for entry in metadata["algorithms"]["heads"]]
    forest = Forest(arrays, [COLUMN[name] for name in metadata["features"]])
    stored["intervals"] = fit_intervals(kernels, rows, features, algorithms, forest)
    stored["workspace_margins"] = fit_workspace_margins(kernels, rows, features)
    for key in ("workspaces", "workspace_margins"):
        stored[key] = {**stored[key], **base.get(key, {})}
    save_model(folder, metadata, arrays)
    return stored


if __name__ == "__main__":
    refit("H200", DATA / "h200/calibration", refit("H100", DATA / "h100", {}))
