"""Split a step's peak memory, say whether it fits a GPU, and find the largest batch that does."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import astuple, dataclass
from typing import Literal, NamedTuple

from seer.core.errors import InputError, quoted
from seer.core.units import format_bytes
from seer.network import picking
from seer.network.allocator import Allocation, CachingAllocator, live_bytes, unmet
from seer.network.operators.kinds import MATMUL, kind_of
from seer.network.step_predictor import OpEstimate, StepPredictor
from seer.network.workloads import StepChange, Trace
from seer.prediction.estimates import Estimate

Batch = int | Literal["max"] | None
MAX_BATCH = 1 << 20
_CUBLAS_WORKSPACE_BYTES = 32 << 20
"""PyTorch keeps this much for each thread that has multiplied matrices."""
_USABLE_SHARE, _CONTEXT_BYTES = 0.93, 600 << 20
"""An allowance for what ECC and the driver reserve, and for CUDA's context."""
_FALLBACK_WORKSPACE_BYTES = 64 << 20
"""Without room for an engine's workspace, PyTorch tries the next. This much is taken to fit."""
_BATCH_TOLERANCE = 0.01
_SURE_FACTOR = 1.15
"""A step fits only if it also would with up to this much more memory."""
_FIRST_GUESS = 7
"""The search fills a dynamic batch with a size that a fixed axis is unlikely to have too."""


@dataclass
class Memory:
    """The peak in bytes, in parts that add up to it."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    """All that the peak needs beyond the others, with the inputs and autocast's copies."""
    workspace: int

    @property
    def peak(self) -> int:
        return sum(astuple(self))


class MemoryUse(NamedTuple):
    """A step's memory on one GPU."""

    memory: Memory
    fits: bool | None
    """It is None if the GPU's memory is unknown."""
    fallbacks: Mapping[int, Estimate]
    """The engines of the passes whose default finds no room for its workspace, by their index."""
    needed_bytes: int = 0
    """For a step that does not fit, about the least memory in which it would."""


def _workspaces(estimates: Sequence[OpEstimate]) -> list[int]:
    return [item.default.estimate.workspace_bytes if item.default else 0 for item in estimates]


def _first_matmuls(trace: Trace) -> list[int]:
    """Return the index of each thread's first matrix product. The backward pass has its own."""
    matmuls = [
        (op.backward, i) for i, op in enumerate(trace.ops) if kind_of(op.device_op) == MATMUL
    ]
    return list(dict(reversed(matmuls)).values())


def _peak(trace: Trace, workspaces: Sequence[int]) -> Memory:
    traced = trace.traced
    pairs = zip(live_bytes(traced.allocations, len(trace.ops)), workspaces, strict=True)
    live, workspace = max(pairs, key=sum)
    peak = traced.input_bytes + max(live + workspace, traced.gradient_bytes)
    # The gradients count in full, though the peak may come before the last of them exists.
    workspace = min(workspace, peak - traced.gradient_bytes)
    return Memory(
        traced.weight_bytes,
        traced.gradient_bytes,
        sum(item.bytes for item in traced.allocations if item.last is None),
        peak - traced.gradient_bytes - workspace,
        workspace + _CUBLAS_WORKSPACE_BYTES * len(_first_matmuls(trace)),
    )


class _Replay:
    """A step's allocations, for the allocator of a GPU of any size."""

    def __init__(self, trace: Trace, estimates: Sequence[OpEstimate]) -> None:
        traced, workspaces = trace.traced, enumerate(_workspaces(estimates))
        self._least_bytes = _peak(trace, [0] * len(trace.ops)).peak
        self._count, self._resident_bytes = len(trace.ops), traced.weight_bytes + traced.input_bytes
        self._allocations = [
            *traced.allocations,
            *(Allocation(_CUBLAS_WORKSPACE_BYTES, i, None) for i in _first_matmuls(trace)),
            *(Allocation(size, i, i, is_optional=True) for i, size in workspaces if size),
        ]
        self._runs: dict[int, tuple[list[Allocation], bool]] = {}

    def run(self, limit: int) -> tuple[list[Allocation], bool]:
        """Return the allocations that fail, and whether the allocator was ever full."""
        if limit not in self._runs:
            allocator = CachingAllocator(limit - self._resident_bytes)
            self._runs[limit] = unmet(self._allocations, self._count, allocator), allocator.was_full
        return self._runs[limit]

    def needed_bytes(self, at_least: int) -> int:
        """Return about the least memory from which on the step's tensors always find room.

        More memory changes where they land, and so can make a step fail that had fitted by luck.
        """
        needed = limit = max(at_least, self._least_bytes)
        while limit <= needed * _SURE_FACTOR:
            failed, was_full = self.run(limit)
            if not was_full:
                break
            limit = math.ceil(limit * (1 + _BATCH_TOLERANCE))
            needed = needed if all(item.is_optional for item in failed) else limit
        return needed


def needed_bytes(trace: Trace, predictor: StepPredictor) -> int:
    """Return about the least memory that a step needs, however much the GPU has."""
    return _Replay(trace, predictor.estimate(trace.ops)).needed_bytes(0)


def usable_bytes(predictor: StepPredictor) -> int | None:
    """Return what the allocator is taken to get of the GPU, or None if its memory is unknown."""
    spec = predictor.spec
    return int(spec.memory_gib * 2**30 * _USABLE_SHARE) - _CONTEXT_BYTES if spec else None


def memory_use(trace: Trace, predictor: StepPredictor) -> MemoryUse:
    """Return whether a step fits, as it does if PyTorch can fall back to engines that need less."""
    estimates, limit = predictor.estimate(trace.ops), usable_bytes(predictor)
    workspaces = _workspaces(estimates)
    if not limit:
        return MemoryUse(_peak(trace, workspaces), None, {})
    replay = _Replay(trace, estimates)
    if (needed := replay.needed_bytes(limit)) > limit:
        return MemoryUse(_peak(trace, workspaces), False, {}, needed)
    failed, _ = replay.run(limit)
    if not (indices := [item.first for item in failed]):
        return MemoryUse(_peak(trace, workspaces), True, {})
    try:
        picks = picking.picks_within_limits(
            predictor,
            [trace.ops[i] for i in indices],
            [estimates[i] for i in indices],
            picking.WorkspaceLimits(layer=_FALLBACK_WORKSPACE_BYTES),
        )
    except InputError:
        return MemoryUse(_peak(trace, workspaces), False, {}, needed)
    fallbacks = {indices[i]: pick for i, pick in picks.items()}
    for i, pick in fallbacks.items():
        workspaces[i] = pick.workspace_bytes
    return MemoryUse(_peak(trace, workspaces), True, fallbacks)


def _with_largest_batch(trace: Trace, predictor: StepPredictor) -> Trace:
    """Return the trace at the largest batch that fits, to within a hundredth.

    The memory that it needs is nearly linear in the batch, so a few traces find it.
    """
    if (limit := usable_bytes(predictor)) is None:
        raise InputError(f"--batch max needs the memory of the {predictor.gpu}, which is unknown")
    if trace.traced.recording:
        raise InputError("--batch max needs a network: the memory of a recorded step is unknown")
    if trace.traced.missing:
        raise InputError(f"--batch max needs the whole step, but {trace.traced.warnings[0]}")
    needs: list[tuple[int, int]] = []
    fitting, too_large, batch = 0, MAX_BATCH + 1, trace.batch
    other_limits = {too_large: f"seer tries no batch above {MAX_BATCH:,}"}
    while too_large - fitting > max(1, _BATCH_TOLERANCE * fitting):
        try:
            changed = trace.changed(StepChange(batch=batch))
            use = memory_use(changed, predictor)
        except InputError as error:
            if not needs:
                raise
            other_limits[batch] = str(error)
            too_large, batch = batch, (fitting + batch) // 2
            continue
        fitting, too_large = (batch, too_large) if use.fits else (fitting, batch)
        needed = needed_bytes(changed, predictor) if use.fits else use.needed_bytes
        needs.append((batch, needed))
        other, other_needed = needs[-2] if len(needs) > 1 else (0, 0)
        slope = (needed - other_needed) / (batch - other)
        guess = batch + (limit - needed) / slope if slope > 0 and len(needs) < 8 else None
        margin = max(1, int(_BATCH_TOLERANCE * fitting))
        batch = (fitting + too_large) // 2 if guess is None else int(guess)
        batch = min(max(batch, fitting + margin), too_large - margin)
    if not fitting:
        raise InputError(
            f"no batch fits the {predictor.gpu}: a batch of {needs[-1][0]} needs "
            f"{format_bytes(needs[-1][1])}, and {format_bytes(limit)} are usable"
        )
    largest = copy(trace.changed(StepChange(batch=fitting)))
    if reason := other_limits.get(too_large):
        warning = f"the batch of {fitting:,} is not limited by memory: {reason}"
        largest.warnings = [*largest.warnings, warning]
    return largest


def first_batch(batch: Batch) -> int | None:
    """Return the size to fill a dynamic batch with, before `at_batch` sets the one asked for."""
    if batch is None or (type(batch) is int and 1 <= batch <= MAX_BATCH):
        return batch
    return _FIRST_GUESS


def at_batch(trace: Trace, batch: Batch, predictor: StepPredictor) -> Trace:
    """Return the trace at another batch size, or with `max` at the largest that fits the GPU."""
    if batch == "max":
        return _with_largest_batch(trace, predictor)
    if batch is not None and not (type(batch) is int and 1 <= batch <= MAX_BATCH):
        raise InputError(f"batch is max or a whole number up to {MAX_BATCH}, not {quoted(batch)}")
    return trace.changed(StepChange(batch=batch))
