"""Build cuDNN's plans for a GPU that is not there, from a description of it.

Such plans cannot run. They show which engines and knobs a version of cuDNN accepts, except that it
refuses some engines without a device, among them ones that it compiles at run time.
"""

import ctypes
import json
from typing import Any

from seer.core.problem import Conv
from seer.cuda.backend import BACKEND_DESCRIPTOR, Descriptor, DescriptorType
from seer.cuda.cudnn import library
from seer.cuda.engines import MODE_A, OperationGraph

# Early versions of cuDNN 9 lack these values, so they are not among those of `backend`.
_DEVICEPROP_DESCRIPTOR: Any = 38
_TYPE_CHAR = 24
_ATTR_DEVICEPROP_JSON_REPRESENTATION = 2702
_ATTR_DEVICEPROP = {
    DescriptorType.ENGINEHEUR: 204,
    DescriptorType.ENGINE: 1307,
    DescriptorType.EXECUTION_PLAN: 407,
}

H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "deviceVer": 900,
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "smCountOrigin": 0,  # The count is that of the whole device.
    "smClockRateKHz": 1_980_000,
    "memClockRateKHz": 2_619_000,
    "memoryBusWidth": 5120,
    "totalGlobalMem": 80 << 30,
    "l2CacheSize": 50 << 20,
    "warpSize": 32,
    "maxThreadsPerSM": 2048,
    "maxCtasPerSM": 32,
    "maxRegistersPerSM": 1 << 16,
    "maxThreadsPerBlock": 1024,
    "regsPerBlock": 1 << 16,
    "maxSharedMemoryPerBlock": 48 << 10,
    "maxSharedMemoryPerBlockOptin": 227 << 10,
    "reservedSharedMemoryPerBlock": 1 << 10,
    "oversizedSharedMemoryPerBlock": 0,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [(1 << 31) - 1, 65_535, 65_535],
}
"""The H100 in cuDNN's own JSON. No key may be missing, and a version ignores those it lacks."""

_DIFFERENCES = (
    *("deviceName", "multiProcessorCount", "smClockRateKHz", "l2CacheSize"),
    *("maxThreadsPerSM", "maxCtasPerSM", "maxSharedMemoryPerBlockOptin"),
)
_GPUS = {
    (7, 5): ("Tesla T4", 40, 1_590_000, 4 << 20, 1024, 16, 64 << 10),
    (8, 0): ("NVIDIA A100-SXM4-80GB", 108, 1_410_000, 40 << 20, 2048, 32, 163 << 10),
    (8, 6): ("NVIDIA GeForce RTX 3090", 82, 1_695_000, 6 << 20, 1536, 16, 99 << 10),
    (8, 9): ("NVIDIA GeForce RTX 4090", 128, 2_520_000, 72 << 20, 1536, 24, 99 << 10),
    (9, 0): tuple(H100[key] for key in _DIFFERENCES),
    (10, 0): ("NVIDIA B200", 148, 1_965_000, 253 << 19, 2048, 32, 227 << 10),
    (10, 3): ("NVIDIA B300 SXM6 AC", 148, 2_032_000, 253 << 19, 2048, 32, 227 << 10),
    (12, 0): ("NVIDIA GeForce RTX 5090", 170, 2_407_000, 96 << 20, 1536, 24, 99 << 10),
}
ARCHITECTURES: dict[tuple[int, ...], dict[str, Any]] = {
    (major, minor): H100
    | dict(zip(_DIFFERENCES, values, strict=True))
    | {"deviceVer": 100 * major + 10 * minor, "reservedSharedMemoryPerBlock": (major >= 8) << 10}
    for (major, minor), values in _GPUS.items()
}
"""One GPU of each compute capability. cuDNN's heuristic lists the same engines for the others."""


def describe_device(properties: dict[str, Any]) -> Descriptor:
    """Return the descriptor of a GPU, from properties such as `H100`."""
    device, text = Descriptor(_DEVICEPROP_DESCRIPTOR), json.dumps(properties).encode()
    library().cudnnBackendSetAttribute(
        device.pointer, _ATTR_DEVICEPROP_JSON_REPRESENTATION, _TYPE_CHAR, len(text), text
    )
    library().cudnnBackendFinalize(device.pointer)
    return device


class DevicelessGraph(OperationGraph):
    """An operation graph for a described GPU. A plan's workspace can be larger on the real one.

    Call `cudnn.preload_dependencies` first: without cuBLASLt, cuDNN may abort the process.
    """

    def __init__(self, conv: Conv, device: Descriptor) -> None:
        self._device = device
        super().__init__(conv, None)

    def listed(self) -> list[int]:
        """Return the number of each engine in the list of heuristic mode A, best first."""
        return [config.engine.number for config in self.heuristic(MODE_A)]

    def _descriptor(self, kind: DescriptorType, **attributes: Any) -> Descriptor:
        """Return a finalized descriptor that names the device, where others have a handle."""
        descriptor = Descriptor(kind)
        for name, value in attributes.items():
            if not name.endswith("_HANDLE"):
                descriptor.set(name, value if isinstance(value, list | tuple) else [value])
        if kind in _ATTR_DEVICEPROP:
            device = ctypes.byref(ctypes.c_void_p(self._device.pointer))
            library().cudnnBackendSetAttribute(
                descriptor.pointer, _ATTR_DEVICEPROP[kind], BACKEND_DESCRIPTOR.number, 1, device
            )
        library().cudnnBackendFinalize(descriptor.pointer)
        return descriptor
