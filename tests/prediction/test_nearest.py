"""Engines for a cuDNN or a local GPU that has no model, which the nearest model proposes."""

import dataclasses
import json
import subprocess
import sys

import pytest

import seer
from seer.prediction import registry, user_models
from seer.prediction.model import Target
from seer.prediction.nearest import nearest_folder
from tests.conftest import assert_refused, fake_machine, run_seer
from tests.prediction.test_predict import CONV, ONE

ENGINES = (*ONE, "--level", "engine", "--top", 3)
LOCAL = ("predict", *ENGINES[3:])


def origin(row):
    return row["gpu"], row["cudnn_version"], row["basis"], row["proposed_for"]


@pytest.fixture
def register(monkeypatch, tmp_path):
    """Return a function that registers the mere metadata of a model."""
    monkeypatch.setenv("SEER_MODELS", str(tmp_path / "entries"))

    def register(gpu, capability, version, levels=("algo", "engine")):
        folder = tmp_path / f"{gpu} {version}"
        folder.mkdir()
        metadata = {"format": 2, "gpu": gpu, "device_name": gpu, "cudnn_version": version}
        metadata |= {"capability": capability, "kernels": {"intervals": levels}}
        (folder / "model.json").write_text(json.dumps(metadata))
        user_models.add_model(folder, metadata)

    return register


@pytest.mark.parametrize(
    ("target", "folder"),
    [
        (("NVIDIA H200", (9, 0), "9.24.0"), "h200"),
        (("H100", (9, 0), "9.21.0"), "h100"),
        (("H100", (9, 0), "9.23.0"), "H100 9.24.0"),
        (("H100 PCIe", (9, 0), "9.26.0"), "H100 9.24.0"),
        (("H200 NVL", (9, 0), "9.19.0"), "h200"),
        (("A10", (8, 6), "9.19.0"), "L4 9.10.2"),
        (("A30", (8, 0), "9.10.2"), "A100 9.26.0"),
        (("T4", (7, 5), "9.19.0"), "A100 9.26.0"),
        (("RTX 5090", (12, 0), "9.19.0"), "h100"),
    ],
)
def test_the_gpu_comes_before_the_architecture_and_that_before_cudnn(register, target, folder):
    register("H100", (9, 0), "9.24.0")
    register("A100", (8, 0), "9.26.0")
    register("L4", (8, 9), "9.10.2")
    register("T4", (7, 5), "9.19.0", levels=["algo"])
    assert nearest_folder(Target(*target)).name == folder


def test_a_damaged_model_is_named(register):
    register("L4", None, "9.19.0")
    with pytest.raises(seer.InputError, match=r"L4 9\.19\.0 is damaged"):
        nearest_folder(Target("T4", (7, 5), "9.19.0"))


@pytest.mark.parametrize("version", ["9.24", "9.24.0", "9.24.0.43", "92400", 92400])
def test_another_cudnn_gets_proposals_that_say_what_they_rest_on(cli, version):
    done = cli(*ENGINES, "--cudnn", version, "--format", "json")
    rows = json.loads(done.stdout)
    assert set(map(origin, rows)) == {("H100", "9.19.0", "proposed", "H100 with cuDNN 9.24.0")}
    predictions = seer.predict(CONV, "H100", level="engine", top=3, cudnn=version)
    for row, prediction in zip(rows, predictions, strict=True):
        assert dataclasses.asdict(prediction).items() <= row.items()
    assert not done.stderr


def test_the_table_says_so_too(cli):
    text = " ".join(cli(*ENGINES, "--cudnn", "9.24").stdout.split())
    assert "Proposed for the H100 with cuDNN 9.24.0" in text
    assert "those of the H100 with cuDNN 9.19.0, so time" in text


def test_the_models_own_cudnn_changes_nothing(cli):
    assert cli(*ENGINES, "--cudnn", "9.19").stdout == cli(*ENGINES).stdout


def test_a_folder_proposes_too():
    folder = registry.find_model("H200")
    (row,) = seer.predict(CONV, model=folder, level="engine", top=1, cudnn="9.20")
    assert row.proposed_for == "H200 with cuDNN 9.20.0"


def test_algorithms_keep_their_model_with_a_warning(cli):
    done = cli(*ONE, "--cudnn", "9.24")
    assert "no model for cuDNN 9.24.0" in done.stderr
    assert "Predicted for the H100 with cuDNN 9.19.0" in done.stdout
    assert "Best engine" not in done.stdout


@pytest.mark.parametrize("version", ["8.9.7", "10.0", "9", "8907", "9.x", "9.240", "", "latest"])
def test_what_is_not_cudnn_9_is_refused(cli, version):
    assert_refused(cli(*ENGINES, "--cudnn", version), "a version of cuDNN 9")


@pytest.mark.parametrize("version", [9.20, True, (9, 24)])
def test_the_library_refuses_what_is_no_version(version):
    with pytest.raises(seer.InputError, match="cudnn"):
        seer.predict(CONV, "H100", level="engine", cudnn=version)


def test_a_gpu_whose_architecture_was_never_surveyed_has_no_engines():
    with pytest.raises(seer.InputError, match="no engine was measured on the V100"):
        seer.predict(CONV, "V100", level="engine", cudnn="9.24")


def test_the_errata_of_the_version_asked_for_apply():
    volume = dataclasses.replace(CONV, n=2, d=8, t=3, pad=1, stride=1, dilation=1, output_pad=0)
    volume = dataclasses.replace(volume, dtype="fp16")
    assert seer.predict(volume, "H100", level="engine", cudnn="9.24")
    assert not seer.predict(volume, "H100", level="engine", cudnn="9.10.2")
    for version, is_blocked in {"9.23.1": True, "9.24": False}.items():
        (row,) = seer.predict(CONV, "H100", candidate="eng5", cudnn=version)
        assert (row.reason == "PyTorch blocks it") == is_blocked


def test_a_wrong_result_holds_for_a_version_without_a_model():
    conv = dataclasses.replace(CONV, pass_="wgrad")
    (row,) = seer.predict(conv, "H100", candidate="eng70_k2=1", cudnn="9.24")
    assert "computed wrongly" in row.reason


@pytest.mark.parametrize(
    ("order", "target", "dtype"),
    [
        ({"name": "NVIDIA H100 80GB HBM3", "cudnn": 92400}, "H100 with cuDNN 9.24.0", "tf32"),
        ({"name": "Tesla Z7", "major": 7, "minor": 5}, "Z7 with cuDNN 9.19.0", "fp32"),
        ({"name": "NVIDIA Z9", "major": 13}, "Z9 with cuDNN 9.19.0", "tf32"),
    ],
)
def test_this_machine_gets_proposals(order, target, dtype):
    done = run_seer(*LOCAL, "--format", "json", env=fake_machine(**order))
    row = json.loads(done.stdout)[0]
    assert (*origin(row), row["dtype"]) == ("H100", "9.19.0", "proposed", target, dtype)
    assert done.stderr.count("proposals to be timed") == 1


def test_this_machines_gpu_gets_its_own_estimates_if_it_has_specifications():
    env = fake_machine(name="Tesla T4", major=7, minor=5)
    row = json.loads(run_seer(*LOCAL, "--format", "json", env=env).stdout)[0]
    assert origin(row) == ("T4", "9.19.0", "spec", None)


def test_proposing_imports_nothing_heavy():
    code = (
        "import sys; from seer.cli import main; main(sys.argv[1:])\n"
        "print({'pandas', 'jax', 'torch'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, *map(str, ENGINES), "--cudnn=9.24"]
    assert subprocess.check_output(command, text=True).endswith("seer.torch do.\nset()\n")
