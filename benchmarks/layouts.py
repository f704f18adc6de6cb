"""Show which layouts seer chooses for real networks, why, and what they gain, in one process.

For each network it prints the start-up steps, each region's decision, and the operators that were
timed: by kind, and those that differ most. Then seer, seer without layouts and PyTorch's default
take turns on the same model. The second has no timed engines or rewrites, so it is only a guide.
`benchmarks/workloads.py` gives the figures to quote.

It needs timm, torchvision, transformers, diffusers and MONAI.

example:
  python benchmarks/layouts.py --networks resnet50 sd_vae_decode
"""

import argparse
import gc
import statistics
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch_parts import timing
from torch_parts.workloads import WORKLOADS, WorkloadStep

import seer.torch
from seer.prediction.layouts import total
from seer.torch import dispatch, layouts, selector
from seer.torch.layouts import regions
from seer.torch.layouts.planning import Plan, describe
from seer.torch.registration import registration

START_UP_STEPS = 5


@contextmanager
def collecting_plans() -> Iterator[list[Plan]]:
    """Keep each plan that is made, and print how long that took."""
    plans, module = list[Plan](), vars(regions)
    make_plan = module["make_plan"]

    def timed(*arguments: Any) -> Plan:
        start = time.perf_counter()
        plans.append(plan := make_plan(*arguments))
        default, planned = plan.figures.default, plan.figures.planned
        print(
            f"  planned in {time.perf_counter() - start:.2f} s: {len(plan.forms)} operators moved, "
            f"device {default.device_us:.0f} -> {planned.device_us:.0f} us, "
            f"host {default.host_us:.0f} -> {planned.host_us:.0f} us"
        )
        return plans[-1]

    module["make_plan"] = timed
    try:
        yield plans
    finally:
        module["make_plan"] = make_plan


def print_operators(plans: list[Plan], count: int) -> None:
    kinds, alike = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
    for plan in plans:
        for operation, costs in plan.costs.items():
            entry = *costs, operation in plan.forms and not plan.figures.refusal
            kinds[operation.name + " (has no such kernel)" * (not costs.channels_last)].append(
                entry
            )
            alike[describe(operation)].append(entry)

    def sums(entries: list[Any]) -> tuple[float, ...]:
        return *total(item[0] for item in entries), *total(item[1] or item[0] for item in entries)

    by_gain = sorted(alike.items(), key=lambda item: sums(item[1])[0] - sums(item[1])[2])
    extremes = dict(by_gain[:count] + by_gain[::-1][:count])
    print("  calls moved  default: device   host  last: device   host  (us)")
    for name, entries in (*kinds.items(), *extremes.items()):
        times = "{:16.0f} {:6.0f} {:13.0f} {:6.0f}".format(*sums(entries))
        print(f"  {len(entries):5} {sum(item[2] for item in entries):5} {times}  {name[:150]}")


@contextmanager
def without_layouts() -> Iterator[None]:
    with layouts.paused(), dispatch.counting_sizes_as(has_recurred=False):
        yield


@contextmanager
def without_seer() -> Iterator[None]:
    with layouts.paused(), registration.paused():
        yield


def print_steps(step: Callable[[], object], sides: dict[str, Any], rounds: int) -> None:
    walls, peaks = defaultdict[str, list[float]](list), {}
    for _ in range(rounds):
        for name, side in sides.items():
            with side():
                timing.synchronized_ms(step, 2)
                torch.cuda.reset_peak_memory_stats()
                walls[name].append(timing.steady_ms(step, 2))
                peaks[name] = torch.cuda.max_memory_allocated() >> 20
    for name, side in sides.items():
        with side():
            device_ms, conv_ms = timing.device_ms(step, 1)
        print(
            f"  {name:16} wall {statistics.median(walls[name]):.1f} ms "
            f"(least {min(walls[name]):.1f}), device {device_ms:.1f}, "
            f"convolutions {conv_ms:.1f}, peak {peaks[name]} MiB"
        )


def print_regions(model: nn.Module) -> None:
    for row in seer.torch.summary(model).regions:
        print(
            f"  {row.layer or 'the model'} {row.input_size}: {row.channels_last} of "
            f"{row.convolutions} convolutions, {row.conversions} conversions. {row.reason}"
        )


def run(network: str, args: argparse.Namespace, picks: Path) -> None:
    step = WorkloadStep(WORKLOADS[network], "cuda", False, args.compiled)
    selector.budget = selector.TimingBudget()
    seer.torch.optimize(step.model, picks=picks, rewrites=not args.no_rewrites)
    with collecting_plans() as plans:
        seconds = [timing.synchronized_ms(step) / 1e3 for _ in range(START_UP_STEPS)]
    print("  first steps, s:", *(f"{item:.2f}" for item in seconds))
    print_regions(step.model)
    print_operators(plans, args.operators)
    sides = {"seer": nullcontext, "without layouts": without_layouts, "default": without_seer}
    print_steps(step, dict(list(sides.items())[: 1 if args.compiled else 3]), args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--networks", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    add("--compiled", action="store_true", help="under torch.compile, and then with seer only")
    add("--no-rewrites", action="store_true", help="time no rewrites, which shortens the start")
    add("--operators", type=int, default=3, help="how many of the best and the worst to list")
    add("--rounds", type=int, default=2, help="turns of each side; the median counts")
    args = parser.parse_args()
    timing.build_extension()
    with tempfile.TemporaryDirectory() as folder:
        for network in args.networks:
            print(network, flush=True)
            try:
                run(network, args, Path(folder, f"{network}.jsonl"))
            except Exception:
                traceback.print_exc()
            gc.collect()


if __name__ == "__main__":
    main()
