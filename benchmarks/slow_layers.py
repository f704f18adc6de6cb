"""Time the problems of some tables with PyTorch's default, `cudnn.benchmark` and `seer tune`.

It needs a GPU and PyTorch, and prints CSV, in microseconds on the device. `cudnn.benchmark` may
search for minutes, so it comes last, and takes the problems with the quickest default first. A
time that is missing has its `reason`.

example:
  python benchmarks/slow_layers.py layers.csv
"""

import argparse
import csv
import math
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from seer.core.errors import SeerError
from seer.core.io.problems import open_problems
from seer.core.problem import Conv, describe
from seer.cuda.gpus import find_gpu
from seer.plans.tuning import Tuner
from seer.torch import cuda
from seer.torch.ahead_of_time import AheadOfTimeTuner, cudnn_flags_for, group_by_problem
from seer.torch.autotuner import TorchTestbed
from seer.torch.options import OptimizeOptions
from seer.torch.rewriting.survey import in_worker
from seer.torch.selector import EngineSelector

COLUMNS = ("label", "problem", "default_us", "benchmark_us", "seer_us", "candidate", "reason")
PROPOSALS = 3
"""As many as `seer tune` times by default."""

Row = dict[str, Any]


def tuned(problem: Conv) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        options = OptimizeOptions(measure=PROPOSALS, picks=f"{folder}/picks.jsonl")
        pick, _ = AheadOfTimeTuner(options, deterministic=False, again=True).tune(0, problem, ())
    return {"default_us": pick.pytorch_us, "seer_us": pick.time_us, "candidate": pick.candidate}


def _pytorch_us(problem: Conv) -> float:
    with cuda.on_device(0), cudnn_flags_for(problem, False), torch.no_grad():
        builder = EngineSelector(OptimizeOptions(picks=False)).builder(0, problem, False)
        if builder.may_overrun:
            raise SeerError("PyTorch's call may write past its result")
        testbed = TorchTestbed(builder, 0, replay=True)
        time_us, _ = Tuner(builder.handle, builder, testbed).time_alone(testbed.run_baseline, False)
        return round(time_us, 1)


def searched(problem: Conv) -> Row:
    """Time `cudnn.benchmark`'s choice. A new thread starts with an empty plan cache in PyTorch."""
    torch.backends.cudnn.benchmark = True
    with ThreadPoolExecutor(1) as pool:
        return {"benchmark_us": pool.submit(_pytorch_us, problem).result()}


def _columns(result: Row | SeerError) -> Row:
    return {"reason": str(result)} if isinstance(result, SeerError) else result


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("tables", nargs="+", metavar="TABLE", help="their first extra column labels a problem")
    add("--timeout", type=float, default=20, help="give up on a search after this long (20)")
    args = parser.parse_args(argv)
    rows: dict[Conv, Row] = {}
    for source in args.tables:
        with open_problems(source) as table:
            for problem, (row, *_) in group_by_problem(table, find_gpu(0).has_tf32).items():
                rows[problem] = {"label": next(iter(row.extras), ""), "problem": describe(problem)}
    for problem, result in in_worker(tuned, rows, args.timeout):
        rows[problem] |= _columns(result)
    out = csv.DictWriter(sys.stdout, COLUMNS, lineterminator="\n")
    out.writeheader()
    order = sorted(rows, key=lambda problem: rows[problem].get("default_us", math.inf))
    for problem, result in in_worker(searched, order, args.timeout):
        out.writerow(_columns(result) | rows[problem])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
