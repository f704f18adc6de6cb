"""Compute a kernel's blocks, waves and main-loop iterations from the problem and its tile.

Every function works on arrays of (problem, variant) pairs. The stored nets were trained on these
formulas, so none of them may change.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.prediction.catalog import FLAT, WHOLE, Catalog
from seer.prediction.features import COLUMN

FloatArray = NDArray[np.float64]


def _columns(*names: str) -> NDArray[np.intp]:
    return np.array([COLUMN[name] for name in names])


_SHAPE = _columns("rows", "columns", "depth", "groups", "group_c", "group_k")
_SETTINGS = _columns("taps", "strided", "precision", "pass", "packs_groups")
_COST = _columns(
    *("flops", "roofline_us", "compute_us_ratio", "fp32_us_ratio", "memory_us_ratio"),
    *("x_bytes", "w_bytes", "y_bytes"),
)
_STREAMS = 8
"""Where cuDNN launches a kernel per group, it spreads the launches over this many streams."""


class TileGrid(NamedTuple):
    """The tiling of a problem's implicit GEMM by a variant, before split-K."""

    tile_outputs: FloatArray
    """The output elements in one tile."""
    tiles_m: FloatArray
    tiles_n: FloatArray
    tiles_g: FloatArray
    """The number of groups, counting those that are packed into one tile as one."""
    blocks_per_group: FloatArray
    """`tiles_m * tiles_n`, rounded up to whole clusters."""
    padding_m: FloatArray
    """The rows that the tiles cover, divided by the GEMM's M. 1 means no waste."""
    padding_n: FloatArray
    steps: FloatArray
    """The iterations of a tile's main loop over K."""
    tap_steps: FloatArray
    """The same, if no iteration can span two positions of the filter."""


class LaunchGeometry(NamedTuple):
    """A kernel launch's size, and the numbers that the latency net reads about it."""

    blocks: FloatArray
    waves: FloatArray
    inputs: FloatArray
    """The latency net's geometry inputs, before normalization."""
    terms: FloatArray
    """Logs of the terms that the net scales and sums: times over the roofline, then byte sizes."""


def _ceil_div(size: Any, step: Any) -> FloatArray:
    return np.ceil(size / step)  # type: ignore[no-any-return]


def tile_grid(
    features: NDArray[np.float32], catalog: Catalog, variants: NDArray[np.intp]
) -> TileGrid:
    """Tile the problem in each row of `features` with the variant at the same index."""
    rows, columns, depth, groups, group_c, group_k = features.T[_SHAPE].astype(float)
    taps, strided, precision, pass_, packs = features.T[_SETTINGS].astype(float)
    tiles: Any = catalog.tiles[variants].T
    tile_m, tile_n, tile_k, packed_channels, cluster_m, cluster_n = tiles
    dgrad, wgrad, flat = pass_ == 1, pass_ == 2, tile_n == FLAT
    packed = np.minimum(np.maximum(packs * packed_channels // group_k, 1), groups)

    # Tensor cores load 16 bytes of channels at a time, so cuDNN pads the channels to that.
    lanes = np.where(catalog.tensor_core[variants] & (packed == 1), 4 + 4 * (precision > 1), 1)
    channels = _ceil_div(np.where(dgrad, group_k, group_c), lanes) * lanes
    rows = np.where(wgrad, channels * taps, rows)
    # In a strided dgrad, only every stride-th filter position reaches a given input.
    taps = np.where(dgrad, np.maximum(taps / strided, 1), taps)
    steps = _ceil_div(np.where(wgrad, depth, channels * taps), tile_k)
    tap_steps = np.where(wgrad, steps, _ceil_div(channels * packed, tile_k) * taps)

    rows, columns = np.where(flat, rows * columns * groups, rows), np.where(flat, 1, columns)
    tile_m = np.where(tile_m == WHOLE, rows, tile_m)
    tile_n = np.where(tile_n == WHOLE, columns, tile_n)
    tiles_m, tiles_n = _ceil_div(rows, tile_m), _ceil_div(columns, tile_n)
    return TileGrid(
        *(tile_m * tile_n, tiles_m, tiles_n, np.where(flat, 1, _ceil_div(groups, packed))),
        _ceil_div(tiles_m, cluster_m) * cluster_m * _ceil_div(tiles_n, cluster_n) * cluster_n,
        *(tiles_m * tile_m / rows, tiles_n * tile_n / columns, steps, tap_steps),
    )


def launch_geometry(
    features: NDArray[np.float32], catalog: Catalog, variants: NDArray[np.intp], split_k: FloatArray
) -> LaunchGeometry:
    """Describe the launch for each row of `features`, with its variant and split-K factor."""
    tiling = tile_grid(features, catalog, variants)
    flops, roofline, compute, fp32, memory, *sizes = features.T[_COST].astype(float)
    slots, sm_count = catalog.slots[variants], catalog.sm_count
    tiles = tiling.tiles_m * tiling.tiles_n * tiling.tiles_g
    blocks = tiling.blocks_per_group * tiling.tiles_g * split_k
    waves, group_waves = blocks / slots, tiling.blocks_per_group * split_k / slots
    whole_waves, per_sm = np.ceil(waves), _ceil_div(blocks, sm_count)
    stream_rounds = _ceil_div(tiling.tiles_g, _STREAMS)
    # Some kernels apply further split-K internally, to fill a wave.
    internal_split_k = np.maximum(np.minimum(slots // blocks, tiling.steps), 1)

    # One main-loop iteration of one block at an SM's peak rate, relative to the roofline.
    rate = np.where(catalog.tensor_core[variants], compute, fp32) / flops
    step_time = 2 * tiling.tile_outputs * catalog.tiles[variants, 2] * sm_count * rate
    slice_steps, one_us = _ceil_div(tiling.tap_steps, split_k), 1 / roofline
    time_terms = [
        per_sm * slice_steps * step_time,
        tiles * tiling.steps * step_time / sm_count,
        whole_waves * slice_steps * one_us,
        memory,
        one_us,
        features[:, COLUMN["groups"]] * one_us,
    ]
    workspace_terms = [*sizes, 4 * tiles * tiling.tile_outputs * split_k, np.full(len(tiles), 256)]
    counts = [
        *(waves, whole_waves, slice_steps, split_k, tiling.tiles_m, tiling.tiles_n, tiles / slots),
        whole_waves * one_us,
        whole_waves * slice_steps * step_time * slots / sm_count,
        tiling.padding_m * tiling.padding_n * split_k,
        group_waves,
        stream_rounds * slice_steps * one_us,
        internal_split_k,
        _ceil_div(slice_steps, internal_split_k) * whole_waves * one_us,
    ]
    # Tile and wave quantization. These ratios are near 1, and small differences count.
    quantization = [
        whole_waves / waves,
        per_sm * sm_count / blocks,
        blocks / (tiles * split_k),
        tiling.padding_m,
        tiling.padding_n,
        tiling.tap_steps / tiling.steps,
        stream_rounds * _STREAMS / tiling.tiles_g,
        whole_waves / (waves * internal_split_k),
        np.ceil(group_waves) * tiling.tiles_g / whole_waves,
        _ceil_div(tiles * split_k, slots) / whole_waves,
    ]
    logs = np.log([*time_terms, *workspace_terms, *counts, *quantization]).T
    inputs = [logs[:, :6], logs[:, 11:25], np.arcsinh(3 * logs[:, 25:])]
    return LaunchGeometry(blocks, waves, np.concatenate(inputs, axis=1), logs[:, :11])


def normalized(geometry: LaunchGeometry, scales: NDArray[Any]) -> FloatArray:
    """Return the latency net's inputs, clipped to their training range and standardized."""
    low, high, mean, scale = scales
    return (np.minimum(np.maximum(geometry.inputs, low), high) - mean) / scale  # type: ignore[no-any-return]
