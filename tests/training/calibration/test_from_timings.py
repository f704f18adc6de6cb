"""`seer calibrate --from` on plain tables, cut from the H200's measurements."""

import shutil

import numpy as np
import pytest

import seer
from seer.core.problem import COLUMNS
from seer.measurement.tables.io import write_csv, write_shard
from seer.training.calibration import correction
from tests.conftest import ROOT, assert_refused, fake_machine, run_seer
from tests.training.calibration.conftest import PROBLEM, rows_of

SLOWER = 3
"""The tests' GPU takes so many times as long as the H200, which the fit has to find out."""


@pytest.fixture(autouse=True)
def few_trees(monkeypatch):
    monkeypatch.setattr(correction, "_ROUNDS", 30)


@pytest.fixture(scope="module")
def timed(recorded):
    rows = recorded.frame[(recorded.frame["status"] == "ok") & recorded.frame["flags"].isna()]
    return rows.assign(time_us=rows["time_us"] * SLOWER)


def best(rows):
    return rows.loc[rows.groupby("problem_id")["time_us"].idxmin(), [*COLUMNS, "time_us"]]


def of_level(rows, level):
    return rows.loc[rows["level"] == level, [*COLUMNS, "candidate", "cudnn_rank", "time_us"]]


@pytest.fixture
def calibrate(cli, tmp_path):
    def run(rows, *arguments):
        write_csv(tmp_path / "timings.csv", rows)
        return cli("calibrate", "--from", tmp_path / "timings.csv", *arguments, "--format", "json")

    return run


@pytest.fixture
def score(predict, tmp_path):
    def run(rows, gpu):
        write_csv(tmp_path / "asked.csv", rows.rename(columns={"time_us": "truth"}))
        predictions = predict("--gpu", gpu, "--problems", tmp_path / "asked.csv")
        assert len(predictions) == len(rows)
        timed = [row for row in predictions if row["time_us"]]
        error = np.median([abs(row["time_us"] / float(row["truth"]) - 1) for row in timed])
        inside = np.mean([row["low_us"] <= float(row["truth"]) <= row["high_us"] for row in timed])
        return predictions, error, inside

    return run


def test_without_candidates_it_predicts_the_best_time(cli, calibrate, score, timed):
    report = rows_of(calibrate(best(timed[timed["problem_id"] < "6"]), "--gpu", "Slow 1"))
    errors = {row["method"]: row["error"] for row in report}
    assert errors["calibrated"] < 0.15 < 0.5 < errors["before"]
    predictions, error, inside = score(best(timed[timed["problem_id"] > "c"]), "slow-1")
    assert {(row["candidate"], row["basis"], row["workspace_bytes"]) for row in predictions} == {
        ("best", "calibrated", None)
    }
    assert error < 0.1
    assert 0.8 < inside < 0.99
    assert_refused(cli("predict", "--gpu", "slow 1", *PROBLEM, "--workspace", 0), "workspace")


@pytest.mark.parametrize("level", ["algo", "engine"])
def test_with_candidates_it_ranks_them(calibrate, predict, score, timed, level):
    done = calibrate(of_level(timed[timed["problem_id"] < "4"], level), "--gpu", "Slow 1")
    report = {row["method"]: row for row in rows_of(done)}
    assert 1 <= report["calibrated"]["slowdown"] < report["cudnn"]["slowdown"]
    assert ("taken as cuDNN 9.19.0's" in done.stderr) == (level == "engine")
    assert score(of_level(timed[timed["problem_id"] > "e"], level), "Slow 1")[1] < 0.15
    ranked = predict("--gpu", "Slow 1", *PROBLEM, "--level", level)
    assert [row["rank"] for row in ranked[:2]] == [1, 2]


@pytest.mark.parametrize(("gpu", "version"), [("Slow 1", "9.5.0"), ("A100", "9.19.0")])
def test_engines_of_another_cudnn_or_architecture_give_no_picks(
    cli, calibrate, timed, gpu, version
):
    rows = of_level(timed[timed["problem_id"] < "1"], "engine").assign(cudnn_version=version)
    assert "only each problem's best time" in calibrate(rows, "--gpu", gpu).stderr
    done = cli("predict", "--gpu", gpu, *PROBLEM, "--level", "engine")
    if gpu == "A100":
        assert "from its specifications" in done.stdout
    else:
        assert_refused(done, "no engine")


def test_what_the_table_lacks_is_extrapolated_and_wide(calibrate, predict, timed):
    calibrate(best(timed[(timed["dtype"] == "fp16") & (timed["pass"] == "fwd")]), "--gpu", "S1")
    usual = ("--input", "8x64x28x28", "--filter", "64x3x3", "--dtype")
    (known,), (new,) = (predict("--gpu", "S1", *usual, dtype) for dtype in ("fp16", "fp32"))
    assert (known["extrapolated"], new["extrapolated"]) == (False, True)
    assert known["high_us"] / known["low_us"] < 3 < new["high_us"] / new["low_us"]
    assert new["time_us"] > 2 * predict("--gpu", "H100", *usual, "fp32")[0]["time_us"]


def test_the_test_split_has_no_part_in_it(calibrate, tmp_path, timed):
    rows = best(timed[timed["problem_id"] < "2"])
    held_out = seer.Conv(n=1, c=64, h=56, w=56, k=64, r=3, s=3, pad=1)
    extra = rows[:1].assign(**seer.core.problem.to_row(held_out), time_us=1e6)
    calibrate(rows, "--gpu", "S1", "--out", tmp_path / "a")
    rows.loc[-1] = extra.iloc[0]
    calibrate(rows, "--gpu", "S1", "--out", tmp_path / "b")
    assert (tmp_path / "a/model.json").read_text() == (tmp_path / "b/model.json").read_text()


def test_a_model_is_found_until_it_is_gone(calibrate, predict, tmp_path, timed):
    calibrate(best(timed)[:12], "--gpu", "A100", "--out", tmp_path / "mine")
    assert predict("--gpu", "A100", *PROBLEM)[0]["basis"] == "calibrated"
    arguments = ("predict", *PROBLEM, "--format", "json")
    done = run_seer(*arguments, env=fake_machine(name="NVIDIA A100-SXM4-80GB"))
    assert rows_of(done)[0]["basis"] == "calibrated"
    shutil.rmtree(tmp_path / "mine")
    assert rows_of(run_seer(*arguments, "--gpu", "A100"))[0]["basis"] == "spec"


def test_a_shipped_model_answers_what_the_users_cannot(calibrate, predict, timed, tmp_path):
    def bases():
        asked = ("--gpu", "H100", *PROBLEM, "--level")
        return [predict(*asked, level)[0]["basis"] for level in ("algo", "engine")]

    calibrate(best(timed)[:12], "--gpu", "H100")
    assert bases() == ["measured", "measured"]
    calibrate(of_level(timed, "algo")[:30], "--gpu", "H100")
    assert bases() == ["calibrated", "measured"]
    calibrate(best(timed)[:12], "--gpu", "H100")
    assert bases() == ["calibrated", "measured"]
    (tmp_path / "p.csv").write_text("n,c,w,k,s,candidate\n8,8,99,8,3,0\n9,8,99,8,3,eng0\n")
    named = predict("--gpu", "H100", "--problems", tmp_path / "p.csv")
    assert [row["basis"] for row in named if row["time_us"]] == ["calibrated", "measured"]
    arguments = ("predict", *PROBLEM, "--format", "json")
    done = run_seer(*arguments, env=fake_machine(name="NVIDIA H100 80GB HBM3"))
    assert rows_of(done)[0]["basis"] == "calibrated"


def test_no_other_gpus_name_or_folder_is_taken(calibrate, tmp_path, timed):
    rows, out = best(timed)[:12].assign(gpu="NVIDIA A100 80GB PCIe"), ("--out", tmp_path / "m")
    assert_refused(calibrate(rows, "--gpu", "V100"), "is the NVIDIA A100 80GB PCIe")
    assert calibrate(rows, "--gpu", "A100", *out).returncode == 0
    assert_refused(calibrate(rows, "--gpu", "S1", *out), "holds a model of the A100")
    base = shutil.copytree(ROOT / "tests/fixtures/formats/model-2", tmp_path / "base")
    assert_refused(calibrate(rows, "--base", base, "--out", base), "written over a source")


def test_a_few_of_seers_own_rows_count_as_timings(cli, predict, tmp_path, recorded):
    rows = recorded.frame[recorded.frame["problem_id"] < "08"]
    write_shard(tmp_path / "few", {"measurements": rows}, recorded.provenance)
    done = cli("calibrate", "--from", tmp_path / "few", "--out", tmp_path / "m", "--format", "json")
    assert {row["level"] for row in rows_of(done)} == {"algo", "engine"}
    assert predict("--model", tmp_path / "m", *PROBLEM, "--level", "engine")[0]["gpu"] == "H200"

    turing = {"gpu": "S1", "device_name": "S1", "capability": [7, 5]}
    tables = {"measurements": rows[rows["dtype"].isin(["fp16", "fp32"])]}
    write_shard(tmp_path / "few", tables, [entry | turing for entry in recorded.provenance])
    assert "only each problem's best time" in cli("calibrate", "--from", tmp_path / "few").stderr
    assert predict("--gpu", "S1", *PROBLEM)[0]["dtype"] == "fp32"


@pytest.mark.parametrize(
    ("count", "arguments", "words"),
    [
        (3, ("--gpu", "S1"), "too few timings"),
        (0, ("--gpu", "S1"), "no row with a time"),
        (30, (), "name it with --gpu"),
        (30, ("--gpu", "T4"), "the T4 has no bf16"),
        (30, ("--gpu", "S1", "--budget", "1m"), "measures nothing"),
        (30, ("--gpu", "S1", "--base", "nowhere"), "not a model's folder"),
    ],
)
def test_a_refusal_leaves_no_model(calibrate, user_models_folder, timed, count, arguments, words):
    assert_refused(calibrate(best(timed)[:count], *arguments), words)
    assert not user_models_folder.exists()


def test_predictions_are_refused(cli, tmp_path):
    (tmp_path / "p.csv").write_text(cli("predict", "--gpu=H100", *PROBLEM, "--format=csv").stdout)
    assert_refused(cli("calibrate", "--from", tmp_path / "p.csv"), "holds predictions")
