"""A part of an operator model: one zip file of JSON and arrays. Nothing in it is a pickle."""

import io
import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from seer.errors import InputError
from seer.files import replacing

FORMAT = 1
FOLDER = "operators"
"""Inside the folder of a card's model."""

_ABOUT = "about.json"
_MAX_BYTES = 1 << 28

T = TypeVar("T")
Arrays = Mapping[str, NDArray[Any]]


def save(path: Path, about: Mapping[str, Any], arrays: Arrays) -> None:
    members = {_ABOUT: json.dumps({"format": FORMAT, **about}).encode()}
    for name, array in arrays.items():
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        members[f"{name}.npy"] = buffer.getvalue()
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)


def load(path: Path, build: Callable[[dict[str, Any], Arrays], T]) -> T:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise ValueError(f"it unpacks to over {_MAX_BYTES >> 20} MiB")
            about = json.loads(archive.read(_ABOUT))
            if about["format"] > FORMAT:
                raise InputError(
                    f"{path} has operator model format {about['format']}, and this seer reads up "
                    f"to {FORMAT}: upgrade seer"
                )
            arrays = {
                name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)))
                for name in archive.namelist()
                if name != _ABOUT
            }
        return build(about, arrays)
    except InputError:
        raise
    except (
        *(ValueError, TypeError, LookupError, AttributeError, EOFError, RuntimeError),
        *(zipfile.BadZipFile, zlib.error),
    ) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged: {cause}") from error
