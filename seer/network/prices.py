"""Read what an hour on each GPU costs the user. Any currency will do, if it is the same for all."""

import re
from collections.abc import Iterable, Iterator, Mapping

from seer.core.errors import InputError, quoted
from seer.core.io.column_table import ColumnTable
from seer.core.io.names import words_of
from seer.core.io.numbers import canonical_number, decimal_mark_of
from seer.core.io.records import TableKind
from seer.core.io.tables import open_table

Prices = Mapping[str, float]
"""The price of an hour, by the user's name for the GPU."""

_MAX_ROWS, _MAX_PRICE = 1000, 1e9
_FIELDS = {
    "price": {"price", "cost", "hourly", "hour", "hr", "usd", "eur"},
    "gpu": {"gpu", "card", "device", "name", "model"},
}
_AMOUNT = re.compile(
    r"(?:[$€£¥]|usd|eur)?\s*(.*?)\s*(?:[$€£¥]|usd|eur)?(?:\s*/\s*h(?:r|our)?)?", re.I
)


def _field_of(name: str) -> str | None:
    return next((field for field, words in _FIELDS.items() if words & set(words_of(name))), None)


def checked_prices(entries: Iterable[tuple[str, object]]) -> Prices:
    """Validate pairs of a GPU's name and a price, which is a number or text such as `$2.99/h`."""
    prices: dict[str, float] = {}
    for gpu, cell in entries:
        amount = _AMOUNT.fullmatch(str(cell).strip())
        text = amount[1] if amount else ""
        if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):
            raise InputError(f"the price {text} is ambiguous: ',' can mark thousands or decimals")
        price = float(canonical_number(text, decimal_mark_of(text) or ".") or "nan")
        if not 0 < price < _MAX_PRICE:
            raise InputError(f"the price of {quoted(gpu)} must be over 0, not {quoted(cell)}")
        if prices.setdefault(gpu, price) != price:
            raise InputError(f"{quoted(gpu)} has two prices: keep one")
    return prices


def listed_prices(text: str) -> Iterator[tuple[str, str]]:
    """Split text such as `H100=2.99,L4=0,80`."""
    for entry in re.split(r",(?=[^,=]*=)", text):
        gpu, equals, price = entry.partition("=")
        if not (gpu.strip() and equals):
            raise InputError(f"a price is written as H100=2.99, not as {quoted(entry)}")
        yield gpu.strip(), price


def table_prices(source: str) -> list[tuple[str, str]]:
    """Read a table with a column of GPUs and one of prices. A row without a price is left out."""
    with open_table(source, TableKind(_field_of, 2, "gpu,price")) as records:
        table = ColumnTable(records, _MAX_ROWS)
    columns = []
    for field in ("gpu", "price"):
        names = [name for name in table.cells if _field_of(name) == field]
        if not (name := table.find(field) or (names[0] if len(names) == 1 else None)):
            raise InputError(f"{table.place}: name exactly one column `{field}`, as in gpu,price")
        columns.append(table.cells[name])
    return [(gpu, price) for gpu, price in zip(*columns, strict=True) if price]
