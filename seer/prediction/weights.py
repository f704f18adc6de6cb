"""Run the MLPs of `nets` with NumPy, from weights that are rearranged for speed.

BLAS rounds a vector differently depending on its position in a large matrix product, so a problem's
prediction would depend on its batch. Each problem is therefore multiplied alone, and the (problem,
variant) pairs in groups of 16, which are the lanes of one or two SIMD registers. An array of hidden
states has the axes member, group, feature and position in the group.
"""

from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seer.prediction.encoding import Arrays
from seer.prediction.nets import RMS_EPSILON

Float32Array = NDArray[np.float32]

_CACHE_LINE = 64
_GROUP = 16
_GROUPS_PER_CHUNK = 8
"""The latency net runs on chunks that are small enough to stay in the CPU's cache."""
_ONE = np.ones((), dtype=np.float32)


def arrays_of(prefix: str, arrays: Arrays) -> dict[str, Float32Array]:
    """Return, as float32, the arrays whose names have a net's prefix, with the prefix removed."""
    return {
        name.removeprefix(f"{prefix}_"): array.astype(np.float32)
        for name, array in arrays.items()
        if name.startswith(f"{prefix}_")
    }


def weights_of(prefix: str, arrays: Arrays) -> dict[str, Float32Array]:
    """Return what `arrays_of` does, or raise ValueError if the net is damaged."""
    weights = arrays_of(prefix, arrays)
    if not np.isfinite([array.sum() for array in weights.values()]).all():
        raise ValueError("its nets hold weights that are not numbers")
    return weights


def _stored(matrix: Float32Array) -> Float32Array:
    """Return the transpose of one or more matrices, with an axis that broadcasts over groups.

    They are copied to the start of a cache line, where BLAS reads them a fifth faster.
    """
    memory = np.empty(matrix.nbytes + _CACHE_LINE, dtype=np.uint8)
    start = -memory.__array_interface__["data"][0] % _CACHE_LINE
    copy = memory[start : start + matrix.nbytes].view(np.float32).reshape(matrix.shape)
    copy[...] = matrix
    return copy.swapaxes(-1, -2)[..., None, :, :]


def _grouped(rows: NDArray[Any], dtype: type) -> NDArray[Any]:
    """Divide rows into groups, and fill the last with zeros."""
    padded: NDArray[Any] = np.zeros((len(rows) + -len(rows) % _GROUP, *rows.shape[1:]), dtype)
    padded[: len(rows)] = rows
    return padded.reshape(-1, _GROUP, *rows.shape[1:])


class _ResidualBlocks:
    """The residual blocks of one stage, with their constant factors folded into the matrices."""

    def __init__(self, weights: Arrays, stage: str) -> None:
        def is_stored(name: str) -> bool:
            return f"{name}_up" in weights or f"{name}_down" in weights

        *members, _, width = weights["input"].shape
        self._ones = np.ones((1, width), dtype=np.float32)
        self._epsilon = np.array(RMS_EPSILON * width, dtype=np.float32)
        self._blocks = []
        for name in takewhile(is_stored, (f"{stage}{i}" for i in count())):
            # The bias is the weight of a last input, which is always 1.
            bias = weights[f"{name}_bias"].reshape(*members, 1, -1)
            up = np.concatenate([weights[f"{name}_up"] * width**0.5, bias], axis=-2)
            gate, value = np.split(up, 2, axis=-1)
            halves = np.stack([gate / 2, value * 2])
            self._blocks.append((_stored(halves), _stored(weights[f"{name}_down"])))

    def apply(self, hidden: Float32Array) -> Float32Array:
        """Update hidden states in place, and return them."""
        *groups, width, size = hidden.shape
        inputs = np.empty((*groups, width + 1, size), dtype=np.float32)
        inputs[..., -1, :] = 1
        normalized = inputs[..., :-1, :]
        for up, down in self._blocks:
            norms = np.sqrt(self._ones @ np.square(hidden) + self._epsilon)
            np.divide(hidden, norms, out=normalized)
            halves = up @ inputs
            gate = halves[0]
            gated = np.tanh(gate)
            gated += _ONE
            gated *= gate
            gated *= halves[1]
            hidden += down @ gated
        return hidden


class Trunk:
    """Computes what `nets.trunk` does."""

    def __init__(self, weights: Arrays) -> None:
        self._input = _stored(weights["input"])
        self._bias = weights["input_bias"][..., None]
        self._blocks = _ResidualBlocks(weights, "trunk")

    def __call__(self, inputs: NDArray[Any]) -> Float32Array:
        hidden = self._input @ np.ascontiguousarray(inputs, np.float32)[..., None] + self._bias
        return self._blocks.apply(hidden)[..., 0]


class OutputLayer:
    """The variant classifier's last layer for one pass."""

    def __init__(self, matrix: Float32Array, bias: Float32Array) -> None:
        self._matrix, self._bias = _stored(matrix), bias

    def __call__(self, hidden: Float32Array) -> Float32Array:
        return (self._matrix @ hidden[..., None])[..., 0] + self._bias


class PairLayers:
    """The layers of the latency net that read a variant: `nets.latency_hidden` and the output."""

    def __init__(self, weights: Arrays) -> None:
        self._variants, self._bias = weights["variants"], weights["output_bias"][..., None]
        self._geometry, self._output = _stored(weights["geometry"]), _stored(weights["output"])
        self._blocks = _ResidualBlocks(weights, "pair")

    def __call__(
        self,
        trunk: Float32Array,
        rows: NDArray[np.intp],
        variants: NDArray[np.intp],
        geometry: NDArray[Any],
        hidden_states: bool = False,
    ) -> NDArray[np.float64]:
        """Return each member's outputs, or else its last hidden state, in a row for each pair.

        Pair i is `variants[i]`, with `geometry[i]`, on the problem in row `rows[i]` of `trunk`.
        """
        row_groups, variant_groups = _grouped(rows, np.intp), _grouped(variants, np.intp)
        inputs = _grouped(geometry, np.float32).swapaxes(1, 2).copy()
        width = (trunk if hidden_states else self._bias).shape[2]
        # With the pairs innermost in memory, sums over the outputs or the members are quick.
        results = np.empty((width, len(trunk), len(inputs), _GROUP))
        for start in range(0, len(inputs), _GROUPS_PER_CHUNK):
            part = slice(start, start + _GROUPS_PER_CHUNK)
            joined = trunk.take(row_groups[part], 1) + self._variants.take(variant_groups[part], 1)
            hidden = self._geometry @ inputs[part]
            hidden += joined.swapaxes(2, 3)
            self._blocks.apply(hidden)
            chunk = hidden if hidden_states else self._output @ hidden + self._bias
            results[:, :, part] = chunk.transpose(2, 0, 1, 3)
        return results.reshape(width, len(trunk), -1).transpose(1, 2, 0)[:, : len(rows)]
