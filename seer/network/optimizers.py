"""Add an optimizer's update to a step. It follows from the weights, so it need not be traced."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seer.core import torch_private
from seer.core.errors import InputError
from seer.network.allocator import Allocation
from seer.network.operators.calls import contiguous_meta
from seer.network.operators.lowering import optimizer_op
from seer.network.step_ops import StepOp

_NAMES = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD with momentum", "plain_sgd": "SGD"}
_STATES = {"adamw": 2, "adam": 2, "sgd": 1, "plain_sgd": 0}
"""The tensors that each optimizer keeps for a weight."""
_HOST_CALLS_PER_WEIGHT = 2
"""Python's work to collect a weight's state and clear its gradient, in calls of views.

It is the ratio of the two in a step of tiny linear layers on a CPU.
"""


class Update(NamedTuple):
    """The update of one group of weights, fused or in PyTorch's default `foreach` kernels."""

    name: str
    weights: Sequence[Tensor]
    fused: bool = True
    amsgrad: bool = False

    def __str__(self) -> str:
        return f"{'fused' if self.fused else 'foreach'} {_NAMES[self.name]}"

    def allocations(self, sizes: Sequence[int], index: int) -> list[Allocation]:
        """Return the state and the temporaries, given the weights' bytes and the update's index."""
        states = _STATES[self.name] + self.amsgrad
        kept = [Allocation(size, index, None) for size in sizes for _ in range(states)]
        # Without fusion, Adam holds the square roots of all its second moments at once.
        has_roots = not self.fused and "adam" in self.name
        return kept + [Allocation(size, index, index) for size in sizes if has_roots]

    def step_op(self) -> StepOp:
        weights = self.weights
        dtypes = (str(item.dtype).removeprefix("torch.") for item in weights)
        metas = [contiguous_meta(t, (x.numel(),)) for t, x in zip(dtypes, weights, strict=True)]
        op = optimizer_op(f"_{'fused' if self.fused else 'foreach'}_{self.name}_", metas)
        calls = 1 + _HOST_CALLS_PER_WEIGHT * len(weights)
        return StepOp(op, "(optimizer)", True, host_calls=calls)


def _weights_by_group(
    groups: Sequence[dict[str, Any]], trained: Sequence[Tensor]
) -> list[list[Tensor]]:
    """Return the trained weights that each of an optimizer's groups stands for.

    An optimizer from before the trace holds the user's weights and not their traced copies, so
    those are matched by their sizes. A lazy weight has none, and takes any copy that is left.
    """
    is_trained, held = set(trained), {item for group in groups for item in group["params"]}
    found = [[item for item in group["params"] if item in is_trained] for group in groups]
    copies = defaultdict(list)
    for item in trained:
        if item not in held:
            copies[item.shape].append(item)
    originals = [
        (item, weights)
        for group, weights in zip(groups, found, strict=True)
        for item in group["params"]
        if item.requires_grad and not isinstance(item, torch_private.FakeTensor)
        if item not in is_trained
    ]
    for item, weights in sorted(originals, key=lambda pair: nn.parameter.is_lazy(pair[0])):
        is_lazy = nn.parameter.is_lazy(item)
        if left := next(filter(None, copies.values()), None) if is_lazy else copies[item.shape]:
            weights.append(left.pop())
    return found


def _identity(optimizer: torch.optim.Optimizer) -> tuple[object, ...]:
    """Return what is the same for an optimizer that a step function creates anew at each call."""
    return type(optimizer), *(id(x) for group in optimizer.param_groups for x in group["params"])


def updates_of(
    option: str | None, stepped: Sequence[torch.optim.Optimizer], trained: Sequence[Tensor]
) -> list[Update]:
    """Return the update that `--optimizer` names, or those that the user's step function made."""
    if not stepped:
        return [Update(option, trained)] if option else []
    if option:
        raise InputError("the step function has an optimizer of its own: leave out --optimizer")
    if len(set(map(_identity, stepped))) > 1:
        raise InputError("the step function steps several optimizers, and seer can time only one")
    name, groups = type(stepped[0]).__name__, stepped[0].param_groups
    if name not in ("AdamW", "Adam", "SGD"):
        raise InputError(f"the step function's optimizer is {name}: seer knows AdamW, Adam and SGD")
    return [
        Update(
            "plain_sgd" if name == "SGD" and not group.get("momentum") else name.lower(),
            weights,
            bool(group.get("fused")),
            name != "SGD" and bool(group.get("amsgrad")),
        )
        for group, weights in zip(groups, _weights_by_group(groups, trained), strict=True)
    ]
