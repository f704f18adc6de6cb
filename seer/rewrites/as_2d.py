"""A 3D layer as a 2D one, with its frames in the batch and the filter's depth in the channels."""

from seer.core.problem import Conv
from seer.rewrites.programs import Pairs, ProgramBuilder, Rewrite, changed
from seer.rewrites.views import View


def _is_temporal(conv: Conv) -> bool:
    """Return whether the filter moves along the depth alone."""
    return {*conv.filter_size[1:], *conv.stride[1:]} == {1} and not any(conv.pad[1:])


def _settings(conv: Conv) -> list[None]:
    return [None] * (conv.ndim == 3 and (conv.groups == 1 or conv.t == 1 or _is_temporal(conv)))


def _frames(builder: ProgramBuilder, outer: View) -> View:
    """Return a tensor with its depth in the batch."""
    n, c, d, h, w = outer.sizes
    frames = outer.permute(0, 2, 1, 3, 4)
    return builder.embed(
        outer,
        (n * d, c, h, w),
        builder.conv.layout,
        lambda inner: [(frames, inner.unflatten(0, (n, d)))],
    )


def _stacked_frames(builder: ProgramBuilder, outer: View, depth: int) -> View:
    """Return `x` or `y` as frames of the other's depth, with the filter's taps in the channels."""
    conv, (n, c, _, h, w) = builder.conv, outer.sizes
    taps, stride, inputs = conv.filter_size[0], conv.stride[0], conv.input_size[0]

    def pairs_in(inner: View) -> Pairs:
        inner = inner.unflatten(1, (taps, c)).unflatten(0, (n, depth)).permute(2, 0, 3, 1, 4, 5)
        pairs = []
        for tap in range(taps):
            shift = tap * conv.dilation[0] - conv.pad[0]
            first = max(0, -(shift // stride))
            count = max(0, min(conv.output_size[0], (inputs - 1 - shift) // stride + 1) - first)
            of_x, of_y = (first * stride + shift, count, stride), (first, count, 1)
            there, here = (of_x, of_y) if outer == builder.x else (of_y, of_x)
            pairs.append((outer.narrow(2, *there), inner.select(0, tap).narrow(2, *here)))
        return pairs

    return builder.embed(outer, (n * depth, taps * c, h, w), conv.layout, pairs_in)


def _write(builder: ProgramBuilder, _: None) -> None:
    conv, x, w, y = builder.conv, builder.x, builder.w, builder.y
    (k, c, taps, r, s), (d, height, width) = w.sizes, conv.input_size
    axes = slice(0, 2) if _is_temporal(conv) else slice(1, 3)
    geometry = {name: getattr(conv, name)[axes] for name in ("stride", "pad", "dilation")}
    if _is_temporal(conv):
        inner = changed(conv, size=(d, height * width), filter_size=(taps, 1), **geometry)
        return builder.convolve(inner, x, w, y)
    flat = changed(conv, size=(height, width), filter_size=(r, s), **geometry)
    # Only an operand is stacked, since a stacked result would be added up after it is rounded.
    if conv.pass_ == "dgrad":
        inner = changed(flat, n=conv.n * d, k=taps * k)
        by_tap = w.permute(2, 0, 1, 3, 4)
        w = builder.embed(
            w, (taps * k, c, r, s), conv.layout, lambda it: [(by_tap, it.unflatten(0, (taps, k)))]
        )
        return builder.convolve(inner, _frames(builder, x), w, _stacked_frames(builder, y, d))
    depth, by_tap = conv.output_size[0], w.permute(0, 2, 1, 3, 4)
    inner = changed(flat, n=conv.n * depth, c=taps * conv.c)
    w = builder.embed(
        w, (k, taps * c, r, s), conv.layout, lambda it: [(by_tap, it.unflatten(1, (taps, c)))]
    )
    return builder.convolve(inner, _stacked_frames(builder, x, depth), w, _frames(builder, y))


REWRITE = Rewrite("as_2d", "as a 2D convolution of its frames", _settings, _write)
