"""Measure and model PyTorch's operators on this machine's GPU, for `seer network`.

examples:
  seer operators generate --count 200 --out cases.jsonl
  seer operators measure --cases cases.jsonl --out results/operators/cases --budget 3m
"""

import argparse
import math
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from seer.cli import options
from seer.operators.cases import lines_of, read_cases, training_cases


def _generate(args: argparse.Namespace) -> None:
    with options.output(args.out) as out:
        out.writelines(lines_of(islice(training_cases(args.seed), args.count)))


def _measure(args: argparse.Namespace) -> None:
    from seer.operators.job import measure_cases

    processes = args.processes or max(1, min(14, (os.cpu_count() or 1) - 1))
    cases = read_cases(args.cases)
    measure_cases(cases, args.out, processes, args.budget or math.inf, options.say)


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    steps = parser.add_subparsers(dest="step", metavar="STEP", required=True)

    step = steps.add_parser("generate", help="make a seeded list of networks and programs")
    step.set_defaults(run=_generate)
    step.add_argument("--count", type=options.whole(1, 100_000), default=200)
    step.add_argument("--seed", type=options.whole(0, 2000), default=0)
    options.add_out(step)

    step = steps.add_parser("measure", help="run them under the PyTorch profiler")
    step.set_defaults(run=_measure)
    add = step.add_argument
    add("--cases", required=True, type=Path, metavar="FILE")
    add("--out", required=True, type=Path, metavar="DIR", help="gets a file for each case")
    add("--budget", type=options.duration, metavar="TIME", help="stop after this long")
    add("--processes", type=options.whole(1, 64), help="default: the cores less one, up to 14")

    args = parser.parse_args(argv)
    args.run(args)
