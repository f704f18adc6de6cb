"""A layer with a tensor of 2^31 elements or more, too many for 32-bit indices, in smaller calls.

A forward pass and a data gradient are split by samples, or else by rows. A filter's gradient is
split by channels, so that no result is added up after it has been rounded.
"""

from math import prod

from seer.core.problem import Conv, element_counts
from seer.rewrites.programs import ProgramBuilder, Rewrite, changed, even_parts, extents
from seer.rewrites.views import View

MAX_ELEMENTS = 2**31 - 1
"""The most that a kernel can index with 32-bit integers."""
_MAX_CALLS = 64
_TEMPORARY_SHARE = 4
"""Parts that have to be copied are this many times smaller than they could be."""


def _long_axis(conv: Conv) -> int:
    return max(range(conv.ndim), key=conv.output_size.__getitem__)


def _settings(conv: Conv) -> list[str]:
    x, w, y = element_counts(conv)
    limit = MAX_ELEMENTS // _TEMPORARY_SHARE
    if not w <= MAX_ELEMENTS < max(x, y) <= _MAX_CALLS * limit:
        return []
    if conv.pass_ == "wgrad":
        c, k = (conv.groups, conv.groups) if conv.groups > 1 else (conv.c, conv.k)
        return ["channels"] * (max(x // c, y // k) <= limit)
    if max(x, y) // conv.n <= MAX_ELEMENTS:
        return ["samples"]
    return ["rows"] * (_rows_per_part(conv) > 0)


def _rows_per_part(conv: Conv) -> int:
    """Return how many rows of the output a part may have, beside those that it shares."""
    (x, _, y), axis = element_counts(conv), _long_axis(conv)
    row = max(x // conv.input_size[axis] * conv.stride[axis], y // conv.output_size[axis])
    return MAX_ELEMENTS // _TEMPORARY_SHARE // row - 2 * extents(conv)[axis]


def _part(builder: ProgramBuilder, view: View) -> View:
    return builder.padded(view, view.sizes, builder.conv.layout)


def _by_samples(builder: ProgramBuilder) -> None:
    conv, x, y = builder.conv, builder.x, builder.y
    count, starts = even_parts(conv.n, MAX_ELEMENTS // max(prod(x.sizes[1:]), prod(y.sizes[1:])))
    for start in starts:
        x_part, y_part = (_part(builder, view.narrow(0, start, count)) for view in (x, y))
        builder.convolve(changed(conv, n=count), x_part, builder.w, y_part)


def _by_channels(builder: ProgramBuilder) -> None:
    conv, x, w, y = builder.conv, builder.x, builder.w, builder.y

    def parts(count: int, elements: int) -> tuple[int, list[int]]:
        limit = count * MAX_ELEMENTS // _TEMPORARY_SHARE // elements
        return even_parts(count, count if elements <= MAX_ELEMENTS else limit)

    if conv.groups > 1:
        groups, starts = parts(conv.groups, max(x.elements, y.elements))
        c, k = conv.c // conv.groups, conv.k // conv.groups
        inner = changed(conv, c=groups * c, k=groups * k, groups=groups)
        corners = [(start * c, start * k, 0) for start in starts]
    else:
        (c, c_starts), (k, k_starts) = parts(conv.c, x.elements), parts(conv.k, y.elements)
        inner = changed(conv, c=c, k=k)
        corners = [(i, j, i) for i in c_starts for j in k_starts]
    for in_x, in_y, in_w in corners:
        builder.convolve(
            inner,
            _part(builder, x.narrow(1, in_x, inner.c)),
            _part(builder, w.narrow(0, in_y, inner.k).narrow(1, in_w, c)),
            _part(builder, y.narrow(1, in_y, inner.k)),
        )


def _by_rows(builder: ProgramBuilder) -> None:
    """Write calls that each compute some rows of the result, from a window of the operand."""
    conv, axis = builder.conv, _long_axis(builder.conv)
    stride, pad, extent = conv.stride[axis], conv.pad[axis], extents(conv)[axis]
    is_forward = conv.pass_ == "fwd"
    # A row of the input also gets gradients from `shared` rows of the output before its own.
    shared = 0 if is_forward else (extent - 1) // stride
    total = conv.output_size[axis] if is_forward else -(-(conv.input_size[axis] + pad) // stride)
    rows, starts = even_parts(total, _rows_per_part(conv))
    size, pads = list(conv.input_size), list(conv.pad)
    size[axis], pads[axis] = (rows + shared - 1) * stride + max(extent, stride), 0
    inner = changed(conv, size=size, pad=pads)

    def window(view: View, start: int, sizes: tuple[int, ...]) -> View:
        before = [-start * (i == axis) for i in range(conv.ndim)]
        return builder.padded(view, (*view.sizes[:2], *sizes), conv.layout, before)

    for start in starts:
        x, y, x_start, y_start = (
            builder.x,
            builder.y,
            (start - shared) * stride - pad,
            start - shared,
        )
        if is_forward:
            y, y_start = y.narrow(2 + axis, start, rows), 0
        else:
            first = max(0, start * stride - pad)
            count = min(conv.input_size[axis], (start + rows) * stride - pad) - first
            x, x_start = x.narrow(2 + axis, first, max(0, count)), x_start - first
        if x.elements:
            x, y = window(x, x_start, inner.input_size), window(y, y_start, inner.output_size)
            builder.convolve(inner, x, builder.w, y)


def _write(builder: ProgramBuilder, by: str) -> None:
    {"samples": _by_samples, "channels": _by_channels, "rows": _by_rows}[by](builder)


REWRITE = Rewrite("split", "in parts of under 2^31 elements", _settings, _write)
