"""The page about measurements: its figures, and tables that lack something."""

import re
import shutil

import pandas as pd
import pytest

from seer.analysis.report import launches, learning, picks, roofline, times, winners
from seer.analysis.report import page as rendering
from seer.analysis.report.components import (
    MAX_POINTS,
    BarChart,
    Chart,
    PageTable,
    ScatterChart,
    sampled,
)
from seer.analysis.report.data import ReportData, shipped_tables
from seer.analysis.report.measurements import page_of
from seer.analysis.report.roofline import kind_of
from seer.core.candidates import parse_engine
from seer.core.errors import SeerError
from seer.training.evaluate import evaluate
from tests.conftest import ROOT, assert_refused


def rows_titled(page, words):
    (rows,) = (p.rows for s in page.sections for p in s.parts if words in p.title)
    return rows


def algorithms(rows):
    return rows[rows["level"] == "algo"]


def test_the_scores_are_those_of_seer_evaluate(data, page):
    chosen = rows_titled(page, "Picks of engines, by").set_index("problems")
    errors = rows_titled(page, "Errors of engines").set_index("problems")
    scores = evaluate(data.model, data.dataset, "test", "engine")
    scores = [row for row in scores if not row["group"].startswith("limit")]
    assert {row["group"] for row in scores} == set(chosen.index) == set(errors.index)
    for row in scores:
        picked, timed = chosen.loc[row["group"]], errors.loc[row["group"]]
        if name := {"seer": "seer", "cudnn": "cuDNN"}.get(row["method"]):
            shown = picked["count"], picked[f"{name}: wrong (%)"] / 100, picked[f"{name}: slowdown"]
            assert shown == pytest.approx(
                (row["problems"], row["wrong"], row["slowdown"]), abs=1e-4
            )
        if name := {"seer": "error (%)", "roofline": "a roofline's error (%)"}.get(row["method"]):
            shown = timed["times"], timed[name] / 100
            assert shown == pytest.approx((row["rows"], row["error"]), abs=1e-4)


def test_only_held_out_rows_are_scored(shard, data):
    def changed(split):
        def change(rows):
            rows.loc[(rows["split"] == split) & (rows["cudnn_rank"] == 1), "time_us"] *= 50
            return algorithms(rows)

        return ReportData([shard(change)])

    other = changed("train")
    assert picks.headlines(other) == picks.headlines(data)[1:]
    assert times.headlines(other) == times.headlines(data)[1:]


def test_the_models_own_errors_are_grouped_by_their_variants_training_times(data, page):
    counts = {(v.pass_, v.name): v.measurements for v in data.model.kernel_model.catalog.variants}
    rows = data.times["engine"]
    training_times = [
        counts.get((row.cudnn_pass, parse_engine(row.candidate).variant), 0)
        for row in rows.itertuples()
    ]
    rows = rows[[1000 <= count <= 3162 for count in training_times]]
    curve = page.sections[5].parts[1].rows
    (point,) = curve[curve.iloc[:, 0].between(1000, 3162)].to_numpy()
    errors = 100 * abs(rows["seer_time_us"] / rows["time_us"] - 1)
    assert point[1:] == pytest.approx([len(rows), errors.mean(), errors.median()])


def test_refitting_trains_on_growing_parts_of_the_training_split(shard, monkeypatch):
    from seer.prediction.model import read_model
    from seer.training import fit

    # Problems that have only engines are learnt from too.
    data = ReportData([shard(lambda rows: rows.query("level == 'engine' or problem_id < '09'"))])
    seen = []

    def fit_model(dataset, *_):
        seen.append(dataset.rows.groupby("split")["problem"].agg(set))
        return read_model(ROOT / "seer/models/h100")

    monkeypatch.setattr(fit, "fit_model", fit_model)
    assert "--refit" in learning.section(data).text and not seen
    curve = learning.section(data, refit=True, min_problems=20).parts[-1].rows
    small, large = seen
    assert set(small.index) == set(large.index) == {"train", "validation"}
    assert small["train"] < large["train"]
    assert large["train"] == set(data.rows.query("timed and split == 'train'")["problem"])
    assert curve.iloc[:, 0].tolist() == [len(small["train"]), len(large["train"])]
    held = data.times["algo"]
    error = 100 * abs(held["seer_time_us"] / held["time_us"] - 1).mean()
    assert curve["mean error (%)"].tolist() == pytest.approx([error] * 2)


def test_the_worst_pick_is_the_one_that_was_slowed(shard, data):
    slowed = data.picks["algo"].query("candidate != cuDNN").iloc[0]

    def change(rows):
        first = (rows["problem_id"] == slowed["problem_id"]) & (
            rows["candidate"] == slowed["cuDNN"]
        )
        rows.loc[first, "time_us"] = 1000 * slowed["time_us"]
        return algorithms(rows)

    other = ReportData([shard(change)])
    worst = picks.worst(other, "cuDNN")[0].rows.iloc[0]
    assert worst["slowdown (times)"] == pytest.approx(1000)
    assert (worst["cuDNN's pick"], worst["the best"]) == (slowed["cuDNN"], slowed["candidate"])
    assert times.worst(other)[0].rows["problem"].iloc[0] == worst["problem"]


def test_the_maps_show_the_algorithm_that_was_fastest(shard):
    def change(rows):
        rows.loc[rows["candidate"] == "IMPLICIT_GEMM", "time_us"] = 0.1
        rows.loc[rows["candidate"] == "IMPLICIT_PRECOMP_GEMM", "time_us"] = 0.125
        return algorithms(rows)

    for chart in winners.section(ReportData([shard(change)])).parts[:3]:
        forward = chart.rows[chart.rows["pass"] == "fwd"]
        assert set(forward[winners.FASTEST]) == {"IMPLICIT_GEMM (IG)"}
        assert forward[winners._LEAD].median() == 25


def test_the_roofline_has_each_problems_rate_and_class(data, page):
    rows = rows_titled(page, "By class")
    assert len(rows) == data.rows.query("timed")["problem"].nunique()
    peak_rates = data.model.peak_rates
    slope = rows["arithmetic intensity (FLOP/byte)"] * peak_rates.bytes_per_us
    peak = rows["dtype"].astype(str).map(peak_rates.flops_per_us)
    near = 1e6 * rows["rate (TFLOP/s)"] >= slope.clip(upper=peak) / 2
    assert (rows["class"] == "compute-bound").equals(near & (peak <= slope))
    assert (rows["class"] == "memory-bound").equals(near & (peak > slope))
    assert 0 < near.sum() < len(rows)


def test_the_roofline_claims_nothing_that_the_tables_lack(shard):
    folder = shard(lambda rows: algorithms(rows).query("dtype == 'fp16'"))
    (folder / "kernels.parquet").unlink()
    section = roofline.section(ReportData([folder]))
    assert re.findall(r"\d in (\w+)", section.text) == ["fp16"]
    assert list(section.parts[-1].rows["kernel"]) == ["not recorded"]


def test_the_shares_of_a_calls_kernels_add_up(data):
    chart, commonest = launches.section(data).parts
    assert list(chart.rows.groupby("tensors")[chart.x].sum()) == pytest.approx([100] * 8)
    assert "layout conversion" in set(chart.rows.query("tensors == 'fp16 nchw'")["role"])
    assert commonest.rows["calls"].is_monotonic_decreasing


def test_a_rare_outcome_is_not_shown_as_none():
    table = PageTable("", pd.DataFrame({"share (%)": [0, 0.006, 0.06]}))
    text = rendering.to_html(rendering.show(table).page)
    assert re.findall(r">([^<>]*)</td>", text) == ["0.0", "&lt;0.1", "0.1"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sm90_xmma_fprop_implicit_gemm_f16f16_tilesize64x64x64", "GEMM on tensor cores"),
        ("sm80_xmma_fprop_implicit_gemm_f32f32_tilesize32x32x8_ffma", "GEMM on CUDA cores"),
        ("_Z23implicit_convolve_sgemmIffLi128ELi5ELi5E", "GEMM on CUDA cores"),
        ("wgrad2d_grouped_direct_kernel", "direct"),
        ("fft2d_r2c_32x32", "FFT or Winograd"),
        ("nchwToNhwcKernel", "moving data"),
        ("mine", "other"),
    ],
)
def test_kinds_of_kernel(name, kind):
    assert kind_of(name) == kind


def test_every_section_shows_something_and_every_scale_has_a_unit(page):
    assert len(page.sections) == 7
    for section in page.sections:
        assert any(len(item.rows) for item in section.parts), section.title
        for chart in (item for item in section.parts if isinstance(item, Chart)):
            for title in [chart.x] if isinstance(chart, BarChart) else [chart.x, chart.y]:
                assert re.search(r" \(.+\)$", title)


def test_the_number_of_points_is_bounded(data):
    rows = pd.DataFrame({"i": range(4 * MAX_POINTS)})
    assert len(sampled(rows)) == MAX_POINTS
    assert sampled(rows)["i"].mean() == pytest.approx(2 * MAX_POINTS, rel=0.05)
    charts = [
        item for item in times.section(data, max_points=10).parts if isinstance(item, ScatterChart)
    ]
    assert [len(chart.rows) for chart in charts] == [10, 10]
    assert charts[0].title.startswith("Engines: 10 of ")


@pytest.mark.parametrize(
    ("change", "gpu", "words"),
    [
        (lambda rows: algorithms(rows).query("split == 'train'"), {}, "nothing to score"),
        (
            lambda rows: rows.query("level == 'engine'").head(40),
            {"gpu": "X", "device_name": "X"},
            "no model",
        ),
        (lambda rows: rows.query("status == 'unsupported'"), {}, "The tables have no time"),
    ],
)
def test_a_page_says_what_its_tables_lack(shard, change, gpu, words):
    page = page_of(ReportData([shard(change, **gpu)]))
    assert words in " ".join(section.text for section in page.sections)
    assert not [figure for figure in page.headlines if "picks" in figure.label]
    assert any(isinstance(item, PageTable) for item in page.sections[-1].parts)


@pytest.fixture
def no_bokeh(monkeypatch):
    def missing():
        raise SeerError("this needs bokeh")

    monkeypatch.setattr(rendering, "_drawing", missing)


def test_without_bokeh_the_page_keeps_its_tables(cli, shard, tmp_path, monkeypatch, no_bokeh):
    monkeypatch.chdir(tmp_path)
    done = cli("report", shard(algorithms, cudnn_version="9.0.0"), "--split", "validation")
    text = (tmp_path / "report.html").read_text("utf-8")
    assert (done.returncode, done.stdout) == (0, "")
    for words in ("the charts are left out: this needs bokeh", "H100 with cuDNN 9.0.0"):
        assert words in done.stderr
        assert words in text
    assert "Only the validation split counts" in text
    assert "<table>" in text
    assert "<figure" not in text


def test_a_runs_results_are_scored_with_their_own_model(cli, shard, no_bokeh):
    results = shard(lambda rows: algorithms(rows).query("split == 'test'").head(50))
    shutil.copytree(ROOT / "tests/fixtures/formats/model-2", results / "model")
    done = cli("report", results, "--out", "-")
    assert f"scoring the model in {results / 'model'}" in done.stderr
    assert "The given model of the" in done.stdout


def test_the_default_is_the_shipped_tables_of_the_gpu():
    assert shipped_tables() == ROOT / "data/h100"
    assert shipped_tables(model=str(ROOT / "seer/models/h200")) == ROOT / "data/h200"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["resnet50", "--input", "1x3x8x8"], "resnet50 does not exist; a network is named as"),
        ([ROOT / "data/h100/kernels/matmul"], "a sweep's tables"),
        (["."], "no measurements.parquet"),
        (["kept.html"], "written over a source"),
        (["--gpu", "A100"], "ships no measurements of the A100"),
        ([".", "--workspace", "0"], "--workspace does not apply to measurements"),
        ([".", "torchvision:resnet18"], "one network, or about measurements"),
        (["torchvision:resnet18", "--refit"], "--refit does not apply to a network"),
    ],
)
def test_bad_input_leaves_the_earlier_page(cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (kept := tmp_path / "kept.html").write_text("earlier")
    assert_refused(cli("report", *arguments, "--out", kept), words)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
