"""Reduce a module's call to its tensors and a key, which holds all else that a replay assumes."""

from collections.abc import Hashable
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seer.core.torch_operators import CONSTANT_TYPES
from seer.torch.calls import cudnn_flags
from seer.torch.layouts.state import TENSOR_TYPES

_MAX_ITEMS = 256
_SETTINGS = (
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype, cudnn_flags),
    # The kernel of an attention decides the strides of its result.
    *(torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.mem_efficient_sdp_enabled),
    *(torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.math_sdp_enabled),
)


class Arguments(NamedTuple):
    key: Hashable
    tensors: list[Tensor]
    """The distinct tensors, in the order in which they appear."""
    lists: list[list[Any]]
    """The lists, which the call may change."""


def autocast_dtype(device_type: str) -> torch.dtype | None:
    is_enabled = torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_enabled else None


def flatten(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """Return None unless the arguments are plain tensors and constants, in tuples and lists."""
    key: list[Any] = [module.training, autocast_dtype("cuda"), autocast_dtype("cpu"), *kwargs]
    key += [torch.backends.cudnn.enabled, *map(call, _SETTINGS)]
    tensors: dict[int, Tensor] = {}
    lists: list[list[Any]] = []
    pending = [*args, *kwargs.values()]
    for item in pending:
        cls = type(item)
        if cls in TENSOR_TYPES and item.layout is torch.strided and not item.is_nested:
            if vars(item):
                return None
            if id(item) in tensors:
                key.append((Tensor, list(tensors).index(id(item))))
            else:
                tensors[id(item)] = item
                key.append((item.shape, item.stride(), item.dtype, item.device, item.requires_grad))
        elif cls in CONSTANT_TYPES or cls is torch.Size:
            key.append((cls, item))
        elif cls is tuple or (cls is list and not any(item is other for other in lists)):
            key.append((cls, len(item)))
            pending += item
            lists += [item] * (cls is list)
        else:
            return None
        if len(pending) > _MAX_ITEMS:
            return None
    return Arguments((len(args), *key), list(tensors.values()), lists)
