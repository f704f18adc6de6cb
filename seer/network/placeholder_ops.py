"""A placeholder operator for work that cannot be traced, which carries the sizes for a roofline."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seer.network.operators.calls import OpCall
from seer.network.operators.lowering import DeviceOp

RECURRENT_FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_NAME = "seer::placeholder"


@torch.library.custom_op(_NAME, mutates_args=())
def placeholder(
    inputs: list[Tensor], name: str, sizes: list[int], dtype: torch.dtype, flops: int, launches: int
) -> Tensor:
    """Return an empty result, in place of an operator `name` with these FLOPs and launches."""
    return inputs[0].new_empty(sizes, dtype=dtype)


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.name, ctx.work = f"{inputs[1]}_backward", (2 * inputs[4], inputs[5])
    ctx.inputs = [(list(item.shape), item.dtype, item.requires_grad) for item in inputs[0]]


def _backward(ctx: Any, gradient: Tensor) -> Any:
    work = iter([ctx.work])  # The first gradient is charged with all of the work.
    gradients = [
        placeholder([gradient], ctx.name, sizes, dtype, *next(work, (0, 1)))
        if requires_grad
        else None
        for sizes, dtype, requires_grad in ctx.inputs
    ]
    return gradients, *[None] * 5


placeholder.register_fake(
    lambda inputs, _, sizes, dtype, *__: inputs[0].new_empty(sizes, dtype=dtype)
)
placeholder.register_autograd(_backward, setup_context=_setup_context)


def resolve_placeholder(op: DeviceOp) -> DeviceOp:
    """Turn a traced placeholder into the operation that it represents, and leave others alone."""
    if op.call.name != _NAME:
        return op
    inputs, name, _, _, flops, launches = op.call.args
    call = OpCall(name, (inputs,), op.call.results)
    return op._replace(call=call, flops=flops, launches=launches)


def grouped_matmul(x: Tensor, weights: Tensor) -> Tensor:
    """Replace the product of each row with its own expert's matrix, whichever that is."""
    sizes = [*x.shape[:-1], weights.shape[-1]]
    flops = 2 * x.numel() * weights.shape[-1]
    y: Tensor = placeholder([x, weights], "grouped_mm", sizes, x.dtype, flops, 1)
    if y.grad_fn:
        kept = [x, weights]
        y.grad_fn.register_hook(lambda *_: kept.clear())
    return y


def recurrent_work(x: Tensor, weights: Sequence[Tensor], steps: int) -> tuple[int, int]:
    """Return a recurrent layer's FLOPs and launches. Each step runs a matmul and then its gates."""
    return 2 * x.shape[:-1].numel() * sum(item.numel() for item in weights), 2 * steps


def recurrent_placeholder(function: Any, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Replace a recurrent layer by one placeholder, since a GPU runs it as one call of cuDNN."""
    if isinstance(args[3], bool):  # A packed sequence has the batch size of each step first.
        steps, (states, weights, _, layers, _, _, bidirectional) = len(args[0]), args[1:]
    else:
        states, weights, _, layers, _, _, bidirectional, batch_first = args
        steps = x.shape[batch_first]
    states = [states] if isinstance(states, Tensor) else list(states)
    matrices, directions = [item for item in weights if item.dim() == 2], 1 + bidirectional
    work = recurrent_work(x, matrices, steps * layers * directions)
    name, sizes = function.__name__, [*x.shape[:-1], directions * states[0].shape[-1]]
    y = placeholder([x, *states, *weights], name, sizes, x.dtype, *work)
    if y.grad_fn:
        # cuDNN keeps each layer's gates and states for the backward pass.
        width = len(matrices[0]) + sum(item.shape[-1] for item in states)
        kept = [x, *weights, x.new_empty(layers * directions, *x.shape[:-1], width)]
        y.grad_fn.register_hook(lambda *_: kept.clear())
    return y, *(placeholder([y], name, item.shape, x.dtype, 0, 1) for item in states)
