"""Read and append to the pick file, which holds measured picks as JSON Lines.

Several processes may share the file. They append under a lock, and never rewrite a line.
"""

import json
import os
import threading
from pathlib import Path
from typing import Annotated, Any

import filelock
import msgspec
from msgspec.structs import asdict, replace

from seer.core.candidates import parse_engine, parse_rewrite
from seer.core.errors import InputError
from seer.core.problem import COLUMNS, Conv, from_row, to_row
from seer.core.resources import cache_folder

FORMAT = 2
"""Only a line for which rewrites were timed needs format 2. The others are written in format 1."""
PYTORCH = "pytorch"
"""The candidate that leaves a problem to PyTorch."""
CUDNN = "cudnn"
"""The baseline of `Planner`, which compares engines with the first of cuDNN's list."""
MAX_LINE_BYTES = 1 << 16

_FORMAT_FIELD = "seer_picks"
_LINE_START = f'{{"{_FORMAT_FIELD}": '.encode()
_LOCK_TIMEOUT_S = 30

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
    """The gain with host time counted, or None if PyTorch's engine exceeds the workspace limit."""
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


class PickFile:
    """A pick file and its contents. A missing file counts as empty.

    Of two picks with the same key, the later one holds. Opening, `get` and `add` raise InputError
    if the file is damaged.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._picks: dict[PickKey, SavedPick] = {}
        self._stamp: tuple[int, ...] = ()
        """The file's inode, size and modification time when it was last read."""
        self._offset = self._line_count = 0
        """How many bytes and lines have been read, up to the last line break."""
        self._last_line = b""
        self._partial_line = b""
        """What follows that line break, if it is a line that a writer did not finish."""
        self._refresh()

    def get(self, key: PickKey) -> SavedPick | None:
        with self._lock:
            if key not in self._picks:
                self._refresh()
            return self._picks.get(key)

    def add(self, key: PickKey, pick: SavedPick) -> None:
        path = self.path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), _LOCK_TIMEOUT_S)
        with self._lock, lock:
            self._refresh()
            with path.open("ab") as file:
                if self._partial_line:
                    file.truncate(self._offset)
                lacks_newline = not self._partial_line and file.tell() > self._offset
                file.write(b"\n" * lacks_newline + _encode(key, pick))
            self._picks[key] = pick

    def _refresh(self) -> None:
        """Read what other processes have added."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            self._stamp, self._offset, self._line_count, self._last_line, self._partial_line = (
                (),
                0,
                0,
                b"",
                b"",
            )
            return
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}") from error
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
        if stamp == self._stamp:
            return
        if not self.path.is_file():
            raise InputError(f"{self.path} is not a file, so it cannot hold picks")
        try:
            self._read_new_lines()
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}") from error
        self._stamp = stamp

    def _read_new_lines(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if (
                file.read(len(self._last_line)) != self._last_line
            ):  # Someone edited or replaced the file.
                self._picks, self._offset, self._line_count, self._last_line = {}, 0, 0, b""
                file.seek(0)
            self._partial_line = b""
            while line := file.readline(MAX_LINE_BYTES + 1):
                self._add_line(line)
                if not line.endswith(b"\n"):
                    break
                self._offset, self._line_count, self._last_line = (
                    file.tell(),
                    self._line_count + 1,
                    line,
                )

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
        self._picks[key] = pick
