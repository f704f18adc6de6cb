"""Describe example tensors, nested as a module takes them, and put others in their places."""

import copy
import inspect
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from seer.core.errors import InputError
from seer.parsing.shapes.step_options import InputSpec

_MAX_KEPT_INDICES, _MAX_KEPT_FLOATS = 1 << 20, 1 << 12
"""Tensors of up to this many elements keep their values: masks, lengths and boxes steer a step."""


@dataclass(eq=False)
class Example:
    """A copy of an example tensor, which is on the meta device unless its values are kept."""

    tensor: Tensor
    name: str = ""
    """Its key in the nearest dict or dataclass around it."""

    def values(self, sizes: Sequence[int]) -> Tensor | None:
        """Return the values, repeated or cut to another batch size, or None if they are unknown."""
        old = self.tensor
        if old.is_meta or tuple(sizes[1:]) != old.shape[1:] or (sizes and not len(old)):
            return None
        if tuple(sizes) == old.shape:
            return old.detach().clone()
        if sizes[0] * old[0].numel() > 16 * _MAX_KEPT_INDICES:
            return None
        return old.detach()[torch.arange(sizes[0]) % len(old)]


def _mapped(value: Any, kind: type, change: Callable[[Any, str], Any], name: str = "") -> Any:
    """Return a copy of a nesting, with `change` applied to each object of a kind and its key."""
    if isinstance(value, kind):
        return change(value, name)
    if isinstance(value, Mapping):
        # A subclass may offer its items as attributes, as a tokenizer's output does.
        new = copy.copy(value) if isinstance(value, dict | UserDict) else {}
        for key, item in value.items():
            new[key] = _mapped(item, kind, change, str(key))
        return new
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace(**_mapped(vars(value), kind, change))
    if isinstance(value, list | tuple):
        items = [_mapped(item, kind, change, name) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for key in (field.name for field in fields(value)):
            object.__setattr__(value, key, _mapped(getattr(value, key), kind, change, key))
    return value


def described(given: Any) -> tuple[tuple[InputSpec, ...], Any]:
    """Return an input for each example tensor, and the nesting that `arguments` fills again."""
    inputs: list[InputSpec] = []

    def describe(tensor: Tensor, name: str) -> Example:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise InputError("an example input must be a dense tensor, not a sparse or nested one")
        limit = _MAX_KEPT_FLOATS if tensor.is_floating_point() else _MAX_KEPT_INDICES
        if tensor.is_meta or tensor.numel() > limit:
            kept = torch.empty_like(tensor, device="meta")
        else:
            kept = tensor.detach().to("cpu", copy=True)
        example = Example(kept.requires_grad_(tensor.requires_grad), name)
        inputs.append(InputSpec(None, tuple(tensor.shape), example=example))
        return example

    nesting = _mapped(given, Tensor, describe)
    if not inputs:
        raise InputError("the example inputs hold no tensor")
    return tuple(inputs), nesting


def listed_samples(nesting: Any) -> int:
    """Return the batch size if the first argument is a list of images, as a detector's, or 0."""
    first = next(iter(nesting.values())) if isinstance(nesting, Mapping) else nesting
    first = first[0] if type(nesting) is tuple else first
    is_listed = isinstance(first, list) and all(
        isinstance(item, Example) and item.tensor.dim() == 3 for item in first
    )
    return len(first) if is_listed and len({item.tensor.shape[0] for item in first}) == 1 else 0


def arguments(
    module: nn.Module, inputs: Sequence[InputSpec], nesting: Any, tensors: Sequence[Tensor]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the positional and keyword arguments of a call, given a tensor for each input."""
    pairs = list(zip(inputs, tensors, strict=True))
    if nesting is None:
        return [x for spec, x in pairs if not spec.name], {s.name: x for s, x in pairs if s.name}
    tensor_of = {spec.example: x for spec, x in pairs}
    filled = _mapped(nesting, Example, lambda example, _: tensor_of[example])
    if isinstance(filled, Mapping):
        return (), dict(filled)
    if isinstance(filled, list):
        try:
            inspect.signature(module.forward).bind(filled)
        except TypeError:
            return filled, {}
    return (filled if type(filled) is tuple else (filled,)), {}
