"""Predict how long a GPU convolution takes, and which cuDNN algorithm is fastest."""

import importlib
from typing import TYPE_CHECKING

from seer.errors import InputError, SeerError
from seer.problem import Conv
from seer.version import __version__

__all__ = [
    "Conv",
    "InputError",
    "Prediction",
    "SeerError",
    "__version__",
    "compare",
    "parse",
    "phase",
    "predict",
    "shapes",
]

_LOADED_ON_USE = {
    "Prediction": "seer.selection",
    "compare": "seer.comparison",
    "parse": "seer.traces.table",
    "phase": "seer.monitoring.phases",
    "predict": "seer.selection",
    "shapes": "seer.sources",
}

if TYPE_CHECKING:
    from seer.comparison import compare
    from seer.monitoring.phases import phase
    from seer.selection import Prediction, predict
    from seer.sources import shapes
    from seer.traces.table import parse
else:

    def __getattr__(name: str) -> object:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'seer' has no attribute {name!r}")
        found = globals()[name] = getattr(importlib.import_module(_LOADED_ON_USE[name]), name)
        return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
