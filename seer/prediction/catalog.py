"""The catalog of a GPU's kernel variants, with each one's tile and occupancy."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.candidates import engine_of, level_of, splits_by_samples
from seer.core.problem import DTYPES, PASSES

WHOLE = 1 << 40
"""A tile size that means one thread block covers the whole axis."""
FLAT = 1
"""A tile width that means a 1D grid: each block computes `tile[0]` elements of the whole output."""


class Variant(NamedTuple):
    """An engine variant or an algorithm, with the main kernel that it launches most often.

    The field names are keys in `model.json`.
    """

    pass_: str
    name: str
    kernel: str
    kernel_share: float
    """The fraction of the measured calls that launched this kernel."""
    tile: Sequence[int]
    """The implicit GEMM's M, N and K tile, and the channels into which it packs small groups."""
    tiled: bool
    """Whether the tile explains the grids that were seen. If not, it is a placeholder."""
    cluster: Sequence[int]
    """The thread block cluster's size along M and N."""
    slots: int
    """The number of blocks in one full wave."""
    tensor_core: bool
    compiled: bool
    """Whether cuDNN compiles the kernel at run time."""
    deterministic: bool
    splits: Sequence[int]
    """The smallest and largest split-K factors that cuDNN was seen to choose."""
    buffer_share: float
    """The usual ratio of split-K buffers to split-K factor."""
    measurements: int


class Catalog:
    """A GPU's variants, sorted by pass, with their properties as arrays."""

    def __init__(
        self,
        stored: Sequence[Mapping[str, Any]],
        sm_count: int,
        dtypes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Build the catalog, or raise KeyError, TypeError or ValueError if `stored` is damaged.

        `dtypes` lists the dtypes that each `PASS ENGINE` was seen to run, if the model records
        them.
        """
        self.sm_count = sm_count
        self.variants = variants = [Variant(**entry) for entry in stored]
        self.index = {(variant.pass_, variant.name): i for i, variant in enumerate(variants)}
        self.tiles = np.array(
            [(*variant.tile, *variant.cluster) for variant in variants], dtype=float
        )
        self.slots = np.array([variant.slots for variant in variants], dtype=float)
        self.split_k_ranges = np.array([variant.splits for variant in variants], dtype=float)
        self.tensor_core = np.array([variant.tensor_core for variant in variants], dtype=bool)
        self.deterministic = np.array([variant.deterministic for variant in variants], dtype=bool)
        self.compiled = np.array([variant.compiled for variant in variants], dtype=bool)
        # Where the dtypes are not recorded, it is still sure that fp32 rules out tensor cores.
        seen = [
            (dtypes or {}).get(
                f"{variant.pass_} {engine_of(variant.name)}", DTYPES[variant.tensor_core :]
            )
            for variant in variants
        ]
        self.runs_dtype = np.array([[dtype in names for dtype in DTYPES] for names in seen])
        self.is_engine = np.array([level_of(variant.name) == "engine" for variant in variants])
        engines = [engine_of(variant.name) for variant in variants]
        self.engine_ids = np.array(list(map(engines.index, engines)))
        """A number that the variants of one engine share."""
        self.can_split = np.array(["*" in variant.name for variant in variants])
        self.splits_by_samples = np.array([splits_by_samples(v.buffer_share) for v in variants])
        self.passes = np.array([PASSES.index(variant.pass_) for variant in variants])
        numbers = np.column_stack([self.tiles, self.split_k_ranges, self.slots])
        if numbers.shape[1] != 9 or not (numbers >= 1).all() or (np.diff(self.passes) < 0).any():
            raise ValueError("its catalog of kernels is invalid")
        self.starts = np.searchsorted(self.passes, range(len(PASSES)))
        """The index of each pass's first variant."""
        self.positions = np.arange(len(variants)) - self.starts[self.passes]
        """Each variant's position among the variants of its pass."""
        self.width = int(self.positions.max()) + 1
        """The largest number of variants in a pass."""

    def __len__(self) -> int:
        return len(self.variants)

    def by_pass(self, values: Sequence[Any] | NDArray[Any]) -> NDArray[Any]:
        """Arrange one value per variant as a table with a row per pass, padded with zeros."""
        table = np.zeros((len(PASSES), self.width), dtype=np.asarray(values).dtype)
        table[self.passes, self.positions] = values
        return table
