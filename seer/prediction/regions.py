"""Regions of feature space, which say where a model was trained and where a candidate is barred."""

from collections.abc import Mapping, Sequence
from typing import Any

from seer.core.problem import Conv
from seer.prediction.features import COLUMN

RANGE_FEATURES = (
    *("n", "c", "k", "groups", "group_c", "group_k", "inputs", "outputs", "longest_side"),
    *("taps", "longest_filter", "stride", "dilation", "pad", "flops", "bytes"),
)
"""A problem is extrapolated if one of these is outside the training range for 1D, 2D or 3D."""

Ranges = Mapping[str, Sequence[float]]
"""A box in feature space: the minimum and maximum of some features, by name."""


class Region:
    """A union of boxes in feature space."""

    def __init__(self, boxes: Sequence[Ranges]) -> None:
        self._boxes = tuple(
            tuple((COLUMN[name], float(low), float(high)) for name, (low, high) in ranges.items())
            for ranges in boxes
        )
        self._hash = hash(self._boxes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and self._boxes == other._boxes

    def __hash__(self) -> int:
        return self._hash

    def contains(self, features: Sequence[float]) -> bool:
        for box in self._boxes:
            for column, low, high in box:
                if not low <= features[column] <= high:
                    break
            else:
                return True
        return False


class Coverage:
    """The feature ranges, and the pairs of pass and dtype, that a model's training data covered."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._regions = {
            float(axes): Region([ranges]) for axes, ranges in metadata["ranges"].items()
        }
        self._seen = {(pass_, dtype) for pass_, dtype in metadata["seen"]}

    def is_outside(self, conv: Conv, features: Sequence[float]) -> bool:
        region = self._regions.get(features[COLUMN["axes"]])
        return not (region and (conv.pass_, conv.dtype) in self._seen and region.contains(features))
