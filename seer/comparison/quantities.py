"""Units of time and of speed, and sizes, as tables and logs write them."""

import math
import re
from functools import lru_cache

from seer.errors import InputError
from seer.units import NANOSECONDS, parse_bytes

MICROSECONDS = {unit: scale / 1e3 for unit, scale in NANOSECONDS.items()}
MICROSECONDS |= {"minutes": 6e7, "mins": 6e7}
TIME_UNIT = "|".join(sorted(MICROSECONDS, key=len, reverse=True))
RATE_UNIT = r"[a-z]{1,12}(?:/|[ _]per[ _])(?:seconds?|sec|s)|[kmgtp]?flops?|fps|qps|[gm]bps"
NUMBER = (
    r"(?:\d{1,3}(?:[ '\u2019\u00a0\u202f]\d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,]\d+){0,6}\.?|\.\d+)"
    r"(?:[eE][-+]?\d{1,3})?"
)
_WHOLE = re.compile(
    r"\d+(?:[.,]0{1,2})?|[1-9]\d{0,2}(?:([, '\u2019_\u00a0\u202f])\d{3})(?:\1\d{3})*"
)


@lru_cache(maxsize=1 << 16)
def size_text(cell: str) -> str:
    """One spelling for `1024`, `1,024` and `1024.0`, and for `8x8` and `(8, 8)`."""
    if _WHOLE.fullmatch(cell) or re.fullmatch(r"[1-9]\d{0,2}(\.\d{3}){2,}", cell):
        return re.sub(r"[.,]0{1,2}$|\D", "", cell).lstrip("0") or "0"
    if re.fullmatch(r"\d+(?: ?[xX\u00d7*] ?\d+)+|[(\[]\d+(?:, ?\d+)*,?[)\]]", cell):
        return "x".join(re.findall(r"\d+", cell))
    if re.fullmatch(r"\d+([.,]\d+)?([eE][-+]?\d\d?)?", cell):
        return f"{float(cell.replace(',', '.')):.15g}"
    return cell


@lru_cache(maxsize=1 << 16)
def magnitude(size: str) -> float | None:
    """By which sizes are ordered: of `1024`, `32x32` or `1KiB`. None for other text."""
    if len(size) > 60:
        return None
    if re.fullmatch(r"\d+(\.\d+)?(x\d+)*", size):
        return math.prod(map(float, size.split("x")))
    try:
        return parse_bytes(size)
    except InputError:
        return None


def as_number(size: str) -> int | float | str:
    if re.fullmatch(r"\d{1,18}(\.\d+)?", size):
        return float(size) if "." in size else int(size)
    return size
