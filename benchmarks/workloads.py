"""Time a step of twenty real networks under several set-ups, each in a fresh process.

A set-up is `default`, or some of these joined by `+`:

  last        channels-last weights and inputs
  benchmark   `cudnn.benchmark`
  compiled    `torch.compile`
  seer        `seer.torch.optimize`, which the following imply
  dynamic     with `dynamic=True`
  hidden      with this GPU's models hidden, so that another's proposes
  unaided     with no model at all
  restarted   with the picks that the same set-up without `restarted`, listed earlier, has saved
  python      without seer's C++ extension, as on a machine that has no compiler

It needs timm, torchvision, transformers, diffusers and MONAI. Rows are printed as CSV as they
finish. `wall_ms` is the median turn and `least_ms` the quickest. `vs_first` is the median ratio to
the first set-up's turn, `unlisted_calls` counts the convolutions whose sizes are not in seer's
summary, and `timed` the problems that seer has timed.

A network's processes take turns, so that a drift of the machine meets all alike. Nothing else runs
while a step is timed or `cudnn.benchmark` searches. With `--jobs`, what takes the host long is done
beforehand and in parallel: `torch.compile`, and filling the CUDA cache with cuDNN's run-time
compiled engines. Such a set-up's first start, on a shared GPU, is `shared_start_up_s`, and its
`start_up_s` is then a second start, with that cache filled.

example:
  python benchmarks/workloads.py --networks resnet50 dac --setups default last+benchmark seer
"""

import argparse
import csv
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch_parts import timing
from torch_parts.workers import Worker, WorkerError
from torch_parts.workloads import WORKLOADS, WorkloadStep

import seer.torch
from seer.prediction import registry
from seer.torch.calls import tensor_layouts

SEER_SWITCHES = {"seer", "dynamic", "hidden", "unaided", "restarted", "python"}
SWITCHES = {"last", "benchmark", "compiled", *SEER_SWITCHES}
BASELINES = ("default", "benchmark", "last", "last+benchmark", "compiled")
COLUMNS = (
    *("network", "setup", "wall_ms", "least_ms", "wall_spread", "vs_first", "device_ms", "conv_ms"),
    *("peak_mib", "start_up_s", "shared_start_up_s", "calls", "unlisted_calls", "layers_taken"),
    "timed",
    *("gpu", "torch", "cudnn", "error"),
)
ROUND_MS = 100
LEAST_ROUNDS, STEADY_SPREAD = 3, 0.015
"""A set-up gets further turns only while its range is over this share of its median."""
PREPARING_MEMORY_SHARE = 0.13
"""`cudnn.benchmark` would take all of the GPU's memory for workspaces, while others need some."""

Row = dict[str, Any]


class Case(NamedTuple):
    network: str
    setup: str

    @property
    def uses_seer(self) -> bool:
        return not SEER_SWITCHES.isdisjoint(self.setup.split("+"))


def _another_gpus_model() -> str:
    own = registry.shipped_model(torch.cuda.get_device_name())
    return str(next(folder for folder in registry.shipped_folders() if folder != own))


class StepRunner:
    """One network under one set-up. It lives in a `Worker`."""

    def __init__(self, case: Case, cache: Path, starts_up: bool = False) -> None:
        self._switches = switches = case.setup.split("+")
        self._uses_seer = case.uses_seer
        self._cache = cache / "-".join([case.network, *sorted(set(switches) - {"restarted"})])
        if "python" in switches:
            os.environ.update(CXX="none", XDG_CACHE_HOME=str(self._cache))
        os.environ["CUDA_CACHE_PATH"] = str(self._cache / "cuda")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._cache / "inductor")
        torch.backends.cudnn.benchmark = "benchmark" in switches
        workload = WORKLOADS[case.network]
        self._step = WorkloadStep(workload, "cuda", "last" in switches, "compiled" in switches)
        if starts_up:
            if "compiled" not in switches:
                torch.cuda.set_per_process_memory_fraction(PREPARING_MEMORY_SHARE)
            # This outlives the process, which is closed unless it holds compiled code.
            seconds = self.start_up()
            self._cache.mkdir(parents=True, exist_ok=True)
            (self._cache / "start-up").write_text(str(seconds))
            torch.cuda.empty_cache()

    def start_up(self) -> float:
        """Return the seconds that `optimize` and the first steps take."""
        switches, start = self._switches, time.perf_counter()
        if self._uses_seer:
            seer.torch.optimize(
                self._step.model,
                dynamic="dynamic" in switches,
                picks=self._cache / "picks.jsonl",
                predictor=_another_gpus_model()
                if "hidden" in switches
                else "unaided" not in switches,
            )
        timing.synchronized_ms(self._step, timing.START_UP_STEPS)
        return round(time.perf_counter() - start, 2)

    def warm_up(self) -> None:
        timing.pin_threads()
        self._steps = max(1, round(ROUND_MS / timing.synchronized_ms(self._step, 2)))
        torch.cuda.reset_peak_memory_stats()

    def wall_ms(self) -> float:
        return timing.steady_ms(self._step, self._steps)

    def _coverage(self) -> Row:
        rows = seer.torch.summary(self._step.model).rows
        layouts = [tensor_layouts(row.problem) for row in rows if row.problem]
        listed = {(layout["x"].sizes, layout["w"].sizes) for layout in layouts}
        calls = timing.convolution_sizes(self._step)
        return {
            "calls": len(calls),
            "unlisted_calls": sum(sizes not in listed for sizes in calls),
            "layers_taken": len({row.layer for row in rows if row.candidate != "pytorch"}),
            "timed": len({row.problem for row in rows if row.basis == "measured"}),
        }

    def profile(self) -> Row:
        device_ms, conv_ms = timing.device_ms(self._step, 1)
        return {"device_ms": round(device_ms, 2), "conv_ms": round(conv_ms, 2)}

    def untimed_columns(self) -> Row:
        """All processes do this at once, so it also pays for the profiler's slow first start."""
        timing.unpin_threads()
        peak, shared_start_up = torch.cuda.max_memory_allocated(), self._cache / "start-up"
        timing.device_ms(lambda: torch.ones(1, device="cuda"), 1)
        return {
            "peak_mib": peak >> 20,
            "shared_start_up_s": shared_start_up.read_text() if shared_start_up.exists() else None,
            **(self._coverage() if self._uses_seer else {}),
            "gpu": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "cudnn": torch.backends.cudnn.version(),  # type: ignore[no-untyped-call]
        }


def prepare(
    cases: Sequence[Case], cache: Path, jobs: int, seconds: float
) -> dict[Case, Worker | WorkerError]:
    """Start the set-ups in parallel, and return the processes of the compiled set-ups.

    Inductor's autotuner takes the least of many timings, so sharing the GPU does not mislead it.
    `cudnn.benchmark` times each engine once, so such a process leaves only its CUDA cache behind.
    """
    deadline = time.monotonic() + seconds
    # seer may time engines and save the winners, which it must do on an idle GPU.
    slow = {"compiled", "benchmark"}
    waiting = [case for case in cases if slow & set(case.setup.split("+")) and not case.uses_seer]
    waiting.sort(key=lambda case: "compiled" not in case.setup)
    running: dict[Worker, Case] = {}
    compiled: dict[Case, Worker | WorkerError] = {
        case: WorkerError("it was not compiled in time")
        for case in waiting
        if "compiled" in case.setup
    }
    while (waiting or running) and time.monotonic() < deadline:
        while waiting and len(running) < jobs:
            case = waiting.pop(0)
            running[Worker(partial(StepRunner, case, cache, True))] = case
        ready = wait([worker.pipe for worker in running], deadline - time.monotonic())
        for worker in [worker for worker in running if worker.pipe in ready]:
            case = running.pop(worker)
            try:
                worker.receive()
                outcome: Worker | WorkerError = worker
            except WorkerError as error:
                outcome = error
            if case in compiled:
                compiled[case] = outcome
            if compiled.get(case) is not worker:
                worker.close()
    for worker in running:
        worker.close()
    return compiled


def _spread(times: Sequence[float]) -> float:
    return (max(times) - min(times)) / statistics.median(times)


def steady_rows(workers: dict[str, Worker], rounds: int) -> Iterator[Row]:
    """Time the set-ups of one network in turns. `wall_spread` is their range over their median."""
    for worker in workers.values():
        worker.call("warm_up")
    walls: dict[str, list[float]] = {setup: [] for setup in workers}
    first, *others = workers
    for number in range(rounds):
        if number == LEAST_ROUNDS and _spread(walls[first]) <= STEADY_SPREAD:
            others = [setup for setup in others if _spread(walls[setup]) > STEADY_SPREAD]
            if not others:
                break
        for setup in [first, *others][:: -1 if number % 2 else 1]:
            walls[setup].append(workers[setup].call("wall_ms"))
    for worker in workers.values():
        worker.send("untimed_columns")
    rows = {setup: worker.receive() for setup, worker in workers.items()}
    for setup, times in walls.items():
        ratios = [a / b for a, b in zip(times, walls[first], strict=False)]
        yield {
            "setup": setup,
            "wall_ms": round(statistics.median(times), 2),
            "least_ms": round(min(times), 2),
            "wall_spread": round(_spread(times), 3),
            "vs_first": round(statistics.median(ratios), 3),
            **rows[setup],
            **workers[setup].call("profile"),
        }


def network_rows(
    cases: Sequence[Case], prepared: dict[Case, Worker | WorkerError], cache: Path, rounds: int
) -> Iterator[Row]:
    """Measure the set-ups of one network. A failure is a row with an `error`."""
    workers: dict[str, Worker] = {}
    new: dict[str, Worker] = {}
    for case in cases:
        outcome = prepared.get(case)
        if isinstance(outcome, WorkerError):
            yield {"setup": case.setup, "error": str(outcome)}
        elif outcome:
            workers[case.setup] = outcome
        else:
            workers[case.setup] = new[case.setup] = Worker(partial(StepRunner, case, cache))
    try:
        for worker in new.values():
            worker.receive()
        start_ups = {setup: worker.call("start_up") for setup, worker in new.items()}
        for row in steady_rows(workers, rounds):
            yield row | {"start_up_s": start_ups.get(row["setup"])}
    except WorkerError as error:
        yield {"error": str(error)}
    finally:
        for worker in workers.values():
            worker.close()


def setup_name(text: str) -> str:
    if text != "default" and not set(text.split("+")) <= SWITCHES:
        raise argparse.ArgumentTypeError(f"use default, or {', '.join(sorted(SWITCHES))} with +")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--networks", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    add("--setups", nargs="+", type=setup_name, default=BASELINES, metavar="SETUP")
    add("--rounds", type=int, default=9, help="the most turns of a process")
    add("--cache", type=Path, help="keep compiled code and picks here, for a later run")
    add("--jobs", type=int, default=0, help="processes that prepare in parallel")
    add("--prepare-seconds", type=float, default=3600, help="stop preparing after this")
    args = parser.parse_args()

    cases = [
        Case(network, setup)
        for network in args.networks
        for setup in args.setups
        if WORKLOADS[network].has_channels_last or "last" not in setup
    ]
    if any(case.uses_seer for case in cases):
        timing.build_extension()
    writer = csv.DictWriter(sys.stdout, COLUMNS, lineterminator="\n")
    writer.writeheader()
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder:
        cache = args.cache or Path(folder)
        prepared = prepare(cases, cache, args.jobs, args.prepare_seconds) if args.jobs else {}
        for network in args.networks:
            own = [case for case in cases if case.network == network]
            for row in network_rows(own, prepared, cache, args.rounds):
                writer.writerow({"network": network} | row)
                sys.stdout.flush()


if __name__ == "__main__":
    main()
