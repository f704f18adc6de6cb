"""The Snakemake workflow, on the fake GPU and without one."""

import csv
import itertools
import shutil
import subprocess
import sys
from collections import defaultdict

import pytest
import yaml

from seer.core.errors import InputError
from seer.core.units import parse_seconds
from seer.cuda.gpus import GpuInfo
from seer.measurement.job import MAX_PROBLEMS
from seer.measurement.tables.io import read_table, write_shard
from seer.prediction.registry import read_metadata
from seer.training import workflow_plan
from tests.conftest import ROOT, SEER, read_shard
from tests.fakes.runs import calls, workflow_machine

DEFAULTS = yaml.safe_load((ROOT / "workflow" / "config.yaml").read_text())
SNAKEMAKE = [sys.executable, "-m", "snakemake", "--cores", "4"]
UNHURRIED = """
import seer.training.paper.budget, seer.training.workflow_plan
seer.training.paper.budget._STARTUP_S = (600, 600, 600)
seer.training.workflow_plan._MAX_QUERIES_PER_S = 0.5
"""
"""Stages and surveys end when their few points are done, however busy the cores are."""


def checkout(folder, **settings):
    """The workflow's own files with other default settings, so that the command stays bare."""
    (folder / "Snakefile").write_text(UNHURRIED + (ROOT / "Snakefile").read_text())
    for name in ("workflow", "profiles"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "workflow" / "config.yaml").write_text(yaml.safe_dump({**DEFAULTS, **settings}))
    return folder


def run(folder, *command, status=0, variables=None, **order):
    env = {**workflow_machine(folder, **order), **(variables or {})}
    done = subprocess.run(
        [*map(str, command)], cwd=folder, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stderr
    return done.stderr


def overlaps(log, workers):
    """Whether any of the processes ran a call between the first and the last of another."""
    times = defaultdict(list)
    for call in calls(log):
        times[call["pid"]].append(call["at"])
    assert len(times) == workers
    spans = sorted((min(moments), max(moments)) for moments in times.values())
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


def state_of(results):
    return {path: path.stat().st_mtime_ns for path in results.rglob("*")}


def assert_finished(results):
    assert (results / "model" / "model.json").is_file()
    assert "seer&#39;s wrong picks" in (results / "report.html").read_text("utf-8")
    for name in ("evaluation.csv", "evaluation-engines.csv"):
        with (results / name).open() as file:
            assert "seer" in {row["method"] for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    sets = {
        "test": {"count": 4},
        "random": {"count": 40, "shards": 2},
        "algorithms": {"count": 6, "profiler": "nsys", "counters": 1},
    }
    folder = checkout(tmp_path_factory.mktemp("a checkout"), sets=sets, repeats=2, survey=400)
    command = (*SNAKEMAKE, "--set-threads", "survey=1")
    messages = run(folder, *command, log=str(folder / "log"), engines=4)
    return folder, messages


def test_a_bare_run_ends_in_tables_a_model_and_an_evaluation(measured):
    folder, messages = measured
    assert "seer: measuring on the NVIDIA Fake GPU" in messages
    rows, origins, _ = read_table(folder / "results/tables/measurements.parquet", "measurements")
    assert rows.groupby("profiler")["problem_id"].nunique().to_dict() == {"cupti": 44, "nsys": 6}
    assert {origin["method"]["repeats"] for origin in origins} == {2}
    counted = set(read_shard(folder / "results" / "tables", "counters")["problem_id"])
    assert set() < counted <= set(rows.query("profiler == 'nsys'")["problem_id"])
    assert_finished(folder / "results")


def test_a_later_run_is_guided_by_the_model_and_learns_from_both(measured):
    folder, _ = measured
    sets = "sets={random: {count: 5, shards: 1}, test: {count: 0}, algorithms: {count: 0}}"
    settings = ("earlier=[results]", "results=later", "datasets_cut=false", "survey=0", sets)
    settings += ("epochs=2",)
    run(
        folder,
        *SNAKEMAKE,
        "--until",
        "train",
        "--config",
        *settings,
        engines=4,
        variables={"FULL_SIZE_NETS": "1"},
    )
    with (folder / "later" / "problems" / "random-0.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["seed"] for row in rows} == {"1"}
    assert 5 == sum(not row["candidate"] for row in rows) < len(rows)
    first, later = (
        read_metadata(folder / run / "model")["trained_on"] for run in ("results", "later")
    )
    assert (first["epochs"], later["epochs"]) == (6, 2)
    assert first["base"] == {"gpu": "H100", "cudnn_version": "9.19.0"}
    assert later["problems"] > first["problems"]
    assert later["surveyed"] == first["surveyed"] > 0


def test_a_bare_run_never_times_two_shards_at_once(measured):
    folder, messages = measured
    assert not overlaps(folder / "log", workers=8)
    assert "waiting for another run" not in messages


def test_a_bare_run_includes_a_thin_cut_of_the_seer_data_sets(measured):
    folder, _ = measured
    with (folder / "results" / "paper-cut" / "tables" / "summary.csv").open() as file:
        counted = {row["table"]: int(row["counted"]) for row in csv.DictReader(file)}
    assert 0 < counted["algo0"] + counted["algo1"] < 40
    assert not (folder / "results" / "paper").exists()


def test_seer_datasets_estimates_first_and_keeps_the_raw_traces(cli, tmp_path):
    settings = ("--config", "datasets_budget=45s", "datasets=[algo1,algo6,Test-set-II]")
    messages = run(checkout(tmp_path), *SNAKEMAKE, "seer_datasets", "Test-set-I", *settings)
    assert messages.index("time estimate") < messages.index("measurements of")
    paper = tmp_path / "results" / "paper"
    with (paper / "tables" / "summary.csv").open() as file:
        summary = {row["table"]: row for row in csv.DictReader(file)}
    assert int(summary["algo1"]["counted"]) > 0 < int(summary["Test-set-II"]["rows"])
    assert (summary["algo6"]["rows"], summary["algo0"]["rows"]) == ("0", "0")
    assert "NOT_SUPPORTED: by rule" in summary["algo6"]["note"]
    assert set(read_shard(paper / "timed").query("status == 'ok'")["repeats"]) == {5}
    assert set(read_shard(paper / "counted", "counters")["name"]) == {"_Z4mainv"}
    for trace in ("timed/nsys-*/*.sqlite", "counted/ncu-*/*.csv"):
        assert list((paper / "journals").glob(trace))

    kept = tmp_path / "kept"
    assert cli("tables", paper / "timed", paper / "counted", "--out", kept).returncode == 0
    assert cli("paper", "export", kept, "--out", tmp_path / "again").returncode == 0
    for table in (paper / "tables").rglob("*.*"):
        again = tmp_path / "again" / table.relative_to(paper / "tables")
        assert again.read_bytes() == table.read_bytes()
    origin = read_table(tmp_path / "kept" / "kernels.parquet", "kernels").provenance[0]
    assert (origin["threads_per_sm"], origin["blocks_per_sm"]) == (2048, 32)


def test_seer_datasets_fails_without_a_gpu(tmp_path):
    messages = run(checkout(tmp_path), *SNAKEMAKE, "seer_datasets", status=1, no_device=True)
    assert "there is no GPU to measure on" in messages
    assert not (tmp_path / "results").exists()


def test_a_second_run_does_nothing(measured):
    folder, _ = measured
    before = state_of(folder / "results")
    assert "Nothing to be done" in run(folder, *SNAKEMAKE)
    assert state_of(folder / "results") == before


@pytest.mark.parametrize(
    ("limit", "lock"), [(True, False), (False, True), (False, False)], ids=["limit", "lock", "none"]
)
def test_the_gpu_limit_and_the_gpus_lock_each_keep_shards_apart(tmp_path, limit, lock):
    """A measuring job takes every core as well, so here it is given one."""
    checkout(tmp_path, sets={"random": {"count": 100, "shards": 2}}, budget=3)
    arguments = ["--until", "measure", "--set-threads", "measure=1"]
    arguments += [] if limit else ["--resources", "gpu=2"]
    order = {"log": str(tmp_path / "log"), "unlockable": not lock, "sleep": 0.005}
    order["meet"] = not limit and not lock and str(tmp_path / "met")
    messages = run(tmp_path, *SNAKEMAKE, *arguments, **order)
    assert overlaps(tmp_path / "log", workers=2) == (not limit and not lock)
    assert ("waiting for another run" in messages) == lock


def test_without_counter_privileges_it_says_so_and_goes_on(tmp_path):
    checkout(tmp_path, sets={"algorithms": {"count": 9, "counters": 1}})
    arguments = ("--until", "tables", "--config", "csv=true", "sets={algorithms: {count: 2}}")
    messages = run(tmp_path, *SNAKEMAKE, *arguments, variables={"FAKE_GPU_NO_COUNTERS": "1"})
    assert "going on without counters: this user may not read" in messages
    tables = tmp_path / "results" / "tables"
    assert "may not read" in read_table(tables / "counters.parquet", "counters").note
    assert len((tables / "measurements.csv").read_text().splitlines()) == 3


def test_without_a_gpu_it_says_so_and_rebuilds_from_recorded_data(tmp_path):
    """Through `seer workflow`, in a folder that is no checkout. test_install.py trains too."""
    recorded = tmp_path / "recorded data"
    for name in ("measurements", "kernels"):
        frame, provenance, _ = read_table(ROOT / f"data/h100/default/{name}.parquet", name)
        write_shard(recorded, {name: frame[frame["problem_id"] < "08"]}, provenance)
    before = state_of(recorded)
    command = (*SEER, "workflow", "--until", "tables", "--config", f"recorded={recorded}")
    messages = run(tmp_path, *command, no_device=True)
    assert f"seer: no GPU was found: rebuilding from the measurements in {recorded}" in messages
    assert read_shard(tmp_path / "results" / "tables").equals(read_shard(recorded))
    assert state_of(recorded) == before


def test_one_target_plans_every_file_of_the_shipped_models(tmp_path):
    command = (*SNAKEMAKE, "shipped_models", "--summary")
    env = workflow_machine(checkout(tmp_path), no_device=True)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    planned = {line.split()[0] for line in done.stdout.splitlines() if "/shipped/" in line}
    models = ROOT / "seer/models"
    # The estimates come from cuDNN and from public timings, not from data/.
    shipped = [path for path in models.glob("h*/**/*.*") if not path.name.startswith("arrays-")]
    assert planned == {f"results/shipped/{path.relative_to(models)}" for path in shipped}


def test_a_bad_setting_stops_snakemake_with_one_line(tmp_path):
    messages = run(checkout(tmp_path), *SNAKEMAKE, "--config", "repeats=0", status=2)
    assert "seer: error: the workflow's settings, at repeats: 0 is less than" in messages
    assert "Traceback" not in messages
    assert not (tmp_path / "results").exists()


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """The plan on a machine without a GPU."""
    monkeypatch.setattr(workflow_plan, "visible_gpus", list)
    monkeypatch.chdir(tmp_path)
    return lambda **settings: workflow_plan.make_plan({**DEFAULTS, **settings})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"budjet": "5m"}, "'budjet' was unexpected"),
        ({"budget": "soon"}, "not a time"),
        ({"budget": 0}, "more than zero"),
        ({"profiler": "ncu"}, "at profiler"),
        ({"repeats": 5.0}, "at repeats"),
        ({"seed": True}, "at seed"),
        ({"csv": "please"}, "at csv"),
        ({"datasets": ["algo3"]}, "unknown data set 'algo3'"),
        ({"datasets_budget": "all"}, "not a time"),
        ({"sets": {"random": "10"}}, "at sets.random"),
        ({"sets": {"resnets": {"count": 1}}}, "unknown set 'resnets'"),
        ({"sets": {"random": {"count": 0}}}, "no set with a count"),
        ({"sets": {"random": {"count": 9, "shards": 2.0}}}, "at sets.random.shards"),
        ({"sets": {"random": {"count": 9, "weight": float("inf")}}}, "at sets.random.weight"),
        ({"sets": {"random": {"count": 9, "counters": float("nan")}}}, "at sets.random.counters"),
        ({"results": str(ROOT / "data" / "mine")}, "never writes over"),
        ({"results": "kept/new", "recorded": "kept"}, "never writes over"),
        ({"survey": "briefly"}, "not a time"),
        ({"earlier": ["results"]}, "would be written over"),
        ({"earlier": ["nowhere"]}, "is not finished"),
        ({"base": "nowhere"}, "not a model's folder"),
        ({"recorded": "nowhere"}, "no recorded tables"),
    ],
)
def test_bad_settings(plan, settings, words):
    with pytest.raises(InputError, match=words):
        plan(**settings)


def test_settings_from_the_command_line_get_their_types(plan):
    sets = {"random": {"count": "10", "weight": "0.5", "profiler": "nsys"}}
    settings = plan(csv="false", budget="90", results="7", sets=sets).settings
    assert (settings["csv"], settings["budget"], settings["results"]) == (False, "90", "7")
    assert settings["sets"] == {"random": {"count": 10, "weight": 0.5, "profiler": "nsys"}}


def test_a_file_with_only_the_required_settings_serves():
    names = ("profiler", "repeats", "budget", "seed", "measure", "results", "csv", "sets")
    earlier = {name: DEFAULTS[name] for name in names}
    assert workflow_plan.make_plan(earlier).settings == workflow_plan.make_plan(DEFAULTS).settings


def test_by_default_the_recorded_data_is_the_projects(plan):
    assert plan().shards == {}
    assert str(ROOT / "data/h100/default/measurements.parquet") in plan().recorded


def test_a_clusters_login_node_plans_to_measure_the_whole_budget(plan):
    planned = plan(measure="always", budget="1h")
    assert "no GPU was found here" in planned.message
    shards = planned.shards.values()
    assert sum(shard.budget_s + shard.counters_s for shard in shards) == pytest.approx(3600)
    assert [shard.profiler for shard in shards if shard.counters_s] == ["nsys"]


def test_each_gpu_like_the_first_gets_a_shard_of_every_set(plan, monkeypatch):
    names = ("A100", "T4", "A100", "A100")
    gpus = [GpuInfo(i, name, "", (8, 0), 1, 1, 1, {}) for i, name in enumerate(names)]
    monkeypatch.setattr(workflow_plan, "visible_gpus", lambda: gpus)
    sets = {"random": {"count": 90}, "test": {"count": 9, "shards": 1}}
    planned = plan(budget=120, sets=sets)
    budgets = {name: shard.budget_s for name, shard in planned.shards.items()}
    assert budgets == {"random-0": 20, "random-1": 20, "random-2": 20, "test-0": 60}
    assert planned.message.startswith("measuring on 3 x A100; not on the T4")
    assert workflow_plan.gpu_slots() == 3
    assert len(plan(sets=sets, shards=5).shards) == 6


def test_a_clusters_job_keeps_the_plan_of_the_node_that_started_it(plan):
    settings = {**DEFAULTS, "sets": {"random": {"count": 90}}}
    assert list(workflow_plan.make_plan(settings, planned_gpus=2).shards) == [
        "random-0",
        "random-1",
    ]


def test_no_shard_is_planned_that_measure_would_refuse(plan):
    large = plan(measure="always", budget="9h", sets={"random": {"count": 2 * MAX_PROBLEMS + 1}})
    assert list(large.shards) == ["random-0", "random-1", "random-2"]
    brief = plan(measure="always", budget=0.1, sets={"random": {"count": 500, "shards": 1000}})
    assert len(brief.shards) == 500
    assert parse_seconds(f"{brief.shards['random-0'].budget_s:.3f}") == 0.001
