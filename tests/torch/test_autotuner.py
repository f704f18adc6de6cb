"""Which engines `autotuner.tune` times, how often, and which wins, on the fake H100."""

import math
from collections import Counter

import pytest
import torch

import seer
from seer import Conv
from seer.core.candidates import parse_engine
from seer.plans.builder import PlanBuilder, PlanConstraints
from seer.prediction import registry
from seer.prediction.estimates import Estimate, RankedEstimates
from seer.prediction.gains import MIN_GAIN_US
from seer.torch import autotuner, cuda, gpus, native
from seer.torch.options import OptimizeOptions

PROBLEM = Conv(n=4, c=64, h=28, w=28, k=64, r=3, s=3, pad=1, dtype="tf32")
TENSOR_BYTES = 4 * (3 * 4 * 64 * 28 * 28 + 64 * 64 * 9)
LISTED = [f"eng{number}" for number in range(100, 112)]


@pytest.fixture
def proposed(fake):
    """The H100's ranking. The fake has another cuDNN, and every engine is faster than PyTorch."""
    fake.order.update(cudnn=92400, listed=LISTED, spans_us={"others": 100})
    return [item.candidate for item in seer.predict(PROBLEM, "H100", level="engine")]


def tune(measure=None, predictor=True, workspace=None, replay=True, **keywords):
    gpu = gpus.open_gpu(0, predictor)
    builder = PlanBuilder(gpu.handle, PROBLEM, PlanConstraints(workspace or math.inf))
    options = OptimizeOptions(measure=measure, workspace=workspace, replay=replay)
    return autotuner.tune(builder, 0, gpu, options, **keywords)


def calls(fake):
    return Counter(name for name, _ in fake.state.executed)


def number(name):
    return parse_engine(name).number


def script_pytorch(fake, monkeypatch, time_us):
    """Let each call of PyTorch's take `time_us(count)`, given how many there were before."""
    run, times_us = native.run, []

    def scripted(*arguments, **tensors):
        fake.pytorch_us = time_us(len(times_us))
        times_us.append(fake.pytorch_us)
        return run(*arguments, **tensors)

    monkeypatch.setattr(native, "run", scripted)
    return times_us


@pytest.mark.parametrize(
    ("order", "predictor", "model", "reason"),
    [
        ({}, True, "H100", ""),
        ({"name": "NVIDIA H200"}, True, "H200", ""),
        ({"name": "NVIDIA H200", "cudnn": 92400}, True, "H200", "for cuDNN 9.19.0, not 9.24.0"),
        ({"name": "NVIDIA L4", "major": 8}, True, "H100", "no model for the L4"),
        ({}, str(registry.find_model("H200")), "H200", "no model for the H100"),
        ({}, False, None, "switched off"),
    ],
)
def test_the_nearest_model_proposes(fake, order, predictor, model, reason):
    fake.order.update(order)
    gpu = gpus.open_gpu(0, predictor)
    assert (gpu.model and gpu.model.gpu) == model
    assert reason in gpu.why_no_model
    assert gpu.is_exact == bool(gpu.dynamic_cache) == (not gpu.why_no_model) == (not reason)


def test_three_proposals_and_three_of_cudnns_are_timed(fake, proposed):
    fake.order["spans_us"][LISTED[2]] = 80
    pick, plan, is_steady, _ = tune()
    assert set(calls(fake)) == {*proposed[:3], *LISTED[:3]}
    assert (pick.candidate, plan.candidate, is_steady) == (LISTED[2], LISTED[2], True)
    assert (pick.time_us, pick.pytorch_us, pick.gain_us) == (80, 1000, 920)


def test_refused_proposals_give_way_to_the_next(fake, proposed):
    fake.order["refused"] = [number(proposed[0])]
    tune()
    assert set(calls(fake)) - set(LISTED) == set(
        [name for name in proposed if number(name) != number(proposed[0])][:3]
    )


@pytest.mark.parametrize("cause", ["no model", "no proposal builds"])
def test_ten_of_cudnns_are_timed_if_there_is_nothing_else(fake, proposed, cause):
    fake.order["refused"] = range(100) if cause == "no proposal builds" else ()
    tune(predictor=cause != "no model")
    assert set(calls(fake)) == set(LISTED[:10])


@pytest.mark.parametrize(
    ("cudnn", "span_us", "listed"), [(91900, 5, 0), (91900, 900, 10), (92400, 5, 10)]
)
def test_a_number_of_engines_stands_alone_only_for_an_exact_model_that_proves_right(
    fake, proposed, cudnn, span_us, listed
):
    fake.order.update(cudnn=cudnn, spans_us={"others": span_us})
    tune(measure=4, extra_engines=["eng7"])
    assert set(calls(fake)) == {"eng7", *proposed[:4], *LISTED[:listed]}


def test_no_engine_is_tried_where_there_is_nothing_to_gain(fake, proposed):
    fake.pytorch_us, fake.order["spans_us"] = MIN_GAIN_US - 1, {"others": 5}
    pick, plan, is_steady, _ = tune()
    assert (pick.candidate, plan, is_steady) == ("pytorch", None, True)
    assert (calls(fake), fake.state.queries) == ({}, 0)
    assert tune(measure=1).pick.time_us == 5


@pytest.mark.parametrize(
    ("pytorch_us", "others_us", "is_compiled"),
    [(1000, 500, True), (25, 500, False), (1000, 10, False)],
)
def test_only_a_first_proposal_with_room_to_gain_is_compiled(
    fake, proposed, monkeypatch, pytorch_us, others_us, is_compiled
):
    estimate = Estimate(0, 0, 0, "", None, 0, True, 0, 1)
    times_us = {"eng1": 250, "eng2": 260, "eng3": 500}
    ranked = [estimate._replace(candidate=name, time_us=us) for name, us in times_us.items()]
    ranking = RankedEstimates(ranked, False)
    monkeypatch.setattr("seer.torch.shortlist.rank_engines", lambda *_: [ranking])
    fake.pytorch_us = pytorch_us
    fake.order.update(compiled=[1, 2, 100], spans_us={"eng1": 5, "eng3": 500, "others": others_us})
    assert tune().pick.compiled == is_compiled
    assert set(calls(fake)) & {"eng1", "eng2", "eng100"} == ({"eng1"} if is_compiled else set())


def test_slow_engines_are_not_repeated_and_only_the_winner_is_checked(fake, proposed):
    first, second, third = proposed[:3]
    fake.order["spans_us"] = {first: 100, second: 110, third: 200, "others": 50_000}
    tune()
    assert calls(fake) == {first: 13, second: 12, third: 2, **dict.fromkeys(LISTED[:3], 1)}


def test_the_host_waits_once_a_round(fake, proposed, monkeypatch):
    waits = []
    monkeypatch.setattr(cuda.record_event, "synchronize", lambda event: waits.append(event))
    tune()
    assert len(waits) == 6


@pytest.mark.parametrize("trouble", ["wrong", "fail", "overrun"])
def test_an_engine_with_a_wrong_result_or_none_cannot_win(fake, proposed, trouble):
    first, second = proposed[:2]
    fake.order.update({trouble: first, "spans_us": {first: 10, second: 50, "others": 100}})
    assert tune().pick.candidate == second
    assert calls(fake)[second] == 13


def test_pytorch_wins_a_tie(fake, proposed):
    fake.pytorch_us = 101
    pick, plan, *_ = tune()
    assert (pick.candidate, pick.time_us, pick.gain_us, plan) == ("pytorch", 101, 0, None)


def test_the_host_counts_where_calls_are_not_replayed(fake, proposed):
    first, second = proposed[:2]
    fake.order.update(spans_us={first: 100, second: 300, "others": 900}, host_us={first: 800})
    assert tune().pick.candidate == first
    assert tune(replay=False).pick.candidate == second


def test_pytorch_gives_way_if_its_engine_breaks_the_limit(fake, proposed):
    fake.pytorch_us, fake.order["workspaces"] = 1, {"100": 1 << 30}
    pick = tune(workspace=1 << 29).pick
    assert (pick.candidate, pick.gain_us) == (proposed[0], None)


def test_tensors_and_workspace_keep_within_the_memory_given(fake, proposed, monkeypatch):
    fake.order["spans_us"].update({LISTED[0]: 10, LISTED[1]: 50})
    fake.order["workspaces"] = {"100": 1 << 20}
    assert tune(memory_bytes=TENSOR_BYTES + (1 << 20)).pick.candidate == LISTED[0]
    assert tune(memory_bytes=TENSOR_BYTES + (1 << 20) - 1).pick.candidate == LISTED[1]
    fake.order["free_bytes"] = 1 << 19
    assert tune().pick.candidate == LISTED[1]
    monkeypatch.setattr(cuda, "empty", lambda *_: pytest.fail("it allocated"))
    with pytest.raises(torch.OutOfMemoryError):
        tune(memory_bytes=TENSOR_BYTES - 1)


@pytest.mark.parametrize("stalled_calls", [{1}, set(range(7, 12))])
def test_one_stalled_round_changes_nothing(fake, proposed, monkeypatch, stalled_calls):
    script_pytorch(fake, monkeypatch, lambda count: 700 if count in stalled_calls else 120)
    pick, _, is_steady, _ = tune()
    assert (pick.pytorch_us, pick.gain_us, is_steady) == (120, 20, True)


@pytest.mark.parametrize(("winner_us", "is_steady"), [(95, False), (10, True)])
def test_rounds_that_disagree_put_a_close_winner_in_doubt(
    fake, proposed, monkeypatch, winner_us, is_steady
):
    fake.order["spans_us"][proposed[1]] = winner_us
    script_pytorch(fake, monkeypatch, lambda count: 100 * 1.05**count)
    result = tune()
    assert (result.pick.candidate, result.is_steady) == (proposed[1], is_steady)


def test_a_slow_call_of_pytorchs_runs_twice(fake, proposed, monkeypatch):
    times_us = script_pytorch(fake, monkeypatch, lambda count: 200_000)
    assert tune().is_steady
    assert len(times_us) == 2


def test_the_random_state_is_left_alone(fake, proposed):
    before = torch.get_rng_state()
    tune()
    assert torch.equal(torch.get_rng_state(), before)
