"""Plan, filter and export the data sets of the published SEER method.

`snakemake --cores 4 seer_datasets` runs these steps, with `seer measure` between them.

example:
  seer paper export results/paper/timed results/paper/counted --out tables
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from seer.cli import options
from seer.errors import InputError
from seer.gpu.cards import visible_cards
from seer.paper import export, stages
from seer.paper.budget import OVERHEAD_S, parse_budget
from seer.paper.calls import read_calls
from seer.paper.datasets import DATASETS, dataset_name, points_of
from seer.paper.ops import read_ops_points
from seer.paper.points import read_points, write_points
from seer.tabular.output import write_rows

USUAL_MEMORY = 80 << 30
"""Taken for the card's where the planning machine has none."""


def _time(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _plan(args: argparse.Namespace) -> None:
    budget_s = parse_budget(args.budget)
    names = args.sets or ([] if args.ops else DATASETS)
    points = [point for name in names for point in points_of(dataset_name(name))]
    points += [point for path in args.ops for point in read_ops_points(path)]
    memory = next((card.memory_bytes for card in visible_cards()), USUAL_MEMORY)
    points = list(dict.fromkeys(points))
    chosen, left_out, estimate = stages.plan(points, budget_s, args.seed, memory)
    write_points(args.out / "to-filter.csv", (point for point in chosen if point.algo is not None))
    write_points(args.out / "unfiltered.csv", (point for point in chosen if point.algo is None))
    options.say(
        f"{len(chosen)} of {len(points)} points are planned; {left_out} are too large or cannot "
        "take 1 to 1000 ms"
    )
    parts = ", ".join(f"{stage} {_time(seconds)}" for stage, seconds in estimate._asdict().items())
    whole_s = min(sum(estimate) + OVERHEAD_S, budget_s or float("inf"))
    options.say(f"time estimate for an H100: {_time(whole_s)} ({parts}, and the profilers' starts)")


def _keep(args: argparse.Namespace) -> None:
    budget_s = parse_budget(args.budget)
    calls, provenance, _ = read_calls([args.shard])
    unfiltered = read_points(args.unfiltered) if args.unfiltered else []
    if strangers := [point.dataset for point in unfiltered if point.dataset not in DATASETS]:
        raise InputError(f"{args.unfiltered}: there is no data set {strangers[0]}")
    memory = provenance[0]["memory_bytes"] if provenance else USUAL_MEMORY
    points = stages.to_time(calls, unfiltered, budget_s, args.seed, memory)
    write_points(args.out, points)
    options.say(f"{args.out}: {len(points)} points to time")


def _kernels(args: argparse.Namespace) -> None:
    points = stages.to_count(read_calls([args.shard]).calls, args.seed)
    write_points(args.out, points)
    options.say(f"{args.out}: {len(points)} kernels to count")


def _export(args: argparse.Namespace) -> None:
    tables = export.sheets(read_calls(args.shards), args.seed)
    export.write_sheets(args.out, tables)
    write_rows(export.SUMMARY_COLUMNS, export.summary(tables), args.format, sys.stdout)


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    steps = parser.add_subparsers(required=True, metavar="STEP")

    def step(name: str, about: str, out: str) -> argparse.ArgumentParser:
        sub = steps.add_parser(name, help=about, description=about, allow_abbrev=False)
        sub.add_argument("--out", required=True, type=Path, metavar=out)
        sub.add_argument("--seed", type=options.whole(0), default=0, help="default: 0")
        return sub

    plan = step("plan", "choose the points to filter, and estimate the run's time", "DIR")
    plan.add_argument("sets", nargs="*", metavar="SET", help=f"default: {', '.join(DATASETS)}")
    plan.add_argument(
        "--ops", action="append", default=[], type=Path, metavar="FILE", help="points of your own"
    )
    plan.set_defaults(run=_plan)

    keep = step("keep", "list the points to time: those that took 1 to 1000 ms", "FILE")
    keep.add_argument("shard", type=Path, metavar="DIR", help="the filter's measurements")
    keep.add_argument("--unfiltered", type=Path, metavar="FILE", help="the plan's unfiltered.csv")
    keep.set_defaults(run=_keep)
    for sub in (plan, keep):
        about = "thin the sets to a whole run of this long; default: full"
        sub.add_argument("--budget", default="full", metavar="TIME", help=about)

    kernels = step("kernels", "list the main kernels whose counters are to be read", "FILE")
    kernels.add_argument("shard", type=Path, metavar="DIR", help="the timed shard")
    kernels.set_defaults(run=_kernels)

    tables = step("export", "write the method's tables as CSV, and its ops files", "DIR")
    tables.add_argument("shards", nargs="+", type=Path, metavar="DIR", help="timed and counted")
    options.add_format(tables)
    tables.set_defaults(run=_export)

    args = parser.parse_args(argv)
    args.run(args)
