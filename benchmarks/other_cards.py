"""Fit the scaling to GPUs that were never measured, and score it on what each fit left out.

PUBLIC has the folders `timm`, with the tables that benchmarks/timm_steps.py reads, and `neusight`,
with a100.csv.gz, v100.csv.gz and p100.csv.gz (github.com/sitar-lab/NeuSight, MIT). TRACES is from
benchmarks/timm_steps.py. It takes some minutes, and needs neither a GPU nor timm.

No fit sees the frozen held-out families of networks, nor NeuSight's layers of the test split.

example:
  python benchmarks/other_cards.py public traces --write
"""

import argparse
import functools
import json
import math
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm_steps
from fit_scaling import Example, Problem, layer_calls, step_calls
from timm_steps import Timing

from seer.cli import options
from seer.core.io.files import write_text
from seer.core.io.output import write_rows
from seer.core.problem import Conv
from seer.core.resources import project_file
from seer.generation.splits import HELD_OUT_FAMILIES, split_of
from seer.network import wall_time
from seer.network.step_ops import StepOp
from seer.network.step_predictor import StepPredictor
from seer.prediction import scaling
from seer.prediction.from_specs import from_spec
from seer.prediction.geometry import FloatArray
from seer.prediction.model import Model, read_model
from seer.prediction.ranking import Constraints, rank_problems
from seer.prediction.registry import REFERENCE_GPU, find_model, find_spec
from seer.prediction.scaling import Constants
from seer.prediction.specs import GpuSpec, shipped_specs
from seer.training.calibration.timings import read_timings
from seer.training.dataset import load_dataset
from seer.training.evaluate import with_predictions

FOLDS = 4
LAYER_IMPORTANCE = 0.02
"""What one of NeuSight's layers counts in a fit, beside a whole step."""
FITTED_LAYERS_ONE_IN = 4
BASE = read_model(find_model(REFERENCE_GPU))
NO_ERRORS = {"convolution": 0, "same_gpu": (0, 0), "other_gpu": (0, 0)}
COLUMNS = ("what is left out", "count", "mean error", "median error", "in the interval")

Row = tuple[object, ...]


def spec_of(gpu: str) -> GpuSpec:
    spec = find_spec(gpu, shipped_specs())
    assert spec
    return spec


def score_row(title: str, predicted: Iterable[Sequence[float]], measured: Any) -> Row:
    """Score predictions, which are each a time and the ends of its interval."""
    time_us, low_us, high_us = np.array(list(predicted)).T
    errors, inside = abs(time_us / measured - 1), (low_us <= measured) & (measured <= high_us)
    return (
        title,
        len(errors),
        *(f"{x:.1%}" for x in (errors.mean(), np.median(errors), inside.mean())),
    )


class Layers(NamedTuple):
    """NeuSight's timings of one GPU."""

    gpu: GpuSpec
    convs: list[Conv]
    time_us: FloatArray
    overhead_us: FloatArray
    """The host's part of each time, which grows with the row's number."""
    splits: np.ndarray

    @classmethod
    def read(cls, path: Path) -> "Layers":
        timings = read_timings([str(path)], None, options.warn)
        convs, time_us = [x.conv for x in timings.rows], np.array([x.time_us for x in timings.rows])
        # The quickest calls in each stretch of rows are nearly all overhead.
        stretches = np.array_split(np.arange(len(convs)), 20)
        lowest = [time_us[rows].min() for rows in stretches]
        line = np.polyfit([rows.mean() for rows in stretches], lowest, 1)
        overhead_us = np.polyval(line, np.arange(len(convs))).clip(0)
        splits = np.array(list(map(split_of, convs)))
        return cls(spec_of(timings.device_name or ""), convs, time_us, overhead_us, splits)

    def rows_of(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def example(self) -> Example:
        rows = self.rows_of("train")[::FITTED_LAYERS_ONE_IN]
        calls = layer_calls([self.convs[i] for i in rows], [1] * len(rows))
        return Example(self.gpu, calls, self.time_us[rows], self.overhead_us[rows])

    def predicted(self, constants: Constants, split: str) -> FloatArray:
        """Return the first row of `seer predict` for each layer, as a time and its interval."""
        model, convs = Model(*from_spec(BASE, self.gpu, constants)), self.convs
        taken = [convs[i] for i in self.rows_of(split)]
        rankings = rank_problems(model, Constraints(), taken, [()] * len(taken))
        return np.array([ranking.allowed()[0][:3] for ranking in rankings])


class PredictedStep(NamedTuple):
    timing: Timing
    step_us: float
    interval: Callable[[float], tuple[float, float]]
    """The interval under a shared error."""

    def needed_error(self) -> float:
        """Return the least shared error under which the interval holds the measured time."""
        low_us, high_us = self.interval(0)
        own = math.log(high_us / low_us) / 2
        return math.sqrt(max(0, math.log(self.timing.time_us / self.step_us) ** 2 - own**2))


def predict_steps(
    timings: Sequence[Timing], traces: dict[Any, list[StepOp]], constants: Constants
) -> Iterator[PredictedStep]:
    """Predict wall times as `seer network` does."""

    @functools.cache
    def predictor(gpu: str) -> StepPredictor:
        return StepPredictor(
            gpu, Model(*from_spec(BASE, spec_of(gpu), constants)), constants=constants
        )

    for timing in timings:
        ops, of_gpu = traces[timing.step], predictor(timing.gpu)
        estimates, host_us = of_gpu.estimate(ops), wall_time.host_times_us(ops, of_gpu)
        device_us = [op.calls * item.time_us for op, item in zip(ops, estimates, strict=True)]
        interval = functools.partial(wall_time.wall_range_us, ops, host_us, estimates)
        yield PredictedStep(timing, wall_time.wall_us(ops, host_us, device_us), interval)


def shared_errors(steps: Sequence[PredictedStep]) -> list[float]:
    """Return the errors under which 90% of the intervals hold, in inference and in training."""
    inference, training = (
        [step.needed_error() for step in steps if step.timing.step.train == train]
        for train in (False, True)
    )
    return [round(float(np.quantile(x, 0.9)), 3) for x in (inference, training or inference)]


def step_row(title: str, steps: Sequence[PredictedStep], errors: Callable[[Timing], Any]) -> Row:
    predicted = [(x.step_us, *x.interval(errors(x.timing)[x.timing.step.train])) for x in steps]
    return score_row(title, predicted, np.array([step.timing.time_us for step in steps]))


def pairs_row(title: str, steps: Sequence[PredictedStep]) -> Row:
    """Count the pairs of GPUs that are put in the wrong order, by one network's throughput."""
    alike = defaultdict(list)
    for (step, _, _, time_us), step_us, _ in steps:
        alike[step._replace(batch=0)].append((time_us / step.batch, step_us / step.batch))
    right = [(a[0] < b[0]) == (a[1] < b[1]) for x in alike.values() for a, b in combinations(x, 2)]
    return (
        f"{title}: pairs of GPUs in the wrong order",
        len(right),
        f"{1 - np.mean(right):.1%}",
        "",
        "",
    )


def fold_of(timing: Timing) -> int:
    return zlib.crc32(timing.step.family.encode()) % FOLDS


def h200_row(constants: Constants) -> Row:
    dataset = load_dataset([project_file("data/h200/test")])
    rows = dataset.rows[dataset.rows["level"] == "engine"]
    rows = with_predictions(Model(*from_spec(BASE, spec_of("H200"), constants)), dataset, rows)
    rows = rows[rows["timed"] & rows["seer_time_us"].notna()]
    predicted = rows[["seer_time_us", "seer_low_us", "seer_high_us"]].to_numpy(float)
    return score_row("the H200: its engines", predicted, rows["time_us"].to_numpy(float))


class Study:
    """The public timings, and the fits that leave some of them out."""

    def __init__(self, public: Path, traces: Path) -> None:
        traced = [
            x for x in timm_steps.read_timings(public / "timm") if x.step.path(traces).exists()
        ]
        self.traces = {
            step: timm_steps.read_trace(step, traces) for step in {x.step for x in traced}
        }
        self.frozen = [x for x in traced if x.step.family in HELD_OUT_FAMILIES]
        self.timings = [x for x in traced if x.step.family not in HELD_OUT_FAMILIES]
        self.layers = list(map(Layers.read, sorted((public / "neusight").glob("*.csv*"))))
        if not self.timings or not self.layers:
            sys.exit(f"{public} lacks timm's or NeuSight's tables, or {traces} has no trace")
        calls = {step: step_calls(self.traces[step]) for step in {x.step for x in self.timings}}
        examples = [Example(spec_of(x.gpu), calls[x.step], x.time_us) for x in self.timings]
        self._problem = Problem([*examples, *(layers.example() for layers in self.layers)])
        self.gpus = sorted({timing.gpu for timing in self.timings})

    def fit(self, without_gpu: str = "", without_fold: int = -1) -> dict[str, Any]:
        taken = [x.gpu != without_gpu and fold_of(x) != without_fold for x in self.timings]
        of_layers = [LAYER_IMPORTANCE * (x.gpu.gpu != without_gpu) for x in self.layers]
        weights = self._problem.fit(np.array([*taken, *of_layers]))
        training_gpus = sorted({x.gpu for x in self.timings if x.step.train})
        return {
            "gpus": self.gpus,
            "training_gpus": training_gpus,
            "errors": NO_ERRORS,
            "weights": weights,
        }

    def left_out(self, gpu: str = "", fold: int = -1) -> list[PredictedStep]:
        """Predict one GPU's steps or one fold's families, by a fit that did not see them."""
        timings = [x for x in self.timings if x.gpu == gpu or fold_of(x) == fold]
        return list(predict_steps(timings, self.traces, self.fit(gpu, fold)))

    def layer_rows(self) -> tuple[list[Row], float]:
        """Score each GPU's layers by a fit without them, and return the error for the interval."""
        fits, needed, rows = [self.fit(layers.gpu.gpu) for layers in self.layers], [], []
        for layers, constants in zip(self.layers, fits, strict=True):
            taken = layers.rows_of("validation")
            device_us = (layers.time_us - layers.overhead_us)[taken]
            ratios = device_us / layers.predicted(constants, "validation")[:, 0]
            needed.append(abs(np.log(ratios[device_us > layers.overhead_us[taken]])))
        for i, (layers, constants) in enumerate(zip(self.layers, fits, strict=True)):
            error = np.quantile(np.concatenate(needed[:i] + needed[i + 1 :]), 0.9)
            constants["errors"] = NO_ERRORS | {"convolution": error}
            predicted, taken = layers.predicted(constants, "test"), layers.rows_of("test")
            title, time_us = f"NeuSight's {layers.gpu.gpu}", layers.time_us[taken]
            with_host = predicted + layers.overhead_us[taken, None]
            rows.append(score_row(f"{title}: as published", predicted, time_us))
            rows.append(score_row(f"{title}: with its host's overhead added", with_host, time_us))
        return rows, round(float(np.quantile(np.concatenate(needed), 0.9)), 3)


def step_rows(
    title: str, steps: Sequence[PredictedStep], group: Callable[[Timing], object]
) -> Iterator[Row]:
    """Score steps in all and by table. Each group's interval comes from the other groups."""
    errors = {
        key: shared_errors([step for step in steps if group(step.timing) != key])
        for key in {group(step.timing) for step in steps}
    }
    yield step_row(title, steps, lambda timing: errors[group(timing)])
    for table in sorted({step.timing.table for step in steps}):
        of_table = [step for step in steps if step.timing.table == table]
        yield step_row(f"  {table}", of_table, lambda timing: errors[group(timing)])
    yield pairs_row(title, steps)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("public", type=Path, metavar="PUBLIC")
    parser.add_argument("traces", type=Path, metavar="TRACES")
    parser.add_argument("--write", action="store_true", help="replace the shipped constants")
    args = parser.parse_args()
    study = Study(args.public, args.traces)
    by_family = [step for fold in range(FOLDS) for step in study.left_out(fold=fold)]
    by_gpu = [step for gpu in study.gpus for step in study.left_out(gpu)]
    layer_rows, layer_error = study.layer_rows()
    same_gpu, other_gpu = shared_errors(by_family), shared_errors(by_gpu)
    # Only one GPU has timings of training, so the fit without it knew nothing of training.
    other_gpu[1] = round(math.hypot(same_gpu[1], other_gpu[0]), 3)
    errors = {"convolution": layer_error, "same_gpu": same_gpu, "other_gpu": other_gpu}
    constants = study.fit() | {"errors": errors}
    if args.write:
        credit = {
            "fitted_to": [
                "github.com/huggingface/pytorch-image-models",
                "github.com/sitar-lab/NeuSight",
            ]
        }
        lines = [f"{json.dumps(name)}: {json.dumps(x)}" for name, x in constants["weights"].items()]
        head = json.dumps(credit | constants | {"weights": {}}).removesuffix("}}")
        write_text(scaling.CONSTANTS, head + "\n" + ",\n".join(lines) + "\n}}\n")
    rows = [
        *step_rows("families", by_family, fold_of),
        *step_rows("a GPU", by_gpu, lambda x: x.gpu),
    ]
    if frozen := list(predict_steps(study.frozen, study.traces, constants)):
        rows += [step_row("the frozen families", frozen, lambda _: same_gpu)]
    print(f"{len({x.step.family for x in study.timings})} fitted families, errors {errors}")
    write_rows(COLUMNS, [*rows, h200_row(constants), *layer_rows], "table", sys.stdout)


if __name__ == "__main__":
    main()
