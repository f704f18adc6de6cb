"""Tests of seer's depthwise kernels against float64, on the host and on a real GPU."""

import math
import random
from contextlib import suppress

import pytest
import torch

from seer import Conv
from seer.core.errors import InputError
from seer.core.problem import PASSES, as_cudnn_runs_it, from_sizes
from seer.cuda import nvrtc
from seer.cuda.tensors import OPERANDS, conv_tensor_layouts
from seer.plans.direct_plans import DirectPlan, source_of
from seer.rewrites import direct
from seer.torch import cuda
from seer.torch.calls import DTYPES
from seer.torch.gpus import open_handle
from tests.rewrites.cases import exact_result

_GUARD = 256


def random_case(rng, pass_):
    """Return a depthwise problem as cuDNN runs it, and its default or a random schedule."""
    ndim = rng.choice([1, 2, 2, 3])

    def per_axis(*choices):
        return [rng.choice(choices) for _ in range(ndim)]

    while True:
        c = rng.choice([2, 3, 12, 16, 40, 136][: 8 - ndim])
        with suppress(InputError):
            conv = from_sizes(
                per_axis(*[(7, 50, 131), (1, 5, 9, 16, 23), (1, 4, 7, 10)][ndim - 1]),
                per_axis(*[(1, 4, 7, 31), (1, 2, 3, 5, 7), (1, 2, 3, 3, 5)][ndim - 1]),
                **{"n": rng.choice([1, 3]), "c": c, "k": c * rng.choice([1, 1, 1, 2, 3, 4])},
                **{"stride": per_axis(1, 1, 2, 2, 3, 4), "dilation": per_axis(1, 1, 1, 2, 3)},
                **{"pad": per_axis(0, 1, 2, 3, 5), "dtype": rng.choice(list(DTYPES))},
                **{"groups": c, "layout": "nhwc", "pass_": pass_},
            )
            if direct.applies(conv := as_cudnn_runs_it(conv)):
                break
    settings = direct.default_settings(conv)
    if rng.random() < 0.5:
        tile = rng.choice([1, 2, 4]), rng.choice([1, 2, 3]), rng.choice([2, 4, 7])
        launch = rng.choice([64, 256]), rng.choice([1, 8, 4096])
        settings = direct.Settings(*tile, rng.random() < 0.5, *launch)
    return conv, direct.schedule(conv, settings)


def guarded(sizes, strides, dtype, device):
    """Return a tensor of NaN, and the memory in which it lies between two more stretches of NaN."""
    memory = torch.full((math.prod(sizes) + 2 * _GUARD,), torch.nan, dtype=dtype, device=device)
    return memory.as_strided(sizes, strides, _GUARD), memory


def check_kernels(conv, plan, device, rng):
    """The result is the exact one rounded once, and a NaN spreads as it does in a convolution."""
    *inputs, result = OPERANDS[conv.pass_]
    dtype, layouts = DTYPES[conv.dtype], conv_tensor_layouts(conv)
    pairs = {name: guarded(*layout, dtype, device) for name, layout in layouts.items()}
    tensors = {name: tensor for name, (tensor, _) in pairs.items()}
    workspace, spare = guarded((plan.schedule.workspace_bytes // 4,), (1,), torch.float32, device)
    for name in inputs:
        tensors[name].copy_(torch.randint(-9, 10, layouts[name].sizes))
    bias = torch.randint(-9, 10, (conv.k,)).to(device, dtype) if conv.pass_ == "fwd" else None
    for has_nan in (False, True):
        if has_nan:
            source = tensors["y" if conv.pass_ == "dgrad" else "x"]
            for _ in range(4):
                source[tuple(rng.choice([rng.randrange(n), -1]) for n in source.shape)] = torch.nan
            bias = None
        expected = exact_result(conv, tensors)
        if bias is not None:
            expected += bias.cpu().view(-1, *[1] * conv.ndim)
        addresses = [item.data_ptr() for item in (*tensors.values(), workspace)]
        plan.run(*addresses, cuda.current_stream(0), 0 if bias is None else bias.data_ptr())
        torch.testing.assert_close(
            *(tensors[result].cpu(), expected.to(dtype)),
            **{"rtol": 0, "atol": 0, "equal_nan": True},
            msg=lambda text: f"{conv} {plan.schedule}: {text}",
        )
    for memory in (spare, *(memory for _, memory in pairs.values())):
        assert memory[:_GUARD].isnan().all() and memory[-_GUARD:].isnan().all()


@pytest.mark.parametrize("kernels", ["python"])
@pytest.mark.parametrize("pass_", PASSES)
def test_the_depthwise_kernels_are_exact_on_random_problems(device, pass_):
    rng = random.Random(pass_)
    cases = [random_case(rng, pass_) for _ in range(12)]
    with cuda.on_device(0):
        handle = open_handle(0)
        gpu, major = handle.gpu, handle.library.cuda_major
        for _, schedule in cases:
            nvrtc.start_compiling(source_of(schedule), gpu.capability, major)
        for conv, schedule in cases:
            check_kernels(conv, DirectPlan(schedule, gpu, major), device, rng)


@pytest.mark.parametrize("kernels", ["python"])
@pytest.mark.parametrize(
    "change",
    [
        {"n": 2**13},
        {"pad": 2**24, "dilation": 2**24},
        {"stride": 2, "dilation": 2, "pass_": "dgrad"},
        {"s": 33},
        {"layout": "nchw"},
        {"groups": 32},
    ],
)
def test_the_depthwise_kernels_refuse_what_they_cannot_index(change):
    fields = {"n": 2, "c": 64, "k": 64, "groups": 64, "h": 64, "w": 64, "r": 3, "s": 3}
    fields |= {"dtype": "fp16", "layout": "nhwc"}
    assert direct.applies(Conv(**fields)) and not direct.applies(Conv(**fields | change))
