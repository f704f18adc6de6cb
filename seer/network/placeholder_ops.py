"""A placeholder operator for work that cannot be traced, which carries the sizes for a roofline."""

from typing import Any

import torch
from torch import Tensor

from seer.core import torch_private
from seer.network.operators.calls import OpCall
from seer.network.operators.lowering import DeviceOp

_NAME = "seer::placeholder"
ONE_LAUNCH = (0, 1, 0)
"""The last arguments of a placeholder that only moves its bytes."""


@torch.library.custom_op(_NAME, mutates_args=())
def placeholder(
    inputs: list[Tensor],
    name: str,
    sizes: list[int],
    dtype: torch.dtype,
    flops: int,
    launches: int,
    recurrent_bytes: int,
) -> Tensor:
    """Return an empty result, in place of an operator `name` with the work of a `DeviceOp`."""
    return inputs[0].new_empty(sizes, dtype=dtype)


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.name, ctx.work = f"{inputs[1]}_backward", (2 * inputs[4], *inputs[5:])
    ctx.inputs = [(list(item.shape), item.dtype, item.requires_grad) for item in inputs[0]]


def _backward(ctx: Any, gradient: Tensor) -> Any:
    work = iter([ctx.work])  # The first gradient is charged with all of the work.
    gradients = [
        placeholder([gradient], ctx.name, sizes, dtype, *next(work, ONE_LAUNCH))
        if requires_grad
        else None
        for sizes, dtype, requires_grad in ctx.inputs
    ]
    return gradients, *[None] * 6


placeholder.register_fake(
    lambda inputs, _, sizes, dtype, *__: inputs[0].new_empty(sizes, dtype=dtype)
)
placeholder.register_autograd(_backward, setup_context=_setup_context)


def resolve_placeholder(op: DeviceOp, allow_tf32: bool) -> DeviceOp:
    """Turn a traced placeholder into the operation that it represents, and leave others alone.

    cuDNN's recurrent layers use TF32 if its convolutions do.
    """
    if op.call.name != _NAME:
        return op
    inputs, name, _, _, flops, launches, recurrent_bytes = op.call.args
    call = OpCall(name, (inputs,), op.call.results)
    work = {"flops": flops, "launches": launches, "recurrent_bytes": recurrent_bytes}
    return op._replace(call=call, **work, tf32=allow_tf32 and recurrent_bytes > 0)


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, torch_private.FakeTensor))


def keep_for_backward(result: Tensor, kept: list[Tensor]) -> Tensor:
    """Hold tensors until a placeholder's backward pass has run, and return its result."""
    if result.grad_fn:
        result.grad_fn.register_hook(lambda *_: kept.clear())
    return result


def ctc_loss(log_probs: Tensor, targets: Tensor, _: Any, lengths: Any, **options: Any) -> Tensor:
    """Replace the CTC loss, which keeps a table of the alignments with the longest target."""
    lengths = torch.as_tensor(lengths).reshape(-1)
    longest = max(lengths.tolist()) if has_values(lengths) else targets.shape[-1]
    sizes = list(log_probs.shape[1:-1])
    y = placeholder([log_probs], "ctc_loss", sizes, torch.float32, *ONE_LAUNCH)
    alignments = y.new_empty(*log_probs.shape[:-1], 2 * min(longest, len(log_probs)) + 1)
    y = keep_for_backward(y, [log_probs, alignments])
    return y if options.get("reduction") == "none" else y.sum()


def grouped_matmul(x: Tensor, weights: Tensor) -> Tensor:
    """Replace the product of each row with its own expert's matrix, whichever that is."""
    sizes = [*x.shape[:-1], weights.shape[-1]]
    flops = 2 * x.numel() * weights.shape[-1]
    y = placeholder([x, weights], "grouped_mm", sizes, x.dtype, flops, 1, 0)
    return keep_for_backward(y, [x, weights])
