"""Engines, ties, explanations and guided sets, with the shipped model."""

import csv
import io
import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
from hypothesis import given

import seer
from seer.core.candidates import ALGORITHMS, parse_engine, with_split_k, with_usual_buffers
from seer.core.problem import COLUMNS, from_row, to_row
from seer.generation.sets import generate
from seer.training.active_learning import PICKS, POOL_SIZE
from tests.core.test_problem import convs, seeded
from tests.prediction.test_predict import CONV, ONE, changed

HALF = changed(dtype="fp16", layout="nhwc")


def engines(conv=HALF, **constraints):
    return seer.predict(conv, "H100", level="engine", **constraints)


def rows_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@seeded
@given(convs())
def test_any_problem_gets_a_sound_ranking_of_engines(conv):
    ranked = engines(conv)
    assert ranked
    assert [p.time_us for p in ranked] == sorted(p.time_us for p in ranked)
    assert all(0 < p.low_us <= p.time_us <= p.high_us < math.inf for p in ranked)
    assert all(str(parse_engine(p.candidate)) == p.candidate for p in ranked)
    assert {(p.level, p.algo) for p in ranked} == {("engine", None)}


@pytest.mark.parametrize("pass_", ["fwd", "dgrad", "wgrad"])
def test_a_proposal_has_the_same_time_when_it_is_named(pass_):
    conv = changed(dtype="fp16", layout="nhwc", pass_=pass_)
    for proposed in engines(conv):
        (named,) = seer.predict(conv, "H100", candidate=proposed.candidate)
        assert (named.time_us, named.workspace_bytes) == (
            proposed.time_us,
            proposed.workspace_bytes,
        )


def test_a_name_survives_being_split_into_variant_and_split_k():
    engine = parse_engine("eng65_k2=4_k12=6_k13=1_k17=7")
    assert (engine.variant, engine.split_k, engine.buffers) == (
        "eng65_k2=4_k12=*_k13=1_k17=*",
        7,
        6,
    )
    assert with_split_k(engine.variant, 7, 6) == str(engine)


@pytest.mark.parametrize(
    ("share", "split_k", "buffers"), [(0.9, 7, 6), (0.5, 8, 4), (1, 1, 1), (4, 2, 16), (4, 19, 18)]
)
def test_an_engine_gets_the_buffers_that_cudnn_gives_it(share, split_k, buffers):
    assert with_usual_buffers("eng1_k12=*_k17=*", split_k, share) == (
        f"eng1_k12={buffers}_k17={split_k}"
    )


@pytest.mark.parametrize("name", ["eng999", "eng62_k2=77"])
def test_an_unknown_engine_keeps_its_row_without_a_time(name):
    (prediction,) = seer.predict(HALF, "H100", candidate=name)
    assert (prediction.candidate, prediction.time_us, prediction.level) == (name, None, "engine")


def test_tensor_core_engines_are_not_for_fp32():
    name = engines()[0].candidate
    assert seer.predict(changed(dtype="fp32"), "H100", candidate=name)[0].time_us is None


def test_an_engine_is_never_offered_where_it_computed_wrongly():
    shape = {"n": 128, "c": 16, "w": 3136, "k": 16, "s": 7, "pad": 24, "layout": "nhwc"}

    def offered(dilation):
        conv = seer.Conv(**shape, dilation=dilation, dtype="tf32", pass_="dgrad")
        return {parse_engine(p.candidate).number for p in engines(conv, top=500)}

    assert offered(2) - offered(4) >= {76}


def test_an_engine_that_is_often_wrong_is_offered_nowhere():
    conv = changed(n=2, c=512, h=12, w=16, k=1024, dtype="bf16", layout="nhwc", pass_="wgrad")
    assert "eng70" not in [p.candidate for p in engines(conv, top=500)]
    assert seer.predict(conv, "H100", candidate="eng70")[0].time_us is None


def test_constraints_hold_for_engines():
    gradient = changed(dtype="fp32", pass_="wgrad")
    assert {p.deterministic for p in engines(gradient, top=50)} == {True, False}
    assert {p.deterministic for p in engines(gradient, deterministic=True)} == {True}
    assert engines(CONV)[0].workspace_bytes > 1 << 20
    assert max(p.workspace_bytes for p in engines(CONV, workspace="1MiB")) <= 1 << 20
    assert len(engines(top=30)) == 30


def test_near_ties_are_called_ties_and_clear_wins_are_not(cli):
    first, second, *_, last = engines(top=60)
    assert second.time_us < 1.02 * first.time_us
    assert (first.tied, second.tied, last.tied) == (True, True, False)
    assert not any(p.tied for p in seer.predict(HALF, "H100"))
    half = (*ONE, "--dtype", "fp16", "--layout", "nhwc")
    assert "A tie" in cli(*half, "--level", "engine").stdout
    assert "A tie" not in cli(*half).stdout


def test_the_table_of_algorithms_names_the_best_engine(cli):
    assert f"Best engine: {engines(CONV)[0].candidate}" in " ".join(cli(*ONE).stdout.split())


def test_explain_gives_the_kernel_its_waves_and_its_bound(cli):
    half = (*ONE, "--dtype", "fp16", "--layout", "nhwc", "--level", "engine", "--explain")
    best = rows_of(cli(*half, "--format", "json"))[0]
    assert "fprop" in best["kernel"]
    assert best["blocks"] > best["waves"] > 1
    assert (best["bound"], best["reason"]) == ("arithmetic", None)
    assert 0.4 < best["roofline_share"] <= 1
    assert f"{best['blocks']} blocks in {best['waves']} waves" in cli(*half).stdout


@pytest.mark.parametrize(
    ("sizes", "taps", "bound"),
    [("1x32x4x4", "32x1x1", "launch latency"), ("256x64x56x56", "64x1x1", "memory")],
)
def test_explain_tells_the_bounds_apart(cli, sizes, taps, bound):
    problem = ("--input", sizes, "--filter", taps, "--dtype", "fp16", "--layout", "nhwc")
    done = cli(*ONE[:3], *problem, "--level", "engine", "--explain", "--format", "json")
    assert rows_of(done)[0]["bound"] == bound


def test_explain_says_why_the_other_algorithms_cannot_run(cli):
    arguments = (*ONE, "--dilation", 2, "--workspace", "1MiB", "--explain", "--format", "json")
    reasons = {row["candidate"]: row["reason"] for row in rows_of(cli(*arguments))}
    assert set(reasons) == set(ALGORITHMS["fwd"])
    assert reasons["IMPLICIT_GEMM"] is None
    assert reasons["FFT"] == "it needs no dilation"
    assert "never ran" in reasons["DIRECT"]
    assert "over the limit" in reasons["GEMM"]


def guided(cli, name, count):
    """Each problem's named candidates."""
    done = cli("generate", name, "--count", count, "--guide", "H100", "--format", "json")
    named = defaultdict(list)
    for row in rows_of(done):
        named[from_row(row)].append(row["candidate"])
    return named


def test_a_guided_set_favours_problems_that_the_model_is_unsure_of(cli):
    def uncertainty(problems):
        widths = [engines(conv)[0] for conv in problems]
        return sum(math.log(p.high_us / p.low_us) for p in widths) / len(widths)

    named = guided(cli, "networks", 150)
    pool = [sample.conv for sample in generate("networks", 150 * POOL_SIZE)]
    assert len(named) == 150
    assert set(named) <= set(pool)
    assert uncertainty(named) > 1.05 * uncertainty(pool)
    assert all(names[0] is None and len(set(names)) == len(names) for names in named.values())
    assert Counter(map(len, named.values())).most_common(1)[0][0] == 6


def test_a_guided_test_set_keeps_its_problems_and_gains_the_picks(cli):
    named = guided(cli, "test", 20)
    assert list(named) == [sample.conv for sample in generate("test", 20)]
    for conv, names in named.items():
        assert names == [None, *(p.candidate for p in engines(conv)[:PICKS])]


def test_a_table_can_mix_the_levels(cli, tmp_path):
    names = ["IMPLICIT_GEMM", engines()[0].candidate, "eng0"]
    with (tmp_path / "p.csv").open("w", newline="") as file:
        cells = to_row(HALF).values()
        csv.writer(file).writerows([[*COLUMNS, "candidate"], *([*cells, name] for name in names)])
    done = cli(*ONE[:3], "--problems", tmp_path / "p.csv", "--format", "csv")
    ranked = [(row["candidate"], row["rank"]) for row in csv.DictReader(io.StringIO(done.stdout))]
    assert ranked == [(names[1], "1"), (names[0], "2"), ("eng0", "3")]


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_workspace_limit_finds_what_a_search_of_every_variant_finds(layout):
    for sample in generate("networks", 25, seed=3):
        conv = replace(sample.conv, layout=layout)
        if engines(conv)[0].workspace_bytes:
            fitting = [p for p in engines(conv, top=1000) if not p.max_workspace_bytes]
            found = engines(conv, workspace=0)
            assert [p.time_us for p in found] == [p.time_us for p in fitting]


def test_a_costly_limit_is_warned_of_once_for_all_engines(cli, tmp_path):
    assert cli("generate", "networks", "--count", 40, "--out", tmp_path / "p.csv").returncode == 0
    done = cli(*ONE[:3], "--problems", tmp_path / "p.csv", "--level=engine", "--workspace=0")
    assert done.stderr.count("rules out") == 1


@pytest.mark.parametrize(
    ("knobs", "flagged"),
    [("33_k17=66", False), ("99999_k17=66", True), ("33_k17=0", True), ("0_k17=66", True)],
)
def test_a_split_k_unlike_any_measured_is_flagged(knobs, flagged):
    conv = changed(c=256, k=256, groups=256, pass_="wgrad")
    (prediction,) = seer.predict(conv, "H100", candidate=f"eng61_k2=2_k12={knobs}")
    assert prediction.time_us
    assert prediction.extrapolated == flagged


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "tf32"])
def test_an_explained_kernel_names_no_dtype(cli, dtype):
    done = cli(*ONE, "--dtype", dtype, "--level=engine", "--top=99", "--explain", "--format=json")
    kernels = " ".join(row["kernel"] or "" for row in rows_of(done))
    assert "implicit_gemm_tilesize" in kernels
    assert not re.search("f16|f32|nhwc|nchw", kernels)


@pytest.mark.parametrize(
    ("sizes", "taps", "reason"),
    [
        ("4x32x3x10x10", "32x3x3x3", "it needs a 1D problem"),
        ("2x384x512", "768x3", "it needs another input size"),
    ],
)
def test_a_reason_asks_for_nothing_that_the_problem_has(cli, sizes, taps, reason):
    problem = ("--input", sizes, "--filter", taps, "--pad", 1, "--pass", "wgrad")
    done = cli(*ONE[:3], *problem, "--candidate", "FFT_TILING", "--explain", "--format", "json")
    assert rows_of(done)[0]["reason"] == reason


def test_guided_shards_make_up_the_guided_set(cli):
    def lines(*shard):
        return cli("generate", "random", "--count", 10, "--guide", "H100", *shard).stdout.split()[
            1:
        ]

    sharded = [line for i in range(4) for line in lines("--shards", 4, "--shard", i)]
    assert sorted(sharded) == sorted(lines()) != []
