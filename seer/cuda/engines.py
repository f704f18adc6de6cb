"""cuDNN's graph API: a convolution's operation graph, engine configs and execution plans."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from ctypes import c_void_p
from itertools import chain
from typing import Any, NamedTuple

from seer.core.candidates import Engine
from seer.core.problem import Conv
from seer.cuda.backend import Descriptor, DescriptorType
from seer.cuda.cudnn import CROSS_CORRELATION, DATA_TYPES, FLOAT, CudnnError, library
from seer.cuda.tensors import TensorLayout, conv_tensor_layouts, packed_strides

MODE_A, MODE_FALLBACK = 3, 2
NUMERICAL_NOTES = (
    *("tensor_core", "down_convert_inputs", "reduced_precision_reduction", "fft"),
    *("nondeterministic", "winograd", "winograd_tile_4x4", "winograd_tile_6x6"),
    *("winograd_tile_13x13", "strict_nan_prop"),
)
"""The names of `CUDNN_NUMERICAL_NOTE_<name>`, in the order of their values."""
RUNTIME_COMPILATION = "runtime_compilation"
ALIGNMENT = 16
"""The alignment in bytes that plans assume of their tensors' addresses."""

_RUNTIME_COMPILATION_NOTE = 0
_MAX_NOTES = 32
_MAX_KNOBS = 24
_POINTWISE_ADD = 0
_UIDS = {"x": 1, "w": 2, "y": 3, "bias": 4, "sums": 5}
_OPERATIONS = {
    "fwd": (DescriptorType.OPERATION_CONVOLUTION_FORWARD, "FORWARD", ("X", "W", "Y")),
    "dgrad": (DescriptorType.OPERATION_CONVOLUTION_BACKWARD_DATA, "BWD_DATA", ("DX", "W", "DY")),
    "wgrad": (
        DescriptorType.OPERATION_CONVOLUTION_BACKWARD_FILTER,
        "BWD_FILTER",
        ("X", "DW", "DY"),
    ),
}


class EngineConfig(NamedTuple):
    """An engine with its knobs set, from which a plan can be built."""

    engine: Engine
    notes: tuple[str, ...]
    descriptor: Descriptor


def exclusion_reason(notes: tuple[str, ...], dtype: str) -> str | None:
    """Return why an engine computes in less precision than the dtype promises, or None."""
    if "down_convert_inputs" in notes:
        return "the engine down-converts its inputs"
    if dtype == "fp32" and "tensor_core" in notes:
        return "the engine uses tensor cores, which fp32 rules out"
    return None


@functools.lru_cache(maxsize=1024)
def _cached_descriptor(kind: DescriptorType, **attributes: Any) -> Descriptor:
    """Return a cached finalized descriptor. It is read-only, so problems can share it."""
    return Descriptor.finalized(kind, **attributes)


def _tensor(name: str, layout: TensorLayout, dtype: str, **attributes: Any) -> Descriptor:
    return _cached_descriptor(
        DescriptorType.TENSOR,
        TENSOR_DATA_TYPE=DATA_TYPES[dtype],
        TENSOR_DIMENSIONS=layout.sizes,
        TENSOR_STRIDES=layout.strides,
        TENSOR_UNIQUE_ID=_UIDS[name],
        TENSOR_BYTE_ALIGNMENT=ALIGNMENT,
        **attributes,
    )


def _operations(conv: Conv, with_bias: bool) -> list[Descriptor]:
    """Return a pass's operations. A bias is added to the sums before they are rounded."""
    layouts = conv_tensor_layouts(conv)
    x, w, y = (_tensor(name, layout, conv.dtype) for name, layout in layouts.items())
    if not with_bias:
        return [_convolution(conv, x, w, y)]
    sums = _tensor("sums", layouts["y"], "fp32", TENSOR_IS_VIRTUAL=True)
    sizes = (1, conv.k, *[1] * conv.ndim)
    bias = _tensor("bias", TensorLayout(sizes, packed_strides(sizes, conv.layout)), conv.dtype)
    addition = Descriptor.finalized(
        DescriptorType.OPERATION_POINTWISE,
        OPERATION_POINTWISE_PW_DESCRIPTOR=_cached_descriptor(
            DescriptorType.POINTWISE, POINTWISE_MODE=_POINTWISE_ADD, POINTWISE_MATH_PREC=FLOAT
        ),
        OPERATION_POINTWISE_XDESC=sums,
        OPERATION_POINTWISE_BDESC=bias,
        OPERATION_POINTWISE_YDESC=y,
    )
    return [_convolution(conv, x, w, sums), addition]


def _convolution(conv: Conv, *tensors: Descriptor) -> Descriptor:
    convolution = _cached_descriptor(
        DescriptorType.CONVOLUTION,
        CONVOLUTION_COMP_TYPE=FLOAT,
        CONVOLUTION_CONV_MODE=CROSS_CORRELATION,
        CONVOLUTION_SPATIAL_DIMS=conv.ndim,
        CONVOLUTION_PRE_PADDINGS=conv.pad,
        CONVOLUTION_POST_PADDINGS=conv.pad,
        CONVOLUTION_DILATIONS=conv.dilation,
        CONVOLUTION_FILTER_STRIDES=conv.stride,
    )
    kind, direction, roles = _OPERATIONS[conv.pass_]
    values = {
        **dict(zip(roles, tensors, strict=True)),
        "CONV_DESC": convolution,
        "ALPHA": 1.0,
        "BETA": 0.0,
    }
    return Descriptor.finalized(
        kind, **{f"OPERATION_CONVOLUTION_{direction}_{key}": item for key, item in values.items()}
    )


class OperationGraph:
    """The operation graph of one convolution.

    The problem must have gone through `as_cudnn_runs_it`. cuDNN infers the groups from the sizes.
    """

    def __init__(self, conv: Conv, handle: c_void_p, with_bias: bool = False) -> None:
        self._dtype = conv.dtype
        self._handle = handle
        self._notes: dict[int, tuple[str, ...]] = {}
        self._engines: dict[int, Descriptor] = {}
        self._graph = Descriptor.finalized(
            DescriptorType.OPERATIONGRAPH,
            OPERATIONGRAPH_OPS=_operations(conv, with_bias),
            OPERATIONGRAPH_HANDLE=handle,
        )

    def heuristic(self, mode: int, limit: int | None = None) -> Iterator[EngineConfig]:
        """Yield the distinct, full-precision configs among a heuristic mode's first `limit`."""
        query = Descriptor.finalized(
            DescriptorType.ENGINEHEUR, ENGINEHEUR_OPERATION_GRAPH=self._graph, ENGINEHEUR_MODE=mode
        )
        count = limit or query.count("ENGINEHEUR_RESULTS")
        listed = [Descriptor(DescriptorType.ENGINECFG) for _ in range(count)]
        if not listed:
            return
        choices = [Descriptor(DescriptorType.KNOB_CHOICE) for _ in range(_MAX_KNOBS)]
        seen = set()
        for config in query.fill("ENGINEHEUR_RESULTS", listed):
            (descriptor,) = config.fill("ENGINECFG_ENGINE", [Descriptor(DescriptorType.ENGINE)])
            (number,) = descriptor.numbers("ENGINE_GLOBAL_INDEX")
            notes = self._notes_of(number, descriptor)
            if exclusion_reason(notes, self._dtype):
                continue
            knobs = [
                (*knob.numbers("KNOB_CHOICE_KNOB_TYPE"), *knob.numbers("KNOB_CHOICE_KNOB_VALUE"))
                for knob in config.fill("ENGINECFG_KNOB_CHOICES", choices)
            ]
            engine = Engine(number, tuple(sorted((knob, value) for knob, value in knobs)))
            if engine not in seen:
                seen.add(engine)
                yield EngineConfig(engine, notes, config)

    def heuristic_configs(self) -> Iterator[EngineConfig]:
        """Return heuristic mode A's configs, or else the fallback mode's, as PyTorch does."""
        for mode in (MODE_A, MODE_FALLBACK):
            configs = self.heuristic(mode)
            with suppress(CudnnError, StopIteration):
                return chain([next(configs)], configs)
        return iter(())

    def engine(self, number: int) -> Descriptor:
        """Return an engine's descriptor. Raise CudnnError if no knob setting fits the problem."""
        if number not in self._engines:
            self._engines[number] = Descriptor.finalized(
                DescriptorType.ENGINE,
                ENGINE_OPERATION_GRAPH=self._graph,
                ENGINE_GLOBAL_INDEX=number,
            )
        return self._engines[number]

    def configure(self, engine: Engine) -> EngineConfig:
        """Build the config of an engine and its knobs, whether or not a heuristic lists it."""
        descriptor = self.engine(engine.number)
        choices = [
            _cached_descriptor(
                DescriptorType.KNOB_CHOICE, KNOB_CHOICE_KNOB_TYPE=knob, KNOB_CHOICE_KNOB_VALUE=value
            )
            for knob, value in engine.knobs
        ]
        knobs = {"ENGINECFG_KNOB_CHOICES": choices} if choices else {}
        config = Descriptor.finalized(
            DescriptorType.ENGINECFG, ENGINECFG_ENGINE=descriptor, **knobs
        )
        return EngineConfig(engine, self._notes_of(engine.number, descriptor), config)

    def _notes_of(self, number: int, engine: Descriptor) -> tuple[str, ...]:
        if number not in self._notes:
            notes = [
                NUMERICAL_NOTES[note] if note < len(NUMERICAL_NOTES) else f"note_{note}"
                for note in engine.numbers("ENGINE_NUMERICAL_NOTE", _MAX_NOTES)
            ]
            if _RUNTIME_COMPILATION_NOTE in engine.numbers("ENGINE_BEHAVIOR_NOTE", _MAX_NOTES):
                notes.append(RUNTIME_COMPILATION)
            self._notes[number] = tuple(notes)
        return self._notes[number]

    def plan(self, config: EngineConfig) -> "ExecutionPlan":
        """Build an execution plan, which compiles the engine if it is a runtime-compiled one."""
        descriptor = Descriptor.finalized(
            DescriptorType.EXECUTION_PLAN,
            EXECUTION_PLAN_HANDLE=self._handle,
            EXECUTION_PLAN_ENGINE_CONFIG=config.descriptor,
        )
        return ExecutionPlan(
            descriptor, descriptor.numbers("EXECUTION_PLAN_WORKSPACE_SIZE")[0], self
        )


def variant_pack(x: int, w: int, y: int, workspace: int, bias: int = 0) -> Descriptor:
    """Return a variant pack of these device addresses, which any plan with such tensors accepts."""
    pointers = [x, w, y, bias] if bias else [x, w, y]
    return Descriptor.finalized(
        DescriptorType.VARIANT_PACK,
        VARIANT_PACK_UNIQUE_IDS=list(_UIDS.values())[: len(pointers)],
        VARIANT_PACK_DATA_POINTERS=pointers,
        VARIANT_PACK_WORKSPACE=workspace,
    )


class ExecutionPlan(NamedTuple):
    """A finalized plan, and the workspace size that it needs."""

    descriptor: Descriptor
    workspace_bytes: int
    graph: OperationGraph
    """This reference makes the graph outlive its plans."""

    def bind(
        self, handle: c_void_p, pointers: Mapping[str, int], workspace: int
    ) -> Callable[[], object]:
        """Return a function that enqueues one execution of the plan on these tensors."""
        pack = variant_pack(pointers["x"], pointers["w"], pointers["y"], workspace)
        execute = library().cudnnBackendExecute
        return lambda: execute(handle, self.descriptor.pointer, pack.pointer)
