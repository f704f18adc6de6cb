"""Distil the latency net's ensemble into one MLP, which predicts in a third of the time.

The ensemble is the *teacher*. It labels launches of surveyed problems, which were never timed, and
the *student* learns from those labels and from the measurements together.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seer.core.candidates import ALGORITHMS
from seer.core.problem import PASSES
from seer.measurement.tables.schema import WORKSPACES
from seer.prediction import nets
from seer.prediction.encoding import Arrays
from seer.prediction.engines import expand_split_k
from seer.prediction.features import COLUMN
from seer.prediction.geometry import FloatArray, normalized
from seer.prediction.kernel_model import EncodedProblems, KernelModel
from seer.prediction.weights import arrays_of
from seer.training import optimizer
from seer.training.classifier_targets import PassAlgorithm
from seer.training.dataset import Survey
from seer.training.latency_net import (
    LatencyData,
    LatencyExamples,
    ranking_weights,
    train_latency_net,
)

MIN_SURVEYED = 100_000
"""With fewer surveyed problems, a model keeps its ensemble."""

_MAX_SURVEYED = 240_000
_CHUNK = 1024
_PROMISING, _ARBITRARY = 7, 2
"""A problem's engines are drawn by their promise, and some more from all that support it."""
_PROMISE = 0.5
"""The factor on the classifier's logits in that draw, which lets in those far down its list."""
_MEASURED_COPIES = 2
_EPOCHS = 4
_CONFIG = optimizer.OptimizerConfig(learning_rate=0.005, weight_decay=0.02)
_MAY_NEED_WORKSPACE = 0.01


def _engine_launches(
    teacher: KernelModel, problems: EncodedProblems, rng: np.random.Generator
) -> tuple[NDArray[np.intp], NDArray[np.intp], FloatArray]:
    """Draw some engines for each problem. Return their rows, variants and split-K factors."""
    catalog, columns = teacher.catalog, teacher.classifier.columns
    outputs = problems.classifier_outputs
    left = (outputs[:, columns.supported] > 0) & catalog.by_pass(catalog.is_engine)[problems.passes]
    supported = left.copy()
    for count, promise in ((_PROMISING, _PROMISE), (_ARBITRARY, 0)):
        scores = promise * outputs[:, columns.fastest] + rng.gumbel(size=left.shape)
        drawn = np.where(left, -scores, np.inf).argsort(axis=1)[:, :count]
        np.put_along_axis(left, drawn, False, axis=1)
    rows, positions = (supported & ~left).nonzero()
    variants = catalog.starts[problems.passes[rows]] + positions
    return expand_split_k(teacher, problems, rows, variants)


def _algorithm_launches(
    teacher: KernelModel, problems: EncodedProblems, runs: NDArray[np.bool_]
) -> tuple[NDArray[np.intp], NDArray[np.intp], FloatArray]:
    """Return the two likeliest launches of each algorithm that `runs` marks for a problem."""
    classifier, outputs = teacher.classifier, problems.classifier_outputs
    rows, algorithms = runs.nonzero()
    dtypes = problems.features[rows, COLUMN["precision"]].astype(np.intp)
    possible = classifier.algorithm_variants(outputs, rows, algorithms, dtypes)
    kept = np.arange(len(possible.pairs)) - possible.starts[possible.pairs] < 2
    rows, variants = rows[possible.pairs[kept]], possible.variants[kept]
    return rows, variants, classifier.split_k(outputs, rows, variants)


def _labelled(
    teacher: KernelModel,
    features: NDArray[np.float32],
    runs: NDArray[np.bool_],
    scales: FloatArray,
    rng: np.random.Generator,
) -> tuple[NDArray[np.intp], LatencyExamples]:
    """Return the teacher's examples for some problems, with each one's row in `features`."""
    problems = teacher.encode(features)
    launches = (
        _engine_launches(teacher, problems, rng),
        _algorithm_launches(teacher, problems, runs),
    )
    distinct = np.unique(np.concatenate(launches, axis=1), axis=1)
    (rows, variants), split_k = distinct[:2].astype(np.intp), distinct[2]
    latency = teacher.latency(problems, rows, variants, split_k)
    outputs, (sizes, logits) = latency.outputs.mean(axis=0), latency.workspaces()
    is_engine = teacher.catalog.is_engine[variants]
    needs = np.where(is_engine, _probability(logits), np.nan)
    fastest = np.full(len(features), np.inf)
    np.minimum.at(fastest, rows, latency.log_time)
    fields = (
        normalized(latency.geometry, scales),
        latency.geometry.terms,
        latency.log_time,
        is_engine * ranking_weights(np.exp(latency.log_time - fastest[rows])),
        outputs[:, nets.KERNEL_SHARE : nets.BLOCKS + 1],
        _probability(outputs[:, nets.HELPERS]),
        needs,
        np.where(needs > _MAY_NEED_WORKSPACE, np.log(sizes), np.nan),
        latency.spread,
    )
    return rows, LatencyExamples(variants, *(array.astype(np.float32) for array in fields))


def _probability(logits: Any) -> Any:
    return (1 + np.tanh(logits / 2)) / 2


def distil(
    teacher: KernelModel,
    arrays: Arrays,
    measured: LatencyData,
    features: NDArray[np.float32],
    survey: Survey,
    algorithms: Sequence[PassAlgorithm],
    progress: optimizer.Progress,
) -> dict[str, NDArray[Any]]:
    """Return the stored arrays of a student, which starts as the first member of the teacher.

    `arrays` are the teacher's. The survey's problems are the last rows of `features`.
    """
    rng, first = np.random.default_rng(0), len(features) - len(survey.convs)
    answered = survey.rows[WORKSPACES].notna().to_numpy()
    passes = features[first:, COLUMN["pass"]]
    runs = np.column_stack(
        [
            (passes == PASSES.index(pass_)) & answered[:, ALGORITHMS[pass_].index(name)]
            for pass_, name in algorithms
        ]
    )
    # Each part has its own numbers for its problems, since a batch takes whole problems.
    examples, problems = [], []
    sources: list[NDArray[np.intp]] = []

    def add(part: LatencyExamples, rows: NDArray[np.intp], source: NDArray[np.intp]) -> None:
        examples.append(part)
        problems.append(rows + sum(map(len, sources)))
        sources.append(source)

    timed, rows = np.unique(measured.problems, return_inverse=True)
    for _ in range(_MEASURED_COPIES):
        add(measured.examples, rows, timed)
    chosen = rng.permutation(len(runs))[:_MAX_SURVEYED]
    for part in np.split(chosen, range(_CHUNK, len(chosen), _CHUNK)):
        rows, labelled = _labelled(
            teacher, features[first + part], runs[part], measured.geometry_scales, rng
        )
        add(labelled, rows, first + part)
    data = measured._replace(
        examples=LatencyExamples(*map(np.concatenate, zip(*examples, strict=True))),
        problems=np.concatenate(problems),
        inputs=measured.inputs[np.concatenate(sources)],
    )
    start = {name: array[:1] for name, array in arrays_of("timer", arrays).items()}
    del start["disagreement"]
    pretrained = optimizer.PretrainedNet(start, _CONFIG)
    return train_latency_net(data, teacher.catalog, _EPOCHS, progress, pretrained)
