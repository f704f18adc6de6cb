"""Whatever goes wrong inside seer leaves a pass to PyTorch, and the user's errors still come."""

import functools
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import seer.plans
import seer.torch
from seer.plans.builder import PlanBuilder
from seer.torch import cuda, launcher, ownership
from seer.torch.cuda import cudnn_version
from tests.torch.behaviour import ALL_PASSES, dynamic_for_good, kernels, layer_case  # noqa: F401
from tests.torch.checks import assert_close, plain_and_optimized, reasons, seer_engines, step

pytestmark = pytest.mark.usefixtures("fake")

PACKAGES = tuple(str(Path(package.__file__).parent) for package in (seer.torch, seer.plans))
FAILURE_POINTS = (
    "cuda.on_device",
    "cuda.is_capturing",
    "cuda.cudnn_version",
    "cuda.empty",
    "cuda.current_stream",
    "gpus.nearest_model",
    "shortlist.rank_engines",
    "selection.choosing.PlanBuilder.build",
    "selector.PickFile.get",
    "launcher.Plan.run",
)
EARLY_FAILURE_POINTS = ("cuda.device_of", "ownership.tag_of_caller", "dispatch._signature")
"""These come before a call has a route, so the summary cannot tell of them."""


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def recompiled(model):
    torch.compiler.reset()
    return torch.compile(nn.Sequential(model), backend="aot_eager", fullgraph=True)


def test_pytorch_raises_when_asked_for_its_cudnn_version(monkeypatch):
    message = "cuDNN version incompatibility: PyTorch was compiled against (9, 19, 0)"
    monkeypatch.setattr(cuda, "cudnn_version", cudnn_version)
    monkeypatch.setattr(torch.backends.cudnn, "version", raising(RuntimeError(message)))
    plain, optimized, x = layer_case("cpu")
    with pytest.warns(UserWarning, match="cuDNN version incompatibility") as warned:
        for _ in range(3):
            assert_close(step(optimized, x), step(plain, x))
    assert len({str(item.message) for item in warned}) == 1
    assert not seer_engines(optimized)
    assert message in reasons(optimized)


@pytest.mark.parametrize("name", ["same", "2d transposed"])
@pytest.mark.parametrize("target", [*FAILURE_POINTS, *EARLY_FAILURE_POINTS])
def test_a_failure_is_left_to_pytorch_and_reported(monkeypatch, target, name):
    plain, optimized, x = layer_case("cpu", name)
    monkeypatch.setattr(f"seer.torch.{target}", raising(KeyError("injected")))
    with pytest.warns(UserWarning, match="seer failed with KeyError: 'injected'"):
        for _ in range(2):
            assert_close(step(optimized, x), step(plain, x))
    assert ("KeyError: 'injected'" in reasons(optimized)) == (target in FAILURE_POINTS)


@pytest.mark.filterwarnings("ignore:seer")
@pytest.mark.parametrize("target", ["ownership._tag_in_compiled_code", "launcher.Plan.run"])
def test_a_failure_in_compiled_code_is_left_to_pytorch(monkeypatch, target):
    def fail(*_, **__):
        raise KeyError("injected")

    plain, optimized, x = layer_case("cpu")
    monkeypatch.setattr(f"seer.torch.{target}", fail)
    assert_close(step(recompiled(optimized), x), step(plain, x))
    assert "dgrad" not in seer_engines(optimized)


@pytest.mark.parametrize("cause", ["fail", "replay"])
def test_a_failure_that_begins_in_the_steady_state_is_left_to_pytorch(fake, cause):
    plain, optimized, x = layer_case("cpu")
    step(optimized, x)
    engine = seer_engines(optimized)["wgrad"]
    if cause == "replay":
        fake.order["host_us"] = {engine: 500}
        plain, optimized, x = layer_case("cpu")
    for _ in range(5):
        step(optimized, x)
    fake.order["fail"] = engine
    for _ in range(2):
        assert_close(step(optimized, x), step(plain, x))
    assert "wgrad" not in seer_engines(optimized)


def test_a_failure_in_one_gradient_leaves_the_other_passes_to_seer(monkeypatch):
    plain, optimized, x = layer_case("cpu")
    step(optimized, x)
    _, route = optimized._seer.routes.values()
    monkeypatch.setattr(route.choices["wgrad"].launcher.plan, "run", raising(OSError("injected")))
    with pytest.warns(UserWarning, match="injected"):
        assert_close(step(optimized, x), step(plain, x))
    assert set(seer_engines(optimized)) == {"fwd", "dgrad"}


def step_failing_at(failing_code, model, x):
    """Run a step in which one function raises. Return its results and the functions called.

    Only functions of seer.torch and seer.plans count, and only below those that catch failures.
    """
    guards = {"_examined", "_launches", "_run_pass"}
    unguarded = {"report", "handle_failure"}
    called = {}

    def trace(frame, *_):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGES) or code.co_name.startswith(("<", "__del")):
            return
        while frame.f_back and frame.f_code.co_name not in unguarded:
            frame = frame.f_back
            if frame.f_code.co_name in guards or frame.f_code.co_qualname == "PythonKernels._route":
                called[code] = None
                if code is failing_code:
                    raise KeyError("injected")
                return

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return step(model, x), list(called)
    finally:
        sys.settrace(before)


@pytest.mark.filterwarnings("ignore:seer", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"dynamic": True}, ""),
        ({}, "shortlist.py"),
        ({"measure": 1}, ("autotuner.py", "tuning.py")),
    ],
)
def test_any_function_may_fail_and_later_steps_are_right_too(fake, settings, file):
    plain, x = nn.Conv2d(8, 8, 3), torch.randn(2, 8, 12, 12)
    expected = step(plain, x)

    def new_layer():
        fake.picks.unlink(missing_ok=True)
        return plain_and_optimized(plain, **settings)[1]

    step(new_layer(), x)
    _, functions = step_failing_at(None, new_layer(), x)
    functions = [code for code in functions if code.co_filename.endswith(file)]
    assert len(functions) > 3
    for code in functions:
        optimized = new_layer()
        assert_close(step_failing_at(code, optimized, x)[0], expected)
        assert_close(step(optimized, x), expected)


@pytest.mark.parametrize(
    "target", ["cuda.empty", "selection.choosing.PlanBuilder.build", "dispatch._signature"]
)
def test_a_lack_of_memory_is_not_held_against_later_calls(monkeypatch, target):
    plain, optimized, x = layer_case("cpu")
    with monkeypatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr(f"seer.torch.{target}", raising(torch.OutOfMemoryError("injected")))
        assert_close(step(optimized, x), step(plain, x))
    assert_close(step(optimized, x), step(plain, x))
    assert set(seer_engines(optimized)) == ALL_PASSES


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("target", [*FAILURE_POINTS, *EARLY_FAILURE_POINTS])
def test_an_interrupt_comes_through_and_spoils_nothing(monkeypatch, target, error):
    plain, optimized, x = layer_case("cpu")
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(f"seer.torch.{target}", raising(error()))
        step(optimized, x)
    assert_close(step(optimized, x), step(plain, x))
    assert set(seer_engines(optimized)) == ALL_PASSES


def test_an_interrupt_comes_through_compiled_code(monkeypatch):
    _, optimized, x = layer_case("cpu")
    model = recompiled(optimized)
    step(model, x)
    monkeypatch.setattr(ownership, "tag_of_caller", raising(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        step(model, x)


def time_is_up(*_):
    raise TimeoutError


class Alarm:
    def __call__(self, *_):
        raise TimeoutError


@pytest.mark.parametrize("handler", [time_is_up, functools.partial(time_is_up, 1), Alarm()])
@pytest.mark.parametrize(("owner", "name"), [(PlanBuilder, "build"), (launcher.Plan, "run")])
def test_the_error_of_a_signal_handler_comes_through(monkeypatch, owner, name, handler):
    _, optimized, x = layer_case("cpu")
    monkeypatch.setattr(owner, name, lambda *_: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(TimeoutError):
            step(optimized, x)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_the_error_of_a_saved_tensor_hook_comes_through_once():
    _, optimized, x = layer_case("cpu")
    packed = []

    def pack(tensor):
        packed.append(tensor)
        raise LookupError("the user's")

    with torch.autograd.graph.saved_tensors_hooks(pack, id), pytest.raises(LookupError):
        step(optimized, x)
    assert len(packed) == 1
    step(optimized, x)
    assert set(seer_engines(optimized)) == ALL_PASSES


def test_checkpointing_that_stops_early_is_no_failure():
    plain, optimized, x = layer_case("cpu")
    x.requires_grad_()
    with warnings.catch_warnings(action="error"):
        for model in (plain, optimized):
            checkpoint(model, x, use_reentrant=False).square().sum().backward()
    assert_close([optimized.weight.grad], [plain.weight.grad])
    assert set(seer_engines(optimized)) == ALL_PASSES


@pytest.mark.filterwarnings("ignore:seer")
@pytest.mark.parametrize(
    "make_invalid",
    [
        lambda layer, x: x[:, :5],
        lambda layer, x: x[:, :, :1, :1],
        lambda layer, x: x.double(),
        lambda layer, x: x.tolist(),
        lambda layer, x: setattr(layer, "stride", None) or x,
        lambda layer, x: setattr(layer, "stride", (0, 0)) or x,
        lambda layer, x: setattr(layer, "dilation", (1, 1, 1)) or x,
        lambda layer, x: setattr(layer, "padding", "same") or x,
        lambda layer, x: setattr(layer, "padding", "full") or x,
    ],
)
def test_a_wrong_call_raises_pytorchs_own_error(make_invalid):
    *models, x = layer_case("cpu")
    errors = []
    for model in models:
        with pytest.raises((RuntimeError, TypeError)) as raised:
            model(make_invalid(model, x))
        errors.append((raised.type, str(raised.value), raised.value.__context__))
    assert errors[0] == errors[1]


def test_a_warning_that_the_user_made_an_error_is_raised_as_it_is(monkeypatch):
    _, optimized, x = layer_case("cpu")
    monkeypatch.setattr(cuda, "cudnn_version", raising(KeyError("injected")))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning) as raised:
        optimized(x)
    assert str(raised.value).count("seer failed") == 1
