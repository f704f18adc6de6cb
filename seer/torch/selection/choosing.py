"""Make a problem's first choice without timing anything, and build the plan of any choice."""

import math
from collections.abc import Sequence

from seer.core.problem import Conv, element_bytes
from seer.plans.builder import EngineRefusedError, Plan, PlanBuilder, PlanConstraints
from seer.plans.rewrite_plans import RewritePlan, build_plan
from seer.prediction.gains import MIN_GAIN_US
from seer.torch import native
from seer.torch.calls import tensor_layouts
from seer.torch.failures import Warner
from seer.torch.gpus import open_gpu
from seer.torch.options import OptimizeOptions
from seer.torch.passes import PassChoice
from seer.torch.rewriting import tuning as rewrite_tuning
from seer.torch.rewriting.launcher import launcher_for
from seer.torch.selection.saved import SavedPicks
from seer.torch.shortlist import RankedEngine, Shortlist, predict_shortlists

WORKSPACE_SHARE = 1 / 8
"""The share of the GPU's memory that one workspace may take, unless the user sets a limit."""

_BYTES_PER_US_AND_SM = 8e3
"""About how fast an elementwise kernel moves memory, from the T4 to the H100."""
_NOT_TIMED_YET = "its engines are timed if its size recurs"
_NOT_COMPILED_YET = "its engine is compiled if its size recurs"


def _must_be_compiled(shortlist: Shortlist) -> bool:
    first = next((item for item in shortlist.engines if item.gain_us > MIN_GAIN_US), None)
    return bool(first and first.compiled)


def _without_pytorch(shortlist: Shortlist, builder: PlanBuilder) -> Shortlist:
    """Return a shortlist that takes any engine over PyTorch's call, and ends with cuDNN's list."""
    engines = [item._replace(gain_us=math.inf) for item in shortlist.engines]
    engines += [RankedEngine(name, None, math.inf) for name in builder.listed_engines]
    return shortlist._replace(engines=engines, pytorch_us=None)


class EngineChooser:
    """The choices for one GPU, which must be the current device whenever this is used."""

    def __init__(
        self, device: int, options: OptimizeOptions, picks: SavedPicks, warn_once: Warner
    ) -> None:
        """Raise SeerError if the GPU's cuDNN is unusable."""
        self.device, self.options, self.picks, self.warn_once = device, options, picks, warn_once
        self.gpu = open_gpu(device, options.predictor)
        self._fixed: dict[tuple[Conv, bool], Shortlist] = {}
        """What deterministic problems first got, which holds after their plans are dropped too."""

    def builder(self, problem: Conv, deterministic: bool = False) -> PlanBuilder:
        handle, limit = self.gpu.handle, self.options.workspace
        workspace = handle.gpu.memory_bytes * WORKSPACE_SHARE if limit is None else limit
        constraints = PlanConstraints(workspace, deterministic, not self.options.dynamic)
        return PlanBuilder(handle, problem, constraints)

    def _bias_us(self, problem: Conv) -> float:
        output_bytes = tensor_layouts(problem)["y"].elements * element_bytes(problem)
        return 2 * output_bytes / _BYTES_PER_US_AND_SM / self.gpu.handle.gpu.sm_count

    def may_fuse_bias(self, problem: Conv) -> bool:
        """Return whether a problem has a choice of its own for calls with a bias."""
        is_plain_forward = problem.pass_ == "fwd" and not problem.transposed
        return self.options.rewrites and is_plain_forward and self._bias_us(problem) > MIN_GAIN_US

    def first_choices(
        self, problems: Sequence[Conv], deterministic: bool, with_bias: bool
    ) -> list[PassChoice]:
        """Return the choices for the passes of one call, which are predicted in one batch."""
        builders = [self.builder(problem, deterministic) for problem in problems]
        may_time = self.options.measure != 0 and not deterministic
        shortlists = self._first_shortlists(builders, with_bias, may_time)
        uses_cudnn = native.uses_cudnn(problems[0], self.device)
        choices, open_to_rewrites = [], []
        for problem, builder, shortlist in zip(problems, builders, shortlists, strict=True):
            choices.append(choice := PassChoice(problem, with_bias=with_bias))
            # PyTorch's own kernels return contiguous results, where cuDNN's would be channels-last.
            if not uses_cudnn and problem.layout == "nhwc":
                shortlist = Shortlist(reason="PyTorch does not run it in cuDNN, nor channels-last")
            elif not deterministic:
                shortlist = self._until_it_recurs(choice, shortlist)
            if not uses_cudnn and problem.pass_ == "fwd":
                choice.bias_us = self._bias_us(problem)
            self.apply(choice, shortlist, builder)
            if deterministic:
                self._fixed[problem, with_bias] = shortlist
            if may_time and not choice.is_provisional and not shortlist.is_final:
                open_to_rewrites.append(choice)
        self.find_rewrites(open_to_rewrites, builders[0].constraints)
        return choices

    def _until_it_recurs(self, choice: PassChoice, shortlist: Shortlist) -> Shortlist:
        """Put off what is slow to do, and return what runs the problem meanwhile."""
        options = self.options
        if options.measure != 0 and shortlist.basis is None:
            choice.is_provisional = True
            return shortlist._replace(reason=_NOT_TIMED_YET)
        if options.dynamic:
            choice.is_provisional = shortlist.basis != "saved"
        elif options.measure is None and options.workspace is None and _must_be_compiled(shortlist):
            choice.deferred, choice.is_provisional = shortlist, True
            return Shortlist((), _NOT_COMPILED_YET, shortlist.basis, shortlist.pytorch_us)
        return shortlist

    def _first_shortlists(
        self, builders: Sequence[PlanBuilder], with_bias: bool, may_time: bool
    ) -> list[Shortlist]:
        """Return each problem's known shortlist, or else its predicted one."""
        known = {builder: self._known(builder, with_bias) for builder in builders}
        unknown = [builder for builder in builders if not known[builder]]
        predicted = {}
        if unknown and not (may_time and self.options.measure):  # `measure` times them all.
            predicted = dict(zip(unknown, self.predict(unknown, self.options.dynamic), strict=True))
        return [known[builder] or predicted.get(builder, Shortlist()) for builder in builders]

    def _known(self, builder: PlanBuilder, with_bias: bool) -> Shortlist | None:
        if builder.constraints.deterministic and (builder.problem, with_bias) in self._fixed:
            return self._fixed[builder.problem, with_bias]
        saved = self.picks.find(builder, with_bias)
        self.picks.hits += bool(saved)
        self.picks.misses += bool(self.options.picks and not saved)
        return saved

    def predict(self, builders: Sequence[PlanBuilder], is_dynamic: bool) -> list[Shortlist]:
        """Return the exact model's shortlists. Where it has no answer, their `basis` is None."""
        gpu = self.gpu
        if not gpu.is_exact or not gpu.model or not gpu.dynamic_cache:
            if self.options.measure == 0 or builders[0].constraints.deterministic:
                self.warn_once(
                    "model",
                    f"{gpu.why_no_model}, and nothing is timed with measure=0 or under "
                    "determinism, so PyTorch runs what has no saved pick. `seer tune` saves picks, "
                    "and `seer calibrate` makes a model.",
                )
            return [Shortlist(reason=gpu.why_no_model)] * len(builders)
        if not native.uses_cudnn(builders[0].problem, self.device):
            return [Shortlist(reason="PyTorch runs a kernel of its own, not cuDNN")] * len(builders)
        if is_dynamic:
            return gpu.dynamic_cache.shortlists(builders)
        has_user_limit = self.options.workspace is not None
        return predict_shortlists(gpu.model, builders, has_user_limit, self.options.replay)

    def find_rewrites(self, choices: Sequence[PassChoice], limits: PlanConstraints) -> None:
        """Give each choice the rewrites that may beat it, and make it provisional if it has any."""
        gpu, incumbents = self.gpu, {}
        for choice in choices if self.options.rewrites else ():
            assert choice.problem
            times_us = choice.time_us if choice.launcher else None, choice.pytorch_us
            if rival := rewrite_tuning.incumbent(
                choice.problem, choice.with_bias, *times_us, self.device, gpu
            ):
                incumbents[choice] = rival
        if incumbents:
            short_lists = rewrite_tuning.worth_timing(gpu, list(incumbents.values()), limits)
            for choice, short_list in zip(incumbents, short_lists, strict=True):
                choice.rewrites, choice.is_provisional = short_list, bool(short_list)

    def apply(
        self,
        choice: PassChoice,
        shortlist: Shortlist,
        builder: PlanBuilder,
        plan: Plan | RewritePlan | None = None,
    ) -> None:
        """Set a choice to the first engine of a shortlist that gains enough and that builds.

        `plan` is that of its first engine, if timing has built it.
        """
        if builder.avoids_pytorch and native.uses_cudnn(builder.problem, self.device):
            shortlist = _without_pytorch(shortlist, builder)
        reasons, launcher, time_us, gain_us = [], None, shortlist.pytorch_us, math.inf
        for engine in shortlist.engines:
            if engine.gain_us <= MIN_GAIN_US:
                reasons.append("the gain would not pay for seer's time on the host")
                continue
            try:
                plan = plan or build_plan(builder, engine.candidate, choice.with_bias)
            except EngineRefusedError as error:
                reasons.append(f"no plan for {engine.candidate}: {error}")
                continue
            time_us, gain_us = engine.time_us, engine.gain_us
            # In deterministic mode, the launcher must never give up in the middle of a run.
            limit_us = math.inf if builder.constraints.deterministic else gain_us
            launcher = launcher_for(plan, self.device, self.options.replay, limit_us)
            break
        choice.reason = "" if launcher else next(iter(reasons), shortlist.reason)
        choice.basis, choice.pytorch_us = shortlist.basis, shortlist.pytorch_us
        choice.time_us, choice.gain_us, choice.launcher = time_us, gain_us, launcher
        if shortlist.is_final and choice.with_bias:
            choice.bias_us = 0
