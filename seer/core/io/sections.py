"""Picks a command's own tables out of a sheet that holds others too, as DeepBench's does."""

from collections.abc import Callable, Iterator, Sequence

from seer.core.io.cells import cell_text, is_amount
from seer.core.io.header import TableHeader
from seer.core.io.lines import FILLER, split_line
from seer.core.io.records import MAX_ROW_CHARS, TableKind

_NAMES_IN_A_HEADER = 3
IsOwn = Callable[[Sequence[str]], bool]


def _words(line: str, separator: str) -> list[str]:
    """Return the filled cells of a line without numbers, and none of any other line."""
    cells = [text for cell in split_line(line, separator) if (text := cell_text(cell))]
    return [] if any(map(is_amount, cells)) else cells


def later_header(
    consumed: list[str], lines: Iterator[str], first: TableHeader, kind: TableKind, is_own: IsOwn
) -> TableHeader | None:
    """Return the command's header below another table's. Lines that are read join `consumed`."""
    index, size = first.line_index, 0
    while size < 4 * MAX_ROW_CHARS:
        if (index := index + 1) == len(consumed):
            if not (line := next(lines, "")):
                break
            consumed.append(line)
        size += len(consumed[index])
        if is_own(words := _words(consumed[index], first.separator)):
            names = split_line(consumed[index], first.separator)
            return TableHeader(index, first.separator, names, kind.count_fields(words), True, False)
    return None


def without_other_tables(lines: Iterator[str], separator: str, is_own: IsOwn) -> Iterator[str]:
    """Empty the lines of other tables, and titles and footnotes. Each follows an empty line."""
    is_other = after_gap = False
    for line in lines:
        if FILLER.fullmatch(line):
            after_gap = True
            yield line
            continue
        words = _words(line, separator) if after_gap or is_other else []
        if words and is_own(words):
            is_other = False
        elif after_gap and len(words) >= _NAMES_IN_A_HEADER:
            is_other = True
        after_gap = after_gap and len(words) == 1
        yield "\n" if is_other or after_gap else line
