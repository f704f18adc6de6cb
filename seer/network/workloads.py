"""Open what can be predicted and advised on: a network's step, or a list of convolutions."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from seer.core.errors import InputError, require
from seer.core.io.names import word_set, words_of
from seer.core.io.source import name_of
from seer.core.problem import Conv
from seer.network.layout_graph import RegionGraph, region_graphs
from seer.network.operators.lowering import pass_op
from seer.network.step_ops import StepOp, TracedStep
from seer.parsing.shapes.counter import Shape
from seer.parsing.shapes.operands import Sizes, changed
from seer.parsing.shapes.step_options import InputSpec, StepOptions, refuse_scalar_values
from seer.parsing.traces.common.opening import open_trace
from seer.parsing.traces.common.parse_warnings import ParseWarnings
from seer.parsing.traces.kineto import chrome_json

_NOT_A_NETWORK = (
    "{}: not an ONNX file or a PyTorch trace. A network is named like torchvision:resnet50, "
    "timm:NAME, hf:CONFIG or file.py:factory, and `seer advise` takes a log"
)
_RECORDED = "{} is a recorded step, whose input, batch and other settings cannot be changed"
_SIDE_INPUT_WORDS = word_set("mask masks bias pos position positions rope rotary freqs cos sin")


class StepChange(NamedTuple):
    """New settings for a workload. None keeps a setting as it is."""

    dtype: str | None = None
    layout: str | None = None
    batch: int | None = None
    size: Sizes | None = None
    """The spatial sizes of the first input."""
    autocast: str | None = None


Tracer = Callable[[StepOptions], TracedStep]


def _is_shared_by(item: InputSpec, other: InputSpec) -> bool:
    """Return whether an input has no batch, but holds for each sample of another input.

    Its first size is then 1 or one of a sample's. It is also named like a mask or positions, or
    has the sizes of a vector or of a square mask over a sample's axis.
    """
    first, sample = item.sizes[0], other.sizes[1:]
    if other.sizes[:1] in ((), (first,)) or (first != 1 and first not in sample):
        return False
    names = [x.name or getattr(x.example, "name", "") for x in (item, other)]
    is_side, is_other_side = (not _SIDE_INPUT_WORDS.isdisjoint(words_of(x)) for x in names)
    if is_side != is_other_side:
        return is_side
    *outer, last = item.sizes
    is_square = outer[-1:] == [last] and set(outer[:-1]) <= {1} and last in sample
    return len(sample) > 1 and is_square if outer else bool(sample)


def _leading(inputs: Sequence[InputSpec]) -> int:
    """Return the index of the input that states the batch size: the first that has a batch."""
    tensors = {index: item for index, item in enumerate(inputs) if item.sizes}
    batched = (i for i, x in tensors.items() if not any(_is_shared_by(x, y) for y in inputs))
    return next(batched, next(iter(tensors), 0))


def _with_batch(
    inputs: Sequence[InputSpec], batch: int | None, axis: int = 0, states: Container[Sizes] = ()
) -> tuple[InputSpec, ...]:
    """Set the batch size of every input that has the leading input's, on its axis or the first.

    Another input with the sizes of one of the `states` has its batch on the second axis.
    """
    if batch not in (None, 1) and inputs and not any(item.sizes for item in inputs):
        raise InputError("the batch cannot be changed, since every input is a scalar")
    if not batch or not inputs:
        return tuple(inputs)
    leading = inputs[_leading(inputs)]
    old = leading.sizes[axis : axis + 1]

    def resized(item: InputSpec) -> InputSpec:
        for i in (1,) if item is not leading and item.sizes in states else (axis, 0):
            if old and item.sizes[i : i + 1] == old:
                return item._replace(sizes=(*item.sizes[:i], batch, *item.sizes[i + 1 :]))
        return item

    return tuple(map(resized, inputs))


def _listed_samples(step: StepOptions) -> int:
    if step.nesting is None:
        return 0
    from seer.parsing.shapes.module_inputs import listed_samples

    return listed_samples(step.nesting)


class Trace:
    """A traced step of a network, which holds for every GPU. `seer.network.trace` returns one."""

    def __init__(
        self, name: str, step: StepOptions, tracer: Tracer, warnings: Sequence[str] = ()
    ) -> None:
        self.name, self.step = name, step
        self.traced = tracer(step)
        if not self.traced.ops:
            raise InputError(f"{name} runs no operator on this input")
        self.warnings = [*warnings, *self.traced.warnings]
        self._tracer = tracer
        self._variants: dict[StepChange, Trace] = {}

    @property
    def ops(self) -> Sequence[StepOp]:
        return self.traced.ops

    @cached_property
    def regions(self) -> list[RegionGraph]:
        """The parts whose layouts `seer.torch` could plan."""
        return region_graphs(self.traced)

    @property
    def input_sizes(self) -> Sizes:
        """The sizes of the first input that has a batch."""
        return self.step.inputs[_leading(self.step.inputs)].sizes

    @cached_property
    def _batch_axis(self) -> int:
        """It is 1 if a layer takes the input's first two sizes as its length and its batch."""
        sizes = self.input_sizes[:2]
        if sizes not in self.traced.sequence_first or sizes[0] != sizes[1]:
            return int(sizes in self.traced.sequence_first)
        # The network may have swapped two equal sizes, which only a trace at unequal ones shows.
        with suppress(InputError):
            inputs = _with_batch(self.step.inputs, sizes[1] + 1, 1, self.traced.state_sizes)
            probe = self._tracer(self.step._replace(inputs=inputs))
            return int((sizes[0], sizes[1] + 1) in probe.sequence_first)
        return 0

    @property
    def batch(self) -> int:
        axis = self.input_sizes[:2] in self.traced.sequence_first
        return _listed_samples(self.step) or (*self.input_sizes, 1)[axis]

    @property
    def size(self) -> Sizes:
        return () if _listed_samples(self.step) else self.input_sizes[2:]

    def changed(self, change: StepChange) -> "Trace":
        """Return the trace under other settings. Raise InputError if the network cannot run so."""
        if change not in self._variants:
            if change.batch and _listed_samples(self.step):
                raise InputError("the batch is a list of examples: give a longer or shorter one")
            inputs, states = list(self.step.inputs), self.traced.state_sizes
            if change.batch not in (None, self.batch):
                inputs = list(_with_batch(inputs, change.batch, self._batch_axis, states))
            if change.size:
                first = _leading(inputs)
                inputs[first] = inputs[first]._replace(
                    sizes=(*inputs[first].sizes[:2], *change.size)
                )
            step = self.step._replace(
                inputs=tuple(inputs),
                dtype=change.dtype or self.step.dtype,
                layout=change.layout or self.step.layout,
                autocast=change.autocast or self.step.autocast,
            )
            is_same = step == self.step
            self._variants[change] = self if is_same else Trace(self.name, step, self._tracer)
        return self._variants[change]


class ConvCalls:
    """A workload of convolutions alone, each with its number of calls.

    Its `batch` is 0 and its `size` is empty unless all the convolutions share them.
    """

    def __init__(self, ops: Sequence[StepOp]) -> None:
        self.ops = ops
        convs = [op.conv for op in ops if op.conv]
        batches, sizes = {conv.n for conv in convs}, {conv.input_size for conv in convs}
        self.batch = batches.pop() if len(batches) == 1 else 0
        self.size = sizes.pop() if len(sizes) == 1 else ()

    @classmethod
    def of(cls, shapes: Iterable[Shape]) -> "ConvCalls":
        return cls(
            [
                StepOp(
                    pass_op(shape.conv, 0, force_cudnn=shape.ran is not None),
                    shape.layer or "",
                    backward=shape.conv.pass_ != "fwd",
                    calls=shape.calls,
                    measured_us=shape.measured_us,
                    ran=shape.ran,
                )
                for shape in shapes
            ]
        )

    def changed(self, change: StepChange) -> "ConvCalls":
        """Return the calls under other settings. Those in 16 bits keep their dtype."""
        cells: dict[str, Any] = {"dtype": change.dtype, "layout": change.layout, "n": change.batch}
        cells |= dict(zip("whd", reversed(change.size or ()), strict=False))
        edits = {name: cell for name, cell in cells.items() if cell}

        def edit(conv: Conv) -> Conv:
            is_16_bit = change.dtype is not None and conv.dtype in ("fp16", "bf16")
            return conv if is_16_bit else changed(conv, edits)

        return ConvCalls(replace_convs(self.ops, edit))


Workload = Trace | ConvCalls


def replace_convs(ops: Sequence[StepOp], change: Callable[[Conv], Conv]) -> list[StepOp]:
    """Return the operations with `change` applied to each convolution."""
    new = {conv: change(conv) for conv in {op.conv for op in ops} if conv}
    return [
        op._replace(device_op=pass_op(new[conv], op.device_op.cold_share, op.ran is not None))
        if (conv := op.conv) and new[conv] != conv
        else op
        for op in ops
    ]


def _trace_module(source: Any, step: StepOptions, batch: int | None) -> Trace:
    from seer.network import tracing
    from seer.parsing.shapes.modules import load

    refuse_scalar_values(step.inputs)
    if not isinstance(source, str):
        # Keep a copy: advice traces the module again later, when its owner may have changed it.
        source = load(source).module
    unused, warnings = [load(source, step.inputs)], []
    name = unused[0].name
    # With such layers, only a trace tells which axis is the batch.
    is_axis_unknown = bool(step.inputs and tracing.sequence_layers(unused[0].module))
    if not is_axis_unknown:
        step = step._replace(inputs=_with_batch(step.inputs, batch))
    if not step.inputs:
        step = step._replace(inputs=(unused[0].default_input(step.train, batch),))
        warnings.append(f"without --input, {name} is traced at {step.inputs[0]}")

    def tracer(step: StepOptions) -> TracedStep:
        # Tracing consumes a module, so each later trace loads a new one.
        return tracing.trace_module(unused.pop() if unused else load(source, step.inputs), step)

    trace = Trace(name, step, tracer, warnings)
    return trace.changed(StepChange(batch=batch)) if is_axis_unknown else trace


def _trace_onnx(path: str, step: StepOptions, batch: int | None) -> Trace:
    if step.nesting is not None or step.function or step.checkpoint:
        raise InputError("example tensors, --step and --checkpoint are for modules, not ONNX files")
    name, spooled = name_of(path), None
    if path == "-" or Path(path).is_fifo():
        # A pipe can be read only once, and the graph is read again for other sizes.
        spooled = tempfile.NamedTemporaryFile()  # noqa: SIM115 - it lives as long as the trace
        with sys.stdin.buffer if path == "-" else Path(path).open("rb") as stream:
            shutil.copyfileobj(stream, spooled)
        spooled.flush()

    def module_of(inputs: Sequence[InputSpec]) -> Any:
        try:
            with open_trace(spooled.name if spooled else path, ParseWarnings(name)) as file:
                if not file.source.head.startswith(b"\x08"):
                    raise InputError(_NOT_A_NETWORK.format(name))
                require("onnx", "onnx"), require("torch", "torch")
                from seer.network.onnx_modules import GraphModule
                from seer.parsing.shapes.onnx_graphs import OnnxGraph

                return GraphModule(OnnxGraph(file.source._replace(name=name), inputs, batch))
        except OSError as error:
            hint = f"; a network is named like torchvision:{path}" * path.isidentifier()
            raise InputError(f"{name}: {error.strerror or error}{hint}") from error

    unused = [module_of(step.inputs)]
    scalars = unused[0].scalars

    def tracer(step: StepOptions) -> TracedStep:
        module = unused.pop() if unused else module_of((*step.inputs, *scalars))
        return module.trace_step(step)  # type: ignore[no-any-return]

    return Trace(name, step._replace(inputs=unused[0].inputs), tracer)


def _trace_recording(path: str, step: StepOptions) -> Trace | None:
    """Return the step in a trace of the PyTorch profiler, or None if the file is something else."""
    name = name_of(path)
    with suppress(OSError), open_trace(path, warnings := ParseWarnings(name)) as file:
        if not chrome_json.resembles(file.source.head.decode(errors="replace")):
            return None
        if step != StepOptions((), None, None, False):
            raise InputError(_RECORDED.format(name))
        require("torch", "torch")
        from seer.network.replaying import replayed

        traced = replayed(file.source, warnings)
        first = next((op for op in traced.ops if op.conv), traced.ops[0]).device_op.call
        sizes = next((tensor.sizes for tensor in first.inputs), ())
        recorded = StepOptions(
            (InputSpec(None, sizes),), None, None, any(op.backward for op in traced.ops)
        )

        def tracer(step: StepOptions) -> TracedStep:
            if step != recorded:
                raise InputError(_RECORDED.format(name))
            return traced

        return Trace(name, recorded, tracer)
    return None


def open_network(
    source: Any, step: StepOptions, batch: int | None = None, dynamic_batch: int | None = None
) -> Trace:
    """Trace a module, a named network or an ONNX file, or read a recorded step.

    `batch` replaces the inputs' batch size, and fills in a dynamic one. `dynamic_batch` does only
    the latter.
    """
    if isinstance(source, str | os.PathLike):
        source, is_file = os.fspath(source), False
        with suppress(OSError, ValueError):
            is_file = Path(source).exists()
        if is_file and Path(source).is_file() and (recorded := _trace_recording(source, step)):
            return recorded.changed(StepChange(batch=batch))
        if is_file or ":" not in source or source.lower().endswith(".onnx"):
            return _trace_onnx(source, step, batch or dynamic_batch).changed(
                StepChange(batch=batch)
            )
    require("torch", "torch")
    return _trace_module(source, step, batch)
