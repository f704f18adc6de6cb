"""Build the cuDNN execution plans of one problem, and run them."""

import copy
import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from seer.core.candidates import parse_engine
from seer.core.errors import InputError, SeerError
from seer.core.problem import Conv, as_cudnn_runs_it
from seer.core.units import format_bytes
from seer.cuda import cudnn, engines
from seer.cuda.backend import Descriptor
from seer.cuda.cudnn import CudnnError
from seer.cuda.engines import (
    ALIGNMENT,
    MODE_A,
    MODE_FALLBACK,
    RUNTIME_COMPILATION,
    EngineConfig,
    OperationGraph,
)
from seer.cuda.gpus import GpuInfo
from seer.cuda.graphs import CudaGraph, new_stream
from seer.cuda.mutex import new_mutex
from seer.prediction.errata import Errata, errata_for, overruns, pytorch_skips, reason_against
from seer.prediction.features import UNIT_RATES, feature_matrix

_SHORT_QUERY = 4
"""How many entries of the heuristic are asked for first. A query's time grows with that."""
_WHOLE_LIST = 1 << 16
_OVERRUNS = Errata(list(overruns()))

# A caching allocator hands out the same addresses in every step.
_variant_pack = functools.lru_cache(maxsize=4096)(engines.variant_pack)


class EngineRefusedError(SeerError):
    """cuDNN cannot run an engine on a problem, or seer does not allow it."""


class PlanConstraints(NamedTuple):
    """The limits that a plan must meet."""

    workspace: float = math.inf
    deterministic: bool = False
    may_compile: bool = True
    """Whether an engine may need runtime compilation, which is slow."""


class CudnnHandle:
    """A cuDNN handle on one GPU, which must be the current device when this is created.

    Threads take turns through `lock`, since neither handles nor plans are thread-safe.
    """

    def __init__(self, gpu: GpuInfo) -> None:
        self.gpu = gpu
        self.library = cudnn.library()
        self.errata = errata_for(gpu.capability, self.library.version)
        self.lock = new_mutex()
        try:
            self.pointer = self.library.new_handle(0)
        except CudnnError as error:
            raise SeerError(f"cuDNN could not be started: {error}") from error

    @functools.cached_property
    def capture_stream(self) -> int:
        return new_stream()


class Plan:
    """An engine that is ready to run one problem. It has `candidate` and `workspace_bytes`."""

    basis: str = "named"
    """What the choice of this engine rests on. `Planner` sets it."""

    def __init__(
        self, handle: CudnnHandle, config: EngineConfig, plan: engines.ExecutionPlan, problem: Conv
    ) -> None:
        self.candidate = str(config.engine)
        self.workspace_bytes = plan.workspace_bytes
        self.compiled = RUNTIME_COMPILATION in config.notes
        self.handle = handle
        self.problem = problem
        self.pointer = plan.descriptor.pointer
        self._plan = plan

    def run(
        self, x: int, w: int, y: int, workspace: int = 0, stream: int = 0, bias: int = 0
    ) -> None:
        """Enqueue one call on a stream.

        `x`, `w` and `y` are the addresses of the layer's packed input, filter and output, or of
        their gradients: `fwd` writes `y`, `dgrad` writes `x`, and `wgrad` writes `w`. Only
        `seer.torch` builds plans that take a `bias`.
        """
        if (x | w | y | workspace | bias) % ALIGNMENT or not (x and w and y):
            raise InputError(f"addresses must be multiples of {ALIGNMENT}, and not null")
        if self.workspace_bytes and not workspace:
            raise InputError(f"{self.candidate} needs a workspace of {self.workspace_bytes} bytes")
        handle = self.handle
        try:
            pack = self._pack(x, w, y, workspace, bias)
            with handle.lock:
                handle.library.cudnnSetStream(handle.pointer, stream)
                handle.library.cudnnBackendExecute(handle.pointer, self.pointer, pack.pointer)
        except CudnnError as error:
            raise SeerError(f"cuDNN failed to run {self.candidate}: {error}") from error

    def _pack(self, x: int, w: int, y: int, workspace: int, bias: int) -> Descriptor:
        if self.problem.transposed:
            x, y = y, x
        return _variant_pack(x, w, y, workspace, bias)

    def capture_graph(self, x: int, w: int, y: int, workspace: int, bias: int = 0) -> CudaGraph:
        """Capture a call as a CUDA graph. The plan must have run on these addresses before.

        This is for `seer.torch`, and is not part of the public interface.
        """
        handle, pack = self.handle, self._pack(x, w, y, workspace, bias)
        library, plan = handle.library, self._plan.descriptor
        with handle.lock:
            stream = handle.capture_stream
            calls = [
                (library.cudnnSetStream, handle.pointer, stream),
                (library.cudnnBackendExecute, handle.pointer, plan.pointer, pack.pointer),
            ]
            return CudaGraph(stream, calls)


class PlanBuilder:
    """A builder of the plans of one problem, whose dtype must already be resolved."""

    def __init__(
        self,
        handle: CudnnHandle,
        problem: Conv,
        constraints: PlanConstraints,
        with_bias: bool = False,
    ) -> None:
        """`with_bias` builds the engines that fuse a bias, which have numbers of their own."""
        self.problem = problem
        self.constraints = constraints
        self.cudnn_problem = as_cudnn_runs_it(problem)
        """The problem as cuDNN gets it: never 1D, and never transposed."""
        self.handle = handle
        self._with_bias = with_bias
        self._graph: OperationGraph | None = None
        self.is_precompiled = False
        """Whether neither seer nor PyTorch may have an engine compiled for this problem."""

    def precompiled(self) -> "PlanBuilder":
        builder = copy.copy(self)
        builder.constraints = self.constraints._replace(may_compile=False)
        builder.is_precompiled = True
        return builder

    @functools.cached_property
    def _features(self) -> list[float]:
        return list(feature_matrix([self.cudnn_problem], UNIT_RATES)[0].tolist())

    @functools.cached_property
    def _barred(self) -> dict[str, str]:
        """The engines that the errata block for this problem, each with its reason."""
        return self.handle.errata.barred(self._features)

    @functools.cached_property
    def listed_engines(self) -> list[str]:
        """All engines that PyTorch may try, in its order. That includes some which seer bars."""
        return self.heuristic_engines(_WHOLE_LIST)

    @functools.cached_property
    def may_overrun(self) -> bool:
        """Whether PyTorch's own call may run an engine that writes past its result.

        That need not be the first of the list: PyTorch goes on to the next if one fails, and
        `cudnn.benchmark` runs them all.
        """
        barred = _OVERRUNS.barred(self._features)
        return bool(barred) and any(reason_against(barred, name) for name in self.listed_engines)

    @property
    def avoids_pytorch(self) -> bool:
        """Whether PyTorch's own call must neither run this problem nor be timed on it."""
        return self.is_precompiled or self.may_overrun

    @property
    def first_is_compiled(self) -> bool:
        """Whether cuDNN compiles the engine that PyTorch takes."""
        for name in self.heuristic_engines(1):
            with suppress(CudnnError), self.handle.lock:
                config = self._operation_graph().configure(parse_engine(name))
                return RUNTIME_COMPILATION in config.notes
        return False

    def _operation_graph(self) -> OperationGraph:
        """Return the problem's operation graph. The caller must hold the handle's lock."""
        handle = self.handle
        if self._graph is None:
            # The stream of the last call may be gone by now.
            handle.library.cudnnSetStream(handle.pointer, 0)
            self._graph = OperationGraph(self.cudnn_problem, handle.pointer, self._with_bias)
        return self._graph

    def _why_pytorch_skips(self, config: EngineConfig) -> str | None:
        """Return why PyTorch would skip an entry of the heuristic's list, if it would."""
        if pytorch_skips(self._barred, name := str(config.engine)):
            return reason_against(self._barred, name)
        if self.constraints.deterministic and "nondeterministic" in config.notes:
            return "it is not deterministic"
        return engines.exclusion_reason(config.notes, self.cudnn_problem.dtype)

    def heuristic_engines(self, count: int) -> list[str]:
        """Return the first engines that PyTorch would try, in its order."""
        names: dict[str, None] = {}
        with suppress(CudnnError), self.handle.lock:
            graph = self._operation_graph()
            queries = [(MODE_A, _SHORT_QUERY)] if count == 1 else []
            for mode, limit in chain(queries, [(MODE_A, None), (MODE_FALLBACK, None)]):
                with suppress(CudnnError):
                    for config in graph.heuristic(mode, limit):
                        if not self._why_pytorch_skips(config):
                            names[str(config.engine)] = None
                        if len(names) == count:
                            return list(names)
        return list(names)

    def exceeds_limit(self, candidate: str) -> bool:
        """Return whether an engine needs too much workspace, even one that seer would not run."""
        try:
            with self.handle.lock:
                graph = self._operation_graph()
                plan = graph.plan(graph.configure(parse_engine(candidate)))
        except CudnnError:
            return False
        return plan.workspace_bytes > self.constraints.workspace

    def buildable(self, candidates: Iterable[str]) -> Iterator[Plan]:
        """Yield the plan of each of these engines that can run the problem."""
        for name in dict.fromkeys(candidates):
            try:
                plan = self.build(name)
            except EngineRefusedError:
                continue
            yield plan

    def build(self, candidate: str) -> Plan:
        """Return an engine's plan, or raise EngineRefusedError."""
        engine = parse_engine(candidate)
        # Raising from a `contextmanager` would, in Python 3.12, keep all callers' variables alive.
        try:
            with self.handle.lock:
                graph = self._operation_graph()
                config = graph.configure(engine)
                reason = reason_against(self._barred, str(engine), config.notes)
                if reason := reason or self._why_pytorch_skips(config):
                    raise EngineRefusedError(reason)
                if RUNTIME_COMPILATION in config.notes and not self.constraints.may_compile:
                    raise EngineRefusedError("it must be compiled first")
                plan = graph.plan(config)
        except CudnnError as error:
            raise EngineRefusedError(f"cuDNN refuses it: {error}") from error
        if plan.workspace_bytes > self.constraints.workspace:
            size = format_bytes(plan.workspace_bytes)
            raise EngineRefusedError(f"its workspace of {size} is over the limit")
        return Plan(self.handle, config, plan, self.problem)
