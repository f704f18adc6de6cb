"""Record one real call of a module, and find the calls within it that can be replayed.

The model runs as it always does. A torch function mode notes each operator and PyTorch's own
strides for its results, and a profile function notes each Python frame and each built-in function.
A module's call can be replayed if it ran no hook, called only what `operators` and this file list,
and left all the state that it can reach as it was.
"""

import abc
import builtins
import contextvars
import functools
import inspect
import math
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seer.core import torch_operators as operators
from seer.core import torch_private
from seer.core.code_names import Names, names_in
from seer.core.torch_operators import CONSTANT_TYPES
from seer.core.torch_private import CALL, FORWARDING_MODULES, HOOK_DICTS, storage_address
from seer.torch import failures
from seer.torch.layouts.arguments import Arguments, flatten
from seer.torch.layouts.graph import (
    Graph,
    ListChange,
    Operation,
    TensorSpec,
    Value,
    changes_nothing,
    children,
    leaves,
    mapped,
)
from seer.torch.layouts.state import TENSOR_TYPES, Snapshot, StateFinder

_PURE_BUILTINS = """abs all any callable divmod getattr hasattr isinstance issubclass iter len max
min next pow round setattr sorted sum"""
_PURE_FUNCTIONS = {
    *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
    *(item for item in vars(math).values() if callable(item)),
    *(operator.index, operator.getitem, operator.add, operator.mul, functools.reduce),
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype),
    *(torch.is_autocast_enabled, torch.get_autocast_dtype, *torch_private.CONSTANT_FUNCTIONS),
}
_PURE_CODE = {
    function.__code__
    for function in (
        inspect.signature,
        abc.ABCMeta.__instancecheck__,
        abc.ABCMeta.__subclasscheck__,
    )
}
"""Functions that are taken on trust, with all that they call."""
_OF_IMPORT = ("_handle_fromlist", "parent")
"""What an import statement calls for a module that is already loaded."""
_PURE_METHODS = ("__instancecheck__", "__subclasscheck__", "__new__", "fromkeys")
_PLAIN_DATA = (
    *(str, int, float, tuple, list, dict, set, frozenset, slice, range),
    *(types.MappingProxyType, contextvars.ContextVar),
)
"""Their methods touch only the object itself, which is in a snapshot if it outlasts the call."""
_CALL_NAMES = Names(frozenset({"forward", "__call__", "__getattr__", CALL, *HOOK_DICTS}))
_CALL_CODE = getattr(getattr(nn.Module, CALL, None), "__code__", None)
_FORWARDING_CODE = {
    getattr(function, "__code__", None)
    for function in (nn.Module.__call__, nn.Module.__getattr__, torch_private.assertion)
}


@dataclass(eq=False)
class ModuleCall:
    """One call of a module during a recording."""

    module: nn.Module
    arguments: Arguments | None
    inputs: list[Value]
    start: int
    """The index of its first operation."""
    item_ids: list[list[int]] = field(default_factory=list)
    """What each list among the arguments held at the last operation."""
    list_changes: list[ListChange] = field(default_factory=list)
    given: list[weakref.ref[Tensor]] = field(default_factory=list)
    """The inputs. The call may free one, by removing it from a list."""
    calls: list["ModuleCall"] = field(default_factory=list)
    snapshots: dict[Snapshot, None] = field(default_factory=dict)
    """Those of its own frames, without those of its `calls`."""
    refusal: str = ""
    """Why neither it nor any call around it can be replayed."""
    cause: nn.Module | None = None
    """The module in whose own code that happened."""
    end: int = 0
    result: Any = None
    lists: list[list[Any]] = field(default_factory=list)
    has_plain_ends: bool = False
    """Whether a replay can take its arguments and build its result."""

    def all_calls(self) -> Iterator["ModuleCall"]:
        yield self
        for call in self.calls:
            yield from call.all_calls()

    def all_snapshots(self) -> list[Snapshot]:
        return list({item: None for call in self.all_calls() for item in call.snapshots})


def _are_plain(items: Iterable[Any]) -> bool:
    """Return whether these are all tensors and constants."""
    return all(
        isinstance(item, Tensor) or type(item) in CONSTANT_TYPES or type(item) is torch.Size
        for item in items
    )


class Recording(TorchFunctionMode):
    """The operations and the tree of module calls that `run` has seen."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.root: ModuleCall | None = None
        self._finder = StateFinder()
        self._pure_code = {*_PURE_CODE, nn.Module.__init__.__code__}  # `torch.compile` replaces it.
        self._stack: list[ModuleCall] = []
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._tensor_ids: dict[Value, int] = {}
        self._built_in: tuple[FrameType, Any] | None = None
        """A call of a built-in function that is refused unless the mode gets it."""
        self._unseen_frame: FrameType | None = None
        """A frame whose events, and those of its callees, are ignored."""
        self._has_left_mode = False
        self._error: Exception | None = None

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            self.__enter__()  # type: ignore[no-untyped-call]
            try:
                sys.setprofile(self)
                result = function(*args, **kwargs)
            finally:
                if sys.getprofile() is self:
                    sys.setprofile(None)
        except BaseException as error:
            torch_private.restore_function_modes(error)
            raise
        finally:
            if torch_private.innermost_function_mode() is self:
                self.__exit__(None, None, None)
            self._values.clear()
            self._built_in = None
        if self._error:
            reason = failures.report(self._error)
            if self.root:
                self.root.refusal, self.root.cause, self.root.calls = reason, None, []
        return result

    def graph(self, call: ModuleCall, state: Sequence[Tensor]) -> Graph | None:
        """Return a call's graph, or None if it reads a tensor that is no input and no `state`."""
        operations = self.operations[call.start : call.end]
        positions = {id(tensor): position for position, tensor in enumerate(state)}
        made = {value for operation in operations for value in operation.results}
        read = {value: None for operation in operations for value in operation.operands}
        read |= dict.fromkeys(leaves((call.result, call.lists), Value))
        constants = {
            value: positions.get(self._tensor_ids[value], -1)
            for value in read
            if value not in made and value not in call.inputs
        }
        is_ambiguous = any(self._tensor_ids[value] in positions for value in call.inputs)
        if is_ambiguous or -1 in constants.values():
            return None
        count = sum(1 for _ in call.all_calls())
        return Graph(
            operations, call.inputs, constants, call.result, call.lists, count, call.list_changes
        )

    def _refuse(self, reason: str) -> None:
        for call in self._stack:
            if not call.refusal:
                call.refusal, call.cause = reason, self._stack[-1].module

    def _watch(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            self._stack[-1].snapshots[snapshot] = None
            if snapshot.refusal:
                self._refuse(snapshot.refusal)

    def _new_value(self, tensor: Tensor, storage: object = None) -> Value:
        if type(tensor) not in TENSOR_TYPES or tensor.layout != torch.strided or tensor.is_nested:
            self._refuse("it uses a tensor of a special kind")
            return Value(TensorSpec.of(torch.empty(0)))
        value = Value(TensorSpec.of(tensor), storage or object())
        value.is_kept_by_writer = torch_private.saves_its_result(tensor)
        self._values[id(tensor)] = weakref.ref(tensor), value
        self._tensor_ids[value] = id(tensor)
        return value

    def _value(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        ref, value = self._values.get(id(item), (None, None))
        return value if ref and ref() is item else self._new_value(item)

    def __torch_function__(
        self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if sys.getprofile() is not self:
            return function(*args, **(kwargs or {}))
        sys.setprofile(None)
        try:
            if self._built_in and self._built_in[0] is sys._getframe(1):
                self._built_in = None
            result = function(*args, **(kwargs or {}))
            try:
                if self._stack and function not in (torch_private.assertion, torch.device):
                    self._note_lists()
                    self._note_operator(function, tuple(args), kwargs or {}, result)
                elif any(isinstance(item, Tensor) for item in args):
                    self._refuse("it asserts something of a tensor's values")
            except Exception as error:
                self._error = error
            return result
        except BaseException:
            self._refuse("one of its operators raised an error")
            raise
        finally:
            sys.setprofile(self)

    def _note_lists(self) -> None:
        for call in self._stack:
            for i, items in enumerate(call.arguments.lists if call.arguments else ()):
                if call.refusal or call.item_ids[i] == (ids := list(map(id, items))):
                    continue
                call.item_ids[i], index = ids, len(self.operations) - call.start
                if _are_plain(leaves(items)) and not any(_mutable_ids(tuple(items))):
                    call.list_changes.append(ListChange(index, i, mapped(self._value, items)))

    def _note_operator(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        name = operators.name_of(function)
        items = list(leaves((args, kwargs)))
        tensors = [item for item in items if isinstance(item, Tensor)]
        if result is NotImplemented or (
            name in operators.QUERIES and not isinstance(result, Tensor)
        ):
            # A guard must know of the tensor, so the query is kept as an operation without result.
            operands = mapped(self._value, tuple(tensors))
            return self.operations.append(Operation(function, name, operands, {}, None))
        first = args[0] if args else None
        outputs: Any = [first] if name in operators.SETTERS else result
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        if not (
            operators.is_replayable(name, args, tensors)
            and _are_plain(items)
            and all(isinstance(item, Tensor) for item in outputs)
            and kwargs.get("out") is None
        ):
            return self._refuse(f"it calls {name or getattr(function, '__name__', 'a function')}")
        operands, keywords = mapped(self._value, (args, kwargs))
        is_same = any(output is tensor for output in outputs for tensor in tensors)
        if is_same and (len(outputs) > 1 or outputs[0] is not first):
            return self._refuse(f"it calls {name} in an unusual way")
        operation = Operation(function, name, operands, keywords, None)
        if is_same and changes_nothing(operation):
            return self.operations.append(operation)
        storages = {storage_address(item): self._value(item).storage for item in tensors}
        shared = [storages.get(storage_address(item)) for item in outputs]
        if is_same and TensorSpec.of(first)[:2] != operands[0].spec[:2]:  # type: ignore[arg-type]
            return self._refuse(f"it changes a tensor's sizes in place, with {name}")
        values = list(map(self._new_value, outputs, shared))
        made = tuple(values) if isinstance(result, tuple | list) else values[0]
        module, is_view = weakref.ref(self._stack[-1].module), not is_same and any(shared)
        self.operations.append(
            Operation(function, name, operands, keywords, made, module, is_same, is_view)
        )

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        """Handle an event, as the thread's profile function."""
        try:
            if self._unseen_frame:
                if frame is not self._unseen_frame or event != "return":
                    return
                if self._has_left_mode:
                    self.__enter__()  # type: ignore[no-untyped-call]
                self._unseen_frame, self._has_left_mode = None, False
            code = frame.f_code
            if code is _CALL_CODE:
                with torch_private.without_function_modes():
                    if event == "call":
                        self._enter(frame)
                    elif event == "return":
                        self._leave(argument)
            elif self._stack and not _is_forwarding(frame):
                self._note_event(frame, event, argument)
        except Exception as error:
            self._error = error

    def _run_without_mode(self, frame: FrameType, reason: str) -> None:
        self._refuse(reason)
        if torch_private.innermost_function_mode() is self:
            self.__exit__(None, None, None)
            self._unseen_frame, self._has_left_mode = frame, True

    def _is_trusted(self, frame: FrameType) -> bool:
        is_import = frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        return frame.f_code in self._pure_code or (is_import and frame.f_code.co_name in _OF_IMPORT)

    def _note_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and torch_private.is_compiler_frame(frame):
            self._run_without_mode(frame, "it calls compiled code")
        elif self._stack[-1].refusal:
            return
        elif event == "call" and self._is_trusted(frame):
            self._unseen_frame = frame
        elif event == "call":
            names = names_in(frame.f_code)
            if names.recovers and frame.f_globals.get("__name__") != "contextlib":
                self._refuse("it may catch an operator's error")
            self._watch(self._finder.of_globals(frame.f_globals, names))
            self._watch(self._finder.of_values(frame.f_locals.values(), names))
        elif event == "return":
            if (caller := frame.f_back) and not _is_forwarding(caller):
                self._watch(self._finder.of_values([argument], names_in(caller.f_code)))
        elif event == "c_call":
            if self._built_in:
                self._refuse(f"it calls {self._built_in[1].__name__}")
            self._built_in = None if _is_pure(argument) else (frame, argument)
        elif self._built_in:
            self._refuse(f"it calls {self._built_in[1].__name__}")

    def _enter(self, frame: FrameType) -> None:
        if self._built_in:
            self._refuse(f"it calls {self._built_in[1].__name__}")
        self._built_in = None
        module, args, kwargs = (frame.f_locals[name] for name in ("self", "args", "kwargs"))
        arguments = flatten(module, args, kwargs)
        inputs = [self._value(tensor) for tensor in arguments.tensors] if arguments else []
        call = ModuleCall(module, arguments, inputs, len(self.operations))
        if arguments:
            call.item_ids = [list(map(id, items)) for items in arguments.lists]
            call.given = list(map(weakref.ref, arguments.tensors))
            arguments.tensors.clear()
        if self._stack:
            self._stack[-1].calls.append(call)
        self.root = self.root or call
        self._stack.append(call)
        if any(vars(module)[name] for name in HOOK_DICTS):
            self._refuse("it has a hook")
        elif torch_private.is_intercepted(function_modes=1):
            self._refuse("it runs under a mode, a transform or a checkpoint")
        self._watch(self._finder.of_object(module, _CALL_NAMES))
        if isinstance(module, operators.LAYERS_WITH_FAST_PATHS) and not module.training:
            self._run_without_mode(frame, "it has a fast path for inference")

    def _leave(self, result: Any) -> None:
        call, self._built_in = self._stack[-1], None
        if not call.refusal and not all(snapshot.holds() for snapshot in call.snapshots):
            self._refuse("it changes Python state, such as an attribute")
        arguments, call.end = call.arguments, len(self.operations)
        items = list(leaves((result, arguments.lists if arguments else ())))
        tensors = [item for item in items if isinstance(item, Tensor)]
        for tensor in (*tensors, *(ref() for ref in call.given)):
            if tensor is not None and vars(tensor) and id(tensor) not in self._finder.state:
                self._refuse("it gives a tensor an attribute")
        if arguments and tensors and not call.refusal:
            known = {*self._finder.state, *map(id, arguments.lists)}
            call.has_plain_ends = _are_plain(items) and known.isdisjoint(
                _mutable_ids((result, *map(tuple, arguments.lists)))
            )
            call.result, call.lists = mapped(self._value, (result, arguments.lists))
        if arguments:  # The recording must keep no tensor alive.
            call.arguments = Arguments(arguments.key, [], [])
        call.given = []
        self._stack.pop()


def _mutable_ids(value: Any) -> Iterator[int]:
    if (items := children(value)) is not None and not isinstance(value, tuple | slice):
        yield id(value)
    for item in items or ():
        yield from _mutable_ids(item)


def _is_forwarding(frame: FrameType) -> bool:
    """Return whether a frame only passes a call on, to the mode or to a module's `forward`."""
    variables = frame.f_globals
    return (
        variables.get("__name__") in FORWARDING_MODULES
        or variables.get("__package__") == __package__
        or frame.f_code in _FORWARDING_CODE
        or frame.f_code is _CALL_CODE
    )


def _is_pure(function: types.BuiltinFunctionType) -> bool:
    owner = function.__self__
    return (
        function in _PURE_FUNCTIONS
        or isinstance(owner, _PLAIN_DATA)
        or (isinstance(owner, type) and function.__name__ in _PURE_METHODS)
    )


torch_private.never_compile(Recording.__call__.__code__)
