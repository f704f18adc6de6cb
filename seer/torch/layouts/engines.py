"""Have a convolution's trial run on engines like those that it would keep in each layout.

A layer's first call is often PyTorch's: until its pick is compiled, or its engines are timed.
That default can be many times slower, and may itself take half a second to compile.
"""

from collections.abc import Sequence

from seer.core.problem import tensor_bytes
from seer.prediction.gains import MIN_GAIN_US
from seer.prediction.layouts import PROMISING_SHARE
from seer.prediction.rewrites import Incumbent
from seer.torch import dispatch
from seer.torch.calls import ConvCall, ConvParameters, cudnn_flags, looks_channels_last
from seer.torch.layouts.forms import convolution_parameters
from seer.torch.layouts.graph import Operation, leaves
from seer.torch.passes import ExecutionRoute, PassChoice
from seer.torch.rewriting import tuning as rewrite_tuning
from seer.torch.selector import EngineSelector
from seer.torch.shortlist import rank_engines

_PROMISING_US = 4 * MIN_GAIN_US


def calls_of(operation: Operation, device: int, is_last: bool) -> list[ConvCall]:
    """Return a convolution's forward and backward call, as they will reach the dispatcher."""
    x, w, y = (value.spec for value in (*operation.args[:2], operation.results[0]))
    rank = len(x.sizes) - 2
    height = (1,) if is_last and rank == 1 else ()
    given = convolution_parameters(operation)
    groups = given.pop("groups")
    sizes = {name: (*leaves(item),) * rank for name, item in given.items()}
    sizes = {name: item[:rank] for name, item in sizes.items()}
    if isinstance(padding := given["padding"], str):
        extents = zip(sizes["dilation"], w.sizes[2:], strict=True)
        sizes["padding"] = tuple(step * (n - 1) // 2 * (padding == "same") for step, n in extents)
    parameters = ConvParameters(
        stride=(*height, *sizes["stride"]),
        padding=(*[0] * len(height), *sizes["padding"]),
        dilation=(*height, *sizes["dilation"]),
        transposed="output_padding" in sizes,
        output_padding=(*[0] * len(height), *sizes.get("output_padding", [0] * rank)),
        groups=groups,
    )
    call = ConvCall(
        device,
        (*x.sizes[:2], *height, *x.sizes[2:]),
        (*w.sizes[:2], *height, *w.sizes[2:]),
        parameters,
        y.dtype,
        is_last or looks_channels_last(x.sizes, x.strides),
        cudnn_flags(),
        ("fwd",),
    )
    forward = call._replace(bias_size=y.sizes[1:2]) if operation.argument(2, "bias") else call
    passes = ("dgrad",) * x.requires_grad + ("wgrad",) * w.requires_grad
    return [forward, call._replace(passes=passes)] if y.requires_grad and passes else [forward]


def _refine(selector: EngineSelector, call: ConvCall, choices: dict[str, PassChoice]) -> None:
    selector.refine(call, [ExecutionRoute(call, choices, selector)])
    dispatch.start_over()


def _choices(selector: EngineSelector, calls: Sequence[ConvCall]) -> dict[str, PassChoice]:
    return {name: item for call in calls for name, item in selector.route(call).choices.items()}


def compile_picks(selector: EngineSelector, calls: Sequence[ConvCall]) -> None:
    """Compile those picks of one convolution that were put off, and put them to use."""
    if choices := {name: item for name, item in _choices(selector, calls).items() if item.deferred}:
        _refine(selector, calls[0], choices)


def _awaits_engine(choice: PassChoice) -> bool:
    return choice.is_provisional and (choice.basis is None or choice.deferred is not None)


def _best_us(selector: EngineSelector, device: int, choice: PassChoice, limit_us: float) -> float:
    """Return the least time that a pass is predicted to take, or some time over the limit."""
    gpu, problem = selector.gpu(device), choice.problem
    if not (choice.is_provisional and problem and gpu.model):
        return choice.time_us or 0.0
    scale = rewrite_tuning.slowdown(problem, gpu)
    time_us, rewrites = (choice.time_us or 0.0) / scale, choice.rewrites
    if _awaits_engine(choice):
        rates, work = gpu.model.peak_rates, (problem.flops, tensor_bytes(problem))
        if (floor_us := scale * rates.roofline_us(problem.dtype, *work)) >= limit_us:
            return floor_us
        builder, options = selector.builder(device, problem, False), selector.options
        limits = builder.constraints
        (ranking,) = rank_engines(gpu.model, [builder.cudnn_problem], limits, options.replay)
        time_us = min((item.time_us for item in ranking.estimates), default=0.0)
        if options.rewrites:
            rival = Incumbent(problem, min(time_us, limit_us / scale))
            (rewrites,) = rewrite_tuning.worth_timing(gpu, [rival], limits)
    return scale * min([time_us, *(item.estimate.time_us for item in rewrites)])


def time_if_promising(selector: EngineSelector, calls: Sequence[ConvCall], time_us: float) -> bool:
    """Choose a convolution's engines now if they may be far under a time. Return whether it did.

    Only a model can tell. Without one, both layouts run on PyTorch's engines alike.
    """
    choices = _choices(selector, calls) if time_us > _PROMISING_US else {}
    if not choices or not selector.gpu(device := calls[0].device).model:
        return False
    limit_us = min(PROMISING_SHARE * time_us, time_us - _PROMISING_US)
    waiting, total_us = {}, 0.0
    for name, choice in choices.items():
        total_us += (best_us := _best_us(selector, device, choice, limit_us - total_us))
        if total_us >= limit_us:
            return False
        if _awaits_engine(choice) or best_us < PROMISING_SHARE * (choice.time_us or 0):
            waiting[name] = choice
    if not waiting:
        return False
    _refine(selector, calls[0], waiting)
    return any(item.launcher for item in waiting.values())
