"""Streams the rows of CSV, TSV, Markdown and aligned text."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import IO

from seer.core.errors import InputError, quoted
from seer.core.io.cells import cell_text, is_amount
from seer.core.io.header import TableHeader, find_header, units_in, with_index_column
from seer.core.io.lines import ANY_GAP, FILLER, WIDE_GAP, split_line, without_colours
from seer.core.io.names import words_of
from seer.core.io.numbers import thousands_mark_beside
from seer.core.io.records import (
    LABEL,
    MAX_ROW_CHARS,
    Record,
    Records,
    TableKind,
    Warn,
    is_totals,
)
from seer.core.io.sections import later_header, without_other_tables

MAX_EMPTY_ROWS = 2**20
"""The most empty rows on end. A spreadsheet has no more rows than this."""
_SAMPLE_ROWS = 20
_ROWS_OF_ONE_FORMAT = 10
"""This many cells of one form show that a program printed them with a fixed format."""
_SPLIT_NUMBER = re.compile(r"[0-9],[0-9]{3}\b")
_CELL_ERROR = re.compile(r"#(#{2,}|[A-Z/0\u00a1]+[!?]?)")

_SplitLine = tuple[int, list[str], str]
"""A row's line number, its cells, and its text with the line end."""


def _clean_lines(text: IO[str], name: str, is_log: bool) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise InputError(f"{name}, line {number}: over {MAX_ROW_CHARS:,} characters long")
        if "\0" in line:
            if not is_log:
                raise InputError(f"{name}, line {number}: binary data in a text file")
            line = line.replace("\0", "")
        yield (without_colours(line) if "\x1b" in line else line).removeprefix("\ufeff")


def _has_number(cells: list[str]) -> bool:
    return any(is_amount(cell_text(cell)) for cell in cells)


def _after_digits(cell: str) -> str:
    """Return the form of what follows a cell's first digits: `.00 W` for `245.31 W`."""
    return re.sub(r"\d", "0", cell.strip()).lstrip("0")


class _DelimitedReader:
    """Turns the lines below a header into records. See `read_delimited` for `warn`."""

    def __init__(
        self,
        lines: Iterator[str],
        place: str,
        header: TableHeader,
        kind: TableKind,
        warn: Warn | None,
    ) -> None:
        self._place, self._kind, self._warn = place, kind, warn
        self._separator = header.separator
        self._is_aligned = header.separator in (WIDE_GAP, ANY_GAP)
        header_line = next(lines)
        self._is_markdown = header.separator == "|" and header_line.lstrip().startswith("|")
        self._is_padded = f"{header.separator} " in header_line
        self._width = len(header.names)
        self._recent_rows: deque[list[str]] = deque(maxlen=300)
        self._first_stray_line = self._stray_lines = 0
        self._lost_rows = False

        rows = self._split_lines(lines, header.line_index + 2)
        sample = list(islice(rows, _SAMPLE_ROWS))
        titles = header.names
        if sample and len(units := units_in(sample[0][1])) == len(titles):
            if not sample[0][2].startswith("#"):
                pairs = zip(titles, units, strict=True)
                titles = [f"{t} ({u})" if u and u not in words_of(t) else t for t, u in pairs]
            del sample[0]
        data = [cells for _, cells, _ in sample if not cells[0].startswith("#") or cells[1:]]
        titles = with_index_column(header._replace(names=titles), data[0] if data else [])
        for i, title in enumerate(titles):
            if not title and any("".join(cells[i : i + 1]).strip() for cells in data):
                titles[i] = f"column_{i + 1}"
        widths = [len(cells) for cells in data if _has_number(cells)]
        self._narrowest = min(widths, default=0)
        self._omits_empty_cells = sum(width < len(titles) for width in widths) > 1
        self._rows = chain(sample, rows)
        self._use_header(titles)

    def _use_header(self, titles: list[str]) -> None:
        self._titles, self._width = titles, len(titles)
        self.names = tuple(filter(None, titles))
        self._spellings = {
            spell(name) for name in self.names for spell in (str, str.lower, str.upper, str.title)
        }

    def _split_quoted(self, line: str, lines: Iterator[str], number: int) -> tuple[list[str], int]:
        """Return a row's cells and its number of lines, since a quoted cell may hold line ends."""

        def limited() -> Iterator[str]:
            size = 0
            for part in chain([line], () if self._warn else lines):
                if (size := size + len(part)) > MAX_ROW_CHARS:
                    raise csv.Error("limit")
                yield part

        reader = csv.reader(
            limited(),
            delimiter=self._separator,
            skipinitialspace=self._is_padded,
            strict=not self._warn,
        )
        try:
            return next(reader), reader.line_num
        except csv.Error as error:
            fault = "a quotation mark is not closed, or text follows the closing one"
            if "limit" in str(error):
                fault = (
                    f"a cell is over {csv.field_size_limit()} characters long or the row over "
                    f"{MAX_ROW_CHARS}; is a quotation mark left open?"
                )
            raise InputError(f"{self._place} {number}: {fault}") from error

    def _split_lines(self, lines: Iterator[str], number: int) -> Iterator[_SplitLine]:
        """Yield each row that holds something. `number` is that of the first line."""
        separator, longest, empty_rows = self._separator, csv.field_size_limit(), 0
        for line in lines:
            line_count = 1
            if not line[:1].isalnum() and FILLER.fullmatch(line):
                number += 1
                if (empty_rows := empty_rows + 1) > MAX_EMPTY_ROWS:
                    raise InputError(f"{self._place} {number}: over {MAX_EMPTY_ROWS} empty rows")
                continue
            if self._is_aligned:
                cells = line.split()
                if len(cells) != self._width or '"' in line:
                    cells = split_line(line, separator)
                if len(cells) < self._width and separator == WIDE_GAP:
                    closer = split_line(line, ANY_GAP)  # A long number may have filled a gap.
                    cells = closer if len(closer) == self._width else cells
            elif self._is_markdown:
                cells = split_line(line, separator) or [""]
            elif ('"' in line and not line.startswith("# ")) or len(line) > longest:
                cells, line_count = self._split_quoted(line, lines, number)
                line += "\n" * (line_count > 1)
            elif self._is_padded:
                cells = [cell.strip() for cell in line.split(separator)]
            else:
                cells = line.rstrip("\r\n").split(separator)
            yield number, cells, line
            number, empty_rows = number + line_count, 0

    def _is_comment(self, cells: list[str]) -> bool:
        """`#7` under `id`, or a spreadsheet's `#REF!`, starts a row like any other."""
        first = cells[0].lstrip()
        if not first.startswith(("#", "//")):
            return False
        if not _has_number(cells[1:]) or len(cells) < self._narrowest:
            return True
        is_label = self._kind.field_of(self._titles[0]) in (None, LABEL)
        return not (_CELL_ERROR.fullmatch(first) or (is_label and re.match(r"#\w", first)))

    def _repeats_header(self, cells: list[str]) -> bool:
        """Tables joined end to end repeat the header, perhaps in another order."""
        titles = [cell.strip() for cell in cells]
        if 2 * len(self._spellings.intersection(titles)) <= len(self.names) or _has_number(cells):
            return False
        if len(titles) == self._width:
            titles = [new or old for new, old in zip(titles, self._titles, strict=True)]
        self._use_header(titles)
        return True

    def _starts_other_table(self, cells: list[str]) -> bool:
        names = [text for cell in cells if (text := cell_text(cell))]
        if len(names) < 3 or self._is_aligned or any(name[0].isdigit() for name in names):
            return False
        return self._kind.count_fields(names) >= max(2, self._kind.enough)

    def _misfit(self, cells: list[str], is_ended: bool) -> str:
        """Say why a row does not fit the header. Empty cells may be left off its end, or added."""
        counts = f": {len(cells)} cells under a header of {self._width}"
        may_be_short = is_ended and not self._is_aligned
        if self._warn:
            may_be_short = may_be_short and self._omits_empty_cells and _has_number(cells)
        if any(self._titles[len(cells) :]) and not may_be_short:
            return f"{counts}; is the row cut off?"
        is_wide = len(cells) > max(self._width, self._narrowest)
        if is_wide and self._separator == "," and _SPLIT_NUMBER.search(",".join(cells)):
            return f"{counts}; does a number have a comma in it, as in 1,024?"
        for column, (title, cell) in enumerate(zip_longest(self._titles, cells, fillvalue=""), 1):
            if not title and cell.strip():
                return (
                    f", column {column}: {quoted(cell)} has no name in the header; "
                    "name that column or clear the cell, or put a cell that holds the separator "
                    "in quotation marks"
                )
        return ""

    def _skip_stray_line(self, number: int, cells: list[str], line: str) -> None:
        """Count a line of a log that is no row, and note whether it is a damaged one."""
        self._first_stray_line = self._first_stray_line or number
        self._stray_lines += 1
        # Where rows start with a name, any last words may be the start of one.
        starts_with_name = self._recent_rows and not self._recent_rows[0][0][:1].isdigit()
        may_be_cut = starts_with_name and not line.endswith(("\n", "\r"))
        self._lost_rows |= line.lstrip(' \t"')[:1].isdigit() or bool(
            not self._is_aligned and (_has_number(cells) or may_be_cut)
        )

    def _ends_early(self, cells: list[str]) -> bool:
        """Return whether the last cell lacks the decimals or the unit that all above it have."""
        above = [row[-1] for row in self._recent_rows if cell_text(row[-1])]
        forms, form = set(map(_after_digits, above)), _after_digits(cells[-1])
        if len(above) < _ROWS_OF_ONE_FORMAT or len(forms) > 1 or not cell_text(cells[-1] or "0"):
            return False
        return form not in forms and forms.pop().startswith(form)

    def records(self) -> Iterator[Record]:
        warn, place, misfit = self._warn, self._place, ""
        for number, cells, line in self._rows:
            if not cells[0][:1].isdigit():
                if self._is_comment(cells) or self._repeats_header(cells):
                    continue
                if not warn and self._starts_other_table(cells):
                    raise InputError(
                        f"{place} {number}: another table starts here, with other columns: save "
                        "the table that you want, with its header, as a file of its own"
                    )
                if not self._kind.may_have_totals and is_totals(cells):
                    raise InputError(f"{place} {number}: a row of totals is no data: remove it")
            if not len(cells) == len(self.names) == self._width:
                if self._is_markdown and "|" not in line:
                    continue
                if fault := self._misfit(cells, line.endswith(("\n", "\r"))):
                    misfit = misfit or f"{place} {number}{fault}"
                    if warn:
                        self._skip_stray_line(number, cells, line)
                    elif _has_number(cells) or not self._is_aligned:
                        raise InputError(f"{place} {number}{fault}")
                    continue  # Prose may follow an aligned table.
                pairs = zip_longest(self._titles, cells, fillvalue="")
                cells = [cell for title, cell in pairs if title]
            if warn:
                if line[-1] not in "\r\n" and self._ends_early(cells):
                    warn(f"{place} {number}: the last row is cut off", True)
                    continue
                self._recent_rows.append(cells)
            yield Record(f"{place} {number}", self.names, cells)
        if warn and self._stray_lines:
            if not self._recent_rows:
                raise InputError(misfit)
            warn(
                f"{place} {self._first_stray_line}: the cells do not fit the {self._width} "
                f"columns (lines left out: {self._stray_lines:,})",
                self._lost_rows,
            )


def read_lines(
    lines: Iterator[str], name: str, kind: TableKind, warn: Warn | None, is_worksheet: bool = False
) -> Records:
    """Do what `read_delimited` does for lines of text, or a worksheet's tab-separated rows."""
    consumed, header = find_header(lines, name, kind, "\t" if is_worksheet else None)
    unit = "row" if is_worksheet else "line"
    later = None
    if kind.is_own and not kind.is_own(header.names):
        later = later_header(consumed, lines, header, kind, kind.is_own)
        header = later or header
    lines = chain(consumed[header.line_index :], lines)
    if kind.is_own and (later or is_worksheet):
        lines = without_other_tables(lines, header.separator, kind.is_own)
    reader = _DelimitedReader(lines, f"{name}, {unit}", header, kind, warn)
    place = f"{name}, {unit} {header.line_index + 1}"
    return Records(place, reader.names, reader.records(), thousands_mark_beside(header.separator))


def read_delimited(text: IO[str], name: str, kind: TableKind, warn: Warn | None = None) -> Records:
    """Find the header and stream the rows below it. A row that does not fit raises InputError.

    A log may be cut off, or have a program's other output between its rows. For a log, pass
    `warn`: such lines then cost a warning and not the file.
    """
    return read_lines(_clean_lines(text, name, is_log=bool(warn)), name, kind, warn)
