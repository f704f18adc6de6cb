"""Small random problems to which each rewrite applies, and their tensors."""

import random
from contextlib import suppress

import torch

from seer.core.errors import InputError
from seer.core.problem import PASSES, from_sizes
from seer.cuda.tensors import OPERANDS, conv_tensor_layouts
from seer.rewrites.catalog import programs_for
from seer.torch.calls import DTYPES, parameters_of

SMALL_LIMIT = 2000
"""The tests split tensors at this many elements."""


def random_problem(rng, rewrite):
    ndim = 3 if rewrite == "as_2d" else rng.choice([1, 2, 2, 3])

    def per_axis(*choices):
        return [rng.choice(choices) for _ in range(ndim)]

    size, filter_size = per_axis(1, 2, 5, 8, 9, 12), per_axis(1, 1, 2, 3, 4, 5)
    stride, dilation = per_axis(1, 1, 2, 3), per_axis(1, 1, 1, 1, 2)
    groups = rng.choice([1, 1, 1, 2, 6, 16])
    c, k = (rng.choice([1, 1, 2, 3, 5, 8]) for _ in "ck")
    if rng.random() < 0.2:
        stride = filter_size
    if rewrite == "fft":
        size, stride, dilation = per_axis(*[(70, 131), (9, 14), (5, 6)][ndim - 1]), 1, 1
        filter_size = per_axis(*[(64, 77), (8, 9), (4, 5)][ndim - 1])
    if rewrite == "split":
        size[rng.randrange(ndim)] = rng.randrange(50, 400)
    if rewrite == "fold_width":
        groups, size[-1], stride = 1, rng.choice([8, 16, 24]), [*stride[:-1], 1]
    transposed = rng.random() < 0.3
    return from_sizes(
        size,
        filter_size,
        **{"n": rng.choice([1, 2, 3]), "c": c * groups, "k": k * groups, "groups": groups},
        **{"stride": stride, "pad": per_axis(0, 0, 1, 2, 5), "dilation": dilation},
        transposed=transposed,
        output_pad=[rng.randrange(u) for u in stride] if transposed and stride != 1 else 0,
        dtype=rng.choice(list(DTYPES)),
        layout=rng.choice(["nchw", "nhwc"]) if ndim > 1 else "nchw",
        pass_=rng.choice(PASSES),
    )


def random_programs(rewrite, count, seed=0):
    """Return the programs of a rewrite for `count` problems, but for `depthwise=direct`."""
    rng, programs = random.Random(f"{rewrite} {seed}"), []
    for _ in range(2000 * count):
        with suppress(InputError):
            found = programs_for.__wrapped__(random_problem(rng, rewrite), with_bias=True)
            found = {name: item for name, item in found.items() if not item.is_direct}
            if own := [item for name, item in found.items() if name.startswith(rewrite)]:
                programs += own
                if not (count := count - 1):
                    return programs
    raise AssertionError(f"{rewrite} hardly ever applies")


def whole_tensors(problem, device="cpu"):
    """Return x, w and y with whole numbers, whose sums are exact in float32. The result is NaN."""
    tensors = {
        name: torch.empty_strided(*layout, dtype=DTYPES[problem.dtype], device=device).random_(
            -9, 10
        )
        for name, layout in conv_tensor_layouts(problem).items()
    }
    tensors[OPERANDS[problem.pass_][2]].fill_(torch.nan)
    return tensors


def exact_result(problem, tensors):
    """Return PyTorch's result in float64 on the CPU, from tensors of any dtype and device."""
    x, w, y = (
        torch.empty(item.shape, dtype=torch.float64).copy_(item) for item in tensors.values()
    )
    parameters = parameters_of(problem)
    if problem.pass_ == "fwd":
        return torch.convolution(x, w, None, *parameters)
    mask = [problem.pass_ == "dgrad", problem.pass_ == "wgrad", False]
    return torch.ops.aten.convolution_backward(y, x, w, None, *parameters, mask)[mask[1]]
