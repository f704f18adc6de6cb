"""A forked process that holds one object and calls its methods on request."""

import atexit
import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from seer.measurement.pools import exit_with_parent


class WorkerError(Exception):
    """The worker raised an exception, or died."""


def _serve(pipe: Connection, build: Callable[[], object]) -> None:
    os.setpgrp()  # Closing it then ends the processes that torch.compile starts, too.
    exit_with_parent()
    try:
        served = build()
        pipe.send(None)
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(served, method)(*arguments))
    except Exception as error:
        pipe.send(WorkerError(f"{type(error).__name__}: {error}"[:200]))
        raise


class Worker:
    """The parent may have imported PyTorch, but must not have initialized CUDA."""

    def __init__(self, build: Callable[[], object]) -> None:
        """Start building the object. The first `receive` waits until that is done."""
        context = multiprocessing.get_context("fork")
        self.pipe, other = context.Pipe()
        self._process = context.Process(target=_serve, args=(other, build))
        self._process.start()
        other.close()
        atexit.register(self.close)

    def receive(self) -> Any:
        try:
            result = self.pipe.recv()
        except EOFError:
            raise WorkerError("its process died") from None
        if isinstance(result, WorkerError):
            raise result
        return result

    def send(self, method: str, *arguments: Any) -> None:
        self.pipe.send((method, *arguments))

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def close(self) -> None:
        atexit.unregister(self.close)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # type: ignore[arg-type]
        self._process.kill()
        self._process.join()
