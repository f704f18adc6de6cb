"""Find the engines that cuDNN lists for few of the H100's problems. No GPU is needed.

It counts them on a grid of layers and on the set `rare`, beside the shipped model's number of
times for each. Then it checks seer's picks of the first-layer engine against cuDNN's heuristic.
Without a device, cuDNN does not list some engines, among them those that it compiles at run time.

example:
  pip install --no-deps --target cudnn-9.19 'nvidia-cudnn-cu13==9.19.*'
  python benchmarks/rare_engines.py cudnn-9.19/nvidia/cudnn/lib/libcudnn.so.9
"""

import argparse
import os
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import seer
from seer.cli.options import int_between
from seer.core.candidates import engine_of, parse_engine
from seer.core.problem import DTYPES, LAYOUTS, PASSES, Conv, as_cudnn_runs_it
from seer.cuda import cudnn, loader
from seer.cuda.backend import Descriptor
from seer.cuda.deviceless import H100, DevicelessGraph, describe_device
from seer.generation.sets import generate
from seer.prediction.lookup import choose_model

RARE_SHARE = 0.02
"""An engine is rare if cuDNN lists it for less than this share of its pass's problems."""
FIRST_LAYER_ENGINE = 63
SEED = 2_000_000
"""No training data has this seed."""


def _grid(count: int) -> Iterator[Conv]:
    """Yield layers of round sizes, which special engines ask for and random sizes mostly miss."""
    choice = random.Random(0).choice
    for _ in range(count):
        side, size = choice((1, 2, 3, 3, 4, 5, 7, 7, 11, 16)), choice((7, 14, 28, 56, 224, 512))
        c, k = choice((1, 2, 3, 4, 8, 16, 32, 64)), choice((1, 3, 8, 16, 24, 32, 48, 64, 96, 128))
        c, k, groups = choice([(c, k, 1)] * 4 + [(c, c, c), (32 * c, 32 * c, 32)])
        shape: dict[str, Any] = {"c": c, "k": k, "groups": groups, "h": size, "w": size}
        shape |= {"r": side, "s": side, "stride": choice((1, 2, 2, side)), "pad": side // 2}
        shape |= choice([{}] * 6 + [{"d": 16, "t": choice((1, 3))}])
        shape |= {"dtype": choice(DTYPES), "layout": choice(LAYOUTS), "pass_": choice(PASSES)}
        with suppress(seer.InputError):
            yield Conv(n=choice((1, 8, 64)), **shape)


def _listings(convs: list[Conv], device: Descriptor) -> Counter[tuple[str, str]]:
    return Counter(
        (conv.pass_, f"eng{number}")
        for conv in map(as_cudnn_runs_it, convs)
        for number in set(DevicelessGraph(conv, device).listed())
    )


def _check_first_layers(convs: list[Conv], device: Descriptor) -> None:
    for pass_ in ("fwd", "wgrad"):
        counts = Counter[str]()
        for conv in (conv for conv in convs if conv.pass_ == pass_):
            graph = DevicelessGraph(conv, device)
            pick = seer.predict(conv, "H100", level="engine")[0]
            is_first = graph.listed()[:1] == [FIRST_LAYER_ENGINE]
            counts["cuDNN"] += is_first
            if (engine := parse_engine(pick.candidate)).number == FIRST_LAYER_ENGINE:
                counts.update(seer=1, both=is_first)
                with suppress(cudnn.CudnnError):
                    size = graph.plan(graph.configure(engine)).workspace_bytes
                    counts.update(builds=1, fits=size <= (pick.max_workspace_bytes or 0))
        print(
            f"{pass_} eng{FIRST_LAYER_ENGINE}: first in cuDNN's list for {counts['cuDNN']} "
            f"problems, in seer's for {counts['seer']}, in both for {counts['both']}; "
            f"{counts['builds']} of seer's build, {counts['fits']} within their workspace's bound"
        )


def _report(count: int) -> None:
    if not loader.wheel_library(f"libcublasLt.so.{cudnn.library().cuda_major}"):
        raise seer.SeerError("cuDNN needs cuBLASLt: install the nvidia-cublas wheel of its CUDA")
    cudnn.preload_dependencies()
    device = describe_device(H100)
    rare = [sample.conv for sample in generate("rare", count // 10, SEED)]
    broad = [*_grid(count), *(sample.conv for sample in generate("networks", count // 4))]
    in_broad, in_rare = _listings(broad, device), _listings(rare, device)
    times = Counter[tuple[str, str]]()
    for variant in choose_model("H100", None).kernel_model.catalog.variants:
        times[variant.pass_, engine_of(variant.name)] += variant.measurements
    for key in sorted(in_broad | in_rare):
        if not times[key] or in_broad[key] < RARE_SHARE * len(broad) / len(PASSES):
            print(
                f"{' '.join(key)}: listed for {in_broad[key]} of {len(broad)} layers and for "
                f"{in_rare[key]} of {len(rare)} of the set rare; the model has {times[key]} times"
            )
    _check_first_layers(rare, device)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", type=Path, help="the path of libcudnn.so.9")
    parser.add_argument("--count", type=int_between(10), default=20_000, help="layers of the grid")
    args = parser.parse_args()
    os.environ["SEER_CUDNN"] = str(args.library.absolute())
    try:
        _report(args.count)
    except (seer.SeerError, cudnn.CudnnError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
