"""The rewrites that `seer predict` and `seer advise` offer, with the H100's shipped model."""

import json

import pytest

import seer
import seer.network
from seer import Conv
from seer.core.candidates import parse_rewrite
from seer.prediction.lookup import choose_model
from seer.prediction.ranking import Constraints
from seer.prediction.rewrites import Incumbent, bias_us, estimate_rewrites, host_us
from seer.rewrites.catalog import programs_for
from tests.conftest import assert_refused

PATCHES = Conv(n=64, c=3, h=224, w=224, k=1024, r=32, s=32, stride=32, dtype="bf16")
PLAIN = Conv(n=32, c=256, h=56, w=56, k=256, r=3, s=3, pad=1, dtype="fp16", layout="nhwc")
LONG = Conv(n=32, c=4, h=400, w=400, k=4, r=41, s=41, dtype="tf32")
ARGUMENTS = "--gpu H100 --input 64x3x224x224 --filter 1024x32x32 --stride 32 --dtype bf16".split()  # noqa: SIM905


def ranked(conv, **constraints):
    return seer.predict(conv, "H100", level="rewrite", **constraints)


def found(*incumbent):
    model = choose_model("H100", None, "engine")
    return estimate_rewrites(model, [Incumbent(*incumbent)], Constraints("engine"))[0]


def test_a_rewrite_takes_its_inner_engines_time_and_its_copies():
    best = ranked(PATCHES)[0]
    name = parse_rewrite(best.candidate)
    program = programs_for(PATCHES)[name.program]
    (inner,) = seer.predict(program.inner, "H100", candidate=name.engine)
    copied_us = 2 * 64 * 3 * 224 * 224 * 2 / 2.88e6
    assert (name.rewrite, best.level, best.basis) == ("matmul", "rewrite", "parts")
    assert copied_us < best.time_us - inner.time_us < 10 * copied_us
    assert best.workspace_bytes == program.workspace_bytes + inner.workspace_bytes
    assert best.low_us < best.time_us < best.high_us


def test_the_constraints_hold_for_the_whole_rewrite():
    assert all(item.max_workspace_bytes <= 1 << 25 for item in ranked(PATCHES, workspace=1 << 25))
    assert ranked(PATCHES, workspace=1 << 25) and not ranked(PATCHES, workspace=1 << 20)
    assert ranked(LONG)[0].candidate == "fft"
    assert "fft" not in [item.candidate for item in ranked(LONG, deterministic=True)]


def test_only_what_may_beat_the_incumbent_with_its_host_time_is_kept():
    (best, *_) = found(PATCHES)
    assert best.cost_us == best.estimate.time_us + host_us(best.program) > best.estimate.time_us
    assert found(PATCHES, best.cost_us + 30) and not found(PATCHES, best.estimate.low_us + 25)


def test_a_fused_bias_saves_the_addition():
    added_us = bias_us(PLAIN, choose_model("H100", None, "engine").peak_rates)
    (fused,) = found(PLAIN, 200 + added_us, True, 200)
    assert (fused.estimate.candidate, fused.cost_us) == ("fused_bias", 200)
    assert not found(PLAIN, 200)


def test_the_command_ranks_rewrites_and_mentions_the_best(cli):
    rows = json.loads(cli("predict", *ARGUMENTS, "--level", "rewrite", "--format", "json").stdout)
    assert [row["candidate"] for row in rows] == [item.candidate for item in ranked(PATCHES)]
    for level in ("algo", "engine"):
        assert "Best rewrite: matmul" in cli("predict", *ARGUMENTS, "--level", level).stdout
    plain = ("--gpu", "H100", "--input", "32x64x56x56", "--filter", "64x3x3")
    assert "rewrite" not in cli("predict", *plain).stdout
    done = cli("predict", *plain, "--level", "rewrite", "--format", "json")
    assert json.loads(done.stdout)[0]["reason"] == "no rewrite applies"
    assert_refused(cli("predict", *plain, "--level", "rewrite", "--explain"), "--explain")
    assert_refused(cli("predict", *plain, "--level", "rewrite", "--candidate", "0"), "no candidate")


@pytest.mark.parametrize(("conv", "name"), [(PATCHES, "matmul"), (LONG, "fft"), (PLAIN, None)])
def test_advice_names_the_rewrite_that_predict_ranks_first(conv, name):
    values = [item.value for item in seer.network.advise(conv, "H100") if item.kind == "rewrite"]
    assert values == [item.candidate for item in ranked(conv, top=1)]
    assert [parse_rewrite(value).rewrite for value in values] == [name] * bool(name)


@pytest.mark.parametrize(("n", "advice"), [(7, []), (8, [("samples", 0)])])
def test_advice_splits_from_2_to_the_31_elements_on(n, advice):
    conv = Conv(n=n, c=64, h=2048, w=2048, k=64, r=3, s=3, pad=1, dtype="fp16", layout="nhwc")
    items = seer.network.advise(conv, "H100")
    assert [(item.value, item.saving_us) for item in items if item.kind == "split"] == advice


def test_deterministic_advice_offers_only_what_is_reproducible(cli):
    arguments = ("advise", "--gpu", "H100", "--input", "32x4x400x400", "--filter", "4x41x41")
    assert "(fft)" in cli(*arguments).stdout
    done = cli(*arguments, "--deterministic")
    assert done.returncode == 0 and "(fft)" not in done.stdout
