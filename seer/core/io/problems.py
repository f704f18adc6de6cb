"""Streams a table of problems as validated rows."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from seer.core.candidates import BEST, candidate_name
from seer.core.errors import InputError, quoted
from seer.core.io.cells import text_of
from seer.core.io.columns import (
    DILATE,
    PER_AXIS,
    PROBLEMS,
    REQUIRED,
    bare_key,
    field_of,
    fields_of,
    has_other_use,
    may_count_from_zero,
)
from seer.core.io.problem_cells import parse_cell
from seer.core.io.records import MAX_COLUMNS, Record, Records
from seer.core.io.row import ProblemRow
from seer.core.io.shape_columns import expand_shapes
from seer.core.io.side_columns import SideColumnError, SideColumns
from seer.core.io.tables import open_table
from seer.core.problem import Conv, as_cudnn_runs_it

_candidate_name = lru_cache(maxsize=4096)(candidate_name)
_SAMPLE_ROWS = 100
_KNOWN_CELLS = 512
_ZERO = re.compile(r"(^|[(\[x* ]|[(\[].*,)0(?![0-9])")


def _fields(place: str, names: tuple[str, ...], carried: tuple[str, ...]) -> Sequence[str | None]:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{place}: over {MAX_COLUMNS} columns")
    try:
        return fields_of(names, carried)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _with_other_uses(records: Records) -> tuple[Records, tuple[str, ...]]:
    """Also return the columns, such as a `format` of `onnx`, whose first cell shows another use."""
    undecided = {name for name in records.names if has_other_use(name, "") is not None}
    sample, carried = [], []
    for record in islice(records.rows, _SAMPLE_ROWS) if undecided else ():
        sample.append(record)
        for name, cell in zip(record.names, record.cells, strict=True):
            if name in undecided and (text := text_of(cell)):
                undecided.remove(name)
                carried += [name] if has_other_use(name, text) else []
        if not undecided:
            break
    return records._replace(rows=chain(sample, records.rows)), tuple(carried)


def _with_dilation_base(records: Records, fields: Sequence[str | None]) -> tuple[Records, bool]:
    """Also return whether a 0 in the first rows shows that dilations count from 0, as oneDNN's."""
    columns = {
        name: field
        for name, field in zip(records.names, fields, strict=False)
        if str(field).startswith("dilation") and may_count_from_zero(name, records.names)
    }
    sample = list(islice(records.rows, _SAMPLE_ROWS)) if columns else []

    def has_zero(record: Record) -> bool:
        cells = dict(zip(record.names, map(text_of, record.cells), strict=True))
        is_1d = any(field_of(name) == "h" and not text for name, text in cells.items())
        # A 0 may also fill the column of an axis that the row does not have.
        unused = ("dilation_d", "dilation_h") if is_1d else ("dilation_d",)
        texts = (cells.get(name, "") for name, field in columns.items() if field not in unused)
        return any(_ZERO.search(text) for text in texts)

    return records._replace(rows=chain(sample, records.rows)), any(map(has_zero, sample))


def _gather_axes(values: dict[str, Any]) -> None:
    """Spread `kernel_size` over the axes, and join columns such as `pad_h` and `pad_w`."""
    axes = "dhw" if "d" in values else "hw" if "h" in values else "w"
    if sizes := values.pop("kernel_size", None):
        if len(sizes) not in (1, len(axes)):
            raise InputError(f"kernel_size has {len(sizes)} values, but the input is {len(axes)}D")
        values.update(zip("srt"[: len(axes)], reversed(sizes * 3), strict=False))
    for field in PER_AXIS:
        default = 0 if "pad" in field else 1
        given = {axis: values.pop(key) for axis in "dhw" if (key := f"{field}_{axis}") in values}
        for axis, value in given.items():
            if axis not in axes and value != default:
                raise InputError(f"{field}_{axis} is given, but {axis} is empty")
        if given and (field not in values or any(given.values())):
            values[field] = tuple(given.get(axis, default) for axis in axes)


class _RowReader:
    """Reads the rows that share one header."""

    def __init__(
        self,
        record: Record,
        fields: Sequence[str | None],
        extra_columns: tuple[str, ...],
        thousands_mark: str,
        check_cells: bool,
        dilation_from_zero: bool,
    ) -> None:
        self._thousands_mark = thousands_mark
        self._fields = [(i, field) for i, field in enumerate(fields) if field]
        self._columns = [(i, field, dict[str, object]()) for i, field in self._fields]
        """The same, with the values of the first texts in each column."""
        self._side_columns = SideColumns(record.names, fields, check_cells) or None
        self._has_shapes = "input_shape" in fields or "weight_shape" in fields
        self._has_axes = any(
            field == "kernel_size" or field[-2:] in ("_d", "_h", "_w") for _, field in self._fields
        )
        self._dilations = {
            field: record.names[i]
            for i, field in self._fields
            if field.startswith("dilation")
            and (
                DILATE.fullmatch(bare_key(record.names[i]))
                or (dilation_from_zero and may_count_from_zero(record.names[i], record.names))
            )
        }
        """The fields that count from 0, or that may, with their columns."""
        self._dilation_from_zero = dilation_from_zero
        carried: dict[str, list[int]] = {}
        for i, field in enumerate(fields):
            if not field:
                carried.setdefault(record.names[i], []).append(i)
        self._extras = [
            carried[name].pop(0) if carried.get(name) else None for name in extra_columns
        ]
        for name, indices in carried.items():
            if indices:
                raise InputError(
                    f"{record.place}: column {quoted(name)} is new here; to be carried through, "
                    "it must be in the table from the start"
                )

    def read(self, record: Record) -> ProblemRow:
        place, names, cells = record
        values: dict[str, Any] = {}
        try:
            for i, field, known in self._columns:
                cell = cells[i]
                if type(cell) is str and cell in known:
                    value = known[cell]
                else:
                    value = parse_cell(field, cell, self._thousands_mark)
                    if type(cell) is str and len(known) < _KNOWN_CELLS:
                        known[cell] = value
                if value is not None:
                    values[field] = value
        except InputError as error:
            raise InputError(f"{place}, column {quoted(names[i])}: {error}") from None
        candidate = values.pop("candidate", None)
        if str(candidate).lower() == BEST:
            candidate = None
        try:
            conv = (self._dilated_conv if self._dilations else self._conv)(values, cells)
            if candidate is not None:
                candidate = _candidate_name(candidate, as_cudnn_runs_it(conv).pass_)
        except InputError as error:
            raise InputError(f"{place}{self._column_of(error, names)}: {error}") from None
        extras = tuple([None if i is None else cells[i] for i in self._extras])
        return ProblemRow(conv, candidate, extras, place)

    def _dilated_conv(self, values: dict[str, Any], cells: Sequence[object]) -> Conv:
        """Read a row whose dilation may count from 0. Without a 0, its output size must tell."""
        given = {field: values[field] for field in self._dilations if field in values}
        from_zero = values | {
            field: tuple(x + 1 for x in value) if isinstance(value, tuple) else value + 1
            for field, value in given.items()
        }
        if self._dilation_from_zero or not given:
            return self._conv(from_zero, cells)
        readings = []
        for reading in dict(values), from_zero:
            with suppress(InputError):
                readings.append(self._conv(reading, cells))
        if len(readings) > 1:
            raise SideColumnError(
                self._dilations[next(iter(given))],
                "this is ambiguous, as oneDNN writes 0 for no dilation and others write 1: name "
                "the column 'dilation', or 'dilation_h' and 'dilation_w', with 1 for none",
            )
        return readings[0] if readings else self._conv(values, cells)

    def _conv(self, values: dict[str, Any], cells: Sequence[object]) -> Conv:
        if self._side_columns:
            self._side_columns.update(values, cells)
        if self._has_shapes:
            expand_shapes(values)
        if self._has_axes:
            _gather_axes(values)
        for field in REQUIRED:
            if field not in values:
                raise InputError(f"{field} is empty")
        if (
            values.pop("depthwise", False)
            and values.setdefault("groups", values["c"]) != values["c"]
        ):
            raise InputError(f"groups must equal c={values['c']} in a depthwise convolution")
        given = set(values) if self._side_columns else ()
        conv = Conv(pass_=values.pop("pass", "fwd"), **values)
        if self._side_columns:
            self._side_columns.check(conv, given, cells, self._thousands_mark)
        return conv

    def _column_of(self, error: InputError, names: tuple[str, ...]) -> str:
        """Name the user's column for the field that a message opens with, if it blames only one."""
        if isinstance(error, SideColumnError):
            return f", column {quoted(error.column)}"
        subject, verb = str(error).replace("=", " ").split()[:2]
        if verb == "candidate" or "engine's name" in str(error):
            subject = "candidate"
        for i, field in self._fields:
            subjects = ("t", "r", "s") if field == "kernel_size" else (field,)
            if verb != "and" and subject in subjects:
                return f", column {quoted(names[i])}"
        return ""


class ProblemTable:
    """An open table of problems, which can be iterated over once.

    Without `check_cells`, a carried cell such as `fp16` may contradict its row. That suits a caller
    which tells rows apart by their carried columns too.
    """

    def __init__(self, records: Records, check_cells: bool = True) -> None:
        self._records, self._carried = _with_other_uses(records)
        self._check_cells = check_cells
        names = records.names
        if records.has_keys:  # One object may say `batch` where another says `n`.
            by_field = {(n not in self._carried and field_of(n)) or n: n for n in names}
            names = tuple(by_field.values())
        fields = _fields(records.place, names, self._carried) if names else ()
        self._records, self._dilation_from_zero = _with_dilation_base(
            self._records._replace(names=names), fields
        )
        self.extra_columns = tuple(names[i] for i, field in enumerate(fields) if not field)
        """The columns that are no part of the problem, and are carried through to the output."""

    def __iter__(self) -> Iterator[ProblemRow]:
        readers: dict[tuple[str, ...], _RowReader] = {}
        for record in self._records.rows:
            reader = readers.get(record.names)
            if reader is None:
                if len(readers) == 32:
                    readers.clear()
                fields = _fields(record.place, record.names, self._carried)
                mark = self._records.thousands_mark
                options = mark, self._check_cells, self._dilation_from_zero
                reader = _RowReader(record, fields, self.extra_columns, *options)
                readers[record.names] = reader
            yield reader.read(record)


@contextmanager
def open_problems(source: str | Path) -> Iterator[ProblemTable]:
    """Open a table of problems. A faulty header raises InputError now, and a row when reached."""
    with open_table(source, PROBLEMS) as records:
        yield ProblemTable(records)
