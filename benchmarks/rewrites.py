"""Time each rewrite that applies beside PyTorch's default and the best engine.

It needs a GPU and PyTorch, and prints CSV as it goes: a row for each problem and rewrite, in
microseconds on the device. The problems are those of the given tables, and then layers of real
networks, which are taken for each rewrite in turn. `gain` is the time of the best without a rewrite
over that of the rewrite, whose host time counts.

    python benchmarks/rewrites.py --seconds 120 layers.csv > rewrites.csv

A summary for each rewrite goes to standard error.
"""

import argparse
import csv
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile, zip_longest
from operator import itemgetter
from statistics import mean
from typing import Any

from seer.core.candidates import parse_rewrite
from seer.core.io.problems import open_problems
from seer.core.io.row import ProblemRow
from seer.core.problem import Conv, as_cudnn_runs_it, describe, element_counts
from seer.core.records import Status
from seer.cuda.gpus import find_gpu
from seer.generation.sets import generate
from seer.prediction.gains import MIN_GAIN_US
from seer.rewrites.catalog import REWRITES
from seer.torch.ahead_of_time import group_by_problem
from seer.torch.rewriting import survey
from seer.torch.rewriting.survey import RewriteTiming

SEED = 21
MIN_ELEMENTS = 1 << 21
"""A smaller layer has nothing to gain."""
WIN = 1.1

Row = dict[str, Any]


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


def _rewrite_name(candidate: str) -> str:
    """Return a candidate's rewrite, keeping PyTorch's depthwise kernel and seer's apart."""
    name = parse_rewrite(candidate)
    assert name
    return name.program if name.rewrite == "depthwise" else name.rewrite


def _problem_count(rows: Iterable[Row]) -> int:
    return len({row["problem"] for row in rows})


def print_summary(rows: Sequence[Row]) -> None:
    timed = sorted((row for row in rows if row["gain"]), key=itemgetter("gain"))
    out = csv.writer(sys.stderr)
    out.writerow(["rewrite", "problems", "wins", "best_gain", "mean_error"])
    for name in sorted({_rewrite_name(row["candidate"]) for row in timed}):
        own = [row for row in timed if _rewrite_name(row["candidate"]) == name]
        wins = _problem_count(row for row in own if row["gain"] > WIN)
        error = mean(abs(row["predicted_us"] / row["time_us"] - 1) for row in own)
        out.writerow([name, _problem_count(own), wins, own[-1]["gain"], f"{error:.0%}"])
    best = {(row["problem"], row["bias"]): row for row in timed}
    listed = [
        row["short_listed"]
        for row in best.values()
        if row["gain"] > WIN and row["engine_us"] - row["time_us"] - row["host_us"] > MIN_GAIN_US
    ]
    failures = sum(row["status"] in (Status.WRONG, Status.FAILED) for row in rows)
    print(
        f"problems timed: {_problem_count(timed)}\n"
        f"rows that were wrong or failed: {failures}\n"
        f"wins of over {MIN_GAIN_US:g} us: the best rewrite was on the short list in "
        f"{sum(listed)} of {len(listed)}",
        file=sys.stderr,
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
    problems: list[Conv] = []
    for source in args.tables:
        with open_problems(source) as table:
            problems += group_by_problem(table, has_tf32)
    problems += zoo_layers(args.layers, has_tf32)

    out, everything = csv.DictWriter(sys.stdout, ["problem", *RewriteTiming._fields, "gain"]), []
    out.writeheader()
    in_time = takewhile(lambda _: time.monotonic() < end, dict.fromkeys(problems))
    for problem, rows in survey.survey(0, in_time, args.timeout):
        for row in rows:
            everything.append({"problem": describe(problem), **row._asdict(), "gain": gain(row)})
            out.writerow(everything[-1])
        sys.stdout.flush()
    print_summary(everything)


if __name__ == "__main__":
    main()
