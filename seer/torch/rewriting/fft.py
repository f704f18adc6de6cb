"""Compute a pass of stride 1 as a product of Fourier transforms."""

import torch
from torch import Tensor

from seer.core.problem import Conv
from seer.cuda.tensors import OPERANDS
from seer.rewrites.fft import is_elementwise, transform_size

_PRODUCTS = {"fwd": "ngcf,gkcf->ngkf", "dgrad": "gkcf,ngkf->ngcf", "wgrad": "ngcf,ngkf->gkcf"}
"""The axes are the batch, the groups, a group's inputs and outputs, and the frequencies."""


def convolve(conv: Conv, x: Tensor, w: Tensor, y: Tensor) -> None:
    """Write the pass's result into its tensor. All three may have any strides."""
    tensors, size = {"x": x, "w": w, "y": y}, transform_size(conv)
    axes = [2 + i for i, length in enumerate(size) if length > 1]

    def place(name: str, padded: Tensor) -> Tensor:
        """Return the part of a transform's signal that is a tensor."""
        starts = conv.pad if name == "x" else [0] * conv.ndim
        ranges = zip(starts, tensors[name].shape[2:], strict=True)
        return padded[:, :, *(slice(start, start + length) for start, length in ranges)]

    def spectrum(name: str) -> Tensor:
        padded = x.new_zeros((*tensors[name].shape[:2], *size), dtype=torch.float32)
        place(name, padded).copy_(tensors[name])
        return torch.fft.rfftn(padded, dim=axes)  # type: ignore[no-any-return]

    *operands, result = OPERANDS[conv.pass_]
    first, second = map(spectrum, operands)
    frequencies = first.shape[2:]
    if conv.pass_ != "dgrad":  # The layer is a correlation, and only this gradient a convolution.
        second.conj_physical_()
    if is_elementwise(conv):
        if conv.pass_ == "fwd":
            product = first.mul_(second.transpose(0, 1))
        elif conv.pass_ == "dgrad":
            product = second.mul_(first.transpose(0, 1))
        else:
            product = first.mul_(second).sum(0)
    else:
        first, second = (
            item.flatten(2).unflatten(int(name != "w"), (conv.groups, -1))  # type: ignore[no-untyped-call]
            for name, item in zip(operands, (first, second), strict=True)
        )
        product = torch.einsum(_PRODUCTS[conv.pass_], first, second)
    del first, second
    product = product.reshape(*tensors[result].shape[:2], *frequencies)
    signal = torch.fft.irfftn(product, [size[axis - 2] for axis in axes], axes)
    tensors[result].copy_(place(result, signal))
