"""Summarize which engine ran each convolution of a model, and why."""

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from seer.core.io.output import write_rows
from seer.core.problem import Conv
from seer.core.torch_operators import CONV_LAYERS
from seer.plans.pick_file import PYTORCH
from seer.torch import ownership
from seer.torch.layouts import RegionRow, region_rows
from seer.torch.ownership import ModuleTag
from seer.torch.registration import registration

_NAMED_LAYERS = 3
"""How many layers the printed summary names for each reason."""


@dataclass(frozen=True)
class SummaryRow:
    """One pass of one module at one shape. `problem` is None if calls fell back before that."""

    layer: str
    problem: Conv | None
    candidate: str
    """An engine's name, or `pytorch`."""
    reason: str
    """Why PyTorch runs the pass, or ran some of its calls."""
    basis: str | None = None
    time_us: float | None = None
    pytorch_us: float | None = None


@dataclass(frozen=True, repr=False)
class Summary:
    """The result of `seer.torch.summary`, which prints as a table."""

    rows: tuple[SummaryRow, ...]
    hits: int
    """How many problems were found in the pick file. `misses` counts those that were not."""
    misses: int
    note: str = ""
    regions: tuple[RegionRow, ...] = ()
    """The layout that was chosen for each part of the model."""

    def __repr__(self) -> str:
        seer_rows = [row for row in self.rows if row.candidate != PYTORCH]
        layers = {row.layer for row in self.rows}
        out = io.StringIO()
        print(
            f"seer runs passes of {len({row.layer for row in seer_rows})} of {len(layers)} layers. "
            f"Saved picks: {self.hits} hits, {self.misses} misses.",
            file=out,
        )
        _print_regions(self.regions, out)
        if seer_rows:
            columns = ("layer", "input", "pass", "time_us", "pytorch_us", "basis", "engine")
            print(file=out)
            write_rows(columns, map(_cells, seer_rows), "table", out)
        for reason, count in Counter(row.reason for row in self.rows if row.reason).most_common():
            names = [row.layer for row in self.rows if row.reason == reason]
            print(f"\nPyTorch, {count} of {len(self.rows)} rows: {reason}", file=out)
            print(f"  {_some(names)}", file=out)
        return f"{out.getvalue()}\n{self.note}".rstrip()


def _print_regions(regions: tuple[RegionRow, ...], out: io.StringIO) -> None:
    if planned := [row for row in regions if row.basis]:
        columns = ("region", "input", "channels_last", "conversions", "time_us", "pytorch_us")
        print(file=out)
        write_rows((*columns, "basis"), map(_region_cells, planned), "table", out)
    for reason in dict.fromkeys(row.reason for row in regions if row.reason):
        names = [row.layer for row in regions if row.reason == reason]
        print(f"\nPyTorch's layout: {reason}\n  {_some(names)}", file=out)


def _region_cells(row: RegionRow) -> tuple[object, ...]:
    size, moved = "x".join(map(str, row.input_size)), f"{row.channels_last} of {row.convolutions}"
    times = [round(us or 0) for us in (row.time_us, row.pytorch_us)]
    name = f"compiled from {row.layer}" if row.is_compiled else row.layer or "the model"
    return name, size, moved, row.conversions, *times, row.basis


def _some(layers: list[str]) -> str:
    names = list(dict.fromkeys(layers))
    more = f" and {len(names) - _NAMED_LAYERS} more" if len(names) > _NAMED_LAYERS else ""
    return ", ".join(name or "the model" for name in names[:_NAMED_LAYERS]) + more


def _cells(row: SummaryRow) -> tuple[object, ...]:
    conv: Any = row.problem
    size = "x".join(map(str, (conv.n, conv.c, *conv.input_size)))
    times = [None if us is None else round(us) for us in (row.time_us, row.pytorch_us)]
    return row.layer, size, conv.pass_, *times, row.basis, row.candidate


def _rows(name: str, module: nn.Module | None, tags: list[ModuleTag]) -> Iterator[SummaryRow]:
    routes = [route for tag in tags for route in list(tag.routes.values())]
    for route in routes:
        for pass_, choice in route.choices.items():
            launcher, reason, time_us = choice.launcher, choice.reason, choice.pytorch_us
            if launcher and route.loses_to_fused_bias(choice):
                launcher, reason = None, "PyTorch's own kernel adds the bias too, which gains more"
            elif launcher:
                reason, time_us = route.notes.get(pass_, ""), choice.time_us
            candidate = launcher.plan.candidate if launcher else PYTORCH
            yield SummaryRow(
                name, choice.problem, candidate, reason, choice.basis, time_us, choice.pytorch_us
            )
    if not routes and isinstance(module, CONV_LAYERS):
        reason = "seer has seen no call of it on a GPU" if tags else "it is not optimized"
        yield SummaryRow(name, None, PYTORCH, reason)


def summarize(model: nn.Module | None) -> Summary:
    """Summarize a model's calls, or with None all that `enable` has covered."""
    modules = list(ownership.tags_of_process() if model is None else ownership.tags_by_name(model))
    selectors = {tag.selector for _, _, tags in modules for tag in tags}
    rows = dict.fromkeys(row for module in modules for row in _rows(*module))
    hits, misses = sum(item.hits for item in selectors), sum(item.misses for item in selectors)
    regions = tuple(dict.fromkeys(row for module in modules for row in region_rows(*module)))
    return Summary(tuple(rows), hits, misses, registration.note(), regions)
