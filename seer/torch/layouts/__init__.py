"""Run parts of a network channels-last, where that is faster and nobody can see it.

A *region* is a call of a module that is proved to be nothing but a sequence of known operators. It
is *replayed*: a generated function runs that sequence, with some operators in their channels-last
*form*. Everything else, and everything outside, sees PyTorch's own strides.

- `entry` stands before a module's call, which `arguments` reduces to a key.
- `recording` watches one real call, with the lists in `torch_operators`. `state` finds all that its
  Python code can read or write, and `guard` checks before each replay that this has not changed.
- `planning` finds the `forms` in the `graph`, has them timed (`trials`, `engines`, `timings_file`),
  and asks `seer.prediction.layouts` which to take. `regions` holds the outcome.
- `program` writes the function, with the `conversions` that it needs.
- `norms` is a channels-last group and instance norm, which PyTorch lacks. `substitutes` has faster
  calls of some other operators.
- `compiled` makes the same choice as a graph pass of `torch.compile`, on `fx_graphs`.

Add an operator to `seer.core.torch_operators`, and to `forms` if it can run channels-last.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from seer.core import torch_private
from seer.core.torch_operators import CONV_LAYERS
from seer.torch import ownership
from seer.torch.layouts import compiled
from seer.torch.layouts.entry import attach, detach, entry_of, paused
from seer.torch.layouts.regions import RegionRow
from seer.torch.options import OptimizeOptions
from seer.torch.ownership import ModuleTag

__all__ = ["RegionRow", "install", "paused", "region_rows", "uninstall"]


def _may_convolve(module: nn.Module) -> bool:
    tensors = [item for held in torch_private.tensor_dicts(module) for item in held.values()]
    return isinstance(module, CONV_LAYERS) or any(
        type(item) in (Tensor, nn.Parameter) and item is not None and item.dim() > 2
        for item in tensors
    )


def _can_have_entry(module: nn.Module) -> bool:
    """A lone layer gains nothing, and a class that pickles itself may not bear an entry's cycle."""
    cls = type(module)
    return (
        not isinstance(module, (*CONV_LAYERS, nn.ModuleList, nn.ModuleDict))
        and not isinstance(module, torch.jit.ScriptModule)
        and (cls.__reduce__, cls.__reduce_ex__) == (object.__reduce__, object.__reduce_ex__)
    )


def install(model: nn.Module, options: OptimizeOptions) -> None:
    """Let a model's calls become regions, if the options allow it. Any earlier ones are dropped."""
    uninstall(model)
    if options.layouts and not options.dynamic and torch_private.has(torch_private.LAYOUTS):
        convolving = set(map(id, filter(_may_convolve, model.modules())))
        for module in filter(_can_have_entry, model.modules()):
            if not convolving.isdisjoint(map(id, module.modules())):
                attach(module)


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        detach(module)


def region_rows(name: str, module: nn.Module | None, tags: list[ModuleTag]) -> list[RegionRow]:
    """Return what was decided for a module's calls, and for the compiled graphs that it starts."""
    rows = [row for tag in tags for row in tag.regions]
    if module is not None and (entry := entry_of(module)):
        rows += [item.row for regions in list(entry.regions.values()) for item in regions]
    return [replace(row, layer=name) for row in rows if row.convolutions]


ownership.listeners.append(compiled.update)
