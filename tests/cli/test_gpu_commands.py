"""What the commands that use a GPU have in common."""

import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from seer.cuda import gpus
from seer.network.operators import job
from tests.conftest import ROOT, SEER, assert_refused, fake_machine
from tests.fakes.runs import calls, layer, wait_until, write_problems
from tests.measurement.test_measure_recovery import is_running

POOL = """
import math, os, sys, time, types
from pathlib import Path
import seer.network.operators.worker_pool
from seer.network.operators.cases import OperatorCase
from seer.network.operators.worker_pool import WorkerPool

def measure(case, turn):
    with open(sys.argv[1], "a") as log:
        print(os.getpid(), file=log)
    time.sleep(100)

seer.network.operators.timing = types.SimpleNamespace(start=dict, free_memory=dict, measure=measure)
seer.network.operators.worker_pool._PROGRESS_S = 0
say = lambda text: Path(text).touch()
cases = [OperatorCase("a"), OperatorCase("b")]
WorkerPool(Path(), {"memory_bytes": 80 << 30}, 2, say).run(cases, math.inf)
"""


def assert_ends_with(command, running, **settings):
    """Kill a command once `running` returns its children's pids, and check that they end too."""
    with subprocess.Popen(list(map(str, command)), **settings) as run:
        try:
            wait_until(running)
            children = running()
        finally:
            run.kill()
    try:
        wait_until(lambda: not any(map(is_running, children)), seconds=20)
    finally:
        for pid in filter(is_running, children):
            os.kill(pid, 9)


def test_a_worker_pool_shows_progress_and_if_killed_leaves_no_process(tmp_path):
    (log := tmp_path / "log").touch()

    def running():
        pids = list(map(int, log.read_text().split()))
        return pids if len(pids) == 2 else []

    assert_ends_with([sys.executable, "-c", POOL, log], running, cwd=tmp_path, env=fake_machine())
    assert (tmp_path / "0 of 2 cases").exists()


def test_a_killed_survey_leaves_no_process_on_the_gpu(tmp_path):
    problems = write_problems(tmp_path / "p.csv", [layer(n) for n in range(1, 3000)])
    command = [*SEER, "survey", "--problems", problems, "--out", tmp_path, "--processes", 1]
    log = tmp_path / "log"
    env = fake_machine(handle_log=str(log))
    assert_ends_with(command, lambda: [call["pid"] for call in calls(log)], env=env)
    assert not (tmp_path / "answers.parquet").exists()


def fake_gpu_info(ordinal):
    return gpus.GpuInfo(ordinal, "NVIDIA A100", "GPU-0", (8, 0), 1, 1, 80 << 30, {})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_waiting_for_the_gpu_is_not_in_the_operators_budget(tmp_path, monkeypatch):
    clock, left = SimpleNamespace(now=0), []

    @contextmanager
    def after_an_hour(*_):
        clock.now += 3600
        yield

    monkeypatch.setattr(job, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(job, "acquire_gpu", after_an_hour)
    monkeypatch.setattr(job, "require", lambda *_: None)
    monkeypatch.setattr(job, "preload", lambda _: setattr(clock, "now", 10))
    monkeypatch.setattr(gpus, "find_gpu", fake_gpu_info)
    monkeypatch.setattr(job.WorkerPool, "run", lambda *given: left.append(given[2] - clock.now))
    job.measure_cases([], tmp_path, 1, 60, print)
    assert left == [50]


@pytest.mark.parametrize(
    "line",
    [
        "measure --problems p.csv --out o",
        "survey --problems p.csv --out o",
        "operators measure --cases cases --out o",
        f"sweep {ROOT}/kernels/dense.yaml",
    ],
    ids=lambda line: line.split()[0],
)
def test_windows_is_refused_in_one_line(cli, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    write_problems(tmp_path / "p.csv", [layer()])
    (tmp_path / "cases").write_text('{"source": "a"}\n')
    monkeypatch.setattr("seer.cli.sweep.validate_points", lambda *_: None)
    monkeypatch.setattr("platform.system", lambda: "Windows")
    assert_refused(cli(*line.split()), "only on Linux", status=1)


def test_measuring_code_imports_without_fcntl():
    """`seer paper` takes a limit from it, and runs anywhere."""
    code = (
        "import sys; sys.modules['fcntl'] = None; import seer.measurement.shard, seer.cli.calibrate"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
