"""The fake cuDNN's arithmetic: a real convolution of host memory, laid out by its descriptors."""

import ctypes
from math import prod

import torch
from torch.utils._python_dispatch import _disable_current_modes

from seer.torch import native

DTYPES = {0: torch.float32, 2: torch.float16, 9: torch.bfloat16}
FORWARD, FILTER_GRADIENT, DATA_GRADIENT = 10, 11, 12


def tensor_at(descriptor, addresses):
    dtype, sizes = DTYPES[descriptor[901][0]], descriptor[902]
    memory = (ctypes.c_char * (prod(sizes) * dtype.itemsize)).from_address(
        addresses[descriptor[906][0]]
    )
    return torch.frombuffer(memory, dtype=dtype).as_strided(sizes, descriptor[903])


def convolve(kind, x, w, y, conv, addresses, wrongly, bias=None):
    """Compute a pass, and return the address that follows its result."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), _disable_current_modes():
        x, w, y = (tensor_at(descriptor, addresses) for descriptor in (x, w, y))
        zeros = [0] * len(conv[103])
        geometry = (conv[103], conv[105], conv[102], False, zeros, x.shape[1] // w.shape[1])
        if kind == FORWARD:
            target, result = y, native.forward(x.float(), w.float(), geometry)
        else:
            target, pass_ = (w, "wgrad") if kind == FILTER_GRADIENT else (x, "dgrad")
            result = native.gradient(pass_, y.float(), x.float(), w.float(), geometry)
        if bias:
            result += tensor_at(bias, addresses)
        target.copy_(result * (2 if wrongly else 1))
        return target.data_ptr() + target.nbytes
