"""Make a model for your GPU or cuDNN: from a few minutes of measuring, or from timings you have.

It ends with the errors and picks on held-out rows: of the new model, of the one `before` it, and
of cuDNN's heuristic. Unless it scores worse than the one before, every command and seer.torch use
the new model from then on. An interrupted run resumes where it stopped. With PyTorch, it also times
the operators between convolutions. The model comes as one file too, for `seer gpus --install`.

examples:
  seer calibrate
  seer calibrate --from timings.csv --gpu "RTX 4090" --out my-model
"""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from seer.cli import guard, interrupts, measuring, options
from seer.core.errors import InputError, require
from seer.core.io.output import write_summary
from seer.prediction import sharing

_OPERATORS_SHARE, _MIN_OPERATORS_S = 0.25, 30
"""The operators are measured for this share of the budget, after the convolutions."""
_PERCENTAGES = ("error", "median_error", "wrong")


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--from",
        dest="tables",
        nargs="+",
        metavar="TABLE",
        help="problems with time_us or measured_us, a table of NeuSight's, or seer's measurements",
    )
    add(
        "--gpu",
        type=options.gpu_name,
        metavar="NAME",
        help="default: the local GPU, or the table's",
    )
    add("--out", type=Path, metavar="DIR", help="the model's folder; default: among your models")
    add("--base", type=Path, metavar="DIR", help="the model to start from; default: a shipped one")
    add("--budget", type=options.duration, metavar="TIME", help="how long to measure (5m)")
    measuring.add_device(parser, default=None)
    options.add_format(parser)


def _formatted(row: dict[str, Any]) -> Iterable[object]:
    for name, value in row.items():
        if isinstance(value, float):
            value = f"{value:.1%}" if name in _PERCENTAGES else f"{value:.3f}"
        yield value


def _calibrate_operators(folder: Path, device: int, budget_s: float) -> None:
    """Run `seer operators calibrate` in a new process, since its workers are forked from it."""
    if not find_spec("torch"):
        options.warn("without PyTorch, the operators between convolutions are not calibrated")
        return
    listed, device = os.environ.get("CUDA_VISIBLE_DEVICES"), max(device, 0)
    visible = {"CUDA_VISIBLE_DEVICES": listed.split(",")[device] if listed else str(device)}
    options.say(f"measuring the operators between convolutions for {budget_s:.0f} s")
    arguments = ["operators", "calibrate", "--model", str(folder), "--budget", f"{budget_s:.0f}s"]
    command = [sys.executable, "-m", "seer", *arguments]
    done = subprocess.run(command, env=os.environ | visible, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2].removeprefix("seer: error: ")
        options.warn(f"the operators between convolutions are not calibrated: {cause}")
    else:
        print(done.stdout, file=sys.stderr)


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    _add_arguments(parser)
    args = parser.parse_args(argv)
    if args.tables and (args.budget, args.device) != (None, None):
        raise InputError("--budget and --device are for measuring, and --from measures nothing")
    for module in ("pandas", "pyarrow"):
        require(module, "workflow")
    from seer.training.calibration.procedure import Calibration
    from seer.training.calibration.report import COLUMNS

    adopted: list[Path] = []
    on_interrupt = signal.getsignal(signal.SIGINT)
    calibration = Calibration(
        gpu=args.gpu,
        out=args.out,
        base=args.base,
        say=options.say,
        warn=options.warn,
        progress=options.Progress().show,
        protect_inputs=guard.protect,
        before_saving=interrupts.ignore_from_here,
        on_adopted=adopted.append,
    )
    if args.tables:
        from seer.training.calibration.from_tables import calibrate_from_tables

        rows = calibrate_from_tables(calibration, args.tables)
    else:
        from seer.training.calibration.on_gpu import (
            DEFAULT_BUDGET_S,
            calibrate_on_gpu,
            choose_device,
        )

        rows = calibrate_on_gpu(calibration, args.device, args.budget)
    cells = [list(_formatted(row) if args.format == "table" else row.values()) for row in rows]
    write_summary(COLUMNS, cells, args.format, sys.stdout)
    for folder in adopted:
        options.say(f"to share it, pass on {sharing.pack(folder)} for `seer gpus --install`")
        if not args.tables:
            signal.signal(
                signal.SIGINT, on_interrupt
            )  # The model is saved, so Ctrl-C may end this.
            budget_s = max(_OPERATORS_SHARE * (args.budget or DEFAULT_BUDGET_S), _MIN_OPERATORS_S)
            _calibrate_operators(folder, choose_device(args.device, args.gpu), budget_s)
