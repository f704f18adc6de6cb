"""When layouts are timed, what is chosen, and how that is saved. The GPU is faked."""

import gc
import importlib.util
import itertools
import json
import pickle
import sys
import time
import traceback
import weakref
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import seer.torch
from seer.core import torch_private
from seer.core.errors import SeerError
from seer.cuda import nvrtc
from seer.plans.builder import EngineRefusedError, PlanBuilder
from seer.prediction.layouts import Cost
from seer.torch import native, selector, shortlist
from seer.torch.layouts import compiled, engines, entry, trials
from seer.torch.layouts.graph import leaves, mapped
from seer.torch.selection.choosing import EngineChooser
from tests.conftest import FAKES
from tests.torch.layout_fakes import clock, device, kernels  # noqa: F401
from tests.torch.regions import (  # noqa: F401
    LAYERS,
    STEPS,
    Pair,
    assert_same,
    case,
    conv,
    moved,
    region_reasons,
    run_both,
    run_pass,
    step,
)

pytestmark = pytest.mark.usefixtures("clock")


def chain():
    return nn.Sequential(conv(), nn.BatchNorm2d(8), conv(size=5), nn.Tanh(), conv())


def chosen(**settings):
    plain, optimized, x = case("cpu", chain(), **settings)
    run_both(plain, optimized, x)
    return optimized


@pytest.mark.parametrize(
    ("times", "convolutions", "conversions"),
    [
        ({}, 3, 2),
        ({"batch_norm": (100, 250)}, 3, 2),
        ({"batch_norm": (100, 400)}, 3, 4),
        ({"8x8x5x5": (4000, 4500)}, 2, 4),
        ({"conversion": (2500, 2500), "batch_norm": (100, 3000)}, 0, 0),
    ],
)
def test_the_plan_counts_conversions_and_what_lies_between(clock, times, convolutions, conversions):  # noqa: F811
    clock.us = times | {word: us for word, us in clock.us.items() if word not in times}
    (row,) = seer.torch.summary(chosen()).regions
    assert (row.channels_last, row.conversions, row.basis) == (
        convolutions,
        conversions,
        "measured",
    )
    assert bool(row.reason) == (not convolutions)


@pytest.mark.parametrize(("host_us", "is_taken"), [(100, True), (5000, False)])
def test_host_time_is_added_only_while_the_device_hides_it(clock, host_us, is_taken):  # noqa: F811
    clock.host_us = {"conversion": (300, 300), "conv2d": (host_us, host_us), "": (1, 1)}
    assert bool(moved(chosen())) == is_taken


def test_a_stall_of_the_host_changes_no_plan(clock):  # noqa: F811
    clock.host_us = {"conv2d": (5000, 50_000), "": (1, 1)}
    assert moved(chosen()) == {"": 3}


class Streaming(nn.Module):
    """Each layer replaces what it has kept of the last call, or uses it up."""

    def __init__(self, pops):
        super().__init__()
        self.layers, self.pops = nn.ModuleList(conv(size=1) for _ in range(12)), pops

    def forward(self, x, kept):
        results = []
        for i, layer in enumerate(self.layers):
            x = layer(x + (kept.pop() if self.pops else kept[i]))
            if self.pops:
                results.append(x.tanh())
            else:
                kept[i] = x.tanh()
        return x, results


@pytest.mark.parametrize("pops", [False, True])
@pytest.mark.parametrize("gains", [False, True])
def test_a_tensor_that_a_call_removes_from_a_list_is_freed_then(clock, gains, pops):  # noqa: F811
    def run(model):
        with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
            kept = [x + i for i in range(12)]
            y, results = model(x, kept)
        events = sorted(profile.profiler.kineto_results.events(), key=lambda item: item.start_ns())
        sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
        return [y, *results, *kept], max(itertools.accumulate(sizes)) / x.nbytes

    clock.us = {"conversion": (1, 1), "conv": (4000, 2000 if gains else 4000), "": (100, 100)}
    settings = {"predictor": False, "rewrites": False}
    plain, optimized, x = case("cpu", Streaming(pops), (2, 8, 32, 32), **settings)
    for number in range(STEPS + 1):
        (results, peak), (expected, plain_peak) = run(optimized), run(plain)
        assert_same(results, expected, 5e-3)
        assert number == 2 or peak < plain_peak + 5  # The third call times operators.
    assert bool(moved(optimized)) == gains


def replace_each(kept, i, y):
    kept[i] = y


def replace_at_the_end(kept, i, y):
    if i == 3:
        kept[:] = [y] * 4


def keep_pairs(kept, i, y):
    kept[i] = (y, i)


def write_in_place(kept, i, y):
    kept[i].copy_(y)


def drop_each(kept, i, y):
    kept[i] = None


def drop_and_append(kept, i, y):
    kept.insert(i, kept.pop(i) + y)
    kept.append("seen")


class LookingUp(nn.Module):
    """It fails halfway if its index is out of range, as it would if memory ran out there."""

    def __init__(self, update):
        super().__init__()
        self.layers, self.update = nn.ModuleList(conv() for _ in range(4)), update
        self.table = nn.Embedding(2, 5)

    def forward(self, x, kept, index):
        for i, layer in enumerate(self.layers):
            x = layer(x + kept[i]).tanh()
            self.update(kept, i, x)
            if i == 1:
                x = x + self.table(index)
        return x


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize(
    "update",
    [replace_each, replace_at_the_end, keep_pairs, write_in_place, drop_each, drop_and_append],
)
def test_an_error_leaves_a_list_as_the_models_own_code_does(update, has_gradient):
    def run(model, index):
        first = x + 1
        kept, y = [first, x + 2, first, x + 3], None
        with torch.set_grad_enabled(has_gradient), suppress(IndexError):
            y = model(first, kept, torch.tensor([index]))
        assert (y is None) == (index == 2)
        return [y, kept]

    plain, optimized, x = case("cpu", LookingUp(update))
    for index in (0, 1, 0, 2, 1):
        results, expected = run(optimized, index), run(plain, index)
        assert mapped(type, results) == mapped(type, expected)
        assert_same(*(list(leaves(item, torch.Tensor)) for item in (results, expected)), 5e-3)
    assert moved(optimized) == {"": 4}


def test_a_replay_calls_no_module_and_a_refusal_leaves_no_entry_inside(clock):  # noqa: F811
    def frames(model):
        names = []
        sys.setprofile(
            lambda frame, event, _: event == "call" and names.append(frame.f_code.co_qualname)
        )
        try:
            model(x.detach().requires_grad_())
        finally:
            sys.setprofile(None)
        return names

    plain, optimized, x = case("cpu", nn.Sequential(Pair(), Pair()), picks=False)
    run_both(plain, optimized, x)
    assert "Pair.forward" not in frames(optimized)
    clock.us = {"": (100, 100)}
    optimized.load_state_dict(plain.state_dict())
    run_both(plain, seer.torch.optimize(optimized, picks=False), x)
    names = frames(optimized)
    assert (names.count("Pair.forward"), names.count("Entry.__call__")) == (2, 1)


def test_a_restart_times_nothing_even_with_a_damaged_line(fake, clock):  # noqa: F811
    first = seer.torch.summary(chosen()).regions
    path = fake.picks.with_suffix(".layouts.jsonl")
    lines = path.read_text().splitlines()
    assert [json.loads(line)["operator"] for line in lines] == clock.timed
    assert len(set(clock.timed)) == len(clock.timed)
    clock.timed.clear()
    (row,) = seer.torch.summary(chosen(measure=0)).regions
    assert (row.basis, row.time_us, clock.timed) == ("saved", first[0].time_us, [])
    path.write_text("\n".join([*lines[1:], lines[0][:30]]))
    assert moved(chosen()) == {"": 3} and len(clock.timed) == 1
    assert moved(chosen(measure=0)) == {"": 3}


def test_saved_times_hold_for_their_own_settings_only(fake, clock):  # noqa: F811
    chosen()
    count = len(clock.timed)
    with torch.autocast("cpu", torch.bfloat16):
        _, optimized, x = case("cpu", chain())
        for _ in range(STEPS):
            step(optimized, x)
    assert len(clock.timed) >= 2 * count


@pytest.mark.parametrize("settings", [{"measure": 0}, {"layouts": False}, {"dynamic": True}])
def test_some_options_time_nothing(clock, settings):  # noqa: F811
    optimized = chosen(**settings)
    assert not clock.timed and not moved(optimized)
    assert ("nothing may be timed" in region_reasons(optimized)) == ("measure" in settings)


@pytest.mark.filterwarnings("ignore:seer. a CUDA graph")
def test_nothing_is_timed_during_a_capture(fake, clock):  # noqa: F811
    plain, optimized, x = case("cpu", chain())
    run_both(plain, optimized, x, steps=2)
    fake.capturing = True
    run_both(plain, optimized, x)
    assert not clock.timed
    fake.capturing = False
    run_both(plain, optimized, x, steps=1)
    assert moved(optimized) == {"": 3}


def test_without_memory_for_timing_the_layout_stays(fake):
    fake.order["unused_bytes"] = 1000
    assert "too little memory" in region_reasons(chosen())


def test_a_kernel_that_is_wrong_in_channels_last_is_not_used(monkeypatch):
    def wrong(x, *arguments, right=torch.batch_norm):
        return right(x, *arguments) * (1 if x.is_contiguous() else 2)

    monkeypatch.setattr(torch, "batch_norm", wrong)
    assert seer.torch.summary(chosen()).regions[0].conversions == 4


def test_a_failure_in_planning_is_a_warning(monkeypatch):
    monkeypatch.setattr(trials, "measure", lambda run: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert "ZeroDivisionError" in region_reasons(chosen())


def test_sizes_that_keep_changing_are_recorded_ever_more_rarely(monkeypatch):
    monkeypatch.setattr(entry, "_RECORDINGS_PER_DOUBLING", 2)
    _, optimized, _ = case("cpu", chain())
    for width in range(4, 12):
        for _ in range(2):
            optimized(torch.ones(1, 8, 4, width))
    assert len(seer.torch.summary(optimized).regions) == 2


def test_an_error_of_the_model_reaches_the_user_and_ends_the_recording():
    _, optimized, x = case("cpu", chain())
    for _ in range(STEPS):
        with pytest.raises(RuntimeError, match="channels"):
            optimized(x[:, :3])
    assert sys.getprofile() is None and not torch_private.is_intercepted()


def test_attention_keeps_its_fast_path_while_a_call_is_recorded():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, layer = Pair(1), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)

        def forward(self, x):
            padding = torch.arange(9).expand(2, 9) > 5
            return self.encoder(self.stem(x).mT, src_key_padding_mask=padding)

    plain, optimized, x = case("cpu", Encoder().eval(), (2, 8, 9))
    with torch.no_grad():
        for _ in range(STEPS):
            assert_same([optimized(x)], [plain(x)])
    assert moved(optimized) == {"stem": 2}


def test_a_compiled_layer_is_not_compiled_again_by_a_recording():
    torch.compiler.reset()
    graphs = []
    layer = torch.compile(nn.Tanh(), backend=lambda graph, _: graphs.append(graph) or graph)
    _, optimized, x = case("cpu", nn.Sequential(Pair(), Pair()))
    optimized.append(layer)
    for _ in range(STEPS):
        optimized(x)
    assert len(graphs) == 1 and moved(optimized).keys() == {"0", "1"}


def test_a_part_that_is_compiled_after_the_replays_began_runs_compiled():
    torch.compiler.reset()
    graphs = []
    plain, optimized, x = case("cpu", nn.Sequential(Pair(), Pair()))
    run_both(plain, optimized, x)
    optimized[0].compile(backend=lambda graph, _: graphs.append(graph) or graph)
    run_both(plain, optimized, x, steps=1)
    assert len(graphs) == 1
    run_both(plain, optimized, x)
    assert len(graphs) == 1 and moved(optimized)["1"] == 2


def test_ddp_gets_gradients_with_its_buckets_strides(tmp_path, capfd, monkeypatch):
    # The fakes' metadata of PyTorch would hide the entry point through which it finds Gloo.
    monkeypatch.setattr(sys, "path", sorted(sys.path, key=lambda path: path == str(FAKES / "site")))
    plain, optimized, x = case("cpu", nn.Sequential(Pair(), Pair()))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        models = [nn.parallel.DistributedDataParallel(model) for model in (optimized, plain)]
        for _ in range(STEPS + 1):
            for model in models:
                model.zero_grad()
                model(x).square().sum().backward()
            assert_same(*([item.grad for item in model.parameters()] for model in models))
    finally:
        torch.distributed.destroy_process_group()
    assert moved(optimized) == {"": 4} and "strides" not in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore")
def test_observers_for_quantization_see_every_call():
    quantization = pytest.importorskip("torch.ao.quantization")
    plain, optimized, x = case("cpu", chain().eval())
    run_both(plain, optimized, x)
    for model in (plain, optimized):
        model.qconfig = quantization.default_qconfig
        quantization.prepare(model, inplace=True)
        for scale in range(1, STEPS + 1):
            model(x * scale)
    assert_same(*([model[2].activation_post_process.max_val] for model in (optimized, plain)))


def test_measuring_takes_the_least_time_and_doubts_an_outlier(fake, monkeypatch):
    monkeypatch.setattr(trials, "measure", MEASURE)
    monkeypatch.setattr(trials, "time", SimpleNamespace(perf_counter=lambda: 0.0))

    def measured(*times_us):
        times = iter(times_us)
        cost, is_steady = trials.measure(
            lambda: setattr(fake.state, "now", fake.state.now + 1000 * next(times))
        )
        assert next(times, None) is None and isinstance(cost, Cost)
        return cost.device_us, is_steady

    assert measured(210, 200) == measured(500, 210, 200) == (200, True)
    assert measured(2000, 3000, 4000, 5500, 7000) == (2000, False)


MEASURE = trials.measure


def test_the_compilers_cache_key_holds_seers_settings():
    keys = []

    def backend(graph, inputs):
        current = torch_private.graph_pass()
        keys.append((current.uuid(), pickle.dumps(current)))
        return graph

    importlib.import_module(torch_private.COMPILER_ENTRY)
    for settings in ({}, {}, {"layouts": False}, {"measure": 0}):
        torch.compiler.reset()
        _, optimized, x = case("cpu", chain(), **settings)
        torch.compile(optimized, backend=backend)(x)
    assert keys[0] == keys[1]
    assert [len(set(column)) for column in zip(*keys, strict=True)] == [3, 3]


def test_a_users_graph_pass_still_runs_and_comes_back(run_pass, request):  # noqa: F811
    torch_private.set_graph_pass((graphs := []).append)
    request.addfinalizer(lambda: torch_private.set_graph_pass(None))
    plain, optimized, x = case("cpu", chain())
    run_both(plain, torch.compile(optimized, backend=run_pass), x, steps=1)
    assert len(graphs) == 1 and moved(optimized) == {"0": 3}
    assert isinstance(torch_private.graph_pass(), compiled.LayoutPass)
    seer.torch.restore(optimized)
    assert torch_private.graph_pass() == graphs.append


@pytest.mark.filterwarnings("error:seer")
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_a_compiled_transform_keeps_pytorchs_layout_without_a_warning(run_pass, transform):  # noqa: F811
    def function(model):
        return transform(lambda given: model(given).square().sum())

    plain, optimized, x = case("cpu", nn.Sequential(conv(), nn.Tanh(), conv()))
    result = torch.compile(function(optimized), backend=run_pass, fullgraph=True)(x)
    assert_same([result], [function(plain)(x)], 5e-3)
    assert not moved(optimized)


def test_the_pass_is_set_only_when_the_compiler_is_imported(run_pass, monkeypatch):  # noqa: F811
    torch_private.set_graph_pass(None)
    monkeypatch.delitem(sys.modules, torch_private.COMPILER_ENTRY)
    model = seer.torch.optimize(conv())
    assert torch_private.graph_pass() is None
    importlib.util.find_spec(torch_private.COMPILER_ENTRY)
    assert isinstance(torch_private.graph_pass(), compiled.LayoutPass)
    seer.torch.restore(model)
    assert compiled._watcher not in sys.meta_path


def test_engines_are_timed_by_the_third_step_and_only_in_the_chosen_layout(fake):
    _, optimized, x = case("cpu", chain(), predictor=False, rewrites=False)
    for _ in range(3):
        step(optimized, x)
    picks = [json.loads(line) for line in fake.picks.read_text().splitlines()]
    assert len(picks) == 6 and {pick["layout"] for pick in picks} == {"nhwc"}


@pytest.mark.parametrize("name", LAYERS)
def test_a_trial_knows_the_calls_that_its_convolution_makes(name, monkeypatch):
    expected, made, route = set(), set(), selector.EngineSelector.route

    def noting(self, call):
        is_real = "dispatch" in sys._getframe(1).f_globals["__name__"]
        (made if is_real else expected).update(() if call.refusal else call.problems(True))
        return route(self, call)

    monkeypatch.setattr(selector.EngineSelector, "route", noting)
    make, rank = LAYERS[name]
    plain, optimized, x = case("cpu", nn.Sequential(make()), (2, 8, 8, 7, 6)[: rank + 2])
    run_both(plain, optimized, x, steps=3)
    assert {problem.layout for problem in expected} == {"nchw", "nhwc"}
    assert expected <= made


def test_compiled_picks_run_in_the_trials(fake, clock, monkeypatch):  # noqa: F811
    def predict(self, builders, is_dynamic):
        picks = [shortlist.RankedEngine("eng0", 10.0, 500.0, compiled=True)]
        is_last = builders[0].problem.layout == "nhwc"
        return [shortlist.Shortlist(picks * is_last, "", "predicted", 600.0)] * len(builders)

    def measure(runs, made_up=trials.measure):
        before = len(fake.state.executed)
        runs()
        ran_by_seer.append(len(fake.state.executed) - before)
        return made_up(runs)

    ran_by_seer = []
    monkeypatch.setattr(EngineChooser, "predict", predict)
    monkeypatch.setattr(trials, "measure", measure)
    for basis in ("measured", "saved"):
        summary = seer.torch.summary(chosen(rewrites=False))
        assert summary.regions[0].basis == basis
        assert {row.candidate for row in summary.rows} == {"eng0"}
    assert [count for count in ran_by_seer if count] == [3, 3]


@pytest.mark.parametrize(("kernel_us", "is_spared"), [(5, True), (5000, False)])
def test_a_moved_depthwise_layer_is_spared_compiling_unless_that_loses(
    fake, monkeypatch, kernel_us, is_spared
):
    def kernel(x, w, *arguments, real=native.forward_kernel()):  # noqa: B008
        is_fake_cudnn = any("fake_cudnn" in item.filename for item in traceback.extract_stack())
        met_by_pytorch.append(not x.is_contiguous() and not is_fake_cudnn)
        return real(x, w, *arguments)

    met_by_pytorch = []
    monkeypatch.setattr(native, "forward_kernel", lambda: kernel)
    fake.order.update(listed=["eng5", "eng0"], compiled=[5])
    fake.order.update(spans_us={"eng5": 10, "others": 900}, kernel_us=kernel_us)
    model = nn.Sequential(conv(channels=64, groups=64, bias=False)).bfloat16()
    for basis in ("measured", "saved"):
        plain, optimized, x = case("cpu", model, (8, 64, 28, 28))
        with torch.no_grad():
            for _ in range(STEPS):
                assert_same([optimized(x.bfloat16())], [plain(x.bfloat16())], 3e-2)
        (row,) = seer.torch.summary(optimized).rows
        assert row.problem.layout == "nhwc"
        assert (row.basis == basis and row.candidate != "pytorch") == is_spared
        assert any(met_by_pytorch) != is_spared


def run_depthwise(fake, **settings):
    """Return a model whose depthwise layer cuDNN would compile, and references to its inputs."""
    fake.order.update(compiled=[5], spans_us={"eng5": 10, "others": 900}, kernel_us=5)
    model = nn.Sequential(conv(channels=64, groups=64)).bfloat16()
    plain, optimized, x = case("cpu", model, (8, 64, 28, 28), **settings)
    inputs = []
    with torch.no_grad():
        for _ in range(STEPS):
            inputs.append(weakref.ref(given := x.bfloat16()))
            assert_same([optimized(given)], [plain(given)], 3e-2)
    assert moved(optimized) == {"": 1}
    return optimized, inputs


def test_a_depthwise_layer_moves_although_no_precompiled_engine_can_run_it(fake, monkeypatch):
    def build(builder, name, real=PlanBuilder.build):
        if builder.is_precompiled:
            raise EngineRefusedError("cuDNN refuses it")
        return real(builder, name)

    monkeypatch.setattr(PlanBuilder, "build", build)
    fake.order.update(listed=["eng5"])
    run_depthwise(fake)


def test_a_kernel_that_cannot_be_compiled_keeps_no_tensor_alive(fake, monkeypatch):
    def fail(*_):
        raise SeerError("NVRTC could not be loaded")

    monkeypatch.setattr(nvrtc, "cached_cubin", fail)
    fake.order.update(listed=["eng5", "eng0"])
    model, inputs = run_depthwise(fake)
    inputs.append(weakref.ref(model))
    del model
    gc.collect()
    assert nvrtc.start_compiling.cache_info().currsize and not any(
        ref() is not None for ref in inputs
    )


def test_the_summary_counts_a_saved_precompiled_pick(fake):
    fake.order.update(listed=["eng5", "eng0"])
    run_depthwise(fake)
    summary = seer.torch.summary(run_depthwise(fake, measure=0)[0])
    assert [(row.candidate, row.basis) for row in summary.rows] == [("depthwise=direct", "saved")]
    assert summary.hits == 1


@pytest.mark.parametrize(
    ("default_us", "is_timed"), [((9000, 4000), True), ((9000, 90), False), ((4000, 9000), True)]
)
def test_a_layout_does_not_lose_by_an_engine_that_timing_replaces(
    fake,
    clock,  # noqa: F811
    monkeypatch,
    default_us,
    is_timed,
):
    """The default layout is the faster, but only on engines that have to be timed."""

    def measure(runs, made_up=trials.measure):
        cost, _ = made_up(runs)
        before = len(fake.state.executed)
        is_default = runs()[0].is_contiguous()
        is_seers = len(fake.state.executed) > before
        return cost._replace(device_us=200.0 if is_default else 900.0) if is_seers else cost, True

    monkeypatch.setattr(engines, "PROMISING_SHARE", PROMISING_SHARE)
    monkeypatch.setattr(trials, "measure", measure)
    monkeypatch.setattr(
        EngineChooser,
        "predict",
        lambda _, builders, is_dynamic: [shortlist.Shortlist()] * len(builders),
    )
    fake.order["spans_us"] = {"others": 10}
    clock.us = {"conversion": (10, 10), "conv": default_us}
    plain, optimized, x = case("cpu", nn.Sequential(conv()), rewrites=False)
    run_both(plain, optimized, x, steps=3, tolerance=5e-3)
    picks = [json.loads(line) for line in fake.picks.read_text().splitlines()]
    assert ("nchw" in {pick["layout"] for pick in picks}) == is_timed
    assert bool(moved(optimized)) != is_timed


PROMISING_SHARE = engines.PROMISING_SHARE


def test_what_pytorch_compiles_for_a_trial_is_kept_and_is_not_counted_as_timing(monkeypatch):
    def samples(runs, real=trials._Runs.samples):
        call = next(iter(runs._side.calls), None)
        skew_s[0] += 100 * bool(call and call.channels_last and call.parameters.groups > 1)
        return real(runs)

    def grad(results, inputs, *arguments, real=torch.autograd.grad, **options):
        threads.add((inputs[-1].shape[1:], torch.autograd.is_multithreading_enabled()))
        return real(results, inputs, *arguments, **options)

    skew_s, threads = [0], set()
    clock_s = SimpleNamespace(monotonic=lambda: time.monotonic() + skew_s[0])
    monkeypatch.setattr(trials, "time", clock_s)
    monkeypatch.setattr(trials._Runs, "samples", samples)
    monkeypatch.setattr(torch.autograd, "grad", grad)
    model = nn.Sequential(conv(groups=8, bias=False), conv(bias=False))
    _, optimized, x = case("cpu", model)
    for _ in range(3):
        optimized(x)
    assert skew_s == [100] and selector.budget.spent_s < 100
    assert {((1, 3, 3), True), ((8, 3, 3), False)} <= threads
