"""A table with a row for each step, or for every so many, and its duration, rate or time."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from seer.errors import InputError
from seer.logs import moments
from seer.logs.contents import Clock, Floats, Readings, Run
from seer.logs.lines import Warn
from seer.logs.smi import SensorColumns
from seer.logs.table import SECONDS, Labels, Table, groups, quantity, unit_of

_A_STEP = "(step|iter|iteration|it|batch)"
_UNIT = f"({'|'.join(SECONDS)})"
_IN_UNIT = f"(_(in_)?{_UNIT})?"
_STEPS = (
    r"((global|train|training)_(per_)?)?(step|iter|iteration)s?(_(no|nr|num|number|id|idx|index))?",
    r"it|batch(_(idx|index|id))?",
    r"epoch",
)
_DURATION = (
    rf"(train_(per_)?)?({_A_STEP}_?(time|duration|latency)|duration|latency|dt|time_per_{_A_STEP})"
    rf"{_IN_UNIT}|{_UNIT}_per_{_A_STEP}|{_A_STEP}_{_UNIT}"
)
_MOMENT = rf"(time_?stamp|ts|date_?time|(unix|epoch|end)_time|unix){_IN_UNIT}"
_EITHER = (
    rf"(t|time|(time_)?elapsed|(elapsed|wall|total|run|cumulative)(_?(clock|time))*)"
    rf"{_IN_UNIT}|{_UNIT}"
)
"""Titles that people give both to a step's duration and to the time since the start."""
_RATE = r"(\w+_)?(throughput|speed|ips|fps)|\w+_per_(s|sec|second)"
_STEP_RATE = rf"{_A_STEP}s?_per_\w+"
_GROUP = r"run(_id|_name)?|rank|worker|gpu"
_FINE_DIGITS = 7


class _Layout(NamedTuple):
    step: int | None
    duration: int | None
    moment: int | None
    either: int | None
    rate: int | None


def _layout(table: Table) -> _Layout:
    steps = (table.find(pattern) for pattern in _STEPS)
    step = next((column for column in steps if column is not None), None)
    return _Layout(step, *map(table.find, (_DURATION, _MOMENT, _EITHER, _RATE)))


def fits(table: Table) -> bool:
    step, *times = _layout(table)
    if step is None:
        # A profiler's table has durations too, but none that is said to be a step's.
        step = times[0]
        if step is None or not (len(table.keys) == 1 or re.search(_A_STEP, table.keys[step])):
            return False
    if all(column is None for column in times):
        return False
    # A title that names the columns in a sentence is followed by the true header.
    return all(map(quantity, table.sample(step)[:1]))


def _resolution(values: Floats) -> float:
    """The last decimal place that the printed values use."""
    for digits in range(_FINE_DIGITS):
        slack = 4 * np.spacing(np.abs(values).max())
        if np.all(np.abs(values - values.round(digits)) <= slack):
            return float(10.0**-digits)
    return 0.0


def _counts_up(times: Floats, steps: Floats) -> bool:
    """Whether times are those since a start. Real durations go down about as often as up."""
    changes = np.diff(times)[np.diff(steps) > 0]
    changes = changes[~np.isnan(changes)]
    if not len(changes) or np.mean(changes < 0) > 0.02:
        return False
    if np.nanmin(times) > 1e9:
        return True
    grows = np.nanmax(times) >= min(3, len(times) / 2) * np.nanmin(times) or np.nanmin(times) > 2
    return bool(grows and np.sum(changes > 0) >= min(8, len(changes)))


def _pauses_included(durations: Floats, counts: Floats, ends: Floats) -> tuple[Floats, Floats]:
    """Durations and ends that agree, where a table has both. A pause may lie between steps."""
    gaps = np.diff(ends)
    usual = float(np.median(gaps))
    if abs(np.median(durations / counts) - usual) < abs(np.median(durations) - usual) / 10:
        durations = durations / counts  # Each is the total since the row before.
    if np.abs(gaps - durations[:-1]).sum() < np.abs(gaps - durations[1:]).sum() / 2:
        ends = ends + durations  # The times are those at which steps began.
    unseen = np.r_[0, np.diff(ends) - durations[1:]]
    unseen -= np.median(unseen)
    is_pause = unseen > 3 * max(usual, _resolution(ends), np.median(durations))
    return durations + np.where(is_pause, unseen, 0), ends


def _stretches(
    steps: Floats, labels: Floats, known: Floats
) -> Iterator[np.typing.NDArray[np.intp]]:
    """The rows of each run. One begins where the steps start again."""
    for rows in groups(labels):
        rows = rows[~np.isnan(steps[rows] + known[rows])]
        if len(np.unique(steps[rows])) == len(rows):
            rows = rows[steps[rows].argsort()]
        rows = rows[np.diff(steps[rows], prepend=np.inf) != 0]
        yield from np.split(rows, 1 + np.flatnonzero(np.diff(steps[rows]) < 0))


def read(table: Table, warn: Warn) -> list[Run]:
    layout, sensors = _layout(table), SensorColumns(table)
    readers: dict[int, Callable[[str], float]] = dict(sensors.readers)
    clocks: dict[int, Clock | None] = {}
    for column in (layout.duration, layout.moment, layout.either):
        if column is not None and (sample := table.sample(column)):
            clocks[column] = moments.clock_of(sample[0])
            in_seconds = partial(table.seconds, scale=unit_of(table.keys[column]))
            readers[column] = moments.moment if clocks[column] else in_seconds
    readers |= {column: table.number for column in (layout.step, layout.rate) if column is not None}
    if (group := table.find(_GROUP)) is not None:
        readers[group] = Labels().number
    columns = table.columns(readers or {0: table.number}, warn)
    size = len(next(iter(columns.values())))
    steps = np.arange(1.0, size + 1) if layout.step is None else columns[layout.step]
    labels = np.zeros(size) if group is None else columns[group]

    duration, end = (at if at in clocks else None for at in (layout.duration, layout.moment))
    if layout.either in clocks:
        order = np.concatenate(list(_stretches(steps, labels, columns[layout.either])))
        if clocks[layout.either] or _counts_up(columns[layout.either][order], steps[order]):
            end = layout.either if end is None else end
        elif duration is None:
            duration = layout.either
    paces, in_seconds_known = None, True
    if duration is not None:
        paces = columns[duration]
    elif layout.rate is not None and end is None:
        rates = columns[layout.rate]
        paces = 1 / np.where(rates > 1e-12, rates, np.nan)
        in_seconds_known = bool(re.fullmatch(_STEP_RATE, table.keys[layout.rate]))
    known = sum((times for times in (paces, columns.get(end, None)) if times is not None), steps)  # type: ignore[arg-type]

    values, runs = sensors.of(columns), list[Run]()
    for rows in _stretches(steps, labels, known):
        if len(rows) < 2 or (paces is None and end is None):
            continue
        counts = np.diff(steps[rows])
        counts = np.r_[np.clip(steps[rows[0]], 1, counts[0]), counts]
        if end is not None:
            ends, clock = _ends(columns[end][rows], clocks[end])
        if paces is None:
            durations, errors = np.diff(ends).clip(0), np.full(len(rows) - 1, _resolution(ends))
            rows, counts, ends = rows[1:], counts[1:], ends[1:]
        else:
            durations, errors = paces[rows] * counts, np.zeros(len(rows))
            if duration is not None and np.median(paces[rows]) < 10 * _resolution(paces[rows]):
                errors += _resolution(paces[rows]) * counts * (np.ptp(paces[rows]) > 0) / 2
            if end is None:
                ends, clock = durations.cumsum(), Clock.OWN
            else:
                durations, ends = _pauses_included(durations, counts, ends)
        own = {sensor: column[rows] for sensor, column in values.items()}
        readings = Readings(table.name, "0", ends - durations / 2, clock, own) if own else None
        runs.append(
            Run(
                *(table.name, len(runs) + 1, steps[rows], counts, durations, errors),
                *(in_seconds_known, ends, clock, readings),
            )
        )
    if not runs:
        raise InputError(f"{table.name}: a step log needs two steps with a time, at the least")
    return runs


def _ends(times: Floats, clock: Clock | None) -> tuple[Floats, Clock]:
    if clock is Clock.DAY:
        return moments.past_midnight(times), clock
    if clock is None and (unix := moments.unix_seconds(times)) is not None:
        return unix, Clock.UNIX
    return times, clock or Clock.OWN
