"""Compute the features of a device operation, in the same way for training and for prediction.

Stored models refer to features by name. A feature may be added, but never renamed or redefined.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seer.network.operators.calls import OpCall, TensorMeta
from seer.network.operators.kinds import MATMUL, OPTIMIZER, REDUCTION, base_name, kind_of_name
from seer.network.operators.lowering import CACHE_BYTES, DeviceOp

NAMES = (
    # Traffic and arithmetic. `cold` is the share of the input that is no longer in the L2 cache.
    *("bytes", "read_bytes", "written_bytes", "flops", "cold", "in_place", "inputs", "results"),
    # The largest tensor. `last` means channels-last, and `unpacked` not contiguous.
    *("half", "bfloat", "whole_numbers", "mixed_types", "elements", "axes", "last", "unpacked"),
    *("batch", "channels", "positions", "width", "planes", "pixels", "growth"),
    *("channel_alignment", "position_alignment", "width_alignment", "mixed_layouts"),
    # Elementwise operators.
    *("loops", "inner_loop", "second_loop", "strided_share", "broadcast", "inner_broadcast"),
    # Reductions: the elements in each sum, the number of sums, and their order in memory.
    *("reduced", "kept", "inner_reduced", "inner_run", "run_alignment", "reduced_alignment"),
    # Filters and pooling windows, and the `parts` of a concatenation or an optimizer's update.
    *("taps", "stride", "dilation", "parts", "least_part", "part_alignment"),
    # Matrix products. `turned` means transposed, and `fill` is the used share of all waves.
    *("m", "n", "k", "matrices", "m_alignment", "n_alignment", "k_alignment", "alignment"),
    *("a_turned", "b_turned", "small_waves", "large_waves", "small_fill", "large_fill"),
    # Attention, and further features of all operators.
    *("causal", "masked", "any_unpacked", "cached", "large_inputs", "tf32"),
)
COLUMN = {name: i for i, name in enumerate(NAMES)}

_SCALAR = TensorMeta("float32", (), ())
_TILES_PER_WAVE = 132
"""This only scales the number of tiles. The MLP learns where a GPU's waves really end."""

OpFeatures = dict[str, float]


def _alignment(size: int) -> int:
    """Return the largest power of two, up to 64, that divides a size."""
    return min(size & -size, 64)


def _shape_features(x: TensorMeta) -> OpFeatures:
    batch, channels, *spatial = (*x.sizes, 1, 1)[: max(2, len(x.sizes))]
    width = x.sizes[-1] if x.sizes else 1
    return {
        "elements": x.numel,
        "axes": len(x.sizes),
        "last": x.is_channels_last,
        "unpacked": not x.is_contiguous(x.is_channels_last),
        "batch": batch,
        "channels": channels,
        "positions": prod(spatial),
        "width": width,
        "planes": batch * channels,
        "pixels": batch * prod(spatial),
        "channel_alignment": _alignment(channels),
        "position_alignment": _alignment(prod(spatial)),
        "width_alignment": _alignment(width),
    }


def _elementwise_features(result: TensorMeta, inputs: Sequence[TensorMeta]) -> OpFeatures:
    """Describe the nested loops that are left after PyTorch has coalesced an operator's axes."""
    rank, operands = len(result.sizes), []
    for tensor in inputs:
        extra = rank - len(tensor.sizes)
        sizes, strides = (1,) * extra + tensor.sizes, (0,) * extra + tensor.strides
        fits = extra >= 0 and all(a in (1, b) for a, b in zip(sizes, result.sizes, strict=True))
        if fits and tensor.sizes:
            operands.append([u * (size > 1) for size, u in zip(sizes, strides, strict=True)])
    operands.append(list(result.strides))
    axes = sorted((a for a in range(rank) if result.sizes[a] > 1), key=result.strides.__getitem__)
    if not axes:
        return {}
    loops = [result.sizes[axes[0]]]
    for before, axis in pairwise(axes):
        if all(operand[axis] == operand[before] * result.sizes[before] for operand in operands):
            loops[-1] *= result.sizes[axis]
        else:
            loops.append(result.sizes[axis])
    inner = [operand[axes[0]] for operand in operands]
    return {
        "loops": len(loops),
        "inner_loop": loops[0],
        "second_loop": loops[1] if len(loops) > 1 else 0,
        "strided_share": sum(stride > 1 for stride in inner) / len(inner),
        "broadcast": sum(not all(operand[axis] for axis in axes) for operand in operands),
        "inner_broadcast": 0 in inner,
    }


def _reduction_features(x: TensorMeta, axes: Any) -> OpFeatures:
    """Describe a reduction over `axes`, or over all axes if that is not a number or a list."""
    rank = len(x.sizes)
    if not rank:
        return {}
    axes = (axes,) if type(axes) is int else axes
    is_list = isinstance(axes, tuple) and axes and all(type(axis) is int for axis in axes)
    reduced = {axis % rank for axis in axes} if is_list else set(range(rank))
    order = sorted((a for a in range(rank) if x.sizes[a] > 1), key=x.strides.__getitem__)
    inner, run = bool(order) and order[0] in reduced, 1
    for axis in order:
        if (axis in reduced) != inner:
            break
        run *= x.sizes[axis]
    count = prod(x.sizes[axis] for axis in reduced)
    return {
        "reduced": count,
        "kept": x.numel // max(1, count),
        "inner_reduced": inner,
        "inner_run": run,
        "run_alignment": _alignment(run),
        "reduced_alignment": _alignment(count),
    }


def _gemm_features(m: int, n: int, k: int, matrices: int) -> OpFeatures:
    """Describe a batch of matrix products, with its waves of 64x64 and of 128x128 tiles."""
    values: OpFeatures = {"m": m, "n": n, "k": k, "matrices": matrices}
    values |= {
        f"{name}_alignment": _alignment(size) for name, size in (("m", m), ("n", n), ("k", k))
    }
    for name, tile in (("small", 64), ("large", 128)):
        tiles = -(-m // tile) * -(-n // tile) * matrices
        values[f"{name}_waves"] = tiles / _TILES_PER_WAVE
        values[f"{name}_fill"] = (
            m * n * matrices / max(1, -(-tiles // _TILES_PER_WAVE) * _TILES_PER_WAVE * tile**2)
        )
    return values | {"flops": 2 * m * n * k * matrices}


def _matmul_features(a: TensorMeta, b: TensorMeta) -> OpFeatures:
    if min(len(a.sizes), len(b.sizes)) < 2:
        return {"flops": 2 * a.numel}
    *batch, m, k = a.sizes
    leading = [max(a.strides[-2:]), max(b.strides[-2:]), b.sizes[-1]]
    return _gemm_features(m, b.sizes[-1], k, prod(batch)) | {
        "a_turned": a.strides[-1] != 1,
        "b_turned": b.strides[-1] != 1,
        "alignment": min(map(_alignment, leading)),
    }


def _attention_features(call: OpCall) -> OpFeatures:
    q, k, _, causal, masked = call.args
    values = _gemm_features(q.sizes[-2], k.sizes[-2], q.sizes[-1], prod(q.sizes[:-2]))
    products = 5 if call.name.endswith("backward") else 2
    flops = values["flops"] * products / (1 + causal)
    return values | {"flops": flops, "causal": causal, "masked": masked}


def _conv_features(call: OpCall) -> OpFeatures:
    x, w, y, stride, _, dilation, transposed, _, groups = call.args
    taps, positions = prod(w.sizes[2:]), (x if transposed else y).numel // w.sizes[0]
    values = _gemm_features(positions, w.sizes[0] // groups, w.sizes[1] * taps, groups)
    return values | {
        **_shape_features(x),
        "taps": taps,
        "stride": max(stride),
        "dilation": max(dilation),
        "growth": y.numel / x.numel,
        "reduced": positions,
    }


def _loss_features(call: OpCall, ints: Sequence[int]) -> OpFeatures:
    """Describe a loss. The first integer among its arguments is the reduction, or 0 for none."""
    labels = [item for item in call.inputs if item.dtype == "int64"]
    terms = labels[0] if labels else max(call.inputs, key=lambda tensor: tensor.numel)
    values: OpFeatures = {"kept" if ints[:1] == [0] else "reduced": terms.numel}
    # The forward pass touches only the score of each label, however many classes there are.
    return values | _shape_features(terms) if call.name.endswith("forward") else values


def _int_lists(call: OpCall) -> list[tuple[int, ...]]:
    """Return the arguments that are lists of integers."""
    lists = [item for item in call.args if type(item) is tuple]
    return [item for item in lists if all(type(number) is int for number in item)]


def _kind_features(call: OpCall, x: TensorMeta, result: TensorMeta) -> OpFeatures:
    """Return the features that only this kind of operator has. `x` is its largest tensor."""
    kind, inputs = kind_of_name(call.name), call.inputs
    ints = [item for item in call.args if type(item) is int]
    if kind == MATMUL:
        return _matmul_features(*inputs[-2:])
    if call.name.startswith("attention"):
        return _attention_features(call)
    if call.name.startswith(("depthwise_", "convolution_")):
        return _conv_features(call)
    if kind == REDUCTION and inputs:
        return _reduction_features(inputs[0], next(iter(_int_lists(call) or ints), None))
    if kind == OPTIMIZER and ints:
        return {"parts": ints[0]}
    if call.name.startswith(("nll_loss", "mse_loss")):
        return _loss_features(call, ints)
    if call.name.startswith("grid_sampler"):  # The largest tensor can be the grid.
        return _shape_features(inputs[0] if call.name.endswith("backward") else result)
    if kind == "softmax" and ints:
        return _reduction_features(x, ints[0])
    if kind == "layer norm" and _int_lists(call):
        return _reduction_features(x, tuple(range(-len(_int_lists(call)[0]), 0)))
    if kind == "group norm" and len(ints) == 4:
        return {"kept": ints[0] * ints[3], "reduced": ints[1] * ints[2] // ints[3]}
    if kind == "batch norm":
        return _reduction_features(x, (0, *range(2, len(x.sizes))))
    if kind == "pooling" and "adaptive" not in call.name and len(_int_lists(call)) > 1:
        window, stride = _int_lists(call)[:2]
        taps = prod(window) ** (len(x.sizes) - 2 if len(window) == 1 else 1)
        return {"taps": taps, "stride": max(stride or window)}
    if kind == "concatenation" and inputs:
        axis = ints[0] if ints else 0
        runs = [t.sizes[axis] * t.strides[axis] for t in inputs if len(t.sizes) > abs(axis)] or [1]
        return {
            "parts": len(inputs),
            "strided_share": sum(
                t.bytes for t in inputs if not t.is_contiguous(result.is_channels_last)
            )
            / x.bytes,
            "least_part": min(tensor.numel for tensor in inputs),
            "part_alignment": min(map(_alignment, runs)),
            "inner_run": min(runs),
        }
    return _elementwise_features(result, inputs)


def features(op: DeviceOp) -> OpFeatures:
    """Return the features that apply to an operation, by name."""
    call = op.call
    inputs, results = call.inputs, call.results
    result = results[0] if results else inputs[0] if inputs else _SCALAR
    x = max([*inputs, result], key=lambda tensor: tensor.numel)
    read, written = sum(item.bytes for item in inputs), sum(item.bytes for item in results)
    name = base_name(call.name)
    if name in ("copy", "fill", "zero", "uniform", "normal", "bernoulli") or "_like" in name:
        read -= inputs[0].bytes
    elif name in ("embedding", "index", "index_select", "gather") or name.startswith("new_"):
        read = min(read, written)
    elif name in ("grid_sampler_2d", "grid_sampler_3d"):  # It reads the neighbours of each point.
        read = min(read, inputs[1].bytes + 2 ** (len(x.sizes) - 2) * written)
    elif name.startswith("nll_loss"):  # It reads only the score of each label.
        read -= max(item.bytes for item in inputs)
    elif name == "attention_backward":
        read, written = 2 * read, 3 * written
    large = [item for item in (*inputs, *results) if 4 * item.numel > x.numel]
    return {
        **_shape_features(x),
        "bytes": read + written,
        "read_bytes": read,
        "written_bytes": written,
        "cold": op.cold_share,
        "in_place": call.name.endswith("_"),
        "inputs": min(len(inputs), 8),
        "results": min(len(results), 8),
        "half": x.itemsize == 2,
        "tf32": op.tf32,
        "bfloat": x.dtype == "bfloat16",
        "whole_numbers": "float" not in x.dtype,
        "mixed_types": len({item.dtype for item in large}) > 1,
        "mixed_layouts": len({item.is_channels_last for item in large}) > 1,
        "any_unpacked": not all(item.is_contiguous(item.is_channels_last) for item in large),
        "cached": 10 * (1 - op.cold_share) / (1 + ((read + written) / CACHE_BYTES) ** 4),
        "large_inputs": min(sum(4 * item.numel > x.numel for item in inputs), 4),
        "growth": result.numel / max(1, inputs[0].numel) if inputs else 1,
        **_kind_features(call, x, result),
    }


def feature_matrix(ops: Sequence[DeviceOp]) -> NDArray[np.float32]:
    """Return a row per operation, in the order of `NAMES`. A feature that does not apply is 0."""
    matrix = np.zeros((len(ops), len(NAMES)), dtype=np.float32)
    for row, op in zip(matrix, ops, strict=True):
        values = features(op)
        row[[COLUMN[name] for name in values]] = list(values.values())
    return matrix
