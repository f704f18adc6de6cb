"""The physics of estimates from specifications, and the engines of surveyed architectures."""

import dataclasses
import re
from functools import cache

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import seer
from seer.core.candidates import engine_of
from seer.core.gpu_names import display_name, name_key, short_name
from seer.core.heuristic_result import HeuristicResult
from seer.core.problem import as_cudnn_runs_it, tensor_bytes
from seer.cuda import cudnn, deviceless
from seer.generation.sets import generate
from seer.measurement.tables.heuristic_results import write_heuristic_results
from seer.network.step_predictor import StepPredictor
from seer.prediction import registry, user_models
from seer.prediction.engine_lists import load_lists, nearest_lists
from seer.prediction.features import UNIT_RATES, feature_matrix
from seer.prediction.from_specs import from_spec
from seer.prediction.lookup import nearest_model
from seer.prediction.model import Model, Target, read_model, save_model
from seer.prediction.nearest import with_listed_engines
from seer.prediction.ranking import Constraints, rank_problems
from seer.prediction.specs import shipped_specs
from tests.conftest import ROOT, assert_refused

CONV = seer.Conv(n=32, c=64, h=56, w=56, k=128, r=3, s=3, pad=1, dtype="fp16", layout="nhwc")
CONVS = [sample.conv for name in ("networks", "extremes") for sample in generate(name, 8, 3)]
RATES = ("bandwidth_gb_s", "fp32_tflops", "tf32_tflops", "fp16_tflops", "power_w")
HOPPER_ONLY = "eng62"


@cache
def reference():
    return read_model(registry.find_model("H100"))


def times_on(spec):
    """Every candidate of both levels, by problem and name."""
    model = with_listed_engines(Model(*from_spec(reference(), spec)), None)
    model.roofline = model.roofline.of_spec(spec)
    return {
        (ranking.cudnn_conv, estimate.candidate): estimate
        for level in ["algo", "engine"][: 1 + bool(model.engines)]
        for ranking in rank_problems(model, Constraints(level), CONVS, [()] * len(CONVS))
        for estimate in ranking.allowed()
    }


@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(st.sampled_from(shipped_specs()), st.sampled_from(RATES), st.floats(1.01, 8))
def test_a_higher_rate_never_gives_a_longer_time_and_none_beats_the_roofline(spec, rate, factor):
    rate = rate if getattr(spec, rate) else "bandwidth_gb_s"
    slow, fast = times_on(spec), times_on(spec._replace(**{rate: getattr(spec, rate) * factor}))
    assert slow.keys() == fast.keys()
    assert all(fast[key].time_us <= slow[key].time_us * (1 + 1e-9) for key in slow)
    for (conv, _), estimate in slow.items():
        assert 0 < estimate.low_us <= estimate.time_us <= estimate.high_us
        if conv.filter_size == (1, 1) == conv.stride and not any(conv.pad):
            assert estimate.low_us >= 0.999 * conv.flops / spec.flops_per_us()[conv.dtype]
            assert estimate.low_us >= (tensor_bytes(conv) - (130 << 20)) / spec.bytes_per_us


def test_the_measured_gpus_own_specifications_change_no_time():
    scaled = times_on(registry.find_spec("H100"))
    for conv in CONVS[:6]:
        for row in seer.predict(conv, "H100", level="engine", top=3):
            estimate = scaled[as_cudnn_runs_it(conv), row.candidate]
            assert estimate.time_us == pytest.approx(row.time_us, rel=1e-3, abs=0.01)


def test_every_gpu_answers_to_its_names_and_to_no_others():
    specs = shipped_specs()
    assert len({name_key(spec.gpu) for spec in specs}) == len(specs) == 41
    assert all(registry.find_spec(x.device_name) == registry.find_spec(x.gpu) == x for x in specs)
    assert all(registry.find_spec(display_name(spec.gpu)) == spec for spec in specs)
    for short, word in ("RTX 6000 Ada", "Ada"), ("B300", "SXM6"), ("rtx-pro-6000-max-q", "Max-Q"):
        assert word in registry.find_spec(short).gpu


@pytest.mark.parametrize(
    ("gpu", "dtype", "tflops"),
    [
        ("RTX-4080", "fp16", 97.4),
        ("RTX-3080", "tf32", 29.75),
        ("RTX-PRO-6000-Server", "bf16", 480),
        ("H800", "fp32", 67),
        ("P100", "fp16", 9.3),
    ],
)
def test_an_unknown_rate_is_that_of_similar_gpus(gpu, dtype, tflops):
    assert registry.find_spec(gpu).flops_per_us()[dtype] == pytest.approx(tflops * 1e6, rel=0.02)


def test_the_gpus_are_in_a_sensible_order():
    gpus = ("B200", "H100", "H100-PCIe", "A100", "RTX-3090", "T4")
    large = dataclasses.replace(CONV, n=256, c=256, k=256)
    times = [seer.predict(large, gpu, level="engine")[0].time_us for gpu in gpus]
    assert times == sorted(times)
    assert times[2] < 2 * times[1] < 2 * 2.5 * times[0]


@pytest.mark.parametrize(
    ("gpu", "engines"),
    [("A100", {"eng22", "eng45"}), ("B200", {"eng73"}), ("H100-NVL", {HOPPER_ONLY})],
)
def test_a_gpu_gets_its_own_architectures_engines(gpu, engines):
    rows = seer.predict(CONV, gpu, level="engine", top=3)
    assert {engine_of(row.candidate) for row in rows} <= engines
    assert {(row.gpu, row.basis, row.extrapolated) for row in rows} == {(gpu, "spec", True)}
    assert seer.predict(CONV, gpu, candidate=rows[1].candidate)[0].time_us == rows[1].time_us


@pytest.mark.parametrize("pass_", ["fwd", "dgrad", "wgrad"])
def test_a_depthwise_layer_gets_the_engine_that_a_survey_hides(pass_):
    sizes = {"n": 64, "c": 384, "k": 384, "groups": 384, "h": 28, "w": 28, "r": 7, "s": 7, "pad": 3}
    conv = dataclasses.replace(CONV, **sizes, pass_=pass_)
    measured = seer.predict(conv, "H100", level="engine")[0]
    for gpu, slowdown in ("B200", 1.3), ("A100", 3), ("RTX-4090", 3):
        first = seer.predict(conv, gpu, level="engine")[0]
        assert first.time_us < slowdown * measured.time_us
        assert measured.candidate in [x.candidate for x in seer.predict(conv, gpu, level="engine")]
        assert seer.predict(conv, gpu, candidate=first.candidate)[0].time_us == first.time_us


def test_the_version_of_cudnn_chooses_the_lists():
    def origin(version):
        row = seer.predict(CONV, "L4", level="engine", cudnn=version)[0]
        return row.cudnn_version, row.basis

    assert origin(None) == ("9.19.0", "spec")
    assert origin("9.24") == ("9.24.0", "spec")
    assert origin("9.30") == ("9.24.0", "proposed")


def test_an_engine_that_the_architecture_lacks_has_no_time():
    fastest = seer.predict(CONV, "H100", level="engine")[0].candidate
    assert engine_of(fastest) == HOPPER_ONLY
    assert seer.predict(CONV, "A100", candidate=fastest)[0].time_us is None


def test_constraints_apply_to_listed_engines():
    nchw = dataclasses.replace(CONV, layout="nchw", pass_="wgrad")
    free = seer.predict(nchw, "A100", level="engine")
    assert free[0].workspace_bytes > tensor_bytes(nchw) / 2
    limited = seer.predict(nchw, "A100", level="engine", workspace=1 << 20, deterministic=True)
    assert all(row.deterministic and row.max_workspace_bytes <= 1 << 20 for row in limited)
    assert free[0].candidate not in [row.candidate for row in limited]


def test_another_architecture_is_proposed_engines_that_it_has():
    model = nearest_model(Target("RTX-4070", (8, 9), "9.24.0"))
    (ranking,) = rank_problems(model, Constraints("engine"), [CONV], [()])
    rows, lists = ranking.of_all(), nearest_lists((8, 9), "9.24.0")
    assert {row.basis for row in rows} == {"proposed"}
    assert lists.has_engine("fwd", rows[0].candidate)
    assert HOPPER_ONLY not in {engine_of(row.candidate) for row in rows}


def test_lists_are_learnt_from_a_survey(cli, tmp_path):
    def answer(conv):
        first = "eng1_k2=3" if conv.dtype == "fp32" else "eng2_k2=5"
        return HeuristicResult(conv, {}, [first, "eng0"], None, [tensor_bytes(conv), 0])

    convs = [sample.conv for sample in generate("networks", 200, 1)]
    provenance = {
        **dict.fromkeys(("gpu", "device_name"), "compute capability 8.6"),
        **{"capability": [8, 6], "cudnn_version": "9.3.0", "sm_count": 82},
        **{"l2_bytes": 1, "memory_bytes": 1, "seer_version": "1"},
        "notes": {f"{p} eng{i}": [] for p in ("fwd", "dgrad", "wgrad") for i in range(3)},
    }
    write_heuristic_results(tmp_path / "survey", list(map(answer, convs)), provenance)
    done = cli("survey", "--learn", tmp_path / "survey", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    lists = load_lists(tmp_path / "engines-8.6-cudnn-9.3.0.npz")
    unseen = [CONV, dataclasses.replace(CONV, dtype="fp32")]
    for conv, listed in zip(unseen, lists.predict(feature_matrix(unseen, UNIT_RATES)), strict=True):
        assert [engine.name for engine in listed] == answer(conv).listed
        assert 1 <= listed[0].workspace_bytes / tensor_bytes(conv) < 1.2
        assert listed[1].max_workspace_bytes == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ("--learn", ROOT / "data/h200-cudnn-9.14/survey"),
            "not from `seer survey --architecture`",
        ),
        (("--architecture", "8.0"), "either --problems or --learn"),
        (("--architecture", "8.0", "--problems", "-", "--budget", "1m"), "on a GPU"),
    ],
)
def test_a_wrong_survey_is_refused(cli, tmp_path, arguments, words):
    assert_refused(cli("survey", *arguments, "--out", tmp_path / "out"), words)


@pytest.mark.gpu
def test_a_survey_without_the_gpu_finds_what_the_shipped_lists_name(cli, tmp_path):
    """This needs cuDNN's and cuBLAS's wheels, but no GPU."""
    cli("generate", "networks", "--count", 300, "--out", tmp_path / "problems.csv")
    arguments = "--problems", tmp_path / "problems.csv", "--processes", 1
    assert not cli(
        "survey", *arguments, "--architecture", "8.0", "--out", tmp_path / "a"
    ).returncode
    assert not cli("survey", "--learn", tmp_path / "a", "--out", tmp_path / "lists").returncode
    (lists,) = map(load_lists, (tmp_path / "lists").iterdir())
    pick = seer.predict(CONV, "A100", level="engine", cudnn=lists.cudnn_version)[0].candidate
    assert lists.has_engine("fwd", pick)
    cudnn.preload_dependencies()
    device = deviceless.describe_device(deviceless.ARCHITECTURES[8, 0])
    listed = deviceless.DevicelessGraph(CONV, device).heuristic_configs()
    assert pick in [str(config.engine) for config in listed]


def test_an_explanation_names_no_kernel_of_the_measured_gpu(cli):
    problem = ("--input", "32x64x56x56", "--filter", "128x3x3", "--dtype", "fp16")
    done = cli("predict", "--gpu", "A100", *problem, "--level", "engine", "--top", 2, "--explain")
    assert done.stdout.count("its kernel is unknown") == 2
    assert "blocks" not in done.stdout


@pytest.mark.parametrize("gpu", ["A100", "V100", "P100"])
def test_a_short_name_finds_a_calibration_under_the_drivers_name(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("SEER_MODELS", str(tmp_path / "own"))
    spec = registry.find_spec(gpu)
    metadata, arrays = from_spec(reference(), spec._replace(gpu=short_name(spec.device_name)))
    save_model(tmp_path / "model", metadata | {"basis": "calibrated"}, arrays)
    user_models.add_model(tmp_path / "model", metadata)
    assert seer.predict(CONV, gpu)[0].basis == "calibrated"
    assert seer.predict(CONV, gpu, model=tmp_path / "model")[0].basis == "calibrated"
    assert {seer.predict(CONV, x)[0].basis for x in ("A100-PCIE-40GB", "V100-SXM2-32GB")} == {
        "spec"
    }
    assert len(registry.forget(gpu)) == 1


@pytest.mark.parametrize(
    ("name", "meant"),
    [("4090", "RTX-4090"), ("A6000", "RTX-A6000"), ("A100 80GB", "A100 or A100-SXM4-40GB or")],
)
def test_an_unknown_name_is_answered_with_similar_ones(name, meant):
    with pytest.raises(seer.InputError, match=f"did you mean {meant}"):
        seer.predict(CONV, name)


def test_a_pcie_card_that_is_called_a100_keeps_its_own_specifications():
    spec = registry.find_spec("A100-PCIE-40GB")
    model = Model(*from_spec(reference(), spec._replace(gpu="A100")))
    assert StepPredictor(None, model).spec == spec


def test_a_list_is_not_cut_down_to_the_fallback():
    conv = seer.Conv(
        n=2, c=80, h=1, w=823, k=80, r=1, s=64, stride=(1, 64), dtype="fp32", pass_="wgrad"
    )
    names = [row.candidate for row in seer.predict(conv, "B200", level="engine", cudnn="9.24")]
    assert engine_of(names[0]) != "eng0" and "eng0" in names


@pytest.mark.parametrize("gpu", ["A100", "V100"])
def test_a_layer_that_no_algorithm_takes_gets_the_fastest_engines_time(cli, gpu):
    problem = "--input", "256x64x384x384", "--filter", "64x3x3", "--pad", 1, "--dtype", "fp16"
    done = cli("predict", "--gpu", gpu, *problem)
    conv = seer.Conv(n=256, c=64, h=384, w=384, k=64, r=3, s=3, pad=1, dtype="fp16")
    measured_us = seer.predict(conv, "H100", level="engine")[0].time_us
    assert 1 < float(re.search(r"It takes about (\d+) us", done.stdout)[1]) / measured_us < 8
    assert "only engines take" in done.stderr and "cannot hold" not in done.stderr


def test_a_list_without_a_fast_engine_says_so(cli):
    problem = "--input", "32x640x8x8", "--filter", "640x3x3", "--pad", 1, "--dtype", "fp16"
    options = "--layout", "nhwc", "--pass", "dgrad", "--level", "engine", "--cudnn", "9.24"
    for gpu, is_missing in ("B300", True), ("B200", False):
        assert (
            "not listed" in cli("predict", "--gpu", gpu, *problem, *options).stdout
        ) == is_missing


def test_too_large_a_layer_and_an_assumed_rate_are_warned_of(cli):
    problem = "--input", "2048x64x256x256", "--filter", "64x3x3", "--pad", 1, "--dtype", "fp16"
    warnings = cli("predict", "--gpu", "RTX-4080", *problem, "--level", "engine").stderr
    assert "32 GiB, which the RTX-4080 cannot hold" in warnings.replace("32.0", "32")
    assert "no known rate for" in warnings
    assert not cli("predict", "--gpu", "H100", *problem, "--level", "engine").stderr


@pytest.mark.parametrize("version", ["9.19", "9.20", "9.24"])
def test_an_engine_that_most_similar_layers_have_is_listed(version):
    conv = seer.Conv(n=20, c=2048, h=24, w=40, k=256, r=1, s=1, dtype="fp16", pass_="dgrad")
    first = seer.predict(conv, "B200", level="engine", cudnn=version)[0]
    assert first.time_us < 2 * seer.predict(conv, "H100", level="engine")[0].time_us
