"""A narrow channels-last layer as a wider one, with neighbouring positions taken as channels.

In channels-last, W positions of C channels are also W/f positions of fC channels, so only the
filter is copied: f times, each one position further along. The zeros around the copies cost
arithmetic, and carry a NaN or an Inf further along the width. There is no `wgrad`, since it would
add up the copies' gradients after they have been rounded.

The setting is f.
"""

from seer.core.problem import Conv
from seer.rewrites.programs import Pairs, ProgramBuilder, Rewrite
from seer.rewrites.sizes import changed
from seer.rewrites.views import View

_NARROW, _WIDE = 32, 128
"""Tensor cores are poorly used up to the first number of channels, and fully from the second on."""
_MAX_EXTRA_WORK = 4


def _folded(conv: Conv, count: int) -> Conv:
    pad = -(-conv.pad[-1] // count)
    taps = (conv.w - conv.output_size[-1]) // count + 2 * pad + 1
    return changed(
        conv,
        c=count * conv.c,
        k=count * conv.k,
        size=(*conv.input_size[:-1], conv.w // count),
        filter_size=(*conv.filter_size[:-1], taps),
        pad=(*conv.pad[:-1], pad),
        dilation=(*conv.dilation[:-1], 1),
    )


def _settings(conv: Conv) -> list[int]:
    channels = max(conv.c, conv.k)
    is_plain = conv.groups == conv.stride[-1] == 1 and conv.layout == "nhwc"
    if not is_plain or conv.pass_ == "wgrad" or channels > _NARROW:
        return []
    return [
        count
        for count in (2, 4, 8)
        if count * channels <= _WIDE
        and conv.w % count == conv.output_size[-1] % count == 0
        and _folded(conv, count).flops <= _MAX_EXTRA_WORK * conv.flops
    ]


def _write(builder: ProgramBuilder, count: int) -> None:
    conv, inner, outer = builder.conv, _folded(builder.conv, count), builder.w

    def shifted_copies(w: View) -> Pairs:
        sizes = count, *outer.sizes
        copy, *strides, _ = w.unflatten(0, (count, conv.k)).strides
        offset = (count * inner.pad[-1] - conv.pad[-1]) * conv.c
        copies = View(
            w.buffer, offset, sizes, (copy + conv.c, *strides, conv.dilation[-1] * conv.c)
        )
        return [(outer._replace(sizes=sizes, strides=(0, *outer.strides)), copies)]

    w = builder.embed(outer, (inner.k, inner.c, *inner.filter_size), conv.layout, shifted_copies)
    builder.convolve(inner, builder.x, w, builder.y)


REWRITE = Rewrite("fold_width", "with neighbouring positions as more channels", _settings, _write)
