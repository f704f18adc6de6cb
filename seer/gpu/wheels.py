"""Which of NVIDIA's wheels a machine needs: those of CUDA 13, or of CUDA 12."""

import importlib
import importlib.metadata
import re
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType
from typing import NamedTuple

from seer.errors import SeerError, install_hint, missing
from seer.gpu.cards import Card, driver_cuda_major, visible_cards

EXTRAS = {13: "gpu", 12: "gpu-cuda12"}

_TURING = (7, 5)
"""CUDA 13 and cuDNN 9.11 dropped the cards before it: Volta, Pascal and Maxwell."""
_FIRST_CUDNN_WITHOUT_VOLTA = 91100


class Wheels(NamedTuple):
    cuda_major: int
    pins: tuple[str, ...] = ()
    """Requirements to install beside the extra."""

    @property
    def extra(self) -> str:
        return EXTRAS[self.cuda_major]

    @property
    def hint(self) -> str:
        return install_hint(self.extra, *self.pins)


def cudnn_of_pytorch() -> tuple[int, str] | None:
    """The CUDA release and the version of the cuDNN that an installed PyTorch asks for."""
    try:
        requirements = importlib.metadata.requires("torch") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    match = re.search(r"nvidia-cudnn-cu(\d+) *\(?==([0-9.]+)", " ".join(requirements))
    return (int(match[1]), match[2]) if match else None


def needed_wheels() -> Wheels:
    cards: Sequence[Card] = ()
    with suppress(SeerError):
        cards = visible_cards()
    if any(card.capability < _TURING for card in cards):
        return Wheels(12, ("nvidia-cudnn-cu12<9.11",))
    # Both cuDNN wheels own the same files, so the other one would overwrite PyTorch's.
    pytorch = cudnn_of_pytorch()
    return Wheels(12 if driver_cuda_major() == 12 or (pytorch and pytorch[0] == 12) else 13)


def require_gpu(module: str) -> ModuleType:
    """Import a module that measuring needs, or name the extra that suits this machine."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        wheels = needed_wheels()
        raise missing(module, error, wheels.extra, wheels.hint) from error


def mismatch(card: Card, cudnn_number: int, cuda_major: int) -> tuple[str, str] | None:
    """Why a build of cuDNN cannot drive a card, and the cure."""
    driver = driver_cuda_major()
    if driver is not None and driver < min(EXTRAS):
        return (
            f"the driver is for CUDA {driver}",
            "install an NVIDIA driver of release 525 or later",
        )
    if card.capability < _TURING and cudnn_number >= _FIRST_CUDNN_WITHOUT_VOLTA:
        why = f"cuDNN 9.11 and later, and CUDA 13, do not support the {card.name}"
    elif driver is not None and driver < cuda_major:
        why = f"this cuDNN is built for CUDA {cuda_major}, and the driver is for CUDA {driver}"
    else:
        return None
    remove = "uninstall nvidia-cudnn-cu13 and cupy-cuda13x, then " if cuda_major == 13 else ""
    return why, remove + needed_wheels().hint
