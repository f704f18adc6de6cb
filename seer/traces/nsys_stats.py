"""The reports of `nsys stats`, as CSV or text. Their columns tell them apart, under any name."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from seer.errors import quoted
from seer.launch import Launch
from seer.traces.nvprof_values import kind_of
from seer.traces.text import NO_ROWS, CsvFormat, Header, Lines, TextFormat
from seer.traces.values import (
    LocalNumbers,
    check_shares,
    length,
    nanoseconds_in,
    rounded,
    sizes,
)

_TITLE = re.compile(r"(?:(?:Total|Num|Kernel|API|Queue|Thread) )?[^\s(|]+(?: ?\([^)]{0,9}\))?")
_SYNONYMS = {
    "time": "total time",
    "operation": "name",
    "kernel name": "name",
    "kernel start": "start",
    "kernel dur": "duration",
    "num calls": "calls",
    "operations": "count",
}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 1 << 10, "mib": 1 << 20}
_COUNTS = ("instances", "calls", "count")
_NOT_CUDA = {"range", "style", "source", "nvtx range"}
_API_CALL = re.compile(r"_*cu(?:da|[A-Z])")
_RULE = re.compile(r"[\s+]*+-[-+\s]*")
_ROW_START = re.compile(r"[\s|]*+-?\d[\d.,]*\s[\s|]*+\d")


class _Report:
    def __init__(self, titles: Iterable[str]) -> None:
        self.keys: list[str] = []
        self._units: dict[str, str] = {}
        self._numbers = LocalNumbers()
        for title in titles:
            name, _, unit = (part.strip(" )") for part in title.lower().partition("("))
            self.keys.append("share" if unit == "%" else _SYNONYMS.get(name, name))
            self._units[self.keys[-1]] = unit
        present = set(self.keys)
        self.count = next((key for key in _COUNTS if key in present), "")
        self.summary = bool(self.count) and {"share", "total time"} <= present
        self.trace = {"start", "duration"} <= present and bool(
            present & {"grdx", "gridxyz", "t-pri"}
        )
        self.wanted = "name" in present and not present & _NOT_CUDA

    def share_and_launch(self, cells: Sequence[str]) -> tuple[float, Launch]:
        """A row that is not about CUDA has no kind."""
        row = dict(zip(self.keys, cells, strict=True))
        self._numbers.learn(cell for key, cell in row.items() if key != "name")
        if not row["name"]:
            raise ValueError("the row has no name")
        launch = Launch(
            self._kind(row) or "",
            row["name"],
            start_ns=None if self.summary else rounded(self._time(row, "start")),
            duration_ns=length(self._time(row, "total time" if self.summary else "duration")),
            grid=self._sizes(row, "gridxyz", "grd"),
            block=self._sizes(row, "blockxyz", "blk"),
            registers=self._count(row["reg/trd"]) if row.get("reg/trd") else None,
            shared_bytes=self._shared(row),
            stream=self._count(row["strm"]) if row.get("strm") else None,
            calls=self._count(row[self.count]) if self.summary else 1,
        )
        return self._numbers.read(row["share"].rstrip("%")) if self.summary else 0, launch

    def _kind(self, row: Mapping[str, str]) -> str | None:
        name = row["name"]
        if row.get("category") == "CUDA_API" or "t-pri" in row:
            return "api"
        if self.count == "calls":  # The operating system's calls have the same columns.
            return "api" if _API_CALL.match(name) else None
        if "[CUDA mem" in name:  # It may follow the name of a range.
            return kind_of(name[name.index("[CUDA mem") :])
        if (self.count == "count" or row.get("grdx") == "") and not name.startswith("["):
            return None
        return kind_of(name)

    def _count(self, text: str) -> int:
        return length(self._numbers.read(text, counted=True))

    def _time(self, row: Mapping[str, str], key: str) -> float:
        scale = nanoseconds_in(self._units[key] or "ns")
        text = row[key]
        return (int(text) if text.isdecimal() else self._numbers.read(text, scale == 1)) * scale

    def _sizes(self, row: Mapping[str, str], joint: str, each: str) -> tuple[int, int, int] | None:
        if row.get(joint):
            return sizes(row[joint])
        if not row.get(f"{each}x"):
            return None
        x, y, z = (self._count(row.get(each + axis, "")) for axis in "xyz")
        return x, y, z

    def _shared(self, row: Mapping[str, str]) -> int | None:
        parts = []
        for key in filter(row.get, ("stcsmem", "dymsmem")):
            if (scale := _BYTES.get(self._units[key])) is None:
                raise ValueError(f"expected a unit of size, not {quoted(self._units[key])}")
            parts.append(length(self._numbers.read(row[key], scale == 1) * scale))
        return sum(parts) if parts else None


def _fits(keys: set[str]) -> bool:
    report = _Report(keys)
    return report.summary or report.trace


def _read_csv(header: Header, lines: Lines) -> Iterator[Launch]:
    return _launches(_Report(header.names), lines.csv_body(header, resumes=False), lines)


def _read_text(header: Header, lines: Lines) -> Iterator[Launch]:
    report = _Report(_TITLE.findall(header.line))
    width = len(report.keys)
    starts: list[int] = []

    def split(line: str) -> list[str] | None:
        if _RULE.fullmatch(line):
            starts[:] = [match.start() for match in re.finditer("(?<=  )-+", line.rstrip())]
            starts[:] = starts[-(width - 1) :]
            return None
        if line.startswith("|"):
            cells = line.rstrip().removesuffix("|")[1:].split("|", width - 1)
        elif len(starts) == width - 1 and all(line[at - 2 : at] == "  " for at in starts):
            cells = [line[a:b] for a, b in zip([0, *starts], [*starts, None], strict=True)]
        elif report.summary and "gridxyz" not in report.keys:
            cells = line.split(maxsplit=width - 1)
            if not all(cell[0].isdigit() or cell.isupper() for cell in cells[:-1]):
                cells = []
        else:
            raise ValueError("the row's cells are not under their titles")
        if len(cells) != width:
            raise ValueError("this is not a row of the nsys report")
        return [cell.strip() for cell in cells]

    body = lines.body(lambda line: _ROW_START.match(line) or _RULE.fullmatch(line), resumes=False)
    return _launches(report, lines.each(split, body), lines)


def _launches(report: _Report, rows: Iterable[Sequence[str]], lines: Lines) -> Iterator[Launch]:
    """Reports of one run overlap. A summary of what another report has given is left out."""
    if not (report.wanted and (report.summary or report.trace)):
        return
    table: Iterable[tuple[float, Launch]] = lines.each(report.share_and_launch, rows)
    if report.summary:
        table = list(table)
    calls, times = Counter[str](), Counter[str]()
    for _, launch in table:
        calls[launch.kind] += launch.calls
        times[launch.kind] += launch.duration_ns or 0
        if report.trace and launch.kind:
            yield launch
    if not calls:
        raise ValueError(NO_ROWS)
    given = lines.memory.setdefault("nsys totals", {})
    repeated = set()
    for kind in filter(None, calls):
        keys, time = given.setdefault((kind, calls[kind]), (report.keys, times[kind]))
        if keys != report.keys and abs(time - times[kind]) <= time / 1000:
            repeated.add(kind)
    if report.summary:
        yield from (launch for _, launch in table if launch.kind not in {"", *repeated})
        check_shares((share, launch.duration_ns or 0) for share, launch in table)
    elif repeated:
        lines.findings.remarks.append(
            f"the trace that ends at line {lines.number} repeats an earlier report,"
            " so its launches are in the table twice"
        )


FORMATS = (
    CsvFormat(_fits, _read_csv),
    TextFormat(
        r"[\s|]*+(?:Time ?\(%\)[\s|]+(?:Total Time|Time ?\()"
        r"|(?:API )?Start ?\(\w+\)[\s|]+(?:API )?Dur)",
        _read_text,
    ),
)
