"""Compile CUDA source for the host, in a form that the fake driver loads as a module."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path

from tests.conftest import ROOT

_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(")


@functools.cache
def built_for_host(source, *_):
    """Return the size of a shared library, and the library. It has `run_NAME` for each kernel."""
    command = ["g++", "-x", "c++", "-w", "-"]
    expanded = subprocess.run([*command, "-E", "-P"], input=source, text=True, capture_output=True)
    source += "".join(
        f'\nextern "C" void run_{name}(void** given, dim3* sizes) {{ on_host::launch('
        f"[](void** given) {{ on_host::call({name}, given); }}, given, sizes, true); }}"
        for name in _KERNEL.findall(expanded.stdout)
    )
    with tempfile.NamedTemporaryFile(suffix=".so") as built:
        command += ["-shared", "-fPIC", "-fno-gnu-unique", "-o", built.name]
        command += ["-include", ROOT / "tests/sweep/site/cupy/on_host.h"]
        subprocess.run(command, input=source, text=True, check=True)
        library = Path(built.name).read_bytes()
    return b"host" + len(library).to_bytes(4) + library
