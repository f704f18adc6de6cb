"""Make a model for your GPU or cuDNN: from a few minutes of measuring, or from timings you have.

Every command and seer.torch find the model by themselves from then on. An interrupted run goes on
where it stopped. At the end come the errors and picks on held-out rows: of the new model, of the
one `before` it, and of cuDNN's heuristic.

examples:
  seer calibrate
  seer calibrate --from timings.csv --gpu "RTX 4090" --out my-model
"""

import argparse
import hashlib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from seer.cli import measuring, options
from seer.errors import InputError, quoted, require
from seer.gpu.cards import visible_cards
from seer.gpu_names import checked_name, chip_of, name_key, short_name
from seer.measure.locks import cards_for
from seer.model import own, registry
from seer.model.bundle import Model, Stored, read_checked, save_model
from seer.tabular.output import write_summary

_LEAST_BUDGET_S = 20
_SHARES = ("error", "median_error", "wrong")

Report = list[dict[str, Any]]


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--from",
        dest="tables",
        nargs="+",
        metavar="TABLE",
        help="problems with time_us or measured_us, a table of NeuSight's, or seer's measurements",
    )
    add(
        "--gpu",
        type=options.gpu_name,
        metavar="NAME",
        help="default: the local card, or the table's",
    )
    add("--out", type=Path, metavar="DIR", help="the model's folder; default: among your models")
    add("--base", type=Path, metavar="DIR", help="the model to start from; default: a shipped one")
    add("--budget", type=options.duration, metavar="TIME", help="for measuring (5m)")
    measuring.add_device(parser, default=None)
    options.add_format(parser)


def _folder(args: argparse.Namespace, about: dict[str, Any]) -> Path:
    """Made at once, so that a place which cannot be written costs no waiting."""
    folder: Path = args.out or Path(own.home()) / own.name_for(about)
    if args.base and folder.resolve() == args.base.resolve():
        raise InputError(f"{folder} holds the base, which would be lost: choose another --out")
    if (folder / registry.FILE).exists():
        there = str(registry.read_about(folder).get("gpu"))
        if name_key(there) != name_key(about["gpu"]):
            raise InputError(f"{folder} holds a model of the {there}: choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _name(args: argparse.Namespace, device_name: str) -> str:
    """A name of your own will do, or that of a variant of the chip, but not another card's."""
    known = args.gpu and registry.find_spec(args.gpu)
    if known and chip_of(known.device_name) != chip_of(device_name):
        raise InputError(f"the card is the {device_name}, not {quoted(args.gpu)}")
    return str(args.gpu or short_name(checked_name(device_name)))


def _base(args: argparse.Namespace, card: dict[str, Any]) -> Stored:
    from seer.calibration.adapting import shipped_base

    key = (card["device_name"], card.get("capability", ()), card.get("cudnn_version", ""))
    return read_checked(args.base or shipped_base(*key))


def _keep(folder: Path, model: Stored) -> None:
    about = model.about
    save_model(folder, *model)
    options.say_saved(folder, about)
    try:
        own.add_model(folder, about)
    except OSError as error:
        options.warn(f"{own.home()}: {error.strerror}; use the model with --model {folder}")
        return
    if next(iter(registry.models_of(about["gpu"]))) == folder.resolve():
        options.say("predictions for that card use it now; `seer gpus --forget` undoes that")
    else:
        options.say(f"it ranks nothing, so another model stays in use; try --model {folder}")


def _device(args: argparse.Namespace) -> int:
    """Without --device, the card that --gpu names, or else the first."""
    if not (cards := visible_cards()):
        raise InputError("this machine has no GPU to measure: give your timings with --from")
    named = (card.ordinal for card in cards if args.gpu and chip_of(card.name) == chip_of(args.gpu))
    return next(named, 0) if args.device is None else int(args.device)


def _on_card(args: argparse.Namespace) -> Report:
    budget_s = 300 if args.budget is None else args.budget
    if budget_s < _LEAST_BUDGET_S:
        raise InputError(f"--budget must be at least {_LEAST_BUDGET_S}s")
    device = _device(args)
    card = cards_for(device)[0]
    gpu = _name(args, card.name)
    from seer.calibration import adapting, report
    from seer.calibration.on_card import Bench
    from seer.gpu import cudnn
    from seer.training.dataset import load_dataset
    from seer.training.inheritance import Base

    cudnn.check_supports(card)
    version = cudnn.library().version
    about = {"device_name": card.name, "capability": list(card.capability)}
    about |= {"gpu": gpu, "cudnn_version": version}
    base = _base(args, about)
    guide = Base(base, {**about, "sm_count": card.sm_count})
    guide.model.need_engines()
    folder = _folder(args, about)
    place = folder / "measurements" / own.name_for(about | {"gpu": card.name})
    bench = Bench(device, place, budget_s, options.warn)
    sources = bench.rounds(guide.model, guide.same_kernels, options.say)
    options.say("asking cuDNN what it would pick")
    sources.append(bench.survey(sources))
    options.say("fitting")
    stored = adapting.adapt(base, sources, load_dataset(sources), options.Progress().show)
    stored.about["gpu"] = gpu
    _keep(folder, stored)
    options.say("measuring held-out problems, with the new model's picks")
    model = Model(*stored)
    digest = hashlib.blake2b(stored.arrays["timer_output"].tobytes(), digest_size=4).hexdigest()
    checked = load_dataset([bench.check(model, digest)])
    return list(report.of_measurements(model, guide.model, checked, "test"))


def _from_tables(args: argparse.Namespace) -> Report:
    from seer.calibration import adapting, carrying, report
    from seer.calibration.timings import read_timings
    from seer.training.dataset import load_dataset

    sources = list(map(Path, args.tables))
    if all(map(adapting.is_measured, sources)):
        dataset = load_dataset(sources)
        card = dataset.provenance[0]
        if adapting.is_enough(dataset):
            base, gpu = _base(args, card), _name(args, card["device_name"])
            folder = _folder(args, card | {"gpu": gpu})
            options.say(f"fitting to the tables of {len(dataset.convs)} problems")
            stored = adapting.adapt(base, sources, dataset, options.Progress().show)
            stored.about["gpu"] = gpu
            _keep(folder, stored)
            tested = (dataset.rows["timed"] & (dataset.rows["split"] == "test")).any()
            split = "test" if tested else "validation"
            options.say(f"scoring on the {split} split")
            return list(report.of_measurements(Model(*stored), Model(*base), dataset, split))
        timings = adapting.as_timings(dataset)
    else:
        timings = read_timings(args.tables, args.gpu, options.warn)
    if not (name := timings.device_name or args.gpu):
        raise InputError("the table does not say which GPU it is of: name it with --gpu")
    gpu = _name(args, name)
    spec = registry.find_spec(name) or registry.find_spec(gpu)
    base = _base(args, {"device_name": name})
    stored, held_out = carrying.carry_over(base, gpu, spec, timings, options.warn)
    _keep(_folder(args, stored.about), stored)
    options.say("scoring by cross-validation")
    return list(report.of_timings(held_out))


def _shown(row: dict[str, Any]) -> Iterable[object]:
    for name, value in row.items():
        if isinstance(value, float):
            value = f"{value:.1%}" if name in _SHARES else f"{value:.3f}"
        yield value


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    _add_arguments(parser)
    args = parser.parse_args(argv)
    if args.tables and (args.budget, args.device) != (None, None):
        raise InputError("--budget and --device are for measuring, and --from measures nothing")
    for module in ("pandas", "pyarrow"):
        require(module, "workflow")
    rows = _from_tables(args) if args.tables else _on_card(args)
    from seer.calibration.report import COLUMNS

    cells = [list(_shown(row) if args.format == "table" else row.values()) for row in rows]
    write_summary(COLUMNS, cells, args.format, sys.stdout)
