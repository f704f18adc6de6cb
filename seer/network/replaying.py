"""Turn a step that the PyTorch profiler recorded into device operations, with their recorded times.

A trace lacks the operators' results, so each call is made again on the meta device.
"""

import ast
import functools
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from seer.core import torch_private
from seer.core.errors import InputError
from seer.core.io.source import Source
from seer.network.dataflow import Dataflow
from seer.network.operators.lowering import DeviceOp, OpLowering
from seer.network.operators.recording import OpRecorder
from seer.network.step_ops import Recording, StepOp, TracedStep
from seer.parsing.shapes.kineto_calls import RecordedCall, read_step
from seer.parsing.shapes.kineto_times import busy_us
from seer.parsing.traces.common.parse_warnings import ParseWarnings

_DTYPES = {
    **{"float": torch.float32, "c10::Half": torch.float16, "c10::BFloat16": torch.bfloat16},
    **{"double": torch.float64, "long int": torch.int64, "long": torch.int64, "int": torch.int32},
    **{"bool": torch.bool, "unsigned char": torch.uint8, "long unsigned int": torch.uint64},
}
_NUMBERS = re.compile(r"([-+.,\[\] 0-9e]|True|False)+")
_UNPREDICTED_SHARE = 0.01
"""A smaller share of the recorded time may go without a prediction, and without a warning."""


@functools.cache
def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"), None)
    names = packet.overloads() if packet and hasattr(packet, "overloads") else []
    return [getattr(packet, item) for item in sorted(names, key=lambda item: item != "default")]


@functools.cache
def _is_composite(name: str) -> bool:
    for operator in _overloads(name):
        with suppress(RuntimeError):  # Some overloads exist only in TorchScript.
            key = torch.DispatchKey.CompositeImplicitAutograd
            return bool(operator.has_kernel_for_dispatch_key(key))
    return False


class _Replayer:
    """It makes recorded calls again. A tensor is taken to be the last result that looks like it.

    A second such operand of one call is the last of those results that nothing has read.
    """

    def __init__(self) -> None:
        self._recorder, self._lowering = OpRecorder(), OpLowering()
        self._results: dict[Any, Tensor] = {}
        self._unread = defaultdict[Any, list[Tensor]](list)
        self._operands: set[Any] = set()
        """The keys of those that the current call has taken."""
        self.latest: list[Any] = []
        """The last call that was made, as `OpRecorder` has it."""
        self._alive: list[Any] = []
        """Every tensor so far. Storages are told apart by address, so none may be freed."""
        self._float_type = torch.float32

    def _tensor(self, sizes: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        strides = strides or torch.empty(sizes, device="meta").stride()
        known = self._results.get(key := (tuple(sizes), tuple(strides), dtype))
        if (unread := self._unread[key]) and (key in self._operands or unread[-1] is known):
            known = unread.pop()
        self._operands.add(key)
        new = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
        self._alive.append(new)
        return new if known is None else known

    def _value(self, sizes: Any, strides: Any, kind: str, text: str) -> Any:
        if kind == "TensorList":  # Its type is not recorded.
            pairs = zip(sizes, strides or [None] * len(sizes), strict=True)
            return [self._tensor(*pair, self._float_type) for pair in pairs]
        if kind in _DTYPES:
            if sizes and _DTYPES[kind].is_floating_point:
                self._float_type = _DTYPES[kind]
            return self._tensor(sizes, strides, _DTYPES[kind])
        if text.lstrip("-") in ("inf", "nan"):
            return float(text)
        # Only numbers are passed on, so that no trace can name a file to an operator.
        return ast.literal_eval(text) if _NUMBERS.fullmatch(text) else None

    def _call(self, operator: Any, values: list[Any]) -> list[DeviceOp]:
        args, kwargs = [], {}
        parameters = torch_private.parameters_of(operator)
        for (name, is_keyword, default), value in zip(parameters, values, strict=True):
            value = "meta" if name == "device" else default if value is None else value
            if is_keyword:
                kwargs[name] = value
            else:
                args.append(value)
        result = operator(*args, **kwargs)
        self._alive.append(result)
        for tensor in self._recorder.add(operator, args, kwargs, result):
            self._results[key := (tuple(tensor.shape), tensor.stride(), tensor.dtype)] = tensor
            self._unread[key].append(tensor)
        self.latest = self._recorder.calls.pop()
        return self._lowering.lower(self.latest)

    def device_ops(self, call: RecordedCall) -> list[DeviceOp]:
        """Return a call's operations, or none if the trace does not say enough about it."""
        sizes, strides, kinds, texts = call.arguments
        self._operands.clear()
        # PyTorch raises errors of many types for arguments that do not fit an overload.
        with suppress(Exception):
            recorded = zip(sizes, strides or [None] * len(sizes), kinds, texts, strict=True)
            values = [self._value(*argument) for argument in recorded]
            for operator in _overloads(call.name):
                with suppress(Exception):
                    return self._call(operator, values)
        return []


def _label(call: RecordedCall) -> str:
    """Name a call by its operator and sizes, for a trace that does not name the modules."""
    shapes = [item for item in call.arguments[0] if item and type(item[0]) is int][:2]
    sizes = ("x".join(map(str, shape)) for shape in shapes)
    return " ".join([call.name.removeprefix("aten::").strip("_"), *sizes])


def _assume_one_region(ops: Sequence[StepOp], gaps: Sequence[int]) -> None:
    """Take the forward pass for one region of `seer.torch`, unless the trace speaks against that.

    `gaps` are the places among the operations of the forward calls that could not be made again,
    as those cannot that depend on a tensor's values. A checkpoint shows in the backward pass.
    """
    places = [i for i, op in enumerate(ops) if op.device_op.role == "fwd"]
    is_whole = places and not any(places[0] < gap <= places[-1] for gap in gaps)
    if is_whole and not any(ops[i].backward for i in places):
        for call in filter(None, (op.forward_call for op in ops)):
            call.region = "recorded"


def replayed(source: Source, parse_warnings: ParseWarnings) -> TracedStep:
    """Return the step in a trace. Its memory is unknown."""
    torch_private.require(torch_private.STEP_TRACING)
    step = read_step(source, parse_warnings, _is_composite)
    replayer, ops, host_calls = _Replayer(), list[StepOp](), 0
    layer_of_node: dict[Any, str] = {}
    predicted, left_out = [], Counter[str]()
    dataflow, gaps = Dataflow(), list[int]()
    for number, call in enumerate(step.calls):
        host_calls += 1
        if not call.kernels:
            continue
        with warnings.catch_warnings(action="ignore"):
            device_ops = replayer.device_ops(call)
        if not device_ops:
            left_out[call.name] += round(busy_us(call.kernels))
            gaps += [len(ops)] * (not call.backward)
            continue
        predicted += call.kernels
        layer = (layer_of_node.get(call.node) if call.backward else call.layer) or _label(call)
        if not call.backward and call.node != "None":
            layer_of_node[call.node] = layer
            dataflow.release(call.node)
        node = object() if call.node == "None" else call.node
        forward_call = dataflow.add(replayer.latest, node, call.backward)
        for op in device_ops:
            recorded = number, busy_us(call.kernels)
            step_op = StepOp(op, layer, call.backward, host_calls=host_calls, recorded=recorded)
            ops.append(step_op._replace(forward_call=forward_call))
            host_calls = 0
    _assume_one_region(ops, gaps)
    if not ops:
        raise InputError(
            f"{source.name}: no operator with its shapes launched a kernel: record an eager step "
            "with PyTorch 2.1 or later and torch.profiler.profile(record_shapes=True)"
        )
    first = min(kernel.start_us for kernel in step.kernels)
    span_us = max(kernel.start_us + kernel.duration_us for kernel in step.kernels) - first
    times_us = step.device_us, span_us, max(0, step.device_us - busy_us(predicted))
    recording = Recording(", ".join(step.gpus), *(round(time, 2) for time in times_us))
    messages = []
    if recording.unpredicted_us > _UNPREDICTED_SHARE * recording.device_us:
        names = [name for name, _ in left_out.most_common(4)]
        messages.append(
            f"{recording.unpredicted_us / recording.device_us:.0%} of the recorded time is missing "
            "from the prediction, since the trace lacks its operators' shapes: "
            + ", ".join([*names, "any compiled kernels, CUDA graphs and communication"])
        )
    what = f"the last of {step.steps} recorded steps" if step.steps > 1 else "all that was recorded"
    traced = TracedStep(ops, includes=[what, "without its memory"], recording=recording)
    return traced._replace(warnings=messages, forward_calls=dataflow.calls)
