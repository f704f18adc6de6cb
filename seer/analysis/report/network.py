"""The page about a network's step: its time by layer, and the advice."""

from collections.abc import Sequence

import pandas as pd

from seer.analysis.report.components import (
    BLUE,
    GREY,
    ORANGE,
    VERMILION,
    BarChart,
    Chart,
    Headline,
    Page,
    PageTable,
    Section,
)
from seer.core.gpu_names import display_name
from seer.core.problem import describe
from seer.core.units import format_bytes
from seer.network.advice import Advice, nothing_to_suggest
from seer.network.memory import Memory
from seer.network.report import LayerRow, Report, Total, totals
from seer.network.step_ops import Recording

_MAX_BARS, _MAX_LISTED = 20, 200
_TOP_LEVEL = "(top level)"
_TIME = "time (µs)"
_NO_ADVICE = "There is none with `--no-advice`, nor in the JSON of several GPUs or batches."
_FITS = {True: "yes", False: "no", None: "unknown"}
_BASES = {
    "calibrated": "by a model that was calibrated on that GPU",
    "spec": "from the GPU's specifications and from timings of other GPUs",
}


def _ms(time_us: float) -> str:
    return f"{time_us / 1e3:,.{3 if time_us < 1e3 else 2}f} ms"


def _totals(name: str, subtotals: Sequence[Total]) -> pd.DataFrame:
    rows = [
        (t.name or _TOP_LEVEL, t.calls, t.forward_us, t.backward_us, t.time_us, 100 * t.share)
        for t in subtotals
    ]
    times = ["forward (µs)", "backward (µs)", _TIME, "share (%)"]
    return pd.DataFrame(rows, columns=[name, "calls", *times]).astype(dict.fromkeys(times, float))


def _bars(title: str, table: pd.DataFrame) -> Chart:
    name, directions = table.columns[0], {"forward": BLUE, "backward": ORANGE}
    rows = (
        table.head(_MAX_BARS)
        .drop(columns=_TIME)
        .rename(columns={f"{d} (µs)": d for d in directions})
    )
    rows = rows.melt([name, "share (%)"], list(directions), "direction", _TIME, ignore_index=False)
    rows = rows[rows[_TIME] > 0].sort_index(kind="stable")
    return BarChart(title, rows, _TIME, name, "direction", directions)


def layers_section(report: Report) -> Section:
    layers = _totals("layer", totals(report.layers, "layer", report.device_us))
    kinds = _totals("kind", report.kinds)
    kinds_by_layer: dict[str, dict[str, None]] = {}
    for row in sorted(report.layers, key=lambda row: -row.time_us):
        kinds_by_layer.setdefault(row.layer or _TOP_LEVEL, {})[row.kind] = None
    table = layers.copy()
    table.insert(1, "kind", [", ".join(kinds_by_layer[name]) for name in layers["layer"]])
    parts: list[Chart | PageTable] = [
        _bars(f"The slowest {min(_MAX_BARS, len(layers))} of {len(layers):,} layers", layers),
        _bars("By kind of work", kinds),
        PageTable("Layers, the slowest first", table),
        PageTable(
            "Operators without a model", _totals("operator", report.unmodelled[:_MAX_LISTED])
        ),
    ]
    text = "Predicted times of the kernels that PyTorch runs by default."
    return Section("Time per layer", text, parts)


def _pick_row(row: LayerRow) -> tuple[object, ...]:
    problem = describe(row.problem) if row.problem else None
    workspace = (row.workspace_bytes or 0) / 2**20
    saving = row.time_us - row.time_us_with_seer
    return (
        row.layer or _TOP_LEVEL,
        problem,
        row.pick,
        row.time_us,
        row.time_us_with_seer,
        saving,
        workspace,
    )


def picks_section(report: Report) -> Section:
    title = "seer's picks"
    picked = [row for row in report.layers if row.pick and row.pick != row.default]
    moved = f" It would move {report.channels_last:,} convolutions to channels-last." * bool(
        report.channels_last
    )
    if not picked:
        return Section(title, f"seer would leave every convolution with its default engine.{moved}")
    picked.sort(key=lambda row: -abs(row.time_us - row.time_us_with_seer))
    numbers = ["default (µs)", "with seer (µs)", "saves (µs)", "workspace (MiB)"]
    table = pd.DataFrame(
        map(_pick_row, picked[:_MAX_LISTED]), columns=["layer", "problem", "pick", *numbers]
    )
    sums = table.groupby("layer", sort=False)[numbers[:2]].sum().head(_MAX_BARS // 2).reset_index()
    colours = {"PyTorch's default": VERMILION, "seer's pick": BLUE}
    rows = sums.set_axis(["layer", *colours], axis=1).melt("layer", None, "engine", _TIME)
    chart = BarChart("The largest changes", rows, _TIME, "layer", "engine", colours, stacked=False)
    text = (
        f"Passes for which seer picks another engine or a rewrite: {len(picked):,}.{moved} "
        "`seer.torch.optimize(model)` makes a network use its picks."
    )
    return Section(
        title, text, [chart, PageTable(f"{len(table)} passes, the largest change first", table)]
    )


def advice_section(advice: Sequence[Advice] | None) -> Section:
    if advice is None:
        return Section("Advice", _NO_ADVICE)
    if not advice:
        return Section("Advice", nothing_to_suggest(advice))
    rows = [
        (
            item.message,
            float(item.saving_us),
            float(item.noise_us),
            100.0 * item.share,
            item.changes,
        )
        for item in advice[:_MAX_LISTED]
    ]
    columns = ["advice", "saves (µs)", "give or take (µs)", "of the step (%)", "it changes"]
    text = (
        "Each change is predicted alone, so the savings do not add up. For another batch or a "
        "smaller size, the saving is in the time that as many samples or pixels take."
    )
    table = PageTable(
        "What to change, the largest saving first", pd.DataFrame(rows, columns=columns)
    )
    return Section("Advice", text, [table])


def recording_section(report: Report, recording: Recording) -> Section:
    layers = totals(report.layers, "layer", report.device_us)
    layers.sort(key=lambda total: -(total.recorded_us or 0))
    colours = {"recorded": VERMILION, "predicted": BLUE}
    table = pd.DataFrame(
        [
            (x.name or _TOP_LEVEL, x.calls, float(x.recorded_us or 0), float(x.time_us))
            for x in layers
        ],
        columns=["layer", "calls", *(f"{name} (µs)" for name in colours)],
    )
    rows = table.head(_MAX_BARS // 2).drop(columns="calls").set_axis(["layer", *colours], axis=1)
    rows = rows.melt("layer", None, "time", _TIME)
    chart = BarChart("The slowest layers", rows, _TIME, "layer", "time", colours, stacked=False)
    text = (
        f"The trace has {_ms(recording.device_us)} of device time on the {recording.gpu or 'GPU'}, "
        f"of which {_ms(recording.unpredicted_us)} are in kernels that the prediction lacks."
    )
    return Section("Recorded and predicted", text, [chart, PageTable("Layers", table)])


def memory_section(memory: Memory) -> Section:
    size = "memory (MiB)"
    rows = pd.DataFrame(
        [(name, part / 2**20) for name, part in vars(memory).items()], columns=["part", size]
    )
    text = (
        "The gradients count in full, and the activations are what the peak needs beyond the rest."
    )
    return Section(
        "Memory", text, [BarChart("The peak", rows, size, "part"), PageTable("Parts", rows)]
    )


def comparison_section(reports: Sequence[Report]) -> Section:
    rate = "throughput (samples/s)"
    rows = pd.DataFrame(
        {
            "GPU and batch": f"{report.gpu}, batch {report.batch}",
            "wall time (ms)": report.step_us / 1e3 or None,
            "device time (ms)": report.device_us / 1e3,
            "with seer (ms)": report.device_us_with_seer / 1e3,
            rate: float(report.samples_per_s),
            "peak memory (MiB)": report.peak_bytes / 2**20,
            "fits": _FITS[report.fits],
            "bound by": "host" if report.host_bound else "GPU",
            "basis": report.basis,
        }
        for report in reports[:_MAX_LISTED]
    ).drop_duplicates("GPU and batch")
    chart = BarChart("If the host keeps up", rows.head(2 * _MAX_BARS), rate, "GPU and batch")
    text = "The rest of this page is about the first of these."
    return Section("GPUs and batches", text, [chart, PageTable("Steps", rows)])


def ranking_section(reports: Sequence[Report]) -> Section:
    rate, cost, name = "throughput (samples/s)", "cost of a million samples", "GPU"
    has_batches = len({report.batch for report in reports}) > 1
    colours = {"fits": BLUE, "may fit": ORANGE, "does not fit": GREY}
    verdicts = dict(zip((True, None, False), colours, strict=True))
    rows = pd.DataFrame(
        {
            "rank": report.rank,
            name: display_name(report.gpu) + f", batch {report.batch}" * has_batches,
            rate: report.per_second(report.step_us),
            "likely from": report.per_second(report.high_us),
            "likely up to": report.per_second(report.low_us),
            "price of an hour": report.price_per_hour,
            cost: report.cost_per_million,
            "peak memory (MiB)": report.peak_bytes / 2**20,
            "memory": verdicts[report.fits],
            "bound by": "host" if report.host_bound else "GPU",
            "basis": report.basis,
        }
        for report in reports[:_MAX_LISTED]
    )
    rows = rows.drop_duplicates(name).astype({"rank": "Int64"}).dropna(axis=1, how="all")
    fastest = rows.sort_values(rate, ascending=False, kind="stable")
    charts = [BarChart("The fastest first", fastest, rate, name, "memory", colours, wide=True)]
    if cost in rows:
        cheapest = rows[rows[cost].notna()].sort_values(cost, kind="stable")
        charts.insert(
            0, BarChart("The cheapest first", cheapest, cost, name, "memory", colours, wide=True)
        )
    text = (
        "The throughput is by wall time, with the same host for all. Where two likely ranges "
        "overlap much, the order is uncertain. The rest of this page is about the first GPU."
    )
    return Section("The GPUs, ranked", text, [*charts, PageTable("Ranking", rows)])


def page_of(reports: Sequence[Report], advice: Sequence[Advice] | None, step: str = "") -> Page:
    """Build the page about the first report, with a comparison if there are several.

    `step` describes the input, if that is known.
    """
    report = reports[0]
    step_us = report.device_us
    rate = report.samples_per_s
    backward_share = f"{report.backward_us / step_us:.0%} of it backward"
    headlines = [
        Headline(
            _ms(step_us), "device time", backward_share if report.backward_us else "forward only"
        ),
        Headline(
            _ms(report.conv_us), "convolutions", f"{report.conv_us / step_us:.0%} of the step"
        ),
        Headline(
            _ms(report.device_us_with_seer),
            "with seer's picks",
            f"{report.device_us_with_seer / step_us:.0%} of the default's time",
        ),
        Headline(
            f"{rate:,.{0 if rate >= 100 else 2}f}", "samples a second", "if the host keeps up"
        ),
    ]
    if recording := report.recording:
        headlines.append(Headline(_ms(recording.device_us), "recorded", "device time"))
    else:
        fits = f"fits: {_FITS[report.fits]}"
        headlines.append(Headline(format_bytes(report.peak_bytes), "peak memory", fits))
    if report.step_us:
        likely = f"likely {_ms(report.low_us)} to {_ms(report.high_us)}"
        headlines.insert(0, Headline(_ms(report.step_us), "wall time", likely))
    text = (
        f"A step of {'training' if report.backward_us else 'inference'} on "
        f"{step or f'a batch of {report.batch}'}. "
        f"Every figure{' that is not marked as recorded' * bool(recording)} is predicted, "
        f"{_BASES.get(report.basis, 'by a model of that GPU')}."
    )
    text += f" The step: {', '.join(report.includes)[:1000]}." * bool(report.includes)
    is_ranked = any(item.rank or item.cost_per_million for item in reports)
    sections = [ranking_section(reports)] if is_ranked else []
    sections += [comparison_section(reports)] if len(reports) > 1 and not is_ranked else []
    sections += [recording_section(report, recording)] if recording else []
    sections += [advice_section(advice), layers_section(report), picks_section(report)]
    sections += [memory_section(report.memory)] if report.memory else []
    return Page(f"{report.network} on the {report.gpu}", text, headlines, report.warnings, sections)
