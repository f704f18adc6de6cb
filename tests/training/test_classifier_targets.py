"""Where the classifier learns that an engine does not run, if no survey has tried that engine."""

import pandas as pd
import pytest

from seer.core.problem import Conv
from seer.measurement.tables.schema import WORKSPACES
from seer.prediction.catalog import Catalog, Variant
from seer.training.classifier_targets import (
    UNKNOWN,
    measured_targets,
    surveyed_targets,
    unprobed_variants,
)
from seer.training.dataset import Survey

NAMES = ["eng1_k2=0", "eng1_k2=1", "eng63_k2=0", "eng63_k2=1"]
TRAITS = ("", 1, (64, 64, 16, 1), True, (1, 1), 132, True, False, True, (1, 1), 0, 1)
VARIANTS = [Variant("fwd", name, *TRAITS) for name in NAMES]
CATALOG = Catalog([variant._asdict() for variant in VARIANTS], 132)
ALGORITHMS = {("fwd", "IMPLICIT_GEMM"): [0]}


def survey_of(listed, probed=""):
    """The first problem was probed, if any variant was."""
    runs = [probed or None, *[None] * (len(listed) - 1)]
    columns = {"listed": listed, "runs": runs, "probed": probed} | dict.fromkeys(WORKSPACES)
    return Survey(pd.DataFrame(columns), [Conv(n=1, c=1, w=1, k=1, s=1)] * len(listed))


@pytest.mark.parametrize(
    ("probed", "inherited", "expected"),
    [("", [], NAMES), ("eng1_k2=0", [], NAMES[2:]), ("", VARIANTS[3:], NAMES[:2])],
)
def test_a_survey_or_a_base_vouches_for_its_own_engines_only(probed, inherited, expected):
    unprobed = unprobed_variants(CATALOG, survey_of([""], probed), inherited)
    assert [name for name, flag in zip(NAMES, unprobed, strict=True) if flag] == expected


def test_a_new_engine_counts_as_refused_where_it_was_not_listed():
    listed = [0, 2]
    survey = survey_of([NAMES[0], *(NAMES[i] for i in listed)], probed=NAMES[0])
    unprobed = unprobed_variants(CATALOG, survey, ())
    columns = {"level": "engine", "status": "ok", "timed": True, "cudnn_rank": 1, "time_us": 9.0}
    columns |= {"problem": [0, 1], "variant_index": listed, "split_k": 1, "cudnn_pass": "fwd"}
    rows = pd.DataFrame(columns | {"candidate": [NAMES[i] for i in listed]})
    measured = measured_targets(rows, rows, 2, CATALOG, ALGORITHMS, unprobed)
    surveyed = surveyed_targets(survey, CATALOG, ALGORITHMS, {}, {}, unprobed)
    expected = [[1, UNKNOWN, 0, 0], [UNKNOWN, UNKNOWN, 1, UNKNOWN]]
    assert measured.supported.tolist() == surveyed.supported[1:].tolist() == expected
