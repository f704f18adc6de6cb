"""Generate the changes that advice tries: layout, precision, padding, groups, batch and size.

To add one, write a generator of `WhatIf` and list it in `what_ifs_for`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from seer.core.errors import InputError
from seer.core.problem import Conv
from seer.network.operators.calls import OpCall, TensorMeta
from seer.network.operators.kinds import MATMUL, OPTIMIZER, base_name, kind_of, kind_of_name
from seer.network.operators.lowering import DeviceOp
from seer.network.step_ops import StepOp
from seer.network.step_predictor import StepPredictor
from seer.network.workloads import ConvCalls, StepChange, Trace, Workload, replace_convs
from seer.parsing.shapes.operands import CHANNEL_ALIGNMENT, Sizes, changed, padded

_GROUP_WIDTHS = (8, 16, 32, 64)
_WIDE, _WIDE_ALIGNMENT = 1024, 64
"""A matrix that is wider than this, such as a vocabulary, is padded to whole tiles."""
_WEIGHT_COPIES = ("to_copy", "clone", "weight_norm_interface")
_MAX_BATCH_CHANGE, _MAX_SIZE_CHANGE = 0.25, 0.15
MIN_SAVING_SHARE = 0.02
"""A smaller saving is not advised: two measurements of a step differ by about half of this."""


class WhatIf(NamedTuple):
    """A possible change, and the operations after it. The first four fields are as in `Advice`."""

    kind: str
    value: str
    changes: str
    message: str
    ops: Sequence[StepOp]
    relative_work: float = 1
    """The samples or pixels that it processes, relative to the unchanged workload."""
    time_scales: dict[DeviceOp, float] | None = None
    """Factors on the times of operations whose tensors grow, but which are not predicted again."""


def _distinct_convs(ops: Sequence[StepOp]) -> list[Conv]:
    return list(dict.fromkeys(op.conv for op in ops if op.conv))


def _retraced(
    workload: Workload, change: StepChange, *labels: str, relative_work: float = 1
) -> Iterator[WhatIf]:
    """Yield the changed workload, unless it cannot run. `labels` are a WhatIf's first fields."""
    with suppress(InputError):
        kind, value, changes, message = labels
        yield WhatIf(kind, value, changes, message, workload.changed(change).ops, relative_work)


def _layouts(workload: Workload) -> Iterator[WhatIf]:
    convs = _distinct_convs(workload.ops)
    layouts = {conv.layout for conv in convs if conv.ndim > 1}
    if "nchw" in layouts:
        name = "channels_last_3d" if max(conv.ndim for conv in convs) == 3 else "channels_last"
        message = f"put the network and its input in channels-last: memory_format=torch.{name}"
        change = StepChange(layout="nhwc")
        yield from _retraced(workload, change, "layout", "nhwc", "nothing", message)
    if "nhwc" in layouts:
        message = "leave channels-last: memory_format=torch.contiguous_format"
        change = StepChange(layout="nchw")
        yield from _retraced(workload, change, "layout", "nchw", "nothing", message)


def _half_precision(workload: Workload, predictor: StepPredictor) -> Iterator[WhatIf]:
    """Yield 16-bit weights, or autocast where an optimizer needs the weights in float32."""
    if isinstance(workload, Trace) and workload.traced.autocast:
        return
    if isinstance(workload, Trace) and any(
        kind_of(op.device_op) == OPTIMIZER for op in workload.ops
    ):
        # The GPUs that have TF32 are those that have bf16.
        value, dtype = ("bf16", "bfloat16") if predictor.model.has_tf32 else ("fp16", "float16")
        message = f'run the forward pass and the loss under torch.autocast("cuda", torch.{dtype})'
        message += ", with a GradScaler" * (value == "fp16")
        change = StepChange(autocast=value)
    else:
        value, message, change = (
            "fp16",
            "run in fp16, weights included: .half()",
            StepChange("fp16"),
        )
    yield from _retraced(workload, change, "precision", value, "numerics", message)


def _precisions(workload: Workload, predictor: StepPredictor) -> Iterator[WhatIf]:
    tensors = [tensor for op in workload.ops for tensor in op.device_op.call.inputs[:1]]
    float32_bytes = sum(tensor.bytes for tensor in tensors if tensor.dtype == "float32")
    if 2 * float32_bytes > sum(tensor.bytes for tensor in tensors):
        yield from _half_precision(workload, predictor)
    convs = _distinct_convs(workload.ops)
    if predictor.model.has_tf32 and any(conv.dtype == "fp32" for conv in convs):
        message = "allow TF32 in convolutions: torch.backends.cudnn.allow_tf32 = True"
        yield from _retraced(workload, StepChange("tf32"), "precision", "tf32", "numerics", message)


def _padded_channels(ops: Sequence[StepOp], kind: str, widths: set[int]) -> Iterator[WhatIf]:
    """Yield the operations with these channel counts rounded up, unless all are aligned."""
    if not (widths := {width for width in widths if width % CHANNEL_ALIGNMENT}):
        return

    def pad(conv: Conv) -> Conv:
        cells: Any = {
            name: padded(width) for name in "ck" if (width := getattr(conv, name)) in widths
        }
        return changed(conv, cells) if conv.groups == 1 else conv

    time_scales = {
        device_op: padded(first.sizes[1]) / first.sizes[1]
        for device_op in {op.device_op for op in ops if not op.conv}
        for first in device_op.call.inputs[:1]
        if len(first.sizes) > 2 and first.sizes[1] in widths
    }
    value = " ".join(map(str, sorted(widths)))
    details = ", ".join(f"{width} to {padded(width)}" for width in sorted(widths))
    what = "the input's channels" if kind == "input_channels" else "the layers' channels"
    message = f"pad {what} to a multiple of {CHANNEL_ALIGNMENT}: {details}"
    yield WhatIf(kind, value, "architecture", message, replace_convs(ops, pad), 1, time_scales)


def _unpaddable_widths(ops: Sequence[StepOp]) -> Iterator[int]:
    """Yield the channel counts that a group norm or a pixel shuffle needs as they are."""
    width_by_numel: dict[int, int] = {}
    for op in ops:
        call = op.device_op.call
        if conv := op.conv:
            width_by_numel[conv.n * conv.k * math.prod(conv.output_size)] = conv.k
        elif call.name == "native_group_norm":
            # An ONNX graph reshapes the groups into an axis before it normalizes them.
            x, groups = call.args[0], call.args[6]
            width = width_by_numel.get(x.numel, groups) if x.sizes[1] == groups else x.sizes[1]
            if width != groups and padded(width) % groups:
                yield width
        elif call.name in ("pixel_shuffle", "pixel_unshuffle"):
            yield from (item.sizes[-3] for item in (call.args[0], *call.results))


def _channels(workload: Workload) -> Iterator[WhatIf]:
    convs = _distinct_convs(workload.ops)
    outputs = {conv.k for conv in convs if conv.groups == 1}
    inputs = {conv.c for conv in convs if conv.groups == 1}
    fixed = {width for conv in convs if conv.groups > 1 for width in (conv.c, conv.k)}
    if isinstance(workload, Trace):
        fixed.update(_unpaddable_widths(workload.ops))
        network_input = set(workload.input_sizes[1:2]) - outputs - fixed
        yield from _padded_channels(workload.ops, "input_channels", network_input & inputs)
        yield from _padded_channels(workload.ops, "channels", (outputs & inputs) - fixed)
    else:
        for widths in ((outputs | inputs) - fixed, outputs - fixed, inputs - fixed):
            yield from _padded_channels(workload.ops, "channels", widths)


def _widened(value: Any, widths: Mapping[int, int]) -> Any:
    """Return a call's operands with these sizes replaced, and their axes in the same order."""
    if not isinstance(value, TensorMeta):
        return tuple(_widened(item, widths) for item in value) if type(value) is tuple else value
    if not widths.keys() & set(value.sizes):
        return value
    sizes = tuple(widths.get(size, size) for size in value.sizes)
    strides, extent = list(value.strides), 1
    for axis in sorted(range(len(sizes)), key=lambda axis: (value.strides[axis], sizes[axis])):
        if strides[axis]:
            strides[axis], extent = extent, extent * sizes[axis]
    return value._replace(sizes=sizes, strides=tuple(strides))


def _weight_widths(trace: Trace) -> set[int]:
    """Return the sizes of the weights in matrix products, which a table of positions is not."""
    weights, widths = set(trace.traced.matrices), set[int]()
    for call in trace.traced.forward_calls:
        if kind_of_name(call.name) == MATMUL:
            operands = (item.meta for item in call.reads if item.storage in weights)
            widths.update(size for meta in operands for size in meta.sizes[-2:])
        elif base_name(call.name) in _WEIGHT_COPIES and call.reads[0].storage in weights:
            weights.add(call.writes[0].storage)
    return widths


def _features(workload: Workload) -> Iterator[WhatIf]:
    """Yield the step with the unaligned widths of its weight matrices rounded up."""
    if not isinstance(workload, Trace) or workload.traced.compiled:  # Inductor pads by itself.
        return
    widths = {
        width: -(-width // _WIDE_ALIGNMENT) * _WIDE_ALIGNMENT if width > _WIDE else padded(width)
        for width in sorted(_weight_widths(workload))
        if width % CHANNEL_ALIGNMENT and width > CHANNEL_ALIGNMENT
    }
    if not widths:
        return
    new = {
        op: op._replace(call=OpCall(op.call.name, *_widened(op.call[1:], widths)))
        for op in {op.device_op for op in workload.ops if not op.conv}
    }
    ops = [op._replace(device_op=new.get(op.device_op, op.device_op)) for op in workload.ops]
    details = ", ".join(f"{old} to {width}" for old, width in widths.items())
    message = f"pad the widths of the linear layers and embeddings: {details}"
    yield WhatIf("features", " ".join(map(str, widths)), "architecture", message, ops)


def _group_widths(workload: Workload) -> Iterator[WhatIf]:
    grouped = [
        conv
        for conv in _distinct_convs(workload.ops)
        if 1 < conv.groups < conv.c == conv.k and not conv.transposed
    ]
    for width in _GROUP_WIDTHS:
        edits: dict[Conv, Any] = {
            conv: {"groups": conv.c // width}
            for conv in grouped
            if conv.c % width == 0 and conv.c // width != conv.groups
        }
        if new := {conv: changed(conv, cells) for conv, cells in edits.items()}:
            counts = ", ".join(map(str, sorted({conv.c for conv in new})))
            message = f"use groups of {width} channels in the grouped layers of {counts} channels"
            ops = replace_convs(workload.ops, lambda conv, new=new: new.get(conv, conv))  # type: ignore[misc]
            yield WhatIf("group_width", str(width), "architecture", message, ops)


def _nearby_multiples(value: int, steps: Sequence[int], max_change: float) -> list[int]:
    """Return each step's next multiples below and above a value, within a relative distance."""
    multiples = {(value + offset) // step * step for step in steps for offset in (-1, step)}
    return sorted(other for other in multiples if 0 < abs(other - value) <= max_change * value)


def _batches(workload: Workload, predictor: StepPredictor) -> Iterator[WhatIf]:
    """Yield the best nearby batch size. Tracing is slow, so the convolutions alone choose it."""
    old, total_us = workload.batch, predictor.total_us
    convs = ConvCalls([op for op in workload.ops if op.conv and op.conv.n == old])
    if not convs.ops or not (batches := _nearby_multiples(old, (1, 4, 8), _MAX_BATCH_CHANGE)):
        return
    times_us = {n: total_us(convs.changed(StepChange(batch=n)).ops) * old / n for n in batches}
    best = min(batches, key=times_us.__getitem__)
    if total_us(convs.ops) - times_us[best] > MIN_SAVING_SHARE * total_us(workload.ops):
        changes = "numerics" if any(op.backward for op in workload.ops) else "nothing"
        labels = ("batch", str(best), changes, f"use a batch of {best}, not {old}")
        yield from _retraced(workload, StepChange(batch=best), *labels, relative_work=best / old)


def _input_sizes(workload: Workload) -> Iterator[WhatIf]:
    old = workload.size
    if not old or not _distinct_convs(workload.ops):
        return
    # A network that halves its input five times has nothing to gain at a multiple of 32.
    is_unaligned = any(size % 32 for size in old[-2:])
    steps = (1, 8) if isinstance(workload, ConvCalls) else (32,) * is_unaligned
    nearby: dict[Sizes, None] = {}
    for step in steps:
        for rounded in (math.floor, math.ceil):
            offset = (step == 1) * (1 if rounded is math.ceil else -1)
            nearby[*old[:-2], *(rounded(size / step) * step + offset for size in old[-2:])] = None
    for new in nearby:
        is_close = all(abs(a - b) <= _MAX_SIZE_CHANGE * b for a, b in zip(new, old, strict=True))
        if new != old and is_close:
            value, before = ("x".join(map(str, sizes)) for sizes in (new, old))
            labels = ("size", value, "numerics", f"use inputs of {value}, not {before}")
            # Fewer pixels must save more than their share, and more pixels must take less time.
            work = min(1, math.prod(new) / math.prod(old))
            yield from _retraced(workload, StepChange(size=new), *labels, relative_work=work)


def what_ifs_for(workload: Workload, predictor: StepPredictor) -> Iterator[WhatIf]:
    """Yield every change that is worth predicting, except that of engines."""
    for what_ifs in (
        _layouts(workload),
        _precisions(workload, predictor),
        _channels(workload),
        _features(workload),
        _group_widths(workload),
        _batches(workload, predictor),
        _input_sizes(workload),
    ):
        with suppress(InputError):  # A changed layer would exceed the limits of a problem.
            yield from what_ifs
