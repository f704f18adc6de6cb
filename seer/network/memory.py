"""Split a step's peak memory, say whether it fits a GPU, and find the largest batch that does."""

from collections.abc import Sequence
from copy import copy
from dataclasses import astuple, dataclass
from typing import Literal

from seer.core.errors import InputError, quoted
from seer.core.units import format_bytes
from seer.network.operators.kinds import MATMUL, kind_of
from seer.network.step_predictor import OpEstimate, StepPredictor
from seer.network.workloads import StepChange, Trace

Batch = int | Literal["max"] | None
MAX_BATCH = 1 << 20
_CUBLAS_WORKSPACE_BYTES = 32 << 20
"""PyTorch keeps this much for each thread that has multiplied matrices."""
_USABLE_SHARE, _CONTEXT_BYTES = 0.93, 600 << 20
"""An allowance for what the driver reserves and the allocator cannot reuse, and CUDA's context."""
_BATCH_TOLERANCE = 0.01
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


def memory_of(trace: Trace, estimates: Sequence[OpEstimate]) -> Memory:
    traced = trace.traced
    workspaces = [
        item.default.estimate.workspace_bytes if item.default else 0 for item in estimates
    ]
    pairs = zip((op.live_bytes for op in trace.ops), workspaces, strict=True)
    live, workspace = max(pairs, key=sum)
    peak = traced.input_bytes + max(live + workspace, traced.gradient_bytes)
    # The gradients count in full, though the peak may come before the last of them exists.
    workspace = min(workspace, peak - traced.gradient_bytes)
    threads = {op.backward for op in trace.ops if kind_of(op.device_op) == MATMUL}
    return Memory(
        traced.weight_bytes,
        traced.gradient_bytes,
        traced.optimizer_bytes,
        peak - traced.gradient_bytes - workspace,
        workspace + _CUBLAS_WORKSPACE_BYTES * len(threads),
    )


def usable_bytes(predictor: StepPredictor) -> int | None:
    """Return the largest peak that is taken to fit the GPU, or None if its memory is unknown."""
    spec = predictor.spec
    return int(spec.memory_gib * 2**30 * _USABLE_SHARE) - _CONTEXT_BYTES if spec else None


def _with_largest_batch(trace: Trace, predictor: StepPredictor) -> Trace:
    """Return the trace at the largest batch that fits, to within a hundredth.

    The peak is nearly linear in the batch, so a few traces find it.
    """
    if (limit := usable_bytes(predictor)) is None:
        raise InputError(f"--batch max needs the memory of the {predictor.gpu}, which is unknown")
    if trace.traced.recording:
        raise InputError("--batch max needs a network: the memory of a recorded step is unknown")
    if trace.traced.missing:
        raise InputError(f"--batch max needs the whole step, but {trace.traced.warnings[0]}")
    peaks: list[tuple[int, int]] = []
    fitting, too_large, batch = 0, MAX_BATCH + 1, trace.batch
    other_limits = {too_large: f"seer tries no batch above {MAX_BATCH:,}"}
    while too_large - fitting > max(1, _BATCH_TOLERANCE * fitting):
        try:
            changed = trace.changed(StepChange(batch=batch))
            peak = memory_of(changed, predictor.estimate(changed.ops)).peak
        except InputError as error:
            if not peaks:
                raise
            other_limits[batch] = str(error)
            too_large, batch = batch, (fitting + batch) // 2
            continue
        fitting, too_large = (batch, too_large) if peak <= limit else (fitting, batch)
        peaks.append((batch, peak))
        other, other_peak = peaks[-2] if len(peaks) > 1 else (0, 0)
        slope = (peak - other_peak) / (batch - other)
        guess = batch + (limit - peak) / slope if slope > 0 and len(peaks) < 8 else None
        margin = max(1, int(_BATCH_TOLERANCE * fitting))
        batch = (fitting + too_large) // 2 if guess is None else int(guess)
        batch = min(max(batch, fitting + margin), too_large - margin)
    if not fitting:
        raise InputError(
            f"no batch fits the {predictor.gpu}: a batch of {peaks[-1][0]} needs "
            f"{format_bytes(peaks[-1][1])}, and {format_bytes(limit)} are usable"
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
