"""Find the rewrites that may beat a problem's best engine, and time them beside it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

from seer.core.problem import Conv, tensor_bytes
from seer.cuda import nvrtc
from seer.plans.builder import EngineRefusedError, Plan, PlanBuilder, PlanConstraints
from seer.plans.direct_plans import source_of
from seer.plans.rewrite_plans import RewritePlan, fused_engines, inner_builder, plan_without_engine
from seer.plans.tuning import CallTime, Tuner
from seer.prediction import registry, rewrites
from seer.prediction.ranking import Constraints
from seer.prediction.rewrites import Incumbent, RewriteEstimate
from seer.prediction.roofline import Roofline
from seer.rewrites import direct
from seer.rewrites.programs import CUDNN_WITH_BIAS, Program
from seer.torch import autotuner, native, shortlist
from seer.torch.autotuner import TorchTestbed, TuningResult
from seer.torch.gpus import GpuContext
from seer.torch.options import OptimizeOptions

_PROGRAMS, _ENGINES = 3, 2
"""How many programs of a problem are timed, and on how many engines each."""
_USUAL_LAUNCHES = 3


def slowdown(problem: Conv, gpu: GpuContext) -> float:
    """Return how much longer a problem takes on a GPU than on its model's, by their rooflines."""
    model, name = gpu.model, gpu.handle.gpu.name
    spec = registry.find_spec(name) if model and not model.is_of(name) else None
    if not (spec and model and model.roofline):
        return 1
    here_us, there_us = (
        max(
            problem.flops / peak.flops_per_us[problem.dtype],
            tensor_bytes(problem) / peak.bytes_per_us,
        )
        for peak in (Roofline.of_spec(spec), model.roofline)
    )
    return here_us / there_us


def incumbent(
    problem: Conv,
    with_bias: bool,
    engine_us: float | None,
    pytorch_us: float | None,
    device: int,
    gpu: GpuContext,
) -> Incumbent | None:
    """Return what a rewrite must beat, in the model's terms, or None if none may be tried.

    The times are without the bias, and `engine_us` is that of seer's pick, if it has one.
    """
    uses_cudnn = native.uses_cudnn(problem, device)
    engine_us = engine_us or (pytorch_us if uses_cudnn else math.inf)
    # PyTorch's own kernels return contiguous results, where a rewrite's would be channels-last.
    if not gpu.model or not engine_us or (not uses_cudnn and problem.layout == "nhwc"):
        return None
    scale = 1 / slowdown(problem, gpu)
    time_us = scale * engine_us + with_bias * rewrites.bias_us(problem, gpu.model.peak_rates)
    if pytorch_us and not uses_cudnn:  # Those kernels add the bias for free.
        time_us = min(time_us, scale * pytorch_us)
    return Incumbent(problem, time_us, with_bias, scale * engine_us) if time_us < math.inf else None


def worth_timing(
    gpu: GpuContext, incumbents: Sequence[Incumbent], limits: PlanConstraints
) -> list[list[RewriteEstimate]]:
    """Return the short list of rewrites of each problem, and start to compile their kernels."""
    assert gpu.model
    query = Constraints("engine", None, limits.workspace, limits.deterministic)
    lists = [
        found[:_PROGRAMS] for found in rewrites.estimate_rewrites(gpu.model, incumbents, query)
    ]
    for program, *_ in chain.from_iterable(lists):
        if program.is_direct:
            source = source_of(direct.schedule(program.inner))
            nvrtc.start_compiling(source, gpu.handle.gpu.capability, gpu.handle.library.cuda_major)
    return lists


def buildable_plans(
    program: Program, inner: PlanBuilder, engines: Iterable[str]
) -> Iterator[RewritePlan]:
    """Yield a program's plan on each of these engines that can run its inner problem."""
    return (RewritePlan(program, plan) for plan in inner.buildable(engines))


def plans_to_time(
    builder: PlanBuilder, gpu: GpuContext, rewrite: RewriteEstimate, best: Plan | RewritePlan | None
) -> list[RewritePlan]:
    """Return a program's plans on the engines that are worth timing."""
    program = rewrite.program
    if not program.uses_engine:
        try:
            return [plan_without_engine(builder, program)]
        except EngineRefusedError:
            return []
    inner = inner_builder(builder, program)
    if program.method == CUDNN_WITH_BIAS:
        assert gpu.model
        (ranking,) = shortlist.rank_engines(gpu.model, [program.inner], inner.constraints, True)
        plain = [best.candidate] if isinstance(best, Plan) else builder.heuristic_engines(1)
        plain += [item.candidate for item in ranking.estimates[:1]]
        return list(islice(buildable_plans(program, inner, fused_engines(inner, plain)), _ENGINES))
    proposals = [item.candidate for item in rewrite.engines]
    plans = list(islice(buildable_plans(program, inner, proposals), _ENGINES))
    if not plans or not gpu.is_exact or rewrite.estimate.unfamiliar:
        taken = {plan.inner.candidate for plan in plans if plan.inner}
        listed = [name for name in inner.heuristic_engines(_ENGINES + 1) if name not in taken]
        plans += islice(buildable_plans(program, inner, listed), 1)
    return plans


def add_rewrite(
    tuner: Tuner, testbed: TorchTestbed, plan: RewritePlan, launches: float = _USUAL_LAUNCHES
) -> None:
    """Add a rewrite, with the host time that it has once the extension runs its steps."""

    def host_gain_us(_: CallTime, baseline: CallTime) -> float:
        gain_us = testbed.gain_of_launches_us(plan.program.calls * launches, baseline)
        return gain_us - rewrites.host_us(plan.program)

    tuner.add_plan(plan, partial(testbed.bind, plan), host_gain_us)


def tune(
    builder: PlanBuilder,
    device: int,
    gpu: GpuContext,
    options: OptimizeOptions,
    best: Plan | RewritePlan | None,
    short_list: Sequence[RewriteEstimate],
    with_bias: bool,
    memory_bytes: float = math.inf,
) -> TuningResult:
    """Return the fastest of PyTorch's own call, the best plan so far, and some rewrites."""

    def add(tuner: Tuner, testbed: TorchTestbed) -> None:
        if isinstance(best, RewritePlan):
            add_rewrite(tuner, testbed, best)
        elif best:
            tuner.add_plan(best, partial(testbed.bind, best))
        for rewrite in short_list:
            for plan in plans_to_time(builder, gpu, rewrite, best):
                add_rewrite(tuner, testbed, plan, rewrite.estimate.launches)

    return autotuner.run_tuner(builder, device, gpu, options, add, memory_bytes, with_bias)
