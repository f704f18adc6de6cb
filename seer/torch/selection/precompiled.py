"""Spare a layer that seer moves to channels-last the engine that cuDNN would have to compile.

PyTorch's engine for most depthwise layers in that layout is compiled anew for each size and pass,
in every process. That takes 0.2 to 0.6 s, and cuDNN compiles only one at a time.
"""

from seer.core.problem import Conv
from seer.prediction import rewrites
from seer.prediction.gains import MIN_GAIN_US
from seer.prediction.rewrites import Incumbent
from seer.torch.passes import PassChoice
from seer.torch.rewriting import tuning as rewrite_tuning
from seer.torch.selection.budget import TimingBudget
from seer.torch.selection.choosing import EngineChooser
from seer.torch.selection.refining import Refinement
from seer.torch.shortlist import rank_engines, without_default

_SLACK = 1.1
"""A stand-in may take this many times a compiled engine's predicted time, plus `MIN_GAIN_US`."""


def precompiled_choice(
    chooser: EngineChooser, problem: Conv, with_bias: bool, budget: TimingBudget | None
) -> PassChoice | None:
    """Return a timed or saved choice that needs no compiling by cuDNN, and is about as fast.

    Return None if there is none, or if PyTorch's engine needs no compiling either. Without a
    budget, nothing is timed.
    """
    gpu, options, builder = chooser.gpu, chooser.options, chooser.builder(problem)
    if problem.groups == 1 or not (gpu.model and options.rewrites and builder.first_is_compiled):
        return None
    (ranking,) = rank_engines(
        gpu.model, [builder.cudnn_problem], builder.constraints, options.replay
    )
    if not (compiled_us := min((e.time_us for e in ranking.estimates if e.compiled), default=0)):
        return None
    bias_us = with_bias * rewrites.bias_us(problem, gpu.model.peak_rates)
    limit_us = _SLACK * compiled_us + bias_us + MIN_GAIN_US
    choice, builder = PassChoice(problem, with_bias=with_bias), builder.precompiled()
    saved = chooser.picks.find(builder, with_bias)
    chooser.apply(choice, saved or without_default(ranking, ""), builder)
    if budget and not saved and not budget.is_spent():
        rival = Incumbent(problem, limit_us + MIN_GAIN_US, with_bias)
        (choice.rewrites,) = rewrite_tuning.worth_timing(gpu, [rival], builder.constraints)
        if choice.rewrites:
            Refinement(chooser, choice, budget, builder).time_rewrites()
    limit_us *= rewrite_tuning._slowdown(problem, gpu.model, gpu.handle.gpu.name)
    is_timed = choice.launcher and choice.basis in ("measured", "saved")
    return choice if is_timed and choice.time_us and choice.time_us <= limit_us else None
