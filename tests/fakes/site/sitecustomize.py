"""Puts a fake GPU under every Python process that has this folder on its PYTHONPATH.

There `seer train` fits small nets, in a fraction of the time, unless FULL_SIZE_NETS is set.
"""

import ctypes
import importlib
import os
import sys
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

if sys.orig_argv[1:4] == ["-m", "seer", "train"] and "FULL_SIZE_NETS" not in os.environ:
    from seer.training import chooser, timer

    for net in (chooser, timer):
        net.SIZE = net.SIZE._replace(width=32, gates=16, blocks=dict.fromkeys(net.SIZE.blocks, 1))
    chooser.BATCH_PER_PASS, timer.BATCH_ROWS, timer.MEMBERS = 64, 256, 2
