"""What must hold while regions run channels-last. These tests run on the fake and on a real GPU.

`clock` makes channels-last win wherever it is allowed, so that these networks can be tiny.
"""

import copy
import dataclasses
import functools
import gc
import random
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import seer.torch
from seer.torch.layouts import norms
from seer.torch.layouts.graph import TensorSpec
from seer.torch.layouts.recording import Recording
from tests.torch.behaviour import saved_and_loaded
from tests.torch.checks import assert_close, plain_and_optimized
from tests.torch.layout_fakes import clock, norm_kernels  # noqa: F401

STEPS = 4
"""A call is recorded in the second step, and replayed from the third."""
SETTINGS = types.SimpleNamespace(gain=1.0)


@pytest.fixture(autouse=True)
def exact_convolutions(clock, isolated_settings):  # noqa: F811
    """It comes after `isolated_settings`, which would otherwise keep this for later tests."""
    torch.backends.cudnn.conv.fp32_precision = "ieee"


def conv(rank=2, channels=8, size=3, **options):
    return getattr(nn, f"Conv{rank}d")(channels, channels, size, padding=size // 2, **options)


class Pair(nn.Module):
    def __init__(self, rank=2):
        super().__init__()
        self.first, self.second = conv(rank, bias=False), conv(rank, size=1)
        self.norm = getattr(nn, f"BatchNorm{rank}d")(8)

    def forward(self, x):
        y = self.second(functional.relu(self.norm(self.first(x)), inplace=True))
        y += x
        return y


class Between(nn.Module):
    """Runs a function of itself and an activation between two parts that can be regions."""

    def __init__(self, function, rank=2):
        super().__init__()
        self.before, self.after, self.function = Pair(rank), Pair(rank), function
        self.scale = nn.Parameter(torch.rand(1, 8, *[1] * rank) + 0.5)
        self.seen, self.calls, self.gain = [], 0, 1.0

    def forward(self, x):
        return self.after(self.function(self, self.before(x)))


def case(device, model, size=(2, 8, 6, 5), **settings):
    return *plain_and_optimized(model.to(device), **settings), torch.randn(size, device=device)


def step(model, x, seed=0):
    """Return the output, the gradients, the buffers and the next random number."""
    torch.manual_seed(seed), random.seed(seed)
    x = x.detach().requires_grad_()
    y = model(x)
    inputs = [x, *(item for item in model.parameters() if item.requires_grad)]
    grad = torch.arange(y.numel(), device=y.device).sin().view(y.shape).to(y.dtype)
    gradients = torch.autograd.grad(y, inputs, grad, allow_unused=True) if y.requires_grad else ()
    if gradients:  # That of the input may be contiguous where PyTorch's is not.
        gradients = gradients[0].contiguous(), *gradients[1:]
    rest = [item.clone() for item in model.buffers()]
    return [
        y,
        *(item for item in gradients if item is not None),
        *rest,
        torch.rand(1, device=x.device),
    ]


def assert_same(results, expected, tolerance=2e-4):
    assert [(t.shape, t.stride(), t.dtype) for t in results] == [
        (t.shape, t.stride(), t.dtype) for t in expected
    ]
    floor = 0.01 * max(float(item.detach().float().norm()) for item in expected)
    for result, reference in zip(results, expected, strict=True):
        result, reference = result.detach().float(), reference.detach().float()
        assert (result - reference).norm() <= tolerance * max(reference.norm(), floor)


def run_both(plain, optimized, x, steps=STEPS, tolerance=2e-4):
    for seed in range(steps):
        assert_same(step(optimized, x, seed), step(plain, x, seed), tolerance)


def moved(model):
    rows = seer.torch.summary(model).regions
    return {row.layer: row.channels_last for row in rows if row.channels_last}


def region_reasons(model):
    return " | ".join(row.reason for row in seer.torch.summary(model).regions)


# Operators within one region.


def snake(self, x):
    shape = x.shape
    x = x.reshape(shape[0], shape[1], -1)
    scale = self.scale.view(1, 8, 1)
    return (x + scale.reciprocal() * torch.sin(scale * x).pow(2)).reshape(shape)


def over_last_axis(self, x):
    return functional.layer_norm(x.transpose(1, -1), (8,)).transpose(1, -1).contiguous()


def write_through_flatten(self, x):
    x.flatten(1)[:, :3] = 7
    return x


def write_after_a_view(self, x):
    half = x[:, :4]
    x.mul_(2)
    return torch.cat([half, x[:, 4:]], 1)


def write_into_a_slice(self, x):
    other = x + self.before.second(x + 1)
    x[:, 2:5].add_(1)
    return other + self.before.second(x)


def write_into_a_copy(self, x):
    copied = x.transpose(2, -1).contiguous()
    copied.zero_()
    return x + copied.transpose(2, -1)


def drop_path(self, x):
    return x * x.new_empty((x.shape[0], *[1] * (x.ndim - 1))).bernoulli_(0.7)


REPLAYED = {
    "view": lambda self, x: x.view(2, -1).view(x.shape),
    "as_strided": lambda self, x: x + x.as_strided((x.shape[-1],), (3,), 1),
    "as_strided of a slice": lambda self, x: x + x[:, 3:].as_strided((x.shape[-1],), (2,)),
    "randn_like": lambda self, x: x + torch.randn_like(x),
    "dropout": lambda self, x: functional.dropout(x, 0.5),
    "dropout in place": lambda self, x: functional.dropout(x, 0.5, inplace=True),
    "drop path": drop_path,
    "strides": lambda self, x: x * x.stride(1) + x.is_contiguous(),
    "write through flatten": write_through_flatten,
    "write after a view": write_after_a_view,
    "write into a slice": write_into_a_slice,
    "write into a copy": write_into_a_copy,
    "snake": snake,
    "layer norm": over_last_axis,
    "excitation": lambda self, x: x * x.mean(tuple(range(2, x.dim())), keepdim=True).sigmoid(),
    "mean": lambda self, x: x - x.mean((-1, 2)[: x.dim() - 2]).view(2, 8, *[1] * (x.dim() - 2)),
    "mean of channels": lambda self, x: x - x.mean(1, keepdim=True),
    "mean of moved axes": lambda self, x: x * x.transpose(1, 2).mean([2, -1][4 - x.dim() :]).sum(),
    "pad and crop": lambda self, x: functional.pad(x, (2, 0))[..., :-2] * self.scale,
    "reflect": lambda self, x: functional.pad(x, (1, 2, *[0, 0] * (x.dim() - 3)), "reflect"),
    "chunks": lambda self, x: torch.cat(x.chunk(2, 1)[::-1], dim=1),
    "longer": lambda self, x: torch.cat((x, x.tanh()), -1),
    "upsample": lambda self, x: functional.interpolate(x, scale_factor=2.0),
    "new modules": lambda self, x: nn.Sequential(self.before.first, nn.Tanh())[:2](x),
}


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("name", REPLAYED)
def test_operators_in_a_region_give_pytorchs_results(device, name, rank):
    plain, optimized, x = case(device, Between(REPLAYED[name], rank), (2, 8, 6, 5)[: rank + 2])
    run_both(plain, optimized, x)
    assert moved(optimized).get("", 0) >= 3


LAYERS = {
    "1d": (lambda: nn.Conv1d(8, 8, 5, 2, 3, 2, groups=2), 1),
    "1d same": (lambda: nn.Conv1d(8, 8, 3, padding="same"), 1),
    "1d transposed": (lambda: nn.ConvTranspose1d(8, 8, 4, 2, 1, 1, dilation=2), 1),
    "1d weight norm": (lambda: nn.utils.parametrizations.weight_norm(conv(1)), 1),
    "1d one channel": (lambda: nn.Sequential(nn.Conv1d(8, 1, 3), nn.Conv1d(1, 8, 3)), 1),
    "2d transposed": (lambda: nn.ConvTranspose2d(8, 8, 3, 2, 1, (1, 0)), 2),
    "2d depthwise": (lambda: conv(groups=8), 2),
    "2d pools": (lambda: nn.Sequential(nn.MaxPool2d(2), conv(), nn.AvgPool2d(2, 1, 1)), 2),
    "2d one position": (
        lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(size=1), nn.ConvTranspose2d(8, 8, 4)),
        2,
    ),
    "3d": (lambda: nn.Conv3d(8, 8, (1, 3, 3), (2, 1, 1)), 3),
    "3d batch norm": (lambda: Pair(3), 3),
    "3d one position": (
        lambda: nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.ConvTranspose3d(8, 8, 4)),
        3,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_in_a_region_give_pytorchs_results(device, name):
    make, rank = LAYERS[name]
    model = nn.Sequential(conv(rank), nn.Tanh(), make(), nn.Tanh(), conv(rank))
    plain, optimized, x = case(device, model, (2, 8, 8, 7, 6)[: rank + 2])
    run_both(plain, optimized, x)
    with torch.inference_mode():
        for _ in range(STEPS):
            assert_same([optimized(x)], [plain(x)])
    rows = seer.torch.summary(optimized).regions
    assert len(rows) == 2 and all(row.channels_last >= 3 for row in rows)


@pytest.mark.parametrize("rank", [1, 2])
def test_convolutions_run_channels_last_for_their_layers_and_convert_only_at_the_ends(device, rank):
    model = nn.Sequential(Pair(rank), Pair(rank))
    plain, optimized, x = case(device, model, (2, 8, 6, 5)[: rank + 2])
    with torch.autocast(device, torch.bfloat16):
        run_both(plain, optimized, x, tolerance=0.1)
    summary = seer.torch.summary(optimized)
    assert [(row.layer, row.channels_last, row.conversions) for row in summary.regions] == [
        ("", 4, 2)
    ]
    passes = {
        (row.layer, row.problem.pass_) for row in summary.rows if row.problem.layout == "nhwc"
    }
    assert len(passes) == 12 and {layer for layer, _ in passes} == {
        "0.first",
        "0.second",
        "1.first",
        "1.second",
    }
    assert "4 of 4" in repr(summary)


# What ends a region.


class Flattened(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view(-1).view(x.shape) * 2

    @staticmethod
    def backward(context, grad):
        return grad.view(-1).view(grad.shape) * 2


@torch.library.custom_op("seer_tests::relu", mutates_args=())
def custom_relu(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).view(x.shape).clone()


custom_relu.register_autograd(lambda context, grad: grad)


def count(self, x):
    self.calls += 1
    return x * self.calls


def keep(self, x):
    self.last = x
    return x


def append(self, x):
    self.seen.append(x.stride())
    return x


def count_in_a_default(self, x, counts=weakref.WeakKeyDictionary()):  # noqa: B006
    counts[self] = counts.get(self, 0) + 1
    return x * counts[self]


def hook_the_gradient(self, x):
    x.register_hook(lambda grad: self.seen.append(grad.stride()))
    return x


def without_gradient(self, x):
    with torch.no_grad():
        shift = x.mean()
    return x + shift


def recovering(self, x):
    try:
        return x.tanh()
    except torch.OutOfMemoryError:
        return torch.cat([part.tanh() for part in x.chunk(2)])


def printing(self, x):
    print("step")
    return x


NOT_REPLAYED = {
    "autograd function": lambda self, x: Flattened.apply(x),
    "custom operator": lambda self, x: custom_relu(x),
    "branch on a value": lambda self, x: x.view(-1).view(x.shape) if torch.rand(()) < 0.5 else -x,
    "item": lambda self, x: x * x.mean().item(),
    "size from values": lambda self, x: x * x[x > 0].shape[0] / 100,
    "python's random": lambda self, x: x * random.random(),
    "counter": count,
    "attribute": keep,
    "list": append,
    "default argument": count_in_a_default,
    "tensor hook": hook_the_gradient,
    "no_grad": without_gradient,
    "print": printing,
    "fallback for lack of memory": recovering,
    "dropout rate in a tensor": lambda self, x: x + functional.dropout(x, torch.zeros(())),
    "checkpoint": lambda self, x: checkpoint(torch.tanh, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", NOT_REPLAYED)
def test_code_that_is_not_proved_runs_itself_and_sees_pytorchs_strides(device, name, capsys):
    plain, optimized, x = case(device, Between(NOT_REPLAYED[name]))
    run_both(plain, optimized, x, steps=6)
    assert moved(optimized).keys() == {"before", "after"}
    assert "only its parts" in region_reasons(optimized)
    assert (optimized.seen, optimized.calls) == (plain.seen, plain.calls)
    assert capsys.readouterr().out.count("step") == 12 * (name == "print")
    if name == "attribute":
        assert_same([optimized.last], [plain.last])


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "global"])
def test_a_hook_that_comes_and_goes_sees_every_call_with_pytorchs_strides(device, kind):
    plain, optimized, x = case(device, nn.Sequential(Pair(), nn.Tanh(), Pair()))
    run_both(plain, optimized, x)
    seen = []

    def hook(module, tensors, *_):
        if module in (plain[1], optimized[1]):
            seen.append(tensors[0].stride())

    if kind == "global":
        handles = [nn.modules.module.register_module_forward_hook(hook)]
    else:
        handles = [getattr(model[1], f"register_{kind}_hook")(hook) for model in (plain, optimized)]
    try:
        run_both(plain, optimized, x)
    finally:
        for handle in handles:
            handle.remove()
    assert seen == [x.stride()] * 2 * STEPS
    assert moved(optimized).keys() == ({""} if kind == "global" else {"", "0", "2"})
    run_both(plain, optimized, x)


def test_a_region_grows_when_a_hook_is_removed(device):
    plain, optimized, x = case(device, nn.Sequential(Pair(), nn.Tanh(), Pair()))
    with optimized[1].register_forward_hook(lambda *_: None):
        run_both(plain, optimized, x)
    assert "a hook, in 1" in region_reasons(optimized)
    run_both(plain, optimized, x)
    assert moved(optimized)[""] == 4


def branching(self, x):
    if self.gain > 1 or not self.training:
        return x.view(2, -1).flip(1).view(x.shape)
    return x * SETTINGS.gain * getattr(self, "later", 1) + len(self.seen)


CHANGES = {
    "eval": lambda model, patch: model.eval(),
    "eval of one layer": lambda model, patch: model.before.norm.eval(),
    "attribute": lambda model, patch: setattr(model, "gain", 2.0),
    "new attribute": lambda model, patch: setattr(model, "later", 3),
    "list": lambda model, patch: model.seen.append(1),
    "global": lambda model, patch: patch.setattr(SETTINGS, "gain", 3.0),
    "layer's option": lambda model, patch: (
        setattr(model.after.first, "padding", "same")
        or setattr(model.after.first, "dilation", (2, 2))
    ),
    "momentum": lambda model, patch: setattr(model.after.norm, "momentum", 0.9),
    "layer": lambda model, patch: setattr(model.after, "norm", nn.Softsign()),
    "forward": lambda model, patch: setattr(model.after.norm, "forward", torch.sin),
    "class": lambda model, patch: patch.setattr(Pair, "forward", lambda self, x: self.first(x)),
    "function": lambda model, patch: patch.setattr(functional, "relu", functional.elu),
    "parameter": lambda model, patch: setattr(
        model.after.second, "bias", nn.Parameter(model.after.second.bias + 1)
    ),
    "no parameter": lambda model, patch: setattr(model.after.second, "bias", None),
    "data": lambda model, patch: model.after.first.weight.data.mul_(-1),
    "frozen": lambda model, patch: model.before.requires_grad_(False),
    "channels-last": lambda model, patch: model.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_call(device, name, monkeypatch):
    plain, optimized, x = case(device, Between(branching))
    run_both(plain, optimized, x, steps=3)
    assert moved(optimized) == {"": 4}
    for model in (plain, optimized):
        CHANGES[name](model, monkeypatch)
    run_both(plain, optimized, x, steps=3)


class Slots:
    __slots__ = ("gain",)


CONFIG, SLOTS, STAGES = types.ModuleType("config"), Slots(), {"a": torch.sin, "b": torch.exp}
CONFIG.gain_1 = Slots.gain_1 = 1.0


@functools.cache
def cached_gain():
    return CONFIG.gain_1


def in_turn(self, x):
    for function in STAGES.values():
        x = function(x)
    return x


def optional(owner):
    return lambda self, x: x * getattr(owner(self), "gain", 1.0)


def by_computed_name(owner):
    return lambda self, x: x * getattr(owner, f"gain_{x.dim() - 3}")


def setting(owner, name):
    return lambda model, patch: patch.setattr(owner(model), name, 3.0, raising=False)


HIDDEN_CHANGES = {
    "new in a module": (optional(lambda _: CONFIG), setting(lambda _: CONFIG, "gain")),
    "new in a function": (optional(lambda _: in_turn), setting(lambda _: in_turn, "gain")),
    "new in a tensor": (optional(lambda self: self.scale), setting(lambda m: m.scale, "gain")),
    "empty slot": (optional(lambda _: SLOTS), setting(lambda _: SLOTS, "gain")),
    "computed in a module": (by_computed_name(CONFIG), setting(lambda _: CONFIG, "gain_1")),
    "computed in a class": (by_computed_name(SLOTS), setting(lambda _: Slots, "gain_1")),
    "in a format": (
        lambda self, x: x * float("{.gain_1}".format(CONFIG)),  # noqa: UP032
        setting(lambda _: CONFIG, "gain_1"),
    ),
    "hidden built-in": (
        lambda self, x: x * abs(-2),
        lambda model, patch: patch.setitem(globals(), "abs", float),
    ),
    "cleared cache": (
        lambda self, x: x * cached_gain(),
        lambda model, patch: patch.setattr(CONFIG, "gain_1", 3.0) or cached_gain.cache_clear(),
    ),
    "order of a dict": (
        in_turn,
        lambda model, patch: STAGES.update({(key := next(iter(STAGES))): STAGES.pop(key)}),
    ),
    "method of tensors": (
        lambda self, x: x.sin(),
        lambda model, patch: patch.setattr(torch.Tensor, "sin", torch.Tensor.cos),
    ),
}


@pytest.mark.parametrize("name", HIDDEN_CHANGES)
def test_a_change_that_no_named_attribute_shows_takes_effect_too(device, name, monkeypatch):
    function, change = HIDDEN_CHANGES[name]
    plain, optimized, x = case(device, Between(function))
    plain.scale = optimized.scale
    run_both(plain, optimized, x, steps=3)
    assert moved(optimized) == {"": 4}
    change(optimized, monkeypatch)
    run_both(plain, optimized, x, steps=1)


GAIN = 1.0


def through_an_import(self, x):
    from tests.torch import regions

    return x * regions.GAIN


GLOBAL_READS = {
    "name": lambda self, x: x * GAIN,
    "inner function": lambda self, x: sum(x * GAIN for _ in range(2)),
    "import": through_an_import,
    "globals": lambda self, x: x * globals()["GAIN"],
    "globals of a function": lambda self, x: x * conv.__globals__["GAIN"],
}


@pytest.mark.parametrize("name", GLOBAL_READS)
def test_a_changed_global_takes_effect_however_it_is_read(device, name, monkeypatch):
    plain, optimized, x = case(device, Between(GLOBAL_READS[name]))
    run_both(plain, optimized, x, steps=3)
    assert ("" in moved(optimized)) != name.startswith("globals")
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    run_both(plain, optimized, x, steps=1)


def test_a_norm_follows_an_epsilon_in_a_tensor(device, norm_kernels):  # noqa: F811
    epsilon = torch.ones(())
    model = Between(lambda self, x: functional.group_norm(x, 2, eps=epsilon))
    plain, optimized, x = case(device, model)
    run_both(plain, optimized, x, steps=3)
    epsilon.fill_(9)
    run_both(plain, optimized, x, steps=1)
    assert moved(optimized) == {"": 4}


@dataclasses.dataclass
class Output:
    features: torch.Tensor
    others: dict


class Aliasing(Pair):
    def forward(self, x, cache, scale=1):
        x.mul_(scale)
        y = super().forward(x)
        cache[0] = self.first(y) if cache[0] is None else cache[0] + y
        return Output(y, {"views": [y[:, 1:], y.flatten(1)], "input": x, "same": y})


def test_results_and_arguments_keep_their_aliases_and_writes(device):
    plain, optimized, x = case(device, Aliasing())
    caches = [None], [None]
    for _ in range(STEPS + 1):
        results = []
        for model, cache in zip((plain, optimized), caches, strict=True):
            output = model(given := x.clone(), cache, scale=2)
            assert output.others["input"] is given and output.others["same"] is output.features
            output.features.add_(1)
            results.append([given, output.features, *output.others["views"], *cache])
            output.others["views"].clear()
        assert_same(*results)
    assert moved(optimized)[""] >= 1


# Training.


class WithFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = conv(), nn.Sequential(conv(), nn.Tanh(), conv())

    def forward(self, x):
        features = self.trunk(x)
        return self.head(features), features


def test_an_output_gets_the_gradient_of_the_outputs_that_follow_from_it(device, monkeypatch):
    monkeypatch.setattr("seer.prediction.layouts.MAX_MEMORY_SHARE", 100)
    plain, optimized, x = case(device, WithFeatures())
    for _ in range(STEPS):
        gradients = []
        for model in (optimized, plain):
            y, features = model(x)
            features.retain_grad()
            (y.square().sum() + features.mean()).backward()
            gradients.append([features.grad, *torch.autograd.grad(*model(x), x)])
        assert_same(*gradients)
    (row,) = seer.torch.summary(optimized).regions
    assert (row.channels_last, row.conversions) == (3, 4)


class Shifted(nn.Module):
    """The sum takes the order of its first operand, which is transposed."""

    def __init__(self):
        super().__init__()
        self.shift, self.layers = nn.Parameter(torch.ones(2, 9, 8)), Pair(1)

    def forward(self, x):
        return self.layers.first(self.layers.first(self.shift.mT + x).tanh())


@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_inputs_gradient_is_contiguous_where_pytorchs_is(device, clock, is_transposed):  # noqa: F811
    clock.us = {"add": (100, 9000)} | clock.us
    plain, optimized, x = case(device, Shifted(), (2, 8, 9))
    x = (x.mT.contiguous().mT if is_transposed else x).requires_grad_()
    for _ in range(STEPS):
        assert_same(
            *(torch.autograd.grad(model(x).square().sum(), x) for model in (optimized, plain))
        )
    assert moved(optimized) == ({} if is_transposed else {"": 2})


@pytest.mark.parametrize("rank", [1, 2])
def test_a_fused_optimizer_with_older_state_trains_the_same(device, rank):
    plain, optimized, x = case(device, Between(drop_path, rank), (2, 8, 6, 5)[: rank + 2])
    layouts = [(item.data_ptr(), item.stride()) for item in optimized.parameters()]
    losses = []
    for model in (plain, optimized):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=True)
        for _ in range(8):
            optimizer.zero_grad()
            losses.append(model(x).square().mean())
            losses[-1].backward()
            optimizer.step()
    assert_same(losses[8:], losses[:8], 1e-3)
    assert_same(list(optimized.state_dict().values()), list(plain.state_dict().values()), 1e-3)
    assert list(optimized.state_dict()) == list(plain.state_dict())
    assert layouts == [(item.data_ptr(), item.stride()) for item in optimized.parameters()]
    assert all(p.grad is None or p.grad.stride() == p.stride() for p in optimized.parameters())
    assert moved(optimized) == {"": 4}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    plain, optimized, x = case(device, Pair(1), (2, 8, 9))
    run_both(plain, optimized, x)
    for _ in range(STEPS):
        for model in (plain, optimized):
            model.zero_grad()
            given = x.detach().requires_grad_()
            checkpoint(model, given, use_reentrant=reentrant).square().sum().backward()
        assert_same(*([item.grad for item in model.parameters()] for model in (optimized, plain)))


def test_second_derivatives_and_transforms(device, norm_kernels):  # noqa: F811
    model = nn.Sequential(conv(), nn.GroupNorm(2, 8), nn.Tanh(), conv())
    plain, optimized, x = case(device, model)
    run_both(plain, optimized, x)
    assert seer.torch.summary(optimized).regions[0].conversions == 2

    def derivatives(model):
        y = model(given := x.detach().requires_grad_())
        both = torch.stack([y.detach(), y.detach().cos()])
        (batched,) = torch.autograd.grad(y, given, both, retain_graph=True, is_grads_batched=True)
        (grad,) = torch.autograd.grad(y.square().sum(), given, create_graph=True)
        second = torch.autograd.grad(grad.square().sum(), [given, model[0].weight, model[1].weight])
        return [batched, *second, torch.func.grad(lambda given: model(given).square().sum())(x)]

    assert_close(derivatives(optimized), derivatives(plain), 1e-3)


def test_under_determinism_every_call_repeats_the_first(device, clock):  # noqa: F811
    _, optimized, x = case(device, nn.Sequential(conv(), nn.Tanh(), conv()))
    torch.backends.cudnn.deterministic = True
    first, *others = (step(optimized, x) for _ in range(STEPS))
    assert all(all(map(torch.equal, first, other)) for other in others)
    assert not clock.timed


# The model as an object.


@pytest.mark.parametrize("copied", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_regions_and_weights_of_its_own(device, copied):
    plain, optimized, x = case(device, nn.Sequential(Pair(), Pair()))
    run_both(plain, optimized, x)
    duplicate = copied(optimized)
    with torch.no_grad():
        optimized[0].first.weight.zero_()
    run_both(plain, duplicate, x)
    assert moved(duplicate) == {"": 4}


def test_a_replica_or_a_shallow_copy_uses_its_own_layers(device):
    plain, optimized, x = case(device, Pair())
    run_both(plain, optimized, x)
    for other in (optimized._replicate_for_data_parallel(), copy.copy(optimized)):
        other._modules = {**other._modules, "second": nn.Identity()}
        expected = plain.norm(plain.first(x)).relu() + x
        assert_same([other(x.detach().requires_grad_()).detach()], [expected.detach()])


@pytest.mark.parametrize("follows_original", [False, True])
def test_a_replica_with_a_hook_uses_its_own_layers_when_compiled(device, follows_original):
    torch.compiler.reset()
    plain, optimized, x = case(device, Pair())
    optimized.register_forward_hook(lambda *_: None)
    other = optimized._replicate_for_data_parallel()
    other._modules = {**other._modules, "second": nn.Identity()}
    with torch.no_grad():
        if follows_original:
            whole = torch.compile(lambda module: module(x), backend="eager", fullgraph=True)
            assert_same([whole(optimized)], [plain(x)])
        call = torch.compile(lambda module: module(x), backend="eager")
        if follows_original:
            call(optimized)
        assert_same([call(other)], [plain.norm(plain.first(x)).relu() + x])


@pytest.mark.parametrize("where", [("call", "__exit__"), ("return", "__enter__")])
def test_an_interrupt_of_the_recording_leaves_no_mode_behind(device, monkeypatch, where):
    plain, optimized, x = case(device, Pair())
    step(optimized, x)
    note = Recording.__call__

    def interrupted(self, frame, event, argument):
        note(self, frame, event, argument)
        if frame.f_globals["__name__"] == "contextlib" and (event, frame.f_code.co_name) == where:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recording, "__call__", interrupted)
        step(optimized, x)
    gc.collect()
    assert not torch._C._len_torch_function_stack()
    plain, optimized, x = case(device, Pair())
    run_both(plain, optimized, x)
    assert moved(optimized) == {"": 2}


def test_restore_leaves_no_trace(device):
    plain, optimized, x = case(device, nn.Sequential(Pair(), Pair()))
    run_both(plain, optimized, x)
    assert [type(item) for item in optimized.modules()] == [type(item) for item in plain.modules()]
    seer.torch.restore(optimized)
    for module, reference in zip(optimized.modules(), plain.modules(), strict=True):
        assert vars(module).keys() == vars(reference).keys()


def test_a_model_and_its_replaced_tensors_are_freed_at_once(device):
    plain, optimized, x = case(device, nn.Sequential(Pair(), Pair()))
    gc.disable()
    try:
        run_both(plain, optimized, x)
        buffer, weight = map(
            weakref.ref, (optimized[0].norm.running_var, optimized[0].first.weight)
        )
        optimized.double()
        assert buffer() is None
        del optimized
        assert weight() is None
    finally:
        gc.enable()


def test_a_model_in_a_global_with_the_name_of_its_attribute_is_freed_at_once(device, monkeypatch):
    plain, optimized, x = case(device, Pair())
    monkeypatch.setitem(globals(), "first", optimized)
    gc.disable()
    try:
        run_both(plain, optimized, x)
        assert moved(optimized) == {"": 2}
        weight = weakref.ref(optimized.first.weight)
        globals()["first"] = optimized = None
        assert weight() is None
    finally:
        gc.enable()


def test_a_parametrized_layer_is_freed(device):
    """Each has a class of its own, which refers to it."""
    plain, optimized = (
        nn.Sequential(nn.utils.parametrizations.weight_norm(conv()), conv()).to(device)
        for _ in range(2)
    )
    seer.torch.optimize(optimized).load_state_dict(plain.state_dict())
    run_both(plain, optimized, torch.randn(2, 8, 6, 5, device=device))
    assert moved(optimized) == {"": 2}
    layer = weakref.ref(optimized[0])
    del optimized
    gc.collect()
    assert layer() is None


def test_the_class_of_a_result_is_freed(device):
    @dataclasses.dataclass
    class Result:
        features: torch.Tensor

    model = nn.Sequential(Pair(), nn.Identity())
    model[1].forward = Result
    _, optimized, x = case(device, model)
    for _ in range(STEPS):
        optimized(x)
    cls = weakref.ref(Result)
    del _, model, optimized, Result
    gc.collect()
    assert cls() is None


def test_a_replaced_layer_is_freed_by_the_next_call(device):
    plain, optimized, x = case(device, nn.Sequential(Pair(), Pair()))
    for size in (x, x[:1]):
        run_both(plain, optimized, size)
    weight = weakref.ref(optimized[1].first.weight)
    optimized[1] = nn.Tanh()
    step(optimized, x)
    assert weight() is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", ["script", "trace", "fx", "export"])
def test_tracers_see_the_models_own_code(device, convert):
    if convert in ("script", "trace") and not hasattr(torch.jit, convert):
        pytest.skip("this PyTorch has no TorchScript")
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # `export` fails on any other.
    plain, optimized, x = case(device, nn.Sequential(Pair(1), Pair(1)).eval(), (2, 8, 9))
    for _ in range(STEPS):
        optimized(x)
    converted = {
        "script": lambda model: torch.jit.script(model),
        "trace": lambda model: torch.jit.trace(model, x),
        "fx": torch.fx.symbolic_trace,
        "export": lambda model: torch.export.export(model, (x,), strict=True).module(),
    }[convert](optimized)
    text = str(converted.inlined_graph) if convert in ("script", "trace") else converted.code
    assert "unsqueeze" not in text and moved(optimized) == {"": 4}
    assert_same([converted(x)], [plain(x)], 5e-3)


def test_verify_compares_with_the_models_own_code(device):
    _, optimized, x = case(device, nn.Sequential(Pair(1), Pair(1)), (2, 8, 9))
    result = seer.torch.verify(optimized, x)
    assert result.changed_layers[0] == "" and result.output_difference < 1e-4


# seer's own group norm.


@pytest.mark.parametrize(
    ("size", "groups", "types", "affine"),
    [
        ((2, 8, 5, 3), 2, "float32 float32 float32", True),
        ((1, 12, 7, 11, 13), 4, "float32 float32 float32", False),
        ((2, 1284, 11), 1284, "float32 float32 float32", True),
        ((3, 7, 601), 1, "float16 float16 float16", True),
        ((2, 40, 25, 19), 4, "bfloat16 float32 float32", True),
        ((2, 16, 9, 9), 8, "bfloat16 bfloat16 bfloat16", True),
    ],
)
def test_group_norm_is_as_exact_as_its_types(device, norm_kernels, size, groups, types, affine):  # noqa: F811
    of_x, of_y, of_weight = (getattr(torch, name) for name in types.split())
    x = (torch.randn(size, device=device) + (300 if of_x == torch.float32 else 3)).to(of_x)
    parameters = [torch.randn(size[1], device=device, dtype=of_weight) for _ in range(2 * affine)]
    grad = torch.randn(size, device=device, dtype=of_y)
    norm = norms.GroupNorm(TensorSpec.of(x), of_y, of_weight, groups, 1e-3)
    norm.load()
    inputs = [item.requires_grad_() for item in (x, *parameters)]
    y = norm(*inputs, *[None] * (3 - len(inputs)))
    exact = functional.group_norm(
        x.double(), groups, *(item.double() for item in parameters), eps=1e-3
    )
    results = [y, *torch.autograd.grad(y, inputs, grad)]
    expected = [exact.to(of_y), *torch.autograd.grad(exact, inputs, grad.double())]
    assert y.stride(1) == 1
    assert_close(results, expected, {torch.float32: 3e-4, torch.float16: 5e-4}.get(of_x, 3e-3))


@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(2, 8), lambda: nn.InstanceNorm1d(8)])
def test_norms_stay_in_the_region_and_a_nan_in_its_sample(device, norm_kernels, norm):  # noqa: F811
    plain, optimized, x = case(device, nn.Sequential(conv(1), norm(), conv(1)), (2, 8, 9))
    run_both(plain, optimized, x)
    assert seer.torch.summary(optimized).regions[0].conversions == 2
    x[0, 0, 0] = torch.nan
    assert torch.equal(step(optimized, x)[0].isnan(), step(plain, x)[0].isnan())


@pytest.fixture
def norm_calls(norm_kernels, monkeypatch):  # noqa: F811
    """It lists the calls of seer's own norm."""
    calls, forward = [], norms.GroupNorm.forward
    monkeypatch.setattr(
        norms.GroupNorm, "forward", lambda *args: calls.append(None) or forward(*args)
    )
    return calls


def with_one_norm_twice():
    norm = nn.GroupNorm(2, 8)
    return nn.Sequential(conv(), norm, nn.Tanh(), conv(), norm, nn.Tanh(), conv())


@pytest.mark.parametrize("option", ["create_graph", "is_grads_batched"])
def test_a_norm_that_is_applied_twice_counts_each_gradient_once(device, norm_calls, option):
    plain, optimized, x = case(device, with_one_norm_twice())
    run_both(plain, optimized, x)
    norm_calls.clear()
    grad = torch.randn((3,) * (option == "is_grads_batched") + x.shape, device=device)

    def gradients(model):
        hooked = []
        model[1].weight.register_hook(hooked.append)
        y = model(given := x.detach().requires_grad_())
        results = torch.autograd.grad(y, [given, *model[1].parameters()], grad, **{option: True})
        assert len(hooked) == 1
        return results

    assert_close(gradients(optimized), gradients(plain), 1e-3)
    assert len(norm_calls) == 2


class WritingAfterNorm(nn.Module):
    """It writes into its norm's input, or else returns that for the caller to write into."""

    def __init__(self, where, is_transposed):
        super().__init__()
        self.first, self.norm, self.second = conv(1), nn.GroupNorm(2, 8), conv(1)
        self.where, self.is_transposed = where, is_transposed

    def forward(self, x):
        features = x if self.where == "argument" else self.first(x)
        y = self.second(self.norm(features.mT if self.is_transposed else features))
        if self.where != "inside":
            return y, features
        features += y
        y = self.second(features)
        return y, y * 2


def step_with_a_write(model, x):
    y, features = model(x.clone())
    features += y
    loss = features.float().square().sum()
    return [features, *torch.autograd.grad(loss, [model.norm.weight, model.second.weight])]


@pytest.mark.parametrize("where", ["inside", "result", "argument"])
def test_a_norms_input_may_be_written_where_pytorch_keeps_a_copy(device, norm_kernels, where):  # noqa: F811
    plain, optimized, x = case(device, WritingAfterNorm(where, is_transposed=True), (2, 8, 8))
    if plain.norm(x.mT).grad_fn._saved_input.data_ptr() == x.data_ptr():
        pytest.skip("this PyTorch's norm keeps its input itself, and so refuses the write")
    for _ in range(STEPS):
        assert_same(step_with_a_write(optimized, x), step_with_a_write(plain, x))
    assert moved(optimized)


def gradients_after_a_write(model, x, name):
    """Change a parameter between the passes. Return None if autograd refuses that."""
    y, parameter = model(x := x.detach().requires_grad_()), model.get_parameter(name)
    with torch.no_grad():
        parameter.neg_()
    try:
        return torch.autograd.grad(y.float().sin().sum(), [x, *model.parameters()])
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return None
    finally:
        with torch.no_grad():
            parameter.neg_()


@pytest.mark.parametrize("precision", ["float32", "autocast", "autocast of bfloat16"])
@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.GroupNorm(2, 8),
        lambda: nn.InstanceNorm2d(8, affine=True),
        lambda: nn.BatchNorm2d(8),
    ],
    ids=["group", "instance", "batch"],
)
def test_a_parameter_may_change_before_the_backward_pass_where_pytorch_allows_it(
    device, norm_calls, norm, precision
):
    dtype = torch.bfloat16 if precision.endswith("bfloat16") else torch.float32
    plain, optimized, x = case(device, nn.Sequential(conv(), norm(), conv()).to(dtype))
    x, allowed, tolerance = x.to(dtype), [], 2e-4 if precision == "float32" else 0.1
    with torch.autocast(device, torch.bfloat16, precision != "float32", cache_enabled=False):
        run_both(plain, optimized, x, tolerance=tolerance)
        norm_calls.clear()
        for name, _ in plain.named_parameters():
            if expected := gradients_after_a_write(plain, x, name):
                results = gradients_after_a_write(optimized, x, name)
                assert results, name
                assert_same(
                    [t.contiguous() for t in results], [t.contiguous() for t in expected], tolerance
                )
                allowed.append(name)
    assert "1.bias" in allowed
    assert len(norm_calls) == len(allowed) * (not isinstance(plain[1], nn.BatchNorm2d))


@pytest.mark.parametrize("trained", [["bias"], ["weight"], ["weight", "bias"]], ids="+".join)
def test_a_norms_own_gradients_can_be_differentiated(device, norm_kernels, trained):  # noqa: F811
    x = torch.randn(2, 6, 5, 8, device=device).movedim(-1, 1)
    given = {
        name: torch.randn(8, device=device, requires_grad=name in trained)
        for name in ("weight", "bias")
    }
    inputs = [given[name] for name in trained]
    norm = norms.GroupNorm(TensorSpec.of(x), x.dtype, x.dtype, 2, 1e-5)
    norm.load()

    def derivatives(y):
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(item.square().sum() for item in first), inputs)

    expected = derivatives(functional.group_norm(x.contiguous(), 2, **given))
    assert_close(derivatives(norm(x, **given)), expected, 1e-3)


# torch.compile.


def in_compiled_graph(self, x):
    x = write_after_a_view(self, functional.leaky_relu(x, 0.1, True) + 1)
    x = torch.cat(x.chunk(2, 1)[::-1], 1).contiguous().float()
    return Flattened.apply(self.before.second(x)).view(2, -1).view(x.shape) * self.scale


@pytest.fixture
def run_pass():
    """A backend that runs Inductor's passes over Dynamo's graph, and nothing else of Inductor's."""
    from torch._inductor.compile_fx import _recursive_pre_grad_passes

    torch.compiler.reset()

    def backend(graph, inputs):
        return torch._dynamo.lookup_backend("aot_eager")(
            _recursive_pre_grad_passes(graph, inputs), inputs
        )

    return backend


@pytest.mark.parametrize("rank", [1, 2])
def test_a_compiled_graph_runs_channels_last_with_pytorchs_results(device, run_pass, rank):
    plain, optimized, x = case(device, Between(in_compiled_graph, rank), (2, 8, 6, 5)[: rank + 2])
    compiled = torch.compile(optimized, backend=run_pass, fullgraph=True)
    run_both(plain, compiled, x, steps=2)
    summary = seer.torch.summary(optimized)
    assert [(row.layer, row.channels_last, row.is_compiled) for row in summary.regions] == [
        ("before.first", 4, True)
    ]
    layers = {row.layer for row in summary.rows if row.problem and row.problem.layout == "nhwc"}
    # Before PyTorch 2.10, this backend shows no difference between the layers of one size.
    assert "before.first" in layers and ("after.first" in layers or torch.__version__ < (2, 10))


def transposed_later(self, x):
    x = x.tanh()
    shift = x + 1
    y = self.before.second(x + shift)
    return y + shift.transpose_(2, 3).reshape(y.shape)


@pytest.mark.parametrize(
    "function", [transposed_later, lambda self, x: functional.glu(torch.cat([x, x], 1), 1)]
)
def test_a_compiled_graph_does_not_rely_on_what_the_compiler_has_wrong(device, run_pass, function):
    plain, optimized, x = case(device, Between(function))
    run_both(plain, torch.compile(optimized, backend=run_pass), x, steps=1)
    assert bool(moved(optimized)) == (function is not transposed_later)
