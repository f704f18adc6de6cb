"""Sizes and candidates as numbers. Training and predicting share every function here."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seer.sweep.layout import Value

Matrix = NDArray[np.float64]

_PAIRED_SIZES = 6
"""Beyond so many sizes, their products in pairs are too many features."""
_BENDS = (0.25, 0.5, 0.75)
"""Where in the range of the sizes' product the trend may turn, as from latency to throughput."""
_ABSENT = -1.0


def axis_of(values: Sequence[Value | None]) -> dict[str, Any]:
    """How a column is to be read: as words, as logarithms, or as numbers of any sign."""
    known = {value for value in values if value is not None}
    if any(isinstance(value, str) for value in known):
        return {"words": sorted(set(map(str, known)))}
    return {"positive": all(float(value) > 0 for value in known)}


def _number(axis: dict[str, Any], value: Any) -> float:
    if value is None:
        return _ABSENT
    return math.log2(value) if axis["positive"] else math.asinh(value)


def coordinates(axes: Sequence[dict[str, Any]], rows: Sequence[Sequence[Value | None]]) -> Matrix:
    """The numbers first, and then a column for each word."""
    numeric = [(at, axis) for at, axis in enumerate(axes) if "words" not in axis]
    words = [(at, word) for at, axis in enumerate(axes) for word in axis.get("words", ())]
    cells = [
        [_number(axis, row[at]) for at, axis in numeric] + [str(row[at]) == w for at, w in words]
        for row in rows
    ]
    return np.array(cells, dtype=float).reshape(len(rows), len(numeric) + len(words))


def count_numeric(axes: Sequence[dict[str, Any]]) -> int:
    return sum("words" not in axis for axis in axes)


def trend_terms(places: Matrix, numeric: int, span: Sequence[float]) -> Matrix:
    """A power of each size, which may bend as their product grows through `span`."""
    total = places[:, :numeric].sum(axis=1, keepdims=True)
    knots = span[0] + np.array(_BENDS) * (span[1] - span[0])
    bends = np.logaddexp(0, total - knots)
    return np.hstack([np.ones_like(total), places, bends])


def distances(first: Matrix, second: Matrix) -> Matrix:
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
    return np.asarray(np.sqrt(np.maximum(squares, 0)))


def likeness(first: Matrix, second: Matrix, scales: Matrix) -> Matrix:
    """Matérn's kernel of order 3/2."""
    apart = math.sqrt(3) * distances(first / scales, second / scales)
    return (1 + apart) * np.exp(-apart)


def alignments(axes: Sequence[dict[str, Any]], rows: Sequence[Sequence[Value]]) -> Matrix:
    """How often 2 divides each size, which decides whether tiles and vector loads fit."""

    def twos(value: Value) -> int:
        return (value & -value).bit_length() - 1 if isinstance(value, int) else -1

    numeric = [at for at, axis in enumerate(axes) if "words" not in axis]
    return np.array([[min(twos(row[at]), 10) for at in numeric] for row in rows], dtype=float)


def tree_inputs(
    sizes: Matrix, aligned: Matrix, candidates: Matrix, settings: int, smooth: Matrix
) -> NDArray[np.float32]:
    """For pairs of a size and a candidate, whose first `settings` columns are numbers.

    Sums of logarithms are products, and their differences the work for each thread or block.
    """
    logs, launch = sizes[:, : aligned.shape[1]], candidates[:, :settings]
    pairs = itertools.combinations(range(min(logs.shape[1], _PAIRED_SIZES)), 2)
    total = logs.sum(axis=1, keepdims=True)
    work = np.hstack([logs, total, *(logs[:, [a]] + logs[:, [b]] for a, b in pairs)])
    workers = launch.sum(axis=1, keepdims=True)
    parts = [sizes, aligned, candidates, workers, work, work - workers, total - launch]
    return np.hstack([*parts, smooth[:, None]]).astype(np.float32)
