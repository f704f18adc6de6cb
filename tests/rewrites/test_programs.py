"""Every rewrite against PyTorch on the CPU, with PyTorch in place of the inner problem's engine."""

import pytest
import torch

from seer import Conv
from seer.core.problem import as_cudnn_runs_it, element_bytes, element_counts
from seer.cuda.tensors import OPERANDS, conv_tensor_layouts
from seer.rewrites import fft, split
from seer.rewrites.catalog import REWRITES, programs_for
from seer.rewrites.programs import FFT, Convolve, Copy
from seer.rewrites.sizes import extents
from seer.torch import cuda
from seer.torch.rewriting import steps
from tests.rewrites.cases import SMALL_LIMIT, exact_result, random_programs, whole_tensors

ROUNDS = 60


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """Temporaries start as NaN, so that one which is read before it is written shows."""

    def empty(sizes, strides, dtype):
        return torch.empty_strided(sizes, strides, dtype=dtype).fill_(torch.nan)

    def native_depthwise(conv, x, w, y):
        return exact_result(conv, {"x": x, "w": w, "y": y}).to(x.dtype)

    torch.manual_seed(0)
    monkeypatch.setattr(cuda, "empty", empty)
    monkeypatch.setattr(steps, "_native_depthwise", native_depthwise)
    monkeypatch.setattr(split, "MAX_ELEMENTS", SMALL_LIMIT)
    monkeypatch.setattr(fft, "_PART_BYTES", 20_000)
    yield
    programs_for.cache_clear()


def run(program, tensors):
    """Return a program's result. Like cuDNN, its engine goes by addresses alone."""
    inner = program.inner

    def engine(*starts):
        assert not any(item.data_ptr() % 16 for item in starts)
        layouts = conv_tensor_layouts(inner).items()
        packed = {name: it.as_strided(*at) for it, (name, at) in zip(starts, layouts, strict=True)}
        packed[OPERANDS[inner.pass_][2]].copy_(exact_result(inner, packed))

    steps.run(program, list(tensors.values()), engine if program.uses_engine else None)
    return tensors[OPERANDS[program.problem.pass_][2]]


@pytest.mark.parametrize("rewrite", REWRITES)
def test_the_result_is_the_exact_one_rounded_once(rewrite):
    programs = random_programs(rewrite, ROUNDS)
    for program in programs:
        problem, tensors = program.problem, whole_tensors(program.problem)
        operands = [tensors[name].clone() for name in OPERANDS[problem.pass_][:2]]
        expected, result = exact_result(problem, tensors), run(program, tensors)
        assert all(map(torch.equal, operands, map(tensors.get, OPERANDS[problem.pass_])))
        assert program.inner.dtype == problem.dtype
        if program.method == FFT:
            rounding = torch.finfo(result.dtype).eps / 2 * expected.abs()
            assert ((result - expected).abs() <= rounding + 2e-6 * expected.abs().max()).all()
        else:
            assert torch.equal(result, expected.to(result.dtype)), (program.name, problem)
    passes = {as_cudnn_runs_it(program.problem).pass_ for program in programs}
    only = {"shuffle": {"dgrad"}, "fused_bias": {"fwd"}, "fold_width": {"fwd", "dgrad"}}
    assert passes == only.get(rewrite, {"fwd", "dgrad", "wgrad"})


def allowed_spread(program, reached):
    """Return the results that a NaN may reach, given those that it reaches in a convolution."""
    conv, rewrite = as_cudnn_runs_it(program.problem), program.name.partition("=")[0]
    reached = reached.view(*reached.shape[:2], *[1] * (reached.dim() == 3), *reached.shape[2:])
    if rewrite == "merge_groups":
        merged = reached.unflatten(1, (program.inner.groups, -1))
        return merged.any(2, keepdim=True).expand_as(merged)
    if rewrite == "fft":
        groups = reached.flatten(1).unflatten(1, (conv.groups, -1))
        return groups.any(2, keepdim=True).expand_as(groups)
    if rewrite == "fold_width":
        gaps = (conv.dilation[-1] > 1) * (extents(conv)[-1] - 1)
        for _ in range(2 * int(program.name.partition("=")[2]) - 2 + gaps):
            reached = reached | reached.roll(1, -1) | reached.roll(-1, -1)
    if rewrite in ("space_to_depth", "shuffle"):
        for axis, stride in enumerate(conv.stride, 2):
            for _ in range((stride > 1) * (1 if conv.pass_ == "fwd" else stride - 1)):
                reached = reached | reached.roll(-1 if conv.pass_ == "fwd" else 1, axis)
    return reached


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_nan_or_inf_stays_in_its_sample_and_spreads_no_further_than_stated(rewrite):
    checked = 0
    for i, program in enumerate(random_programs(rewrite, ROUNDS, seed=1)):
        problem, tensors = program.problem, whole_tensors(program.problem)
        if problem.pass_ == "wgrad":
            continue
        source = tensors["x" if problem.pass_ == "fwd" else "y"]
        index = tuple(int(torch.randint(size, ())) for size in source.shape)
        source[index] = [torch.nan, torch.inf][i % 2]
        reached = ~exact_result(problem, tensors).isfinite()
        spread = ~run(program, tensors).isfinite()
        assert spread[reached].all()
        assert spread.flatten(1).any(1).nonzero().flatten().tolist() in ([], [index[0]])
        if reached.any():
            allowed = allowed_spread(program, reached).reshape(spread.shape)
            assert not spread[~allowed].any(), (program.name, problem)
            checked += 1
    assert checked >= 10


@pytest.mark.parametrize("rewrite", REWRITES)
def test_the_workspace_is_what_the_steps_touch(rewrite):
    for program in random_programs(rewrite, ROUNDS // 3, seed=2):
        sizes = [*element_counts(program.problem), *program.temporaries]
        views = [view for step in program.steps for view in step if isinstance(view, tuple)]
        ends = [0] * len(sizes)
        for buffer, offset, lengths, strides in views:
            last = sum((n - 1) * step for n, step in zip(lengths, strides, strict=True))
            ends[buffer] = max(ends[buffer], offset + last + 1)
            assert offset >= 0 and len(lengths) <= 8
        assert all(end <= size for end, size in zip(ends, sizes, strict=True))
        assert program.workspace_bytes >= sum(ends[3:]) * element_bytes(program.problem)


def test_every_way_to_split_is_tested_and_keeps_under_the_limit():
    programs = random_programs("split", ROUNDS)
    assert {item.name for item in programs} == {"split=samples", "split=rows", "split=channels"}
    assert all(max(element_counts(item.inner)) <= SMALL_LIMIT for item in programs)


def test_what_already_has_the_inner_form_is_not_copied():
    patches = Conv(n=9, c=3, d=2, h=4, w=4, k=8, t=2, r=4, s=4, stride=(2, 4, 4), dtype="bf16")
    assert [type(step) for step in programs_for(patches)["matmul=nhwc"].steps] == [Convolve]
    frames = Conv(n=2, c=8, d=3, h=4, w=4, k=8, t=1, r=3, s=3, dtype="bf16", layout="nhwc")
    assert programs_for(frames)["as_2d"].temporaries == ()


def test_aligned_rows_are_copied_in_wide_words():
    conv = Conv(n=2, c=8, h=14, w=14, k=8, r=1, s=1, dtype="fp16")
    copies = [step for step in programs_for(conv)["matmul=nchw"].steps if isinstance(step, Copy)]
    assert [step.word_bytes for step in copies] == [8, 8]


@pytest.mark.parametrize(("groups", "is_offered"), [(1, False), (4, True)])
def test_fp32_gets_no_matmul_of_spectra(groups, is_offered):
    conv = Conv(n=2, c=4, w=200, k=4, s=64, groups=groups, dtype="fp32")
    assert ("fft" in programs_for(conv)) == is_offered
