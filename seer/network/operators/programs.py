"""Generate short random programs, which reach the operators and sizes that networks leave out.

Each makes its inputs and calls one function of PyTorch, usually with its backward pass. A bundle is
named by its seed, so the order of the random draws here must not change.
"""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seer.core.problem import Conv
from seer.generation.sets import generate
from seer.network.operators.cases import OperatorCase
from seer.network.operators.steps import DTYPES
from seer.parsing.shapes.module_runs import CHANNELS_LAST

Program = Callable[[], Tensor]
"""A call whose inputs exist already. Each family of operators below has a function to make one."""

_PROGRAMS_PER_CASE = {
    "programs:operators": 320,
    "programs:depthwise": 110,
    "programs:convolutions": 36,
    "programs:training": 100,
}
_MAX_ELEMENTS = 10**8
_FLUSH_BYTES = 96 << 20
_MAX_FLOPS = 1e11


class TensorSampler:
    """A seeded source of sizes and tensors, with one random dtype and layout."""

    def __init__(self, seed: str, device: str) -> None:
        self.rng = rng = random.Random(seed)
        self.device = device
        self.dtype = rng.choices((torch.float32, torch.float16, torch.bfloat16), (9, 9, 2))[0]
        self.channels_last = rng.random() < 0.5
        self.train = rng.random() < 0.8

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def log_uniform(self, low: float, high: float) -> int:
        return round(low * (high / low) ** self.rng.random())  # type: ignore[no-any-return]

    def channels(self, low: int = 8, high: int = 2560) -> int:
        """Draw a channel count, which is usually a multiple of 8 or 32, or a power of two."""
        count = self.log_uniform(low, high)
        step = self.rng.choices((1, 8, 32), (2, 9, 9))[0]
        if self.chance(0.25):
            return int(2 ** round(math.log2(count)))
        return max(count // step, 1) * step

    def elements(self) -> float:
        log_max = math.log10(_MAX_ELEMENTS)
        return 10 ** self.rng.triangular(log_max - 4.5, log_max, log_max - 0.6)

    def sizes(self, ndims: Sequence[int] = (1, 2, 2, 2, 2, 2, 3)) -> tuple[int, ...]:
        """Draw the sizes of an activation: batch, channels, and the spatial axes."""
        ndim, elements = self.rng.choice(ndims), self.elements()
        while True:
            side = self.rng.choice((7, 14, 14, 28, 28, 56, 56, 112, 224))
            side = side if self.chance(0.6) else self.log_uniform(4, 320)
            spatial = {1: (self.log_uniform(32, 40000),), 2: (side, side)}
            sizes = (self.channels(), *spatial.get(ndim, (self.log_uniform(2, 32), side, side)))
            if 0.6 < (batch := elements / math.prod(sizes)) < 600:
                return (round(batch), *sizes)
            elements = self.elements() if self.chance(0.1) else elements

    def tokens(self) -> tuple[int, ...]:
        """Draw the sizes of a transformer's activation: batch, sequence length and features."""
        depth, length = self.channels(32, 4096), self.log_uniform(16, 4096)
        length = max(1, min(length, round(self.elements() / depth)))
        return max(1, min(512, round(self.elements() / depth / length))), length, depth

    def tensor(
        self, sizes: Sequence[int], channels_last: bool | None = None, requires_grad: bool = True
    ) -> Tensor:
        channels_last = self.channels_last if channels_last is None else channels_last
        channels_last = channels_last and len(sizes) in CHANNELS_LAST
        layout = CHANNELS_LAST[len(sizes)] if channels_last else torch.contiguous_format
        new = torch.empty(tuple(sizes), dtype=self.dtype, device=self.device, memory_format=layout)
        return new.uniform_(0.1, 1).requires_grad_(requires_grad and self.train)

    def maybe_flush_cache(self, probability: float) -> None:
        """With this probability, evict everything from the L2 cache."""
        if self.chance(probability):
            torch.empty(_FLUSH_BYTES // 4, device=self.device).fill_(1)


def _batch_norm(sampler: TensorSampler) -> Program:
    x = sampler.tensor(sampler.sizes())
    if sampler.chance(0.1):
        sampler.dtype = torch.float32  # As under autocast.
    mean, variance = (sampler.tensor(x.shape[1:2], requires_grad=False) for _ in range(2))
    weight, bias = (sampler.tensor(x.shape[1:2]) for _ in range(2))
    return partial(
        F.batch_norm, x, mean, variance, weight, bias, sampler.train and sampler.chance(0.9)
    )


def _group_norm(sampler: TensorSampler) -> Program:
    x = sampler.tensor(sampler.sizes())
    weight, bias = (sampler.tensor(x.shape[1:2]) for _ in range(2))
    if sampler.chance(0.25):
        return partial(F.instance_norm, x, weight=weight, bias=bias)
    groups = math.gcd(x.shape[1], sampler.rng.choice((1, 8, 16, 32, 32, 32)))
    return partial(F.group_norm, x, groups, weight, bias)


def _layer_norm(sampler: TensorSampler) -> Program:
    if sampler.chance(0.5):
        x = sampler.tensor(sampler.sizes((2,))).permute(0, 2, 3, 1)
    else:
        x = sampler.tensor(sampler.tokens())
    weight, bias = (sampler.tensor(x.shape[-1:]) for _ in range(2))
    return partial(F.layer_norm, x, x.shape[-1:], weight, bias)


_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    *(F.relu, F.relu6, F.gelu, F.gelu, partial(F.gelu, approximate="tanh"), F.silu, F.hardswish),
    *(F.hardsigmoid, torch.sigmoid, torch.tanh, F.leaky_relu, F.elu, F.mish, F.softplus),
    *(torch.exp, torch.sqrt, torch.rsqrt, torch.square, torch.abs, torch.log, torch.sin),
    *(partial(torch.clamp, min=0.5), partial(torch.mul, other=2), partial(torch.div, other=3)),
)
_IN_PLACE = (F.relu, F.relu, F.relu6, F.silu, F.hardswish, F.leaky_relu)


def _activation(sampler: TensorSampler) -> Program:
    x = sampler.tensor(sampler.sizes())
    if sampler.chance(0.25):
        return partial(sampler.rng.choice(_IN_PLACE), x + 1, inplace=True)
    if sampler.chance(0.05):
        return partial(F.prelu, x, sampler.tensor(x.shape[1:2]))
    if sampler.chance(0.05) and x.shape[1] % 2 == 0:
        return partial(F.glu, x, 1)
    return partial(sampler.rng.choice(_ACTIVATIONS), x)


def _arithmetic(sampler: TensorSampler) -> Program:
    n, c, *spatial = sizes = sampler.sizes()
    x, ones = sampler.tensor(sizes), (1,) * len(spatial)
    form = sampler.rng.choice(("same", "same", "mixed", "slice", *["broadcast"] * 5))
    if form == "broadcast":
        shapes = (
            (c, *ones),
            (c, *ones),
            (n, c, *ones),
            (n, 1, *ones),
            (n, 1, *spatial),
            spatial[-1:],
        )
        other = sampler.tensor(sampler.rng.choice(shapes))
    elif form == "slice":
        other = sampler.tensor((n, c + sampler.channels(8, max(c, 8)), *spatial))[:, :c]
    else:
        other = sampler.tensor(sizes, sampler.channels_last ^ (form == "mixed"))
    if sampler.chance(0.3):
        return partial(Tensor.add_, x + 1, other)
    functions = (torch.add, torch.add, torch.mul, torch.mul, torch.mul, torch.div, torch.sub)
    return partial(sampler.rng.choice(functions), x, other)


def _reduction(sampler: TensorSampler) -> Program:
    x = sampler.tensor(sampler.sizes())
    spatial = tuple(range(2, x.dim()))
    axes = sampler.rng.choice(
        (spatial, spatial, (0, *spatial), (0, *spatial), (1,), (-1,), (0, 1, *spatial))
    )
    functions: Any = (*[torch.sum, torch.mean] * 4, torch.amax, torch.var, torch.linalg.vector_norm)
    return partial(sampler.rng.choice(functions), x, dim=axes, keepdim=True)


def _pooling(sampler: TensorSampler) -> Program:
    x = sampler.tensor(sampler.sizes())
    kind = sampler.rng.choice(("max", "max", "max", "avg", "avg", "adaptive_avg"))
    function = getattr(F, f"{kind}_pool{x.dim() - 2}d")
    if kind == "adaptive_avg":
        return partial(function, x, min(*x.shape[2:], sampler.rng.choice((1, 2, 3, 6, 7, 7))))
    windows = ((2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 2, 1), (3, 2, 0), (3, 1, 1), (5, 1, 2))
    return partial(function, x, *sampler.rng.choice(windows))


def _within_flop_limit(rows: int, flops_per_row: int, sampler: TensorSampler) -> int:
    high = _MAX_FLOPS * (1 if sampler.dtype == torch.float32 else 4)
    return max(1, min(rows, int(high / flops_per_row), _MAX_ELEMENTS))


def _linear(sampler: TensorSampler) -> Program:
    wide = sampler.chance(0.15)
    inner = sampler.channels(1024, 32768) if wide else sampler.channels(24, 4096)
    outer = (
        1000 if sampler.chance(0.1) else sampler.channels(*((512, 4096) if wide else (24, 6144)))
    )
    if not wide and sampler.chance(0.3):
        inner, outer = sampler.rng.sample([narrow := sampler.channels(48, 1280), 4 * narrow], 2)
    rows = (
        sampler.log_uniform(1, 512)
        if wide or sampler.chance(0.2)
        else sampler.log_uniform(512, 400_000)
    )
    rows = _within_flop_limit(
        min(rows, _MAX_ELEMENTS // max(inner, outer)), 2 * inner * outer, sampler
    )
    bias = sampler.tensor((outer,)) if sampler.chance(0.75) else None
    return partial(F.linear, sampler.tensor((rows, inner)), sampler.tensor((outer, inner)), bias)


def _matmul(sampler: TensorSampler) -> Program:
    m, k, n = (sampler.channels(16, 1024) for _ in range(3))
    m, n = (m, n) if sampler.chance(0.5) else (sampler.rng.choice((49, 196, 197, 577, m)),) * 2
    high = _MAX_ELEMENTS // 2 // max(m * k, k * n, m * n)
    batch = _within_flop_limit(min(sampler.log_uniform(2, 8192), high), 2 * m * n * k, sampler)
    x = sampler.tensor((batch, m, k))
    y = sampler.tensor((batch, n, k)).mT if sampler.chance(0.5) else sampler.tensor((batch, k, n))
    return partial(torch.matmul, x, y)


def _concatenation(sampler: TensorSampler) -> Program:
    n, c, *spatial = sampler.sizes()
    count = sampler.rng.choice(
        (2, 2, 2, 3, 4, sampler.log_uniform(4, 48), sampler.log_uniform(4, 48))
    )
    share = max(8, c // count // 8 * 8) if sampler.chance(0.8) else max(1, c // count)
    first = (
        max(share, c - share * (count - 1))
        if sampler.chance(0.5)
        else share * sampler.log_uniform(1, 8)
    )
    first = min(first, max(c, share))
    count = max(2, min(count, 2 * c // share))
    other_layout = sampler.chance(0.1)
    parts = [sampler.tensor((n, first, *spatial), sampler.channels_last ^ other_layout)]
    parts += [sampler.tensor((n, share, *spatial)) for _ in range(count - 1)]
    if sampler.chance(0.1):
        return partial(torch.cat, [parts[0], parts[0]], -1)
    return partial(torch.cat, parts, 1)


def _copy(sampler: TensorSampler) -> Program:
    x = sampler.tensor(sampler.sizes())
    c, pads = x.shape[1], (sampler.log_uniform(1, 2),) * (2 * x.dim() - 4)
    other = torch.float16 if sampler.dtype == torch.float32 else torch.float32
    nhwc = CHANNELS_LAST.get(x.dim(), torch.contiguous_format)
    options: Sequence[Program] = (
        *[
            lambda: x.contiguous(
                memory_format=torch.contiguous_format if sampler.channels_last else nhwc
            )
        ]
        * 2,
        *[lambda: x.movedim(1, -1).contiguous(), lambda: x.transpose(1, 2).contiguous()],
        *[lambda: x[:, : c // 2 + 1].clone(), lambda: x[..., ::2].contiguous(), x.clone],
        *[lambda: x.to(other), lambda: x.roll(3, -1), lambda: x.flip(-1)],
        *[lambda: F.pad(x, pads), lambda: F.pad(x, pads, "reflect")],
        lambda: F.pixel_shuffle(x[:, : c // 4 * 4], 2) if x.dim() == 4 else x.mT.contiguous(),
    )
    return sampler.rng.choice(options)


def _upsampling(sampler: TensorSampler) -> Program:
    n, c, *spatial = sampler.sizes()
    factor = 2 if len(spatial) == 3 else sampler.rng.choice((2, 2, 2, 4, 8))
    c = sampler.log_uniform(1, 32) if sampler.chance(0.2) and c > 32 else c
    x = sampler.tensor((n, c, *(max(1, size // factor) for size in spatial)))
    linear_mode = ("linear", "bilinear", "trilinear")[len(spatial) - 1]
    return partial(F.interpolate, x, None, factor, sampler.rng.choice(("nearest", linear_mode)))


def _dropout(sampler: TensorSampler) -> Program:
    return partial(F.dropout, sampler.tensor(sampler.sizes()), 0.2)


def _softmax(sampler: TensorSampler) -> Program:
    function = F.log_softmax if sampler.chance(0.2) else F.softmax
    if sampler.chance(0.25):
        return partial(function, sampler.tensor(sampler.sizes()), 1)
    length = sampler.rng.choice(
        (49, 197, 1000, sampler.log_uniform(8, 40000), sampler.channels(32, 4096))
    )
    return partial(function, sampler.tensor((math.ceil(sampler.elements() / length), length)), -1)


def _attention(sampler: TensorSampler) -> Program:
    depth = sampler.rng.choice((32, 32, 40, 64, 64, 64, 80, 96, 128))
    length = sampler.rng.choice(
        (49, 197, sampler.log_uniform(16, 4096), sampler.channels(64, 4096))
    )
    keys = length if sampler.chance(0.8) else sampler.log_uniform(32, 1024)
    heads = sampler.rng.choice((1, 2, 3, 4, 8, 8, 12, 16))
    high = _MAX_ELEMENTS // 4 // (heads * max(length, keys) * depth)
    flops = (16 if sampler.dtype == torch.float32 else 4) * heads * length * keys * depth
    batch = _within_flop_limit(min(sampler.log_uniform(1, 1024), high), flops, sampler)
    q, k, v = (
        sampler.tensor((batch, count, heads, depth), False).transpose(1, 2)
        for count in (length, keys, keys)
    )
    if sampler.chance(0.2):
        mask = sampler.tensor((1, heads, length, keys), False, requires_grad=False)
        return partial(F.scaled_dot_product_attention, q, k, v, mask)
    causal = keys == length and sampler.chance(0.3)
    return partial(F.scaled_dot_product_attention, q, k, v, is_causal=causal)


def _depthwise(sampler: TensorSampler) -> Program:
    _, c, *spatial = sizes = sampler.sizes((1, 2, 2, 2, 2, 2, 2, 2, 3))
    while math.prod(sizes) > _MAX_ELEMENTS / (2 if len(spatial) < 3 else 10) or c < 16:
        _, c, *spatial = sizes = sampler.sizes((len(spatial),))
    choices = {1: (3, 4, 5, 9, 15, 31), 2: (3, 3, 3, 3, 5, 5, 7, 7, 9, 13), 3: (3, 3, 3, 5)}
    filter_size = sampler.rng.choice(choices[len(spatial)])
    stride = sampler.rng.choice((1, 1, 2))
    dilation = 2 if stride == 1 and sampler.chance(0.1) else 1
    k = 2 * c if sampler.chance(0.05) else c
    sampler.channels_last = sampler.chance(0.15)
    x, weight = sampler.tensor(sizes), sampler.tensor((k, 1, *[filter_size] * len(spatial)))
    bias = sampler.tensor((k,)) if sampler.chance(0.4) else None
    function = getattr(F, f"conv{len(spatial)}d")
    return partial(function, x, weight, bias, stride, filter_size // 2 * dilation, dilation, c)


def _convolution(conv: Conv, sampler: TensorSampler) -> Program:
    sampler.dtype, sampler.channels_last = (
        DTYPES.get(conv.dtype, torch.float32),
        conv.layout == "nhwc",
    )
    first, second = (conv.c, conv.k) if conv.transposed else (conv.k, conv.c)
    weight = sampler.tensor((first, second // conv.groups, *conv.filter_size))
    bias = sampler.tensor((conv.k,)) if sampler.chance(0.6) else None
    x = sampler.tensor((conv.n, conv.c, *conv.input_size))
    geometry = (conv.stride, conv.pad, conv.dilation, conv.transposed, conv.output_pad)
    return partial(torch.convolution, x, weight, bias, *geometry, conv.groups)


def _update(sampler: TensorSampler) -> Program:
    """A network's weights differ in size by four orders of magnitude, from biases to matrices."""
    shares = [sampler.log_uniform(1, 10_000) for _ in range(sampler.log_uniform(4, 400))]
    unit = sampler.log_uniform(_MAX_ELEMENTS / 500, 1.5 * _MAX_ELEMENTS) / sum(shares)
    sizes = [4 * math.ceil(unit * share / 4) for share in shares]
    weights = [sampler.tensor((size,), requires_grad=False) for size in sizes]
    for weight in weights:
        weight.grad = torch.empty_like(weight).uniform_()
    kinds: Any = (torch.optim.AdamW, torch.optim.Adam, partial(torch.optim.SGD, momentum=0.9))
    optimizer = sampler.rng.choice(kinds)(weights, fused=True)

    def update() -> Tensor:
        optimizer.step()
        return weights[0]

    return update


def _loss(sampler: TensorSampler) -> Program:
    reduction = "none" if sampler.chance(0.35) else "mean"
    if sampler.chance(0.3):
        x = sampler.tensor(sampler.sizes())
        target = sampler.tensor(x.shape, requires_grad=False)
        return partial(F.mse_loss, x, target, reduction=reduction)
    classes = sampler.log_uniform(2, 150 if (is_dense := sampler.chance(0.5)) else 150_000)
    spatial = (sampler.log_uniform(32, 512),) * 2 * is_dense
    batch = math.ceil(sampler.elements() / classes / math.prod(spatial))
    labels = torch.randint(classes, (batch, *spatial), device=sampler.device)
    scores = sampler.tensor((batch, classes, *spatial))
    return partial(F.cross_entropy, scores, labels, reduction=reduction)


def _cast(sampler: TensorSampler) -> Program:
    x = sampler.tensor(sampler.sizes() if sampler.chance(0.5) else sampler.tokens()[1:])
    return partial(x.to, torch.bfloat16 if x.dtype == torch.float32 else torch.float32)


def _lookup(sampler: TensorSampler) -> Program:
    if sampler.chance(0.5):
        # Real grids are smooth, so neighbouring threads read neighbouring pixels.
        sizes = sampler.sizes((2,))
        if sampler.chance(0.4):  # Images and masks have few channels.
            side = min(1024, max(4, math.isqrt(math.prod(sizes[1:]) // 8)))
            sizes = (sizes[0], sampler.log_uniform(1, 4), side, side)
        warp = sampler.tensor((sizes[0], 2, 3), requires_grad=False) / 20
        warp.diagonal(dim1=1, dim2=2).fill_(0.9)
        grid = F.affine_grid(warp, list(sizes), align_corners=False)
        return partial(F.grid_sample, sampler.tensor(sizes), grid, align_corners=False)
    *sizes_of_ids, depth = sampler.tokens()
    rows = sampler.log_uniform(2, max(2, _MAX_ELEMENTS // depth))
    ids = torch.randint(rows, sizes_of_ids, device=sampler.device)
    return partial(F.embedding, ids, sampler.tensor((rows, depth)))


_FAMILY_WEIGHTS: dict[Callable[[TensorSampler], Program], int] = {
    **{_batch_norm: 14, _group_norm: 5, _layer_norm: 6, _activation: 9, _arithmetic: 11},
    **{_reduction: 6, _pooling: 9, _linear: 12, _matmul: 4, _concatenation: 5, _copy: 7},
    **{_upsampling: 4, _dropout: 1, _softmax: 3, _attention: 4},
}
_TRAINING_WEIGHTS: dict[Callable[[TensorSampler], Program], int] = {
    **{_update: 1, _loss: 2, _cast: 2, _lookup: 2},
}


def _run(prepare: Callable[[TensorSampler], Program], seed: str, device: str) -> None:
    sampler = TensorSampler(seed, device)
    function = prepare(sampler)
    sampler.maybe_flush_cache(0.2)
    result = function()
    if result.requires_grad:
        sampler.maybe_flush_cache(0.7)
        channels_last = sampler.chance(0.1) and result.dim() in CHANNELS_LAST
        gradient = (
            sampler.tensor(result.shape, requires_grad=False)
            if channels_last
            else torch.empty_like(result)
        )
        leaves = _leaves(result.grad_fn) if result.grad_fn else [result]
        torch.autograd.grad(result, leaves, gradient.uniform_(-1, 1))


def _leaves(node: Any) -> list[Tensor]:
    """Return the leaf tensors of the autograd graph below a node."""
    if hasattr(node, "variable"):
        return [node.variable]
    return [leaf for parent, _ in node.next_functions if parent for leaf in _leaves(parent)]


def programs(case: OperatorCase, device: str) -> list[Callable[[], None]]:
    """Return a bundle's programs. Each makes the same inputs whenever it is run."""
    count, rng = _PROGRAMS_PER_CASE[case.source], random.Random(case.name)
    chosen: list[Callable[[TensorSampler], Program]]
    if case.source == "programs:operators":
        chosen = rng.choices(list(_FAMILY_WEIGHTS), list(_FAMILY_WEIGHTS.values()), k=count)
    elif case.source == "programs:training":
        chosen = rng.choices(list(_TRAINING_WEIGHTS), list(_TRAINING_WEIGHTS.values()), k=count)
    elif case.source == "programs:depthwise":
        chosen = [_depthwise] * count
    else:
        # Networks give many 2D layers and few others.
        convs = [sample.conv for sample in generate("networks", 4 * count, 5000 + case.value)]
        convs.sort(key=lambda conv: conv.ndim == 2 and not conv.transposed)
        chosen = [partial(_convolution, conv) for conv in convs[:count]]
    return [partial(_run, item, f"{case.name}/{i}", device) for i, item in enumerate(chosen)]
