"""What seer assumes about NVIDIA's libraries, against those wheels that are installed.

No GPU is needed: `pytest -m gpu tests/cuda/test_nvidia_wheels.py`.
"""

import ctypes
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from seer import Conv
from seer.core.candidates import ALGORITHMS
from seer.core.resources import project_file
from seer.cuda import (
    backend,
    cudnn,
    cupti,
    cupti_controls,
    engines,
    gpus,
    legacy_api,
    loader,
    nvml,
)
from seer.cuda.nvrtc import compile_cubin
from seer.plans.direct_plans import source_of
from seer.rewrites.direct import schedule

pytestmark = pytest.mark.gpu

INCLUDES = [folder for root in sys.path for folder in sorted(Path(root).glob("nvidia/*/include"))]


def text_of(*patterns):
    paths = [path for folder in INCLUDES for name in patterns for path in folder.glob(name)]
    if not paths:
        pytest.skip(f"no wheel has {patterns[0]}")
    return re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in paths), flags=re.S)


def library_of(name):
    return loader.wheel_library(name) or pytest.skip(f"no wheel has {name}")


@pytest.fixture
def in_c(tmp_path):
    """Return a function that evaluates C expressions against a header, with a real compiler."""

    def evaluate(header, expressions):
        text_of(header)
        text_of("crt/host_defines.h")  # From nvidia-cuda-crt, or nvidia-cuda-nvcc-cu12.
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        lines = "".join(f'printf("%ld ", (long)({text}));\n' for text in expressions)
        includes = "".join(f"#include <{name}>\n" for name in ("stddef.h", "stdio.h", header))
        (tmp_path / "a.c").write_text(f"{includes}int main() {{\n{lines}}}\n")
        folders = [f"-I{folder}" for folder in INCLUDES]
        subprocess.run(["cc", "-w", *folders, "a.c"], cwd=tmp_path, check=True)
        values = subprocess.check_output(tmp_path / "a.out").split()
        return dict(zip(expressions, map(int, values), strict=True))

    return evaluate


def test_cudnns_enumerations(in_c):
    ours = {
        **{f"ATTR_{name}": number for name, (number, _) in backend.ATTRIBUTES.items()},
        **{f"BACKEND_{kind.name}_DESCRIPTOR": kind.value for kind in backend.DescriptorType},
        **{f"TYPE_{k}": v.number for k, v in vars(backend).items() if type(v) is backend.ValueType},
        **{f"NUMERICAL_NOTE_{note}": n for n, note in enumerate(engines.NUMERICAL_NOTES)},
        "BEHAVIOR_NOTE_RUNTIME_COMPILATION": engines._RUNTIME_COMPILATION_NOTE,
        "HEUR_MODE_A": engines.MODE_A,
        "HEUR_MODE_FALLBACK": engines.MODE_FALLBACK,
        "CROSS_CORRELATION": cudnn.CROSS_CORRELATION,
        "DATA_FLOAT": cudnn.DATA_TYPES["fp32"],
        "DATA_HALF": cudnn.DATA_TYPES["fp16"],
        "DATA_BFLOAT16": cudnn.DATA_TYPES["bf16"],
        "FMA_MATH": legacy_api._MATH_TYPES["fp32"],
        "DEFAULT_MATH": legacy_api._MATH_TYPES["tf32"],
        "TENSOR_OP_MATH": legacy_api._MATH_TYPES["fp16"],
        **{f"TENSOR_{layout}": number for layout, number in legacy_api._FORMATS.items()},
        "STATUS_NOT_SUPPORTED": legacy_api._NOT_SUPPORTED,
        "STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED": cudnn._ALLOCATION_FAILED[1],
    }
    for pass_, direction in {"fwd": "FWD", "dgrad": "BWD_DATA", "wgrad": "BWD_FILTER"}.items():
        for number, name in enumerate(ALGORITHMS[pass_]):
            ours[f"CONVOLUTION_{direction}_ALGO_{name.removeprefix('ALGO_')}"] = number
    ours = {re.sub(r"(?<=\d)X", "x", f"CUDNN_{name.upper()}"): n for name, n in ours.items()}
    for direction in ("Fwd", "BwdData", "BwdFilter"):
        record = f"cudnnConvolution{direction}AlgoPerf_t"
        ours[f"sizeof({record})"] = ctypes.sizeof(legacy_api.AlgoPerf)
        for field in ("algo", "status", "determinism"):
            ours[f"offsetof({record}, {field})"] = getattr(legacy_api.AlgoPerf, field).offset
    assert in_c("cudnn.h", ours) == ours


def test_cudnns_prototypes_have_the_right_number_of_arguments():
    headers = text_of("cudnn*.h")
    for name, letters in cudnn.PROTOTYPES.items():
        arguments = re.search(rf"^{name}\((.*?)\);", headers, re.S | re.M)[1]
        assert len(arguments.split(",")) == len(letters), name


def test_the_drivers_attributes(in_c):
    limits = gpus.OCCUPANCY_LIMITS
    ours = {
        "MULTIPROCESSOR_COUNT": gpus._SM_COUNT,
        "L2_CACHE_SIZE": gpus._L2_BYTES,
        "COMPUTE_CAPABILITY_MAJOR": gpus._MAJOR,
        "COMPUTE_CAPABILITY_MINOR": gpus._MINOR,
        "MAX_THREADS_PER_MULTIPROCESSOR": limits["threads_per_sm"],
        "MAX_BLOCKS_PER_MULTIPROCESSOR": limits["blocks_per_sm"],
        "MAX_REGISTERS_PER_MULTIPROCESSOR": limits["registers_per_sm"],
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": limits["shared_bytes_per_sm"],
        "RESERVED_SHARED_MEMORY_PER_BLOCK": limits["reserved_shared_bytes_per_block"],
    }
    ours = {f"CU_DEVICE_ATTRIBUTE_{name}": number for name, number in ours.items()}
    assert in_c("cuda.h", ours) == ours


def test_cuptis_enumerations(in_c):
    ours = {
        **{f"ACTIVITY_KIND_{kind.name}": kind.value for kind in cupti_controls.ActivityKind},
        **{f"CB_DOMAIN_{kind.name}_API": n for kind, n in cupti_controls.DOMAINS.items()},
        "EXTERNAL_CORRELATION_KIND_CUSTOM0": cupti_controls.CUSTOM0,
        "ACTIVITY_FLAG_FLUSH_FORCED": cupti_controls.FORCED_FLUSH,
    }
    ours = {f"CUPTI_{name}": number for name, number in ours.items()}
    assert in_c("cupti_activity.h", ours) == ours


@pytest.mark.parametrize(
    ("record", "layout", "fields"),
    [
        (
            "Kernel",
            cupti.KERNEL,
            "registersPerThread start end gridX gridY gridZ blockX blockY blockZ"
            " staticSharedMemory dynamicSharedMemory correlationId name",
        ),
        ("Memset", cupti.TRANSFER, "start end correlationId"),
        ("Memcpy", cupti.TRANSFER, "start end correlationId"),
        ("ExternalCorrelation", cupti.EXTERNAL_CORRELATION, "externalId correlationId"),
    ],
)
def test_the_fields_of_cuptis_newest_records(in_c, record, layout, fields):
    versions = re.findall(rf"}} *CUpti_Activity{record}(\d*);", text_of("cupti_activity*.h"))
    newest = f"CUpti_Activity{record}{max(versions, key=lambda text: int(text or 0))}"
    starts, sizes = (
        in_c(
            "cupti_activity.h", [pattern.format(newest, field) for field in fields.split()]
        ).values()
        for pattern in ("offsetof({}, {})", "sizeof((({}*)0)->{})")
    )
    content = bytes(range(layout.size))
    theirs = [content[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    assert list(layout.unpack(content)) == [int.from_bytes(part, "little") for part in theirs]


def test_cupti_has_the_functions_that_are_called_directly():
    library = ctypes.CDLL(library_of("libcupti.so.1?"))
    for module in (cupti, cupti_controls):
        for name in re.findall(
            r"\bcupti(?:Activity|Get)\w+\b(?!\{)", Path(module.__file__).read_text()
        ):
            assert hasattr(library, name), name


@pytest.mark.parametrize(
    "source",
    sorted({path.name for path in project_file("kernels").glob("*.cu")} - {"depthwise.cu"}),
)
def test_the_kernels_compile_for_every_gpu_that_nvrtc_knows(source):
    ctypes.CDLL(library_of("libnvrtc-builtins.so.*"))
    nvrtc, count = ctypes.CDLL(library_of("libnvrtc.so.1?")), ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    capabilities = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(capabilities)
    assert {75, 80, 90} <= set(capabilities)
    code = project_file(f"kernels/{source}").read_bytes()
    define = b"-DUNUSED" if b"const int THREADS" in code else b"-DTHREADS=256"
    for capability in capabilities:
        program = ctypes.c_void_p()
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), code, b"a.cu", 0, None, None)
        options = (ctypes.c_char_p * 2)(b"-arch=sm_%d" % capability, define)
        assert nvrtc.nvrtcCompileProgram(program, 2, options) == 0, capability


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
@pytest.mark.parametrize("pass_", ["fwd", "dgrad", "wgrad"])
def test_the_depthwise_kernels_compile(capability, pass_):
    major = int(str(library_of("libnvrtc.so.1?")).rpartition(".")[2])
    sizes = {"n": 1, "c": 8, "k": 8, "groups": 8, "h": 9, "w": 9, "r": 3, "s": 3, "stride": 2}
    source = source_of(schedule(Conv(**sizes, dtype="fp16", layout="nhwc", pass_=pass_)))
    assert compile_cubin(source, capability, major).startswith(b"\x7fELF")


def test_nvmls_names_and_reasons():
    pynvml = pytest.importorskip("pynvml")
    queried = re.findall(r'_query\("(\w+)"', Path(nvml.__file__).read_text())
    assert queried
    for name in (*queried, *nvml.SUCCESSORS.values()):
        assert hasattr(pynvml, f"nvmlDeviceGet{name}"), name
    theirs = (
        *("ApplicationsClocksSetting", "SwPowerCap", "HwSlowdown", "SyncBoost"),
        *("SwThermalSlowdown", "HwThermalSlowdown", "HwPowerBrakeSlowdown", "DisplayClockSetting"),
    )
    bits = [getattr(pynvml, f"nvmlClocksEventReason{name}") for name in theirs]
    assert bits == list(nvml.THROTTLE_REASONS)
