"""Rank a problem's rewrites as `seer predict --level rewrite` shows them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from seer.core.candidates import REWRITE
from seer.core.errors import InputError
from seer.core.io.row import ProblemRow
from seer.core.problem import Conv, as_cudnn_runs_it, with_resolved_dtype
from seer.prediction.batch import PredictionRow
from seer.prediction.estimates import RankedEstimates
from seer.prediction.model import Model
from seer.prediction.ranking import Constraints, Prediction, Ranking
from seer.prediction.rewrites import Incumbent, RewriteEstimate, estimate_rewrites

FROM_PARTS = "parts"
"""The basis of a rewrite's time, which is added up from those of its steps."""

_PROBLEMS_PER_BATCH = 64


def _ranking(
    model: Model, constraints: Constraints, conv: Conv, found: Iterable[RewriteEstimate]
) -> Ranking:
    estimates = RankedEstimates(sorted(item.estimate for item in found), extrapolated=False)
    return Ranking(model, constraints, conv, as_cudnn_runs_it(conv), estimates)


def _predictions(ranking: Ranking) -> list[Prediction]:
    return [replace(item, level=REWRITE, basis=FROM_PARTS) for item in ranking.of_all()]


def rank_rewrites(
    model: Model, constraints: Constraints, conv: Conv, to_beat_us: float = float("inf")
) -> list[Prediction]:
    """Return the rewrites of a problem, fastest first, or only those that may beat a time."""
    conv = with_resolved_dtype(conv, model.has_tf32)
    (found,) = estimate_rewrites(model, [Incumbent(conv, to_beat_us)], constraints)
    return _predictions(_ranking(model, constraints, conv, found))


def rewrite_rows(
    model: Model, constraints: Constraints, rows: Iterable[ProblemRow]
) -> Iterator[PredictionRow]:
    """Yield the rows of a table's rewrites. A problem that has none gets an empty row."""
    numbered = enumerate(rows)
    while batch := list(islice(numbered, _PROBLEMS_PER_BATCH)):
        if named := next((row for _, row in batch if row.candidate), None):
            raise InputError(f"{named.place}: the level rewrite takes no candidate")
        problems = [Incumbent(with_resolved_dtype(row.conv, model.has_tf32)) for _, row in batch]
        results = estimate_rewrites(model, problems, constraints)
        for (number, row), (conv, *_), found in zip(batch, problems, results, strict=True):
            ranking = _ranking(model, constraints, conv, found)
            empty = replace(ranking.unranked(""), level=REWRITE, reason="no rewrite applies")
            for prediction in _predictions(ranking) or [empty]:
                yield PredictionRow(number, row.extras, conv, prediction)
