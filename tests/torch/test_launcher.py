"""Tests of replaying calls with much launch overhead as CUDA graphs, on the fake driver."""

import gc
import threading
import time
import weakref

import pytest
import torch

from seer import Conv, SeerError
from seer.plans import Planner
from seer.torch import cuda, launcher
from seer.torch.launcher import Launcher
from tests.fakes.pytorch import STREAM


@pytest.fixture
def plan(fake, monkeypatch):
    monkeypatch.setattr(launcher, "_WARMUP_CALLS", 6)
    monkeypatch.setattr(launcher, "_WINDOW_CALLS", 4)
    fake.order.update(host_us={"eng0": 500})
    return Planner().plan(Conv(n=1, c=4, w=8, k=4, s=1, transposed=True), "eng0")


def operands():
    return torch.randn(1, 4, 8), torch.randn(4, 4, 1), torch.empty(1, 4, 8)


def check(run, x, w, y):
    run(x.normal_(), w, y)
    assert torch.allclose(y, torch.conv_transpose1d(x, w), atol=1e-5)


def test_a_heavy_call_is_replayed_for_each_set_of_addresses(fake, plan):
    run, sets = Launcher(plan, 0, True, gain_us=100), [operands(), operands()]
    for _ in range(20):
        for tensors in sets:
            check(run, *tensors)
    assert run.replays == 36
    assert fake.state.executed == [("eng0", STREAM)] * 40


def test_a_capture_waits_while_another_thread_synchronizes(plan):
    def synchronize():
        has_begun.set()
        lock.acquire()

    run, tensors = Launcher(plan, 0, True, gain_us=100), operands()
    has_begun, lock = threading.Event(), threading.Lock()
    with lock:
        (thread := threading.Thread(target=synchronize)).start()
        has_begun.wait()
        time.sleep(0.05)
        for _ in range(4):
            check(run, *tensors)
        assert run.replays == 0
        gc.disable()
        try:
            result = weakref.ref(y := tensors[2].view_as(tensors[2]))
            check(run, *tensors[:2], y)
            del y
            assert result() is None
        finally:
            gc.enable()
    thread.join()
    check(run, *tensors)
    assert run.replays == 1


@pytest.mark.parametrize("cause", ["light", "switched off", "capturing"])
def test_other_calls_are_not_replayed(fake, plan, cause):
    fake.order.update(host_us={"eng0": 20 if cause == "light" else 500})
    fake.capturing = cause == "capturing"
    run, tensors = Launcher(plan, 0, cause != "switched off", gain_us=1), operands()
    for _ in range(20):
        check(run, *tensors)
    assert run.replays == 0


@pytest.mark.parametrize(("cause", "words"), [("drift", "keep changing"), ("capture", "901")])
def test_without_replays_it_goes_on_only_if_the_gain_pays_for_the_host(fake, plan, cause, words):
    fake.order["broken_capture"] = cause == "capture"
    sets = [operands() for _ in range(20)] if cause == "drift" else [operands()] * 20
    worthwhile, wasteful = (Launcher(plan, 0, True, gain_us) for gain_us in (600, 400))
    for tensors in sets:
        check(worthwhile, *tensors)
    with pytest.raises(SeerError, match=f"costs the host too much.*{words}"):
        for tensors in sets:
            check(wasteful, *tensors)


def test_the_extensions_replays_outweigh_some_new_addresses(plan):
    run, sets = Launcher(plan, 0, True, gain_us=1), [operands() for _ in range(20)]
    for tensors in sets:
        run.description.replayed_calls += 3
        check(run, *tensors)
    assert run.replays == 60


def test_the_extension_has_exactly_the_graphs_that_exist(plan, monkeypatch):
    import fake_driver

    monkeypatch.setattr(launcher, "_MAX_GRAPHS", 2)
    run, sets = Launcher(plan, 0, True), [operands() for _ in range(23)]
    for tensors in sets[:3]:
        for _ in range(24):
            check(run, *tensors)
    table = run.description.replays[: run.description.replay_count]
    assert [item.addresses[:3] for item in table] == [
        [tensor.data_ptr() for tensor in tensors] for tensors in sets[1:3]
    ]
    assert all(item.graph in fake_driver.graphs for item in table)
    for tensors in sets[3:]:
        check(run, *tensors)
    assert run.description.replay_count == 0


def test_graphs_are_bounded_and_freed(fake, plan, monkeypatch):
    import fake_driver

    monkeypatch.setattr(launcher, "_MAX_GRAPHS", 2)
    before, run = len(fake_driver.graphs), Launcher(plan, 0, True)
    for tensors in [operands() for _ in range(3)]:
        for _ in range(24):
            check(run, *tensors)
    assert len(fake_driver.graphs) <= before + 2
    assert run.replays > 48
    del run
    assert len(fake_driver.graphs) <= before


def test_nothing_is_freed_during_a_users_capture(fake, plan):
    import fake_driver

    run, tensors = Launcher(plan, 0, True), operands()
    for _ in range(4):
        check(run, *tensors)
    before, fake.capturing = len(fake_driver.graphs), True
    del run
    assert len(fake_driver.graphs) == before
    launcher._never_freed.clear()
    assert len(fake_driver.graphs) < before


def test_a_workspace_at_another_address_is_another_call(fake, monkeypatch):
    fake.order.update(host_us={"eng1": 500})
    plan = Planner().plan(Conv(n=1, c=4, w=8, k=4, s=1, transposed=True), "eng1")
    spaces = list(torch.empty(8, 1024))
    monkeypatch.setattr(cuda, "empty", lambda *_: spaces.pop())
    run, tensors = Launcher(plan, 0, True), operands()
    for _ in range(8):
        check(run, *tensors)
    assert run.replays == 0
