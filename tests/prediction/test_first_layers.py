"""cuDNN's first-layer engine, on ResNet's stem, which is held out of training."""

from dataclasses import replace

import pytest

import seer
from seer.core.candidates import engine_of
from seer.training.dataset import load_dataset
from tests.conftest import ROOT

STEM = seer.Conv(
    n=96, c=3, h=224, w=224, k=64, r=7, s=7, stride=2, pad=3, dtype="fp16", layout="nhwc"
)


def engines(conv, gpu="H100", **options):
    return seer.predict(conv, gpu, level="engine", **options)


@pytest.mark.parametrize("gpu", ["H100", "H200"])
@pytest.mark.parametrize("pass_", ["fwd", "wgrad"])
def test_the_stem_gets_its_fastest_engine_at_about_its_measured_time(gpu, pass_):
    conv, (rows, convs, _) = replace(STEM, pass_=pass_), load_dataset([ROOT / "data/h100-stems"])
    rows = rows[rows["problem"] == convs.index(conv)]
    best, pick = rows.loc[rows["time_us"].idxmin()], engines(conv, gpu)[0]
    assert (best["split"], engine_of(best["candidate"])) == ("test", "eng63")
    assert pick.candidate == best["candidate"]
    assert pick.time_us == pytest.approx(best["time_us"], rel=0.25)


@pytest.mark.parametrize(
    "change", [{"dtype": "bf16"}, {"k": 96}, {"c": 16}, {"stride": 1}, {"r": 5, "s": 5}]
)
@pytest.mark.parametrize("pass_", ["fwd", "wgrad"])
def test_it_is_not_offered_where_it_does_not_run(pass_, change):
    conv = replace(STEM, pass_=pass_, **change)
    assert "eng63" not in {engine_of(pick.candidate) for pick in engines(conv)}


def test_its_padded_input_counts_against_a_limit():
    padded = 96 * 4 * 224 * 224 * 2
    assert engines(STEM, workspace=padded + 30_000)[0].candidate == "eng63"
    assert "eng63" not in {pick.candidate for pick in engines(STEM, workspace=padded)}


def test_the_forward_workspace_is_known_to_the_byte():
    rows, convs, _ = load_dataset([ROOT / "data/h100-stems"])
    rows = rows[(rows["candidate"] == "eng63") & (rows["pass"] == "fwd")]
    picks = [engines(convs[problem], candidate="eng63")[0] for problem in rows["problem"]]
    assert set(rows["layout"]) == {"nchw", "nhwc"}
    assert [pick.max_workspace_bytes for pick in picks] == rows["workspace_bytes"].tolist()
