"""Launch a rewrite as `Launcher` does an engine, and describe its steps to the extension."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from seer.core.errors import SeerError
from seer.core.problem import element_bytes
from seer.cuda.tensors import OPERANDS
from seer.plans.builder import Plan
from seer.plans.rewrite_plans import RewritePlan
from seer.rewrites.programs import CUDNN_WITH_BIAS, Convolve, Copy, Program, Step, Zero
from seer.torch.calls import tensor_layouts
from seer.torch.launcher import MAX_OOM_ERRORS, Launcher, StepDescription
from seer.torch.rewriting import steps

IN_PYTHON = -1
"""The address of a launcher that the extension cannot run."""

_KINDS = (Zero, Copy, Convolve)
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


class RewriteLauncher:
    """A rewrite as a function of tensors. It disables itself if memory keeps running out."""

    def __init__(self, plan: RewritePlan, device: int, replay: bool, gain_us: float) -> None:
        self.plan = plan
        self.adds_bias = plan.program.method == CUDNN_WITH_BIAS
        result = OPERANDS[plan.problem.pass_][2]
        self.result_index = "xwy".index(result)
        self.result_layout = tensor_layouts(plan.problem)[result]
        self._oom_errors = 0
        self._engine, self.address = None, IN_PYTHON
        if plan.inner:
            self._engine = Launcher(plan.inner, device, replay, gain_us)
            description = _describe(plan.program, plan.inner.workspace_bytes)
            self._engine.surround(plan.problem, *description, self.adds_bias)
            self.address = self._engine.address

    @property
    def replays(self) -> int:
        return self._engine.replays if self._engine else 0

    def __call__(self, x: Tensor, w: Tensor, y: Tensor, bias: Tensor | None = None) -> None:
        if self._oom_errors >= MAX_OOM_ERRORS:
            raise SeerError(f"{self.plan.candidate} keeps finding no memory for its workspace")
        try:
            if self._engine and self.adds_bias:
                self._engine(x, w, y, bias)
            else:
                steps.run(self.plan.program, (x, w, y), self._engine)
        except torch.OutOfMemoryError:
            self._oom_errors += 1
            raise


AnyLauncher = Launcher | RewriteLauncher


def launcher_for(
    plan: Plan | RewritePlan, device: int, replay: bool, gain_us: float = math.inf
) -> AnyLauncher:
    if isinstance(plan, RewritePlan):
        return RewriteLauncher(plan, device, replay, gain_us)
    return Launcher(plan, device, replay, gain_us)
