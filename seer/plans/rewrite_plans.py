"""Build the plan of a rewrite: its program, with an engine for the inner problem.

Its copies need PyTorch, so only `seer.torch` runs one.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seer.core.candidates import RewriteName, parse_engine, parse_rewrite
from seer.core.errors import SeerError
from seer.core.problem import Conv
from seer.plans.builder import EngineRefusedError, Plan, PlanBuilder
from seer.plans.direct_plans import DirectPlan
from seer.prediction.rewrites import is_allowed
from seer.rewrites import direct
from seer.rewrites.catalog import programs_for
from seer.rewrites.programs import CUDNN_WITH_BIAS, Program

_FUSED_ENGINES = 32
"""How many of cuDNN's list for a fused graph are searched for the numbers of its engines."""


class RewritePlan(NamedTuple):
    """A rewrite that is ready to run one problem. It has the attributes that describe a `Plan`."""

    program: Program
    inner: Plan | None = None
    direct: DirectPlan | None = None

    @property
    def problem(self) -> Conv:
        return self.program.problem

    @property
    def candidate(self) -> str:
        return str(RewriteName(self.program.name, self.inner.candidate if self.inner else ""))

    @property
    def workspace_bytes(self) -> int:
        return self.program.workspace_bytes + (self.inner.workspace_bytes if self.inner else 0)

    @property
    def compiled(self) -> bool:
        return bool(self.inner and self.inner.compiled)


def inner_builder(builder: PlanBuilder, program: Program) -> PlanBuilder:
    """Return the builder of a program's inner problem, with the workspace that is left for it."""
    limits = builder.constraints
    limits = limits._replace(
        workspace=limits.workspace - program.workspace_bytes, may_compile=False
    )
    return PlanBuilder(builder.handle, program.inner, limits, program.method == CUDNN_WITH_BIAS)


def fused_engines(builder: PlanBuilder, plain_engines: Sequence[str]) -> Iterator[str]:
    """Yield the engines with a bias that have the knobs of some plain ones, then cuDNN's list."""
    listed = builder.heuristic_engines(_FUSED_ENGINES)
    for plain in map(parse_engine, plain_engines):
        for fused in map(parse_engine, listed):
            if dict(fused.knobs).keys() == dict(plain.knobs).keys():
                yield str(plain._replace(number=fused.number))
                break
    yield from listed


def plan_without_engine(builder: PlanBuilder, program: Program) -> RewritePlan:
    """Return the plan of a program that uses no engine, or raise EngineRefusedError."""
    if not program.is_direct:
        return RewritePlan(program)
    handle, schedule = builder.handle, direct.schedule(program.inner)
    try:
        return RewritePlan(
            program, None, DirectPlan(schedule, handle.gpu, handle.library.cuda_major)
        )
    except SeerError as error:
        raise EngineRefusedError(str(error)) from error


def build_plan(builder: PlanBuilder, candidate: str, with_bias: bool) -> Plan | RewritePlan:
    """Return the plan of an engine or a rewrite, or raise EngineRefusedError."""
    if not (name := parse_rewrite(candidate)):
        return builder.build(candidate)
    program = programs_for(builder.problem, with_bias).get(name.program)
    if not program or program.uses_engine != bool(name.engine):
        raise EngineRefusedError("the rewrite does not apply")
    if not is_allowed(program, builder.constraints.workspace, builder.constraints.deterministic):
        raise EngineRefusedError("the rewrite is over the workspace limit, or not deterministic")
    if not name.engine:
        return plan_without_engine(builder, program)
    return RewritePlan(program, inner_builder(builder, program).build(name.engine))
