"""The problems of a SEER ops file."""

from collections.abc import Iterable

from seer.candidates import ALGORITHMS
from seer.paper.ops import parse_ops
from seer.sources.tally import Tally


def read(lines: Iterable[tuple[int, str]], name: str, tally: Tally) -> None:
    for shape, algo in parse_ops(lines, name):
        tally.add(shape.conv(), None if algo is None else ALGORITHMS["fwd"][algo])
