"""Predict a whole step of a network without a GPU, and say what would make it faster.

    report = seer.network.predict(model, (32, 3, 224, 224), gpu="H100", train=True, autocast="bf16")

A *step* is one forward pass, and in training the loss, the backward pass and the optimizer too. A
*trace* lists the step's *device operations*: the units of GPU work that PyTorch's operators are
lowered to. A *workload* is a trace, or just a list of convolutions. A *what-if* is a changed
workload that advice is based on.

- `workloads` opens a network. `tracing` runs it on fake tensors, after `onnx_modules` has turned
  an ONNX graph into a module. `attention` and `recurrent` pick their kernels, `fusion` does what
  `torch.compile` would, and `optimizers` adds the update. `replaying` takes a whole step from a
  profile, and `recorded` only the convolutions from tables, logs and profiles.
- `step_predictor` predicts each operation with the models in `operators`, and `report` adds it all
  up, with `wall_time` and `memory`, which replays the step in a model of PyTorch's `allocator`.
- `optimizing` predicts the step under `seer.torch`: `picking` chooses engines, `rewriting` rewrites
  and `layout_planning` layouts. That works on a `layout_graph` of the `dataflow` in each of the
  `module_regions`, whose calls have their channels-last operations from `layout_forms`.
- `comparing` ranks GPUs by speed, or by cost at the user's `prices`.
- `what_if` and `formulations` propose changes, and `advice` ranks them.

Add a kind of advice to `what_if`, an ONNX operator to `onnx_operators`, and a difference between
PyTorch on a CPU and on a GPU to `tracing` or `gpu_strides`.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from seer.core.errors import InputError
from seer.core.problem import Conv
from seer.network import advice
from seer.network.advice import Advice
from seer.network.comparing import ALL, Contenders
from seer.network.memory import Batch, at_batch, first_batch
from seer.network.picking import WorkspaceLimits
from seer.network.prices import checked_prices
from seer.network.report import Report, predict_step
from seer.network.step_predictor import ModelFolder, StepPredictor
from seer.network.workloads import ConvCalls, Trace, open_network
from seer.parsing.shapes.counter import Shape
from seer.parsing.shapes.step_options import checked_step, with_recipe
from seer.prediction.ranking import workspace_limit

__all__ = ["Advice", "Report", "Trace", "advise", "predict", "rank", "trace"]


def trace(
    source: Any,
    input: Any = None,
    *,
    inputs: Any = None,
    dtype: str | None = None,
    layout: str | None = None,
    train: bool = False,
    autocast: Any = None,
    optimizer: str | None = None,
    loss: str | Callable[..., Any] | None = None,
    accumulate: int = 1,
    checkpoint: bool | str | Sequence[str] = False,
    compile: bool = False,
    step: str | Callable[..., Any] | None = None,
    dynamic_batch: int | None = None,
) -> Trace:
    """Trace one step of a `torch.nn.Module`, a named network or an ONNX file, or read a profile.

    `input`, or `inputs`, is sizes as `seer.shapes` takes them, or example tensors: one, a tuple of
    arguments or a dict of keywords, nested in any way. `loss` may be a function of the output, and
    `step` is called as `step(module, *inputs)` in place of the module. A module is left unchanged.
    `dynamic_batch` fills an ONNX file's batch axis where `input` leaves it dynamic.
    Tracing is the slow part of a prediction, and its result holds for every GPU.
    """
    if input is not None and inputs is not None:
        raise InputError("give either input or inputs: they mean the same")
    if first_batch(dynamic_batch) != dynamic_batch:
        raise InputError("dynamic_batch must be a batch size, such as 8")
    options = checked_step(input if inputs is None else inputs, dtype, layout, bool(train))
    recipe = autocast, optimizer, loss, accumulate, checkpoint, compile, step
    return open_network(source, with_recipe(options, *recipe), dynamic_batch=dynamic_batch)


def predict(
    source: Any,
    input: Any = None,
    gpu: str | None = None,
    *,
    model: ModelFolder = None,
    batch: Batch = None,
    workspace: int | str | None = None,
    total_workspace: int | str | None = None,
    **options: Any,
) -> Report:
    """Predict one step of a `Trace`, or of any source with the `options` that `trace` takes.

    `batch` replaces the input's batch size, and `"max"` is the largest that fits. `workspace`
    limits each pass of a convolution, and `total_workspace` all of them together.
    """
    limits = WorkspaceLimits(workspace_limit(workspace), workspace_limit(total_workspace))
    predictor = StepPredictor(gpu, model)
    if not isinstance(source, Trace):
        source = trace(source, input, **{"dynamic_batch": first_batch(batch), **options})
    elif input is not None or any(x is not None and x is not False for x in options.values()):
        raise InputError("a trace fixes the input and the step's options: pass them to trace()")
    return predict_step(at_batch(source, batch, predictor), predictor, limits)


def rank(
    step: Trace,
    gpus: str | Sequence[str] = ALL,
    *,
    prices: Mapping[str, float] | None = None,
    batch: Batch = None,
) -> list[Report]:
    """Predict a step on each GPU that can run it, and return the best first.

    That is the fastest of those that fit or, with `prices` for an hour by GPU, the cheapest.
    """
    if not isinstance(step, Trace) or not isinstance(prices, Mapping | None):
        raise InputError("rank takes what seer.network.trace returns, and prices as a dict")
    names = [gpus] if isinstance(gpus, str) else list(gpus)
    contenders = Contenders(names, None, checked_prices((prices or {}).items()))
    contenders.is_ranked = True
    reports, _, left_out = contenders.compare(step, [batch], WorkspaceLimits())
    for text in left_out:
        warnings.warn(text, stacklevel=2)
    return reports


def advise(
    subject: Trace | Conv | Sequence[Conv | Shape],
    gpu: str | None = None,
    *,
    model: ModelFolder = None,
    deterministic: bool = False,
) -> list[Advice]:
    """Return the changes that would save time, the largest saving first.

    `subject` is a `Trace`, one `seer.Conv`, or the rows that `seer.shapes` returns.
    """
    if isinstance(subject, Trace):
        return advice.advise(subject, StepPredictor(gpu, model, deterministic))
    rows: Any = (
        subject if isinstance(subject, list | tuple) and type(subject) is not Shape else [subject]
    )
    if not all(isinstance(row, Conv | Shape) for row in rows):
        raise InputError(
            "advise takes what seer.network.trace or seer.shapes returns, or a seer.Conv"
        )
    shapes = [Shape(row, 1, None, None, None) if isinstance(row, Conv) else row for row in rows]
    return advice.advise(ConvCalls.of(shapes), StepPredictor(gpu, model, deterministic))
