"""Holds a table's rows as any file format gives them, before their cells are interpreted."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

MAX_ROW_CHARS = 2**20
MAX_COLUMNS = 2**14
_TOTALS = re.compile(r"[\s*]*((grand |sub[ -]?)?totals?|geo(metric|\.)? ?mean)[\s*:]*", re.I)

Warn = Callable[[str, bool], None]
"""Takes a warning, and whether a part of the file was lost."""


class TableKind(NamedTuple):
    """What a command expects of a table, by which the header is told from title lines."""

    field_of: Callable[[str], str | None]
    """Returns what a column with this name holds, or None for an unknown name."""
    enough: int
    """A line that names this many different fields is taken for the header."""
    example: str
    """A typical header, for error messages."""
    may_have_totals: bool = False
    """Whether the command leaves out rows of totals. Otherwise the reader refuses them."""
    is_own: Callable[[Sequence[str]], bool] | None = None
    """Returns whether a header is of this kind, for a command that passes over other tables."""

    def count_fields(self, names: Iterable[str]) -> int:
        return len({self.field_of(name) for name in set(names)} - {None})


LABEL = "label"
"""The field of a column of free text, in which `#7` is a value and not a comment."""


class Record(NamedTuple):
    """One row. Cells are text, or typed values from JSON and Parquet."""

    place: str
    """Where the row stands, as in `problems.csv, line 7`."""
    names: tuple[str, ...]
    cells: Sequence[object]


class Records(NamedTuple):
    """A streamed table. Rows of JSON, or of tables joined end to end, may differ in their names."""

    place: str
    """Where the header stands."""
    names: tuple[str, ...]
    """The columns of the first rows."""
    rows: Iterator[Record]
    thousands_mark: str = ","
    has_keys: bool = False
    """Whether the rows are JSON objects, so that `names` is the union of their keys."""

    def in_column_order(self) -> Iterator[tuple[str, Sequence[object]]]:
        """Yield each row's place and its cells in the order of `names`, with None for gaps."""
        for place, names, cells in self.rows:
            if names != self.names:
                row = {name.lower(): cell for name, cell in zip(names, cells, strict=True)}
                row |= zip(names, cells, strict=True)
                cells = [row.get(name, row.get(name.lower())) for name in self.names]
            yield place, cells


def is_totals(cells: Iterable[object]) -> bool:
    """Return whether a row sums up the others, as its first filled cell says."""
    label = next(filter(None, cells), None)
    return isinstance(label, str) and bool(_TOTALS.fullmatch(label))
