"""Which calls `optimize` and `enable` cover. These tests run on the fake and on a real GPU."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import seer.torch
from seer.torch import launcher, ownership
from tests.torch.behaviour import ALL_PASSES
from tests.torch.checks import assert_close, plain_and_optimized, reasons, seer_engines, step


def standardized_convolution(x, weight):
    return functional.conv2d(x, weight - weight.mean((1, 2, 3), keepdim=True), padding=1)


class Standardized(nn.Conv2d):
    def forward(self, x):
        return standardized_convolution(x, self.weight)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1), Standardized(8, 8, 3, bias=False)
        )
        self.head = nn.Parameter(torch.randn(8, 8, 3, 3) / 8)

    def forward(self, x):
        return self.decode(self.encoder(x))

    def decode(self, x):
        return standardized_convolution(x, self.head)


@pytest.fixture
def launches(monkeypatch):
    """The problems that seer has launched. Every launch is made to go through Python for this."""
    seen = []

    def enqueue(self, addresses, stream):
        seen.append(self.plan.problem.pass_)
        self.plan.run(*addresses, stream)

    monkeypatch.setattr(launcher.Launcher, "enqueue", enqueue)
    return seen


def autoencoders(device, **settings):
    plain, optimized = plain_and_optimized(Autoencoder().to(device), dynamic=True, **settings)
    return plain, optimized, torch.randn(4, 8, 20, 20, device=device)


def count(launches, function, *arguments):
    launches.clear()
    function(*arguments)
    return len(launches)


def passes_by_layer(model):
    passes = {}
    for row in seer.torch.summary(model).rows:
        if row.candidate != "pytorch":
            passes.setdefault(row.layer, set()).add(row.problem.pass_)
    return passes


@pytest.mark.parametrize("autocast", [False, True])
def test_every_call_is_taken_and_an_equal_model_is_untouched(device, launches, autocast):
    plain, optimized, x = autoencoders(device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        for _ in range(4):
            assert (count(launches, step, optimized, x), count(launches, step, plain, x)) == (9, 0)
        assert_close(step(optimized, x), step(plain, x))
    assert passes_by_layer(optimized) == dict.fromkeys(["", "encoder.0", "encoder.1"], ALL_PASSES)
    assert set(reasons(plain).split(" | ")) == {"it is not optimized"}


def test_other_methods_submodules_and_bare_weights_are_covered(device, launches):
    plain, optimized, x = autoencoders(device)
    for model, expected in [(optimized, 1), (plain, 0)] * 3:
        with torch.inference_mode():
            assert count(launches, model.decode, x) == expected
            assert count(launches, model.encoder[1], x) == expected
            assert count(launches, model.encoder[0].forward, x) == expected
            assert count(launches, functional.conv2d, x, model.head) == expected


def test_interleaved_forwards_each_get_their_own_backward(device, launches):
    plain, optimized, x = autoencoders(device)
    for _ in range(3):
        losses = [model(x).sum() for model in (plain, optimized, plain)]
        with torch.no_grad():
            optimized(x)
        assert [count(launches, loss.backward) for loss in losses] == [0, 5, 0]


def test_a_model_that_is_called_inside_an_optimized_one_is_untouched(device, launches):
    plain, optimized, x = autoencoders(device)
    optimized.encoder.register_forward_hook(lambda module, inputs, output: plain(output))
    assert [count(launches, step, optimized, x) for _ in range(3)] == [9] * 3


def test_threads_with_two_models_keep_them_apart(device, launches):
    plain, optimized, x = autoencoders(device)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda model: [step(model, x) for _ in range(6)], (plain, optimized)))
    assert len(launches) == 6 * 9


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_closure_is_covered(device, launches, reentrant):
    class Recomputing(Autoencoder):
        def forward(self, x):
            head = self.head
            return checkpoint(
                lambda h: standardized_convolution(h, head), x, use_reentrant=reentrant
            )

    plain, optimized = plain_and_optimized(Recomputing().to(device), dynamic=True)
    x = torch.randn(4, 8, 20, 20, device=device, requires_grad=True)
    for model, expected in [(optimized, {"dgrad", "wgrad"}), (plain, set())] * 2:
        count(launches, model(x).square().sum().backward)
        assert set(launches) - {"fwd"} == expected
    assert_close([optimized.head.grad], [plain.head.grad])


def test_offloaded_weights_keep_their_backward(device, launches):
    _, optimized, x = autoencoders(device)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert count(launches, step, optimized, x) == 9


def test_two_models_keep_their_own_options(device, launches, tmp_path):
    plain, dynamic, x = autoencoders(device)
    timed = seer.torch.optimize(copy.deepcopy(plain), measure=1, picks=tmp_path / "p.jsonl")
    for _ in range(3):
        for model in (dynamic, timed):
            assert_close(step(model, x), step(plain, x))
    for model, basis in ((dynamic, "dynamic"), (timed, "measured")):
        assert {row.basis for row in seer.torch.summary(model).rows} == {basis}


def test_a_model_that_starts_late_is_noticed_at_once(device, launches):
    plain, optimized, x = autoencoders(device)
    for _ in range(20):
        step(plain, x)
    assert count(launches, step, optimized, x) == 9


def test_an_interrupt_leaves_no_scope_open(device, launches):
    plain, optimized, x = autoencoders(device)

    def interrupt(*_):
        raise KeyboardInterrupt

    with (
        optimized.encoder[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        optimized(x)
    assert (count(launches, step, plain, x), count(launches, step, optimized, x)) == (0, 9)


def test_finding_the_caller_keeps_no_tensor_alive(device):
    class Overwriting(Autoencoder):
        def forward(self, x):
            x = x + 1
            first = weakref.ref(x)
            x = functional.conv2d(x, self.head)
            return first() is None

    model = seer.torch.optimize(Overwriting().to(device), dynamic=True)
    with torch.no_grad():
        assert model(torch.randn(4, 8, 20, 20, device=device))
    assert seer_engines(model)


def test_restore_and_deletion_end_the_scope(device, launches):
    plain, optimized, x = autoencoders(device)
    other = copy.deepcopy(optimized)
    for _ in range(3):
        step(optimized, x)
    assert count(launches, step, seer.torch.restore(optimized), x) == 0
    assert count(launches, step, other, x) == 9
    del other
    gc.collect()
    assert count(launches, step, plain, x) == 0


def test_enable_covers_the_process_until_disable(device, launches):
    plain, own, x = autoencoders(device, picks=False)
    expected, weight = step(plain, x), plain.head.detach().clone().requires_grad_()
    seer.torch.enable(dynamic=True)
    try:
        assert [count(launches, step, plain, x) for _ in range(3)] == [9] * 3
        assert_close(step(plain, x), expected)
        assert count(launches, lambda: functional.conv2d(x, weight).sum().backward()) == 2
        assert set(passes_by_layer(plain)) == {"", "encoder.0", "encoder.1"}
        assert set(passes_by_layer(None)) >= {"Conv2d 0", "Standardized 1", "no module"}
        step(own, x)
        assert (seer.torch.summary(own).misses, seer.torch.summary(plain).misses) == (0, 5)
    finally:
        seer.torch.disable()
    assert (count(launches, step, plain, x), count(launches, step, own, x)) == (0, 9)
    assert not hasattr(plain, "_seer")


@pytest.mark.parametrize("how", ["module", "function", "symbolic"])
def test_compiled_code_that_two_models_share_keeps_them_apart(device, backend, launches, how):
    torch.compiler.reset()
    plain, optimized, x = autoencoders(device)
    function = torch.compile(lambda model, x: model(x), backend=backend, dynamic=how == "symbolic")

    def compiled_step(model, x):
        compiled = torch.compile(model, backend=backend) if how == "module" else None
        y = compiled(x.requires_grad_()) if how == "module" else function(model, x.requires_grad_())
        return [y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])]

    for size in (20, 20, 20, 17 if how == "symbolic" else 20):
        given = x[:, :, :size].detach().clone()
        assert count(launches, compiled_step, plain, given) == 0
        assert count(launches, compiled_step, optimized, given) == 9
    assert_close(compiled_step(optimized, given), compiled_step(plain, given))
    assert passes_by_layer(optimized) == dict.fromkeys(["", "encoder.0", "encoder.1"], ALL_PASSES)


def test_one_compiled_graph_with_two_models_keeps_them_apart(device, backend, launches):
    torch.compiler.reset()
    plain, optimized, x = autoencoders(device)
    both = torch.compile(nn.Sequential(plain, optimized), backend=backend, fullgraph=True)
    assert [count(launches, step, both, x) for _ in range(3)] == [9] * 3


def test_a_copy_with_new_parameters_is_covered_in_compiled_code(device, backend, launches):
    torch.compiler.reset()
    plain, optimized, x = autoencoders(device)
    duplicate = copy.deepcopy(optimized)
    step(duplicate, x)
    duplicate.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    compiled = torch.compile(lambda given: duplicate(given), backend=backend, fullgraph=True)
    assert count(launches, lambda: compiled(x).sum().backward()) == 8


@pytest.mark.parametrize("copied", [lambda layer: layer, copy.deepcopy])
def test_the_weights_of_a_removed_parametrization_are_freed(device, copied):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3, device=device))
    layer = copied(seer.torch.optimize(layer))
    old = weakref.ref(layer.parametrizations.weight.original1)
    assert ownership.tag_of_parameter(old()) is ownership.tag_of(layer)
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    gc.collect()
    assert old() is None
    assert ownership.tag_of_parameter(layer.weight) is ownership.tag_of(layer)


def test_a_parameter_that_was_once_unknown_is_found_in_a_model_that_is_optimized_later(device):
    layer, weight = nn.Conv1d(8, 8, 3, device=device), nn.Parameter(torch.ones(8, 8, 3))
    assert ownership.tag_of_parameter(weight) is None
    assert ownership.tag_of_parameter(seer.torch.optimize(layer).weight)
    layer.weight = weight
    assert ownership.tag_of_parameter(weight) is ownership.tag_of(layer)
