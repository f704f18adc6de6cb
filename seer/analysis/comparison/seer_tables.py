"""Reads seer's own kinds of table: problems with times, sweeps, and what `seer parse` prints."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from seer.analysis.comparison.plain_tables import read_plain_table
from seer.analysis.comparison.profiles import ProfileRun, result_set_of
from seer.analysis.comparison.result_set import ColumnRole, ReadOptions, ResultSet
from seer.analysis.comparison.sizes import size_text
from seer.analysis.comparison.summaries import TOTALS_NOTE, is_summary_of_numbered, totals_like_rows
from seer.analysis.comparison.words import CONDITION_COLUMNS
from seer.core.errors import InputError, quoted, require
from seer.core.io.column_table import ColumnTable
from seer.core.io.columns import fields_of
from seer.core.io.names import key_of
from seer.core.io.neusight import translate_neusight
from seer.core.io.parquet_rows import METADATA_KEY
from seer.core.io.problems import ProblemTable
from seer.core.io.records import Record, Records, is_totals
from seer.core.io.side_columns import SideColumns
from seer.core.io.source import PARQUET
from seer.core.io.times import time_column
from seer.core.problem import COLUMNS, to_row
from seer.core.records import Flag, Status
from seer.parsing.logs.contents import MAX_RESULTS

_ORIGIN = ("gpu", "device_name", "cudnn_version", "cache")
_CANDIDATES = ("candidate", "algorithm", "algo", "engine")
_TIMES = ("time_us", "low_us", "high_us", "spread", "repeats", "status", "flags")
_SWEEPS = (("split", "status"), ("rank", "extrapolated"))
"""Columns that mark a sweep and its predictions. The results start with the first."""


def holds_measurements(path: Path) -> bool:
    """Return whether a Parquet file that is known to open is a table of `seer measure`."""
    with path.open("rb") as file:
        if file.read(len(PARQUET)) != PARQUET:  # It is gzipped.
            return False
    metadata = require("pyarrow.parquet", "workflow").read_schema(path).metadata or {}
    return bool(json.loads(metadata.get(METADATA_KEY, "{}")).get("table") == "measurements")


def _problem_roles(table: ColumnTable) -> dict[str, ColumnRole]:
    roles = {name: ColumnRole.SIZE if name in "ncdhwk" else ColumnRole.NAME for name in COLUMNS}
    roles |= dict.fromkeys(("dtype", "layout", *_ORIGIN), ColumnRole.CONDITION)
    roles |= dict.fromkeys(("candidate", "level"), ColumnRole.SETTING)
    for name in table.cells:
        if key_of(name) in _CANDIDATES and not any(table.cells["candidate"]):
            roles[name] = ColumnRole.SETTING
        elif key_of(name) in CONDITION_COLUMNS and key_of(name) not in _CANDIDATES:
            roles[name] = ColumnRole.CONDITION
    return {name: role for name, role in roles.items() if name in table.cells}


def _problem_results(records: Records, label: str, options: ReadOptions) -> ResultSet:
    table = ColumnTable(records, MAX_RESULTS)
    results = read_plain_table(table, label, options, _problem_roles(table))
    results.kind = "problems"
    return results


def read_measurements(path: Path, label: str, options: ReadOptions) -> ResultSet:
    """Read tables of `seer measure`, first cutting millions of rows to those that can count."""
    require("pandas", "workflow")
    from seer.measurement.tables.io import merge_priority, read_tables

    frame = read_tables([path], "measurements").frame
    for name, value in options.where.items():
        if name in frame:
            frame = frame[frame[name].astype("string").str.lower() == value.lower()]
            if frame.empty:
                raise InputError(f"{label} has no row whose {name} is {quoted(value)}")
    requested = [
        name for name in (options.by, options.time, *options.where) if name and name in frame
    ]
    if options.sides and not options.by:
        wanted = frame["candidate"].str.lower().isin([side.lower() for side in options.sides])
        frame, requested = (
            (frame[wanted], [*requested, "candidate"]) if wanted.any() else (frame, requested)
        )
    if not options.each:
        rank = merge_priority(frame).mask(frame["status"] != Status.OK, 4)
        rank = rank.mask(frame["flags"].isin([Flag.UNGATED]) & (rank == 2), 1)
        best = frame.assign(rank=rank).sort_values(["rank", "time_us"], kind="stable")
        # An engine that needs compiling may have been skipped on the other side, and not count.
        compiled = frame["build_ms"].notna() | (frame["status"] == Status.SKIPPED)
        best["compiled"] = frame["candidate"].where(compiled)
        key = {"problem_id", "level", "cache", "compiled", *requested} - {options.time}
        frame = best.drop_duplicates(list(key)).sort_index()
    wanted_columns = (*COLUMNS, "candidate", "level", *_ORIGIN, *_TIMES, *requested)
    names = tuple(name for name in dict.fromkeys(wanted_columns) if name in frame)
    frame = frame[list(names)].astype(object)
    cells = frame.where(frame.notna(), None).itertuples(index=False, name=None)
    rows = (Record(label, names, row) for row in cells)
    return _problem_results(Records(label, names, rows), label, options)


def _as_problems(records: Records) -> Records | None:
    """Return the table with its problems in the standard spelling, or None if it has none."""
    records = translate_neusight(records)
    try:
        fields = fields_of(records.names)
    except InputError:
        return None
    # A plain table is matched by all its columns, which is safe where some are not understood.
    if SideColumns(records.names, fields).has_suspects or not any(map(time_column, records.names)):
        return None
    problems = ProblemTable(records)
    names = (*COLUMNS, "candidate", *problems.extra_columns)

    def rows() -> Iterator[Record]:
        for row in problems:
            yield Record(row.place, names, (*to_row(row.conv).values(), row.candidate, *row.extras))

    return records._replace(names=names, rows=rows())


def _sweep_roles(names: Sequence[str]) -> dict[str, ColumnRole] | None:
    """Return the columns' roles, or None for a table that is not from a sweep or its model.

    Sizes come before `variant`, and launch settings between it and the results.
    """
    first_results = [marks[0] for marks in _SWEEPS if {"variant", "time_us", *marks} <= set(names)]
    if not first_results or "problem_id" in names:
        return None
    variant, results = names.index("variant"), names.index(first_results[0])
    return {
        **dict.fromkeys(names[:variant], ColumnRole.SIZE),
        "variant": ColumnRole.CONDITION,
        **dict.fromkeys(names[variant + 1 : results], ColumnRole.SETTING),
        **{name: ColumnRole.CONDITION for name in _ORIGIN if name in names},
    }


def _launches(table: ColumnTable, label: str) -> ResultSet:
    """Read the output of `seer parse` as the profile that it came from."""
    run = ProfileRun()
    cells = table.cells
    geometry = [column for name, column in cells.items() if name.startswith(("grid_", "block_"))]
    for i, place in enumerate(table.places):
        calls, total = size_text(cells["calls"][i]), size_text(cells["duration_ns"][i])
        if total and cells["kind"][i] != "api":
            if not (calls + total).isdecimal() or not calls or len(calls + total) > 38:
                raise InputError(f"{place}: calls and duration_ns must be whole numbers")
            run.add(
                cells["name"][i], int(calls), int(total), tuple(column[i] for column in geometry)
            )
    return result_set_of([run], label, runs_are_sides=False)


def _read_by_kind(
    records: Records, totals: list[Record], label: str, options: ReadOptions
) -> ResultSet:
    names = set(records.names)
    if "candidate" not in names and (roles := _sweep_roles(records.names)):
        kept = [name for name in records.names if name in roles or name in (*_TIMES, "split")]
        table = ColumnTable(records._replace(names=tuple(kept)), MAX_RESULTS)
        return read_plain_table(table, label, options, roles)
    if {"kind", "name", "calls", "duration_ns"} <= names:
        if names & {"variant", "problem_id"}:
            raise InputError(f"{label} mixes the launches of many problems: name its folder")
        return _launches(ColumnTable(records, MAX_RESULTS), label)
    if problems := _as_problems(records):
        return _problem_results(problems, label, options)

    def with_totals() -> Iterator[Record]:
        rows = []
        for record in records.rows:
            rows.append(record)
            yield record
        yield from totals_like_rows(totals, rows)

    table = ColumnTable(records._replace(rows=with_totals()), MAX_RESULTS)
    return read_plain_table(table, label, options)


def read_records(records: Records, label: str, options: ReadOptions) -> ResultSet:
    """Read any table: as one of seer's if its columns say so, and else as a plain one."""
    totals: list[Record] = []

    def cases() -> Iterator[Record]:
        above: Record | None = None
        for record in records.rows:
            if is_totals(record.cells) or (above and is_summary_of_numbered(record, above)):
                totals.append(record)
            else:
                above = record
                yield record
        while totals and not above:
            yield totals.pop(0)

    results = _read_by_kind(records._replace(rows=cases()), totals, label, options)
    results.notes += [TOTALS_NOTE] * bool(totals)
    return results
