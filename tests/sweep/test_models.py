"""Training on a user's table, and predicting from it. The times here follow a made-up law."""

import json
import math
import subprocess
import sys

import pytest

import seer.sweep
from seer.cli import main
from seer.sweep.fit import fit_model
from seer.sweep.layout import split_of
from seer.sweep.timings import read_timings
from tests.conftest import ROOT, assert_refused

SIZES = [round(1000 * 1.25**step) for step in range(42)]
THREADS = (32, 128, 512)


def law(n, kernel, threads):
    """`tiled` wins from n = 85,714 on. The best block grows with n."""
    start, rate = {"simple": (2, 1e-4), "tiled": (8, 3e-5)}[kernel]
    return (start + rate * n) * (1 + 0.05 * (math.log2(threads) - 5 - math.log2(n / 1000) / 3) ** 2)


def table(sizes=SIZES):
    lines = ["run,n,Kernel,threads,time_us,gflops"]
    for n in sizes:
        for kernel in ("simple", "tiled"):
            for threads in THREADS:
                time = law(n, kernel, threads)
                fails = (kernel, threads) == ("tiled", 512) and n > 4e6
                shown = "" if fails else f"{time:.4f}"
                lines.append(f"{len(lines)},{n},{kernel},{threads},{shown},{n / time}")
    return "\n".join(lines) + "\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "times.csv").write_text(table())
    assert main(["train", str(folder / "times.csv"), "--out", str(folder)]) == 0
    return folder


def predicted(cli, model, *arguments):
    done = cli("predict", "--model", model, *arguments, "--format=json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("n", "best"), [(1100, ("simple", 32)), (40_000, ("simple", 128)), (2_000_001, ("tiled", 512))]
)
def test_the_best_setting_and_its_time_at_a_size_never_run(cli, model, n, best):
    rows = predicted(cli, model, "--n", n)
    assert [row["rank"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert (rows[0]["Kernel"], rows[0]["threads"]) == best
    for row in rows:
        assert (
            row["low_us"]
            < law(n, row["Kernel"], row["threads"])
            < row["high_us"]
            < 1.2 * row["low_us"]
        )
        assert row["extrapolated"] is False
    first = seer.sweep.predict(model, n=n)[0]
    assert (first.variant, first.settings["threads"], first.time_us) == (*best, rows[0]["time_us"])


def test_beyond_the_table_it_says_so_and_what_failed_there_is_left_out(cli, model):
    rows = predicted(cli, model, "n=1e8")
    assert {(row["Kernel"], row["threads"]) for row in rows if row["Kernel"] == "tiled"} == {
        ("tiled", 32),
        ("tiled", 128),
    }
    assert all(row["extrapolated"] and row["high_us"] > 4 * row["low_us"] for row in rows)
    assert "Extrapolated" in cli("predict", "--model", model, "n=10").stdout


def test_a_table_of_sizes_keeps_its_columns_and_may_name_its_picks(cli, model, tmp_path):
    (tmp_path / "p.csv").write_text(
        "Sizes to try\n\nrank;N;threads\na;1.100;\nb;5000;512\nc;5000;32\nd;7000;96\n"
    )
    rows = predicted(cli, model, "--problems", tmp_path / "p.csv", "--top", 2)
    assert [(row["input_rank"], row["n"], row["threads"], row["rank"]) for row in rows] == [
        *[("a", 1100, 32, 1), ("a", 1100, 128, 2), ("c", 5000, 32, 1), ("b", 5000, 512, 2)],
        ("d", 7000, 96, None),
    ]


def test_the_scores_are_of_held_out_sizes_beside_a_fixed_setting(cli, model):
    done = cli("evaluate", model / "times.csv", "--model", model, "--format=json")
    own, fixed = (row for row in json.loads(done.stdout) if row["group"] == "all")
    assert own["problems"] == sum(split_of({"n": n}) == "test" for n in SIZES)
    assert own["error"] < 0.02
    assert own["mean_slowdown"] < 1.01 < 1.3 < fixed["mean_slowdown"]
    assert done.stderr == ""


def test_the_test_sizes_have_no_effect_on_a_model(model):
    timings = read_timings([model / "times.csv"])
    times = {
        point: 9.0 if split_of({"n": point[0][0]}) == "test" else time
        for point, time in timings.times.items()
    }
    arrays = fit_model(timings._replace(times=times)).arrays
    stored = json.loads((model / "model.json").read_text())
    assert times != timings.times
    assert fit_model(timings).about["variants"] == stored["variants"]
    assert all((arrays[name] == own).all() for name, own in fit_model(timings).arrays.items())


def test_a_small_table_is_scored_on_held_out_sizes_and_then_learnt_whole(cli, tmp_path):
    (tmp_path / "t.csv").write_text(table(SIZES[::4]))
    done = cli("train", tmp_path / "t.csv", "--out", tmp_path)
    assert "sizes: n; variants: Kernel; settings: threads; left out: run, gflops" in done.stderr
    assert "at 11 sizes" in done.stderr
    again = cli("evaluate", tmp_path / "t.csv", "--model", tmp_path)
    assert "one fitted without them" in again.stderr
    assert again.stdout == done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80


def test_a_table_as_a_spreadsheet_saves_it_reads_the_same(tmp_path):
    (tmp_path / "clean.csv").write_text(clean := table(SIZES[:3]))
    saved = clean.replace(",", ";").replace(".", ",").replace("time_us", "Time (µs)")
    saved = saved.replace("\n", ";looked at\n")
    (tmp_path / "saved.csv").write_text(f"My kernels\n\n{saved};;;;;\n", "cp1252", newline="\r\n")
    first, second = (read_timings([tmp_path / name]).times for name in ("clean.csv", "saved.csv"))
    assert first == second


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("n,threads\n1,2\n", "such as n,threads,time_us"),
        ("n,knob,time_us\n1,2,3\n2,3,4\n", "is 'knob' a size or a setting?"),
        ("n,threads,time_us\n1,32,-1\n", "line 2, column 'time_us'"),
        ("n,threads,time_us\n1,32,5\n2,32,5\n3x,32,5\n", "line 4, column 'n'"),
        ("n,threads,time_us\n1,32,5\n1,64,6\n", "two sizes or more"),
        ("n,time_us,low_us,high_us\n1,2,1,3\n", "predictions, not measurements"),
        ("n,gpu,time_us\n1,A100,2\n2,H100,2\n", "several GPUs"),
    ],
)
def test_a_bad_table_is_refused(cli, tmp_path, text, words):
    (tmp_path / "t.csv").write_text(text)
    done = cli("train", tmp_path / "t.csv", "--out", tmp_path / "model")
    assert (done.returncode, words in done.stderr.splitlines()[-1]) == (2, True), done.stderr
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "needs a value for n"),
        (("--n", "0"), "not a positive number"),
        (("m=4",), "the model knows n, Kernel, threads"),
        (("n=4", "--kernel", "fast"), "known: simple, tiled"),
        (("n=4", "--problems", "p.csv"), "make it a column"),
    ],
)
def test_a_bad_question_is_refused(cli, model, arguments, words):
    assert_refused(cli("predict", "--model", model, *arguments), words)


def test_the_commands_for_convolutions_refuse_such_a_model(model):
    with pytest.raises(seer.InputError, match="is of a sweep"):
        seer.predict(seer.Conv(n=1, c=1, w=8, k=1, s=1), model=model)


def test_predicting_imports_numpy_and_nothing_heavier(model):
    heavy = "{'pandas', 'pyarrow', 'scipy', 'sklearn', 'xgboost', 'yaml', 'cupy'}"
    code = "import sys, seer.cli; assert not seer.cli.main(sys.argv[1:])"
    code += f"; assert not {heavy} & set(sys.modules)"
    command = [sys.executable, "-c", code, "predict", "--model", model, "--problems", "-"]
    subprocess.run(command, input=b"n\n5000\n", cwd=ROOT, check=True, capture_output=True)
