"""A very large filter as a product of Fourier transforms, which are computed in float32.

A NaN or an Inf reaches every position of its group's channels, in its own sample.
"""

from math import prod

from seer.core.problem import Conv
from seer.rewrites.programs import FFT, ProgramBuilder, Rewrite, changed, even_parts

_MIN_TAPS = 64
_PART_BYTES = 256 << 20
"""Groups or samples are taken a few at a time, so that their spectra take about this much."""
_COPIES = 4
"""How many tensors of a spectrum's size may exist at once, with those of cuFFT and cuBLAS."""


def transform_size(conv: Conv) -> list[int]:
    """Return the length of each axis's transform, at which nothing wraps around into the result.

    cuFFT is fastest on products of small primes. It may pack two real signals of an odd length into
    one complex transform, so that one's NaN would reach the other.
    """
    sizes = []
    axes = zip(conv.input_size, conv.pad, conv.output_size, conv.filter_size, strict=True)
    for inputs, pad, outputs, taps in axes:
        least = max(inputs + pad, outputs, taps)
        lengths = (odd << max(2, (-(-least // odd) - 1).bit_length()) for odd in (1, 3, 5, 9, 15))
        sizes.append(1 if least == 1 else min(lengths))
    return sizes


def spectra_bytes(conv: Conv) -> tuple[int, int, int]:
    """Return the size of the spectra of `x`, `w` and `y`."""
    *outer, last = transform_size(conv)
    plane = 8 * prod(outer) * (last // 2 + 1)
    return conv.n * conv.c * plane, conv.k * conv.c // conv.groups * plane, conv.n * conv.k * plane


def is_elementwise(conv: Conv) -> bool:
    """Return whether each group has one input and one output, so that no matmul is needed."""
    return conv.groups == conv.c == conv.k


def _settings(conv: Conv) -> list[None]:
    is_large = prod(conv.filter_size) >= _MIN_TAPS and {*conv.stride, *conv.dilation} == {1}
    # A matmul of the spectra might use TF32, by a flag that is not the convolution's.
    return [None] * (is_large and (conv.dtype != "fp32" or is_elementwise(conv)))


def _write(builder: ProgramBuilder, _: None) -> None:
    conv, x, w, y = builder.conv, builder.x, builder.w, builder.y
    x_bytes, w_bytes, y_bytes = spectra_bytes(conv)
    if conv.groups > 1:
        c, k = conv.c // conv.groups, conv.k // conv.groups
        limit = conv.groups * _PART_BYTES // (x_bytes + w_bytes + y_bytes)
        count, starts = even_parts(conv.groups, limit)
        inner = changed(conv, c=count * c, k=count * k, groups=count)
        parts = [
            (x.narrow(1, g * c, inner.c), w.narrow(0, g * k, inner.k), y.narrow(1, g * k, inner.k))
            for g in starts
        ]
    else:
        # Each part transforms the filter again, and the filter's gradient needs all samples.
        limit = conv.n * max(_PART_BYTES, 4 * w_bytes) // (x_bytes + y_bytes)
        count, starts = even_parts(conv.n, conv.n if conv.pass_ == "wgrad" else limit)
        inner = changed(conv, n=count)
        parts = [(x.narrow(0, n, count), w, y.narrow(0, n, count)) for n in starts]
    for tensors in parts:
        builder.convolve(inner, *tensors, FFT, _COPIES * sum(spectra_bytes(inner)))


REWRITE = Rewrite("fft", "as a product of Fourier transforms", _settings, _write)
