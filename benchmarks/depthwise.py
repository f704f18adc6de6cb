"""Time seer's depthwise kernels at many settings, beside PyTorch's channels-last call.

For each problem it prints PyTorch's time, the roofline's, the predicted one and that of the default
settings, all in microseconds, and the largest error over the result's largest value. A second line
has the settings, fastest first, each at its best limit on the blocks: `4x2x8r:55@4096` is 4
channels, a tile of 2 by 8, and rolled (`u` is unrolled), in 128 threads unless `/256` follows.
The roofline is that of the memory and of the float32 units. `--out` gets every timing.

example:
  python benchmarks/depthwise.py --seconds 45 --out depthwise.csv
"""

import argparse
import csv
import io
import math
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from seer.core.io.files import write_text
from seer.core.problem import PASSES, Conv, as_cudnn_runs_it, describe, from_sizes, tensor_bytes
from seer.cuda import nvrtc
from seer.cuda.tensors import OPERANDS, packed_strides
from seer.plans.builder import PlanBuilder, PlanConstraints
from seer.plans.direct_plans import DirectPlan, source_of
from seer.prediction import registry
from seer.prediction.rewrites import direct_us
from seer.rewrites import direct
from seer.rewrites.direct import Settings
from seer.torch import cuda, native
from seer.torch.calls import DTYPES, parameters_of, tensor_layouts
from seer.torch.gpus import GpuContext, open_gpu

LAYERS = (
    (40, 128, (52, 52), 7, 1, 1, "bf16"),
    (2, 48, (64, 64, 64), 3, 1, 1, "bf16"),
    (64, 160, (52, 52), 5, 2, 1, "bf16"),
    (64, 112, (88, 88), 3, 2, 1, "fp16"),
    (96, 448, (18, 18), 5, 1, 1, "bf16"),
    (40, 96, (52, 52), 7, 2, 2, "bf16"),
    (2, 48, (72, 72, 72), 3, 2, 1, "bf16"),
    (16, 384, (2000,), 31, 1, 1, "bf16"),
    (64, 96, (44, 44), 3, 1, 1, "bf16"),
    (32, 96, (104, 104), 1, 2, 1, "bf16"),
    (32, 320, (20, 20), 7, 1, 1, "tf32"),
    (32, 256, (3000,), 7, 1, 1, "fp16"),
)
"""The batch, channels, size, filter size, stride, multiplier and dtype. None is a workload's."""

TILES = "8x2x4u 8x1x4u 4x2x4u 4x2x8u 4x1x8u 4x2x8r 4x4x4r 4x2x4r 2x4x8r"
WGRAD_TILES = "8x1x4u 4x2x4u 4x1x4u 4x1x8u 2x1x8u 2x2x8u 2x1x4u 4x1x8r 8x1x4r 2x1x8r"
BLOCKS, WGRAD_BLOCKS = (768, 1536, 4096, 65535), (256, 384, 512, 768, 1536)
MAX_VALUES, MAX_UNROLLED_PRODUCTS, CALLS = 190, 1700, 8


def problems() -> Iterator[Conv]:
    for n, c, size, r, stride, multiplier, dtype in LAYERS:
        fields = {"n": n, "c": c, "k": multiplier * c, "groups": c, "stride": stride, "pad": r // 2}
        for pass_ in PASSES:
            conv = from_sizes(
                size, [r] * len(size), **fields, dtype=dtype, layout="nhwc", pass_=pass_
            )
            yield as_cudnn_runs_it(conv)


def settings_for(conv: Conv) -> list[Settings]:
    """Return the default settings, and the others whose code is neither too large nor the same."""
    default, is_wgrad = direct.default_settings(conv), conv.pass_ == "wgrad"
    found, (height, width) = {direct.schedule(conv).macros: default}, conv.filter_size[-2:]
    for name in (WGRAD_TILES if is_wgrad else TILES).split():
        channels, rows, columns = map(int, name[:-1].split("x"))
        is_unrolled = name[-1] == "u" or height == 1
        threads = 256 if is_wgrad and not is_unrolled else 128
        item = Settings(channels, rows if height > 1 else 1, columns, is_unrolled, threads, 1)
        products = math.prod(item[:3]) * height * width * is_unrolled
        if direct.values_held(conv, item) <= MAX_VALUES and products <= MAX_UNROLLED_PRODUCTS:
            found.setdefault(direct.schedule(conv, item).macros, item)
    return list(found.values())


def time_us(call: Callable[[], object]) -> float:
    """Return the best of two rounds of calls that run back to back. A slow call is made once."""
    times: list[float] = []
    for calls in (1, CALLS, CALLS):
        cuda.block_stream(200 + 150 * calls)
        start = cuda.record_event()
        for _ in range(calls):
            call()
        (end := cuda.record_event()).synchronize()
        times.append(1000 * start.elapsed_time(end) / calls)
        if times[0] > 10_000:
            break
    return min(times[1:] or times)


def operands(conv: Conv) -> tuple[dict[str, Tensor], Tensor]:
    """Return random tensors, and the result of PyTorch's own kernels in float32."""
    layouts = tensor_layouts(conv).items()
    tensors = {name: cuda.empty(*at, DTYPES[conv.dtype]).normal_() for name, at in layouts}
    wide = {
        name: cuda.empty(at.sizes, packed_strides(at.sizes, "nchw"), torch.float32)
        for name, at in layouts
    }
    x, w, y = (wide[name].copy_(tensors[name]) for name in "xwy")
    if conv.pass_ == "fwd":
        return tensors, native.forward(x, w, parameters_of(conv), use_cudnn=False)
    torch.backends.cudnn.enabled = False
    expected = native.run(conv, x, w, y)
    torch.backends.cudnn.enabled = True
    return tensors, expected


class Timing(NamedTuple):
    time_us: float
    error: float
    settings: Settings

    def __str__(self) -> str:
        channels, rows, columns, is_unrolled, threads, blocks = self.settings
        name = f"{channels}x{rows}x{columns}{'ru'[is_unrolled]}" + f"/{threads}" * (threads != 128)
        return f"{name}:{self.time_us:.0f}@{blocks}"


def timings(
    conv: Conv, settings: Settings, tensors: dict[str, Tensor], expected: Tensor, gpu: GpuContext
) -> Iterator[Timing]:
    """Yield the timings of one compiled kernel, for each limit on the blocks."""
    result, limits = (
        tensors[OPERANDS[conv.pass_][2]],
        WGRAD_BLOCKS if conv.pass_ == "wgrad" else BLOCKS,
    )
    for blocks in sorted({*limits, direct.default_settings(conv).blocks}):
        schedule = direct.schedule(conv, settings := settings._replace(blocks=blocks))
        plan = DirectPlan(schedule, gpu.handle.gpu, gpu.handle.library.cuda_major)
        workspace = cuda.empty((schedule.workspace_bytes,), (1,), torch.uint8)
        x, w, y, spare = (item.data_ptr() for item in (*tensors.values(), workspace))
        result.fill_(math.nan)
        measured_us = time_us(partial(plan.run, x, w, y, spare, cuda.current_stream(0)))
        error = ((result - expected).abs_().max() / expected.abs().max()).nan_to_num(math.inf)
        yield Timing(measured_us, error.item(), settings)


def report(conv: Conv, gpu: GpuContext, wait: Callable[[], object]) -> list[dict[str, object]]:
    """Print a problem's two lines, and return its rows. `wait` returns once it is compiled."""
    (tensors, expected), pytorch_us = operands(conv), math.nan
    if not PlanBuilder(gpu.handle, conv, PlanConstraints()).may_overrun:
        native.run(conv, **tensors)
        pytorch_us = time_us(partial(native.run, conv, **tensors))
    wait()
    groups = [list(timings(conv, item, tensors, expected, gpu)) for item in settings_for(conv)]
    default = next(item for item in groups[0] if item.settings == direct.default_settings(conv))
    roofline_us = math.nan
    if spec := registry.find_spec(gpu.handle.gpu.name):
        roofline_us = max(
            tensor_bytes(conv) / spec.bytes_per_us, conv.flops / spec.flops_per_us()["fp32"]
        )
    predicted_us = direct_us(conv, gpu.model.peak_rates) if gpu.model else math.nan
    times = {"pytorch": pytorch_us, "roofline": roofline_us, "predicted": predicted_us}
    print(
        re.sub(r" (pad|groups) \w+,|filter | nhwc", "", describe(conv)),
        *(f"{name} {us:.0f}" for name, us in times.items()),
        f"default {default} error {max(item.error for group in groups for item in group):.0e}",
    )
    print(" ", *sorted(map(min, groups)), flush=True)
    shared = {"problem": describe(conv), **{f"{name}_us": us for name, us in times.items()}}
    return [
        {**shared, **item.settings._asdict(), "time_us": item.time_us, "error": item.error}
        for group in groups
        for item in group
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=120, help="start no problem after this")
    parser.add_argument("--out", type=Path, help="a CSV file for every timing")
    args = parser.parse_args(arguments)
    deadline, rows = time.monotonic() + args.seconds, []
    # The compilers are forked before CUDA starts, and hand their code over through the disk cache.
    workers = max(1, min(16, len(os.sched_getaffinity(0))) - 1)
    with multiprocessing.get_context("fork").Pool(workers) as pool, cuda.on_device(0):
        gpu, jobs = open_gpu(0, True), {}
        target = gpu.handle.gpu.capability, gpu.handle.library.cuda_major
        for conv in problems():
            sources = [source_of(direct.schedule(conv, item)) for item in settings_for(conv)]
            jobs[conv] = pool.starmap_async(
                nvrtc.cached_cubin, [(it, *target) for it in sources], 1
            )
        for conv, job in jobs.items():
            if time.monotonic() < deadline:
                rows += report(conv, gpu, partial(job.wait, 30))
                if args.out:
                    csv.writer(text := io.StringIO()).writerows([rows[0], *map(dict.values, rows)])
                    write_text(args.out, text.getvalue())


if __name__ == "__main__":
    main()
