"""Choose how each problem runs: from the pick file, by prediction, or by timing candidates.

The engine is chosen first. If a rewrite may beat it, the two are then timed beside each other.
"""

import functools
import math
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from msgspec.structs import replace

from seer.core.candidates import parse_rewrite
from seer.core.errors import InputError, SeerError
from seer.core.gpu_names import short_name
from seer.core.problem import Conv, element_bytes
from seer.core.torch_private import get_cudnn_benchmark
from seer.plans.builder import EngineRefusedError, Plan, PlanBuilder, PlanConstraints
from seer.plans.pick_file import PYTORCH, PickFile, PickKey, SavedPick, default_path
from seer.plans.rewrite_plans import RewritePlan, build_plan
from seer.prediction.gains import MIN_GAIN_US
from seer.rewrites.catalog import programs_for
from seer.torch import autotuner, cuda, failures, native
from seer.torch.autotuner import TuningResult
from seer.torch.calls import ConvCall, tensor_layouts
from seer.torch.gpus import GpuContext, load_user_model, open_gpu
from seer.torch.options import OptimizeOptions
from seer.torch.passes import ExecutionRoute, PassChoice
from seer.torch.rewriting import tuning as rewrite_tuning
from seer.torch.rewriting.launcher import launcher_for
from seer.torch.shortlist import RankedEngine, Shortlist, predict_shortlists, start_compiling

WORKSPACE_SHARE = 1 / 8
"""The share of the GPU's memory that one workspace may take, unless the user sets a limit."""
MAX_PROBLEMS = 10_000
"""How many problems keep their plans. PyTorch's own plan cache has the same size."""
TIMING_SECONDS, TIMING_SHARE = 20.0, 0.01
"""Automatic timing may take this long, plus this share of the time since it first ran."""
TIMING_MEMORY_SHARE = 0.5
"""The share of the GPU's unused memory that automatic timing may allocate."""
DYNAMIC_CALLS = 3
"""With `dynamic`, a size counts as recurring from a layer's third call with it."""

_SIZES_PER_DOUBLING, _MAX_DOUBLINGS = 4, 4
_BYTES_PER_US_AND_SM = 8e3
"""About how fast an elementwise kernel moves memory, from the T4 to the H100."""
_NOT_TIMED_YET = "its engines are timed if its size recurs"
_COMPILING = "its engine is being compiled, and runs if its size recurs"

_ProblemKey = tuple[int, Conv, bool, bool]
"""The device, the problem, whether it must be deterministic, and `PassChoice.with_bias`."""


class TimingBudget:
    """The time that automatic timing has used in this process."""

    def __init__(self) -> None:
        self.spent_s = 0.0
        self._start: float | None = None

    def is_spent(self) -> bool:
        self._start = self._start or time.monotonic()
        return self.spent_s >= TIMING_SECONDS + TIMING_SHARE * (time.monotonic() - self._start)


budget = TimingBudget()


def _shortlist_of(pick: SavedPick, basis: str, is_final: bool) -> Shortlist:
    if pick.candidate == PYTORCH:
        return Shortlist((), "PyTorch's own choice was the fastest", basis, pick.time_us, is_final)
    gain_us = math.inf if pick.gain_us is None else pick.gain_us
    is_compiled_engine = pick.compiled and not parse_rewrite(pick.candidate)
    engine = RankedEngine(pick.candidate, pick.time_us, gain_us, is_compiled_engine)
    return Shortlist([engine], "", basis, pick.pytorch_us, is_final)


def _first_to_compile(shortlist: Shortlist) -> str | None:
    first = next((item for item in shortlist.engines if item.gain_us > MIN_GAIN_US), None)
    return first.candidate if first and first.compiled else None


def saved_pick(file: PickFile, key: PickKey) -> SavedPick | None:
    """Return a key's pick, unless that is a rewrite which this version of seer does not offer."""
    pick = file.get(key)
    name = pick and parse_rewrite(pick.candidate)
    return None if name and name.program not in programs_for(key.problem, key.bias) else pick


def _fallback_route(call: ConvCall, reason: str, cacheable: bool = True) -> ExecutionRoute:
    choices = {pass_: PassChoice(reason=reason) for pass_ in call.passes}
    return ExecutionRoute(call, choices, cacheable=cacheable)


class EngineSelector:
    """The options, choices and pick file that the modules of one `optimize` or `enable` share.

    `route` chooses at once, without timing. Where that choice is provisional, `refine` replaces it.
    """

    def __init__(self, options: OptimizeOptions) -> None:
        self.options = options
        self.hits = self.misses = 0
        self._lock = threading.RLock()
        self._gpus: dict[int, GpuContext] = {}
        self._choices: OrderedDict[_ProblemKey, PassChoice] = OrderedDict()
        self._fixed: dict[_ProblemKey, Shortlist] = {}
        """What deterministic problems first got, which holds after their plans are dropped too."""
        self._refined_sizes = Counter[object]()
        self._warned: set[str] = set()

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

    @functools.cached_property
    def pick_file(self) -> PickFile | None:
        path = self.options.picks
        return PickFile(default_path() if path is True else Path(path)) if path else None

    def check_files(self) -> None:
        """Raise InputError if a pick file or a model that the user named cannot be read."""
        if isinstance(self.options.picks, str):
            self.pick_file = PickFile(Path(self.options.picks))
        if isinstance(self.options.predictor, str):
            load_user_model(self.options.predictor)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            failures.warn(message)

    def gpu(self, device: int) -> GpuContext:
        if device not in self._gpus:
            self._gpus[device] = open_gpu(device, self.options.predictor)
        return self._gpus[device]

    def builder(self, device: int, problem: Conv, deterministic: bool) -> PlanBuilder:
        handle, limit = self.gpu(device).handle, self.options.workspace
        workspace = handle.gpu.memory_bytes * WORKSPACE_SHARE if limit is None else limit
        constraints = PlanConstraints(workspace, deterministic, not self.options.dynamic)
        return PlanBuilder(handle, problem, constraints)

    def pick_keys(self, device: int, builder: PlanBuilder, with_bias: bool) -> list[PickKey]:
        """Return the keys whose picks can serve a problem, from the final one to the engines'."""
        handle = self.gpu(device).handle
        key = PickKey(
            gpu=short_name(handle.gpu.name),
            cudnn_version=handle.library.version,
            problem=builder.problem,
            deterministic=builder.constraints.deterministic,
            workspace_limit=self.options.workspace,
        )
        biases = dict.fromkeys([with_bias, False] * self.options.rewrites)
        return [*(replace(key, rewrites=True, bias=bias) for bias in biases), key]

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
            gpu = self.gpu(call.device).handle.gpu
        except SeerError as error:
            self.warn_once("cuDNN", f"PyTorch runs every convolution: {error}")
            return _fallback_route(call, str(error))
        try:
            problems = call.problems(gpu.has_tf32)
        except InputError as error:
            return _fallback_route(call, str(error))
        with_bias = call.has_bias and any(self.may_fuse_bias(call.device, p) for p in problems)
        keys = [(call.device, problem, call.deterministic, with_bias) for problem in problems]
        if new := [key for key in keys if key not in self._choices]:
            self._choose(new)
        for key in keys:
            self._choices.move_to_end(key)
        choices = {key[1].pass_: self._choices[key] for key in keys}
        while len(self._choices) > MAX_PROBLEMS:
            self._choices.popitem(last=False)
        return ExecutionRoute(call, choices, self)

    def _choose(self, keys: Sequence[_ProblemKey]) -> None:
        """Make the first choice for the passes of one call. They are predicted in one batch."""
        options, (device, problem, deterministic, with_bias) = self.options, keys[0]
        builders = {key: self.builder(*key[:3]) for key in keys}
        known = {
            key: self._fixed.get(key) or self._saved(device, builders[key], with_bias)
            for key in keys
        }
        unknown = [key for key in keys if not known[key]]
        self.hits += sum(bool(known[key]) and key not in self._fixed for key in keys)
        self.misses += len(unknown) * bool(options.picks)
        may_time = options.measure != 0 and not deterministic
        if unknown and may_time and options.measure:
            known |= dict.fromkeys(unknown, Shortlist())
        elif unknown:
            predicted = self._predict(device, [builders[key] for key in unknown], options.dynamic)
            known |= dict(zip(unknown, predicted, strict=True))
        # PyTorch's own kernels return contiguous results, where cuDNN's would be channels-last.
        uses_cudnn = native.uses_cudnn(problem, device)
        open_to_rewrites, to_time, gpu = [], [], self.gpu(device)
        # Engines are compiled in the background where PyTorch may run the first call meanwhile.
        may_wait = options.measure is None and options.workspace is None and not options.dynamic
        may_wait &= may_time and not gpu.handle.compiler.is_full
        for key, shortlist in known.items():
            assert shortlist
            choice = PassChoice(key[1], with_bias=with_bias)
            if not uses_cudnn and problem.layout == "nhwc":
                shortlist = Shortlist(reason="PyTorch does not run it in cuDNN, nor channels-last")
            elif may_time and shortlist.basis is None:
                choice.is_provisional = True
                shortlist = shortlist._replace(reason=_NOT_TIMED_YET)
                to_time.append(builders[key])
            elif may_wait and (name := _first_to_compile(shortlist)):
                gpu.handle.compiler.start(builders[key].cudnn_problem, name)
                choice.compiling, choice.is_provisional = shortlist, True
                shortlist = Shortlist((), _COMPILING, shortlist.basis, shortlist.pytorch_us)
            elif options.dynamic and not deterministic:
                choice.is_provisional = shortlist.basis != "saved"
            if not uses_cudnn and key[1].pass_ == "fwd":
                choice.bias_us = self._bias_us(device, key[1])
            self._apply(choice, shortlist, device, builders[key])
            self._choices[key] = choice
            if deterministic:
                self._fixed[key] = shortlist
            if not choice.is_provisional and not shortlist.is_final:
                open_to_rewrites.append(choice)
        if may_wait and to_time and gpu.model:
            start_compiling(gpu.model, to_time, options.replay)
        if may_time:
            self._find_rewrites(device, open_to_rewrites, builders[keys[0]].constraints)

    def _find_rewrites(
        self, device: int, choices: Sequence[PassChoice], limits: PlanConstraints
    ) -> None:
        """Give each choice the rewrites that may beat it, and make it provisional if it has any."""
        gpu, incumbents = self.gpu(device), {}
        for choice in choices if self.options.rewrites else ():
            assert choice.problem
            times_us = choice.time_us if choice.launcher else None, choice.pytorch_us
            if rival := rewrite_tuning.incumbent(
                choice.problem, choice.with_bias, *times_us, device, gpu
            ):
                incumbents[choice] = rival
        if incumbents:
            short_lists = rewrite_tuning.worth_timing(gpu, list(incumbents.values()), limits)
            for choice, short_list in zip(incumbents, short_lists, strict=True):
                choice.rewrites, choice.is_provisional = short_list, bool(short_list)

    def _bias_us(self, device: int, problem: Conv) -> float:
        output_bytes = tensor_layouts(problem)["y"].elements * element_bytes(problem)
        return 2 * output_bytes / _BYTES_PER_US_AND_SM / self.gpu(device).handle.gpu.sm_count

    def may_fuse_bias(self, device: int, problem: Conv) -> bool:
        """Return whether a problem has a choice of its own for calls with a bias."""
        is_plain_forward = problem.pass_ == "fwd" and not problem.transposed
        takes_long = self._bias_us(device, problem) > MIN_GAIN_US
        return self.options.rewrites and is_plain_forward and takes_long

    def _apply(
        self,
        choice: PassChoice,
        shortlist: Shortlist,
        device: int,
        builder: PlanBuilder,
        plan: Plan | RewritePlan | None = None,
    ) -> None:
        """Set a choice to the first engine of a shortlist that gains enough and that builds."""
        reasons, launcher, time_us, gain_us = [], None, shortlist.pytorch_us, math.inf
        for engine in shortlist.engines:
            if engine.gain_us <= MIN_GAIN_US:
                reasons.append("the gain would not pay for seer's time on the host")
                continue
            try:
                plan = plan or build_plan(builder, engine.candidate, choice.with_bias)
            except EngineRefusedError as error:
                reasons.append(f"no plan for {engine.candidate}: {error}")
                continue
            time_us, gain_us = engine.time_us, engine.gain_us
            # In deterministic mode, the launcher must never give up in the middle of a run.
            limit_us = math.inf if builder.constraints.deterministic else gain_us
            launcher = launcher_for(plan, device, self.options.replay, limit_us)
            break
        choice.reason = "" if launcher else next(iter(reasons), shortlist.reason)
        choice.basis, choice.pytorch_us = shortlist.basis, shortlist.pytorch_us
        choice.time_us, choice.gain_us, choice.launcher = time_us, gain_us, launcher
        if shortlist.is_final and choice.with_bias:
            choice.bias_us = 0

    def _saved(self, device: int, builder: PlanBuilder, with_bias: bool) -> Shortlist | None:
        keys = self.pick_keys(device, builder, with_bias)
        for key in keys:
            try:
                pick = self.pick_file and saved_pick(self.pick_file, key)
            except InputError as error:
                self.warn_once("reading", f"going on without reading or saving picks: {error}")
                pick = self.pick_file = None
            if pick and not (pick.compiled and self.options.dynamic):
                return _shortlist_of(pick, "saved", is_final=key == keys[0])
        return None

    def _predict(
        self, device: int, builders: Sequence[PlanBuilder], is_dynamic: bool
    ) -> list[Shortlist]:
        """Return the exact model's shortlists. Where it has no answer, their `basis` is None."""
        gpu = self.gpu(device)
        if not gpu.is_exact or not gpu.model or not gpu.dynamic_cache:
            if self.options.measure == 0 or builders[0].constraints.deterministic:
                self.warn_once(
                    "model",
                    f"{gpu.why_no_model}, and nothing is timed with measure=0 or under "
                    "determinism, so PyTorch runs what has no saved pick. `seer tune` saves picks, "
                    "and `seer calibrate` makes a model.",
                )
            return [Shortlist(reason=gpu.why_no_model)] * len(builders)
        if not native.uses_cudnn(builders[0].problem, device):
            return [Shortlist(reason="PyTorch runs a kernel of its own, not cuDNN")] * len(builders)
        if is_dynamic:
            return gpu.dynamic_cache.shortlists(builders)
        has_user_limit = self.options.workspace is not None
        return predict_shortlists(gpu.model, builders, has_user_limit, self.options.replay)

    def refine(self, call: ConvCall, routes: Iterable[ExecutionRoute]) -> None:
        """Replace those provisional choices of the routes that are this selector's."""
        choices = {
            choice: choice.problem
            for route in routes
            for choice in route.choices.values()
            if route.selector is self and choice.is_provisional and choice.problem
        }
        if not choices:
            return
        with self._lock, cuda.on_device(device := call.device):
            if cuda.is_capturing():
                message = "a CUDA graph was captured before its engines were chosen"
                self.warn_once("capture", f"{message}: run the step a few times first")
                return
            for choice, problem in choices.items():
                try:
                    if choice.is_provisional:
                        self._refine(device, choice, self.builder(device, problem, False))
                except Exception as error:
                    choice.reason, choice.is_provisional = failures.report(error), False
            is_done = not any(choice.is_provisional for choice in choices)
            self._refined_sizes[call.weight_size, call.parameters] += is_done

    def _refine(self, device: int, choice: PassChoice, builder: PlanBuilder) -> None:
        saved = self._saved(device, builder, choice.with_bias)  # Another process may have timed it.
        if (is_final := bool(saved and saved.is_final)) or not choice.rewrites:
            compiling, choice.compiling, choice.rewrites = choice.compiling, None, ()
            self.hits += bool(saved and not compiling)
            self._refine_engine(device, choice, builder, saved or compiling)
            if not (choice.is_provisional or is_final or self.options.measure == 0):
                self._find_rewrites(device, [choice], builder.constraints)
        if choice.rewrites and (self.options.measure or not budget.is_spent()):
            best = choice.launcher.plan if choice.launcher else None
            contenders = best, choice.rewrites, choice.with_bias
            key = self.pick_keys(device, builder, choice.with_bias)[0]
            with suppress(torch.OutOfMemoryError):
                shortlist, plan = self._time(
                    device, choice, builder, key, rewrite_tuning.tune, *contenders
                )
                self._apply(choice, shortlist, device, builder, plan)
            choice.rewrites, choice.is_provisional = (), False

    def _refine_engine(
        self, device: int, choice: PassChoice, builder: PlanBuilder, shortlist: Shortlist | None
    ) -> None:
        options, plan = self.options, None
        if not shortlist and options.dynamic and not options.measure:
            (predicted,) = self._predict(device, [builder], is_dynamic=False)
            shortlist = predicted if predicted.basis or options.measure == 0 else None
        if not shortlist and not options.measure and budget.is_spent():
            choice.reason = "the time for automatic timing is spent for now"
            return
        if not shortlist:
            try:
                key = self.pick_keys(device, builder, choice.with_bias)[-1]
                shortlist, plan = self._time(device, choice, builder, key, autotuner.tune)
            except torch.OutOfMemoryError:
                shortlist = Shortlist(reason="there was too little memory to time its engines")
                if options.measure:
                    self.warn_once("memory", "some layers were not measured, for lack of memory")
                    (predicted,) = self._predict(device, [builder], options.dynamic)
                    shortlist = predicted if predicted.basis else shortlist
        self._apply(choice, shortlist, device, builder, plan)
        choice.is_provisional = False

    def _time(
        self,
        device: int,
        choice: PassChoice,
        builder: PlanBuilder,
        key: PickKey,
        tune: Callable[..., TuningResult],
        *contenders: object,
    ) -> tuple[Shortlist, Plan | RewritePlan | None]:
        """Call one of the two `tune` functions within the budgets, and save its winner."""
        is_automatic = not self.options.measure
        memory = TIMING_MEMORY_SHARE * cuda.unused_bytes(device) if is_automatic else math.inf
        cuda.record_event().synchronize()  # The user's own kernels do not count against the budget.
        start = time.monotonic()
        try:
            pick, plan, is_steady, lacked_memory = tune(
                builder, device, self.gpu(device), self.options, *contenders, memory_bytes=memory
            )
        finally:
            budget.spent_s += (time.monotonic() - start) * is_automatic
        # With `cudnn.benchmark`, PyTorch's win says nothing about a process that has it off.
        is_benchmarks_win = get_cudnn_benchmark() and pick.candidate == PYTORCH
        choice.may_save &= is_steady and not lacked_memory and not is_benchmarks_win
        if choice.may_save:
            self._save(key, pick)
        return _shortlist_of(pick, "measured", is_final=key.rewrites), plan

    def _save(self, key: PickKey, pick: SavedPick) -> None:
        file = self.pick_file
        try:
            # `dynamic` ignores a saved engine that needs runtime compilation. That engine is still
            # the best for other runs, so it is not replaced.
            of_engines = file and file.get(replace(key, rewrites=False, bias=False))
            if file and not (self.options.dynamic and of_engines and of_engines.compiled):
                file.add(key, pick)
        except (SeerError, OSError) as error:
            self.warn_once("writing", f"the measured picks cannot be saved: {error}")
