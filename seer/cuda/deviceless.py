"""Build cuDNN's plans for a GPU that is not there, from a description of it.

Such plans cannot run. They show which engines and knobs a version of cuDNN accepts, except that it
refuses some engines without a device, among them ones that it compiles at run time.
"""

import ctypes
import json
from typing import Any

from seer.core.problem import Conv
from seer.cuda import engines
from seer.cuda.backend import BACKEND_DESCRIPTOR, Descriptor, DescriptorType
from seer.cuda.cudnn import library
from seer.cuda.engines import MODE_A, EngineConfig, ExecutionPlan, OperationGraph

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


def describe_device(properties: dict[str, Any]) -> Descriptor:
    """Return the descriptor of a GPU, from properties such as `H100`."""
    device, text = Descriptor(_DEVICEPROP_DESCRIPTOR), json.dumps(properties).encode()
    library().cudnnBackendSetAttribute(
        device.pointer, _ATTR_DEVICEPROP_JSON_REPRESENTATION, _TYPE_CHAR, len(text), text
    )
    library().cudnnBackendFinalize(device.pointer)
    return device


class DevicelessGraph(OperationGraph):
    """An operation graph that configures and plans named engines.

    `listed` takes the place of its heuristic.

    Call `cudnn.preload_dependencies` first: without cuBLASLt, cuDNN may abort the process.
    """

    def __init__(self, conv: Conv, device: Descriptor) -> None:
        self._dtype, self._device = conv.dtype, device
        self._notes, self._engines = {}, {}
        self._graph = Descriptor.finalized(
            DescriptorType.OPERATIONGRAPH, OPERATIONGRAPH_OPS=engines._operations(conv, False)
        )

    def listed(self) -> list[int]:
        """Return the number of each engine in the list of heuristic mode A, best first."""
        query = self._for_device(
            DescriptorType.ENGINEHEUR,
            ENGINEHEUR_OPERATION_GRAPH=self._graph,
            ENGINEHEUR_MODE=MODE_A,
        )
        count, numbers = query.count("ENGINEHEUR_RESULTS"), []
        configs = [Descriptor(DescriptorType.ENGINECFG) for _ in range(count)]
        for config in query.fill("ENGINEHEUR_RESULTS", configs) if count else ():
            (engine,) = config.fill("ENGINECFG_ENGINE", [Descriptor(DescriptorType.ENGINE)])
            numbers += engine.numbers("ENGINE_GLOBAL_INDEX")
        return numbers

    def engine(self, number: int) -> Descriptor:
        if number not in self._engines:
            self._engines[number] = self._for_device(
                DescriptorType.ENGINE,
                ENGINE_OPERATION_GRAPH=self._graph,
                ENGINE_GLOBAL_INDEX=number,
            )
        return self._engines[number]

    def plan(self, config: EngineConfig) -> ExecutionPlan:
        """Build a plan, whose workspace can be smaller than it would be on the device."""
        plan = self._for_device(
            DescriptorType.EXECUTION_PLAN, EXECUTION_PLAN_ENGINE_CONFIG=config.descriptor
        )
        return ExecutionPlan(plan, plan.numbers("EXECUTION_PLAN_WORKSPACE_SIZE")[0], self)

    def _for_device(self, kind: DescriptorType, **attributes: Any) -> Descriptor:
        """Return a finalized descriptor that names the device, where others have a handle."""
        descriptor = Descriptor(kind)
        for name, value in attributes.items():
            descriptor.set(name, [value])
        device = ctypes.byref(ctypes.c_void_p(self._device.pointer))
        library().cudnnBackendSetAttribute(
            descriptor.pointer, _ATTR_DEVICEPROP[kind], BACKEND_DESCRIPTOR.number, 1, device
        )
        library().cudnnBackendFinalize(descriptor.pointer)
        return descriptor
