"""Keep the operators' times in both layouts, as JSON Lines in a file beside the pick file.

A plan follows from these times alone, so a restart makes the same plan and times nothing.
"""

import json
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from seer.plans.shared_lines import SharedLines

_Microseconds = Annotated[float, msgspec.Meta(ge=0, lt=1e30)]


class Timing(msgspec.Struct, frozen=True):
    """One line. Each time is a pair: on the device, and on the host."""

    seer_layouts: Literal[1]
    setup: str
    """The GPU, the versions and the settings that the times hold for."""
    operator: str
    default_us: tuple[_Microseconds, _Microseconds]
    channels_last_us: tuple[_Microseconds, _Microseconds] | None
    """It is None if the operator has no kernel that keeps that layout and agrees with PyTorch."""


class TimingsFile(SharedLines[tuple[str, str], Timing]):
    """The timings by setup and operator. A line that cannot be read is timed again."""

    def __init__(self, pick_path: Path) -> None:
        super().__init__(pick_path.with_suffix(".layouts.jsonl"))

    def extend(self, timings: list[Timing]) -> None:
        """Raise InputError or OSError if the file cannot be written."""
        lines = [json.dumps(msgspec.to_builtins(item)).encode() + b"\n" for item in timings]
        self._append({(item.setup, item.operator): item for item in timings}, b"".join(lines))

    def _add_line(self, line: bytes) -> None:
        try:
            timing = msgspec.json.decode(line, type=Timing)
        except (msgspec.DecodeError, UnicodeError):
            return
        self._entries[timing.setup, timing.operator] = timing
