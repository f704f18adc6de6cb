"""List the GPUs that seer can predict for. `--gpu` also takes the name that the driver reports.

The basis is `measured` or `calibrated` for a GPU whose timings seer has, and `spec` for one that
it estimates from published rates. Give those as the data sheet does: dense, without sparsity.
For a GPU of this list, --add replaces only the figures that you give.
`evidence` says whose timings its times rest on: its `own`, `public` ones of it or of `similar`
GPUs, or only the H100's, of the same architecture (`hopper`) or of another (`none`).

examples:
  seer gpus
  seer gpus --add "RTX A5000" --capability 8.6 --memory 24GiB --bandwidth 768 \\
      --fp32 27.8 --tf32 55.5 --fp16 111.1 --power 230
  seer gpus --add RTX-3080 --memory 12GiB --bandwidth 912
  seer gpus --install rtx4090-cudnn-9.19.0.seer.zip
  seer gpus --forget "RTX A5000"
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from seer.cli import options
from seer.core.errors import InputError, quoted
from seer.core.gpu_names import checked_name, display_name, short_name
from seer.core.io.output import write_summary
from seer.prediction import registry, sharing, user_models
from seer.prediction.from_specs import evidence_for
from seer.prediction.specs import GpuSpec, shipped_specs

_KEYS = ("gpu", "device_name", "cudnn_version", "basis")
_NEEDED = ("capability", "memory", "bandwidth", "fp32")
_FIGURES = {
    "capability": "capability",
    "memory": "memory_gib",
    "bandwidth": "bandwidth_gb_s",
    **{rate: f"{rate}_tflops" for rate in ("fp32", "tf32", "fp16")},
    **{"sms": "sm_count", "l2": "l2_mib", "power": "power_w"},
}
"""The field of `GpuSpec` that each option fills."""
_UNITS = {
    "bandwidth": "GB/s",
    **dict.fromkeys(("fp32", "tf32", "fp16"), "TFLOPS"),
    **{"sms": "the number of SMs", "l2": "MiB", "power": "watts"},
}
_MIN_GB_S = 10
"""Data sheets give the bandwidth of the fastest GPUs in TB/s, as 3.35."""
_MIN_MEMORY_BYTES, _MIN_WATTS = 16 << 20, 2
_MAX_GROWTH = 8
"""A figure of more than this many times any shipped GPU's is taken to be in another unit."""


def _rows() -> Iterator[tuple[object, ...]]:
    models = (registry.shipped_models() | registry.registered_models()).values()
    for metadata in models:
        yield (*map(metadata.get, _KEYS), metadata.get("trained_on", {}).get("problems"), "own")
    for spec in registry.spec_only_gpus(models):
        yield spec.gpu, spec.device_name, None, "spec", 0, evidence_for(spec)


def _check_units(spec: GpuSpec) -> None:
    """Refuse the figures that a data sheet gives in another unit, or for something else."""
    if spec.bandwidth_gb_s < _MIN_GB_S:
        raise InputError(
            f"--bandwidth takes GB/s, and {spec.bandwidth_gb_s:g} looks like TB/s: "
            f"write {spec.bandwidth_gb_s * 1000:g}"
        )
    if spec.power_w and spec.power_w < _MIN_WATTS:
        raise InputError(f"--power takes watts, and {spec.power_w:g} looks like kW")
    for option, unit in _UNITS.items():
        most = max(getattr(other, _FIGURES[option]) or 0 for other in shipped_specs())
        if (figure := getattr(spec, _FIGURES[option]) or 0) > _MAX_GROWTH * most:
            raise InputError(
                f"--{option} takes {unit}, and {figure:g} is far beyond any known GPU's {most:g}"
            )
    if spec.fp16_tflops and spec.fp16_tflops < (spec.fp32_tflops or 0):
        raise InputError(
            f"--fp16 takes the rate of tensor cores, and {spec.fp16_tflops:g} is under that of "
            "fp32: leave it out if the GPU has none"
        )


def _given_spec(args: argparse.Namespace) -> GpuSpec:
    """Return a new GPU's specifications, or a known one's with the given figures replaced."""
    name = checked_name(args.add)
    if "," in name or name.lower() == "all":
        raise InputError(f"--gpu would read {quoted(name)} as several GPUs: choose another name")
    given = {option: x for option in _FIGURES if (x := getattr(args, option)) is not None}
    if "memory" in given:
        if given["memory"] < _MIN_MEMORY_BYTES:
            raise InputError(f"--memory needs a unit, as in 24GiB: {args.memory} bytes are too few")
        given["memory"] /= 2**30
    known = registry.find_spec(name)
    missing = [f"--{option}" for option in _NEEDED if option not in given]
    if missing and not (known and given):
        raise InputError(f"--add needs {', '.join(missing)}")
    cells = known.cells() if known else {"gpu": short_name(name), "device_name": name}
    return GpuSpec.of(cells | {_FIGURES[option]: figure for option, figure in given.items()})


def _add(args: argparse.Namespace) -> None:
    _check_units(spec := _given_spec(args))
    user_models.add_spec(spec)
    options.say(f"added the {spec.gpu} to {user_models.home()}")
    if registry.models_of(spec.device_name):
        options.warn("that GPU has a model, which predictions go on using")
    elif rates := spec.assumed_rates:
        options.warn(f"without --{' and --'.join(rates)}, the rates of similar GPUs are assumed")
    elif spec.capability >= (7, 0) and not spec.tensor_core_dtypes:
        options.warn("without --fp16, it is taken to have no tensor cores")


def _install(path: Path) -> None:
    from seer.network.step_predictor import check_operator_models

    folder, metadata = sharing.install(path, check_operator_models)
    gpu = metadata["gpu"]
    options.say(f"installed a model of the {gpu} in {folder}; `seer gpus --forget` undoes that")
    if next(iter(registry.models_of(gpu))) != folder.resolve():
        options.warn(f"it names no candidate, so another model stays in use; try --model {folder}")


def _forget(gpu: str) -> None:
    for entry in registry.forget(gpu):
        what = f"its model, whose files stay in {entry.model}" if entry.model else "its rates"
        options.say(f"{entry.gpu}: forgot {what}")


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    options.add_format(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--add", metavar="NAME", help="a GPU by its specifications, named as nvidia-smi names it")
    add("--install", type=Path, metavar="FILE", help="a model that `seer calibrate` has packed")
    add("--forget", metavar="NAME", help="stop using your own models and specifications of a GPU")
    add = parser.add_argument_group("with --add").add_argument
    add("--capability", metavar="X.Y", help="the compute capability")
    add("--memory", type=options.size, metavar="SIZE", help="such as 24GiB")
    add("--bandwidth", metavar="GB/S", help="memory bandwidth, such as 936.2")
    add("--fp32", metavar="TFLOPS", help="without tensor cores")
    add("--tf32", metavar="TFLOPS", help="on tensor cores, if it has them")
    add("--fp16", metavar="TFLOPS", help="on tensor cores, with fp32 accumulation")
    add("--sms", metavar="N", help="the number of SMs; default: as at a clock of 1.8 GHz")
    add("--l2", metavar="MIB", help="the L2 cache; default: the largest of its architecture")
    add(
        "--power", metavar="WATTS", help="the power limit; default: the highest of its architecture"
    )
    args = parser.parse_args(argv)
    if args.add is not None:
        _add(args)
    elif given := [name for name in _FIGURES if getattr(args, name) is not None]:
        raise InputError(f"--{given[0]} goes with --add")
    elif args.install is not None:
        _install(args.install)
    elif args.forget is not None:
        _forget(args.forget)
    elif args.format == "table":
        rows = ((display_name(str(gpu)), *rest) for gpu, _, *rest in _rows())
        write_summary(("gpu", "cudnn", "basis", "problems", "evidence"), rows, "table", sys.stdout)
    else:
        write_summary((*_KEYS, "training_problems", "evidence"), _rows(), args.format, sys.stdout)
