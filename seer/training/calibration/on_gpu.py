"""Calibrate on a local GPU: measure rounds of problems, survey cuDNN, fine-tune, and test.

Each stage writes a folder of tables. One that exists is not measured again, so an interrupted run
can be resumed.
"""

import hashlib
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

from seer.core.errors import InputError, SeerError
from seer.core.gpu_names import chip_of
from seer.core.io.files import replacing
from seer.core.io.output import write_rows
from seer.core.problem import COLUMNS, to_row
from seer.cuda import cudnn
from seer.cuda.gpus import visible_gpus
from seer.generation.sets import generate
from seer.generation.streams import SampledProblem
from seer.measurement.heuristic_query import PROCESSES, provenance, survey
from seer.measurement.job import MeasureConfig, RunLimits
from seer.measurement.locks import select_gpus
from seer.measurement.shard import measure_shard
from seer.measurement.tables.heuristic_results import write_heuristic_results
from seer.prediction import user_models
from seer.prediction.model import Model
from seer.training import active_learning
from seer.training.calibration import finetune
from seer.training.calibration.procedure import Calibration, measurement_scorer
from seer.training.calibration.report import Scores
from seer.training.dataset import listed_variants, load_dataset
from seer.training.warm_start import BaseModel

DEFAULT_BUDGET_S, MIN_BUDGET_S = 300, 20
ROUND_S = 62
SURVEY_SHARE, CHECK_SHARE = 0.06, 0.12
"""The fractions of the budget for the survey and for the test set. The rounds get the rest."""

_MIX = {"networks": 5, "random": 4, "extremes": 1}
_FIRST_SEED, _SURVEY_SEED = 1000, 999
_PROBLEMS_PER_S, _QUERIES_PER_S = 22, 200
"""A little more than the fastest GPU measures, and than one CPU core can query cuDNN."""
_TIMEOUT_S = 10


def calibrate_on_gpu(
    calibration: Calibration, device: int | None, budget_s: float | None
) -> list[Scores]:
    """Measure a local GPU for about `budget_s`, fine-tune a model on that, and score it."""
    budget_s = DEFAULT_BUDGET_S if budget_s is None else budget_s
    if budget_s < MIN_BUDGET_S:
        raise InputError(f"--budget must be at least {MIN_BUDGET_S}s")
    device = choose_device(device, calibration.gpu)
    gpu = select_gpus(device)[0]
    name = calibration.gpu_name(gpu.name)
    cudnn.check_supports(gpu)
    target = {
        "device_name": gpu.name,
        "capability": list(gpu.capability),
        "gpu": name,
        "cudnn_version": cudnn.library().version,
    }
    base = calibration.read_base(target)
    guide = BaseModel(base, {**target, "sm_count": gpu.sm_count})
    guide.model.require_engines()
    folder = calibration.output_folder(target)
    tables = folder / "measurements" / user_models.name_for(target | {"gpu": gpu.name})

    run = CalibrationRun(device, tables, budget_s, calibration.warn)
    sources = run.measure_rounds(guide.model, guide.same_kernels, calibration.say)
    calibration.say("asking cuDNN what it would pick")
    sources.append(run.survey(sources))
    calibration.say("fine-tuning")
    model = finetune.fine_tune(base, sources, load_dataset(sources), calibration.progress)
    model.metadata["gpu"] = name
    calibration.say("measuring held-out problems, with the new model's picks")
    digest = hashlib.blake2b(model.arrays["timer_output"].tobytes(), digest_size=4).hexdigest()
    test_set = load_dataset([run.measure_test_set(Model(*model), digest)])
    scorer = measurement_scorer(model, base, test_set, "test")
    return calibration.adopt_unless_worse(folder, model, scorer)


def choose_device(device: int | None, name: str | None) -> int:
    """Return `device` if it is given, or else the ordinal of the named GPU, or else the first."""
    if not (gpus := visible_gpus()):
        raise InputError("this machine has no GPU to measure: give your timings with --from")
    named = (gpu.ordinal for gpu in gpus if name and chip_of(gpu.name) == chip_of(name))
    return next(named, 0) if device is None else device


def _mixed_samples(count: int, seed: int) -> Iterator[SampledProblem]:
    """Interleave the sets in whole pools, so that active learning chooses within one set."""
    sets = {name: generate(name, count, seed) for name in _MIX}
    turns = range(math.ceil(count / active_learning.POOL_SIZE / sum(_MIX.values())))
    return chain.from_iterable(
        islice(sets[name], share * active_learning.POOL_SIZE)
        for _ in turns
        for name, share in _MIX.items()
    )


class CalibrationRun:
    """The measurements of one calibration, under one folder and within one time budget."""

    def __init__(
        self, device: int, folder: Path, budget_s: float, warn: Callable[[str], None]
    ) -> None:
        """Prepare a run. With ANY_DEVICE, each stage takes the GPU that is free when it begins."""
        self._device, self._folder, self._budget_s, self._warn = device, folder, budget_s, warn
        self._gpus = select_gpus(device)
        self._gpu = self._gpus[0]

    def _write_problems(self, name: str, samples: Iterable[SampledProblem]) -> Path:
        path = self._folder / name / "problems.csv"
        if not path.exists():
            rows = (
                (*to_row(sample.conv).values(), sample.candidate, sample.source)
                for sample in samples
                if self._gpu.supports(sample.conv.dtype)
            )
            with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as out:
                write_rows((*COLUMNS, "candidate", "source"), rows, "csv", out)
        return path

    def _measure(self, problems: Path, seconds: float) -> Path:
        shard = problems.parent
        if not (shard / "measurements.parquet").exists():
            limits = RunLimits(seconds, _TIMEOUT_S, device=self._device)
            measure_shard(
                problems, shard, shard / "journal", MeasureConfig(), limits, True, self._warn
            )
        if not load_dataset([shard]).rows["timed"].any():
            shutil.rmtree(shard)  # The next run would otherwise resume from it.
            raise SeerError(
                f"no time of {shard.name} can be used, as when another process keeps the GPU busy "
                "or its clock drops. No model was changed. Run the command again to resume."
            )
        return shard

    def _problem_count(self, seconds: float) -> int:
        """Return enough problems that those in the GPU's dtypes take this long to measure."""
        return math.ceil(seconds * _PROBLEMS_PER_S * (1 if self._gpu.has_tf32 else 2))

    def measure_rounds(
        self, guide: Model, same_engines: bool, say: Callable[[str], None]
    ) -> list[Path]:
        """Measure the training problems, and return the rounds' folders.

        The guide chooses the problems and, where its engines' names hold here, further engines.
        """
        seconds = self._budget_s * (1 - SURVEY_SHARE - CHECK_SHARE)
        count = math.ceil(seconds / ROUND_S)

        def choose(number: int) -> Path:
            assert guide.engines
            sampled = _mixed_samples(
                self._problem_count(seconds / count) * active_learning.POOL_SIZE,
                _FIRST_SEED + number,
            )
            chosen = active_learning.most_informative(guide, guide.engines, sampled)
            kept = (sample for sample in chosen if same_engines or not sample.candidate)
            return self._write_problems(f"round-{number + 1}", kept)

        shards = []
        with ThreadPoolExecutor(1) as pool:
            problems = choose(0)
            for number in range(1, count + 1):
                say(f"measuring on the {self._gpu.name}: round {number} of {count}")
                next_round = pool.submit(choose, number) if number < count else None
                shards.append(self._measure(problems, seconds / count))
                problems = next_round.result() if next_round else problems
        return shards

    def survey(self, shards: list[Path]) -> Path:
        """Query cuDNN's heuristic on many more problems, and return the survey's folder."""
        folder, seconds = self._folder / "survey", self._budget_s * SURVEY_SHARE
        if not (folder / "answers.parquet").exists():
            sampled = _mixed_samples(math.ceil(seconds * PROCESSES * _QUERIES_PER_S), _SURVEY_SEED)
            convs = [sample.conv for sample in sampled if self._gpu.supports(sample.conv.dtype)]
            variants = listed_variants(load_dataset(shards))
            results = survey(convs, variants, self._gpus, PROCESSES, seconds, self._warn)
            write_heuristic_results(folder, results, provenance(self._gpu, variants))
        return folder

    def measure_test_set(self, model: Model, name: str) -> Path:
        """Measure the start of the test set with the model's picks. `name` tells models apart."""
        seconds = self._budget_s * CHECK_SHARE
        samples = generate("test", self._problem_count(seconds))
        if model.engines:
            samples = active_learning.with_picks(model, model.engines, samples)
        return self._measure(self._write_problems(f"check-{name}", samples), seconds)
