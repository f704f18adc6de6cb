"""Each group's input and output channels padded with zeros to what tensor cores want."""

from seer.core.problem import Conv
from seer.rewrites.programs import Pairs, ProgramBuilder, Rewrite, aligned, changed
from seer.rewrites.views import View

_NARROWEST_GROUP = 5
"""Narrower groups would be mostly padding, and are merged instead."""


def _settings(conv: Conv) -> list[None]:
    widths = conv.c // conv.groups, conv.k // conv.groups
    is_unaligned = any(aligned(conv, width) != width for width in widths)
    is_wide = conv.groups == 1 or max(widths) >= _NARROWEST_GROUP
    return [None] * (conv.dtype != "fp32" and is_unaligned and is_wide)


def _write(builder: ProgramBuilder, _: None) -> None:
    conv, groups = builder.conv, builder.conv.groups
    c, k = (groups * aligned(conv, count // groups) for count in (conv.c, conv.k))

    def padded(outer: View, grouped_axis: int, *first_sizes: int) -> View:
        def pairs_in(inner: View) -> Pairs:
            part, inner = (
                view.unflatten(grouped_axis, (groups, view.sizes[grouped_axis] // groups))
                for view in (outer, inner)
            )
            return [(part, inner._replace(sizes=part.sizes))]

        return builder.embed(outer, (*first_sizes, *outer.sizes[2:]), conv.layout, pairs_in)

    builder.convolve(
        changed(conv, c=c, k=k),
        padded(builder.x, 1, conv.n, c),
        padded(builder.w, 0, k, c // groups),
        padded(builder.y, 1, conv.n, k),
    )


REWRITE = Rewrite("pad_channels", "with its channels padded with zeros", _settings, _write)
