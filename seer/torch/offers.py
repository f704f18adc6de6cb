"""Which engines are worth taking for a problem, by the model's word."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from seer.model.bundle import Model
from seer.model.estimates import Estimate, Forecast
from seer.plans.builder import Builder, RefusedError, Terms
from seer.problem import Conv
from seer.selection import Demands, forecasts
from seer.torch.launcher import HEAVY_US, host_us

_DOUBT = 0.5
"""Of the two times' 90% intervals, taken off a gain. On the validation split, 1.7% of the picks
that remain are over 2% slower than cuDNN's, where 6.8% of all are."""
_WORKSPACE_SLACK = 1 << 20
"""An engine is still tried if its estimated workspace is within twice the limit and this."""

OUTSIDE = "the problem is outside the range that the model has seen"


class Cost(NamedTuple):
    device_us: float
    host_us: float


class Option(NamedTuple):
    candidate: str
    time_us: float | None
    gain_us: float
    """Over PyTorch's choice, less the doubt. Infinite if that choice is not to be made at all."""


class Offer(NamedTuple):
    options: Sequence[Option] = ()
    """Best first."""
    reason: str = ""
    """Why there are none."""
    basis: str | None = None
    pytorch_us: float | None = None


def gain_us(own: Cost, pytorch: Cost) -> float:
    """A call may hold up the device or the host. Extra time on the host always counts, and a
    saving there only for a call of many kernels that took the host longer than the device."""
    extra = max(0, own.host_us - pytorch.host_us)
    saved = max(0, pytorch.host_us - max(pytorch.device_us, own.host_us, HEAVY_US))
    return pytorch.device_us - own.device_us - extra + saved


def proposals(model: Model, convs: Sequence[Conv], terms: Terms, replay: bool) -> list[Forecast]:
    """The engines that may keep to the terms, best first. Building one tells for sure."""
    demands = Demands("engine", None, terms.workspace, terms.deterministic)
    most = 2 * terms.workspace + _WORKSPACE_SLACK

    def cost_us(item: Estimate) -> float:
        return item.time_us + max(0, host_us(item.launches, replay) - HEAVY_US)

    def usable(forecast: Forecast) -> Forecast:
        kept = [
            item
            for item in forecast.estimates
            if item.workspace_bytes <= most and (terms.may_compile or not item.compiled)
        ]
        return Forecast(sorted(kept, key=cost_us), forecast.extrapolated)

    return list(map(usable, forecasts(model, demands, convs, [()] * len(convs)))) if convs else []


def at_any_cost(estimates: Sequence[Estimate]) -> list[Option]:
    return [Option(item.candidate, item.time_us, math.inf) for item in estimates]


def over_limit(builder: Builder, default: str) -> bool:
    try:
        return builder.workspace_of(default) > builder.terms.workspace
    except RefusedError:
        return False


def _sure_gain_us(default: Estimate, item: Estimate, replay: bool) -> float:
    doubt = math.hypot(default.time_us - default.low_us, item.high_us - item.time_us)
    own = Cost(item.time_us, host_us(item.launches, replay))
    gain = gain_us(own, Cost(default.time_us, host_us(default.launches, replay=False)))
    return gain if item.candidate == default.candidate else gain - _DOUBT * doubt


def _against(default: Estimate | None, forecast: Forecast, replay: bool) -> Offer:
    if forecast.extrapolated:
        return Offer(reason=OUTSIDE)
    if default is None:
        return Offer(reason="the model has no time for the engine that PyTorch takes")
    # PyTorch's own engine gains too, if it has many kernels and is replayed.
    options = [
        Option(item.candidate, item.time_us, gain)
        for item in dict.fromkeys([*forecast.estimates, default])
        if item.time_us <= default.time_us and (gain := _sure_gain_us(default, item, replay)) > 0
    ]
    return Offer(options, "no engine is surely faster", "predicted", default.time_us)


def predicted(
    model: Model, builders: Sequence[Builder], limited: bool, replay: bool
) -> list[Offer]:
    """Engines that beat cuDNN's first, or that keep a user's workspace limit where it does not."""
    convs = [builder.conv for builder in builders]
    firsts = [builder.listed(1) for builder in builders]
    found = proposals(model, convs, builders[0].terms, replay)
    defaults = [
        next((item for item in forecast.estimates if [item.candidate] == first), None)
        for first, forecast in zip(firsts, found, strict=True)
    ]
    if unknown := [at for at, first in enumerate(firsts) if first and not defaults[at]]:
        asked = [convs[at] for at in unknown], [firsts[at] for at in unknown]
        for at, named in zip(unknown, forecasts(model, Demands("engine"), *asked), strict=True):
            defaults[at] = next(iter(named.estimates), None)
    return [
        Offer(at_any_cost(forecast.estimates), "no engine keeps the workspace limit", "predicted")
        if limited and first and over_limit(builder, first[0])
        else _against(default, forecast, replay)
        for builder, first, default, forecast in zip(builders, firsts, defaults, found, strict=True)
    ]


class Neighbours:
    """Offers made without asking cuDNN. Inputs within one doubling of size share a prediction."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._offers: dict[tuple[object, ...], Offer] = {}

    @staticmethod
    def _bucket(builder: Builder) -> tuple[object, ...]:
        conv = builder.conv
        amounts = (conv.n, conv.n * math.prod(conv.output_size))
        return (
            *(conv.c, conv.k, conv.filter_size, conv.stride, conv.pad, conv.dilation, conv.groups),
            *(conv.dtype, conv.layout, conv.pass_, builder.terms),
            *(round(math.log2(amount)) for amount in amounts),
        )

    def offers(self, builders: Sequence[Builder]) -> list[Offer]:
        buckets = list(map(self._bucket, builders))
        new = {
            bucket: builder.conv
            for bucket, builder in zip(buckets, builders, strict=True)
            if bucket not in self._offers
        }
        found = proposals(self._model, list(new.values()), builders[0].terms, replay=False)
        for bucket, forecast in zip(new, found, strict=True):
            options = [Option(item.candidate, None, math.inf) for item in forecast.estimates]
            self._offers[bucket] = (
                Offer(reason=OUTSIDE)
                if forecast.extrapolated
                else Offer(options, "the model knows no engine that needs no compiling", "dynamic")
            )
        return [self._offers[bucket] for bucket in buckets]
