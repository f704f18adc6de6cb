"""Calibrating from seer's own measurements: recorded ones, and on the fake GPU."""

import json
import shutil
import subprocess
import sys

import pytest

from seer.measurement.tables.io import write_shard
from seer.prediction import user_models
from seer.prediction.model import load_model, read_model, save_model
from seer.prediction.registry import find_model
from seer.training.calibration import finetune
from seer.training.dataset import load_dataset, load_kernels
from seer.training.launches import with_launches, with_variants
from seer.training.warm_start import BaseModel
from tests.conftest import ROOT, assert_refused, fake_machine, read_shard, run_seer
from tests.training.calibration.conftest import PROBLEM, ROUND, rows_of

SMALL = ROOT / "tests/fixtures/formats/model-2"
WITHOUT_FITTING = """
import sys
from unittest.mock import Mock

learners = "jax", "jax.numpy", "optax", "xgboost", "sklearn.tree", "sklearn.linear_model"
learners += ("sklearn.ensemble",)
sys.modules.update(dict.fromkeys(learners, Mock([])))
from seer.training.calibration import finetune
from seer.training.calibration import on_gpu
from seer.cli import main

def unchanged(base, sources, dataset, progress):
    gpu = dataset.provenance[0]
    names = {key: gpu[key] for key in ("device_name", "cudnn_version", "capability")}
    return type(base)(base.metadata | names | {"basis": "calibrated"}, base.arrays)

finetune.fine_tune, on_gpu.MIN_BUDGET_S = unchanged, 1
on_gpu.PROCESSES = 1
sys.exit(main())
"""


def test_a_small_model_learns_another_gpus_engines(cli, predict, tmp_path, recorded, monkeypatch):
    monkeypatch.setattr(finetune, "MIN_PROBLEMS", 100)
    gpu = {"gpu": "S1", "device_name": "NVIDIA S1", "capability": [10, 0]}
    tables = {name: read_shard(ROUND, name) for name in ("measurements", "kernels")}
    tables = {name: rows[rows["problem_id"] < "4"].copy() for name, rows in tables.items()}
    # Another architecture numbers its engines anew.
    for rows in tables.values():
        rows["candidate"] = rows["candidate"].str.replace("eng", "eng9")
    write_shard(tmp_path / "tables", tables, [entry | gpu for entry in recorded.provenance])
    done = cli("calibrate", "--from", tmp_path / "tables", "--base", SMALL, "--format", "json")
    report = {(row["level"], row["method"]): row for row in rows_of(done)}
    assert ("engine", "before") not in report
    assert report["algo", "calibrated"]["slowdown"] < report["algo", "before"]["slowdown"]
    assert report["engine", "calibrated"]["median_error"] < 0.5
    proposed = predict("--gpu", "S1", *PROBLEM, "--level", "engine")
    assert {(row["candidate"][:4], row["basis"]) for row in proposed} == {("eng9", "calibrated")}


def test_another_cudnn_keeps_the_bases_engines_only_if_its_calls_show_them():
    dataset, base = load_dataset([ROUND]), read_model(find_model("H100"))
    rows = with_launches(with_variants(dataset.rows), load_kernels([ROUND]))
    gpu = dataset.provenance[0] | {"cudnn_version": "9.30.0"}
    shuffled = rows.assign(kernel=rows["kernel"].sample(frac=1, random_state=0).to_numpy())
    assert BaseModel(base, gpu, rows).inherited_variants
    assert not BaseModel(base, gpu).inherited_variants
    assert not BaseModel(base, gpu, shuffled).inherited_variants
    assert not BaseModel(base, gpu | {"capability": [8, 9]}, rows).inherited_variants


def test_on_a_gpu_it_measures_what_the_gpu_has_and_only_once(user_models_folder):
    env = fake_machine(name="Tesla T4", major=7, minor=5)
    command = [sys.executable, "-c", WITHOUT_FITTING, "calibrate", "--base", SMALL, "--budget=3s"]
    command += ["--device", "any"]

    def run():
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        assert "slowdown" in done.stdout
        assert "operators between convolutions" in done.stderr
        return {path: path.stat().st_mtime_ns for path in user_models_folder.rglob("*.parquet")}

    written = run()
    assert run() == written
    (folder,) = user_models_folder.glob("t4-*/measurements/*")
    learnt, checked = (read_shard(next(folder.glob(name))) for name in ("round-1", "check-*"))
    assert set(learnt["dtype"]) <= {"fp16", "fp32"}
    assert ("test" in set(learnt["split"]), set(checked["split"])) == (False, {"test"})
    assert load_model(folder.parent.parent).gpu == "T4"
    assert len(list(folder.parent.parent.glob("t4-cudnn-*.seer.zip"))) == 1


def test_a_model_that_cannot_be_checked_is_not_adopted(user_models_folder):
    command = [sys.executable, "-c", WITHOUT_FITTING, "calibrate", "--base", SMALL, "--budget=1s"]

    def run(**machine):
        env = fake_machine(name="Tesla T4", major=7, minor=5, **machine)
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)

    assert run().returncode == 0
    (check,) = user_models_folder.glob("t4-*/measurements/*/check-*")
    shutil.rmtree(check)
    saved = {path: path.stat().st_mtime_ns for path in user_models_folder.rglob("*.json")}
    done = run(throttle=0x40)
    assert done.returncode and f"no time of {check.name} can be used" in done.stderr
    assert {path: path.stat().st_mtime_ns for path in user_models_folder.rglob("*.json")} == saved
    assert not check.exists()


def test_measuring_needs_the_gpu_that_is_named(cli):
    assert_refused(cli("calibrate"), "no GPU", "--from")
    env = fake_machine(name="NVIDIA L4")
    assert_refused(run_seer("calibrate", "--gpu", "T4", env=env), "is the NVIDIA L4")


@pytest.fixture
def for_another_cudnn(tmp_path):
    metadata, arrays = read_model(SMALL)
    save_model(tmp_path / "newer", metadata := metadata | {"cudnn_version": "9.30.0"}, arrays)
    user_models.add_model(tmp_path / "newer", metadata)


@pytest.mark.parametrize(
    ("installed", "used", "warned"),
    [(91900, "9.19.0", False), (93000, "9.30.0", False), (92500, "9.30.0", True)],
)
def test_engines_are_of_the_installed_cudnn_or_come_with_a_warning(
    for_another_cudnn, installed, used, warned
):
    env = fake_machine(name="NVIDIA H100 80GB HBM3", cudnn=installed)
    done = run_seer("predict", *PROBLEM, "--level", "engine", "--format", "json", env=env)
    assert json.loads(done.stdout)[0]["cudnn_version"] == used
    assert ("do not hold for this machine's 9.25.0" in done.stderr) == warned
    assert bool(done.stderr) == warned


@pytest.mark.parametrize(("installed", "started"), [(91900, False), (92500, True)])
def test_predicting_starts_cuda_only_under_another_cudnn(installed, started):
    env = fake_machine(name="NVIDIA H100 80GB HBM3", cudnn=installed, tell_of_init=True)
    done = run_seer("predict", *PROBLEM, "--gpu", "H100", env=env)
    assert (done.returncode, "cuInit" in done.stderr) == (0, started)
    assert ("Best engine" in done.stdout) != started
