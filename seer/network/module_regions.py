"""Tell from a traced step which calls of modules `seer.torch` could make regions of.

`seer.torch.layouts.recording` proves that on a real call. This sees hooks, operators, checkpoints
and changed attributes as it does, and goes by the names in the code for Python's other effects.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from seer.core import torch_private
from seer.core.torch_tensors import tensors_in
from seer.network.dataflow import ForwardCall
from seer.torch.layouts import operators
from seer.torch.layouts.state import CONSTANT_TYPES, names_in
from seer.torch.ownership import CONV_LAYERS

_EFFECTS = frozenset({"print", "open", "random", "time", "perf_counter"})
_NEVER_REPLAYED = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder
_CUSTOM_FUNCTION = getattr(torch.autograd.Function.apply, "__code__", None)


@functools.lru_cache(maxsize=1024)
def _may_have_effects(code: CodeType) -> bool:
    names, sets_global = names_in(code), dis.opmap["STORE_GLOBAL"] in code.co_code[::2]
    has_effect = not _EFFECTS.isdisjoint(names.names) or sets_global or names.recovers
    return has_effect or code is _CUSTOM_FUNCTION


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return isinstance(value, Tensor | torch.Size) or type(value) in CONSTANT_TYPES


def _attributes(module: nn.Module) -> list[Any]:
    """Return the attributes of a module and its submodules, with the items of containers."""
    found = [item for inner in module.modules() for item in vars(inner).values()]
    for item in [item for item in found if type(item) in (list, set, dict)]:
        found += item.values() if type(item) is dict else item
    return found


@dataclass(eq=False)
class _WatchedCall:
    module: nn.Module
    outer: "_WatchedCall | None"
    attributes: list[Any]
    may_be_region: bool
    is_checkpointed: bool = False

    def refuse(self) -> None:
        call: _WatchedCall | None = self
        while call:
            call.may_be_region, call = False, call.outer


class RegionFinder:
    """It watches a module through one traced step. It must be the first to add hooks of its own."""

    def __init__(self, module: nn.Module) -> None:
        self.running: _WatchedCall | None = None
        self._calls: dict[nn.Module, list[_WatchedCall]] = {}
        self._hooked: set[nn.Module] = set()
        is_supported = torch_private.has(torch_private.LAYOUTS)
        for item in module.modules() if is_supported else ():
            if not isinstance(item, torch.jit.ScriptModule):
                if any(vars(item)[name] for name in torch_private.HOOK_DICTS):
                    self._hooked.add(item)
                item.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                item.register_forward_hook(self._leave, always_call=True)

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        is_plain = _is_plain([*args, *kwargs.values()]) and not isinstance(module, CONV_LAYERS)
        self.running = call = _WatchedCall(module, self.running, _attributes(module), is_plain)
        calls = self._calls.setdefault(module, [])
        if torch_private.running_node_number() is not None:  # A checkpoint runs it again.
            for earlier in calls:
                earlier.is_checkpointed = True
                earlier.refuse()
        calls.append(call)
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        is_unknown = code is None or _may_have_effects(code) or isinstance(module, _NEVER_REPLAYED)
        if is_unknown or module in self._hooked:
            call.refuse()

    def _leave(self, module: nn.Module, *_: object) -> None:
        if call := self.running:
            if list(map(id, call.attributes)) != list(map(id, _attributes(module))):
                call.refuse()
            self.running, call.attributes = call.outer, []

    def note_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Check a function of PyTorch that is being called, and the Python code that calls it."""
        if not self.running:
            return
        name, tensors = operators.name_of(function), list(tensors_in([args, kwargs]))
        is_known = name in operators.QUERIES or operators.is_replayable(name, args, tensors)
        is_known |= function in (torch_private.assertion, torch.device) and not tensors
        frame: FrameType | None = sys._getframe(1)
        while is_known and frame and frame.f_code.co_name != torch_private.CALL:
            is_known, frame = not _may_have_effects(frame.f_code), frame.f_back
        if not is_known or kwargs.get("out") is not None:
            self.running.refuse()

    @staticmethod
    def assign_regions(calls: Sequence[ForwardCall]) -> None:
        """Replace each call's `region`, which was the running module's call, by the largest one."""
        for call in calls:
            watched: Any = call.region
            region = None
            while watched:
                region = watched if watched.may_be_region else region
                region, watched = None if watched.is_checkpointed else region, watched.outer
            call.region = "compiled" if call.is_compiled else region and id(region)
