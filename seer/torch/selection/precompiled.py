"""Choose a kernel that cuDNN need not compile, for a layer that seer moves to channels-last.

PyTorch's engine for most depthwise layers in that layout is compiled anew for each size and pass,
in every process. That takes 0.2 to 0.6 s, and cuDNN compiles only one at a time.
"""

from contextlib import suppress

from seer.core.errors import SeerError
from seer.core.problem import Conv
from seer.prediction import rewrites
from seer.prediction.gains import MIN_GAIN_US
from seer.prediction.rewrites import Incumbent
from seer.torch.passes import PassChoice
from seer.torch.rewriting import tuning as rewrite_tuning
from seer.torch.selection.budget import TimingBudget
from seer.torch.selection.choosing import EngineChooser
from seer.torch.selection.refining import Refinement
from seer.torch.shortlist import rank_engines

_SLACK = 1.1
"""A stand-in may take this many times a compiled engine's predicted time, plus `MIN_GAIN_US`."""


class PrecompiledChoice:
    """The attempt to run one problem about as fast without that engine.

    Creating it starts to compile seer's own kernels, so create all before any is decided.
    """

    def __init__(
        self, chooser: EngineChooser, problem: Conv, with_bias: bool, may_time: bool
    ) -> None:
        gpu, options, builder = chooser.gpu, chooser.options, chooser.builder(problem)
        self._chooser, self._builder = chooser, builder
        self._choice, self._limit_us = PassChoice(problem, with_bias=with_bias), 0.0
        if not (
            problem.groups > 1 and gpu.model and options.rewrites and builder.first_is_compiled
        ):
            return
        (ranking,) = rank_engines(
            gpu.model, [builder.cudnn_problem], builder.constraints, options.replay
        )
        if not (times_us := [item.time_us for item in ranking.estimates if item.compiled]):
            return
        self._builder = builder.precompiled(
            [item.candidate for item in ranking.estimates if not item.compiled]
        )
        bias_us = with_bias * rewrites.bias_us(problem, gpu.model.peak_rates)
        limit_us = _SLACK * min(times_us) + bias_us + MIN_GAIN_US
        self._limit_us = limit_us * rewrite_tuning.slowdown(problem, gpu)
        if saved := chooser.picks.find(self._builder, with_bias):
            chooser.picks.hits += 1
            chooser.apply(self._choice, saved, self._builder)
        elif may_time:
            rival = Incumbent(problem, limit_us + MIN_GAIN_US, with_bias)
            (self._choice.rewrites,) = rewrite_tuning.worth_timing(
                gpu, [rival], self._builder.constraints
            )

    def decide(self, budget: TimingBudget) -> PassChoice | None:
        """Return the timed or saved choice, or None if the problem is to be treated as usual."""
        choice = self._choice
        if choice.rewrites and not budget.is_spent():
            with suppress(SeerError):  # It is raised if no precompiled engine runs the problem.
                Refinement(self._chooser, choice, budget, self._builder).time_rewrites()
        is_fast = choice.launcher and choice.time_us and choice.time_us <= self._limit_us
        return choice if is_fast else None
