"""One network in one mode, in a process of its own. The parent says when it is its turn."""

import json
import os
import random
import tempfile
import time
import warnings
from collections.abc import Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import seer.torch
from seer.torch import cuda
from torch_parts.cases import CASES, MODES

DEVICE = "cuda"
_ROUND_S = 0.15
_WARM_STEPS, _SLOW_MS = 4, 500
_PROFILED_STEPS = 3
_CONVOLUTIONS = (
    *("aten::convolution", "aten::convolution_backward"),
    *("_Convolution", "_ConvolutionBackward"),
)


def _busy_ms(events: Iterable[dict[str, Any]]) -> float:
    """Kernels that overlap on several streams count once."""
    total = reached = 0.0
    for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1e3 / _PROFILED_STEPS


def _kernel_times(events: list[dict[str, Any]]) -> tuple[float, float]:
    """Of all kernels, and of those that no other operator than a convolution launched."""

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
    # seer launches outside any operator in inference, and its replays leave no launch in a trace.
    own = [kernel for kernel in kernels if kernel["args"]["correlation"] not in others]
    return _busy_ms(kernels), _busy_ms(own)


def _outside_mib() -> int:
    """Memory in use on the card, less that of this process's allocator."""
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved()) >> 20


class Runner:
    def __init__(self, name: str, mode: str, picks: Path) -> None:
        # No process may find kernels that another has compiled.
        os.environ["CUDA_CACHE_PATH"] = str(picks.with_name(f"cache-{os.getpid()}"))
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = mode == "benchmark"
        self._case = case = CASES[name]
        self._mode, self._picks = mode, picks
        self._placing: dict[str, Any] = {
            "device": DEVICE,
            "dtype": torch.float16 if case.dtype == "fp16" else torch.float32,
        }
        if case.layout == "nhwc":
            self._placing["memory_format"] = torch.channels_last
        self._model = case.network().to(**self._placing).train(case.train)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-6)
        self._input = self._random(case.size)

    def _random(self, size: tuple[int, ...]) -> Tensor:
        return torch.randn(size, device=DEVICE).to(**self._placing)

    def _step(self, x: Tensor) -> None:
        if not self._case.train:
            with torch.no_grad():
                self._model(x)
            return
        self._optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16, enabled=self._case.dtype == "autocast"):
            loss = self._model(x.clone()).float().square().mean()
        loss.backward()
        self._optimizer.step()

    def _timed_ms(self, x: Tensor, steps: int = 1) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self._step(x)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / steps

    def first_step(self) -> float:
        """In seconds, with the time of `optimize`."""
        outside = _outside_mib()
        start = time.perf_counter()
        if settings := MODES[self._mode]:
            warnings.filterwarnings("ignore", "seer: the models are switched off")
            seer.torch.optimize(self._model, **{"picks": self._picks, **settings})
        self._timed_ms(self._input)
        seconds = time.perf_counter() - start
        self._first_peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        if self._timed_ms(self._input) < _SLOW_MS:
            self._timed_ms(self._input, _WARM_STEPS)
        self._outside = _outside_mib() - outside
        # All modes get the same two cores, one for the backward's thread: cores differ in speed.
        cores = sorted(os.sched_getaffinity(0))[::-2][:2]
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), cores)
        self._steps = max(1, round(_ROUND_S * 1e3 / self._timed_ms(self._input)))
        return seconds

    def round(self) -> float:
        """Milliseconds from one step's end to the next one's, in a loop that never waits."""
        self._step(self._input)
        start = cuda.event()
        for _ in range(self._steps):
            self._step(self._input)
        (end := cuda.event()).synchronize()
        return float(start.elapsed_time(end)) / self._steps

    def new_size(self, number: int) -> float:
        sizes = [(h, w) for h in range(160, 481) for w in range(160, 481) if (h, w) != (224, 224)]
        random.Random(0).shuffle(sizes)
        self._input = self._random((*self._case.size[:2], *sizes[number]))
        return self._timed_ms(self._input)

    def facts(self) -> dict[str, Any]:
        peak = torch.cuda.max_memory_allocated()
        with torch.profiler.profile() as profile:
            self._timed_ms(self._input, _PROFILED_STEPS)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            profile.export_chrome_trace(str(path))
            kernel_ms, conv_ms = _kernel_times(json.loads(path.read_bytes())["traceEvents"])
        summary = seer.torch.summary(self._model)
        return {
            "kernel_ms": round(kernel_ms, 2),
            "conv_ms": round(conv_ms, 2),
            "peak_mib": peak >> 20,
            "first_peak_mib": self._first_peak >> 20,
            "outside_mib": self._outside,
            "layers_taken": len({row.layer for row in summary.rows if row.candidate != "pytorch"}),
            "hits": summary.hits,
            "misses": summary.misses,
            "summary": str(summary),
        }


def serve(pipe: Connection, name: str, mode: str, picks: Path) -> None:
    warnings.filterwarnings("ignore", module="torch.profiler")
    runner = Runner(name, mode, picks)
    pipe.send(None)
    while request := pipe.recv():
        method, *arguments = request
        pipe.send(getattr(runner, method)(*arguments))
