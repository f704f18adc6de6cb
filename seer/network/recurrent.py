"""Trace recurrent layers, their cells and packed sequences as the kernels that a GPU runs."""

from bisect import bisect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seer.network.placeholder_ops import ONE_LAUNCH, keep_for_backward, placeholder

LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
CELLS = (torch.lstm_cell, torch.gru_cell)


def recurrent_work(x: Tensor, weights: Sequence[Tensor], steps: int) -> tuple[int, int, int]:
    """Return a recurrent layer's work for its placeholder. Each step runs a matmul, then its gates.

    The second of `weights` is the one that multiplies the hidden state.
    """
    flops = 2 * x.shape[:-1].numel() * sum(item.numel() for item in weights)
    return flops, 2 * steps, weights[1].shape[-2:].numel() * x.element_size()


def layer(function: Any, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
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
    # cuDNN's workspace holds the input's products for all time steps of a layer.
    workspace = x.new_empty(directions, *x.shape[:-1], len(matrices[0]))
    y = placeholder([x, *states, *weights], name, sizes, x.dtype, *work)
    del workspace
    if y.grad_fn:
        # cuDNN keeps each layer's gates and states for the backward pass.
        width = len(matrices[0]) + sum(item.shape[-1] for item in states)
        keep_for_backward(y, [x, *weights, x.new_empty(layers * directions, *x.shape[:-1], width)])
    return y, *(placeholder([y], name, item.shape, x.dtype, *ONE_LAUNCH) for item in states)


class _Gates(torch.autograd.Function):
    """The one kernel that follows a cell's two matrix products, and the one for its gradient."""

    @staticmethod
    def forward(ctx: Any, name: str, state: Tensor, *gates: Tensor) -> tuple[Tensor, ...]:
        """`gates` are the two products, and then any biases."""
        ctx.set_materialize_grads(False)
        ctx.name, ctx.sizes, ctx.biases = name, list(gates[0].shape), len(gates) - 2
        y = placeholder([state, *gates], name, list(state.shape), state.dtype, *ONE_LAUNCH)
        # Either kind keeps five values for each unit.
        ctx.save_for_backward(y.new_empty(len(y), 5 * y.shape[1]))
        return (y, torch.empty_like(y)) if name == "lstm_cell" else (y,)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [item for item in gradients if item is not None]
        inputs, name = [*given, *ctx.saved_tensors], f"{ctx.name}_backward"
        gates = placeholder(inputs, name, ctx.sizes, given[0].dtype, *ONE_LAUNCH)
        biases = [gates.sum(0)] * 2 if ctx.biases else []
        return None, torch.empty_like(given[0]), gates, gates, *biases


def cell(function: Any, x: Tensor, states: Any, *weights: Tensor | None) -> Any:
    """Replace an LSTM or GRU cell, whose gates a CPU computes one operator at a time."""
    hidden, state = (states, states) if isinstance(states, Tensor) else states
    input_weight, hidden_weight, *biases = (item for item in weights if item is not None)
    products = F.linear(x, input_weight), F.linear(hidden, hidden_weight)
    gates: Any = _Gates.apply
    results = gates(function.__name__, state, *products, *biases)
    return results[0] if isinstance(states, Tensor) else results


def packed(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Replace the packing of sequences of known lengths, which fake tensors cannot work out."""
    steps, samples = x.shape[batch_first], x.shape[not batch_first]
    counts = lengths.tolist()
    if len(counts) != samples or not 0 < min(counts) <= max(counts) <= steps:
        raise ValueError(f"{samples} sequences need as many lengths, from 1 to {steps}")
    data = placeholder(
        [x], "pack_padded_sequence", [sum(counts), *x.shape[2:]], x.dtype, *ONE_LAUNCH
    )
    ordered = sorted(counts)
    return data, torch.tensor([samples - bisect(ordered, step) for step in range(ordered[-1])])
