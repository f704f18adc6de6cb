"""Measure and model PyTorch's operators on this machine's GPU, for `seer network`.

examples:
  seer operators calibrate --model my-model --budget 1m
  seer operators generate --count 200 --out cases.jsonl
  seer operators measure --cases cases.jsonl --out results/operators/cases --budget 3m
  seer operators tables results/operators/cases --out results/operators
  seer operators heuristic results/tables results/survey --out results/model
  seer operators train results/operators --model results/model --out results/model
"""

import argparse
import math
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from seer.cli import options
from seer.cli.help import share_examples
from seer.core.errors import InputError, SeerError, require
from seer.core.io.output import write_summary
from seer.network.operators import store
from seer.network.operators.cases import calibration_cases, case_lines, read_cases, training_cases
from seer.prediction import registry, sharing
from seer.prediction.lookup import choose_model

_LEAST_BUNDLES = 2
"""On a slow or busy host, a short budget may end before a calibration has anything to fit."""


def _generate(args: argparse.Namespace) -> None:
    with options.output(args.out) as out:
        out.writelines(case_lines(islice(training_cases(args.seed), args.count)))


def _measure(args: argparse.Namespace) -> None:
    from seer.network.operators.job import measure_cases

    cases = read_cases(args.cases)
    measure_cases(cases, args.out, args.processes, args.budget or math.inf, options.say)


def _tables(args: argparse.Namespace) -> None:
    require("pandas", "workflow"), require("pyarrow", "workflow")
    from seer.network.operators import tables

    with options.working("reading the cases"):
        measured = tables.build(args.folders)
    tables.write(args.out, measured)
    options.say(f"{args.out}: {len(measured.operators)} operators of {len(measured.steps)} cases")


def _heuristic(args: argparse.Namespace) -> None:
    require("pandas", "workflow"), require("pyarrow", "workflow")
    from seer.network.operators.fit_heuristic import fit_heuristic

    with options.working("training"):
        accuracy = fit_heuristic(args.tables, args.out / store.FOLDER, args.epochs)
    score = (
        ""
        if accuracy is None
        else f": predicts cuDNN's engine for {accuracy:.1%} of the validation split"
    )
    options.say(f"{args.out / store.FOLDER}{score}")


def _train(args: argparse.Namespace) -> None:
    require("pandas", "workflow"), require("pyarrow", "workflow")
    from seer.network.operators import tables
    from seer.network.operators.fit_times import fit_times
    from seer.network.step_predictor import find_heuristic

    measured = tables.read(*args.tables)
    model = choose_model(measured.provenance[0]["device_name"], args.model, "engine")
    heuristic = find_heuristic(model.gpu, args.model)
    with options.working("training"):
        scores = fit_times(measured, model, heuristic, args.out / store.FOLDER, args.epochs)
    rows = scores.round(3).itertuples()
    write_summary(("kind", *scores.columns), rows, args.format, sys.stdout)


def _calibrate(args: argparse.Namespace) -> None:
    folder = registry.folder_of(args.model)
    if folder.resolve() in registry.shipped_folders():
        raise InputError("a shipped model is not changed: give the folder of one of your own")
    registry.read_metadata(folder)
    cases = folder / "measurements" / "operator-cases"
    if not args.tables:
        from seer.network.operators.job import measure_cases

        if not require("torch", "torch").version.cuda:
            raise SeerError("this PyTorch was built without CUDA")
        bundles = calibration_cases()
        measure_cases(bundles, cases, args.processes, args.budget, options.say, _LEAST_BUNDLES)
    # Libraries with threads are imported only now, since the measuring forks this process.
    require("pandas", "workflow"), require("pyarrow", "workflow")
    from seer.network.operators import tables
    from seer.network.operators.fit_corrections import fit_corrections
    from seer.network.step_predictor import StepPredictor

    measured = tables.read(*args.tables) if args.tables else tables.build([cases])
    scores = fit_corrections(measured, StepPredictor(None, folder), folder / store.FOLDER)
    options.say(f"{folder / store.FOLDER}: calibrated, and packed into {sharing.pack(folder)}")
    write_summary(("kind", *scores.columns), scores.round(3).itertuples(), args.format, sys.stdout)


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    steps = parser.add_subparsers(dest="step", metavar="STEP", required=True)

    def add_step(name: str, summary: str) -> argparse.ArgumentParser:
        return steps.add_parser(name, help=summary, description=summary)

    step = add_step("calibrate", "measure briefly, and correct each kind of operator by a factor")
    step.set_defaults(run=_calibrate)
    add = step.add_argument
    add("--model", required=True, metavar="DIR", help="your model of this GPU, which gets them")
    add("--from", dest="tables", nargs="+", type=Path, metavar="DIR", help="tables to fit instead")
    add("--budget", type=options.duration, default=75, metavar="TIME", help="default: 75s")
    add("--processes", type=options.int_between(1, 64), default=4, help="default: 4")
    options.add_format(step)

    step = add_step("generate", "list seeded cases: networks and random programs")
    step.set_defaults(run=_generate)
    step.add_argument(
        "--count", type=options.int_between(1, 100_000), default=200, help="default: 200"
    )
    step.add_argument("--seed", type=options.int_between(0, 2000), default=0, help="default: 0")
    options.add_out(step)

    step = add_step("measure", "run the cases under the PyTorch profiler")
    step.set_defaults(run=_measure)
    add = step.add_argument
    add("--cases", required=True, type=Path, metavar="FILE", help="from `generate`")
    add("--out", required=True, type=Path, metavar="DIR", help="gets a file for each case")
    add("--budget", type=options.duration, metavar="TIME", help="stop after this long")
    add(
        "--processes", type=options.int_between(1, 64), help="default: the cores less one, up to 14"
    )

    step = add_step("tables", "turn the measured cases into two tables")
    step.set_defaults(run=_tables)
    step.add_argument("folders", nargs="+", type=Path, metavar="CASES", help="from `measure`")
    step.add_argument("--out", required=True, type=Path, metavar="DIR", help="gets the tables")

    step = add_step("heuristic", "learn which engine cuDNN picks")
    step.set_defaults(run=_heuristic)
    options.add_measurements(step)
    step.add_argument("--out", required=True, type=Path, metavar="DIR", help="a model's folder")
    step.add_argument(
        "--epochs", type=options.int_between(1, 10_000), default=30, help="default: 30"
    )

    step = add_step("train", "train the operators' time model, and print its errors")
    step.set_defaults(run=_train)
    add = step.add_argument
    add("tables", nargs="+", type=Path, metavar="DIR", help="from `seer operators tables`")
    add("--model", metavar="DIR", help="the convolution model; default: the GPU's")
    add("--out", required=True, type=Path, metavar="DIR", help="a model's folder")
    add("--epochs", type=options.int_between(1, 10_000), default=120, help="default: 120")
    options.add_format(step)

    share_examples(parser, steps.choices)
    args = parser.parse_args(argv)
    args.run(args)
