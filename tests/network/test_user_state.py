"""A trace reads the user's optimizer, and leaves all that the user owns as it was."""

import copy
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from seer import InputError, network

torch = pytest.importorskip("torch")

from torch import nn, save  # noqa: E402

WEIGHT_BYTES = 4 * 64 * 64


def layers():
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))


def predict(module, **options):
    return network.predict(module, (8, 64), "H100", train=True, **options)


def test_a_loss_keeps_its_own_weights_and_gradients():
    head, scale = nn.Linear(64, 5), torch.ones((), requires_grad=True)
    head.bias.grad = gradient = torch.ones(5)
    report = predict(layers(), optimizer="adam", loss=lambda out: (head(out) * scale).sum())
    assert report.memory.optimizer == 8 * WEIGHT_BYTES
    assert head.weight.grad is None and scale.grad is None
    assert head.bias.grad is gradient and gradient.tolist() == [1] * 5


def test_what_a_loss_builds_at_its_first_call_stays_as_it_was_built():
    built = []

    def loss(out):
        built.append(nn.LayerNorm(64).eval().requires_grad_(False))
        return built[0](out).sum()

    predict(layers(), loss=loss)
    assert built[0].weight.tolist() == [1] * 64
    assert not built[0].training and not built[0].weight.requires_grad


def test_saving_does_nothing_in_the_tracing_thread(tmp_path):
    (path := tmp_path / "checkpoint.pt").write_text("kept")

    def step(model, x):
        model(x).sum().backward()
        torch.save(model.state_dict(), path)
        save(model.state_dict(), path)
        with ThreadPoolExecutor() as pool:
            pool.submit(torch.save, 3, tmp_path / "other.pt").result()

    predict(layers(), step=step)
    assert path.read_text() == "kept" and torch.load(tmp_path / "other.pt") == 3
    torch.save(4, path)
    assert torch.load(path) == 4


def save_into(stream):
    with stream:
        torch.save(3, stream)
        stream.flush()
        os.fsync(stream.fileno())


def save_atomically(path):
    descriptor, name = tempfile.mkstemp(dir=path.parent)
    save_into(os.fdopen(descriptor, "wb"))
    os.replace(name, path)  # noqa: PTH105


@pytest.mark.parametrize(
    "change",
    [
        lambda path: save_into(open(path, "wb")),  # noqa: PTH123, SIM115
        lambda path: save_into(path.with_name("link").open("wb")),
        lambda path: save_into(path.with_name("new.pt").open("wb")),
        lambda path: save_into(os.fdopen(os.open(path, os.O_WRONLY | os.O_TRUNC), "wb")),
        lambda path: (path.write_text("1"), 1 / (path.read_text() == "1")),
        lambda path: (torch.save(3, new := path.with_name("new")), new.replace(path)),
        lambda path: path.rename(path.with_name("old.pt")),
        lambda path: path.unlink(),
        lambda path: shutil.rmtree(path.parent),
        save_atomically,
    ],
)
def test_a_step_loses_no_file(tmp_path, change):
    (path := tmp_path / "checkpoint.pt").write_text("kept")
    (link := tmp_path / "link").symlink_to(path)
    predict(layers(), step=lambda model, x: (change(path), model(x))[1])
    assert path.read_text() == "kept" and set(tmp_path.iterdir()) == {path, link}


def test_a_step_can_fill_a_cache_and_add_to_a_log(tmp_path):
    (log := tmp_path / "log").write_text("1")
    kept = []

    def step(model, x):
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder, log.open("a") as stream:
            (part := tmp_path / folder / "part").write_text("weights")
            part.rename(tmp_path / "cache")
            stream.write("2")
        kept.append(open)
        return model(x)

    predict(layers(), step=step)
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"log": "12", "cache": "weights"}
    kept[0](log, "w").close()
    assert not log.read_text()


@pytest.mark.parametrize(("to_none", "fails"), [(True, False), (False, False), (True, True)])
def test_a_step_function_leaves_the_real_state_alone(to_none, fails):
    module, teacher = layers(), nn.BatchNorm1d(64).requires_grad_(False)
    optimizer = torch.optim.AdamW(module.parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    module(torch.ones(2, 64)).sum().backward()
    optimizer.step()

    def state():
        gradients = [item.grad.tolist() for item in module.parameters()]
        buffers = [item.tolist() for item in teacher.buffers()]
        settings = optimizer.state_dict()["param_groups"], scheduler.state_dict()
        return copy.deepcopy((gradients, buffers, settings, teacher.training))

    def step(model, x):
        optimizer.param_groups[0]["weight_decay"] = 0.3
        optimizer.zero_grad(to_none)
        (model(x) - teacher(torch.rand(8, 64))).sum().backward()
        teacher.eval()
        optimizer.step()
        scheduler.step()
        assert not fails

    before = state()
    with pytest.raises(InputError) if fails else nullcontext():
        predict(module, step=step)
    assert state() == before


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("build", "states"),
    [
        (lambda m: torch.optim.AdamW(m.parameters()), 8),
        (lambda m: torch.optim.AdamW(m.parameters(), amsgrad=True), 12),
        (lambda m: torch.optim.Adam(m[3].parameters()), 2),
        (
            lambda m: torch.optim.SGD(
                [{"params": m[:3].parameters(), "momentum": 0.9}, {"params": m[3].parameters()}]
            ),
            3,
        ),
    ],
)
def test_an_optimizer_has_the_state_of_its_groups(build, states, inside):
    module = layers()
    optimizer = build(module)

    def step(model, x):
        model(x).sum().backward()
        (build(model) if inside else optimizer).step()

    memory = predict(module, step=step, accumulate=4).memory
    assert (memory.gradients, memory.optimizer) == (4 * WEIGHT_BYTES, states * WEIGHT_BYTES)


def test_several_optimizers_are_refused():
    def step(model, x):
        model(x).sum().backward()
        for layer in model:
            torch.optim.SGD(layer.parameters()).step()

    with pytest.raises(InputError, match="several optimizers"):
        predict(layers(), step=step)
