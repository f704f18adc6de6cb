"""Fit a model to the measurements of one card. The test split is never used.

The kernels' tables and the answers of `seer survey` are read too, where they lie among them.

example:
  seer train data/h100 --out my-model
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from seer.cli import options
from seer.model.bundle import save_model


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    options.add_measurements(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the model's folder")
    parser.add_argument(
        "--epochs",
        type=options.whole(1, 10_000),
        default=30,
        help="passes over the data; more take longer and predict a little better (%(default)s)",
    )
    args = parser.parse_args(argv)
    from seer.training.dataset import load_dataset, load_kernels, load_survey
    from seer.training.fit import fit_model

    dataset = load_dataset(args.tables)
    kernels, survey = load_kernels(args.tables), load_survey(args.tables, dataset)
    args.out.mkdir(parents=True, exist_ok=True)
    options.say(f"training on the tables of {len(dataset.convs)} problems")
    about, arrays = fit_model(dataset, kernels, survey, args.epochs, options.Progress().show)
    save_model(args.out, about, arrays)
    options.say_saved(args.out, about)
