"""Time a few engines of one problem beside a baseline, check the winner's result, and return it.

This is the one procedure behind `Planner`, whose baseline is cuDNN's first choice, and behind
`seer.torch`, whose baseline is PyTorch's own call. Each gives it a `Testbed`.

Calls are timed in rounds, and the host waits for the device once in each. The first round loads an
engine's kernels, and the second shows how long the host takes to enqueue it. The last two repeat
the calls that may still win. They all take turns, so that a rising GPU clock favours none.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from seer.core.errors import SeerError
from seer.core.problem import Conv
from seer.cuda.driver import NoDeviceMemoryError
from seer.cuda.tensors import OPERANDS, conv_tensor_layouts
from seer.plans.builder import CudnnHandle, Plan, PlanBuilder
from seer.plans.rewrite_plans import RewritePlan
from seer.prediction.gains import MIN_GAIN_US

HEURISTIC_ENGINES = 10
"""How many engines of cuDNN's list are timed if nothing else can be relied on."""
_PROPOSED_ENGINES, _ALL_ENGINES = 3, 6
"""How many engines of a short list are the model's, and how many it has with cuDNN's."""
_WORTH_COMPILING = 0.9
"""A short list has a compiled engine only if it should take this share of the best time so far."""

_SINGLE_ROUNDS, _REPEATED_ROUNDS = 2, 2
_MAX_REPEATS = 5
_ROUND_US = 1500
"""Slow calls get fewer repeats, so that one engine's round takes about this long."""
_SLOW_US = 5000
"""A call this slow needs no repeats."""
_USUAL_HOST_US = 150
"""The host time that is allowed for a call until its own is known."""
_PRUNE_FACTOR = 1.5
"""An engine that is this many times slower than the best is not timed again."""
_NOISE = 0.02
"""The relative difference below which two timings count as equal."""
_STEADY_FACTOR, _STEADY_US = 1.1, 3
"""Two rounds of a call agree if they are within this factor, after this much is taken off."""
_TOLERANCES = {"fp32": 1e-4, "tf32": 2e-3, "fp16": 4e-3, "bf16": 3e-2}
"""The largest error allowed, relative to the baseline's result and in the Euclidean norm."""
_MAXIMUM_SLACK = 4
"""The error in the maximum norm may be this many times as large."""

GUARD_BYTES = 1 << 16
"""A testbed keeps this much memory after the result, and a call that writes there is wrong."""

Call = Callable[[], object]


class CallTime(NamedTuple):
    """How long one call runs on the device, and how long the host takes to enqueue it."""

    device_us: float
    host_us: float


HostGain = Callable[[CallTime, CallTime], float]
"""A function like `Testbed.host_gain_us`."""


class Norms(NamedTuple):
    """Two norms of one tensor."""

    euclidean: float
    maximum: float


class Event(Protocol):
    """A CUDA event, with PyTorch's names for its methods."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, later: Any, /) -> float:
        """Return the milliseconds until a later event."""


class Testbed(Protocol):
    """One problem's random tensors on a GPU, and a stream to run calls on them."""

    def run_baseline(self) -> None:
        """Enqueue the baseline, and keep its result."""

    def bind(self, plan: Plan) -> Call:
        """Return a function that enqueues a plan. Both raise SeerError if it cannot run.

        That is NoDeviceMemoryError if its workspace does not fit.
        """

    def compare(self, call: Call) -> tuple[Norms, Norms]:
        """Run a call on a result of NaNs. Return the norms of its error and of the right result.

        Raise SeerError if it writes past the result.
        """

    def block_stream(self, us: float) -> None:
        """Delay the work that is enqueued next by at least this long."""

    def record_event(self) -> Event: ...

    def host_gain_us(self, engine: CallTime, baseline: CallTime) -> float:
        """Return what an engine gains over the baseline on the host, which may be negative."""


class Outcome(NamedTuple):
    """The winner of a problem. If that is the baseline, there is no plan and no gain."""

    plan: Plan | RewritePlan | None
    time_us: float
    baseline_us: float
    gain_us: float
    is_steady: bool
    """False if the rounds disagree so much that another call may be the fastest."""
    lacked_memory: bool
    """Whether an engine was left out that would be timed if more of the GPU's memory were free."""


def input_scale(problem: Conv) -> float:
    """Return the standard deviation of inputs whose results are about 1, and cannot overflow."""
    result = conv_tensor_layouts(problem)[OPERANDS[problem.pass_][2]]
    return min(1, math.pow(problem.flops / 2 / result.elements, -0.25))


def _call_time(events: Sequence[Event], host_us: float) -> CallTime:
    return CallTime(
        statistics.median(a.elapsed_time(b) * 1e3 for a, b in pairwise(events)), host_us
    )


class _Contender:
    """The baseline, an engine or a rewrite, with its timings."""

    def __init__(
        self, call: Call, plan: Plan | RewritePlan | None = None, host_gain: HostGain | None = None
    ) -> None:
        self.call, self.plan, self.host_gain = call, plan, host_gain
        self.is_checked = plan is None
        self.rounds_left = _SINGLE_ROUNDS + _REPEATED_ROUNDS
        self.best = CallTime(math.inf, math.inf)
        self.rounds: list[tuple[float, float]] = []
        """The least and the most that the device can have taken for a call, in each round."""

    def add_round(self, timing: CallTime) -> None:
        # Until its host time is known, the device may have had to wait for a call.
        waited_us = timing.host_us if len(self.rounds) < _SINGLE_ROUNDS else 0
        self.rounds.append((timing.device_us - waited_us, timing.device_us))
        self.best = CallTime(*map(min, self.best, timing))
        self.rounds_left -= 1
        if len(self.rounds) == _SINGLE_ROUNDS and self.is_slow:
            self.rounds_left = 0

    @property
    def least_us(self) -> float:
        return min((least_us for least_us, _ in self.rounds), default=0)

    @property
    def is_slow(self) -> bool:
        return self.least_us >= _SLOW_US

    def has_lost(self, limit_us: float) -> bool:
        """Return whether it is over a limit. One stall must not put a quick engine out."""
        return self.least_us > limit_us and (len(self.rounds) > 1 or self.is_slow)

    def disagreement(self) -> float:
        """Return the factor by which the last two rounds differ."""
        least, most = zip(*self.rounds[-2:], strict=True)
        return float(max(least) / (min(most) + _STEADY_US))


class Tuner:
    """The timings of one problem. Creating it times the baseline, whose errors are not caught."""

    def __init__(
        self,
        handle: CudnnHandle,
        builder: PlanBuilder,
        testbed: Testbed,
        workspace_bytes: float = math.inf,
        baseline_may_win: bool = True,
    ) -> None:
        """`workspace_bytes` is the memory that there is for a workspace while timing."""
        problem, limits = builder.problem, builder.constraints
        self._builder = builder
        self._precompiled_builder = PlanBuilder(handle, problem, limits._replace(may_compile=False))
        self._workspace_bytes, self._gpu_bytes = workspace_bytes, handle.gpu.memory_bytes
        self._lacked_memory = False
        self._testbed = testbed
        self._baseline = _Contender(testbed.run_baseline)
        self.baseline_may_win = baseline_may_win
        self._engines: dict[str, _Contender] = {}
        self._built: set[str] = set()
        for _ in range(_SINGLE_ROUNDS):
            self._time_round([self._baseline])

    @property
    def baseline_us(self) -> float:
        return self._baseline.best.device_us

    def add_engines(
        self, names: Iterable[str], limit: float = math.inf, may_compile: bool = True
    ) -> int:
        """Add the first `limit` new engines that build, and return how many there are."""
        builder, count = self._builder if may_compile else self._precompiled_builder, 0
        for name in names:
            if count < limit and name not in self._built:
                with suppress(SeerError):
                    plan = builder.build(name)
                    self._built.add(name)
                    count += self.add_plan(plan, partial(self._testbed.bind, plan))
        return count

    def add_plan(
        self, plan: Plan | RewritePlan, bind: Callable[[], Call], host_gain: HostGain | None = None
    ) -> bool:
        """Add the call that `bind` returns, and return whether there is memory for its workspace.

        `host_gain` replaces the testbed's, for a call that takes the host longer here than in use.
        """
        if plan.workspace_bytes <= self._workspace_bytes:
            with suppress(NoDeviceMemoryError):
                self._engines[plan.candidate] = _Contender(bind(), plan, host_gain)
                self._ask_for_more_rounds()
                return True
        self._lacked_memory |= plan.workspace_bytes < self._gpu_bytes
        return False

    def _ask_for_more_rounds(self) -> None:
        for contender in (self._baseline, *self._engines.values()):
            if not contender.is_slow:
                contender.rounds_left = max(contender.rounds_left, _REPEATED_ROUNDS)

    def add_short_list(self, proposals: Mapping[str, float], listed: Sequence[str]) -> None:
        """Add the engines that are worth their start-up time, of a model's and of cuDNN's list.

        `proposals` has the predicted times, best first. Compiling an engine takes as long as
        timing ten problems, so only the first proposal may need it.
        """
        count = self.add_engines(proposals, _PROPOSED_ENGINES, may_compile=False)
        self.add_engines(listed, _ALL_ENGINES - count if count else math.inf, may_compile=False)
        if (first := next(iter(proposals), None)) and first not in self._built:
            self._settle()
            # The predictions may be another GPU's, so the timed proposals give their scale.
            timed = proposals.keys() & self._engines.keys()
            ratios = [self._engines[name].best.device_us / proposals[name] for name in timed]
            expected_us = proposals[first] * min(ratios, default=1)
            has_room = expected_us < self.baseline_us - MIN_GAIN_US or not self.baseline_may_win
            if has_room and expected_us < _WORTH_COMPILING * self._lowest_cost_us():
                self.add_engines([first])

    def fastest_engine_us(self) -> float:
        """Time the engines so far, and return the device time of the fastest."""
        self._settle()
        return min((engine.best.device_us for engine in self._engines.values()), default=math.inf)

    def time_alone(self, call: Call, check: bool = True) -> tuple[float, bool]:
        """Return the device time of a call that takes no part, and whether its result is right."""
        contender = _Contender(call)
        while contender.rounds_left:
            enqueued = self._enqueue(contender)
            self._testbed.record_event().synchronize()
            contender.add_round(_call_time(*enqueued))
        return contender.best.device_us, not check or self._is_right(call)

    def outcome(self) -> Outcome:
        """Time the engines so far, and return the winner. Doubt costs two more rounds."""
        winner = self._settle()
        if not self._is_steady(winner):
            for contender in (self._baseline, *self._engines.values()):
                contender.rounds_left = max(contender.rounds_left, _REPEATED_ROUNDS)
            winner = self._settle()
        gain_us = self._gain_us(winner) if winner.plan else 0.0
        times_us = (round(us, 1) for us in (winner.best.device_us, self.baseline_us, gain_us))
        return Outcome._make((winner.plan, *times_us, self._is_steady(winner), self._lacked_memory))

    def _settle(self) -> _Contender:
        """Time all that may still win, and return the best whose result is right."""
        while True:
            while due := self._due():
                self._time_round(due)
            leader = self._leader()
            if leader.is_checked or self._check(leader):
                return leader
            self._drop(leader)

    def _due(self) -> list[_Contender]:
        """Return the contenders of the next round. Those that joined late catch up first."""
        if not self._engines:
            return []
        limit_us = _PRUNE_FACTOR * self._lowest_cost_us()
        # The baseline is timed again even if it has lost, since the gain is relative to it.
        alive = [self._baseline, *(e for e in self._engines.values() if not e.has_lost(limit_us))]
        most = max(contender.rounds_left for contender in alive)
        return [contender for contender in alive if contender.rounds_left == most > 0]

    def _time_round(self, contenders: Sequence[_Contender]) -> None:
        enqueued = {}
        for contender in contenders:
            try:
                enqueued[contender] = self._enqueue(contender)
            except SeerError as error:
                if contender is self._baseline:
                    raise
                self._lacked_memory |= isinstance(error, NoDeviceMemoryError)
                self._drop(contender)
        self._testbed.record_event().synchronize()
        for contender, (events, host_us) in enqueued.items():
            contender.add_round(_call_time(events, host_us))

    def _enqueue(self, contender: _Contender) -> tuple[list[Event], float]:
        """Enqueue a round's calls on a blocked stream, so that device time excludes host time."""
        repeats, expected_host_us = 1, float(_USUAL_HOST_US)
        if len(contender.rounds) >= _SINGLE_ROUNDS:
            repeats = max(1, min(_MAX_REPEATS, int(_ROUND_US / max(*contender.best, 1))))
            expected_host_us = contender.best.host_us
        self._testbed.block_stream(1.5 * repeats * expected_host_us + 100)
        events, host_us = [self._testbed.record_event()], math.inf
        for _ in range(repeats):
            start = time.perf_counter()
            contender.call()
            host_us = min(host_us, (time.perf_counter() - start) * 1e6)
            events.append(self._testbed.record_event())
        return events, host_us

    def _is_right(self, call: Call) -> bool:
        error, right = self._testbed.compare(call)
        tolerance = _TOLERANCES[self._builder.problem.dtype]
        return (
            error.euclidean <= tolerance * right.euclidean
            and error.maximum <= _MAXIMUM_SLACK * tolerance * right.maximum
        )

    def _check(self, engine: _Contender) -> bool:
        try:
            engine.is_checked = self._is_right(engine.call)
        except SeerError as error:
            self._lacked_memory |= isinstance(error, NoDeviceMemoryError)
        return engine.is_checked

    def _drop(self, engine: _Contender) -> None:
        self._engines = {name: kept for name, kept in self._engines.items() if kept is not engine}

    def _gain_us(self, engine: _Contender) -> float:
        host_gain = engine.host_gain or self._testbed.host_gain_us
        return (
            self.baseline_us - engine.best.device_us + host_gain(engine.best, self._baseline.best)
        )

    def _costs_us(self) -> dict[_Contender, float]:
        """Return the device time of each timed call that may win, plus its loss on the host."""
        costs = {self._baseline: self.baseline_us} if self.baseline_may_win else {}
        for engine in self._engines.values():
            if engine.rounds:
                costs[engine] = max(engine.best.device_us, self.baseline_us - self._gain_us(engine))
        return costs

    def _lowest_cost_us(self) -> float:
        return min(self._costs_us().values(), default=math.inf)

    def _leader(self) -> _Contender:
        """Return the engine that gains most and is no slower on the device, or the baseline."""
        engines = list(self._engines.values())
        no_slower = [e for e in engines if e.best.device_us <= self.baseline_us * (1 + _NOISE)]
        if self.baseline_may_win:
            engines = [e for e in no_slower if self._gain_us(e) > _NOISE * self.baseline_us]
        else:
            engines = no_slower or engines
        return max(engines, key=self._gain_us, default=self._baseline)

    def _is_steady(self, winner: _Contender) -> bool:
        """Return whether the rounds agree, or else no other call is within their disagreement."""
        factor = max(winner.disagreement(), self._baseline.disagreement())
        costs = self._costs_us()
        limit_us = factor * costs.pop(winner, 0)
        return factor <= _STEADY_FACTOR or all(cost_us > limit_us for cost_us in costs.values())
