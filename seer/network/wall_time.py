"""Work out a step's wall time, from the host's time to launch each operation and the GPU's."""

import math
from collections import defaultdict
from collections.abc import Sequence

from seer.core.launch import CUDNN_LAUNCH_US
from seer.network.operators.kinds import scored_kind
from seer.network.step_ops import StepOp
from seer.network.step_predictor import OpEstimate, StepPredictor

Z_90 = 1.64
"""The half-width of a 90% interval, in standard deviations."""
SYSTEMATIC_ERROR = 0.03
"""A relative error that all operations may have in common."""

_QUEUE_LENGTH = 1024
"""The host stalls when it is this many launches ahead of the GPU."""
GAP_US = 2.7
"""The GPU's idle time for each operation: the median in data/h100, where the host was far ahead."""
_FEWEST_CALLS = 98
"""No measured training step has fewer calls. A shorter one gets its share of their fixed cost."""
_HOST_RANGE = (0.75, 1.35)
"""The factors on the predicted host time between which 90% of the steps in data/h100 lie."""


def host_times_us(ops: Sequence[StepOp], predictor: StepPredictor) -> list[float]:
    """Return the time that the host takes to launch all calls of each operation."""
    costs = defaultdict(float, predictor.operator_model.host_us)
    per_call = costs["operators"] + costs["autograd"] * any(op.backward for op in ops)
    start_us = costs["backward"] * min(1, sum(op.host_calls for op in ops) / _FEWEST_CALLS)
    times_us, was_backward = [], False
    for op in ops:
        time_us = per_call * op.host_calls + costs["pieces"] + costs["passes"] * bool(op.conv)
        time_us += costs[scored_kind(op.device_op.call.name)]
        if op.device_op.recurrent_bytes:
            time_us += CUDNN_LAUNCH_US * (op.device_op.launches - 1)
        times_us.append(op.calls * (time_us + start_us * (op.backward > was_backward)))
        was_backward = op.backward
    return times_us


def wall_us(ops: Sequence[StepOp], host_us: Sequence[float], device_us: Sequence[float]) -> float:
    """Return the time from one step's end to the next one's, given the times of all their calls."""
    device_us = [time + op.calls * GAP_US for op, time in zip(ops, device_us, strict=True)]
    host = device = 0.0
    ends = [0.0] * _QUEUE_LENGTH
    for _ in range(2):
        start = device
        for op, launch_us, run_us in zip(ops, host_us, device_us, strict=True):
            host = max(host, ends[-_QUEUE_LENGTH]) + launch_us
            # A recurrent layer's first time steps run while the host launches its later ones.
            ready = host - min(launch_us, run_us) if op.device_op.recurrent_bytes else host
            ends.append(device := max(device, ready) + run_us)
            host = device if op.is_awaited else host
    return max(device - start, sum(host_us))


def wall_range_us(
    ops: Sequence[StepOp],
    host_us: Sequence[float],
    estimates: Sequence[OpEstimate],
    shared_error: float = 0,
) -> tuple[float, float]:
    """Return an interval for the wall time. Equal operations share their error.

    `shared_error` is the log of a further factor by which all device times may be off together.
    """
    device_us = [op.calls * item.time_us for op, item in zip(ops, estimates, strict=True)]
    errors_us: dict[object, float] = defaultdict(float)
    for op, time_us, estimate in zip(ops, device_us, estimates, strict=True):
        errors_us[op.conv or op.device_op.call.name] += time_us * estimate.relative_error
    spread = 1 + SYSTEMATIC_ERROR + Z_90 * math.hypot(*errors_us.values()) / sum(device_us)
    spread = math.exp(math.hypot(math.log(spread), shared_error))
    low_us, high_us = (
        wall_us(ops, [time * host for time in host_us], [time * device for time in device_us])
        for host, device in zip(_HOST_RANGE, (1 / spread, spread), strict=True)
    )
    return low_us, high_us
