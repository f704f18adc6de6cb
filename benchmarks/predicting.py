"""Measure the time and memory of predicting, each beside a baseline from the same run.

On a machine with a GPU, one library call is compared with cuDNN's own heuristic query.

example:
  python benchmarks/predicting.py --gpu H100
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from processes import run

import seer
from seer.core.candidates import LEVELS
from seer.core.problem import as_cudnn_runs_it
from seer.cuda import cudnn
from seer.cuda.engines import OperationGraph
from seer.cuda.gpus import visible_gpus
from seer.cuda.legacy_api import LegacyProblem
from seer.generation.sets import generate

SEER = ["-m", "seer"]
ONE_PROBLEM = ["--input", "32x64x56x56", "--filter", "128x3x3", "--pad", "1", "--dtype", "fp16"]
SEED = 2_000_000
COLD_RUNS = 9
TABLE_LENGTHS = {"algo": (10_000, 30_000), "engine": (2_000, 8_000)}


def cold_start(model: list[str], level: str) -> None:
    predict = [*SEER, "predict", *model, *ONE_PROBLEM, "--level", level]
    commands = (["-c", "import numpy"], predict)
    runs = [[run(*command) for command in commands] for _ in range(COLD_RUNS + 1)][1:]
    numpy_s, seer_s = (statistics.median(pair[i].wall_s for pair in runs) for i in (0, 1))
    peak = max(pair[1].peak_mb for pair in runs)
    print(
        f"{level}, cold start: {seer_s * 1e3:.0f} ms and {peak:.0f} MB; "
        f"import numpy: {numpy_s * 1e3:.0f} ms; ratio {seer_s / numpy_s:.2f}"
    )


def median_us(
    call: Callable[[seer.Conv], object],
    convs: Sequence[seer.Conv],
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    times = []
    for conv in convs:
        start = clock()
        call(conv)
        times.append(clock() - start)
    return statistics.median(times) * 1e6


def heuristic_query(level: str) -> Callable[[seer.Conv], object]:
    """Return a function that builds a problem's descriptors and gets cuDNN's first pick."""
    cudnn.preload_dependencies()
    handle = cudnn.library().new_handle(0)
    if level == "algo":
        return lambda conv: LegacyProblem(as_cudnn_runs_it(conv)).heuristic(handle)
    return lambda conv: next(
        OperationGraph(as_cudnn_runs_it(conv), handle).heuristic_configs(), None
    )


def one_call(gpu: str | None, folder: str | None, level: str) -> None:
    """Time `seer.predict` and cuDNN's query on problems that are new to both, after a warm-up."""
    convs = [sample.conv for sample in generate("networks", 600, SEED + LEVELS.index(level))]
    warm_up, timed = convs[:200], convs[200:]

    def predict(conv: seer.Conv) -> object:
        return seer.predict(conv, gpu, model=folder, level=level)

    median_us(predict, warm_up)
    if not visible_gpus():
        cpu_us = median_us(predict, timed, time.thread_time)
        print(f"{level}, one call: {cpu_us:.0f} us of CPU time; cuDNN's query needs a GPU")
        return
    seer_us = median_us(predict, timed)
    query = heuristic_query(level)
    median_us(query, warm_up)
    cudnn_us = median_us(query, timed)
    print(
        f"{level}, one call: {seer_us:.0f} us; cuDNN's heuristic query, with its descriptors: "
        f"{cudnn_us:.0f} us; ratio {seer_us / cudnn_us:.2f}"
    )


def table(model: list[str], level: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for length in TABLE_LENGTHS[level]:
            path = str(Path(folder) / "problems.csv")
            run(*SEER, "generate", "random", f"--count={length}", f"--seed={SEED}", "--out", path)
            options = ["--problems", path, "--level", level, "--format", "csv"]
            cpu_s, wall_s, peak, _ = run(*SEER, "predict", *model, *options)
            print(
                f"{level}, table of {length}, one core: {length / wall_s:.0f} a second, "
                f"{length / cpu_s:.0f} a second of CPU time, {peak:.0f} MB"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--gpu")
    which.add_argument("--model")
    args = parser.parse_args()
    model = ["--model", args.model] if args.model else ["--gpu", args.gpu]
    for level in LEVELS:
        cold_start(model, level)
        one_call(args.gpu, args.model, level)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for level in LEVELS:
        table(model, level)


if __name__ == "__main__":
    main()
