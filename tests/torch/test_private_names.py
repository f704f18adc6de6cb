"""Tests that PyTorch's private names exist, stay in one module, and fail cleanly when missing."""

import ast
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import seer.network
import seer.torch
from seer.core import torch_private
from seer.network.operators.worker_pool import preload
from seer.torch.registration import registration
from tests.conftest import ROOT, assert_refused
from tests.torch.behaviour import saved_and_loaded

NOT_PYTORCHS = re.compile(r"_(asdict|fields_?|make|replace|exit|getframe|seer\w*)")
LAYER_MEMBERS = {*dir(nn.Conv2d(1, 1, 1)), *dir(nn.ConvTranspose2d(1, 1, 1))}

WITHOUT_ANY_PRIVATE_NAME = """
import pkgutil, warnings, torch

def resolve_name(path):
    raise AttributeError(path)

pkgutil.resolve_name = resolve_name
import seer.network.operators.timing, seer.network.tracing, seer.torch

layer, x = torch.nn.Conv1d(2, 2, 1), torch.ones(1, 2, 4)
with warnings.catch_warnings(record=True) as caught:
    assert torch.equal(layer(x), seer.torch.optimize(layer)(x))
print(*[item.message for item in caught])
try:
    seer.torch.cuda.block_stream(1)
except seer.SeerError as error:
    print(error)
"""


def is_private(name):
    return bool(re.match(r"_[A-Za-z]", name)) and not NOT_PYTORCHS.fullmatch(name)


def private_names_in(source):
    """Return the names in a module's source that are, or may be, private to PyTorch."""
    names, may_subclass_a_layer = [], bool(re.search(r"\bnn\b", source))
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) | ast.FunctionDef(name=name):
                names += [name] * (may_subclass_a_layer and name in LAYER_MEMBERS)
            case ast.Attribute(attr=name):
                names.append(name)
            case ast.Import(names=aliases):
                names += [part for alias in aliases for part in alias.name.split(".")]
            case ast.ImportFrom(module=module, names=aliases) if module.startswith("torch"):
                names += [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(name), *_]
            ):
                names.append(name)
            case ast.Constant(str(text)) if text in LAYER_MEMBERS or text.startswith("torch."):
                names += text.split(".")
    return set(filter(is_private, names))


def test_every_private_name_exists():
    assert torch_private.missing == {}


def test_the_names_that_cannot_be_looked_up_still_work():
    layer = nn.Conv2d(1, 1, 1)
    assert torch_private.uncompiled(torch.compile(layer, backend="eager")) is layer
    assert torch_private.FAKE_TENSOR_LOGGER is torch._subclasses.fake_tensor.log
    assert set(torch_private.COMPILER_MODULES) <= set(sys.modules)


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.anything()",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "from torch.cuda import _sleep",
        "import torch._dynamo",
        "tensor.untyped_storage()._cdata",
        "class Layer(nn.Module): f = lambda self: self._parameters",
        "fields['_buffers']",
        "getattr(module, '_orig_mod', module)",
        "import_module('torch._refs')",
        "class Layer(nn.Conv2d):\n def _conv_forward(self): pass",
    ],
)
def test_the_search_finds_each_way_to_use_a_private_name(source):
    assert private_names_in(source)


def test_no_other_module_uses_a_private_name():
    uses_pytorch = re.compile(r"""^\s*(import|from) torch\b|["']torch["'.]""", re.MULTILINE)
    found = {
        str(path.relative_to(ROOT)): names
        for path in (*(ROOT / "seer").rglob("*.py"), *(ROOT / "tools").rglob("*.py"))
        if uses_pytorch.search(source := path.read_text()) and (names := private_names_in(source))
    }
    assert found.pop("seer/core/torch_private.py")
    assert found == {}


def test_every_module_imports_and_a_model_runs_without_the_private_names():
    command = [sys.executable, "-c", WITHOUT_ANY_PRIVATE_NAME]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    warning, error = done.stdout.splitlines()
    assert "PyTorch runs every convolution" in warning
    assert "torch.cuda._sleep" in error and torch.__version__ in error


def test_tracing_a_network_does_not_load_seer_torch():
    code = "import sys, seer.network.tracing; sys.exit('seer.torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_without_a_name_of_its_own_seer_torch_falls_back(fake, monkeypatch, cli, tmp_path):
    optimized, x = seer.torch.optimize(nn.Conv1d(2, 2, 1), dynamic=True), torch.ones(1, 2, 4)
    registration.unregister()
    monkeypatch.setitem(torch_private.missing, "torch._gone", torch_private.OPTIMIZING)
    with pytest.warns(UserWarning, match=r"torch\._gone"):
        seer.torch.optimize(nn.Conv1d(2, 2, 1))
    with pytest.warns(UserWarning, match=r"torch\._gone"):
        loaded = saved_and_loaded(optimized)
    assert torch.equal(loaded(x), optimized(x)) and not fake.state.executed
    (table := tmp_path / "problems.csv").write_text("n,c,h,w,k,r,s\n1,2,4,4,2,1,1\n")
    assert_refused(cli("tune", "--problems", table), "torch._gone", status=1)


@pytest.mark.parametrize(
    ("feature", "refused"),
    [
        (torch_private.FAKE_TENSORS, ["shapes", "trace", "measure"]),
        (torch_private.STEP_TRACING, ["trace", "measure"]),
        (torch_private.AUTOGRAD_NODES, ["trace", "measure"]),
        (torch_private.OPERATOR_TIMING, ["measure"]),
        (torch_private.OPTIMIZING, []),
        (torch_private.OPTIONAL, []),
    ],
)
def test_a_missing_name_stops_only_the_features_that_need_it(monkeypatch, feature, refused):
    monkeypatch.setitem(torch_private.missing, "torch._gone", feature)
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    actions = {
        "shapes": lambda: seer.shapes(nn.Conv1d(2, 2, 1), (1, 2, 4)),
        "trace": lambda: seer.network.trace(nn.Conv1d(2, 2, 1), (1, 2, 4)),
        "measure": lambda: preload([]),
    }
    failed = []
    for name, action in actions.items():
        try:
            action()
        except seer.SeerError as error:
            assert "torch._gone" in str(error) and not isinstance(error, seer.InputError)
            failed.append(name)
    assert failed == refused
