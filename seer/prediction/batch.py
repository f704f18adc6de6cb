"""Predict a table of problems in batches, with the warnings and explanations of `seer predict`."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, groupby, islice
from typing import NamedTuple

from seer.core.candidates import ALGORITHMS, level_of
from seer.core.gpu_names import short_name
from seer.core.io.row import ProblemRow
from seer.core.problem import Conv, as_cudnn_runs_it, element_counts, tensor_bytes
from seer.core.units import format_bytes
from seer.prediction.algorithms import TOO_MANY_ELEMENTS
from seer.prediction.explanation import ENGINES_ONLY, Explanation, explain, why_unsupported
from seer.prediction.lookup import choose_engine_model, choose_model
from seer.prediction.model import Model
from seer.prediction.ranking import (
    REFUSED,
    Constraints,
    Prediction,
    Ranking,
    cudnn_to_ask,
    rank_problems,
)
from seer.prediction.registry import find_spec
from seer.prediction.screening import screen

_PROBLEMS_PER_BATCH = 256
_MAX_RANKED_TOGETHER = 1024

_Group = list[ProblemRow]
"""The input rows that are ranked together: one problem, and any candidates named for it."""


class PredictionRow(NamedTuple):
    """One row of the output of `seer predict`."""

    problem_number: int
    """Rows with the same number were ranked together."""
    extras: tuple[object, ...]
    """The cells of the input row's other columns."""
    conv: Conv
    prediction: Prediction
    explanation: Explanation | None = None


_new_row = functools.partial(tuple.__new__, PredictionRow)
"""Makes a row from a tuple of all its fields, in half the time."""


def _groups(rows: Iterable[ProblemRow]) -> Iterator[_Group]:
    """Group adjacent rows that name candidates of one problem. Any other row stands alone."""
    for conv, adjacent in groupby(rows, lambda row: row.candidate and row.conv):
        while group := list(islice(adjacent, _MAX_RANKED_TOGETHER if conv else 1)):
            yield group


def _batches(groups: Iterator[_Group]) -> Iterator[list[_Group]]:
    batch, rows = [], 0
    for group in groups:
        batch.append(group)
        rows += len(group)
        if len(batch) == _PROBLEMS_PER_BATCH or rows > _MAX_RANKED_TOGETHER:
            yield batch
            batch, rows = [], 0
    if batch:
        yield batch


class BatchPredictor:
    """Predicts rows of problems in batches, so that a table of any length takes the same memory."""

    def __init__(
        self,
        gpu: str | None,
        model_folder: str | None,
        constraints: Constraints,
        with_explanations: bool,
        warn: Callable[[str], None],
        cudnn_version: str | None = None,
    ) -> None:
        self._gpu, self._model_folder, self._cudnn_version = gpu, model_folder, cudnn_version
        if constraints.level == "engine":
            self._model = self._engine_model
        else:
            self._model = model = choose_model(gpu, model_folder, "algo", cudnn_version)
            if model.basis == "spec":
                warn(
                    f"the {model.gpu} was never measured, so these are rough estimates: "
                    "`seer calibrate` on that GPU makes a model of it in minutes"
                )
            elif cudnn_version not in (None, model.cudnn_version):
                warn(
                    f"there is no model for cuDNN {cudnn_version}, so the algorithms' times are "
                    f"those of {model.cudnn_version}"
                )
        spec = None if self._model.proposes_for else find_spec(self._model.device_name)
        if spec and self._model.basis == "spec" and spec.assumed_rates:
            warn(spec.assumed_rates_warning())
        self._memory_bytes = spec.memory_gib * 2**30 if spec else math.inf
        self._constraints = constraints
        self._with_explanations = with_explanations
        self._warn = warn
        self._warned: set[str] = set()
        self._problem_numbers = count()

    @functools.cached_property
    def _engine_model(self) -> Model:
        """The model for the rows that name an engine. The GPU's preferred one may have none."""
        return choose_engine_model(
            self._gpu, self._model_folder, self._cudnn_version, may_start_cuda=True
        )

    def predict(self, rows: Iterable[ProblemRow]) -> Iterator[PredictionRow]:
        """Yield the output rows, problem by problem in the order of the input."""
        for model, groups in groupby(_groups(rows), self._model_for):
            local = cudnn_to_ask(model, self._constraints, self._cudnn_version, may_start_cuda=True)
            for batch in _batches(groups):
                convs = [group[0].conv for group in batch]
                names = [[row.candidate for row in group if row.candidate] for group in batch]
                rankings = rank_problems(model, self._constraints, convs, names, local)
                for group, ranking in zip(batch, rankings, strict=True):
                    yield from self._output_rows(group, ranking)

    def best_engine(self, conv: Conv) -> Prediction | None:
        """Return a problem's fastest engine, unless it would be a mere proposal."""
        if self._model.basis == "spec":
            return None
        model = self._engine_model
        if model.engines is None or model.proposes_for:
            return None
        constraints = replace(self._constraints, level="engine", top=1)
        local = cudnn_to_ask(model, constraints, self._cudnn_version, may_start_cuda=True)
        (ranking,) = rank_problems(model, constraints, [conv], [()], local)
        return next(iter(ranking.of_all()), None)

    def fastest_time_us(self, conv: Conv) -> float | None:
        """Estimate the fastest engine of a GPU that was never measured, whatever its name there."""
        model, constraints = self._model, self._constraints
        if model.basis != "spec" or not model.transfer or constraints.workspace is not None:
            return None
        fastest = functools.partial(model.transfer.fastest, deterministic=constraints.deterministic)
        (screened,) = screen(model, [as_cudnn_runs_it(conv)], fastest)
        return screened.estimates[0].time_us if screened.estimates else None

    def _model_for(self, group: _Group) -> Model:
        names_engine = group[0].candidate and any(
            level_of(row.candidate or "") == "engine" for row in group
        )
        return self._engine_model if names_engine else self._model

    def _output_rows(self, group: _Group, ranking: Ranking) -> list[PredictionRow]:
        number, named = next(self._problem_numbers), group[0].candidate is not None
        conv, first = ranking.conv, group[0]
        if (size := tensor_bytes(conv)) > self._memory_bytes:
            text = f"its tensors take {format_bytes(size)}, which the {self._model.gpu} cannot hold"
            self._warn_once(first, text, topic="memory")
        if named:
            pairs = self._rank_named(group, ranking)
            rows = [PredictionRow(number, row.extras, conv, result) for row, result in pairs]
        else:
            results = self._rank_all(first, ranking)
            rows = [_new_row((number, first.extras, conv, result, None)) for result in results]
        return _explained(rows, ranking, named) if self._with_explanations else rows

    def _rank_all(self, row: ProblemRow, ranking: Ranking) -> list[Prediction]:
        if self._constraints.level == "engine":
            self._warn_about_engines(row)
        if self._constraints.workspace is not None and (excluded := ranking.costly_exclusion()):
            self._warn_once(
                row,
                f"the workspace limit rules out {excluded.candidate}, at a high cost. Its "
                "workspace is only an estimate: ask cuDNN whether it fits",
                topic=excluded.candidate if excluded.algo is not None else "an engine",
            )
        if predictions := ranking.of_all():
            return predictions
        model, empty = ranking.model, ranking.unranked("")
        cause = "no candidate can run it as demanded"
        if ranking.screened.barred:
            cause = str(empty.reason)
        elif empty.level == "algo" and max(element_counts(ranking.conv)) >= TOO_MANY_ELEMENTS:
            cause = ENGINES_ONLY
        if model.transfer and ranking.conv.dtype not in model.transfer.dtypes:
            cause = f"the {model.gpu} has no {ranking.conv.dtype}"
        self._warn_once(row, f"{cause}, so its row is empty")
        return [replace(empty, reason=cause)]

    def _rank_named(self, group: _Group, ranking: Ranking) -> list[tuple[ProblemRow, Prediction]]:
        names = [row.candidate or "" for row in group]
        pairs = [(group[i], prediction) for i, prediction in ranking.of_named(names)]
        for row, prediction in pairs:
            if ranking.model.best_only:
                self._warn_once(row, "this model times no candidate but the best")
            elif prediction.level == "engine":
                self._warn_about_engines(row)
        return pairs

    def _warn_about_engines(self, row: ProblemRow) -> None:
        model, target = self._engine_model, self._engine_model.proposes_for
        if model.engines is None:
            self._warn_once(row, "this model has no engines, so these have no time")
        elif target and not self._cudnn_version:
            local = target.cudnn_version if model.is_of(target.gpu) else short_name(target.gpu)
            self._warn_once(
                row,
                f"the times of the {model.gpu} with cuDNN {model.cudnn_version} do not hold for "
                f"this machine's {local}, so these engines are proposals to be timed",
            )

    def _warn_once(self, row: ProblemRow, message: str, topic: str = "") -> None:
        if (topic := topic or message) not in self._warned:
            self._warned.add(topic)
            self._warn(f"{row.place}: {message}")


def _explained(rows: list[PredictionRow], ranking: Ranking, named: bool) -> list[PredictionRow]:
    """Add explanations and, unless candidates were named, a row for each unranked algorithm."""
    model, conv, allowed = ranking.model, ranking.cudnn_conv, ranking.allowed()
    names = [estimate.candidate for estimate in allowed]
    explanations = dict(zip(names, explain(model, conv, allowed), strict=True))
    if not named and ranking.constraints.level == "algo":
        rows = [row for row in rows if row.prediction.candidate] + [
            rows[0]._replace(prediction=ranking.unranked(name))
            for name in ALGORITHMS[conv.pass_]
            if name not in explanations
        ]

    def with_explanation(row: PredictionRow) -> PredictionRow:
        prediction = row.prediction
        if prediction.reason == REFUSED and prediction.level == "algo":
            reason = why_unsupported(model, conv, prediction.candidate)
            prediction = replace(prediction, reason=reason)
        explanation = explanations.get(prediction.candidate, Explanation())
        return row._replace(prediction=prediction, explanation=explanation)

    return list(map(with_explanation, rows))
