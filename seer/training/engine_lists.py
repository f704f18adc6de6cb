"""Fit `seer.prediction.engine_lists` to surveys that were made without a GPU."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.candidates import engine_of, parse_engine
from seer.core.errors import InputError
from seer.core.io.files import replacing
from seer.core.problem import COLUMNS, LAYOUTS, PASSES, as_cudnn_runs_it, from_row
from seer.generation.splits import split_of
from seer.measurement.tables.io import find_tables, read_table, rows_of
from seer.prediction import engine_lists
from seer.prediction.engine_lists import WORKSPACE_OF_TENSORS, WORKSPACE_STEPS
from seer.prediction.features import COLUMN, NAMES, UNIT_RATES, feature_matrix
from seer.prediction.forest import pack
from seer.training.trees import export_tree, sklearn_tree

_FEATURES = [name for name in NAMES if "_us" not in name and not name.startswith("work_")]
"""Those that describe the problem alone."""
_RANGE_FEATURES = (
    *("precision", "axes", "channels_last", "groups", "group_c", "group_k", "packs_groups"),
    *("c_alignment", "k_alignment", "taps", "longest_filter", "stride", "dilation", "pad"),
    *("pad_excess", "filter_excess", "stride_excess", "depth"),
)
"""Those that decide whether an engine supports a problem."""
_MIN_LEAF, _STORED_LENGTH = 5, 9
_DIMENSIONS = 48
"""The lists are projected to vectors of this size, which a tree fits quickly."""
_ENGINE_WEIGHT, _WORKSPACE_WEIGHT = 1.0, 1.0
"""What an engine's presence and a workspace count in that vector, beside cuDNN's first variant."""


class _Entry(NamedTuple):
    name: str
    variant: str
    split_k: int
    workspace: int
    """Its level."""


def _entries(listed: str, workspaces: str, tensor_bytes: float, known: dict[str, Any]) -> Any:
    """Return a problem's entries in cuDNN's order, with only the first of each variant."""
    entries: dict[str, _Entry] = {}
    for name, size in zip(listed.split(), map(int, workspaces.split()), strict=True):
        if name not in known:
            known[name] = (engine := parse_engine(name)).variant, engine.split_k
        level = size and WORKSPACE_OF_TENSORS + WORKSPACE_STEPS * np.log2(size / tensor_bytes)
        level = int(np.clip(np.ceil(level), size > 0, 255))
        variant, split_k = known[name]
        entries.setdefault(variant, _Entry(name, variant, split_k, level))
    return list(entries.values())


def _targets(lists: Sequence[Sequence[_Entry]]) -> NDArray[np.float64]:
    """Return a vector for each list, such that similar lists lie close together."""
    rng = np.random.default_rng(0)
    vectors: dict[str, Any] = defaultdict(lambda: rng.normal(size=_DIMENSIONS))
    targets = np.zeros((len(lists), _DIMENSIONS))
    for target, entries in zip(targets, lists, strict=True):
        for rank, entry in enumerate(entries, 1):
            target += vectors[entry.variant] / rank**0.5
        for engine in sorted({engine_of(entry.name) for entry in entries}):
            target += _ENGINE_WEIGHT * vectors[f"any {engine}"]
        needs_copies = entries[0].workspace > WORKSPACE_OF_TENSORS - 2 * WORKSPACE_STEPS
        target += _WORKSPACE_WEIGHT * needs_copies * vectors["workspace"]
    return targets


def _consensus(lists: Sequence[Sequence[_Entry]]) -> list[tuple[str, int, int]]:
    """Return one leaf's list, as names with their median and largest workspace levels.

    An engine that half of the leaf's problems lack may not support a new one, and is left out.
    """
    engines = [{engine_of(entry.name) for entry in entries} for entries in lists]
    counts = {engine: sum(engine in found for found in engines) for engine in set().union(*engines)}
    needed = min(len(lists) // 2 + 1, max(counts.values()))
    scores, seen = defaultdict[str, float](float), defaultdict(list)
    for entries in lists:
        for rank, entry in enumerate(entries, 1):
            if counts[engine_of(entry.name)] >= needed:
                scores[entry.variant] += 1 / (rank + 1)
                seen[entry.variant].append(entry)
    result = []
    for variant in sorted(scores, key=lambda variant: -scores[variant])[:_STORED_LENGTH]:
        middle = (len(seen[variant]) - 1) // 2
        name = sorted(seen[variant], key=lambda entry: entry.split_k)[middle].name
        levels = sorted(entry.workspace for entry in seen[variant])
        result.append((name, levels[middle], levels[-1]))
    return result


def _fit(tables: Sequence[Any], provenance: dict[str, Any]) -> dict[str, NDArray[Any]]:
    """Return the arrays of one architecture and version."""
    rows = [
        (as_cudnn_runs_it(layer), row["listed"], row["listed_workspaces"])
        for table in tables
        for row in rows_of(table[[*COLUMNS, "listed", "listed_workspaces"]])
        if row["listed"] and split_of(layer := from_row(row)) != "test"
    ]
    features, known = feature_matrix([row[0] for row in rows], UNIT_RATES), dict[str, Any]()
    sizes = features[:, COLUMN["bytes"]].tolist()
    lists = [_entries(*row[1:], size, known) for row, size in zip(rows, sizes, strict=True)]
    trees, leaves, variants = [], list[list[tuple[str, int, int]]](), defaultdict(list)
    for number, (pass_, layout) in enumerate(product(PASSES, LAYOUTS)):
        if not len(taken := np.flatnonzero(engine_lists.tree_numbers(features) == number)):
            raise InputError(f"the survey of {provenance['gpu']} has no {pass_} in {layout}")
        of_tree, matrix = (
            [lists[i] for i in taken],
            features[taken][:, [COLUMN[n] for n in _FEATURES]],
        )
        tree = sklearn_tree.DecisionTreeRegressor(
            min_samples_leaf=_MIN_LEAF,
            max_depth=40,
            min_impurity_decrease=1 / len(taken),
            random_state=0,
        ).fit(matrix, _targets(of_tree))
        reached, outputs = tree.apply(matrix), np.zeros(tree.tree_.node_count)
        for node in np.unique(reached):
            outputs[node] = len(leaves)
            leaves.append(_consensus([of_tree[i] for i in np.flatnonzero(reached == node)]))
        trees.append([export_tree(tree.tree_, outputs)])
        for i, entries in zip(taken, of_tree, strict=True):
            for entry in entries:
                variants[f"{pass_} {entry.variant}"].append(i)
    values = engine_lists.coarse(features[:, [COLUMN[name] for name in _RANGE_FEATURES]])
    ranges = [(values[i].min(axis=0), values[i].max(axis=0)) for i in variants.values()]
    flat = [entry for leaf in leaves for entry in leaf]
    names = {name: i for i, name in enumerate(sorted({entry[0] for entry in flat}))}
    about = {
        **{key: provenance[key] for key in ("capability", "cudnn_version", "notes")},
        **{"format": engine_lists.FORMAT, "problems": len(rows), "features": _FEATURES},
        **{"names": list(names), "variants": list(variants), "range_features": _RANGE_FEATURES},
    }
    return pack(trees) | {
        "about": np.frombuffer(json.dumps(about, sort_keys=True).encode(), np.uint8),
        "ranges": np.array(ranges),
        "lengths": np.array(list(map(len, leaves)), np.uint8),
        "entries": np.array([names[entry[0]] for entry in flat], np.uint16),
        "workspaces": np.array([entry[1:] for entry in flat], np.uint8).T.copy(),
    }


def fit_engine_lists(sources: Sequence[Path], out: Path) -> Iterator[Path]:
    """Write the lists of each architecture and version that the sources cover, and yield them."""
    tables, provenances = defaultdict(list), dict[str, dict[str, Any]]()
    for path in find_tables(sources, "answers"):
        frame, (provenance, *_), _ = read_table(path, "answers")
        if "listed_workspaces" not in frame:
            raise InputError(f"{path} is not from `seer survey --architecture`")
        name = engine_lists.file_name(tuple(provenance["capability"]), provenance["cudnn_version"])
        tables[name].append(frame)
        provenances.setdefault(name, provenance)["notes"].update(provenance["notes"])
    if not tables:
        raise InputError(f"there is no survey in {', '.join(map(str, sources))}")
    for name, frames in tables.items():
        arrays = _fit(frames, provenances[name])
        with replacing(out / name) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
        yield out / name
