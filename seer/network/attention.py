"""Trace each kind of attention as the fused kernel that a GPU runs, or as the one most like it.

Only `scaled_dot_product_attention` is measured. A kernel that skips some blocks of the scores is
timed as that one, with as many keys as it visits for an average query.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from seer.core import torch_private
from seer.network.placeholder_ops import has_values, placeholder

UNKNOWN_MASK = (
    "the block mask of flex_attention has no known values, so it is timed as if it masked nothing"
)


class _Shortened(torch.autograd.Function):
    """The first keys or values, with a gradient that costs no kernel of its own."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, length: int) -> Tensor:
        ctx.layout = tensor.shape, sorted(range(4), key=tensor.stride().__getitem__)[::-1]
        return tensor[:, :, :length]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        sizes, axes = ctx.layout
        empty = gradient.new_empty([sizes[axis] for axis in axes])
        return empty.permute([axes.index(axis) for axis in range(4)]), None


class _WithBias(torch.autograd.Function):
    """The queries, whose backward pass also writes a learned bias's gradient for every score."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, bias: Tensor) -> Tensor:
        ctx.sizes = list(bias.shape)
        return query.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        name = "learned_attention_bias_backward"
        return gradient, placeholder([gradient], name, ctx.sizes, gradient.dtype, 0, 0, 0)


def _fused(query: Tensor, key: Tensor, value: Tensor, **kw: Any) -> Tensor:
    """Run the CPU's stand-in for a fused kernel. Dropout is part of that kernel."""
    if query.shape[-1] != value.shape[-1] and query.shape[1] == key.shape[1]:
        flags = query.requires_grad, 0.0, kw.get("is_causal", False)
        result: Tensor = torch_private.efficient_attention(query, key, value, None, *flags)[0]
        return result
    if (mask := kw.get("attn_mask")) is not None and mask.dim() == 3:
        mask = mask[None]  # A GPU's fused kernel broadcasts it, and the CPU's does not.
    kw |= {"dropout_p": 0.0, "attn_mask": None if mask is None else mask.detach()}
    # Of the fused backends that `sdpa_kernel` may ask for, a CPU has only this one.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(query, key, value, **kw)


def _sparse(query: Tensor, key: Tensor, value: Tensor, share: float) -> Tensor:
    """Run the fused kernel on a share of the scores."""
    shorten: Any = _Shortened.apply
    key, value = (shorten(item, max(1, round(share * item.shape[2]))) for item in (key, value))
    return _fused(query, key, value, enable_gqa=query.shape[1] != key.shape[1])


def _has_fused_kernel(query: Tensor, key: Tensor) -> bool:
    """Only the memory-efficient kernel takes float32, and it has no grouped queries."""
    cuda = torch.backends.cuda
    is_on = any(getattr(cuda, f"{x}_sdp_enabled")() for x in ("flash", "mem_efficient", "cudnn"))
    if not is_on or query.dim() != 4:
        return False
    return query.itemsize == 2 or (query.itemsize == 4 and query.shape[1] == key.shape[1])


def scaled_dot_product(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kw: Any) -> Tensor:
    """Run attention in a fused kernel wherever a GPU would, and else with all its scores."""
    kw |= dict(zip(("attn_mask", "dropout_p", "is_causal"), args, strict=False))
    if variant := getattr(mask := kw.get("attn_mask"), "variant", None):  # A `CausalBias`.
        if variant.name == "LOWER_RIGHT" and query.dim() == 4 and query.shape[2] < key.shape[2]:
            return _sparse(query, key, value, 1 - query.shape[2] / (2 * key.shape[2]))
        mask, kw["is_causal"] = None, True
    kw["attn_mask"] = mask
    if not _has_fused_kernel(query, key):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value, **kw)
    if mask is not None and mask.requires_grad:
        with_bias: Any = _WithBias.apply
        query = with_bias(query, mask.expand(*query.shape[:-1], key.shape[-2]))
    return _fused(query, key, value, **kw)


def variable_length(*args: Any) -> tuple[Tensor, ...]:
    """Replace the operator of `varlen_attn`. Sequences of unknown lengths count as the longest."""
    query, key, value, query_starts, key_starts, _, longest, *flags = args
    share = min(1, longest / len(key))
    if key_starts is not None and has_values(query_starts) and has_values(key_starts):
        spans = zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
        share = sum((b - a) * (d - c) for (a, b), (c, d) in spans) / (len(query) * len(key))
    q, k, v = (item.unsqueeze(0).transpose(1, 2) for item in (query, key, value))
    result = _sparse(q, k, v, share / (1 + any(flags[:1]))).transpose(1, 2).squeeze(0)
    statistics = result.new_empty(q.shape[1:3], dtype=torch.float32)
    return result, statistics, result.new_empty(2, dtype=torch.uint64)


def _kept_share(block_mask: Sequence[Any]) -> float | None:
    """Return the share of the blocks that a `BlockMask.as_tuple` keeps, or None if unknown."""
    partial_counts, indices, full_counts = block_mask[2:5]
    if indices.numel() == 1:
        return 1
    counts = [item for item in (partial_counts, full_counts) if item is not None]
    if not all(map(has_values, counts)):
        return None
    kept = sum(sum(row) for item in counts for heads in item.tolist() for row in heads)
    return float(kept / indices.numel())


def _unfused(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute, scale and mask all scores in float32."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (item.repeat_interleave(repeats, 1) for item in (key, value))
    scores = query.float() @ key.float().mT * 0.5
    scores = torch.where(scores.new_empty(scores.shape[-2:], dtype=torch.bool), scores, 0.0)
    scores.detach().logsumexp(-1)
    return scores.softmax(-1).to(query.dtype) @ value


def flex(args: Sequence[Any], is_compiled: bool, warnings: set[str]) -> tuple[Tensor, ...]:
    """Replace the operator of `flex_attention`, which is fused only where it is compiled."""
    query = args[0]
    key, value = (item.expand(len(query), -1, -1, -1) for item in args[1:3])
    if is_compiled:
        if (share := _kept_share(args[4])) is None:
            warnings.add(UNKNOWN_MASK)
        result = _sparse(query, key, value, 1 if share is None else share)
    else:
        result = _unfused(query, key, value)
    statistics = result.new_empty(result.shape[:-1], dtype=torch.float32)
    return result, statistics, statistics
