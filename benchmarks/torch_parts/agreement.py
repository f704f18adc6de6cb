"""Whether an optimized layer's output and gradients are PyTorch's."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import seer.torch
from seer import Conv
from seer.problem import with_resolved_dtype
from seer.torch.calls import DTYPES
from torch_parts.steps import DEVICE

TOLERANCES = {"fp32": 1e-4, "tf32": 2e-3, "fp16": 4e-3, "bf16": 3e-2}
"""On the norm of the difference over the norm of PyTorch's result: for all but fp32, whose sums
are long, about four units in the last place of the type."""
SETTINGS: dict[str, dict[str, Any]] = {"seer": {}, "dynamic": {"dynamic": True}}
"""With `dynamic`, seer runs nearly every pass, and not only those with a gain."""

_RESULTS = ("output", "input's gradient", "weight's gradient", "bias's gradient")
_CHUNK = 1 << 27
_REPLAYING_STEPS = 4
"""Further steps of a grouped layer, whose calls seer goes on to replay."""


def _layer(conv: Conv) -> nn.Module:
    extra = {"output_padding": conv.output_pad} if conv.transposed else {}
    kind = getattr(nn, f"Conv{'Transpose' * conv.transposed}{conv.ndim}d")
    layer: nn.Module = kind(
        *(conv.c, conv.k, conv.filter_size, conv.stride, conv.pad),
        **{"dilation": conv.dilation, "groups": conv.groups, **extra},
        **{"device": DEVICE, "dtype": DTYPES[conv.dtype]},
    )
    return layer


def _results(layer: nn.Module, x: Tensor) -> list[Tensor]:
    y = layer(x)
    draw = torch.Generator(DEVICE).manual_seed(1)
    # Small enough that no sum over all positions overflows fp16.
    scale = min(1, 1000 / math.sqrt(y[:, 0].numel()))
    grad = torch.empty_like(y).normal_(0, scale, generator=draw)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], grad)]


def _error(result: Tensor, expected: Tensor) -> float:
    off = size = 0.0
    parts = (torch.split(tensor.flatten(), _CHUNK) for tensor in (result, expected))
    for ours, theirs in zip(*parts, strict=True):
        off += float(torch.dist(ours.float(), theirs.float())) ** 2
        size += float(torch.linalg.vector_norm(theirs.float())) ** 2
    return math.sqrt(off / (size or 1)) if math.isfinite(off) else math.inf


def compare(title: str, convs: Sequence[Conv]) -> bool:
    """Print how many agree, and each that does not."""
    taken, worst, differing = Counter[str](), dict.fromkeys(TOLERANCES, 0.0), set()
    torch.manual_seed(0)
    for given in convs:
        conv = with_resolved_dtype(given, has_tf32=True)
        torch.backends.cudnn.allow_tf32 = conv.dtype != "fp32"
        plain = _layer(conv)
        x = torch.randn((conv.n, conv.c, *conv.input_size), device=DEVICE, dtype=DTYPES[conv.dtype])
        if conv.layout == "nhwc":
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        expected = _results(plain, x.requires_grad_())
        for mode, settings in SETTINGS.items():
            fast = seer.torch.optimize(copy.deepcopy(plain), picks=False, **settings)
            errors = list(map(_error, _results(fast, x), expected))
            for _ in range(_REPLAYING_STEPS * (conv.groups > 1)):
                errors = list(map(max, errors, map(_error, _results(fast, x), expected)))
            engines = [row.candidate for row in seer.torch.summary(fast).rows]
            taken[mode] += sum(name != "pytorch" for name in engines)
            worst[conv.dtype] = max(worst[conv.dtype], *errors)
            for name, error in zip(_RESULTS, errors, strict=True):
                if not error <= TOLERANCES[conv.dtype]:
                    differing.add(conv)
                    print(f"{mode}: the {name} is off by {error:.1e} with {engines}: {conv}")
    print(
        f"{title}: {len(convs) - len(differing)} of {len(convs)} agree. seer ran {taken['seer']} "
        f"of {3 * len(convs)} passes, and {taken['dynamic']} if dynamic. Largest differences: "
        + ", ".join(f"{name} {error:.1e}" for name, error in worst.items())
    )
    return not differing
