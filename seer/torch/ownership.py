"""Find the module that a convolution call belongs to, and so the options that hold for it.

The dispatcher passes only tensors, and the weight is often a cast or a computed copy that leads
back to no parameter. So `optimize` puts a tag on each module, and a call belongs to the innermost
module that has a method on the Python stack. Compiled code has no such methods, and is recognized
by the parameters among its arguments. A backward pass takes its forward's tag: see `history`.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, fx, nn

from seer.core.torch_operators import CONV_LAYERS
from seer.core.torch_private import calls_compiled_code, is_compiled_nodes_forward, tensor_dicts
from seer.torch.calls import Sizes
from seer.torch.options import OptimizeOptions
from seer.torch.passes import ExecutionRoute
from seer.torch.selector import EngineSelector

_ATTRIBUTE = "_seer"
_MAX_CACHED = 1 << 14

TensorDict = dict[str, Tensor | None]


class ModuleTag:
    """A module's selector, and the routes of the calls that the module has made.

    It holds no reference to the module, only to the module's dicts of parameters, buffers and
    parametrizations. Those stay the module's own through `copy.deepcopy` and `torch.save`.
    """

    def __init__(
        self,
        selector: EngineSelector,
        tensors: Sequence[TensorDict] = (),
        weight_size: Sizes | None = None,
        parametrizations: nn.Module | None = None,
    ) -> None:
        self.selector = selector
        self._tensors, self._parametrizations = tensors, parametrizations
        self.weight_size = weight_size
        """It is None unless the module is one of `CONV_LAYERS`."""
        self.routes: dict[int, ExecutionRoute] = {}
        """By the number of the call's signature."""
        self.regions: list[Any] = []
        """What `layouts` decided for the compiled graphs that start with this module."""
        self.ref = weakref.ref(self)
        self.finalizer: weakref.finalize[[], ModuleTag] | None = None
        """It makes the extension forget the routes when the tag goes."""

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.selector.options._asdict()
        return loaded_tag, (options, self._tensors, self.weight_size, self._parametrizations)

    def tensors(self) -> Iterator[Tensor | None]:
        """Yield what the module holds now."""
        inner = self._parametrizations.modules() if self._parametrizations else ()
        for tensors in chain(self._tensors, *map(tensor_dicts, inner)):
            yield from list(tensors.values())


class _Process:
    """What `enable` covers: every module without a tag of its own, and calls outside any module."""

    def __init__(self, selector: EngineSelector) -> None:
        self.outside_modules = ModuleTag(selector)
        self.tags: dict[int, tuple[weakref.ref[nn.Module], ModuleTag]] = {}
        self.compiled_tags: dict[int, ModuleTag] = {}
        """By a parameter's id, which is all that compiled code shows of a module."""

    def tag_of_parameter(self, parameter: nn.Parameter) -> ModuleTag:
        if id(parameter) not in self.compiled_tags:
            if len(self.compiled_tags) >= _MAX_CACHED:
                self.compiled_tags.clear()
            self.compiled_tags[id(parameter)] = ModuleTag(self.outside_modules.selector)
        return self.compiled_tags[id(parameter)]

    def tag_of(self, module: nn.Module) -> ModuleTag:
        key, tags = id(module), self.tags
        if key not in tags:
            ref = weakref.ref(module, lambda _: tags.pop(key, None))
            tags[key] = ref, ModuleTag(self.outside_modules.selector)
        return tags[key][1]


listeners: list[Callable[[], None]] = []
"""These are called whenever more or fewer calls are covered."""

_process: _Process | None = None
_tags = weakref.WeakValueDictionary[int, ModuleTag]()
_selectors = weakref.WeakValueDictionary[OptimizeOptions, EngineSelector]()
"""The latest selector for each set of options, which copied and loaded modules go on to share."""


def _changed() -> None:
    _index.is_stale = True
    _index.unknown.clear()
    for listener in listeners:
        listener()


def covers_anything() -> bool:
    return bool(_process or _tags)


def _weight_size(module: Any) -> Sizes | None:
    if not isinstance(module, CONV_LAYERS):
        return None
    first, second = (module.out_channels, module.in_channels)[:: -1 if module.transposed else 1]
    return first, second // module.groups, *module.kernel_size


def _parts(module: nn.Module) -> list[nn.Module]:
    """Return a module and its parametrizations, whose tensors count as the module's own."""
    inner = dict(module.named_children()).get("parametrizations")
    return [module, *(inner.modules() if inner else ())]


def add_tags(modules: Iterable[nn.Module], selector: EngineSelector) -> None:
    _selectors[selector.options] = selector
    done: set[int] = set()
    for module in modules:
        if id(module) not in done:
            done.update(map(id, parts := _parts(module)))
            tag = ModuleTag(selector, tensor_dicts(module), _weight_size(module), *parts[1:2])
            _tags[id(tag)] = vars(module)[_ATTRIBUTE] = tag
    _changed()


def remove_tags(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        _tags.pop(id(vars(module).pop(_ATTRIBUTE, None)), None)
    _changed()


def shared_selector(options: dict[str, Any]) -> EngineSelector:
    """Return the selector for a copied or loaded module's options."""
    key = OptimizeOptions(**options)
    return _selectors.get(key) or _selectors.setdefault(key, EngineSelector(key))


def loaded_tag(
    options: dict[str, Any],
    tensors: Sequence[TensorDict],
    weight_size: Sizes | None,
    parametrizations: nn.Module | None = None,
) -> ModuleTag:
    """Rebuild a tag. Saved models call this function by its path, some with three arguments."""
    tag = ModuleTag(shared_selector(options), tensors, weight_size, parametrizations)
    _tags[id(tag)] = tag
    _changed()
    return tag


def cover_process(selector: EngineSelector | None) -> None:
    """Give every call without a tag to this selector, or with None to PyTorch."""
    global _process
    _process = _Process(selector) if selector else None
    _changed()


def is_covered(module: nn.Module) -> bool:
    return bool(_process) or _ATTRIBUTE in vars(module)


def tag_of(module: nn.Module | None) -> ModuleTag | None:
    """Return the tag that a module's calls get, or those outside any module."""
    if module is None:
        return _process.outside_modules if _process else None
    return vars(module).get(_ATTRIBUTE) or (_process.tag_of(module) if _process else None)


def tags_by_name(model: nn.Module) -> Iterator[tuple[str, nn.Module, list[ModuleTag]]]:
    """Yield each of a model's modules with its name, and the tags that its calls have got."""
    compiled = _process.compiled_tags if _process else {}
    done: set[int] = set()
    for name, module in model.named_modules():
        if id(module) not in done:
            done.update(map(id, parts := _parts(module)))
            parameters = [item for part in parts for item in part.parameters(recurse=False)]
            tags = [tag_of(module), *(compiled.get(id(item)) for item in parameters)]
            yield name, module, [tag for tag in tags if tag]


def tags_of_process() -> Iterator[tuple[str, None, list[ModuleTag]]]:
    """Yield the tags that `enable` has given out, under names that only tell them apart."""
    if _process:
        named = [(type(ref()).__name__, tag) for ref, tag in list(_process.tags.values())]
        named += [("compiled layer", tag) for tag in list(_process.compiled_tags.values())]
        for i, (name, tag) in enumerate(item for item in named if item[1].routes):
            yield f"{name} {i}", None, [tag]
        yield "no module", None, [_process.outside_modules]


class _TagIndex:
    """Look-ups among the tags of all optimized modules. It keeps none of them alive."""

    def __init__(self) -> None:
        self.is_stale = True
        self._by_tensor: dict[int, weakref.ref[ModuleTag]] = {}
        self._by_weight_size: dict[Sizes | None, list[weakref.ref[ModuleTag]]] = {}
        self.unknown: set[int] = set()
        """The ids of parameters that no tag had. A later parameter may get such an id."""
        self.shared: set[int] = set()
        """The ids of the tensors that several modules hold."""

    def _rebuild(self) -> None:
        self.is_stale = False
        by_tensor: dict[int, weakref.ref[ModuleTag]] = {}
        self._by_weight_size, shared = {}, set()
        for tag in list(_tags.values()):
            self._by_weight_size.setdefault(tag.weight_size, []).append(tag.ref)
            entries = dict.fromkeys(map(id, tag.tensors()), tag.ref)
            shared |= entries.keys() & by_tensor.keys()
            by_tensor |= entries
        self._by_tensor, self.shared = by_tensor, shared

    def layers(self, weight_size: Sizes) -> list[ModuleTag]:
        if self.is_stale:
            self._rebuild()
        return [tag for ref in self._by_weight_size.get(weight_size, ()) if (tag := ref())]

    def holder(self, tensor: Tensor) -> ModuleTag | None:
        """Return the tag of the module that has this tensor as a parameter or a buffer."""
        if self.is_stale:
            self._rebuild()
        ref = self._by_tensor.get(id(tensor))
        tag = ref() if ref else None
        return tag if tag and id(tensor) in map(id, tag.tensors()) else None

    def holder_of_any_age(self, tensor: Tensor) -> ModuleTag | None:
        """Also find a parameter that a module got after `optimize`. The first miss is slow."""
        tag = self.holder(tensor)
        if tag or not isinstance(tensor, nn.Parameter) or id(tensor) in self.unknown:
            return tag
        if len(self.unknown) >= _MAX_CACHED:
            self.unknown.clear()
        self.unknown.add(id(tensor))
        self.is_stale = True
        return self.holder(tensor)


_index = _TagIndex()


def has_silent_layer(weight_size: Sizes) -> bool:
    """Return whether an optimized layer with such a weight has yet to make its first call."""
    return any(not tag.routes for tag in _index.layers(weight_size))


def tag_of_parameter(tensor: Tensor) -> ModuleTag | None:
    """Return the tag of the calls that compiled code makes with this tensor as their weight."""
    tag = _index.holder_of_any_age(tensor)
    if not tag and _process and isinstance(tensor, nn.Parameter):
        return _process.tag_of_parameter(tensor)
    return tag


def identifies(tensor: Tensor, tag: ModuleTag | None) -> bool:
    """Return whether every call with a weight made from this tensor can be given this tag."""
    if holder := _index.holder_of_any_age(tensor):
        return holder is tag and id(tensor) not in _index.shared
    return isinstance(tensor, nn.Parameter) and id(tag) not in _tags


class _Kind(Enum):
    """What a function on the stack tells about the caller."""

    SEER = auto()
    METHOD = auto()
    COMPILED = auto()
    OTHER = auto()


_kinds: dict[int, tuple[_Kind, CodeType]] = {}
"""By the code's id, since its hash is slow. Holding the code keeps the id in use."""


def _variables(frame: FrameType, *names: str) -> list[Any]:
    variables = frame.f_locals
    values = [variables.get(name) for name in names]
    # Before Python 3.13 this is a copy that the frame keeps, along with every tensor in it.
    # A debugger, or a function that calls `locals`, still needs it.
    if type(variables) is dict and not frame.f_trace and "locals" not in frame.f_code.co_names:
        variables.clear()
    return values


def _classify(frame: FrameType) -> tuple[_Kind, CodeType]:
    code, kind = frame.f_code, _Kind.OTHER
    if frame.f_globals.get("__package__") == __package__:
        kind = _Kind.SEER
    elif calls_compiled_code(frame):
        kind = _Kind.COMPILED
    elif "self" in (*code.co_varnames[:1], *code.co_freevars):
        kind = _Kind.METHOD if isinstance(_variables(frame, "self")[0], nn.Module) else kind
    if len(_kinds) >= _MAX_CACHED:
        _kinds.clear()
    return _kinds.setdefault(id(code), (kind, code))


class _CompiledGraph:
    """For each convolution in a compiled graph, the argument that tells whose it is."""

    def __init__(self) -> None:
        self._positions: dict[tuple[int, ...], int | None] = {}
        self._seen = Counter[Sizes]()
        self._filters: set[int] | None = None
        """The parameters that may be a convolution's, even if its calls never reach Python."""

    def parameter(self, site: tuple[int, ...], arguments: Sequence[Any], w: Tensor) -> Any:
        size = tuple(w.shape)
        if (site := site + size) not in self._positions:
            # The compiler lists the arguments in the order of their first use.
            tensors = {i: item for i, item in enumerate(arguments) if isinstance(item, Tensor)}
            in_1d = size[:2] + size[3:] if size[2] == 1 else size  # `layouts` runs 1D as 2D.
            alike = [i for i, item in tensors.items() if item.shape in (size, in_1d)]
            alike = alike or [i for i, item in tensors.items() if isinstance(item, nn.Parameter)]
            self._positions[site] = alike[self._seen[size] % len(alike)] if alike else None
            self._seen[size] += 1
        position = self._positions[site]
        return None if position is None or position >= len(arguments) else arguments[position]

    def sole_selector(self, arguments: Sequence[Any]) -> EngineSelector | None:
        """Return the selector of all its convolutions, if their layers share one and have run.

        The first answer is None, so that a whole run shows where the convolutions are.
        """
        if self._filters is None:
            given = enumerate(arguments)
            self._filters = {i for i, x in given if isinstance(x, nn.Parameter) and x.dim() > 2}
            return None
        seen, selectors = set(self._positions.values()), set()
        for position in seen | self._filters:
            if position is None or position >= len(arguments):
                return None
            tag = tag_of_parameter(arguments[position])
            selectors.add(tag.selector if tag and (tag.routes or position not in seen) else None)
        return selectors.pop() if len(selectors) == 1 else None


_graphs = weakref.WeakKeyDictionary[Any, _CompiledGraph]()


def _tag_in_compiled_code(frame: FrameType, site: tuple[int, ...], w: Tensor) -> ModuleTag | None:
    function, arguments = _variables(frame, "fn", "args")
    graph = _graphs.get(function) or _graphs.setdefault(function, _CompiledGraph())
    parameter = graph.parameter(site, arguments, w)
    parameter = w if isinstance(w, nn.Parameter) else parameter
    return None if parameter is None else tag_of_parameter(parameter)


def selector_of_running_graph() -> EngineSelector | None:
    """Return the `sole_selector` of a compiled graph whose forward is an autograd node's."""
    frame: FrameType | None = sys._getframe(1)
    is_a_node = False
    while frame:
        kind, _ = _kinds.get(id(frame.f_code)) or _classify(frame)
        is_a_node |= is_compiled_nodes_forward(frame)
        if kind is _Kind.METHOD and not isinstance(_variables(frame, "self")[0], fx.GraphModule):
            break
        if kind is _Kind.COMPILED and is_a_node:
            function, arguments = _variables(frame, "fn", "args")
            return graph.sole_selector(arguments) if (graph := _graphs.get(function)) else None
        frame = frame.f_back
    return None


def tag_of_caller(w: Tensor, default: ModuleTag | None = None) -> ModuleTag | None:
    """Return the tag of the call that is under way, or `default` if no module makes it."""
    frame: FrameType | None = sys._getframe(1)
    site: list[int] = []
    while frame:
        kind, code = _kinds.get(id(frame.f_code)) or _classify(frame)
        if kind is _Kind.METHOD:
            (module,) = _variables(frame, "self")
            if isinstance(module, nn.Module):
                if tag := vars(module).get(_ATTRIBUTE):
                    return tag  # type: ignore[no-any-return]
                if not isinstance(module, fx.GraphModule):
                    return _index.holder(w) or tag_of(module)
        elif kind is _Kind.COMPILED and (tag := _tag_in_compiled_code(frame, tuple(site), w)):
            return tag
        if kind is not _Kind.SEER:
            site += id(code), frame.f_lasti
        frame = frame.f_back
    return _index.holder(w) or default or tag_of(None)
