"""Files of every released format open, and damaged models are refused."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest

from seer import Conv
from seer.measurement.tables.io import read_table
from seer.plans.pick_file import PickFile, PickKey, SavedPick
from seer.prediction.model import save_model
from tests.conftest import ROOT, assert_refused

STORED = ROOT / "tests/fixtures/formats"
"""Files as released versions wrote them. They are never rewritten."""
PROBLEM = ("--input", "32x64x56x56", "--filter", "128x3x3")


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(STORED / "model-2", tmp_path / "model")


def edit(model, change):
    metadata = json.loads((model / "model.json").read_text())
    with np.load(model / metadata["arrays"]) as stored:
        arrays = dict(stored)
    change(metadata, arrays)
    save_model(model, metadata, arrays)


@pytest.mark.parametrize("name", ["model-2", "model-3"])
def test_a_stored_model_gives_the_predictions_that_it_gave(cli, name):
    expected = [json.loads(line) for line in (STORED / f"{name}.jsonl").read_text().splitlines()]
    arguments = ("--model", STORED / name, "--problems", STORED / "problems-2.csv")
    rows = json.loads(cli("predict", *arguments, "--format", "json").stdout)
    found = {(row["n"], row["candidate"]): row for row in rows}
    # Model 3's predictions name no problem, and are in the order of model 2's.
    batches = (STORED / f"{name.replace('3', '2')}.jsonl").read_text().splitlines()
    for known, line in zip(expected, batches, strict=True):
        key = json.loads(line)["n"], known.pop("candidate")
        if key == (128, "ALGO_1"):  # It computed this very problem wrongly on an H100.
            assert key not in found
            continue
        row = found.pop(key)
        if key == (9000, "IMPLICIT_PRECOMP_GEMM"):
            # The stored prediction went through engines that never ran fp32.
            del known["time_us"], known["low_us"], known["high_us"]
        elif known.get("low_us"):  # The roofline may have raised it.
            assert known.pop("low_us") * 0.999 <= row["low_us"] <= row["time_us"]
        assert known.pop("extrapolated", False) <= row["extrapolated"]
        assert {name: row[name] for name in known} == pytest.approx(known, rel=1e-3)
    assert not found


def test_entries_of_format_1_name_their_model_and_their_gpu(cli, monkeypatch):
    monkeypatch.chdir(STORED)
    monkeypatch.setenv("SEER_MODELS", str(STORED / "entries-1"))
    for gpu, basis in ("H200", "calibrated"), ("RTX A5000", "spec"):
        first = json.loads(cli("predict", "--gpu", gpu, *PROBLEM, "--format=json").stdout)[0]
        assert (first["basis"], first["cudnn_version"] == "unknown") == (basis, gpu == "H200")


@pytest.mark.parametrize(
    "change",
    [
        lambda metadata, _: metadata["transfer"].pop("scale"),
        lambda metadata, _: metadata.update(transfer=[]),
        lambda metadata, _: metadata["transfer"]["scale"].update(memory=-1),
        lambda metadata, _: metadata["transfer"]["scale"]["compute"].pop("fp16"),
        lambda metadata, _: metadata["transfer"].update(interval=[1, 0]),
        lambda _, arrays: arrays.pop("transfer_number"),
    ],
)
def test_a_damaged_transfer_is_refused(cli, tmp_path, change):
    edit(model := shutil.copytree(STORED / "model-3", tmp_path / "model"), change)
    assert_refused(cli("predict", "--model", model, *PROBLEM), "damaged")


def test_a_pick_file_of_format_1_opens_whole():
    file = PickFile(STORED / "picks-1.jsonl")
    layer = partial(Conv, n=96, c=432, h=14, w=14, k=432, r=3, s=3, pad=1, groups=18)
    expected = {
        "fwd": SavedPick("eng45_k2=4_k5=3_k14=3", 133.2, 244.6, 111.5, 14450816, False),
        "wgrad": SavedPick("eng49_k0=22_k2=7_k5=3_k14=5", 191.7, 232.7, 30.5, 18101376, False),
        "dgrad": None,
    }
    for pass_, pick in expected.items():
        conv = layer(dtype="fp16", layout="nhwc", pass_=pass_)
        assert file.get(PickKey("H100", "9.19.0", conv, False, None)) == pick


def test_a_pick_file_of_format_2_opens_whole():
    file, sizes = PickFile(STORED / "picks-2.jsonl"), {"h": 14, "w": 14, "r": 3, "s": 3, "pad": 1}
    conv = Conv(n=8, c=32, k=32, groups=8, dtype="fp16", layout="nhwc", **sizes)
    key = partial(PickKey, "H100", "9.19.0", conv, False, None)
    assert [file.get(key(rewrites=True, bias=bias)) for bias in (False, True)] == [
        SavedPick("merge_groups=4+eng62_k2=5", 1, 4, 2, 9216, False),
        SavedPick("fused_bias+eng41_k2=5", 2, 5, 3, 0, False),
    ]
    assert file.get(key()) is None


def test_a_table_of_format_1_opens_whole(cli, tmp_path):
    assert cli("tables", STORED / "tables-1", "--out", tmp_path, "--csv").returncode == 0
    for name in ("measurements", "kernels", "counters"):
        expected = pd.read_csv(STORED / f"tables-1/{name}.csv")
        assert len(expected)
        assert pd.read_csv(tmp_path / f"{name}.csv")[expected.columns].equals(expected)


def test_a_table_of_heuristic_results_opens_whole():
    frame = read_table(STORED / "answers-1/answers.parquet", "answers").frame
    expected = pd.read_csv(STORED / "answers-1/answers.csv", dtype=frame.dtypes.to_dict())
    assert len(expected)
    assert frame[expected.columns].equals(expected)


def test_a_newer_format_asks_for_an_upgrade(cli, model):
    edit(model, lambda metadata, _: metadata.update(format=99))
    assert_refused(cli("predict", "--model", model, *PROBLEM), "format 99", "upgrade seer")


def test_format_1_is_refused_with_the_way_out(cli, model):
    edit(model, lambda metadata, _: metadata.update(format=1))
    assert_refused(
        cli("predict", "--model", model, *PROBLEM), "model.json", "format 1", "seer train"
    )


DAMAGES = {
    "no algorithms": lambda metadata, _: metadata["algorithms"].pop("heads"),
    "an algorithm too few": lambda metadata, _: metadata["algorithms"]["heads"].pop(),
    "unknown feature": lambda metadata, _: metadata["features"].insert(0, "colour"),
    "no peak": lambda metadata, _: metadata["machine"].update(bytes_per_us=0),
    "far ensemble": lambda metadata, _: metadata["algorithms"]["heads"][0].update(workspace=10**6),
    "short trees": lambda _, arrays: arrays.update(number=arrays["number"][:-1]),
    "no leaves": lambda _, arrays: arrays["feature"].fill(0),
    "huge leaves": lambda _, arrays: arrays["number"].fill(1e30),
    "pickle": lambda _, arrays: arrays.update(number=arrays["number"].astype(object)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_content_is_refused(cli, model, damage):
    edit(model, DAMAGES[damage])
    assert_refused(cli("predict", "--model", model, *PROBLEM), "damaged")


def first_variant(**changes):
    return lambda metadata, _: metadata["kernels"]["variants"][0].update(changes)


def cut(name):
    return lambda _, arrays: arrays.update({name: arrays[name][..., :-1]})


KERNEL_DAMAGES = {
    "no kernels": lambda metadata, _: metadata.pop("kernels"),
    "a variant too few": lambda metadata, _: metadata["kernels"]["variants"].pop(),
    "empty tile": first_variant(tile=[0, 0, 0, 0]),
    "no slots": first_variant(slots=None),
    "far variant": lambda metadata, _: metadata["kernels"]["routes"][0].append(10**6),
    "an algorithm's variants missing": lambda metadata, _: metadata["kernels"]["routes"].pop(),
    "no intervals": lambda metadata, _: metadata["kernels"]["intervals"].pop("algo"),
    "crossed interval": lambda metadata, _: metadata["kernels"]["intervals"].update(engine=[2, -2]),
    "negative spread": lambda metadata, _: metadata["kernels"].update(spreads={"split_k": -1}),
    "no layer": lambda _, arrays: arrays.pop("timer_pair0_down"),
    "no first block": lambda _, arrays: arrays.pop("timer_pair0_up"),
    "narrow classifier": cut("chooser_output"),
    "narrow latency net": cut("timer_geometry"),
    "NaN": lambda _, arrays: arrays["chooser_input"].fill(np.nan),
    "huge weights": lambda _, arrays: arrays["timer_output"].fill(6e4),
}


@pytest.mark.parametrize("damage", KERNEL_DAMAGES)
def test_a_damaged_kernel_model_is_refused(cli, model, damage):
    edit(model, KERNEL_DAMAGES[damage])
    assert_refused(cli("predict", "--model", model, *PROBLEM, "--level", "engine"), "damaged")


@pytest.mark.parametrize("pattern", ["model.json", "*.npz"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "flipped"])
def test_a_damaged_file_is_refused(cli, model, pattern, damage):
    (path,) = model.glob(pattern)
    data, half = path.read_bytes(), path.stat().st_size // 2
    flipped = data[:half] + bytes([data[half] ^ 0xFF]) + data[half + 1 :]
    path.unlink()
    if damage != "missing":
        path.write_bytes({"empty": b"", "cut": data[:half], "flipped": flipped}[damage])
    assert_refused(cli("predict", "--model", model, *PROBLEM), str(model))


def test_a_model_does_not_answer_for_another_gpu(cli, model):
    assert_refused(cli("predict", "--model", model, "--gpu", "A100", *PROBLEM), "H100", "A100")
