"""Score `seer network` on the GPU at hand, with the steps of twenty real networks.

Each part measures in a fresh process for every step, and prints a row as it finishes:

  eager      device time, wall time and peak memory
  compiled   the same after `torch.compile`
  batch      whether `--batch max` fits, and whether a batch that is a ninth larger does not
  advice     the share of the first suggestion's saving that carrying it out achieves
  estimates  small steps that are mostly operators whose times seer estimates without measurements
  speed      the time of the first prediction of ResNet-50's training step; it needs no GPU

It needs timm, torchvision, transformers, diffusers and MONAI. With `--out`, rows are added to a
file, those that it has are not measured again, and the summary covers them all. So repeat a command
that has a `--budget` until it says that nothing is left. With `--measured` and `--gpu`, the first
two parts need no GPU.

example:
  python benchmarks/real_steps.py eager --out real.jsonl --budget 200
  python benchmarks/real_steps.py eager --measured data/h200/workloads.csv --gpu H200
"""

import argparse
import csv
import json
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from torch import Tensor, nn
from torch_parts import timing
from torch_parts.workers import Worker, WorkerError
from torch_parts.workloads import WORKLOADS, Workload, WorkloadStep

import seer.torch
from seer import network
from seer.network.operators import changes
from seer.parsing.shapes.operands import padded

Row = dict[str, Any]


def _mean_square(output: Tensor) -> Tensor:
    return output.float().square().mean()


def _stack(layer: Callable[[], nn.Module], count: int) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(*(layer() for _ in range(count)))


def _recurrent(kind: type[nn.Module], width: int, batch: int) -> Workload:
    return Workload(
        partial(kind, width, width, 2),
        ((200, batch, width),),
        _mean_square,
        forward=lambda model, x: model(x)[0],
    )


ESTIMATES = {
    "adamw": Workload(_stack(partial(nn.Linear, 4096, 4096), 24), ((8, 4096),)),
    "rms_norm": Workload(_stack(partial(nn.RMSNorm, 2048), 24), ((16384, 2048),), _mean_square),
    "vocabulary": Workload(partial(nn.Linear, 768, 50257), ((8192, 768),)),
    "small_lstm": _recurrent(nn.LSTM, 256, 16),
    "large_lstm": _recurrent(nn.LSTM, 1024, 128),
    "gru": _recurrent(nn.GRU, 512, 64),
}


def traced(workload: Workload, compiled: bool = False) -> network.Trace:
    """Trace the step that `WorkloadStep` runs."""
    inputs = tuple(
        torch.empty(s, dtype=workload.dtype, device="meta") for s in workload.input_sizes
    )
    training: Any = {"train": True, "autocast": "bf16", "optimizer": "adamw", "loss": workload.loss}
    return network.trace(
        workload.build().to(workload.dtype),
        inputs,
        step=workload.forward,
        compile=compiled,
        **(training if workload.loss else {}),
    )


class Runner:
    """One step on the GPU, in a worker."""

    def __init__(
        self, workload: Workload, last: bool = False, compiled: bool = False, picks: bool = False
    ) -> None:
        self._step = WorkloadStep(workload, "cuda", last, compiled)
        if picks:
            seer.torch.optimize(self._step.model)

    def fits(self) -> bool:
        try:
            timing.synchronized_ms(self._step, 2)
        except torch.OutOfMemoryError:
            return False
        return True

    def measure(self) -> Row:
        timing.synchronized_ms(self._step, timing.START_UP_STEPS + 2)
        torch.cuda.reset_peak_memory_stats()
        wall_ms = median(timing.steady_ms(self._step, 3) for _ in range(3))
        peak_bytes = torch.cuda.max_memory_allocated()
        device_ms, _ = timing.device_ms(self._step, 2)
        return {"device_us": 1e3 * device_ms, "step_us": 1e3 * wall_ms, "peak_bytes": peak_bytes}


def in_worker(build: Callable[[], object], method: str, *arguments: Any) -> Any:
    worker = Worker(build)
    try:
        worker.receive()
        return worker.call(method, *arguments)
    finally:
        worker.close()


class Predictor:
    """It predicts in a worker too, so that the process that forks never starts CUDA or autograd."""

    def __init__(self, workload: Workload, gpu: str | None, compiled: bool = False) -> None:
        self._trace, self._gpu = traced(workload, compiled), gpu

    def predict(self, batch: Any = None) -> network.Report:
        return network.predict(self._trace, gpu=self._gpu, batch=batch)

    def advise(self) -> list[network.Advice]:
        return list(network.advise(self._trace, self._gpu))


def with_batch(workload: Workload, batch: int) -> Workload:
    return workload._replace(input_sizes=tuple((batch, *s[1:]) for s in workload.input_sizes))


def measured_steps(path: Path, setup: str) -> dict[str, Row]:
    """Read one set-up's steps from the output of workloads.py."""
    columns = {"device_us": "device_ms", "step_us": "wall_ms", "peak_bytes": "peak_mib"}
    return {
        row["network"]: {
            key: float(row[name]) * (1 << 20 if name == "peak_mib" else 1e3)
            for key, name in columns.items()
            if row[name]
        }
        for row in csv.DictReader(path.read_text().splitlines())
        if row["setup"] == setup
    }


def check_step(
    workload: Workload, gpu: str | None, measured: Row | None = None, compiled: bool = False
) -> Row:
    report = in_worker(partial(Predictor, workload, gpu, compiled), "predict")
    measured = measured or in_worker(partial(Runner, workload, compiled=compiled), "measure")
    errors = {f"{key} error": getattr(report, key) / truth - 1 for key, truth in measured.items()}
    return (
        measured | errors | {"in interval": report.low_us <= measured["step_us"] <= report.high_us}
    )


def check_batch(workload: Workload, gpu: str | None) -> Row:
    batch = in_worker(partial(Predictor, workload, gpu), "predict", "max").batch
    fits, larger_fits = (
        in_worker(partial(Runner, with_batch(workload, size)), "fits")
        for size in (batch, math.floor(batch / 0.9) + 1)
    )
    return {"batch": batch, "fits": fits, "fits and is within 10%": fits and not larger_fits}


def with_advice(workload: Workload, advice: network.Advice) -> tuple[Workload, float]:
    """Return a workload after a suggestion, and its work relative to that before."""
    first, *others = workload.input_sizes

    def build() -> nn.Module:
        module = workload.build()
        if advice.kind == "group_width":
            changes.regroup(module, int(advice.value))
        elif advice.kind.endswith("channels"):
            changes.pad_channels(module, set(map(int, advice.value.split())))
        return module

    if advice.kind == "batch":
        return with_batch(workload, int(advice.value)), int(advice.value) / first[0]
    if advice.kind == "precision":
        return workload._replace(dtype=torch.float16), 1
    sizes = first
    if advice.kind == "size":
        sizes = (*first[:2], *map(int, advice.value.split("x")))
    work = min(1, math.prod(sizes) / math.prod(first))
    if advice.kind == "input_channels":
        sizes = (first[0], padded(first[1]), *first[2:])
    return workload._replace(build=build, input_sizes=(sizes, *others)), work


def check_advice(workload: Workload, gpu: str | None) -> Row:
    if not (suggestions := in_worker(partial(Predictor, workload, gpu), "advise")):
        return {"advice": None}
    first = suggestions[0]
    changed, work = with_advice(workload, first)
    picks = first.kind in ("optimize", "engine", "rewrite")
    runner = partial(Runner, changed, last=first.value == "nhwc", picks=picks)
    before, after = (
        in_worker(x, "measure")["step_us"] for x in (partial(Runner, workload), runner)
    )
    achieved = (before - after / work) / first.saving_us
    return {"advice": first.message, "achieved": achieved, "keeps half": achieved >= 0.5}


def check_speed(workload: Workload, gpu: str | None) -> Row:
    module, start = workload.build(), time.process_time()
    options: Any = {"train": True, "autocast": "bf16", "optimizer": "adamw"}
    network.predict(module, workload.input_sizes[0], gpu or "H100", **options)
    return {"cpu_s": time.process_time() - start}


PARTS: dict[str, tuple[Callable[..., Row], dict[str, Workload]]] = {
    "eager": (check_step, WORKLOADS),
    "compiled": (partial(check_step, compiled=True), WORKLOADS),
    "batch": (check_batch, WORKLOADS),
    "advice": (check_advice, WORKLOADS),
    "estimates": (check_step, ESTIMATES),
    "speed": (check_speed, {"resnet50": WORKLOADS["resnet50"]}),
}


def summarize(rows: list[Row]) -> None:
    print(f"{sum('failure' not in row for row in rows)} of {len(rows)} networks were scored")
    for key in dict.fromkeys(key for row in rows for key in row):
        values = [row[key] for row in rows if key in row]
        if key.endswith("error"):
            sizes = list(map(abs, values))
            print(f"{key}: {mean(sizes):.1%} on average, {max(sizes):.1%} at worst")
        elif isinstance(values[0], bool):
            print(f"{key}: {sum(values)} of {len(values)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--networks", nargs="+", choices=[*WORKLOADS, *ESTIMATES], metavar="NAME")
    parser.add_argument("--gpu", help="default: this machine's")
    parser.add_argument("--out", type=Path, metavar="FILE")
    parser.add_argument(
        "--budget", type=float, default=math.inf, help="seconds to start networks in"
    )
    parser.add_argument("--measured", type=Path, metavar="CSV", help="steps from workloads.py")
    args = parser.parse_args()
    setups = {"eager": "default", "compiled": "compiled"}
    if args.measured and args.part not in setups:
        parser.error("--measured goes with eager or compiled")
    steps = measured_steps(args.measured, setups[args.part]) if args.measured else {}
    check, workloads = PARTS[args.part]
    lines = args.out.read_text().splitlines() if args.out and args.out.exists() else []
    rows = [row for row in map(json.loads, lines) if row["part"] == args.part]
    done, deadline = {row["network"] for row in rows}, time.monotonic() + args.budget
    left = [name for name in workloads if name in (args.networks or workloads) and name not in done]
    left = [name for name in left if name in (steps or left)]
    if args.part == "advice":
        timing.build_extension()
    while left and time.monotonic() < deadline:
        row = {"part": args.part, "network": (name := left.pop(0))}
        try:
            row |= check(workloads[name], args.gpu, *[steps[name]] if steps else [])
        except WorkerError as error:
            row["failure"] = str(error)
        rows.append(row)
        print(line := json.dumps(row), flush=True)
        if args.out:
            with args.out.open("a") as file:
                print(line, file=file)
    summarize(rows)
    print(f"left: {' '.join(left) or 'nothing'}")


if __name__ == "__main__":
    main()
