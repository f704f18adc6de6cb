"""Share one GPU among many processes, which prepare their cases together and time them in turn.

Building a network, planning its convolutions and reading a trace take the host ten times as long as
the GPU needs for the steps.
"""

import contextlib
import gc
import gzip
import importlib
import json
import multiprocessing
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from seer.core.errors import SeerError
from seer.core.io.files import replacing, without_folders
from seer.measurement.pools import exit_with_parent
from seer.network.operators.cases import OperatorCase

FORMAT = 1
SUFFIX = ".json.gz"

_TIMEOUTS_S = {"starting": 90, "shared": 40, "exclusive": 10, "host": 90}
"""A worker is killed if it stays in one of these states for longer."""
_JOIN_WINDOW_S = 0.7
"""Once a worker is ready to time, others may join a shared round only this soon after its start."""
_CONTEXT_GIB = 1.3
"""The GPU memory that each process takes by itself."""
_MEMORY_SHARE = 0.85
_MAX_FAILED_STARTS = 3
"""How many failed starts are tolerated for each process of the pool."""
_PROGRESS_S = 30


def write_record(folder: Path, case: OperatorCase, record: dict[str, Any]) -> None:
    """Write the file of a measured or a failed case, atomically."""
    text = json.dumps({"format": FORMAT, "case": case._asdict(), **record}, separators=(",", ":"))
    with replacing(folder / f"{case.name}{SUFFIX}") as scratch:
        scratch.write_bytes(gzip.compress(text.encode(), 4))


def _worker_main(pipe: Connection, folder: Path, metadata: dict[str, Any]) -> None:
    """Measure the cases that arrive on the pipe, and ask there for each use of the GPU."""
    exit_with_parent()
    from seer.network.operators import timing

    last_access = ""

    @contextlib.contextmanager
    def gpu_access(kind: str) -> Iterator[None]:
        nonlocal last_access
        pipe.send(kind)
        pipe.recv()
        last_access = kind
        yield
        pipe.send("host")

    with gpu_access("starting"):
        metadata = metadata | timing.start()
        timing.free_memory()
    pipe.send("idle")
    while case := pipe.recv():
        last_access, record = "", None
        try:
            record = timing.measure(case, gpu_access)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
            pipe.send(("failed", cause))
            if last_access == "exclusive" or re.search("(?i)cuda|cudnn|cublas|memory", cause):
                os._exit(1)  # Its context, its profiler or its plans may be corrupt.
        if record:
            write_record(folder, case, {"about": metadata, **record})
        else:
            timing.free_memory()
        pipe.send("idle")


@dataclass
class _PoolWorker:
    """The pool's view of one worker process."""

    process: Any
    pipe: Connection
    state: str = "host"
    """One of `idle`, `host` (busy without the GPU), `waiting` (for the GPU), and the three ways to
    have the GPU: `starting`, `shared` for a warm-up, and `exclusive` for timing.
    """
    since: float = 0
    requested: str = ""
    case: OperatorCase | None = None
    gib: float = 0
    """The GPU memory that is reserved for its case."""
    started: bool = False


class WorkerPool:
    """A pool that restarts workers which die or hang, and retries a failed case once."""

    def __init__(
        self, folder: Path, metadata: dict[str, Any], processes: int, say: Callable[[str], None]
    ) -> None:
        self._folder, self._metadata, self._say = folder, metadata, say
        usable_gib = _MEMORY_SHARE * metadata["memory_bytes"] / 2**30
        self._size = max(1, min(processes, int(usable_gib / 3 / _CONTEXT_GIB)))
        self._case_budget_gib = usable_gib - self._size * _CONTEXT_GIB
        self._workers: list[_PoolWorker] = []
        self._pending: deque[OperatorCase] = deque()
        self._retried: set[OperatorCase] = set()
        self._start_method = "fork"
        self._failed_starts = self._starts = 0
        self._round_start = 0.0
        self.seconds = {"shared": 0.0, "exclusive": 0.0}
        """How long the GPU has been used in each way."""

    def _spawn(self) -> None:
        context: Any = multiprocessing.get_context(self._start_method)
        pipe, child_pipe = context.Pipe()
        arguments = (child_pipe, self._folder, self._metadata)
        process = context.Process(target=_worker_main, args=arguments, daemon=True)
        process.start()
        child_pipe.close()
        self._workers.append(_PoolWorker(process, pipe, since=time.monotonic()))

    def _retry_or_record(self, worker: _PoolWorker, cause: str) -> None:
        case, worker.case = worker.case, None
        if case and case not in self._retried and not cause.startswith("InputError"):
            retry = case._replace(gib=case.gib * (2 if "OutOfMemory" in cause else 1))
            self._retried.add(retry)
            self._pending.insert(self._size, retry)
        elif case:
            self._say(f"{case.name}: {cause}")
            write_record(
                self._folder, case, {"about": self._metadata, "failure": without_folders(cause)}
            )

    def _kill(self, worker: _PoolWorker, cause: str) -> None:
        worker.process.kill()
        worker.process.join(5)
        self._workers.remove(worker)
        self._retry_or_record(worker, cause)
        if not worker.started:
            self._failed_starts += 1
            # A library that opened the driver while it was imported breaks every fork.
            self._start_method = self._start_method if self._starts else "spawn"
            self._say(f"a process could not start: {cause}")
            if self._failed_starts > _MAX_FAILED_STARTS * self._size:
                raise SeerError(f"PyTorch cannot use the GPU: {cause}")

    def _receive(self, worker: _PoolWorker) -> None:
        try:
            message = worker.pipe.recv()
        except (EOFError, OSError):
            return self._kill(worker, "its process ended")
        if isinstance(message, tuple):
            return self._retry_or_record(worker, message[1])
        worker.since = time.monotonic()
        if message == "idle":
            self._starts += not worker.started
            worker.state, worker.case, worker.gib, worker.started = "idle", None, 0, True
        elif message == "host":
            worker.state = "host"
        else:
            worker.state, worker.requested = "waiting", message

    def _send(self, worker: _PoolWorker, state: str, message: object) -> None:
        worker.state, worker.since = state, time.monotonic()
        with contextlib.suppress(OSError):  # Its death is noticed at the next receive.
            worker.pipe.send(message)

    def _schedule(self) -> None:
        """Grant the GPU to one worker for timing, or else to all whose warm-ups fit in memory."""
        states = {worker.state for worker in self._workers}
        if "exclusive" in states:
            return
        queue = [worker for worker in self._workers if worker.state == "waiting"]
        queue.sort(key=lambda worker: worker.since)
        ready_to_time = [worker for worker in queue if worker.requested == "exclusive"]
        if not states & {"shared", "starting"}:
            if ready_to_time:
                return self._send(ready_to_time[0], "exclusive", True)
            self._round_start = time.monotonic()
        elif ready_to_time and time.monotonic() > self._round_start + _JOIN_WINDOW_S:
            return
        for worker in queue:
            held_gib = sum(other.gib for other in self._workers)
            gib = worker.case.gib if worker.case else 0
            fits = not held_gib or held_gib + gib <= self._case_budget_gib
            if worker.requested != "exclusive" and fits:
                worker.gib = gib
                self._send(worker, worker.requested, True)

    def run(self, cases: Sequence[OperatorCase], deadline: float, at_least: int = 0) -> None:
        """Measure cases until `time.monotonic()` is `deadline` and `at_least` of them have ended.

        Unfinished ones leave no file.
        """
        self._pending.extend(cases)
        last_report = time.monotonic()
        gc.freeze()
        try:
            while remaining := len(self._pending) + sum(bool(item.case) for item in self._workers):
                if (now := time.monotonic()) >= deadline and len(cases) - remaining >= at_least:
                    break
                # Progress is printed from here, since a thread or a tqdm bar would be forked too.
                if now - last_report > _PROGRESS_S:
                    last_report = now
                    self._say(f"{len(cases) - remaining} of {len(cases)} cases")
                while len(self._workers) < min(self._size, len(self._pending)):
                    self._spawn()
                for worker in list(self._workers):
                    if worker.state == "idle" and self._pending:
                        worker.case = self._pending.popleft()
                        self._send(worker, "host", worker.case)
                    elif now - worker.since > _TIMEOUTS_S.get(worker.state, float("inf")):
                        self._kill(worker, "it took too long")
                self._schedule()
                states = {worker.state for worker in self._workers}
                readable = wait([worker.pipe for worker in self._workers], timeout=0.1)
                for state in self.seconds.keys() & states:
                    self.seconds[state] += time.monotonic() - now
                for worker in [worker for worker in self._workers if worker.pipe in readable]:
                    self._receive(worker)
        finally:
            gc.unfreeze()
            for worker in self._workers:
                worker.process.kill()
            for worker in self._workers:
                worker.process.join(1)


def preload(cases: Sequence[OperatorCase]) -> None:
    """Import what every worker needs before they are forked, without opening the driver."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    from seer.core import torch_private

    torch_private.require(
        *(torch_private.FAKE_TENSORS, torch_private.STEP_TRACING),
        *(torch_private.AUTOGRAD_NODES, torch_private.OPERATOR_TIMING),
    )
    libraries = {case.source.partition(":")[0] for case in cases} & {"torchvision", "timm"}
    modules = ("seer.network.operators.timing", *torch_private.COMPILER_MODULES, *sorted(libraries))
    for name in modules:
        with contextlib.suppress(ImportError):  # The cases that need it fail, and say why.
            importlib.import_module(name)
