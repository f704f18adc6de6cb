"""Have a convolution's trial run on engines like those that it would keep in each layout.

A layer's first call is often PyTorch's: while its pick is compiled, or until its engines are timed.
That default can be many times slower, and may itself take half a second to compile.
"""

from collections.abc import Iterable, Sequence

from seer.prediction.gains import MIN_GAIN_US
from seer.prediction.rewrites import Incumbent
from seer.torch import dispatch
from seer.torch.calls import ConvCall, ConvParameters, cudnn_flags, looks_channels_last
from seer.torch.layouts.forms import convolution_parameters
from seer.torch.layouts.graph import Operation, leaves
from seer.torch.passes import ExecutionRoute, PassChoice
from seer.torch.rewriting import tuning as rewrite_tuning
from seer.torch.selector import EngineSelector
from seer.torch.shortlist import rank_engines

PROMISING_SHARE = 0.5
"""Engines are timed for a trial only if they are predicted to take less than this of its time."""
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


def start_compiling(selector: EngineSelector, calls: Iterable[ConvCall]) -> None:
    """Choose the engines of many calls now, so that those to be compiled are so in parallel."""
    for call in calls:
        selector.route(call)


def _refine(selector: EngineSelector, call: ConvCall, choices: dict[str, PassChoice]) -> None:
    selector.refine(call, [ExecutionRoute(call, choices, selector)])
    dispatch.start_over()


def _choices(selector: EngineSelector, calls: Sequence[ConvCall]) -> dict[str, PassChoice]:
    return {name: item for call in calls for name, item in selector.route(call).choices.items()}


def wait_for_compiled(selector: EngineSelector, calls: Sequence[ConvCall]) -> None:
    """Put the picks to use that are being compiled for one convolution."""
    if choices := {
        name: item for name, item in _choices(selector, calls).items() if item.compiling
    }:
        _refine(selector, calls[0], choices)


def _awaits_engine(choice: PassChoice) -> bool:
    return choice.is_provisional and (choice.basis is None or choice.compiling is not None)


def _best_us(selector: EngineSelector, device: int, choice: PassChoice) -> float:
    """Return the least time that a pass is predicted to take, once all is timed."""
    gpu, problem = selector.gpu(device), choice.problem
    if not (choice.is_provisional and problem and gpu.model):
        return choice.time_us or 0.0
    scale = rewrite_tuning._slowdown(problem, gpu.model, gpu.handle.gpu.name)
    time_us, rewrites = (choice.time_us or 0.0) / scale, choice.rewrites
    if _awaits_engine(choice):
        builder, options = selector.builder(device, problem, False), selector.options
        limits = builder.constraints
        (ranking,) = rank_engines(gpu.model, [builder.cudnn_problem], limits, options.replay)
        time_us = min((item.time_us for item in ranking.estimates), default=0.0)
        if options.rewrites:
            (rewrites,) = rewrite_tuning.worth_timing(gpu, [Incumbent(problem, time_us)], limits)
    return scale * min([time_us, *(item.estimate.time_us for item in rewrites)])


def time_if_promising(selector: EngineSelector, calls: Sequence[ConvCall], time_us: float) -> bool:
    """Choose a convolution's engines now if they may be far under a time. Return whether it did.

    Only a model can tell. Without one, both layouts run on PyTorch's engines alike.
    """
    choices = _choices(selector, calls) if time_us > _PROMISING_US else {}
    if not choices or not selector.gpu(device := calls[0].device).model:
        return False
    waiting = {
        name: item
        for name, item in choices.items()
        if _awaits_engine(item)
        or _best_us(selector, device, item) < PROMISING_SHARE * (item.time_us or 0)
    }
    if not waiting:
        return False
    best_us = sum(_best_us(selector, device, item) for item in choices.values())
    if best_us >= min(PROMISING_SHARE * time_us, time_us - _PROMISING_US):
        return False
    _refine(selector, calls[0], waiting)
    return any(item.launcher for item in waiting.values())
