"""The stretches of a run that were slow, from its steps alone.

A row far above its neighbours is a spike. With the spikes taken out, the run is cut into levels, and
those well above the fastest lasting one are slow. A slow stretch is then named by where it lies and
how long it lasts.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.diagnosis import series
from seer.logs.contents import Floats, Run

LEAST_ROWS = 4
LEAST_STEPS_LOST = 3
LEAST_SLOWDOWN = 1.05
"""Of a lasting stretch. Cards drift by a few percent as they warm up."""

_SPIKE = 1.25
_NEIGHBOURS = 5
_NEAR_NORMAL = 1.03
_LASTING_STEPS, _LASTING_ROWS = 10, 3
_HALT, _HALT_STEPS = 3.0, 30
"""A few steps at under a third of the speed are a stall too, if the speed comes back."""
_ROUNDING = 0.03
_LEAST_NOISE = 0.003


class Episode(NamedTuple):
    kind: str
    """`stall`, `slow_start` or `throttle`."""
    rows: slice
    usual: float
    """What a step would have taken."""
    lost: float

    @property
    def steps_lost(self) -> float:
        return self.lost / self.usual


def _block_starts(run: Run, durations: Floats) -> NDArray[np.intp]:
    """Rows are joined until the rounding of the log's numbers is a small part of their time."""
    if np.all(run.errors <= _ROUNDING * durations):
        return np.arange(len(durations))
    needed = run.errors / (_ROUNDING * run.counts * durations.sum() / run.counts.sum())
    # In a short log, more rounding is better than too few blocks to see a change in.
    needed = needed.clip(1, max(1, min(needed.max() / 3, len(durations) / 10), len(durations) / 30))
    blocks = np.floor(np.cumsum(1 / needed) - 1 / needed + 1e-9)
    return np.flatnonzero(np.diff(blocks, prepend=-1))


def _logarithms(durations: Floats, counts: Floats) -> Floats:
    return np.log(np.maximum(durations / counts, durations.sum() / counts.sum() * 1e-9))


def _blocks(run: Run, durations: Floats) -> tuple[NDArray[np.intp], Floats, float]:
    """Each block's first row and the logarithm of its time per step, and their rounding."""
    starts = _block_starts(run, durations)
    sums = np.add.reduceat(durations, starts)
    logs = _logarithms(sums, np.add.reduceat(run.counts, starts))
    rounding = np.median(run.errors[starts] / np.maximum(sums, sums.mean() / 2)) / 2
    return starts, logs, max(_LEAST_NOISE, float(rounding))


def _spikes(run: Run) -> tuple[series.Mask, Floats]:
    """The rows that stand out, and the time per step around each row."""
    starts, logs, _ = _blocks(run, run.durations)
    sizes = np.diff(starts, append=len(run.counts))
    around = np.exp(series.running_median(logs, _NEIGHBOURS)).repeat(sizes)
    sd = series.noise(logs) * np.sqrt(np.median(sizes))
    factor = max(_SPIKE, np.exp(min(series.SIGNIFICANT * sd, 3)))
    expected = around * run.counts
    sure = run.durations - run.errors
    return (sure > factor * expected) & (sure - expected > around), around


def _usual(paces: Floats, steps: Floats) -> float:
    """The time per step of the fastest levels that last: a tenth of the run, or its beginning."""
    order = paces.argsort()
    fast = paces[order[np.searchsorted(steps[order].cumsum(), steps.sum() / 10)]]
    early = np.searchsorted(steps.cumsum(), max(_LASTING_STEPS, steps.sum() / 50))
    if early < len(paces) and steps[early] >= _LASTING_STEPS:
        fast = min(fast, paces[early])
    near = np.abs(np.log(paces / fast)) < np.log(_NEAR_NORMAL)
    return float(np.average(paces[near], weights=steps[near]))


def _slow_levels(run: Run, calm: Floats) -> tuple[list[slice], float]:
    starts, logs, rounding = _blocks(run, calm)
    sd = max(series.wandering_noise(logs), rounding)
    firsts = starts[[level.start for level in series.levels(logs, sd)]]
    steps = np.add.reduceat(run.counts, firsts)
    paces = np.exp(_logarithms(np.add.reduceat(calm, firsts), steps))
    usual = _usual(paces, steps)
    slow = (paces > _NEAR_NORMAL * usual).repeat(np.diff(firsts, append=len(calm)))
    if slow[0] and not slow.all():
        # A start fades into the noise, and ends with the first block at the usual speed.
        later = (starts >= slow.argmin()) & (logs < np.log(LEAST_SLOWDOWN * usual))
        slow[: starts[later.argmax()]] = True
    return series.stretches(slow), usual


def _kind(run: Run, rows: slice, slowdown: float) -> str:
    steps, recovers = run.counts[rows].sum(), rows.stop < len(run.counts)
    if rows.start == 0 and recovers:
        return "slow_start"
    brief = steps < _LASTING_STEPS or rows.stop - rows.start < _LASTING_ROWS
    return (
        "stall" if brief or (slowdown > _HALT and steps <= _HALT_STEPS and recovers) else "throttle"
    )


def find_episodes(run: Run) -> list[Episode]:
    """In order of their first row. A stall may lie within a lasting stretch."""
    if len(run.counts) < LEAST_ROWS or not run.durations.sum() > 0:
        return []
    spiked, around = _spikes(run)
    calm = np.where(spiked, around * run.counts, run.durations)
    slow, usual = _slow_levels(run, calm)
    episodes, stalled = [], spiked.copy()
    for rows in slow:
        expected = usual * run.counts[rows].sum()
        slowdown = calm[rows].sum() / expected
        kind = _kind(run, rows, slowdown)
        if kind == "stall":
            if slowdown >= _SPIKE:
                stalled[rows], around[rows] = True, usual
        elif slowdown >= LEAST_SLOWDOWN:
            lost = calm[rows].sum() - expected
            if kind == "slow_start" and spiked[0]:
                first = series.stretches(spiked)[0]
                stalled[first], lost = False, lost + (run.durations - calm)[first].sum()
            episodes.append(Episode(kind, rows, usual, float(lost)))
    for rows in series.stretches(stalled):
        # The neighbours' median is noisy, so it serves only where the level is not the usual one.
        pace = float(np.median(around[rows]))
        within = any(
            e.rows.start <= rows.start < e.rows.stop
            for e in episodes[: len(slow)]
            if e.kind != "stall"
        )
        pace = pace if within else usual
        lost = run.durations[rows].sum() - pace * run.counts[rows].sum()
        episodes.append(Episode("stall" if rows.start else "slow_start", rows, pace, float(lost)))
    worth_telling = (episode for episode in episodes if episode.steps_lost >= _least(episode))
    return sorted(worth_telling, key=lambda episode: episode.rows.start)


def _least(episode: Episode) -> float:
    return LEAST_STEPS_LOST if episode.kind != "throttle" else 1
