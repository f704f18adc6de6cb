"""The roofline: the shortest time that a GPU's peak rates allow.

Where those rates are known, no prediction lies under it.
"""

import re
from collections.abc import Mapping
from math import prod
from typing import NamedTuple, Self

from seer.core.candidates import BEST, FFT_ENGINES, WINOGRAD_ENGINES, engine_of
from seer.core.problem import Conv, element_bytes, element_counts
from seer.prediction.features import PeakRates
from seer.prediction.specs import GpuSpec, shipped_specs

LARGEST_L2_BYTES = 128 << 20
_HEADROOM = 2.5
"""A GPU's published rates are less than this many times the best that were measured on it."""
_TRANSFORM = re.compile("fft|winograd|cf32", re.IGNORECASE)


def uses_transform(pass_: str, candidate: str, kernel: str = "") -> bool:
    """Return whether a candidate may be FFT or Winograd, by its name and its main kernel's."""
    engines = (FFT_ENGINES[pass_], WINOGRAD_ENGINES[pass_], BEST)
    return engine_of(candidate) in engines or bool(_TRANSFORM.search(candidate + kernel))


class Roofline(NamedTuple):
    """Upper bounds on a GPU's arithmetic rate, memory bandwidth and L2 cache size."""

    flops_per_us: Mapping[str, float]
    """The peak rate of each dtype."""
    bytes_per_us: float
    l2_bytes: int

    @classmethod
    def of_spec(cls, spec: GpuSpec) -> Self:
        """Bound a GPU by its published rates, and by the largest L2 cache of its architecture."""
        alike = [spec, *(other for other in shipped_specs() if other.capability == spec.capability)]
        l2_bytes = int(max(other.l2_mib or 0 for other in alike) * 2**20) or LARGEST_L2_BYTES
        return cls(spec.flops_per_us(), spec.bytes_per_us, l2_bytes)

    @classmethod
    def of_measured(cls, measured: PeakRates) -> Self:
        """Bound a GPU whose specifications are unknown, from its best measured rates."""
        rates = {dtype: _HEADROOM * rate for dtype, rate in measured.flops_per_us.items()}
        return cls(rates, _HEADROOM * measured.bytes_per_us, LARGEST_L2_BYTES)

    def floor_us(self, conv: Conv, transform: bool) -> float:
        """Return a lower bound on the time of a problem as cuDNN runs it.

        FFT and Winograd (`transform`) save at most a factor of the filter's size in arithmetic.
        What fits in the L2 cache need not come from DRAM, nor need the inputs that a stride skips.
        """
        taps = prod(conv.filter_size)
        x, w, y = element_counts(conv)
        if conv.pass_ != "dgrad":
            x = min(x, y // conv.k * conv.c * taps)
        traffic = (x + w + y) * element_bytes(conv) - self.l2_bytes
        flops = 2 * y * (conv.c // conv.groups) * (1 if transform else taps)
        return max(flops / self.flops_per_us[conv.dtype], traffic / self.bytes_per_us)
