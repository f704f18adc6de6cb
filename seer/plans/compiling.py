"""Compile cuDNN's run-time compiled engines in background threads.

Each takes about half a second, and a network with depthwise layers needs dozens. cuDNN compiles as
it finalizes a plan, which it allows in several threads at once.
"""

import os
import threading
from concurrent.futures import Future
from ctypes import c_void_p

from seer.core.candidates import parse_engine
from seer.core.problem import Conv
from seer.cuda import cudnn, driver
from seer.cuda.engines import ExecutionPlan, OperationGraph

MAX_UNCLAIMED = 128
"""Plans that nobody asks for, as those of sizes that do not recur, stop the compiling."""
_MAX_THREADS = 8


class BackgroundCompiler:
    """The plans of one GPU that are being compiled, or that wait to be claimed."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._plans: dict[tuple[Conv, str], Future[ExecutionPlan | None]] = {}
        self._slots = threading.Semaphore(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
        self._idle_handles: list[c_void_p] = []

    @property
    def is_full(self) -> bool:
        return len(self._plans) >= MAX_UNCLAIMED

    def make_room(self) -> None:
        """Drop the finished plans, if they are many. No graph may be being captured."""
        if len(self._plans) > MAX_UNCLAIMED / 2:
            self._plans = {key: item for key, item in list(self._plans.items()) if not item.done()}

    def start(self, conv: Conv, candidate: str) -> None:
        if not self.is_full and (conv, candidate) not in self._plans:
            future = self._plans[conv, candidate] = Future()
            # A pool of threads would work off its whole queue before the process could end.
            threading.Thread(target=self._run, args=(future, conv, candidate)).start()

    def claim(self, conv: Conv, candidate: str) -> ExecutionPlan | None:
        """Wait for a plan that is under way. With None, the caller builds it, or fails to."""
        future = self._plans.pop((conv, candidate), None)
        return None if future is None or future.cancel() else future.result()

    def _run(self, future: Future[ExecutionPlan | None], conv: Conv, candidate: str) -> None:
        with self._slots:
            if threading.main_thread().is_alive() and future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._compile(conv, candidate))
                except Exception:
                    future.set_result(None)

    def _compile(self, conv: Conv, candidate: str) -> ExecutionPlan:
        driver.ensure_context(self._ordinal)
        driver.ignore_other_threads_captures()
        try:
            handle = self._idle_handles.pop()
        except IndexError:
            handle = cudnn.library().new_handle(0)
        try:
            graph = OperationGraph(conv, handle)
            return graph.plan(graph.configure(parse_engine(candidate)))
        finally:
            self._idle_handles.append(handle)
