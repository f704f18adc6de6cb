"""Time a table of problems on this machine's GPU, and write a shard of tables.

For a row without a `candidate`, every algorithm and the top engines of cuDNN's heuristic are timed.
Running the same command again resumes the run, however it stopped.

`--level rewrite` times the problems' rewrites beside PyTorch and the best engine, into a table of
their own. It needs PyTorch, and takes only --journal, --budget, --timeout and --device.

example:
  seer measure --problems problems.csv --out results/mine --budget 2m
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from seer.cli import measuring, options
from seer.core.candidates import LEVELS, REWRITE
from seer.measurement.job import PROFILER_NAMES, MeasureConfig, RunLimits


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, text: str, **settings: object) -> None:
        shown = " (%(default)s)" if settings.get("default") is not None else ""
        parser.add_argument(flag, help=text + shown, **settings)  # type: ignore[arg-type]

    config, limits, count = MeasureConfig(), RunLimits(), options.int_between(0, 10_000)
    options.add_problems(parser, required=True)
    add("--out", "the shard's folder", required=True, type=Path, metavar="DIR")
    measuring.add_timing(parser, "problem", "candidate")
    add(
        "--profiler",
        "ncu reads hardware counters, not times",
        choices=PROFILER_NAMES,
        default="cupti",
    )
    add("--fall-back", "if the profiler cannot work, use the next best", action="store_true")
    add(
        "--level",
        "time only algorithms, only engines, or rewrites; default: the first two",
        type=str.lower,
        choices=(*LEVELS, REWRITE),
    )
    add(
        "--engines",
        "how many to time from the top of cuDNN's heuristic",
        type=count,
        default=config.engines,
    )
    add(
        "--later-engines",
        "how many more to sample from the rest",
        type=count,
        default=config.later_engines,
    )
    add(
        "--test-engines", "replaces both on the test split", type=count, default=config.test_engines
    )
    add(
        "--workspace",
        "skip candidates that need more",
        type=options.size,
        default="8GiB",
        metavar="SIZE",
    )
    add(
        "--compile-share",
        "the largest share of the run's time for compiling engines that no row names",
        type=options.share,
        default=limits.compile_share,
        metavar="SHARE",
    )
    add(
        "--threads",
        "how many threads query cuDNN and compile ahead of the timing",
        type=options.int_between(0, 256),
        default=limits.threads,
    )


def _measure_rewrites(args: argparse.Namespace) -> None:
    rows, _ = measuring.read_problems(args.problems)
    from seer.measurement.locks import acquire_gpu, select_gpus
    from seer.torch.ahead_of_time import group_by_problem
    from seer.torch.rewriting.job import measure_rewrites

    with acquire_gpu(select_gpus(args.device), options.warn) as gpu:
        problems = list(group_by_problem(rows, gpu.has_tf32))
        folders = [args.out, *filter(None, [args.journal])]
        frame = measure_rewrites(problems, gpu, folders, args.budget, args.timeout)
    timed, covered = frame["time_us"].count(), frame["problem_id"].nunique()
    options.say(f"{args.out}: {timed} timings of the rewrites of {covered} problems")


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    _add_arguments(parser)
    args = parser.parse_args(argv)
    if args.level == REWRITE:
        _measure_rewrites(args)
        return
    from seer.measurement.shard import measure_shard

    config = MeasureConfig(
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
    limits = RunLimits(args.budget, args.timeout, args.compile_share, args.threads, args.device)
    journal = args.journal or args.out / "journal"
    summary = measure_shard(
        args.problems, args.out, journal, config, limits, args.fall_back, options.warn
    )
    options.say(
        f"{args.out}: {summary.measurements} measurements of {summary.problems} of "
        f"{summary.total_problems} problems, with {summary.profiler}; "
        f"this run took {summary.seconds:.0f} s"
    )
