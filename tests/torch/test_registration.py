"""Tests that repeated calls stay out of Python, with the C++ extension and without it."""

import copy
import gc
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import seer.torch
from seer.torch import dispatch, extension, gpus, history, launcher, selector
from seer.torch import kernels as kernels_module
from seer.torch import registration as registration_module
from seer.torch.registration import registration
from tests.conftest import ROOT
from tests.torch.checks import assert_close, plain_and_optimized, seer_engines, step

pytestmark = pytest.mark.usefixtures("fake")


def python_calls(function, *arguments):
    """Return the functions that a call runs in the modules through which it enters Python."""
    names, modules = [], {f"seer.torch.{name}" for name in ("kernels", "dispatch", "launcher")}

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__") in modules:
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return names


def is_registered():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_convolution", "CPU")


def small_layers():
    return nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(5))), torch.randn(2, 8, 8, 8)


@pytest.mark.parametrize("dynamic", [False, True])
def test_calls_that_are_left_to_pytorch_run_no_python(dynamic):
    model, x = small_layers()
    seer.torch.optimize(model, dynamic=dynamic)
    for _ in range(4):
        step(model, x)
    assert python_calls(step, model, x) == []
    assert not seer_engines(model)
    assert len(seer.torch.summary(model).rows) == 5 * 3
    examined = sum("examine" in python_calls(step, model, x) for _ in range(100))
    assert 0 < examined <= 2 * 500 // history.UNEXAMINED_REPEATS + 1


def test_a_layer_that_never_runs_keeps_its_like_in_python_only_for_a_while():
    model, x = small_layers()
    seer.torch.optimize(model)
    with torch.no_grad():
        for _ in range(150):
            model[:4](x)
        assert python_calls(model[:4], x) == []


def test_many_sizes_in_rotation_all_leave_python():
    layer = seer.torch.optimize(nn.Conv1d(2, 2, 1), predictor=False, measure=0)

    def epoch():
        for size in range(1, 150):
            step(layer, torch.ones(1, 2, size))

    with pytest.warns(UserWarning, match="switched off"):
        epoch(), epoch(), epoch()
    assert python_calls(epoch) == []


def test_a_new_thread_needs_no_python_either():
    model, x = small_layers()
    seer.torch.optimize(model)
    for _ in range(4):
        step(model, x)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(python_calls, step, model, x).result() == []


def test_a_model_that_takes_turns_with_a_skipped_one_is_noticed():
    plain, optimized = plain_and_optimized(nn.Conv1d(8, 8, 3), dynamic=True)
    x = torch.randn(2, 8, 50)
    with torch.no_grad():
        for model in [plain] * 1001 + [plain, optimized] * 300:
            model(x)
    assert seer.torch.summary(optimized).rows[0].problem


def test_the_extension_waits_for_a_busy_handle_in_python(fake):
    layer, x = seer.torch.optimize(nn.Conv2d(64, 64, 3, padding=1)), torch.randn(16, 64, 28, 28)
    for _ in range(4):
        layer(x)
    with ThreadPoolExecutor(1) as pool:
        with gpus.open_handle(0).lock:
            names = pool.submit(python_calls, layer, x)
            time.sleep(0.5)
            assert not names.done()
        assert "enqueue" in names.result()


def test_a_debugger_keeps_its_variables():
    class Stopped(nn.Conv1d):
        def forward(self, x):
            frame = sys._getframe()
            frame.f_trace, variables = print, frame.f_locals
            torch.conv1d(x, self.weight)
            return "x" in variables

    assert seer.torch.optimize(Stopped(2, 2, 1))(torch.ones(1, 2, 4))


class Standardized(nn.Conv2d):
    def forward(self, x):
        return nn.functional.conv2d(x, self.weight - self.weight.mean(), self.bias, padding=1)


def gaining_layers(kind=nn.Conv2d, **settings):
    return *plain_and_optimized(kind(64, 64, 3, padding=1), **settings), torch.randn(16, 64, 28, 28)


def launch_count(fake, function, *arguments):
    fake.state.executed = []
    function(*arguments)
    return len(fake.state.executed)


@pytest.mark.parametrize("kind", [nn.Conv2d, Standardized])
@pytest.mark.parametrize("autocast", [False, True])
def test_seers_own_calls_run_no_python_and_an_equal_layer_is_untouched(fake, kind, autocast):
    plain, optimized, x = gaining_layers(kind)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        for _ in range(4):
            step(optimized, x)
        assert python_calls(step, optimized, x) == []
        assert launch_count(fake, step, optimized, x) == len(seer_engines(optimized)) > 0
        assert [launch_count(fake, step, plain, x) for _ in range(3)] == [0] * 3
        assert python_calls(step, plain, x) == []
        assert_close(step(optimized, x), step(plain, x))


@pytest.mark.parametrize("how", ["frozen", "offloaded", "recomputed"])
def test_a_remembered_layer_keeps_its_passes_whenever_python_is_asked(fake, monkeypatch, how):
    monkeypatch.setattr(dispatch, "UNEXAMINED_REPEATS", 2)
    _, layer, x = gaining_layers(Standardized)
    layer.requires_grad_(how != "frozen")
    forward = partial(checkpoint, layer, use_reentrant=False) if how == "recomputed" else layer

    def train():
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            forward(x.requires_grad_()).square().sum().backward()

    counts = [launch_count(fake, train) for _ in range(9)]
    assert len(set(counts)) == 1 and counts[0] >= len(seer_engines(layer)) > 1


def compiled_stacks(backend):
    """Return two equal stacks of equal layers, and a function that trains any model, compiled."""
    torch.compiler.reset()
    stack = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(3)))
    run = torch.compile(lambda model, x: model(x), backend=backend)

    def train(model):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = run(model, x).float().square().mean()
        loss.backward()
        return [loss, *(weight.grad for weight in model.parameters())]

    x = torch.randn(16, 64, 28, 28)
    return stack, copy.deepcopy(stack), train


def test_compiled_training_enters_python_once_and_an_equal_model_is_untouched(fake, backend):
    plain, optimized, train = compiled_stacks(backend)
    seer.torch.optimize(optimized, layouts=False)
    first = [tensor.clone() for tensor in train(optimized)]
    rows = seer.torch.summary(optimized).rows
    counts = [launch_count(fake, train, optimized) for _ in range(5)]
    assert python_calls(train, optimized).count("_launches") == 1
    assert launch_count(fake, train, plain) == 0
    assert {*counts, launch_count(fake, train, optimized)} == {len(rows)} == {8}
    assert all(map(torch.equal, train(optimized), first))
    seer.torch.restore(optimized[1])
    assert [launch_count(fake, train, optimized) for _ in range(4)] == [5] * 4


@pytest.mark.parametrize("kernels", ["extension"])
def test_a_compiled_graph_keeps_its_layers_apart_whenever_python_is_asked(
    fake, backend, monkeypatch
):
    for module in (dispatch, history):
        monkeypatch.setattr(module, "UNEXAMINED_REPEATS", 4)
    _, model, train = compiled_stacks(backend)
    seer.torch.optimize(model, layouts=False)
    for model in (model, copy.deepcopy(model)):  # noqa: B020
        assert [launch_count(fake, train, model) for _ in range(9)] == [8] * 9
        assert [row.layer for row in seer.torch.summary(model).rows] == [*"00111222"]


def test_a_new_graph_that_starts_with_known_layers_leaves_the_others_alone(fake, backend):
    plain, optimized, train = compiled_stacks(backend)
    seer.torch.optimize(optimized, layouts=False)
    for _ in range(6):
        train(optimized)
    assert [launch_count(fake, train, nn.Sequential(optimized, plain)) for _ in range(6)] == [8] * 6


def test_a_compiled_backward_keeps_its_picks_when_a_copy_of_the_model_goes(fake, backend):
    torch.compiler.reset()
    model = nn.Sequential(nn.Conv2d(64, 128, 3, padding=1), nn.Conv2d(128, 64, 3, padding=1))
    compiled = torch.compile(seer.torch.optimize(model, layouts=False), backend=backend)
    copied, x = copy.deepcopy(model), torch.randn(16, 64, 28, 28, requires_grad=True)

    def loss(run):
        with torch.autocast("cpu", torch.bfloat16):
            return run(x).sum()

    counts = [launch_count(fake, loss(run).backward) for run in [compiled, copied, *[compiled] * 6]]
    last = loss(compiled)
    del copied
    gc.collect()
    assert {launch_count(fake, last.backward)} == set(counts) != {0}


def test_a_weight_that_two_models_share_does_not_mix_their_options(fake):
    other, optimized, x = gaining_layers()
    other.weight = optimized.weight
    seer.torch.optimize(other, measure=0, predictor=False)
    with torch.no_grad(), pytest.warns(UserWarning, match="switched off"):
        counts = [launch_count(fake, layer, x) for layer in [optimized] * 4 + [other] * 4]
    assert counts == [1] * 4 + [0] * 4


def test_a_remembered_layer_follows_the_tf32_setting_in_its_backward(fake):
    _, layer, x = gaining_layers()
    for _ in range(4):
        step(layer, x)
    loss = layer(x.requires_grad_()).sum()
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    loss.backward()
    rows = seer.torch.summary(layer).rows
    assert {row.problem.pass_ for row in rows if row.problem.dtype == "fp32"} == {"dgrad", "wgrad"}


def test_a_deleted_models_plans_are_freed_and_its_weights_can_be_swapped():
    plain, optimized, x = gaining_layers()
    with torch.no_grad():
        for _ in range(4):
            optimized(x)
    (route,) = optimized._seer.routes.values()
    launcher = weakref.ref(route.launchers()[0])
    torch.utils.swap_tensors(optimized.weight, plain.weight)
    kernels_module._in_use.clear()
    del optimized, route
    gc.collect(), gc.collect()
    assert launcher() is None


def test_the_plans_of_forgotten_sizes_are_freed(monkeypatch):
    monkeypatch.setattr(history, "MAX_SIGNATURES", 4)
    monkeypatch.setattr(selector, "MAX_PROBLEMS", 4)
    layer, launchers = seer.torch.optimize(nn.Conv1d(8, 8, 3), dynamic=True), weakref.WeakSet()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # Nothing is provisional.
    with torch.no_grad():
        for size in range(1000, 1030):
            for _ in range(3):
                layer(torch.randn(2, 8, size))
            launchers.update(route.launchers()[0] for route in layer._seer.routes.values())
    gc.collect()
    assert 0 < len(launchers) <= 8


@pytest.mark.parametrize("part", [lambda w: w[:32], lambda w: w.chunk(2)[0]])
def test_a_weight_may_be_a_view_that_is_changed_without_gradients(part):
    class Sliced(nn.Conv2d):
        def forward(self, x):
            return nn.functional.conv2d(x, part(self.weight).clamp_(-0.02, 0.02))

    plain, optimized, x = gaining_layers(Sliced)
    with torch.no_grad():
        for _ in range(4):
            assert_close([optimized(x)], [plain(x)])
    assert seer_engines(optimized)


def test_the_kernels_go_with_the_last_model():
    first, second = (seer.torch.optimize(nn.Conv1d(2, 2, 1)) for _ in range(2))
    seer.torch.restore(first)
    assert is_registered()
    seer.torch.restore(second)
    assert not is_registered()


@pytest.mark.parametrize("kernels", ["python"])
def test_without_the_extension_seer_steps_aside_unless_it_gains(fake, monkeypatch):
    monkeypatch.setattr(registration_module, "IDLE_CALLS", 100)
    (model, x), large = small_layers(), torch.randn(16, 64, 28, 28)
    gaining = nn.Conv2d(64, 64, 3, padding=1)
    seer.torch.optimize(nn.ModuleList([model, gaining]))
    with torch.no_grad():
        for i in range(120):
            model(x)
            if i % 10 == 9:
                gaining(large)
        assert is_registered() and "costs more host time" in str(seer.torch.summary(model))
        for _ in range(120):
            model(x)
    assert not is_registered() and "stepped aside" in str(seer.torch.summary(model))
    seer.torch.optimize(model)
    assert is_registered()


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(history, "UNEXAMINED_REPEATS", 3)
    monkeypatch.setattr("seer.torch.kernels.UNEXAMINED_REPEATS", 3)
    for name, value in {"why_no_extension": "", "_extension": None, "_build": None}.items():
        monkeypatch.setattr(registration, name, value)
    yield
    registration.unregister()


def run_until(condition):
    plain, optimized = plain_and_optimized(nn.Conv2d(8, 8, 3), dynamic=True, measure=1)
    x, deadline = torch.randn(4, 8, 20, 20), time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        assert_close(step(optimized, x), step(plain, x))
    assert_close(step(optimized, x), step(plain, x))
    assert condition() and seer_engines(optimized)
    return str(seer.torch.summary(optimized))


@pytest.mark.parametrize("kernels", ["python"])
def test_the_extension_takes_over_once_it_is_built(unbuilt, monkeypatch, tmp_path, extension_path):
    script = tmp_path / "compiler"
    script.write_text(f'for last; do :; done; sleep 0.3; cp "{extension_path}" "$last"')
    monkeypatch.setenv("CXX", f"sh {script}")
    assert "Without" not in run_until(lambda: registration._uses_extension)


@pytest.mark.parametrize("kernels", ["python"])
@pytest.mark.parametrize(
    ("compiler", "words"), [("nothing++", "no C++ compiler"), ("false", "its build failed: see")]
)
def test_without_a_working_compiler_the_summary_says_so(unbuilt, monkeypatch, compiler, words):
    monkeypatch.setenv("CXX", compiler)
    assert words in run_until(lambda: registration.why_no_extension)


@pytest.mark.parametrize("kernels", ["python"])
def test_two_processes_start_one_compiler(unbuilt, monkeypatch, tmp_path):
    (script := tmp_path / "compiler").write_text(f"echo >> {tmp_path}/starts; sleep 0.5; false")
    monkeypatch.setenv("CXX", f"sh {script}")
    first, second = extension.Build(), extension.Build()
    assert not second.has_ended()
    while not (first.has_ended() and second.has_ended()):
        time.sleep(0.05)
    assert (tmp_path / "starts").read_text() == "\n"


@pytest.mark.parametrize("is_built", [False, True])
def test_a_process_starts_and_ends_without_a_word(extension_path, tmp_path, is_built):
    code = (
        "import torch, seer.torch; seer.torch.enable(); "
        f"assert seer.torch.registration.registration._uses_extension == {is_built}"
    )
    cache = extension_path.parent.parent if is_built else tmp_path
    command = ["env", f"XDG_CACHE_HOME={cache}", sys.executable, "-c", code]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_compiled_plan_enters_python_only_to_outlive_a_users_capture(fake, monkeypatch):
    monkeypatch.setattr(launcher, "_never_freed", kept := set())
    fake.order["compiled"] = range(1, 100)
    _, optimized, x = gaining_layers(measure=0, workspace="1GB")
    with torch.no_grad():
        for _ in range(5):
            optimized(x)
        assert python_calls(optimized, x) == [] and not kept
        fake.capturing = True
        assert "enqueue" in python_calls(optimized, x)
    assert [plan.compiled for plan in kept] == [True]


def test_a_replayed_call_stays_out_of_python_unless_the_user_captures(fake, monkeypatch):
    monkeypatch.setattr(launcher, "REPLAY_THRESHOLD_US", -1)
    monkeypatch.setattr(launcher, "_CALLS_BEFORE_CAPTURE", 1)
    plain, optimized, x = gaining_layers(measure=0)
    with torch.no_grad():
        # The CPU's allocator needs some calls before it hands out an address again.
        calls = [python_calls(optimized, x) for _ in range(60)]
        (route,) = optimized._seer.routes.values()
        run = route.launchers()[0]
        assert run.replays > calls.count([]) > 0 and not run.description.plan
        for _ in range(5):
            assert_close([optimized(x.normal_())], [plain(x)])
        fake.capturing, before = True, run.replays
        assert all("enqueue" in python_calls(optimized, x) for _ in range(5))
        assert run.replays == before
