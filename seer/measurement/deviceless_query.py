"""Query cuDNN's heuristic for an architecture whose GPU is not there: `seer survey --architecture`.

cuDNN then omits a few engines, such as those that it compiles at run time.
"""

import functools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import islice
from pathlib import Path

from seer.core.errors import SeerError
from seer.core.heuristic_result import HeuristicResult
from seer.core.problem import Conv, as_cudnn_runs_it, with_resolved_dtype
from seer.core.version import __version__
from seer.cuda import cudnn, loader
from seer.cuda.cudnn import CudnnError
from seer.cuda.deviceless import ARCHITECTURES, DevicelessGraph, describe_device
from seer.cuda.engines import EngineConfig
from seer.measurement.pools import exit_with_parent

LISTED = 12
"""The number of entries of the heuristic's list that are read."""

_CHUNK = 256

Capability = tuple[int, ...]
_Notes = dict[str, tuple[str, ...]]


def buildable(graph: DevicelessGraph) -> Iterator[tuple[EngineConfig, int]]:
    """Yield the head of the heuristic's list, as far as its plans build, with their workspaces."""
    for config in islice(graph.heuristic_configs(), LISTED):
        with suppress(CudnnError):
            yield config, graph.plan(config).workspace_bytes


def _query_chunk(
    capability: Capability, layers: Sequence[Conv]
) -> tuple[list[HeuristicResult], _Notes]:
    """Return the layers' results, and cuDNN's notes on each `PASS ENGINE` that it listed."""
    cudnn.preload_dependencies()
    try:
        device = describe_device(ARCHITECTURES[capability])
    except CudnnError as error:
        version = cudnn.library().version
        raise SeerError(f"cuDNN {version} cannot work without a GPU ({error})") from None
    results, notes = [], _Notes()
    for layer in layers:
        conv, listed = as_cudnn_runs_it(layer), []
        with suppress(CudnnError):
            listed = list(buildable(DevicelessGraph(conv, device)))
        notes |= {f"{conv.pass_} eng{config.engine.number}": config.notes for config, _ in listed}
        names, sizes = [str(config.engine) for config, _ in listed], [size for _, size in listed]
        results.append(HeuristicResult(layer, {}, names, None, sizes))
    return results, notes


def write_survey(
    problems: Sequence[Conv],
    capability: Capability,
    out: Path,
    processes: int,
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
    library, has_tf32 = cudnn.library(), capability >= (8, 0)
    if not loader.wheel_library(f"libcublasLt.so.{library.cuda_major}"):
        raise SeerError("cuDNN needs cuBLASLt: install the nvidia-cublas wheel of its CUDA")
    distinct = list(dict.fromkeys(with_resolved_dtype(conv, has_tf32) for conv in problems))
    convs = [conv for conv in distinct if has_tf32 or conv.dtype in ("fp32", "fp16")]
    if len(convs) < len(distinct):
        warn("leaving out the problems in bf16 and tf32, which this architecture lacks")
    chunks = [convs[i : i + _CHUNK] for i in range(0, len(convs), _CHUNK)]
    name = "compute capability {}.{}".format(*capability)
    # Some versions crash on some architectures, which must not take this process along.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), exit_with_parent)
    try:
        answers = list(pool.map(functools.partial(_query_chunk, capability), chunks))
    except BrokenProcessPool:
        raise SeerError(f"cuDNN {library.version} crashes on {name} without a GPU") from None
    finally:
        pool.shutdown(cancel_futures=True)
    properties = ARCHITECTURES[capability]
    provenance = {
        **{"gpu": name, "device_name": name, "capability": list(capability)},
        "sm_count": properties["multiProcessorCount"],
        "l2_bytes": properties["l2CacheSize"],
        "memory_bytes": properties["totalGlobalMem"],
        "cudnn_version": library.version,
        "seer_version": __version__,
        "notes": {engine: notes for _, chunk in answers for engine, notes in chunk.items()},
    }
    write_heuristic_results(out, [item for chunk, _ in answers for item in chunk], provenance)
    return len(convs), len(distinct)
