"""Estimates from specifications, and `seer gpus --add`."""

import pytest

import seer
from seer.prediction import registry
from seer.prediction.lookup import choose_model
from seer.prediction.specs import shipped_specs
from tests.conftest import assert_refused
from tests.training.calibration.conftest import PROBLEM, rows_of

WIDE = seer.Conv(n=64, c=512, h=28, w=28, k=512, r=1, s=1, dtype="fp32")
THIN = seer.Conv(n=128, c=32, h=224, w=224, k=32, r=1, s=1, dtype="fp16", layout="nhwc")
RATES = ("--capability", "8.6", "--memory", "24GiB", "--bandwidth", 600, "--fp32", "31,2")


def fastest(conv, gpu):
    return seer.predict(conv, gpu)[0].time_us


@pytest.mark.parametrize(
    "gpu", ["V100", "Tesla T4", "a100", "A10", "NVIDIA L4", "L40S", "RTX 3090", "GeForce RTX 4090"]
)
def test_an_estimate_is_marked_and_wide(gpu):
    estimated, measured = seer.predict(WIDE, gpu), seer.predict(WIDE, "H100")
    assert {p.candidate for p in estimated} == {p.candidate for p in measured}
    assert {(p.basis, p.extrapolated) for p in estimated} == {("spec", True)}
    floor_us = pytest.approx(choose_model(gpu, None).roofline.floor_us(WIDE, False), abs=0.01)
    assert all(p.low_us < p.time_us / 1.4 or p.low_us == floor_us for p in estimated)
    assert all(p.high_us > 1.4 * p.time_us for p in estimated)


def test_no_estimate_beats_the_gpus_own_rates():
    for spec in shipped_specs()[1::3]:
        assert fastest(WIDE, spec.gpu) > WIDE.flops / spec.flops_per_us()["fp32"]
        assert fastest(THIN, spec.gpu) > 2 * 2 * 128 * 32 * 224**2 / spec.bytes_per_us


def test_arithmetic_and_memory_each_bound_their_own_problems():
    """The L40S has six times the V100's fp32 rate, and the L4 a third of its bandwidth."""
    assert 2 * fastest(WIDE, "L40S") < fastest(WIDE, "V100")
    assert fastest(THIN, "L4") > 2 * fastest(THIN, "V100")


def test_it_points_to_calibrate_and_invents_no_engine(cli):
    done = cli("predict", "--gpu", "A100", *PROBLEM)
    assert "seer calibrate" in done.stderr
    assert "engine" not in done.stdout
    for flags in ("--level", "engine"), ("--explain",):
        assert cli("predict", "--gpu", "V100", *PROBLEM, *flags).returncode == 2
    with pytest.raises(seer.InputError, match="seer calibrate"):
        seer.predict(WIDE, "V100", level="engine")


def test_a_gpu_before_ampere_has_neither_tf32_nor_bf16(cli, predict):
    assert {row["dtype"] for row in predict("--gpu", "T4", *PROBLEM)} == {"fp32"}
    done = cli("predict", "--gpu", "T4", *PROBLEM, "--dtype", "bf16", "--format", "json")
    assert [row["time_us"] for row in rows_of(done)] == [None]
    assert "the T4 has no bf16" in done.stderr


def test_a_users_rates_for_the_reference_change_no_other_gpu(cli):
    before = fastest(WIDE, "P100")
    cli("gpus", "--add", "H100", *RATES)
    rates = "--capability=6.0", "--memory=16GiB", "--bandwidth=732", "--fp32=9.3", "--sms=56"
    cli("gpus", "--add", "X1", *rates)
    assert fastest(WIDE, "X1") == before


@pytest.mark.parametrize(
    ("option", "text", "field", "value"),
    [
        ("--bandwidth", "936.2", "bandwidth_gb_s", 936.2),
        ("--bandwidth", "936,2", "bandwidth_gb_s", 936.2),
        ("--bandwidth", "1,008.4", "bandwidth_gb_s", 1008.4),
        ("--memory", "11.5GiB", "memory_gib", 11.5),
        ("--fp32", "8.141", "fp32_tflops", 8.141),
        ("--tf32", "494.7", "tf32_tflops", 494.7),
        ("--fp16", "1,978.9", "fp16_tflops", 1978.9),
    ],
)
def test_figures_are_taken_as_data_sheets_print_them(cli, option, text, field, value):
    assert cli("gpus", "--add", "X1", *RATES, option, text).returncode == 0
    (spec,) = [spec for spec in registry.specs() if spec.gpu == "X1"]
    assert getattr(spec, field) == value


@pytest.mark.parametrize("name", ["A100", "NVIDIA A100-SXM4-80GB"])
def test_a_correction_keeps_the_gpus_names_and_its_other_figures(cli, name):
    corrected = registry.find_spec("A100")._replace(power_w=275)
    assert cli("gpus", "--add", name, "--power", 275).returncode == 0
    assert registry.find_spec("A100") == registry.find_spec(corrected.device_name) == corrected


@pytest.mark.parametrize("name", ["A100", "X1"])
def test_a_later_correction_keeps_the_users_earlier_figures(cli, name):
    assert cli("gpus", "--add", name, *RATES).returncode == 0
    corrected = registry.find_spec(name)._replace(power_w=275)
    assert cli("gpus", "--add", name, "--power", 275).returncode == 0
    assert registry.find_spec(name) == corrected


@pytest.mark.parametrize(
    ("capability", "words"), [("7.5", "no tensor cores"), ("8.6", "without --tf32 and --fp16")]
)
def test_a_missing_rate_is_warned_of(cli, capability, words):
    assert words in cli("gpus", "--add", "X1", *RATES, "--capability", capability).stderr


def test_a_user_adds_a_gpu_and_forgets_it(cli):
    assert cli("gpus", "--add", "NVIDIA My Card", *RATES, "--sms=72", "--power=150").returncode == 0
    assert fastest(WIDE, "my card") == fastest(WIDE, "A10")
    listed = {row["gpu"]: row["basis"] for row in rows_of(cli("gpus", "--format", "json"))}
    assert (listed["My-Card"], listed["H100"], listed["H200"]) == ("spec", "measured", "calibrated")
    assert cli("gpus", "--forget", "My-Card").returncode == 0
    assert_refused(cli("predict", "--gpu", "my card", *PROBLEM), "seer calibrate", "--add")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--add", "X1"), "needs --capability, --memory"),
        (("--add", "X1", *RATES, "--fp16", "-3"), "fp16_tflops must be"),
        (("--add", "X1", *RATES, "--fp32", "nan"), "fp32_tflops must be"),
        (("--add", "X1", *RATES, "--fp16", "2,250"), "ambiguous"),
        (("--add", "X1", *RATES, "--bandwidth", "3.35"), "looks like TB/s: write 3350"),
        (("--add", "X1", *RATES, "--bandwidth", "fast"), "bandwidth_gb_s must be"),
        (("--add", "X1", *RATES, "--capability", "86"), "such as 8.6"),
        (("--add", "X1", *RATES, "--memory", "24"), "needs a unit"),
        (("--add", "X1", *RATES, "--fp32", "27770"), "takes TFLOPS"),
        (("--add", "X1", *RATES, "--sms", "8192"), "takes the number of SMs"),
        (("--add", "X1", *RATES, "--l2", "6144"), "takes MiB"),
        (("--add", "X1", *RATES, "--power", "0.23"), "looks like kW"),
        (("--add", "X1", *RATES, "--fp16", "0.18"), "under that of fp32"),
        (("--add", "All", *RATES), "as several GPUs"),
        (("--add", "L4"), "needs --capability"),
        (("--add", "../..", *RATES), "a GPU's name"),
        (("--fp32", "3"), "goes with --add"),
        (("--forget", "H100"), "you have no model"),
    ],
)
def test_bad_specifications_are_refused(cli, user_models_folder, arguments, words):
    assert_refused(cli("gpus", *arguments), words)
    assert not user_models_folder.exists()


@pytest.mark.parametrize(
    ("text", "words"), [("{", "damaged"), ("[]", "damaged"), ('{"seer_entry": 2}', "upgrade")]
)
def test_a_damaged_entry_is_named(cli, user_models_folder, text, words):
    user_models_folder.mkdir()
    (user_models_folder / "x.seer.json").write_text(text)
    assert_refused(cli("predict", "--gpu", "A100", *PROBLEM), "x.seer.json", words)
