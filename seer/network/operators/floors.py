"""Least times for kernels that are slow in a way that the measured operators do not reach.

The constants come from the nearest kernels in data/h100/operators.
"""

from seer.network.operators.lowering import OPTIMIZER_TRAFFIC, DeviceOp
from seer.prediction.features import PeakRates
from seer.prediction.rewrites import native_floor_us

_WIDEST_FAST_HEAD = 256
"""Wider heads run in neither cuDNN nor FlashAttention, but in the memory-efficient kernel."""
_MEMORY_EFFICIENT_FLOPS_PER_US = 2e8
"""In float32 that kernel reaches 34 TFLOP/s, with three TF32 products at half the 16-bit rate."""
_MEASURED_GROWTH = 64
_ATOMIC_US = {2: 2.1e-4, 4: 6e-5}
"""The time for an element of bilinear upsampling's gradient in NCHW at that growth, by its size."""
_COLLISION_EXPONENT = 0.75
"""How that time rises with the number of elements that add to one address, from 16 to 64."""


def floor_us(op: DeviceOp, flops: float, rates: PeakRates) -> float:
    """Return an operation's least time on the measured GPU, or 0."""
    call = op.call
    if op.conv:
        return native_floor_us(op.conv, rates)
    if call.name in OPTIMIZER_TRAFFIC:
        return op.launches * rates.latency_us
    if call.name.startswith("attention") and call.args[0].sizes[-1] > _WIDEST_FAST_HEAD:
        return flops / _MEMORY_EFFICIENT_FLOPS_PER_US
    if call.name == "upsample_bilinear2d_backward" and not (dy := call.args[0]).is_channels_last:
        excess = dy.numel / call.results[0].numel / _MEASURED_GROWTH
        element_us = _ATOMIC_US[min(dy.itemsize, 4)] * excess**_COLLISION_EXPONENT
        return float(dy.numel * element_us) if excess > 1 else 0
    return 0
