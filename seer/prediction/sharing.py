"""Pack a model's folder into one file that its owner can share, and install such a file.

It is a zip file of the model's own files, which hold JSON and arrays, and so no code.
"""

import hashlib
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seer.core.errors import InputError
from seer.core.gpu_names import checked_name
from seer.core.io.files import replacing
from seer.prediction import registry, user_models
from seer.prediction.archives import read_members
from seer.prediction.model import read_checked

SUFFIX = ".seer.zip"

_MEMBER = re.compile(r"model\.json|arrays-[0-9a-f]{8}\.npz|operators/[a-z]+\.npz")


def pack(folder: Path) -> Path:
    """Write the file into the model's folder, and return its path. It lacks the measurements."""
    path = folder / (user_models.name_for(registry.read_metadata(folder)) + SUFFIX)
    names = (x.relative_to(folder).as_posix() for x in (*folder.glob("*"), *folder.glob("*/*.npz")))
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name in sorted(filter(_MEMBER.fullmatch, names)):
            content = (folder / name).read_bytes()
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return path


def install(path: Path, check: Callable[[Path], None]) -> tuple[Path, dict[str, Any]]:
    """Unpack a model among the user's and register it. Return its folder and its metadata.

    `check` raises InputError if what else the folder holds is damaged. The folder is named by its
    content, so no earlier model's files are lost.
    """
    if not path.is_file() or not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a file that `seer calibrate` wrote, named *{SUFFIX}")
    members = read_members(path)
    if registry.METADATA_FILE not in members or not all(map(_MEMBER.fullmatch, members)):
        raise InputError(f"{path} holds other files than a model's")
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    digest = hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()[:8]
    (home := Path(user_models.home())).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=home) as scratch:
        unpacked = Path(scratch) / "model"
        for name, content in members.items():
            (unpacked / name).parent.mkdir(parents=True, exist_ok=True)
            (unpacked / name).write_bytes(content)
        try:
            metadata = read_checked(unpacked).metadata
            check(unpacked)
            checked_name(str(metadata["gpu"])), checked_name(str(metadata["device_name"]))
        except InputError as error:
            raise InputError(str(error).replace(str(unpacked), str(path))) from error
        folder = home / f"{user_models.name_for(metadata)}-{digest}"
        shutil.copytree(unpacked, folder, dirs_exist_ok=True)
    user_models.add_model(folder, metadata)
    return folder, metadata
