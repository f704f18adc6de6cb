"""Write one HTML page that works offline, about measurements and their model or about a network.

SOURCE is measurements, as `seer evaluate` takes them; or a network, as `seer network` takes it;
or that command's JSON, with - for standard input. The default is the shipped measurements.

examples:
  seer report
  seer report results --out mine.html
  seer report data/h200 --model my-model
  seer report torchvision:resnet50 --gpu H100 --input 96x3x224x224 --dtype fp16 --train
  seer report timm:resnet50 --gpu all --input 256x3x224x224 --autocast fp16
  seer network unet.onnx --gpu H100,A100 --format json | seer report -
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from seer.cli import options
from seer.cli.network import RECIPE, add_prices, add_step_options, contenders_of, step_of
from seer.core.errors import InputError

if TYPE_CHECKING:
    from seer.analysis.report.components import Page

_STEP_OPTIONS = (
    "input",
    "dtype",
    "layout",
    "train",
    "workspace",
    "total_workspace",
    "no_advice",
    "price",
    "prices",
    *RECIPE,
)
_QUIET_S = 3


def _refuse_options(args: argparse.Namespace, names: Sequence[str], subject: str) -> None:
    for name in names:
        if (value := getattr(args, name)) is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} does not apply to {subject}")


def _measurements_page(args: argparse.Namespace) -> "Page":
    from seer.analysis.report.data import ReportData, shipped_tables
    from seer.analysis.report.measurements import page_of
    from seer.analysis.report.sources import existing_paths, model_among, refuse_sweep

    tables, model = existing_paths(args.sources), args.model
    _refuse_options(args, _STEP_OPTIONS, "measurements")
    if not (model or args.gpu) and (folder := model_among(tables)):
        tables, model = [path for path in tables if path != folder], str(folder)
        options.say(f"scoring the model in {model}")
    refuse_sweep(tables)
    start = time.monotonic()
    if not tables:
        tables = [shipped_tables(args.gpu, model)]
        options.say(f"reading the shipped measurements in {tables[0]}")

    def progress(section: str) -> None:
        if time.monotonic() - start > _QUIET_S:
            options.say(f"working on {section}")

    return page_of(ReportData(tables, args.gpu, model, args.split or "test"), args.refit, progress)


def _network_json_page(args: argparse.Namespace) -> "Page":
    _refuse_options(
        args, (*_STEP_OPTIONS, "gpu", "model", "split", "refit"), "the JSON of `seer network`"
    )
    from seer.analysis.report.network import page_of
    from seer.analysis.report.network_json import MAX_BYTES, read_reports

    (source,) = args.sources
    with sys.stdin.buffer if source == "-" else Path(source).open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    return page_of(*read_reports(content, "standard input" if source == "-" else source))


def _network_page(args: argparse.Namespace) -> "Page":
    _refuse_options(args, ["split", "refit"], "a network")
    from seer.analysis.report.network import page_of
    from seer.network.advice import advise
    from seer.network.picking import WorkspaceLimits
    from seer.network.workloads import open_network

    step = step_of(args)
    contenders = contenders_of(args, [*filter(None, map(str.strip, (args.gpu or "").split(",")))])
    with options.working(f"tracing {args.sources[0]}"):
        trace = open_network(args.sources[0], step)
    with options.working("predicting"):
        limits = WorkspaceLimits(args.workspace, args.total_workspace)
        reports, warnings, _ = contenders.compare(trace, [None], limits)
    (predictor,) = [item for item in contenders.predictors if item.gpu == reports[0].gpu]
    with options.working("trying changes"):
        advice = None if args.no_advice else advise(trace, predictor)
    words = [", ".join(map(str, trace.step.inputs)), trace.step.dtype, trace.step.layout]
    page = page_of(reports, advice, " ".join(filter(None, words)))
    return page._replace(warnings=warnings) if contenders.is_several else page


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE", help="default: the shipped measurements")
    add(
        "--gpu",
        metavar="NAME",
        help="default: the tables', or for a network this machine's; it may take several, or all",
    )
    add("--model", metavar="DIR", help="your own model, in place of a shipped one")
    options.add_split(parser, default=None)
    add("--refit", action="store_true", help="add a learning curve; its training takes minutes")
    add("--out", type=Path, default="report.html", metavar="FILE", help="default: report.html")
    add_prices(parser)
    add_step_options(parser)
    args = parser.parse_intermixed_args(argv)
    from seer.analysis.report.page import to_html, why_no_charts
    from seer.analysis.report.sources import kind_of_sources

    pages = {
        "measurements": _measurements_page,
        "network": _network_page,
        "network JSON": _network_json_page,
    }
    make_page = pages[kind_of_sources(args.sources)]
    with options.output(args.out) as out:
        page = make_page(args)
        for warning in filter(None, [*page.warnings, why_no_charts()]):
            options.warn(warning)
        out.write(to_html(page))
    if str(args.out) != "-":
        options.say(f"{args.out}: open it in a browser")
