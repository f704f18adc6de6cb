"""Tests of layers that run as rewrites, which both the fake GPU and a real one must pass."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import zip_longest

import pytest
import torch
from torch import nn

import seer.torch
from seer import Conv
from seer.core.problem import PASSES
from seer.plans.pick_file import PickFile, SavedPick, default_path
from seer.plans.rewrite_plans import inner_builder, plan_without_engine
from seer.rewrites import split
from seer.rewrites.catalog import programs_for
from seer.torch import cuda
from seer.torch.calls import DTYPES
from seer.torch.options import OptimizeOptions
from seer.torch.passes import CHANNELS_LAST
from seer.torch.rewriting.tuning import buildable_plans
from seer.torch.selection import choosing
from seer.torch.selector import EngineSelector
from tests.torch.checks import assert_close, plain_and_optimized, reasons, seer_engines, step

LAYERS = {
    "matmul": [
        {"c": 3, "h": 28, "w": 30, "k": 16, "r": 7, "s": 7, "stride": 7, "dtype": "bf16"},
        {"c": 1, "w": 301, "k": 16, "s": 10, "stride": 5, "pad": 2, "dtype": "fp16"},
        {"c": 16, "h": 7, "w": 7, "k": 8, "r": 2, "s": 2, "stride": 2, "transposed": True},
    ],
    "pad_channels": [{"c": 12, "k": 20, "groups": 2, "dtype": "fp16", "layout": "nhwc"}],
    "merge_groups": [{"c": 32, "k": 32, "groups": 8, "dtype": "bf16", "layout": "nhwc"}],
    "space_to_depth": [{"c": 3, "k": 16, "r": 7, "s": 7, "stride": 2, "pad": 3, "layout": "nhwc"}],
    "shuffle": [{"c": 16, "w": 40, "k": 8, "s": 8, "stride": 4, "pad": 2, "transposed": True}],
    "as_2d": [{"c": 8, "d": 5, "k": 8, "t": 3, "pad": 1, "dtype": "bf16"}],
    "fold_width": [{"c": 16, "k": 32, "pad": 1, "dtype": "bf16", "layout": "nhwc"}],
    "depthwise": [
        {"c": 32, "k": 32, "groups": 32, "dtype": "fp16"},
        {"c": 8, "k": 8, "groups": 8, "layout": "nhwc"},
    ],
    "depthwise=direct": [
        {"c": 16, "k": 32, "groups": 16, "stride": 2, "dtype": "bf16", "layout": "nhwc"},
        {"c": 8, "k": 8, "groups": 8, "stride": 2, "transposed": True, "layout": "nhwc"},
    ],
    "fft": [
        {"c": 4, "k": 4, "r": 9, "s": 9, "pad": 4, "groups": 4, "dtype": "fp16"},
        {"c": 4, "w": 150, "k": 6, "s": 64, "pad": 32, "groups": 2},
    ],
    "split": [{"c": 8, "k": 8, "n": 12, "dtype": "fp16"}, {"c": 2, "k": 2, "h": 1500, "n": 1}],
    "fused_bias": [
        {"c": 16, "k": 16, "dtype": "fp16", "layout": name} for name in ("nchw", "nhwc")
    ],
}


def problem_of(fields):
    is_1d = "w" in fields and "h" not in fields
    usual = {"n": 2, "dtype": "tf32"} | ({} if is_1d else {"h": 12, "w": 12, "r": 3, "s": 3})
    return Conv(**usual | fields)


def layer_and_input(problem, device):
    kind = f"Conv{'Transpose' * problem.transposed}{problem.ndim}d"
    geometry = {"stride": problem.stride, "padding": problem.pad, "groups": problem.groups}
    layer = getattr(nn, kind)(problem.c, problem.k, problem.filter_size, **geometry)
    x = torch.randn(problem.n, problem.c, *problem.input_size)
    form = {"device": device, "dtype": DTYPES[problem.dtype]}
    if problem.layout == "nhwc":
        form["memory_format"] = CHANNELS_LAST[x.dim()]
    return layer.to(**form), x.to(**form)


def chooser_with(**options):
    with cuda.on_device(0):
        return EngineSelector(OptimizeOptions(**options)).chooser(0)


def plan_of(program, chooser, deterministic=False):
    """Return a program's plan on the first engine of cuDNN's list."""
    with cuda.on_device(0):
        builder = chooser.builder(program.problem, deterministic)
        if not program.uses_engine:
            return plan_without_engine(builder, program)
        inner = inner_builder(builder, program)
        return next(buildable_plans(program, inner, inner.listed_engines))


def save_picks(programs, deterministic=False):
    """Save programs as the picks of their problems, and return the candidate of each pass."""
    chooser, candidates = chooser_with(), {}
    for program in filter(None, programs):
        problem, plan = program.problem, plan_of(program, chooser, deterministic)
        builder = chooser.builder(problem, deterministic)
        key = chooser.picks.keys(builder, chooser.may_fuse_bias(problem))[0]
        PickFile(default_path()).add(key, SavedPick(plan.candidate, 1, 1e9, 1e9, 0, False))
        candidates[problem.pass_] = plan.candidate
    return candidates


def programs_by_pass(rewrite, problem):
    """Return a rewrite's programs, in sets of at most one for each pass."""
    problems = [replace(problem, pass_=name) for name in PASSES]
    found = [programs_for(item, with_bias=True).items() for item in problems]
    return list(zip_longest(*([it for name, it in f if name.startswith(rewrite)] for f in found)))


def rewritten(rewrite, device, deterministic=False):
    """Return a plain layer, a copy that runs only saved rewrites, an input, and the picks."""
    problem = problem_of(LAYERS[rewrite][0])
    picks = save_picks(programs_by_pass(rewrite, problem)[0], deterministic)
    layer, x = layer_and_input(problem, device)
    return *plain_and_optimized(layer, measure=0), x, picks


def rewrites_of(model):
    return {name: it for name, it in seer_engines(model).items() if not it.startswith("eng")}


@pytest.fixture(autouse=True)
def small_layers_count(monkeypatch):
    """Small layers are split, and have a choice of their own for a bias."""
    monkeypatch.setattr(split, "MAX_ELEMENTS", 10_000)
    monkeypatch.setattr(choosing, "_BYTES_PER_US_AND_SM", 1e-2)
    programs_for.cache_clear()
    yield
    programs_for.cache_clear()


@pytest.mark.parametrize("rewrite", LAYERS)
def test_a_saved_rewrite_runs_and_gives_pytorchs_results_and_strides(device, rewrite):
    for problem in map(problem_of, LAYERS[rewrite]):
        sets = programs_by_pass(rewrite, problem)
        assert sets
        for programs in sets:
            picks, (layer, x) = save_picks(programs), layer_and_input(problem, device)
            plain, optimized = plain_and_optimized(layer, measure=0)
            for _ in range(4):  # The last calls are the extension's.
                results, expected = step(optimized, x.normal_()), step(plain, x)
                assert_close(results, expected)
                assert [it.stride() for it in results] == [it.stride() for it in expected]
            assert picks.items() <= rewrites_of(optimized).items(), reasons(optimized)
            assert "PyTorch ran" not in reasons(optimized)


@pytest.mark.parametrize("rewrite", ["merge_groups", "fused_bias", "depthwise=direct"])
def test_a_rewrite_follows_changes_of_the_weights(device, rewrite):
    plain, optimized, x, _ = rewritten(rewrite, device)
    for _ in range(6):
        for own, other in zip(optimized.parameters(), plain.parameters(), strict=True):
            other.data.copy_(own.data.normal_(0, 0.1))
        assert_close(step(optimized, x), step(plain, x))


@pytest.mark.parametrize("rewrite", ["space_to_depth", "fft"])
def test_threads_share_a_rewrite(device, rewrite):
    plain, optimized, x, picks = rewritten(rewrite, device)
    inputs = [torch.randn_like(x) for _ in range(12)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda item: step(optimized, item), inputs))
    for item, result in zip(inputs, results, strict=True):
        assert_close(result, step(plain, item))
    assert rewrites_of(optimized) == picks


@pytest.mark.parametrize("rewrite", ["matmul", "merge_groups", "fft", "depthwise=direct"])
def test_under_determinism_a_saved_rewrite_repeats_itself_exactly(device, rewrite):
    _, optimized, x, picks = rewritten(rewrite, device, deterministic=True)
    torch.backends.cudnn.deterministic = True
    first, *others = (step(optimized, x) for _ in range(5))
    assert all(all(map(torch.equal, first, other)) for other in others)
    assert rewrites_of(optimized) == picks


def test_a_bias_that_is_not_aligned_is_left_to_pytorch(device):
    plain, optimized, x, _ = rewritten("fused_bias", device)
    for _ in range(4):
        step(optimized, x)
    optimized.bias.data = torch.cat([plain.bias[:1], plain.bias]).data[1:]
    assert_close(step(optimized, x), step(plain, x))
    assert "not aligned" in reasons(optimized)


def test_a_fused_bias_may_go_be_strided_or_have_another_dtype(device):
    plain, optimized, x, picks = rewritten("fused_bias", device)
    strided = torch.randn(32, device=device).half()[::2]
    for bias in (plain.bias.data, None, strided, strided[:1].expand(16), strided.float(), strided):
        plain.bias = optimized.bias = None if bias is None else nn.Parameter(bias)
        if bias is not None and bias.dtype != x.dtype:
            with pytest.raises(RuntimeError, match="should be the same"):
                optimized(x)
            continue
        for _ in range(4):
            assert_close(step(optimized, x), step(plain, x))
    candidates = {row.candidate for row in seer.torch.summary(optimized).rows}
    assert picks["fwd"] in candidates and "PyTorch ran" not in reasons(optimized)


def test_the_switch_ignores_saved_rewrites(device):
    plain, optimized, x, picks = rewritten("merge_groups", device)
    seer.torch.optimize(plain, rewrites=False)
    for _ in range(3):
        step(plain, x), step(optimized, x)
    assert (rewrites_of(plain), rewrites_of(optimized)) == ({}, picks)
