"""Lower the operators that a step calls to the device operations that the GPU runs for them.

A convolution becomes its layout copies, its passes and its bias. Views and allocations vanish.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from seer.core.errors import InputError
from seer.core.problem import Conv, as_cudnn_runs_it
from seer.network.operators.calls import OpCall, TensorMeta, contiguous_meta, from_recorded
from seer.parsing.shapes.operands import aten_conv, changed

DTYPES = {"float32": "float32", "float16": "fp16", "bfloat16": "bf16"}
CONVOLUTION, DEPTHWISE = "convolution", "depthwise"
"""The name prefixes of a pass that cuDNN runs, and of one that PyTorch has its own kernel for."""

_METADATA_ONLY = {
    "as_strided_",
    "squeeze_",
    "unsqueeze_",
    "transpose_",
    "t_",
    "detach_",
    "resize_",
    "set_",
}
CACHE_BYTES = 40e6
"""After about this much other traffic, a tensor has left the L2 cache."""
FUSED = "fused_kernel"
"""The name of a kernel that `torch.compile` generates."""
OPTIMIZER_TRAFFIC = {
    **{"_fused_adamw_": (4, 3), "_fused_adam_": (4, 3), "_fused_sgd_": (3, 2)},
    **{"_foreach_adamw_": (12, 8), "_foreach_adam_": (11, 7), "_foreach_sgd_": (5, 3)},
    **{"_fused_plain_sgd_": (2, 1), "_foreach_plain_sgd_": (2, 1)},
}
"""How many tensors of the weights' size each update reads and writes. Plain SGD has no momentum."""
_TENSORS_PER_LAUNCH, _ELEMENTS_PER_LAUNCH = 36, 320 << 16
"""What one kernel of PyTorch's `multi_tensor_apply` takes."""
_MEASURED_LAUNCHES, _MEASURED_ELEMENTS = 10, 10**8
"""Updates have been measured up to about this size."""
_COLD_LEVELS = 4
_BATCH_NORMS = ("cudnn_batch_norm", "native_batch_norm", "_native_batch_norm_legit")


class DeviceOp(NamedTuple):
    """A unit of GPU work that is measured and predicted as a whole. It may launch many kernels."""

    call: OpCall
    cold_share: float
    """The share of its input that has left the L2 cache since it was last used."""
    conv: Conv | None = None
    role: str = ""
    """Its part in a convolution: `copy`, `bias`, or the name of the pass."""
    flops: int = 0
    launches: int = 1
    """This, `flops` and the fields below give the time of an operator that has no model."""
    recurrent_bytes: int = 0
    """The size of the weights that a recurrent layer reads at each time step, or else 0."""
    tf32: bool = False
    """Whether its products in float32 may use tensor cores."""


def uses_native_depthwise(conv: Conv) -> bool:
    """Return whether PyTorch 2.11 bypasses cuDNN, as it does for most depthwise layers in NCHW."""
    if conv.transposed or not 1 < conv.groups == conv.c:
        return False
    if conv.layout == "nhwc" and conv.ndim > 1:
        return False
    conv = as_cudnn_runs_it(conv)
    if conv.dtype != "fp16" or conv.ndim == 3 or max(conv.dilation) > 1 or conv.c < 32:
        return True
    stride = conv.stride[1]
    if conv.h == 1 and stride == 1:
        return False
    if conv.r != conv.s or conv.s not in (1, 3, 5) or conv.w < 7 or stride > 2:
        return True
    if conv.stride[0] != stride and conv.h != 1:
        return True
    if stride == 1:
        return False
    if conv.s == 1:
        return not (conv.w <= 28 if conv.n == 1 else conv.n <= 16 and conv.c >= 128 and conv.w <= 7)
    return not (conv.n == 1 or conv.c >= 512 or (conv.c >= 256 and conv.w >= 28))


def pass_op(conv: Conv, cold_share: float, force_cudnn: bool = False) -> DeviceOp:
    """Return the operation of one pass. Its arguments are x, w and y, whichever it writes."""
    dtype = {"fp16": "float16", "bf16": "bfloat16"}.get(conv.dtype, "float32")
    first, second = (conv.c, conv.k) if conv.transposed else (conv.k, conv.c)
    sizes = [(conv.n, conv.c, *conv.input_size), (first, second // conv.groups, *conv.filter_size)]
    sizes.append((conv.n, conv.k, *conv.output_size))
    tensors = [contiguous_meta(dtype, size, conv.layout == "nhwc") for size in sizes]
    name = DEPTHWISE if uses_native_depthwise(conv) and not force_cudnn else CONVOLUTION
    geometry = (conv.stride, conv.pad, conv.dilation, conv.transposed, conv.output_pad, conv.groups)
    return DeviceOp(
        OpCall(f"{name}_{conv.pass_}", (*tensors, *geometry), ()), cold_share, conv, conv.pass_
    )


def conv_from_tensors(
    x: TensorMeta, w: TensorMeta, geometry: Sequence[Any], float32_as: str
) -> Conv:
    """Return a call's forward problem. `float32_as` is the problem's dtype for float32 tensors."""
    if w.dtype not in DTYPES:
        raise InputError(f"seer has no dtype for {w.dtype}")
    dtype = float32_as if w.dtype == "float32" else DTYPES[w.dtype]
    layout = "nhwc" if x.is_channels_last or w.is_channels_last else "nchw"
    return aten_conv(x.sizes, w.sizes, geometry, dtype, layout)


def _copies(
    tensors: Sequence[TensorMeta], channels_last: bool, cold_share: float
) -> list[DeviceOp]:
    """Return the copies that make tensors contiguous in a layout."""
    return [
        DeviceOp(
            OpCall("clone", (tensor,), (tensor.contiguous(channels_last),)), cold_share, role="copy"
        )
        for tensor in tensors
        if not tensor.is_contiguous(channels_last)
    ]


def _forward(call: OpCall, cold_share: float, float32_as: str) -> Iterator[DeviceOp]:
    x, w, bias = call.args[:3]
    conv = conv_from_tensors(x, w, call.args[3:9], float32_as)
    yield from _copies([x, w], conv.layout == "nhwc", cold_share)
    yield pass_op(conv, cold_share)
    if bias and not uses_native_depthwise(conv):
        y = call.results[0].contiguous(conv.layout == "nhwc")
        broadcast_bias = contiguous_meta(y.dtype, (1, conv.k, *[1] * conv.ndim))
        yield DeviceOp(OpCall("add_", (y, broadcast_bias), (y,)), 0, role="bias")


def _backward(call: OpCall, cold_share: float, float32_as: str) -> Iterator[DeviceOp]:
    gradient, x, w = call.args[:3]
    conv = conv_from_tensors(x, w, call.args[4:10], float32_as)
    *output_mask, has_bias = call.args[10]
    yield from _copies([x, w, gradient], conv.layout == "nhwc", cold_share)
    for pass_, is_needed in zip(("dgrad", "wgrad"), output_mask, strict=True):
        if is_needed:
            yield pass_op(changed(conv, {"pass": pass_}), cold_share)
    if has_bias:
        axes, total = (0, *range(2, conv.ndim + 2)), contiguous_meta(gradient.dtype, (conv.k,))
        yield DeviceOp(OpCall("sum", (gradient, axes), (total,)), 0.5, role="bias")


def _other_convolution(call: OpCall, cold_share: float) -> DeviceOp:
    """Return one operation for a convolution that `Conv` cannot describe, such as in float64."""
    if backward := call.name.endswith("backward"):
        (y, x, w), passes = call.args[:3], sum(call.args[10][:2])
    else:
        (x, w), y, passes = call.args[:2], call.results[0], 1
    flops = 2 * passes * (x if call.args[6 + backward] else y).numel * w.numel // w.sizes[0]
    return DeviceOp(call._replace(name=f"other_{call.name}"), cold_share, flops=flops)


def _uses_cudnn_batch_norm(x: TensorMeta, weight: TensorMeta | None) -> bool:
    is_float = weight is not None and weight.dtype == "float32" and x.dtype != "bfloat16"
    return is_float and len(x.sizes) > 2


def _batch_norm(call: OpCall, cold_share: float) -> Iterator[DeviceOp]:
    """Lower a batch norm to the operators that a GPU runs, whichever device it was traced on."""
    args = call.args
    if not call.name.endswith("backward"):
        tensors, weight, training = [args[0]], args[1], args[-3] is True
    elif call.name.startswith("cudnn"):
        tensors, weight, training = [args[0], args[1]], args[2], True
    else:
        tensors, weight, training = [args[1], args[0]], args[2], args[7]
    by_cudnn = _uses_cudnn_batch_norm(tensors[0], weight) and (training or len(tensors) == 1)
    if by_cudnn:
        channels_last = tensors[0].is_channels_last
        yield from (op._replace(role="") for op in _copies(tensors, channels_last, cold_share))
        tensors = [tensor.contiguous(channels_last) for tensor in tensors]
    name = "batch_norm_backward" if len(tensors) > 1 else "batch_norm"
    name = f"{'cudnn_' * by_cudnn}{name}{'' if training else '_frozen'}"
    yield DeviceOp(OpCall(name, tuple(tensors), (tensors[0],)), cold_share)


def _attention(call: OpCall, keywords: dict[str, Any], cold_share: float) -> DeviceOp:
    """Return fused attention with the arguments query, key, value, is causal, and has a mask."""
    backward = call.name.endswith("backward")
    q, k, v = call.args[backward : 3 + backward]
    scores = (q.sizes[-2], k.sizes[-2])
    rest = [*call.args[3 + backward :], *keywords.values()]
    # Before the flags, the CPU's backward has the output, and the GPU's the dropout's seed.
    tensors = [item for item in rest if isinstance(item, TensorMeta) and len(item.sizes) > 1]
    masked = sum(item.sizes[-2:] in (scores, (1, scores[1])) for item in tensors)
    masked -= backward and scores[1] == v.sizes[-1]
    float_indices = [i for i, item in enumerate(rest) if isinstance(item, float)]
    causal = any(item is True for item in rest[float_indices[0] :]) if float_indices else False
    name = "attention_backward" if backward else "attention"
    return DeviceOp(OpCall(name, (q, k, v, causal, masked > 0), (q,)), cold_share)


def _update(name: str, dtype: str, size: int, launches: int) -> DeviceOp:
    """Return an optimizer's update of `size` weights.

    The call's last argument is the number of launches, so that the tables and the features have it.
    """
    (reads, writes), flat = OPTIMIZER_TRAFFIC[name], contiguous_meta(dtype, (size,))
    call = OpCall(name, (*[flat] * reads, launches), (flat,) * writes)
    return DeviceOp(call, 1, launches=launches)


def optimizer_op(name: str, weights: Sequence[TensorMeta]) -> DeviceOp:
    """Return the update of all weights by one of `OPTIMIZER_TRAFFIC`."""
    dtype = max(weights, key=lambda item: item.bytes).dtype
    size = sum(item.bytes for item in weights) // contiguous_meta(dtype, ()).itemsize
    launches = 1 + len(weights) // _TENSORS_PER_LAUNCH + size // _ELEMENTS_PER_LAUNCH
    launches *= 1 if name.startswith("_fused") else OPTIMIZER_TRAFFIC[name][1]
    return _update(name, dtype, size, launches)


def update_in_parts(op: DeviceOp) -> tuple[DeviceOp, float]:
    """Divide an update into equal parts of a measured size. Return one part, and their number."""
    flat = op.call.results[0]
    parts = max(1, flat.numel / _MEASURED_ELEMENTS, op.launches / _MEASURED_LAUNCHES)
    size, launches = (max(1, round(count / parts)) for count in (flat.numel, op.launches))
    return _update(op.call.name, flat.dtype, size, launches), parts


class OpLowering:
    """A lowering of one step, whose calls must come in order since it tracks the L2 cache.

    `float32_as` is the dtype that convolutions of float32 tensors get.
    """

    def __init__(self, float32_as: str = "float32") -> None:
        self.float32_as = float32_as
        self._bytes_moved = 0
        self._last_used: dict[int, int] = {}

    def _cold_share(
        self, read: list[tuple[int, TensorMeta]], written: list[tuple[int, TensorMeta]]
    ) -> float:
        """Return the share of the bytes read that are not cached, and note this call's traffic."""
        sizes = [(storage, tensor.bytes) for storage, tensor in read]
        cold_share = sum(
            size * min(1, (self._bytes_moved - self._last_used.get(storage, -1e18)) / CACHE_BYTES)
            for storage, size in sizes
        )
        touched = dict(sizes) | {storage: tensor.bytes for storage, tensor in written}
        self._bytes_moved += sum(touched.values())
        self._last_used.update(dict.fromkeys(touched, self._bytes_moved))
        return (
            round(_COLD_LEVELS * cold_share / max(1, sum(size for _, size in sizes))) / _COLD_LEVELS
        )

    def lower(self, recorded: Sequence[Any]) -> list[DeviceOp]:
        """Return the device operations of one call, which is in the form of `OpRecorder`."""
        name, args, keywords, results = recorded
        name = name.partition(".")[0]
        read: list[tuple[int, TensorMeta]] = []
        written: list[tuple[int, TensorMeta]] = []
        call = OpCall(name, from_recorded(args, read), from_recorded(results, written))
        keywords = {key: from_recorded(value, read) for key, value in keywords.items()}
        mutates = name.endswith("_") or "out" in keywords
        is_view = not mutates and dict(written).keys() <= dict(read).keys()
        is_empty = written and not any(tensor.numel for _, tensor in written)
        if (
            is_view
            or is_empty
            or name in _METADATA_ONLY
            or name.removeprefix("new_").startswith("empty")
        ):
            return []
        cold_share = self._cold_share(read, written)
        try:
            if name in ("convolution", "_convolution"):
                return list(_forward(call, cold_share, self.float32_as))
            if name == "convolution_backward":
                return list(_backward(call, cold_share, self.float32_as))
        except InputError:
            return [_other_convolution(call, cold_share)]
        if name in OPTIMIZER_TRAFFIC:
            return [optimizer_op(name, call.args[0])]
        if name == "normal" and not call.inputs:
            call = call._replace(name="randn")
        if name.removesuffix("_backward") in _BATCH_NORMS:
            return list(_batch_norm(call, cold_share))
        if name.startswith("_scaled_dot_product") and "math" not in name:
            return [_attention(call, keywords, cold_share)]
        return [DeviceOp(call, cold_share)]
