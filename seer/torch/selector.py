"""Give each call its route, from choices that all layers with the same problem share.

This module keeps those choices, and says when they may be made. `selection` makes them.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from seer.core.errors import InputError, SeerError
from seer.core.problem import Conv
from seer.plans.builder import PlanBuilder
from seer.plans.pick_file import PickFile
from seer.torch import cuda, failures
from seer.torch.calls import ConvCall
from seer.torch.gpus import GpuContext, load_user_model
from seer.torch.options import OptimizeOptions
from seer.torch.passes import ExecutionRoute, PassChoice
from seer.torch.selection.budget import TIMING_MEMORY_SHARE, TimingBudget
from seer.torch.selection.choosing import EngineChooser
from seer.torch.selection.precompiled import PrecompiledChoice
from seer.torch.selection.refining import Refinement
from seer.torch.selection.saved import SavedPicks

__all__ = ["TIMING_MEMORY_SHARE", "EngineSelector", "TimingBudget", "budget"]

MAX_PROBLEMS = 10_000
"""How many problems keep their plans. PyTorch's own plan cache has the same size."""
DYNAMIC_CALLS = 3
"""With `dynamic`, a size counts as recurring from a layer's third call with it."""

_SIZES_PER_DOUBLING, _MAX_DOUBLINGS = 4, 4

_ProblemKey = tuple[int, Conv, bool, bool]
"""The device, the problem, whether it must be deterministic, and `PassChoice.with_bias`."""

budget = TimingBudget()
"""All selectors of the process share this, and so does the timing of layouts."""


def _fallback_route(call: ConvCall, reason: str, cacheable: bool = True) -> ExecutionRoute:
    choices = {pass_: PassChoice(reason=reason) for pass_ in call.passes}
    return ExecutionRoute(call, choices, cacheable=cacheable)


class EngineSelector:
    """The options, choices and pick file that the modules of one `optimize` or `enable` share.

    `route` chooses at once, without timing. Where that choice is provisional, `refine` replaces it.
    """

    def __init__(self, options: OptimizeOptions) -> None:
        self.options = options
        self.warn_once = failures.Warner()
        self.picks = SavedPicks(options, self.warn_once)
        self._lock = threading.RLock()
        self._choosers: dict[int, EngineChooser] = {}
        self._choices: OrderedDict[_ProblemKey, PassChoice] = OrderedDict()
        self._refined_sizes = Counter[object]()

    @property
    def hits(self) -> int:
        return self.picks.hits

    @property
    def misses(self) -> int:
        return self.picks.misses

    @property
    def pick_file(self) -> PickFile | None:
        return self.picks.file

    def check_files(self) -> None:
        """Raise InputError if a pick file or a model that the user named cannot be read."""
        if isinstance(self.options.picks, str):
            self.picks.file = PickFile(Path(self.options.picks))
        if isinstance(self.options.predictor, str):
            load_user_model(self.options.predictor)

    def chooser(self, device: int) -> EngineChooser:
        if device not in self._choosers:
            self._choosers[device] = EngineChooser(device, self.options, self.picks, self.warn_once)
        return self._choosers[device]

    def gpu(self, device: int) -> GpuContext:
        return self.chooser(device).gpu

    def builder(self, device: int, problem: Conv, deterministic: bool) -> PlanBuilder:
        return self.chooser(device).builder(problem, deterministic)

    def route(self, call: ConvCall) -> ExecutionRoute:
        """Decide how each pass of a call runs. If that fails, they all fall back to PyTorch."""
        # A deterministic call that PyTorch has run once must stay with PyTorch.
        try:
            with self._lock, cuda.on_device(call.device):
                if cuda.is_capturing():
                    reason = "its shape was first seen during CUDA graph capture: warm it up first"
                    return _fallback_route(call, reason, cacheable=call.deterministic)
                return self._route(call)
        except torch.OutOfMemoryError:
            reason = "there was no memory to select an engine"
            return _fallback_route(call, reason, cacheable=call.deterministic)
        except Exception as error:
            return _fallback_route(call, failures.report(error))

    def _route(self, call: ConvCall) -> ExecutionRoute:
        try:
            chooser = self.chooser(call.device)
        except SeerError as error:
            self.warn_once("cuDNN", f"PyTorch runs every convolution: {error}")
            return _fallback_route(call, str(error))
        try:
            problems = call.problems(chooser.gpu.handle.gpu.has_tf32)
        except InputError as error:
            return _fallback_route(call, str(error))
        keys = self._keys(call, problems)
        if new := [problem for problem in problems if keys[problem] not in self._choices]:
            first = chooser.first_choices(new, *keys[new[0]][2:])
            self._choices.update(zip((keys[problem] for problem in new), first, strict=True))
        for key in keys.values():
            self._choices.move_to_end(key)
        choices = {problem.pass_: self._choices[key] for problem, key in keys.items()}
        while len(self._choices) > MAX_PROBLEMS:
            self._choices.popitem(last=False)
        return ExecutionRoute(call, choices, self)

    def _keys(self, call: ConvCall, problems: Sequence[Conv]) -> dict[Conv, _ProblemKey]:
        with_bias = call.has_bias and any(map(self.chooser(call.device).may_fuse_bias, problems))
        return {item: (call.device, item, call.deterministic, with_bias) for item in problems}

    def choose_precompiled(self, device: int, calls: Iterable[ConvCall], may_time: bool) -> None:
        """Choose for calls that only seer's own layouts bring about, before PyTorch meets them."""
        with self._lock:
            chooser, attempts = self.chooser(device), dict[_ProblemKey, PrecompiledChoice]()
            for call in calls:
                with suppress(InputError):
                    problems = call.problems(chooser.gpu.handle.gpu.has_tf32)
                    for problem, key in self._keys(call, problems).items():
                        if key not in self._choices and key not in attempts:
                            attempts[key] = PrecompiledChoice(chooser, problem, key[-1], may_time)
            for key, attempt in attempts.items():
                if choice := attempt.decide(budget):
                    self._choices[key] = choice

    def calls_before_refining(self, call: ConvCall) -> int:
        """Return at which of a layer's calls with one size its provisional choices are refined.

        A layer that runs several times in a step seems to repeat every size. So the more of a
        layer's sizes have been refined, the more often the next one must come.
        """
        options = self.options
        # PyTorch's engine may break a workspace limit, so it must not run in the meantime.
        if options.measure or (options.workspace is not None and not options.dynamic):
            return 1
        doublings = self._refined_sizes[call.weight_size, call.parameters] // _SIZES_PER_DOUBLING
        return (DYNAMIC_CALLS if options.dynamic else 2) << min(doublings, _MAX_DOUBLINGS)

    def refine(self, call: ConvCall, routes: Iterable[ExecutionRoute]) -> None:
        """Replace those provisional choices of the routes that are this selector's."""
        choices = dict.fromkeys(
            choice
            for route in routes
            for choice in route.choices.values()
            if route.selector is self and choice.is_provisional
        )
        if not choices:
            return
        with self._lock, cuda.on_device(call.device):
            if cuda.is_capturing():
                message = "a CUDA graph was captured before its engines were chosen"
                self.warn_once("capture", f"{message}: run the step a few times first")
                return
            for choice in choices:
                try:
                    if choice.is_provisional:
                        Refinement(self.chooser(call.device), choice, budget).run()
                except Exception as error:
                    choice.reason, choice.is_provisional = failures.report(error), False
            is_done = not any(choice.is_provisional for choice in choices)
            self._refined_sizes[call.weight_size, call.parameters] += is_done
