"""`seer predict`, `seer.predict` and `seer gpus`, with the shipped model."""

import csv
import dataclasses
import io
import json
import math
import os
import subprocess
import sys

import pytest
from hypothesis import given

import seer
from seer.core.io.output import write_rows
from seer.core.problem import COLUMNS, element_counts, from_row
from seer.prediction import registry
from tests.conftest import SEER, assert_refused, fake_machine, run_seer
from tests.core.test_problem import convs, seeded

ONE = ("predict", "--gpu", "H100", "--input", "32x64x56x56", "--filter", "128x3x3", "--pad", 1)
CONV = seer.Conv(n=32, c=64, h=56, w=56, k=128, r=3, s=3, pad=1)
PREDICTED = [
    *("candidate", "algo", "rank", "time_us", "low_us", "high_us", "workspace_bytes"),
    *("deterministic", "extrapolated", "level", "gpu", "cudnn_version", "basis", "tied"),
    *("reason", "proposed_for", "max_workspace_bytes"),
]


def names(conv=CONV, **constraints):
    return [p.candidate for p in seer.predict(conv, "H100", **constraints)]


def changed(**fields):
    return dataclasses.replace(CONV, **fields)


@pytest.fixture
def table(cli, tmp_path):
    def predict(text, *arguments):
        (tmp_path / "p.csv").write_text(text)
        done = cli(*ONE[:3], "--problems", tmp_path / "p.csv", "--format", "csv", *arguments)
        assert done.returncode == 0, done.stderr
        return list(csv.DictReader(io.StringIO(done.stdout)))

    return predict


def test_the_command_and_the_library_give_the_same_rows(cli):
    rows = json.loads(cli(*ONE, "--format", "json").stdout)
    assert list(rows[0]) == [*COLUMNS, *PREDICTED]
    assert rows[0]["dtype"] == "tf32"
    expected = [dataclasses.asdict(p) for p in seer.predict(CONV, gpu="H100")]
    assert [{name: row[name] for name in PREDICTED} for row in rows] == expected
    assert (rows[0]["candidate"], rows[0]["algo"]) == ("IMPLICIT_PRECOMP_GEMM", 1)


@pytest.mark.parametrize("level", ["algo", "engine"])
def test_a_prediction_does_not_depend_on_the_rows_around_it(cli, tmp_path, level):
    cli("generate", "random", "--count", 300, "--seed", 9, "--out", tmp_path / "p.csv")
    done = cli(
        *ONE[:3], "--problems", tmp_path / "p.csv", "--format=json", "--top=1", "--level", level
    )
    rows = json.loads(done.stdout)
    assert len(rows) == 300
    alone = [seer.predict(from_row(row), "H100", level=level)[0].time_us for row in rows]
    assert [row["time_us"] for row in rows] == alone


@seeded
@given(convs())
def test_any_problem_gets_a_sound_ranking(conv):
    ranked = seer.predict(conv, "H100")
    assert [p.rank for p in ranked] == list(range(1, len(ranked) + 1))
    assert bool(ranked) == (max(element_counts(conv)) < 2**31)
    certain = [p.time_us for p in ranked if not p.extrapolated]
    assert certain == sorted(certain)
    assert all(0 < p.low_us <= p.time_us <= p.high_us < math.inf for p in ranked)


def test_an_algorithm_is_offered_right_up_to_the_limit_of_size():
    sizes = {"c": 160, "d": 10, "h": 45, "w": 32, "k": 4, "t": 1, "r": 1, "s": 1, "groups": 4}
    fields = {**sizes, "stride": (3, 4, 4), "dtype": "fp32", "layout": "nhwc", "pass_": "wgrad"}
    assert names(seer.Conv(n=922, **fields)) == ["ALGO_1"]
    assert names(seer.Conv(n=933, **fields)) == []


def test_algorithms_that_cannot_run_are_left_out():
    assert {"FFT", "FFT_TILING", "WINOGRAD_NONFUSED"} <= set(names())
    assert not {"DIRECT", "WINOGRAD"} & set(names())
    assert not {"FFT", "FFT_TILING", "WINOGRAD_NONFUSED"} & set(names(changed(dilation=2)))


def test_constraints_filter_before_ranking():
    assert "IMPLICIT_GEMM" in names(workspace=0)
    assert "FFT" not in names(workspace="1MiB")
    limited = seer.predict(CONV, "H100", workspace=0)
    assert {p.workspace_bytes for p in limited} == {0}
    assert limited[0].rank == 1
    gradient = changed(pass_="wgrad")
    assert set(names(gradient)) - set(names(gradient, deterministic=True)) == {"ALGO_0", "ALGO_3"}
    assert names(top=2) == names()[:2]


def test_a_limit_that_costs_much_is_warned_of(cli):
    half = (*ONE, "--dtype", "fp16")
    assert "rules out IMPLICIT_PRECOMP_GEMM" in cli(*half, "--workspace", "1MiB").stderr
    assert not cli(*half, "--workspace", "1GiB").stderr
    assert not cli(*half, "--pass", "wgrad", "--deterministic").stderr


def test_a_workspace_larger_than_the_gpu_cannot_run():
    wide = changed(n=1, c=1024, h=224, w=224, k=1024)
    assert "FFT" not in names(wide)
    assert max(p.workspace_bytes for p in seer.predict(wide, "H100")) < 80 << 30


@pytest.mark.parametrize("pass_", ["fwd", "dgrad", "wgrad"])
def test_only_engines_take_a_tensor_of_over_two_billion_elements(pass_):
    assert names(changed(n=4095, h=64, w=64, pass_=pass_))
    huge = changed(n=4096, h=64, w=64, pass_=pass_)
    assert not names(huge)
    assert names(huge, level="engine")


def test_a_transposed_layer_is_its_mirror_s_data_gradient():
    transposed = seer.Conv(n=8, c=64, h=16, w=16, k=32, r=4, s=4, stride=2, pad=1, transposed=True)
    mirror = seer.Conv(n=8, c=32, h=32, w=32, k=64, r=4, s=4, stride=2, pad=1, pass_="dgrad")
    assert seer.predict(transposed, "H100") == seer.predict(mirror, "H100")


@pytest.mark.parametrize(
    "fields",
    [{"n": 4000}, {"n": 1, "h": 20_000}, {"dilation": 400, "pad": 400}, {"n": 1, "c": 2**17}],
)
def test_problems_outside_the_measured_range_are_flagged(fields):
    assert not seer.predict(CONV, "H100")[0].extrapolated
    assert {p.extrapolated for p in seer.predict(changed(**fields), "H100")} == {True}


def test_named_candidates_are_ranked_together_and_keep_their_cells(table):
    rows = table(
        "id,n,c,h,w,k,r,s,time_us,candidate\n"
        + "".join(
            f"{id},32,64,56,56,128,3,3,7,{name}\n"
            for id, name in (("slow", "0"), ("never", "direct"), ("fast", "IMPLICIT_PRECOMP_GEMM"))
        )
    )
    assert [(row["id"], row["rank"]) for row in rows] == [
        ("fast", "1"),
        ("never", ""),
        ("slow", "2"),
    ]
    assert [bool(row["time_us"]) for row in rows] == [True, False, True]
    assert {row["input_time_us"] for row in rows} == {"7"}
    assert seer.predict(CONV, "H100", candidate=3)[0].time_us is None


def test_the_table_for_people_fits_a_terminal(cli):
    lines = cli(*ONE).stdout.splitlines()
    assert lines[2].split()[:2] == ["1", "IMPLICIT_PRECOMP_GEMM"]
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--filter", "128x99x99"), "larger than the padded input"),
        (("--groups", 3), "must divide"),
        (("--input", "0x64x56x56"), "at least 1"),
        (("--input", "32x-64x56x56"), "at least 1"),
        (("--input", "99999999x64x99999x56"), "too large"),
        (("--input", "32x64"), "NxCxHxW"),
        (("--filter", "128x3"), "KxRxS"),
        (("--dtype", "int4"), "unknown dtype"),
        (("--layout", "hwcn"), "unknown layout"),
        (("--pass", "sideways"), "unknown pass"),
        (("--candidate", "FASTEST"), "FASTEST"),
        (("--workspace", "lots"), "lots"),
        (("--top", 0), "--top"),
        (("--gpu", "Voodoo 2"), "known GPUs: H100"),
        (("--gpu", "H100 Mini"), "known GPUs: H100"),
        (("--level", "kernel"), "--level"),
        (("--problems", "p.csv"), "make it a column"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, words):
    done = cli(*ONE, *arguments)
    assert_refused(done, words)
    assert not done.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        {"gpu": 100},
        {"top": 0},
        {"workspace": -1},
        {"workspace": "x"},
        {"level": "kernel"},
        {"model": 3},
        {"deterministic": "false"},
    ],
)
def test_the_library_raises_input_errors(arguments):
    with pytest.raises(seer.InputError):
        seer.predict(CONV, **{"gpu": "H100", **arguments})


def test_a_gpu_is_found_by_any_of_its_names(cli):
    (listed,) = [
        row for row in json.loads(cli("gpus", "--format=json").stdout) if row["gpu"] == "H100"
    ]
    for name in ("h100", "H100-SXM", listed["device_name"]):
        assert seer.predict(CONV, name) == seer.predict(CONV, "H100")


def test_the_gpu_defaults_to_the_local_gpu():
    arguments = ("predict", *ONE[3:])
    assert "H100" in run_seer(*arguments, env=fake_machine(name="NVIDIA H100 80GB HBM3")).stdout
    assert_refused(run_seer(*arguments, env=fake_machine(name="NVIDIA L2")), "L2", "known GPUs")
    assert_refused(run_seer(*arguments, env=fake_machine(no_device=True)), "name one")


def test_predicting_imports_nothing_heavier_than_numpy(tmp_path):
    (tmp_path / "p.csv").write_text("n,c,w,k,s\n1,2,30,4,5\n")
    program = (
        "import sys, numpy; before = set(sys.modules); from seer.cli import main\n"
        "assert main(['predict', '--gpu', 'H100', '--problems', 'p.csv']) == 0\n"
        "new = {name.partition('.')[0] for name in set(sys.modules) - before}\n"
        "print(*new - sys.stdlib_module_names - {'numpy'}, file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stderr.split() == ["seer"]


def test_a_closed_pipe_ends_the_command_quietly(tmp_path):
    (tmp_path / "p.csv").write_text("n,c,w,k,s\n" + "1,2,30,4,5\n" * 5000)
    command = [*SEER, *ONE[:3], "--problems", tmp_path / "p.csv", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"n,c,")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_users_text_survives_an_ascii_locale(tmp_path):
    (tmp_path / "p.csv").write_text("id,n,c,w,k,s\nZoë 层,1,2,30,4,5\n", encoding="utf-8")
    done = subprocess.run(
        [*SEER, *ONE[:3], "--problems", tmp_path / "p.csv", "--format", "csv"],
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        capture_output=True,
    )
    assert done.stdout.splitlines()[1].startswith("Zoë 层,1,".encode())


def test_a_shipped_model_is_found_by_the_drivers_name_for_its_gpu(tmp_path, monkeypatch):
    (tmp_path / "a100").mkdir()
    (tmp_path / "a100" / registry.METADATA_FILE).touch()
    monkeypatch.setattr(registry, "_SHIPPED", tmp_path)
    assert registry.shipped_model("NVIDIA A100-SXM4-80GB") == tmp_path / "a100"
    assert registry.shipped_model("NVIDIA A100 80GB PCIe") is None


def test_csv_and_json_hold_the_same_cells(cli, tmp_path):
    lines = ["n,c,w,k,s,candidate,note", "2,8,64,8,3,,None", '2,8,64,8,3,DIRECT,"a,b"']
    (tmp_path / "p.csv").write_text("\n".join([*lines, "2,8,64,8,3,GEMM,=1", ""]))
    arguments = (*ONE[:3], "--problems", tmp_path / "p.csv", "--format")
    rows, expected = json.loads(cli(*arguments, "json").stdout), io.StringIO()
    write_rows(list(rows[0]), [list(row.values()) for row in rows], "csv", expected)
    assert {row["note"] for row in rows} == {"None", "a,b", "=1"}
    assert cli(*arguments, "csv").stdout == expected.getvalue()
