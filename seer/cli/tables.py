"""Merge measured shards of one GPU into measurements, kernels and counters tables.

The tables of `seer sweep` are merged too, each sweep into its own folder unless it is the only
input. Sweeps keep all their kernels, or none with a --kernel-share of 0.

example:
  seer tables results/shards --out results/tables --csv
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from seer.cli import guard, options


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("shards", nargs="+", type=Path, metavar="DIR", help="a shard, or a folder of shards")
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for the merged tables")
    add("--csv", action="store_true", help="write each table as CSV too")
    add(
        "--kernel-share",
        type=options.share,
        default=1.0,
        metavar="SHARE",
        help="the share of problems that keep all their kernels; the rest keep each call's longest",
    )
    args = parser.parse_args(argv)
    from seer.measurement.tables.io import find_tables
    from seer.measurement.tables.merge import merge
    from seer.measurement.tables.schema import MEASURED

    folders = [shard for shard in args.shards if shard.is_dir()]
    if args.kernel_share < 1:  # A shard may be merged into, but not thinned in place.
        guard.protect(find_tables(folders, "kernels"))
    if not args.kernel_share:
        guard.protect(find_tables(folders, "sweep_kernels"))
    for path in find_tables(folders, "answers"):
        options.warn(f"{path} is a survey, which is not merged: keep it, and train on it too")
    for path in find_tables(folders, "rewrites"):
        options.warn(f"{path} is not merged: `seer measure --level rewrite` adds to such a table")
    if sweeps := find_tables(folders, "sweep"):
        from seer.sweep.table import merge_sweeps

        only_sweeps = not any(find_tables(args.shards, name) for name in MEASURED)
        merged = merge_sweeps(sweeps, args.out, args.csv, args.kernel_share, only_sweeps)
        for folder, rows in merged.items():
            options.say(f"{folder}: {rows} points of a sweep")
        if only_sweeps:
            return
    with options.working("merging"):
        counts = merge(args.shards, args.out, args.kernel_share, args.csv, options.warn)
    options.say(f"{args.out}: " + ", ".join(f"{rows} {name}" for name, rows in counts.items()))
