"""A transposed layer, or a strided one's data gradient, as a convolution and a pixel shuffle.

This is the data gradient of `space_to_depth`, run as a forward pass with a mirrored filter. A NaN
or an Inf reaches up to a stride further.
"""

from itertools import product
from math import prod

from seer.core.problem import Conv
from seer.rewrites import space_to_depth
from seer.rewrites.programs import Pairs, ProgramBuilder, Rewrite, changed
from seer.rewrites.views import View

_MAX_TAPS = 12
"""Each tap of the mirrored filter takes a copy, since PyTorch has no negative strides."""


def _settings(conv: Conv) -> list[None]:
    if conv.pass_ != "dgrad" or not space_to_depth.applies(conv):
        return []
    inner = space_to_depth.unstrided(conv)
    can_mirror = all(p < f for p, f in zip(inner.pad, inner.filter_size, strict=True))
    return [None] * (can_mirror and prod(inner.filter_size) <= _MAX_TAPS)


def _write(builder: ProgramBuilder, _: None) -> None:
    conv, unstrided = builder.conv, space_to_depth.unstrided(builder.conv)
    taps, ndim = unstrided.filter_size, conv.ndim

    def mirrored(inner: View) -> Pairs:
        pairs = []
        for tap in product(*map(range, taps)):
            there, here = builder.w, inner
            for i, (index, u) in enumerate(zip(tap, conv.stride, strict=True)):
                there = there.narrow(2 + i, index * u, min(u, conv.filter_size[i] - index * u))
                here = here.select(2, taps[i] - 1 - index)
            here = here.unflatten(0, (*conv.stride, conv.c)).permute(ndim + 1, ndim, *range(ndim))
            pairs.append((there, here._replace(sizes=there.sizes)))
        return pairs

    pad = [f - 1 - p for f, p in zip(taps, unstrided.pad, strict=True)]
    builder.convolve(
        changed(unstrided, c=conv.k, k=unstrided.c, size=conv.output_size, pad=pad, pass_="fwd"),
        builder.y,
        builder.embed(builder.w, (unstrided.c, conv.k, *taps), conv.layout, mirrored),
        space_to_depth.folded_input(builder, unstrided),
    )


REWRITE = Rewrite("shuffle", "as a forward convolution and a pixel shuffle", _settings, _write)
