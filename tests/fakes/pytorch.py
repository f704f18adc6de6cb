"""A fake H100 in this process, to which PyTorch's CPU tensors belong.

cuDNN is faked at the C boundary, and PyTorch's CUDA runtime at seer/torch/cuda.py. The fake's
heuristic lists a slow engine first, so that the shipped model finds gains on large enough layers.
"""

import ctypes
import importlib
import time
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from seer.cuda import cudnn, engines, nvrtc
from seer.plans import builder, tuning
from seer.torch import cuda, dispatch, extension, gpus, launcher, native, ownership, selector
from seer.torch.history import History
from seer.torch.registration import registration
from tests.conftest import FAKES
from tests.fakes.host_kernels import built_for_host

STREAM = 0x7700


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
def _current_stream_in_c(device, stream):
    stream[0] = STREAM
    return 0


def _clear_library_caches():
    for cached in (
        cudnn.library,
        gpus.open_handle,
        builder._variant_pack,
        engines._cached_descriptor,
        nvrtc.start_compiling,
        nvrtc.load,
    ):
        cached.cache_clear()


@pytest.fixture
def fake_library(monkeypatch):
    """Load the fake cuDNN and driver. Yield their settings, as `order`, and their `state`."""
    monkeypatch.syspath_prepend(FAKES / "site")
    gpu = importlib.import_module("fake_gpu")
    fakes = {"libcuda.so.1": "fake_driver", "libcudnn.so.9": "fake_cudnn"}
    real = ctypes.CDLL

    class Loader(real):
        def __new__(cls, name, *arguments, **keywords):
            if fake := fakes.get(str(name).rpartition("/")[2]):
                return importlib.import_module(fake).LIBRARY
            return real(name, *arguments, **keywords)

    monkeypatch.setattr(ctypes, "CDLL", Loader)
    monkeypatch.setattr(nvrtc, "cached_cubin", built_for_host)
    gpu.ORDER.update(name="NVIDIA H100 80GB HBM3", listed=["eng0"], compute=True)
    gpu.state.queries, gpu.state.executed = 0, []
    _clear_library_caches()
    yield SimpleNamespace(order=gpu.ORDER, state=gpu.state)
    gpu.ORDER.clear()
    _clear_library_caches()


@pytest.fixture(scope="session")
def extension_path(tmp_path_factory):
    """Build the C++ extension, once for all of pytest's workers."""
    with pytest.MonkeyPatch.context() as patch:
        base = tmp_path_factory.getbasetemp()
        patch.setenv("XDG_CACHE_HOME", str(base.parent if base.name.startswith("popen") else base))
        build = extension.Build()
        while not build.has_ended():
            time.sleep(0.1)
        assert extension.path().is_file(), build.log.read_text()
        return extension.path()


@pytest.fixture
def kernels():
    """Which kernels `fresh_process` gives seer: "extension", or "python" as without a compiler."""
    return "extension"


@pytest.fixture
def fresh_process(monkeypatch, request, kernels):
    """Let seer.torch start as in a new process, and leave nothing registered behind."""
    registration.unregister()
    monkeypatch.setattr(ownership, "_tags", weakref.WeakValueDictionary())
    monkeypatch.setattr(ownership, "_selectors", weakref.WeakValueDictionary())
    monkeypatch.setattr(ownership, "_process", None)
    monkeypatch.setattr(dispatch, "history", History())
    monkeypatch.setattr(selector, "budget", selector.TimingBudget())
    monkeypatch.setattr(registration, "why_no_extension", "" if kernels == "extension" else "test")
    if kernels == "extension":
        path = request.getfixturevalue("extension_path")
        monkeypatch.setattr(extension, "path", lambda: path)
    yield
    registration.unregister()


@pytest.fixture
def fake(fake_library, monkeypatch, tmp_path, fresh_process):
    """Also fake PyTorch's CUDA runtime.

    The result gains `capturing`, `pytorch_us` as the time of each pass that PyTorch runs, and
    `picks`, the path of the default pick file.
    """
    fake, state = fake_library, fake_library.state
    fake.capturing, fake.pytorch_us, fake.picks = False, 1000, tmp_path / "default.jsonl"

    class Event:
        def __init__(self):
            self.time_ns = state.now

        def synchronize(self):
            pass

        def elapsed_time(self, later):
            return (later.time_ns - self.time_ns) / 1e6

    def timed_run(*arguments, run=native.run, **tensors):
        state.now += 1000 * fake.pytorch_us
        return run(*arguments, **tensors)

    def empty(sizes, strides, dtype):
        if dtype == torch.uint8 and sizes[0] > fake.order.get("free_bytes", 1 << 40):
            raise torch.OutOfMemoryError("injected")
        return torch.empty_strided(sizes, strides, dtype=dtype)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int))
    def capture_status(stream, status):
        status[0] = fake.capturing and stream == STREAM
        return 0

    def backend(x, w, bias, *parameters):
        return SimpleNamespace(name="Depthwise" if 1 < parameters[-1] == x.shape[1] else "Cudnn")

    replacements = {
        "DISPATCH_KEY": "CPU",
        "ensure_context": lambda index: None,
        "current_stream_in_c": lambda: _current_stream_in_c,
        "capture_status_in_c": lambda: capture_status,
        "unused_bytes": lambda index: fake.order.get("unused_bytes", 1 << 36),
        "device_of": lambda tensor: 0,
        "device": lambda index: torch.device("cpu"),
        "on_device": lambda index: nullcontext(),
        "current_stream": lambda index: STREAM,
        "is_capturing": lambda: fake.capturing,
        "cudnn_version": lambda: fake.order.get("pytorch_cudnn", fake.order.get("cudnn", 91900)),
        "block_stream": lambda us: None,
        "record_event": Event,
        "empty": empty,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(cuda, name, replacement)
    monkeypatch.setattr(native, "run", timed_run)
    monkeypatch.setattr(native, "select_conv_backend", backend)
    for module in (launcher, tuning):  # The host's clock moves only by the order `host_us`.
        monkeypatch.setattr(
            module, "time", SimpleNamespace(perf_counter=lambda: state.host_ns / 1e9)
        )
    monkeypatch.setenv("SEER_PICKS", str(fake.picks))
    return fake
