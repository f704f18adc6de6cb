"""Find all the state that a Python function can read or write, and check that it is unchanged.

A function reaches state through its arguments, its globals and the results of its callees, and from
there through containers and through the attributes that its code names. A `Snapshot` holds the
objects on those paths. If a call leaves it as it was, then the call has no side effect, and it
takes the same path whenever the snapshot holds and its arguments are alike.
"""

import builtins
import collections
import contextvars
import enum
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from seer.core.code_names import Names
from seer.core.torch_operators import CONSTANT_TYPES, is_pytorchs
from seer.core.torch_private import (
    CALL_OVERRIDE,
    FORWARDING_MODULES,
    MEMBER_DICTS,
)

TENSOR_TYPES = (Tensor, nn.Parameter)
ENTRY_ATTRIBUTE = "_seer_entry"

_MAX_OBJECTS, _MAX_ITEMS = 50_000, 1000
"""The limits for one walk and for one container. Beyond them, a guard would take too long."""
_TOO_MUCH = "it can reach too much Python state"
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_SEERS_OWN = ("_seer", ENTRY_ATTRIBUTE, CALL_OVERRIDE, "__jit_ignored_attributes__")
_GLOBALS_ATTRIBUTES = ("__globals__", "f_globals")
_STATELESS = (
    *(int, float, str, enum.Enum, slice, types.CodeType, types.BuiltinFunctionType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.UnionType),
    type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.OrderedDict)
_TRANSPARENT = (object, *_CONTAINERS, types.SimpleNamespace)
"""The built-in classes whose whole state can be read."""
_MODULE_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
}
_CACHED_FUNCTION = type(functools.cache(len))
_SETTING_TYPES = CONSTANT_TYPES | {tuple, list, *TENSOR_TYPES}
_LIBRARIES = {"torch", *sys.stdlib_module_names}
"""Their modules hold none of the user's settings."""
_IMMUTABLE_TYPE = 1 << 8


def _is_transparent(cls: type) -> bool:
    """Return whether an instance has no state beyond its attributes and its items."""
    return all(
        base in _TRANSPARENT
        or not (
            base.__flags__ & _IMMUTABLE_TYPE
            or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        )
        for base in cls.__mro__
    )


def _slots(cls: type) -> list[str]:
    members = [item for base in cls.__mro__ for item in vars(base).values()]
    return [item.__name__ for item in members if isinstance(item, types.MemberDescriptorType)]


def any_is_compiled(module_dicts: Iterable[dict[str, Any]]) -> bool:
    """Only the type counts, since seer itself switches the attribute between an entry and None."""
    overrides = map(dict.get, module_dicts, itertools.repeat(CALL_OVERRIDE))
    return types.FunctionType in map(type, overrides)


class _ClassCache:
    """It lasts for one recording only, since the class of a parametrized layer holds that layer."""

    def __init__(self) -> None:
        self.is_transparent: Callable[[type], bool] = functools.cache(_is_transparent)
        self.slots: Callable[[type], list[str]] = functools.cache(_slots)
        self.members: Callable[[type], Any] = functools.cache(vars)
        """`vars` returns a new proxy each time, which a guard would check once for each layer."""


class Snapshot:
    """Items, attributes and lengths of objects, as they were when it was taken."""

    def __init__(self) -> None:
        self.items: list[tuple[Any, Any, Any]] = []
        self.attributes: list[tuple[Any, str, Any]] = []
        self.lengths: list[tuple[Any, int]] = []
        self.uncompiled: list[dict[str, Any]] = []
        """The `__dict__` of each module that `Module.compile` would change without adding a key."""
        self.tensors: list[Tensor] = []
        self.fixed_tensors: set[int] = set()
        """The ids of those that are reached otherwise than as an item of a dict or a list."""
        self.classes: set[type] = set()
        """The classes of the objects, which have snapshots of their own."""
        self.refusal = ""

    def holds(self) -> bool:
        try:
            return (
                all(len(container) == length for container, length in self.lengths)
                and all(container[key] is value for container, key, value in self.items)
                and all(getattr(owner, name) is value for owner, name, value in self.attributes)
                and not any_is_compiled(self.uncompiled)
            )
        except (LookupError, AttributeError, ValueError):
            return False


class _Walk:
    """Takes the snapshot of what code with some names can reach from one object."""

    def __init__(self, names: Names, state: dict[int, Any], classes: _ClassCache) -> None:
        self.snapshot = Snapshot()
        self._names, self._state, self._classes = names, state, classes
        self._seen: set[int] = set()

    def item(self, container: Any, key: Any, is_named: bool = True) -> None:
        self.snapshot.items.append((container, key, value := container[key]))
        self.visit(value, is_named)

    def named_items(self, mapping: Any, computed: bool = False) -> None:
        names = self._names.names
        for name in list(mapping) if computed else [name for name in names if name in mapping]:
            if name not in _SEERS_OWN:
                self.item(mapping, name, name in names)

    def _attribute(self, owner: Any, name: str) -> None:
        self.snapshot.attributes.append((owner, name, value := getattr(owner, name)))
        self._fixed(value)

    def _fixed(self, value: Any) -> None:
        if type(value) in TENSOR_TYPES:
            self.snapshot.fixed_tensors.add(id(value))
        self.visit(value)

    def _namespace(self, mapping: Any, computed: bool = False) -> None:
        self.snapshot.lengths.append((mapping, len(mapping)))
        self.named_items(mapping, computed)

    def _open_namespace(self, mapping: Any) -> None:
        """Also note what `getattr` could find among a module's, class's or tensor's attributes."""
        self.named_items(mapping)
        if self._names.computes_names:
            self.snapshot.lengths.append((mapping, len(mapping)))
            for name, value in list(mapping.items()):
                if type(value) in _SETTING_TYPES and not name.startswith("__"):
                    self.item(mapping, name, is_named=False)

    def keeps(self, condition: Callable[[], bool]) -> None:
        """Note a condition's value, which must stay the same."""
        self._attribute(_Probe(condition), "value")

    def visit(self, value: Any, is_named: bool = True) -> None:
        """`is_named` is False if only a computed name leads to the value."""
        cls: type = type(value)
        if cls in CONSTANT_TYPES or id(value) in self._seen or issubclass(cls, _STATELESS):
            return
        self._seen.add(id(value))
        self._state[id(value)] = value
        if len(self._seen) > _MAX_OBJECTS:
            self.snapshot.refusal = _TOO_MUCH
        elif cls in TENSOR_TYPES:
            self.snapshot.tensors.append(value)
            self._open_namespace(vars(value))
        elif issubclass(cls, types.ModuleType):
            is_library = vars(value).get("__name__", "").partition(".")[0] in _LIBRARIES
            (self.named_items if is_library else self._open_namespace)(vars(value))
        elif issubclass(cls, type):
            for base in value.__mro__:
                if not base.__flags__ & _IMMUTABLE_TYPE:
                    members = self._classes.members(base)
                    self.snapshot.lengths.append((members, len(members)))
                    self._open_namespace(members)
        elif cls is types.FunctionType:
            self._function(value)
        elif cls in _WRAPPED:
            self._wrapper(value)
        elif cls is types.MappingProxyType:
            self.visit(*gc.get_referents(value))
        elif cls is contextvars.ContextVar:
            self._attribute(_Probe(functools.partial(value.get, None)), "value")
        elif cls is _CACHED_FUNCTION:
            self._cached_function(value)
        elif self._classes.is_transparent(cls):
            self._object(value, is_named and self._names.computes_names)
        else:
            self.snapshot.refusal = f"it can reach a {cls.__name__}, whose state seer cannot read"

    def _function(self, function: types.FunctionType) -> None:
        if function.__module__ not in FORWARDING_MODULES:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._attribute(function, name)
            self._open_namespace(vars(function))
            for cell in function.__closure__ or ():
                if gc.get_referents(cell):
                    self._attribute(cell, "cell_contents")

    def _wrapper(self, wrapper: Any) -> None:
        # A built-in function that is called from C is never reported to the profile function.
        function = getattr(wrapper, "func", None)
        if isinstance(function, types.BuiltinFunctionType) and not is_pytorchs(function):
            self.snapshot.refusal = f"it can call {function.__name__}"
        for name in _WRAPPED[type(wrapper)]:
            self._fixed(getattr(wrapper, name))

    def _cached_function(self, function: Any) -> None:
        """It answers from its cache without a frame, so all that it could answer is state."""
        for item in gc.get_referents(function):
            if type(item) is dict and item is not vars(function):  # The cache may be cleared.
                self.snapshot.items += [(item, *pair) for pair in item.items()]
            for result in item.values() if type(item) is dict else [item]:
                if type(result).__name__ != "_lru_list_elem" and item is not vars(function):
                    self._fixed(result)

    def _contents(self, value: Any) -> None:
        if len(value) > _MAX_ITEMS:
            self.snapshot.refusal = _TOO_MUCH
        elif isinstance(value, dict | list):
            self.snapshot.lengths.append((value, len(value)))
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self.item(value, key)
            if isinstance(value, dict) and len(keys := list(value)) > 1:
                self.keeps(lambda: all(map(operator.is_, value, keys)))
        else:
            for item in value:
                self._fixed(item)
            if isinstance(value, set):
                self.keeps(functools.partial(value.__eq__, set(value)))

    def _object(self, value: Any, computed: bool) -> None:
        cls: type = type(value)
        if issubclass(cls, _CONTAINERS):
            self._contents(value)
        if cls in _TRANSPARENT:
            return self._namespace(vars(value), computed) if cls is types.SimpleNamespace else None
        self.snapshot.attributes.append((value, "__class__", cls))
        self.snapshot.classes.add(cls)
        for name in self._classes.slots(cls):
            if computed or name in self._names.names:
                if hasattr(value, name):
                    self._attribute(value, name)
                else:
                    self.keeps(functools.partial(hasattr, value, name))
        if issubclass(cls, nn.Module):
            self._module(value, computed)
        elif cls.__dictoffset__:
            self._namespace(vars(value), computed)

    def _module(self, module: nn.Module, computed: bool) -> None:
        members, names = vars(module), self._names.names
        self.snapshot.lengths.append((members, len(members)))
        if CALL_OVERRIDE in members and not any_is_compiled([members]):
            self.snapshot.uncompiled.append(members)
        named = members.keys() & names
        for name in named | (members.keys() - _MODULE_INTERNALS) if computed else named:
            if name not in _SEERS_OWN:
                self.item(members, name, name in named)
        computed |= isinstance(module, _MODULE_LISTS)
        for name in MEMBER_DICTS:
            if computed or not names.isdisjoint(members[name]):
                self.snapshot.items.append((members, name, members[name]))
                (self._namespace if computed else self.named_items)(members[name], computed)


class _Probe:
    """Shows the result of a function as an attribute, which a snapshot can hold."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    @property
    def value(self) -> Any:
        return self._function()


def _importable(variables: dict[str, Any], names: Names) -> list[types.ModuleType]:
    """Return the loaded modules that import statements with these names can refer to."""
    parts = (variables.get("__package__") or "").split(".")
    packages = [".".join(parts[:count]) for count in range(len(parts) + 1)]
    paths = {f"{package}.{name}".strip(".") for package in packages for name in names.names}
    return [sys.modules[path] for path in paths & sys.modules.keys()]


class StateFinder:
    """Takes the snapshots of one recording."""

    def __init__(self) -> None:
        self.state: dict[int, Any] = {}
        """The objects that outlast the call, by id. All others were made during it, or passed."""
        self._classes = _ClassCache()
        self._new_modules: dict[int, nn.Module] = {}
        self._snapshots: dict[tuple[int, Names], list[Snapshot]] = {}

    def _keep(self, key: tuple[int, Names], snapshot: Snapshot) -> None:
        found = self._snapshots[key] = [snapshot]
        for cls in snapshot.classes:
            found += self.of_object(cls, key[1])

    def of_object(self, value: Any, names: Names) -> list[Snapshot]:
        if (key := (id(value), names)) not in self._snapshots:
            walk = _Walk(names, self.state, self._classes)
            walk.visit(value)
            self._keep(key, walk.snapshot)
        return self._snapshots[key][:]

    def of_globals(self, variables: dict[str, Any], names: Names) -> list[Snapshot]:
        if (key := (id(variables), names)) not in self._snapshots:
            walk = _Walk(names, self.state, self._classes)
            for name in names.global_names & variables.keys():
                walk.item(variables, name)
            if not names.names.isdisjoint(_GLOBALS_ATTRIBUTES):
                walk.snapshot.refusal = "it can read any global"
            if built_in := (names.global_names & vars(builtins).keys()) - variables.keys():
                walk.keeps(functools.partial(variables.keys().isdisjoint, built_in))
            walk.visit(Tensor)  # Its methods can be replaced.
            for module in _importable(variables, names) if names.imports else ():
                walk.visit(module)
            self._keep(key, walk.snapshot)
        return self._snapshots[key]

    def of_values(self, values: Iterable[Any], names: Names) -> Iterator[Snapshot]:
        """Yield the snapshots of the state among a frame's values, or inside them."""
        pending, seen = list(values), set()
        while pending:
            cls = type(value := pending.pop())
            if cls in CONSTANT_TYPES or id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(cls, Tensor) and id(value) not in self.state:
                continue
            if issubclass(cls, nn.Module) and "training" not in vars(value):
                self._new_modules[id(value)] = value  # A slice of a list of modules makes one.
            is_lasting = issubclass(cls, nn.Module | type | types.ModuleType)
            if id(value) in self.state or (is_lasting and id(value) not in self._new_modules):
                yield from self.of_object(value, names)
            elif len(seen) > _MAX_ITEMS:
                snapshot = Snapshot()
                snapshot.refusal = "it passes too many objects around"
                yield snapshot
                return
            elif cls not in (types.FunctionType, types.FrameType, types.GeneratorType):
                pending += gc.get_referents(value)
