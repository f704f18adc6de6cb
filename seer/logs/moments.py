"""Dates and times of day, as programs and spreadsheets write them."""

import re
from datetime import datetime

import numpy as np

from seer.errors import quoted
from seer.logs.contents import Clock, Floats

DAY_S = 86_400

_DATE = r"(\d{4})([-/.]?)(\d\d?)\2(\d\d?)|(\d\d?)([-/.])(\d\d?)\6(\d{4}|\d\d)"
_MOMENT = re.compile(
    rf"(?:(?:{_DATE})[T ,_]+)?(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|[+-]\d\d:?\d\d)?",
    re.IGNORECASE,
)


def clock_of(text: str) -> Clock | None:
    """None for a text that is no moment."""
    match = _MOMENT.fullmatch(text)
    if not match:
        return None
    if not (match[1] or match[5]):
        return Clock.DAY
    return Clock.UNIX if match["zone"] else Clock.LOCAL


def _date(match: re.Match[str]) -> datetime:
    if match[1]:
        return datetime(int(match[1]), int(match[3]), int(match[4]))
    first, second, year = int(match[5]), int(match[7]), int(match[8])
    if match[6] != "." and first != second and max(first, second) <= 12:
        raise ValueError(f"in {quoted(match[0])} either number may be the month: write Y-M-D")
    day, month = (second, first) if second > 12 else (first, second)
    return datetime(year if year > 99 else 2000 + year, month, day)


def midnight(text: str) -> float:
    """The Unix time at which a date began."""
    match = re.fullmatch(_DATE, text)
    if not match:
        raise ValueError(f"expected a date, not {quoted(text)}")
    return _date(match).timestamp()


def moment(text: str) -> float:
    """A Unix time, or without a date the seconds since midnight."""
    match = _MOMENT.fullmatch(text)
    if not match:
        raise ValueError(f"expected a date and time, not {quoted(text)}")
    hour, minute = int(match["h"]), int(match["m"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].upper() == "PM")
    seconds = float((match["s"] or "0").replace(",", "."))
    if not (match[1] or match[5]):
        return 3600 * hour + 60 * minute + seconds
    start = _date(match).replace(hour=hour, minute=minute)
    if zone := match["zone"]:
        start = datetime.fromisoformat(start.isoformat() + ("Z" if zone.isalpha() else zone))
    return start.timestamp() + seconds


def past_midnight(times: Floats) -> Floats:
    """Times of day that go on counting where the clock starts again."""
    return times + DAY_S * np.cumsum(np.diff(times, prepend=times[:1]) < -DAY_S / 2)


def unix_seconds(numbers: Floats) -> Floats | None:
    """Numbers that are Unix times of this era, in seconds or a thousandth, millionth or less."""
    for scale in (1, 1e3, 1e6, 1e9):
        if numbers.min() / scale > 1e9 and numbers.max() / scale < 4e9:
            return numbers / scale
    return None
