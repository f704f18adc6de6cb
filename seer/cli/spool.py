"""Holding a table of launches on disk until its columns are known, and printing it quickly."""

import io
import json
import marshal
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TextIO

from seer.tabular.output import write_rows
from seer.traces.blocks import COLUMNS, Block, Converter
from seer.traces.table import MetricColumns

_IN_MEMORY = 1 << 24
_SELDOM_REPEATED = ("start_ns", "duration_ns")


class Spool:
    def __init__(self, added_columns: Sequence[str]) -> None:
        self._fixed = [*COLUMNS, *added_columns]
        self._metrics = MetricColumns()
        self._sizes: list[int] = []

    def __enter__(self) -> Self:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    @property
    def columns(self) -> list[str]:
        return [*self._fixed, *self._metrics.values()]

    def add(self, block: Block, added_cells: Sequence[str]) -> None:
        self._metrics.add(block)
        added = [[cell] * len(block.columns[0]) for cell in added_cells]
        content: Any = ([*block.columns, *added], block.metrics)
        self._sizes.append(self._file.write(marshal.dumps(content)))

    def __iter__(self) -> Iterator[list[Sequence[Any]]]:
        """Stretches of the table, by the column."""
        self._file.seek(0)
        for size in self._sizes:
            columns, metrics = marshal.loads(self._file.read(size))
            empty = [None] * len(columns[0])
            yield columns + [[row.get(name) for row in metrics] or empty for name in self._metrics]


def write_launches(spool: Spool, format: str, out: TextIO) -> None:
    """Prints what `write_rows` does, but converts each distinct cell once."""
    names = spool.columns
    if format == "table":
        rows = (row for columns in spool for row in zip(*columns, strict=True))
        write_rows(names, rows, format, out)
    elif format == "csv":
        write_rows(names, (), format, out)
        for cells in _cells(spool, _csv_cell, [""] * len(names)):
            out.write("\n".join(map(",".join, cells)) + "\n")
    else:
        before = "\n"
        out.write("[")
        for cells in _cells(spool, _json_cell, [f"{json.dumps(name)}: " for name in names]):
            out.write(before + "{" + "},\n{".join(map(", ".join, cells)) + "}")
            before = ",\n"
        out.write("\n]\n")


def _cells(
    spool: Spool, text_of: Callable[[Any], str], labels: Sequence[str]
) -> Iterator[Iterator[tuple[str, ...]]]:
    def printer(name: str, label: str) -> Callable[[Sequence[Any]], list[str]]:
        if name in COLUMNS and name not in _SELDOM_REPEATED:
            return Converter(lambda cell: label + text_of(cell))
        return lambda column: [
            f"{label}{cell}" if type(cell) is int else label + text_of(cell) for cell in column
        ]

    printers = list(map(printer, spool.columns, labels))
    for columns in spool:
        texts = [convert(column) for convert, column in zip(printers, columns, strict=True)]
        yield zip(*texts, strict=True)


def _csv_cell(cell: str | float | None) -> str:
    if not isinstance(cell, str):
        return "" if cell is None or not math.isfinite(cell) else repr(cell)
    line = io.StringIO()
    write_rows([cell, ""], (), "csv", line)
    return line.getvalue()[:-2]


def _json_cell(cell: str | float | None) -> str:
    return json.dumps(cell) if isinstance(cell, str) else _csv_cell(cell) or "null"
