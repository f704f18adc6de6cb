"""Turns what `seer.parsing.logs` has read, step times and benchmark results, into result sets."""

from collections.abc import Iterator, Sequence

from seer.analysis.comparison.result_set import (
    NAME,
    ColumnRole,
    ReadOptions,
    ResultSet,
    Sample,
)
from seer.analysis.comparison.sizes import are_sizes, size_text
from seer.analysis.comparison.summaries import TOTALS_NOTE, is_total
from seer.analysis.comparison.timing import Timing, from_repeats, from_std
from seer.analysis.comparison.words import is_baseline
from seer.core.errors import InputError, quoted
from seer.core.io.names import key_of
from seer.core.io.records import is_totals
from seer.parsing.logs.contents import (
    SIDE,
    TIME_US,
    BenchmarkResult,
    BenchmarkTable,
    Log,
    StepSeries,
)

_LEAST_TICKS = 10
"""A duration of this many ticks of the clock is right to 10%."""


def _stretches(run: StepSeries) -> Iterator[tuple[float, float]]:
    """Yield steps and their duration, joining rows that are too short for the clock's precision."""
    steps = seconds = 0.0
    for count, duration in zip(run.counts.tolist(), run.durations.tolist(), strict=True):
        if duration > _LEAST_TICKS * run.tick:
            yield count, duration
        elif run.tick:
            steps, seconds = steps + count, seconds + duration
            if seconds > _LEAST_TICKS * run.tick:
                yield steps, seconds
                steps = seconds = 0.0


def _step_samples(run: StepSeries) -> list[Sample]:
    """A stall shows in the whole run, but not in the median step."""

    def timing(steps: float, duration: float) -> Timing:
        if run.rate_unit:
            return Timing(run.items_per_step * steps / duration)
        return Timing(1e6 * duration / steps)

    if not run.durations.sum() > 0:
        return []
    whole = timing(float(run.counts.sum()), float(run.durations.sum()))
    steps = [timing(*stretch) for stretch in _stretches(run)] or [whole]
    side = f"run {run.number}"
    return [Sample(("whole run", side), whole), Sample(("median step", side), from_repeats(steps))]


def has_value(table: BenchmarkTable, name: str) -> bool:
    """Return whether `--time` can choose this value."""
    names = {
        table.value_name,
        *(other for result in table.results for other in result.other_values),
    }
    return key_of(name) in map(key_of, names)


def _timing(result: BenchmarkResult, other_value: str | None, label: str) -> Timing | None:
    value, std = result.value, result.std
    if other_value and value is not None:
        others = {key_of(name): other for name, other in result.other_values.items()}
        value, std = others.get(key_of(other_value)), None
    if value is None:
        return None
    if not (value == 0 or 1e-30 < value < 1e30):
        raise InputError(f"{label}: {quoted(result.name)} has the time {value}")
    repeats = result.repeats if result.repeats and 0 < result.repeats < 1e18 else None
    return (
        from_std(value, std, repeats)
        if std is not None and 0 <= std < 1e30
        else Timing(value, repeats)
    )


def _benchmark_set(
    table: BenchmarkTable, label: str, runs_are_sides: bool, options: ReadOptions
) -> ResultSet:
    cases = [result for result in table.results if not is_totals([result.name])] or table.results
    notes = [TOTALS_NOTE] * (len(cases) < len(table.results))
    results = [x for x in table.results if is_total([x.name]) or not is_totals([x.name])] or cases
    other_value = (
        None if key_of(options.time or "") in ("", key_of(table.value_name)) else options.time
    )
    if table.value_name:
        notes.append(f"Compared by {other_value or table.value_name}.")
    columns = {NAME: [result.name for result in results]}
    roles = {NAME: ColumnRole.NAME}

    def add(name: str, cells: list[str], role: ColumnRole) -> None:
        while name in columns:
            name += "_"
        columns[name], roles[name] = cells, role

    for name in dict.fromkeys(name for result in results for name in result.parameters):
        cells = [size_text(result.parameters.get(name, "")) for result in results]
        add(name, cells, ColumnRole.SIZE if are_sizes(cells) else ColumnRole.NAME)
    for name in dict.fromkeys(name for result in results for name in result.conditions):
        add(name, [result.conditions.get(name, "") for result in results], ColumnRole.CONDITION)
    if len({result.run for result in results}) > 1:
        role = ColumnRole.CONDITION if runs_are_sides else ColumnRole.OTHER
        add(SIDE, [f"run {result.run}" for result in results], role)
    samples = []
    for result, *cells in zip(results, *columns.values(), strict=True):
        timing = _timing(result, other_value, label)
        samples.append(Sample(tuple(cells), timing, "" if timing else result.failure or "no time"))
    is_log = SIDE in roles
    return ResultSet(
        label, roles, samples, table.unit, table.title, "log" if is_log else "table", notes
    )


def _order_sides_like_first(result_sets: Sequence[ResultSet]) -> None:
    """If a log's first table starts with the baseline, make its later tables do so too."""
    with_sides = [result_set for result_set in result_sets if SIDE in result_set.columns]
    for later in with_sides[1:]:
        model, sides, i = with_sides[0].values(SIDE), later.values(SIDE), later.index_of(SIDE)
        if len(model) == len(sides) == 2 and (
            sides == model[::-1] or (is_baseline(*model) and is_baseline(*sides[::-1]))
        ):
            later.samples.sort(key=lambda sample: sample.cells[i] != sides[1])


def result_sets_of(log: Log, label: str, alone: bool, options: ReadOptions) -> list[ResultSet]:
    """`alone` says that the file is to hold both sides, which may then be its runs."""
    runs_are_sides = alone or bool(options.sides)
    result_sets = []
    if samples := [sample for run in log.runs for sample in _step_samples(run)]:
        role = ColumnRole.CONDITION if runs_are_sides else ColumnRole.OTHER
        unit = log.runs[0].rate_unit or TIME_US
        columns = {NAME: ColumnRole.NAME, SIDE: role}
        result_sets.append(ResultSet(label, columns, samples, unit, "steps", "log"))
    tables = [table for table in log.benchmarks if len(table.results) > bool(samples)]
    result_sets += [_benchmark_set(table, label, runs_are_sides, options) for table in tables]
    if not result_sets:
        what = "sensor readings, which `seer diagnose` reads" if log.readings else "no results"
        raise InputError(f"{label} holds {what}, and so no times to compare")
    if alone and not options.sides:
        _order_sides_like_first(result_sets)
    return result_sets
