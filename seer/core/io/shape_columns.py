"""Turns a row's `input_shape` and `weight_shape` into single sizes.

Shapes are in PyTorch's order, unless the row's other columns show that their channels come last.
"""

from collections.abc import Sequence
from typing import Any

from seer.core.errors import InputError

_Shape = tuple[int, ...]
_MOST_CHANNELS = 8192


def _text(shape: _Shape) -> str:
    return "x".join(map(str, shape))


def _aspect(sizes: Sequence[int]) -> float:
    return max(sizes) / max(1, min(sizes))


def _looks_channels_last(shape: _Shape) -> bool:
    """Return whether the sizes suit that order as well as PyTorch's.

    Channels are up to 4 or come in round numbers, and images are seldom twice as wide as high.
    """
    second, last = shape[1], shape[-1]
    if len(shape) == 3:
        return second > _MOST_CHANNELS or (last % 16 == 0 != second % 32 and second > 4 * last)
    if shape[-2] == shape[-3] or last <= 4 < second:
        return True
    if last % 16 or (second <= 4 and len(shape) == 4):
        return False
    aspect = _aspect(shape[-3:-1])
    is_odd_count = second % 8 != 0 and second > 4
    return aspect <= 2 if is_odd_count else aspect < 2 < _aspect(shape[-2:])


def _other_reading(shape: _Shape, layout: str | None) -> str:
    """Say how an input's shape may be meant, if the row suggests another order than PyTorch's."""
    if len(shape) == 3 and shape[1] in shape[::2]:
        return "be an image without its batch"
    if not shape or (len(shape) > 3 and shape[-1] == shape[-2]):
        return ""
    if layout == "nhwc" or (not layout and _looks_channels_last(shape)):
        return f"have {shape[1]} channels or {shape[-1]}"
    return ""


def _channels_second(shape: _Shape) -> _Shape:
    return shape[0], shape[-1], *shape[1:-1]


def _weight_beside_channels_last(weight: _Shape, channels: int, groups: int) -> _Shape:
    """Return the weights in PyTorch's order, if just one of that and cuDNN's KRSC fits, or ()."""
    fitting = {item for item in (weight, _channels_second(weight)) if item[1] * groups == channels}
    if len(fitting) != 1:
        return ()
    found = fitting.pop()
    may_be_tensorflows = weight[-2] * groups == channels and max(weight[:-2]) <= max(found[2:])
    return () if may_be_tensorflows else found


def _has_channels_last(shape: _Shape, weight: _Shape, values: dict[str, Any]) -> bool:
    """Return whether the channels or the weights fit the shape's last size and not its second."""
    if not shape or values.get("layout") == "nchw" or shape[1] == shape[-1]:
        return False
    if "c" in values:
        return bool(values["c"] == shape[-1])
    if len(weight) != len(shape):
        return False
    if values.get("transposed"):
        return weight[0] == shape[-1]
    groups = values.get("groups")
    if groups:
        fits_second = weight[1] * groups == shape[1]
    else:
        implied, rest = divmod(shape[1], max(1, weight[1]))
        fits_second = implied > 0 and not rest and weight[0] % implied == 0
    return not fits_second and bool(_weight_beside_channels_last(weight, shape[-1], groups or 1))


def _implied_groups(shape: _Shape, weight: _Shape, values: dict[str, Any], is_settled: bool) -> int:
    """Return the groups that the weights give, or 1 if the channels might also come last."""
    if is_settled:
        may_be_last = False
    elif _other_reading(shape, values.get("layout")):
        groups, rest = divmod(shape[-1], weight[1])
        may_be_last = shape[-1] in weight[1:] or (groups > 0 and not rest + weight[0] % groups)
    else:
        may_be_last = values.get("w") in weight[-2:]
    return 1 if may_be_last else max(1, int(values["c"]) // weight[1])


def expand_shapes(values: dict[str, Any]) -> None:
    """Replace `input_shape` and `weight_shape` among a row's values."""
    shape, weight = values.pop("input_shape", ()), values.pop("weight_shape", ())
    for name, sizes in ("input_shape", shape), ("weight_shape", weight):
        if sizes and not 3 <= len(sizes) <= 5:
            raise InputError(f"{name} has {len(sizes)} values, but needs 3, 4 or 5")
    written, other_reading = weight, _other_reading(shape, values.get("layout"))
    is_settled = bool(shape) and "c" in values and shape[1] != shape[-1]
    # Three sizes may also be one image's, which a number of channels does not rule out.
    is_settled = is_settled and not (len(shape) == 3 and shape[1] in shape[::2])
    is_last = _has_channels_last(shape, weight, values)
    if other_reading and not (weight or is_settled):
        raise InputError(
            f"input_shape {_text(shape)} is ambiguous, as it may {other_reading}: add a column "
            "`in_channels` or `weight_shape`, or give the columns n, c, h and w instead"
        )
    if is_last:
        shape, values["layout"] = _channels_second(shape), "nhwc"
        if weight and not values.get("transposed"):
            weight = _weight_beside_channels_last(weight, shape[1], values.get("groups") or 1)
    if shape and values.get("c", shape[1]) != shape[1]:
        raise InputError(f"input_shape {_text(shape)} does not have {values['c']} channels second")
    values.update(zip("nc", shape, strict=False))
    values.update(zip("whd", reversed(shape[2:]), strict=False))
    if not written or "c" not in values:
        return
    values.update(zip("srt", reversed(weight[2:]), strict=False))
    channels, groups = values["c"], values.get("groups")
    if not weight:
        fits = False
    elif values.get("transposed"):
        fits, values["k"] = weight[0] == channels, weight[1] * (groups or 1)
    else:
        if groups is None and weight[1] > 0:
            groups = _implied_groups(shape, weight, values, is_settled)
            values |= {"groups": groups} if groups > 1 else {}
        fits, values["k"] = weight[1] * (groups or 1) == channels, weight[0]
    if not fits:
        raise InputError(
            f"weight_shape {_text(written)} does not fit {channels} input channels: "
            "give both shapes with their channels second, whatever the layout, and add `groups` "
            "or `transposed` where they apply"
        )
