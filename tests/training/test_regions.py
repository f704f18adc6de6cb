"""Tests of the regions that wrong results bar."""

import pandas as pd
import pytest

from seer import Conv
from seer.core.candidates import level_of
from seer.prediction.features import UNIT_RATES, feature_matrix
from seer.training.dataset import load_dataset
from seer.training.regions import new_wrong_results
from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("groups", "expected"), [(23, ["eng47"]), (22, ["eng9_k2=5", "eng47", "ALGO_1"])]
)
def test_a_known_overrun_does_not_bar_its_engine_on_ordinary_layers(groups, expected):
    channels = {"c": 4 * groups, "k": 4 * groups, "groups": groups}
    conv = Conv(n=2, h=8, w=8, r=3, s=3, **channels, dtype="bf16", pass_="wgrad")
    rows = pd.DataFrame({"candidate": ["eng9_k2=5", "eng47", "ALGO_1"]})
    rows = rows.assign(
        level=rows["candidate"].map(level_of), status="wrong", cudnn_pass="wgrad", problem=0
    )
    wrong = new_wrong_results(rows, feature_matrix([conv], UNIT_RATES))
    assert list(wrong["candidate"]) == expected


def test_all_overruns_that_the_h100_showed_on_narrow_groups_are_known():
    rows, convs, _ = load_dataset([ROOT / "data/h100-groups", ROOT / "data/h100-borrowed"])
    assert (rows["status"] == "wrong").sum() == 42
    assert new_wrong_results(rows, feature_matrix(convs, UNIT_RATES)).empty
