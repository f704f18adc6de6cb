"""Converting a long stretch of nvprof's CSV trace at once, where all its rows are ordinary."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from seer.traces.blocks import Block, Converter
from seer.traces.nvprof_values import kind_of, size, without_correlation
from seer.traces.text import Header
from seer.traces.values import nanoseconds_in, stream_number, whole

GRID = ("grid x", "grid y", "grid z")
BLOCK = ("block x", "block y", "block z")
SHARED = ("static smem", "dynamic smem")
REGISTERS = "registers per thread"

_TIMES = ("duration", "start")
_COUNTS = (*GRID, *BLOCK, REGISTERS)


class BulkReader:
    def __init__(self, header: Header, units: Mapping[str, str]) -> None:
        self._separator, self._units = header.separator, units
        types = dict.fromkeys((*_COUNTS, *SHARED, "stream", "name"), "O")
        types |= dict.fromkeys(_TIMES, "f8")
        self._type = [(key, types.get(key, "U1")) for key in header.keys]
        self._counts = Converter[str, int | None](lambda text: whole(text) if text else None)
        self._streams = Converter(stream_number)
        self._kinds = Converter(kind_of)
        self._shared = Converter(self._shared_bytes)
        self._ids_in_names = "correlation_id" not in header.keys

    def block(self, lines: list[str]) -> Block | None:
        """None if any line has to be looked at by itself."""
        try:
            return self._convert(lines) if all(lines) else None
        except ValueError:
            return None

    def _convert(self, lines: list[str]) -> Block | None:
        load = functools.partial(np.loadtxt, comments=None, quotechar='"', ndmin=1)
        table = load(lines, dtype=self._type, delimiter=self._separator)
        names = table["name"].tolist()
        if self._ids_in_names:
            names = list(map(without_correlation, names))
        kinds = self._kinds(names)
        times = [table[key] * nanoseconds_in(self._units[key]) for key in _TIMES]
        if len(table) != len(lines) or None in kinds:
            return None
        if not all(((time >= 0) & (time < 2.0**63)).all() for time in times):
            return None
        counts: list[list[Any]] = [self._counts(table[key].tolist()) for key in _COUNTS]
        shared = self._shared(zip(*(table[key].tolist() for key in SHARED), strict=True))
        # Kernels fill these columns and nothing else does.
        others = [place for place, kind in enumerate(kinds) if kind != "kernel"]
        for column in (*counts, shared):
            if others and any(column[place] is not None for place in others):
                return None
            if column.count(None) != len(others):
                return None
        durations, starts = (np.rint(time).astype(np.int64).tolist() for time in times)
        streams = self._streams(table["stream"].tolist())
        calls, ranges = [1] * len(lines), [None] * len(lines)
        return Block([kinds, names, calls, durations, starts, *counts, shared, streams, ranges])

    def _shared_bytes(self, texts: tuple[str, ...]) -> int | None:
        if not any(texts):
            return None
        return sum(size(text, self._units[key]) for text, key in zip(texts, SHARED, strict=True))
