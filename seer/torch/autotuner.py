"""Time a problem's shortlisted engines beside PyTorch's own call, on random tensors of its size.

`seer.plans.tuning` holds the procedure. This module gives it PyTorch's tensors, stream and call.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seer.core.errors import SeerError
from seer.core.launch import CUDNN_LAUNCH_US
from seer.core.problem import Conv, element_bytes
from seer.cuda.driver import NoDeviceMemoryError
from seer.cuda.tensors import OPERANDS
from seer.plans.builder import Plan, PlanBuilder
from seer.plans.pick_file import PYTORCH, SavedPick
from seer.plans.rewrite_plans import RewritePlan
from seer.plans.tuning import (
    GUARD_BYTES,
    HEURISTIC_ENGINES,
    Call,
    CallTime,
    Event,
    Norms,
    Tuner,
    input_scale,
)
from seer.prediction.gains import MIN_GAIN_US
from seer.torch import cuda, native, shortlist
from seer.torch.calls import DTYPES, tensor_layouts
from seer.torch.gpus import GpuContext
from seer.torch.launcher import Launcher, launch_overhead_us
from seer.torch.options import OptimizeOptions
from seer.torch.rewriting.launcher import RewriteLauncher, launcher_for

_CALL_OVERHEAD_US = 40
"""The part of a call's host time that is not spent on launching its kernels."""
_MISPREDICTION_FACTOR = 1.5
"""The model has mispredicted if the best engine takes this many times its lowest prediction."""


class TuningResult(NamedTuple):
    """The winner of one problem."""

    pick: SavedPick
    plan: Plan | RewritePlan | None
    """It is None if PyTorch wins."""
    is_steady: bool
    """False if the timings disagree so much, as on a busy GPU, that the pick must not be saved."""
    lacked_memory: bool
    """Whether an engine's workspace did not fit. The pick must not be saved then either."""


def _guarded(elements: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Allocate a tensor, and the memory after it, which a faulty engine may write to."""
    memory = cuda.empty((elements + GUARD_BYTES // dtype.itemsize,), (1,), dtype)
    return memory[:elements], memory[elements:]


def _stand_in(builder: PlanBuilder, device: int) -> Launcher:
    if not (plan := next(builder.buildable(builder.stand_ins), None)):
        raise SeerError("cuDNN lists no engine that stays within the result and the limits")
    return Launcher(plan, device, replay=False)


class TorchTestbed:
    """A problem's tensors on the current stream, with PyTorch's own call as the baseline.

    Where that call must be avoided, an engine of cuDNN's stands in.
    """

    def __init__(
        self, builder: PlanBuilder, device: int, replay: bool, with_bias: bool = False
    ) -> None:
        problem = builder.problem
        self._problem, self._device, self._replay = problem, device, replay
        self.stand_in = _stand_in(builder, device) if builder.avoids_pytorch else None
        # A generator of its own leaves the user's random sequence as it is.
        rng, scale = torch.Generator(cuda.device(device)).manual_seed(0), input_scale(problem)
        layouts, dtype = tensor_layouts(problem), DTYPES[problem.dtype]
        *inputs, result = OPERANDS[problem.pass_]
        self._tensors = {
            name: cuda.empty(*layouts[name], dtype).normal_(0, scale, generator=rng)
            for name in inputs
        }
        memory, self._guard = _guarded(layouts[result].elements, dtype)
        self._tensors[result] = memory.as_strided(*layouts[result])
        self._guards: list[Tensor] | None = None
        """During a comparison, the memory after the result and after each temporary."""
        self._bias = None
        if with_bias:
            self._bias = cuda.empty((problem.k,), (1,), dtype).normal_(generator=rng)
        self._expected = self._result = self._tensors[result]

    def run_baseline(self) -> None:
        self._expected = self._result  # This frees the last result before the next is allocated.
        if self.stand_in:
            self._expected = torch.empty_like(self._result)
            self.stand_in(**self._tensors | {OPERANDS[self._problem.pass_][2]: self._expected})
            if self._bias is not None:
                native.add_bias(self._expected, self._bias)
        else:
            self._expected = native.run(self._problem, **self._tensors, bias=self._bias)

    def bind(self, plan: Plan | RewritePlan) -> Call:
        launcher = launcher_for(plan, self._device, replay=False)
        if isinstance(launcher, RewriteLauncher):
            launcher.allocate = self._temporary
        x, w, y = (self._tensors[name] for name in "xwy")
        fused, added = (self._bias, None) if launcher.adds_bias else (None, self._bias)

        def call() -> None:
            try:
                launcher(x, w, y, fused)
            except torch.OutOfMemoryError as error:
                raise NoDeviceMemoryError("there is no memory for the workspace") from error
            if added is not None:
                native.add_bias(y, added)

        return call

    def _temporary(self, elements: int, dtype: torch.dtype) -> Tensor:
        tensor, guard = _guarded(elements, dtype)
        if self._guards is not None:
            self._guards.append(guard.fill_(math.nan))
        return tensor

    def compare(self, call: Call) -> tuple[Norms, Norms]:
        self._result.fill_(math.nan)
        self._guards = guards = [self._guard.fill_(math.nan)]
        try:
            call()
        finally:
            self._guards = None
        if not all(guard.isnan().all() for guard in guards):
            raise SeerError("it writes past its result")
        norms = [
            torch.linalg.vector_norm(tensor, order, dtype=torch.float32)
            for tensor in (self._result.sub_(self._expected), self._expected)
            for order in (2, math.inf)
        ]
        values = torch.stack(norms).tolist()
        return Norms(*values[:2]), Norms(*values[2:])

    def block_stream(self, us: float) -> None:
        cuda.block_stream(us)

    def record_event(self) -> Event:
        return cuda.record_event()

    def host_gain_us(self, engine: CallTime, baseline: CallTime) -> float:
        """Return the gain in a steady loop, where a call of many kernels is replayed."""
        launches = max(0, engine.host_us - _CALL_OVERHEAD_US) / CUDNN_LAUNCH_US
        return self.gain_of_launches_us(launches, baseline)

    def gain_of_launches_us(self, launches: float, baseline: CallTime) -> float:
        return shortlist.host_gain_us(
            launch_overhead_us(launches, self._replay),
            CallTime(baseline.device_us, max(0, baseline.host_us - _CALL_OVERHEAD_US)),
        )


def _tensor_bytes(problem: Conv) -> int:
    """Return the size of a problem's tensors, with a second result for PyTorch's call."""
    layouts = tensor_layouts(problem)
    names = [*layouts, OPERANDS[problem.pass_][2]]
    return element_bytes(problem) * sum(layouts[name].elements for name in names)


def add_engines(
    tuner: Tuner, builder: PlanBuilder, gpu: GpuContext, options: OptimizeOptions
) -> None:
    """Add the model's proposals and cuDNN's own engines, as many as `options.measure` asks for."""
    proposals, is_trusted = {}, False
    if gpu.model:
        (ranking,) = shortlist.rank_engines(
            gpu.model, [builder.cudnn_problem], builder.constraints, options.replay
        )
        proposals = {item.candidate: item.time_us for item in ranking.estimates}
        is_trusted = gpu.is_exact and not ranking.extrapolated
    if options.measure is None:
        tuner.add_short_list(proposals, builder.heuristic_engines(HEURISTIC_ENGINES))
        return
    tuner.add_engines(proposals, options.measure)
    if is_trusted and proposals:
        limit_us = _MISPREDICTION_FACTOR * next(iter(proposals.values())) + _CALL_OVERHEAD_US
        if tuner.fastest_engine_us() < limit_us:
            return
    tuner.add_engines(builder.heuristic_engines(HEURISTIC_ENGINES))


def tune(
    builder: PlanBuilder,
    device: int,
    gpu: GpuContext,
    options: OptimizeOptions,
    extra_engines: Sequence[str] = (),
    memory_bytes: float = math.inf,
) -> TuningResult:
    """Return the fastest of PyTorch's own call, the proposed engines and `extra_engines`."""

    def add(tuner: Tuner, _: TorchTestbed) -> None:
        tuner.add_engines(extra_engines)
        may_gain = not tuner.baseline_may_win or tuner.baseline_us >= MIN_GAIN_US
        if options.measure is not None or may_gain:
            add_engines(tuner, builder, gpu, options)

    return run_tuner(builder, device, gpu, options, add, memory_bytes)


def run_tuner(
    builder: PlanBuilder,
    device: int,
    gpu: GpuContext,
    options: OptimizeOptions,
    add: Callable[[Tuner, TorchTestbed], None],
    memory_bytes: float = math.inf,
    with_bias: bool = False,
) -> TuningResult:
    """Return the fastest of PyTorch's own call and the plans that `add` gives the tuner.

    PyTorch's TF32 and determinism flags must match the problem. The tensors and one workspace may
    take `memory_bytes` together. Raises OutOfMemoryError if the tensors do not fit.
    """
    problem = builder.problem
    if (spare_bytes := memory_bytes - _tensor_bytes(problem)) < 0:
        raise torch.OutOfMemoryError("the tensors for timing would take too much memory")
    is_barred = builder.avoids_pytorch or (
        options.workspace is not None
        and native.uses_cudnn(problem, device)
        and any(map(builder.exceeds_limit, builder.heuristic_engines(1)))
    )
    with torch.no_grad(), torch.autocast(cuda.device(device).type, enabled=False):
        testbed = TorchTestbed(builder, device, options.replay, with_bias)
        tuner = Tuner(gpu.handle, builder, testbed, spare_bytes, baseline_may_win=not is_barred)
        tuner.add_engines([testbed.stand_in.plan.candidate] if testbed.stand_in else [])
        add(tuner, testbed)
        plan, time_us, pytorch_us, gain_us, is_steady, lacked_memory = tuner.outcome()
    pick = SavedPick(PYTORCH, pytorch_us, pytorch_us, 0.0, None, False)
    if plan:
        gain = None if is_barred else gain_us
        pick = SavedPick(
            plan.candidate, time_us, pytorch_us, gain, plan.workspace_bytes, plan.compiled
        )
    return TuningResult(pick, plan, is_steady, lacked_memory)
