"""Time each problem's best predicted engines beside PyTorch's choice, and save the winners.

`seer.torch.optimize` then finds them in the pick file. A problem that has a pick is skipped, so
the same command again goes on from where a run stopped. A training step needs rows for `dgrad`
and `wgrad` too.

example:
  seer tune --problems layers.csv --picks picks.jsonl
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from seer.candidates import level_of
from seer.cli import options
from seer.errors import InputError, SeerError, require
from seer.gpu.cards import find_card
from seer.measure.job import MAX_PROBLEMS
from seer.picks import Pick
from seer.problem import COLUMNS, Conv, describe, to_row
from seer.tabular.output import carried_names, write_rows
from seer.tabular.problems import open_problems
from seer.tabular.row import ProblemRow

_RESULTS = ("candidate", "time_us", "pytorch_us", "gain_us", "workspace_bytes", "basis")


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_problems(parser, required=True)
    add("--picks", type=Path, metavar="FILE", help="default: $SEER_PICKS, or ~/.cache/seer/")
    add("--top", type=options.whole(1, 100), default=3, metavar="K", help="engines to time (3)")
    add("--workspace", type=options.size, metavar="SIZE", help="a limit, such as 256MiB")
    add("--deterministic", action="store_true", help="only engines that repeat their results")
    add("--model", type=Path, metavar="DIR", help="your own model in place of a shipped one")
    add("--again", action="store_true", help="also measure the problems that have a pick")
    add("--device", type=options.whole(0), default=0, help="which of the visible GPUs (0)")
    options.add_format(parser)


def _read(source: str) -> tuple[list[ProblemRow], Sequence[str]]:
    with open_problems(source) as table:
        rows = list(islice(table, MAX_PROBLEMS + 1))
    if len(rows) > MAX_PROBLEMS:
        raise InputError(f"{rows[-1].place}: over {MAX_PROBLEMS} problems; split the table")
    for row in rows:
        if row.candidate and level_of(row.candidate) != "engine":
            raise InputError(f"{row.place}: {row.candidate} is an algorithm, and picks are engines")
    return rows, table.extra_columns


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    _add_arguments(parser)
    args = parser.parse_args(argv)
    rows, extra_columns = _read(args.problems)
    if os.name != "posix":
        raise SeerError("measuring needs Linux")
    from seer.measure.locks import card_lock_path, locked
    from seer.torch.ahead import as_pytorch_meets_it, tune_ahead
    from seer.torch.chooser import Chooser
    from seer.torch.options import checked

    chooser = Chooser(checked(args.top, False, args.workspace, args.picks, args.model))
    chooser.check_files()
    file = chooser.pick_file
    card = find_card(args.device)
    if lack := chooser.lack_of_model(args.device):
        if args.model:
            raise InputError(f"{args.model} does not fit this machine: {lack}")
        options.say(f"{lack}, so the first ten of cuDNN's list are timed")
    asked: dict[Conv, list[ProblemRow]] = {}
    for row in rows:
        asked.setdefault(as_pytorch_meets_it(row.conv, card.has_tf32), []).append(row)

    def tuned() -> Iterator[tuple[Conv, tuple[Pick, str]]]:
        progress = require("tqdm", "torch").tqdm
        for layer, own in progress(asked.items(), unit="problems", disable=None, leave=False):
            also = [row.candidate for row in own if row.candidate]
            settings = (args.deterministic, also, args.again)
            try:
                yield layer, tune_ahead(chooser, args.device, layer, *settings)
            except MemoryError as error:
                options.warn(f"{own[0].place}: {error}")

    with locked(card_lock_path(card), lambda: options.say("waiting for the GPU")):
        results = dict(tuned())

    def cells(layer: Conv) -> list[object]:
        pick, basis = results.get(layer, (None, None))
        found = [pick and getattr(pick, name) for name in _RESULTS[:-1]]
        return [*to_row(layer).values(), *found, basis, *asked[layer][0].extras]

    columns = [*COLUMNS, *_RESULTS]
    columns += carried_names(extra_columns, columns)
    if args.format == "table":
        for layer, (pick, basis) in results.items():
            print(describe(layer))
            times = f"{pick.time_us} us; PyTorch: {pick.pytorch_us} us; {basis}"
            line = f"  {pick.candidate}: {times}"
            print(line if len(line) <= 80 else f"  {pick.candidate}:\n    {times}")
    else:
        write_rows(columns, map(cells, asked), args.format, sys.stdout)
    options.say(f"{file and file.path} has picks for {len(results)} of {len(asked)} problems")
    return int(len(results) < len(asked))
