"""Tests of which passes seer runs, on the fake H100 with the shipped model."""

import gc
import json
import warnings
import weakref

import pytest
import torch
from torch import nn

import seer.torch
from seer import Conv
from seer.core.candidates import parse_engine
from seer.cuda.engines import RUNTIME_COMPILATION, OperationGraph
from seer.torch import dispatch, gpus, history, native, operands, selector, shortlist
from seer.torch.calls import parameters_of
from seer.torch.options import OptimizeOptions
from seer.torch.selection import choosing
from tests.fakes.pytorch import STREAM
from tests.torch.checks import assert_close, plain_and_optimized, reasons, seer_engines, step

PROBLEM = Conv(n=16, c=64, h=28, w=28, k=64, r=3, s=3, pad=1, dtype="tf32")
"""The fake lists `eng0` first, which takes over 100 us more for this than the best engine."""


def ranking(**constraints):
    return [item.candidate for item in seer.predict(PROBLEM, "H100", level="engine", **constraints)]


def engine_index(name):
    return parse_engine(name).number


def run(**settings):
    """Return a layer that has run `PROBLEM` once in inference, with the correct result."""
    plain, optimized = plain_and_optimized(nn.Conv2d(64, 64, 3, padding=1), **settings)
    x = torch.randn(16, 64, 28, 28)
    with torch.no_grad():
        assert_close([optimized(x)], [plain(x)])
    return optimized


def saved(fake):
    return [json.loads(line) for line in fake.picks.read_text().splitlines()]


def test_a_clear_gain_is_taken_on_the_current_stream(fake):
    layer = run()
    assert fake.state.executed == [(ranking()[0], STREAM)]
    (row,) = seer.torch.summary(layer).rows
    assert (row.problem, row.candidate, row.basis) == (PROBLEM, ranking()[0], "predicted")
    assert row.time_us < row.pytorch_us
    assert ranking()[0] in str(seer.torch.summary(layer))


def test_no_gain_is_taken_within_the_margin(fake, monkeypatch):
    fake.order["listed"] = ranking()[:1]
    assert reasons(run()) == "no engine is faster by more than the error margin"
    fake.order["listed"] = ["eng0"]
    monkeypatch.setattr("seer.prediction.gains.MARGIN_SHARE", 100)
    assert reasons(run()) == "no engine is faster by more than the error margin"
    assert not fake.state.executed


def test_no_gain_is_taken_below_the_hosts_cost(fake, monkeypatch):
    monkeypatch.setattr(choosing, "MIN_GAIN_US", 1000)
    assert "host" in reasons(run())
    assert not fake.state.executed


def test_no_gain_is_taken_over_an_engine_that_the_model_does_not_know(fake):
    fake.order["listed"] = ["eng999"]
    assert "no time for the engine" in reasons(run(measure=0))


def test_no_gain_is_taken_outside_the_models_range(fake):
    for settings in ({}, {"dynamic": True}):
        layer = seer.torch.optimize(nn.Conv1d(2, 2, 3, dilation=100_000), measure=0, **settings)
        layer(torch.randn(1, 2, 200_100))
        assert "outside the range" in reasons(layer)
    assert not fake.state.executed


def test_a_layer_that_pytorch_has_a_kernel_for_falls_back(fake):
    layer = seer.torch.optimize(nn.Conv2d(32, 32, 3, groups=32), dynamic=True, measure=0)
    layer(torch.randn(8, 32, 28, 28))
    assert "kernel of its own" in reasons(layer)
    layer(torch.randn(8, 32, 28, 28).contiguous(memory_format=torch.channels_last))
    assert "fwd" in seer_engines(layer)


def test_a_shape_is_decided_once_for_all_layers(fake):
    model = seer.torch.optimize(nn.Sequential(*[nn.Conv2d(64, 64, 3, padding=1) for _ in "abc"]))
    with torch.no_grad():
        for _ in range(2):
            model(torch.randn(16, 64, 28, 28))
    assert (fake.state.queries, len(fake.state.executed)) == (1, 6)


def test_a_layer_that_fell_back_is_asked_again_when_its_input_or_the_flags_change(fake):
    layer = seer.torch.optimize(nn.Conv2d(8, 8, 1))
    x = torch.randn(2, 8, 8, 8)
    with torch.no_grad():
        for _ in range(10):
            layer(x)
        layer(x[:1]), layer(x.contiguous(memory_format=torch.channels_last))
        with torch.autocast("cpu", torch.bfloat16):
            layer(x.bfloat16())
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        layer(x)
    layer(x).sum().backward()
    assert not seer_engines(layer)
    assert len({row.problem for row in seer.torch.summary(layer).rows}) == 6


def test_a_refused_engine_gives_way_to_the_next_and_then_to_pytorch(fake):
    fake.order["refused"] = [engine_index(ranking()[0])]
    assert engine_index(seer_engines(run())["fwd"]) not in (0, engine_index(ranking()[0]))
    fake.order["refused"] = range(1, 100)
    assert reasons(run()).startswith(f"no plan for {ranking()[0]}: cuDNN refuses it")


@pytest.mark.parametrize("settings", [{}, {"dynamic": True}, {"measure": 3}])
def test_refused_engines_keep_no_activation_alive(fake, settings):
    fake.order["refused"] = range(1, 60)
    layer = seer.torch.optimize(nn.Conv2d(64, 64, 3), **settings)
    gc.disable()
    try:
        outputs = [weakref.ref(step(layer, torch.randn(16, 64, 20, 20))[0]) for _ in range(4)]
        assert [output() for output in outputs] == [None] * 4
    finally:
        gc.enable()


def test_a_plan_that_fails_at_its_call_goes_back_to_pytorch(fake):
    fake.order["fail"] = ranking()[0]
    layer = run()
    assert not seer_engines(layer)
    assert "failed to run" in reasons(layer)


@pytest.mark.parametrize("kernels", ["python"])  # The extension has no fake allocator.
def test_a_lack_of_memory_costs_one_call_unless_it_keeps_coming(fake):
    fake.order["free_bytes"] = 0
    layer, x = run(), torch.randn(16, 64, 28, 28)
    assert "found no memory" in reasons(layer)
    with torch.no_grad():
        fake.order["free_bytes"] = 1 << 30
        layer(x)
        assert len(fake.state.executed) == 1
        fake.order["free_bytes"] = 0
        for _ in range(3):
            layer(x)
    assert not seer_engines(layer)


def test_the_real_workspace_keeps_the_limit(fake):
    first = ranking()[0]
    fake.order["workspaces"] = {str(engine_index(first)): 1 << 30}
    assert seer_engines(run())["fwd"] == first
    assert engine_index(seer_engines(run(workspace="512MiB"))["fwd"]) != engine_index(first)


@pytest.mark.parametrize("measure", [0, 3])
def test_pytorchs_engine_gives_way_if_it_breaks_the_limit(fake, measure):
    first = ranking()[0]
    fake.order.update(listed=[first], workspaces={str(engine_index(first)): 1 << 30})
    fake.pytorch_us = 1
    assert not seer_engines(run(measure=measure))
    assert engine_index(
        seer_engines(run(measure=measure, workspace="512MiB"))["fwd"]
    ) != engine_index(first)


def test_deterministic_mode_goes_by_cudnns_note(fake):
    fake.order["nondeterministic"] = [engine_index(ranking()[0])]
    torch.backends.cudnn.deterministic = True
    assert engine_index(seer_engines(run())["fwd"]) != engine_index(ranking()[0])


@pytest.mark.parametrize(
    ("order", "settings", "words"),
    [
        ({"name": "NVIDIA L4"}, {}, "no model for the L4"),
        ({"cudnn": 92000}, {}, "for cuDNN 9.19.0, not 9.20.0"),
        ({}, {"predictor": False}, "switched off"),
    ],
)
def test_without_a_model_or_timing_one_warning_names_the_remedies(fake, order, settings, words):
    fake.order.update(order)
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 8, 3))
    seer.torch.optimize(model, dynamic=True, measure=0, **settings)
    with pytest.warns(UserWarning, match=f"{words}.*seer tune.*seer calibrate") as caught:
        step(model, torch.randn(2, 8, 20, 20))
    assert len(caught) == 1
    assert words in reasons(model)
    assert not fake.state.executed


def test_a_cudnn_that_is_not_pytorchs_is_not_used(fake):
    fake.order["pytorch_cudnn"] = 91000
    with pytest.warns(UserWarning, match="not PyTorch's"):
        assert not seer_engines(run(measure=3))


def test_with_cudnn_switched_off_seer_is_too(fake, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert "enabled is off" in reasons(run())


def test_the_benchmark_flag_is_the_users_alone(fake, monkeypatch):
    flags, pass_of_pytorchs = [], native.run

    def recording(*arguments, **tensors):
        flags.append(torch.backends.cudnn.benchmark)
        return pass_of_pytorchs(*arguments, **tensors)

    monkeypatch.setattr(native, "run", recording)
    torch.backends.cudnn.benchmark = True
    assert seer_engines(run(measure=1))
    assert set(flags) == {True} and len(saved(fake)) == 1


def test_pytorchs_win_after_its_own_search_is_not_saved(fake):
    torch.backends.cudnn.benchmark, fake.pytorch_us = True, 1
    assert reasons(run(measure=1)) == "PyTorch's own choice was the fastest"
    assert not fake.picks.exists()


@pytest.mark.parametrize(("listed", "is_taken"), [("eng0", True), ("best", False)])
def test_dynamic_chooses_as_usual_once_a_size_recurs(fake, listed, is_taken):
    fake.order["listed"] = ranking()[:1] if listed == "best" else [listed]
    layer, x = run(dynamic=True), torch.randn(16, 64, 28, 28)
    with torch.no_grad():
        layer(x)
        assert (len(fake.state.executed), fake.state.queries) == (2, 0)
        layer(x)
    assert len(fake.state.executed) == 2 + is_taken
    assert [row.basis for row in seer.torch.summary(layer).rows] == ["predicted"]


def test_dynamic_asks_no_heuristic_and_compiles_nothing(fake):
    fake.order["compiled"] = [engine_index(ranking()[0])]
    assert engine_index(seer_engines(run(dynamic=True))["fwd"]) != engine_index(ranking()[0])
    assert fake.state.queries == 0


def test_dynamic_predicts_once_for_like_sizes_in_bounded_memory(fake, monkeypatch):
    queries = []
    rank_engines = shortlist.rank_engines
    monkeypatch.setattr(
        shortlist, "rank_engines", lambda *a, **k: queries.append(a) or rank_engines(*a, **k)
    )
    monkeypatch.setattr(selector, "MAX_PROBLEMS", 10)
    monkeypatch.setattr(history, "MAX_SIGNATURES", 12)
    plain, optimized = plain_and_optimized(nn.Conv1d(8, 8, 3), dynamic=True)
    with torch.no_grad():
        for size in range(1000, 1040):
            x = torch.randn(2, 8, size)
            assert_close([optimized(x)], [plain(x)])
    assert (len(queries), len(fake.state.executed)) == (1, 40)
    assert len(optimized._seer.routes) <= 12
    assert len(optimized._seer.selector._choices) == 10
    assert len(dispatch.history.by_key) <= 12


def test_a_dynamic_prediction_serves_from_half_its_size_to_twice_that(fake, monkeypatch):
    queries = []
    rank_engines = shortlist.rank_engines

    def recording(model, convs, constraints, replay):
        queries.extend((conv.n, conv.w) for conv in convs)
        return rank_engines(model, convs, constraints, replay)

    monkeypatch.setattr(shortlist, "rank_engines", recording)
    layer = seer.torch.optimize(nn.Conv1d(8, 8, 1), dynamic=True)
    with torch.no_grad():
        for n, w in [(4, 1000), (4, 2000), (4, 500), (4, 2001), (4, 4000), (8, 500), (16, 250)]:
            layer(torch.randn(n, 8, w))
    assert queries == [(4, 1000), (4, 2001), (16, 250)]


def test_measuring_takes_the_fastest_of_the_top_three_and_saves_it(fake):
    first, _, third, fourth = ranking()[:4]
    fake.order["spans_us"] = {first: 30, third: 20, fourth: 5, "others": 40}
    layer = run(measure=3)
    assert seer_engines(layer) == {"fwd": third}
    assert {name for name, _ in fake.state.executed} == set(ranking()[:3])
    (line,) = saved(fake)
    assert (line["gpu"], line["cudnn_version"], line["candidate"]) == ("H100", "9.19.0", third)
    assert (round(line["time_us"]), line["pytorch_us"]) == (20, 1000)
    assert (seer.torch.summary(layer).hits, seer.torch.summary(layer).misses) == (0, 1)

    fake.state.executed, fake.state.queries = [], 0
    for settings in ({}, {"measure": 3}, {"predictor": False}, {"dynamic": True}):
        summary = seer.torch.summary(run(**settings))
        assert (summary.hits, summary.misses, summary.rows[0].basis) == (1, 0, "saved")
    assert (fake.state.executed, fake.state.queries) == ([(third, STREAM)] * 4, 0)
    assert len(saved(fake)) == 1


@pytest.mark.parametrize("change", [{"cudnn": 92000}, {"name": "NVIDIA H100 PCIe"}])
def test_picks_hold_for_one_gpu_and_version(fake, change):
    run(measure=1)
    fake.order.update(change)
    gpus.open_handle.cache_clear()
    gpus.cudnn.library.cache_clear()
    with pytest.warns(UserWarning, match="model"):
        assert seer.torch.summary(run(measure=0)).hits == 0


def test_picks_hold_for_one_mode_and_limit(fake):
    run(measure=1)
    assert seer.torch.summary(run(workspace="1GiB")).hits == 0
    torch.backends.cudnn.deterministic = True
    assert seer.torch.summary(run()).hits == 0


def test_a_stall_in_pytorchs_first_timing_is_not_counted_as_gain(fake, monkeypatch):
    fake.order["spans_us"], fake.pytorch_us = {"others": 20}, 90
    stalls_us, pass_of_pytorchs = [0, 600], native.run

    def stalling(*arguments, **tensors):
        stall_ns = 1000 * (stalls_us.pop(0) if stalls_us else 0)
        fake.state.now += stall_ns
        fake.state.host_ns += stall_ns
        return pass_of_pytorchs(*arguments, **tensors)

    monkeypatch.setattr(native, "run", stalling)
    run(measure=3)
    (line,) = saved(fake)
    assert (line["pytorch_us"], round(line["gain_us"])) == (90, 70)


def test_pytorch_wins_a_tie(fake):
    fake.order["spans_us"], fake.pytorch_us = {"others": 30}, 30
    assert reasons(run(measure=3)) == "PyTorch's own choice was the fastest"
    assert saved(fake)[0]["candidate"] == "pytorch"
    assert not seer_engines(run())


@pytest.mark.parametrize("trouble", ["wrong", "fail"])
def test_an_engine_with_a_wrong_result_or_none_cannot_win(fake, trouble):
    first, second = ranking()[:2]
    fake.order.update({trouble: first, "spans_us": {first: 10, second: 20, "others": 30}})
    assert seer_engines(run(measure=3)) == {"fwd": second}


@pytest.mark.parametrize("settings", [{"predictor": False}, {}])
def test_cudnns_first_ten_are_timed_without_a_model_or_when_it_proves_wrong(fake, settings):
    listed = [f"eng{i}" for i in range(100, 112)]
    fake.order.update(listed=listed, spans_us={"eng109": 50, "eng110": 5, "others": 900_000})
    fake.pytorch_us = 900_000
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert seer_engines(run(measure=1, **settings)) == {"fwd": "eng109"}


def test_nothing_is_decided_or_measured_during_a_capture(fake):
    fake.capturing = True
    layer = run(measure=3)
    assert "capture" in reasons(layer)
    assert not fake.state.executed and not fake.picks.exists()
    x = torch.randn(16, 64, 28, 28)
    with torch.no_grad():
        fake.capturing = False
        layer(x)
        fake.capturing, fake.state.executed = True, []
        layer(x)
    assert len(fake.state.executed) == 1


def test_a_damaged_default_file_costs_one_warning(fake):
    fake.picks.write_text("notes\n")
    model = seer.torch.optimize(nn.Sequential(nn.Conv1d(8, 16, 3), nn.Conv1d(16, 8, 3)), measure=1)
    with pytest.warns(UserWarning, match="line 1") as caught:
        model(torch.randn(4, 8, 200))
    assert len(caught) == 1
    assert "fwd" in seer_engines(model)
    assert fake.picks.read_text() == "notes\n"


def test_an_engine_of_many_kernels_is_taken_only_if_it_can_be_replayed(fake):
    conv = Conv(
        n=96, c=408, h=14, w=14, k=408, r=3, s=3, pad=1, groups=17, dtype="fp16", layout="nhwc"
    )
    ranked = [item.candidate for item in seer.predict(conv, "H100", level="engine")]
    whole = next(name for name in ranked if name.startswith("eng62_"))
    fake.order.update(listed=[whole], compute=False)
    layer = nn.Conv2d(408, 408, 3, padding=1, groups=17, dtype=torch.float16, device="meta")
    x = torch.empty(96, 408, 14, 14, dtype=torch.float16).to(memory_format=torch.channels_last)
    call = operands.describe_call(
        x, x.new_empty(layer.weight.shape), None, parameters_of(conv), (True, False, True), ("fwd",)
    )
    for replay, expected in ((True, ranked[0]), (False, None)):
        route = selector.EngineSelector(OptimizeOptions(replay=replay)).route(call)
        launcher = route.choices["fwd"].launcher
        assert (launcher and launcher.plan.candidate) == expected


def test_measuring_counts_the_host_where_calls_are_not_replayed(fake):
    first, second = ranking()[:2]
    fake.order.update(spans_us={first: 100, second: 300, "others": 900}, host_us={first: 800})
    assert seer_engines(run(measure=3, picks=False)) == {"fwd": first}
    assert seer_engines(run(measure=3, picks=False, replay=False)) == {"fwd": second}


def test_pytorchs_time_on_the_host_counts_only_for_many_kernels():
    pytorch, gain = shortlist.CallTime, shortlist.host_gain_us
    assert gain(0, pytorch(5, 35)) == 0
    assert gain(20, pytorch(100, 400)) == 300
    assert gain(20, pytorch(500, 400)) == 0
    assert gain(450, pytorch(300, 50)) == -400


def test_fp32_keeps_clear_of_winograd_for_5x5(fake):
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    fake.order.update(listed=["eng17", "eng18"], spans_us={"eng17": 10, "others": 20})
    for size, engine in ((3, "eng17"), (5, "eng18")):
        layer = seer.torch.optimize(nn.Conv2d(8, 8, size), measure=1, predictor=False)
        layer(torch.randn(2, 8, 12, 12)).sum().backward()
        assert seer_engines(layer)["wgrad"] == engine


def test_picks_that_cannot_be_saved_still_serve(fake):
    (fake.picks.parent / ".default.jsonl.lock").mkdir()
    with pytest.warns(UserWarning, match="cannot be saved"):
        assert seer_engines(run(measure=1))


@pytest.fixture
def compiled(monkeypatch):
    """The engines that cuDNN has compiled."""
    seen, plan = [], OperationGraph.plan

    def recording(graph, config):
        seen.extend([config.engine.number] * (RUNTIME_COMPILATION in config.notes))
        return plan(graph, config)

    monkeypatch.setattr(OperationGraph, "plan", recording)
    return seen


def test_an_engine_is_compiled_only_when_its_size_recurs(fake, compiled):
    layer, x = nn.Conv2d(96, 96, 3, padding=1, groups=96), torch.randn(64, 96, 56, 56)
    layer, x = layer.bfloat16(), x.bfloat16()
    fake.order.update(compiled=[5], spans_us={"eng5": 10, "others": 500})
    for basis in ("measured", "saved"):
        seer.torch.optimize(layer, rewrites=False)
        compiled.clear()
        with torch.no_grad():
            layer(x)
            assert not seer_engines(layer) and not compiled
            layer(x)
        (row,) = seer.torch.summary(layer).rows
        assert (row.candidate.split("_")[0], row.basis, compiled) == ("eng5", basis, [5])
    assert seer.torch.summary(layer).hits == 1


def test_dynamic_leaves_a_saved_compiled_winner_alone(fake):
    first = ranking()[0]
    fake.order.update(compiled=[engine_index(first)], spans_us={first: 10, "others": 30})
    run(measure=3)
    assert engine_index(seer_engines(run(measure=3, dynamic=True))["fwd"]) != engine_index(first)
    assert [line["candidate"] for line in saved(fake)] == [first]


def test_a_depthwise_layer_with_a_bias_must_also_gain_the_time_to_add_it(fake):
    fake.order["spans_us"], fake.pytorch_us = {"others": 20}, 48
    x = torch.randn(8, 32, 128, 128)  # Adding a bias to this takes 32 us.
    for bias in (False, True):
        layer = seer.torch.optimize(nn.Conv2d(32, 32, 1, groups=32, bias=bias), measure=1)
        fake.state.executed = []
        with torch.no_grad():
            layer(x)
        assert bool(seer_engines(layer)) == bool(fake.state.executed) == (not bias)
    assert "adds the bias" in reasons(layer)


def test_channels_last_stays_with_kernels_that_return_another_layout(fake, monkeypatch):
    monkeypatch.setattr(native, "uses_cudnn", lambda *_: False)
    layer = seer.torch.optimize(nn.Conv2d(8, 8, 3), measure=3)
    step(layer, torch.randn(4, 8, 20, 20).contiguous(memory_format=torch.channels_last))
    assert "does not run it in cuDNN" in reasons(layer)
    assert not fake.state.executed
