"""Telling from the traces which engine an algorithm ran."""

import numpy as np
import pandas as pd

from seer.prediction.features import COLUMN, NAMES
from seer.training.algorithm_variants import (
    AlgorithmCase,
    EngineFamily,
    draw_fallbacks,
    fit_engine_families,
    with_dispatched_variants,
)
from seer.training.launches import with_launches, with_variants
from tests.conftest import ROOT, read_shard

ALG0 = "_Z17wgrad_alg0_engineIfLi128ELi6ELi7ELi3ELi3E"
ALG1 = "_Z17wgrad_alg1_engineIfLi128ELi6ELi7ELi3ELi3E"
SETTINGS = {"cudnn_pass": "wgrad", "layout": "nchw", "dtype": "fp32", "ndim": 2, "launches": 1}


def table(rows):
    columns = ["problem", "candidate", "kernel", "blocks", "time_us", "cudnn_rank"]
    frame = pd.DataFrame(rows, columns=columns).assign(**SETTINGS)
    levels = frame["candidate"].str.startswith("eng").map({True: "engine", False: "algo"})
    return with_variants(frame.assign(level=levels))


def dispatched(rows):
    algos = with_dispatched_variants(table(rows)).query("level == 'algo'")
    return list(zip(algos["variant"], algos["split_k"], algos["has_twin"], strict=True))


def twins(count, kernel=ALG0, engine="eng20"):
    return [(i, name, kernel, 8, 10, 1) for i in range(count) for name in ("ALGO_3", engine)]


def test_an_algorithm_is_the_engine_with_its_kernel_grid_and_time():
    engines = [(0, "eng1_k17=2", ALG0, 4, 10, 1), (0, "eng2", ALG0, 8, 20, 2)]
    assert dispatched([(0, "ALGO_3", ALG0, 8, 10, 1), *engines]) == [("ALGO_3", 1, False)]
    engines.append((0, "eng1_k17=4", ALG0, 8, 10.2, 3))
    assert dispatched([(0, "ALGO_3", ALG0, 8, 10, 1), *engines]) == [("eng1_k17=*", 4, True)]


def test_without_a_twin_its_kernel_names_the_engine():
    alone = (9, "ALGO_3", ALG0, 8, 10, 1)
    assert dispatched([*twins(3), alone])[-1] == ("eng20", 1, False)
    assert dispatched([*twins(2), alone])[-1] == ("ALGO_3", 1, False)


def test_another_kernel_of_the_same_tile_is_not_that_engine():
    assert dispatched([*twins(3), (9, "ALGO_3", ALG1, 8, 10, 1)])[-1] == ("ALGO_3", 1, False)


def families(rows):
    frame = table(rows)
    return fit_engine_families(frame, with_dispatched_variants(frame))


def test_an_algorithm_takes_the_first_listed_engine_of_its_family():
    rows = [*twins(3), (7, "eng0", ALG1, 2, 5, 1), (7, "ALGO_3", "own", 8, 10, 1)]
    ((case, family),) = families(rows).items()
    assert case == AlgorithmCase("wgrad", "ALGO_3", "nchw", "fp32", False)
    assert family.dispatch(["eng0", "eng20_k2=1", "eng20"]) == "eng20_k2=1"
    assert family.dispatch(["eng0"]) == ""


def test_where_the_list_has_none_of_the_family_the_variant_depends_on_the_problem():
    features = np.zeros((60, len(NAMES)), dtype=np.float32)
    features[:, COLUMN["pass"]], features[:, COLUMN["dilation"]] = 2, 1 + np.arange(60) % 2
    # Most dilated problems list the family's engine, and say nothing of the fallback.
    firsts = ["eng20" if i % 2 and i > 20 else "eng7" for i in range(60)]
    rows = table([(i, name, ALG1, 2, 5, 1) for i, name in enumerate(firsts)])
    calls = table([(i, "ALGO_3", ALG0, 8, 10, 1) for i in range(60)])
    calls["variant_index"] = [
        9 if first == "eng20" else 4 + i % 2 for i, first in enumerate(firsts)
    ]
    case = AlgorithmCase("wgrad", "ALGO_3", "nchw", "fp32", False)
    surveyed = features[:3].copy()
    surveyed[2, COLUMN["pass"]] = 0
    family = EngineFamily(frozenset(["eng20"]))
    drawn = draw_fallbacks(rows, calls, {case: family}, features, surveyed)
    assert drawn["wgrad", "ALGO_3"].tolist() == [4, 5, -1]


def test_entries_behind_a_gap_in_the_list_do_not_count():
    def with_later_entry(rank):
        later = [(7, "eng0", ALG1, 2, 5, 1), (7, "eng20", ALG0, 2, 5, rank)]
        return families([*twins(3), *later, (7, "ALGO_3", "own", 8, 10, 1)])

    assert not with_later_entry(2)
    assert with_later_entry(9)


def test_other_calls_have_no_say_in_which_of_equally_long_kernels_is_the_main_one():
    shard = ROOT / "data/h100/default"
    rows = read_shard(shard).assign(problem=0)
    kernels = read_shard(shard, "kernels").assign(
        duration_ns=lambda rows: rows["duration_ns"] // 50_000
    )
    some = rows["problem_id"] < "8"
    among_all = with_launches(rows[some], kernels)
    alone = with_launches(rows[some], kernels[kernels["problem_id"] < "8"])
    assert among_all["kernel"].notna().sum() > 100
    assert among_all.equals(alone)
