"""Generate the edits by hand that compute the same layer as a cheaper convolution.

`seer.torch` makes neither: one rests on what a tensor holds, and the other seldom wins.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

from seer.core.errors import InputError
from seer.core.problem import Conv
from seer.network.dataflow import ForwardCall, StoredTensor
from seer.network.layout_forms import copy_op
from seer.network.operators.lowering import DeviceOp, pass_op
from seer.network.step_ops import StepOp
from seer.network.step_predictor import StepPredictor
from seer.network.what_if import WhatIf
from seer.network.workloads import ConvCalls, Trace, Workload
from seer.rewrites.sizes import changed

_MAX_TAPS = 1 << 14
"""A longer filter is not searched for taps that can go."""

Zeros = Sequence[tuple[int, int]]
"""How many positions at the start and at the end of each axis of an input are zero."""


class _Edit(NamedTuple):
    """The problem that replaces a pass, and the copies that it needs."""

    conv: Conv
    copies: Sequence[DeviceOp]
    label: str


def _text(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def _where_faster(
    predictor: StepPredictor, ops: Sequence[StepOp], edits: Mapping[int, _Edit]
) -> tuple[list[StepOp], dict[DeviceOp, float], list[str]]:
    """Edit the layers that gain over all their passes. Return a `WhatIf`'s parts, and labels."""
    new = {
        i: ops[i]._replace(device_op=pass_op(edit.conv, ops[i].device_op.cold_share))
        for i, edit in edits.items()
    }
    copies = {i: [StepOp(op, "", False) for op in edit.copies] for i, edit in edits.items()}
    predictor.estimate([*new.values(), *(op for group in copies.values() for op in group)])
    scales, layers = {}, defaultdict[object, list[int]](list)
    for i, op in new.items():
        copies_us = op.calls * predictor.total_us(copies[i])
        scales[i] = 1 + copies_us / predictor.total_us([op])
        layers[changed(edits[i].conv, pass_="fwd"), edits[i].label].append(i)
    kept = [
        i
        for layer in layers.values()
        if sum(scales[i] * predictor.total_us([new[i]]) for i in layer)
        < predictor.total_us([ops[i] for i in layer])
        for i in layer
    ]
    edited = dict(enumerate(ops)) | {i: new[i] for i in kept}
    labels = list(dict.fromkeys(edits[i].label for i in kept))
    return list(edited.values()), {new[i].device_op: scales[i] for i in kept}, labels


def _listed(labels: Sequence[str]) -> str:
    return "; ".join(labels[:3]) + f"; and {len(labels) - 3} more" * (len(labels) > 3)


def live_taps(conv: Conv, zeros: Zeros) -> list[range]:
    """Return, for each axis, the least range of the filter outside which it meets only zeros."""
    ranges = []
    for axis, (before, after) in enumerate(zeros):
        stride, outputs = conv.stride[axis], conv.output_size[axis]
        first, last = conv.pad[axis] + before, conv.pad[axis] + conv.input_size[axis] - after - 1
        live = [
            tap
            for tap in range(conv.filter_size[axis])
            for start in [tap * conv.dilation[axis]]
            if max(0, -((start - first) // stride)) <= min(outputs - 1, (last - start) // stride)
        ]
        ranges.append(range(live[0], live[-1] + 1) if live else range(conv.filter_size[axis]))
    return ranges


def _sliced(conv: Conv, zeros: Zeros) -> _Edit | None:
    if conv.transposed or max(conv.filter_size) > _MAX_TAPS:
        return None
    taps = live_taps(conv, zeros)
    if tuple(map(len, taps)) == conv.filter_size:
        return None
    sizes, pads = list(conv.input_size), list(conv.pad)
    for axis, kept in enumerate(taps):
        if len(kept) < conv.filter_size[axis]:
            step = conv.dilation[axis]
            span = (conv.output_size[axis] - 1) * conv.stride[axis] + (len(kept) - 1) * step + 1
            before = conv.pad[axis] - kept.start * step
            pads[axis] = max(0, min(before, span - before - sizes[axis]))
            sizes[axis] = span - 2 * pads[axis]
    new = changed(conv, size=sizes, pad=pads, filter_size=list(map(len, taps)))
    weight = pass_op(new, 0).call.args[1]
    index = ", ".join(
        ":" if len(kept) == size else f"{kept.start}:{kept.stop}"
        for kept, size in zip(taps, conv.filter_size, strict=True)
    )
    label = (
        f"weight[..., {index}] of the {_text(conv.filter_size)} filter on {_text(conv.input_size)}"
    )
    return _Edit(new, [copy_op(weight, weight)], label)


def _padded_zeros(calls: Sequence[ForwardCall]) -> dict[ForwardCall, Zeros]:
    """Return the zeros that `F.pad` has put around the inputs of a traced step's convolutions."""
    padded: dict[StoredTensor, Sequence[int]] = {}
    found: dict[ForwardCall, Zeros] = {}
    for call in (call for call in calls if call.writes):
        amounts = padded.get(call.reads[0]) if call.reads else None
        if call.name == "convolution" and amounts:
            pairs = [
                (max(0, a), max(0, b)) for a, b in zip(amounts[::2], amounts[1::2], strict=True)
            ]
            rank = len(call.reads[0].meta.sizes) - 2
            found[call] = [*pairs, *[(0, 0)] * rank][:rank][::-1]
        for key in [key for key in padded if key.storage == call.writes[0].storage]:
            del padded[key]
        if call.name == "constant_pad_nd" and not any(call.args[2:]):
            padded[call.writes[0]] = call.args[1]
        elif call.name in ("_to_copy", "clone") and amounts:
            padded[call.writes[0]] = amounts
    return found


def _causal_zeros(conv: Conv) -> Zeros | None:
    """Return the zeros of a causal video layer's first frame, if a problem has that form.

    It pads the frames' edges itself, and its filter spans all the frames that it is given.
    """
    is_spanned = conv.ndim == 3 and conv.filter_size[0] == conv.input_size[0] > 1
    is_causal = is_spanned and not conv.pad[0] and conv.stride[0] == 1 and all(conv.pad[1:])
    return [(conv.input_size[0] - 1, 0), (0, 0), (0, 0)] if is_causal else None


def _sliced_filters(workload: Workload, predictor: StepPredictor) -> Iterator[WhatIf]:
    """Yield the layers without the taps that only ever meet zeros."""
    ops, is_bare = workload.ops, isinstance(workload, ConvCalls)
    known = _padded_zeros(workload.traced.forward_calls) if isinstance(workload, Trace) else {}
    certain, causal = {}, {}
    for i, op in enumerate(ops):
        if conv := op.conv:
            zeros = known.get(op.forward_call) if op.forward_call else None
            if edit := _sliced(conv, zeros or [(0, 0)] * conv.ndim):
                certain[i] = edit
            # A list of problems does not say what their inputs hold.
            zeros = _causal_zeros(conv) if is_bare else None
            if zeros and (edit := _sliced(conv, zeros)):
                causal[i] = edit
    if certain:
        new, scales, labels = _where_faster(predictor, ops, certain)
        message = "drop the taps that only meet padding, and that padding: use"
        yield WhatIf("taps", "padding", "nothing", f"{message} {_listed(labels)}", new, 1, scales)
    if causal:
        new, scales, labels = _where_faster(predictor, ops, causal)
        message = (
            "if all frames but the last are a causal layer's padding of zeros, as for a single "
            f"image, convolve that frame alone, with {_listed(labels)}"
        )
        yield WhatIf("taps", "causal", "nothing", message, new, 1, scales)


def _in_phases(conv: Conv) -> _Edit | None:
    steps = [
        step if taps > 1 else 1 for step, taps in zip(conv.dilation, conv.filter_size, strict=True)
    ]
    if conv.transposed or max(conv.stride) > 1 or max(steps) == 1:
        return None
    axes = list(zip(steps, conv.pad, conv.output_size, conv.filter_size, strict=True))
    pads = [0 if pad % step else pad // step for step, pad, _, _ in axes]
    sizes = [
        -(-outputs // step) + taps - 1 - 2 * pad
        for (step, _, outputs, taps), pad in zip(axes, pads, strict=True)
    ]
    new = changed(conv, n=conv.n * prod(steps), size=sizes, pad=pads, dilation=1)
    x, _, y = pass_op(new, 0).call.args[:3]
    # Gathering the phases is taken to be as slow as a transposition.
    copies = [copy_op(item.contiguous(), item.contiguous(True)) for item in (x, y)]
    return _Edit(new, copies, f"dilation {_text(steps)} on {_text(conv.input_size)}")


def _undilated_phases(workload: Workload, predictor: StepPredictor) -> Iterator[WhatIf]:
    """Yield the dilated layers as plain ones, on a batch of their inputs' interleaved parts."""
    ops = workload.ops
    if edits := {i: edit for i, op in enumerate(ops) if op.conv and (edit := _in_phases(op.conv))}:
        new, scales, labels = _where_faster(predictor, ops, edits)
        message = (
            "run dilated layers undilated, with the input's phases x[..., i::dilation] as further "
            f"samples, and interleave the results: {_listed(labels)}"
        )
        yield WhatIf("phases", str(len(labels)), "nothing", message, new, 1, scales)


def what_ifs_for(workload: Workload, predictor: StepPredictor) -> Iterator[WhatIf]:
    """Yield each edit that applies to some layer. It leaves out the layers that it slows down."""
    for generate in (_sliced_filters, _undilated_phases):
        with suppress(InputError):  # An edited layer would exceed the limits of a problem.
            yield from generate(workload, predictor)
