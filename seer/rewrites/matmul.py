"""A patch embedding, a 1x1 layer or a layer of few input channels as one matrix product.

The input's patches become the columns of a matrix (im2col), padded to what tensor cores want. The
product is then posed as a 1x1 convolution. cuDNN's best engines for that are cuBLAS's kernels, and
they follow the convolution's TF32 setting, where `torch.matmul` follows process-wide flags.

The setting is the layout of the product.
"""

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

_FEW_CHANNELS, _MAX_COLUMN = 8, 1024


def _settings(conv: Conv) -> list[str]:
    if conv.groups > 1:
        return []
    is_narrow = conv.c < _FEW_CHANNELS and conv.c * prod(conv.filter_size) <= _MAX_COLUMN
    # The data gradient of overlapping patches would be added up after it has been rounded.
    if windows_overlap(conv) and (conv.pass_ == "dgrad" or not is_narrow):
        return []
    positions = prod(conv.output_size)
    if {*conv.filter_size, *conv.stride} == {1} and not any(conv.pad):
        is_product_already = conv.layout == "nhwc" or aligned(conv, positions) == positions
        return [] if is_product_already else ["nchw"] * (positions > 1) + ["nhwc"]
    return ["nchw"] * (conv.layout == "nchw" and positions > 1) + ["nhwc"]


def _write(builder: ProgramBuilder, layout: str) -> None:
    conv, x = builder.conv, builder.x
    n, k, ndim, outputs = conv.n, conv.k, conv.ndim, conv.output_size
    column = conv.c * prod(conv.filter_size)
    size = (prod(outputs[:-1]), outputs[-1])
    if layout == "nchw" and aligned(conv, prod(size)) != prod(size):
        size = (1, aligned(conv, prod(size)))
    if any(conv.pad):
        sizes = [i + 2 * p for i, p in zip(conv.input_size, conv.pad, strict=True)]
        x = builder.padded(x, (n, conv.c, *sizes), conv.layout, conv.pad)

    def patches(inner: View) -> Pairs:
        windows = x
        for i in reversed(range(ndim)):
            window = conv.filter_size[i], conv.dilation[i]
            windows = windows.unfold(2 + i, outputs[i], conv.stride[i], *window)
        # A column has the order that a filter has in memory.
        taps = range(3, 2 + 2 * ndim, 2)
        order = (*taps, 1) if conv.layout == "nhwc" else (1, *taps)
        windows = windows.permute(0, *order, *range(2, 2 + 2 * ndim, 2))
        return [(windows, inner.unflatten(2, outputs).unflatten(1, windows.sizes[1 : 2 + ndim]))]

    c = aligned(conv, column)
    builder.convolve(
        changed(
            conv, c=c, size=size, filter_size=(1, 1), layout=layout, stride=1, pad=0, dilation=1
        ),
        builder.embed(x, (n, c, prod(size)), layout, patches),
        builder.padded(View.packed(builder.w.buffer, (k, column), "nchw"), (k, c), "nchw"),
        builder.padded(builder.y.flatten(2), (n, k, prod(size)), layout),
    )


REWRITE = Rewrite("matmul", "as a matrix product of its patches", _settings, _write)
