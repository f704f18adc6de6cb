"""Writes rows of results as CSV, JSON or an aligned table, as they come."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from math import isfinite
from typing import Any, TextIO

from seer.core.errors import InputError, quoted
from seer.core.io.aligned import NUMBER, WIDTH, column_layouts, fit_to_width, format_line

FORMATS = ("table", "csv", "json")
_SAMPLE_ROWS = 300

_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_HARMLESS = re.compile(r"\w[\w .=:/+()-]*", re.ASCII)

Rows = Iterator[Sequence[Any]]


def carried_names(extra_columns: Sequence[str], output_columns: Sequence[str]) -> list[str]:
    """Return output names for the input's other columns: `input_<name>` where a name is taken."""
    taken, names = set(output_columns), []
    reserved, tries = set(extra_columns), Counter[str]()
    for name in extra_columns:
        if name in taken:
            base = name = f"input_{name}"
            while name in taken or name in reserved:
                tries[base] += 1
                name = f"{base}_{tries[base] + 1}"
        taken.add(name)
        names.append(name)
    return names


def _json_value(cell: Any) -> Any:
    """Convert a cell to one of the types that JSON has."""
    if cell is None or isinstance(cell, str | int):
        return cell
    if isinstance(cell, float):
        return float(cell) if isfinite(cell) else None
    if isinstance(cell, Decimal):
        return _json_value(float(cell)) if Decimal(repr(float(cell))) == cell else str(cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, dict):
        return {str(key): _json_value(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [_json_value(item) for item in cell]
    if hasattr(cell, "isoformat"):
        return cell.isoformat()
    if hasattr(cell, "tolist") and type(native := cell.tolist()) is not type(cell):
        return _json_value(native)
    return str(cell)


def _text(cell: object) -> str:
    value = _json_value(cell)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "" if value is None else text.encode(errors="backslashreplace").decode()


def _csv_cell(cell: object) -> str:
    """Quote a cell, and keep a spreadsheet from running its text as a formula."""
    if type(cell) is str:
        if cell.isalnum() or _HARMLESS.fullmatch(cell):
            return cell
    elif cell is None:
        return ""
    elif type(cell) is float:
        return repr(cell) if isfinite(cell) else ""
    elif type(cell) is bool:
        return "true" if cell else "false"
    text = _text(cell)
    if _FORMULA.match(text) and not NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def csv_line(cells: Sequence[object]) -> str:
    """Join some cells as in a line of CSV, without its end."""
    return ",".join([f"{cell}" if type(cell) is int else _csv_cell(cell) for cell in cells])


def _write_csv(columns: Sequence[str], rows: Rows, out: TextIO) -> None:
    for row in chain([columns], rows):
        out.write((csv_line(row) or '""') + "\n")


def _write_json(columns: Sequence[str], rows: Rows, out: TextIO) -> None:
    encode = json.JSONEncoder(allow_nan=False).encode
    separator = "\n"
    out.write("[")
    for row in rows:
        cells = [cell if type(cell) in (int, str) else _json_value(cell) for cell in row]
        out.write(separator + encode(dict(zip(columns, cells, strict=True))))
        separator = ",\n"
    out.write("\n]\n")


def escaped(text: str) -> str:
    """Replace control characters, which a terminal would act on, by escape sequences."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _display_text(cell: object) -> str:
    return f"{cell}" if type(cell) is int else escaped(_text(cell))


def _write_table(columns: Sequence[str], rows: Rows, out: TextIO) -> None:
    """Fit the table to a terminal. A file or a pipe gets one line for each row, however long."""
    if out.isatty():
        write_for_people(columns, rows, out)
        return
    lines = ([_display_text(cell) for cell in row] for row in chain([columns], rows))
    sample = list(islice(lines, 1 + _SAMPLE_ROWS))
    layout = column_layouts(sample)
    for line in chain(sample, lines):
        out.write(format_line(line, layout) + "\n")


def write_for_people(columns: Sequence[str], rows: Iterable[Sequence[object]], out: TextIO) -> None:
    """Write a table within 80 columns, or a wider terminal. A long one repeats its headings."""
    width = max(WIDTH, shutil.get_terminal_size().columns if out.isatty() else 0)
    headings, lines = (
        list(map(_display_text, columns)),
        (list(map(_display_text, row)) for row in rows),
    )
    pages = iter(lambda: list(islice(lines, _SAMPLE_ROWS)), [])
    for number, page in enumerate(chain([next(pages, [])], pages)):
        out.write("\n" * bool(number) + "\n".join(fit_to_width([headings, *page], width)) + "\n")


def write_rows(
    columns: Sequence[str], rows: Iterable[Sequence[object]], format: str, out: TextIO
) -> None:
    """Write a table in constant memory. Nothing is written if making the first row fails."""
    writers = {"table": _write_table, "csv": _write_csv, "json": _write_json}
    if format not in writers:
        raise InputError(f"unknown format {quoted(format)}: use one of {', '.join(FORMATS)}")
    rest = iter(rows)
    writers[format](columns, chain(list(islice(rest, 1)), rest), out)


def write_summary(
    columns: Sequence[str], rows: Iterable[Sequence[object]], format: str, out: TextIO
) -> None:
    """Do what `write_rows` does, but fit a table to the width even in a file or a pipe."""
    if format == "table":
        write_for_people(columns, rows, out)
    else:
        write_rows(columns, rows, format, out)
