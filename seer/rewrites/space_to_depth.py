"""A strided layer as one of stride 1, with each block of the stride's size moved into channels.

That gives a stem enough channels for tensor cores. The filter is padded with zeros to whole blocks,
which carry a NaN or an Inf one output further along each strided axis.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from seer.core.problem import Conv
from seer.rewrites.programs import (
    Pairs,
    ProgramBuilder,
    Rewrite,
    aligned,
    changed,
    windows_overlap,
)
from seer.rewrites.views import View

_FEW_COPIES, _ELEMENTS_PER_COPY = 3, 1 << 21
"""Padding a tensor first takes this many launches, and as long as one more for so many elements."""


def applies(conv: Conv) -> bool:
    """Return whether a problem has overlapping strided windows, with no gaps in or between them."""
    has_no_gaps = all(f >= u for f, u in zip(conv.filter_size, conv.stride, strict=True))
    is_plain = conv.groups == 1 and max(conv.dilation) == 1
    return is_plain and has_no_gaps and max(conv.stride) > 1 and windows_overlap(conv)


def unstrided(conv: Conv) -> Conv:
    """Return the problem of stride 1. The padding of a strided axis is part of its input."""
    taps = [-(-f // u) for f, u in zip(conv.filter_size, conv.stride, strict=True)]
    pad = [p * (u == 1) for p, u in zip(conv.pad, conv.stride, strict=True)]
    size = [o + f - 1 - 2 * p for o, f, p in zip(conv.output_size, taps, pad, strict=True)]
    c = aligned(conv, conv.c * prod(conv.stride))
    return changed(conv, c=c, size=size, filter_size=taps, stride=1, pad=pad)


def _runs(start: int, end: int, block: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range at the blocks' edges. Yield each run's start, its blocks, and their length."""
    while start < end:
        length = min(block - start % block, end - start)
        blocks = (end - start) // block if length == block else 1
        yield start, blocks, length
        start += blocks * length


def _folded(builder: ProgramBuilder, outer: View, size: Sequence[int], pad: Sequence[int]) -> View:
    """Return a tensor of this spatial size, whose channels are the blocks of a padded one."""
    conv, ndim, first = builder.conv, builder.conv.ndim, outer.sizes[0]
    ends = [count * u for count, u in zip(size, conv.stride, strict=True)]
    axes = zip(pad, outer.sizes[2:], ends, conv.stride, strict=True)
    runs = list(product(*(_runs(p, min(p + i, end), u) for p, i, end, u in axes)))
    if len(runs) > _FEW_COPIES + outer.elements // _ELEMENTS_PER_COPY:
        whole_blocks = builder.padded(outer, (first, conv.c, *ends), conv.layout, pad)
        return _folded(builder, whole_blocks, size, [0] * ndim)

    def pairs_in(inner: View) -> Pairs:
        by_axis = [axis for i in range(ndim) for axis in (2 + ndim + i, 1 + i)]
        inner = inner.unflatten(1, (*conv.stride, conv.c)).permute(0, 1 + ndim, *by_axis)
        pairs = []
        for run in runs:
            there, here = outer, inner
            for axis, (start, blocks, length), p, u in zip(
                range(2, 2 + 2 * ndim, 2), run, pad, conv.stride, strict=True
            ):
                there = there.narrow(axis, start - p, 1).unflatten(axis, (blocks, length))
                here = here.narrow(axis, start // u, blocks).narrow(axis + 1, start % u, length)
            pairs.append((there, here))
        return pairs

    sizes = (first, aligned(conv, conv.c * prod(conv.stride)), *size)
    return builder.embed(outer, sizes, conv.layout, pairs_in)


def folded_input(builder: ProgramBuilder, inner: Conv) -> View:
    pad = [outer - own for outer, own in zip(builder.conv.pad, inner.pad, strict=True)]
    return _folded(builder, builder.x, inner.input_size, pad)


def _write(builder: ProgramBuilder, _: None) -> None:
    inner = unstrided(builder.conv)
    w = _folded(builder, builder.w, inner.filter_size, [0] * inner.ndim)
    builder.convolve(inner, folded_input(builder, inner), w, builder.y)


REWRITE = Rewrite(
    "space_to_depth",
    "at stride 1, after space-to-depth",
    lambda conv: [None] * applies(conv),
    _write,
)
