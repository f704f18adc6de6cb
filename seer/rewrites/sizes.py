"""The arithmetic on a problem's sizes that several rewrites share."""

from typing import Any

from seer.core.problem import Conv, element_bytes, from_sizes

VECTOR_BYTES = 16
"""What a GPU's thread can load at once. Tensor cores and cuDNN's plans want this alignment."""


def changed(conv: Conv, **fields: Any) -> Conv:
    """Return a problem with other fields, among which may be `size` and `filter_size`."""
    names = ("n", "c", "k", "stride", "pad", "dilation", "groups", "dtype", "layout", "pass_")
    size = fields.pop("size", conv.input_size)
    filter_size = fields.pop("filter_size", conv.filter_size)
    return from_sizes(size, filter_size, **{name: getattr(conv, name) for name in names} | fields)


def aligned(conv: Conv, count: int) -> int:
    """Round a number of a problem's elements up to what tensor cores want."""
    return count + -count % (VECTOR_BYTES // element_bytes(conv))


def extents(conv: Conv) -> list[int]:
    """Return the filter's size on each axis, with the dilation's gaps."""
    return [e * (f - 1) + 1 for f, e in zip(conv.filter_size, conv.dilation, strict=True)]


def windows_overlap(conv: Conv) -> bool:
    """Return whether the filter's positions overlap, so that an input may feed several."""
    axes = zip(extents(conv), conv.stride, conv.output_size, strict=True)
    return any(extent > stride and outputs > 1 for extent, stride, outputs in axes)


def even_parts(size: int, limit: int) -> tuple[int, list[int]]:
    """Cover a range with the fewest equal parts of at most `limit`. Return their size and starts.

    The last part overlaps the one before it, unless the size divides evenly.
    """
    part = -(-size // -(-size // max(1, limit)))
    return part, [min(start, size - part) for start in range(0, size, part)]
