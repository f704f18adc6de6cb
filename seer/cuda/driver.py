"""Memory, copies, events and kernels through the CUDA driver API, which needs no further package.

All work goes to the current context, and but for kernels to its default stream.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.errors import SeerError

_OUT_OF_MEMORY = 2
_EVENT_DEFAULT = 0
PROTOTYPES = {
    "cuDeviceGet": (c_void_p, c_int),
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemcpyDtoD_v2": (c_uint64, c_uint64, c_size_t),
    "cuMemsetD8_v2": (c_uint64, c_ubyte, c_size_t),
    "cuStreamSynchronize": (c_void_p,),
    "cuLaunchHostFunc": (c_void_p, c_void_p, c_void_p),
    "cuEventCreate": (c_void_p, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
    "cuStreamCreate": (c_void_p, c_int),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, c_void_p),
    "cuGraphInstantiateWithFlags": (c_void_p, c_void_p, c_uint64),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
    "cuModuleLoadData": (c_void_p, c_void_p),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_void_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
}


class NoDeviceMemoryError(SeerError):
    """An allocation on the device has failed."""


@functools.cache
def library() -> Any:
    loaded = ctypes.CDLL("libcuda.so.1")
    for name, arguments in PROTOTYPES.items():
        getattr(loaded, name).argtypes = arguments
    return loaded


def _call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        kind = NoDeviceMemoryError if status == _OUT_OF_MEMORY else SeerError
        raise kind(f"the NVIDIA driver's {name} failed with error {status}")


def ensure_context(ordinal: int) -> None:
    """Give this thread a device's primary context if it has none, as the CUDA runtime would."""
    context, device = c_void_p(), c_int()
    _call("cuCtxGetCurrent", byref(context))
    if not context:
        _call("cuDeviceGet", byref(device), ordinal)
        _call("cuDevicePrimaryCtxRetain", byref(context), device)
        _call("cuCtxSetCurrent", context)


def block_stream(us: float) -> None:
    """Delay the work that is enqueued next by at least this long.

    The stream calls the C library's `usleep`, which needs neither a kernel nor the GIL.
    """
    usleep = ctypes.cast(ctypes.pythonapi.usleep, c_void_p)
    _call("cuLaunchHostFunc", None, usleep, int(us))


class DeviceMemory:
    """An allocation on the device, which lasts until `free` is called."""

    def __init__(self, size: int) -> None:
        address = c_uint64()
        if size:
            _call("cuMemAlloc_v2", byref(address), size)
        self.address, self.size = address.value, size

    def free(self) -> None:
        """Wait for the stream, and free the memory. An error of earlier work is not raised here."""
        if self.address:
            library().cuStreamSynchronize(None)
            library().cuMemFree_v2(self.address)
        self.address = self.size = 0

    def fill(self, byte: int) -> None:
        _call("cuMemsetD8_v2", self.address, byte, self.size)

    def tile(self, pattern: NDArray[Any]) -> None:
        """Fill the memory with copies of a contiguous array."""
        done = min(pattern.nbytes, self.size)
        _call("cuMemcpyHtoD_v2", self.address, pattern.ctypes.data, done)
        while count := min(done, self.size - done):
            _call("cuMemcpyDtoD_v2", self.address + done, self.address, count)
            done += count

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        """Wait for the stream, and return up to `size` bytes."""
        data = np.empty(min(size, self.size - offset), np.uint8)
        _call("cuMemcpyDtoH_v2", data.ctypes.data, self.address + offset, data.nbytes)
        return data


class Kernel(NamedTuple):
    """A loaded kernel that takes one argument."""

    function: int

    def launch(
        self, grid: Sequence[int], block: Sequence[int], stream: int, argument: ctypes.Structure
    ) -> None:
        arguments = byref(c_void_p(ctypes.addressof(argument)))
        _call("cuLaunchKernel", self.function, *grid, *block, 0, stream, arguments, None)


class Module:
    """Machine code in the current context. It is never unloaded, so a CUDA graph may hold it."""

    def __init__(self, cubin: bytes) -> None:
        self._module = c_void_p()
        _call("cuModuleLoadData", byref(self._module), cubin)

    def kernel(self, name: str) -> Kernel:
        _call("cuModuleGetFunction", byref(function := c_void_p()), self._module, name.encode())
        return Kernel(function.value or 0)


class Event:
    """A timing event, which is recorded when it is created."""

    def __init__(self) -> None:
        self._event = c_void_p()
        self._destroy = library().cuEventDestroy_v2
        _call("cuEventCreate", byref(self._event), _EVENT_DEFAULT)
        _call("cuEventRecord", self._event, None)

    def __del__(self) -> None:
        if self._event:
            self._destroy(self._event)

    def synchronize(self) -> None:
        _call("cuEventSynchronize", self._event)

    def elapsed_time(self, later: "Event") -> float:
        """Return the milliseconds until a later event. Both must have been reached."""
        milliseconds = c_float()
        _call("cuEventElapsedTime", byref(milliseconds), self._event, later._event)
        return milliseconds.value
