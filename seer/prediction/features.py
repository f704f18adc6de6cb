"""Describe a convolution as a row of features. Training and prediction share this one function.

Models refer to features by name. A feature may be added, but never renamed or redefined.
"""

import struct
from collections.abc import Sequence
from math import gcd, prod
from operator import sub
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.problem import DTYPES, PASSES, Conv, element_bytes

_TILES = ((32, 32), (64, 64), (128, 32), (128, 64), (128, 128), (256, 128))
_TILE_NAMES = [(f"waves_{m}x{n}", f"work_{m}x{n}", m, n) for m, n in _TILES]
_GROUP_STREAMS = 8
_PRECISIONS = {"fp32": 0, "tf32": 1, "fp16": 2, "bf16": 3}


class PeakRates(NamedTuple):
    """The best rates, and the shortest call, that a GPU reached in the training data."""

    sm_count: int
    flops_per_us: dict[str, float]
    bytes_per_us: float
    latency_us: float

    def roofline_us(self, dtype: str, flops: float, size_bytes: float) -> float:
        """Return the time of a call that runs at these rates."""
        return self.latency_us + max(
            flops / self.flops_per_us[dtype], size_bytes / self.bytes_per_us
        )


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def features(conv: Conv, peak_rates: PeakRates) -> dict[str, float]:
    """Describe a problem as cuDNN runs it: not transposed, and with two or three axes.

    A name that ends in `_ratio` is relative to a direct convolution's FLOPs, to the tensors'
    bytes or, for `_us_ratio`, to the roofline time. `taps` is the number of filter positions.
    """
    n, c, k, groups = conv.n, conv.c, conv.k, conv.groups
    group_c, group_k = c // groups, k // groups
    is_2d = conv.d is None
    d, h, w = (1,) * is_2d + conv.input_size
    t, r, s = (1,) * is_2d + conv.filter_size
    out_d, out_h, out_w = (1,) * is_2d + conv.output_size
    pad_d, pad_h, pad_w = (0,) * is_2d + conv.pad
    dilation_d, dilation_h, dilation_w = (1,) * is_2d + conv.dilation
    inputs, taps, outputs = d * h * w, t * r * s, out_d * out_h * out_w
    itemsize = element_bytes(conv)
    x_bytes, w_bytes, y_bytes = (
        n * c * inputs * itemsize,
        k * group_c * taps * itemsize,
        n * k * outputs * itemsize,
    )
    size = x_bytes + w_bytes + y_bytes
    flops = 2 * n * outputs * k * group_c * taps
    roofline = peak_rates.roofline_us(conv.dtype, flops, size)
    strided = prod(conv.stride)

    # M, N and K of one group's implicit GEMM.
    if conv.pass_ == "fwd":
        rows, columns, depth = n * outputs, group_k, group_c * taps
    elif conv.pass_ == "dgrad":
        rows, columns, depth = n * inputs, group_c, group_k * taps
    else:
        rows, columns, depth = group_c * taps, group_k, n * outputs

    # Tensor cores load 16 bytes of channels at a time.
    lanes = 16 // itemsize
    wide_c, wide_k = _round_up(group_c, lanes), _round_up(group_k, lanes)
    aligned_bytes = (
        itemsize * groups * (n * (wide_c * inputs + wide_k * outputs) + wide_c * wide_k * taps)
    )
    # FFT and Winograd keep separate buffers for each group that runs concurrently.
    streams = min(groups, _GROUP_STREAMS)
    filter_planes, data_planes = group_c * group_k, n * (group_c + group_k)
    buffers = filter_planes + data_planes + max(filter_planes, n * group_c, n * group_k)
    fft_side = _next_power_of_two(max(h + 2 * pad_h, w + 2 * pad_w, 16))
    fft_points = _next_power_of_two(h + 2 * pad_h) * _next_power_of_two(w + 2 * pad_w)
    tile_side = 16 if not is_2d else 32 if h > 1 and w > 1 else 256
    tile_axes = 3 if not is_2d else 2 if h > 1 and w > 1 else 1
    tile_bytes = 8 * streams * tile_side ** (tile_axes - 1) * (tile_side // 2 + 1)
    fft_tiles = (
        _ceil_div(out_d, max(1, tile_side + 1 - t))
        * _ceil_div(out_h, max(1, tile_side + 1 - r))
        * _ceil_div(out_w, max(1, tile_side + 1 - s))
    )
    step, winograd_points = (9, 169) if s > 3 else (4, 36)
    result_h, result_w = (h, w) if conv.pass_ == "dgrad" else (out_h, out_w)
    winograd_n = n if conv.pass_ == "wgrad" and s <= 3 else _round_up(n, 16)
    winograd_tiles = winograd_n * _ceil_div(result_h, step) * _ceil_div(result_w, step)
    winograd_planes = winograd_tiles * (group_c + group_k) + filter_planes

    values = {
        "n": n,
        "c": c,
        "k": k,
        "groups": groups,
        "group_c": group_c,
        "group_k": group_k,
        "narrowest": min(group_c, group_k),
        "widest": max(group_c, group_k),
        "widening": group_k / group_c,
        "c_alignment": gcd(group_c, 64),
        "k_alignment": gcd(group_k, 64),
        "all_groups_alignment": gcd(c, k, 64),
        "depthwise_last": (group_c == group_k == 1 < groups and conv.layout == "nhwc")
        * gcd(itemsize * c, 32),
        "alignment_bytes": itemsize * gcd(group_c, group_k, 64),
        "position_alignment": gcd(outputs, 64),
        "packs_groups": groups > 1 and group_c == group_k and group_c in (1, 2, 4, 8, 16, 32),
        "axes": 3 if not is_2d else 1 if h == 1 and r == 1 else 2,
        "d": d,
        "h": h,
        "w": w,
        "t": t,
        "r": r,
        "s": s,
        "out_h": out_h,
        "out_w": out_w,
        "inputs": inputs,
        "outputs": outputs,
        "taps": taps,
        "longest_side": max(d + 2 * pad_d, h + 2 * pad_h, w + 2 * pad_w),
        "shortest_side": min(h, w),
        "longest_filter": max(t, r, s),
        "square_filter": r if r == s else 0,
        "stride": max(conv.stride),
        "strided": strided,
        "even_stride": len(set(conv.stride)) == 1,
        "dilation": max(conv.dilation),
        "pad": max(conv.pad),
        "pad_excess": max(pad_d - t, pad_h - r, pad_w - s),
        "filter_excess": max(t - d, r - h, s - w),
        "shrinking": outputs * strided / inputs,
        "pointwise": taps == 1 and strided == 1 and not max(conv.pad),
        "precision": _PRECISIONS[conv.dtype],
        "channels_last": conv.layout == "nhwc",
        "flops": flops,
        "bytes": size,
        "roofline_us": roofline,
        "intensity": flops / size,
        "fp32_us_ratio": flops / peak_rates.flops_per_us["fp32"] / roofline,
        "memory_us_ratio": size / peak_rates.bytes_per_us / roofline,
        "groups_per_us": groups / roofline,
        "depth_per_us": depth / roofline,
        "serial_depth_per_us": depth * groups / roofline,
        "x_ratio": x_bytes / size,
        "w_ratio": w_bytes / size,
        "y_ratio": y_bytes / size,
        "rows": rows,
        "columns": columns,
        "depth": depth,
        "results": rows * columns * groups,
        "aligned_ratio": aligned_bytes / size,
        "im2col_ratio": n * outputs * group_c * taps * itemsize / size,
        "planes": (filter_planes + data_planes) * groups,
        "fft_side": fft_side,
        "fft_ratio": 8 * streams * buffers * fft_side * (fft_side // 2 + 1) / size,
        "fft_oblong_ratio": 4 * streams * buffers * fft_points / size,
        "fft_flops_ratio": 4 * n * k * group_c * fft_side**2 / flops,
        "fft_tiles": fft_tiles,
        "fft_tiles_per_us": fft_tiles * groups / roofline,
        "fft_tile_ratio": tile_bytes * (filter_planes + min(fft_tiles, 2) * data_planes) / size,
        "fft_tiled_ratio": tile_bytes * (filter_planes + fft_tiles * data_planes) / size,
        "winograd_tiles": winograd_tiles,
        "winograd_ratio": 4 * streams * winograd_points * winograd_planes / size,
        "pass": PASSES.index(conv.pass_),
        "compute_us_ratio": flops / peak_rates.flops_per_us[conv.dtype] / roofline,
        "x_bytes": x_bytes,
        "w_bytes": w_bytes,
        "y_bytes": y_bytes,
        "positions": n * outputs,
        "input_alignment": gcd(inputs, 64),
        "batch_alignment": gcd(n, 64),
        "position_fill": _round_up(outputs, 32) / outputs,
        "c_fill": _round_up(group_c, 32) / group_c,
        "k_fill": _round_up(group_k, 32) / group_k,
        "stride_h": conv.stride[-2],
        "stride_w": conv.stride[-1],
        "reach": max(dilation_d * (t - 1), dilation_h * (r - 1), dilation_w * (s - 1)),
        "stride_excess": max(map(sub, conv.stride, conv.filter_size)),
        "same_channels": group_c == group_k,
        "elements": max(x_bytes, y_bytes) // itemsize,
    }
    sm_count = peak_rates.sm_count
    per_step = 2 * _round_up(depth, 32) * sm_count / peak_rates.flops_per_us[conv.dtype] / roofline
    for waves_name, work_name, tile_rows, tile_columns in _TILE_NAMES:
        blocks = (-rows // tile_rows) * (-columns // tile_columns) * groups  # Both round up.
        values[waves_name] = blocks / sm_count
        # The time of whole waves of whole tiles at the GPU's peak rate, relative to the roofline.
        values[work_name] = -(-blocks // sm_count) * tile_rows * tile_columns * per_step
    return values


def feature_matrix(convs: Sequence[Conv], peak_rates: PeakRates) -> NDArray[np.float32]:
    """Return a row of features per problem, with columns in the order of `NAMES`."""
    packed = bytearray().join([_ROW.pack(*features(conv, peak_rates).values()) for conv in convs])
    return np.frombuffer(packed, dtype=np.float32).reshape(-1, len(NAMES))


UNIT_RATES = PeakRates(1, dict.fromkeys(DTYPES, 1.0), 1.0, 1.0)
"""Placeholder rates, for callers that read only features that do not depend on the GPU."""
NAMES = tuple(features(Conv(n=1, c=1, h=1, w=1, k=1, r=1, s=1, dtype="fp32"), UNIT_RATES))
COLUMN = {name: index for index, name in enumerate(NAMES)}
"""Each feature's column in a feature matrix."""
_ROW = struct.Struct(f"{len(NAMES)}f")
