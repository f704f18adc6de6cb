"""Rewrites on a real GPU that seer has a model for: `pytest -m gpu`."""

import pytest
import torch
from torch import nn

from seer import Conv
from seer.cuda.tensors import OPERANDS
from seer.rewrites import split
from seer.rewrites.catalog import REWRITES, programs_for
from seer.rewrites.programs import CUDNN_WITH_BIAS
from seer.torch.rewriting.launcher import launcher_for
from tests.rewrites.cases import SMALL_LIMIT, exact_result, random_programs, whole_tensors
from tests.torch.behaviour import kernels  # noqa: F401
from tests.torch.checks import (
    TOLERANCES,
    assert_a_captured_step_replays,
    assert_close,
    plain_and_optimized,
    reasons,
    step,
)
from tests.torch.conftest import extension_path, fresh_process, isolated_settings  # noqa: F401
from tests.torch.direct_kernels import *  # noqa: F403
from tests.torch.rewritten import *  # noqa: F403
from tests.torch.rewritten import chooser_with, plan_of, rewrites_of, rewritten

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_process")]
in_one_way = pytest.mark.parametrize("kernels", ["python"])


@pytest.fixture
def device():
    return "cuda"


def run(program, tensors):
    """Return a program's result on cuDNN's first engine, and the plan."""
    plan = plan_of(program, chooser_with())
    bias = tensors["x"].new_zeros(program.problem.k) if program.method == CUDNN_WITH_BIAS else None
    launcher_for(plan, 0, replay=False)(*tensors.values(), bias)
    return tensors[OPERANDS[program.problem.pass_][2]], plan


@in_one_way
@pytest.mark.parametrize("rewrite", REWRITES)
def test_random_problems_give_the_exact_result_rounded(device, rewrite, monkeypatch):
    monkeypatch.setattr(split, "MAX_ELEMENTS", SMALL_LIMIT)
    for program in random_programs(rewrite, 8):
        tensors = whole_tensors(program.problem, device)
        expected, (result, plan) = exact_result(program.problem, tensors), run(program, tensors)
        error = (result.cpu() - expected).norm()
        assert error <= TOLERANCES[result.dtype] * expected.norm(), (
            plan.candidate,
            program.problem,
        )


@in_one_way
@pytest.mark.parametrize("rewrite", ["matmul=nchw", "matmul=nhwc", "fft"])
def test_fp32_stays_exact_whatever_matmuls_may_do(device, rewrite):
    sizes = {"stride": 64, "k": 64} if rewrite != "fft" else {"groups": 4, "k": 4}
    problem = Conv(n=8, c=4, w=4096, s=64, dtype="fp32", **sizes)
    tensors = whole_tensors(problem, device)
    tensors["x"].normal_(), tensors["w"].normal_()
    before, torch.backends.cuda.matmul.fp32_precision = (
        torch.backends.cuda.matmul.fp32_precision,
        "tf32",
    )
    try:
        result, _ = run(programs_for(problem)[rewrite], tensors)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert_close([result.cpu().double()], [exact_result(problem, tensors)], 1e-5)


@in_one_way
@pytest.mark.parametrize("size", [{"w": 75}, {"w": 1000}, {"h": 15, "w": 18, "r": 9, "s": 9}])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_fft_keeps_a_nan_in_its_sample_and_within_its_workspace(device, size, channels):
    problem = Conv(**{"n": 64, "c": channels, "k": channels, "s": 65, "dtype": "fp16"} | size)
    tensors, program = whole_tensors(problem, device), programs_for(problem)["fft"]
    tensors["x"][1, 0, 5] = torch.nan
    result, _ = run(program, tensors)
    assert result.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [1]
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(program, tensors)
        assert torch.cuda.max_memory_allocated() - before <= program.workspace_bytes + 8192


@pytest.mark.parametrize(
    "rewrite", ["space_to_depth", "fused_bias", "depthwise", "depthwise=direct", "fft"]
)
def test_a_rewrite_follows_the_current_stream_into_a_captured_graph(rewrite):
    plain, optimized, x, picks = rewritten(rewrite, "cuda")
    assert_a_captured_step_replays(plain, optimized, x, warm_up=[optimized] * 4)
    assert rewrites_of(optimized) == picks and "PyTorch ran" not in reasons(optimized)


@in_one_way
def test_a_patch_embedding_is_found_to_be_a_matmul(monkeypatch):
    monkeypatch.setattr(split, "MAX_ELEMENTS", 1 << 31)
    layer = nn.Conv3d(3, 1024, (2, 14, 14), (2, 14, 14)).cuda().bfloat16()
    plain, optimized = plain_and_optimized(layer)
    x = torch.randn(1024, 3, 2, 14, 14, device="cuda").bfloat16()
    for _ in range(3):
        assert_close(step(optimized, x), step(plain, x))
    assert rewrites_of(optimized)["fwd"].startswith("matmul"), reasons(optimized)
