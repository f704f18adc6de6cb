"""The predicted step after `optimize`: its regions, layouts, engines and rewrites."""

import random

import pytest

from seer import network
from seer.network import layout_planning, optimizing
from seer.network.advice import advise
from seer.network.operators.lowering import FUSED
from seer.network.picking import WorkspaceLimits
from seer.network.report import predict_step
from seer.network.step_predictor import StepPredictor
from tests.parsing.shapes.helpers import SHARED, needs_shared

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from seer.torch.layouts.planning import convolutions_of  # noqa: E402
from seer.torch.layouts.recording import Recording  # noqa: E402
from tests.network import networks  # noqa: E402

LARGE = (128, 64, 56, 56)
BF16 = {"dtype": "bf16", "train": True}


def stages(count=3, stage=networks.block):
    return nn.Sequential(*(stage() for _ in range(count)))


def with_seer(module, sizes=LARGE, **options):
    return optimizing.optimized(StepPredictor("H100"), network.trace(module, sizes, **options))


def conversions(step):
    """Return the sizes of the copies that belong to no call of the network."""
    copies = [op.device_op.call for op in step.ops if op.host_calls and not op.forward_call]
    return [call.args[0].sizes for call in copies if call.name == "clone"]


def test_a_moved_network_takes_its_channels_last_time_and_the_conversions():
    report = network.predict(stages(), LARGE, "H100", **BF16)
    by_hand = network.predict(stages(), LARGE, "H100", layout="nhwc", **BF16)
    assert (report.channels_last, by_hand.channels_last) == (6, 0)
    assert by_hand.device_us_with_seer < report.device_us_with_seer < 0.8 * report.device_us
    assert report.device_us_with_seer < report.step_us_with_seer < 0.8 * report.step_us
    by_layer = sum(row.time_us_with_seer for row in report.layers)
    assert by_layer == pytest.approx(report.device_us_with_seer)
    # The input has no gradient, and the output has one.
    assert conversions(with_seer(stages(), **BF16)) == [LARGE] * 3


def test_the_advice_to_optimize_is_the_reports_saving_in_wall_time():
    trace = network.trace(stages(), LARGE, **BF16)
    report, advice = network.predict(trace, gpu="H100"), network.advise(trace, "H100")
    (item,) = [item for item in advice if "seer.torch.optimize" in item.message]
    assert item.kind == "optimize" and "6 convolutions channels-last" in item.message
    assert item.saving_us == pytest.approx(report.step_us - report.step_us_with_seer, rel=0.01)
    assert "optimize" not in network.advise(trace, "H100", deterministic=True).tried
    assert network.predict(trace, gpu="H100", workspace="1GiB").channels_last == 0


def test_a_step_that_waits_for_the_host_is_promised_nothing():
    trace = network.trace(stages(8), (8, 64, 56, 56), **BF16)
    report = network.predict(trace, gpu="H100")
    assert report.host_bound and report.step_us_with_seer > 0.99 * report.step_us
    assert "optimize" not in [item.kind for item in network.advise(trace, "H100")]


def test_accumulated_batches_each_pay_for_their_conversions():
    one, four = (network.predict(stages(), LARGE, "H100", accumulate=n, **BF16) for n in (1, 4))
    assert four.device_us_with_seer == pytest.approx(4 * one.device_us_with_seer, rel=0.05)


@pytest.mark.parametrize("compiled", [False, True])
def test_1d_layers_move_too(compiled):
    module = stages(4, lambda: nn.Sequential(nn.Conv1d(128, 128, 3, padding=1), nn.ReLU()))
    module = stages(3, lambda: module)
    step = with_seer(module, (32, 128, 16000), dtype="fp16", compile=compiled)
    assert step.moved == 12 and len(conversions(step)) == 2
    assert {(op.conv.h, op.conv.layout) for op in step.ops if op.conv} == {(1, "nhwc")}


@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(8, 64), lambda: nn.InstanceNorm2d(64)])
def test_group_and_instance_norms_run_on_seers_kernels(norm):
    module = stages(4, lambda: nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1), norm(), nn.ReLU(True)))
    step = with_seer(module, dtype="bf16")
    times_us = [
        us
        for op, us in zip(step.ops, step.times_us, strict=True)
        if op.device_op.call.name == FUSED
    ]
    moving_us = 3 * 2 * torch.Size(LARGE).numel() / 3.35e6
    assert len(times_us) == 4 and moving_us < min(times_us) <= max(times_us) < 1.7 * moving_us
    assert len(conversions(step)) == 2


def test_an_operator_that_needs_pytorchs_strides_costs_two_conversions():
    module = nn.Sequential(stages(), networks.Calling(lambda x: x.flip(2)), stages())
    assert len(conversions(with_seer(module, dtype="bf16"))) == 4


def test_a_rewrite_counts_and_is_named():
    layer = nn.Sequential(nn.Conv2d(3, 1024, 32, 32, bias=False))
    report = network.predict(layer, (256, 3, 224, 224), "H100", dtype="bf16")
    (row,) = report.layers
    assert row.pick.startswith("matmul=") and report.device_us_with_seer < report.device_us / 2


def test_an_engine_in_place_of_pytorchs_depthwise_kernel_leaves_the_bias_to_another():
    plain, biased = (
        network.predict(
            nn.Conv2d(192, 192, 3, 1, 1, groups=192, bias=bias), (64, 192, 96, 96), "H100"
        )
        for bias in (False, True)
    )
    assert plain.layers[0].default == "pytorch" and plain.layers[0].pick
    assert plain.device_us_with_seer < biased.device_us_with_seer <= biased.device_us


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    backward = forward


def remember(x, first, second):
    second.seen = x
    return second(first(x))


def frozen(x, first, second):
    with torch.no_grad():
        x = first(x)
    return second(x)


def in_float32(x, first, second):
    with torch.autocast("cpu", enabled=False):
        return second(first(x))


def chatty(x, first, second):
    print(end="")
    return second(first(x))


FORWARDS = {
    "plain": lambda x, first, second: second(first(x) + x),
    "unknown operator": lambda x, first, second: second(first(x).sort(2)[0]),
    "custom function": lambda x, first, second: second(Doubling.apply(first(x))),
    "random number": lambda x, first, second: second(first(x) * random.random()),
    **{function.__name__: function for function in (remember, frozen, in_float32, chatty)},
    "hook": lambda x, first, second: second(first(x)),
}


def proved_regions(recording, call):
    count = len(convolutions_of(recording.operations[call.start : call.end]))
    if count and not call.refusal and not isinstance(call.module, nn.Conv2d):
        return [count]
    return [count for inner in call.calls for count in proved_regions(recording, inner)]


def predicted_regions(trace):
    calls = [call for call in trace.traced.forward_calls if call.name == "convolution"]
    regions = [call.region for call in calls if call.region]
    return [regions.count(region) for region in dict.fromkeys(regions)]


@pytest.mark.parametrize("name", FORWARDS)
def test_regions_are_those_that_seer_torch_proves(name):
    module = networks.Calling(FORWARDS[name])
    module.first, module.second = networks.block(8), networks.block(8)
    if name == "hook":
        module.second.act.register_forward_hook(lambda *_: None)
    predicted = predicted_regions(network.trace(module, (2, 8, 6, 6), train=True))
    (recording := Recording()).run(module, (torch.ones(2, 8, 6, 6),), {})
    assert predicted == proved_regions(recording, recording.root)
    assert predicted == {"plain": [4], "hook": [2]}.get(name, [2, 2])


def test_checkpoints_hold_no_regions_and_compiled_blocks_have_one_each():
    assert predicted_regions(network.trace(stages(), LARGE, checkpoint="1", train=True)) == [2, 2]
    module = nn.Sequential(*stages(), nn.ReLU())
    for block in module[:2]:
        block.compile()
    assert predicted_regions(network.trace(module, LARGE)) == [2, 2, 2]


@needs_shared
def test_a_recorded_step_counts_layouts_and_says_what_it_assumes():
    report = network.predict(SHARED / "kineto/mi300-resnet18-ddp.json.gz", gpu="H100")
    assert report.channels_last == 20 and report.device_us_with_seer < 0.7 * report.device_us
    assert "does not show whether a hook" in report.warnings[-1]


def test_a_report_and_its_advice_share_one_plan(monkeypatch):
    plan, planned = layout_planning.plan_step, []
    monkeypatch.setattr(layout_planning, "plan_step", lambda *a: planned.append(a) or plan(*a))
    trace, predictor = network.trace(stages(1), LARGE, **BF16), StepPredictor("H100")
    assert predict_step(trace, predictor, WorkspaceLimits()).channels_last == 2
    assert "optimize" in advise(trace, predictor).tried and len(planned) == 1
