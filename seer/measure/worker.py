"""The process that touches the GPU: `python -m seer.measure.worker JOB`.

It is expendable. A fault, a hang or a crash ends it, and the supervisor starts another.
"""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from seer.errors import InputError, SeerError
from seer.gpu import cudnn
from seer.gpu.cards import described, find_card
from seer.gpu.cupti import CuptiTracer
from seer.gpu.device import Device, DeviceFaultError
from seer.gpu.sensors import INTERVAL_S, Sensors
from seer.gpu.tracers import EventTracer, RangeTracer, Tracer
from seer.measure.heartbeat import Heartbeat, Phase
from seer.measure.job import IN_PROCESS, Fault, Job, Task
from seer.measure.journal import Entry, Journal
from seer.measure.locks import locked
from seer.measure.planning import CompileBudget, Planned, Planner, refused
from seer.measure.summary import summarize
from seer.measure.timing import Bench
from seer.problem import as_cudnn_runs_it, tensor_bytes
from seer.records import Flag, Health, Measurement, Status
from seer.units import format_bytes
from seer.version import __version__

REMEASURE_SHARE = 0.2
"""Of the running time. Past it, a disturbance is taken to be lasting, and rows are only flagged."""


class NoTracerError(SeerError):
    pass


def open_tracer(device: Device, profiler: str) -> Tracer:
    if profiler != "cupti":
        return EventTracer(device) if profiler == "events" else RangeTracer(device)
    try:
        return CuptiTracer(device)
    except SeerError as error:
        raise NoTracerError(str(error)) from error


def provenance(device: Device, sensors: Sensors, cudnn_version: str | None) -> dict[str, Any]:
    card, cuda = device.card, device.runtime.runtimeGetVersion()
    return {
        **described(card),
        **card.occupancy_limits,
        "driver_version": sensors.driver_version,
        "cuda_version": f"{cuda // 1000}.{cuda % 1000 // 10}",
        "cudnn_version": cudnn_version,
        "seer_version": __version__,
    }


class Worker:
    def __init__(self, job: Job, journal: Journal, heartbeat: Heartbeat) -> None:
        self._job = job
        self._journal = journal
        self._heartbeat = heartbeat
        card = find_card(job.limits.device)
        cudnn.check_supports(card)
        cudnn.preload_companions()
        self._sensors = Sensors(card.uuid)
        self._device = Device(card)
        self._tracer = open_tracer(self._device, job.method.profiler)
        running = partial(heartbeat.beat, Phase.RUNNING)
        self._bench = Bench(self._device, self._tracer, job.method, running)
        self._room = self._device.room()
        self._sensors.start()
        machine = provenance(self._device, self._sensors, cudnn.library().version)
        journal.claim({**machine, "method": asdict(job.method)})
        self._faults: dict[str, dict[str, Fault]] = defaultdict(dict)
        for fault in job.faults:
            self._faults[fault.task][fault.candidate] = fault
        self._thread = threading.local()
        self._compiling = CompileBudget(job.limits.compile_share)
        self._start = time.monotonic()
        self._remeasuring_s = 0.0

    def run(self) -> None:
        job = self._job
        suffix = ".jsonl" if job.method.profiler in IN_PROCESS else ".pending"
        with self._journal.path(job.segment, suffix).open("a") as segment:
            start = time.monotonic()
            for task, planned in zip(job.tasks, self._plans(), strict=True):
                health, rows = self._measure(task, planned)
                now = time.monotonic()
                segment.write(Entry(task.key, round(now - start, 4), health, rows).to_line())
                segment.flush()
                start = now
                self._heartbeat.task += 1
                self._heartbeat.measurements += sum(bool(row.repeats or row.marks) for row in rows)
                if job.deadline is not None and time.time() > job.deadline:
                    break

    def _plan(self, task: Task, announce: Callable[[str], None]) -> list[Planned]:
        if not hasattr(self._thread, "handle"):
            self._device.use()
            self._thread.handle = cudnn.library().new_handle(self._device.stream.ptr)
        if not self._device.card.has(task.conv.dtype):
            return refused(task, Status.UNSUPPORTED, f"this card has no {task.conv.dtype.upper()}")
        if (needed := tensor_bytes(task.conv)) > self._room:
            sizes = f"{format_bytes(needed)}, and the card has room for {format_bytes(self._room)}"
            return refused(task, Status.NO_MEMORY, f"the tensors need {sizes}")
        faults = self._faults.get(task.key, {})
        method, handle = self._job.method, self._thread.handle
        return Planner(task, method, handle, self._compiling, faults, announce).plan()

    def _plans(self) -> Iterator[list[Planned]]:
        """Each task's plans. Threads query, load and compile while earlier tasks are timed."""
        tasks, threads = self._job.tasks, self._job.limits.threads
        pool = ThreadPoolExecutor(max(threads, 1))
        ahead: deque[Future[list[Planned]]] = deque()
        planning = partial(self._heartbeat.beat, Phase.PLANNING)
        try:
            for position, task in enumerate(tasks):
                planning()
                if position < self._job.careful or not threads:
                    planned = self._plan(task, planning)
                else:
                    end = position + self._job.limits.tasks_ahead
                    for later in tasks[position + len(ahead) : end]:
                        ahead.append(pool.submit(self._plan, later, lambda _: None))
                    planned = ahead.popleft().result()
                yield planned
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _measure(self, task: Task, planned: list[Planned]) -> tuple[Health, list[Measurement]]:
        """Measure a task, and once more if the card was disturbed."""
        health, flags, rows = self._attempt(task, planned)
        start = time.monotonic()
        affordable = self._remeasuring_s <= REMEASURE_SHARE * (start - self._start)
        if flags and affordable and not self._job.method.counts:
            time.sleep(2 * INTERVAL_S)
            health, flags, rows = self._attempt(task, planned)
            self._remeasuring_s += time.monotonic() - start
        for row in rows:
            if row.repeats or row.marks:
                row.flags = [*row.flags, *flags]
        return health, rows

    def _attempt(
        self, task: Task, planned: list[Planned]
    ) -> tuple[Health, list[Flag], list[Measurement]]:
        fresh = [Planned(replace(measurement), bind) for measurement, bind in planned]
        start = time.monotonic()
        self._bench.run(as_cudnn_runs_it(task.conv), fresh)
        health, flags = self._sensors.since(start)
        rows = [measurement for measurement, _ in fresh]
        if (trace := self._tracer.collect()) is not None:
            for row in rows:
                summarize(row, trace, timed=True)
        return health, flags, rows


def _end_with_supervisor(journal: Journal) -> None:
    """The supervisor holds this lock, so getting it means that the supervisor is gone."""
    with locked(journal.lock, lambda: None):
        os._exit(1)


def serve(job: Job, new_worker: Callable[[Job, Journal, Heartbeat], Any]) -> None:
    """Run a worker, and leave word of how it ended."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    journal = Journal(Path(job.journal))
    threading.Thread(target=_end_with_supervisor, args=(journal,), daemon=True).start()
    heartbeat = Heartbeat(journal.heartbeat)
    heartbeat.beat(Phase.STARTING)
    worker = None
    try:
        worker = new_worker(job, journal, heartbeat)
        # Measuring makes many short-lived objects and next to no cycles.
        gc.freeze()
        gc.set_threshold(100_000)
        worker.run()
    except DeviceFaultError as error:
        heartbeat.beat(Phase.FAULT if worker else Phase.ERROR, heartbeat.candidate, str(error))
    except NoTracerError as error:
        heartbeat.beat(Phase.NO_TRACER, message=str(error))
    except InputError as error:
        heartbeat.beat(Phase.BAD_INPUT, message=str(error))
    except Exception as error:
        traceback.print_exc()
        kind = "" if isinstance(error, SeerError) else f"{type(error).__name__}: "
        heartbeat.beat(Phase.ERROR, message=f"{kind}{error}")
    else:
        heartbeat.beat(Phase.FINISHED)
    if job.method.profiler in IN_PROCESS:
        # CUPTI's handlers would call into an interpreter that is shutting down. An external
        # profiler, on the other hand, needs an ordinary exit to write its trace.
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    serve(Job.load(Path(sys.argv[1])), Worker)
