"""Autotune a table of problems ahead of time, so that `optimize` finds them in the pick file."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from seer.core import torch_private
from seer.core.errors import SeerError
from seer.core.io.row import ProblemRow
from seer.core.problem import Conv, with_resolved_dtype
from seer.plans.builder import EngineRefusedError, PlanBuilder
from seer.plans.pick_file import PYTORCH, PickKey, SavedPick
from seer.torch import autotuner, cuda
from seer.torch.autotuner import TuningResult
from seer.torch.calls import DTYPES, ConvCall, looks_channels_last, parameters_of, tensor_layouts
from seer.torch.options import OptimizeOptions
from seer.torch.rewriting import tuning as rewrite_tuning
from seer.torch.selector import EngineSelector, saved_pick


class UnsteadyTimingError(SeerError):
    """A problem's winner is in doubt, so it is not saved."""


class TunedPick(NamedTuple):
    pick: SavedPick
    basis: str
    """`saved` if the pick file already had it, and `measured` if it was timed and saved now."""


def _as_pytorch_runs_it(problem: Conv, has_tf32: bool) -> Conv:
    """Return the problem that `optimize` would look up for such a layer.

    PyTorch runs a 1D layer in NCHW, and also any layer whose strides fit both layouts.
    """
    problem = with_resolved_dtype(problem, has_tf32)
    layouts = tensor_layouts(problem)
    call = ConvCall(
        device=0,
        input_size=layouts["x"][0],
        weight_size=layouts["w"][0],
        parameters=parameters_of(problem),
        dtype=DTYPES[problem.dtype],
        channels_last=any(looks_channels_last(*layouts[name]) for name in "xw"),
        flags=(problem.dtype == "tf32", False),
        passes=(problem.pass_,),
    )
    return call.problems(has_tf32)[0]


def group_by_problem(rows: Iterable[ProblemRow], has_tf32: bool) -> dict[Conv, list[ProblemRow]]:
    """Group the rows of a table that PyTorch would run as the same problem."""
    groups: dict[Conv, list[ProblemRow]] = {}
    for row in rows:
        groups.setdefault(_as_pytorch_runs_it(row.conv, has_tf32), []).append(row)
    return groups


@contextmanager
def cudnn_flags_for(problem: Conv, deterministic: bool) -> Iterator[None]:
    backend: Any = torch.backends.cudnn
    before = backend.conv.fp32_precision, backend.deterministic
    backend.conv.fp32_precision = "tf32" if problem.dtype == "tf32" else "ieee"
    backend.deterministic = deterministic
    try:
        yield
    finally:
        backend.conv.fp32_precision, backend.deterministic = before


class AheadOfTimeTuner:
    """The procedure of `seer tune`, which times one problem at a time and saves its pick."""

    def __init__(self, options: OptimizeOptions, deterministic: bool, again: bool) -> None:
        """Open the pick file. With `again`, problems that have a pick are timed too."""
        torch_private.require(torch_private.OPTIMIZING)
        self._selector = EngineSelector(options)
        self._selector.check_files()
        if self._selector.pick_file is None:
            raise SeerError("tuning ahead of time needs a pick file")
        self.pick_file = self._selector.pick_file
        self._deterministic, self._again = deterministic, again

    def why_no_model(self, device: int) -> str:
        """Return why no model covers a GPU and its cuDNN, or an empty string if one does."""
        with cuda.on_device(device):
            return self._selector.gpu(device).why_no_model

    def tune(
        self, device: int, problem: Conv, extra_engines: Sequence[str], has_bias: bool = False
    ) -> TunedPick:
        """Return a problem's pick. Raise MemoryError or UnsteadyTimingError if it has none."""
        selector, options = self._selector, self._selector.options
        try:
            with cuda.on_device(device), cudnn_flags_for(problem, self._deterministic):
                builder = selector.builder(device, problem, self._deterministic)
                with_bias = has_bias and selector.may_fuse_bias(device, problem)
                keys = selector.pick_keys(device, builder, with_bias)
                if saved := self._saved(keys[0]):
                    return saved
                gpu = selector.gpu(device)
                engine = self._saved(keys[-1]) or self._save(
                    keys[-1], autotuner.tune(builder, device, gpu, options, extra_engines)
                )
                if not options.rewrites:
                    return engine
                return self._tune_rewrites(device, builder, keys[0], engine.pick) or engine
        except torch.OutOfMemoryError as error:
            raise MemoryError("its tensors do not fit in the GPU's memory") from error

    def _tune_rewrites(
        self, device: int, builder: PlanBuilder, key: PickKey, pick: SavedPick
    ) -> TunedPick | None:
        """Time the rewrites that may beat the engines' pick, or return None if there is no need."""
        gpu, best, short_list = self._selector.gpu(device), None, []
        times_us = None if pick.candidate == PYTORCH else pick.time_us, pick.pytorch_us
        if rival := rewrite_tuning.incumbent(key.problem, key.bias, *times_us, device, gpu):
            (short_list,) = rewrite_tuning.worth_timing(gpu, [rival], builder.constraints)
        if not short_list and not self.pick_file.get(key):  # An earlier pick must be replaced.
            return None
        if pick.candidate != PYTORCH:
            with suppress(EngineRefusedError):
                best = builder.build(pick.candidate)
        options = self._selector.options
        result = rewrite_tuning.tune(builder, device, gpu, options, best, short_list, key.bias)
        return self._save(key, result)

    def _saved(self, key: PickKey) -> TunedPick | None:
        pick = None if self._again else saved_pick(self.pick_file, key)
        return TunedPick(pick, "saved") if pick else None

    def _save(self, key: PickKey, result: TuningResult) -> TunedPick:
        if result.lacked_memory:
            raise MemoryError(
                "the workspace of one of its engines does not fit in the GPU's free memory: "
                "free some, or set --workspace"
            )
        if not result.is_steady:
            raise UnsteadyTimingError(
                "its timings disagree, as on a GPU that other work keeps busy"
            )
        self.pick_file.add(key, result.pick)
        return TunedPick(result.pick, "measured")
