"""The fake CuPy with arrays, which are NumPy's, and with users' kernels run on the host.

The results are real. The times are made up: a microsecond, and a nanosecond for each thread.
"""

import ctypes
import hashlib
import math
import os
import re
import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace

import fake_gpu
import numpy as np
from numpy import copyto  # noqa: F401

_base = runpy.run_path(str(Path(fake_gpu.__file__).parent / "cupy" / "__init__.py"))
cuda = _base["cuda"]
cuda.Stream.null = cuda.Stream(False)
cuda.get_current_stream = lambda: cuda.Stream.null
cuda.runtime.deviceSynchronize = cuda.Stream.null.synchronize
cuda.Device = lambda ordinal=0, old=cuda.Device: SimpleNamespace(**vars(old(ordinal)), id=ordinal)
cuda.compiler = SimpleNamespace(CompileException=type("CompileException", (Exception,), {}))


class ndarray(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


def empty(shape, dtype):
    return np.empty(shape, dtype).view(ndarray)


def asarray(array):
    return np.asarray(array).view(ndarray)


def asnumpy(array):
    return np.array(array)


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


def RawModule(code, options=None, name_expressions=None):
    if options is None:
        return _base["RawModule"](code)
    return HostModule(code, options, name_expressions)


class HostModule:
    def __init__(self, code, options, name_expressions):
        names = name_expressions or re.findall(r'extern "C"[^;{]*?(\w+)\([^()]*\)\s*\{', code)
        self._names = list(names)
        for number, name in enumerate(names):
            code += (
                f'\nextern "C" void run_{number}(void** given, dim3* sizes) {{ on_host::launch('
                f"[](void** given) {{ on_host::call({name}, given); }}, given, sizes, "
                f"{int('__syncthreads' in code)}); }}"
            )
        self._code, self._options = code, options

    def get_function(self, name):
        digest = hashlib.blake2b(repr((self._code, self._options)).encode()).hexdigest()[:16]
        built = Path(os.environ["FAKE_KERNELS"], f"{digest}.so")
        if not built.exists():
            built.with_suffix(".cu").write_text(self._code)
            header = Path(__file__).with_name("on_host.h")
            command = ["g++", "-shared", "-fPIC", "-fno-gnu-unique", "-include", header]
            command += ["-nodefaultlibs", "-fno-exceptions", *self._options, "-o", built]
            done = subprocess.run(
                [*command, "-x", "c++", built.with_suffix(".cu")], capture_output=True, text=True
            )
            if done.returncode:
                raise cuda.compiler.CompileException(re.sub(r":(\d+):\d+", r"(\1)", done.stderr))
        run = ctypes.CDLL(str(built))[f"run_{self._names.index(name)}"]

        def kernel(grid, block, arguments, shared_mem):
            if math.prod(block) > 1024:
                raise cuda.driver.CUDADriverError("CUDA_ERROR_INVALID_VALUE: invalid argument")
            values = [
                np.array(value.ctypes.data if isinstance(value, ndarray) else value)
                for value in arguments
            ]
            addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            run(addresses, (ctypes.c_uint * 6)(*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3]))
            fake_gpu.launch("kernel", name, 1000 + math.prod((*grid, *block)))

        return kernel
