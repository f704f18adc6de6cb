"""Rebuild the tables in seer/generation/zoo by tracing networks on PyTorch's meta device.

Needs torch, torchvision, timm and transformers, but no weights, downloads or GPU:

    python tools/trace_networks.py
"""

import csv
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from network_sources import audio, images, libraries, volumes
from network_sources.outlines import NetworkSource

from seer.core.problem import format_axes
from seer.core.torch_private import TorchDispatchMode

ZOO = Path(__file__).resolve().parents[1] / "seer" / "generation" / "zoo"


class ConvCall(NamedTuple):
    c: int
    k: int
    filter: tuple[int, ...]
    stride: tuple[int, ...]
    pad: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    transposed: int
    output_pad: tuple[int, ...]
    batch: int
    size: tuple[int, ...]


class ConvRecorder(TorchDispatchMode):
    """Collects every convolution that reaches PyTorch's dispatcher."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[ConvCall] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.convolution.default:
            x, weight, _, stride, pad, dilation, transposed, output_pad, groups = args
            batch, c, *size = x.shape
            stride, pad, dilation, output_pad = (
                tuple(values) * (len(size) // len(values))
                for values in (stride, pad, dilation, output_pad)
            )
            shape = (c, result.shape[1], tuple(weight.shape[2:]), stride, pad, dilation, groups)
            self.calls.append(ConvCall(*shape, int(transposed), output_pad, batch, tuple(size)))
        return result


def record(forward: Callable[..., object], channels: int, size: Sequence[int]) -> list[ConvCall]:
    recorder = ConvRecorder()
    with recorder:
        forward(torch.empty(1, channels, *size))
    return recorder.calls


def axes(values: Iterable[int]) -> str:
    return "x".join(map(str, values))


def layer_rows(source: NetworkSource) -> list[list[object]]:
    """Return a network's rows of layers.csv.

    It is traced at its native size and at twice that, which shows how each layer's input grows.
    """
    with torch.device("meta"), torch.no_grad():
        forward = source.build()
        native = record(forward, source.channels, source.size)
        doubled = record(forward, source.channels, [2 * size for size in source.size])
    layers = Counter(
        (call, tuple(b - a for a, b in zip(call.size, large.size, strict=True)))
        for call, large in zip(native, doubled, strict=True)
    )
    return [
        [
            *(source.name, call.c, call.k, axes(call.filter)),
            *map(format_axes, (call.stride, call.pad, call.dilation)),
            *(call.groups, call.transposed, format_axes(call.output_pad), call.batch),
            *(format_axes(call.size), format_axes(growth), count),
        ]
        for (call, growth), count in layers.items()
    ]


def write(name: str, header: str, rows: Iterable[Sequence[object]]) -> None:
    with (ZOO / name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header.split(), *rows])


def main() -> None:
    sources = [*libraries.SOURCES, *images.SOURCES, *volumes.SOURCES, *audio.SOURCES]
    layers = []
    for source in sources:
        print(source.name, file=sys.stderr)
        layers += layer_rows(source)
    write(
        "networks.csv",
        "name family channels size origin",
        [(s.name, s.family, s.channels, axes(s.size), s.origin) for s in sources],
    )
    write(
        "layers.csv",
        "network c k filter stride pad dilation groups transposed output_pad "
        "batch size growth calls",
        layers,
    )


if __name__ == "__main__":
    main()
