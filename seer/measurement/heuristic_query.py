"""Query cuDNN's heuristics for many problems without launching anything, for `seer survey`.

A query costs a few milliseconds of one core, whereas timing a problem costs the GPU about fifty.
"""

import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from ctypes import c_void_p
from pathlib import Path
from typing import Any

from seer.core.candidates import ALGORITHMS, Engine, parse_engine, with_split_k
from seer.core.errors import SeerError
from seer.core.heuristic_result import HeuristicResult
from seer.core.problem import Conv, as_cudnn_runs_it, with_resolved_dtype
from seer.core.version import __version__
from seer.cuda import cudnn
from seer.cuda.cudnn import CudnnError
from seer.cuda.engines import RUNTIME_COMPILATION, OperationGraph, exclusion_reason
from seer.cuda.gpus import GpuInfo, gpu_provenance
from seer.cuda.legacy_api import LegacyProblem
from seer.measurement.locks import acquire_gpu, select_gpus
from seer.measurement.pools import exit_with_parent

TOP_CONFIGS = 4
"""Beyond this many entries of the heuristic's list, only the first of each engine is kept."""
PROBED_ONE_IN = 8
"""Only one problem in this many has every engine variant tested for support.

That costs five times as much as the rest of the query, and its result follows few rules.
"""
PROCESSES = min(8, os.cpu_count() or 1)

_CHUNK = 8 * PROBED_ONE_IN

Variants = Mapping[str, Sequence[str]]
"""The names of engine variants, by the pass that cuDNN runs."""


class NoHandleError(SeerError):
    """cuDNN could not create a handle.

    A CudnnError would be mistaken for an unsupported problem.
    """


@functools.cache
def _handle() -> c_void_p:
    cudnn.preload_dependencies()
    try:
        return cudnn.library().new_handle(0)
    except CudnnError as error:
        raise NoHandleError(f"cuDNN could not start on the GPU ({error})") from None


@functools.cache
def _example_engine(variant: str) -> Engine:
    """Return an engine config of a variant, with a split-K factor of 2 if it has that knob."""
    return parse_engine(with_split_k(variant, 2, 1))


def _workspaces(conv: Conv) -> dict[int, int]:
    sizes = {}
    with suppress(CudnnError):
        problem = LegacyProblem(conv)
        for algo in range(len(ALGORITHMS[conv.pass_])):
            with suppress(CudnnError):
                sizes[algo] = problem.workspace_bytes(_handle(), algo)
    return sizes


def _runnable(graph: OperationGraph, dtype: str, variants: Sequence[str]) -> Iterator[str]:
    """Yield the variants that support the problem. Runtime-compiled ones are not built."""
    unsupported = set()
    for variant in variants:
        engine = _example_engine(variant)
        if engine.number in unsupported:
            continue
        try:
            graph.engine(engine.number)
        except CudnnError:
            unsupported.add(engine.number)
            continue
        with suppress(CudnnError):
            config = graph.configure(engine)
            if exclusion_reason(config.notes, dtype):
                unsupported.add(engine.number)
                continue
            if RUNTIME_COMPILATION not in config.notes:
                graph.plan(config)
            yield variant


def query_problem(layer: Conv, variants: Variants | None) -> HeuristicResult:
    """Query cuDNN about one problem and, if `variants` is given, test which of them support it."""
    conv = as_cudnn_runs_it(layer)
    try:
        graph = OperationGraph(conv, _handle())
    except CudnnError:
        return HeuristicResult(layer, _workspaces(conv), [], None)
    listed: list[str] = []
    seen = set()
    for config in graph.heuristic_configs():
        if len(listed) < TOP_CONFIGS or config.engine.number not in seen:
            listed.append(str(config.engine))
        seen.add(config.engine.number)
    runnable = (
        list(_runnable(graph, conv.dtype, variants.get(conv.pass_, ()))) if variants else None
    )
    return HeuristicResult(layer, _workspaces(conv), listed, runnable)


def _query_chunk(
    convs: Sequence[Conv], variants: Variants, deadline: float
) -> list[HeuristicResult]:
    return [
        query_problem(conv, None if i % PROBED_ONE_IN else variants)
        for i, conv in enumerate(convs)
        if time.time() < deadline
    ]


def _init_process(device: int) -> None:
    """Make a GPU the first that CUDA shows to this new process, which is where cuDNN starts."""
    exit_with_parent()
    if device:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = listed.split(",")[device] if listed else str(device)


def survey(
    convs: Sequence[Conv],
    variants: Variants,
    gpus: Sequence[GpuInfo],
    processes: int,
    budget_s: float,
    warn: Callable[[str], None],
) -> list[HeuristicResult]:
    """Query the first free GPU about as many problems as the budget allows, in their order."""
    results: list[HeuristicResult] = []

    def query_remaining(processes: int) -> None:
        query_chunk = functools.partial(_query_chunk, variants=variants, deadline=deadline)
        chunks = [convs[i : i + _CHUNK] for i in range(len(results), len(convs), _CHUNK)]
        # A forked process cannot use the CUDA driver that its parent has opened.
        spawn = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(processes, spawn, _init_process, (gpu.ordinal,))
        try:
            for chunk, chunk_results in zip(chunks, pool.map(query_chunk, chunks), strict=True):
                results.extend(chunk_results)
                if len(chunk_results) < len(chunk):
                    break
        except BrokenProcessPool:
            warn(f"cuDNN crashed, so the survey ends after {len(results)} problems")
        finally:
            pool.shutdown(cancel_futures=True)

    with acquire_gpu(gpus, warn) as gpu:
        deadline = time.time() + budget_s
        try:
            query_remaining(processes)
        except NoHandleError as error:
            if processes == 1:
                raise
            # Each needs a context, which a full GPU or the exclusive compute mode may refuse.
            warn(f"{error} in each of {processes} processes; going on with one")
            query_remaining(1)
    return results


def write_survey(
    problems: Sequence[Conv],
    variants: Variants,
    out: Path,
    device: int,
    processes: int,
    budget_s: float,
    warn: Callable[[str], None],
) -> tuple[int, int]:
    """Query cuDNN about the problems, and write the results to `out/answers.parquet`.

    Return the number of results, and the number of distinct problems.
    """
    from seer.measurement.tables.heuristic_results import (
        refuse_earlier_survey,
        write_heuristic_results,
    )

    refuse_earlier_survey(out)
    gpus = select_gpus(device)
    gpu = gpus[0]
    convs = list(dict.fromkeys(with_resolved_dtype(conv, gpu.has_tf32) for conv in problems))
    if lacking := sorted({conv.dtype for conv in convs if not gpu.supports(conv.dtype)}):
        warn(f"leaving out the problems in {' and '.join(lacking)}, which this GPU lacks")
    metadata = provenance(gpu, variants)
    out.mkdir(parents=True, exist_ok=True)
    supported = [conv for conv in convs if gpu.supports(conv.dtype)]
    results = survey(supported, variants, gpus, processes, budget_s, warn)
    write_heuristic_results(out, results, metadata)
    return len(results), len(convs)


def provenance(gpu: GpuInfo, variants: Variants) -> dict[str, Any]:
    """Return the metadata for a table of results, after checking that cuDNN supports the GPU."""
    cudnn.check_supports(gpu)
    return {
        **gpu_provenance(gpu),
        "cudnn_version": cudnn.library().version,
        "seer_version": __version__,
        "variants": variants,
    }
