"""The measuring code on a real GPU: `pytest -m gpu`."""

import itertools
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from seer import Conv
from seer.core.candidates import ALGORITHMS
from seer.core.problem import DTYPES, LAYOUTS, PASSES
from seer.cuda import cudnn
from seer.cuda.blocking_kernel import BlockingKernel
from seer.cuda.device import Device
from seer.cuda.gpus import find_gpu
from seer.cuda.legacy_api import LegacyProblem
from seer.cuda.operands import Operands
from seer.cuda.sensors import SensorSampler
from tests.conftest import read_shard, run_seer

pytestmark = pytest.mark.gpu

HEADER = "n,c,d,h,w,k,t,r,s,stride,pad,dilation,groups,transposed,output_pad,dtype,layout,pass\n"
SHAPES = [
    "3,8,,,77,12,,,5,2,3,2,2,0,0",
    "2,6,,13,17,9,,3,2,2x1,1x0,1x2,1,0,0",
    "2,8,,7,9,4,,4,3,2,1,1,2,1,1x0",
    "2,4,5,6,7,8,2,3,3,1x2x1,1,1,1,0,0",
]
PLAIN = "16,32,,28,28,32,,3,3,1,1,1,1,0,0,tf32,nchw,fwd\n"


def measure(folder, rows, *arguments, env=None):
    folder.mkdir(exist_ok=True)
    (folder / "problems.csv").write_text(HEADER + rows)
    done = run_seer(
        "measure", "--problems", folder / "problems.csv", "--out", folder, *arguments, env=env
    )
    assert done.returncode == 0, done.stderr
    assert "instead" not in done.stderr
    return folder


@pytest.fixture(scope="module")
def with_cupti(tmp_path_factory):
    kinds = itertools.product(SHAPES, DTYPES, LAYOUTS, PASSES)
    rows = "".join(",".join(kind) + "\n" for kind in kinds)
    too_large = "4096,1024,,128,128,1024,,1,1,1,0,1,1,0,0,fp32,nhwc,fwd\n"
    arguments = ("--engines", 4, "--later-engines", 0, "--test-engines", 4)
    return measure(tmp_path_factory.mktemp("cupti"), too_large + rows + PLAIN, *arguments)


def plain_rows(folder):
    rows = read_shard(folder)
    plain = rows[(rows["n"] == 16) & (rows["level"] == "algo") & (rows["status"] == "ok")]
    return plain.set_index("candidate")


def assert_same_times(rows, usual):
    """nsys lengthens a short call on several streams, such as FFT_TILING, by up to a sixth."""
    ratio = rows["time_us"] / usual["time_us"]
    assert 0.95 < ratio.median() < 1.05 and ratio.between(0.75, 1.33).all(), ratio


def test_every_kind_of_problem_matches_the_reference(with_cupti):
    rows = read_shard(with_cupti)
    small = rows[rows["n"] < 16]
    ran = small[small["time_us"].notna()]
    assert set(ran["status"]) == {"ok"}
    assert ran.groupby("level")["problem_id"].nunique().to_dict() == {"algo": 96, "engine": 96}
    assert ran[ran["dtype"] == "fp32"]["output_error"].max() < 1e-3
    assert ran["sm_clock_mhz"].min() > 100
    kernels = read_shard(with_cupti, "kernels")
    assert not kernels["name"].str.startswith("seer_").any()
    assert kernels["calls"].sum() == rows["launches"].sum()


def test_a_problem_larger_than_the_gpu_is_a_row(with_cupti):
    rows = read_shard(with_cupti)
    assert "no_memory" in set(rows[rows["n"] == 4096]["status"])
    assert set(rows[rows["n"] == 4096]["status"]) <= {"no_memory", "unsupported", "skipped"}


def test_events_with_a_cold_cache_are_a_little_slower(with_cupti, tmp_path):
    measure(tmp_path, PLAIN, "--profiler", "events", "--level", "algo", "--cold-cache")
    ratio = plain_rows(tmp_path)["time_us"] / plain_rows(with_cupti)["time_us"]
    assert ratio.between(1, 2.5).all(), ratio


@pytest.mark.skipif(not shutil.which("nsys"), reason="needs nsys")
def test_nsys_gives_the_same_tables(with_cupti, tmp_path):
    measure(tmp_path, PLAIN, "--profiler", "nsys", "--level", "algo")
    assert_same_times(plain_rows(tmp_path), plain_rows(with_cupti))
    key = ["problem_id", "candidate", "name", "calls", "grid_x", "registers", "shared_bytes"]
    traced = read_shard(tmp_path, "kernels")[key]
    assert len(traced.merge(read_shard(with_cupti, "kernels")[key].drop_duplicates())) == len(
        traced
    )


def test_libcupti_alone_gives_the_same_tables(with_cupti, tmp_path):
    """`LibraryControls`, as under CUDA 12, where there is no cupti-python."""
    (tmp_path / "cupti.py").write_text("open(__file__ + '.tried', 'w').close()\nraise ImportError")
    site = [str(tmp_path), os.environ.get("PYTHONPATH", "")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(site)}
    arguments = ("--level", "algo", "--device", "any")
    direct = plain_rows(measure(tmp_path / "shard", PLAIN, *arguments, env=env))
    assert (tmp_path / "cupti.py.tried").exists() or cudnn.library().cuda_major == 12
    usual = plain_rows(with_cupti)
    assert set(direct["profiler"]) == {"cupti"}
    assert direct["launches"].equals(usual["launches"])
    assert_same_times(direct, usual)


def test_a_survey_agrees_with_what_was_measured(with_cupti, tmp_path):
    (tmp_path / "problems.csv").write_text(HEADER + PLAIN)
    arguments = ("--problems", tmp_path / "problems.csv", "--out", tmp_path, "--device", "any")
    done = run_seer("survey", *arguments)
    assert done.returncode == 0, done.stderr
    result = read_shard(tmp_path, "answers").iloc[0]
    for name, size in plain_rows(with_cupti)["workspace_bytes"].items():
        assert size <= result[f"workspace_bytes_{ALGORITHMS['fwd'].index(name)}"] <= 1.02 * size
    assert result["listed"].startswith("eng")


def test_a_run_survives_a_fault_and_a_hang(tmp_path):
    site = [str(Path(__file__).parent / "site"), os.environ.get("PYTHONPATH", "")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(site)}
    measure(tmp_path, PLAIN, "--level", "algo", "--threads", 0, "--timeout", "2s", env=env)
    status = read_shard(tmp_path).set_index("candidate")["status"]
    assert list(status[["GEMM", "FFT", "IMPLICIT_GEMM"]]) == ["fault", "timeout", "ok"]


@pytest.fixture(scope="module")
def device():
    cudnn.preload_dependencies()
    return Device(find_gpu(0))


def test_the_check_catches_an_unwritten_and_a_wrong_result(device):
    shape = {"n": 4, "c": 8, "h": 12, "w": 12, "k": 8, "r": 3, "s": 3, "dtype": "fp32"}
    right, other = Conv(**shape, pad=1), Conv(**shape, pad=2, dilation=2)
    operands, handle = Operands(device), cudnn.library().new_handle(device.stream.ptr)
    operands.load(right)
    errors = []
    for conv in (None, other, right):
        operands.poison()
        if conv:
            problem = LegacyProblem(conv)
            size = problem.workspace_bytes(handle, 0)
            problem.bind(0, size, handle, operands.pointers, operands.workspace(right, size))()
        errors.append(operands.result_error())
    assert math.isnan(errors[0])
    assert errors[1] > 0.5
    assert errors[2] < 1e-5
    end = operands.pointers["y"] + 4 * right.n * right.k * math.prod(right.output_size)
    device.runtime.memsetAsync(end, 0, 4, device.stream.ptr)
    assert math.isnan(operands.result_error())


def test_the_blocking_kernel_times_out_by_itself(device):
    blocker = BlockingKernel(device)
    with blocker.block(0.01):
        device.synchronize()
    assert blocker.timed_out
    with blocker.block(5):
        time.sleep(0.01)
        assert not device.stream.done
    device.synchronize()
    assert not blocker.timed_out


def test_a_busy_neighbour_is_noticed(device):
    sensors = SensorSampler(device.gpu.uuid)
    sensors.start()
    work = "import cupy\nx = cupy.ones(1 << 27, 'f')\nwhile True:\n x += 1; x[0].get()"
    with subprocess.Popen([sys.executable, "-c", work]) as neighbour:
        try:
            end = time.monotonic() + 10
            while time.monotonic() < end and "busy_gpu" not in sensors.since(time.monotonic())[1]:
                time.sleep(0.1)
            assert "busy_gpu" in sensors.since(time.monotonic() - 1)[1]
        finally:
            neighbour.kill()
