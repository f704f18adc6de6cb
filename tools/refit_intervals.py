"""Repeat the last step of training for the shipped models, and keep their weights.

That step fits the intervals and the workspace margins to the validation split. Run it in a checkout
after changing how either is computed.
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
from seer.training.workspace_rules import fit_workspace_margins

DATA = Path(__file__).parent.parent / "data"


def refit(gpu: str, tables: Path, inherited_margins: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a shipped model's `model.json`, and return its margins."""
    metadata, arrays = read_model(folder := find_model(gpu))
    stored = metadata["kernels"]
    stored["spreads"] = SPREADS._asdict()
    model, dataset = Model(metadata, arrays), load_dataset([tables])
    kernels, features = model.kernel_model, feature_matrix(dataset.convs, model.peak_rates)
    rows = dataset.rows.query("timed and split == 'validation'")
    rows = with_variant_indices(with_variants(rows), kernels.catalog)
    algorithms = [AlgorithmTrees(**entry) for entry in metadata["algorithms"]["heads"]]
    forest = Forest(arrays, [COLUMN[name] for name in metadata["features"]])
    stored["intervals"] = fit_intervals(kernels, rows, features, algorithms, forest)
    margins = {**fit_workspace_margins(kernels, rows, features), **inherited_margins}
    stored["workspace_margins"] = margins
    save_model(folder, metadata, arrays)
    return margins


if __name__ == "__main__":
    refit("H200", DATA / "h200/calibration", refit("H100", DATA / "h100", {}))
