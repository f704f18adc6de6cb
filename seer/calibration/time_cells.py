"""A column of times, with whichever decimal and thousands marks it was saved."""

import math
import re
from collections.abc import Sequence

from seer.errors import InputError, quoted

_SHORTEST_US, _LONGEST_US = 0.1, 1e9
_DOUBTFUL = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_OTHER = {".": ",", ",": "."}


def decimal_mark(texts: Sequence[str], thousands_mark: str) -> str | None:
    """None where the column shows no more than `1,234`, with the file's mark for thousands."""
    for text in texts:
        marks = re.findall("[.,]", text)
        if len(set(marks)) == 2 or (len(marks) == 1 and not _DOUBTFUL.fullmatch(text)):
            return str(marks[-1])
        if len(marks) > 1:
            return _OTHER[marks[0]]
    usual = _OTHER[thousands_mark]
    return usual if any(usual in text for text in texts) else None


def number(text: str, mark: str | None) -> float:
    """NaN for what is no number."""
    if mark is None and _DOUBTFUL.fullmatch(text):
        raise InputError(
            f"{quoted(text)} is ambiguous, as '{text[-4]}' can mark thousands or decimals"
        )
    plain, other = re.sub(r"[\s'\u2019]", "", text), _OTHER[mark or "."]
    if other in plain and not re.match(rf"\d{{1,3}}(\{other}\d{{3}})+(?![\d{other}])", plain):
        raise InputError(f"{quoted(text)} has another decimal mark than the rest of its column")
    try:
        return float(plain.replace(other, "").replace(",", "."))
    except ValueError:
        return math.nan


def microseconds(text: str, mark: str | None, unit: float) -> float:
    time = number(text, mark) * unit
    if not _SHORTEST_US <= time <= _LONGEST_US:
        raise InputError(
            f"{quoted(text)} is not a time from 0.1 us to 1000 s; leave a failed call's time empty"
        )
    return time
