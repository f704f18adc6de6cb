"""`seer calibrate` on a real GPU. With SEER_CUDNN set to another version, it learns that one."""

import json
import os

import pytest

from tests.conftest import run_seer

pytestmark = pytest.mark.gpu

PROBLEM = ("--input", "32x64x56x56", "--filter", "128x3x3", "--level", "engine")


def test_a_short_calibration_gives_a_model_that_is_used_unless_it_is_worse(tmp_path):
    env = {**os.environ, "SEER_MODELS": str(tmp_path / "registry")}
    out = tmp_path / "model"
    done = run_seer("calibrate", "--budget", "50s", "--out", out, "--format", "json", env=env)
    print(done.stderr, done.stdout)
    assert done.returncode == 0
    report = {(row["level"], row["method"]): row for row in json.loads(done.stdout)}
    assert report["engine", "calibrated"]["error"] < 0.3
    assert report["engine", "calibrated"]["slowdown"] < 1.05 * report["engine", "cudnn"]["slowdown"]

    def first_engine(*options):
        predicted = run_seer("predict", *PROBLEM, *options, "--format", "json", env=env)
        assert predicted.stderr == ""
        return json.loads(predicted.stdout)[0]

    first = first_engine("--model", out)
    version = json.loads((out / "model.json").read_text())["cudnn_version"]
    assert (first["basis"], first["cudnn_version"]) == ("calibrated", version)
    # So short a run rarely beats the shipped model of the same GPU and cuDNN.
    is_worse = "scores worse" in done.stderr
    assert is_worse != any((tmp_path / "registry").glob("*.seer.json"))
    assert is_worse != (first_engine() == first)


def test_calibrating_operators_lowers_the_error_of_a_wrong_specification(tmp_path):
    """The GPU is described as a far slower one, and the measured operators have to undo that."""
    from seer.cuda.gpus import find_gpu
    from seer.prediction import registry
    from seer.prediction.from_specs import from_spec
    from seer.prediction.model import read_model, save_model

    env = {**os.environ, "SEER_MODELS": str(tmp_path / "registry")}
    gpu, folder = find_gpu(0), tmp_path / "model"
    rates = "--memory", gpu.memory_bytes, "--bandwidth", 100, "--fp32", 5
    capability = "--capability={}.{}".format(*gpu.capability)
    assert run_seer("gpus", "--add", gpu.name, capability, *rates, env=env).returncode == 0
    metadata, arrays = from_spec(read_model(registry.find_model("H100")), None)
    save_model(folder, metadata | {"gpu": "Slow-1", "device_name": gpu.name}, arrays)
    arguments = "--model", folder, "--format", "json"
    done = run_seer("operators", "calibrate", *arguments, env=env)
    print(done.stderr, done.stdout)
    assert done.returncode == 0
    kinds = [row for row in json.loads(done.stdout) if row["rows"] >= 30]
    assert len(kinds) >= 3
    assert sum(row["error"] for row in kinds) < sum(row["before"] for row in kinds) / 3
    assert run_seer("gpus", "--install", next(folder.glob("*.seer.zip")), env=env).returncode == 0
