"""Measure a list of cases on the first visible GPU, as `seer operators measure` does."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from seer.core.errors import require
from seer.core.version import __version__
from seer.cuda import gpus
from seer.measurement.locks import acquire_gpu
from seer.measurement.pools import exit_with_parent
from seer.network.operators.cases import OperatorCase
from seer.network.operators.worker_pool import SUFFIX, WorkerPool, preload

_MAX_DEFAULT_PROCESSES = 14


def measure_cases(
    cases: Sequence[OperatorCase],
    folder: Path,
    processes: int | None,
    budget_s: float,
    say: Callable[[str], None],
    at_least: int = 0,
) -> None:
    """Write a file into `folder` for each case that has none yet, until the budget is spent.

    It goes on past the budget until `at_least` have one.
    Without `processes`, there is one for each core but one.
    """
    gpus.require_linux()
    start = time.monotonic()
    pending = [case for case in cases if not (folder / f"{case.name}{SUFFIX}").exists()]
    # A process that has opened the driver cannot fork workers.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), exit_with_parent) as pool:
        future = pool.submit(gpus.find_gpu, 0)
        require("torch", "torch")
        preload(pending)
        gpu = future.result()
    folder.mkdir(parents=True, exist_ok=True)
    metadata = {**gpus.gpu_provenance(gpu), "profiler": "pytorch", "seer_version": __version__}
    processes = processes or max(1, min(_MAX_DEFAULT_PROCESSES, (os.cpu_count() or 1) - 1))
    workers = WorkerPool(folder, metadata, processes, say)
    remaining_s = budget_s - (time.monotonic() - start)
    with acquire_gpu([gpu], say):
        deadline = time.monotonic() + remaining_s  # Waiting for the GPU is not in the budget.
        supported = [case for case in pending if gpu.supports(case.dtype)]
        workers.run(supported, deadline, at_least - (len(cases) - len(pending)))
    done = sum((folder / f"{case.name}{SUFFIX}").exists() for case in cases)
    say(
        f"{folder}: {done} of {len(cases)} cases; the GPU warmed up for "
        f"{workers.seconds['shared']:.0f} s and timed for {workers.seconds['exclusive']:.0f} s"
    )
