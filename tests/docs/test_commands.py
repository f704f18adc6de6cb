"""Every command in the README and the docs is run here, or `WAYS` says why not.

A new command of seer or of benchmarks/ needs only `STAND_INS` for the files that it reads.
"""

import ctypes
import os
import re
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import seer
from seer.training.dataset import load_dataset
from tests.conftest import FAKES, ROOT
from tests.docs import pages, stand_ins
from tests.docs.running import make_inputs, named_inputs, parse, plan_jobs, run

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
FEW_PREDICTIONS = {
    "predicting.COLD_RUNS": 1,
    "predicting.LEVELS": ("algo",),
    "predicting.TABLE_LENGTHS": {"algo": (5,)},
    "os.sched_setaffinity": lambda process, cores: None,
}


def runs(line):
    done = run(line)
    assert done.returncode == 0, done.stderr
    written = re.findall(r"--(?:out|plot) (\S+)", line)
    assert all(Path(name).exists() for name in written)
    assert written or done.stdout or done.stderr


def runs_briefly(arguments="", constants=()):
    """With further arguments, and other values for some `module.NAME`."""

    def way(line):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in dict(constants).items():
                patch.setattr(name, value)
            runs(f"{line} {arguments}")

    return way


def reports_on_a_cut_of_the_shipped_data(line):
    stand_ins.H100(cut := Path("cut"))
    runs_briefly("", {"seer.analysis.report.data.shipped_tables": lambda gpu, model: cut})(line)
    assert Path("report.html").exists()


def a_cut_of_tables(sources):
    stand_ins.H100(cut := Path("cut"))
    return load_dataset([cut])


def needs_a_gpu(line):
    done = run(line)
    assert done.returncode in (1, 2)
    assert "GPU" in done.stderr and "--help" not in done.stderr, done.stderr


def needs(what, check=parse):
    """`what` is only for the reader."""
    return check


def as_in(test, check=parse):
    """It takes long, and that test runs it on a smaller input."""

    def way(line):
        file, name = test.split("::")
        assert f"def {name}(" in (ROOT / "tests" / file).read_text()
        check(line)

    return way


def plans_without_slurm(line):
    profile = re.search(r" --workflow-profile (?:profiles/)?(\S+)", line)
    assert (ROOT / "profiles" / profile[1] / "config.yaml").is_file()
    plan_jobs(line.replace(profile[0], " --cores 4"))


def names_extras(line):
    assert set(re.findall(r"[\w-]+", "".join(re.findall(r"\.\[.*?\]", line)))) <= set(EXTRAS)


def names_files(line):
    """Nothing is left to check: every command's files of this repository are looked for."""


WAYS = {
    r"seer (measure|survey|tune|operators measure) ": needs_a_gpu,
    r"seer sweep (?!.*--dry-run)": needs_a_gpu,
    r"seer monitor .*monitoring\.py": needs("a GPU for its training loop", names_files),
    r"seer report$": reports_on_a_cut_of_the_shipped_data,
    r".*--workflow-profile": needs("Slurm", plans_without_slurm),
    r"snakemake|seer workflow": as_in(
        "workflow/test_workflow.py::test_a_bare_run_ends_in_tables_a_model_and_an_evaluation",
        plan_jobs,
    ),
    r"seer train \S*(twice|kernels)": as_in(
        "sweep/test_recorded.py::test_the_picks_for_held_out_sizes_are_within_five_percent_of_the_best"
    ),
    r"seer train": as_in("training/test_training.py::test_the_test_split_has_no_part_in_a_model"),
    r"seer calibrate --from data/": as_in(
        "training/calibration/test_finetune.py::test_a_small_model_learns_another_gpus_engines"
    ),
    r"seer operators calibrate": as_in(
        "network/test_comparing.py::test_a_calibration_corrects_operators_and_installs_from_one_file"
    ),
    r"python tools/refit_intervals": needs("shipped models that it may rewrite", names_files),
    r"seer operators tables": needs("cases that a GPU has run"),
    r"seer operators train": as_in(
        "network/test_training.py::test_a_fitted_model_has_learnt_its_rows"
    ),
    r"seer operators heuristic": runs_briefly(
        "--epochs 1", {"seer.network.operators.fit_heuristic._MIN_STEPS": 2}
    ),
    r"seer paper evaluate": runs_briefly(
        "--splits 2", {"seer.training.paper.boosted._MAX_ROUNDS": 3}
    ),
    r"python benchmarks/(agreement|depthwise|first_picks|measuring|networks)\.py": needs("a GPU"),
    r"python benchmarks/(rewrites|slow_layers)\.py": needs("a GPU"),
    r"python benchmarks/monitoring\.py": needs("a GPU and torchvision", names_files),
    r"python benchmarks/workloads\.py": needs("a GPU and the networks' libraries", names_files),
    r"python benchmarks/(layouts|training_runs)\.py": needs(
        "a GPU and the networks' libraries", names_files
    ),
    r"python benchmarks/workloads_summary\.py": runs_briefly(""),
    r"python benchmarks/borrowed_engines\.py check": runs_briefly(""),
    r"python benchmarks/comparing\.py": runs_briefly("data/h100/test"),
    r"python benchmarks/steps\.py": needs("torchvision's own networks"),
    r"python benchmarks/real_steps\.py": needs("a GPU and the networks' libraries", names_files),
    r"python benchmarks/optimized_steps\.py": needs("the networks' libraries", names_files),
    r"python benchmarks/timm_steps\.py": needs("timm and its tables", names_files),
    r"python benchmarks/(other_cards|few_timings)\.py": needs("public timings"),
    r"python benchmarks/parsing\.py --check": needs("a collection of real traces"),
    r"python benchmarks/parsing\.py": runs_briefly("--launches 200 --only nvprof"),
    r"python benchmarks/held_out\.py": runs_briefly("", {"held_out.load_dataset": a_cut_of_tables}),
    r"python benchmarks/untimed_picks\.py": runs_briefly(
        "", {"untimed_picks.load_dataset": a_cut_of_tables}
    ),
    r"python benchmarks/learners\.py": runs_briefly("", {"learners.ROUNDS": 3}),
    r"python benchmarks/predicting\.py": runs_briefly("", FEW_PREDICTIONS),
    r"python benchmarks/shapes\.py": runs_briefly("--calls 100"),
    r"pip install": as_in(
        "cli/test_install.py::test_a_wheel_predicts_with_numpy_alone", names_extras
    ),
    r"scripts/quickstart": as_in(
        "cli/test_install.py::test_a_wheel_with_the_extra_runs_the_workflow", names_files
    ),
    r"scripts/gpu-runs": needs("a GPU", names_files),
    r"scripts/(test|test-lowest|test-pytorch|setup)$|(\w+=\S+ )?pytest ": needs(
        "to start these tests again", names_files
    ),
    r"scripts/with-slurm|apt-get install slurm": needs("Slurm, and root", names_files),
    r"nvcc |\./run_pick |CUDNN_LOG.* python train\.py": needs("CUDA and a GPU", names_files),
    r"": runs,
}
"""The first pattern that fits a command's start says what is done with it."""


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    """An empty folder on a machine without a GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("SEER_MODELS", str(tmp_path / "own models"))
    monkeypatch.setenv("SEER_PICKS", str(tmp_path / "own picks"))
    monkeypatch.setenv("PATH", str(FAKES / "bin"), prepend=os.pathsep)
    monkeypatch.setitem(sys.modules, "torchvision", stand_ins.torchvision())
    no_driver = {**vars(ctypes), "CDLL": mock.Mock(side_effect=OSError)}
    monkeypatch.setattr("seer.cuda.gpus.ctypes", SimpleNamespace(**no_driver))


def check(line):
    for name in named_inputs(line):
        if re.match(r"(benchmarks|data|examples|kernels|profiles|scripts|seer|tests)/", name):
            assert (ROOT / name).exists(), name
    next(way for pattern, way in WAYS.items() if re.match(pattern, line))(line)


@pytest.mark.parametrize("command", pages.COMMANDS, ids=str)
def test_a_command(command):
    check(command.text)


@pytest.mark.parametrize("example", pages.EXAMPLES, ids=str)
def test_a_python_example(example):
    code = compile(example.text, example.page, "exec")
    if not re.search(r"\bcupy\b|torch\.cuda", example.text):
        make_inputs(example.text)
        x = torch.ones(1, 3, 8, 8)
        exec(code, {"seer": seer, "model": stand_ins.network(), "x": x, "loader": []})


@pytest.mark.parametrize("mention", pages.MENTIONS, ids=str)
def test_a_mentioned_command_exists_and_has_its_options(mention):
    command = re.match(r"seer( (paper|operators))?( [a-z]+)?", mention.text)[0]
    done = run(f"{command} --help")
    assert done.returncode == 0, done.stderr
    options = re.compile(r"--[a-z][\w-]*")
    assert set(options.findall(mention.text)) <= set(options.findall(done.stdout.decode()))


def test_no_way_is_left_over():
    lines = [command.text for command in pages.COMMANDS]
    used = {next(pattern for pattern in WAYS if re.match(pattern, line)) for line in lines}
    assert used == set(WAYS)


@pytest.mark.parametrize(
    "line",
    [
        "make all",
        "seer predict --gpu H100 --problems unknown.csv",
        "seer measure --problems problems.csv --out mine --device GPU",
        "seer train data/h100 --out mine --epoch 5",
        "seer train data/h1000 --out mine",
        "snakemake --cores 4 --config budjet=1h",
        "pip install '.[gpu,cuda]'",
    ],
)
def test_a_wrong_or_unknown_command_is_noticed(line):
    with pytest.raises((AssertionError, SystemExit, pytest.fail.Exception)):
        check(line)


def test_commands_are_told_from_output_comments_and_mentions():
    page = "```console\n$ a \\\n  b # c\nd\n```\n`seer gpus`, `snakemake\n-n`\n```yaml\ne: f\n```\n"
    assert pages.read_page(page) == (["a b", "snakemake -n"], [], ["seer gpus"])


def test_the_tables_of_the_networks_are_those_of_the_stored_rows():
    lines = run("python benchmarks/workloads_tables.py").stdout.decode().splitlines()
    assert len(lines) > 50
    assert not set(lines) - set((ROOT / "docs/pytorch.md").read_text().splitlines())


def test_the_untimed_picks_are_the_top_engines_that_the_tables_lack():
    import untimed_picks

    dataset = load_dataset([ROOT / "data/h100-stems"])
    conv = dataset.convs[0]
    first, second, third = (p.candidate for p in seer.predict(conv, "H100", level="engine", top=3))
    rows = dataset.rows.query("problem == 0 and level == 'engine'")[:1].assign(candidate=second)
    model, _ = untimed_picks.model_for(dataset, None, None, "engine")
    picks = untimed_picks.untimed_picks(model, dataset._replace(rows=rows))
    assert [(rank, cells[-1]) for rank, cells in picks] == [(1, first), (3, third)]
