"""Numbers as profilers print them. What is not a number raises ValueError."""

import math
import re
from collections.abc import Iterable, Sequence

from seer.errors import quoted
from seer.units import NANOSECONDS as NANOSECONDS

LARGEST = 2**62 - 1
"""The sum of two still fits in 64 bits."""

_SIZES = re.compile(r"\(? *(\d+),? +(\d+),? +(\d+) *\)?")
_EITHER_WAY = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = r"-?(?:[1-9]\d{{0,2}}(?:[{0} '\u2019]\d{{2,3}})*[{0} '\u2019]\d{{3}}|\d+)(?:[{1}]\d+)?"
_WITH_POINT = re.compile(_GROUPED.format(",", "."))
_WITH_COMMA = re.compile(_GROUPED.format(".", ","))
_WITH_GROUPS = re.compile(r"-?[1-9]\d{0,2}(?:[., '\u2019]\d{3})+(?:[.,]\d+)?")
_SAVED_WHOLE = re.compile(r"\d+(?:[.,](\d+))?(?:[eE]\+?(\d\d?))?")
"""A whole number as pandas or a spreadsheet may save it: 12.0 or 1.2E+01."""
_PLAIN = {
    ".": str.maketrans("", "", ", '\u2019"),
    ",": str.maketrans(",", ".", ". '\u2019"),
}


def number(text: str) -> float:
    """A finite number without thousands separators, so that a comma is a decimal mark."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"expected a number, not {quoted(text)}")
    return value


class LocalNumbers:
    """ncu and nsys print numbers as the locale has it: 1,234.5 or 1.234,5 or 1 234,5.

    Only one like 1,234 can be read in two ways. The other numbers of its table decide that.
    """

    def __init__(self) -> None:
        self._mark = ""

    def learn(self, texts: Iterable[str]) -> None:
        if not self._mark:
            self._mark = next(filter(None, map(_decimal_mark, texts)), "")

    def read(self, text: str, counted: bool = False) -> float:
        """`counted` says that the quantity is printed without decimals."""
        if text.isdecimal():
            return number(text)
        mark = _decimal_mark(text)
        if not mark and _EITHER_WAY.fullmatch(text):
            mark = self._mark or ("," if counted and "." in text else ".")
        elif not mark and not _WITH_POINT.fullmatch(text):
            if "," in text and "e" not in text.lower():
                raise ValueError(f"expected a number, not {quoted(text)}")
            return number(text)
        return number(text.translate(_PLAIN[mark or "."]))

    def ungrouped(self, cells: list[str], separator: str) -> list[str]:
        """A CSV row of nvprof or rocprof, without thousands separators that a spreadsheet added."""
        if not any(map(_WITH_GROUPS.fullmatch, cells)):
            return cells
        self.learn(cells)
        usual = "," if separator == ";" else "."
        plain = []
        for cell in cells:
            mark = _decimal_mark(cell) or self._mark
            if not mark and _EITHER_WAY.fullmatch(cell) and usual not in cell:
                raise ValueError(f"{quoted(cell)} reads two ways: save it without separators")
            grouped = _WITH_GROUPS.fullmatch(cell)
            plain.append(cell.translate(_PLAIN[mark or usual]) if grouped else cell)
        return plain


def _decimal_mark(text: str) -> str:
    """The mark that a number shows its locale to have, if it does."""
    point, comma = _WITH_POINT.fullmatch(text), _WITH_COMMA.fullmatch(text)
    return "" if bool(point) == bool(comma) else "." if point else ","


def rounded(value: float) -> int:
    if not abs(value) <= LARGEST:
        raise ValueError("a number is too large")
    return round(value)


def length(value: float) -> int:
    """A duration, size or count."""
    if value < 0:
        raise ValueError("a duration, size or count is negative")
    return rounded(value)


def whole(text: str) -> int:
    try:
        return length(int(text))
    except ValueError:
        saved = _SAVED_WHOLE.fullmatch(text)
    places = len(saved[1] or "") - int(saved[2] or 0) if saved else 0
    if not (saved and places >= 0 and number(text) % 1 == 0 and number(text) < 2**53):
        cause = " (has a spreadsheet rounded it?)" if saved and saved[2] else ""
        raise ValueError(f"expected a whole number, not {quoted(text)}{cause}")
    return round(number(text))


def stream_number(text: str) -> int | None:
    """A stream that was given a name through NVTX is printed by that name."""
    return whole(text) if _SAVED_WHOLE.fullmatch(text.strip()) else None


def sizes(text: str) -> tuple[int, int, int]:
    """A grid or block: `(8, 8, 1)`, `(8 8 1)` or `8 8 1`."""
    match = _SIZES.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"expected three sizes, not {quoted(text)}")
    return whole(match[1]), whole(match[2]), whole(match[3])


def blocks_of(threads: int, per_block: int) -> int:
    """AMD's tools give a grid in threads."""
    return -(-threads // max(per_block, 1))


def nanoseconds_in(unit: str) -> int:
    if unit not in NANOSECONDS:
        raise ValueError(f"expected a unit of time, not {quoted(unit)}")
    return NANOSECONDS[unit]


def rows_are_missing(shares: Sequence[tuple[float, int]]) -> bool:
    """A summary's percentages and times show whether it has lost rows."""
    printed, time = max(shares, default=(0, 0))
    total = sum(time for _, time in shares)
    # In some locales nsys drops the decimals of a share.
    leeway = 0.11 if any(share % 1 for share, _ in shares) else 1
    return total > 0 and 100 * time / total - printed > leeway


def check_shares(shares: Sequence[tuple[float, int]]) -> None:
    if rows_are_missing(shares):
        raise ValueError("the shares of time show that rows are missing; is the file cut off?")
