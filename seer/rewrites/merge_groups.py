"""Narrow groups merged into wider ones, whose filters are block-diagonal.

Only the filter is copied. The zeros cost arithmetic, but tensor cores have that to spare. They also
carry a NaN or an Inf to the other channels of a merged group, at the same positions.

The setting is how many groups become one.
"""

import math

from seer.core.problem import Conv
from seer.rewrites import direct
from seer.rewrites.programs import Pairs, ProgramBuilder, Rewrite
from seer.rewrites.sizes import aligned, changed
from seer.rewrites.views import View

_WIDTHS = (16, 32, 64, 128, 512)
"""For each of these, the widest merged group that is no wider is proposed."""
_MAX_DIRECT_TAPS = 49
"""Up to this many taps, seer's own kernels are the faster for a layer that they can run."""


def _settings(conv: Conv) -> list[int]:
    if math.prod(conv.filter_size) <= _MAX_DIRECT_TAPS and direct.applies(conv):
        return []
    groups, widths = conv.groups, (conv.c // conv.groups, conv.k // conv.groups)
    counts = [
        count
        for count in range(2, min(groups, _WIDTHS[-1] // max(widths)) + 1)
        if groups % count == 0
        and (count == groups or all(aligned(conv, count * w) == count * w for w in widths))
    ]
    widest = (max((n for n in counts if n * max(widths) <= w), default=0) for w in _WIDTHS)
    return sorted(set(widest) - {0})


def _write(builder: ProgramBuilder, count: int) -> None:
    conv = builder.conv
    groups, c, k = conv.groups // count, conv.c // conv.groups, conv.k // conv.groups

    def diagonal(inner: View) -> Pairs:
        blocks = inner.narrow(1, 0, c).unflatten(0, (groups, count, k))
        first, down, *rest = blocks.strides
        blocks = blocks._replace(strides=(first, down + c * inner.strides[1], *rest))
        return [(builder.w.unflatten(0, (groups, count, k)), blocks)]

    w = builder.embed(builder.w, (conv.k, count * c, *conv.filter_size), conv.layout, diagonal)
    builder.convolve(changed(conv, groups=groups), builder.x, w, builder.y)


REWRITE = Rewrite("merge_groups", "with its groups merged into wider ones", _settings, _write)
