"""Enqueue a plan's calls with little host overhead.

The best engines for grouped layers launch several kernels for each group, which takes the host
longer than the GPU needs to run them. PyTorch's allocator hands out the same addresses in every
step of a loop, so such a call is captured once as a CUDA graph, and replayed. The extension gets a
table of these graphs, so that their calls stay out of Python.
"""

import ctypes
import math
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seer.core.errors import SeerError
from seer.core.launch import CUDNN_LAUNCH_US
from seer.core.problem import Conv
from seer.cuda import driver
from seer.cuda.graphs import CudaGraph
from seer.cuda.tensors import OPERANDS
from seer.plans.builder import Plan
from seer.plans.direct_plans import MAX_NUMBERS
from seer.torch import cuda
from seer.torch.calls import tensor_layouts

REPLAY_THRESHOLD_US = 80.0
"""A plan that takes the host longer than this to enqueue is worth replaying."""
GRAPH_LAUNCH_US = 0.5
"""The host time of each kernel in a replayed CUDA graph."""

_CALLS_BEFORE_CAPTURE = 3
"""A call is captured when it meets the same addresses this many times."""
_MAX_GRAPHS = 256
_MAX_COUNTED_ADDRESSES = 1024
_WARMUP_CALLS, _WINDOW_CALLS = 256, 128
"""After the warm-up, half of the calls in each window must be replays, or replaying stops."""

MAX_OOM_ERRORS = 3
"""Each failed allocation makes PyTorch's allocator empty its cache, which is slow."""

Addresses = tuple[int, ...]
"""The addresses of x, w, y and the workspace, and then that of a fused bias."""

_never_freed: set[Plan | CudaGraph] = set()
"""The plans and graphs that a user's own graph capture has met.

That graph may outlive the model, and a plan owns the kernels of a runtime-compiled engine.
"""


def _release(plan: Plan, graphs: dict[Addresses, CudaGraph]) -> None:
    """Let a launcher's plan and graphs be freed, unless that would break a capture."""
    if cuda.is_capturing():
        _never_freed.update([plan, *graphs.values()])


def launch_overhead_us(launches: float, replay: bool) -> float:
    """Return the host time that an engine's kernel launches take in a steady loop."""
    direct_us = launches * CUDNN_LAUNCH_US
    return launches * GRAPH_LAUNCH_US if replay and direct_us > REPLAY_THRESHOLD_US else direct_us


_FUNCTIONS = (
    *("cudnnBackendCreateDescriptor", "cudnnBackendSetAttribute", "cudnnBackendFinalize"),
    *("cudnnBackendDestroyDescriptor", "cudnnSetStream", "cudnnBackendExecute"),
)


_MAX_RANK = 8


class StepDescription(ctypes.Structure):
    """One step of a rewrite's program. `Step` in extension.cpp has the same fields."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kind", "word_bytes", "rank")),
        *((name, ctypes.c_int64 * 3) for name in ("buffers", "offsets")),
        ("sizes", ctypes.c_int64 * _MAX_RANK),
        ("strides", ctypes.c_int64 * _MAX_RANK * 2),
        ("kernel", ctypes.c_void_p),
        *((name, ctypes.c_uint * 3) for name in ("grid", "block")),
        ("numbers", ctypes.c_int * MAX_NUMBERS),
    )


class ReplayDescription(ctypes.Structure):
    """A captured call. `Replay` in extension.cpp has the same fields."""

    _fields_ = (("addresses", ctypes.c_void_p * 5), ("graph", ctypes.c_void_p))


class LaunchDescription(ctypes.Structure):
    """All that extension.cpp needs to launch a plan. Its `Launch` has the same fields."""

    _fields_ = (
        ("functions", ctypes.c_void_p * len(_FUNCTIONS)),
        *(
            (name, ctypes.c_void_p)
            for name in ("current_stream", "capture_status", "launch_graph", "launch_kernel")
        ),
        *((name, ctypes.c_void_p) for name in ("handle", "mutex", "plan")),
        *((name, ctypes.c_int64) for name in ("workspace_bytes", "transposed", "channels_last")),
        ("result_index", ctypes.c_int64),
        *((name, ctypes.c_int64 * 5) for name in ("sizes", "strides")),
        *((name, ctypes.c_int64) for name in ("adds_bias", "step_count")),
        ("steps", ctypes.POINTER(StepDescription)),
        ("replays", ctypes.POINTER(ReplayDescription)),
        *((name, ctypes.c_int64) for name in ("replay_count", "replayed_calls")),
    )

    def describe(
        self,
        problem: Conv,
        workspace_bytes: int,
        steps: Sequence[StepDescription] = (),
        adds_bias: bool = False,
    ) -> None:
        """Set the pass that the extension runs: by some steps, or else by the plan alone."""
        result = OPERANDS[problem.pass_][2]
        self.current_stream = _address(cuda.current_stream_in_c())
        self.result_index = "xwy".index(result)
        self.sizes, self.strides = tensor_layouts(problem)[result]
        self.channels_last = problem.layout == "nhwc"
        self.workspace_bytes, self.adds_bias = workspace_bytes, adds_bias
        if steps:
            self.launch_kernel = _address(driver.library().cuLaunchKernel)
            self.steps, self.step_count = (StepDescription * len(steps))(*steps), len(steps)


def _address(function: Any) -> ctypes.c_void_p:
    return ctypes.cast(function, ctypes.c_void_p)


launchers_by_address = weakref.WeakValueDictionary[int, "Launcher"]()
"""Every launcher, by the address of its description."""


class Launcher:
    """A plan as a function of tensors, which allocates the workspace and replays CUDA graphs.

    It disables itself, and raises SeerError from then on, if its calls cannot be replayed and take
    the host longer than `gain_us`, or if its workspace keeps running out of memory.
    """

    adds_bias = False

    def __init__(self, plan: Plan, device: int, replay: bool, gain_us: float = math.inf) -> None:
        self.plan = plan
        self._own_replays = self._counted_replays = 0
        self._device = device
        self._gain_us = gain_us
        self._replaying = replay
        self._disabled_reason = ""
        self._oom_errors = 0
        self._lock = threading.Lock()
        self._host_us = math.inf
        self._graphs: dict[Addresses, CudaGraph] = {}
        self._call_counts: dict[Addresses, int] = {}
        self._calls_until_check, self._misses = _WARMUP_CALLS + _WINDOW_CALLS, 0
        result = OPERANDS[plan.problem.pass_][2]
        self.result_index = "xwy".index(result)
        self.result_layout = tensor_layouts(plan.problem)[result]
        self.description = self._describe()
        self.address = ctypes.addressof(self.description)
        launchers_by_address[self.address] = self
        weakref.finalize(self, _release, plan, self._graphs).atexit = False

    @property
    def replays(self) -> int:
        return self._own_replays + int(self.description.replayed_calls)

    def _describe(self) -> LaunchDescription:
        handle, problem = self.plan.handle, self.plan.problem
        description = LaunchDescription(
            functions=tuple(_address(getattr(handle.library, name)) for name in _FUNCTIONS),
            capture_status=_address(cuda.capture_status_in_c()) if self.plan.compiled else None,
            launch_graph=_address(driver.library().cuGraphLaunch),
            handle=handle.pointer,
            mutex=handle.lock.address,
            transposed=problem.transposed,
        )
        description.describe(problem, self.plan.workspace_bytes)
        return description

    def __call__(self, x: Tensor, w: Tensor, y: Tensor, bias: Tensor | None = None) -> None:
        """Enqueue on the current stream, whose order lets the workspace be freed at once."""
        if self._disabled_reason:
            raise SeerError(self._disabled_reason)
        workspace = self._workspace() if self.plan.workspace_bytes else None
        address = 0 if workspace is None else workspace.data_ptr()
        addresses: Addresses = (x.data_ptr(), w.data_ptr(), y.data_ptr(), address)
        addresses += () if bias is None else (bias.data_ptr(),)
        self.enqueue(addresses, cuda.current_stream(self._device))

    def enqueue(self, addresses: Addresses, stream: int) -> None:
        if self._disabled_reason:
            raise SeerError(self._disabled_reason)
        if (self._replaying or self.plan.compiled) and cuda.is_capturing():
            _never_freed.add(self.plan)
        elif self._replaying:
            with self._lock:
                return self._replay_or_run(addresses, stream)
        else:
            # There is nothing left to decide, so the extension may launch it from now on.
            self.description.plan = self.plan.pointer
        return self._run(addresses, stream)

    def _run(self, addresses: Addresses, stream: int) -> None:
        x, w, y, workspace, *bias = addresses
        self.plan.run(x, w, y, workspace, stream, *bias)

    def _workspace(self) -> Tensor:
        try:
            return cuda.empty((self.plan.workspace_bytes,), (1,), torch.uint8)
        except torch.OutOfMemoryError:
            self._oom_errors += 1
            if self._oom_errors >= MAX_OOM_ERRORS:
                self._disabled_reason = (
                    f"{self.plan.candidate} keeps finding no memory for its workspace"
                )
            raise

    def _replay_or_run(self, addresses: Addresses, stream: int) -> None:
        graph = self._graphs.get(addresses)
        self._misses += graph is None and self._calls_until_check <= _WINDOW_CALLS
        if graph := graph or self._capture(addresses):
            graph.launch(stream)
            self._own_replays += 1
        else:
            start = time.perf_counter()
            self._run(addresses, stream)
            self._host_us = min(self._host_us, (time.perf_counter() - start) * 1e6)
            self._replaying &= self._host_us > REPLAY_THRESHOLD_US
        counted, self._counted_replays = self._counted_replays, self.description.replayed_calls
        self._calls_until_check -= 1 + self._counted_replays - counted
        if self._calls_until_check <= 0:
            if self._misses > _WINDOW_CALLS / 2:
                self._stop_replaying("its tensors' addresses keep changing")
            self._calls_until_check, self._misses = _WINDOW_CALLS, 0

    def _set_graphs(self, graphs: dict[Addresses, CudaGraph]) -> None:
        """Replace the graphs. The old ones are freed only once the extension cannot launch them."""
        table = (ReplayDescription * len(graphs))(
            *(ReplayDescription(addresses, graph.pointer) for addresses, graph in graphs.items())
        )
        table.graphs = graphs  # type: ignore[attr-defined]
        description = self.description
        if graphs:
            description.capture_status = _address(cuda.capture_status_in_c())
        with self.plan.handle.lock:
            description.replays, description.replay_count = table, len(table)
        self._graphs.clear()
        self._graphs.update(graphs)

    def _capture(self, addresses: Addresses) -> CudaGraph | None:
        """Count a call, and return its new CUDA graph if these addresses have come often enough."""
        if len(self._call_counts) >= _MAX_COUNTED_ADDRESSES:
            self._call_counts.clear()
        count = self._call_counts[addresses] = self._call_counts.get(addresses, 0) + 1
        if count < _CALLS_BEFORE_CAPTURE:
            return None
        try:
            if graph := self.plan.capture_graph(*addresses):
                newest = [*self._graphs.items(), (addresses, graph)][-_MAX_GRAPHS:]
                self._set_graphs(dict(newest))
            return graph
        except SeerError as error:
            self._stop_replaying(str(error))
            return None

    def _stop_replaying(self, cause: str) -> None:
        self._replaying = False
        self._set_graphs({})
        if self._host_us > self._gain_us:
            self._disabled_reason = f"{self.plan.candidate} costs the host too much, since {cause}"
