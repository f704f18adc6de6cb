"""Trace the steps that timm's authors have timed, for benchmarks/other_cards.py.

Their tables are results/benchmark-*.csv of github.com/huggingface/pytorch-image-models
(Apache-2.0). A step runs under fp16 autocast, with `cudnn.benchmark` on. Of each family, this takes
a few networks of different sizes. It needs timm but no GPU, takes about a second for a step, and
resumes. The traces hold for every GPU and every model.

example:
  python benchmarks/timm_steps.py public/timm traces
"""

import argparse
import csv
import gzip
import json
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from seer import InputError, network
from seer.core.io.files import replacing
from seer.core.problem import from_row, to_row
from seer.network.operators.calls import call_from_text, operands_text
from seer.network.operators.lowering import DeviceOp
from seer.network.step_ops import StepOp

WORKLOADS = re.compile(
    r"resnet50|regnety_040|nfnet_l0|mobilenetv4_conv_medium|convnext_small|dpn92"
)
"""The networks that benchmarks/real_steps.py scores. They are neither fitted nor scored here."""
_REPARAMETERIZED = re.compile(r"repvgg|repvit|shvit|ghostnetv3|levit|tiny_vit")
"""Under PyTorch 2.9, these were timed with their branches and batch norms merged, as the tables'
counts of parameters and multiplications show. They are then other networks than timm builds."""
_RELATIVES = {
    "resnet": "(wide_|se|gc|eca_|sk)?resnet.*|senet",
    "resnext": "(se|gc|eca_|sk|bat_|csp)?resnext.*",
    "regnet": "regnet.",
    "mobilenet": "mobilenet.*",
    "convnext": "convnext.*",
    "darknet": "(cs3|se)*(darknet|edgenet).*",
    "nfnet": "(dm_|eca_)nfnet",
    "vovnet": "(ese_|eca_)?vovnet",
    "halonet": ".*(halo|botne|lambda).*",
    "maxvit": "maxx?vit.*|coatne.*",
    "hiera": "(sam2_)?hiera.*",
    "mnasnet": "(se|sp)?m?nasnet|fbnetc",
    "nasnet": "p?nasnet.*",
    "res2net": "res2ne.*",
    "mixer": "gmixer|gmlp|resmlp",
    "inception": "inception",
    "inception_next": "inception_next",
}
"""Networks that share their blocks are one family, whatever their names."""


class Step(NamedTuple):
    """What was timed, on whichever GPU."""

    network: str
    side: int
    batch: int
    layout: str
    train: bool
    compiled: bool

    @property
    def family(self) -> str:
        name = re.sub(r"^(tf|legacy)_", "", self.network)
        for family, pattern in sorted(_RELATIVES.items(), key=lambda item: -len(item[0])):
            if re.match(f"({pattern})(?![a-z])", name):
                return family
        return re.split(r"v?\d|_", name)[0]

    def path(self, folder: Path) -> Path:
        return folder / f"{'-'.join(map(str, self))}.json.gz"


class Timing(NamedTuple):
    step: Step
    gpu: str
    table: str
    time_us: float


def read_timings(folder: Path) -> Iterator[Timing]:
    """Read the tables of the GeForce cards, whose names say how their steps were run."""
    for path in sorted(folder.glob("*-amp-*.csv")):
        if not (named := re.search(r"(infer|train)-amp-(n...)-.*(\d090)(-dynamo)?$", path.stem)):
            continue
        mode, layout, card, dynamo = named.groups()
        with path.open(encoding="utf-8") as file:
            for row in csv.DictReader(file):
                sizes = int(row[f"{mode}_img_size"]), int(row[f"{mode}_batch_size"])
                step = Step(row["model"], *sizes, layout, mode == "train", bool(dynamo))
                is_changed = "pt29" in path.stem and _REPARAMETERIZED.match(step.network)
                if not (is_changed or WORKLOADS.fullmatch(step.network) or step.family == "test"):
                    time_us = 1e3 * float(row[f"{mode}_step_time"])
                    yield Timing(step, f"RTX-{card}", path.stem, time_us)


def sampled_steps(timings: list[Timing], known: set[str], per_family: int) -> list[Step]:
    """Return the steps of each family's first network, then of each one's second, and so on.

    The networks come in a fixed random order, with those that most tables have first.
    """
    steps: dict[str, dict[tuple[str, int], list[Step]]] = defaultdict(lambda: defaultdict(list))
    for step, *_ in timings:
        if step.network in known:
            steps[step.family][step[:2]].append(step)
    ranked = [
        (rank, step)
        for networks in steps.values()
        for rank, key in enumerate(
            sorted(networks, key=lambda k: (len(networks[k]) < 6, zlib.crc32(str(k).encode())))
        )
        for step in networks[key]
    ]
    return [step for rank, step in sorted(set(ranked)) if rank < per_family]


def write_trace(step: Step, folder: Path) -> None:
    ops = network.trace(
        f"timm:{step.network}",
        (step.batch, 3, step.side, step.side),
        layout=step.layout,
        train=step.train,
        autocast="fp16",
        optimizer="sgd" if step.train else None,
        compile=step.compiled,
    ).ops
    numbers = {op: i for i, op in enumerate(dict.fromkeys(item.device_op for item in ops))}
    stored = {
        "distinct": [
            (
                op.call.name,
                operands_text(op.call),
                op.cold_share,
                op.conv and to_row(op.conv),
                *rest,
            )
            for op in numbers
            for rest in [op[3:]]
        ],
        "order": [(numbers[op.device_op], op.backward, op.calls, op.host_calls) for op in ops],
    }
    with replacing(step.path(folder)) as scratch:
        scratch.write_bytes(gzip.compress(json.dumps(stored).encode()))


def read_trace(step: Step, folder: Path) -> list[StepOp]:
    stored = json.loads(gzip.decompress(step.path(folder).read_bytes()))
    distinct = [
        DeviceOp(call_from_text(name, operands), cold_share, conv and from_row(conv), *rest)
        for name, operands, cold_share, conv, *rest in stored["distinct"]
    ]
    return [
        StepOp(distinct[number], "", backward, calls=calls, host_calls=host_calls)
        for number, backward, calls, host_calls in stored["order"]
    ]


def main() -> None:
    import timm

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", type=Path, help="the folder of timm's tables")
    parser.add_argument("traces", type=Path, help="the folder for the traces")
    parser.add_argument("--per-family", type=int, default=3, help="the number of networks")
    args = parser.parse_args()
    timings = list(read_timings(args.tables))
    steps = sampled_steps(timings, set(timm.list_models()), args.per_family)
    print(f"{len(steps)} steps of {len({step.family for step in steps})} families", flush=True)
    for step in steps:
        try:
            if not step.path(args.traces).exists():
                write_trace(step, args.traces)
        except InputError as error:
            print(f"{step} is left out: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
