"""Normalising GPU names. The PCIe, SXM and laptop variants of one chip count as different GPUs."""

import functools
import re

from seer.core.errors import InputError, quoted

_SHORT_NAMES = {"NVIDIA H100 80GB HBM3": "H100"}
_MAX_LENGTH = 80


def short_name(device_name: str) -> str:
    """Turn the driver's device name into the short name that tables and models use."""
    words = re.sub(r"^(NVIDIA |Tesla |GeForce )+", "", device_name).split()
    return _SHORT_NAMES.get(device_name) or "-".join(words)


def display_name(name: str) -> str:
    """Shorten the longest names for a table. `name_key` recognises them without these words."""
    return re.sub(r"(?<=00)-Blackwell|(?<=Max-Q)-Workstation|-Edition$", "", name)


@functools.lru_cache(maxsize=1024)
def name_key(name: str) -> str:
    """Return a key that is equal for different spellings of one GPU's name."""
    key = re.sub(r"[^a-z0-9]|nvidia|tesla|geforce", "", name.lower())
    key = re.sub(r"(?<=ada)generation|(?<=00)blackwell|edition$|(?<=^b300)sxm6(ac)?", "", key)
    key = re.sub(r"(?<=000|axq)workstation$", "", key)
    sxm = re.fullmatch(r"(h100)(80gb)?(hbm3|sxm5?)(80gb)?|(h200)sxm5?(141gb)?", key)
    return sxm[1] or sxm[5] if sxm else key


def chip_of(name: str) -> str:
    """Return the chip that a GPU's PCIe, SXM and laptop variants share, such as `a100`."""
    number = re.search(r"[a-z]?[0-9]+([a-z](?![a-z0-9]))?", name.lower().replace("rtx", " "))
    return number[0] if number else name_key(name)


def checked_name(name: str) -> str:
    """Validate a GPU name that a user typed, and return it without surrounding spaces."""
    if not (name_key(name) and name.isprintable() and len(name) <= _MAX_LENGTH):
        raise InputError(
            f"a GPU's name has a model such as A100, in up to {_MAX_LENGTH} characters: "
            f"{quoted(name)}"
        )
    return name.strip()
