"""The shipped model against the shipped measurements."""

import functools

import numpy as np
import pytest

from seer.network.operators import tables as operator_tables
from seer.network.operators.features import feature_matrix as operator_features
from seer.network.operators.fit_times import usable_rows
from seer.network.operators.times import floors_us
from seer.prediction.features import feature_matrix
from seer.prediction.geometry import launch_geometry
from seer.prediction.model import load_model
from seer.prediction.registry import find_model, read_metadata
from seer.prediction.roofline import uses_transform
from seer.training.catalog import dtypes_seen
from seer.training.dataset import load_dataset, load_kernels
from seer.training.evaluate import WORKSPACE_LIMITS, evaluate
from seer.training.launches import with_launches, with_variant_indices, with_variants
from tests.conftest import ROOT


@pytest.fixture(scope="module")
def dataset():
    return load_dataset([ROOT / "data/h100"])


def test_it_is_small_and_was_trained_on_all_of_the_data(dataset):
    folder, rows = find_model("H100"), dataset.rows
    assert sum(path.stat().st_size for path in folder.iterdir()) < 4 << 20
    learned = rows[rows["timed"] & (rows["split"] == "train")]
    assert read_metadata(folder)["trained_on"]["measurements"] == len(learned)


def test_the_data_and_its_test_split_have_the_promised_size(dataset):
    problems = dataset.rows.drop_duplicates("problem")
    assert len(problems) >= 20_000
    held_out = problems[problems["split"] == "test"]["ndim"].value_counts()
    assert held_out[2] >= 3000
    assert min(held_out[1], held_out[3]) >= 600


def test_the_h200s_model_errs_less_than_the_h100s_does_there():
    dataset, folder = load_dataset([ROOT / "data/h200"]), find_model("H200")
    rows = dataset.rows
    assert sum(path.stat().st_size for path in folder.iterdir()) < 4 << 20
    learned = rows[rows["timed"] & (rows["split"] == "train")]
    assert read_metadata(folder)["trained_on"]["measurements"] == len(learned)
    held_out = dataset._replace(rows=rows[rows["problem_id"] < "2"])
    seers, cudnn = evaluate(load_model(folder), held_out, "test", "engine")[:2]
    unchanged = evaluate(load_model(find_model("H100")), held_out, "test", "engine")[0]
    assert seers["error"] < min(0.061, 0.9 * unchanged["error"])
    assert seers["wrong"] < cudnn["wrong"] / 2
    assert 0.85 <= seers["in_interval"] <= 0.95


@pytest.mark.parametrize("folder", ["h100", "h100-paper", "h200", "h200-cudnn-9.14"])
def test_no_measurement_lies_under_the_roofline(dataset, folder):
    measured = dataset if folder == "h100" else load_dataset([ROOT / "data" / folder])
    roofline = load_model(find_model(folder[:4])).roofline
    rows = measured.rows[measured.rows["time_us"].notna()]
    floors = np.array([[roofline.floor_us(conv, way) for way in (0, 1)] for conv in measured.convs])
    transform = list(map(functools.cache(uses_transform), rows["cudnn_pass"], rows["candidate"]))
    shares = floors[rows["problem"], np.array(transform, int)] / rows["time_us"].to_numpy(float)
    assert 0.5 < shares.max() < 1


def test_no_measured_operator_lies_under_the_roofline():
    rows = usable_rows(operator_tables.read(ROOT / "data/h100/operators"))
    rows = rows[[not op.conv for op in rows["device_op"]]]
    floors = floors_us(
        operator_features(list(rows["device_op"])), load_model(find_model("H100")).roofline
    )
    assert 0.5 < (floors / rows["time_us"]).max() < 1


def test_it_records_the_dtypes_that_each_engine_ran(dataset):
    rows, recorded = dataset.rows, read_metadata(find_model("H100"))["kernels"]["dtypes"]
    rows = rows[rows["timed"] & (rows["split"] != "test") & (rows["level"] == "engine")]
    ran = dtypes_seen(with_variants(rows))
    assert all(set(ran[name]) <= set(recorded[name]) for name in ran.keys() & recorded.keys())
    assert (recorded["fwd eng62"], recorded["fwd eng57"]) == (["bf16", "fp16"], ["fp16"])


def scores_of(dataset, level):
    report = evaluate(load_model(find_model("H100")), dataset, "test", level)
    return {(row["group"], row["method"]): row for row in report}


def test_its_algorithms_beat_cudnns_on_held_out_problems(dataset):
    scores = scores_of(dataset, "algo")
    seers, cudnn = scores["all", "seer"], scores["all", "cudnn"]
    assert seers["wrong"] < min(cudnn["wrong"], 0.03)
    assert seers["slowdown"] < min(cudnn["slowdown"], 1.015)
    assert seers["support_right"] >= 0.99
    assert seers["far_off_unflagged"] < 0.002 and seers["flagged"] < 0.15
    assert all(scores[limit, "seer"]["over_limit"] < 0.006 for limit in WORKSPACE_LIMITS)
    for group in ("1D", "2D", "3D", "fwd", "dgrad", "wgrad"):
        assert 0.87 <= scores[group, "seer"]["in_interval"] <= 0.93


def test_its_engines_beat_cudnns_on_held_out_problems(dataset):
    scores = scores_of(dataset, "engine")
    for group, slowdown, error in (("1D", 1.05, 0.09), ("2D", 1.025, 0.06), ("3D", 1.05, 0.09)):
        assert scores[group, "seer"]["slowdown"] < min(scores[group, "cudnn"]["slowdown"], slowdown)
        assert scores[group, "seer"]["error"] < error
    seers = scores["all", "seer"]
    assert seers["first_measured"] >= 0.99 and seers["first_runs"] >= 0.99
    for limit in WORKSPACE_LIMITS:
        assert scores[limit, "seer"]["over_limit"] < 0.001
        assert scores[limit, "seer"]["slowdown"] < scores[limit, "cudnn"]["slowdown"]
    assert 0.85 <= seers["in_interval"] <= 0.95


def test_its_tiles_give_the_grids_of_held_out_launches(dataset):
    model, rows = load_model(find_model("H100")), dataset.rows
    rows = rows[(rows["split"] == "test") & (rows["level"] == "engine") & rows["timed"]][:20_000]
    kernels = load_kernels([ROOT / "data/h100"])
    kernels = kernels[kernels["problem_id"].isin(rows["problem_id"].unique())]
    rows = with_launches(with_variants(rows), kernels)
    catalog = model.kernel_model.catalog
    rows = with_variant_indices(rows, catalog)
    # Hopper's own kernels are persistent: they launch one wave, however many tiles there are.
    rows = rows[(rows["variant_index"] >= 0) & rows["kernel"].str.startswith("sm80_xmma", na=False)]
    matrix = feature_matrix([dataset.convs[i] for i in rows["problem"]], model.peak_rates)
    geometry = launch_geometry(
        matrix, catalog, rows["variant_index"].to_numpy(), rows["split_k"].to_numpy(float)
    )
    assert len(rows) > 1000
    assert (geometry.blocks == rows["blocks"] * rows["kernel_calls"]).mean() > 0.8
