"""Load an MLP's stored weights for inference with NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from seer.prediction.encoding import Arrays
from seer.prediction.nets import HIDDEN_MATRICES, Weights

_CACHE_LINE = 64


class RowwiseMatrix:
    """A weight matrix for which `rows @ matrix` multiplies each row separately.

    BLAS rounds a row differently depending on its position in a matrix product, so in float32 a
    problem's prediction would depend on its batch. A float64 product is no quicker than this.
    """

    __array_ufunc__ = None

    def __init__(self, array: NDArray[np.float32]) -> None:
        self.shape = array.shape
        self._array = array
        self._for_each_row = array[..., None, :, :]

    def __getitem__(self, index: int) -> "RowwiseMatrix":
        return RowwiseMatrix(self._array[index])

    def __rmatmul__(self, rows: NDArray[Any]) -> Any:
        vectors = np.ascontiguousarray(rows, dtype=np.float32)[..., None, :]
        return np.matmul(vectors, self._for_each_row)[..., 0, :]


def _aligned(array: NDArray[np.float32]) -> NDArray[np.float32]:
    """Copy an array to the start of a cache line, where BLAS reads it a fifth faster."""
    memory = np.empty(array.nbytes + _CACHE_LINE, dtype=np.uint8)
    start = -memory.__array_interface__["data"][0] % _CACHE_LINE
    copy = memory[start : start + array.nbytes].view(np.float32).reshape(array.shape)
    copy[...] = array
    return copy


def arrays_of(prefix: str, arrays: Arrays) -> dict[str, NDArray[np.float32]]:
    """Return, as float32, the arrays whose names have a net's prefix, with the prefix removed."""
    return {
        name.removeprefix(f"{prefix}_"): array.astype(np.float32)
        for name, array in arrays.items()
        if name.startswith(f"{prefix}_")
    }


def weights_of(prefix: str, arrays: Arrays) -> Weights:
    """Return a net's weights for batch-independent inference. Raises ValueError if damaged."""
    weights = arrays_of(prefix, arrays)
    if not np.isfinite([array.sum() for array in weights.values()]).all():
        raise ValueError("its nets hold weights that are not numbers")
    return {
        name: RowwiseMatrix(_aligned(array))
        if name.endswith((*HIDDEN_MATRICES, "output"))
        else array
        for name, array in weights.items()
    }
