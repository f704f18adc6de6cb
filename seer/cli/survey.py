"""Query cuDNN's heuristics, support and workspace sizes, without timing anything.

`seer train` learns from these results too, and they cost far less than measurements. With
--architecture no GPU is needed, and --learn turns such surveys into the lists of engines that
`seer predict` names for GPUs that were never measured.

examples:
  seer survey --problems problems.csv --engines-of results/mine --out results/survey --budget 1m
  seer survey --problems problems.csv --architecture 8.9 --out results/architectures/8.9
  seer survey --learn results/architectures --out results/engine-lists
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from seer.cli import measuring, options
from seer.core.errors import InputError, require
from seer.cuda.deviceless import ARCHITECTURES
from seer.measurement import deviceless_query
from seer.measurement.heuristic_query import PROCESSES, Variants, write_survey

_CAPABILITIES = {"{}.{}".format(*capability): capability for capability in ARCHITECTURES}


def _variants(tables: Sequence[Path]) -> Variants:
    from seer.training.dataset import listed_variants, load_dataset

    return listed_variants(load_dataset(tables))


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_problems(parser, required=False)
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for the results")
    add(
        "--engines-of",
        nargs="+",
        type=Path,
        metavar="TABLES",
        help="also test whether the engines in these measurements support each problem",
    )
    add(
        "--budget",
        type=options.duration,
        metavar="TIME",
        help="start no new problem after this long",
    )
    add("--processes", type=options.int_between(1, 64), help="default: one for each core, up to 8")
    measuring.add_device(parser)
    add = parser.add_argument_group("without a GPU").add_mutually_exclusive_group().add_argument
    add(
        "--architecture",
        choices=list(_CAPABILITIES),
        metavar="X.Y",
        help=f"ask about this compute capability: {', '.join(_CAPABILITIES)}",
    )
    add("--learn", nargs="+", type=Path, metavar="DIR", help="fit lists of engines to such surveys")


def _learn(sources: Sequence[Path], out: Path) -> None:
    require("pandas", "workflow"), require("pyarrow", "workflow")
    from seer.training.engine_lists import fit_engine_lists

    for path in fit_engine_lists(sources, out):
        options.say(f"wrote {path}")


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    _add_arguments(parser)
    args = parser.parse_args(argv)
    if (args.learn or args.architecture) and (args.engines_of or args.budget):
        raise InputError("--engines-of and --budget are for a survey on a GPU")
    if bool(args.learn) == bool(args.problems):
        raise InputError("give either --problems or --learn")
    if args.learn:
        _learn(args.learn, args.out)
        return
    problems = [row.conv for row in measuring.read_problems(args.problems)[0]]
    variants = _variants(args.engines_of) if args.engines_of else {}
    if args.engines_of and not variants:
        options.warn("the tables of --engines-of have no listed engine, so none is tried")
    processes, budget_s = args.processes or PROCESSES, args.budget or math.inf
    with options.working("querying cuDNN"):
        if args.architecture:
            results, total = deviceless_query.write_survey(
                problems, _CAPABILITIES[args.architecture], args.out, processes, options.warn
            )
        else:
            results, total = write_survey(
                problems, variants, args.out, args.device, processes, budget_s, options.warn
            )
    options.say(f"{args.out}: answers for {results} of {total} problems")
