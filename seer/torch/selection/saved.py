"""Look a problem up in the pick file, and add to it. A file that fails costs only a warning."""

import functools
import math
from pathlib import Path

from msgspec.structs import replace

from seer.core.candidates import parse_rewrite
from seer.core.errors import InputError, SeerError
from seer.core.gpu_names import short_name
from seer.plans.builder import PlanBuilder
from seer.plans.pick_file import PRECOMPILED, PYTORCH, PickFile, PickKey, SavedPick, default_path
from seer.rewrites.catalog import programs_for
from seer.torch.failures import Warner
from seer.torch.options import OptimizeOptions
from seer.torch.shortlist import RankedEngine, Shortlist


def shortlist_of(pick: SavedPick, basis: str, is_final: bool) -> Shortlist:
    if pick.candidate == PYTORCH:
        return Shortlist((), "PyTorch's own choice was the fastest", basis, pick.time_us, is_final)
    gain_us = math.inf if pick.gain_us is None else pick.gain_us
    is_compiled_engine = pick.compiled and not parse_rewrite(pick.candidate)
    engine = RankedEngine(pick.candidate, pick.time_us, gain_us, is_compiled_engine)
    return Shortlist([engine], "", basis, pick.pytorch_us, is_final)


def usable_pick(file: PickFile, key: PickKey, builder: PlanBuilder) -> SavedPick | None:
    """Return a key's pick, unless it has to be chosen anew.

    It may be a rewrite that seer no longer offers, or a choice in which PyTorch's call took part
    although that may write past its result.
    """
    if not (pick := file.get(key)) or (pick.gain_us is not None and builder.may_overrun):
        return None
    name = parse_rewrite(pick.candidate)
    return None if name and name.program not in programs_for(key.problem, key.bias) else pick


class SavedPicks:
    """The pick file that a set of options names, with a count of its look-ups."""

    def __init__(self, options: OptimizeOptions, warn_once: Warner) -> None:
        self.hits = self.misses = 0
        self._options, self._warn_once = options, warn_once

    @functools.cached_property
    def file(self) -> PickFile | None:
        path = self._options.picks
        return PickFile(default_path() if path is True else Path(path)) if path else None

    def keys(self, builder: PlanBuilder, with_bias: bool) -> list[PickKey]:
        """Return the keys whose picks can serve a problem, from the final one to the engines'."""
        key = PickKey(
            gpu=short_name(builder.handle.gpu.name),
            cudnn_version=builder.handle.library.version,
            problem=builder.problem,
            deterministic=builder.constraints.deterministic,
            workspace_limit=self._options.workspace,
            baseline=PRECOMPILED if builder.is_precompiled else PYTORCH,
        )
        biases = dict.fromkeys([with_bias, False] * self._options.rewrites)
        return [*(replace(key, rewrites=True, bias=bias) for bias in biases), key]

    def find(self, builder: PlanBuilder, with_bias: bool) -> Shortlist | None:
        keys = self.keys(builder, with_bias)
        for key in keys:
            try:
                pick = self.file and usable_pick(self.file, key, builder)
            except InputError as error:
                self._warn_once("reading", f"going on without reading or saving picks: {error}")
                pick = self.file = None
            if pick and not (pick.compiled and self._options.dynamic):
                return shortlist_of(pick, "saved", is_final=key == keys[0])
        return None

    def add(self, key: PickKey, pick: SavedPick) -> None:
        file = self.file
        try:
            # `dynamic` ignores a saved engine that needs runtime compilation. That engine is still
            # the best for other runs, so it is not replaced.
            of_engines = file and file.get(replace(key, rewrites=False, bias=False))
            if file and not (self._options.dynamic and of_engines and of_engines.compiled):
                file.add(key, pick)
        except (SeerError, OSError) as error:
            self._warn_once("writing", f"the measured picks cannot be saved: {error}")
