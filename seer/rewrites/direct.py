"""Choose how the kernels of kernels/depthwise.cu are compiled and launched for a problem.

The macros depend on the dtype, filter, stride and pass, and the tensors' sizes are arguments. No
choice depends on the GPU, so that a result is the same on all of them.
"""

import math
from typing import NamedTuple

from seer.core.problem import Conv, element_bytes, element_counts
from seer.rewrites.sizes import VECTOR_BYTES

SOURCE = "kernels/depthwise.cu"

_TYPES = {"fp32": "float", "tf32": "float", "fp16": "Half", "bf16": "BFloat16"}
_MAX_FILTER, _MAX_STRIDE, _MAX_MULTIPLIER = 32, 4, 4
_MAX_INDEX = 2**31 - 2**24
"""The kernels count positions in 32 bits, and their loops step past the last one."""
_LINE_BYTES = 128
"""A block takes the channels of one cache line."""
_SHARED_BYTES = 40 << 10
_MAX_VALUES = 150
"""A thread that holds more numbers than this leaves too few warps on an SM, or spills."""
_MIN_THREADS = 1 << 15
_REDUCING_THREADS = 256


class Settings(NamedTuple):
    """What kernels/depthwise.yaml tunes. Each is lowered or rounded to suit the problem."""

    channels: int
    """How many channels of `y` a thread takes."""
    tile_height: int
    tile_width: int
    unrolled: bool
    threads: int
    blocks: int
    """With more work than so many blocks take at once, each thread loops over several tiles."""


class KernelLaunch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]


class Schedule(NamedTuple):
    """All that is needed to compile and launch the kernels of one pass."""

    macros: tuple[tuple[str, object], ...]
    launches: tuple[KernelLaunch, ...]
    numbers: tuple[int, ...]
    """The integers of the kernels' `Job`."""
    workspace_bytes: int
    products: int
    """The multiply-adds, with those of the tiles' parts that lie outside the tensors."""


class _Axis(NamedTuple):
    x: int
    y: int
    pad: int
    dilation: int
    taps: int
    stride: int


def _axes(conv: Conv) -> list[_Axis]:
    """Return the depth, the height and the width."""
    fields = conv.input_size, conv.output_size, conv.pad, conv.dilation, conv.filter_size
    axes = [_Axis(*values) for values in zip(*fields, conv.stride, strict=True)]
    axes = [axis if axis.taps > 1 else axis._replace(dilation=1) for axis in axes]
    return [_Axis(1, 1, 0, 1, 1, 1)] * (3 - len(axes)) + axes


def applies(conv: Conv) -> bool:
    """Return whether the kernels can run a problem, given as cuDNN runs it."""
    if conv.layout != "nhwc" or not 1 < conv.groups == conv.c >= conv.k / _MAX_MULTIPLIER:
        return False
    axes = _axes(conv)
    reach = max(a.x + 2 * a.pad + _MAX_FILTER * _MAX_STRIDE * a.dilation for a in axes)
    return (
        max(*element_counts(conv), reach * conv.k) < _MAX_INDEX
        and max(conv.filter_size) <= _MAX_FILTER
        and max(conv.stride) <= _MAX_STRIDE
        and math.prod(conv.filter_size) * 32 <= _SHARED_BYTES
        and not (conv.pass_ == "dgrad" and any(min(a.stride, a.dilation) > 1 for a in axes))
    )


def values_held(conv: Conv, settings: Settings) -> float:
    """Return about how many sums and operands a thread holds at once."""
    _, height, width = _axes(conv)
    tile, multiplier = settings.tile_height * settings.tile_width, conv.k // conv.c
    if conv.pass_ == "dgrad":
        span = (settings.tile_width + width.taps - 1) / width.stride
        return settings.channels * (tile / multiplier + span)
    span = (settings.tile_width - 1) * min(width.stride, width.taps) + width.taps
    sums = width.taps * (height.taps if settings.unrolled else 1) * (conv.pass_ == "wgrad")
    return settings.channels * (tile + span / multiplier + sums)


def default_settings(conv: Conv) -> Settings:
    """Return the first settings of a list that fit into the registers and give enough threads."""
    _, height, width = _axes(conv)
    rows, is_wgrad = 2 if height.taps > height.stride else 1, conv.pass_ == "wgrad"
    if is_wgrad:
        tiles = [(8, 1, 4, True), (4, rows, 4, True), (4, 1, 4, True), (2, 1, 8, True)]
        tiles += [(4, 1, 8, False), (4, 1, 4, False), (2, 1, 4, False), (1, 1, 4, False)]
        options = [Settings(*tile, threads=128 if tile[3] else 256, blocks=768) for tile in tiles]
    else:
        is_small, has_short_rows = max(height.taps, width.taps) <= 3, conv.pass_ == "dgrad"
        has_short_rows |= width.stride == 1
        tiles = [(8, rows if has_short_rows else 1, 4, True)] * is_small
        tiles += [(4, rows, 8, False)] * has_short_rows
        tiles += [(4, rows, 4, False), (2, rows, 8, False), (2, 1, 4, False)]
        options = [Settings(*tile, threads=128, blocks=4096) for tile in tiles]
    results = element_counts(conv)[0 if conv.pass_ == "dgrad" else 2]
    for option in options:
        option = option._replace(channels=min(option.channels, VECTOR_BYTES // element_bytes(conv)))
        has_enough_threads = is_wgrad or results >= _MIN_THREADS * math.prod(option[:3])
        if has_enough_threads and values_held(conv, option) <= _MAX_VALUES:
            break
    return option


def _tiles(size: int, tile: int, dilation: int) -> int:
    """Return how many tiles cover an axis, if the positions of each are a dilation apart."""
    whole, rest = divmod(size, tile * dilation)
    return whole * dilation + min(rest, dilation)


def _in_even_parts(count: int, limit: int) -> tuple[int, int]:
    """Return the number and the size of the fewest parts of at most `limit`."""
    parts = -(-count // limit)
    return parts, -(-count // parts)


def schedule(conv: Conv, settings: Settings | None = None) -> Schedule:
    """Return the schedule of a problem to which the kernels apply."""
    settings, axes = settings or default_settings(conv), _axes(conv)
    is_dgrad, is_wgrad = conv.pass_ == "dgrad", conv.pass_ == "wgrad"
    multiplier, taps = conv.k // conv.c, math.prod(conv.filter_size)
    channels = math.gcd(conv.c, 1 << max(1, settings.channels // multiplier).bit_length() - 1)
    while channels > 1 and 8 * channels * multiplier * taps > _SHARED_BYTES:
        channels //= 2
    y_channels, vectors = channels * multiplier, conv.c // channels

    macros: dict[str, object] = {"PASS": conv.pass_.upper(), "TYPE": _TYPES[conv.dtype]}
    numbers, tiles, positions = list[int](), conv.n, 1
    wanted = {"DEPTH": 1, "HEIGHT": settings.tile_height, "WIDTH": settings.tile_width}
    for (name, tile), axis in zip(wanted.items(), axes, strict=True):
        phase = 0
        if is_dgrad and name != "DEPTH":
            tile, phase = max(1, tile // axis.stride) * axis.stride, axis.pad % axis.stride
        elif is_wgrad:  # No tile may reach over the edge.
            tile = max(1, min(tile, axis.y // axis.dilation))
        count = _tiles(axis.x if is_dgrad else axis.y, tile, axis.dilation)
        macros[name] = f"{axis.taps}, {axis.stride}, {phase}, {tile}"
        numbers += axis.x, axis.y, axis.pad, axis.dilation, count
        tiles, positions = tiles * count, positions * tile

    filter_rows = axes[1].taps if is_wgrad and not settings.unrolled else 1
    most = min(_LINE_BYTES // element_bytes(conv) // y_channels, settings.threads // filter_rows)
    if not is_wgrad:
        most = min(most, _SHARED_BYTES // (4 * y_channels * taps) - 1)
    slices, columns = _in_even_parts(vectors, most)
    lanes = settings.threads // columns // filter_rows
    slices *= axes[0].taps if is_wgrad else 1
    _, chunks = _in_even_parts(-(-tiles // lanes), max(1, settings.blocks // slices))
    launches = [KernelLaunch("depthwise", (slices, chunks, 1), (columns, lanes, filter_rows))]
    if is_wgrad:
        lanes = min(32, 1 << (chunks // 8).bit_length())
        columns = _REDUCING_THREADS // lanes
        grid = -(-conv.k * taps // columns), 1, 1
        launches.append(KernelLaunch("add_partials", grid, (columns, lanes, 1)))
    macros |= {"CHANNELS": channels, "MULTIPLIER": multiplier, "THREADS": settings.threads}
    macros |= {"VECTORS": most, "UNROLLED": int(settings.unrolled)}
    macros["DILATED"] = int(any(axis.dilation > 1 for axis in axes))
    products = tiles * positions * conv.k * taps // (math.prod(conv.stride) if is_dgrad else 1)
    workspace_bytes = is_wgrad * 4 * chunks * conv.k * taps
    numbers += vectors, tiles, chunks
    return Schedule(
        tuple(macros.items()), tuple(launches), tuple(numbers), workspace_bytes, products
    )
