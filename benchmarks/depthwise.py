"""Time seer's depthwise kernels beside PyTorch's channels-last call and the roofline.

The kernels have their default settings, which kernels/depthwise.yaml tunes on other problems. It
prints CSV, with times in microseconds, and the largest error over the result's largest value. The
roofline is that of the memory and of the float32 units.

example:
  python benchmarks/depthwise.py
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from seer.core.io.output import write_rows
from seer.core.problem import PASSES, Conv, as_cudnn_runs_it, describe, from_sizes, tensor_bytes
from seer.cuda import nvrtc
from seer.cuda.tensors import OPERANDS, packed_strides
from seer.plans.builder import PlanBuilder, PlanConstraints
from seer.plans.direct_plans import DirectPlan, source_of
from seer.prediction import registry
from seer.prediction.rewrites import direct_us
from seer.rewrites import direct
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

COLUMNS = ("problem", "seer_us", "pytorch_us", "roofline_us", "predicted_us", "error")
CALLS = 8


def problems() -> Iterator[Conv]:
    for n, c, size, r, stride, multiplier, dtype in LAYERS:
        fields = {"n": n, "c": c, "k": multiplier * c, "groups": c, "stride": stride, "pad": r // 2}
        for pass_ in PASSES:
            conv = from_sizes(
                size, [r] * len(size), **fields, dtype=dtype, layout="nhwc", pass_=pass_
            )
            yield as_cudnn_runs_it(conv)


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


def row(conv: Conv, gpu: GpuContext) -> tuple[object, ...]:
    (tensors, expected), pytorch_us = operands(conv), math.nan
    if not PlanBuilder(gpu.handle, conv, PlanConstraints()).may_overrun:
        native.run(conv, **tensors)
        pytorch_us = time_us(partial(native.run, conv, **tensors))
    schedule = direct.schedule(conv)
    plan = DirectPlan(schedule, gpu.handle.gpu, gpu.handle.library.cuda_major)
    workspace = cuda.empty((schedule.workspace_bytes,), (1,), torch.uint8)
    x, w, y, spare = (item.data_ptr() for item in (*tensors.values(), workspace))
    result = tensors[OPERANDS[conv.pass_][2]].fill_(math.nan)
    seer_us = time_us(partial(plan.run, x, w, y, spare, cuda.current_stream(0)))
    error = ((result - expected).abs_().max() / expected.abs().max()).nan_to_num(math.inf)
    roofline_us = math.nan
    if spec := registry.find_spec(gpu.handle.gpu.name):
        roofline_us = max(
            tensor_bytes(conv) / spec.bytes_per_us, conv.flops / spec.flops_per_us()["fp32"]
        )
    predicted_us = direct_us(conv, gpu.model.peak_rates) if gpu.model else math.nan
    times = (f"{us:.1f}" for us in (seer_us, pytorch_us, roofline_us, predicted_us))
    return describe(conv), *times, f"{error.item():.1e}"


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args(argv)
    with cuda.on_device(0):
        gpu = open_gpu(0, True)
        target = gpu.handle.gpu.capability, gpu.handle.library.cuda_major
        for conv in problems():
            nvrtc.start_compiling(source_of(direct.schedule(conv)), *target)
        write_rows(COLUMNS, (row(conv, gpu) for conv in problems()), "csv", sys.stdout)


if __name__ == "__main__":
    main()
