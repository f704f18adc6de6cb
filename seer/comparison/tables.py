"""A table of names or sizes and times, in the layouts that people save."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from seer.comparison import columns as names
from seer.comparison.columns import Measure
from seer.comparison.quantities import NUMBER, TIME_UNIT, magnitude, size_text
from seer.comparison.sheet import SIDE, TIME, Reading, Request, Role, Sheet
from seer.comparison.timing import Timing, of_deviation, of_interval, of_range
from seer.errors import InputError, quoted
from seer.tabular.cells import cell_text
from seer.tabular.columns import key_of
from seer.tabular.numbers import in_column, mark_of_column
from seer.tabular.records import Records
from seer.tabular.times import FAILURES, disturbed, succeeded
from seer.units import MICROSECONDS

MAX_ROWS = 1_000_000
_CELL = re.compile(
    rf"\+?({NUMBER})\s*({TIME_UNIT})?(?:\s*(?:\u00b1|\+/?-)\s*({NUMBER})\s*({TIME_UNIT})?)?", re.I
)
_CENTRES = ("", "median", "mean", "min")
_BASELINES = {"baseline", "base", "reference", "ref", "original", "before", "old"}
"""Beside a plain `time_ms`, such a column is the other side. Any other is passed over."""
_SPREADS = ("deviation", "error", "min", "max", "low", "high")


class NoTimes(InputError):
    """What looked like a table has no column of times, so it may be a part of a log."""


@lru_cache(maxsize=1 << 14, typed=True)
def _scalar(cell: Hashable) -> str:
    if isinstance(cell, float):  # Typed, so in a spelling that leaves no doubt.
        text = "" if math.isnan(cell) else repr(cell).removesuffix(".0")
        return text + "0" if re.fullmatch(r"\d+\.\d{3}", text) else text
    return "" if cell is None else cell_text(str(cell))


def _text(cell: object) -> str:
    if type(cell) is list:
        return f"[{', '.join(map(_text, cell))}]"
    return str(cell) if type(cell) is dict else _scalar(cell)


class Grid:
    """A table's cells as text, by the column."""

    def __init__(self, records: Records) -> None:
        self.place, self.thousands_mark = records.place, records.thousands_mark
        self.places: list[str] = []
        self.cells: dict[str, list[str]] = {name: [] for name in records.names}
        if twice := [name for name, n in Counter(records.names).items() if name and n > 1]:
            raise InputError(f"{self.place}: two columns are named {quoted(twice[0])}")
        for place, own, cells in islice(records.rows, MAX_ROWS + 1):
            row = dict(zip(own, cells, strict=True))
            self.places.append(place)
            for name, column in self.cells.items():
                column.append(_text(row.get(name)))
        if len(self.places) > MAX_ROWS:
            raise InputError(f"{self.places[-1]}: over {MAX_ROWS:,} rows")
        if not self.places:
            raise InputError(f"{self.place}: the table has no rows")

    def find(self, *keys: str) -> str | None:
        return next((name for name in self.cells if key_of(name) in keys), None)

    def is_numeric(self, name: str) -> bool:
        """Mostly, so that a damaged cell is reported rather than changing its column's meaning."""
        filled = [c for c in self.cells[name][:1000] if c and c.lower() not in FAILURES]
        numbers = sum(bool(_CELL.fullmatch(cell.strip("[]").split(", ")[0])) for cell in filled)
        return 2 * numbers >= len(filled) > 0


class _Series(NamedTuple):
    """The columns about one subject: its times, which are several for repeats, and their spread."""

    centres: list[str]
    others: dict[str, str]


def _measures(grid: Grid, request: Request, known: Mapping[str, Role]) -> dict[str, Measure]:
    numeric = [name for name in grid.cells if name not in known and grid.is_numeric(name)]
    found = {
        name: measure
        for name in grid.cells
        if name not in known
        and (measure := names.measure_of(name))
        and (name in numeric or (measure.scale and not measure.subject))
    }
    if request.time:
        if not (name := grid.find(key_of(request.time))):
            raise InputError(f"{grid.place}: no column {quoted(request.time)}, which --time names")
        own = found.get(name, Measure("", "", None))
        spread = {
            other: measure._replace(subject="")
            for other, measure in found.items()
            if measure.subject == own.subject and measure.statistic in ("deviation", "error")
        }
        return spread | {name: own._replace(subject="", statistic="")}
    for name in numeric:
        united = any((m := _CELL.fullmatch(c)) and (m[2] or m[4]) for c in grid.cells[name][:50])
        if name not in found and (names.is_repeat(name) or united):
            found[name] = Measure("" if names.is_repeat(name) else name, "", None)
    if timed := {name: measure for name, measure in found.items() if not measure.rate}:
        return timed
    if found:
        rate = next(iter(found.values())).rate
        return {name: measure for name, measure in found.items() if measure.rate == rate}
    if grid.find(*names.UNITS) and (name := grid.find("value")):
        return {name: Measure("", "", None)}
    rest = [name for name in numeric if name != next(iter(grid.cells)) and not names.role_of(name)]
    return {name: Measure(name, "", None) for name in rest} if len(rest) > 1 else {}


def _series(grid: Grid, measures: Mapping[str, Measure]) -> dict[str, _Series]:
    found = {}
    for subject in dict.fromkeys(measure.subject for measure in measures.values()):
        own = {name: m.statistic for name, m in measures.items() if m.subject == subject}
        if centre := [statistic for statistic in _CENTRES if statistic in own.values()]:
            centres = [name for name, statistic in own.items() if statistic == centre[0]]
            if not all(re.search(r"\d", name) for name in centres):
                centres = centres[:1]
            found[subject] = _Series(centres, {s: name for name, s in own.items()})
    if not found:
        raise NoTimes(
            f"{grid.place}: no column of times, such as time_ms or 'Latency (us)'; "
            "name one with --time"
        )
    if "" not in found:
        return found
    if _BASELINES & found.keys():
        return {subject or own.centres[0]: own for subject, own in found.items()}
    ends = {end: found[end].centres[0] for end in ("low", "high") if end in found}
    return {"": _Series(found[""].centres, found[""].others | ends)}


class _Times:
    """Reads the cells of times, in microseconds where a unit is given."""

    def __init__(self, grid: Grid, measures: Mapping[str, Measure]) -> None:
        self._grid, self._measures = grid, measures
        numbers = [n for name in measures for c in grid.cells[name] for n in re.findall(NUMBER, c)]
        self._mark = mark_of_column(numbers, grid.thousands_mark)
        self._units, self._spread = grid.find(*names.UNITS), grid.find("spread")
        self._count = grid.find(*names.COUNTS)
        if not self._count and any(m.statistic == "deviation" for m in measures.values()):
            name = grid.find("n", "samples", "iterations", "iters")
            alike = name and len(set(grid.cells[name])) == 1
            self._count = name if alike else None
        self.scaled: set[bool] = set()

    def _read(self, name: str, at: int, text: str, scale: float | None) -> tuple[float, ...]:
        """The value, and the deviation where the cell has one."""
        try:
            if not (cell := _CELL.fullmatch(text)):
                raise InputError(f"{quoted(text)} is not a time; leave a failed run's time empty")
            unit = cell[2] or cell[4] or (self._grid.cells[self._units][at] if self._units else "")
            if unit and unit.lower() not in MICROSECONDS:
                raise InputError(f"{quoted(unit)} is not a unit of time")
            scale = MICROSECONDS[unit.lower()] if unit else self._measures[name].scale or scale
            self.scaled.add(scale is not None)
            values = [in_column(cell[1], self._mark) * (scale or 1)]
            if cell[3]:
                own = MICROSECONDS[cell[4].lower()] if cell[4] else scale or 1
                values.append(in_column(cell[3], self._mark) * own)
            if not all(value == 0 or 1e-30 < value < 1e30 for value in values):
                raise InputError(f"{quoted(text)} is not a time")
        except InputError as error:
            raise InputError(f"{self._grid.places[at]}, column {quoted(name)}: {error}") from None
        return tuple(values)

    def timings(self, series: _Series, at: int) -> Iterator[Timing]:
        cells, scale = self._grid.cells, self._measures[series.centres[0]].scale
        count = size_text(cells[self._count][at]) if self._count else ""
        repeats = int(count) if count.isdecimal() and len(count) < 18 else None
        other = {
            statistic: self._read(name, at, cells[name][at], scale)[0]
            for statistic, name in series.others.items()
            if statistic in _SPREADS and cells[name][at]
        }
        spread = cells[self._spread][at].replace(",", ".") if self._spread else ""
        for name in series.centres:
            listed = cells[name][at].startswith("[")
            texts = cells[name][at].strip("[]").split(", ") if listed else [cells[name][at]]
            for text in texts:
                if not text or text.lower() in FAILURES:
                    continue
                value, *deviation = self._read(name, at, text, scale)
                if deviation or "deviation" in other:
                    yield of_deviation(value, (deviation or [other["deviation"]])[0], repeats)
                elif "error" in other and value:
                    yield Timing(value, repeats, other["error"] / value)
                elif other.get("low") and other.get("high"):
                    yield of_interval(value, other["low"], other["high"])
                elif "min" in other and "max" in other:
                    yield of_range(value, abs(other["max"] - other["min"]), repeats)
                elif repeats and re.fullmatch(r"\d{1,3}(\.\d+)?", spread):
                    yield of_range(value, value * float(spread), repeats)
                else:
                    yield Timing(value, repeats)

    def is_count(self, name: str) -> bool:
        return name == self._count


def _are_sizes(cells: Sequence[str]) -> bool:
    return all(magnitude(size_text(cell)) is not None for cell in set(cells) if cell)


def _roles(grid: Grid, measures: Mapping[str, Measure], times: _Times) -> dict[str, Role]:
    """Of unknown columns, numbers after the times are taken for results."""
    roles: dict[str, Role] = {}
    after = False
    for name, cells in grid.cells.items():
        after = after or name in measures
        if name in measures or not any(cells):
            continue
        role, sized = names.role_of(name), _are_sizes(cells)
        if times.is_count(name) or (names.measure_of(name) and grid.is_numeric(name)):
            role = Role.OTHER
        elif role is None and sized:
            whole = not any("." in size_text(cell) for cell in set(cells))
            role = Role.SIZE if not after or (whole and not roles) else Role.OTHER
        elif role is None:
            stamped = re.match(r"\d{1,4}[-/.]\d\d[-/.]\d|\d\d?:\d\d", cells[0])
            role = Role.OTHER if stamped else Role.CONDITION
        elif role in (Role.NAME, Role.SIZE):
            role = Role.SIZE if sized else Role.NAME
        roles[name] = role
    if not {Role.NAME, Role.SIZE} & set(roles.values()):
        for name in roles:
            key, cells = key_of(name), grid.cells[name]
            if key == "id" or (key in ("", "unnamed0") and not _are_sizes(cells)):
                roles[name] = Role.NAME
            elif key in ("count", "iterations", "iters") and len(set(cells)) > 1:
                roles[name] = Role.SIZE
    return roles


def _split_sizes(grid: Grid, roles: dict[str, Role]) -> None:
    """Names such as `copy/1024` and `copy n=1024` hold a size."""
    for name in [name for name, role in roles.items() if role is Role.NAME]:
        parts = [re.fullmatch(r"(.+?)(?:/|\W+[nN]=|\W+size=)(\d+)", c) for c in grid.cells[name]]
        if any(parts) and Role.SIZE not in roles.values() and "size" not in grid.cells:
            cells = zip(parts, grid.cells[name], strict=True)
            grid.cells[name] = [part[1] if part else cell for part, cell in cells]
            grid.cells["size"] = [part[2] if part else "" for part in parts]
            roles["size"] = Role.SIZE


def _one_spelling(grid: Grid, name: str, role: Role) -> list[str]:
    cells, first = grid.cells[name], dict[str, str]()
    spellings = {}
    for cell in dict.fromkeys(cells):
        plain = unicodedata.normalize("NFKC", cell)
        if role is not Role.SIZE:
            spellings[cell] = first.setdefault(plain.casefold(), cell)
        else:
            spellings[cell] = size_text(plain, grid.thousands_mark)
    return [spellings[cell] for cell in cells]


def _failure(status: str, flags: str) -> str:
    if not succeeded(status):
        return status
    return "disturbed" if disturbed(flags) else ""


def _notes_on_times(
    measures: Mapping[str, Measure], series: Mapping[str, _Series]
) -> Iterator[str]:
    used = [name for own in series.values() for name in own.centres]
    spreads = [
        name for own in series.values() for kind, name in own.others.items() if kind in _SPREADS
    ]
    if left := [
        name for name, m in measures.items() if not m.statistic and name not in used + spreads
    ]:
        yield f"The times are {', '.join(used)}, not {', '.join(left)}: --time chooses."
    if any({"low", "high"} <= own.others.keys() for own in series.values()):
        yield "The uncertainty of predictions comes from their 90% intervals."


def read_grid(
    grid: Grid, label: str, request: Request, known: Mapping[str, Role] | None = None
) -> Sheet:
    """`known` has the roles of all columns that count, where the table's kind settles them."""
    measures = _measures(grid, request, known or {})
    series, times = _series(grid, measures), _Times(grid, measures)
    roles = _roles(grid, measures, times)
    if known:
        roles = dict(known) | {name: Role.OTHER for name in roles if name not in known}
    elif request.size and (name := grid.find(key_of(request.size))):
        roles[name] = Role.SIZE
    else:
        _split_sizes(grid, roles)
    notes = list(_notes_on_times(measures, series))
    cells = [_one_spelling(grid, name, role) for name, role in roles.items()]
    for (name, role), spelled in zip(roles.items(), cells, strict=True):
        if role in (Role.NAME, Role.CONDITION):
            merged = [
                both for both in zip(spelled, grid.cells[name], strict=True) if both[0] != both[1]
            ]
            notes += [
                f"Taken as one: {quoted(one)} and {quoted(other)}." for one, other in merged[:1]
            ]
    empty = [""] * len(grid.places)
    status, flags = (grid.cells.get(grid.find(key) or "\0", empty) for key in ("status", "flags"))
    wide, readings = len(series) > 1, []
    for at in range(len(grid.places)):
        own, failure = tuple([column[at] for column in cells]), _failure(status[at], flags[at])
        for subject, columns in series.items():
            row = (*own, subject) if wide else own
            timings = [] if failure else list(times.timings(columns, at))
            readings += [Reading(row, timing) for timing in timings]
            if not timings:
                why = failure or grid.cells[columns.centres[0]][at].lower() or "no time"
                readings.append(Reading(row, None, why))
    if wide:
        roles[next(name for name in (SIDE, "part", "\0") if name not in roles)] = Role.CONDITION
    if len(times.scaled) > 1:
        raise InputError(f"{grid.place}: some times have a unit and some have none")
    unit = next(iter(measures.values())).rate or (TIME if True in times.scaled else "")
    unknown = [n for n, role in roles.items() if role is Role.OTHER and not names.is_known(n)]
    if unknown and not known:
        notes.append(f"Not matched by: {', '.join(unknown)}.")
    return Sheet(label, roles, readings, unit, notes=notes)
