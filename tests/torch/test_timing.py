"""Tests of when engines are timed by default, on a fake GPU whose cuDNN has no model."""

import json
import multiprocessing
import os
import signal
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import seer.torch
from seer.plans.pick_file import PickFile
from seer.torch import autotuner, dispatch, selector
from tests.torch.behaviour import ALL_PASSES, kernels  # noqa: F401
from tests.torch.checks import assert_close, plain_and_optimized, reasons, seer_engines, step


@pytest.fixture(autouse=True)
def timed(fake, monkeypatch):
    """The problems that were timed, each with whether a backward pass was running."""
    fake.order.update(cudnn=92400, spans_us={"others": 50})
    seen, tune = [], autotuner.tune

    def recording(builder, *arguments, **keywords):
        seen.append((builder.problem, torch._C._current_graph_task_id() != -1))
        return tune(builder, *arguments, **keywords)

    monkeypatch.setattr(autotuner, "tune", recording)
    return seen


def layers(**settings):
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3)))
    return *plain_and_optimized(model, **settings), torch.randn(4, 8, 20, 20)


def saved(fake):
    return [json.loads(line) for line in fake.picks.read_text().splitlines()]


def bases(model):
    return {row.basis for row in seer.torch.summary(model).rows}


@pytest.mark.parametrize("order", [{}, {"name": "NVIDIA L4", "major": 8, "minor": 9}])
@pytest.mark.parametrize("predictor", [None, False])
def test_all_passes_are_timed_in_the_second_forward_and_never_again(fake, timed, order, predictor):
    fake.order.update(order)
    plain, optimized, x = layers(predictor=predictor)
    with warnings.catch_warnings(action="error"):
        step(optimized, x)
        assert not timed and "timed if its size recurs" in reasons(optimized)
        state = torch.get_rng_state()
        for _ in range(3):
            assert_close(step(optimized, x), step(plain, x))
    assert torch.equal(torch.get_rng_state(), state)
    assert [(problem.pass_, in_backward) for problem, in_backward in timed] == [
        (name, False) for name in ("fwd", "dgrad", "wgrad")
    ]
    assert (set(seer_engines(optimized)), bases(optimized)) == (ALL_PASSES, {"measured"})
    assert {line["cudnn_version"] for line in saved(fake)} == {"9.24.0"}

    _, restarted, _ = layers()
    for _ in range(3):
        step(restarted, x)
    assert (len(timed), set(seer_engines(restarted)), bases(restarted)) == (
        3,
        ALL_PASSES,
        {"saved"},
    )


def test_the_exact_model_is_trusted_where_it_has_an_answer(fake, timed):
    fake.order["cudnn"] = 91900
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3, groups=32))
    outside = nn.Conv1d(2, 2, 3, dilation=100_000)
    seer.torch.optimize(nn.ModuleList([model, outside]))
    with torch.no_grad():
        for _ in range(3):
            model(torch.randn(8, 32, 28, 28)), outside(torch.randn(1, 2, 200_100))
    assert [(problem.c, problem.groups) for problem, _ in timed] == [(32, 32), (2, 1)]
    assert [bases(item) for item in (*model, outside)] == [{"predicted"}, *[{"measured"}] * 2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_sizes_that_do_not_recur_are_not_timed(timed, dynamic):
    _, optimized, x = layers(dynamic=dynamic)
    for size in range(10, 20):
        step(optimized, x[:, :, :size])
    assert not timed


def test_a_recomputed_forward_is_no_recurrence(timed):
    _, optimized, x = layers()
    for expected in (0, 3):
        checkpoint(optimized, x.requires_grad_(), use_reentrant=True).sum().backward()
        assert len(timed) == expected
    assert not any(in_backward for _, in_backward in timed)


@pytest.mark.parametrize("measure", [None, 2])
def test_compiled_code_is_timed_in_a_forward_too(timed, measure):
    torch.compiler.reset()
    plain, optimized, x = layers(measure=measure)
    compiled = torch.compile(optimized, backend="aot_eager")
    for _ in range(2):
        assert_close(step(compiled, x), step(plain, x))
    assert [in_backward for _, in_backward in timed] == [False] * 3
    assert set(seer_engines(optimized)) == ALL_PASSES


def test_training_that_follows_a_long_evaluation_is_timed(fake, timed):
    _, optimized, x = layers()
    fake.pytorch_us = 20
    with torch.no_grad():
        for _ in range(10):
            optimized(x)
    fake.pytorch_us = 1000
    for _ in range(3):
        step(optimized, x)
    assert set(seer_engines(optimized)) == {"dgrad", "wgrad"}


@pytest.mark.filterwarnings("ignore:seer")
def test_an_explicit_zero_times_nothing(timed):
    _, optimized, x = layers(measure=0)
    for _ in range(4):
        step(optimized, x)
    assert not timed and "9.24.0" in reasons(optimized)


def test_a_workspace_limit_is_timed_before_pytorch_can_break_it(timed):
    _, optimized, x = layers(workspace="1MiB")
    step(optimized, x)
    assert (len(timed), bases(optimized)) == (3, {"measured"})


def test_a_capture_puts_timing_off(fake, timed):
    _, optimized, x = layers()
    step(optimized, x)
    with pytest.warns(UserWarning, match="captured before"):
        for fake.capturing in (True, True, False):
            step(optimized, x)
            assert len(timed) == (0 if fake.capturing else 3)


def test_the_one_run_before_inductor_captures_a_graph_is_timed(timed, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(dispatch, "is_warming_up_a_graph", lambda: True)
    _, optimized, x = layers()
    step(torch.compile(optimized, backend="aot_eager"), x)
    assert [in_backward for _, in_backward in timed] == [False] * 3
    assert set(seer_engines(optimized)) == ALL_PASSES


def test_a_layer_that_runs_twice_in_a_step_soon_has_no_more_sizes_timed(timed):
    _, optimized, x = layers()
    with torch.no_grad():
        for size in range(5, 20):
            optimized(optimized(x[:, :, :size]))
        assert len(timed) == 4
        for _ in range(4):
            optimized(x)
    assert len(timed) == 5


def test_under_enable_a_compiled_graphs_layers_are_told_apart(timed, backend):
    torch.compiler.reset()
    plain, _, x = layers()
    seer.torch.enable()
    compiled = torch.compile(plain, backend=backend)
    for expected in (0, 3):
        with torch.autocast("cpu", torch.bfloat16):
            step(compiled, x)
        assert len(timed) == expected
    rows = seer.torch.summary(plain).rows
    assert [row.layer for row in rows if row.candidate != "pytorch"] == [*"000111222"]


@pytest.mark.filterwarnings("ignore:seer")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_under_determinism_every_step_launches_the_same(fake, cli, tmp_path, is_compiled):
    torch.compiler.reset()
    rows = "".join(f"4,8,20,20,8,3,3,1,{name}\n" for name in ("dgrad", "wgrad"))
    (table := tmp_path / "p.csv").write_text("n,c,h,w,k,r,s,pad,pass\n" + rows)
    assert cli("tune", "--problems", table, "--deterministic").returncode == 0
    _, optimized, x = layers(measure=0)
    model = torch.compile(optimized, backend="aot_eager") if is_compiled else optimized
    torch.backends.cudnn.deterministic = True
    with torch.no_grad():
        for _ in range(5):
            model(x)
    for flag in (True, False, True):
        torch.backends.cudnn.deterministic = flag
        for _ in range(4):
            fake.state.executed = []
            step(model, x)
            assert len(fake.state.executed) == 6 * flag


@pytest.mark.filterwarnings("ignore:seer")
@pytest.mark.parametrize("measure", [None, 3])
def test_under_determinism_nothing_is_timed_and_no_pick_changes(
    fake, timed, monkeypatch, cli, tmp_path, measure
):
    monkeypatch.setattr(selector, "MAX_PROBLEMS", 1)
    torch.backends.cudnn.deterministic = True
    _, optimized, x = layers(measure=measure)
    with torch.no_grad():
        for _ in range(3):
            optimized[0](x), optimized[0](x[:1])
        assert not timed
        (table := tmp_path / "p.csv").write_text("n,c,h,w,k,r,s,pad\n4,8,20,20,8,3,3,1\n")
        assert cli("tune", "--problems", table, "--deterministic").returncode == 0
        optimized(x)
        assert not seer_engines(optimized)
        _, restarted, _ = layers(measure=measure)
        restarted(x)
        assert seer_engines(restarted)


def test_timing_waits_while_its_time_is_spent(timed):
    _, optimized, x = layers()
    selector.budget.spent_s = 1e6
    for _ in range(3):
        step(optimized, x)
    assert not timed and "is spent" in reasons(optimized)
    selector.budget.spent_s = 0
    step(optimized, x)
    assert len(timed) == 3 and selector.budget.spent_s > 0


def test_timing_takes_at_most_half_of_the_unused_memory(fake, timed):
    plain, optimized, x = layers()
    fake.order["unused_bytes"] = 5 * x.nbytes
    for _ in range(3):
        assert_close(step(optimized, x), step(plain, x))
    assert set(seer_engines(optimized)) == {"wgrad"}
    assert "too little memory" in reasons(optimized) and len(timed) == 3


@pytest.mark.parametrize("shortage", ["unused_bytes", "free_bytes"])
@pytest.mark.parametrize("pytorch_us", [1000, 50])
def test_nothing_is_saved_if_a_workspace_did_not_fit(fake, timed, shortage, pytorch_us):
    fake.pytorch_us, fake.order["spans_us"]["eng100"] = pytorch_us, 10
    fake.order.update({"listed": ["eng100"], "workspaces": {"100": 1 << 24}, shortage: 1 << 23})
    _, optimized, x = layers()
    for _ in range(2):
        step(optimized, x)
    assert (len(timed), bases(optimized)) == (3, {"measured"}) and not fake.picks.exists()

    del fake.order[shortage]
    _, restarted, _ = layers()
    for _ in range(2):
        step(restarted, x)
    assert [line["candidate"] for line in saved(fake)] == ["eng100"] * 3


def test_a_workspace_over_the_users_limit_does_not_keep_a_winner_from_being_saved(fake):
    fake.order.update(listed=["eng0", "eng100"], workspaces={"100": 1 << 24}, unused_bytes=1 << 23)
    _, optimized, x = layers(workspace="1MiB")
    step(optimized, x)
    assert len(saved(fake)) == 3


def test_a_winner_in_doubt_serves_but_is_not_saved(fake, monkeypatch):
    tune = autotuner.tune
    monkeypatch.setattr(autotuner, "tune", lambda *a, **k: tune(*a, **k)._replace(is_steady=False))
    _, optimized, x = layers()
    for _ in range(2):
        step(optimized, x)
    assert set(seer_engines(optimized)) == ALL_PASSES and not fake.picks.exists()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("killed_while", ["timing", "writing"])
def test_ranks_share_picks_through_the_file_and_outlive_each_other(
    fake, timed, monkeypatch, killed_while
):
    _, optimized, x = layers()
    shared, own, fatal = x, x[:3], x[:2]

    def die(*_, **__):
        if killed_while == "writing":  # It holds the file's lock now.
            with fake.picks.open("ab") as file:
                file.write(b'{"seer_picks": 1, "gpu": "H1')
        os.kill(os.getpid(), signal.SIGKILL)

    def other_rank():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        with torch.no_grad():
            optimized(shared), optimized(fatal)
            target = (
                "plans.pick_file._encode" if killed_while == "writing" else "torch.autotuner.tune"
            )
            monkeypatch.setattr(f"seer.{target}", die)
            optimized(fatal)

    with torch.no_grad():
        optimized(shared)
        (rank := multiprocessing.get_context("fork").Process(target=other_rank)).start()
        rank.join(60)
        assert rank.exitcode == -signal.SIGKILL
        optimized(shared), optimized(own), optimized(own)
    assert [problem.n for problem, _ in timed] == [3]
    assert [line["n"] for line in saved(fake)] == [4, 3]
    assert bases(optimized) == {"saved", "measured"}
    PickFile(fake.picks)
