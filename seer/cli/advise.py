"""Say what would make convolutions faster, the largest saving first. No GPU is needed.

SOURCE is a trace or a log, as `seer shapes` takes it. For a whole network, see `seer network`.

examples:
  seer advise trace.json --gpu H100
  seer advise --problems layers.csv --gpu H100 --format csv
  seer advise --gpu H100 --input 96x432x14x14 --filter 432x3x3 --pad 1 --groups 18 --dtype fp16
"""

import argparse
import sys
from collections.abc import Sequence

from seer.cli import options
from seer.cli.network_output import print_advice
from seer.cli.one_problem import add_one_problem, given_options, one_problem
from seer.core.errors import InputError
from seer.network import recorded
from seer.network.advice import advise
from seer.network.step_predictor import StepPredictor
from seer.parsing.shapes.formats import ShapesResult, find_shapes
from seer.parsing.shapes.step_options import checked_step


def _read_source(args: argparse.Namespace) -> ShapesResult:
    given = given_options(args)
    if (args.source is not None) + (args.problems is not None) + bool(given) != 1:
        raise InputError(
            "give a trace or a log, or --problems, or --input and --filter; `seer network` "
            "advises on a network"
        )
    if given:
        return ShapesResult([recorded.shape_of(one_problem(args))], [], [])
    if args.problems is not None:
        return ShapesResult(recorded.read_shapes(args.problems), [], [])
    with options.working(f"reading {args.source}"):
        return find_shapes(args.source, checked_step(None, None, None, False))


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("source", nargs="?", metavar="SOURCE", help="a trace or a log")
    add("--gpu", metavar="NAME", help="the GPU that a trace is from; default: this machine's")
    add("--model", metavar="DIR", help="your own model, in place of a shipped one")
    add("--problems", metavar="FILE", help="a table of problems; a column `calls` weights its rows")
    add("--deterministic", action="store_true", help="only bitwise reproducible candidates run")
    options.add_format(parser)
    add_one_problem(parser)
    args = parser.parse_args(argv)
    predictor = StepPredictor(args.gpu, args.model, args.deterministic)
    shapes, warnings, recorded_on, _ = _read_source(args)
    for message in warnings:
        options.warn(message)
    calls = recorded.conv_calls(shapes)
    for message in (
        *predictor.caveats(),
        *recorded.other_gpu_warnings(calls, recorded_on, predictor),
    ):
        options.warn(message)
    with options.working("trying changes"):
        advice = advise(calls, predictor)
    print_advice(advice, args.format, sys.stdout)
