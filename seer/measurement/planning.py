"""Choose a task's candidates, and have cuDNN build a plan for each. Nothing is launched here."""

import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from ctypes import c_void_p
from functools import partial
from typing import NamedTuple

from seer.core.candidates import ALGORITHMS, level_of, parse_engine
from seer.core.problem import Conv, as_cudnn_runs_it, problem_id
from seer.core.records import Measurement, Status
from seer.cuda.cudnn import CudnnError
from seer.cuda.engines import RUNTIME_COMPILATION, EngineConfig, OperationGraph, exclusion_reason
from seer.cuda.legacy_api import AlgorithmRank, LegacyProblem
from seer.generation.splits import split_of
from seer.measurement.job import Fault, MeasureConfig, MeasureTask

MAX_COMPILED = 4
"""The most runtime-compiled engines built for one problem, so that none stalls the run for long."""

_NONDETERMINISTIC = {("dgrad", "ALGO_0"), ("wgrad", "ALGO_0"), ("wgrad", "ALGO_3")}
"""The nondeterministic algorithms in cuDNN's documentation, for those that its heuristic omits."""

BindCall = Callable[[c_void_p, Mapping[str, int], int], Callable[[], object]]
"""A function from a handle, the tensors' addresses and a workspace to a call that can be timed."""


class PlannedCandidate(NamedTuple):
    """A candidate's measurement so far, and the means to run it."""

    measurement: Measurement
    bind: BindCall | None = None
    """None if the candidate cannot run, in which case the measurement says why."""


def record_error(measurement: Measurement, error: CudnnError) -> None:
    """Set a measurement's status and reason from a cuDNN error."""
    measurement.reason = str(error)
    if error.is_unsupported:
        measurement.status = Status.UNSUPPORTED
    else:
        measurement.status = Status.NO_MEMORY if error.is_out_of_memory else Status.FAILED


class CompileBudget:
    """A limit on compile time, as a share of the time that measuring has run.

    cuDNN's first pick may use the whole share, and the engines behind it half. All of a build
    counts, whichever thread makes it: cuDNN compiles one at a time, and timing stalls meanwhile.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._start = time.monotonic()
        self.spent_s = 0.0
        self.lock = threading.Lock()
        """A thread holds this from asking `allows` until it has added its build to `spent_s`."""

    def allows(self, rank: int) -> bool:
        share = self._share if rank == 1 else self._share / 2
        return self.spent_s < share * (time.monotonic() - self._start)


class CandidatePlanner:
    """The planner of one task, on one thread's cuDNN handle.

    `faults` holds the candidates that ended earlier workers. `announce` gets each candidate's name
    before cuDNN is called for it, so that a crash can be attributed.
    """

    def __init__(
        self,
        task: MeasureTask,
        config: MeasureConfig,
        handle: c_void_p,
        budget: CompileBudget,
        faults: Mapping[str, Fault],
        announce: Callable[[str], None],
    ) -> None:
        self._task = task
        self._conv: Conv = as_cudnn_runs_it(task.conv)
        self._config = config
        self._handle = handle
        self._budget = budget
        self._faults = faults
        self._announce = announce
        self._compiled = 0

    def plan(self) -> list[PlannedCandidate]:
        if "" in self._faults:
            return reject_task(self._task, self._faults[""].status, self._faults[""].reason)
        return [*self._algorithms(), *self._engines()]

    def _wanted(self, level: str) -> tuple[bool, list[str]]:
        """Return whether a level's default candidates are wanted, and its named ones."""
        named = [name for name in self._task.named_candidates if level_of(name) == level]
        return self._task.default_candidates and level in self._config.levels, named

    def _attempt(
        self, measurement: Measurement, prepare: Callable[[], BindCall | None]
    ) -> PlannedCandidate:
        if fault := self._faults.get(measurement.candidate):
            measurement.status, measurement.reason = fault.status, fault.reason
            return PlannedCandidate(measurement)
        self._announce(measurement.candidate)
        try:
            return PlannedCandidate(measurement, prepare())
        except CudnnError as error:
            record_error(measurement, error)
            return PlannedCandidate(measurement)

    def _algorithms(self) -> Iterator[PlannedCandidate]:
        use_defaults, named = self._wanted("algo")
        names = ALGORITHMS[self._conv.pass_] if use_defaults else named
        if not names:
            return
        try:
            problem = LegacyProblem(self._conv)
        except CudnnError as error:
            yield from _all_failed(list(names), error)
            return
        try:
            ranked = problem.heuristic(self._handle)
        except CudnnError:
            ranked = {}
        ranks = {algo: entry.rank for algo, entry in ranked.items()}
        for name in names:
            algo = ALGORITHMS[self._conv.pass_].index(name)
            measurement = Measurement(name, cudnn_rank=ranks.get(algo))
            prepare = partial(self._prepare_algorithm, problem, ranked, measurement)
            yield self._attempt(measurement, prepare)

    def _prepare_algorithm(
        self, problem: LegacyProblem, ranked: dict[int, AlgorithmRank], measurement: Measurement
    ) -> BindCall:
        algo = ALGORITHMS[self._conv.pass_].index(measurement.candidate)
        size = measurement.workspace_bytes = problem.workspace_bytes(self._handle, algo)
        documented = (self._conv.pass_, measurement.candidate) not in _NONDETERMINISTIC
        measurement.deterministic = ranked[algo].deterministic if algo in ranked else documented
        return partial(problem.bind, algo, size)

    def _engines(self) -> Iterator[PlannedCandidate]:
        use_defaults, named = self._wanted("engine")
        if not use_defaults and not named:
            return
        self._announce("")
        try:
            graph = OperationGraph(self._conv, self._handle)
        except CudnnError as error:
            yield from _all_failed(named, error)
            return
        listed: dict[str, EngineConfig] = {}
        top, later = self._counts() if use_defaults else (0, 0)
        for engine_config in graph.heuristic_configs():
            listed[str(engine_config.engine)] = engine_config
            # Stop early, since reading an entry costs as much as building a plan.
            if not later and len(listed) >= top and all(name in listed for name in named):
                break
        ranks = {name: rank for rank, name in enumerate(listed, 1)}
        chosen = self._choose(list(listed), top, later)
        for name in dict.fromkeys([*chosen, *named]):
            measurement = Measurement(name, cudnn_rank=ranks.get(name))
            prepare = partial(self._prepare_engine, graph, listed.get(name), measurement)
            yield self._attempt(measurement, prepare)

    def _counts(self) -> tuple[int, int]:
        """Return how many engines to time from the top of the heuristic's list, and from later."""
        config = self._config
        if split_of(self._task.conv) == "test":
            return config.test_engines, 0
        return config.engines, config.later_engines

    def _choose(self, listed: list[str], top: int, later: int) -> list[str]:
        """Return the top of the heuristic's list, and random others."""
        rest, rng = listed[top:], random.Random(problem_id(self._task.conv))
        picked = set(rng.sample(rest, min(len(rest), later)))
        return listed[:top] + [name for name in rest if name in picked]

    def _prepare_engine(
        self, graph: OperationGraph, engine_config: EngineConfig | None, measurement: Measurement
    ) -> BindCall | None:
        engine_config = engine_config or graph.configure(parse_engine(measurement.candidate))
        measurement.notes = "|".join(engine_config.notes) or None
        measurement.deterministic = "nondeterministic" not in engine_config.notes
        if reason := exclusion_reason(engine_config.notes, self._conv.dtype):
            measurement.status, measurement.reason = Status.UNSUPPORTED, reason
            return None
        if RUNTIME_COMPILATION not in engine_config.notes:
            plan = graph.plan(engine_config)
        else:
            with self._budget.lock:
                if not self._may_compile(measurement):
                    measurement.status = Status.SKIPPED
                    measurement.reason = "the share of the budget for compiling was spent"
                    return None
                start = time.perf_counter()
                try:
                    plan = graph.plan(engine_config)
                finally:
                    seconds = time.perf_counter() - start
                    self._budget.spent_s += seconds
            measurement.build_ms = round(seconds * 1e3, 1)
        measurement.workspace_bytes = plan.workspace_bytes
        return plan.bind

    def _may_compile(self, measurement: Measurement) -> bool:
        if measurement.candidate in self._task.named_candidates:
            return True
        self._compiled += 1
        return self._compiled <= MAX_COMPILED and self._budget.allows(measurement.cudnn_rank or 0)


def _all_failed(names: list[str], error: CudnnError) -> Iterator[PlannedCandidate]:
    for name in names:
        measurement = Measurement(name)
        record_error(measurement, error)
        yield PlannedCandidate(measurement)


def reject_task(task: MeasureTask, status: str, reason: str) -> list[PlannedCandidate]:
    """Return the algorithms and named candidates of a task that cannot run, all with one status."""
    algorithms = ALGORITHMS[as_cudnn_runs_it(task.conv).pass_] if task.default_candidates else ()
    names = dict.fromkeys([*algorithms, *task.named_candidates])
    return [PlannedCandidate(Measurement(name, status, reason)) for name in names]
