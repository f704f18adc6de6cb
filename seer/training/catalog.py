"""Finding each variant's kernel, tile and blocks per wave in the traces."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.candidates import level_of, parse_engine, with_split
from seer.kernel_names import family_of, plain_name, tile_of
from seer.model.catalog import FLAT, WHOLE, Variant
from seer.model.features import COLUMN
from seer.occupancy import blocks_per_sm
from seer.problem import PASSES

_SIDES = (8, 16, 32, 64, 128, 256, 512, WHOLE)
_PACKED_CHANNELS = (1, 16, 32, 64, 128)
_STAND_IN = (64, 64, 16)
_CLUSTER_KNOBS = (27, 28)
"""`CUDNN_KNOB_TYPE_TILE_CGA_M` and `TILE_CGA_N`."""
_NUMBERS = [
    *("blocks", "threads", "registers", "shared_bytes", "kernel_calls"),
    *("parts", "buffers", "cudnn_rank"),
]
_OTHERS = ["variant", "level", "kernel", "notes"]
_SAMPLE = 200
_EXPLAINED = 0.5
"""A tile that gives this share of the grids exactly is taken to be the kernel's."""

_Tiling = tuple[tuple[int, ...], tuple[int, ...]]
"""A tile and a cluster."""


def _grids(matrix: NDArray[np.float32], tile: tuple[int, ...], cluster: tuple[int, ...]) -> Any:
    rows, columns, groups, packs = (
        matrix[:, COLUMN[name]].astype(float)
        for name in ("rows", "columns", "groups", "packs_groups")
    )
    along_m, along_n = (
        np.ceil(size / (side * together)) * together
        for size, side, together in zip((rows, columns), tile, cluster, strict=False)
    )
    if tile[1] == FLAT:
        return np.ceil(rows * columns * groups / tile[0])
    return along_m * along_n * np.ceil(groups / np.maximum(packs * tile[3] // columns, 1))


def _fit_tile(
    launches: pd.DataFrame, matrix: NDArray[np.float32], cluster: tuple[int, ...], sm_count: int
) -> tuple[tuple[int, ...], tuple[int, ...], bool]:
    """The tile and cluster that explain the most grids, and whether they explain enough."""
    named = tile_of(launches["kernel"].iloc[0])
    m, n, k = named or _STAND_IN
    # A kernel's name gives the filter gradient's output channels first.
    if matrix[0, COLUMN["pass"]] == 2:
        m, n, cluster = n, m, cluster[::-1]
    shapes: list[_Tiling] = [((m, n), cluster), ((n, m), cluster[::-1])]
    if not named:
        shapes += [(sides, cluster) for sides in itertools.product(_SIDES, repeat=2)]
        shapes += [((1 << power, FLAT), cluster) for power in range(12)]
    seen = (launches["blocks"] * launches["kernel_calls"] / launches["parts"]).to_numpy(float)
    persistent = launches["blocks"].max() <= sm_count

    def score(option: _Tiling) -> float:
        grids = _grids(matrix, *option)
        exact = seen == grids
        return float((exact | (persistent & (grids > sm_count))).mean() + 0.01 * exact.mean())

    options = [((*sides, k, g), together) for g in _PACKED_CHANNELS for sides, together in shapes]
    # A name is the better evidence where few grids tell the options apart.
    best = max(options, key=lambda option: score(option) + 0.05 * (option == options[0]))
    if named or score(best) >= _EXPLAINED:
        return *best, True
    return *options[0], False


def _slots(launches: pd.DataFrame, card: Mapping[str, Any]) -> int:
    """A persistent kernel launches one wave and no more, which clusters can leave short."""
    sm_count, most = int(card["sm_count"]), int(launches["blocks"].max())
    threads, registers, shared = (
        int(launches[name].median()) for name in ("threads", "registers", "shared_bytes")
    )
    resident = blocks_per_sm(card, threads, registers, shared)
    return most if resident == 1 and 0.75 * sm_count < most <= sm_count else resident * sm_count


def _variant(
    pass_: str, name: str, rows: pd.DataFrame, matrix: NDArray[np.float32], card: Mapping[str, Any]
) -> Variant:
    knobs = dict(parse_engine(with_split(name, 1, 1)).knobs) if level_of(name) == "engine" else {}
    cluster = tuple(max(1, knobs.get(knob, 1)) for knob in _CLUSTER_KNOBS)
    traced = rows.dropna(subset=["kernel", "blocks", "threads", "registers", "shared_bytes"])
    tile: tuple[int, ...] = (*_STAND_IN, 1)
    kernel, share, tiled, slots = "", 0.0, False, int(card["sm_count"])
    if len(traced):
        families = traced["kernel"].map(family_of)
        launches = traced[families == families.mode().iloc[0]]
        kernel, share = plain_name(launches["kernel"].mode().iloc[0]), len(launches) / len(traced)
        slots = _slots(launches, card)
        sample = launches.head(_SAMPLE)
        described = matrix[sample["problem"].to_numpy()]
        tile, cluster, tiled = _fit_tile(sample, described, cluster, int(card["sm_count"]))
    if level_of(name) == "engine":
        rows = rows[rows["level"] == "engine"]
    notes = "|".join(rows["notes"].dropna().head(1))
    listed = rows[rows["cudnn_rank"].notna()] if rows["cudnn_rank"].notna().any() else rows
    return Variant(
        pass_=pass_,
        name=name,
        kernel=kernel,
        kernel_share=round(share, 2),
        tile=tile,
        tiled=tiled and share >= _EXPLAINED,
        cluster=cluster,
        slots=slots,
        tensor_core="tensor_core" in notes,
        compiled="runtime_compilation" in notes,
        deterministic=bool(rows["deterministic"].all()),
        splits=(int(listed["parts"].min()), int(listed["parts"].max())),
        buffer_share=round(float((listed["buffers"] / listed["parts"]).median()), 2),
        measurements=len(rows),
    )


def fit_catalog(
    timed: pd.DataFrame, matrix: NDArray[np.float32], card: Mapping[str, Any]
) -> list[Variant]:
    """A variant for each that was timed. The rows have the columns of `with_launches`."""
    # Each variant's rows are cut several times, which costs by the column.
    narrow = timed[_NUMBERS].astype(float).join(timed[_OTHERS].astype(object))
    narrow = narrow.assign(problem=timed["problem"], deterministic=timed["deterministic"])
    return [
        _variant(pass_, str(name), rows, matrix, card)
        for pass_ in PASSES
        for name, rows in narrow[timed["cudnn_pass"] == pass_].groupby("variant")
        # An algorithm can be known to run an engine that only another split has timed.
        if (rows["level"] == level_of(str(name))).any()
    ]
