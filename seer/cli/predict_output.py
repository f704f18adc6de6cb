"""Print predictions: every column for programs, or a block per problem for people."""

import functools
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import chain, groupby, islice
from operator import attrgetter

from seer.core.candidates import REWRITE
from seer.core.io.aligned import WIDTH
from seer.core.io.output import carried_names, csv_line, write_for_people, write_rows
from seer.core.problem import COLUMNS, Conv, describe, to_row
from seer.core.units import format_bytes
from seer.prediction.batch import BatchPredictor, PredictionRow
from seer.prediction.explanation import Explanation
from seer.prediction.ranking import Prediction

_PREDICTION_COLUMNS = tuple(field.name for field in fields(Prediction))
_TABLE_COLUMNS = ("rank", "candidate", "time_us", "90% interval", "workspace", "deterministic")
_FIRST_LABEL = _PREDICTION_COLUMNS.index("deterministic")
_PROBLEM_CELLS = ",".join(["%s"] * len(COLUMNS))
_FAR_SLOWER = 2
_LONGEST_IN_ROW = 24
"""Longer names are those of engines. They go last in a row, or below it."""


def _print_csv(columns: Sequence[str], rows: Iterator[PredictionRow]) -> None:
    """Write what `write_rows` would, but format the cells that rows share only once."""
    labels = attrgetter("candidate", "algo", *_PREDICTION_COLUMNS[_FIRST_LABEL:-1])

    @functools.lru_cache(maxsize=1 << 14)
    def texts(cells: tuple[object, ...]) -> tuple[str, str]:
        return csv_line((cells[0] or None, cells[1])), csv_line(cells[2:])

    first, write = list(islice(rows, 1)), sys.stdout.write
    write(csv_line(columns) + "\n")
    last_number, last_extras, start = -1, None, ""
    for number, extras, conv, p, _ in chain(first, rows):
        if number != last_number or extras is not last_extras:
            # A problem's own cells need no quotation marks.
            start = (_PROBLEM_CELLS % tuple(to_row(conv).values())).replace("None", "")
            start = f"{csv_line(extras)},{start}" if extras else start
            last_number, last_extras = number, extras
        name, label = texts(labels(p))
        if p.rank is None or p.max_workspace_bytes is None:
            numbers = csv_line((p.rank, p.time_us, p.low_us, p.high_us, p.workspace_bytes))
            write(f"{start},{name},{numbers},{label},{csv_line([p.max_workspace_bytes])}\n")
        else:
            write(
                f"{start},{name},{p.rank},{p.time_us!r},{p.low_us!r},{p.high_us!r},"
                f"{p.workspace_bytes},{label},{p.max_workspace_bytes}\n"
            )


def print_rows(
    rows: Iterable[PredictionRow], extra_columns: Sequence[str], format: str, explained: bool
) -> None:
    """Print every column, in a format for programs."""
    columns = (*COLUMNS, *_PREDICTION_COLUMNS, *Explanation._fields * explained)
    columns = (*carried_names(extra_columns, columns), *columns)
    if format == "csv" and not explained:
        _print_csv(columns, iter(rows))
        return

    def flattened() -> Iterator[tuple[object, ...]]:
        cells = attrgetter(*_PREDICTION_COLUMNS[1:])
        last, problem = -1, ()
        for number, extras, conv, prediction, explanation in rows:
            if number != last:
                last, problem = number, tuple(to_row(conv).values())
            yield (
                *extras,
                *problem,
                prediction.candidate or None,
                *cells(prediction),
                *(explanation or ()),
            )

    write_rows(columns, flattened(), format, sys.stdout)


def _rounded(value: float) -> float:
    return round(value) if value >= 100 else round(value, 1)


def _cells(prediction: Prediction) -> tuple[object, ...]:
    if prediction.time_us is None or prediction.low_us is None or prediction.high_us is None:
        return (None, prediction.candidate or "none", None, None, None, None)
    return (
        *(prediction.rank, prediction.candidate, _rounded(prediction.time_us)),
        f"{_rounded(prediction.low_us)} to {_rounded(prediction.high_us)}",
        None if prediction.workspace_bytes is None else format_bytes(prediction.workspace_bytes),
        {True: "yes", False: "no", None: None}[prediction.deterministic],
    )


def _print_wrapped(text: str, indent: str = "") -> None:
    print(textwrap.fill(text, WIDTH, initial_indent=indent, subsequent_indent=indent + "  "))


def _print_explanation(name: str, explanation: Explanation) -> None:
    _print_wrapped(f"{name} runs as {explanation.runs_as}:" if explanation.runs_as else f"{name}:")
    if explanation.kernel:
        _print_wrapped(f"{explanation.kernel}", "  ")
        around = f", with {explanation.other_kernels}" if explanation.other_kernels else ""
        launches = "1 launch" if explanation.launches == 1 else f"{explanation.launches} launches"
        _print_wrapped(
            f"{explanation.blocks} blocks in {explanation.waves} waves; {launches}{around}", "  "
        )
    if explanation.bound:
        share = f"{explanation.roofline_share:.0%} of the roofline"
        _print_wrapped(f"bound by {explanation.bound}, at {share}", "  ")
    else:
        _print_wrapped("never measured on this architecture, so its kernel is unknown", "  ")


def _print_ranking(predictions: Sequence[Prediction]) -> None:
    columns, rows = list(_TABLE_COLUMNS), [_cells(prediction) for prediction in predictions]
    if any(len(prediction.candidate) > _LONGEST_IN_ROW for prediction in predictions):
        columns = ["rank", "time_us", "90% interval", "workspace", "det.", "candidate"]
        rows = [(rank, *rest, name) for rank, name, *rest in rows]
    write_for_people(columns, rows, sys.stdout)
    if tied := [
        prediction.rank for prediction in predictions if prediction.tied and prediction.rank != 1
    ]:
        ranks = ", ".join(map(str, tied))
        _print_wrapped(
            f"A tie: {'ranks' if len(tied) > 1 else 'rank'} {ranks} may be as fast as rank 1."
        )
    elif any(prediction.tied for prediction in predictions):
        print("A tie: the next in rank may be as fast.")


def _print_missing_engine(first: Prediction, fastest_us: float | None) -> None:
    if fastest_us and (not first.time_us or first.time_us > _FAR_SLOWER * fastest_us):
        _print_wrapped(
            f"The fastest engine is not listed. It takes about {_rounded(fastest_us)} us."
        )


def _extrapolation_note(predictions: Sequence[Prediction]) -> str:
    ranks = [
        str(prediction.rank)
        for prediction in predictions
        if prediction.extrapolated and prediction.rank
    ]
    if not ranks or all(prediction.extrapolated for prediction in predictions):
        return "Extrapolated: this is outside the range that was measured."
    subject = f"ranks {', '.join(ranks)} are" if len(ranks) > 1 else f"rank {ranks[0]} is"
    return f"Extrapolated: {subject} uncertain, and may be far off."


def _origin_note(prediction: Prediction) -> str:
    model = f"the {prediction.gpu} with cuDNN {prediction.cudnn_version}"
    if prediction.level == REWRITE:
        return f"Predicted from each rewrite's parts, for {model}. seer.torch times them first."
    if prediction.proposed_for:
        return (
            f"Proposed for the {prediction.proposed_for}, which has no model. The times are those "
            f"of {model}, so time the first few engines before you rely on one, as seer.plans and "
            "seer.torch do."
        )
    if prediction.basis == "spec":
        return f"Estimated for the {prediction.gpu} from its specifications."
    return f"Predicted for {model}."


def print_for_people(
    rows: Iterable[PredictionRow],
    extra_columns: Sequence[str],
    predictor: BatchPredictor,
    best_rewrite: Callable[[Conv, Prediction], Prediction | None],
) -> None:
    """Print a short ranking per problem, with notes on ties, extrapolation and other levels."""
    origins: dict[str, None] = {}
    for _, same_problem in groupby(rows, attrgetter("problem_number")):
        block = list(same_problem)
        _, extras, conv, first, _ = block[0]
        origins[_origin_note(first)] = None
        labels = (
            f"{name} {cell}" for name, cell in zip(extra_columns, extras, strict=True) if cell
        )
        if label := ", ".join(labels):
            _print_wrapped("".join(letter if letter.isprintable() else " " for letter in label))
        _print_wrapped(describe(conv))
        predictions = [row.prediction for row in block]
        _print_ranking(
            [r.prediction for r in block if r.prediction.rank or not r.explanation] or [first]
        )
        levels = {prediction.level for prediction in predictions}
        if engine := predictor.best_engine(conv):
            if "engine" not in levels:
                time_us = _rounded(engine.time_us or 0)
                _print_wrapped(f"Best engine: {engine.candidate}, {time_us} us.")
            if REWRITE not in levels and (rewrite := best_rewrite(conv, engine)):
                time_us = _rounded(rewrite.time_us or 0)
                _print_wrapped(f"Best rewrite: {rewrite.candidate}, {time_us} us by its parts.")
        elif REWRITE not in levels:
            _print_missing_engine(first, predictor.fastest_time_us(conv))
        if any(prediction.extrapolated for prediction in predictions):
            _print_wrapped(_extrapolation_note(predictions))
        for i, (*_, prediction, explanation) in enumerate(block):
            if prediction.candidate and (explanation or prediction.reason):
                print(end="\n" if explanation and not i else "")
                if prediction.reason:
                    _print_wrapped(f"{prediction.candidate} is left out: {prediction.reason}.")
                elif explanation:
                    _print_explanation(prediction.candidate, explanation)
        print()
    for note in origins:
        _print_wrapped(note)
