"""Replace a provisional choice: time its engines, then the rewrites that may beat the best one."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from seer.core.torch_private import get_cudnn_benchmark
from seer.plans.builder import Plan, PlanBuilder
from seer.plans.pick_file import PYTORCH, PickKey
from seer.plans.rewrite_plans import RewritePlan
from seer.torch import autotuner, cuda
from seer.torch.autotuner import TuningResult
from seer.torch.passes import PassChoice
from seer.torch.rewriting import tuning as rewrite_tuning
from seer.torch.selection.budget import TIMING_MEMORY_SHARE, TimingBudget
from seer.torch.selection.choosing import EngineChooser
from seer.torch.selection.saved import shortlist_of
from seer.torch.shortlist import Shortlist


class Refinement:
    """One attempt at a provisional choice. It stays provisional while the budget is spent."""

    def __init__(
        self,
        chooser: EngineChooser,
        choice: PassChoice,
        budget: TimingBudget,
        builder: PlanBuilder | None = None,
    ) -> None:
        assert choice.problem
        self._chooser, self._choice, self._budget = chooser, choice, budget
        self._options = chooser.options
        self._builder = builder or chooser.builder(choice.problem)
        self._keys = chooser.picks.keys(self._builder, choice.with_bias)

    def run(self) -> None:
        chooser, choice = self._chooser, self._choice
        # Another process may have timed it by now.
        saved = chooser.picks.find(self._builder, choice.with_bias)
        if (is_final := bool(saved and saved.is_final)) or not choice.rewrites:
            deferred, choice.deferred, choice.rewrites = choice.deferred, None, ()
            chooser.picks.hits += bool(saved and not deferred)
            self._choose_engine(saved or deferred)
            if not (choice.is_provisional or is_final or self._options.measure == 0):
                chooser.find_rewrites([choice], self._builder.constraints)
        if choice.rewrites and self._has_time():
            self.time_rewrites()

    def _has_time(self) -> bool:
        return bool(self._options.measure) or not self._budget.is_spent()

    def _choose_engine(self, shortlist: Shortlist | None) -> None:
        """Apply a known shortlist, or else a prediction that `dynamic` put off, or else time it."""
        options, choice, plan = self._options, self._choice, None
        if not shortlist and options.dynamic and not options.measure:
            (predicted,) = self._chooser.predict([self._builder], is_dynamic=False)
            shortlist = predicted if predicted.basis or options.measure == 0 else None
        if not shortlist and not self._has_time():
            choice.reason = "the time for automatic timing is spent for now"
            return
        if not shortlist:
            try:
                shortlist, plan = self._time(self._keys[-1], autotuner.tune)
            except torch.OutOfMemoryError:
                shortlist = self._without_memory()
        self._chooser.apply(choice, shortlist, self._builder, plan)
        choice.is_provisional = False

    def _without_memory(self) -> Shortlist:
        """Return what runs a problem that could not be timed. `measure` has not predicted yet."""
        if self._options.measure:
            self._chooser.warn_once("memory", "some layers were not measured, for lack of memory")
            (predicted,) = self._chooser.predict([self._builder], self._options.dynamic)
            if predicted.basis:
                return predicted
        return Shortlist(reason="there was too little memory to time its engines")

    def time_rewrites(self) -> None:
        choice = self._choice
        best = choice.launcher.plan if choice.launcher else None
        contenders = best, choice.rewrites, choice.with_bias
        with suppress(torch.OutOfMemoryError):
            shortlist, plan = self._time(self._keys[0], rewrite_tuning.tune, *contenders)
            self._chooser.apply(choice, shortlist, self._builder, plan)
        choice.rewrites, choice.is_provisional = (), False

    def _time(
        self, key: PickKey, tune: Callable[..., TuningResult], *contenders: object
    ) -> tuple[Shortlist, Plan | RewritePlan | None]:
        """Call one of the two `tune` functions within the budgets, and save its winner."""
        chooser, choice, device = self._chooser, self._choice, self._chooser.device
        is_automatic = not self._options.measure
        memory = TIMING_MEMORY_SHARE * cuda.unused_bytes(device) if is_automatic else math.inf
        cuda.record_event().synchronize()  # The user's own kernels do not count against the budget.
        start = time.monotonic()
        try:
            pick, plan, is_steady, lacked_memory = tune(
                self._builder, device, chooser.gpu, self._options, *contenders, memory_bytes=memory
            )
        finally:
            self._budget.spent_s += (time.monotonic() - start) * is_automatic
        # With `cudnn.benchmark`, PyTorch's win says nothing about a process that has it off.
        is_benchmarks_win = get_cudnn_benchmark() and pick.candidate == PYTORCH
        choice.may_save &= is_steady and not lacked_memory and not is_benchmarks_win
        if choice.may_save:
            chooser.picks.add(key, pick)
        return shortlist_of(pick, "measured", is_final=key.rewrites), plan
