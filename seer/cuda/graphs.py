"""Capture a cuDNN call in a CUDA graph and replay it, through the driver API."""

import ctypes
import operator
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_void_p
from functools import partial
from typing import Any

from seer.core.errors import SeerError
from seer.cuda.driver import CAPTURE_MODE_RELAXED, library

_NON_BLOCKING = 1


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
    """The work that some C calls enqueue, captured so that it can be launched on any stream."""

    def __init__(self, stream: int, calls: Sequence[tuple[Any, ...]]) -> None:
        """Capture `calls` without running them.

        Each is a tuple of a C function that returns a status, followed by its arguments.
        """
        driver, graph, self._graph_exec = library(), c_void_p(), c_void_p()
        calls = [
            (driver.cuStreamBeginCapture_v2, stream, CAPTURE_MODE_RELAXED),
            *calls,
            (driver.cuStreamEndCapture, stream, byref(graph)),
        ]
        steps = [partial(_holding_gil(function), *rest) for function, *rest in calls]
        # Synchronizing the device fails during any capture. No bytecode runs between these steps,
        # so no other Python thread gets the chance to do that.
        statuses = list(map(operator.call, steps))
        if not any(statuses):
            statuses.append(driver.cuGraphInstantiateWithFlags(byref(self._graph_exec), graph, 0))
        if graph:
            driver.cuGraphDestroy(graph)
        if any(statuses):
            raise SeerError(f"a CUDA graph could not be captured: statuses {statuses}")
        self._launch: Callable[..., int] = driver.cuGraphLaunch
        # CUDA lets a launch that is under way finish.
        weakref.finalize(self, driver.cuGraphExecDestroy, self._graph_exec).atexit = False

    def launch(self, stream: int) -> None:
        if status := self._launch(self._graph_exec, stream):
            raise SeerError(f"a CUDA graph could not be launched: CUDA error {status}")
