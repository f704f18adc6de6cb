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

from seer.core import torch_operators as operators
from seer.core import torch_private
from seer.core.code_names import names_in
from seer.core.torch_operators import CONSTANT_TYPES, CONV_LAYERS
from seer.core.torch_tensors import tensors_in
from seer.network.dataflow import ForwardCall

_EFFECTS = frozenset(
    {"print", "open", "random", "time", "perf_counter", "autocast", "decorate_autocast"}
)
_CUSTOM_FUNCTION = getattr(torch.autograd.Function.apply, "__code__", None)


@functools.lru_cache(maxsize=1024)
def _may_have_effects(code: CodeType) -> bool:
    names, sets_global = names_in(code), dis.opmap["STORE_GLOBAL"] in code.co_code[::2]
    has_effect = not _EFFECTS.isdisjoint(names.names) or sets_global or names.recovers
    return has_effect or code is _CUSTOM_FUNCTION


def _callers_may_have_effects(inner_calls: int) -> bool:
    """Check the running Python code, up to the call of a module around so many others."""
    frame: FrameType | None = sys._getframe(2)
    while frame and inner_calls >= 0:
        if frame.f_code.co_name == torch_private.CALL:
            inner_calls -= 1
        elif not inner_calls and _may_have_effects(frame.f_code):
            return True
        frame = frame.f_back
    return False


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
        for call in _outward(self):
            call.may_be_region = False


def _outward(call: Any) -> list[_WatchedCall]:
    """Return a call and those around it."""
    return [call, *_outward(call.outer)] if call else []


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
        if self.running and _callers_may_have_effects(1):
            self.running.refuse()
        is_plain = _is_plain([*args, *kwargs.values()]) and not isinstance(module, CONV_LAYERS)
        self.running = call = _WatchedCall(module, self.running, _attributes(module), is_plain)
        calls = self._calls.setdefault(module, [])
        if torch_private.running_node_number() is not None:  # A checkpoint runs it again.
            for earlier in calls:
                earlier.is_checkpointed = True
                earlier.refuse()
        calls.append(call)
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        is_unknown = code is None or _may_have_effects(code)
        has_fast_path = isinstance(module, operators.LAYERS_WITH_FAST_PATHS)
        if is_unknown or has_fast_path or module in self._hooked:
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
        if not is_known or kwargs.get("out") is not None or _callers_may_have_effects(0):
            self.running.refuse()


def assign_regions(calls: Sequence[ForwardCall]) -> None:
    """Set each call's `region`, which holds the `RegionFinder`'s running call until then.

    Compiled code is planned by the graph, which is the largest call without eager operators.
    """
    chains = [_outward(call.region) for call in calls]
    has_eager, has_compiled = (
        {
            item
            for call, chain in zip(calls, chains, strict=True)
            if call.is_compiled == is_compiled
            for item in chain
        }
        for is_compiled in (False, True)
    )
    for call, chain in zip(calls, chains, strict=True):
        if call.is_compiled:
            fitting = [item for item in chain if item not in has_eager]
        elif any(item.is_checkpointed for item in chain):
            fitting = []
        else:
            fitting = [item for item in chain if item.may_be_region and item not in has_compiled]
        call.region = id(fitting[-1]) if fitting else None
