"""Plans and the timing of engines on a real GPU that seer has a model for: `pytest -m gpu`."""

import dataclasses
import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import seer.plans
from seer import Conv
from seer.core.candidates import parse_engine
from seer.cuda import cudnn, deviceless, driver, loader
from seer.cuda.tensors import OPERANDS, conv_tensor_layouts
from seer.plans import tuning
from seer.plans.builder import PlanBuilder, PlanConstraints
from seer.plans.testbed import open_testbed
from seer.torch import autotuner, gpus, native
from seer.torch.calls import DTYPES
from seer.torch.options import OptimizeOptions
from tests.conftest import ROOT
from tests.plans.conftest import pick_file  # noqa: F401

pytestmark = pytest.mark.gpu

CONV = Conv(n=32, c=64, h=56, w=56, k=128, r=3, s=3, pad=1, dtype="fp16", layout="nhwc")
PROBLEMS = [
    CONV,
    dataclasses.replace(CONV, dtype="bf16", layout="nchw", pass_="wgrad"),
    Conv(n=8, c=128, w=2000, k=64, s=4, stride=2, transposed=True, dtype="tf32", pass_="dgrad"),
]


def of_another_cudnn(conv):
    """Return this GPU's predictions as if another cuDNN's model had made them."""
    predictions = seer.predict(conv, level="engine")
    return [dataclasses.replace(item, cudnn_version="9.0.0") for item in predictions]


def relative_error(plan, conv):
    """Run a plan on random tensors, and compare its result with PyTorch's."""
    tensors = {
        name: torch.empty_strided(*layout, dtype=DTYPES[conv.dtype], device="cuda").normal_(0, 0.1)
        for name, layout in conv_tensor_layouts(conv).items()
    }
    expected = native.run(conv, **tensors).float()
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    plan.run(*(tensors[name].data_ptr() for name in "xwy"), workspace.data_ptr())
    return float((tensors[OPERANDS[conv.pass_][2]] - expected).norm() / expected.norm())


def test_a_plan_runs_on_cupy_arrays():
    import cupy

    plan = seer.plans.Planner().plan(CONV, seer.predict(CONV, level="engine"))
    x, w = cupy.ones((32, 56, 56, 64), "float16"), cupy.ones((128, 3, 3, 64), "float16")
    y = cupy.empty((32, 56, 56, 128), "float16")
    workspace = cupy.empty(plan.workspace_bytes, "uint8")
    plan.run(x.data.ptr, w.data.ptr, y.data.ptr, workspace.data.ptr)
    assert (y[:, 1:-1, 1:-1] == 9 * 64).all() and (y[:, 0, 0] == 4 * 64).all()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_c_example_runs_a_pick(tmp_path):
    library = loader.wheel_library("libcudnn.so.9")
    flags = [f"-I{library.parent.parent / 'include'}", f"-L{library.parent}", "-l:libcudnn.so.9"]
    source, program = ROOT / "examples" / "run_pick.c", tmp_path / "run_pick"
    link = f"-Xlinker=-rpath={library.parent}"
    subprocess.run(["nvcc", source, "-o", program, *flags, link], check=True)
    conv = Conv(n=32, c=64, h=56, w=56, k=128, r=3, s=3, pad=1, layout="nhwc")
    picks = [item.candidate for item in seer.predict(conv, level="engine", top=3)]
    done = subprocess.run([program, "eng999", *picks], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr == "refused: eng999\n"
    assert done.stdout.startswith(f"{picks[0]}, ") and done.stdout.endswith(": 128\n")


def test_a_blocked_stream_hides_the_hosts_time():
    driver.ensure_context(0)
    driver.block_stream(1)
    before = driver.Event()
    driver.block_stream(50_000)
    start = driver.Event()
    time.sleep(0.005)
    (end := driver.Event()).synchronize()
    assert before.elapsed_time(start) > 45 and start.elapsed_time(end) < 1


@pytest.mark.parametrize("conv", PROBLEMS, ids=lambda conv: conv.dtype)
def test_proposals_are_timed_and_saved(conv, pick_file):  # noqa: F811
    picks = of_another_cudnn(conv)
    plan = seer.plans.Planner().plan(conv, picks)
    assert plan.basis == "measured"
    assert relative_error(plan, conv) < 0.02
    line = json.loads(pick_file.read_text())
    assert line["time_us"] <= line["pytorch_us"]
    assert line["time_us"] == pytest.approx(picks[0].time_us, rel=0.5, abs=10)
    again = seer.plans.Planner().plan(conv, picks)
    assert (again.candidate, again.basis) == (plan.candidate, "saved")


@pytest.mark.parametrize("conv", PROBLEMS, ids=lambda conv: conv.dtype)
def test_the_check_tells_a_right_result_from_none(conv):
    planner = seer.plans.Planner()
    baseline, other = planner.plan(conv), planner.plan(conv, seer.predict(conv, level="engine")[1:])
    with open_testbed(0, conv, baseline) as testbed:
        testbed.run_baseline()
        error, right = testbed.compare(testbed.bind(other))
        assert right.maximum > 1
        assert error.euclidean < tuning._TOLERANCES[conv.dtype] * right.euclidean
        assert not testbed.compare(lambda: None)[0].euclidean < right.euclidean


def test_a_new_thread_can_time():
    with ThreadPoolExecutor(1) as pool:
        plan = pool.submit(seer.plans.Planner().plan, CONV, of_another_cudnn(CONV)).result()
    assert plan.basis == "measured"


@pytest.mark.parametrize("predictor", [True, False])
def test_automatic_timing_beats_pytorch_where_cudnns_choice_is_poor(predictor):
    conv = dataclasses.replace(CONV, n=96, c=408, h=14, w=14, k=408, groups=17)
    torch.cuda.synchronize()
    gpu = gpus.open_gpu(0, predictor)._replace(is_exact=False)
    builder = PlanBuilder(gpu.handle, conv, PlanConstraints())
    state = torch.cuda.get_rng_state()
    pick, plan, is_steady, _ = autotuner.tune(builder, 0, gpu, OptimizeOptions(measure=None))
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert is_steady and (plan or not predictor)
    if plan:
        assert pick.gain_us > 0 and relative_error(plan, conv) < 0.01


def test_plans_build_for_a_gpu_that_is_only_described():
    cudnn.preload_dependencies()
    graph = deviceless.DevicelessGraph(CONV, deviceless.describe_device(deviceless.H100))
    assert graph.plan(graph.configure(parse_engine("eng0"))).descriptor.pointer
    with pytest.raises(cudnn.CudnnError):
        graph.configure(parse_engine("eng999"))
