"""The names and values of sizes and settings, in tables that people wrote."""

import re
from decimal import Decimal

from seer.errors import InputError, quoted
from seer.sweep.layout import NUMBER, Value, plain

_EMPTY = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "-"}
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,'\u2019_\s])[0-9]{3}(\1[0-9]{3}){0,5}([.,]0+)?")


def cell_value(cell: object, thousands_mark: str = ",") -> Value | None:
    """A number where it can be one, else text. None for an empty cell."""
    cell = cell.item() if hasattr(cell, "item") else cell
    if isinstance(cell, int | float | Decimal):
        if cell != cell:
            return None
        if not abs(cell) < 2**63:  # type: ignore[operator]
            raise InputError(f"{quoted(cell)} is too large")
        return plain(float(cell) if isinstance(cell, Decimal) else cell + 0)
    text = "" if cell is None else str(cell).replace("\u200b", "").strip().removeprefix("'")
    text = text[2:-1] if text.startswith('="') and text.endswith('"') else text
    if len(text) > 200:
        raise InputError(f"{quoted(text)} is too long")
    if text.lower() in _EMPTY:
        return None
    if text.lower() in ("true", "false"):
        return int(text.lower() == "true")
    if grouped := _GROUPED.fullmatch(text):
        mark, more, fraction = grouped.groups("")
        digits = re.sub(r"\D", "", text.removesuffix(fraction))
        if (
            more
            or fraction
            or mark not in ".,"
            or (mark == thousands_mark and digits[-3:] != "000")
        ):
            return int(digits)
        raise InputError(
            f"{quoted(text)} is ambiguous, as '{mark}' can mark thousands or decimals: "
            f"write {digits} or {text.replace(',', '.')}0"
        )
    if NUMBER.fullmatch(number := text.replace(",", ".")):
        return cell_value(int(number) if number.isdecimal() else float(number))
    return text
