"""Score `seer network` on the GPU at hand, with the steps of twenty real networks.

Each part prints a row for each network as it finishes:

  eager      device time, wall time and peak memory
  compiled   the same after `torch.compile`
  batch      whether `--batch max` fits, and whether a batch that is a ninth larger does not
  advice     the share of the first suggestion's saving that carrying it out achieves
  prepare    the predictions that those two parts check, for their `--prepared`; it needs no GPU
  estimates  small steps that are mostly operators whose times seer estimates without measurements
  speed      the time of the first prediction of ResNet-50's training step; it needs no GPU

It needs timm, torchvision, transformers, diffusers and MONAI. With `--out`, rows are added to a
file, those that it has are not measured again, and the summary covers them all. So repeat a command
that has a `--budget` until it says that nothing is left. With `--gpu`, a step that `--measured` has
needs no GPU: `eager`, `compiled` and `advice` look there for the set-ups of workloads.py.

examples:
  python benchmarks/real_steps.py eager --measured data/h100/workloads.csv --gpu H100
  python benchmarks/real_steps.py prepare --gpu H100 --out prepared.jsonl
  python benchmarks/real_steps.py batch --prepared prepared.jsonl --out real.jsonl --budget 200
"""

import argparse
import csv
import json
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_parts import timing
from torch_parts.workers import Worker, WorkerError
from torch_parts.workloads import WORKLOADS, Workload, WorkloadStep

import seer.torch
from seer import network
from seer.network.operators import changes
from seer.network.operators.timing import free_memory
from seer.parsing.shapes.operands import padded
from seer.prediction.registry import find_spec

Row = dict[str, Any]
DEVICE = "cuda"
LIBRARY_BYTES = 128 << 20
"""More than the workspaces that cuBLAS keeps."""
SETUP_OF_ADVICE = {"optimize": "seer", "engine": "seer", "rewrite": "seer", "layout": "last"}
CHANGES = ("batch", "precision", "size", "input_channels", "channels", "group_width")
"""The other kinds of advice that `with_advice` carries out."""


def _mean_square(output: Tensor) -> Tensor:
    return output.float().square().mean()


def _stack(layer: Callable[[], nn.Module], count: int) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(*(layer() for _ in range(count)))


def _recurrent(
    kind: Callable[..., nn.Module], width: int, batch: int, steps: int = 200, layers: int = 2
) -> Workload:
    return Workload(
        partial(kind, width, width, layers),
        ((steps, batch, width),),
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
    "bidirectional_lstm": _recurrent(partial(nn.LSTM, bidirectional=True), 320, 32, 400, 3),
    "gru_inference": _recurrent(nn.GRU, 768, 8, 500, 1)._replace(loss=None),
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
    """One step on the GPU, in a worker, under a set-up of workloads.py."""

    def __init__(self, workload: Workload, setup: str = "default") -> None:
        self._step = WorkloadStep(workload, DEVICE, setup == "last", setup == "compiled")
        if setup == "seer":
            seer.torch.optimize(self._step.model)

    def wall_us(self) -> float:
        timing.synchronized_ms(self._step, timing.START_UP_STEPS + 2)
        torch.cuda.reset_peak_memory_stats()
        return 1e3 * median(timing.steady_ms(self._step, 3) for _ in range(3))

    def measure(self) -> Row:
        step_us, peak_bytes = self.wall_us(), torch.cuda.max_memory_allocated()
        device_ms, _ = timing.device_ms(self._step, 2)
        return {"device_us": 1e3 * device_ms, "step_us": step_us, "peak_bytes": peak_bytes}


class BatchRunner:
    """It tries batches of any network. One process does, so CUDA starts and takes memory once."""

    def peak_bytes(self, name: str, batch: int) -> int | None:
        """Return a step's peak, or None if it does not fit.

        A second step follows if the first leaves memory behind, such as an optimizer's state.
        """
        free_memory()
        torch.cuda.reset_peak_memory_stats()
        workload = with_batch(WORKLOADS[name], batch)
        try:
            step = WorkloadStep(workload, DEVICE, False, False)
            before = torch.cuda.memory_allocated()
            timing.synchronized_ms(step, 1)
            if workload.loss or torch.cuda.memory_allocated() > before + LIBRARY_BYTES:
                timing.synchronized_ms(step, 1)
        except torch.OutOfMemoryError:
            return None
        return torch.cuda.max_memory_allocated()


@cache
def batch_worker() -> Worker:
    worker = Worker(BatchRunner)
    worker.receive()
    return worker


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

    def predict(self) -> network.Report:
        return network.predict(self._trace, gpu=self._gpu)

    def largest_batch(self) -> Row:
        report = network.predict(self._trace, gpu=self._gpu, batch="max")
        return {"batch": report.batch, "peak_bytes": report.peak_bytes}

    def first_advice(self) -> Row:
        promised = [item for item in network.advise(self._trace, self._gpu) if item.saving_us]
        return {"advice": asdict(promised[0]) if promised else None}

    def prepare(self) -> Row:
        return {"gpu": self._gpu, **self.largest_batch(), **self.first_advice()}


class Case(NamedTuple):
    """A network, and what is known of it already."""

    name: str
    workload: Workload
    gpu: str | None
    measured: dict[str, Row]
    """Its steps from workloads.py, by set-up."""
    prepared: Row | None

    def predicted(self, method: str, compiled: bool = False) -> Any:
        return in_worker(partial(Predictor, self.workload, self.gpu, compiled), method)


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
        if row["setup"] == setup and row["peak_mib"]
    }


def check_step(case: Case, setup: str = "default") -> Row:
    report = case.predicted("predict", compiled=setup == "compiled")
    runner = partial(Runner, case.workload, setup)
    measured: Row = case.measured.get(setup) or in_worker(runner, "measure")
    errors = {f"{key} error": getattr(report, key) / truth - 1 for key, truth in measured.items()}
    if step_us := measured.get("step_us"):
        errors["in interval"] = report.low_us <= step_us <= report.high_us
    return measured | errors


def tried_batch(name: str, batch: int) -> int | None:
    """Return a batch's peak, or None if it fails for any reason."""
    try:
        peak: int | None = batch_worker().call("peak_bytes", name, batch)
    except WorkerError as error:
        print(f"{name} at a batch of {batch}: {error}", file=sys.stderr)
        batch_worker().close()
        batch_worker.cache_clear()
        return None
    return peak


def check_batch(case: Case) -> Row:
    predicted = case.prepared or case.predicted("largest_batch")
    peak = tried_batch(case.name, batch := predicted["batch"])
    is_close = bool(peak) and not tried_batch(case.name, math.floor(batch / 0.9) + 1)
    error = {"peak_bytes error": predicted["peak_bytes"] / peak - 1} if peak else {}
    return {"batch": batch, "fits": bool(peak), "fits and is within 10%": is_close, **error}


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


def check_advice(case: Case) -> Row:
    if not (fields := (case.prepared or case.predicted("first_advice"))["advice"]):
        return {"advice": None}
    first = network.Advice(**fields)
    if first.kind not in (*SETUP_OF_ADVICE, *CHANGES):
        return {"advice": first.message, "failure": "it must be carried out by hand"}
    changed, work = with_advice(case.workload, first)
    setup = SETUP_OF_ADVICE.get(first.kind, "default")
    if first.kind in SETUP_OF_ADVICE and case.measured.keys() >= {"default", setup}:
        before, after = (case.measured[name]["step_us"] for name in ("default", setup))
    else:
        if setup == "seer":
            timing.build_extension()
        runners = partial(Runner, case.workload), partial(Runner, changed, setup)
        before, after = (in_worker(runner, "wall_us") for runner in runners)
    achieved = (before - after / work) / first.saving_us
    return {"advice": first.message, "achieved": achieved, "keeps half": achieved >= 0.5}


def check_speed(case: Case) -> Row:
    # workloads.py sets this for its workers. It makes each fake operator load NVML again.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    module, start = case.workload.build(), time.process_time()
    options: Any = {"train": True, "autocast": "bf16", "optimizer": "adamw"}
    network.predict(module, case.workload.input_sizes[0], case.gpu or "H100", **options)
    return {"cpu_s": time.process_time() - start}


PARTS: dict[str, tuple[Callable[[Case], Row], dict[str, Workload]]] = {
    "eager": (check_step, WORKLOADS),
    "compiled": (partial(check_step, setup="compiled"), WORKLOADS),
    "batch": (check_batch, WORKLOADS),
    "advice": (check_advice, WORKLOADS),
    "prepare": (partial(Case.predicted, method="prepare"), WORKLOADS),
    "estimates": (check_step, ESTIMATES),
    "speed": (check_speed, {"resnet50": WORKLOADS["resnet50"]}),
}


def rows_of(path: Path, part: str) -> list[Row]:
    return [row for row in map(json.loads, path.read_text().splitlines()) if row["part"] == part]


def prepared_rows(path: Path, gpu: str | None) -> dict[str, Row]:
    """Return the predictions that were made for a GPU, by network."""
    spec = find_spec(gpu or in_worker(lambda: torch.cuda, "get_device_name"))
    rows = [row for row in rows_of(path, "prepare") if "failure" not in row]
    return {row["network"]: row for row in rows if spec and find_spec(row["gpu"]) == spec}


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
    parser.add_argument("--prepared", type=Path, metavar="FILE", help="the `--out` of prepare")
    args = parser.parse_args()
    if args.part == "prepare" and not args.gpu:
        parser.error("prepare needs --gpu")
    setups = ("default", "compiled", *SETUP_OF_ADVICE.values()) if args.measured else ()
    steps = {setup: measured_steps(args.measured, setup) for setup in setups}
    prepared = prepared_rows(args.prepared, args.gpu) if args.prepared else {}
    if args.prepared and not prepared:
        parser.error(f"{args.prepared} has no predictions for this GPU")
    check, workloads = PARTS[args.part]
    rows = rows_of(args.out, args.part) if args.out and args.out.exists() else []
    done, deadline = {row["network"] for row in rows}, time.monotonic() + args.budget
    left = [name for name in workloads if name in (args.networks or workloads) and name not in done]
    if args.measured:
        setup = "compiled" if args.part == "compiled" else "default"
        left = [name for name in left if name in steps[setup]]
    while left and time.monotonic() < deadline:
        row = {"part": args.part, "network": (name := left.pop(0))}
        measured = {setup: known[name] for setup, known in steps.items() if name in known}
        try:
            row |= check(Case(name, workloads[name], args.gpu, measured, prepared.get(name)))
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
