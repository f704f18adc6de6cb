"""Run a model with and without seer, and compare the results and the step times."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seer.core.errors import InputError
from seer.core.torch_tensors import tensors_in
from seer.plans.pick_file import PYTORCH
from seer.torch import layouts
from seer.torch.registration import registration
from seer.torch.report import summarize

_WARM_UP_STEPS = 4
"""All is timed by the third step, and repeats leave Python after that."""
_ROUNDS = 5
_ROUND_S = 0.1
_MAX_STEPS = 50


@dataclass(frozen=True, repr=False)
class Verification:
    """The result of `seer.torch.verify`.

    A difference is the largest of any one tensor: the norm of its change over its own norm.
    """

    output_difference: float
    gradient_difference: float | None
    """It is None if no gradients were computed."""
    pytorch_ms: float
    seer_ms: float
    changed_layers: tuple[str, ...]
    """The regions that run channels-last, and the layers of which seer runs at least one pass."""

    def __repr__(self) -> str:
        gradients = self.gradient_difference
        shown = ", ".join(name or "the model" for name in self.changed_layers) or "none"
        return "\n".join(
            [
                f"largest relative difference in outputs: {self.output_difference:.1e}",
                *([] if gradients is None else [f"in gradients: {gradients:.1e}"]),
                f"step: {self.pytorch_ms:.2f} ms without seer, {self.seer_ms:.2f} ms with it",
                f"changed layers: {shown}",
            ]
        )


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is dict:
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return value


def _largest_difference(results: list[Tensor | None], expected: list[Tensor | None]) -> float:
    if [getattr(item, "shape", None) for item in results] != [
        getattr(item, "shape", None) for item in expected
    ]:
        return math.inf
    norms = []
    for result, reference in zip(results, expected, strict=True):
        if result is not None and reference is not None:
            wide = torch.promote_types(reference.dtype, torch.float32)
            result, reference = result.to_dense().to(wide), reference.to_dense().to(wide)
            same = (result == reference) | (result.isnan() & reference.isnan())
            change = (
                (result - reference).masked_fill_(same, 0).norm().nan_to_num(math.inf, math.inf)
            )
            norms.append((float(change), float(reference.nan_to_num(0, 0, 0).norm())))
    # A gradient that is zero in theory, as that of a bias before a batch norm, is all rounding.
    floor = 1e-3 * max((size for _, size in norms), default=0)
    return max((change / (max(size, floor) or 1) for change, size in norms), default=0.0)


class _Step:
    """A forward and, with gradients, a backward of the user's model."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self._model = model
        self._arguments, self._keywords = (), {}
        if isinstance(inputs, Mapping):
            self._keywords = dict(inputs)
        else:
            self._arguments = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
        if not list(tensors_in([self._arguments, self._keywords])):
            raise InputError("inputs must be a tensor, or a tuple or a dict of the model's inputs")
        self._output_gradients: list[Tensor] = []

    def __call__(self) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Return the outputs, and the gradients of the inputs and the parameters."""
        leaves: list[Tensor] = []

        def copied(tensor: Tensor) -> Tensor:  # The model may write into its inputs.
            leaves.append(tensor.detach().requires_grad_(tensor.requires_grad))
            return leaves[-1].clone()

        arguments, keywords = _map_tensors(copied, (self._arguments, self._keywords))
        self._model.zero_grad()
        outputs = list(tensors_in(self._model(*arguments, **keywords)))
        if not outputs:
            raise InputError("the model returned no tensor to compare")
        if roots := [item for item in outputs if item.requires_grad]:
            if [item.shape for item in self._output_gradients] != [item.shape for item in roots]:
                self._output_gradients = [_random_gradient(item) for item in roots]
            torch.autograd.backward(roots, self._output_gradients)
        gradients = [item.grad for item in (*leaves, *self._model.parameters())] if roots else []
        return [item.detach() for item in outputs], gradients


def _random_gradient(output: Tensor) -> Tensor:
    """Return a gradient of norm about 1 for small outputs, and large enough for fp16 otherwise."""
    rng = torch.Generator(output.device).manual_seed(0)
    return torch.empty_like(output).normal_(0, max(output.numel(), 1) ** -0.25, generator=rng)


@contextmanager
def _state_restored(model: nn.Module) -> Iterator[None]:
    """Put back the model's buffers and gradients, and the random state, after the block."""
    gradients = [(item, item.grad) for item in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    tensors = (*model.parameters(), *model.buffers())
    try:
        with torch.random.fork_rng({item.device for item in tensors if item.is_cuda}):
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, name, buffer, values in buffers:
            buffer.detach().copy_(values)
            setattr(module, name, buffer)


def _clock_s() -> float:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    return time.perf_counter()


def _step_ms(step: _Step, count: int) -> float:
    start = _clock_s()
    for _ in range(count):
        step()
    return (_clock_s() - start) * 1e3 / count


@contextmanager
def _without_seer() -> Iterator[None]:
    with registration.paused(), layouts.paused():
        yield


def compare(model: nn.Module, inputs: Any) -> Verification:
    """Compare a model that seer covers with itself in plain PyTorch. The two take turns."""
    step = _Step(model, inputs)
    sides: dict[str, Callable[[], Any]] = {PYTORCH: _without_seer, "seer": nullcontext}
    times_ms: dict[str, list[float]] = {name: [] for name in sides}
    with _state_restored(model):
        _step_ms(step, _WARM_UP_STEPS)
        count = min(_MAX_STEPS, math.ceil(_ROUND_S * 1e3 / _step_ms(step, 1)))
        for _ in range(_ROUNDS):
            for name, side in sides.items():
                with side():
                    step()
                    times_ms[name].append(_step_ms(step, count))
    results = []
    for side in sides.values():
        with side(), _state_restored(model):
            results.append(step())
    (expected_outputs, expected_gradients), (outputs, gradients) = results
    summary = summarize(model)
    changed = [row.layer for row in summary.regions if row.channels_last]
    changed += [row.layer for row in summary.rows if row.candidate != PYTORCH]
    return Verification(
        _largest_difference(outputs, expected_outputs),
        _largest_difference(gradients, expected_gradients) if expected_gradients else None,
        statistics.median(times_ms[PYTORCH]),
        statistics.median(times_ms["seer"]),
        tuple(dict.fromkeys(changed)),
    )
