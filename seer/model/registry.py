"""Which models there are, and which one a GPU's name means."""

import json
from pathlib import Path
from typing import Any

from seer.errors import InputError, quoted
from seer.gpu_names import name_key

FORMAT = 2
FILE = "model.json"

_SHIPPED = Path(__file__).parent.parent / "models"


def read_about(folder: Path) -> dict[str, Any]:
    """A model's JSON, if it is of a format that this seer reads."""
    path = folder / FILE
    try:
        about = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{folder} is not a model's folder: it has no {FILE}") from error
    except (ValueError, RecursionError, OSError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(about, dict) or type(about.get("format")) is not int or about["format"] < 1:
        raise InputError(f"{path} is damaged: it has no format version")
    if about["format"] > FORMAT:
        raise InputError(
            f"{path} has model format {about['format']}, and this seer reads up to {FORMAT}: "
            "upgrade seer"
        )
    return about


def shipped_models() -> dict[Path, dict[str, Any]]:
    return {path.parent: read_about(path.parent) for path in sorted(_SHIPPED.glob(f"*/{FILE}"))}


def is_model_of(gpu: str, name: str, device_name: str) -> bool:
    return name_key(gpu) in (name_key(name), name_key(device_name))


def known_gpus() -> str:
    return ", ".join(about["gpu"] for about in shipped_models().values())


def find_model(gpu: str) -> Path:
    for folder, about in shipped_models().items():
        if is_model_of(gpu, about["gpu"], about["device_name"]):
            return folder
    raise InputError(f"there is no model for the GPU {quoted(gpu)}; known GPUs: {known_gpus()}")
