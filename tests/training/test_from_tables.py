"""`seer train --base`, which is how the workflow trains."""

import numpy as np
import pytest

from seer.measurement.tables.io import write_shard
from seer.prediction.model import read_model
from seer.prediction.registry import find_model
from seer.training import from_tables
from seer.training.dataset import load_dataset
from tests.conftest import ROOT, assert_refused, read_shard

RECORDED = ROOT / "data/h100/default"


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("tables"), read_shard(RECORDED)
    provenance = load_dataset([RECORDED]).provenance
    write_shard(folder, {"measurements": rows[rows["problem_id"] < "2"]}, provenance)
    return folder


@pytest.mark.parametrize(("base_off", "tuned_off"), [(1, 0), (0, 0), (0, 1)])
def test_the_base_stays_unless_fine_tuning_made_it_better(
    cli, tables, tmp_path, monkeypatch, base_off, tuned_off
):
    shipped = read_model(find_model("H100"))

    def off_by(log_factor, **metadata):
        bias = shipped.arrays["timer_output_bias"].copy()
        bias[..., :6] += log_factor
        arrays = shipped.arrays | {"timer_output_bias": bias}
        return type(shipped)(shipped.metadata | metadata, arrays)

    monkeypatch.setattr(from_tables, "read_checked", lambda _: off_by(base_off))
    monkeypatch.setattr(from_tables, "fine_tune", lambda *_: off_by(tuned_off, tuned=1))
    done = cli("train", tables, "--base", "nearest", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    saved, is_better = read_model(tmp_path), tuned_off < base_off
    assert ("tuned" in saved.metadata) == is_better
    assert ("keeping the base's weights" in done.stderr) != is_better
    assert np.array_equal(saved.arrays["timer_output_bias"], shipped.arrays["timer_output_bias"])


def test_a_base_must_be_a_model_of_convolutions_for_such_tables(cli, tables, tmp_path):
    out = ("--out", tmp_path / "model")
    assert_refused(cli("train", tables, "--base", tmp_path, *out), "not a model's folder")
    sweep = ROOT / "data/h100/kernels/matmul"
    assert_refused(cli("train", sweep, "--base", "nearest", *out), "--base is for")
