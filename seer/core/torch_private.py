"""Every private name of PyTorch that seer uses, each looked up once and tied to a feature.

PyTorch may remove any of these in any release. This module imports all the same: a missing name
becomes a placeholder that raises `SeerError`, and `require` refuses only the features that need
it. A name that is found is PyTorch's own object, so calling it through here costs nothing extra.

Add a name only if it has no public form, or if the public form is too slow for a path that runs
at every call of a layer. tests/torch/test_private_names.py checks that each name exists, and that
no other module uses one.
"""

import inspect
import logging
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import call
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from seer.core.errors import SeerError

OPTIMIZING = "running convolutions on seer's engines"
FAKE_TENSORS = "running a network on fake tensors"
STEP_TRACING = "tracing a network's step"
AUTOGRAD_NODES = "tying a backward pass to its forward"
OPERATOR_TIMING = "measuring PyTorch's operators"
LAYOUTS = "choosing layouts"
OPTIONAL = "an optional refinement"
"""The features that need private names. seer does without the names that are `OPTIONAL`."""

missing: dict[str, str] = {}
"""The names that this PyTorch lacks, each with the feature that needs it."""


def _error(name: str, feature: str) -> SeerError:
    return SeerError(
        f"{feature} needs {name}, which PyTorch {torch.__version__} does not have: upgrade seer, "
        "or install an earlier PyTorch"
    )


def require(*features: str) -> None:
    """Raise SeerError if this PyTorch lacks a name that one of the features needs."""
    for name, feature in missing.items():
        if feature in features:
            raise _error(name, feature)


def has(feature: str) -> bool:
    return feature not in missing.values()


def _lookup(path: str, feature: str, cuda_only: bool = False) -> Any:
    """Return the object at `module:attribute`, or else a placeholder that raises when called.

    The placeholder is a class, so that a module that subclasses it can still be imported.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        name = path.replace(":", ".")
    if not cuda_only or torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        missing[name] = feature

    class Placeholder:
        def __init__(self, *_: object, **__: object) -> None:
            raise _error(name, feature)

    return Placeholder


def _member(owner: type, name: str, feature: str) -> str:
    """Check that a class has or declares an attribute, and return the name for `getattr`."""
    is_declared = any(name in inspect.get_annotations(base) for base in owner.__mro__)
    if not is_declared and not hasattr(owner, name):
        missing[f"{owner.__module__}.{owner.__name__}.{name}"] = feature
    return name


# The flags behind torch.backends.cudnn, whose properties take several times as long to read.
get_cudnn_enabled: Callable[[], bool] = _lookup("torch._C:_get_cudnn_enabled", OPTIMIZING)
get_cudnn_benchmark: Callable[[], bool] = _lookup("torch._C:_get_cudnn_benchmark", OPTIMIZING)
get_cudnn_deterministic: Callable[[], bool] = _lookup(
    "torch._C:_get_cudnn_deterministic", OPTIMIZING
)
get_deterministic_algorithms: Callable[[], bool] = _lookup(
    "torch._C:_get_deterministic_algorithms", OPTIMIZING
)
get_fp32_precision: Callable[[str, str], str] = _lookup(
    "torch._C:_get_fp32_precision_getter", OPTIMIZING
)

# The CUDA runtime, without the Python objects that torch.cuda wraps around it.
current_device: Callable[[], int] = _lookup("torch._C:_cuda_getDevice", OPTIMIZING, cuda_only=True)
current_raw_stream: Callable[[int], int] = _lookup(
    "torch._C:_cuda_getCurrentRawStream", OPTIMIZING, cuda_only=True
)
empty_strided_cuda: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor] = _lookup(
    "torch._C:_dynamo.guards._empty_strided_cuda", OPTIMIZING
)
sleep_cycles: Callable[[int], None] = _lookup("torch.cuda:_sleep", OPTIMIZING)

# The dispatcher.
select_conv_backend = _lookup("torch._C:_select_conv_backend", OPTIMIZING)
destroy_library = _lookup("torch.library:Library._destroy", OPTIMIZING)
"""Unregister a library's kernels now, and not when it is collected."""
is_forward_ad_enabled: Callable[[], bool] = _lookup("torch._C:_is_fwd_grad_enabled", OPTIMIZING)
uses_cxx11_abi: Callable[[], bool] = _lookup("torch:compiled_with_cxx11_abi", OPTIONAL)
_TENSOR_DICTS = [_member(nn.Module, name, OPTIMIZING) for name in ("_parameters", "_buffers")]


def kernel_of(operator: str, key: str) -> Callable[..., Any]:
    """Return the kernel that an operator has now for a dispatch key."""
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    return partial(torch.library.get_kernel(operator, key).call_boxed, keys)


def tensor_dicts(module: nn.Module) -> list[dict[str, Tensor | None]]:
    """Return the dicts in which a module keeps its own parameters and buffers."""
    return [vars(module).get(name, {}) for name in _TENSOR_DICTS]


# Calls of modules, and whatever watches or transforms them.
CALL_OVERRIDE = _member(nn.Module, "_compiled_call_impl", LAYOUTS)
"""The attribute that a module calls, if it is set, in place of its hooks and its `forward`."""
CALL = _member(nn.Module, "_call_impl", LAYOUTS)
"""The method that runs a module's hooks and its `forward`."""
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
HOOK_DICTS = [_member(nn.Module, name, LAYOUTS) for name in _HOOKS]
MEMBER_DICTS = [*_TENSOR_DICTS, _member(nn.Module, "_modules", LAYOUTS)]
"""The attributes in which a module keeps its parameters, buffers and submodules."""
_GLOBAL_HOOKS = [_lookup(f"torch.nn.modules.module:_global{name}", LAYOUTS) for name in _HOOKS]
_count_function_modes = _lookup("torch._C:_len_torch_function_stack", LAYOUTS)
without_function_modes = _lookup("torch._C:DisableTorchFunction", LAYOUTS)
compiler_callback = _lookup("torch._C:_dynamo.eval_frame.get_eval_frame_callback", LAYOUTS)
"""It returns None unless `torch.compile` looks at the frames that start."""
_INTERCEPTORS = [
    _lookup("torch._C:_len_torch_dispatch_stack", LAYOUTS),
    _lookup("torch._C:_are_functorch_transforms_active", LAYOUTS),
    _lookup("torch._C:_is_tracing", LAYOUTS),
    partial(_lookup("torch._C:_autograd._top_saved_tensors_default_hooks", LAYOUTS), True),
]
_lookup("torch.autograd.forward_ad:_current_level", LAYOUTS)
_TensorGuards = _lookup("torch._C:_dynamo.guards.TensorGuards", LAYOUTS)
innermost_function_mode = _lookup("torch.overrides:_get_current_function_mode", LAYOUTS)
unsafe_view = _lookup("torch:ops.aten._unsafe_view.default", LAYOUTS)
"""A view that autograd takes for a new tensor, so that writing into it costs nothing extra."""
TORCH_FUNCTION_MODULES = ("torch.nn.functional", "torch.functional", "torch._tensor")
"""The Python modules whose functions hand their whole call to a torch function mode."""
FORWARDING_MODULES = (*TORCH_FUNCTION_MODULES, "torch.overrides", "torch._jit_internal")
CONSTANT_FUNCTIONS = [
    _lookup(f"torch._C:{name}", LAYOUTS)
    for name in ("_is_tracing", "_get_tracing_state", "_log_api_usage_once")
]
"""Repeating a call of these changes nothing, as long as `is_intercepted` is false."""
has_storage = _lookup("torch._C:_has_storage", LAYOUTS)
"""It is false for the batched gradients that `vmap` passes to a backward function."""
assertion = _lookup("torch:_assert", LAYOUTS)


def is_intercepted(function_modes: int = 0) -> bool:
    """Return whether a mode, a transform, a tracer or a global hook sees this thread's calls.

    `function_modes` is the number of torch function modes that are the caller's own.
    """
    return (
        any(map(call, _INTERCEPTORS))
        or _count_function_modes() > function_modes
        or any(_GLOBAL_HOOKS)
        or torch.autograd.forward_ad._current_level >= 0
    )


def restore_function_modes(error: BaseException) -> None:
    """Put back a mode that an interrupt has left off the stack, as PyTorch would only later."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A traceback may lack the frame that a profile function was called for.
    for frame in (*frames, *(item.f_back for item in frames)):
        if frame and frame.f_globals.get("__name__") == "contextlib":
            generator: Any = getattr(frame.f_locals.get("self"), "gen", None)
            if getattr(generator, "__name__", "") == "_pop_mode_temporarily":
                generator.close()


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a check that its arguments have the same types, sizes, strides and flags."""
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def saves_its_result(tensor: Tensor) -> bool:
    """Return whether the operator that made a tensor keeps it for the backward pass."""
    return hasattr(type(tensor.grad_fn), "_saved_result")


def is_compiler_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


# torch.compile. The public decorators for these would import the whole compiler.
_set_frame_strategy = _lookup("torch._C:_dynamo.eval_frame.set_code_exec_strategy", OPTIONAL)
_FrameStrategy = _lookup("torch._C:_dynamo.eval_frame._FrameExecStrategy", OPTIONAL)
_FrameAction = _lookup("torch._C:_dynamo.eval_frame._FrameAction", OPTIONAL)
COMPILER_MODULES = ("torch._dynamo", "torch._refs")
"""Slow imports that PyTorch makes on first use, such as the first call under a dispatch mode."""


def never_compile(code: CodeType, nor_callees: bool = True) -> None:
    """Keep `torch.compile` from starting a graph at a function, or at any that it calls."""
    with suppress(SeerError, AttributeError):
        callees = _FrameAction.SKIP if nor_callees else _FrameAction.DEFAULT
        _set_frame_strategy(code, _FrameStrategy(_FrameAction.SKIP, callees))


def _check_caller(context: Any) -> None:
    """Compare `module` of the function below with `self` two frames up, as Dynamo traces them."""
    with suppress(AttributeError, KeyError):
        variables = context.get_local("module"), context.get_local("self", stacklevel=2)
        module, caller = (
            item._i_will_not_complain_if_bc_breaks_VariableTracker().value for item in variables
        )
        if caller is not module:
            context.graph_break("a copy of an optimized module")


def break_graph_unless_caller_is(module: nn.Module) -> None:
    """In a function that Dynamo traces, end the graph unless this module's method called it."""
    torch._dynamo.comptime.comptime(_check_caller)


def calls_compiled_code(frame: FrameType) -> bool:
    """Return whether a frame may be calling a compiled graph, as `fn(*args)`."""
    module = frame.f_globals.get("__name__")
    return module == "torch._dynamo.eval_frame" and frame.f_code.co_name == "_fn"


def is_compiled_nodes_forward(frame: FrameType) -> bool:
    """Return whether a frame is the `forward` of a compiled graph's `autograd.Function`."""
    module = "torch._functorch._aot_autograd.runtime_wrappers"
    return frame.f_code.co_name == "forward" and frame.f_globals.get("__name__") == module


def is_warming_up_a_graph() -> bool:
    """Return whether this is the one run that `mode="reduce-overhead"` makes before a capture."""
    module = "torch._inductor.cudagraph_trees"
    return module in sys.modules and any(
        frame.f_code.co_name == "run_eager" and frame.f_globals.get("__name__") == module
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


COMPILER_ENTRY = "torch._inductor.compile_fx"
"""The module that is imported before Inductor compiles its first graph."""


def graph_pass() -> Any:
    """Return the pass that Inductor runs on Dynamo's graphs. This imports the whole compiler."""
    return pkgutil.resolve_name("torch._inductor.config").pre_grad_custom_pass


def set_graph_pass(function: Any) -> None:
    pkgutil.resolve_name("torch._inductor.config").pre_grad_custom_pass = function


def declare_graph_pass(cls: type) -> None:
    """Tell Inductor that a class has a `uuid` for the keys of its caches."""
    pkgutil.resolve_name("torch._inductor.custom_graph_pass:CustomGraphPass").register(cls)


def with_stride_order(tensor: Any, strides: Sequence[int]) -> Any:
    """Return a tensor's values, which Inductor must store in this order. It has no backward."""
    return pkgutil.resolve_name("torch._inductor.inductor_prims:force_stride_order")(
        tensor, strides
    )


def inputs_being_compiled() -> Sequence[Any]:
    """Return the real arguments of the graph that Dynamo is handing to a compiler, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_dynamos = frame.f_globals.get("__name__") == "torch._dynamo.output_graph"
        if is_dynamos and frame.f_code.co_name == "call_user_compiler":
            return frame.f_locals["example_inputs"]  # type: ignore[no-any-return]
    return ()


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def compiled_parts(module: nn.Module) -> list[str]:
    """Return the names of the submodules that were compiled in place, or whose `forward` was."""
    return [
        name
        for name, item in module.named_modules()
        if any(
            hasattr(vars(item).get(method), "_torchdynamo_orig_callable")
            for method in (CALL_OVERRIDE, "forward")
        )
    ]


def is_in_compiled_function() -> bool:
    """Return whether a function that `torch.compile` returned is among the callers."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


def without_wrappers(layer: str) -> str:
    """Return a submodule's name as it is without `torch.compile`."""
    return ".".join(part for part in layer.split(".") if part != "_orig_mod")


def autocast_settings(region: Any) -> tuple[str, bool, torch.dtype, bool]:
    """Return a `torch.autocast`'s device, whether it is on, its dtype, and whether it caches."""
    return region.device, region._enabled, region.fast_dtype, region._cache_enabled


# Fake tensors.
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = _lookup("torch.utils._python_dispatch:TorchDispatchMode", FAKE_TENSORS)
without_dispatch_modes = _lookup("torch.utils._python_dispatch:_disable_current_modes", LAYOUTS)
_FAKE_TENSOR = "torch._subclasses.fake_tensor"
FakeTensorMode = _lookup(f"{_FAKE_TENSOR}:FakeTensorMode", FAKE_TENSORS)
FakeTensor = _lookup(f"{_FAKE_TENSOR}:FakeTensor", FAKE_TENSORS)
DATA_DEPENDENT_ERRORS = (
    _lookup(f"{_FAKE_TENSOR}:DataDependentOutputException", FAKE_TENSORS),
    _lookup(f"{_FAKE_TENSOR}:DynamicOutputShapeException", FAKE_TENSORS),
)
"""What a fake operator raises if its result, or the result's shape, depends on tensor values."""
FAKE_TENSOR_LOGGER = logging.getLogger(_FAKE_TENSOR)
refresh_flat_weights = _lookup("torch.nn:RNNBase._init_flat_weights", FAKE_TENSORS)
"""Rebuild the list of weights that a recurrent layer caches, after they have been replaced."""
parse_to = _lookup("torch._C:_nn._parse_to", OPTIONAL)
"""The function through which `Module.to` reads its arguments."""
SAVING_FUNCTIONS = [
    name for name in ("_open_zipfile_writer", "_save") if hasattr(torch.serialization, name)
]
"""The functions of `torch.serialization` through which `torch.save` opens and writes a file."""

# Operators and autograd nodes, as a dispatch mode or a kernel sees them.
_current_autograd_node = _lookup("torch._C:_current_autograd_node", AUTOGRAD_NODES)
_next_sequence_number = _lookup("torch._C:_autograd._get_sequence_nr", AUTOGRAD_NODES)
_lookup("torch._C:_FunctionBase._sequence_nr", AUTOGRAD_NODES)
_lookup("torch:ops.aten.add.Tensor._schema", FAKE_TENSORS)
_lookup("torch:UntypedStorage._cdata", STEP_TRACING)
efficient_attention = _lookup("torch:_scaled_dot_product_efficient_attention", STEP_TRACING)
"""The GPU's kernel for the attention that a CPU has no fused kernel for."""


def newest_node_number() -> int:
    """Return the sequence number of the autograd node that this thread created last."""
    return int(_next_sequence_number()) - 1


def running_node_number() -> int | None:
    """Return the sequence number of the running autograd node, or None outside a backward pass."""
    node = _current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def mutates_arguments(operator: Any) -> bool:
    """Return whether an operator's schema says that it writes into an argument."""
    return bool(operator._schema.is_mutable)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that a call may write into, with a batch norm's running statistics."""
    return [
        args[index] if index < len(args) else kwargs.get(item.name)
        for index, item in enumerate(operator._schema.arguments)
        if (item.alias_info and item.alias_info.is_write) or item.name.startswith("running_")
    ]


def parameters_of(operator: Any) -> list[tuple[str, bool, Any]]:
    """Return the name of each of an operator's parameters, if it is a keyword, and its default."""
    return [(item.name, item.kwarg_only, item.default_value) for item in operator._schema.arguments]


def storage_address(tensor: Tensor) -> int:
    """Return the address of a tensor's storage object, which fake tensors have too."""
    return int(tensor.untyped_storage()._cdata)


# The profiler.
profiler_range = _lookup("torch._C:_profiler._RecordFunctionFast", OPERATOR_TIMING)
"""Like `torch.profiler.record_function`, but not itself an operator, and much faster."""
_clear_cublas_workspaces = _lookup("torch._C:_cuda_clearCublasWorkspaces", OPTIONAL, cuda_only=True)


def clear_cublas_workspaces() -> None:
    """Free the workspace that PyTorch keeps for each cuBLAS handle, if this PyTorch can."""
    with suppress(SeerError):
        _clear_cublas_workspaces()


# Attention.
VARLEN_ATTENTION = "_varlen_attn"
"""The name of the operator behind `varlen_attn`."""
CAUSAL_MASK_CHECKS = [
    name for name in ("_detect_is_causal_mask",) if hasattr(nn.modules.transformer, name)
]
"""The function with which `nn.Transformer` compares a mask's values to a causal mask's."""
GROUPED_MATMUL = "_grouped_mm"
"""The name of the operator that runs the experts of a mixture of experts."""


def flex_attention_on_cpu() -> Any:
    """Return a context in which `flex_attention` can train on a CPU, and compiles nothing."""
    from unittest import mock

    return mock.patch.multiple(
        "torch.nn.attention.flex_attention",
        create=True,
        _validate_device=lambda *_: None,
        _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True,
    )
