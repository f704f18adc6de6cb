"""seer.torch and `seer tune` on a real GPU that seer has a model for: `pytest -m gpu`."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import seer.plans
import seer.torch
from seer.prediction.gains import MIN_GAIN_US
from seer.torch import dispatch
from tests.conftest import run_seer
from tests.torch.behaviour import *  # noqa: F403
from tests.torch.behaviour import layer_case
from tests.torch.checks import (
    assert_a_captured_step_replays,
    assert_close,
    plain_and_optimized,
    reasons,
    seer_engines,
    step,
)
from tests.torch.conftest import extension_path, fresh_process, isolated_settings  # noqa: F401
from tests.torch.scope import *  # noqa: F403

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_process")]


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture
def backend(kernels):
    return "inductor" if kernels == "extension" else "aot_eager"


def grouped(**settings):
    """Return a plain and an optimized layer, and an input, for which cuDNN's default is poor."""
    layer = nn.Conv2d(408, 408, 3, padding=1, groups=17, bias=False).cuda().half()
    x = torch.randn(96, 408, 14, 14, device="cuda").half()
    last = {"memory_format": torch.channels_last}
    return *plain_and_optimized(layer.to(**last), rewrites=False, **settings), x.to(**last)


@pytest.mark.parametrize("filter_size", [1, 12])
def test_one_output_channel_gives_pytorchs_strides(filter_size):
    plain, optimized = plain_and_optimized(nn.Conv2d(32, 1, filter_size).cuda(), dynamic=True)
    x = torch.randn(32, 32, 12, 12, device="cuda").contiguous(memory_format=torch.channels_last)
    results, expected = step(optimized, x), step(plain, x)
    assert [item.stride() for item in results] == [item.stride() for item in expected]


def test_one_cudnn_serves_both():
    plain, optimized, x = grouped()
    assert_close(step(optimized, x), step(plain, x))
    assert seer_engines(optimized)
    lines = Path("/proc/self/maps").read_text().splitlines()
    assert len({line.split()[-1] for line in lines if "/libcudnn.so" in line}) == 1


def test_calls_go_to_the_current_stream():
    plain, optimized, x = grouped()
    expected, late = step(plain, x), torch.zeros_like(x)
    for _ in range(4):
        step(optimized, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        results = step(optimized, late.copy_(x))
    torch.cuda.synchronize()
    assert_close(results, expected)


def test_a_new_thread_may_begin_with_a_known_shape():
    plain, optimized, x = grouped(dynamic=True)

    def infer():
        with torch.no_grad():
            return optimized(x)

    for _ in range(4):
        infer()
    with ThreadPoolExecutor(1) as pool:
        assert_close([pool.submit(infer).result()], [plain(x)])
    assert "fwd" in seer_engines(optimized)


@pytest.mark.parametrize("warmed", [True, False])
def test_a_captured_graph_replays(warmed, tmp_path):
    plain, optimized, x = grouped(measure=3, picks=tmp_path / "picks.jsonl")
    assert_a_captured_step_replays(plain, optimized, x, warm_up=[optimized if warmed else plain])
    assert bool(seer_engines(optimized)) == warmed == (tmp_path / "picks.jsonl").exists()
    assert ("capture" in reasons(optimized)) != warmed


@pytest.mark.parametrize("predictor", [None, False])
def test_compiled_with_cuda_graphs(predictor):
    torch.compiler.reset()
    plain, optimized, x = grouped(predictor=predictor)
    compiled = torch.compile(nn.Sequential(optimized), mode="reduce-overhead", fullgraph=True)
    for _ in range(7):
        assert_close([item.clone() for item in step(compiled, x.normal_())], step(plain, x))
    rows = seer.torch.summary(optimized).rows
    assert {row.basis for row in rows} == {"predicted" if predictor is None else "measured"}
    assert seer_engines(optimized) or predictor is False


@pytest.mark.parametrize("kernels", ["extension"])
def test_compiled_training_asks_python_once_a_step(monkeypatch):
    torch.compiler.reset()
    (plain, first, x), (next_plain, second, _) = grouped(), grouped()
    plain, optimized = nn.Sequential(plain, next_plain), nn.Sequential(first, second)
    compiled = torch.compile(seer.torch.optimize(optimized, rewrites=False), fullgraph=True)
    expected, asked, known_route = step(plain, x), [], dispatch.known_route
    monkeypatch.setattr(dispatch, "known_route", lambda *a: asked.append(a) or known_route(*a))
    for _ in range(8):
        asked.clear()
        assert_close(step(compiled, x), expected)
    assert len(asked) == 1 and seer_engines(optimized)


def test_with_benchmark_on_the_flag_stays_and_seer_still_runs():
    plain, optimized, x = grouped()
    expected = step(plain, x)
    torch.backends.cudnn.benchmark = True
    with torch.no_grad():
        assert_close([optimized(x)], expected[:1])
    assert seer_engines(optimized) and torch.backends.cudnn.benchmark


def test_without_a_model_the_second_step_times_and_a_restart_does_not():
    plain, optimized, x = grouped(predictor=False)
    state = torch.cuda.get_rng_state()
    for _ in range(3):
        assert_close(step(optimized, x), step(plain, x))
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert {row.basis for row in seer.torch.summary(optimized).rows} == {"measured"}
    _, restarted, _ = grouped(predictor=False)
    step(restarted, x)
    assert seer.torch.summary(restarted).hits > 0


def test_verify_finds_the_changed_layer_and_no_difference():
    _, optimized, x = grouped()
    report = seer.torch.verify(optimized, x.requires_grad_())
    assert report.changed_layers == ("",)
    assert max(report.output_difference, report.gradient_difference) < 5e-3


def test_a_workspace_that_finds_no_memory_leaves_the_call_to_pytorch():
    plain, optimized, x = layer_case("cuda")
    for _ in range(4):
        step(optimized, x)
    for route in optimized._seer.routes.values():
        for launcher in filter(None, route.launchers()):
            launcher.plan.workspace_bytes = launcher.description.workspace_bytes = 1 << 42
    assert_close(step(optimized, x), step(plain, x))
    assert "found no memory" in reasons(optimized)


def test_a_workspace_limit_bounds_the_memory():
    layer, x = nn.Conv2d(64, 64, 3, padding=1).cuda(), torch.randn(32, 64, 56, 56, device="cuda")
    peaks = []
    for model in plain_and_optimized(layer, workspace=0):
        with torch.no_grad():
            model(x)  # The first call may time rewrites, on tensors of its own.
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            model(x)
        peaks.append((torch.cuda.max_memory_allocated() - before) / x.nbytes)
    assert peaks[1] < 1.1 < peaks[0]


def test_depthwise_layers_are_timed_unless_measure_is_zero():
    layer = nn.Conv2d(32, 32, 3, padding=1, groups=32).cuda()
    x = torch.randn(2, 32, 512, 512, device="cuda")
    plain, optimized = plain_and_optimized(layer, measure=0)
    step(optimized, x)
    assert "kernel of its own" in reasons(optimized)
    seer.torch.optimize(optimized)
    for _ in range(3):
        assert_close(step(optimized, x), step(plain, x))
    assert {row.basis for row in seer.torch.summary(optimized).rows} == {"measured"}


def test_tune_measures_what_optimize_then_finds(tmp_path):
    problem = "96,408,14,14,408,3,3,1,17,fp16,nhwc"
    rows = "".join(f"{problem},{name}\n" for name in ("fwd", "dgrad", "wgrad"))
    (tmp_path / "p.csv").write_text("n,c,h,w,k,r,s,pad,groups,dtype,layout,pass\n" + rows)
    done = run_seer("tune", "--problems", tmp_path / "p.csv", "--format=json", "--no-rewrites")
    assert done.returncode == 0, done.stderr
    tuned = {row["pass"]: row for row in json.loads(done.stdout)}
    plain, optimized, x = grouped(predictor=False)
    assert_close(step(optimized, x), step(plain, x))
    assert seer.torch.summary(optimized).hits == 3
    step(optimized, x)  # An engine that is compiled at run time takes over at the second call.
    assert seer_engines(optimized)
    for row in seer.torch.summary(optimized).rows:
        pick = tuned[row.problem.pass_]
        assert row.candidate == (pick["candidate"] if pick["gain_us"] > MIN_GAIN_US else "pytorch")
        if row.candidate != "pytorch":
            (predicted,) = seer.predict(row.problem, candidate=row.candidate)
            assert row.time_us == pytest.approx(predicted.time_us, rel=0.5)


@pytest.mark.parametrize("settings", [{}, {"dynamic": True}, {"measure": 2}])
@pytest.mark.parametrize(("batch", "filter_size"), [(1, 11), (32, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_odd_number_of_groups_of_four_gets_a_safe_engine(batch, filter_size, settings, dtype):
    layer = nn.Conv2d(92, 92, filter_size, padding=filter_size // 2, groups=23).to("cuda", dtype)
    layer = layer.to(memory_format=torch.channels_last)
    plain, optimized = plain_and_optimized(layer, picks=False, rewrites=False, **settings)
    x = torch.randn(batch, 92, 28, 28, device="cuda", dtype=dtype)
    expected = step(plain.double(), x.double())  # On tensor cores, it could write past its result.
    for _ in range(3):
        assert_close([item.double() for item in step(optimized, x)], expected, 3e-2)
    engine = seer_engines(optimized)["wgrad"].split("_")[0]
    assert engine not in ("eng9", "eng10", "eng23", "eng30")


def replays(layer):
    choices = [choice for route in layer._seer.routes.values() for choice in route.choices.values()]
    return sum(choice.launcher.replays for choice in choices if choice.launcher)


@pytest.mark.parametrize("side_stream", [False, True])
def test_replayed_calls_see_new_values(side_stream):
    plain, optimized, x = grouped()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        for _ in range(8):
            torch.cuda._sleep(20_000_000)
            assert_close(step(optimized, x.normal_()), step(plain, x))
    assert replays(optimized) >= 6


def test_the_extension_launches_the_replays(kernels):
    plain, optimized, x = grouped()
    with torch.no_grad():
        for _ in range(20):
            assert_close([optimized(x.normal_())], [plain(x)])
    (route,) = optimized._seer.routes.values()
    assert (route.launchers()[0].description.replayed_calls >= 8) == (kernels == "extension")


def test_a_model_may_be_freed_during_a_capture():
    plain, optimized, x = grouped()
    with torch.no_grad():
        for _ in range(6):
            optimized(x), plain(x)
        assert replays(optimized)
        launchers = [route.launchers() for route in optimized._seer.routes.values()]
        del optimized
        seer.torch.kernels._in_use.clear()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            launchers.clear()
            y = plain(x)
        graph.replay()
        assert_close([y], [plain(x)])


def test_another_thread_may_synchronize_while_calls_are_captured():
    _, optimized, x = grouped()
    # With more calls that cannot be captured, the launcher would rightly return to PyTorch.
    inputs, done = [x.clone() for _ in range(50)], threading.Event()

    def keep_waiting():
        while not done.wait(1e-4):
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool, torch.no_grad():
        other = pool.submit(keep_waiting)
        try:
            for given in inputs:
                for _ in range(3):
                    optimized(given)
        finally:
            done.set()
        other.result()
        for given in inputs:
            optimized(given)
    assert replays(optimized) >= 45
