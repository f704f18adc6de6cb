"""Run a step of a PyTorch module on fake tensors, and report each operator that it calls."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from math import prod
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from seer.core import torch_private
from seer.core.errors import InputError
from seer.core.torch_tensors import tensors_in
from seer.parsing.shapes import module_steps
from seer.parsing.shapes.module_autocast import Autocast, replacing_in_thread
from seer.parsing.shapes.module_inputs import arguments
from seer.parsing.shapes.module_state import UserState
from seer.parsing.shapes.modules import NamedModule, load_function, running_user_code
from seer.parsing.shapes.operands import pytorch_layout
from seer.parsing.shapes.step_options import InputSpec, StepOptions

DTYPES = {"float32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_MAX_REAL_ELEMENTS = 1 << 20
"""A tensor that a module creates by itself has real values, up to this many elements."""
_LOOKED_INTO = (F.multi_head_attention_forward, Tensor.backward, torch.autograd.backward)
"""Python functions whose inner calls a mode must see, which PyTorch hides from it."""

Caller = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
"""It calls a function of PyTorch with arguments and keywords, or another in its place."""


class ObservedOp(NamedTuple):
    """One call of a PyTorch operator, with its result."""

    function: Any
    """The operator, such as `torch.ops.aten.convolution.default`."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    layer: str
    """The name of the innermost running module. It is empty in the backward pass."""
    compiled: bool = False
    """Whether the forward pass calls it within something that the user has compiled."""


@dataclass
class StepRun:
    """What a step turned out to do."""

    autocast: Autocast = field(default_factory=Autocast)
    loss: str | None = None
    checkpoints: int = 0
    recomputes: bool = False
    """Whether the backward pass ran layers again, as it does for a checkpoint."""
    ran_backward: bool = False
    """Whether the user's step function ran the backward pass itself."""
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    """Those that the user's step function stepped. They are kept from changing anything."""
    stopped_in: str | None = None
    """The layer that needed the values in a tensor, if one did. Nothing after it was run."""
    stopped_by: str = ""
    called: set[str] = field(default_factory=set)
    """The names of the submodules that were called."""

    @property
    def why_stopped(self) -> str:
        return (
            f"{self.stopped_in or 'the forward pass'} depends on the values in a tensor "
            f"({self.stopped_by}), which are not computed"
        )


def layout_of(*tensors: Tensor) -> str:
    """Return the layout, `nchw` or `nhwc`, in which PyTorch would convolve these tensors."""
    return pytorch_layout(*[(tensor.shape, tensor.stride()) for tensor in tensors])


class _OpObserver(torch_private.TorchDispatchMode):
    """A dispatch mode that runs each operator, and passes it to a callback."""

    def __init__(self, fake_mode: Any, observe: Callable[[ObservedOp], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake_mode, self._observe = fake_mode, observe
        self.user_state = UserState()
        self.layers: list[str] = []
        self.called: set[str] = set()
        self.failed_in = ""
        self.saw_backward = self.recomputes = False
        self.own_weights: set[Tensor] | None = None
        """While a user's step function runs, the only weights that it may train."""
        self.compiled = [False]
        """Whether the step, and then each of the running layers, is compiled."""

    def _run(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = func.name()
        if name == "aten::_weight_norm_interface_backward":
            # PyTorch 2.9 cannot run it on fake tensors.
            return torch.empty_like(args[1]), torch.empty_like(args[2])
        if name == "aten::index.Tensor":
            # A known mask gives a known size, which fake tensors do not work out.
            args = (args[0], [axis for item in args[1] for axis in _indices_of(item)])
        is_read_by_step = name == "aten::_local_scalar_dense" and not self.layers
        if is_read_by_step and _is_fake(args[0]) and args[0].dtype != torch.bool:
            return 1.0 if args[0].is_floating_point() else 1  # Such as the loss, for a log.
        try:
            return func(*args, **kwargs)
        except torch_private.DATA_DEPENDENT_ERRORS:
            self.failed_in = self.layers[-1] if self.layers else ""
            raise

    def _refuse_other_weights(self, args: Sequence[Any]) -> None:
        for item in tensors_in(args):
            is_real = type(item) is nn.Parameter and item.requires_grad and torch.is_grad_enabled()
            if is_real and self.own_weights is not None and item not in self.own_weights:
                raise InputError(
                    "the step function trains weights outside the module that it is given: use "
                    "its first argument, and make any other network a submodule or freeze it"
                )

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        sizes = args[0] if args and isinstance(args[0], list) else ()
        is_large = all(type(size) is int for size in sizes) and prod(sizes) > _MAX_REAL_ELEMENTS
        if self.own_weights is not None:
            self._refuse_other_weights(args)
            self.saw_backward |= torch_private.running_node_number() is not None
        self.user_state.before_operator(func, args, kwargs)
        with self._fake_mode if is_large else ExitStack():
            result = self._run(func, args, kwargs)
        self.user_state.after_operator(args, kwargs, result)
        if func is torch.ops.aten.convolution.default:
            # Fake tensors do not check channels. `args[6]` is transposed, and `args[8]` groups.
            if args[0].shape[1] != args[1].shape[not args[6]] * (1 if args[6] else args[8]):
                x_sizes, w_sizes = list(args[0].shape), list(args[1].shape)
                raise ValueError(f"an input of {x_sizes} does not fit a filter of {w_sizes}")
            # On a GPU the result has the layout that the layer ran in; on a CPU, not always.
            channels_last = layout_of(*args[:2]) == "nhwc"
            layout = CHANNELS_LAST[result.dim()] if channels_last else torch.contiguous_format
            result = torch.empty_like(result, memory_format=layout)
        if func.namespace != "prim":
            layer = self.layers[-1] if self.layers else ""
            compiled = self.compiled[-1] or torch_private.is_in_compiled_function()
            self._observe(ObservedOp(func, args, kwargs, result, layer, compiled))
        return result

    def track_layers(self, module: nn.Module) -> None:
        def push_layer(name: str, submodule: nn.Module) -> None:
            self.layers.append(name)
            self.called.add(name)
            self.recomputes |= torch_private.running_node_number() is not None
            self.compiled.append(self.compiled[-1] or "_seer_compiled" in vars(submodule))

        def pop_layer(*_: object) -> None:
            self.layers.pop()
            self.compiled.pop()

        for name, submodule in module.named_modules():
            if not isinstance(submodule, torch.jit.ScriptModule):
                name = torch_private.without_wrappers(name)
                submodule.register_forward_pre_hook(
                    lambda item, _, name=name: push_layer(name, item), prepend=True
                )
                submodule.register_forward_hook(pop_layer, always_call=True)


class _FunctionMode(TorchFunctionMode):
    """A mode that applies autocast to each function of PyTorch, and hands it to a `Caller`."""

    def __init__(self, autocast: Autocast, caller: Caller, user_state: UserState) -> None:
        super().__init__()
        self._autocast, self._caller, self._user_state = autocast, caller, user_state

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self._user_state.before_function(func, args)
        if func not in _LOOKED_INTO:
            return self._autocast.call(self._caller, func, args, dict(kwargs or {}))
        checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
        unchecked = FunctionType(func.__code__, func.__globals__ | checks, None, func.__defaults__)
        unchecked.__kwdefaults__ = func.__kwdefaults__
        with self:
            return unchecked(*args, **(kwargs or {}))


def _is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch_private.FakeTensor)


def _indices_of(index: Tensor | None) -> Sequence[Tensor | None]:
    is_known_mask = index is not None and index.dtype == torch.bool and not _is_fake(index)
    return index.nonzero().unbind(1) if index is not None and is_known_mask else [index]


def _fake_like(tensor: Tensor, fake_mode: Any, step: StepOptions) -> Tensor:
    """Return a fake tensor with the dtype and strides that `Module.to` would give this one."""
    dtype, layout = tensor.dtype, torch.preserve_format
    if step.dtype and tensor.is_floating_point():
        dtype = DTYPES.get(step.dtype, torch.float32)
    if step.layout and tensor.dim() in CHANNELS_LAST:
        layout = CHANNELS_LAST[tensor.dim()] if step.layout == "nhwc" else torch.contiguous_format
    meta = torch.empty_like(tensor, dtype=dtype, device="meta", memory_format=layout)
    with fake_mode:
        return torch.empty_strided(meta.shape, meta.stride(), dtype=dtype, device="cpu")


def _make_fake(module: nn.Module, fake_mode: Any, step: StepOptions) -> None:
    """Replace a module's parameters and buffers by fake tensors. Shared weights stay shared."""
    fakes: dict[Tensor, nn.Parameter] = {}
    for submodule in module.modules():
        for name, old in list(submodule.named_parameters(recurse=False, remove_duplicate=False)):
            if not nn.parameter.is_lazy(old):
                if old not in fakes:
                    fakes[old] = nn.Parameter(_fake_like(old, fake_mode, step), old.requires_grad)
                setattr(submodule, name, fakes[old])
        for name, buffer in list(submodule.named_buffers(recurse=False, remove_duplicate=False)):
            if nn.parameter.is_lazy(buffer):
                continue
            # Counts and indices keep their values.
            if not buffer.is_cpu or (buffer.is_floating_point() and buffer.numel() > 1):
                setattr(submodule, name, _fake_like(buffer, fake_mode, step))
        if isinstance(submodule, nn.RNNBase):
            torch_private.refresh_flat_weights(submodule)


def _fake_input(spec: InputSpec, dtype: torch.dtype, fake_mode: Any, step: StepOptions) -> Tensor:
    if not spec.example:
        dtype = getattr(torch, spec.type) if spec.type else dtype
        return _fake_like(torch.empty(spec.sizes, dtype=dtype, device="meta"), fake_mode, step)
    old = spec.example.tensor
    axes = sorted(range(old.dim()), key=lambda axis: -old.stride(axis))
    meta = torch.empty_permuted(spec.sizes, axes, dtype=old.dtype, device="meta")
    new = _fake_like(meta, fake_mode, step)
    if (values := spec.example.values(spec.sizes)) is not None:
        new = torch.empty_strided(new.shape, new.stride(), dtype=new.dtype).copy_(values)
    return new.requires_grad_(old.requires_grad and step.train)


@contextmanager
def _disabled(logger: logging.Logger) -> Iterator[None]:
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


@contextmanager
def _transformers_without_values() -> Iterator[None]:
    """Keep `nn.Transformer` from the shortcuts that need a mask's values."""

    def is_causal(original: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(*torch_private.DATA_DEPENDENT_ERRORS):
            return original(*args, **kwargs)
        return False

    with ExitStack() as stack:
        mha = torch.backends.mha
        stack.enter_context(replacing_in_thread(mha, "get_fastpath_enabled", lambda _: False))
        for name in torch_private.CAUSAL_MASK_CHECKS:
            stack.enter_context(replacing_in_thread(nn.modules.transformer, name, is_causal))
        yield


@contextmanager
def _idle_optimizers(stepped: list[torch.optim.Optimizer]) -> Iterator[None]:
    """List the optimizers that this thread steps, and hide their weights from them meanwhile."""
    thread, hidden = threading.get_ident(), {}

    def hide(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if threading.get_ident() == thread and optimizer not in hidden:
            hidden[optimizer], optimizer.param_groups = optimizer.param_groups, []
            stepped.append(optimizer)

    def restore(optimizer: torch.optim.Optimizer, *_: object) -> None:
        optimizer.param_groups = hidden.pop(optimizer, optimizer.param_groups)

    with register_optimizer_step_pre_hook(hide), register_optimizer_step_post_hook(restore):
        try:
            yield
        finally:
            for optimizer in list(hidden):
                restore(optimizer)


def _run_batch(
    network: NamedModule, step: StepOptions, forward: Callable[[], Any], run: StepRun
) -> None:
    """Run the forward pass and, in training, the loss and the backward pass."""
    autocast = step.autocast and torch.autocast("cpu", DTYPES[step.autocast])
    try:
        with autocast or ExitStack():
            if not step.train:
                forward()
                return
            outputs, run.loss = module_steps.with_loss(forward(), step.loss, bool(step.optimizer))
    except torch_private.DATA_DEPENDENT_ERRORS as error:
        run.stopped_by = str(error.func).removeprefix("aten.").partition(".")[0]
        if not (outputs := module_steps.latest_results(error) if step.train else []):
            return
    if outputs:
        torch.autograd.backward(outputs, [torch.empty_like(item) for item in outputs])
    elif not run.ran_backward:
        raise InputError(f"{network.name}: no output depends on a trainable weight")


def run_step(
    network: NamedModule,
    step: StepOptions,
    observe: Callable[[ObservedOp], None],
    caller: Caller = lambda func, args, kwargs: func(*args, **kwargs),
    after_batch: Callable[[], None] = lambda: None,
) -> StepRun:
    """Run a step, up to its optimizer. Of accumulated batches two are run, as the rest are alike.

    This consumes `network`, whose tensors become fake ones.
    """
    torch_private.require(torch_private.FAKE_TENSORS)
    module, run = network.module, StepRun()
    fake_mode = torch_private.FakeTensorMode(
        allow_non_fake_inputs=True, allow_fallback_kernels=False
    )
    observer = _OpObserver(fake_mode, observe)
    function = load_function(step.function) if isinstance(step.function, str) else step.function
    what = f"{network.name} fails on an input of {', '.join(map(str, step.inputs))}"
    with fake_mode:
        scalar = torch.empty((), device="cpu")

    def synchronize(*_: object, **__: object) -> None:
        if not observer.layers:  # To the host, that is the same as reading a value.
            scalar.item()

    # PyTorch logs a traceback for each error in a fake operator, before it raises it.
    with (
        running_user_code(what),
        _disabled(torch_private.FAKE_TENSOR_LOGGER),
        torch.inference_mode(False),
        torch.compiler.set_stance("force_eager"),
        observer.user_state.preserved(),
        _idle_optimizers(run.optimizers),
        _transformers_without_values(),
        run.autocast.taking_over(),
        replacing_in_thread(torch.cuda, "synchronize", synchronize),
    ):
        observer.user_state.own.update(module.modules())
        _make_fake(module, fake_mode, step)
        module.train(step.train)
        run.checkpoints = module_steps.add_checkpoints(module, step.checkpoint)
        observer.track_layers(module)
        dtypes = (item.dtype for item in module.parameters() if item.is_floating_point())
        dtype = next(dtypes, torch.float32)
        inputs = [_fake_input(spec, dtype, fake_mode, step) for spec in step.inputs]
        args, kwargs = arguments(module, step.inputs, step.nesting, inputs)
        observer.own_weights = set(module.parameters()) if function else None
        observer.user_state.own.update(module.parameters(), inputs)

        def forward() -> Any:
            observer.saw_backward = False
            observer.compiled[0] = "_seer_compiled" in vars(module) or step.compile
            result = function(module, *args, **kwargs) if function else module(*args, **kwargs)
            observer.compiled[0] = False
            run.ran_backward = bool(function) and observer.saw_backward
            return None if run.ran_backward else result

        function_mode = _FunctionMode(run.autocast, caller, observer.user_state)
        with torch.set_grad_enabled(step.train), function_mode, observer:
            for _ in range(min(step.accumulate, 2)):
                _run_batch(network, step, forward, run)
                after_batch()
    if observer.saw_backward and not step.train:
        raise InputError("the step function runs a backward pass: add --train")
    run.called, run.recomputes = observer.called, observer.recomputes
    run.stopped_in = observer.failed_in if run.stopped_by else None
    return run
