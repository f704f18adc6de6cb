"""Launch a rewrite as `Launcher` does an engine, and describe its steps to the extension."""

import ctypes
import math
from itertools import accumulate

import torch
from torch import Tensor

from seer.core.errors import SeerError
from seer.core.problem import element_bytes
from seer.cuda.tensors import OPERANDS
from seer.plans.builder import Plan
from seer.plans.direct_plans import DirectPlan
from seer.plans.rewrite_plans import RewritePlan
from seer.rewrites.programs import Convolve, Copy, Program, Step, Zero
from seer.torch import cuda
from seer.torch.calls import tensor_layouts
from seer.torch.launcher import MAX_OOM_ERRORS, LaunchDescription, Launcher, StepDescription
from seer.torch.rewriting import steps

IN_PYTHON = -1
"""The address of a launcher that the extension cannot run."""

_KINDS = (Zero, Copy, Convolve)
_KERNEL = len(_KINDS)
_WORKSPACE, _ALIGNMENT = 3, 512
"""The extension keeps the temporaries in the engine's workspace, which is its fourth buffer."""


def _describe(program: Program, engine_bytes: int) -> tuple[list[StepDescription], int]:
    """Return a program's steps as the extension takes them, and the workspace that it needs."""
    itemsize = element_bytes(program.problem)
    sizes = [engine_bytes, *(count * itemsize for count in program.temporaries)]
    *starts, workspace_bytes = accumulate(size + -size % _ALIGNMENT for size in sizes)
    starts = [0] * _WORKSPACE + starts

    def described(step: Step) -> StepDescription:
        views = step[:2] if isinstance(step, Copy) else tuple(step)
        description = StepDescription(
            kind=_KINDS.index(type(step)),
            buffers=tuple(min(view.buffer, _WORKSPACE) for view in views),
            offsets=tuple(starts[view.buffer] + view.offset * itemsize for view in views),
        )
        if not isinstance(step, Convolve):
            description.word_bytes = step.word_bytes if isinstance(step, Copy) else itemsize
            width, (*outer, inner) = description.word_bytes // itemsize, step.target.sizes
            description.rank, description.sizes = len(outer) + 1, (*outer, inner // width)
            description.strides = tuple(
                (*(stride // width for stride in view.strides[:-1]), view.strides[-1])
                for view in views
            )
        return description

    return list(map(described, program.steps)), workspace_bytes


def _describe_kernels(program: Program, plan: DirectPlan) -> list[StepDescription]:
    (call,), schedule = program.steps, plan.schedule
    assert isinstance(call, Convolve)
    shared = {"kind": _KERNEL, "buffers": tuple(view.buffer for view in call)}
    return [
        StepDescription(**shared, kernel=function, grid=grid, block=block, numbers=schedule.numbers)
        for (function,), (_, grid, block) in zip(plan.kernels, schedule.launches, strict=True)
    ]


class RewriteLauncher:
    """A rewrite as a function of tensors. It disables itself if memory keeps running out."""

    def __init__(self, plan: RewritePlan, device: int, replay: bool, gain_us: float) -> None:
        self.plan = plan
        self.adds_bias, self._device = plan.program.adds_bias, device
        result = OPERANDS[plan.problem.pass_][2]
        self.result_index = "xwy".index(result)
        self.result_layout = tensor_layouts(plan.problem)[result]
        self.allocate: steps.Allocate = steps.temporary
        """It gives the temporaries of a call in Python."""
        self._oom_errors = 0
        self._engine, self.address = None, IN_PYTHON
        if plan.inner:
            self._engine = Launcher(plan.inner, device, replay, gain_us)
            described, size = _describe(plan.program, plan.inner.workspace_bytes)
            self._engine.description.describe(plan.problem, size, described, self.adds_bias)
            self.address = self._engine.address
        elif plan.direct:
            described = _describe_kernels(plan.program, plan.direct)
            self._description = description = LaunchDescription()
            description.describe(plan.problem, plan.workspace_bytes, described, self.adds_bias)
            self.address = ctypes.addressof(description)

    @property
    def replays(self) -> int:
        return self._engine.replays if self._engine else 0

    def __call__(self, x: Tensor, w: Tensor, y: Tensor, bias: Tensor | None = None) -> None:
        if self._oom_errors >= MAX_OOM_ERRORS:
            raise SeerError(f"{self.plan.candidate} keeps finding no memory for its workspace")
        try:
            if self.plan.direct:
                self._run_kernels(self.plan.direct, x, w, y, bias)
            elif self._engine and self.adds_bias:
                self._engine(x, w, y, bias)
            else:
                steps.run(self.plan.program, (x, w, y), self._engine, self.allocate)
        except torch.OutOfMemoryError:
            self._oom_errors += 1
            raise

    def _run_kernels(
        self, plan: DirectPlan, x: Tensor, w: Tensor, y: Tensor, bias: Tensor | None
    ) -> None:
        size = plan.schedule.workspace_bytes
        workspace = self.allocate(size // 4, torch.float32) if size else None
        tensors = (y, w, x) if self.plan.problem.transposed else (x, w, y)
        x_at, w_at, y_at, workspace_at, bias_at = (
            0 if item is None else item.data_ptr() for item in (*tensors, workspace, bias)
        )
        plan.run(x_at, w_at, y_at, workspace_at, cuda.current_stream(self._device), bias_at)


AnyLauncher = Launcher | RewriteLauncher


def launcher_for(
    plan: Plan | RewritePlan, device: int, replay: bool, gain_us: float = math.inf
) -> AnyLauncher:
    if isinstance(plan, RewritePlan):
        return RewriteLauncher(plan, device, replay, gain_us)
    return Launcher(plan, device, replay, gain_us)
