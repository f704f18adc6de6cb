"""Compile CUDA source with NVRTC, and launch its kernels through the driver."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p
from typing import Any

from seer.core.errors import SeerError
from seer.cuda.loader import wheel_library

Launch = Callable[[Sequence[int], Sequence[int], int, ctypes.Structure], None]
"""It takes the three sizes of the grid and of a block, a stream, and the kernel's one argument."""


@functools.cache
def _nvrtc(cuda_major: int) -> Any:
    name = f"libnvrtc.so.{cuda_major}"
    try:
        return ctypes.CDLL(str(wheel_library(name) or name))
    except OSError as error:
        raise SeerError(f"NVRTC could not be loaded ({error})") from error


@functools.cache
def _driver() -> Any:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuLaunchKernel.argtypes = c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p
    return library


def compile_cubin(source: str, capability: tuple[int, int], cuda_major: int) -> bytes:
    """Return the machine code of a source that includes no header, or raise SeerError."""
    nvrtc, program, size = _nvrtc(cuda_major), c_void_p(), c_size_t()
    architecture = "--gpu-architecture=sm_{}{}".format(*capability)
    options = (c_char_p * 2)(architecture.encode(), b"--std=c++17")
    if nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"seer.cu", 0, None, None):
        raise SeerError("NVRTC could not create a program")
    try:
        has_failed = nvrtc.nvrtcCompileProgram(program, len(options), options)
        result = "ProgramLog" if has_failed else "CUBIN"
        getattr(nvrtc, f"nvrtcGet{result}Size")(program, byref(size))
        getattr(nvrtc, f"nvrtcGet{result}")(
            program, text := ctypes.create_string_buffer(size.value)
        )
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
    if has_failed:
        raise SeerError(f"NVRTC failed: {text.value.decode(errors='replace').strip()}")
    return text.raw


def _check(status: int, name: str) -> None:
    if status:
        raise SeerError(f"the NVIDIA driver's {name} failed with error {status}")


def _launch(
    kernel: c_void_p,
    grid: Sequence[int],
    block: Sequence[int],
    stream: int,
    argument: ctypes.Structure,
) -> None:
    arguments = byref(c_void_p(ctypes.addressof(argument)))
    status = _driver().cuLaunchKernel(kernel, *grid, *block, 0, stream, arguments, None)
    _check(status, "cuLaunchKernel")


def load_kernels(cubin: bytes, names: Sequence[str]) -> dict[str, Launch]:
    """Load kernels into the current context, for good. They can be launched only in that one."""
    module, launches = c_void_p(), dict[str, Launch]()
    _check(_driver().cuModuleLoadData(byref(module), cubin), "cuModuleLoadData")
    for name in names:
        status = _driver().cuModuleGetFunction(byref(kernel := c_void_p()), module, name.encode())
        _check(status, "cuModuleGetFunction")
        launches[name] = functools.partial(_launch, kernel)
    return launches
