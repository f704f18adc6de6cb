"""List, write and read the cases to measure: steps of networks, and bundles of random programs."""

import itertools
import json
import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from seer.core.errors import InputError, quoted
from seer.core.problem import standard_spelling
from seer.generation import zoo
from seer.generation.splits import HELD_OUT_FAMILIES

PROGRAMS = (
    "programs:operators",
    "programs:depthwise",
    "programs:convolutions",
    "programs:training",
)
CHANGES = ("", "picks", "pad_input", "pad_inner", "group_width")

_PARTIAL_FAMILIES = ("deeplab", "detection")
"""The zoo holds only a part of each of these networks, so it cannot estimate their memory."""
_FIXED_SIZE_FAMILIES = ("vit", "swin")
_MAX_GIB = 4.0


class OperatorCase(NamedTuple):
    """One thing to measure. Its fields' names are keys in the stored lists and records."""

    source: str
    """A network as `seer shapes` names it, or one of `PROGRAMS`."""
    input: tuple[int, ...] = ()
    dtype: str = "float32"
    layout: str = "nchw"
    train: bool = False
    change: str = ""
    """The advice to apply to the network first: one of `CHANGES`."""
    value: int = 0
    """The seed of a bundle of programs, or the width for the change `group_width`."""
    held_out: bool = False
    """If true, only the step's totals are recorded, so that nothing can be trained on it."""
    gib: float = 2.0
    """Its approximate memory, which decides how many cases can share the GPU."""

    @property
    def name(self) -> str:
        """A name that is safe for a file."""
        if self.source in PROGRAMS:
            return f"{self.source.replace(':', '-')}-{self.value}"
        words = [self.source.rpartition(":")[2], "x".join(map(str, self.input)), self.dtype]
        words += [self.layout, "train" if self.train else "infer"]
        words += [f"{self.change}{self.value or ''}"] * bool(self.change)
        return "".join(c if c.isalnum() or c in "-_" else "_" for c in "-".join(words))


def needed_gib(network: zoo.ZooNetwork, sizes: tuple[int, ...], dtype: str, train: bool) -> float:
    """Estimate a step's memory generously, from its convolutions alone."""
    tensors = [
        (max(conv.c * math.prod(conv.input_size), conv.k * math.prod(conv.output_size)), layer)
        for conv, layer in zip(network.convs(1, sizes[2:]), network.layers, strict=True)
    ]
    largest = max(size for size, _ in tensors)
    saved = 2 * sum(size * layer.calls for size, layer in tensors) * train
    if network.family in (*_FIXED_SIZE_FAMILIES, "convnext", "mambaout", "pvt"):
        largest, saved = 4 * largest, 5 * saved + (150 * largest if len(tensors) < 3 else 0) * train
    itemsize = 2 if dtype in ("fp16", "bf16") else 4
    return round(0.5 + sizes[0] * (saved + 5 * largest) * itemsize / 2**30, 1)


def _network_case(network: zoo.ZooNetwork, rng: random.Random) -> OperatorCase:
    dtype = rng.choices(("float32", "fp16", "bf16", "fp32"), (8, 8, 2, 1))[0]
    layout, train = rng.choice(("nchw", "nhwc")), rng.random() < 0.6
    size = network.size
    if network.family not in _FIXED_SIZE_FAMILIES and len(size) == 2 and rng.random() < 0.5:
        size = (32 * round(size[0] * rng.uniform(0.7, 1.4) / 32),) * 2
    batch = round(2 ** rng.triangular(0, 8, 6.5))
    batch = 8 * round(batch / 8) if batch > 8 and rng.random() < 0.6 else batch
    while True:
        sizes = (batch, network.channels, *size)
        if (gib := needed_gib(network, sizes, dtype, train)) <= _MAX_GIB or batch == 1:
            return OperatorCase(
                f"{network.origin}:{network.name}", sizes, dtype, layout, train, gib=gib
            )
        batch = batch * 3 // 4


def training_cases(seed: int) -> Iterator[OperatorCase]:
    """Yield cases without end, from no held-out family. Every prefix is a fair mix."""
    rng = random.Random(f"operators/{seed}")
    networks = [
        network
        for network in zoo.networks().values()
        if network.origin in ("torchvision", "timm")
        and network.family not in (*HELD_OUT_FAMILIES, *_PARTIAL_FAMILIES)
    ]
    remaining: list[zoo.ZooNetwork] = []
    program_indices = (0, None, None, 1, None, 0, None, None, 2, None)
    for number, index in enumerate(itertools.cycle(program_indices)):
        if index is not None:
            yield OperatorCase(PROGRAMS[index], value=1_000_000 * seed + number, gib=3.5)
            continue
        remaining = remaining or rng.sample(networks, len(networks))
        yield _network_case(remaining.pop(), rng)


def calibration_cases() -> list[OperatorCase]:
    """Return more bundles of programs than a calibration has time for. They need only PyTorch."""
    sources = itertools.cycle((PROGRAMS[0], PROGRAMS[1], PROGRAMS[0], PROGRAMS[0]))
    return [OperatorCase(next(sources), value=2_001_000_000 + i, gib=3.5) for i in range(48)]


def case_from_json(fields: Any) -> OperatorCase:
    """Check and convert a case's JSON object. Raise InputError or TypeError if it is wrong."""
    case = OperatorCase(**fields)
    wrong = [
        name
        for name, value, example in zip(
            OperatorCase._fields, case, OperatorCase("", gib=1), strict=True
        )
        if name not in ("input", "gib") and type(value) is not type(example)
    ]
    if wrong:
        raise InputError(f"{wrong[0]} cannot be {quoted(getattr(case, wrong[0]))}")
    if not all(type(size) is int and size > 0 for size in case.input):
        raise InputError(f"input must be a list of sizes, not {quoted(case.input)}")
    if case.change not in CHANGES:
        raise InputError(f"unknown change {quoted(case.change)}")
    return case._replace(
        input=tuple(case.input),
        dtype=standard_spelling("dtype", case.dtype),
        layout=standard_spelling("layout", case.layout),
        gib=float(case.gib),
    )


def case_lines(cases: Iterable[OperatorCase]) -> Iterator[str]:
    """Return the cases as JSON Lines."""
    return (json.dumps(case._asdict()) + "\n" for case in cases)


def read_cases(path: Path) -> list[OperatorCase]:
    """Read a file of `case_lines`. Of cases with the same name, the last one holds."""
    cases = {}
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if line.strip():
            try:
                case = case_from_json(json.loads(line))
            except (ValueError, TypeError, RecursionError) as error:
                raise InputError(f"{path}, line {number}: not a case: {error}") from error
            cases[case.name] = case
    return list(cases.values())
