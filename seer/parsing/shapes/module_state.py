"""Keep a traced step from changing the user's own tensors, modules, optimizers and checkpoints."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from seer.core import torch_private
from seer.core.torch_tensors import tensors_in
from seer.parsing.shapes.module_autocast import replacing_in_thread
from seer.parsing.shapes.module_files import keeping_files

_SETTERS = {
    **{getattr(Tensor, name).__set__: name for name in ("grad", "data", "requires_grad")},
    Tensor.requires_grad_: "requires_grad",
}


def _is_real(tensor: Tensor) -> bool:
    return not isinstance(tensor, torch_private.FakeTensor) and not nn.parameter.is_lazy(tensor)


def _refill(target: dict[str, Any], items: dict[str, Any]) -> None:
    target.clear()
    target.update(items)


class UserState:
    """What a step changes outside its own copy of the module. It is put back afterwards."""

    def __init__(self) -> None:
        self.own: set[object] = set()
        """The modules and tensors that belong to the trace."""
        self._undo: dict[tuple[int, str], Callable[[], object]] = {}
        self._values: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._new: weakref.WeakSet[Any] = weakref.WeakSet()
        """The modules and storages that the step created. The user may keep them as they are."""

    def _is_new(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._new

    def _keep_attribute(self, owner: object, name: str) -> bool:
        """Note an attribute's value, and return whether this is the first time."""
        if (id(owner), name) in self._undo or owner in self.own:
            return False
        self._undo[id(owner), name] = partial(setattr, owner, name, getattr(owner, name))
        return True

    def _keep_items(self, items: dict[str, Any]) -> None:
        if (id(items), "") not in self._undo:
            old = {key: copy.copy(x) if type(x) is list else x for key, x in items.items()}
            # An object without attributes is being created, and has no earlier state.
            self._undo[id(items), ""] = partial(_refill, items, old) if old else items.copy

    def before_function(self, func: Any, args: Sequence[Any]) -> None:
        """Note the attribute of a tensor that a function is about to set, such as its gradient."""
        if (name := _SETTERS.get(func)) and _is_real(args[0]) and args[0].is_leaf:
            if name != "grad" and self._is_new(args[0]):
                return
            self._keep_attribute(args[0], name)

    def before_operator(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Set aside the gradients that an operator leads to, and the values that it overwrites."""
        tensors = list(tensors_in([args, kwargs]))
        real = list(filter(_is_real, tensors))
        for item in real:
            if item.requires_grad and item.is_leaf and self._keep_attribute(item, "grad"):
                item.grad = None
        if not real or len(real) < len(tensors):  # With a fake argument, nothing is computed.
            return
        for item in tensors_in(torch_private.written_arguments(func, args, kwargs)):
            has_values = (
                item.layout == torch.strided and not item.is_meta and not self._is_new(item)
            )
            if has_values and (storage := item.untyped_storage()) not in self._values:
                values = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")
                self._values[storage] = values.untyped_storage().copy_(storage)

    def after_operator(self, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """Note the memory that an operator has allocated for real tensors."""

        def storages(value: Any) -> set[Any]:
            real = filter(_is_real, tensors_in(value))
            return {item.untyped_storage() for item in real if item.layout == torch.strided}

        if made := storages(result):
            self._new.update(made - storages([args, kwargs]))

    def _create_module(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self._new.add(module)

    def _set_on_module(self, original: Any, module: nn.Module, name: str, value: Any) -> None:
        is_state = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        if (is_state or name == "training") and hasattr(module, name) and module not in self._new:
            self._keep_attribute(module, name)
        original(module, name, value)

    def _set_on_scheduler(self, original: Any, scheduler: object, name: str, value: Any) -> None:
        self._keep_items(vars(scheduler))
        original(scheduler, name, value)

    def _watching_groups(self) -> Any:
        """Return a context in which an optimizer's settings are noted before they are read."""
        thread = threading.get_ident()

        def read(optimizer: Optimizer) -> Any:
            if (groups := vars(optimizer).get("param_groups")) is None:
                raise AttributeError("param_groups")
            for group in groups if threading.get_ident() == thread else ():
                self._keep_items(group)
            return groups

        def write(optimizer: Optimizer, groups: Any) -> None:
            vars(optimizer)["param_groups"] = groups

        return mock.patch.object(Optimizer, "param_groups", property(read, write), create=True)

    def _restore(self) -> None:
        for storage, values in list(self._values.items()):
            if storage.nbytes() == values.nbytes():
                storage.copy_(values)
        for undo in reversed(self._undo.values()):
            undo()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo this thread's changes at the end, and let its `torch.save` do nothing until then."""
        with ExitStack() as stack:
            stack.callback(self._restore)
            stack.enter_context(keeping_files())
            stack.enter_context(self._watching_groups())
            patches: list[tuple[object, str, Callable[..., Any]]] = [
                (nn.Module, "__init__", self._create_module),
                (nn.Module, "__setattr__", self._set_on_module),
                (LRScheduler, "__setattr__", self._set_on_scheduler),
                (torch, "save", lambda *_, **__: None),
            ]
            # These cover a `save` that was imported by name before the trace began.
            patches += [
                (torch.serialization, name, lambda *_, **__: nullcontext())
                for name in torch_private.SAVING_FUNCTIONS
            ]
            for patch in patches:
                stack.enter_context(replacing_in_thread(*patch))
            yield
