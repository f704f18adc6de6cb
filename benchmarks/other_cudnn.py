"""Count how many of seer's engines for some GPUs build under a given cuDNN. No GPU is needed.

The problems are real layers of the test split. cuDNN refuses some engines merely because there is
no device, so compare the H100's counts with those of the model's own version. It also counts how
often cuDNN's own first choice is among seer's engines, with any split-K factor.

example:
  pip install --no-deps --target cudnn-9.24 'nvidia-cudnn-cu13==9.24.*'
  python benchmarks/other_cudnn.py data/h100/test cudnn-9.24/nvidia/cudnn/lib/libcudnn.so.9
"""

import argparse
import os
import random
from itertools import islice
from pathlib import Path

import seer
from seer.cli.options import int_between
from seer.core.candidates import parse_engine
from seer.core.problem import Conv
from seer.cuda import cudnn, loader
from seer.cuda.deviceless import ARCHITECTURES, DevicelessGraph, describe_device
from seer.cuda.engines import exclusion_reason
from seer.prediction.registry import find_spec, unknown_gpu
from seer.training.dataset import load_dataset


def _real_layers(tables: Path, count: int) -> list[Conv]:
    rows, convs, _ = load_dataset([tables])
    is_real = (rows["source"] != "random") & ~rows["source"].str.startswith("near:")
    problems = sorted(set(rows.loc[is_real & (rows["split"] == "test"), "problem"]))
    if not problems:
        raise seer.InputError(f"{tables} has no real layers of the test split")
    return [convs[i] for i in random.Random(0).sample(problems, min(count, len(problems)))]


def _builds(graph: DevicelessGraph, name: str, dtype: str) -> bool:
    try:
        config = graph.configure(parse_engine(name))
        graph.plan(config)
    except cudnn.CudnnError:
        return False
    return not exclusion_reason(config.notes, dtype)


def _report(tables: Path, count: int, gpus: list[str]) -> None:
    version = cudnn.library().version
    if not loader.wheel_library(f"libcublasLt.so.{cudnn.library().cuda_major}"):
        raise seer.SeerError("cuDNN needs cuBLASLt: install the nvidia-cublas wheel of its CUDA")
    cudnn.preload_dependencies()
    layers = _real_layers(tables, count)
    for gpu in gpus:
        if not (spec := find_spec(gpu)) or spec.capability not in ARCHITECTURES:
            raise unknown_gpu(gpu)
        device, built, has_first = describe_device(ARCHITECTURES[spec.capability]), [], 0
        for conv in layers:
            if spec.capability >= (8, 0) or conv.dtype in ("fp32", "fp16"):
                graph = DevicelessGraph(conv, device)
                names = [
                    x.candidate for x in seer.predict(conv, gpu, level="engine", cudnn=version)
                ]
                built.append([_builds(graph, name, conv.dtype) for name in names])
                variants = {parse_engine(name).variant for name in names}
                has_first += any(
                    x.engine.variant in variants for x in islice(graph.heuristic_configs(), 1)
                )
        first, of_three, of_all = (sum(any(row[:top]) for row in built) for top in (1, 3, None))
        print(
            f"{spec.gpu}, cuDNN {version}, {len(built)} problems: the first proposal builds for "
            f"{first}, one of the first three for {of_three}, and any for {of_all}; cuDNN's first "
            f"choice is among them for {has_first}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", type=Path)
    parser.add_argument("library", type=Path, help="the path of libcudnn.so.9")
    parser.add_argument("--count", type=int_between(1), default=1000, help="problems (1000)")
    parser.add_argument("--gpus", nargs="+", default=["H100"], metavar="NAME", help="default: H100")
    args = parser.parse_args()
    os.environ["SEER_CUDNN"] = str(args.library.absolute())
    try:
        _report(args.tables, args.count, args.gpus)
    except (seer.SeerError, cudnn.CudnnError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
