"""The tensors on which `Planner` times engines, made with the CUDA driver and NumPy alone."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seer.core.errors import SeerError
from seer.core.problem import Conv, element_bytes
from seer.cuda import driver
from seer.cuda.driver import DeviceMemory
from seer.cuda.tensors import OPERANDS, conv_tensor_layouts
from seer.plans.builder import Plan
from seer.plans.tuning import GUARD_BYTES, Call, CallTime, Norms, input_scale

_PERIODS = (65_521, 65_537)
"""The two inputs repeat after so many elements. These are primes, so no axis lines up with them."""
_CHUNK_BYTES = 1 << 22
_NAN_BYTE = 0xFF
"""A number that is all of this byte is NaN in every dtype."""


def _encode(values: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    if dtype == "bf16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(np.float16 if dtype == "fp16" else np.float32)


def _decode(data: NDArray[np.uint8], dtype: str) -> NDArray[np.float32]:
    if dtype == "bf16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if dtype == "fp16" else np.float32).astype(np.float32)


class DriverTestbed:
    """A problem's tensors on the default stream, with a plan as the baseline."""

    def __init__(self, problem: Conv, baseline: Plan, cleanup: ExitStack) -> None:
        def allocate(name: str) -> DeviceMemory:
            memory = DeviceMemory(layouts[name].elements * element_bytes(problem) + GUARD_BYTES)
            cleanup.callback(memory.free)
            return memory

        layouts, self._dtype = conv_tensor_layouts(problem), problem.dtype
        *inputs, result = OPERANDS[problem.pass_]
        self._tensors = {name: allocate(name) for name in layouts}
        self._result, self._expected = self._tensors[result], allocate(result)
        self._workspace = DeviceMemory(0)
        cleanup.callback(lambda: self._workspace.free())
        rng = np.random.default_rng(0)
        for name, period in zip(inputs, _PERIODS, strict=True):
            values = rng.normal(0, input_scale(problem), period).astype(np.float32)
            self._tensors[name].tile(_encode(values, problem.dtype))
        self._run_baseline = self._bind(baseline, self._tensors | {result: self._expected})

    def run_baseline(self) -> None:
        self._run_baseline()

    def bind(self, plan: Plan) -> Call:
        return self._bind(plan, self._tensors)

    def _bind(self, plan: Plan, tensors: dict[str, DeviceMemory]) -> Call:
        """All plans share one workspace, which grows to the largest that they need."""
        if plan.workspace_bytes > self._workspace.size:
            smaller, self._workspace = self._workspace, DeviceMemory(plan.workspace_bytes)
            smaller.free()
        x, w, y = (tensors[name].address for name in "xwy")
        return lambda: plan.run(x, w, y, self._workspace.address)

    def compare(self, call: Call) -> tuple[Norms, Norms]:
        self._result.fill(_NAN_BYTE)
        call()
        squares, maxima, size = np.zeros(2), np.zeros(2), self._result.size - GUARD_BYTES
        if (self._result.read(size, GUARD_BYTES) != _NAN_BYTE).any():
            raise SeerError("it writes past its result")
        with np.errstate(all="ignore"):
            for offset in range(0, size, _CHUNK_BYTES):
                result, expected = (
                    _decode(memory.read(offset, min(_CHUNK_BYTES, size - offset)), self._dtype)
                    for memory in (self._result, self._expected)
                )
                sizes = np.abs([result - expected, expected])
                squares += np.square(sizes).sum(axis=1)
                maxima = np.maximum(maxima, sizes.max(axis=1))
        error, right = (Norms(math.sqrt(squares[i]), float(maxima[i])) for i in range(2))
        return error, right

    def block_stream(self, us: float) -> None:
        driver.block_stream(us)

    def record_event(self) -> driver.Event:
        return driver.Event()

    def host_gain_us(self, engine: CallTime, baseline: CallTime) -> float:
        """Return 0, since plans are ranked by their time on the device, as predictions are."""
        return 0


@contextmanager
def open_testbed(device: int, problem: Conv, baseline: Plan) -> Iterator[DriverTestbed]:
    """Yield a testbed, and free its memory afterwards. Raises NoDeviceMemoryError."""
    driver.ensure_context(device)
    with ExitStack() as cleanup:
        yield DriverTestbed(problem, baseline, cleanup)
