"""A fake libcuda: the GPUs, graphs of the fake cuDNN's calls, events, and memory and kernels.

The option `free_bytes` limits what all allocations may take together.
"""

import ctypes
import itertools
import math
import mmap
import os
import tempfile
import threading
from ctypes import c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

from fake_gpu import MEMORY, ORDER, c_library, launch, put, state, visible_gpus


def cuInit(flags):
    if ORDER.get("tell_of_init"):
        os.write(2, b"cuInit\n")
    return 100 if ORDER.get("no_device") else 0


def cuDriverGetVersion(version):
    put(version, c_int, ORDER.get("driver_cuda", 13000))
    return 0


def cuDeviceGetCount(count):
    put(count, c_int, len(visible_gpus()))
    return 0


def cuDeviceGet(device, ordinal):
    put(device, c_int, ordinal)
    return 0


def cuDeviceGetName(name, capacity, device):
    if ORDER.get("broken_driver"):
        return 999
    text = visible_gpus()[device][1].encode()
    ctypes.memmove(name, text, len(text))
    return 0


def cuDeviceGetUuid(uuid, device):
    """Write a UUID, which with `unlockable` differs by process and so defeats the GPU's lock.

    It ends in FAKE_GPU_OWNER, so that test sessions never wait for each other's GPUs.
    """
    text = str(os.getpid()) if ORDER.get("unlockable") else ORDER.get("uuid", "fake")
    owner = bytes.fromhex(os.environ.get("FAKE_GPU_OWNER", "00" * 6))
    ctypes.memmove(uuid, b"%d%9s" % (visible_gpus()[device][0], text.encode()[-9:]) + owner, 16)
    return 0


def cuDeviceTotalMem_v2(size, device):
    put(size, c_size_t, MEMORY)
    return 0


def cuDeviceGetAttribute(value, attribute, device):
    sizes = {16: 132, 38: 50 << 20, 39: 2048, 81: 228 << 10, 82: 1 << 16, 106: 32, 111: 1024}
    put(value, c_int, {**sizes, 75: ORDER.get("major", 9), 76: ORDER.get("minor", 0)}[attribute])
    return 0


graphs = {}


def cuStreamCreate(stream, flags):
    put(stream, c_void_p, 0x9900)
    return 0


def cuStreamBeginCapture_v2(stream, mode):
    state.captured = []
    return 0


def cuStreamEndCapture(stream, graph):
    calls, state.captured = state.captured, None
    if ORDER.get("broken_capture"):
        return 901
    graphs[id(calls)] = calls
    put(graph, c_void_p, id(calls))
    return 0


def cuGraphInstantiateWithFlags(graph_exec, graph, flags):
    calls = list(graphs[graph])
    graphs[id(calls)] = calls
    put(graph_exec, c_void_p, id(calls))
    return 0


def cuGraphLaunch(graph_exec, stream):
    return max(call(stream) or 0 for call in graphs[graph_exec])


def cuGraphDestroy(graph):
    del graphs[graph]
    return 0


def cuGraphExecDestroy(graph_exec):
    return cuGraphDestroy(graph_exec)


OUT_OF_MEMORY, INVALID_VALUE, INVALID_CONTEXT = 2, 1, 201
allocations, events, event_handles = {}, {}, itertools.count(1)
context = threading.local()


def cuCtxGetCurrent(current):
    put(current, c_void_p, getattr(context, "current", None))
    return 0


def cuDevicePrimaryCtxRetain(primary, device):
    put(primary, c_void_p, 0x5500 + device)
    return 0


def cuCtxSetCurrent(current):
    context.current = current
    return 0


def cuMemAlloc_v2(address, size):
    if not hasattr(context, "current"):
        return INVALID_CONTEXT
    if size + sum(map(len, allocations.values())) > ORDER.get("free_bytes", MEMORY):
        return OUT_OF_MEMORY
    memory = mmap.mmap(-1, size)
    start = ctypes.addressof(c_ubyte.from_buffer(memory))
    allocations[start] = memory
    put(address, c_uint64, start)
    return 0


def cuMemFree_v2(address):
    return 0 if allocations.pop(address, None) else INVALID_VALUE


def is_allocated(address, size):
    return any(0 <= address - start <= len(memory) - size for start, memory in allocations.items())


def copy(target, source, size, *on_device):
    if not all(is_allocated(address, size) for address in on_device):
        return INVALID_VALUE
    ctypes.memmove(target, source, size)
    return 0


def cuMemcpyHtoD_v2(target, source, size):
    return copy(target, source, size, target)


def cuMemcpyDtoH_v2(target, source, size):
    return copy(target, source, size, source)


def cuMemcpyDtoD_v2(target, source, size):
    return copy(target, source, size, target, source)


def cuMemsetD8_v2(address, byte, size):
    return copy(address, bytes([byte]) * size, size, address)


def cuStreamSynchronize(stream):
    return 0


def cuLaunchHostFunc(stream, function, argument):
    ctypes.CFUNCTYPE(None, c_void_p)(function)(argument)
    return 0


def cuEventCreate(event, flags):
    put(event, c_void_p, next(event_handles))
    return 0


def cuEventRecord(event, stream):
    events[event] = state.now
    return 0


def cuEventSynchronize(event):
    return 0 if event in events else INVALID_VALUE


def cuEventElapsedTime(milliseconds, start, end):
    put(milliseconds, c_float, (events[end] - events[start]) / 1e6)
    return 0


def cuEventDestroy_v2(event):
    del events[event]
    return 0


INVALID_IMAGE = 200
modules, kernels = [], {}


def cuModuleLoadData(module, image):
    """Load what tests/fakes/host_kernels.py has built."""
    if ctypes.string_at(image, 4) != b"host":
        return INVALID_IMAGE
    with tempfile.NamedTemporaryFile(suffix=".so", buffering=0) as file:
        file.write(ctypes.string_at(image + 8, int.from_bytes(ctypes.string_at(image + 4, 4))))
        modules.append(ctypes.cdll.LoadLibrary(file.name))
    put(module, c_void_p, len(modules))
    return 0


def cuModuleGetFunction(function, module, name):
    name = ctypes.string_at(name).decode()
    kernels[len(kernels) + 1] = name, modules[module - 1][f"run_{name}"]
    put(function, c_void_p, len(kernels))
    return 0


def cuLaunchKernel(function, *rest):
    *sizes, _, stream, arguments, _ = rest
    if not all(sizes) or max(sizes[1:3]) > 65535 or math.prod(sizes[3:]) > 1024 or sizes[5] > 64:
        return INVALID_VALUE
    name, run = kernels[function]
    run(c_void_p(arguments), (c_uint * 6)(*sizes))
    state.executed.append((name, stream))
    launch("kernel", name, 1000 * ORDER.get("kernel_us", 10_000))
    return 0


LIBRARY = c_library(
    [
        (cuModuleLoadData, c_int, [c_void_p, c_void_p]),
        (cuModuleGetFunction, c_int, [c_void_p, c_void_p, c_void_p]),
        (cuLaunchKernel, c_int, [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]),
        (cuCtxGetCurrent, c_int, [c_void_p]),
        (cuCtxSetCurrent, c_int, [c_void_p]),
        (cuDevicePrimaryCtxRetain, c_int, [c_void_p, c_int]),
        (cuMemAlloc_v2, c_int, [c_void_p, c_size_t]),
        (cuMemFree_v2, c_int, [c_uint64]),
        (cuMemcpyHtoD_v2, c_int, [c_uint64, c_void_p, c_size_t]),
        (cuMemcpyDtoH_v2, c_int, [c_void_p, c_uint64, c_size_t]),
        (cuMemcpyDtoD_v2, c_int, [c_uint64, c_uint64, c_size_t]),
        (cuMemsetD8_v2, c_int, [c_uint64, c_ubyte, c_size_t]),
        (cuStreamSynchronize, c_int, [c_void_p]),
        (cuLaunchHostFunc, c_int, [c_void_p, c_void_p, c_void_p]),
        (cuEventCreate, c_int, [c_void_p, c_uint]),
        (cuEventRecord, c_int, [c_void_p, c_void_p]),
        (cuEventSynchronize, c_int, [c_void_p]),
        (cuEventElapsedTime, c_int, [c_void_p, c_void_p, c_void_p]),
        (cuEventDestroy_v2, c_int, [c_void_p]),
        (cuStreamCreate, c_int, [c_void_p, c_int]),
        (cuStreamBeginCapture_v2, c_int, [c_void_p, c_int]),
        (cuStreamEndCapture, c_int, [c_void_p, c_void_p]),
        (cuGraphInstantiateWithFlags, c_int, [c_void_p, c_void_p, c_size_t]),
        (cuGraphLaunch, c_int, [c_void_p, c_void_p]),
        (cuGraphDestroy, c_int, [c_void_p]),
        (cuGraphExecDestroy, c_int, [c_void_p]),
        (cuInit, c_int, [c_int]),
        (cuDriverGetVersion, c_int, [c_void_p]),
        (cuDeviceGetCount, c_int, [c_void_p]),
        (cuDeviceGet, c_int, [c_void_p, c_int]),
        (cuDeviceGetName, c_int, [c_void_p, c_int, c_int]),
        (cuDeviceGetUuid, c_int, [c_void_p, c_int]),
        (cuDeviceTotalMem_v2, c_int, [c_void_p, c_int]),
        (cuDeviceGetAttribute, c_int, [c_void_p, c_int, c_int]),
    ]
)
