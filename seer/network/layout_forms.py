"""Say which calls of a step `seer.torch` could run channels-last, and what they would then launch.

This follows `seer.torch.layouts.forms`, for ATen's operators. It leaves out the layer norms and
linear layers that can follow a permutation, so it counts a conversion before those.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

from seer.core.problem import as_cudnn_runs_it
from seer.network.dataflow import ForwardCall
from seer.network.operators.calls import OpCall, TensorMeta, contiguous_meta
from seer.network.operators.kinds import base_name, kind_of_name
from seer.network.operators.lowering import FUSED, DeviceOp, pass_op
from seer.network.picking import adds_its_bias
from seer.network.step_ops import StepOp
from seer.parsing.shapes.operands import changed

CONVOLUTION, OWN_NORM, OVER_CHANNELS, POINTWISE, OTHER = range(1, 6)
"""The kinds of call that can move. The first three need the channels on axis 1."""

_POINTWISE = re.compile(
    r"clone|to_copy|add(cmul|cdiv)?|r?sub|mul|div|pow|neg|abs|r?sqrt|reciprocal|exp(m1)?|log(1p)?"
    r"|sin|cos|erf|clamp.*|minimum|maximum|lerp|(leaky_)?relu|prelu_kernel|(c|ge|si|e)?e?lu|mish"
    r"|hard(tanh|swish|sigmoid)|sigmoid|tanh|softplus"
)
_RESAMPLING = re.compile(r".*pool[23]d.*|upsample.*[23]d|.*_pad[23]d|pixel_(un)?shuffle")
_OTHER = ("cat", "mean", "sum", "var", "std", "linalg_vector_norm")
_NORM_LAUNCHES = 3

Axes = Mapping[tuple[int, ...], int]
"""The channel axis of a call's tensors that are channels-last, by their sizes."""


def _is_instance_norm(call: ForwardCall) -> bool:
    """PyTorch runs it as a batch norm of one sample, without running statistics."""
    return call.args[3] is None and call.reads[0].meta.sizes[0] == 1


def form_kind(call: ForwardCall) -> int | None:
    """Return how a call can move to channels-last, or None if it cannot."""
    name = base_name(call.name)
    if name == "convolution":
        weight = call.reads[1].meta
        return CONVOLUTION if weight == weight.contiguous() else None
    is_batch_norm = kind_of_name(name) == "batch norm"
    if name == "native_group_norm" or (is_batch_norm and _is_instance_norm(call)):
        return None if call.is_compiled else OWN_NORM
    if name in ("constant_pad_nd", "reflection_pad1d", "replication_pad1d") or is_batch_norm:
        return OVER_CHANNELS
    if _RESAMPLING.fullmatch(name):
        return OVER_CHANNELS if len(call.reads[0].meta.sizes) == 4 or not call.is_compiled else None
    return POINTWISE if _POINTWISE.fullmatch(name) else OTHER if name in _OTHER else None


def with_innermost(tensor: TensorMeta, axis: int) -> TensorMeta:
    """Return a tensor without gaps, whose other axes keep their order."""
    sizes = tensor.sizes
    *outer, _ = contiguous_meta("", (*sizes[:axis], *sizes[axis + 1 :], sizes[axis])).strides
    return tensor._replace(strides=(*outer[:axis], 1, *outer[axis:]))


def _moved(value: Any, axes: Axes, in_2d: bool) -> Any:
    if not isinstance(value, TensorMeta):
        is_nested = type(value) is tuple
        return tuple(_moved(item, axes, in_2d) for item in value) if is_nested else value
    if value.sizes not in axes or not all(value.strides):
        return value
    if in_2d:
        n, c, *rows, width = value.sizes
        return contiguous_meta(value.dtype, (n, c, prod(rows), width), True)
    return with_innermost(value, axes[value.sizes])


def moved_op(op: DeviceOp, axes: Axes) -> DeviceOp:
    """Return an operation on channels-last tensors. seer runs every batch norm in 2D."""
    in_2d = "batch_norm" in op.call.name
    return op._replace(call=OpCall(op.call.name, *_moved(op.call[1:], axes, in_2d)))


def copy_op(source: TensorMeta, target: TensorMeta) -> DeviceOp:
    return DeviceOp(OpCall("clone", (source,), (target,)), 0.5)


def _has_gaps(tensor: TensorMeta) -> bool:
    axes = zip(tensor.sizes, tensor.strides, strict=True)
    return sum((size - 1) * stride for size, stride in axes) >= tensor.numel


def _convolution_ops(call: ForwardCall, op: StepOp, axes: Axes) -> Iterator[DeviceOp]:
    old = op.device_op
    if not (conv := old.conv):
        # The plan's conversions replace the layer's own copies, except those of a slice.
        if old.role != "copy" or _has_gaps(old.call.args[0]):
            yield moved_op(old, axes)
        return
    if conv.ndim == 1:
        conv = as_cudnn_runs_it(conv)
    weight = call.reads[1].meta
    if max(weight.sizes[2:]) > 1 and not call.is_compiled:  # It is converted for each pass.
        yield copy_op(weight, with_innermost(weight, 1))
    yield pass_op(changed(conv, {"layout": "nhwc"}), old.cold_share)
    if adds_its_bias(op):
        y = with_innermost(call.writes[0].meta, 1)
        broadcast = contiguous_meta(y.dtype, (1, y.sizes[1], *[1] * (len(y.sizes) - 2)))
        yield DeviceOp(OpCall("add_", (y, broadcast), (y,)), 0, role="bias")


def _own_norm_ops(op: StepOp, x: TensorMeta, y: TensorMeta) -> list[DeviceOp]:
    """seer's norm reads its operands once for the sums, and again for the result."""
    if "_norm" not in (name := op.device_op.call.name):
        return [] if name in ("clone", "_to_copy") else [op.device_op]
    read, written = ((x, y), x) if op.backward else ((x,), y)
    return [DeviceOp(OpCall(FUSED, read * 2, (written,)), 1, launches=_NORM_LAUNCHES)]


def moved_ops(
    call: ForwardCall, kind: int, ops: Sequence[StepOp], axes: Axes, x: TensorMeta
) -> list[list[DeviceOp]]:
    """Return what replaces each operation of a call in channels-last. `x` is its first operand."""
    if kind == CONVOLUTION:
        return [list(_convolution_ops(call, op, axes)) for op in ops]
    is_alike = kind == POINTWISE and len({item.meta for item in call.reads + call.writes}) == 1
    if call.is_compiled or is_alike:
        return [[op.device_op] for op in ops]
    if kind == OWN_NORM:
        y = x._replace(dtype=call.writes[0].meta.dtype)
        return [_own_norm_ops(op, x, y) for op in ops]
    return [[moved_op(op.device_op, axes)] for op in ops]
