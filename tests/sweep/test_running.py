"""Sweeps on the fake GPU, whose kernels really run, on the host."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import yaml

import seer.sweep
from seer.sweep.table import read_file
from tests.conftest import ROOT, assert_refused
from tests.sweep.conftest import needs_compiler, write_sweep

USER_CODE = """
import time
import fake_gpu

def right(x, y, n, threads):
    fake_gpu.launch("kernel", "right", 10 * n + threads)
    y[:] = 2 * x

def returns(x):
    fake_gpu.launch("kernel", "returns", 500)
    return x + x

def misbehaves(x, y, failure):
    right(x, y, 1, 0)
    y[-1] += failure == "one_off"
    x[0] += failure == "spoils_input"
    y[0] = float("nan") if failure == "nan" else y[0]
    fake_gpu.state.faulted |= failure == "fault"
    time.sleep(60 * (failure == "hang"))
    if failure == "crash":
        fake_gpu.crash()
    if failure in ("raises", "memory"):
        raise (ValueError if failure == "raises" else MemoryError)("no luck")
"""
STATUSES = {
    **{"spoils_input": "ok", "none": "ok", "one_off": "wrong", "nan": "wrong", "fault": "fault"},
    **{"hang": "timeout", "crash": "fault", "raises": "failed", "memory": "no_memory"},
}


@pytest.fixture
def sweep(tmp_path, on_fake_gpu):
    (tmp_path / "own.py").write_text(USER_CODE)

    def run(*arguments, fake_config=None, **changes):
        path = write_sweep(tmp_path, **{"kernel": None, "call": "own.py:right", **changes})
        return on_fake_gpu(
            "sweep", path, "--out", tmp_path / "out", *arguments, **fake_config or {}
        )

    return run


def rows_in(folder):
    return seer.sweep.read(folder / "out").frame


def test_every_failure_is_a_row_and_the_run_goes_on(sweep, tmp_path):
    variants = {"bad": {"call": "own.py:misbehaves", "settings": {"failure": list(STATUSES)}}}
    variants |= {"right": "own.py:right", "returns": "own.py:returns"}
    done = sweep("--timeout", "2s", "--format=json", sizes={"n": 100}, variants=variants)
    assert done.returncode == 0, done.stderr
    assert "bad is `wrong` at 2 points" in done.stderr
    rows = rows_in(tmp_path)
    bad = rows[rows["variant"] == "bad"].set_index("failure")
    assert bad["status"].to_dict() == STATUSES
    assert bad.loc["raises", "reason"] == "ValueError: no luck"
    assert "SIGABRT" in bad.loc["crash", "reason"]
    best = [(row["variant"], row["threads"], row["time_us"]) for row in json.loads(done.stdout)]
    assert best[1:] == [("right", 32, 1.03), ("returns", None, 0.5)]


def test_a_run_resumes_after_its_budget_and_its_tables_merge(sweep, tmp_path, cli):
    sizes = {"n": [100, 200, 300]}
    assert (
        "2 of 6 points"
        in sweep("--budget", "0.001", sizes=sizes, settings={"threads": [1, 2]}).stderr
    )
    part = shutil.copytree(tmp_path / "out", tmp_path / "part")
    done = sweep(sizes=sizes, settings={"threads": [1, 2]})
    assert "6 of 6 points" in done.stderr
    assert sum(len(path.read_text().splitlines()) for path in tmp_path.glob("out/*/*/*.jsonl")) == 6
    table = seer.sweep.read(tmp_path / "out")
    assert (table.sizes, table.settings) == (("n",), ("threads",))
    assert table.frame["time_us"].tolist() == [1, 1, 2, 2, 3, 3]
    assert table.provenance[0]["device_name"] == "NVIDIA Fake GPU"

    merged = tmp_path / "merged"
    assert cli("tables", part, tmp_path / "out", "--out", merged, "--csv").returncode == 0
    assert sorted(pd.read_csv(merged / "sweep.csv")["n"]) == [100, 100, 200, 200, 300, 300]
    launches = read_file(merged / "sweep_kernels.parquet", "sweep_kernels").frame
    assert launches["name"].tolist() == ["right"] * 6
    assert_refused(cli("tables", part, "--out", merged), "4 measurements that would be lost")
    assert_refused(sweep(fake_config={"name": "NVIDIA Other"}), "choose another --journal")
    assert rows_in(tmp_path).equals(table.frame)


def test_a_second_run_keeps_the_rows_of_the_first_until_their_variant_changes(sweep, tmp_path):
    def measured():
        launches = pd.read_parquet(tmp_path / "out/sweep_kernels.parquet")
        points = [
            sorted(rows[["n", "threads", "cache"]].itertuples(index=False, name=None))
            for rows in (rows_in(tmp_path), launches)
        ]
        assert points[0] == points[1]
        return points[0]

    assert sweep(sizes={"n": 1}, settings={"threads": 32}).returncode == 0
    assert "1 of 1 points" in sweep(sizes={"n": 2}, settings={"threads": 64}).stderr
    sweep("--cold-cache", sizes={"n": 1}, settings={"threads": 32})
    assert measured() == [(1, 32, "cold"), (1, 32, "warm"), (2, 64, "warm")]
    assert_refused(sweep(name="other"), "holds the sweep twice over n")
    assert_refused(sweep(fake_config={"cudnn": 92000}, sizes={"n": 9}), "9.20.0", "another --out")
    (tmp_path / "own.py").write_text(USER_CODE.replace("10 * n", "20 * n"))
    assert sweep(sizes={"n": 3}, settings={"threads": 32}).returncode == 0
    assert measured() == [(3, 32, "warm")]


def test_a_sweeps_folder_names_no_other_and_is_not_thinned_in_place(sweep, tmp_path, cli):
    (tmp_path / "own.py").write_text(
        USER_CODE + "def lost(x, y, threads):\n    open(__file__ + '.gone')"
    )
    sweep(sizes={"n": 1}, variants={"right": "own.py:right", "lost": "own.py:lost"})
    assert rows_in(tmp_path)["reason"].dropna().iloc[0].endswith(": 'own.py.gone'")
    out = tmp_path / "out"
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert not [path for path, content in before.items() if bytes(tmp_path) in content]
    assert_refused(cli("tables", out, "--out", out, "--kernel-share", 0), "written over")
    assert cli("tables", out, "--out", tmp_path / "thin", "--kernel-share", 0).returncode == 0
    assert_refused(cli("tables", tmp_path / "thin", "--out", out), "kernels that would be lost")
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("table", ["sweep.parquet", "sweep_kernels.parquet"])
def test_no_table_is_written_through_a_link_to_the_sweeps_code(sweep, tmp_path, table):
    (tmp_path / "out/journal").mkdir(parents=True)
    (tmp_path / "out" / table).symlink_to(tmp_path / "own.py")
    assert_refused(sweep(), table)
    assert (tmp_path / "own.py").read_text() == USER_CODE


def test_events_stand_in_for_cupti_and_a_size_too_large_is_a_row(sweep, tmp_path):
    done = sweep(
        fake_config={"no_cupti": True}, sizes={"n": [100, 1 << 40]}, settings={"threads": 1}
    )
    assert "timing with events instead" in done.stderr
    rows = rows_in(tmp_path)
    assert rows[["status", "profiler"]].to_numpy().tolist() == [
        ["ok", "events"],
        ["no_memory", "events"],
    ]


def test_a_failing_reference_is_bad_input(sweep):
    assert_refused(sweep(reference="sum(x)"), "the reference fails at n=", "shape ()")


PROGRAM = """
import sys, threading
import fake_gpu, seer.sweep

def double(x, mode):
    fake_gpu.launch("kernel", "double", 4000)
    fake_gpu.state.faulted |= mode == 2
    return x + x + (mode == 3)

try:
    table = seer.sweep.run(
        sizes={"n": range(8, 9)}, settings={"mode": [1, 2, 3]}, inputs={"x": ["n"]},
        reference=lambda x: 2 * x, variants={"double": double}, out=sys.argv[1],
    )
    print(table.frame["status"].tolist(), table.frame["time_us"][0], table.frame["profiler"][0])
except seer.InputError:
    print("sampling:", any("_sample" in thread.name for thread in threading.enumerate()))
except seer.SeerError as error:
    print(error)
"""


def test_in_a_users_program_a_fault_costs_only_a_restart(tmp_path, machine):
    def run(**fake_config):
        command, env = [sys.executable, "-c", PROGRAM, tmp_path], machine(**fake_config)
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    assert "double mode=2 at n=8 broke this program's CUDA context" in run().stdout
    assert run(name="NVIDIA Other").stdout == "sampling: False\n"
    assert run().stdout == "['ok', 'fault', 'wrong'] 4.0 events\n"


EXAMPLES = {
    "matmul": {"m": 19, "n": 21, "k": 37, "form": ["nn", "tn", "nt"]},
    "convolution": {"n": 2, "c": 4, "k": 5, "size": 4, "r": 3},
    "dense": {"batch": 3, "hidden": 9},
}


@needs_compiler
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_compute_what_their_references_do(name, tmp_path, on_fake_gpu):
    folder = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    example = yaml.safe_load((folder / f"{name}.yaml").read_text())
    example |= {"sizes": EXAMPLES[name], "settings": {"threads": 128, "blocks": 2}}
    example["variants"].get("cublas", {}).pop("settings", None)
    example["variants"].pop("cudnn", None)  # The fake one computes nothing.
    if name == "dense":
        example["let"]["pixels"] = 40
    (folder / "small.json").write_text(json.dumps(example))
    arguments = ("--out", tmp_path / "out", "--repeats", 1)
    done = on_fake_gpu("sweep", folder / "small.json", *arguments)
    rows = rows_in(tmp_path)
    assert set(rows["status"]) == {"ok"}, done.stderr
    assert set(rows["variant"]) == set(example["variants"])
    assert rows["output_error"].max() < 1e-5


DEPTHWISE_ON_THE_HOST = """
import numpy as np
import seer.cuda.nvrtc
from tests.fakes.host_kernels import built_for_host

seer.cuda.nvrtc.cached_cubin = built_for_host

def forward(first, second):
    x = np.pad(first.reshape(2, 5, 5, 8).repeat(2, 3), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2]
    return (windows * second.reshape(16, 3, 3)).sum((4, 5)).ravel()
"""


@needs_compiler
def test_the_depthwise_sweep_runs_the_packages_kernels(tmp_path, on_fake_gpu):
    folder = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    with (folder / "depthwise.py").open("a") as file:
        file.write(DEPTHWISE_ON_THE_HOST)
    example = yaml.safe_load((folder / "depthwise.yaml").read_text())
    small = {"direction": "fwd", "n": 2, "c": 8, "size": 5, "r": 3}
    example["sizes"] = example["sizes"][2] | small
    example["reference"] = {"call": "depthwise.py:forward", "tensors": "numpy"}
    settings = example["variants"]["direct"]["settings"]
    settings |= {name: values[0] for name, values in settings.items()}
    (folder / "small.json").write_text(json.dumps(example))
    done = on_fake_gpu("sweep", folder / "small.json", "--out", tmp_path / "out", "--repeats", 1)
    statuses = rows_in(tmp_path).set_index("variant")["status"].to_dict()
    # The fake cuDNN computes nothing.
    assert statuses == {"direct": "ok", "cudnn": "wrong"}, done.stderr
