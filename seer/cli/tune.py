"""Time each problem's best engines and rewrites beside PyTorch's default, and save the winners.

`seer.torch.optimize` then finds them in the pick file. A problem that has a pick is skipped, so
the same command again resumes a run that was stopped. A training step needs rows for `dgrad` and
`wgrad` too.

example:
  seer tune --problems layers.csv --picks picks.jsonl
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from seer.cli import measuring, options
from seer.core.candidates import level_of
from seer.core.errors import InputError
from seer.core.io.output import carried_names, write_rows
from seer.core.io.row import ProblemRow
from seer.core.problem import COLUMNS, Conv, describe, to_row
from seer.measurement.locks import acquire_gpu, select_gpus
from seer.measurement.progress import progress

if TYPE_CHECKING:
    from seer.torch.ahead_of_time import AheadOfTimeTuner, TunedPick

_RESULT_COLUMNS = ("candidate", "time_us", "pytorch_us", "gain_us", "workspace_bytes", "basis")


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_problems(parser, required=True)
    add("--picks", type=Path, metavar="FILE", help="default: $SEER_PICKS, or ~/.cache/seer/")
    add(
        "--top",
        type=options.int_between(1, 100),
        default=3,
        metavar="K",
        help="engines to time (3)",
    )
    add("--workspace", type=options.size, metavar="SIZE", help="a limit, such as 256MiB")
    add("--deterministic", action="store_true", help="time only deterministic engines")
    add("--bias", action="store_true", help="the layers have a bias, which may be fused")
    add("--no-rewrites", action="store_true", help="time only engines")
    add("--model", type=Path, metavar="DIR", help="your own model in place of a shipped one")
    add("--again", action="store_true", help="also measure the problems that have a pick")
    measuring.add_device(parser)
    options.add_format(parser)


def _read_problems(source: str) -> tuple[list[ProblemRow], Sequence[str]]:
    rows, extra_columns = measuring.read_problems(source)
    for row in rows:
        if row.candidate and level_of(row.candidate) != "engine":
            raise InputError(f"{row.place}: {row.candidate} is an algorithm, and picks are engines")
    return rows, extra_columns


def _tune_with_progress(
    tuner: "AheadOfTimeTuner", device: int, groups: dict[Conv, list[ProblemRow]], has_bias: bool
) -> dict[Conv, "TunedPick"]:
    """Return the pick of each problem that could be timed, and warn of the others."""
    from seer.torch.ahead_of_time import UnsteadyTimingError

    results, measured = {}, 0
    with progress("tuning", len(groups), "problems") as show:
        for done, (problem, rows) in enumerate(groups.items(), 1):
            named_engines = [row.candidate for row in rows if row.candidate]
            try:
                results[problem] = tuner.tune(device, problem, named_engines, has_bias)
                measured += results[problem].basis == "measured"
            except (MemoryError, UnsteadyTimingError) as error:
                options.warn(f"{rows[0].place}: {error}")
            show(done, measured)
    return results


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    _add_arguments(parser)
    args = parser.parse_args(argv)
    rows, extra_columns = _read_problems(args.problems)
    from seer.torch.ahead_of_time import AheadOfTimeTuner, group_by_problem
    from seer.torch.options import checked_options

    settings = checked_options(
        args.top, False, args.workspace, args.picks, args.model, rewrites=not args.no_rewrites
    )
    tuner = AheadOfTimeTuner(settings, args.deterministic, args.again)
    gpus = select_gpus(args.device)
    groups = group_by_problem(rows, gpus[0].has_tf32)
    with acquire_gpu(gpus, options.warn) as gpu:
        if reason := tuner.why_no_model(gpu.ordinal):
            options.say(f"{reason}, so the first ten engines of cuDNN's list are timed too")
        results = _tune_with_progress(tuner, gpu.ordinal, groups, args.bias)

    def cells(problem: Conv) -> list[object]:
        pick, basis = results.get(problem, (None, None))
        pick_cells = [pick and getattr(pick, name) for name in _RESULT_COLUMNS[:-1]]
        return [*to_row(problem).values(), *pick_cells, basis, *groups[problem][0].extras]

    columns = [*COLUMNS, *_RESULT_COLUMNS]
    columns += carried_names(extra_columns, columns)
    if args.format == "table":
        for problem, (pick, basis) in results.items():
            print(describe(problem))
            times = f"{pick.time_us} us; PyTorch: {pick.pytorch_us} us; {basis}"
            line = f"  {pick.candidate}: {times}"
            print(line if len(line) <= 80 else f"  {pick.candidate}:\n    {times}")
    else:
        write_rows(columns, map(cells, groups), args.format, sys.stdout)
    options.say(f"{tuner.pick_file.path} has picks for {len(results)} of {len(groups)} problems")
    return int(len(results) < len(groups))
