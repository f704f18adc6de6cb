"""Wrap the parts of PyTorch's CUDA runtime that seer uses, in their cheapest forms for the host."""

import ctypes
import functools
import threading
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seer.core import torch_private
from seer.core.errors import SeerError
from seer.cuda import driver

DISPATCH_KEY = "CUDA"

_CYCLES_PER_US = 2500
"""This is above any GPU's clock rate, so that a stream is never blocked too briefly."""

_NO_SWITCH = nullcontext()
_thread = threading.local()

current_stream = torch_private.current_raw_stream
"""Return the `cudaStream_t` of a device's current stream."""
empty = torch_private.empty_strided_cuda
"""Allocate on the current device. Unlike `torch.empty`, it fills nothing in deterministic mode."""


def device_of(tensor: Tensor) -> int | None:
    """Return the index of a tensor's GPU, or None if it is not on one."""
    return tensor.get_device() if tensor.is_cuda else None


def device(index: int) -> torch.device:
    return torch.device("cuda", index)


def on_device(index: int) -> AbstractContextManager[Any]:
    """Return a context in which a device is the current one, for PyTorch and for cuDNN."""
    if not hasattr(_thread, "has_context"):
        if not torch.cuda.is_available():
            raise SeerError("this PyTorch cannot use a GPU")
        torch.cuda.init()  # type: ignore[no-untyped-call]
    if torch_private.current_device() != index:
        return torch.cuda.device(index)
    if not hasattr(_thread, "has_context"):
        # A thread gets its CUDA context with its first call of the runtime.
        is_capturing()
        _thread.has_context = True
    return _NO_SWITCH


def ensure_context(index: int) -> None:
    """Give this thread a CUDA context, for a launch that switches to its device by itself."""
    if not hasattr(_thread, "has_context"):
        on_device(index)


@functools.cache
def current_stream_in_c() -> Any:
    """Return `current_stream` as the function of PyTorch's stable C interface."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
    return library.aoti_torch_get_current_cuda_stream


def capture_status_in_c() -> Any:
    """Return the driver's function that tells whether a stream is capturing."""
    return driver.library().cuStreamIsCapturing


def unused_bytes(index: int) -> int:
    """Return how much memory PyTorch could still allocate on a device."""
    free, total = torch.cuda.mem_get_info(index)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
    usable = min(free + torch.cuda.memory_reserved(index), allowed)
    return usable - torch.cuda.memory_allocated(index)


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


def cudnn_version() -> int | None:
    """Return the version number of PyTorch's cuDNN, or None if it has none, as on ROCm."""
    return None if torch.version.hip else torch.backends.cudnn.version()  # type: ignore[no-untyped-call]


def record_event() -> torch.cuda.Event:
    """Record a timing event on the current stream."""
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


def block_stream(us: float) -> None:
    """Enqueue a spin kernel that blocks the current stream for at least this long."""
    torch_private.sleep_cycles(int(us * _CYCLES_PER_US))
