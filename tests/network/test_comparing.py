"""Steps on GPUs that were never measured, their ranking, and the calibration of operators."""

import json
import zipfile
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import seer.network
from seer.analysis.report.network import ranking_section
from seer.network.operators import tables
from seer.network.operators.features import COLUMN, feature_matrix
from seer.network.prices import checked_prices, table_prices
from seer.network.step_predictor import StepPredictor
from seer.prediction import registry
from seer.prediction.from_specs import from_spec
from seer.prediction.model import Model, read_model, save_model
from seer.prediction.specs import shipped_specs
from tests.conftest import ROOT, assert_refused

NETWORK = ("tests.network.test_comparing:network", "--input", "256x32x112x112", "--dtype", "fp16")
RATES = ("bandwidth_gb_s", "fp32_tflops", "fp16_tflops", "power_w")


def network():
    return nn.Sequential(
        *(nn.Conv2d(32, 256, 3, padding=1), nn.BatchNorm2d(256), nn.GELU()),
        *(nn.Conv2d(256, 256, 7, 2, groups=256), nn.Flatten(2), nn.Linear(53 * 53, 512)),
    )


@cache
def step():
    return seer.network.trace(network(), (256, 32, 112, 112), train=True, autocast="fp16")


@pytest.fixture(autouse=True)
def own_models(tmp_path, monkeypatch):
    monkeypatch.setenv("SEER_MODELS", str(tmp_path / "own"))


@cache
def reference():
    return read_model(registry.find_model("H100"))


def times_on(spec):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "specs", lambda: [spec])
        predictor = StepPredictor(None, Model(*from_spec(reference(), spec)))
    return np.array([estimate.time_us for estimate in predictor.estimate(step().ops)])


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.sampled_from(shipped_specs()[3:]), st.sampled_from(RATES), st.floats(1.01, 8))
def test_a_higher_rate_slows_no_step_and_no_operation_beats_the_roofline(spec, rate, factor):
    rate = rate if getattr(spec, rate) else "bandwidth_gb_s"
    slow, fast = times_on(spec), times_on(spec._replace(**{rate: getattr(spec, rate) * factor}))
    assert (fast <= slow * (1 + 1e-9)).all()
    matrix = feature_matrix([op.device_op for op in step().ops]).astype(float)
    assert (slow >= (matrix[:, COLUMN["bytes"]] - (130 << 20)) / spec.bytes_per_us).all()
    assert (slow >= 0.999 * matrix[:, COLUMN["flops"]] / spec.flops_per_us()["fp16"]).all()


def test_a_layer_beyond_the_legacy_apis_size_gets_a_time():
    trace = seer.network.trace(nn.Conv2d(64, 64, 3), (1024, 64, 224, 224), dtype="fp16")
    report = seer.network.predict(trace, gpu="RTX-5090")
    assert report.conv_us > 2 * 1024 * 222**2 * 64 * 64 * 9 / 209.5e6


def test_no_engine_of_the_h100_is_named_for_another_architecture():
    report = seer.network.predict(step(), gpu="A100", workspace="64GiB")
    assert not [row for row in report.layers if "eng" in f"{row.default} {row.pick}"]
    assert report.device_us_with_seer <= report.device_us


def test_the_less_is_known_of_a_gpu_the_wider_is_its_interval():
    reports = [
        seer.network.predict(step(), gpu=x) for x in ("H100", "RTX-4090", "L40S", "RTX-4080")
    ]
    widths = [report.high_us / report.low_us for report in reports]
    assert widths == sorted(set(widths))
    assert "no known rate for tf32 or fp16" in " ".join(reports[-1].warnings)


def test_all_gpus_are_ranked_with_those_that_do_not_fit_last(cli):
    done = cli("network", *NETWORK, "--batch", 1024, "--gpu", "all,Z9", "--format", "json")
    rows = json.loads(done.stdout)
    assert {row["gpu"] for row in rows} == {spec.gpu for spec in shipped_specs()}
    fitting = [row for row in rows if row["fits"]]
    assert rows[: len(fitting)] == sorted(fitting, key=lambda row: row["step_us"]) != rows
    assert [row["rank"] for row in rows] == [
        place if row["fits"] else None for place, row in enumerate(rows, 1)
    ]
    by_gpu = {row["gpu"]: row["step_us"] for row in rows}
    assert by_gpu["B200"] < by_gpu["H100"] < by_gpu["H100-PCIe"] < 2 * by_gpu["H100"]
    assert "'Z9' is left out" in done.stderr
    assert done.stderr.count("\n") < 8


def test_prices_rank_by_cost_and_the_report_draws_that(cli, tmp_path):
    (tmp_path / "prices.csv").write_text("GPU;Price per hour\nH100;30,00 €\nNVIDIA L4;0,8\nA10;\n")
    arguments = *NETWORK, "--prices", tmp_path / "prices.csv", "--price", "RTX 4090=€9/h,Z9=1"
    done = cli("network", *arguments, "--gpu", "B200,H100,L4,RTX-4090", "--format", "json")
    rows = json.loads(done.stdout)
    assert [row["gpu"] for row in rows] == ["L4", "RTX-4090", "H100", "B200"]
    hours = rows[0]["step_us"] / 3600e6 * 1e6 / 256
    assert rows[0]["cost_per_million"] == pytest.approx(0.8 * hours, rel=1e-3)
    assert "the price of 'Z9'" in done.stderr
    assert cli("network", *arguments).stdout.splitlines()[1].split()[:2] == ["1", "L4"]
    (tmp_path / "ranking.json").write_text(done.stdout)
    for source in [tmp_path / "ranking.json"], [*arguments, "--no-advice"]:
        assert cli("report", *source, "--out", tmp_path / "page.html").returncode == 0
        assert "The cheapest first" in (tmp_path / "page.html").read_text()


def prices_of(text, folder):
    (folder / "prices.csv").write_text(text, encoding="utf-8")
    return checked_prices(table_prices(str(folder / "prices.csv")))


@pytest.mark.parametrize(
    "cell", ["$2.99/h", "US$ 2.99", "2.99 CHF", "₹2.99", "2,99 € / hr", "2.99 per hour"]
)
def test_a_price_may_name_any_currency(cell, tmp_path):
    assert prices_of(f"name;GPUs;price\nH100;1;{cell}\nL4;1;2\n", tmp_path) == {
        "H100": 2.99,
        "L4": 2,
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("gpu,price\nH100,$2\nL4,1 EUR\n", "one currency"),
        ("gpu,Price per month\nH100,2000\n", "for an hour"),
        ("name,GPUs,price\nL4,1,1\nH100,8,98\n", "line 3: give the price of one GPU"),
        ("gpu;price\nH100;1.200\nL4;80,5\n", "1.200 is ambiguous"),
        ("gpu,price\nH100,2\n,3\n", "line 3: the price '3' has no GPU"),
        ("gpu,price\nH100,about 2\n", "written like 2.99"),
    ],
)
def test_prices_that_would_be_misread_are_refused(text, words, tmp_path):
    with pytest.raises(seer.InputError, match=words):
        prices_of(text, tmp_path)


def test_a_rankings_warnings_count_only_the_gpus_in_it(cli):
    arguments = "--dtype", "bf16", "--gpu", "H100,L4,T4", "--price", "L4=1,4090=1"
    warnings = cli("network", *NETWORK, *arguments).stderr
    assert "the times on the L4 are estimates" in warnings
    assert "did you mean RTX-4090?" in warnings


def test_the_report_shortens_long_names_as_the_table_does():
    section = ranking_section(seer.network.rank(step(), "RTX PRO 6000 Max-Q"))
    assert list(section.parts[0].rows["GPU"]) == ["RTX-PRO-6000-Max-Q"]


def test_ranking_in_python_leaves_out_what_cannot_run():
    trace = seer.network.trace(network(), (64, 32, 112, 112), dtype="bf16")
    with pytest.warns(UserWarning, match="the T4 has no bf16"):
        reports = seer.network.rank(trace, ["L4", "T4", "A100"])
    assert [(report.rank, report.gpu) for report in reports] == [(1, "A100"), (2, "L4")]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--price", "H100"), "written as H100=2.99"),
        (("--price", "H100=0"), "must be over 0"),
        (("--price", "H100=cheap"), "must be over 0"),
        (("--price", "H100=1,200"), "ambiguous"),
        (("--price", "H100=2,NVIDIA H100 80GB HBM3=3"), "two prices"),
        (("--gpu", "Z8,Z9"), "no model for the GPU 'Z8'"),
        (("--gpu", "all", "--model", "mine"), "does not go with all"),
    ],
)
def test_a_wrong_comparison_is_refused(cli, arguments, words):
    assert_refused(cli("network", *NETWORK, *arguments), words)


@pytest.fixture
def packed(cli, tmp_path):
    """A model of an H100 PCIe whose operators take three times as long as the H100's did."""
    folder, spec = tmp_path / "model", registry.find_spec("H100-PCIe")
    metadata, arrays = from_spec(reference(), spec)
    save_model(folder, metadata | {"basis": "calibrated"}, arrays)
    operators, steps, provenance = tables.read(ROOT / "data/h100/operators")
    operators = operators[::300].assign(time_us=3 * operators["time_us"])
    provenance = [provenance[0] | {"gpu": spec.gpu, "device_name": spec.device_name}]
    tables.write(tmp_path / "tables", tables.OperatorTables(operators, steps, provenance))
    done = cli("operators", "calibrate", "--model", folder, "--from", tmp_path / "tables")
    assert done.returncode == 0, done.stderr
    return next(folder.glob("*.seer.zip"))


def test_a_calibration_corrects_operators_and_installs_from_one_file(cli, packed, tmp_path):
    def gelu_us(gpu):
        report = seer.network.predict(step(), gpu=gpu)
        (total,) = [total for total in report.kinds if total.name == "activation"]
        return report.operators_from, total.time_us

    assert gelu_us("H100-PCIe")[0] == "H100"
    assert packed.stat().st_size < 5 << 20
    damaged = tmp_path / "damaged.seer.zip"
    for name, words in (
        ("../escape", "other files"),
        ("operators/times.npz", "times.npz is damaged"),
    ):
        damaged.write_bytes(packed.read_bytes())
        with zipfile.ZipFile(damaged, "a") as archive:
            archive.writestr(name, "{}")
        assert_refused(cli("gpus", "--install", damaged), words)
    assert_refused(cli("gpus", "--install", packed.with_name("model.json")), "not a file that")
    assert not list((tmp_path / "own").iterdir())

    assert cli("gpus", "--install", packed).returncode == 0
    assert gelu_us("H100-PCIe") == ("H100-PCIe", pytest.approx(3 * gelu_us("H100")[1], rel=0.3))
