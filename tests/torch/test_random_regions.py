"""Random networks of views, writes and random operators, under random plans."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import seer.torch
from seer.prediction.layouts import Cost
from seer.torch.layouts import trials
from tests.torch.layout_fakes import clock, device, kernels  # noqa: F401
from tests.torch.regions import assert_same, case, conv, run_pass  # noqa: F401

EAGER_SEEDS, COMPILED_SEEDS = range(30), range(100, 104)


def set_half(net, a, b):
    a[:, :4] = b[:, 4:] * 2
    return a


def add_to_half(net, a, b):
    a[:, 2:6].add_(b[:, :4] + 1)
    return a


STEPS = [
    *[lambda net, a, b: net.wide(a)] * 4,
    *[lambda net, a, b: net.narrow(a)] * 2,
    lambda net, a, b: net.norm(a),
    lambda net, a, b: a + b,
    lambda net, a, b: a.add_(b * 0.5),
    lambda net, a, b: functional.leaky_relu(a, 0.5, inplace=True),
    lambda net, a, b: a * b.mean(tuple(range(2, b.dim())), keepdim=True).tanh(),
    lambda net, a, b: torch.cat([a[:, 4:], b[:, :4]], 1),
    lambda net, a, b: torch.cat([a, b], 1)[:, 3:11],
    lambda net, a, b: torch.cat([a, b], -1)[..., ::2],
    lambda net, a, b: a.contiguous(),
    lambda net, a, b: a.clone(),
    lambda net, a, b: a.float(),
    lambda net, a, b: a.detach(),
    lambda net, a, b: a.reshape(2, 8, -1).reshape(a.shape),
    lambda net, a, b: a.flatten(1).mul_(0.5).reshape(a.shape),
    lambda net, a, b: a.transpose(1, -1).sin().transpose(1, -1),
    lambda net, a, b: a.transpose(1, -1).contiguous().transpose(1, -1),
    lambda net, a, b: a + b.as_strided((a.shape[-1],), (2,)),
    lambda net, a, b: a + torch.rand_like(b),
    lambda net, a, b: functional.dropout(a, 0.3),
    lambda net, a, b: functional.dropout(a, 0.3, training=False),
    set_half,
    add_to_half,
]


class RandomNet(nn.Module):
    def __init__(self, rng, rank, length):
        super().__init__()
        self.wide, self.narrow = conv(rank), conv(rank, size=1)
        self.norm = getattr(nn, f"BatchNorm{rank}d")(8)
        self.steps = [
            (rng.choice(STEPS), rng.randint(max(0, i - 1), i + 1), rng.randint(0, i + 1))
            for i in range(length)
        ]
        self.kept = [rng.randint(0, length), length + 1]

    def forward(self, x):
        values = [x, self.wide(x)]
        for function, first, second in self.steps:
            values.append(function(self, values[first], values[second]))
        return [values[index] for index in self.kept]


def results_of(model, x, has_backward):
    """Return all that a caller can see, with a write into one output that may show in others."""
    torch.manual_seed(0)
    with torch.set_grad_enabled(has_backward):
        outputs = model(given := x.clone())
    loss = sum(item.sin().sum() for item in outputs)
    found = (
        torch.autograd.grad(loss, [*model.parameters()], allow_unused=True)
        if loss.requires_grad
        else ()
    )
    outputs[-1].detach().add_(1)
    return [given, *outputs, *(item for item in found if item is not None), *model.buffers()]


def check(seed, monkeypatch, wrapped, steps):
    rng = random.Random(seed)
    monkeypatch.setattr("seer.prediction.layouts.MAX_MEMORY_SHARE", 100)

    def measure(runs, made_up=trials.measure):
        return Cost(made_up(runs)[0].device_us * rng.uniform(0.7, 1.3) ** 3), True

    monkeypatch.setattr(trials, "measure", measure)
    rank = rng.choice([1, 2])
    size = (2, 8, *[rng.choice([1, 5, 8])] * (rank - 1), rng.choice([3, 8]))
    plain, optimized, x = case("cpu", RandomNet(rng, rank, 12), size)
    has_backward = rng.random() < 0.7
    reference, model = wrapped(plain), wrapped(optimized)
    try:
        results_of(reference, x, has_backward)
    except RuntimeError:  # It writes into a tensor that its backward needs.
        has_backward = False
    plain.load_state_dict(optimized.state_dict())
    for _ in range(steps):
        assert_same(*(results_of(item, x, has_backward) for item in (model, reference)), 1e-3)
    return optimized


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("seed", EAGER_SEEDS)
def test_a_replay_shows_the_caller_what_the_model_would(seed, monkeypatch):
    (row,) = seer.torch.summary(check(seed, monkeypatch, lambda model: model, 3)).regions
    assert "only its parts" not in row.reason


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("seed", COMPILED_SEEDS)
def test_a_rewritten_graph_shows_the_caller_what_the_model_would(seed, monkeypatch, run_pass):  # noqa: F811
    def compiled(model):  # Each backend has its own compiled code.
        return torch.compile(model, backend=lambda *arguments: run_pass(*arguments))

    rows = seer.torch.summary(check(seed, monkeypatch, compiled, 1)).regions
    assert [row.is_compiled for row in rows] == [True]
