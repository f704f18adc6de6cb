"""Rank cuDNN's algorithms or engines for a convolution, fastest first. No GPU is needed.

examples:
  seer predict --gpu H100 --input 32x64x56x56 --filter 128x3x3 --pad 1 --dtype fp16 --layout nhwc
  seer predict --gpu H100 --problems layers.csv --top 1 --workspace 256MiB --format csv
  seer predict --gpu H100 --input 8x96x4000 --filter 96x7 --groups 4 --level engine --explain

A model of your own kernels, from `seer sweep`, takes their sizes: see `--model DIR --help`.
"""

import argparse
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from seer.candidates import BEST, LEVELS, candidate_name
from seer.cli import options
from seer.cli.answers import Answers
from seer.cli.predictions import print_for_people, print_rows
from seer.errors import InputError, quoted
from seer.lookup import choose_model
from seer.model import registry
from seer.problem import as_cudnn_runs_it, from_sizes, parse_axes
from seer.selection import Demands
from seer.tabular.row import ProblemRow

_SETTINGS = ("stride", "pad", "dilation", "groups", "transposed", "output_pad", "dtype", "layout")
ONE_PROBLEM = ("input", "filter", *_SETTINGS, "pass_", "candidate")
"""The options of `add_one_problem`."""


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", metavar="NAME", help="see `seer gpus`; default: this machine's")
    add("--model", metavar="DIR", help="your own model, in place of a shipped one")
    options.add_problems(parser)
    add("--level", type=str.lower, choices=LEVELS, default="algo", help="default: algo")
    add("--top", type=options.whole(1), metavar="K", help="only the fastest K")
    add("--workspace", type=options.size, metavar="SIZE", help="at most, such as 0 or 256MiB")
    add("--deterministic", action="store_true", help="only those that repeat bit for bit")
    add("--explain", action="store_true", help="the kernels, what bounds them, and what cannot run")
    options.add_format(parser)
    add_one_problem(parser)


def add_one_problem(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("one problem, in place of --problems").add_argument
    add("--input", metavar="NxCx[Dx][Hx]W", help="in this order, whatever the layout")
    add("--filter", metavar="Kx[Tx][Rx]S", help="output channels, then the filter's sizes")
    for name, default in (("stride", 1), ("pad", 0), ("dilation", 1), ("output-pad", 0)):
        add(f"--{name}", metavar="N", help=f"one number, or one per axis: 2x1 ({default})")
    add("--groups", type=options.whole(1), metavar="N", help="(1)")
    add("--transposed", action="store_true", default=None)
    add("--dtype", help="fp32, tf32, fp16, bf16, or float32 as PyTorch means it (float32)")
    add("--layout", help="nchw or nhwc (nchw)")
    add("--pass", dest="pass_", metavar="PASS", help="fwd, dgrad or wgrad (fwd)")
    add("--candidate", metavar="NAME", help="only this engine or algorithm")


def one_problem(args: argparse.Namespace) -> ProblemRow:
    if args.input is None or args.filter is None:
        raise InputError("give --input and --filter, or --problems (see `seer predict --help`)")
    sizes, taps = parse_axes("--input", args.input), parse_axes("--filter", args.filter)
    if not 3 <= len(sizes) <= 5:
        raise InputError(f"--input is NxCxW, NxCxHxW or NxCxDxHxW, not {quoted(args.input)}")
    if len(taps) != len(sizes) - 1:
        form = "x".join("K" + "TRS"[5 - len(sizes) :])
        raise InputError(f"--filter for this input is {form}, not {quoted(args.filter)}")
    given = {name: getattr(args, name) for name in (*_SETTINGS, "pass_")}
    settings = {name: value for name, value in given.items() if value is not None}
    conv = from_sizes(sizes[2:], taps[1:], n=sizes[0], c=sizes[1], k=taps[0], **settings)
    if args.candidate is None or args.candidate.lower() == BEST:
        return ProblemRow(conv, None, (), "the problem")
    name = candidate_name(args.candidate, as_cudnn_runs_it(conv).pass_)
    return ProblemRow(conv, name, (), "the problem")


def sweep_model_in(argv: Sequence[str]) -> Path | None:
    """The folder that `--model` names, if its model is of a sweep and so takes other options."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    finder.add_argument("--model", type=Path)
    with suppress(argparse.ArgumentError, InputError):
        if path := finder.parse_known_args(argv)[0].model:
            folder = registry.folder_of(path)
            return folder if "sweep" in registry.read_about(folder) else None
    return None


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    if folder := sweep_model_in(argv):
        from seer.cli.sweep_models import predict

        predict(parser, argv, folder)
        return
    _add_arguments(parser)
    known, unknown = parser.parse_known_args(argv)
    if unknown and known.model:
        # They may be a sweep's sizes, and then the model that cannot be read is the fault.
        registry.read_about(registry.folder_of(known.model))
    args = parser.parse_args(argv)
    top = 1 if str(args.candidate).lower() == BEST else args.top
    demands = Demands(args.level, top, args.workspace, args.deterministic)

    def show(rows: Iterable[ProblemRow], extra_columns: Sequence[str]) -> None:
        model = choose_model(args.gpu, args.model, args.level)
        if model.basis == "spec" and args.level == "algo":
            options.warn(
                f"the {model.gpu} was never measured, so these are rough estimates: "
                "`seer calibrate` on that card makes a model of it in minutes"
            )
        of_engines = model if model.engines else choose_model(args.gpu, args.model, "engine")
        answers = Answers(model, of_engines, demands, args.explain)
        if args.format == "table":
            print_for_people(answers.to(rows), extra_columns, answers.best_engine)
        else:
            print_rows(answers.to(rows), extra_columns, args.format, args.explain)

    if args.problems is None:
        show([one_problem(args)], ())
        return
    for name in ONE_PROBLEM:
        if getattr(args, name) is not None:
            flag = "--" + name.rstrip("_").replace("_", "-")
            raise InputError(f"{flag} describes one problem: with --problems, make it a column")
    from seer.tabular.problems import open_problems

    with open_problems(args.problems) as table:
        show(table, table.extra_columns)
