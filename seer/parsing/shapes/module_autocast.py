"""Apply CUDA's autocast to the CPU tensors that stand in for a GPU's.

PyTorch's own rules for CUDA pass CPU tensors by, and its rules for the CPU cast other operators.
The state is kept where PyTorch keeps the CPU's, so that a checkpoint restores it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

from seer.core import torch_private

# These follow ATen/autocast_mode.h of PyTorch 2.11, under the names that Python calls.
_LOWER = """conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution prelu addmm addmv addr matmul rmatmul einsum mm mv linalg_vecdot linear addbmm
    baddbmm bmm linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell lstm gru rnn_tanh
    rnn_relu scaled_dot_product_attention flex_attention"""
_FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rdiv rtruediv rsqrt
    sinh tan pow rpow square softplus layer_norm native_layer_norm group_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss hinge_embedding_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp interpolate normalize"""
_FLOAT32_RESULT = """prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_norm norm
    sum"""
_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sample index_put tensordot scatter_add"
)
_RULES = {
    name: names for names in (_LOWER, _FLOAT32, _FLOAT32_RESULT, _WIDEST) for name in names.split()
}
_LOST_DECORATOR = (
    "an autocast that was created before tracing is off, as PyTorch turns it off on a machine "
    "without a GPU: if it is meant to be on, name the network as file.py:factory"
)


class Autocast:
    """The casts of one step, and the copies of weights that autocast keeps while it is on."""

    def __init__(self) -> None:
        self.dtypes: set[torch.dtype] = set()
        """The types that matrix products and convolutions were cast to."""
        self.warnings: set[str] = set()
        self._cache: dict[Tensor, Tensor] = {}
        self._outer_states: list[tuple[bool, torch.dtype, bool]] = []

    def _set(self, enabled: bool, dtype: torch.dtype, caches: bool) -> None:
        torch.set_autocast_enabled("cpu", enabled)
        torch.set_autocast_dtype("cpu", dtype)
        torch.set_autocast_cache_enabled(caches)

    def _enter(self, region: Any) -> Any:
        device, enabled, dtype, caches = torch_private.autocast_settings(region)
        is_unknown = not hasattr(region, "_seer_enabled") and device == "cuda" and not enabled
        if is_unknown and not torch.cuda.is_available():
            self.warnings.add(_LOST_DECORATOR)
        outer = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        self._outer_states.append((*outer, torch.is_autocast_cache_enabled()))
        self._set(getattr(region, "_seer_enabled", enabled), dtype, caches)
        return region

    def _exit(self, *_: object) -> None:
        self._set(*self._outer_states.pop())
        if len(self._outer_states) < 2:  # The outermost region is that of `taking_over`.
            self._cache.clear()

    @contextmanager
    def taking_over(self) -> Iterator[None]:
        """Make `torch.autocast` of any device switch this object, in the calling thread."""
        with (
            replacing_in_thread(torch.autocast, "__enter__", lambda _, region: self._enter(region)),
            replacing_in_thread(torch.autocast, "__exit__", self._exit),
            torch.autocast("cpu", enabled=False),
        ):
            yield

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._cast(item, dtype) for item in value)
        if not _is_eligible(value) or value.dtype == dtype:
            return value
        is_weight = value.is_leaf and value.requires_grad and value.dtype == torch.float32
        if not (is_weight and torch.is_autocast_cache_enabled()):
            return value.to(dtype)
        if value not in self._cache:
            self._cache[value] = value.to(dtype)
        return self._cache[value]

    def call(
        self, run: Callable[..., Any], func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Return `run(func, args, kwargs)`, with the arguments cast if autocast is on."""
        if not torch.is_autocast_enabled("cpu") or "autocast" in (name := _name_of(func)):
            return run(func, args, kwargs)
        rule, lower = _RULES.get(name), torch.get_autocast_dtype("cpu")
        torch.set_autocast_enabled("cpu", False)
        try:
            if func is F.cross_entropy and not args[1].is_floating_point():
                # The softmax keeps the logits' type, and only the loss runs in float32.
                scores = args[0].log_softmax(int(args[0].dim() > 1)).float()
                kwargs.pop("label_smoothing", None)
                return F.nll_loss(scores, *args[1:], **kwargs)
            if rule is _FLOAT32_RESULT:
                if args and _is_eligible(args[0]) and kwargs.get("dtype") is None:
                    is_given = any(isinstance(item, torch.dtype) for item in args)
                    kwargs = kwargs if is_given else kwargs | {"dtype": torch.float32}
            elif rule:
                types = {item.dtype for item in args if _is_eligible(item)}
                is_lower = rule is _LOWER or (rule is _WIDEST and torch.float32 not in types)
                dtype = lower if is_lower else torch.float32
                if rule is _LOWER:
                    self.dtypes.add(dtype)
                args = self._cast(tuple(args), dtype)
                kwargs = {key: self._cast(item, dtype) for key, item in kwargs.items()}
            return run(func, args, kwargs)
        finally:
            torch.set_autocast_enabled("cpu", True)


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return name.strip("_") if name.startswith("__") else name


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def replacing_in_thread(owner: object, method: str, replacement: Callable[..., Any]) -> Any:
    """Patch a function for this thread alone. The replacement gets the original."""
    original, thread = getattr(owner, method), threading.get_ident()

    def patched(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    return mock.patch.object(owner, method, patched)


def remembering_autocast() -> Any:
    """Return a context in which a new `torch.autocast` remembers that it was asked to be on."""

    def initialize(
        original: Any,
        region: Any,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if dtype is None and torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
        original(region, device_type, dtype, enabled, cache_enabled)
        region._seer_enabled = enabled

    return replacing_in_thread(torch.autocast, "__init__", initialize)
