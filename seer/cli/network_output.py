"""Print the results of `seer network` and `seer advise`."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import astuple, fields
from typing import Any, TextIO

from seer.core.gpu_names import display_name
from seer.core.io.aligned import WIDTH
from seer.core.io.output import write_for_people, write_rows
from seer.core.problem import COLUMNS, to_row
from seer.core.units import format_bytes
from seer.network.advice import Advice, nothing_to_suggest
from seer.network.report import LayerRow, Report, Total, totals
from seer.network.step_ops import Recording
from seer.parsing.shapes.step_options import StepOptions

_COMPARISON_COLUMNS = (
    *("gpu", "batch", "device_us", "conv_us", "device_us_with_seer", "forward_us", "backward_us"),
    *("samples_per_s", "peak_bytes", "host_us", "host_bound", "basis", "operators_from"),
    *("step_us", "low_us", "high_us", "step_us_with_seer", "fits"),
    *("rank", "price_per_hour", "cost_per_million"),
)
_FITS = {True: "yes", False: "no", None: "?"}
_ADVICE_WIDTH = 48
_LAYER_COLUMNS = [field.name for field in fields(LayerRow) if field.name != "problem"]


def _ms(time_us: float) -> float:
    return round(time_us / 1e3, 3)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, WIDTH, break_on_hyphens=False)


def _includes(report: Report) -> str:
    text = "".join(char if char.isprintable() else "?" for char in ", ".join(report.includes))
    return _wrapped(f"The step: {text}.")


def _recorded(recording: Recording) -> str:
    gpu = "".join(filter(str.isprintable, recording.gpu))
    return f"{_ms(recording.device_us)} ms of device time{f' on the {gpu}' * bool(gpu)}"


def _json_object(report: Report) -> dict[str, Any]:
    return vars(report) | {
        "memory": report.memory and vars(report.memory),
        "missing": report.missing and vars(report.missing),
        "recording": report.recording and vars(report.recording),
        "kinds": list(map(vars, report.kinds)),
        "unmodelled": list(map(vars, report.unmodelled)),
        "layers": [
            vars(row) | {"problem": row.problem and to_row(row.problem)} for row in report.layers
        ],
    }


def _print_totals(title: str, rows: Sequence[Total], train: bool, out: TextIO) -> None:
    is_recorded = rows[0].recorded_us is not None
    train = train and not is_recorded
    times = *("forward_ms", "backward_ms") * train, *["recorded_ms"] * is_recorded, "ms"
    columns = (title, "calls", *times, "%")
    lines = [
        (
            *(row.name or "(top level)", row.calls),
            *(
                f"{time / 1e3:.3f}"
                for time in (
                    *(row.forward_us, row.backward_us) * train,
                    row.recorded_us,
                    row.time_us,
                )
                if time is not None
            ),
            f"{100 * row.share:.1f}",
        )
        for row in rows
    ]
    print(file=out)
    write_for_people(columns, lines, out)


def print_advice(advice: Sequence[Advice], format: str, out: TextIO) -> None:
    if format != "table":
        write_rows([field.name for field in fields(Advice)], map(astuple, advice), format, out)
    elif not advice:
        print(_wrapped(nothing_to_suggest(advice)), file=out)
    else:
        rows = []
        for item in advice:
            first, *rest = textwrap.wrap(item.message, _ADVICE_WIDTH, break_on_hyphens=False)
            rows.append((f"{item.saving_us:.1f}", f"{100 * item.share:.1f}", item.changes, first))
            rows += [("", "", "", line) for line in rest]
        write_for_people(("saves_us", "%", "changes", "advice"), rows, out)


def _print_overview(report: Report, step: StepOptions, top: int, out: TextIO) -> None:
    words = [report.network, ", ".join(map(str, step.inputs)), step.dtype, step.layout]
    title = " ".join(filter(None, words))
    title = "".join(char if char.isprintable() else "?" for char in title)
    work = "training" if step.train else "inference"
    print(_wrapped(f"{title}: {work} on the {report.gpu}"), file=out)
    print(_includes(report) + "\n", file=out)
    fits = {True: ", which fits", False: ", which does not fit", None: ""}[report.fits]
    split = f" ({_ms(report.forward_us)} forward, {_ms(report.backward_us)} backward)" * step.train
    lines = {
        "step": f"{_ms(report.step_us)} ms of wall time, likely {report.low_us / 1e3:.1f} to "
        f"{report.high_us / 1e3:.1f}",
        "device time": f"{_ms(report.device_us)} ms{split}",
        "convolutions": f"{_ms(report.conv_us)} ms",
        "with seer's picks": f"{_ms(report.device_us_with_seer)} ms, in a step of "
        f"{_ms(report.step_us_with_seer)} ms",
        "  channels-last": f"{report.channels_last} of its convolutions"
        * bool(report.channels_last),
        "throughput": f"{report.samples_per_s:,.1f} samples a second, if the host keeps up",
        "host time": f"about {report.host_us / 1e3:.3g} ms",
    }
    if report.memory:
        parts = vars(report.memory).items()
        lines["peak memory"] = (
            f"about {format_bytes(report.peak_bytes)} at batch {report.batch}{fits}"
        )
        lines |= {f"  {name}": format_bytes(size) for name, size in parts if size}
    if report.recording:
        lines["recorded"] = _recorded(report.recording)
    for name, text in lines.items():
        if text:
            print(f"{name:19}{text}", file=out)
    _print_totals("kind", report.kinds, step.train, out)
    slowest = totals(report.layers, "layer", report.device_us)[:top]
    _print_totals("slowest layers", slowest, step.train, out)
    if report.unmodelled:
        _print_totals("without a model", report.unmodelled, step.train, out)


def _print_picks(report: Report, top: int, out: TextIO) -> None:
    picked = [row for row in report.layers if row.pick and row.pick != row.default]
    picked.sort(key=lambda row: -abs(row.time_us - row.time_us_with_seer))
    rows = [
        (
            *(row.layer, row.problem and row.problem.pass_, row.pick),
            *(f"{row.time_us:.1f}", f"{row.time_us_with_seer:.1f}"),
            format_bytes(row.workspace_bytes or 0),
        )
        for row in picked[:top]
    ]
    if rows:
        print(file=out)
        columns = (f"seer's picks ({len(rows)} of {len(picked)})", "pass", "candidate")
        write_for_people((*columns, "default_us", "us", "workspace"), rows, out)


def print_report(
    report: Report,
    step: StepOptions,
    advice: Sequence[Advice] | None,
    format: str,
    top: int,
    out: TextIO,
) -> None:
    """Print one step. The table shows the `top` slowest layers, and CSV and JSON have all."""
    if format == "json":
        advice_objects = None if advice is None else list(map(vars, advice))
        extra = {"advice": advice_objects, "tried": getattr(advice, "tried", None)}
        print(json.dumps(_json_object(report) | extra, indent=1), file=out)
    elif format == "csv":
        rows = [
            [getattr(row, name) for name in _LAYER_COLUMNS]
            + (list(to_row(row.problem).values()) if row.problem else [None] * len(COLUMNS))
            for row in report.layers
        ]
        write_rows([*_LAYER_COLUMNS, *COLUMNS], rows, format, out)
    else:
        _print_overview(report, step, top, out)
        _print_picks(report, top, out)
        if advice is not None:
            print(file=out)
            print_advice(advice, format, out)


def _print_ranking(reports: Sequence[Report], out: TextIO) -> None:
    has_prices = any(report.cost_per_million for report in reports)
    has_batches = len({report.batch for report in reports}) > 1

    def rate(report: Report, time_us: float) -> str:
        value = report.per_second(time_us)
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"

    rows = [
        (
            *(report.rank or "", display_name(report.gpu)),
            *[report.batch] * has_batches,
            rate(report, report.step_us) + "*" * report.host_bound,
            f"{rate(report, report.high_us)}-{rate(report, report.low_us)}",
            *[report.cost_per_million or ""] * has_prices,
            _FITS[report.fits],
        )
        for report in reports
    ]
    columns = ("rank", "gpu", *["batch"] * has_batches, "samples/s", "likely")
    write_for_people((*columns, *["cost"] * has_prices, "fits"), rows, out)
    legend = "The throughput is by wall time."
    legend += " The cost is that of a million samples." * has_prices
    if any(report.host_bound for report in reports):
        legend += " A * marks a step that waits for the host, taken to be the same for all."
    if reports[0].memory and not has_batches:
        legend += f" The peak is about {format_bytes(reports[0].peak_bytes)}."
    print(_wrapped(legend), _includes(reports[0]), sep="\n", file=out)


def print_comparison(reports: Sequence[Report], ranked: bool, format: str, out: TextIO) -> None:
    """Print the totals of several steps, one row for each GPU and batch size."""
    if format == "json":
        print(json.dumps(list(map(_json_object, reports)), indent=1), file=out)
    elif format == "csv":
        rows = [[getattr(report, name) for name in _COMPARISON_COLUMNS] for report in reports]
        write_rows(_COMPARISON_COLUMNS, rows, format, out)
    elif ranked:
        _print_ranking(reports, out)
    else:
        columns = ("gpu", "batch", "step_ms", "ms", "seer_ms", "samples/s", "peak", "fits", "bound")
        rows = [
            [
                *(report.gpu, report.batch),
                *(
                    f"{time / 1e3:.3f}"
                    for time in (report.step_us, report.device_us, report.device_us_with_seer)
                ),
                *(
                    f"{report.samples_per_s:.1f}",
                    format_bytes(report.peak_bytes) if report.memory else "?",
                ),
                _FITS[report.fits],
                "host" if report.host_bound else "GPU",
            ]
            for report in reports
        ]
        write_for_people(columns, rows, out)
        bases = ", ".join(dict.fromkeys(f"{report.gpu} {report.basis}" for report in reports))
        legend = "step_ms is wall time, ms device time, and seer_ms that with seer's picks."
        print(_wrapped(f"{legend} Basis: {bases}."), _includes(reports[0]), sep="\n", file=out)
        if recording := reports[0].recording:
            print(f"Recorded: {_recorded(recording)}.", file=out)
