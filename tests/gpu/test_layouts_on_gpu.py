"""Channels-last regions on a real GPU: `pytest -m gpu`."""

import pytest
import torch
from torch import nn

import seer.torch
from seer.torch.layouts import trials
from seer.torch.selector import EngineSelector
from tests.torch.checks import assert_close
from tests.torch.conftest import extension_path, fresh_process, isolated_settings  # noqa: F401
from tests.torch.layout_fakes import kernels  # noqa: F401
from tests.torch.regions import *  # noqa: F403
from tests.torch.regions import (
    STEPS,
    Pair,
    WritingAfterNorm,
    assert_same,
    case,
    conv,
    moved,
    run_both,
    step_with_a_write,
    with_one_norm_twice,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_process")]
MEASURE = trials.measure


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture(autouse=True)
def no_engine_is_timed(monkeypatch):
    monkeypatch.setattr(EngineSelector, "refine", lambda *_: None)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_real_times_give_a_plan_with_pytorchs_results(monkeypatch, rank):
    monkeypatch.setattr(trials, "measure", MEASURE)
    blocks = [nn.Sequential(conv(rank, 64), nn.GroupNorm(8, 64), nn.SiLU()) for _ in range(4)]
    size = {1: (8, 64, 32768), 2: (8, 64, 192, 192), 3: (4, 64, 40, 40, 40)}[rank]
    plain, optimized, x = case("cuda", nn.Sequential(*blocks), size, rewrites=False)
    with torch.autocast("cuda", torch.bfloat16):
        run_both(plain, optimized, x, tolerance=3e-2)
    (row,) = seer.torch.summary(optimized).regions
    assert row.basis == "measured" and 0 < row.time_us <= row.pytorch_us


def test_a_norm_that_is_applied_twice_has_pytorchs_second_derivatives(device, norm_calls):
    plain, optimized, x = case(device, with_one_norm_twice())
    run_both(plain, optimized, x)
    norm_calls.clear()

    def derivatives(model):
        inputs = [x.detach().requires_grad_(), *model[1].parameters()]
        first = torch.autograd.grad(model(inputs[0]).square().sum(), inputs, create_graph=True)
        return [*first, *torch.autograd.grad(first[0].square().sum(), inputs)]

    assert_close(derivatives(optimized), derivatives(plain), 1e-3)
    assert len(norm_calls) == 2


@pytest.mark.parametrize("where", ["inside", "result", "argument"])
def test_a_norms_input_may_be_written_under_autocast(device, clock, norm_calls, monkeypatch, where):
    """PyTorch's norm keeps a float32 copy. seer's runs only where it gets a converted one."""
    monkeypatch.setattr("seer.prediction.layouts.MAX_MEMORY_SHARE", 100)
    clock.us = {"group_norm": (4000, 100)} | clock.us
    plain, optimized, x = case(device, WritingAfterNorm(where, is_transposed=False), (2, 8, 9))
    for _ in range(STEPS):
        norm_calls.clear()
        with torch.autocast(device, torch.bfloat16):
            results = [step_with_a_write(model, x.bfloat16()) for model in (optimized, plain)]
        assert_same(*results, 0.1)
    assert moved(optimized) and len(norm_calls) == (where != "inside")


def test_a_region_runs_on_the_current_stream_and_in_a_cuda_graph():
    model = nn.Sequential(Pair(1), nn.GroupNorm(2, 8), Pair(1)).eval()
    plain, optimized, x = case("cuda", model, (2, 8, 99))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(3):
                optimized(x)
        with torch.cuda.graph(graph):
            y = optimized(x)
        x.normal_()
        graph.replay()
        assert_same([y], [plain(x)])
    assert moved(optimized) == {"": 4}


@pytest.mark.parametrize(("rank", "is_training"), [(1, False), (3, False), (3, True)])
def test_inductor_keeps_the_layout(rank, is_training):
    torch.compiler.reset()
    model = nn.Sequential(conv(rank), nn.Tanh(), conv(rank))
    plain, optimized, x = case("cuda", model, (2, 8, 8, 7, 6)[: rank + 2])
    with torch.set_grad_enabled(is_training):
        run_both(plain, torch.compile(optimized, fullgraph=True), x, steps=1)
    summary = seer.torch.summary(optimized)
    assert moved(optimized) == {"0": 2}
    assert {(row.layer, row.problem.layout) for row in summary.rows} == {
        ("0", "nhwc"),
        ("2", "nhwc"),
    }
