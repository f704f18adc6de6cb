import json

import pandas as pd
import pytest

import seer
from seer.tables.io import read_table, write_shard
from tests.comparison.conftest import crossings, speedups
from tests.conftest import ROOT


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """Writes rows of a batch, a candidate and a time or a status, as a card's measurements."""
    table = read_table(ROOT / "data/h100/default/measurements.parquet", "measurements")

    def write(gpu, rows):
        frame = table.frame.iloc[[0] * len(rows)].reset_index(drop=True)
        frame["n"], frame["candidate"], outcomes = zip(*rows, strict=True)
        frame["time_us"] = [None if isinstance(one, str) else one for one in outcomes]
        frame["status"] = [one if isinstance(one, str) else "ok" for one in outcomes]
        frame["level"] = ["engine" if "eng" in name else "algo" for name in frame["candidate"]]
        frame["build_ms"] = [900 if name == "eng9" else None for name in frame["candidate"]]
        frame = frame.assign(problem_id=frame["n"].astype(str), gpu=gpu, spread=0.01, repeats=5)
        folder = tmp_path_factory.mktemp(gpu)
        write_shard(folder, {"measurements": frame.assign(flags=None)}, table.provenance)
        return folder

    return write


OLD = [(1, "GEMM", 10), (1, "FFT", 40), (8, "GEMM", 80), (8, "FFT", 50)]


def test_two_cards_by_their_best_candidates_or_by_each(shard):
    new = [(1, "GEMM", 5), (1, "FFT", 4), (1, "eng1", 1), (8, "GEMM", 25), (8, "FFT", "failed")]
    folders = shard("P", OLD), shard("Q", new)
    rows = seer.compare(*folders).rows
    assert [(r.speedup, r.first_setting, r.second_setting) for r in rows] == [
        (2.5, "GEMM", "FFT"),
        (2, "FFT", "GEMM"),
    ]
    assert rows[0].low < 2.5 < rows[0].high < 2.55
    each = seer.compare(*folders, each=True, fail_slower=0.05)
    assert [row.speedup for row in each.rows] == [2, 10, 3.2]
    assert [name[:2] + name[-3:] for name in each.regressions] == ["8xFFT"]


def test_an_engine_that_one_side_skipped_counts_on_neither(shard):
    first = shard("P", [(1, "eng1", 20), (1, "eng9", 1)])
    second = shard("Q", [(1, "eng1", 10), (1, "eng9", "skipped")])
    assert [row.speedup for row in seer.compare(first, second).rows] == [2]


def test_two_candidates_cross_over_along_the_batch(cli, shard):
    done = cli("compare", shard("P", OLD), "--sides", "gemm", "FFT", "--format", "json")
    result = json.loads(done.stdout)
    assert [row["speedup"] for row in result["rows"]] == [0.25, 1.6]
    assert crossings(result) == [(1, 8, "GEMM")]


def test_problems_match_in_any_spelling(found):
    first = "n,c,h,w,k,r,s,pad,dtype,time_us\n8,3,9,9,4,3,3,1,fp16,30\n8,3,9,9,4,3,3,0,fp16,9\n"
    second = "batch;c;h;w;k;kernel_size;padding;dtype;time_ms\n8;3;9;9;4;3;1x1;half;0,01\n"
    result = found(first, second)
    assert speedups(result) == {"8x3x9x9, filter 4x3x3, pad 1, fp16 nchw fwd": 3}
    assert len(result["unmatched"]) == 1


def test_a_sweep_by_each_variants_best_setting_along_square_sizes(found):
    rows = [
        (m, n, "nn", variant, threads, "train", "wrong" if threads == 512 else "ok", time / gain)
        for m, n, times in ((8, 8, (1, 2)), (16, 16, (4, 4)), (64, 64, (32, 8)), (5, 99, (1, 9)))
        for variant, time in zip(("naive", "shared"), times, strict=True)
        for threads, gain in ((32, 0.5), (64, 1), (512, 100 if variant == "naive" else 1))
    ]
    names = ["m", "n", "form", "variant", "threads", "split", "status", "time_us"]
    frame = pd.DataFrame(rows, columns=names).assign(spread=0.01, repeats=5, power_w=range(24))
    for saved in frame.to_parquet(), frame.to_csv(index=False):
        result = found(saved)
        assert list(speedups(result).values()) == [0.5, 1, 4, 0.11]
        assert {row["first_setting"] for row in result["rows"]} == {"threads=64"}
        assert crossings(result) == [(8, 64, "naive")]
        assert result["crossovers"][0]["axis"] == "m=n"
