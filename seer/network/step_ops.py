"""The device operations of a step, in the order in which they run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from seer.core.problem import Conv
from seer.network.allocator import Allocation
from seer.network.dataflow import ForwardCall
from seer.network.operators.lowering import DeviceOp


class StepOp(NamedTuple):
    """A device operation, with its place in the step."""

    device_op: DeviceOp
    layer: str
    backward: bool
    calls: int = 1
    measured_us: float | None = None
    """The time of one call, if a profiler's trace recorded it."""
    ran: str | None = None
    """The algorithm or engine that ran, if a log or a table names it."""
    host_calls: float = 0
    """The operators that the host calls to get here, with views and others that launch nothing."""
    is_awaited: bool = False
    """Whether the host waits for it to end, as `Tensor.item` does."""
    recorded: tuple[int, float] | None = None
    """In a recorded step, the number of the call that this is a part of, and that call's time."""
    forward_call: ForwardCall | None = None
    """The call that this is a part of, or whose gradient it computes."""

    @property
    def conv(self) -> Conv | None:
        """The problem, if this is a pass of a convolution."""
        return self.device_op.conv


@dataclass
class Missing:
    """The part of a network that could not be traced, since it depends on a tensor's values."""

    layer: str
    operator: str
    """Where tracing stopped, and the operator that needed the values."""
    layers: list[str]
    """The outermost submodules with weights that were never reached."""
    weights_share: float
    """Their share of the network's parameters."""


@dataclass
class Recording:
    """The totals of a step that the PyTorch profiler recorded."""

    gpu: str
    device_us: float
    span_us: float
    """The time from the first kernel's start to the last one's end, which profiling lengthens."""
    unpredicted_us: float
    """The device time of the kernels that the prediction lacks."""


class TracedStep(NamedTuple):
    """The result of tracing one step."""

    ops: Sequence[StepOp]
    weight_bytes: int = 0
    """The memory of the parameters and buffers."""
    input_bytes: int = 0
    """The memory of the other tensors that exist before the step."""
    gradient_bytes: int = 0
    allocations: Sequence[Allocation] = ()
    """The tensors that the step creates. Only the optimizer's state is never freed."""
    includes: Sequence[str] = ()
    """What the step is made of, in words."""
    autocast: bool = False
    compiled: bool = False
    matrices: frozenset[int] = frozenset()
    """The storages of the weights that are matrices, as `forward_calls` number them."""
    sequence_first: frozenset[tuple[int, ...]] = frozenset()
    """The length and the batch size of each call of a layer that has `batch_first=False`."""
    state_sizes: frozenset[tuple[int, ...]] = frozenset()
    """The sizes of the states that recurrent layers were given, whose second axis is the batch."""
    missing: Missing | None = None
    recording: Recording | None = None
    warnings: Sequence[str] = ()
    forward_calls: Sequence[ForwardCall] = ()
