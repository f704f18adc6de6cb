"""The guard that keeps every command from writing over one of its inputs.

Files are told apart by device and inode, so links and other spellings of a path make no difference.
"""

import argparse
import functools
import mmap
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from seer.core.errors import InputError
from seer.core.io import files

OUTPUTS = ("out", "plot", "picks", "journal")
INPUTS = (
    *("source", "sources", "first", "second", "file", "files", "problems", "cases", "ops"),
    *(
        "tables",
        "shard",
        "shards",
        "folders",
        "unfiltered",
        "engines_of",
        "prices",
        "learn",
        "install",
    ),
)
MODELS = ("model", "base", "guide")
"""These three hold the `dest` of every argument that names a file or a folder."""

_ONNX_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
"""The key of a tensor's external data, and the length of the file's name that follows."""

PathLike = str | os.PathLike[str]

_inputs: dict[tuple[int, int], str] = {}
_output_exists = False


def _identity(name: PathLike | int) -> tuple[int, int] | None:
    """Return the device and inode of a regular file. Nothing else has content to lose."""
    with suppress(OSError, ValueError):
        status = os.stat(name)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None


def protect(paths: Iterable[PathLike]) -> None:
    for name in paths:
        if identity := _identity(0 if name == "-" else name):
            _inputs.setdefault(identity, "standard input" if name == "-" else os.fsdecode(name))


def _check(path: Path) -> None:
    if (identity := _identity(path)) is None:
        return
    if _output_exists:  # A module that has been compiled before is imported without being opened.
        origins = (getattr(module, "__dict__", {}).get("__file__") for module in _modules())
        protect(origin for origin in origins if isinstance(origin, str))
    if (name := _inputs.get(identity)) is not None:
        same = "" if name == str(path) else f" ({name})"
        raise InputError(f"{path} would be written over a source{same}: choose another output")


def _modules() -> list[object]:
    """Return the imported modules, but no lazy one, since looking into it would import it."""
    return [module for module in list(sys.modules.values()) if type(module) is type(sys)]


@functools.cache
def _follow_reading() -> None:
    """Protect every file that is opened for reading, such as those that a network's code loads."""

    def note(event: str, details: tuple[Any, ...]) -> None:
        is_read = _output_exists and event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR)
        if is_read and not isinstance(details[0], int):
            protect([details[0]])

    sys.addaudithook(note)


def _external_data(name: PathLike) -> list[Path]:
    """Return the files that hold an ONNX network's weights, which seer itself never opens."""
    with suppress(OSError, ValueError), Path(name).open("rb") as file:
        if file.read(1) == b"\x08":
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                found = _ONNX_LOCATION.finditer(content)
                names = {content[match.end() : match.end() + match[1][0]] for match in found}
            folders = {Path(name).parent, Path(name).resolve().parent}
            return [folder / os.fsdecode(name) for folder in folders for name in names]
    return []


def _of_model(name: PathLike) -> list[Path]:
    path = Path(name)
    folder = path.parent if path.name == "model.json" else path
    return [path, folder / "model.json"]


def _of_command(words: list[str]) -> list[str]:
    """Return the words that may name files, also within `--config=FILE` and `sh -c LINE`."""
    return [*words, *re.split(r"""[\s=:,;|&<>()'"]+""", " ".join(words))]


def _paths_in(args: argparse.Namespace, names: Iterable[str]) -> list[PathLike]:
    values = (getattr(args, name, None) for name in names)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, str | Path)]


def check_arguments(args: argparse.Namespace) -> None:
    """Take note of the inputs, and refuse an output that is one of them before any work is done."""
    global _output_exists
    inputs = [os.fspath(name) for name in _paths_in(args, INPUTS)]
    protect(inputs)
    protect(name.rpartition(":")[0] for name in inputs if ".py:" in name)
    protect(path for name in _paths_in(args, MODELS) for path in _of_model(name))
    if isinstance(command := getattr(args, "command", None), list):
        protect(["-", *_of_command(command)])
    for name in OUTPUTS:
        # Through a folder that is yet to be made, `..` hides a file that is there.
        if isinstance(path := getattr(args, name, None), Path) and ".." in path.parts:
            setattr(args, name, path if path.exists() else Path(os.path.realpath(path)))
    outputs = [Path(name) for name in _paths_in(args, OUTPUTS) if str(name) != "-"]
    if existing := list(filter(_identity, outputs)):
        protect(path for name in filter(_identity, inputs) for path in _external_data(name))
        _output_exists = True
        _follow_reading()
        files.check_targets(*existing)


@contextmanager
def keeping_inputs() -> Iterator[None]:
    """Within the block, `seer.core.io.files` refuses to replace a file that is protected."""
    global _output_exists
    try:
        with files.checking(_check):
            yield
    finally:
        _inputs.clear()
        _output_exists = False
