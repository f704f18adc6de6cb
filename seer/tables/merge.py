"""Merging shards into one set of tables, and thinning them for keeping."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from seer.errors import InputError
from seer.tables.io import (
    SMALLEST_FILES,
    Provenance,
    find_tables,
    one_card,
    read_table,
    read_tables,
    write_csv,
    write_shard,
)
from seer.tables.schema import KEY, MEASURED

_ID_RANGE = 1 << 16
_SHOULD_MATCH = ("cuda_version", "driver_version", "sm_count")
"""These can change times too, but not the engines' names, so such shards may still be merged."""


def merge(
    sources: Sequence[Path],
    out: Path,
    kernel_share: float,
    csv: bool,
    warn: Callable[[str], None] = lambda _: None,
) -> dict[str, int]:
    """Write each table that the shards have, and give its number of rows.

    All but `kernel_share` of the problems keep only the main kernel of each call.
    """
    if files := [source for source in sources if source.is_file()]:
        raise InputError(f"{files[0]} is a file: give the folder of its shard")
    tables = {name: read_tables(sources, name) for name in MEASURED if find_tables(sources, name)}
    if not tables:
        raise InputError(f"no tables in {', '.join(map(str, sources))}")
    origins = {name: table.provenance for name, table in tables.items()}
    for name in MEASURED:
        # A table that an earlier merge left stays beside the new ones, so it has to match them.
        if name not in tables and (left := out / f"{name}.parquet").is_file():
            origins[str(left)] = read_table(left, name).provenance
    one_card((place, entry) for place, provenance in origins.items() for entry in provenance)
    if "measurements" in tables:
        _refuse_to_lose(out / "measurements.parquet", tables["measurements"].frame)
    _tell_differences(origins, warn)
    counts = {}
    for name, (frame, provenance, note) in tables.items():
        if name == "kernels" and kernel_share < 1:
            frame = frame[frame["main"] | _sampled(frame["problem_id"], kernel_share)]
        level = SMALLEST_FILES if kernel_share < 1 else 9
        write_shard(out, {name: frame}, provenance, note, level)
        if csv:
            write_csv(out / f"{name}.csv", frame)
        counts[name] = len(frame)
    return counts


def _tell_differences(origins: Mapping[str, list[Provenance]], warn: Callable[[str], None]) -> None:
    entries = [entry for provenance in origins.values() for entry in provenance]
    for key in _SHOULD_MATCH:
        values = sorted({str(entry[key]) for entry in entries if entry.get(key) is not None})
        if len(values) > 1:
            warn(f"merging shards that differ in {key} ({', '.join(values)}): times may differ too")


def _refuse_to_lose(path: Path, merged: pd.DataFrame) -> None:
    if not path.is_file():
        return
    there = read_table(path, "measurements").frame[list(KEY)]
    if lost := len(there) - len(there.merge(merged[list(KEY)].drop_duplicates())):
        raise InputError(
            f"{path} holds {lost} measurements that would be lost: give its folder as a shard "
            "too, or choose another --out"
        )


def _sampled(ids: "pd.Series[str]", share: float) -> "pd.Series[bool]":
    """The same problems whichever shard they are in, since an id is a hash."""
    return ids.str[:4] < f"{int(share * _ID_RANGE):04x}"
