"""Run planned candidates: one call whose result is checked, and then the timed repeats."""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import nullcontext

from seer.core.problem import Conv, tensor_bytes
from seer.core.records import Flag, Measurement, Status
from seer.cuda import cudnn
from seer.cuda.blocking_kernel import TIMEOUT_S, BlockingKernel
from seer.cuda.cudnn import CudnnError
from seer.cuda.device import Device, OutOfMemoryError
from seer.cuda.operands import TOLERANCES, Operands
from seer.cuda.tracers import Tracer
from seer.measurement.job import MeasureConfig
from seer.measurement.planning import BindCall, PlannedCandidate, record_error

SLOW_S = 300e-6
"""A call that takes longer to enqueue or to run gets proportionally fewer repeats, down to one."""
UNCOMPETITIVE_S = 100e-6
"""The same limit for a call that takes over twice as long as its problem's best so far."""
MAX_ENQUEUE_S = TIMEOUT_S / 3
"""No further repeat is enqueued after this long, so that the blocking kernel does not time out."""
MAX_KEPT_BYTES = 1 << 30
"""Under a counter profiler, buffers over this size are not kept from one problem to the next.

Such a profiler saves all allocated memory before each kernel, whether it is in use or not.
"""


class ConvBenchmark:
    """The runner of one problem's candidates, which checks each one's result and times it."""

    def __init__(
        self, device: Device, tracer: Tracer, config: MeasureConfig, announce: Callable[[str], None]
    ) -> None:
        self._device = device
        self._config = config
        self._announce = announce
        self._handle = cudnn.library().new_handle(device.stream.ptr)
        self._operands = Operands(device)
        self._timer = KernelTimer(device, tracer, config, self._operands.evict_cache)
        self._allocated_bytes = 0

    def run(self, conv: Conv, planned: list[PlannedCandidate]) -> None:
        """Run the candidates of a problem that has gone through `as_cudnn_runs_it`.

        Their measurements are filled in, except for the times and kernels that the trace adds.
        """
        runnable = [(measurement, bind) for measurement, bind in planned if bind]
        runnable.sort(key=lambda item: item[0].cudnn_rank or math.inf)
        self._timer.reset_best()
        if self._config.reads_counters:
            workspace = max((item.workspace_bytes or 0 for item, _ in runnable), default=0)
            self._release_spare_memory(tensor_bytes(conv) + workspace)
        loaded = False
        for measurement, bind in runnable:
            try:
                if not loaded:
                    self._announce("")
                    self._operands.load(conv)
                    self._device.synchronize()
                self._announce(measurement.candidate)
                loaded = True
                self._measure(measurement, bind, conv)
            except OutOfMemoryError as error:
                measurement.status, measurement.reason = Status.NO_MEMORY, str(error)
            except CudnnError as error:
                self._device.synchronize()
                record_error(measurement, error)
            # A candidate that computes wrongly may also have written over the inputs.
            loaded = loaded and self._operands.is_allocated and measurement.status != Status.WRONG

    def _release_spare_memory(self, needed: int) -> None:
        if max(self._allocated_bytes, needed) > MAX_KEPT_BYTES:
            self._operands.release()
        self._allocated_bytes = needed

    def _measure(self, measurement: Measurement, bind: BindCall, conv: Conv) -> None:
        size, tolerance = measurement.workspace_bytes or 0, TOLERANCES[conv.dtype]
        if size > self._config.workspace_limit:
            raise OutOfMemoryError("the workspace is over the limit for measuring")
        workspace = self._operands.workspace(conv, size)
        call = bind(self._handle, self._operands.pointers, workspace)

        self._operands.poison()
        start = time.perf_counter()
        call()
        enqueue_s = time.perf_counter() - start
        error = self._operands.result_error()
        first_s = time.perf_counter() - start

        self._timer.time(measurement, call, enqueue_s, first_s)
        measurement.output_error = float(f"{error:.1g}") if math.isfinite(error) else None
        if not error <= tolerance:
            measurement.status = Status.WRONG
            measurement.reason = (
                f"the result is off by more than {tolerance:.0%}"
                if math.isfinite(error)
                else "the result holds NaN or infinity, was not written, or was written past"
            )


class KernelTimer:
    """A timer that enqueues a call's repeats behind a BlockingKernel. Slow calls get fewer."""

    def __init__(
        self, device: Device, tracer: Tracer, config: MeasureConfig, evict_cache: Callable[[], None]
    ) -> None:
        self._device = device
        self._tracer = tracer
        self._config = config
        self._evict_cache = evict_cache
        self._blocker = BlockingKernel(device)
        self._correlation_ids = itertools.count(1)
        self._best_s = math.inf

    def reset_best(self) -> None:
        """Start a new problem, whose calls do not compete with the earlier ones."""
        self._best_s = math.inf

    def time(
        self,
        measurement: Measurement,
        call: Callable[[], object],
        enqueue_s: float,
        first_s: float,
    ) -> None:
        """Run a call's repeats, and set the measurement's correlation ids and flags.

        `enqueue_s` and `first_s` are how long the first call took to enqueue and to finish.
        """
        repeats = self._repeats_for(first_s)
        correlation_ids, blocked, call_s = self._time(call, repeats)
        # A module load, in any thread, can cause a timeout or make the first call look slow.
        min_repeats = repeats if self._config.all_repeats else 1
        disturbed = not blocked and enqueue_s * min_repeats < MAX_ENQUEUE_S
        if disturbed or (blocked and self._repeats_for(call_s) > repeats + 1):
            correlation_ids, blocked, call_s = self._time(
                call, self._repeats_for(min(call_s, first_s))
            )
        self._best_s = min(self._best_s, call_s)

        measurement.correlation_ids = correlation_ids
        measurement.flags = [] if blocked else [Flag.UNGATED]

    def _repeats_for(self, call_s: float) -> int:
        """Return the number of repeats that a call of this duration gets."""
        requested = 1 if self._config.reads_counters else self._config.repeats
        if self._config.all_repeats:
            return requested
        limit_s = UNCOMPETITIVE_S if call_s > 2 * self._best_s else SLOW_S
        return requested if call_s <= limit_s else max(1, int(requested * limit_s / call_s))

    def _time(self, call: Callable[[], object], repeats: int) -> tuple[list[int], bool, float]:
        """Run the timed calls.

        Return their correlation ids, whether all were enqueued before the first ran, and the
        seconds that each cost.
        """
        correlation_ids: list[int] = []
        # A profiler that replays kernels waits for each, so blocking would only time out.
        with nullcontext() if self._config.reads_counters else self._blocker.block():
            start = time.perf_counter()
            until = math.inf if self._config.all_repeats else start + MAX_ENQUEUE_S
            first = self._device.stream.record()
            while len(correlation_ids) < repeats:
                if correlation_ids and time.perf_counter() > until:
                    break
                if self._config.cold_cache:
                    self._evict_cache()
                correlation_ids.append(next(self._correlation_ids))
                self._tracer.run(correlation_ids[-1], call)
            last = self._device.stream.record()
            enqueue_s = time.perf_counter() - start
        self._device.synchronize()
        seconds = max(enqueue_s, self._device.cupy.cuda.get_elapsed_time(first, last) / 1e3)
        blocked = self._config.reads_counters or not self._blocker.timed_out
        return correlation_ids, blocked, seconds / len(correlation_ids)
