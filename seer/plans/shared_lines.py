"""A file of JSON Lines that several processes read and append to, and that none rewrites."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Generic, TypeVar

import filelock

from seer.core.errors import InputError

MAX_LINE_BYTES = 1 << 16
_LOCK_TIMEOUT_S = 30

K = TypeVar("K")
V = TypeVar("V")


class SharedLines(ABC, Generic[K, V]):
    """A file's entries by key, of which the later one holds. A missing file counts as empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._entries: dict[K, V] = {}
        self._stamp: tuple[int, ...] = ()
        """The file's inode, size and modification time when it was last read."""
        self._offset = self._line_count = 0
        """How many bytes and lines have been read, up to the last line break."""
        self._last_line = b""
        self._partial_line = b""
        """What follows that line break, if it is a line that a writer did not finish."""
        self._refresh()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._entries:
                self._refresh()
            return self._entries.get(key)

    def _append(self, entries: Mapping[K, V], lines: bytes) -> None:
        path = self.path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), _LOCK_TIMEOUT_S)
        with self._lock, lock:
            self._refresh()
            with path.open("ab") as file:
                if self._partial_line:
                    file.truncate(self._offset)
                lacks_newline = not self._partial_line and file.tell() > self._offset
                file.write(b"\n" * lacks_newline + lines)
            self._entries.update(entries)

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
                self._entries, self._offset, self._line_count, self._last_line = {}, 0, 0, b""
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

    @abstractmethod
    def _add_line(self, line: bytes) -> None:
        """Put a line's entry into `_entries`, or an unfinished line into `_partial_line`."""
