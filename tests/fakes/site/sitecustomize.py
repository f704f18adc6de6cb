"""Puts a fake GPU under every Python process that has this folder on its PYTHONPATH."""

import ctypes
import importlib
from pathlib import Path

FAKES = {
    "libcuda.so.1": "fake_driver",
    "libcudnn.so.9": "fake_cudnn",
    "libcupti.so.12": "cupti.cupti",
    "libcupti.so.13": "cupti.cupti",
}


def _faking(real):
    def load(name, *arguments, **keywords):
        if fake := FAKES.get(Path(name or "").name):
            return importlib.import_module(fake).LIBRARY
        return real(name, *arguments, **keywords)

    return load


ctypes.CDLL, ctypes.PyDLL = _faking(ctypes.CDLL), _faking(ctypes.PyDLL)
