"""The record of one kernel launch, memcpy or memset, whichever profiler traced it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

RANGE_PREFIX = "seer-"
"""The NVTX range around a timed call is named with this prefix and the call's number."""

CUDNN_LAUNCH_US = 7.0
"""The host's time for each kernel that one cuDNN call launches, as measured on grouped layers."""

COUNTERS = (
    "fp32_instructions",
    "dram_read_sectors",
    "dram_write_sectors",
    "fp32_utilization_pct",
    "dram_utilization_pct",
    "tensor_utilization_pct",
)
"""The hardware counters that seer collects, by the names they have in its tables."""


class Launch(NamedTuple):
    """One kernel, memcpy, memset or API call. A field that the profiler did not record is None."""

    kind: str
    """`kernel`, `memcpy`, `memset` or `api`."""
    name: str
    start_ns: int | None = None
    duration_ns: int | None = None
    grid: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None
    registers: int | None = None
    """Registers per thread."""
    shared_bytes: int | None = None
    """Static plus dynamic shared memory per block."""
    stream: int | None = None
    range: str | None = None
    """The NVTX range that was open on the launching thread."""
    calls: int = 1
    """Above 1 for a row of a summary, whose `duration_ns` is the total of its calls."""
    metrics: Mapping[str, float] = MappingProxyType({})
    """Hardware counters and other metrics, by name. A summary has their means."""
