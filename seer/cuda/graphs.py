"""Capture a cuDNN call in a CUDA graph and replay it, through the driver API."""

import ctypes
import gc
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_void_p
from functools import partial
from itertools import chain, compress
from typing import Any

from seer.core.errors import SeerError
from seer.cuda.driver import library

_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2


def _holding_gil(function: Any) -> Any:
    """Wrap a C function that returns a status, so that it holds the GIL while it runs."""
    return ctypes.PYFUNCTYPE(c_int, *function.argtypes)(ctypes.cast(function, c_void_p).value)  # type: ignore[arg-type]


def new_stream() -> int:
    """Create a non-blocking stream, and return its handle."""
    stream = c_void_p()
    if status := library().cuStreamCreate(byref(stream), _NON_BLOCKING):
        raise SeerError(f"no stream could be created: CUDA error {status}")
    return stream.value or 0


class CudaGraph:
    """Captured work, which can be launched on any stream."""

    def __init__(self, graph_exec: c_void_p) -> None:
        self.pointer = graph_exec
        self._launch: Callable[..., int] = library().cuGraphLaunch
        # CUDA lets a launch that is under way finish.
        weakref.finalize(self, library().cuGraphExecDestroy, graph_exec).atexit = False

    def launch(self, stream: int) -> None:
        if status := self._launch(self.pointer, stream):
            raise SeerError(f"a CUDA graph could not be launched: CUDA error {status}")


def _unless_a_thread_synchronizes(steps: Sequence[Callable[[], int]]) -> list[int]:
    """Return the results of some C calls, or none if another thread is in a `synchronize`.

    Synchronizing the device fails during any capture. These lazy iterators run no bytecode, so from
    the look at the threads to the last call, none of them gets the GIL and the chance to begin one.
    """
    frames = chain.from_iterable(map(dict.values, map(operator.call, [sys._current_frames])))
    names = map(operator.attrgetter("f_code.co_name"), frames)
    # An iterator left unfinished would hold this frame, and so its callers' tensors, in a cycle.
    is_safe = map(frozenset({"synchronize"}).isdisjoint, map(list, [names]))
    # A garbage collection could run bytecode, while `_current_frames` holds a lock too.
    collects = gc.isenabled()
    gc.disable()
    try:
        return list(map(operator.call, chain.from_iterable(compress([steps], is_safe))))
    finally:
        if collects:
            gc.enable()


def capture(stream: int, calls: Sequence[tuple[Any, ...]]) -> CudaGraph | None:
    """Capture calls without running them. Return None if another thread would fail by that now.

    Each call is a tuple of a C function that returns a status, followed by its arguments.
    """
    driver, graph, graph_exec = library(), c_void_p(), c_void_p()
    calls = [
        (driver.cuStreamBeginCapture_v2, stream, _CAPTURE_MODE_RELAXED),
        *calls,
        (driver.cuStreamEndCapture, stream, byref(graph)),
    ]
    steps = [partial(_holding_gil(function), *rest) for function, *rest in calls]
    if not (statuses := _unless_a_thread_synchronizes(steps)):
        return None
    if not any(statuses):
        statuses.append(driver.cuGraphInstantiateWithFlags(byref(graph_exec), graph, 0))
    if graph:
        driver.cuGraphDestroy(graph)
    if any(statuses):
        raise SeerError(f"a CUDA graph could not be captured: statuses {statuses}")
    return CudaGraph(graph_exec)
