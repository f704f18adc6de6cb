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
_OTHER_PERIOD = re.compile(
    r"(/|per)[ _-]?(s|sec|second|min|minute|day|week|mo|month|yr|year)(?![a-z])"
    r"|daily|weekly|monthly|yearly|annual",
    re.I,
)
_COUNTS = ("gpus", "count", "gpucount", "numgpus", "quantity")
_CURRENCY = r"((?:us)?\$|[¢-¥₠-₿]|usd|eur|(?-i:[A-Z]{3}))?"
_AMOUNT = re.compile(
    rf"{_CURRENCY}\s*([-+0-9.,].*?)\s*{_CURRENCY}(?:\s*(?:/|per )\s*h(?:r|our)?)?", re.I
)
_SYMBOLS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "CNY": "¥", "INR": "₹"}


def _field_of(name: str) -> str | None:
    return next((field for field, words in _FIELDS.items() if words & set(words_of(name))), None)


def _split(cell: object) -> tuple[str, str]:
    """Return a price's number and its currency, of which either may be empty."""
    if not (amount := _AMOUNT.fullmatch(str(cell).strip())):
        return "", ""
    currency = (amount[1] or amount[3] or "").upper()
    return amount[2], _SYMBOLS.get(currency, currency)


def checked_prices(entries: Iterable[tuple[str, object]]) -> Prices:
    """Validate pairs of a GPU's name and a price, which is a number or text such as `$2.99/h`."""
    rows = [(gpu, cell, *_split(cell)) for gpu, cell in entries]
    if len(currencies := sorted({currency for *_, currency in rows if currency})) > 1:
        raise InputError(f"the prices are in {' and '.join(currencies)}: give them in one currency")
    has_decimal_commas = any(decimal_mark_of(text) == "," for *_, text, _ in rows)
    prices: dict[str, float] = {}
    for gpu, cell, text, _ in rows:
        if not isinstance(gpu, str):
            raise InputError(f"prices go by the GPUs' names, not by {quoted(gpu)}")
        grouped = re.fullmatch(r"[1-9][0-9]{0,2}([.,])[0-9]{3}", text)
        if grouped and (grouped[1] == "," or has_decimal_commas):
            raise InputError(
                f"the price {text} is ambiguous: '{grouped[1]}' can mark thousands or decimals"
            )
        price = float(canonical_number(text, decimal_mark_of(text) or ".") or "nan")
        if not 0 < price < _MAX_PRICE:
            raise InputError(
                f"the price of {quoted(gpu)} must be over 0 and written like 2.99 or $2.99/h, "
                f"not {quoted(cell)}"
            )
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


def _column_of(table: ColumnTable, field: str) -> str:
    names = [name for name in table.cells if _field_of(name) == field]
    if not (name := table.find(field) or (names[0] if len(names) == 1 else None)):
        raise InputError(f"{table.place}: name exactly one column `{field}`, as in gpu,price")
    return name


def table_prices(source: str) -> list[tuple[str, str]]:
    """Read a table with a column of GPUs and one of prices. A row without a price is left out."""
    with open_table(source, TableKind(_field_of, 2, "gpu,price")) as records:
        table = ColumnTable(records, _MAX_ROWS)
    gpus, prices = (_column_of(table, field) for field in ("gpu", "price"))
    if _OTHER_PERIOD.search(prices):
        raise InputError(f"{table.place}: prices are for an hour, unlike those in {quoted(prices)}")
    counts = [""] * len(table.places) if table.find(*_COUNTS) == gpus else table.column(*_COUNTS)
    entries = []
    for place, gpu, price, count in zip(
        table.places, table.cells[gpus], table.cells[prices], counts, strict=True
    ):
        if not price:
            continue
        if not gpu:
            raise InputError(f"{place}: the price {quoted(price)} has no GPU")
        if count not in ("", "1", "1.0", "1x"):
            raise InputError(f"{place}: give the price of one GPU, not of {quoted(count)}")
        entries.append((gpu, price))
    return entries
