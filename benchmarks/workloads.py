"""Time a step of twenty real networks under several set-ups, each in a fresh process.

A set-up is `default`, or some of these joined by `+`:

  last        channels-last weights and inputs
  benchmark   `cudnn.benchmark`
  compiled    `torch.compile`
  seer        `seer.torch.optimize`, which the following imply
  dynamic     with `dynamic=True`
  no-layouts  with `layouts=False`
  no-rewrites with `rewrites=False`
  hidden      with this GPU's models hidden, so that another's proposes
  unaided     with no model at all
  restarted   only starts, with the picks that the same set-up without `restarted` has saved
  python      without seer's C++ extension, as on a machine that has no compiler

It needs timm, torchvision, transformers, diffusers and MONAI. Rows are printed as CSV as they
finish. `wall_ms` is the median turn and `least_ms` the quickest. `vs_first` is the median ratio to
the first set-up's turn, and `unlisted_calls` counts the convolutions whose sizes are not in seer's
summary. `roofline_ms` is the least that the convolutions could take at the model's peak rates.
`timing_s` is what seer has spent on timing. `start_up_s` covers `optimize`, the first four steps
with empty caches of compiled kernels, and any timing in later steps.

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
import functools
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._functorch import config as functorch_config
from torch_parts import timing
from torch_parts.workers import Worker, WorkerError
from torch_parts.workloads import WORKLOADS, WorkloadStep

import seer.torch
from seer.core.problem import tensor_bytes
from seer.prediction import registry
from seer.prediction.features import PeakRates
from seer.torch import extension, selector
from seer.torch.calls import tensor_layouts
from seer.torch.gpus import open_gpu

SEER_SWITCHES = {"seer", "dynamic", "hidden", "unaided", "restarted", "python"}
SEER_SWITCHES |= {"no-layouts", "no-rewrites"}
SWITCHES = {"last", "benchmark", "compiled", *SEER_SWITCHES}
BASELINES = ("default", "benchmark", "last", "last+benchmark", "compiled")
COLUMNS = (
    *("network", "setup", "wall_ms", "least_ms", "wall_spread", "vs_first", "device_ms", "conv_ms"),
    *("peak_mib", "start_up_s", "shared_start_up_s", "calls", "unlisted_calls", "layers_taken"),
    *("timing_s", "roofline_ms"),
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


def _peak_rates() -> PeakRates:
    model = open_gpu(0, predictor=True).model
    assert model
    return model.peak_rates


class StepRunner:
    """One network under one set-up. It lives in a `Worker`."""

    def __init__(self, case: Case, cache: Path, starts_up: bool = False) -> None:
        self._switches = switches = case.setup.split("+")
        self._uses_seer = case.uses_seer
        self._start_up_s: float | None = None
        self._early_timing_s = 0.0
        self._cache = cache / "-".join([case.network, *sorted(set(switches) - {"restarted"})])
        # Of all that seer compiles, only its extension is shared with other set-ups.
        built, os.environ["XDG_CACHE_HOME"] = extension.path(), str(self._cache)
        for folder in (extension.path().parent, self._cache / "torch"):
            folder.mkdir(parents=True, exist_ok=True)
        if "python" in switches:
            os.environ["CXX"] = "none"
        elif self._uses_seer:
            with suppress(FileExistsError):
                extension.path().symlink_to(built)
        os.environ["CUDA_CACHE_PATH"] = str(self._cache / "cuda")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._cache / "inductor")
        torch.backends.cudnn.benchmark = "benchmark" in switches
        # On the two pinned cores, more would spin for whole time slices in operators on the CPU.
        # Inductor writes this number into its kernels, so it is set before compiling.
        torch.set_num_threads(1)
        # Otherwise each process holds a step's activations for as long as its backward compiles.
        functorch_config.force_non_lazy_backward_lowering = True
        workload = WORKLOADS[case.network]
        self._step = WorkloadStep(workload, "cuda", "last" in switches, "compiled" in switches)
        if starts_up:
            if "compiled" not in switches:
                torch.cuda.set_per_process_memory_fraction(PREPARING_MEMORY_SHARE)
            # This outlives the process, which is closed unless it holds compiled code.
            self.start_up()
            (self._cache / "start-up").write_text(f"{self._start_up_s:.2f}")
            self._start_up_s = None
            torch.cuda.empty_cache()

    def start_up(self) -> None:
        switches, start = self._switches, time.perf_counter()
        if self._uses_seer:
            seer.torch.optimize(
                self._step.model,
                dynamic="dynamic" in switches,
                layouts="no-layouts" not in switches,
                rewrites="no-rewrites" not in switches,
                picks=self._cache / "picks.jsonl",
                predictor=_another_gpus_model()
                if "hidden" in switches
                else "unaided" not in switches,
            )
        timing.synchronized_ms(self._step, timing.START_UP_STEPS)
        self._start_up_s = time.perf_counter() - start
        self._early_timing_s = selector.budget.spent_s

    def warm_up(self) -> None:
        timing.pin_threads()
        self._steps = max(1, round(ROUND_MS / timing.synchronized_ms(self._step, 2)))
        torch.cuda.reset_peak_memory_stats()

    def wall_ms(self) -> float:
        return timing.steady_ms(self._step, self._steps)

    def _coverage(self) -> Row:
        rows = seer.torch.summary(self._step.model).rows
        rates, floors_us = _peak_rates(), defaultdict[object, dict[str, float]](dict)
        for problem in filter(None, (row.problem for row in rows)):
            sizes = tuple(tensor_layouts(problem)[name].sizes for name in "xw")
            floor_us = rates.roofline_us(problem.dtype, problem.flops, tensor_bytes(problem))
            floors_us[sizes][problem.pass_] = floor_us
        calls = timing.convolution_sizes(self._step)
        return {
            "calls": len(calls),
            "unlisted_calls": sum(sizes not in floors_us for sizes in calls),
            "layers_taken": len({row.layer for row in rows if row.candidate != "pytorch"}),
            "roofline_ms": round(sum(sum(floors_us[sizes].values()) for sizes in calls) / 1e3, 2),
        }

    def untimed_columns(self) -> Row:
        """All processes do this at once, so it also pays for the profiler's slow first start."""
        timing.unpin_threads()
        peak, shared_start_up = torch.cuda.max_memory_allocated(), self._cache / "start-up"
        timing.device_ms(lambda: torch.ones(1, device="cuda"), 1)
        late_s = selector.budget.spent_s - self._early_timing_s
        return {
            "peak_mib": peak >> 20,
            "start_up_s": self._start_up_s and round(self._start_up_s + late_s, 2),
            "shared_start_up_s": shared_start_up.read_text() if shared_start_up.exists() else None,
            **(self._coverage() if self._uses_seer else {}),
            **self._setting(),
        }

    def restart(self) -> Row:
        self.start_up()
        timing.synchronized_ms(self._step, timing.START_UP_STEPS)
        return {"shared_start_up_s": f"{self._start_up_s:.2f}", **self._setting()}

    def _setting(self) -> Row:
        return {
            "timing_s": round(selector.budget.spent_s, 2) if self._uses_seer else None,
            "gpu": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "cudnn": torch.backends.cudnn.version(),  # type: ignore[no-untyped-call]
        }

    def profile(self) -> None:
        self._profile = timing.profiled(self._step, 1)

    def device_columns(self) -> Row:
        device_ms, conv_ms = timing.device_ms_in(self._profile, 1)
        return {"device_ms": round(device_ms, 2), "conv_ms": round(conv_ms, 2)}


def prepare(
    cases: Sequence[Case], cache: Path, jobs: int, seconds: float
) -> dict[Case, Worker | WorkerError]:
    """Start the set-ups in parallel, and return the processes of the compiled set-ups.

    Inductor's autotuner takes the least of many timings, so sharing the GPU does not mislead it.
    seer takes fewer, so keep `compiled+seer` apart from `benchmark`, which keeps the GPU busy.
    `cudnn.benchmark` times each engine once, so such a process leaves only its CUDA cache behind.
    """
    deadline = time.monotonic() + seconds
    waiting = [
        case
        for case in cases
        if "compiled" in case.setup or (case.setup != "default" and not case.uses_seer)
    ]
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


def steady_rows(workers: dict[str, Worker], rounds: int, brief: Sequence[str]) -> dict[str, Row]:
    """Time the set-ups of one network in turns. `wall_spread` is their range over their median."""
    for worker in workers.values():
        worker.call("warm_up")
    walls: dict[str, list[float]] = {setup: [] for setup in workers}
    first, *others = workers
    for number in range(rounds):
        if number == LEAST_ROUNDS:
            others = [setup for setup in others if setup not in brief]
            if _spread(walls[first]) <= STEADY_SPREAD:
                others = [setup for setup in others if _spread(walls[setup]) > STEADY_SPREAD]
            if not others:
                break
        for setup in [first, *others][:: -1 if number % 2 else 1]:
            walls[setup].append(workers[setup].call("wall_ms"))
    rows = {}
    for setup, times in walls.items():
        ratios = [a / b for a, b in zip(times, walls[first], strict=False)]
        rows[setup] = {
            "wall_ms": round(statistics.median(times), 2),
            "least_ms": round(min(times), 2),
            "wall_spread": round(_spread(times), 3),
            "vs_first": round(statistics.median(ratios), 3),
        }
    return rows


class Network:
    """The processes of one network's set-ups, which start to build it at once."""

    def __init__(
        self, cases: Sequence[Case], prepared: dict[Case, Worker | WorkerError], cache: Path
    ) -> None:
        self._rows: dict[str, Row] = {case.setup: {} for case in cases}
        self._workers: dict[str, Worker] = {}
        self._new: dict[str, Worker] = {}
        for case in cases:
            outcome = prepared.get(case)
            if isinstance(outcome, WorkerError):
                self._rows[case.setup]["error"] = str(outcome)
            elif outcome:
                self._workers[case.setup] = outcome
            else:
                worker = Worker(partial(StepRunner, case, cache))
                self._workers[case.setup] = self._new[case.setup] = worker
        self._timed = {key: item for key, item in self._workers.items() if "restarted" not in key}

    def _call_all(self, methods: dict[str, str]) -> None:
        for setup, method in methods.items():
            self._workers[setup].send(method)
        for setup in methods:
            self._rows[setup] |= self._workers[setup].receive()

    def wait_until_built(self) -> None:
        for worker in self._new.values():
            worker.pipe.poll(None)

    def rows(
        self, rounds: int, brief: Sequence[str], build_next: Callable[[], "Network | None"]
    ) -> list[Row]:
        """Measure the set-ups. A failure is a row with an `error`."""
        try:
            for worker in self._new.values():
                worker.receive()
            for setup in self._timed:
                if setup in self._new:
                    self._new[setup].call("start_up")
            self._rows |= steady_rows(self._timed, rounds, brief) if self._timed else {}
            following = build_next()
            timed = dict.fromkeys(self._timed, "untimed_columns")
            self._call_all(dict.fromkeys(self._workers, "restart") | timed)
            if following:
                following.wait_until_built()
            for worker in self._timed.values():
                worker.call("profile")
            self._call_all(dict.fromkeys(self._timed, "device_columns"))
        except WorkerError as error:
            return [{"error": str(error)}]
        finally:
            for worker in self._workers.values():
                worker.close()
        return [{"setup": setup} | row for setup, row in self._rows.items()]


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
    add("--brief", nargs="+", default=[], metavar="SETUP", help="these get only three turns")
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

        @functools.cache
        def network(index: int) -> Network | None:
            own = [case for case in cases if [case.network] == args.networks[index : index + 1]]
            return Network(own, prepared, cache) if own else None

        for index, name in enumerate(args.networks):
            if current := network(index):
                for row in current.rows(args.rounds, args.brief, partial(network, index + 1)):
                    writer.writerow({"network": name} | row)
                sys.stdout.flush()


if __name__ == "__main__":
    main()
