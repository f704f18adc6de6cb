"""A model's estimate for one candidate, and the order in which estimates rank."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_UNCERTAIN_RATIO, _CONFIDENT_RATIO = 10, 4
"""A time is uncertain from this ratio between its interval's ends on, and confident below that."""


class Estimate(NamedTuple):
    """One candidate's predicted time on one problem, with its 90% interval. Sorts by time."""

    time_us: float
    low_us: float
    high_us: float
    candidate: str
    algo: int | None
    """An algorithm's value in cuDNN's enum. None for an engine."""
    workspace_bytes: int
    deterministic: bool
    variant_index: int
    """The catalog index of the variant that most likely runs."""
    split_k: int
    compiled: bool = False
    """Whether cuDNN compiles the engine when its plan is built."""
    unfamiliar: bool = False
    """Whether the estimate is flagged as extrapolated: its knobs were never measured together, a
    transferred model saw no like problem, cuDNN may refuse it, it was raised to the roofline, or it
    is an algorithm that may run an engine of a very different speed."""
    launches: float = 1
    """The number of kernels, copies and memsets in one call of an engine."""
    workspace_margin: int = 0
    """The bytes that it may need beyond `workspace_bytes`."""
    untimed: bool = False
    """Whether it is an engine that was never measured. Its time and variant are then another's."""

    @property
    def max_workspace_bytes(self) -> int:
        """An upper bound on the workspace, which is exceeded only rarely."""
        return self.workspace_bytes + self.workspace_margin

    @property
    def is_uncertain(self) -> bool:
        """Whether it is an algorithm for which cuDNN may take a fast engine or a very slow one."""
        return self.algo is not None and self.high_us >= _UNCERTAIN_RATIO * self.low_us


def ranked(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Sort by time, but put an uncertain algorithm behind each confident one that may beat it."""
    if len(estimates) < 2 or not any(e.is_uncertain for e in estimates if e.algo is not None):
        return sorted(estimates)
    confident_us = [e.time_us for e in estimates if e.high_us < _CONFIDENT_RATIO * e.low_us]

    def sort_key(estimate: Estimate) -> tuple[float, bool, float]:
        ahead = [us for us in confident_us if estimate.is_uncertain and us < estimate.high_us]
        return max([estimate.time_us, *ahead]), estimate.is_uncertain, estimate.time_us

    return sorted(estimates, key=sort_key)


class RankedEstimates(NamedTuple):
    """The estimates of one problem, after the errata and the roofline were applied."""

    estimates: list[Estimate]
    """The candidates that can run and may be picked, best first."""
    extrapolated: bool
    """Whether the problem is outside the ranges of the training data."""
    barred: Mapping[Estimate, str] = {}
    """The candidates that must not be picked, each with the reason."""

    def is_flagged(self, estimate: Estimate) -> bool:
        """Return whether users are told not to trust one of these times."""
        return self.extrapolated or estimate.unfamiliar or estimate.is_uncertain


TimeTransfer = Callable[[NDArray[np.float32], list[list[Estimate]]], list[list[Estimate]]]
"""Converts the estimates for each row of features from one GPU to another."""


def no_transfer(_: NDArray[np.float32], estimates: list[list[Estimate]]) -> list[list[Estimate]]:
    return estimates
