"""The time and memory that timing may take when the user has not asked for it."""

import time

TIMING_SECONDS, TIMING_SHARE = 20.0, 0.01
"""Automatic timing may take this long, plus this share of the time since it first ran."""
TIMING_MEMORY_SHARE = 0.5
"""The share of the GPU's unused memory that automatic timing may allocate."""


class TimingBudget:
    """The time that automatic timing has used in this process."""

    def __init__(self) -> None:
        self.spent_s = 0.0
        self._start: float | None = None

    def is_spent(self) -> bool:
        self._start = self._start or time.monotonic()
        return self.spent_s >= TIMING_SECONDS + TIMING_SHARE * (time.monotonic() - self._start)
