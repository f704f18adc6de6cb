"""Rank a convolution's algorithms, engines or rewrites, fastest first. No GPU is needed.

examples:
  seer predict --gpu H100 --input 32x64x56x56 --filter 128x3x3 --pad 1 --dtype fp16 --layout nhwc
  seer predict --gpu H100 --problems layers.csv --top 1 --workspace 256MiB --format csv
  seer predict --gpu H100 --input 8x96x4000 --filter 96x7 --groups 4 --level engine --explain
  seer predict --gpu H100 --input 64x3x224x224 --filter 768x16x16 --stride 16 --level rewrite

A model of your own kernels, from `seer sweep`, takes their sizes: see `--model DIR --help`.
"""

import argparse
import atexit
import functools
import gc
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from seer.cli import options
from seer.cli.one_problem import add_one_problem, given_options, one_problem
from seer.cli.predict_output import print_for_people, print_rows
from seer.core.candidates import BEST, LEVELS, REWRITE
from seer.core.errors import InputError
from seer.core.io.row import ProblemRow
from seer.core.problem import Conv
from seer.prediction import registry
from seer.prediction.batch import BatchPredictor
from seer.prediction.lookup import checked_cudnn_version, choose_engine_model
from seer.prediction.model import Model
from seer.prediction.ranking import Constraints, Prediction


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", metavar="NAME", help="see `seer gpus`; default: this machine's")
    add("--model", metavar="DIR", help="your own model, in place of a shipped one")
    options.add_problems(parser)
    add("--level", type=str.lower, choices=(*LEVELS, REWRITE), default="algo", help="default: algo")
    add("--cudnn", metavar="VERSION", help="the cuDNN that engines are for, such as 9.24")
    add("--top", type=options.int_between(1), metavar="K", help="only the fastest K")
    add("--workspace", type=options.size, metavar="SIZE", help="at most, such as 0 or 256MiB")
    add("--deterministic", action="store_true", help="only bitwise reproducible candidates")
    add("--explain", action="store_true", help="the kernels, what bounds them, and what cannot run")
    options.add_format(parser)
    add_one_problem(parser)


def sweep_model_in(argv: Sequence[str]) -> Path | None:
    """Return the folder that `--model` names if it holds a sweep's model, with other options."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    finder.add_argument("--model", type=Path)
    with suppress(argparse.ArgumentError, InputError):
        if path := finder.parse_known_args(argv)[0].model:
            folder = registry.folder_of(path)
            return folder if "sweep" in registry.read_metadata(folder) else None
    return None


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    if folder := sweep_model_in(argv):
        from seer.cli.sweep_models import predict

        predict(parser, argv, folder)
        return
    # Without this, the collection of garbage at exit takes a seventh of a cold start.
    atexit.register(gc.freeze)
    _add_arguments(parser)
    known, unknown = parser.parse_known_args(argv)
    if unknown and known.model:
        # They may be the sizes of a sweep whose model is unreadable, so report that first.
        registry.read_metadata(registry.folder_of(known.model))
    args = parser.parse_args(argv)
    top = 1 if str(args.candidate).lower() == BEST else args.top
    level = "engine" if args.level == REWRITE else args.level
    constraints = Constraints(level, top, args.workspace, args.deterministic, must_fit=True)
    cudnn_version = checked_cudnn_version(args.cudnn)
    if args.level == REWRITE and args.explain:
        raise InputError("--explain is for algorithms and engines")

    @functools.cache
    def engine_model() -> Model:
        return choose_engine_model(args.gpu, args.model, cudnn_version, may_start_cuda=True)

    def best_rewrite(conv: Conv, engine: Prediction) -> Prediction | None:
        from seer.prediction.rewrite_ranking import rank_rewrites

        faster = rank_rewrites(engine_model(), constraints, conv, engine.time_us or 0)
        return next((it for it in faster if (it.time_us or 0) < (engine.time_us or 0)), None)

    def show(rows: Iterable[ProblemRow], extra_columns: Sequence[str]) -> None:
        predictor = BatchPredictor(
            args.gpu, args.model, constraints, args.explain, options.warn, cudnn_version
        )
        predicted = predictor.predict(rows)
        if args.level == REWRITE:
            from seer.prediction.rewrite_ranking import rewrite_rows

            engine_model().require_engines()
            predicted = rewrite_rows(engine_model(), constraints, rows)
        if args.format == "table":
            print_for_people(predicted, extra_columns, predictor, best_rewrite)
        else:
            print_rows(predicted, extra_columns, args.format, args.explain)

    if args.problems is None:
        show([one_problem(args)], ())
        return
    if given := given_options(args):
        raise InputError(f"{given[0]} describes one problem: with --problems, make it a column")
    from seer.core.io.problems import open_problems

    with open_problems(args.problems) as table, ExitStack() as stack:
        # Rows make many objects and no cycles, so frequent collections would only cost time.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(50_000)
        show(table, table.extra_columns)
