"""Run group norm and instance norm channels-last, on the kernels of group_norm.cu.

PyTorch's own make their input contiguous, which would cost two conversions for each norm.
"""

import ctypes
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seer.core.errors import SeerError
from seer.core.torch_private import has_storage
from seer.cuda import nvrtc
from seer.cuda.driver import Kernel, Module
from seer.torch import cuda
from seer.torch.layouts.conversions import restrided
from seer.torch.layouts.graph import Operation, TensorSpec, Value

_TYPES = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
_FORWARD = ("chunk_moments", "group_statistics", "normalize")
_BACKWARD = ("chunk_gradients", "group_gradients", "input_gradient")
_THREADS = 256
_BLOCKS = 1024
"""Enough to fill a large GPU. More would only lengthen the sums over the chunks."""
_MIN_ROWS_PER_THREAD = 8
_MAX_SAMPLES = 65_535
_ALIGNMENT = 16


class _Job(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("x", "y", "x_gradient", "weight", "bias")),
        *((name, ctypes.c_void_p) for name in ("statistics", "partials", "gradient_means")),
        *((name, ctypes.c_longlong) for name in ("rows", "chunk_rows")),
        *((name, ctypes.c_int) for name in ("channels", "groups", "chunks")),
        ("epsilon", ctypes.c_float),
    ]


def load_kernels(source: str, device: torch.device) -> Module:
    if device.type != "cuda" or not torch.version.cuda:
        raise SeerError("seer's group norm needs an NVIDIA GPU")
    major = int(torch.version.cuda.partition(".")[0])
    with cuda.on_device(device.index):
        return nvrtc.load(source, device.index, torch.cuda.get_device_capability(device), major)


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class GroupNorm:
    """One norm at one size. `load` must come before a call.

    With `copies_weight`, the backward pass gets a copy, so that the weight may change before it.
    """

    def __init__(
        self,
        x: TensorSpec,
        y: torch.dtype,
        parameters: torch.dtype,
        groups: int,
        epsilon: float,
        copies_weight: bool = False,
    ) -> None:
        self.groups, self.epsilon, self.output_dtype = groups, epsilon, y
        self._copies_weight = copies_weight
        self._x = x.with_innermost(1)
        samples, channels, rows = *x.sizes[:2], math.prod(x.sizes[2:])
        width = math.gcd(channels, _ALIGNMENT // x.dtype.itemsize)
        types = {"INPUT": x.dtype, "OUTPUT": y, "PARAMETER": parameters}
        self._macros = [("WIDTH", width), *((name, _TYPES[dtype]) for name, dtype in types.items())]
        slices = math.ceil(channels // width / _THREADS)
        block_columns = math.ceil(channels // width / slices)
        block_rows = _THREADS // block_columns
        chunk_rows = math.ceil(rows / math.ceil(_BLOCKS / samples / slices))
        chunk_rows = max(chunk_rows, block_rows * _MIN_ROWS_PER_THREAD)
        chunks = math.ceil(rows / chunk_rows)
        over_rows = (chunks, slices, samples), (block_columns, block_rows, 1)
        group_threads = min(_THREADS, max(32, chunks * channels // groups))
        self._launches = over_rows, ((groups, 1, samples), (1, group_threads, 1)), over_rows
        self._constants = rows, chunk_rows, channels, groups, chunks, epsilon
        self._partials = samples, chunks, 2, channels
        self._kernels: dict[str, Kernel] = {}

    @property
    def source(self) -> str:
        return nvrtc.read_source(Path(__file__).with_name("group_norm.cu"), self._macros)

    def load(self) -> None:
        """Compile the kernels, once for each set of types. Raise SeerError if that fails."""
        module = load_kernels(self.source, self._x.device)
        with cuda.on_device(self._x.device.index):
            self._kernels = {name: module.kernel(name) for name in _FORWARD + _BACKWARD}

    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        tensors = x, weight, bias
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            if self._copies_weight and weight is not None:
                weight = weight.clone()
            return _Differentiable.apply(self, x, weight, bias)  # type: ignore[no-any-return,no-untyped-call]
        return self.forward(*tensors)[0]

    def _packed(self, tensor: Tensor) -> Tensor:
        if tensor.stride() != self._x.strides and not tensor.movedim(1, -1).is_contiguous():
            return restrided(tensor, self._x.strides)
        return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor

    def _run(self, names: tuple[str, ...], *tensors: Tensor | None) -> None:
        job, index = _Job(*map(_address, tensors), *self._constants), self._x.device.index
        with cuda.on_device(index):
            stream = cuda.current_stream(index)
            for name, (grid, block) in zip(names, self._launches, strict=False):
                self._kernels[name].launch(grid, block, stream, job)

    def forward(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and each group's statistics."""
        x, (sizes, strides) = self._packed(x), self._x[:2]
        y = x.new_empty_strided(sizes, strides, dtype=self.output_dtype)
        statistics = x.new_empty((sizes[0], self.groups, 2), dtype=torch.float32)
        partials = statistics.new_empty(self._partials)
        self._run(_FORWARD, x, y, None, weight, bias, statistics, partials, None)
        return y, statistics

    def backward(
        self, gradient: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor, for_x: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Return the input's gradient, and partial sums of those of the bias and the weight."""
        x, gradient = self._packed(x), self._packed(gradient)
        result = x.new_empty_strided(*self._x[:2]) if for_x else None
        partials, means = statistics.new_empty(self._partials), torch.empty_like(statistics)
        names = _BACKWARD if for_x else _BACKWARD[:1]
        self._run(names, x, gradient, result, weight, None, statistics, partials, means)
        return result, partials


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, norm: GroupNorm, *tensors: Any) -> Tensor:
        y, context.statistics = norm.forward(*tensors)
        context.norm = norm
        context.save_for_backward(*tensors[:2])  # No gradient depends on the bias.
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        norm, tensors, needed = context.norm, context.saved_tensors, context.needs_input_grad[1:]
        if torch.is_grad_enabled() or not has_storage(gradient):
            of_bias = gradient.float().sum((0, *range(2, gradient.dim()))) if needed[2] else None
            return None, *_by_pytorch(norm, gradient, tensors, needed[:2]), of_bias
        result, partials = norm.backward(gradient, *tensors, context.statistics, needed[0])
        of_weight = partials[:, :, 1].sum((0, 1)) if needed[1] else None
        return None, result, of_weight, partials[:, :, 0].sum((0, 1)) if needed[2] else None


def _by_pytorch(
    norm: GroupNorm, gradient: Tensor, tensors: Any, needed: Any
) -> list[Tensor | None]:
    """Return gradients of the input and the weight that can be differentiated again, or batched."""
    if not any(needed):
        return [None, None]
    is_differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Autograd stops at these views. It would run the hooks of the tensors themselves, and
        # follow the input back to any earlier use of the parameters.
        tensors = [None if item is None else item.view_as(item) for item in tensors]
        x, weight = (None if item is None else item.float() for item in tensors)
        assert x is not None
        y = torch.group_norm(x.contiguous(), norm.groups, weight, None, norm.epsilon).to(
            norm.output_dtype
        )
    inputs = [item for item, is_needed in zip(tensors, needed, strict=True) if is_needed]
    results = iter(torch.autograd.grad(y, inputs, gradient, create_graph=is_differentiable))
    return [next(results) if is_needed else None for is_needed in needed]


def own_norm(operation: Operation) -> tuple[GroupNorm, tuple[Value | None, ...]] | None:
    """Return seer's norm with its arguments, if an operation is one that it can run."""
    x, y, argument = operation.args[0].spec, operation.results[0].spec, operation.argument
    if operation.function is functional.group_norm:
        groups, first = argument(1, "num_groups"), 2
        epsilon = argument(4, "eps", 1e-5)
    elif operation.function is functional.instance_norm:
        if argument(1, "running_mean") or argument(2, "running_var"):
            return None
        groups, first, epsilon = x.sizes[1], 3, argument(7, "eps", 1e-5)
    else:
        return None
    weight, bias = argument(first, "weight"), argument(first + 1, "bias")
    parameters = [value.spec for value in (weight, bias) if value]
    dtypes = {spec.dtype for spec in parameters} or {torch.float32}
    is_plain = all(spec[:2] == (x.sizes[1:2], (1,)) for spec in parameters) and len(dtypes) == 1
    if (
        not is_plain
        or isinstance(epsilon, Value)
        or not {x.dtype, y.dtype, *dtypes} <= _TYPES.keys()
        or x.sizes[0] > _MAX_SAMPLES
    ):
        return None
    (dtype,) = dtypes
    # PyTorch's instance norm repeats the weight, and autocast casts group norm's to float32.
    copies_weight = operation.function is functional.instance_norm or dtype != y.dtype
    norm = GroupNorm(x, y.dtype, dtype, groups, epsilon, copies_weight)
    return norm, (operation.args[0], weight, bias)
