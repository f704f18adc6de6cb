"""Plans for programs outside PyTorch, whose tensors only stand in for device memory here."""

import ctypes
import json
import shutil
import subprocess

import pytest
import torch

import seer
import seer.plans
from seer import Conv
from seer.core.candidates import parse_engine
from seer.cuda import backend, cudnn
from seer.cuda.engines import OperationGraph
from tests.conftest import ROOT

PLAIN = {"n": 2, "c": 8, "h": 9, "w": 9, "k": 4, "r": 3, "s": 3}
VOLUME = {**PLAIN, "d": 5, "t": 3}


@pytest.mark.parametrize("transposed", [False, True])
def test_a_plan_runs_the_first_pick_that_can(fake_library, transposed):
    conv = Conv(**PLAIN, transposed=transposed)
    first, *others = picks = seer.predict(conv, "H100", level="engine")
    refused = parse_engine(first.candidate).number
    fake_library.order["refused"] = [refused]
    plan = seer.plans.Planner().plan(conv, picks)
    names = [item.candidate for item in others if parse_engine(item.candidate).number != refused]
    assert plan.candidate == names[0]

    x, w = torch.randn(2, 8, 9, 9), torch.randn((8, 4, 3, 3) if transposed else (4, 8, 3, 3))
    y, workspace = torch.empty(2, 4, *conv.output_size), torch.empty(1 + plan.workspace_bytes)
    plan.run(x.data_ptr(), w.data_ptr(), y.data_ptr(), workspace.data_ptr(), stream=7)
    expected = (torch.conv_transpose2d if transposed else torch.conv2d)(x, w)
    assert torch.allclose(y, expected, atol=1e-4)
    assert fake_library.state.executed == [(plan.candidate, 7)]


def test_what_cannot_work_is_refused(fake_library):
    planner, conv = seer.plans.Planner(), Conv(**PLAIN)
    plan = planner.plan(conv, "eng1_k2=0")
    for addresses, words in {(16, 32, 50, 64): "multiples of 16", (16, 32, 48): "1024"}.items():
        with pytest.raises(seer.InputError, match=words):
            plan.run(*addresses)
    for picks, words in {"FFT": "not an engine", (): "no picks", 7: "name or a prediction"}.items():
        with pytest.raises(seer.InputError, match=words):
            planner.plan(conv, picks)
    with pytest.raises(seer.InputError, match='level="engine"'):
        planner.plan(conv, seer.predict(conv, "H100"))
    with pytest.raises(seer.SeerError, match=r"2 tried.*workspace of 1.0 KiB is over"):
        planner.plan(conv, ["eng1", "eng2"], workspace=1000)


def in_groups(count, width):
    channels = count * width
    return {"c": channels, "k": channels, "groups": count, "pass_": "wgrad", "dtype": "bf16"}


@pytest.mark.parametrize(
    ("order", "fields", "engine", "allowed"),
    [
        ({}, {**VOLUME, "pass_": "dgrad"}, "eng23", False),
        ({}, {**VOLUME, "transposed": True}, "eng23", False),
        ({}, {**PLAIN, "pass_": "dgrad"}, "eng23", True),
        ({}, VOLUME, "eng23", True),
        ({"cudnn": 91002}, VOLUME, "eng23", False),
        ({"cudnn": 91002}, VOLUME, "eng1", True),
        ({"cudnn": 91002}, {**VOLUME, "dtype": "bf16"}, "eng1", False),
        ({"cudnn": 92301}, PLAIN, "eng5", False),
        ({"cudnn": 92400}, PLAIN, "eng58", True),
        ({"cudnn": 92400, "major": 12}, PLAIN, "eng58", False),
        ({}, {**PLAIN, "n": 2**22, "k": 8, "groups": 8, "layout": "nhwc"}, "eng1", False),
        ({}, {**PLAIN, "pass_": "wgrad"}, "eng70_k2=1", False),
        ({"name": "NVIDIA H200"}, {**PLAIN, "pass_": "wgrad"}, "eng70_k2=1", False),
        ({"cudnn": 92400}, {**PLAIN, "pass_": "wgrad"}, "eng70_k2=1", False),
        ({"major": 8}, {**PLAIN, "pass_": "wgrad"}, "eng70_k2=1", True),
        *(
            (order, {**PLAIN, **in_groups(count, width)}, engine, (count, width) != (23, 4))
            for order in ({}, {"cudnn": 92400, "major": 8})
            for engine in ("eng9_k2=5", "eng10", "eng23_k2=5", "eng30_k2=5")
            for count, width in [(23, 4), (22, 4), (23, 8)]
        ),
    ],
)
def test_engines_known_to_be_wrong_get_no_plan(fake_library, order, fields, engine, allowed):
    fake_library.order.update(order)
    planner = seer.plans.Planner()
    if allowed:
        assert planner.plan(Conv(**fields), engine).candidate == engine
    else:
        with pytest.raises(seer.SeerError, match=r"PyTorch blocks it|wrongly|past the end"):
            planner.plan(Conv(**fields), engine)


def test_the_users_errata_hold_too(fake_library, monkeypatch, tmp_path):
    path = tmp_path / "errata.json"
    monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", str(path))
    rules = [
        {"operation": "ConvFwd", "engine": 1, "cudnn_version_end": -1},
        {"operation": "ConvFwd", "engine": 2, "cudnn_version_end": 9000},
    ]
    path.write_text(json.dumps({"version": 1, "rules": rules}))
    assert seer.plans.Planner().plan(Conv(**PLAIN), ["eng1", "eng2"]).candidate == "eng2"
    path.write_text("{}")
    with pytest.raises(seer.InputError, match=r"errata\.json cannot be used: 'rules' is missing"):
        seer.plans.Planner()


FUNCTIONS = {
    "cudnnBackendCreateDescriptor": "int, void **",
    "cudnnBackendDestroyDescriptor": "void *",
    "cudnnBackendFinalize": "void *",
    "cudnnBackendSetAttribute": "void *, int, int, int64_t, const void *",
}


def header():
    """cuDNN's names with seer's numbers, which tests/cuda/test_nvidia_wheels.py checks."""
    types = {k: v for k, v in vars(backend).items() if type(v) is backend.ValueType}
    numbers = {
        **{f"ATTR_{name}": number for name, (number, _) in backend.ATTRIBUTES.items()},
        **{f"BACKEND_{kind.name}_DESCRIPTOR": kind.value for kind in backend.DescriptorType},
        **{f"TYPE_{name}": value.number for name, value in types.items()},
        **{"STATUS_SUCCESS": 0, "STATUS_BAD_PARAM": 2000},
    }
    return "\n".join(
        [
            "#include <stdint.h>",
            "typedef void *cudnnHandle_t, *cudnnBackendDescriptor_t;",
            "typedef int cudnnStatus_t, cudnnBackendKnobType_t;",
            *(f"#define CUDNN_{name} {number}" for name, number in numbers.items()),
            *(f"int (*{name})({arguments});" for name, arguments in FUNCTIONS.items()),
            "",
        ]
    )


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_c_header_builds_a_plan_and_leaks_nothing(fake_library, tmp_path):
    import fake_cudnn

    (tmp_path / "cudnn.h").write_text(header())
    (tmp_path / "call.c").write_text(
        '#include "seer_plan.h"\n'
        "int call(void *h, void *g, char *pick, void **to) { return seer_plan(h, g, pick, to); }"
    )
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I.", "-o", "call.so"]
    subprocess.run(["cc", *flags, f"-I{ROOT / 'examples'}", "call.c"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "call.so"))
    for name in FUNCTIONS:
        address = ctypes.cast(getattr(fake_cudnn.LIBRARY, name), ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, name).value = address
    handle = cudnn.library().new_handle(0)
    graph = OperationGraph(Conv(**PLAIN, dtype="fp16"), handle)
    fake_library.order["refused"] = [9]

    too_many = "eng1" + "".join(f"_k{knob}=0" for knob in range(33))
    statuses = {"eng0": 0, "eng62_k2=5_k12=-1_k13=1": 0, "eng9_k2=1": 3000}
    statuses |= dict.fromkeys(("", "FFT", "eng", "eng1_k2", "eng1_k2=3x", too_many), 2000)
    for pick, status in statuses.items():
        before, plan = set(fake_cudnn.objects), ctypes.c_void_p()
        assert (
            library.call(handle, graph._graph.pointer, pick.encode(), ctypes.byref(plan)) == status
        )
        created = [fake_cudnn.objects[address] for address in set(fake_cudnn.objects) - before]
        assert list(map(fake_cudnn.plan_name, created)) == ([] if status else [pick])
        assert bool(plan) == (not status)
