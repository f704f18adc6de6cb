"""Stand before a module's call, and replay it where that is proved safe and found faster.

A kind of call runs as always at first, is recorded when it comes again, and is planned at its third
time. The outermost entry that is called does the recording. Entries inside it are switched off,
except where a module is the largest part of it that can be replayed.
"""

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from seer.core.torch_private import (
    CALL,
    CALL_OVERRIDE,
    HOOK_DICTS,
    break_graph_unless_caller_is,
    compiler_callback,
    is_intercepted,
    never_compile,
    running_node_number,
)
from seer.torch import cuda, dispatch, failures, ownership
from seer.torch.calls import cudnn_flags
from seer.torch.layouts import trials
from seer.torch.layouts.arguments import Arguments, flatten
from seer.torch.layouts.guard import Guard
from seer.torch.layouts.planning import convolutions_of
from seer.torch.layouts.recording import ModuleCall, Recording
from seer.torch.layouts.regions import Region, RegionRow
from seer.torch.layouts.state import ENTRY_ATTRIBUTE, Snapshot

MAX_RECORDINGS = 32
"""How often one module is recorded, for all its input sizes, modes and changes together."""

_RECORDINGS_PER_DOUBLING, _MAX_DOUBLINGS = 4, 4
_REGIONS_PER_KEY = 3
_MAX_KEYS = 1024
_NOT_SCRIPTED = "__jit_ignored_attributes__"
"""TorchScript would fail on the type that PyTorch declares for the attribute of an entry."""

_pauses: list[None] = []
_lock = threading.RLock()
"""One thread records or plans at a time. The others run their modules' own code meanwhile."""


class Entry:
    """What a module calls in place of its hooks and its `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.regions: dict[Hashable, list[Region]] = {}
        self._misses = Counter[Hashable]()
        self._recordings = 0
        self._is_inner = False

    def __reduce__(self) -> tuple[Any, ...]:
        module = self.module()  # A shallow copy may have outlived it.
        return (type(None), ()) if module is None else (attach, (module,))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Entry | None":
        copy = memo.get(id(self.module()))
        return None if copy is None else attach(copy)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        # A replica for DataParallel has a copy of the original's attributes, with this entry.
        if torch.compiler.is_dynamo_compiling():
            break_graph_unless_caller_is(module)
            return getattr(module, CALL)(*args, **kwargs)
        caller = sys._getframe(1).f_locals.get("self")
        if caller is not module and isinstance(caller, nn.Module):
            return getattr(caller, CALL)(*args, **kwargs)
        if (
            compiler_callback() is not None
            or isinstance(sys.getprofile(), Recording)
            or not _may_replay()
        ):
            return getattr(module, CALL)(*args, **kwargs)
        return self._runner(module, args, kwargs)()

    def _runner(self, module: nn.Module, args: Any, kwargs: Any) -> Callable[[], Any]:
        """Return what runs a call. It keeps no tensor alive that the call removes from a list."""
        own_code = partial(getattr(module, CALL), *args, **kwargs)
        if not (arguments := flatten(module, args, kwargs)):
            return own_code
        for region in self.regions.get(arguments.key, ()):
            state = region.guard.checked_tensors(module) if region.guard else []
            if state is None:
                continue
            if is_new := bool(region.graph):
                self._decide(module, region)
            run = own_code
            if region.program:
                run = partial(region.program, arguments.tensors, state, arguments.lists)
            return partial(_with_sizes_recurring, run) if is_new else run
        if self._is_due(module, arguments):
            return partial(self._record, module, args, kwargs)
        return own_code

    def _is_due(self, module: nn.Module, arguments: Arguments) -> bool:
        """Count a call that has no region, and return whether to record it."""
        if not self._misses and not self._recordings:
            for inner in module.modules():
                if inner is not module and (entry := entry_of(inner)):
                    entry.step_aside(inner)
        if len(self._misses) >= _MAX_KEYS:
            self._misses.clear()
        self._misses[arguments.key] += 1
        misses = self._misses[arguments.key]
        if misses.bit_count() == 1 and (misses > 1 or arguments.key in self.regions):
            self._drop_outdated(module)
        doublings = min(self._recordings // _RECORDINGS_PER_DOUBLING, _MAX_DOUBLINGS)
        return (
            misses >= 2 << doublings
            and self._recordings < MAX_RECORDINGS
            and any(trials.gpu_index(tensor.device) is not None for tensor in arguments.tensors)
            and sys.getprofile() is None
            and _may_time()
        )

    def _drop_outdated(self, module: nn.Module) -> None:
        for key, regions in list(self.regions.items()):
            self.regions[key] = [
                item
                for item in regions
                if not (item.guard and item.guard.keeps_replaced_objects(module))
            ]

    def step_aside(self, module: nn.Module) -> None:
        """Take no more of the module's host time, unless it has a use for a region."""
        self._is_inner = True
        is_useful = any(item.guard for items in self.regions.values() for item in items)
        if not is_useful and vars(module).get(CALL_OVERRIDE) is self:
            vars(module)[CALL_OVERRIDE] = None

    def _decide(self, module: nn.Module, region: Region) -> None:
        if _may_time() and (tag := ownership.tag_of(module)) and _lock.acquire(blocking=False):
            try:
                region.decide(tag.selector)
            finally:
                _lock.release()
            if self._is_inner:
                self.step_aside(module)

    def _record(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not _lock.acquire(blocking=False):
            return getattr(module, CALL)(*args, **kwargs)
        try:
            return self._recorded(module, args, kwargs)
        finally:
            _lock.release()

    def _recorded(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._recordings += 1
        recording = Recording()
        with dispatch.counting_sizes_as(has_recurred=False):
            result = recording.run(getattr(module, CALL), args, kwargs)
        try:
            if (root := recording.root) and not _adopt(recording, root):
                self.add_region(root, _refused(recording, root))
        except Exception as error:
            failures.report(error)
        return result

    def add_region(self, call: ModuleCall, region: Region) -> None:
        if call.arguments:
            key = call.arguments.key
            # A region without a guard always matches, so it comes last.
            guarded = [item for item in self.regions.get(key, ()) if item.guard]
            kept = guarded[: _REGIONS_PER_KEY - 1]
            self.regions[key] = [region, *kept] if region.graph else [*kept, region]
            self._misses.pop(key, None)
            if vars(call.module).get(CALL_OVERRIDE) is None:
                vars(call.module)[CALL_OVERRIDE] = self


def _with_sizes_recurring(run: Callable[[], Any]) -> Any:
    with dispatch.counting_sizes_as(has_recurred=True):
        return run()


def _may_replay() -> bool:
    """Under determinism the first calls must give the same bits as later ones, so none changes."""
    return not (_pauses or sys.gettrace() or cudnn_flags()[1] or is_intercepted())


def _may_time() -> bool:
    return running_node_number() is None and not cuda.is_capturing()


def _row(recording: Recording, call: ModuleCall, reason: str) -> RegionRow:
    convolutions = convolutions_of(recording.operations[call.start : call.end])
    sizes = call.inputs[0].spec.sizes if call.inputs else ()
    return RegionRow("", sizes, len(convolutions), reason=reason)


def _adopt(recording: Recording, call: ModuleCall) -> bool:
    """Make a region of a call and return True, or else make regions of the calls within it."""
    row = _row(recording, call, "it is planned at its next call")
    if not row.convolutions:
        return False
    entry = entry_of(call.module)
    if entry and call.arguments and call.has_plain_ends and not call.refusal:
        regions = entry.regions.get(call.arguments.key, ())
        if any(
            item.guard and item.guard.checked_tensors(call.module) is not None for item in regions
        ):
            return True
        snapshots = call.all_snapshots()
        if all(snapshot.holds() for snapshot in snapshots):
            guard = Guard(call.module, snapshots)
            if graph := recording.graph(call, guard.tensors()):
                entry.add_region(call, Region(row, guard, graph))
                return True
    for inner in call.calls:
        _adopt(recording, inner)
    return False


def _refused(recording: Recording, call: ModuleCall) -> Region:
    """Return a region that leaves a call to the module, for as long as its hooks are there."""
    names = {module: name for name, module in call.module.named_modules()}
    reason = call.refusal or "its result, or a tensor that it reads, is of an unknown kind"
    if name := call.cause is not None and names.get(call.cause):
        reason = f"{reason}, in {name}"
    snapshot = Snapshot()
    hooks = [vars(inner.module)[name] for inner in call.all_calls() for name in HOOK_DICTS]
    snapshot.lengths = [(item, len(item)) for item in hooks if item]
    guard = Guard(call.module, [snapshot]) if snapshot.lengths else None
    return Region(_row(recording, call, f"only its parts can be regions: {reason}"), guard)


def entry_of(module: nn.Module) -> Entry | None:
    entry = vars(module).get(ENTRY_ATTRIBUTE)
    return entry if entry and entry.module() is module else None


def _not_scripted(module: nn.Module) -> Any:
    """A module that is being loaded is still empty, so its `__getattr__` must not run."""
    return vars(module).get(_NOT_SCRIPTED, getattr(type(module), _NOT_SCRIPTED, ()))


def attach(module: nn.Module) -> Entry:
    """Give a module an entry. Saved models name this function, so it must not move or change."""
    members = vars(module)
    entry = members[ENTRY_ATTRIBUTE] = Entry(module)
    members[_NOT_SCRIPTED] = [*dict.fromkeys([*_not_scripted(module), CALL_OVERRIDE])]
    if members.get(CALL_OVERRIDE) is None or isinstance(members[CALL_OVERRIDE], Entry):
        members[CALL_OVERRIDE] = entry
    return entry


def detach(module: nn.Module) -> None:
    members = vars(module)
    override = members.get(CALL_OVERRIDE)
    if members.pop(ENTRY_ATTRIBUTE, None) and (override is None or isinstance(override, Entry)):
        members.pop(CALL_OVERRIDE, None)
    if CALL_OVERRIDE in members.get(_NOT_SCRIPTED, ()):
        others = [name for name in members.pop(_NOT_SCRIPTED) if name != CALL_OVERRIDE]
        if others != list(_not_scripted(module)):
            members[_NOT_SCRIPTED] = others


@contextmanager
def paused() -> Iterator[None]:
    """Let every module of the process run its own code inside the block."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


never_compile(Entry.__call__.__code__, nor_callees=False)
