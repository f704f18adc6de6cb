"""Trace a step of a PyTorch module on fake CPU tensors, corrected to what a GPU would run."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.lazy import LazyModuleMixin

from seer.core import torch_private
from seer.core.errors import InputError
from seer.core.torch_tensors import tensors_in
from seer.network import attention, fusion, placeholder_ops, recurrent
from seer.network.allocator import Allocation
from seer.network.dataflow import Dataflow
from seer.network.gpu_strides import set_gpu_strides
from seer.network.module_regions import RegionFinder, assign_regions
from seer.network.operators.lowering import DeviceOp, OpLowering
from seer.network.operators.recording import OpRecorder
from seer.network.optimizers import Update, updates_of
from seer.network.step_ops import Missing, StepOp, TracedStep
from seer.parsing.shapes.module_runs import DTYPES, ObservedOp, StepRun, run_step
from seer.parsing.shapes.modules import NamedModule, load_function
from seer.parsing.shapes.step_options import StepOptions

_ALLOCATOR_BLOCK = 512
"""PyTorch's CUDA allocator rounds sizes up to a multiple of this many bytes."""
_MAX_SAMPLING_BLOCKS, _POINTS_PER_BLOCK = 65_535, 256
"""Limits of cuDNN 9.19's `grid_sample`, found by trial. It pads a sample's points to fours."""
_SPARSE_AS_DENSE = (
    "an embedding's sparse gradient is counted as a dense one, which takes more time and memory"
)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    """Run a layer norm in place of the GPU's fused RMS norm, which is a variant of its kernel."""
    if weight is None or weight.dtype == input.dtype:
        return F.layer_norm(input, normalized_shape, weight)
    return F.rms_norm(input, normalized_shape, weight, eps)


def _check_grid_sample(x: Tensor, grid: Tensor, **options: Any) -> None:
    """Fail as a GPU does where PyTorch hands cuDNN too large a batch (pytorch/pytorch#88380)."""
    settings = options["mode"], options["padding_mode"], options["align_corners"]
    has_cudnns_sizes = x.dim() == 4 and x.shape[1] <= 1024 and max(x.numel(), grid.numel()) < 2**31
    is_in_cudnn = has_cudnns_sizes and x.dtype != torch.bfloat16 and torch.backends.cudnn.enabled
    points = 4 * max(1, -(-grid.shape[1:-1].numel() // 4))
    limit = _MAX_SAMPLING_BLOCKS * max(1, _POINTS_PER_BLOCK // points)
    if is_in_cudnn and settings == ("bilinear", "zeros", True) and len(x) > limit:
        raise RuntimeError(
            f"cuDNN's grid_sample takes a batch of at most {limit:,} for this grid, not {len(x):,}"
        )


def _is_packing(name: str) -> bool:
    return name.lstrip("_") == "pack_padded_sequence"


def _call_as_on_gpu(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function of PyTorch so that it decomposes as it does on a GPU.

    There, dropout is one kernel, group norm runs only in NCHW, and a recurrent layer is one call.
    """
    if func in recurrent.LAYERS and not kwargs:
        return recurrent.layer(func, *args)
    if func in recurrent.CELLS and not kwargs:
        return recurrent.cell(func, *args)
    name = getattr(func, "__name__", "").partition(".")[0]
    if _is_packing(name) and placeholder_ops.has_values(args[1]):
        return recurrent.packed(*args)
    if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
        if not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
    elif func is F.scaled_dot_product_attention:
        func = attention.scaled_dot_product
    elif name == torch_private.VARLEN_ATTENTION:
        return attention.variable_length(*args)
    elif name == torch_private.GROUPED_MATMUL and len(args) > 1 and args[1].dim() == 3:
        return placeholder_ops.grouped_matmul(*args[:2])
    elif func in (F.rms_norm, torch.rms_norm):
        func = _rms_norm
    elif func is F.ctc_loss:
        func = placeholder_ops.ctc_loss
    elif func is F.grid_sample:
        _check_grid_sample(*args, **kwargs)
    elif func is F.group_norm:
        args = (args[0].contiguous(), *args[1:])
    return func(*args, **kwargs)


class _StepTracer:
    """An observer that lowers each operator to device operations, and tracks live memory."""

    def __init__(self, step: StepOptions, module: nn.Module) -> None:
        self.dataflow, self.regions = Dataflow(), RegionFinder(module)
        self.ops: list[StepOp] = []
        self.flows: list[fusion.Flow] = []
        """The tensors that each of `ops` reads and writes."""
        self.returned: set[int] | None = None
        """The storages that exist when the forward pass ends, if all of it is compiled."""
        self.warnings: set[str] = set()
        self.sequence_first: set[tuple[int, ...]] = set()
        self.state_sizes: set[tuple[int, ...]] = set()
        self._is_compiled = False
        """Whether the latest operator was called in compiled code."""
        self._host_calls = 0
        self._repeats, self._later_repeats = 1, step.accumulate - 1
        self._resident: dict[int, int] = {}
        """The bytes of each storage that the step uses but did not allocate."""
        self._recorder = OpRecorder()
        self._lowering = OpLowering(step.dtype if step.dtype in ("fp32", "tf32") else "float32")
        self._is_paused = False
        can_leave = torch_private.has(torch_private.LAYOUTS)
        self._without_modes = torch_private.without_function_modes if can_leave else nullcontext
        self._layer_of_node: dict[int, tuple[str, bool]] = {}
        self._allocated: set[int] = set()
        self._allocations: list[Allocation] = []
        self._alive: dict[int, int] = {}
        """For each storage that the step holds, the index of its allocation."""
        self._interned: dict[DeviceOp, DeviceOp] = {}
        """Equal operations share one object, which `StepPredictor` looks up by identity."""

    def _free(self, storage: int, address: int) -> None:
        self._recorder.forget(address)
        index = self._alive.pop(storage)
        self._allocations[index] = self._allocations[index]._replace(last=len(self.ops) - 1)

    def _locate(self, op: ObservedOp) -> tuple[str, bool, bool]:
        """Return an operator's layer, whether it is compiled, and whether it is in the backward.

        Autograd numbers its nodes in the forward pass, which leads from a gradient back to its
        layer.
        """
        node = torch_private.running_node_number()
        if node is None:
            place = op.layer, op.compiled
            self._layer_of_node.setdefault(torch_private.newest_node_number(), place)
            return *place, False
        previous = (self.ops[-1].layer, self.flows[-1].compiled) if self.ops else ("", False)
        layer, compiled = self._layer_of_node.get(node, previous)
        is_recomputed = torch.is_grad_enabled() and op.layer  # A checkpoint runs its layers again.
        return op.layer if is_recomputed else layer, compiled, True

    def _add_resident(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (storage := self._recorder.storage_id(tensor)) not in self._allocated:
                self._resident[storage] = _allocated_bytes(tensor)

    def observe(self, op: ObservedOp) -> None:
        # In the backward pass, the modes would otherwise see each query of a tensor's sizes.
        with self._without_modes():
            if not self._is_paused:
                self._lower(op)

    def _lower(self, op: ObservedOp) -> None:
        set_gpu_strides(op)
        for tensor in self._recorder.add(*op[:4]):
            self._allocated.add(storage := self._recorder.storage_id(tensor))
            self._alive[storage] = len(self._allocations)
            self._allocations.append(Allocation(_allocated_bytes(tensor), len(self.ops), None))
            address = torch_private.storage_address(tensor)
            weakref.finalize(tensor.untyped_storage(), self._free, storage, address)
        self._add_resident(tensors_in([op.args, op.kwargs]))
        self._host_calls += 1
        layer, compiled, backward = self._locate(op)
        self._is_compiled = compiled
        is_read_back = op.function.name() == "aten::_local_scalar_dense"
        if is_read_back and self.ops and isinstance(op.args[0], torch_private.FakeTensor):
            self.ops[-1] = self.ops[-1]._replace(is_awaited=True)
        name, args, keywords, results = self._recorder.calls.pop()
        if not results and torch_private.mutates_arguments(op.function):
            keywords["out"] = None  # It writes into an argument, whatever its name.
        lowered = (
            placeholder_ops.resolve_placeholder(item, self._lowering.float32_as != "fp32")
            for item in self._lowering.lower([name, args, keywords, results])
        )
        device_ops = [self._interned.setdefault(device_op, device_op) for device_op in lowered]
        span = len(self.ops), len(self.ops) + len(device_ops) - 1
        copies = (item.call.results[0] for item in device_ops if item.role == "copy")
        self._allocations += [Allocation(copy.bytes, *span) for copy in copies]
        node = (
            torch_private.running_node_number() if backward else torch_private.newest_node_number()
        )
        call = self.dataflow.add([name, args, keywords, results], node, backward, bool(device_ops))
        if call and not backward:
            call.region, call.is_compiled = self.regions.running, compiled
        for device_op in device_ops:
            place = layer, backward, self._repeats
            self.ops.append(
                StepOp(device_op, *place, host_calls=self._host_calls, forward_call=call)
            )
            self.flows.append(fusion.Flow(compiled, [args, *keywords.values()], results))
            self._host_calls = 0

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function of PyTorch as a GPU would run it."""
        self.regions.note_function(func, args, kwargs)
        name = getattr(func, "__name__", "")
        if func in (F.embedding, F.embedding_bag):
            if args[0].is_floating_point():
                raise TypeError("an embedding takes integers: write that input like 8x512:int64")
            if kwargs.get("sparse") and args[1].requires_grad and torch.is_grad_enabled():
                kwargs["sparse"] = False
                self.warnings.add(_SPARSE_AS_DENSE)
        elif _is_packing(name) and not args[2]:
            self.sequence_first.add(tuple(args[0].shape[:2]))
        if name != "flex_attention":
            return _call_as_on_gpu(func, args, kwargs)
        args[0].detach()  # Observing an operator tells whether this code is compiled.
        return attention.flex(args, self._is_compiled, self.warnings)

    def note_sequence(self, layer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Note the arguments of one of the `sequence_layers` whose second axis is the batch."""
        x = args[0] if args else kwargs.get("query", kwargs.get("input"))
        if isinstance(x, Tensor) and x.dim() == 3 and not layer.batch_first:
            self.sequence_first.add(tuple(x.shape[:2]))
        if isinstance(layer, nn.RNNBase):
            states = tensors_in([args[1:], kwargs.get("hx")])
            self.state_sizes.update(tuple(item.shape) for item in states if item.dim() == 3)

    def note_return(self, *_: object) -> None:
        self.returned = {*(self.returned or ()), *self._alive, *self._resident}

    def end_batch(self) -> None:
        """Let the next batch stand for all that add their gradients to those of the first."""
        self._repeats = self._later_repeats

    def run_untraced(self, build: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Run a lazy module's initializer, which is no part of a step."""
        self._is_paused = True
        build(*args, **kwargs)
        self._is_paused = False

    def trained(self, module: nn.Module) -> list[Tensor]:
        """Return the weights that got a gradient, which a step function may have cleared again."""
        weights = [
            x for x in module.parameters() if not nn.parameter.is_lazy(x) and x.requires_grad
        ]
        used = [item for item in weights if self._recorder.storage_id(item) in self._resident]
        return [item for item in weights if item.grad is not None] or [*used]

    def resident_bytes(self, module: nn.Module) -> tuple[int, int]:
        """Return the memory of all weights and buffers, used or not, and that of the inputs."""
        stored = [
            x for x in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(x)
        ]
        self._add_resident(stored)
        storages = set(map(self._recorder.storage_id, stored))
        weights = sum(size for storage, size in self._resident.items() if storage in storages)
        return weights, sum(self._resident.values()) - weights

    def allocations(self, gradients: set[int]) -> tuple[list[Allocation], list[Allocation]]:
        """Return the step's allocations, and apart from them those that the module keeps."""
        kept = {index for storage, index in list(self._alive.items()) if storage not in gradients}
        others = [item for index, item in enumerate(self._allocations) if index not in kept]
        return others, [self._allocations[index] for index in sorted(kept)]

    def matrix_storages(self, module: nn.Module) -> frozenset[int]:
        weights = [x for x in module.parameters() if not nn.parameter.is_lazy(x)]
        return frozenset(self._recorder.storage_id(x) for x in weights if x.dim() == 2)

    def gradient_storages(self, weights: Sequence[Tensor]) -> set[int]:
        return {self._recorder.storage_id(item.grad) for item in weights if item.grad is not None}


def _allocated_bytes(tensor: Tensor) -> int:
    return -(-tensor.untyped_storage().nbytes() // _ALLOCATOR_BLOCK) * _ALLOCATOR_BLOCK


def _ended(
    allocations: list[Allocation],
    leftovers: list[Allocation],
    gradient_bytes: int,
    first_update: int,
    count: int,
) -> list[Allocation]:
    """Give an end to what outlived the trace, in a step of `count` operations.

    The gradients last through the updates, even if a step function has cleared them. What a module
    keeps lasts until the next step has replaced it.
    """
    cleared_bytes = gradient_bytes - sum(item.bytes for item in allocations if item.last is None)
    ends = [
        *((item, count - 1 if item.last is None else item.last) for item in allocations),
        *((item, count + min(item.first, count - 1)) for item in leftovers),
        (Allocation(max(0, cleared_bytes), first_update, None), count - 1),
    ]
    return [item._replace(last=last) for item, last in ends if item.first <= min(last, count - 1)]


def _missing(module: nn.Module, run: StepRun) -> Missing:
    def count(item: nn.Module) -> int:
        return sum(x.numel() for x in item.parameters() if not nn.parameter.is_lazy(x))

    def unreached(item: nn.Module, prefix: str) -> Iterator[tuple[str, int]]:
        for name, child in item.named_children():
            path = torch_private.without_wrappers(prefix + name)
            if any(f"{called}.".startswith(f"{path}.") for called in run.called):
                yield from unreached(child, f"{path}.")
            elif count(child):
                yield path, count(child)

    counts = dict(unreached(module, ""))
    share = min(1, sum(counts.values()) / max(1, count(module)))
    return Missing(run.stopped_in or "", run.stopped_by, list(counts), round(share, 4))


def _partial_warning(name: str, run: StepRun, missing: Missing) -> str:
    layers = ", ".join(missing.layers[:6]) + ", ..." * (len(missing.layers) > 6)
    rest = f"{layers}, with {missing.weights_share:.0%} of the weights"
    return (
        f"{name} is predicted only in part: {run.why_stopped}. The time and the activations lack "
        f"all that follows: {rest if layers else 'no layer with weights is in that'}. Record a "
        "trace of it to see the whole step"
    )


def _includes(
    step: StepOptions, run: StepRun, module: nn.Module, updates: list[Update], compiled: str
) -> list[str]:
    """Say what a step is made of, and what it lacks that a reader might expect."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    weights = {
        names.get(x.dtype, str(x.dtype)) for x in module.parameters() if x.is_floating_point()
    }
    casts = " and ".join(sorted(names.get(dtype, str(dtype)) for dtype in run.autocast.dtypes))
    casts = casts or step.autocast or ""
    parts = [
        "your step function" if step.function else "",
        "forward and backward" if step.train else "forward only",
        "only the part that can be traced" if run.stopped_by else "",
        f"{' and '.join(sorted(weights))} weights" if weights else "",
        f"{casts} autocast" if casts else "no autocast",
    ]
    if step.train:
        parts += [
            f"loss: {run.loss}" if run.loss else "" if step.function else "no loss",
            " and ".join(dict.fromkeys(map(str, updates))) or "no optimizer",
            f"{step.accumulate} accumulated batches" if step.accumulate > 1 else "",
            f"{run.checkpoints} checkpointed modules" if run.checkpoints else "",
            "the network's own checkpoints" if run.recomputes and not run.checkpoints else "",
        ]
    return [*filter(None, parts), compiled]


def sequence_layers(module: nn.Module) -> list[nn.Module]:
    """Return the layers that take the second axis of an input or a state for the batch."""
    return [
        item
        for item in module.modules()
        if isinstance(item, nn.RNNBase)
        or (isinstance(item, nn.MultiheadAttention) and not item.batch_first)
    ]


def trace_module(network: NamedModule, step: StepOptions) -> TracedStep:
    """Trace one step. This consumes `network`, whose tensors become fake ones."""
    torch_private.require(torch_private.STEP_TRACING, torch_private.AUTOGRAD_NODES)
    tracer, module = _StepTracer(step, network.module), network.module
    lazy: list[Any] = [m for m in module.modules() if isinstance(m, LazyModuleMixin)]
    for layer in lazy:
        if step.dtype:
            layer.to(DTYPES.get(step.dtype, torch.float32))
        layer.initialize_parameters = partial(tracer.run_untraced, layer.initialize_parameters)
    for layer in sequence_layers(module):
        layer.register_forward_pre_hook(tracer.note_sequence, with_kwargs=True)
    if step.compile and step.function:
        function = load_function(step.function) if isinstance(step.function, str) else step.function

        def compiled_step(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            tracer.note_return()
            return result

        step = step._replace(function=compiled_step)
    elif step.compile and not isinstance(module, torch.jit.ScriptModule):
        module.register_forward_hook(tracer.note_return)
    with torch_private.flex_attention_on_cpu():
        run = run_step(network, step, tracer.observe, tracer.call, tracer.end_batch)
    if run.stopped_by and not tracer.ops:
        raise InputError(f"{network.name}: {run.why_stopped}: give example tensors in Python")
    if run.ran_backward and step.loss not in (None, "none"):
        raise InputError("the step function runs the backward pass itself: leave out --loss")
    assign_regions(tracer.dataflow.calls)
    ops, trained = tracer.ops, tracer.trained(module) if step.train else []
    gradients = tracer.gradient_storages(trained)
    allocations, leftovers = tracer.allocations(gradients)
    if compiled := any(flow.compiled for flow in tracer.flows):
        ops, allocations = fusion.fused(ops, tracer.flows, gradients, tracer.returned)
        leftovers = []
    elif run.stopped_by:
        allocations, leftovers = allocations + leftovers, []
    if run.stopped_by and step.train:  # The weights that were not reached are trained too.
        trained = [
            x for x in module.parameters() if x.requires_grad and not nn.parameter.is_lazy(x)
        ]
    gradient_bytes = sum(map(_allocated_bytes, trained))
    updates, traced_count = updates_of(step.optimizer, run.optimizers, trained), len(ops)
    # Under accumulation the step function has run twice, and its updates count for one of those.
    repeats = max(1, len(run.optimizers) // min(step.accumulate, 2))
    states = []
    for update in updates:
        if any(sizes := list(map(_allocated_bytes, update.weights))):
            states += update.allocations(sizes, len(ops))
            ops = [*ops, update.step_op()._replace(calls=repeats)]
    allocations = _ended(allocations, leftovers, gradient_bytes, traced_count, len(ops))
    in_model = (
        flow.compiled for op, flow in zip(tracer.ops, tracer.flows, strict=True) if op.layer
    )
    mode = "eager" if not compiled else "compiled" if all(in_model) else "compiled in part"
    missing = _missing(module, run) if run.stopped_by else None
    partial_warnings = [_partial_warning(network.name, run, missing)] if missing else []
    return TracedStep(
        ops,
        *tracer.resident_bytes(module),
        gradient_bytes=gradient_bytes,
        allocations=allocations + states,
        includes=_includes(step, run, module, updates, mode),
        autocast=bool(run.autocast.dtypes),
        compiled=compiled,
        matrices=tracer.matrix_storages(module),
        sequence_first=frozenset(tracer.sequence_first),
        state_sizes=frozenset(tracer.state_sizes),
        missing=missing,
        warnings=[*partial_warnings, *run.autocast.warnings, *tracer.warnings],
        forward_calls=tracer.dataflow.calls,
    )
