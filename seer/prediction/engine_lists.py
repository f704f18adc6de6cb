"""Predict the engines that cuDNN lists on an architecture that was surveyed without its GPU.

A decision tree for each pass and layout leads to a list: the engines that cuDNN's heuristic named
for the problems in that leaf. `seer survey --learn` fits them. Nothing in a survey was timed.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.candidates import engine_of, parse_engine
from seer.core.format_version import newer_format
from seer.core.problem import PASSES
from seer.prediction.archives import decode_arrays, read_members, reporting_damage
from seer.prediction.errata import version_number
from seer.prediction.features import COLUMN
from seer.prediction.forest import Forest
from seer.prediction.registry import ESTIMATES

FORMAT = 1
WORKSPACE_STEPS = 8
"""A workspace is stored as a level: this many for each doubling of its size, and 0 for none."""
WORKSPACE_OF_TENSORS = 200
"""The level of a workspace that is as large as the problem's tensors."""
LIST_LENGTH = 6


class ListedEngine(NamedTuple):
    name: str
    workspace_bytes: int
    max_workspace_bytes: int


def file_name(capability: tuple[int, ...], cudnn_version: str) -> str:
    return "engines-{}.{}-cudnn-{}.npz".format(*capability, cudnn_version)


def coarse(values: NDArray[np.float32]) -> NDArray[np.int8]:
    """Return features on a logarithmic scale, on which the small whole numbers stay apart."""
    return np.round(6 * np.arcsinh(values)).clip(-127, 127).astype(np.int8)


def tree_numbers(features: NDArray[np.float32]) -> NDArray[np.intp]:
    return (2 * features[:, COLUMN["pass"]] + features[:, COLUMN["channels_last"]]).astype(np.intp)


class EngineLists:
    """The lists of one architecture under one version of cuDNN."""

    def __init__(self, metadata: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> None:
        self.capability = tuple(metadata["capability"])
        self.cudnn_version = str(metadata["cudnn_version"])
        self._notes = {engine: tuple(notes) for engine, notes in metadata["notes"].items()}
        self._variants = {variant: i for i, variant in enumerate(metadata["variants"])}
        self._range_columns = [COLUMN[name] for name in metadata["range_features"]]
        self._ranges = arrays["ranges"]
        """The least and greatest features of the problems for which each variant was listed."""
        self._names = metadata["names"]
        self._forest = Forest(arrays, [COLUMN[name] for name in metadata["features"]])
        self._ends = np.cumsum(arrays["lengths"], dtype=np.intp)
        self._lengths, self._entries, self._levels = (
            arrays[name] for name in ("lengths", "entries", "workspaces")
        )

    def has_engine(self, pass_: str, name: str) -> bool:
        """Return whether cuDNN listed an engine for any problem, with whatever knobs."""
        return f"{pass_} {engine_of(name)}" in self._notes

    def notes(self, pass_: str, name: str) -> tuple[str, ...]:
        """Return cuDNN's notes on an engine that it listed."""
        return self._notes[f"{pass_} {engine_of(name)}"]

    def is_likely_supported(self, features: NDArray[np.float32], name: str) -> bool:
        """Return whether a problem is in the range for which cuDNN listed such an engine."""
        pass_ = PASSES[int(features[COLUMN["pass"]])]
        if (index := self._variants.get(f"{pass_} {parse_engine(name).variant}")) is None:
            return False
        (least, greatest), values = self._ranges[index], coarse(features[self._range_columns])
        return bool(((least <= values) & (values <= greatest)).all())

    def predict(self, features: NDArray[np.float32]) -> list[list[ListedEngine]]:
        """Return the likely head of cuDNN's list for each row of features, best first."""
        leaves = self._forest.sums(features, range(len(features)), tree_numbers(features).tolist())
        lists = []
        for row, leaf in zip(features, leaves, strict=True):
            listed = self._list(round(leaf), float(row[COLUMN["bytes"]]))
            likely = [engine for engine in listed if self.is_likely_supported(row, engine.name)]
            # A lone engine is cuDNN's slow fallback. In that case, the others mostly build too.
            if len(likely) < 2:
                others = [engine for engine in listed if engine not in likely]
                kept = {*likely, *others[: LIST_LENGTH - len(likely)]}
                likely = [engine for engine in listed if engine in kept]
            lists.append(likely[:LIST_LENGTH])
        return lists

    def _list(self, leaf: int, tensor_bytes: float) -> list[ListedEngine]:
        rows = slice(self._ends[leaf] - self._lengths[leaf], self._ends[leaf])
        levels = self._levels[:, rows].T.astype(float)
        shares = (levels > 0) * 2 ** ((levels - WORKSPACE_OF_TENSORS) / WORKSPACE_STEPS)
        sizes = np.ceil(tensor_bytes * shares).astype(np.int64).tolist()
        names = (self._names[entry] for entry in self._entries[rows].tolist())
        return [ListedEngine(name, *size) for name, size in zip(names, sizes, strict=True)]


@functools.lru_cache(maxsize=16)
def load_lists(path: Path) -> EngineLists:
    members = read_members(path)
    with reporting_damage(path):
        arrays = decode_arrays(members)
        metadata = json.loads(arrays["about"].tobytes())
        if metadata["format"] <= FORMAT:
            return EngineLists(metadata, arrays)
    raise newer_format(path, "engine lists", metadata["format"], FORMAT)


def nearest_lists(capability: tuple[int, ...], cudnn_version: str | None) -> EngineLists | None:
    """Return the shipped lists of the closest architecture with the same major version, if any.

    Among those, the closest cuDNN decides. The default is the newest.
    """

    def distance(path: Path) -> tuple[float, float]:
        _, architecture, _, version = path.stem.split("-")
        return (
            abs(int(architecture.partition(".")[2]) - capability[1]),
            abs(version_number(version) - version_number(cudnn_version or "")),
        )

    # Volta shares its major version with Turing, but not its tensor core kernels.
    paths = ESTIMATES.glob(f"engines-{capability[0]}.*.npz") if capability >= (7, 5) else ()
    nearest = min(sorted(paths), key=distance, default=None)
    return load_lists(nearest) if nearest else None
