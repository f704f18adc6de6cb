"""What `Planner` trusts, and how it times the proposals of another GPU's or cuDNN's model."""

import dataclasses
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import seer
from seer import Conv
from seer.core.candidates import parse_engine
from seer.plans import Planner, tuning
from seer.plans.pick_file import PickFile, PickKey, SavedPick
from tests.conftest import fake_machine

CONV = Conv(n=4, c=64, h=28, w=28, k=64, r=3, s=3, pad=1, dtype="tf32")
LISTED = [f"eng{number}" for number in range(100, 112)]
KEY = PickKey("H100", "9.24.0", CONV, False, None)


def proposed(conv=CONV):
    return [item.candidate for item in seer.predict(conv, "H100", level="engine")]


@pytest.fixture
def fake(fake_library, monkeypatch):
    """An H100 under a cuDNN without a model, where the second proposal is the fastest engine."""
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: 0))
    spans_us = {proposed()[1]: 50, "others": 100}
    fake_library.order.update(cudnn=92400, listed=LISTED, spans_us=spans_us)
    return fake_library


def executed(fake):
    return {name for name, _ in fake.state.executed}


def choice(*arguments, **keywords):
    plan = Planner().plan(*arguments, **keywords)
    return plan.candidate, plan.basis


def test_the_exact_model_and_names_are_trusted(fake, pick_file):
    fake.order["cudnn"] = 91900
    assert choice(CONV) == (proposed()[0], "predicted")
    assert choice(CONV, seer.predict(CONV, level="engine")) == (proposed()[0], "predicted")
    assert choice(CONV, "eng7") == ("eng7", "named")
    assert not executed(fake) and not pick_file.exists()


def test_a_problem_outside_the_exact_models_range_is_timed(fake):
    fake.order.update(cudnn=91900, spans_us={LISTED[1]: 50, "others": 100})
    conv = Conv(n=1, c=2, w=200_100, k=2, s=3, dilation=100_000)
    assert choice(conv) == (LISTED[1], "measured")


@pytest.mark.parametrize("machine", [{}, {"name": "NVIDIA L4", "major": 8, "minor": 9}])
@pytest.mark.parametrize("source", ["none", "this machine", "the H100"])
def test_proposals_are_timed_once_beside_cudnns_list(fake, pick_file, machine, source):
    fake.order.update(machine)
    gpu = "H100" if source == "the H100" else None
    picks = None if source == "none" else seer.predict(CONV, gpu, level="engine")
    assert choice(CONV, picks) == (proposed()[1], "measured")
    assert executed(fake) == {*proposed()[:3], *LISTED[:4]}
    fake.state.executed = []
    assert choice(CONV, picks) == (proposed()[1], "saved")
    assert not executed(fake)
    (line,) = map(json.loads, pick_file.read_text().splitlines())
    assert (line["baseline"], line["time_us"], line["pytorch_us"]) == ("cudnn", 50, 100)


def test_a_winner_is_not_taken_for_one_over_pytorch(fake, pick_file):
    choice(CONV)
    assert PickFile(pick_file).get(KEY) is None
    assert json.loads(pick_file.read_text())["gain_us"] == 0


@pytest.mark.parametrize("winner", ["eng7", "pytorch"])
def test_an_engine_that_has_beaten_pytorch_serves(fake, pick_file, winner):
    PickFile(pick_file).add(KEY, SavedPick(winner, 5, 50, 45, 0, False))
    expected = ("eng7", "saved") if winner == "eng7" else (proposed()[1], "measured")
    assert choice(CONV) == expected


def test_a_saved_engine_that_no_longer_builds_is_replaced(fake):
    choice(CONV)
    fake.order["refused"] = [parse_engine(proposed()[1]).number]
    assert choice(CONV) == (LISTED[0], "measured")
    assert choice(CONV) == (LISTED[0], "saved")


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "fields", [{}, {"pass_": "dgrad", "layout": "nhwc"}, {"pass_": "wgrad", "transposed": True}]
)
def test_a_wrong_result_cannot_win(fake, monkeypatch, dtype, fields):
    monkeypatch.setattr("seer.plans.testbed._CHUNK_BYTES", 100_000)
    spans_us = {LISTED[1]: 10, LISTED[2]: 50, "others": 100}
    fake.order.update(wrong=LISTED[1], spans_us=spans_us)
    assert choice(dataclasses.replace(CONV, dtype=dtype, **fields)) == (LISTED[2], "measured")


def test_an_engine_that_writes_past_its_result_cannot_win(fake):
    fake.order.update(overrun=LISTED[1], spans_us={LISTED[1]: 10, LISTED[2]: 50, "others": 100})
    assert choice(CONV) == (LISTED[2], "measured")


def test_an_engine_that_writes_nothing_cannot_win(fake):
    fake.order["compute"] = False
    assert choice(CONV) == (LISTED[0], "measured")


def test_names_among_proposals_are_timed_too(fake):
    fake.order["spans_us"]["eng7"] = 10
    assert choice(CONV, [*seer.predict(CONV, level="engine"), "eng7"]) == ("eng7", "measured")


def test_determinism_times_nothing_and_keeps_its_engine(fake, pick_file):
    fake.order["nondeterministic"] = [100]
    planner = Planner()
    plan = planner.plan(CONV, deterministic=True)
    assert (plan.candidate, plan.basis, executed(fake)) == (LISTED[1], "heuristic", set())
    key = PickKey("H100", "9.24.0", CONV, True, None)
    PickFile(pick_file).add(key, SavedPick("eng7", 5, 50, 45, 0, False))
    assert planner.plan(CONV, deterministic=True).candidate == LISTED[1]
    assert choice(CONV, deterministic=True) == ("eng7", "saved")


def test_a_workspace_limit_holds_and_has_its_own_pick(fake):
    choice(CONV)
    fake.order["workspaces"] = {str(parse_engine(proposed()[1]).number): 1 << 30}
    assert choice(CONV, workspace="512MiB") == (LISTED[0], "measured")


def test_memory_is_given_back_and_a_lack_of_it_is_no_error(fake, pick_file):
    import fake_driver

    fake.order["free_bytes"] = 1 << 20
    assert choice(CONV) == (LISTED[0], "heuristic")
    assert not fake_driver.allocations and not pick_file.exists()
    fake.order.update(free_bytes=1 << 29, workspaces={"101": 1 << 30})
    assert choice(CONV) == (proposed()[1], "measured")
    assert LISTED[1] not in executed(fake) and not pick_file.exists()
    assert not fake_driver.allocations and not fake_driver.events


def test_a_busy_gpu_leaves_no_pick(fake, pick_file, monkeypatch):
    import fake_gpu

    def growing_span_ns(name, flops):
        return int(10_000 * 1.03 ** len(fake.state.executed))

    monkeypatch.setattr(fake_gpu, "span_ns", growing_span_ns)
    planner = Planner()
    plan, fake.state.executed = planner.plan(CONV), []
    assert plan.basis == "measured" and not pick_file.exists()
    assert (planner.plan(CONV).candidate, executed(fake)) == (plan.candidate, set())


def test_a_thread_without_a_context_gets_one(fake):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(Planner().plan, CONV).result().basis == "measured"


@pytest.mark.parametrize("trouble", ["damaged", "unwritable"])
def test_trouble_with_the_pick_file_costs_one_warning(fake, pick_file, trouble):
    if trouble == "damaged":
        pick_file.write_text("notes\n")
    else:
        pick_file.with_name(f".{pick_file.name}.lock").mkdir()
    planner = Planner()
    with pytest.warns(UserWarning, match="without reading or saving picks") as caught:
        bases = [planner.plan(dataclasses.replace(CONV, n=n)).basis for n in (1, 2)]
    assert (bases, [item.filename for item in caught]) == (["measured"] * 2, [__file__])


def test_a_problem_that_no_engine_runs_is_an_error(fake):
    fake.order["refused"] = range(200)
    with pytest.raises(seer.SeerError, match="no pick can run"):
        choice(CONV)


def test_timing_needs_neither_pytorch_nor_cupy():
    code = (
        "import sys, seer.plans\n"
        "plan = seer.plans.Planner().plan(seer.Conv(n=2, c=8, w=9, k=4, s=3))\n"
        "print(plan.basis, {'torch', 'cupy', 'pandas'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=fake_machine(), text=True)
    assert output == "measured set()\n"
