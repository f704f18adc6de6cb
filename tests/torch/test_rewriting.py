"""How seer.torch and its commands choose, save and run rewrites, on the fake H100."""

import csv
import importlib
import io
import json

import pytest
import torch
from torch import nn

import seer.torch
from seer.cuda import nvrtc
from seer.measurement.tables.io import read_table
from seer.plans.builder import EngineRefusedError
from seer.plans.pick_file import PickFile
from seer.plans.rewrite_plans import build_plan
from seer.prediction import rewrites
from seer.rewrites.catalog import programs_for
from seer.torch import autotuner
from seer.torch.rewriting import steps, survey, tuning
from tests.conftest import ROOT
from tests.torch.behaviour import kernels  # noqa: F401
from tests.torch.checks import assert_close, plain_and_optimized, reasons, seer_engines, step
from tests.torch.direct_kernels import *  # noqa: F403
from tests.torch.rewritten import *  # noqa: F403
from tests.torch.rewritten import (
    LAYERS,
    chooser_with,
    layer_and_input,
    problem_of,
    rewrites_of,
    rewritten,
)
from tests.torch.test_registration import python_calls

pytestmark = pytest.mark.usefixtures("fake")
in_one_way = pytest.mark.parametrize("kernels", ["python"])

TABLE = "n,c,h,w,k,r,s,pad,groups,dtype\n2,32,12,12,32,3,3,1,8,fp16\n"


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def timed(fake, monkeypatch):
    """The short lists that were timed. Grouped layers are slow, and cuDNN has no model."""
    gpu, seen, tune = importlib.import_module("fake_gpu"), [], tuning.tune
    fake.order["cudnn"], fake.pytorch_us = 92400, 2000
    fake.us = {"grouped": 1000, "others": 100}
    grouped_flops = 2 * 2 * 12 * 12 * 32 * 4 * 9

    def span_ns(_, flops):
        return 1000 * fake.us["grouped" if flops == grouped_flops else "others"]

    def recording(*arguments, **keywords):
        seen.append([item.program.name for item in arguments[5]])
        return tune(*arguments, **keywords)

    monkeypatch.setattr(gpu, "span_ns", span_ns)
    monkeypatch.setattr(tuning, "tune", recording)
    monkeypatch.setattr(survey, "START_METHOD", "fork")
    monkeypatch.setattr("seer.rewrites.split.MAX_ELEMENTS", 1 << 31)
    return seen


def infer(steps=2, bias=False, **settings):
    """Return an optimized grouped layer that has run a few times."""
    layer = nn.Conv2d(32, 32, 3, padding=1, groups=8, bias=bias).half()
    (plain, optimized), x = (
        plain_and_optimized(layer, **settings),
        torch.randn(2, 32, 12, 12).half(),
    )
    with torch.no_grad():
        for _ in range(steps):
            assert_close([optimized(x)], [plain(x)])
    return optimized


def saved(fake):
    return [json.loads(line) for line in fake.picks.read_text().splitlines()]


@in_one_way
def test_a_winning_rewrite_is_timed_once_named_and_saved_in_format_2(fake, timed):
    assert not rewrites_of(infer(steps=1)) and not timed
    optimized = infer(steps=3)
    (name,) = rewrites_of(optimized).values()
    assert name.startswith("merge_groups=") and name in str(seer.torch.summary(optimized))
    assert [(line["seer_picks"], line.get("rewrites")) for line in saved(fake)] == [
        (1, None),
        (2, True),
    ]
    assert rewrites_of(infer()) == {"fwd": name} and len(timed) == 1
    assert seer_engines(infer(rewrites=False)) == {"fwd": saved(fake)[0]["candidate"]}


@in_one_way
def test_picks_that_were_timed_without_rewrites_get_them_timed(fake, timed, monkeypatch):
    infer(rewrites=False)
    monkeypatch.setattr(autotuner, "tune", lambda *_, **__: pytest.fail("engines were timed again"))
    assert rewrites_of(infer()) and len(timed) == 1


@in_one_way
@pytest.mark.parametrize(("others_us", "wins"), [(950, True), (990, False)])
def test_a_rewrites_host_time_counts_against_it(fake, timed, others_us, wins):
    fake.us["others"] = others_us
    assert bool(rewrites_of(infer())) == wins and timed


@in_one_way
def test_nothing_is_timed_where_no_rewrite_can_win(fake, timed):
    fake.us["grouped"] = 35
    assert seer_engines(infer()) and not timed and len(saved(fake)) == 1


@in_one_way
@pytest.mark.filterwarnings("ignore:seer")
@pytest.mark.parametrize("settings", [{"measure": 0}, {"rewrites": False}, {"predictor": False}])
def test_settings_that_time_no_rewrite(timed, settings):
    assert not rewrites_of(infer(**settings)) and not timed


@in_one_way
def test_a_rewrite_with_a_wrong_result_cannot_win(timed, monkeypatch):
    def doubling(program, tensors, *rest, run=steps.run):
        run(program, tensors, *rest)
        tensors[2].mul_(2)

    monkeypatch.setattr(steps, "run", doubling)
    optimized = infer()
    assert seer_engines(optimized) and not rewrites_of(optimized) and timed


@in_one_way
def test_an_engine_that_writes_past_a_temporary_is_caught(fake):
    problem = problem_of(LAYERS["merge_groups"][0] | {"pass_": "wgrad"})
    builder = chooser_with().builder(problem)
    testbed = autotuner.TorchTestbed(builder, 0, replay=False)
    call = testbed.bind(build_plan(builder, "merge_groups=4+eng0", with_bias=False))
    testbed.run_baseline()
    error, right = testbed.compare(call)
    assert error.euclidean < 0.01 * right.euclidean
    fake.order["overrun"] = "eng0"
    with pytest.raises(seer.SeerError, match="writes past"):
        testbed.compare(call)


@in_one_way
def test_a_rewrite_is_not_saved_on_top_of_a_winner_in_doubt(fake, timed, monkeypatch):
    tune = autotuner.tune
    monkeypatch.setattr(autotuner, "tune", lambda *a, **k: tune(*a, **k)._replace(is_steady=False))
    assert rewrites_of(infer()) and not fake.picks.exists()


@in_one_way
def test_a_fused_bias_is_timed_against_the_engine_and_its_addition(fake, timed, monkeypatch):
    def slow_addition(y, bias, add=seer.torch.native.add_bias):
        fake.state.now += 300_000
        return add(y, bias)

    fake.us["grouped"], fake.order["listed"] = 100, ["eng0", "eng9_k2=1_k3=0"]
    monkeypatch.setattr(seer.torch.native, "add_bias", slow_addition)
    monkeypatch.setattr(rewrites, "bias_us", lambda *_: 300)
    assert rewrites_of(infer(bias=True))["fwd"].startswith("fused_bias+eng")
    assert saved(fake)[1]["bias"] and not rewrites_of(infer(bias=False))


@in_one_way
def test_temporaries_count_as_workspace(fake):
    problem = problem_of(LAYERS["merge_groups"][0])
    fake.order["workspaces"] = {"0": 1000}
    size = programs_for(problem)["merge_groups=8"].workspace_bytes

    def build(limit):
        builder = chooser_with(workspace=limit).builder(problem)
        return build_plan(builder, "merge_groups=8+eng0", with_bias=False)

    assert size == 32 * 32 * 9 * 2 and build(size + 1000).workspace_bytes == size + 1000
    for limit in (size + 999, size - 1):
        with pytest.raises(EngineRefusedError, match="over the"):
            build(limit)


@in_one_way
def test_an_inner_engine_obeys_fp32_and_determinism(fake):
    del fake.order["listed"]  # Now engine 2 uses tensor cores, and 4 is not deterministic.
    chooser = chooser_with()

    def build(dtype, deterministic, engine):
        problem = problem_of(LAYERS["matmul"][0] | {"dtype": dtype})
        return build_plan(chooser.builder(problem, deterministic), f"matmul=nhwc+{engine}", False)

    assert build("tf32", False, "eng2") and build("fp32", False, "eng4")
    with pytest.raises(EngineRefusedError, match="tensor cores"):
        build("fp32", False, "eng2")
    with pytest.raises(EngineRefusedError, match="not deterministic"):
        build("tf32", True, "eng4")


@in_one_way
def test_a_rewrite_that_keeps_running_out_of_memory_gives_way(monkeypatch):
    plain, optimized, x, _ = rewritten("merge_groups", "cpu")

    def empty(sizes, *arguments, real=seer.torch.cuda.empty):
        if len(sizes) == 1:
            raise torch.OutOfMemoryError
        return real(sizes, *arguments)

    monkeypatch.setattr(seer.torch.cuda, "empty", empty)
    for _ in range(5):
        assert_close(step(optimized, x), step(plain, x))
    assert not rewrites_of(optimized) and "keeps finding no memory" in reasons(optimized)


@in_one_way
def test_a_saved_rewrite_that_no_longer_exists_is_chosen_anew(fake, timed):
    infer()
    fake.picks.write_text(fake.picks.read_text().replace("merge_groups", "forgotten"))
    assert rewrites_of(infer()) and len(timed) == 2
    PickFile(fake.picks)


@pytest.mark.parametrize("kernels", ["extension"])
@pytest.mark.parametrize("rewrite", ["as_2d", "fused_bias", "depthwise=direct"])
def test_the_extension_runs_a_rewrite_without_python(fake, rewrite):
    _, optimized, x, picks = rewritten(rewrite, "cpu")
    for _ in range(5):
        step(optimized, x)
    fake.state.executed = []
    assert python_calls(step, optimized, x) == [] and len(fake.state.executed) >= len(picks)


def infer_depthwise():
    problem = problem_of(LAYERS["depthwise=direct"][0])
    layer, x = layer_and_input(problem, "cpu")
    plain, optimized = plain_and_optimized(layer)
    with torch.no_grad():
        for _ in range(4):
            assert_close([optimized(x)], [plain(x)])
    return optimized


@in_one_way
@pytest.mark.parametrize("kernel_us", [5, 5000])
def test_the_depthwise_kernels_are_timed_and_taken_if_they_win(fake, timed, kernel_us):
    fake.us["others"], fake.order["kernel_us"] = 1000, kernel_us
    assert ("depthwise=direct" in rewrites_of(infer_depthwise()).values()) == (kernel_us == 5)
    assert "depthwise=direct" in timed[0]


@in_one_way
def test_without_nvrtc_a_saved_depthwise_kernel_gives_way(fake, timed, monkeypatch):
    def missing(*_):
        raise seer.SeerError("NVRTC could not be loaded")

    fake.us["others"], fake.order["kernel_us"] = 1000, 5
    assert rewrites_of(infer_depthwise()) == {"fwd": "depthwise=direct"}
    monkeypatch.setattr(nvrtc, "cached_cubin", missing)
    nvrtc.start_compiling.cache_clear(), nvrtc.load.cache_clear()
    assert "depthwise=direct" not in rewrites_of(infer_depthwise()).values()


@in_one_way
def test_the_benchmark_of_the_depthwise_kernels_times_and_checks(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module("depthwise")
    monkeypatch.setattr(benchmark, "LAYERS", [(2, 8, (6, 6), 3, 2, 2, "bf16")])
    monkeypatch.setattr(benchmark, "CALLS", 1)
    benchmark.main([])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["pytorch_us"] for row in rows] == ["1000.0"] * 3
    assert all(0 < float(row["error"]) < 2**-8 for row in rows)


@in_one_way
def test_tune_saves_rewrites_for_optimize(fake, timed, cli, tmp_path):
    (table := tmp_path / "p.csv").write_text(TABLE)

    def tune(*arguments):
        done = cli("tune", "--problems", table, "--format", "json", "--deterministic", *arguments)
        (row,) = json.loads(done.stdout)
        return row["candidate"].partition("=")[0], row["basis"]

    assert tune("--no-rewrites")[0].startswith("eng")
    assert [tune(), tune()] == [("merge_groups", "measured"), ("merge_groups", "saved")]
    torch.backends.cudnn.deterministic = True
    assert rewrites_of(infer(steps=1))
    fake.us["grouped"] = 30
    assert tune("--again")[0].startswith("eng") and not rewrites_of(infer(steps=1))


@in_one_way
@pytest.mark.filterwarnings("ignore:.*fork")
def test_measure_writes_the_table_of_rewrites_and_resumes(fake, timed, cli, tmp_path):
    (table := tmp_path / "p.csv").write_text(TABLE)
    command = ("measure", "--level", "rewrite", "--problems", table, "--journal", tmp_path / "j")
    assert cli(*command, "--out", tmp_path / "first").returncode == 0
    table.write_text(TABLE + "2,8,12,12,8,3,3,1,1,fp16\n")
    fake.us["others"] = 70
    assert cli(*command, "--out", tmp_path / "second").returncode == 0
    frame, provenance, _ = read_table(tmp_path / "second" / "rewrites.parquet", "rewrites")
    merged = frame[frame["candidate"].str.startswith("merge_groups").fillna(False)]
    assert (
        merged[["status", "time_us", "engine_us", "pytorch_us"]].to_numpy().tolist()
        == [["ok", 100, 1000, 2000]] * 2
    )
    assert list(frame[frame["bias"]]["time_us"]) == [1000, 70]
    assert provenance[0]["cudnn_version"] == "9.24.0"


@in_one_way
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_benchmark_goes_on_after_a_failure(timed, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark, timings = importlib.import_module("rewrites"), survey._timings

    def failing(chooser, builder, with_bias):
        return timings(chooser, builder, with_bias) if builder.problem.n == 2 else 1 / 0

    monkeypatch.setattr(survey, "_timings", failing)
    (table := tmp_path / "p.csv").write_text(TABLE.replace("\n", "\n3,8,9,9,8,3,3,1,1,fp16\n", 1))
    benchmark.main([str(table), "--layers", "0"])
    out, err = capsys.readouterr()
    failed, merged, *_ = csv.DictReader(io.StringIO(out))
    assert failed["status"] == "failed" and "ZeroDivisionError" in failed["reason"]
    assert (merged["pytorch_us"], merged["gain"]) == ("2000.0", "8.93")
    error = abs(float(merged["predicted_us"]) / float(merged["time_us"]) - 1)
    assert f"merge_groups,1,1,8.93,{error:.0%}" in err.splitlines()
    assert "wrong or failed: 1\n" in err and "short list in 1 of 1" in err


@in_one_way
@pytest.mark.filterwarnings("ignore:.*fork")
def test_slow_layers_keep_seers_time_if_the_search_fails(timed, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module("slow_layers")
    pytorch_us = benchmark._pytorch_us
    monkeypatch.setattr(benchmark, "_pytorch_us", lambda conv: pytorch_us(conv) / (conv.n == 2))
    (table := tmp_path / "p.csv").write_text(TABLE + "3,8,9,9,8,3,3,1,1,fp16\n")
    benchmark.main([str(table)])
    grouped, failed = csv.DictReader(io.StringIO(capsys.readouterr().out))
    times = [grouped[f"{name}_us"] for name in ("default", "benchmark", "seer")]
    assert times == ["2000.0", "2000.0", "100.0"] and "merge_groups" in grouped["candidate"]
    assert (failed["benchmark_us"], failed["seer_us"]) == ("", "100.0")
    assert "ZeroDivisionError" in failed["reason"]
