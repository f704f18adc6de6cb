"""What a model answers, at either level."""

from collections.abc import Callable
from math import exp
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.errors import InputError

_MAX_LOGARITHM = 200


class Estimate(NamedTuple):
    time_us: float
    low_us: float
    high_us: float
    candidate: str
    algo: int | None
    workspace_bytes: int
    deterministic: bool
    route: tuple[int, int] | None = None
    """The variant that most likely runs, by its place in the catalog, and its split."""
    compiled: bool = False
    """Whether cuDNN compiles the engine when its plan is built."""
    unseen: bool = False
    """Whether nothing like it was measured: these knobs together, or the case on this card."""
    launches: float = 1
    """Of an engine: the kernels, copies and memsets in one call."""


Retimer = Callable[[NDArray[np.float32], list[list[Estimate]]], list[list[Estimate]]]
"""From rows of features and their estimates on one card to those on another."""


def unchanged(_: NDArray[np.float32], found: list[list[Estimate]]) -> list[list[Estimate]]:
    return found


class Forecast(NamedTuple):
    estimates: list[Estimate]
    """Of the candidates that can run, fastest first."""
    extrapolated: bool


class Timed(NamedTuple):
    """An algorithm's time as a factor on the roofline's, and its interval as factors on that."""

    ratio: float
    low: float
    high: float
    route: tuple[int, int] | None = None


def factor(logarithm: float) -> float:
    if not abs(logarithm) < _MAX_LOGARITHM:
        raise InputError("the model is damaged: it predicts a number far out of range")
    return exp(logarithm)
