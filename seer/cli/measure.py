"""Time a table of problems on this machine's GPU, and write a shard of tables.

A row without a `candidate` times every algorithm and the first engines of cuDNN's heuristic.
The same command again goes on from where a run stopped, however it stopped.

example:
  seer measure --problems problems.csv --out results/mine --budget 2m
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from seer.candidates import LEVELS
from seer.cli import options
from seer.errors import SeerError
from seer.measure.job import ANY_DEVICE, PROFILER_NAMES, Limits, Method


def device(text: str) -> int:
    return ANY_DEVICE if text == "any" else options.whole(0)(text)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, about: str, **settings: object) -> None:
        shown = " (%(default)s)" if settings.get("default") is not None else ""
        parser.add_argument(flag, help=about + shown, **settings)  # type: ignore[arg-type]

    method, limits, count = Method(), Limits(), options.whole(0, 10_000)
    options.add_problems(parser, required=True)
    add("--out", "the shard's folder", required=True, type=Path, metavar="DIR")
    add("--journal", "where finished work is kept; default: DIR/journal", type=Path, metavar="DIR")
    add("--budget", "begin no problem after this long", type=options.duration, metavar="TIME")
    add("--profiler", "ncu reads counters, not times", choices=PROFILER_NAMES, default="cupti")
    add("--fall-back", "if the profiler cannot work, use the next best", action="store_true")
    add("--repeats", "fewer for slow calls", type=options.whole(1, 1000), default=method.repeats)
    add("--all-repeats", "for slow calls too, and keep their means", action="store_true")
    add("--level", "default: both", type=str.lower, choices=LEVELS)
    add("--engines", "the first of cuDNN's list", type=count, default=method.engines)
    add("--later-engines", "random ones behind those", type=count, default=method.later_engines)
    add("--test-engines", "in place of both, on the test split", type=count, default=40)
    add("--cold-cache", "evict the L2 cache before each call", action="store_true")
    add("--workspace", "skip what needs more", type=options.size, default="8GiB", metavar="SIZE")
    add(
        "--compile-share",
        "of the time, at most, for compiling engines that no row names",
        type=options.share,
        default=limits.compile_share,
        metavar="SHARE",
    )
    add("--timeout", "for one candidate", type=options.duration, default="30s", metavar="TIME")
    add(
        "--threads",
        "that query cuDNN and compile ahead of the timing",
        type=options.whole(0, 256),
        default=min(limits.threads, (os.cpu_count() or 2) // 2),
    )
    add("--device", "which of the visible GPUs, or `any` free one", type=device, default=0)


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    _add_arguments(parser)
    args = parser.parse_args(argv)
    if os.name != "posix":
        raise SeerError("measuring needs Linux")
    from seer.measure.shard import measure_shard

    method = Method(
        profiler=args.profiler,
        repeats=args.repeats,
        levels=(args.level,) if args.level else LEVELS,
        engines=args.engines,
        later_engines=args.later_engines,
        test_engines=args.test_engines,
        cold_cache=args.cold_cache,
        workspace_limit=args.workspace,
        all_repeats=args.all_repeats,
    )
    limits = Limits(args.budget, args.timeout, args.compile_share, args.threads, args.device)
    journal = args.journal or args.out / "journal"
    outcome = measure_shard(
        args.problems, args.out, journal, method, limits, args.fall_back, options.warn
    )
    options.say(
        f"{args.out}: {outcome.measurements} measurements of {outcome.problems} of "
        f"{outcome.asked} problems, with {outcome.profiler}; this run took {outcome.seconds:.0f} s"
    )
