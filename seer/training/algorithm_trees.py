"""Fit each legacy algorithm's trees, which predict its support, determinism and workspace."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.core.candidates import ALGORITHMS
from seer.measurement.tables.schema import WORKSPACES
from seer.prediction.algorithms import AlgorithmTrees
from seer.prediction.features import COLUMN
from seer.prediction.forest import Tree
from seer.training.dataset import Survey
from seer.training.regions import around_wrong, new_wrong_results
from seer.training.trees import Examples, constant, fit_boosted, fit_decision_tree

WORKSPACE_ROUNDS = 30
WORKSPACE_SETTINGS = {"eta": 0.3, "max_depth": 8, "gamma": 0.2, "min_child_weight": 3}
WORKSPACE_FEATURES = (
    *("aligned_ratio", "im2col_ratio", "fft_ratio", "fft_oblong_ratio", "fft_tile_ratio"),
    *("winograd_ratio", "w_ratio"),
)
"""Formulas for the workspace size. An algorithm's trees correct the one that fits it best."""
NEEDS_WORKSPACE_ROUNDS = 50
NEEDS_WORKSPACE_SETTINGS = {**WORKSPACE_SETTINGS, "eta": 0.2, "gamma": 0.1, "colsample_bynode": 0.5}


def _mean_deviation(values: NDArray[np.float64]) -> float:
    return float(np.abs(values - np.median(values)).mean()) if len(values) else 0.0


class _TreeFitter:
    """Fits algorithms one by one, and collects their ensembles for one forest."""

    def __init__(self, features: NDArray[np.float32]) -> None:
        self.features = features
        self.ensembles: list[list[Tree]] = []

    def _column(self, rows: pd.DataFrame, name: str) -> NDArray[np.float64]:
        return np.array(self.features[rows["problem"].to_numpy(), COLUMN[name]], dtype=float)

    def _examples(self, rows: pd.DataFrame, target: Any, split: str) -> Examples:
        chosen = (rows["split"] == split).to_numpy()
        return Examples(
            self.features[rows["problem"].to_numpy()[chosen]], np.asarray(target)[chosen]
        )

    def _add(self, trees: list[Tree]) -> int:
        self.ensembles.append(trees)
        return len(self.ensembles) - 1

    def _decision_tree(self, rows: pd.DataFrame, column: str, max_depth: int) -> int:
        rows = rows[rows[column].notna()]
        examples = self._examples(rows, rows[column].astype(bool), "train")
        return self._add(fit_decision_tree(examples, max_depth))

    def _boosted(self, rows: pd.DataFrame, target: Any, rounds: int, settings: Any) -> int:
        train, validation = (self._examples(rows, target, name) for name in ("train", "validation"))
        if len(values := np.unique(train.target)) == 1:
            return self._add(constant(values[0]))
        return self._add(fit_boosted(train, validation, rounds, settings))

    def fit(self, pass_: str, name: str, rows: pd.DataFrame) -> AlgorithmTrees:
        known = rows[rows["supported"] & rows["workspace_bytes"].notna()]
        needing = known[known["workspace_bytes"] > 0]
        ratio = needing["workspace_bytes"].to_numpy(float) / self._column(needing, "bytes")
        targets = {key: np.log(ratio / self._column(needing, key)) for key in WORKSPACE_FEATURES}
        formula = min(targets, key=lambda key: _mean_deviation(targets[key]))
        needs = (known["workspace_bytes"] > 0).to_numpy(float)
        wrong = new_wrong_results(rows, self.features)["problem"]
        return AlgorithmTrees(
            pass_=pass_,
            candidate=name,
            runs=self._decision_tree(rows, "supported", max_depth=16),
            deterministic=self._decision_tree(known, "deterministic", max_depth=8),
            needs_workspace=self._boosted(
                known, needs, NEEDS_WORKSPACE_ROUNDS, NEEDS_WORKSPACE_SETTINGS
            ),
            workspace=self._boosted(
                needing, targets[formula], WORKSPACE_ROUNDS, WORKSPACE_SETTINGS
            ),
            workspace_feature=formula,
            wrong=around_wrong(self.features[wrong.to_numpy()]),
        )


def fit_algorithm_trees(
    rows: pd.DataFrame,
    survey: Survey,
    features: NDArray[np.float32],
    algorithms: Sequence[tuple[str, str]],
) -> tuple[list[AlgorithmTrees], list[list[Tree]]]:
    """Fit each (pass, algorithm), and return their entries and the ensembles that those index.

    The survey's problems are the last rows of `features`.
    """
    fitter, fitted = _TreeFitter(features), []
    passes = np.array([conv.pass_ for conv in survey.convs])
    columns = ["problem", "split", "status", "supported", "deterministic", "workspace_bytes"]
    columns += ["level", "candidate", "cudnn_pass"]
    for pass_, name in algorithms:
        frames = [rows.loc[(rows["cudnn_pass"] == pass_) & (rows["candidate"] == name), columns]]
        sizes = survey.rows.loc[passes == pass_, WORKSPACES[ALGORITHMS[pass_].index(name)]]
        if len(sizes):
            labels = {"split": "train", "supported": sizes.notna(), "workspace_bytes": sizes}
            frames.append(
                pd.DataFrame({"problem": sizes.index + len(features) - len(passes), **labels})
            )
        fitted.append(fitter.fit(pass_, name, pd.concat(frames, ignore_index=True)))
    return fitted, fitter.ensembles
