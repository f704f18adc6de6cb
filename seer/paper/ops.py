"""The method's ops files: a count, and then N C W K P R S D and the algorithm on each line."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from seer.errors import InputError, quoted
from seer.files import write_text
from seer.paper.datasets import DATASETS, TEST_SET_II
from seer.paper.points import NAMES, SHAPE_COLUMNS, Point, Shape
from seer.tabular.source import open_source, open_text

Op = tuple[Shape, int | None]

_FIELDS = "N C W K P R S D"
_COMMENT = re.compile(r"#|//|%")


def file_name(dataset: str) -> str:
    return f"{dataset}.txt" if dataset == TEST_SET_II else f"prof-ops-{dataset}.txt"


def write_ops(path: Path, ops: Iterable[Op]) -> None:
    rows = [(*shape.cells, *([] if algo is None else [algo])) for shape, algo in ops]
    lines = ("\t".join(map(str, row)) + "\n" for row in [(len(rows),), *rows])
    write_text(path, "".join(lines))


def _op(numbers: list[int]) -> Op:
    if len(numbers) not in (8, 9):
        raise InputError(f"expected {_FIELDS} and perhaps an algorithm, not {len(numbers)} numbers")
    n, c, w, k, p, r, stride, pad, *algo = numbers
    for name, value in zip(_FIELDS.split(), numbers, strict=False):
        if value < 1 and name not in "PD":
            raise InputError(f"{name} must be at least 1")
    shape = Shape(n, c, w, k, r, stride, pad)
    shape.conv()
    if p not in (0, shape.p):
        raise InputError(f"P is {p}, but W, R, S and D give {shape.p}; 0 stands for that too")
    if algo and algo[0] >= len(NAMES):
        raise InputError(f"there is no algorithm {algo[0]}: cuDNN has 0 to {len(NAMES) - 1}")
    return shape, algo[0] if algo else None


def _words(line: str) -> list[str]:
    """Commas separate only where nothing else does, so that 1,024 is never two numbers."""
    text = _COMMENT.split(line)[0].replace(", ", " ").replace(";", " ").replace('"', "")
    words = text.split()
    return words[0].replace(",", " ").split() if len(words) == 1 else words


def _is_heading(line: str) -> bool:
    names = [word.lower() for word in _words(line)[:8]]
    return names in (_FIELDS.lower().split(), list(SHAPE_COLUMNS))


def _numbers(line: str) -> list[int]:
    words = _words(line)
    for word in words:
        if not re.fullmatch(r"[0-9]{1,18}", word):
            raise InputError(f"{quoted(word)} is not a whole number from 0 up")
    return list(map(int, words))


def parse_ops(lines: Iterable[tuple[int, str]], name: str) -> Iterator[Op]:
    """From numbered lines. The count may be left out, but a count that is given must be right."""
    count = count_line = None
    found = 0
    for number, line in lines:
        try:
            if not found and _is_heading(line):
                continue
            numbers = _numbers(line)
            if len(numbers) == 1 and count is None and not found:
                count, count_line = numbers[0], number
            elif numbers:
                found += 1
                yield _op(numbers)
        except InputError as error:
            raise InputError(f"{name}, line {number}: {error}") from None
    if count is None and not found:
        raise InputError(f"{name} is empty")
    if count not in (None, found):
        raise InputError(f"{name}, line {count_line}: the count is {count}, but {found} follow")


def read_ops(path: Path) -> list[Op]:
    with open_source(path) as source:
        return list(parse_ops(enumerate(open_text(source)[1], 1), source.name))


def read_ops_points(path: Path) -> list[Point]:
    """A row joins the set that the file is named for, if its algorithm fits.

    Else it joins its algorithm's own set, or Test-set-II if it has no algorithm.
    """
    named = next((name for name in DATASETS if path.name == file_name(name)), None)
    points = []
    for shape, algo in read_ops(path):
        name = TEST_SET_II if algo is None else f"algo{algo}"
        if named and (algo is None or DATASETS[named].algo in (algo, None)):
            name = named
        if name not in DATASETS:
            raise InputError(f"{path}: the method has no data set for algorithm {algo}")
        points.append(Point(name, shape, DATASETS[name].algo))
    return points
