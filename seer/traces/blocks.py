"""Launches by the column, which is what makes long traces quick to read and print."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice, repeat
from typing import Any, NamedTuple, Self, TypeVar

from seer.launch import Launch

COLUMNS = (
    *("kind", "name", "calls", "duration_ns", "start_ns"),
    *("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z"),
    *("registers", "shared_bytes", "stream", "range"),
)
ROWS = 2048
"""Enough rows to hide the cost of a block, and few enough to stay in the processor's cache."""
_SINGLE_ROWS = 128
_REMEMBERED = 1 << 14

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Block(NamedTuple):
    columns: Sequence[Sequence[Any]]
    """One for each of `COLUMNS`."""
    metrics: Sequence[Mapping[str, float]] = ()
    """One for each row, or none at all."""

    @classmethod
    def of(cls, launches: Sequence[Launch]) -> Self:
        rows = (
            (
                *(row.kind, row.name, row.calls, row.duration_ns, row.start_ns),
                *(row.grid or (None,) * 3),
                *(row.block or (None,) * 3),
                *(row.registers, row.shared_bytes, row.stream, row.range),
            )
            for row in launches
        )
        measured = any(row.metrics for row in launches)
        return cls(list(zip(*rows, strict=True)), [dict(r.metrics) for r in launches if measured])

    def rows(self) -> Iterator[tuple[tuple[Any, ...], Mapping[str, float]]]:
        return zip(zip(*self.columns, strict=True), self.metrics or repeat({}), strict=False)

    def launches(self) -> Iterator[Launch]:
        for row, metrics in self.rows():
            grid = None if row[5] is None else row[5:8]
            block = None if row[8] is None else row[8:11]
            yield Launch(row[0], row[1], row[4], row[3], grid, block, *row[11:], row[2], metrics)


Part = Launch | Block
"""What readers give, each in the form that suits it."""


def as_launches(parts: Iterable[Part]) -> Iterator[Launch]:
    for part in parts:
        if isinstance(part, Block):
            yield from part.launches()
        else:
            yield part


def as_blocks(parts: Iterable[Part]) -> Iterator[Block]:
    group: Iterator[Any]
    for kind, group in groupby(parts, type):
        if kind is Block:
            yield from group
        else:
            while launches := list(islice(group, _SINGLE_ROWS)):
                yield Block.of(launches)


class Converter(dict[K, V]):
    """Applies a function to a column, once for each of the few values that it holds."""

    def __init__(self, function: Callable[[K], V]) -> None:
        self._function = function

    def __missing__(self, key: K) -> V:
        if len(self) > _REMEMBERED:
            self.clear()
        value = self[key] = self._function(key)
        return value

    def __call__(self, column: Iterable[K]) -> list[V]:
        return list(map(self.__getitem__, column))
