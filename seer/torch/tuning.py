"""Timing a problem's short list beside PyTorch's own choice, on random tensors of its size."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from seer.errors import SeerError
from seer.gpu.operands import TOLERANCES
from seer.gpu.tensors import OPERANDS
from seer.model.bundle import Model
from seer.picks import PYTORCH, Pick
from seer.plans.builder import Builder, Plan, RefusedError
from seer.problem import Conv
from seer.torch import cuda, native, offers
from seer.torch.calls import DTYPES, shapes_of
from seer.torch.passes import launch

LISTED = 10
"""Engines taken from cuDNN's list, where there is no model or the model proves wrong."""

_REPEATS = 5
_ROUND_US = 2000
"""Slow calls get fewer repeats, so that a round of them takes about this long."""
_SLOW_US = 20_000
"""A call this slow is timed once."""
_HOPELESS = 1.5
_CLEARLY = 0.98
"""An engine must take less than this share of PyTorch's time."""
_SURPRISE = 1.5
"""The model proves wrong if its best takes this much longer than it says."""


class Timing(NamedTuple):
    device_us: float
    host_us: float


def _timed(call: Callable[[], object], repeats: int, host_us: float) -> Timing:
    """The calls are queued behind a wait, so that the host's time is not in the device's."""
    cuda.hold_stream(1.5 * repeats * host_us + 100)
    marks, queueing = [cuda.event()], []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        queueing.append((time.perf_counter() - start) * 1e6)
        marks.append(cuda.event())
    marks[-1].synchronize()
    device_us = statistics.median(a.elapsed_time(b) * 1e3 for a, b in pairwise(marks))
    return Timing(device_us, min(queueing))


def _tensors(layer: Conv, device: int) -> dict[str, Tensor]:
    """Scaled so that results are about 1 and cannot overflow. The user's seed is not touched."""
    where = cuda.device(device)
    draw = torch.Generator(where).manual_seed(0)
    shapes = shapes_of(layer)
    terms = layer.flops / 2 / math.prod(shapes[OPERANDS[layer.pass_][2]][0])
    scale = min(1, terms**-0.25)
    return {
        name: cuda.empty(*shape, DTYPES[layer.dtype]).normal_(0, scale, generator=draw)
        for name, shape in shapes.items()
    }


class _Race:
    def __init__(self, layer: Conv, device: int) -> None:
        self._device = device
        self._tolerance = TOLERANCES[layer.dtype]
        self._tensors = _tensors(layer, device)
        self._result = self._tensors[OPERANDS[layer.pass_][2]]
        own = partial(native.run, layer, **self._tensors)
        self._expected = own()
        self._calls: dict[str, Callable[[], object]] = {PYTORCH: own}
        self.timings = {PYTORCH: _timed(own, 1, 0)}
        self.plans: dict[str, Plan] = {}

    def enter(self, plan: Plan) -> None:
        """An engine that fails, or whose result is not PyTorch's, is left out."""
        call = partial(launch, plan, self._device, **self._tensors)
        norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
        self._result.fill_(math.nan)
        with suppress(SeerError, torch.OutOfMemoryError):
            call()
            error = norm(self._result.sub_(self._expected))
            if error <= self._tolerance * norm(self._expected):
                self.timings[plan.candidate] = _timed(call, 1, 0)
                self._calls[plan.candidate], self.plans[plan.candidate] = call, plan

    def run(self) -> None:
        """Two rounds, so that a clock that is still rising favours none."""
        for _ in range(2):
            best_us = min(timing.device_us for timing in self.timings.values())
            for name, (device_us, host_us) in list(self.timings.items()):
                queued_us = device_us - host_us
                if queued_us < min(_SLOW_US, _HOPELESS * best_us):
                    repeats = max(1, min(_REPEATS, int(_ROUND_US / max(device_us, host_us, 1))))
                    new = _timed(self._calls[name], repeats, host_us)
                    self.timings[name] = Timing(*map(min, new, (device_us, host_us)))

    def fastest(self) -> Plan | None:
        """In a loop of such calls, where the host may be what holds them up."""
        own_us = max(self.timings[PYTORCH])

        def cost(plan: Plan) -> tuple[bool, float]:
            timing = self.timings[plan.candidate]
            return timing.host_us > 1.5 * own_us, timing.device_us

        return min(self.plans.values(), key=cost, default=None)


def _built(builder: Builder, names: Iterable[str]) -> Iterable[Plan]:
    for name in names:
        with suppress(RefusedError):
            yield builder.build(name)


def tune(
    builder: Builder,
    device: int,
    model: Model | None,
    top: int,
    limited: bool,
    also: Sequence[str] = (),
) -> tuple[Pick, Plan | None]:
    """The winner among PyTorch's choice, the model's `top` that can run, and the engines `also`.

    PyTorch's modes must be the problem's. Raises OutOfMemoryError if the tensors do not fit.
    """
    with torch.no_grad(), torch.autocast(cuda.device(device).type, enabled=False):
        race = _Race(builder.layer, device)
        tried: set[str] = set()

        def enter(names: Iterable[str], most: int | None = None) -> None:
            for plan in islice(_built(builder, (n for n in names if n not in tried)), most):
                tried.add(plan.candidate)
                race.enter(plan)

        enter(also)
        trusted = False
        if model:
            ((estimates, extrapolated),) = offers.proposals(model, [builder.conv], builder.terms)
            enter((item.candidate for item in estimates), top)
            race.run()
            if (best := race.fastest()) and estimates and not extrapolated:
                device_us, host_us = race.timings[best.candidate]
                trusted = device_us < _SURPRISE * estimates[0].time_us + host_us
        if not trusted:
            enter(builder.listed(LISTED))
            race.run()

    best, own_us = race.fastest(), round(race.timings[PYTORCH].device_us, 1)
    if best is None:
        return Pick(PYTORCH, own_us, own_us), None
    first = builder.listed(1) if limited and native.uses_cudnn(builder.layer, device) else []
    barred = bool(first) and offers.over_limit(builder, first[0])
    best_us = round(race.timings[best.candidate].device_us, 1)
    if not barred and best_us >= _CLEARLY * own_us:
        return Pick(PYTORCH, own_us, own_us), None
    against = None if barred else own_us
    return Pick(best.candidate, best_us, against, best.workspace_bytes, best.compiled), best
