"""A convolution's tensors on the device, with random inputs and a check of each call's result."""

import ctypes
from math import ceil, prod

from seer.core.problem import PASSES, Conv, element_bytes
from seer.cuda.device import Buffer, Device, OutOfMemoryError
from seer.cuda.tensors import OPERANDS, conv_tensor_layouts

TOLERANCES = {"fp32": 0.01, "tf32": 0.01, "fp16": 0.05, "bf16": 0.05}
"""The relative error above which a result is wrong.

Rounding alone gives 0.002 in bf16 and less in the others, and Winograd's transforms multiply it. A
result that lacks one product in a few hundred is over the limit.
"""

_TYPES = {"fp32": 0, "tf32": 0, "fp16": 1, "bf16": 2}
_THREADS = 256
_ALIGNMENT = 4096
_MAX_SPLIT_K = 64
_MIN_SAMPLES = 16
_REFERENCE_TERMS = 1 << 24
"""Long reductions get fewer samples, so that the reference sums about this many products."""


def _three_axes(values: tuple[int, ...], filler: int) -> tuple[int, ...]:
    return (filler,) * (3 - len(values)) + values


class Operands:
    """The tensors and workspace of one problem at a time, and a sampled reference result."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._tensors = Buffer(device)
        self._workspace = Buffer(device)
        self._spare_bytes = 0
        self.pointers: dict[str, int] = {}
        self._fill, self._reference, self._poison, self._compare = (
            device.kernel("operands.cu", f"seer_{name}")
            for name in ("fill", "reference", "poison", "compare")
        )
        self._partial_sums = device.allocate(_THREADS * _MAX_SPLIT_K * 8)
        self._error, self._error_address = device.mapped_array(ctypes.c_float, 1)
        self._scratch = Buffer(device)
        self._sample_arguments: tuple[int, ...] = ()
        self._split_k = 1

    def load(self, conv: Conv, exact: bool = False) -> None:
        """Allocate a problem's tensors, fill its inputs, and compute samples of its result.

        The problem must have gone through `as_cudnn_runs_it`. `exact` allocates no headroom.
        """
        counts = {name: tensor.elements for name, tensor in conv_tensor_layouts(conv).items()}
        # The check also watches the elements that follow the result.
        sizes = {name: (count + _THREADS) * element_bytes(conv) for name, count in counts.items()}
        self._allocate(sizes, exact)
        *inputs, result = OPERANDS[conv.pass_]
        for seed, name in enumerate(inputs):
            self._randomize(self.pointers[name], _TYPES[conv.dtype], counts[name], seed)
        terms = {
            "fwd": conv.c // conv.groups * prod(conv.filter_size),
            "dgrad": conv.k // conv.groups * prod(conv.filter_size),
            "wgrad": conv.n * prod(conv.output_size),
        }[conv.pass_]
        samples = min(_THREADS, max(_MIN_SAMPLES, _REFERENCE_TERMS // terms))
        self._split_k = min(_MAX_SPLIT_K, ceil(terms / (16 * _THREADS)))
        self._sample_arguments = (
            self.pointers[result],
            _TYPES[conv.dtype],
            counts[result],
            samples,
        )
        self._reference(
            (samples, self._split_k),
            _THREADS,
            *(self.pointers[name] for name in "xwy"),
            *(self._partial_sums, _TYPES[conv.dtype], PASSES.index(conv.pass_)),
            *(conv.layout == "nhwc", counts[result], terms, conv.c, conv.k, conv.groups),
            *_three_axes(conv.input_size, 1),
            *_three_axes(conv.filter_size, 1),
            *_three_axes(conv.output_size, 1),
            *_three_axes(conv.stride, 1),
            *_three_axes(conv.pad, 0),
            *_three_axes(conv.dilation, 1),
        )

    def workspace(self, conv: Conv, size: int) -> int:
        """Return the address of a workspace. Making room for it may move the loaded tensors."""
        try:
            return self._workspace.reserve(size)
        except OutOfMemoryError:
            if not self._spare_bytes or size > self._device.available_bytes() + self._spare_bytes:
                raise
        self.release()
        self.load(conv, exact=True)
        self._device.synchronize()
        return self._workspace.reserve(size)

    @property
    def is_allocated(self) -> bool:
        """Return whether the tensors exist: another process can take their memory in a move."""
        return bool(self._tensors.size)

    def release(self) -> None:
        """Free the tensors and the workspace. The next problem allocates them anew."""
        self._tensors.release()
        self._workspace.release()

    def _allocate(self, sizes: dict[str, int], exact: bool) -> None:
        padded = {name: ceil(size / _ALIGNMENT) * _ALIGNMENT for name, size in sizes.items()}
        total = sum(padded.values())
        try:
            address = self._tensors.reserve(total, exact)
        except OutOfMemoryError:
            self._workspace.release()
            address = self._tensors.reserve(total, exact)
        self._spare_bytes = self._tensors.size - total
        for name, size in padded.items():
            self.pointers[name] = address
            address += size

    def _randomize(self, address: int, data_type: int, count: int, seed: int) -> None:
        blocks = min(ceil(count / _THREADS), 16 * self._device.gpu.sm_count)
        self._fill((blocks,), _THREADS, address, data_type, count, seed)

    def poison(self) -> None:
        """Set the sampled outputs to NaN. Enqueue this before a call whose result is checked."""
        self._poison((1,), _THREADS, *self._sample_arguments)

    def result_error(self) -> float:
        """Wait for the enqueued call, and return its result's relative error, which may be NaN."""
        self._compare(
            (1,),
            _THREADS,
            *self._sample_arguments,
            self._partial_sums,
            self._split_k,
            self._error_address,
        )
        self._device.synchronize()
        return float(self._error[0])

    def evict_cache(self) -> None:
        """Flush the L2 cache by enqueuing a write of twice its size."""
        size = 2 * self._device.gpu.l2_bytes
        self._randomize(self._scratch.reserve(size), _TYPES["fp32"], size // 4, 0)
