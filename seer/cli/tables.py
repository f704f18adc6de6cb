"""Merge measured shards of one card into measurements, kernels and counters tables.

example:
  seer tables results/shards --out results/tables --csv
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from seer.cli import options


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("shards", nargs="+", type=Path, metavar="DIR", help="a shard, or a folder of shards")
    add("--out", required=True, type=Path, metavar="DIR")
    add("--csv", action="store_true", help="write each table as CSV too")
    add(
        "--kernel-share",
        type=options.share,
        default=1.0,
        metavar="SHARE",
        help="of the problems that keep all their kernels; the rest keep each call's main one",
    )
    args = parser.parse_args(argv)
    from seer.tables.io import find_tables
    from seer.tables.merge import merge

    for path in find_tables([shard for shard in args.shards if shard.is_dir()], "answers"):
        options.warn(f"{path} is a survey, which is not merged: keep it, and train on it too")
    counts = merge(args.shards, args.out, args.kernel_share, args.csv, options.warn)
    options.say(f"{args.out}: " + ", ".join(f"{rows} {name}" for name, rows in counts.items()))
