"""Time each rewrite that applies beside PyTorch's default, `cudnn.benchmark` and the best engine.

It needs a GPU and PyTorch, and prints CSV as it goes: a row for each problem and rewrite, in
microseconds on the device. The problems are those of the given tables, and then layers of real
networks, which are taken for each rewrite in turn. `gain` is the time of the best without a rewrite
over that of the rewrite, whose host time counts. `cudnn.benchmark` is slow to start, so it runs for
the tables' problems and for the layers on which a rewrite gains.

    python benchmarks/rewrites.py --seconds 120 reported.csv > rewrites.csv

A summary for each rewrite goes to standard error.
"""

import argparse
import csv
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, takewhile, zip_longest
from statistics import median
from typing import Any

import torch

from seer.core.errors import SeerError
from seer.core.io.problems import open_problems
from seer.core.io.row import ProblemRow
from seer.core.problem import Conv, as_cudnn_runs_it, describe, element_counts
from seer.core.records import Status
from seer.cuda.gpus import find_gpu
from seer.generation.sets import generate
from seer.plans.tuning import Tuner
from seer.rewrites.catalog import REWRITES
from seer.torch import cuda
from seer.torch.ahead_of_time import cudnn_flags_for, group_by_problem
from seer.torch.autotuner import TorchTestbed
from seer.torch.options import OptimizeOptions
from seer.torch.rewriting import survey
from seer.torch.rewriting.survey import RewriteTiming
from seer.torch.selector import EngineSelector

SEED = 21
MIN_ELEMENTS = 1 << 21
"""A smaller layer has nothing to gain."""
MAX_SEARCHED_US = 40_000
"""`cudnn.benchmark` may search for minutes on a problem whose default takes longer."""
WIN = 1.1


def zoo_layers(count: int, has_tf32: bool) -> Iterator[Conv]:
    rows = [ProblemRow(item.conv, None, (), "") for item in generate("networks", count, SEED)]
    by_rewrite: dict[str, list[Conv]] = defaultdict(list)
    for problem in group_by_problem(rows, has_tf32):
        if problem.dtype != "fp32" and max(element_counts(problem)) >= MIN_ELEMENTS:
            for name, rewrite in REWRITES.items():
                by_rewrite[name] += [problem] * bool(rewrite.settings(as_cudnn_runs_it(problem)))
    return filter(None, chain.from_iterable(zip_longest(*by_rewrite.values())))


def gain(row: RewriteTiming) -> float | None:
    if row.status != Status.OK or not (row.time_us and row.engine_us):
        return None
    return round(row.engine_us / (row.time_us + (row.host_us or 0)), 2)


def searched_us(problem: Conv, with_bias: bool) -> float:
    """Time `cudnn.benchmark`'s choice. Each thread has a plan cache of its own in PyTorch."""
    selector = EngineSelector(OptimizeOptions(picks=False))
    with cuda.on_device(0), cudnn_flags_for(problem, False), torch.no_grad():
        builder = selector.builder(0, problem, deterministic=False)
        testbed = TorchTestbed(problem, 0, replay=True, with_bias=with_bias)
        time_us, _ = Tuner(builder.handle, builder, testbed).time_alone(testbed.run_baseline, False)
        return round(time_us, 1)


def measure(always_searched: Sequence[Conv], problem: Conv) -> list[dict[str, Any]]:
    rows, searched = survey.time_rewrites(0, problem), {}
    torch.backends.cudnn.benchmark = True
    try:
        for row in rows:
            is_wanted = (problem in always_searched and not row.bias) or (gain(row) or 0) > WIN
            if is_wanted and row.bias not in searched and (row.pytorch_us or 0) < MAX_SEARCHED_US:
                with ThreadPoolExecutor(1) as pool:
                    searched[row.bias] = pool.submit(searched_us, problem, row.bias).result()
    finally:
        torch.backends.cudnn.benchmark = False
    return [
        row._asdict() | {"benchmark_us": searched.get(row.bias), "gain": gain(row)} for row in rows
    ]


def print_summary(rows: Sequence[dict[str, Any]]) -> None:
    by_rewrite: dict[str, dict[object, list[dict[str, Any]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for row in rows:
        if row.get("candidate"):
            name = row["candidate"].partition("+")[0].partition("=")[0]
            by_rewrite[name][row["problem"]].append(row)
    out = csv.writer(sys.stderr)
    counts = ("problems", "wins", "short_listed_wins", "short_listed")
    out.writerow(["rewrite", *counts, "best_gain", "time_over_predicted", "wrong_or_failed"])
    for name, problems in sorted(by_rewrite.items()):
        own = [row for group in problems.values() for row in group]
        timed = [row for row in own if row["gain"]]
        wins = [row for row in timed if row["gain"] > WIN]
        counted = (wins, *([row for row in part if row["short_listed"]] for part in (wins, own)))
        ratios = [row["time_us"] / row["predicted_us"] for row in timed]
        out.writerow(
            [
                *(
                    name,
                    len(problems),
                    *(len({row["problem"] for row in part}) for part in counted),
                ),
                max((row["gain"] for row in timed), default=None),
                round(median(ratios), 2) if ratios else None,
                sum(row["status"] in (Status.WRONG, Status.FAILED) for row in own),
            ]
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help="problems to time first")
    add("--seconds", type=float, default=120, help="start no new problem after this long (120)")
    add("--layers", type=int, default=4000, help="how many real layers to choose among (4000)")
    add("--timeout", type=float, default=20, help="give up on a problem after this long (20)")
    args = parser.parse_args(argv)
    end, has_tf32 = time.monotonic() + args.seconds, find_gpu(0).has_tf32
    given: dict[Conv, str] = {}
    for source in args.tables:
        with open_problems(source) as table:
            groups = group_by_problem(table, has_tf32)
        given |= {problem: str(next(iter(rows[0].extras), "")) for problem, rows in groups.items()}
    # The largest may crash the worker or take long, so they follow the first layers.
    huge = [problem for problem in given if max(element_counts(problem)) >= 1 << 31]
    layers = list(zoo_layers(args.layers, has_tf32))
    first = [problem for problem in given if problem not in huge]
    problems = dict.fromkeys([*first, *layers[:100], *huge, *layers[100:]])

    columns = ["label", "problem", *RewriteTiming._fields, "benchmark_us", "gain"]
    out, everything = csv.DictWriter(sys.stdout, columns), []
    out.writeheader()
    in_time = takewhile(lambda _: time.monotonic() < end, problems)
    for problem, rows in survey.in_worker(partial(measure, first), in_time, args.timeout):
        if isinstance(rows, SeerError):
            rows = [{"status": Status.FAILED, "reason": str(rows)}]
        for row in rows or [{"status": Status.SKIPPED, "reason": "no rewrite applies"}]:
            everything.append({"label": given.get(problem), "problem": describe(problem), **row})
            out.writerow(everything[-1])
        sys.stdout.flush()
    print_summary(everything)


if __name__ == "__main__":
    main()
