"""Time one operator in both layouts, forward and backward, on random tensors of its sizes.

Convolutions run on seer's picks: see `engines`. Nothing of the user's is read or written.
"""

import functools
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seer.core.errors import InputError, SeerError
from seer.core.gpu_names import short_name
from seer.core.torch_private import get_cudnn_benchmark
from seer.core.version import __version__
from seer.prediction.layouts import Cost, OperatorCosts
from seer.torch import cuda, dispatch, ownership, selector
from seer.torch.calls import ConvCall, cudnn_flags
from seer.torch.layouts.arguments import autocast_dtype
from seer.torch.layouts.conversions import restrided
from seer.torch.layouts.engines import compile_picks, time_if_promising
from seer.torch.layouts.forms import as_layer
from seer.torch.layouts.graph import TensorSpec, leaves, order_of
from seer.torch.layouts.timings_file import Timing, TimingsFile
from seer.torch.selector import EngineSelector

_MAX_TIMED_RUNS = 5
_FIRST_BLOCK_US, _MAX_BLOCK_US = 1000.0, 5000.0
_GAP_SHARE = 0.1
"""A run counts if the device can have waited for the host for at most this share of it."""
_TOLERANCE = 0.1
"""It tells a kernel that is wrong in channels-last from one that only rounds differently."""
_SAMPLES_PER_AXIS = 8
_COPIES = 3
"""A trial holds about this many of each tensor: itself, its gradient and a temporary."""


class Side(NamedTuple):
    """An operator in one layout."""

    function: Callable[..., Any]
    operands: Sequence[TensorSpec]
    results: Sequence[TensorSpec]
    calls: Sequence[ConvCall] = ()
    """Those of a convolution, forward and backward."""

    @property
    def is_grouped(self) -> bool:
        """PyTorch may compile an engine for such a convolution, anew in each thread."""
        return any(call.parameters.groups > 1 for call in self.calls)


class Trial(NamedTuple):
    description: str
    """All that tells this operator from others, as the timings file has it."""
    default: Side
    channels_last: Side


class NotTimedError(SeerError):
    """An operator has no saved times, and cannot be timed now."""


def gpu_index(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" else None


def _random(spec: TensorSpec, number: int) -> Tensor:
    """Return the same values for either layout. Those of a vector suit a variance too."""
    tensor = torch.empty(spec.sizes, dtype=spec.dtype, device=spec.device)
    rng = torch.Generator(spec.device).manual_seed(number)
    if not spec.dtype.is_floating_point:
        tensor.fill_(1)
    elif len(spec.sizes) < 2:
        tensor.uniform_(0.5, 1.5, generator=rng)
    else:
        tensor.normal_(generator=rng)
    return restrided(tensor, spec.packed().strides)


def _sample(tensor: Tensor) -> Tensor:
    steps = [slice(None, None, size // _SAMPLES_PER_AXIS | 1) for size in tensor.shape]
    return tensor.detach()[(*steps,)].to(torch.float32, copy=True)


def _agree(samples: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    pairs = [
        (a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0))
        for a, b in zip(samples, expected, strict=True)
    ]
    errors = [((a - b).norm() - _TOLERANCE * b.norm()).cpu() for a, b in pairs]
    return not any(error > 0 for error in errors)


class _Runs:
    """One side's tensors, and a call that runs its forward and its backward."""

    def __init__(self, side: Side, layer: nn.Module) -> None:
        self._side, self._layer = side, layer
        self._has_backward = torch.is_grad_enabled() and side.results[0].requires_grad
        self._operands = [
            _random(spec, i).requires_grad_(spec.requires_grad and self._has_backward)
            for i, spec in enumerate(side.operands)
        ]
        self._leaves = [tensor for tensor in self._operands if tensor.requires_grad]
        self._gradients = [_random(spec, 99) for spec in side.results if self._has_backward]
        self._device_type = side.results[0].device.type
        self._uses_autograds_thread = side.is_grouped and torch.autograd.is_multithreading_enabled()

    def __call__(self) -> list[Tensor]:
        results = list(leaves(as_layer(self._layer, self._side.function, *self._operands)))
        if not self._has_backward:
            return results
        has_autocast = torch.is_autocast_enabled(self._device_type)
        torch.set_autocast_enabled(self._device_type, False)
        try:
            # Autograd's own thread would add its wake-up to the host time.
            with torch.autograd.set_multithreading_enabled(self._uses_autograds_thread):
                gradients = torch.autograd.grad(
                    results, self._leaves, self._gradients, allow_unused=True
                )
        finally:
            torch.set_autocast_enabled(self._device_type, has_autocast)
        # A gradient in the wrong layout costs its readers about as much as a conversion.
        return results + [
            gradient
            if order_of(leaf.shape, gradient.stride()) == order_of(leaf.shape, leaf.stride())
            else restrided(gradient, leaf.stride())
            for leaf, gradient in zip(self._leaves, gradients, strict=True)
            if gradient is not None
        ]

    def samples(self) -> list[Tensor] | None:
        """Run once. Return some of each result's values, or None if one has another layout."""
        tensors = self()
        for tensor, spec in zip(tensors, self._side.results, strict=False):
            if (tensor.shape, tensor.dtype, TensorSpec.of(tensor).order) != (
                *(spec.sizes, spec.dtype, spec.order),
            ):
                return None
        return list(map(_sample, tensors))


def _are_steady(times_us: Sequence[float]) -> bool:
    least, second = sorted([*times_us, math.inf, math.inf])[:2]
    return second < 1.2 * least + 10


def measure(run: Callable[[], object]) -> tuple[Cost, bool]:
    """Return the least time of two to five further runs, and whether another came close to it."""
    host_us, device_us, block_us = list[float](), list[float](), _FIRST_BLOCK_US
    while len(device_us) < _MAX_TIMED_RUNS and not _are_steady(device_us):
        # While the stream is blocked, the host can enqueue all the kernels, which leaves no gaps.
        cuda.block_stream(block_us)
        start, start_s = cuda.record_event(), time.perf_counter()
        run()
        end = cuda.record_event()
        host_us.append((time.perf_counter() - start_s) * 1e6)
        end.synchronize()
        time_us = start.elapsed_time(end) * 1e3
        if host_us[-1] < block_us + _GAP_SHARE * time_us or len(host_us) > 2:
            device_us.append(time_us)
        block_us = min(_MAX_BLOCK_US, 1.5 * host_us[-1] + 50)
    return Cost(round(min(device_us), 1), round(min(host_us), 1)), _are_steady(device_us)


class Timer:
    """Gives the times of trials on one GPU: from memory, from the file, or by running them."""

    def __init__(self, engines: EngineSelector, device: int) -> None:
        self._engines, self._device = engines, device
        self._known = _known.setdefault(engines, {})
        self._new: list[Timing] = []
        self._layer: nn.Module | None = None
        self._compiling_s = 0.0
        """What PyTorch took to compile engines in the current trial. That is not timing."""
        self.bases: set[str] = set()
        """Where the times so far came from: `measured` or `saved`."""
        handle, options = engines.gpu(device).handle, engines.options
        settings = {
            "seer": __version__,
            "cuDNN": handle.library.version,
            "PyTorch": torch.__version__,
            "autocast": autocast_dtype(cuda.device(device).type),
            "tf32": cudnn_flags()[0],
            "benchmark": get_cudnn_benchmark(),
            "rewrites": options.rewrites,
            "workspace": options.workspace,
        }
        self._setup = ", ".join(
            [short_name(handle.gpu.name), *(f"{name} {item}" for name, item in settings.items())]
        )
        self._file: TimingsFile | None = None
        try:
            self._file = TimingsFile(engines.pick_file.path) if engines.pick_file else None
        except InputError as error:
            engines.warn_once("layouts", f"going on without saved layouts: {error}")

    def will_run(self, trial: Trial) -> bool:
        key = self._setup, trial.description
        is_known = key in self._known or (self._file and self._file.get(key))
        return not is_known and self._may_time()

    def _may_time(self) -> bool:
        return not (self._engines.options.measure == 0 or cudnn_flags()[1] or cuda.is_capturing())

    def choose_precompiled(self, convolutions: Iterable[Trial]) -> None:
        """Choose their channels-last engines, where PyTorch would have its own compiled."""
        calls = [call for trial in convolutions for call in trial.channels_last.calls]
        self._engines.choose_precompiled(self._device, calls, self._may_time())

    def costs(self, trial: Trial) -> OperatorCosts:
        """Raise NotTimedError if the times are not known, and cannot be had now."""
        key = self._setup, trial.description
        if key not in self._known:
            saved = self._file and self._file.get(key)
            self._known[key] = (saved, "saved") if saved else (self._timed(trial), "measured")
        timing, basis = self._known[key]
        self.bases.add(basis)
        last = timing.channels_last_us
        return OperatorCosts(Cost(*timing.default_us), last and Cost(*last))

    @functools.cached_property
    def _allowed_bytes(self) -> float:
        return selector.TIMING_MEMORY_SHARE * cuda.unused_bytes(self._device)

    def _timed(self, trial: Trial) -> Timing:
        if not self._may_time():
            raise NotTimedError("its operators have no saved times, and nothing may be timed")
        if self._layer is None and selector.budget.is_spent():  # A region is finished once begun.
            raise NotTimedError("the time for automatic timing was spent")
        specs = [*trial.default.operands, *trial.default.results]
        if _COPIES * sum(spec.bytes for spec in specs) > self._allowed_bytes:
            raise NotTimedError("there was too little memory to time its operators")
        if self._layer is None:
            self._layer = nn.Module()
            ownership.add_tags([self._layer], self._engines)
            cuda.record_event().synchronize()  # The user's kernels do not count against the budget.
        start, spent_s = time.monotonic(), selector.budget.spent_s
        self._compiling_s = 0.0
        try:
            timing, is_steady = self._on_good_engines(trial, self._layer)
        except torch.OutOfMemoryError:
            raise NotTimedError("there was too little memory to time its operators") from None
        finally:
            selector.budget.spent_s = spent_s + time.monotonic() - start - self._compiling_s
        self._new += [timing] * is_steady
        return timing

    def _on_good_engines(self, trial: Trial, layer: nn.Module) -> tuple[Timing, bool]:
        """Run a trial, and again whenever other engines may change its outcome by far."""
        compile_picks(self._engines, trial.channels_last.calls)
        timing, is_steady = self._run(trial, layer)
        sides = [trial.default, trial.channels_last]
        if timing.channels_last_us and timing.channels_last_us < timing.default_us:
            sides.reverse()
        for side in sides:
            last = timing.channels_last_us
            if last and time_if_promising(
                self._engines, side.calls, min(timing.default_us, last)[0]
            ):
                timing, is_steady = self._run(trial, layer)
        return timing, is_steady

    def _run(self, trial: Trial, layer: nn.Module) -> tuple[Timing, bool]:
        runs = _Runs(trial.default, layer)
        expected, (default, is_steady), last = runs.samples(), measure(runs), None
        del runs
        try:
            runs, start = _Runs(trial.channels_last, layer), time.monotonic()
            samples = expected and runs.samples()
            self._compiling_s += (time.monotonic() - start) * trial.channels_last.is_grouped
            if expected and samples and _agree(samples, expected):
                last, is_last_steady = measure(runs)
                is_steady &= is_last_steady
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # Some kernels have lower limits on sizes in channels-last.
            last = None
        return Timing(1, self._setup, trial.description, default, last), is_steady

    @contextmanager
    def running(self) -> Iterator["Timer"]:
        """Set up the thread for trials, and save their times afterwards."""
        device_type = cuda.device(self._device).type
        dtype = autocast_dtype(device_type)
        try:
            with (
                cuda.on_device(self._device),
                torch.autocast(device_type, dtype, enabled=bool(dtype), cache_enabled=False),
                dispatch.counting_sizes_as(has_recurred=False),
            ):
                yield self
        finally:
            if self._layer is not None:
                ownership.remove_tags([self._layer])
            try:
                if self._file and self._new:
                    self._file.extend(self._new)
            except (SeerError, OSError) as error:
                self._engines.warn_once("layouts", f"the layouts' times cannot be saved: {error}")


_known = weakref.WeakKeyDictionary[EngineSelector, dict[tuple[str, str], tuple[Timing, str]]]()
