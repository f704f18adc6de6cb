"""Read and append to the pick file, which holds measured picks as JSON Lines.

Several processes may share the file. They append under a lock, and never rewrite a line.
"""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict, replace

from seer.core.candidates import parse_engine, parse_rewrite
from seer.core.errors import InputError
from seer.core.problem import COLUMNS, Conv, from_row, to_row
from seer.core.resources import cache_folder
from seer.plans.shared_lines import MAX_LINE_BYTES, SharedLines

FORMAT = 2
"""Only a line for which rewrites were timed needs format 2. The others are written in format 1."""
PYTORCH = "pytorch"
"""The candidate that leaves a problem to PyTorch."""
CUDNN = "cudnn"
"""The baseline of `Planner`, which compares engines with the first of cuDNN's list."""
PRECOMPILED = "precompiled"
"""The baseline where nothing was to be compiled: the first such engine of cuDNN's list."""

_FORMAT_FIELD = "seer_picks"
_LINE_START = f'{{"{_FORMAT_FIELD}": '.encode()

_Bytes = Annotated[int, msgspec.Meta(ge=0)]
_Microseconds = Annotated[float, msgspec.Meta(ge=0, lt=1e30)]


class PickKey(msgspec.Struct, frozen=True):
    """Everything that a pick holds for. Its fields' names are keys in the file."""

    gpu: str
    cudnn_version: str
    problem: Conv
    deterministic: bool
    workspace_limit: _Bytes | None
    baseline: str = PYTORCH
    """What the engines were timed against. A line leaves it out if that was PyTorch."""
    rewrites: bool = False
    """Whether rewrites were timed beside the best engine."""
    bias: bool = False
    """Whether they were timed with a bias, which the times then include."""


class SavedPick(msgspec.Struct, frozen=True):
    """The fastest measured candidate of a problem. Its fields' names are keys in the file."""

    candidate: str
    time_us: _Microseconds
    pytorch_us: _Microseconds
    """The time of the key's baseline."""
    gain_us: _Microseconds | None
    """The gain with host time counted, or None if PyTorch's call must not run at all."""
    workspace_bytes: _Bytes | None
    compiled: bool
    """Whether cuDNN compiles the engine at run time."""


def default_path() -> Path:
    """Return `$SEER_PICKS`, or else the pick file in the user's cache folder."""
    if path := os.environ.get("SEER_PICKS"):
        return Path(path).expanduser()
    return cache_folder() / "picks.jsonl"


def _encode(key: PickKey, pick: SavedPick) -> bytes:
    fields = asdict(key)
    if key.baseline == PYTORCH:
        del fields["baseline"]
    if not key.rewrites:
        del fields["rewrites"], fields["bias"]
    hardware = {name: fields.pop(name) for name in ("gpu", "cudnn_version")}
    problem = to_row(fields.pop("problem"))
    version = FORMAT if key.rewrites else 1
    row = {_FORMAT_FIELD: version, **hardware, **problem, **fields, **asdict(pick)}
    return json.dumps(row).encode() + b"\n"


def _decode(row: Any) -> tuple[PickKey, SavedPick]:
    version = row.get(_FORMAT_FIELD) if isinstance(row, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"this is not a pick: it has no format version in {_FORMAT_FIELD!r}")
    if version > FORMAT:
        raise InputError(f"it has pick format {version}, and this seer reads up to {FORMAT}")
    if absent := [name for name in COLUMNS if name not in row]:
        raise InputError(f"{absent[0]} is missing")
    key = msgspec.convert(row | {"problem": from_row(row)}, PickKey)
    pick = msgspec.convert(row, SavedPick)
    if pick.candidate != PYTORCH:
        rewrite = parse_rewrite(pick.candidate) if key.rewrites else None
        pick = replace(pick, candidate=str(rewrite or parse_engine(pick.candidate)))
    return key, pick


class PickFile(SharedLines[PickKey, SavedPick]):
    """A pick file and its contents. A missing file counts as empty.

    Of two picks with the same key, the later one holds. Opening, `get` and `add` raise InputError
    if the file is damaged.
    """

    def add(self, key: PickKey, pick: SavedPick) -> None:
        self._append({key: pick}, _encode(key, pick))

    def _add_line(self, line: bytes) -> None:
        location = f"{self.path}, line {self._line_count + 1}"
        if len(line) > MAX_LINE_BYTES:
            raise InputError(f"{location}: over {MAX_LINE_BYTES} bytes, so this is not a pick")
        text = line.decode("utf-8-sig", errors="replace").strip()
        if not text:
            return
        try:
            row = json.loads(text)
        except (ValueError, RecursionError) as error:
            starts_like_a_pick = line[: len(_LINE_START)] == _LINE_START[: len(line)]
            # A line that a writer did not finish has no closing brace. Anything else is a person's
            # edit, which must not be overwritten.
            if starts_like_a_pick and b"}" not in line and not line.endswith(b"\n"):
                self._partial_line = line
                return
            raise InputError(
                f"{location}: this is not a pick, which is one line of JSON"
            ) from error
        try:
            key, pick = _decode(row)
        except (InputError, msgspec.ValidationError) as error:
            raise InputError(f"{location}: {error}") from None
        self._entries[key] = pick
