"""What a model learns from: a sweep's tables, or a plain table of sizes, settings and times."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from seer.calibration.time_cells import decimal_mark, microseconds
from seer.calibration.timings import NO_TIME, TIME, is_usable, time_column
from seer.errors import InputError, quoted
from seer.records import Flag, Status
from seer.sweep.cells import cell_value, key_of
from seer.sweep.layout import MEASURED, TABLE, Layout, Value
from seer.sweep.table import read_sweep
from seer.tables.io import table_name
from seer.tabular.delimited import Vocabulary
from seer.tabular.problems import open_records
from seer.tabular.source import Record

MAX_ROWS = 200_000
MAX_NAMES = 24
"""Of sizes and settings together."""

Sizes = tuple[Value, ...]
Candidate = tuple[Value | None, ...]
"""The variant, and then each setting or None."""

_HEADER = Vocabulary(
    lambda name: "time" if TIME.fullmatch(key_of(name)) else None, 1, "n,threads,time_us"
)
_VARIANT = re.compile(
    r"(variant|kernel|impl|implementation|candidate|method|algo|algorithm|version|backend)(name)?|name"
)
_SETTING = re.compile(
    r".*(thread|block|grid|tile|tiling|warp|unroll|stages|splitk|vector|coarsen|swizzle|launch).*"
    r"|.*(smem|shared|config|setting).*|tpb|vec|[bt][mnkxyz]|bs[xyz]?|ctas?|numctas"
)
_SIZE = re.compile(
    r"[a-z]|.*(size|batch|length|len|rows|cols|columns|width|height|depth|channels|elements|dim)s?"
    r"|hidden|heads|seq|count|dtype|layout|shape"
)
_NEITHER = re.compile(
    r"(id|index|idx|run|rep|repeat|repetition|trial|iter|iteration|seed|date|timestamp|note|comment"
    r"|device|devicename|gpuname|correct|ok|column\d+|unnamed\d+|.*version)s?|(n|num)(runs|reps|iters)"
    r"|.*(flops|flop|gbps|gbs|bandwidth|throughput|speedup|occupancy|std|stddev|error).*"
    r"|(min|max|mean|median|p\d\d|time|total).*(ns|us|ms)"
)
_OWN = {key_of(name) for name in MEASURED}


class Timings(NamedTuple):
    layout: Layout
    variant_column: str | None
    """What the table called the variants, if it had any."""
    gpu: str | None
    times: dict[tuple[Sizes, Candidate], float]
    """NaN where a candidate failed."""


def _is_own(path: Path) -> bool:
    return path.is_dir() or table_name(path) == TABLE


def holds_sweep(sources: Sequence[Path]) -> bool:
    """Whether these are timings of a user's kernels, and not of cuDNN's convolutions."""

    def is_sweep(path: Path) -> bool:
        if path.is_dir():
            found = [any(path.rglob(f"{name}.parquet")) for name in (TABLE, "measurements")]
            return found == [True, False]
        return str(path) == "-" or (path.exists() and table_name(path) in (None, TABLE))

    return all(map(is_sweep, sources))


def _of_sweep(sources: Sequence[Path]) -> Timings:
    frame, layout, provenance = read_sweep(sources)
    # Events add microseconds and a cold cache far more, so only the commonest method counts.
    method = frame["profiler"] + frame["cache"]
    disturbed = frame["flags"].str.contains(f"{Flag.CLOCK_DROP}|{Flag.BUSY_GPU}", na=False)
    frame = frame[(method == method.mode().min()) & ~(disturbed & (frame["status"] == Status.OK))]
    cells = frame[layout.point].astype(object).where(frame[layout.point].notna(), None)
    measured = frame["time_us"].where(frame["status"] == Status.OK)
    count = len(layout.sizes)
    times = {
        (row[:count], row[count:]): time
        for row, time in zip(_plain_rows(cells.to_numpy()), measured, strict=True)
    }
    return Timings(layout, "variant", provenance[0]["gpu"] if provenance else None, times)


def _plain_rows(rows: Iterable[Sequence[object]]) -> Iterator[tuple[Any, ...]]:
    return (tuple(v if isinstance(v, str) else cell_value(v) for v in row) for row in rows)


def _chosen(names: Sequence[str], asked: Sequence[str], place: str) -> list[str]:
    by_key = {key_of(name): name for name in names}
    for name in asked:
        if key_of(name) not in by_key:
            raise InputError(f"{place}: no column {quoted(name)}; it has {', '.join(names)}")
    return list(dict.fromkeys(by_key[key_of(name)] for name in asked))


def _is_remark(values: list[Value | None], others: list[list[Value | None]]) -> bool:
    """A constant, or text that tells no two points apart."""
    if len(set(values)) == 1:
        return True
    is_text = all(isinstance(value, str | None) for value in values)
    count = len(set(zip(*others, strict=True)))
    return is_text and count == len(set(zip(values, *others, strict=True)))


def _roles(
    columns: dict[str, list[Value | None]],
    header: Sequence[str],
    asked_sizes: Sequence[str],
    asked_settings: Sequence[str],
    place: str,
) -> tuple[list[str], str | None, list[str]]:
    """The sizes, the variants' column and the settings. What was not named is told by its name."""
    sizes, settings = (_chosen(list(columns), ask, place) for ask in (asked_sizes, asked_settings))
    if both := set(sizes) & set(settings):
        raise InputError(f"{quoted(both.pop())} cannot be both a size and a setting")
    if not sizes and not settings and {"variant", "split", "status"} <= set(header):
        first, last = header.index("variant"), header.index("split")
        if 0 < first < last and set(header[:last]) <= set(columns):
            return list(header[:first]), "variant", list(header[first + 1 : last])

    def fits(pattern: re.Pattern[str], name: str) -> bool:
        return bool(pattern.fullmatch(key_of(name)))

    def is_outcome(values: list[Value | None]) -> bool:
        """Such as a rate: fractions that hardly ever repeat."""
        fractions = {value for value in values if isinstance(value, float)}
        return len(fractions) > max(len(values) / 2, 2) or set(values) == {None}

    rest = [name for name in columns if name not in (*sizes, *settings)]
    variant = next((name for name in rest if fits(_VARIANT, name)), None)
    rest = [
        name
        for name in rest
        if name != variant
        and not (key_of(name) in _OWN or fits(_NEITHER, name) or is_outcome(columns[name]))
    ]
    for name in [name for name in rest if not fits(_SIZE, name) and not fits(_SETTING, name)]:
        others = [
            *sizes,
            *settings,
            *filter(None, [variant]),
            *(key for key in rest if key != name),
        ]
        if _is_remark(columns[name], [columns[key] for key in others]):
            rest.remove(name)
    if not sizes and not settings:
        settings = [name for name in rest if fits(_SETTING, name) or fits(_VARIANT, name)]
        unclear = [name for name in rest if name not in settings and not fits(_SIZE, name)]
        if unclear and not settings and not variant:
            raise InputError(
                f"{place}: is {quoted(unclear[0])} a size or a setting? Name the columns with "
                "--sizes or --settings"
            )
    elif not settings:
        settings = rest
    sizes = sizes or [name for name in rest if name not in settings]
    if not sizes:
        raise InputError(f"{place}: no column gives a size: name it with --sizes")
    return sizes, variant, settings


def _records(sources: Sequence[Path]) -> tuple[str, list[str], list[tuple[Record, float, str]]]:
    """The header's place and its other names, and each row with its time and thousands mark."""
    header: list[str] = []
    rows: list[tuple[Record, float, str]] = []
    for source in sources:
        with open_records(source, _HEADER) as records:
            at, unit = time_column(records.place, records.names)
            time_name, keys = records.names[at], list(map(key_of, records.names))
            if "problemid" in keys:
                raise InputError(
                    f"{source} is not a Parquet table that `seer measure` or `seer tables` wrote"
                )
            if len(set(keys)) < len(keys):
                twice = next(name for name in records.names if keys.count(key_of(name)) > 1)
                raise InputError(f"{records.place}: the column {quoted(twice)} appears twice")
            own = [name for name in records.names if name != time_name]
            header, place = header or own, records.place
            if set(map(key_of, own)) != set(map(key_of, header)):
                raise InputError(f"{place}: its columns are not those of {sources[0]}")
            kept: list[tuple[Record, str]] = []
            for record in records.rows:
                if len(rows) + len(kept) >= MAX_ROWS:
                    raise InputError(f"{record.place}: over {MAX_ROWS} rows; a sample will do")
                cells = dict(zip(map(key_of, record.names), record.cells, strict=True))
                texts = {
                    key: "" if cell is None else str(cell).strip() for key, cell in cells.items()
                }
                if is_usable({"flags": texts.get("flags", "")}):
                    ran = is_usable({"status": texts.get("status", "")})
                    in_order = Record(
                        record.place, (), [cells.get(key_of(name)) for name in header]
                    )
                    kept.append((in_order, texts.get(keys[at], "") if ran else ""))
        mark = decimal_mark([text for _, text in kept], records.thousands_mark)
        for record, text in kept:
            try:
                time = math.nan if text.lower() in NO_TIME else microseconds(text, mark, unit)
            except InputError as error:
                raise InputError(f"{record.place}, column {quoted(time_name)}: {error}") from None
            rows.append((record, time, records.thousands_mark))
    if not rows:
        raise InputError(f"{place}: the table has no rows")
    return place, header, rows


def _of_plain(
    sources: Sequence[Path],
    sizes: Sequence[str],
    settings: Sequence[str],
    say: Callable[[str], None],
) -> Timings:
    place, header, rows = _records(sources)
    columns: dict[str, list[Value | None]] = {name: [] for name in header}
    faults: dict[str, str] = {}
    for record, _, mark in rows:
        for name, cell in zip(header, record.cells, strict=True):
            try:
                columns[name].append(cell_value(cell, mark))
            except InputError as error:
                faults.setdefault(name, f"{record.place}, column {quoted(name)}: {error}")
                columns[name].append(str(cell))
    sizes, variant, settings = _roles(columns, header, sizes, settings, place)
    for name in (*sizes, *settings, *filter(None, [variant])):
        if name in faults:
            raise InputError(faults[name])
        columns[name] = _one_kind(name, columns[name], [row[0] for row in rows], name in sizes)
    left = [name for name in header if name not in (*sizes, variant, *settings)]
    roles = {"sizes": sizes, "variants": filter(None, [variant]), "settings": settings}
    roles["left out"] = (name for name in left if key_of(name) not in _OWN)
    listed = {role: ", ".join(names) for role, names in roles.items()}
    say("; ".join(f"{role}: {names}" for role, names in listed.items() if names))
    cards = {card for name in left if key_of(name) in ("gpu", "device") for card in columns[name]}
    if len(cards := cards - {None}) > 1:
        raise InputError(f"{place}: the rows are of several GPUs: keep one, or add it to --sizes")

    variants = [str(name or "") for name in columns[variant]] if variant else [""] * len(rows)
    candidates = zip(variants, *(columns[name] for name in settings), strict=True)
    repeats = defaultdict(list)
    points = zip(zip(*(columns[name] for name in sizes), strict=True), candidates, strict=True)
    for point, (_, time, _) in zip(points, rows, strict=True):
        repeats[point].append(time)
    times = {
        point: statistics.median([time for time in own if time == time] or [math.nan])
        for point, own in repeats.items()
    }
    layout = Layout(Path(sources[0]).name.partition(".")[0], tuple(sizes), tuple(settings))
    return Timings(layout, variant, str(cards.pop()) if cards else None, times)


def _one_kind(
    name: str, values: list[Value | None], records: list[Record], is_size: bool
) -> list[Value | None]:
    """Text in its first spelling. Among numbers a word is a slip, which would hide their order."""
    numbers = sum(isinstance(value, int | float) for value in values)
    spellings: dict[str, str] = {}
    for at, (value, record) in enumerate(zip(values, records, strict=True)):
        if is_size and (value is None or (isinstance(value, str) and numbers > len(values) / 2)):
            fault = "it is empty" if value is None else f"{quoted(value)} is not a number"
            raise InputError(f"{record.place}, column {quoted(name)}: {fault}")
        if isinstance(value, str):
            values[at] = spellings.setdefault(value.lower(), value)
    return values


def read_timings(
    sources: Sequence[Path],
    sizes: Sequence[str] = (),
    settings: Sequence[str] = (),
    say: Callable[[str], None] = lambda _: None,
) -> Timings:
    """`sizes` and `settings` name the columns of plain tables. `say` is told what each became."""
    own = [_is_own(source) for source in sources]
    if any(own) and not all(own):
        raise InputError("give either the tables of `seer sweep` or plain tables, not both")
    timings = _of_sweep(sources) if all(own) else _of_plain(sources, sizes, settings, say)
    layout = timings.layout
    if all(own) and any(
        asked and set(asked) != set(has)
        for asked, has in ((sizes, layout.sizes), (settings, layout.settings))
    ):
        raise InputError(
            f"{sources[0]} has the sizes {', '.join(layout.sizes)} and the settings "
            f"{', '.join(layout.settings) or 'none'}, not those that were named"
        )
    if len(layout.point) > MAX_NAMES + 1:
        raise InputError(f"{sources[0]} has over {MAX_NAMES} sizes and settings")
    return timings
