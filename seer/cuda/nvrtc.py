"""Compile CUDA source with NVRTC, keep the machine code on disk, and load its kernels."""

import ctypes
import functools
import hashlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from seer.core.errors import SeerError
from seer.core.io.files import replacing
from seer.core.resources import cache_folder, project_file
from seer.cuda.driver import Module
from seer.cuda.loader import preload, wheel_library

_HEADER = "numbers.cuh"
_DIGEST_BYTES = 16
_compilers = ThreadPoolExecutor(8, "seer-nvrtc")


@functools.cache
def _nvrtc(cuda_major: int) -> Any:
    name = f"libnvrtc.so.{cuda_major}"
    try:
        preload(f"libnvrtc-builtins.so.{cuda_major}.*")
        return ctypes.CDLL(str(wheel_library(name) or name))
    except OSError as error:
        raise SeerError(f"NVRTC could not be loaded ({error})") from error


@functools.cache
def _text(path: Path) -> str:
    header = project_file(f"kernels/{_HEADER}").read_text()
    return path.read_text().replace(f'#include "{_HEADER}"', header)


def read_source(path: Path, macros: Iterable[tuple[str, object]]) -> str:
    """Return a file's code after some macros, with kernels/numbers.cuh where it includes that."""
    return "".join(f"#define {name} {value}\n" for name, value in macros) + _text(path)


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


def _version(cuda_major: int) -> tuple[int, int]:
    _nvrtc(cuda_major).nvrtcVersion(byref(major := c_int()), byref(minor := c_int()))
    return major.value, minor.value


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_DIGEST_BYTES).digest()


def cached_cubin(source: str, capability: tuple[int, int], cuda_major: int) -> bytes:
    """Return the machine code from the user's cache folder, or else compile it and try to save it.

    A file starts with a hash of the rest, since the driver may crash on damaged code.
    """
    name = _digest(repr((source, capability, _version(cuda_major))).encode()).hex()
    with suppress(OSError, SeerError):
        content = (cache_folder() / "kernels" / name).read_bytes()
        if content[:_DIGEST_BYTES] == _digest(cubin := content[_DIGEST_BYTES:]):
            return cubin
    cubin = compile_cubin(source, capability, cuda_major)
    with suppress(OSError, SeerError), replacing(cache_folder() / "kernels" / name) as scratch:
        scratch.write_bytes(_digest(cubin) + cubin)
    return cubin


@functools.cache
def start_compiling(
    source: str, capability: tuple[int, int], cuda_major: int
) -> Future[bytes] | None:
    """Have another thread fetch the machine code, once in a process, if one can still start."""
    with suppress(RuntimeError):  # A pool takes no work once the main thread has ended.
        return _compilers.submit(cached_cubin, source, capability, cuda_major)
    return None


@functools.cache
def load(source: str, ordinal: int, capability: tuple[int, int], cuda_major: int) -> Module:
    """Return a source's kernels on a GPU, which must be the current one, or raise SeerError."""
    future = start_compiling(source, capability, cuda_major)
    # Raising the cached error itself would keep all callers' variables alive in its traceback.
    if error := future and future.exception():
        raise SeerError(str(error)) from error
    return Module(future.result() if future else cached_cubin(source, capability, cuda_major))
