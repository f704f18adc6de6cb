"""Register seer's kernels with PyTorch's dispatcher for as long as any call is covered.

They replace `aten::_convolution` and `aten::convolution_backward` for CUDA tensors. Every
convolution ends in those two, below autograd and autocast, and also from compiled or scripted code.
"""

import ctypes
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from seer.core import torch_private
from seer.core.errors import SeerError
from seer.torch import cuda, dispatch, extension, failures, kernels, native, ownership

IDLE_CALLS = 2000
"""Without the extension, seer steps aside once it has left this many calls in a row to PyTorch."""

_OPERATORS = ("_convolution", "convolution_backward")


class _Registration:
    """The kernels that are registered: none, those in Python, or the extension's."""

    def __init__(self) -> None:
        self.why_no_extension = ""
        """Why the extension cannot be had. It is empty while there is hope."""
        self._lock = threading.RLock()
        self._pauses = 0
        self._extension: ctypes.CDLL | None = None
        self._uses_extension = False
        self._build: extension.Build | None = None
        self._library: torch.library.Library | None = None
        self._python_kernels = kernels.PythonKernels(self._check)
        self._retired: list[object] = []
        """The Python kernels that were unregistered, which other threads may still be running."""

    def update(self) -> None:
        """Register or unregister the kernels, by whether any call is covered now."""
        with self._lock:
            if self._pauses or not ownership.covers_anything():
                self.unregister()
            elif not (self._library or self._uses_extension):
                try:
                    torch_private.require(torch_private.OPTIMIZING, torch_private.AUTOGRAD_NODES)
                except SeerError as error:
                    failures.warn(f"PyTorch runs every convolution: {error}")
                else:
                    self._register()
            self._python_kernels.idle_calls = 0
        dispatch.start_over()

    def _register(self) -> None:
        native.forward_kernel(), native.backward_kernel()  # These must be fetched first.
        if library := self._load_extension():
            kernels.define_operators()
            self._uses_extension = not library.seer_register(cuda.DISPATCH_KEY.encode())
            if self._uses_extension:
                return
            self.why_no_extension = "PyTorch refused its kernels"
        self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        functions = self._python_kernels.forward, self._python_kernels.backward
        # PyTorch warns whenever one of its kernels is replaced.
        with warnings.catch_warnings(action="ignore"):
            for name, function in zip(_OPERATORS, functions, strict=True):
                self._library.impl(name, function, cuda.DISPATCH_KEY)  # type: ignore[no-untyped-call]

    def unregister(self) -> None:
        if self._library:
            key = cuda.DISPATCH_KEY
            self._retired += (torch.library.get_kernel(f"aten::{name}", key) for name in _OPERATORS)
            torch_private.destroy_library(self._library)
        if self._extension:
            self._extension.seer_unregister()
        self._library, self._uses_extension = None, False

    def _load_extension(self) -> ctypes.CDLL | None:
        if self.why_no_extension:
            return None
        try:
            self._extension = self._extension or extension.load()
        except (OSError, SeerError) as error:
            self.why_no_extension = str(error)
        return self._extension

    def _check(self) -> None:
        """From a Python kernel: start the extension's build, switch to it, or step aside."""
        with self._lock:
            if not self._library:
                return
            if not self.why_no_extension:
                try:
                    self._switch_when_built()
                except (OSError, SeerError) as error:
                    self.why_no_extension = str(error)
            elif self._python_kernels.idle_calls >= IDLE_CALLS:
                self.unregister()

    def _switch_when_built(self) -> None:
        self._build = self._build or extension.Build()
        if self._build.has_ended():
            if not self._load_extension():
                raise SeerError(self.why_no_extension or f"its build failed: see {self._build.log}")
            self.unregister()
            self._register()

    def forget(self) -> None:
        if self._extension:
            kernels.forget(self._extension)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave every convolution of the process to PyTorch inside the block."""
        with self._lock:
            self._pauses += 1
        try:
            self.update()
            yield
        finally:
            with self._lock:
                self._pauses -= 1
            self.update()

    def note(self) -> str:
        """Return what the summary says about a missing extension, if anything."""
        if not self.why_no_extension:
            return ""
        has_left = ownership.covers_anything() and not self._library
        effect = "has stepped aside, since it ran no call" if has_left else "costs more host time"
        return f"Without its C++ extension ({self.why_no_extension}), seer {effect}."


registration = _Registration()
ownership.listeners.append(registration.update)
dispatch.listeners.append(registration.forget)
