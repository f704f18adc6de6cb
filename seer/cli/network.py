"""Predict a network's step, its memory and whether it fits, and say what to change. Needs no GPU.

SOURCE is torchvision:NAME, timm:NAME, hf:CONFIG, diffusers:CONFIG, package.module:factory,
file.py:factory or an ONNX file. A trace of the PyTorch profiler is set beside its prediction.
Several GPUs or batch sizes give a table that compares them, and --gpu all or prices rank them.

examples:
  seer network torchvision:resnet50 --gpu H100 --input 96x3x224x224 --dtype fp16 --layout nhwc
  seer network timm:resnet50 --gpu H100,A100 --train --autocast bf16 --optimizer adamw --batch max
  seer network timm:resnet50 --gpu all --input 256x3x224x224 --autocast fp16 --price H100=3,L4=0.8
  seer network unet.onnx --gpu H100 --input 8x3x512x512 --total-workspace 256MiB --format csv
"""

import argparse
from collections.abc import Sequence

from seer.cli import options
from seer.cli.network_output import print_comparison, print_report
from seer.network.advice import advise
from seer.network.comparing import Contenders
from seer.network.memory import MAX_BATCH, Batch, at_batch, first_batch
from seer.network.picking import WorkspaceLimits
from seer.network.prices import checked_prices, listed_prices, table_prices
from seer.network.report import predict_step
from seer.network.workloads import open_network
from seer.parsing.shapes.step_options import (
    AUTOCAST_TYPES,
    LOSSES,
    OPTIMIZERS,
    StepOptions,
    checked_step,
    with_recipe,
)

RECIPE = ("autocast", "optimizer", "loss", "accumulate", "checkpoint", "compile", "step")
"""The options that say how a network is run."""


def comma_list(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise argparse.ArgumentTypeError("it is empty")
    return names


def _batches(text: str) -> list[Batch]:
    number = options.int_between(1, MAX_BATCH)
    return ["max" if item.lower() == "max" else number(item) for item in comma_list(text)]


def step_of(args: argparse.Namespace) -> StepOptions:
    """Return the step that the options of `add_step_options` describe."""
    step = checked_step(args.input, args.dtype, args.layout, args.train)
    return with_recipe(step, **{name: getattr(args, name) for name in RECIPE})


def add_step_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that describe a step, which `seer report` shares."""
    add = parser.add_argument
    add(
        "--input",
        action="append",
        metavar="[NAME=]SIZES",
        help="once for each input; NAME=VALUE gives a scalar ONNX input its value",
    )
    add(
        "--dtype", help="of weights and input: float32, fp32, tf32, fp16 or bf16; default: as it is"
    )
    add("--layout", help="nchw or nhwc; default: as it is")
    add("--train", action="store_true", help="forward and backward")
    add("--autocast", metavar="TYPE", help=" or ".join(AUTOCAST_TYPES))
    add(
        "--optimizer", metavar="NAME", help=f"{', '.join(OPTIMIZERS)}; it is fused, and adds a loss"
    )
    add("--loss", metavar="NAME", help=", ".join(LOSSES))
    add("--accumulate", type=int, metavar="N", help="batches whose gradients add up in one step")
    add(
        "--checkpoint",
        action="append",
        nargs="?",
        const="auto",
        metavar="NAME",
        help="checkpoint the submodules of this name or class; default: the outermost blocks",
    )
    add("--compile", action="store_true", help="as after torch.compile")
    add("--step", metavar="FILE.py:NAME", help="your function of the network and its inputs")
    add("--workspace", type=options.size, metavar="SIZE", help="a limit for each of seer's picks")
    add(
        "--total-workspace",
        type=options.size,
        metavar="SIZE",
        help="a limit for all picks together",
    )
    add("--no-advice", action="store_true", help="skip advice, which traces the network again")


def add_prices(parser: argparse.ArgumentParser) -> None:
    add, text = parser.add_argument, "what an hour costs, to rank the GPUs by cost"
    add("--price", action="append", metavar="NAME=PRICE[,...]", help=text)
    add("--prices", metavar="TABLE", help="the same, from the columns gpu and price")


def contenders_of(args: argparse.Namespace, gpus: Sequence[str]) -> Contenders:
    """Return the GPUs with the prices that the options of `add_prices` give."""
    entries = table_prices(args.prices) if args.prices else []
    entries += [entry for text in args.price or () for entry in listed_prices(text)]
    return Contenders(gpus, args.model, checked_prices(entries))


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a network")
    add(
        "--gpu",
        type=comma_list,
        action="extend",
        metavar="NAME[,NAME]",
        help="or all; default: those with a price, or this machine's",
    )
    add("--model", metavar="DIR", help="your own model, in place of a shipped one")
    add_prices(parser)
    add_step_options(parser)
    add(
        "--batch",
        type=_batches,
        action="extend",
        metavar="N[,N]",
        help="replaces --input's batch; max is the largest that fits",
    )
    add(
        "--top",
        type=options.int_between(1),
        default=10,
        metavar="K",
        help="layers shown; default: 10",
    )
    options.add_format(parser)
    options.add_out(parser)


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        options.warn(warning)


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    _add_arguments(parser)
    args = parser.parse_args(argv)
    step = step_of(args)
    limits = WorkspaceLimits(args.workspace, args.total_workspace)
    contenders = contenders_of(args, args.gpu or ())
    predictors = contenders.predictors
    batches = list(dict.fromkeys(args.batch or [None]))
    with options.working(f"tracing {args.source}"):
        batch = None if batches[0] == "max" else batches[0]
        trace = open_network(args.source, step, batch, first_batch(batches[0]))
    if contenders.is_several or len(batches) > 1:
        with options.working("comparing"):
            reports, warnings, _ = contenders.compare(trace, batches, limits)
        _warn(warnings)
        with options.output(args.out) as out:
            print_comparison(reports, contenders.is_ranked, args.format, out)
        return
    with options.working("predicting"):
        trace = at_batch(trace, batches[0], predictors[0])
        report = predict_step(trace, predictors[0], limits)
    _warn(report.warnings)
    with options.output(args.out) as out:
        wants_advice = not args.no_advice and args.format != "csv"
        with options.working("trying changes"):
            advice = advise(trace, predictors[0]) if wants_advice else None
        print_report(report, trace.step, advice, args.format, args.top, out)
