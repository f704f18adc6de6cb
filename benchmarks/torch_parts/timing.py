"""Wall time and device time of a step."""

import json
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from seer.torch import extension

Step = Callable[[], object]

START_UP_STEPS = 4
"""Start-up lasts this many steps, since seer plans layouts and times engines once sizes recur."""

_CORES = sorted(os.sched_getaffinity(0))
_CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")


def build_extension() -> None:
    """Wait for seer's C++ extension, which is built once on a machine, and print its time."""
    if not extension.path().is_file():
        start, build = time.perf_counter(), extension.Build()
        while not build.has_ended():
            time.sleep(0.1)
        if not extension.path().is_file():
            sys.exit(f"seer's extension could not be built: see {build.log}")
        print(f"built seer's extension in {time.perf_counter() - start:.1f} s", file=sys.stderr)


def synchronized_ms(step: Step, count: int = 1) -> float:
    """Return the mean wall time of a step, from an idle GPU to an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / count


def steady_ms(step: Step, count: int) -> float:
    """Return the mean time from one step's end to the next one's, in a loop that never waits."""
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def _run_on(cores: Iterable[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def pin_threads() -> None:
    """Cores differ in speed, so every process gets the same two: backward has its own thread."""
    _run_on(_CORES[::-2][:2])


def unpin_threads() -> None:
    _run_on(_CORES)


def _busy_ms(events: Iterable[dict[str, Any]]) -> float:
    """Kernels that overlap on several streams count once."""
    total = reached = 0.0
    for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1e3


def profiled(step: Step, count: int) -> torch.profiler.profile:
    warnings.filterwarnings("ignore", module="torch.profiler")
    profile = torch.profiler.profile()
    with profile:
        synchronized_ms(step, count)
    return profile


def device_ms(step: Step, count: int) -> tuple[float, float]:
    """Return a step's time in all kernels, and in those that convolutions launched."""
    return device_ms_in(profiled(step, count), count)


def device_ms_in(profile: torch.profiler.profile, count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))
        events = json.loads(path.read_bytes())["traceEvents"]

    def of(*kinds: str) -> list[dict[str, Any]]:
        return [event for event in events if event.get("cat") in kinds]

    kernels = of("kernel", "gpu_memset", "gpu_memcpy")
    others, outer_end, own_end = set(), 0.0, 0.0
    for event in sorted(of("cpu_op", "cuda_runtime", "cuda_driver"), key=lambda item: item["ts"]):
        if event["cat"] == "cpu_op":
            outer_end = max(outer_end, event["ts"] + event["dur"])
            if event["name"] in _CONVOLUTIONS:
                own_end = max(own_end, event["ts"] + event["dur"])
        elif own_end <= event["ts"] <= outer_end:
            others.add(event["args"]["correlation"])
    # seer's replays leave no launch in a trace, so the others are ruled out instead.
    own = [kernel for kernel in kernels if kernel["args"]["correlation"] not in others]
    return _busy_ms(kernels) / count, _busy_ms(own) / count


def convolution_sizes(step: Step) -> list[tuple[tuple[int, ...], ...]]:
    """Return the input's and the weight's size for each forward convolution of a step."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        synchronized_ms(step)
    events = [event for event in profile.events() or () if event.name == "aten::_convolution"]
    return [tuple(map(tuple, event.input_shapes[:2])) for event in events]
