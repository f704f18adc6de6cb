"""Keep a traced step from overwriting, moving or deleting the user's files.

New files are written as usual, since libraries fill their caches so, and appending loses nothing.
"""

import builtins
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from seer.parsing.shapes.module_autocast import replacing_in_thread

_PATHS = str, bytes, os.PathLike


def _resolved(path: Any) -> Path:
    """Resolve a path's folders. A link keeps its own name, as it does when it is deleted."""
    name = Path(os.fsdecode(path))
    return name.parent.resolve() / name.name


class _FileGuard:
    """Replacements for Python's functions on files. Each gets the original first."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._new: set[Path] = set()
        self._copies: dict[Path, Path] = {}
        """For each of the user's files that the step rewrites, the file that it gets instead."""
        self._written: dict[Path, Any] = {}
        """The new files that `open` made, with their streams."""

    def _is_users(self, path: Path) -> bool:
        return os.path.lexists(path) and self._new.isdisjoint((path, *path.parents))

    def _target(self, file: Any, overwrites: bool, truncates: bool, creates: bool) -> Any:
        """Return the path to open in place of a file."""
        path = Path(os.path.realpath(os.fsdecode(file)))
        if creates and not path.exists():
            self._new.add(path)
        elif overwrites and path not in self._copies and path.is_file() and self._is_users(path):
            copy = self._scratch / str(len(self._copies))
            copy.touch() if truncates else shutil.copyfile(path, copy)
            self._copies[path] = copy
        return self._copies.get(path, file)

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, _PATHS) or not (mode.strip("rbt") or self._copies):
            return original(file, mode, *args, **kwargs)
        overwrites = "w" in mode or {"r", "+"} <= set(mode)
        target = self._target(file, overwrites, "w" in mode, "r" not in mode)
        stream = original(target, mode, *args, **kwargs)
        if "r" not in mode and (path := _resolved(file)) in self._new and path.is_file():
            self._written[path] = stream
        return stream

    def open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kw: Any) -> Any:
        if kw.get("dir_fd") is None:
            # A lock file is opened for writing too, but only its inode counts.
            is_empty = os.path.isfile(path) and not os.path.getsize(path)  # noqa: PTH113, PTH202
            writes = flags & (os.O_WRONLY | os.O_RDWR) and not flags & (os.O_APPEND | os.O_EXCL)
            truncates, creates = bool(flags & os.O_TRUNC), bool(flags & os.O_CREAT)
            path = self._target(path, bool(writes) and not is_empty, truncates, creates)
        return original(path, flags, *args, **kw)

    def make_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        original(path, *args, **kwargs)
        if kwargs.get("dir_fd") is None:
            self._new.add(_resolved(path))

    def delete(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or not self._is_users(_resolved(path)):
            original(path, *args, **kwargs)

    def move(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, destination = _resolved(src), _resolved(dst)
        if not os.path.lexists(source) or self._is_users(source):  # `torch.save` wrote nothing.
            return
        if self._is_users(destination):
            shutil.rmtree(source) if source.is_dir() else source.unlink()
            return
        original(src, dst, **kwargs)
        self._new.add(destination)
        if source in self._written:
            self._written[destination] = self._written.pop(source)

    def remove_empty_files(self) -> None:
        """Remove what was opened for a `torch.save`, which would pass for a checkpoint."""
        for path, stream in self._written.items():
            if stream.closed and path.is_file() and not path.stat().st_size:
                path.unlink()


@contextmanager
def keeping_files() -> Iterator[None]:
    """Leave the files that exist now as they are, whatever this thread does through Python."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        guard = _FileGuard(Path(scratch))
        replacements: dict[tuple[object, str], Callable[..., Any]] = {
            **dict.fromkeys([(builtins, "open"), (io, "open")], guard.open),
            **dict.fromkeys([(os, "remove"), (os, "unlink"), (shutil, "rmtree")], guard.delete),
            **dict.fromkeys([(os, "rename"), (os, "replace")], guard.move),
            (os, "open"): guard.open_descriptor,
            (os, "mkdir"): guard.make_folder,
        }

        def call(key: tuple[object, str], original: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A module that is imported meanwhile may keep a patched function for good.
            function = partial(replacements[key], original) if replacements else original
            return function(*args, **kwargs)

        stack.callback(guard.remove_empty_files)
        stack.callback(replacements.clear)
        for key in replacements:
            stack.enter_context(replacing_in_thread(*key, partial(call, key)))
        yield
