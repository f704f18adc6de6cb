"""Advice to slice a filter, to undo a dilation and to split a layer."""

import copy
import random

import pytest

from seer import Conv, network
from seer.core.problem import from_sizes
from seer.network import formulations
from seer.network.advice import nothing_to_suggest
from seer.prediction.lookup import choose_model

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tests.network import networks  # noqa: E402


def advice_of(subject, kind):
    return [item for item in network.advise(subject, "H100") if item.kind == kind]


def test_the_live_taps_are_those_that_get_a_gradient():
    rng, sliced = random.Random(0), 0
    for _ in range(300):
        size, taps, stride, step = (rng.randint(1, top) for top in (7, 6, 3, 4))
        pad, before = rng.randint(0, 9), rng.randint(0, size - 1)
        after = rng.randint(0, size - 1 - before)
        if size + 2 * pad < step * (taps - 1) + 1:
            continue
        conv = from_sizes([size], [taps], n=1, c=1, k=1, stride=stride, pad=pad, dilation=step)
        x = F.pad(torch.ones(1, 1, size - before - after), (before, after))
        weight = torch.ones(1, 1, taps, requires_grad=True)
        F.conv1d(x, weight, None, stride, pad, step).sum().backward()
        live = weight.grad.flatten().nonzero().flatten().tolist() or [0, taps - 1]
        assert formulations.live_taps(conv, [(before, after)]) == [range(live[0], live[-1] + 1)]
        if edit := formulations._sliced(conv, [(before, after)]):
            sliced += 1
            assert edit.conv.output_size == conv.output_size
    assert sliced > 30


@pytest.mark.parametrize(("size", "index"), [(20, "1:2, 1:2"), (40, None)])
def test_a_dilation_wider_than_the_input_leaves_only_the_centre(size, index):
    conv = from_sizes([size] * 2, [3, 3], n=32, c=1024, k=256, pad=24, dilation=24, dtype="fp16")
    found = advice_of(conv, "taps")
    assert [f"weight[..., {index}]" in item.message for item in found] == [True] * bool(index)
    assert all(item.value == "padding" and 0.5 < item.share < 8 / 9 + 0.05 for item in found)


@pytest.mark.parametrize(
    ("frames", "pad", "is_causal"), [(3, 1, True), (4, 1, False), (3, 0, False)]
)
def test_a_causal_layers_single_frame_is_advised_on_with_its_condition(frames, pad, is_causal):
    conv = from_sizes(
        [frames, 480, 640], [3] * 3, n=1, c=128, k=128, pad=(0, pad, pad), dtype="fp16"
    )
    found = [(item.value, item.message[:3]) for item in advice_of(conv, "taps")]
    assert found == [("causal", "if ")] * is_causal


@pytest.mark.parametrize("settings", [{}, {"value": 1.0}, {"mode": "replicate"}])
def test_a_traced_step_shows_which_frames_are_zeros(settings):
    module = networks.Calling(lambda x, layer: layer(F.pad(x, (1, 1, 1, 1, 2, 0), **settings)))
    module.layer = torch.nn.Conv3d(128, 128, 3, bias=False)
    trace = network.trace(module, (1, 128, 1, 480, 640), autocast="bf16", train=True)
    found = [(item.value, "[..., 2:3, :, :]" in item.message) for item in advice_of(trace, "taps")]
    assert found == [("padding", True)] * (not settings)


def test_phases_are_advised_only_where_dilation_is_slow():
    sizes = {"n": 8, "c": 256, "h": 64, "w": 64, "k": 256, "dilation": 3, "dtype": "bf16"}
    depthwise = Conv(**sizes, r=7, s=7, pad=9, groups=256, layout="nhwc")
    assert advice_of(depthwise, "phases")
    assert formulations._in_phases(depthwise).conv.n == 72
    assert formulations._in_phases(depthwise).conv.output_size == (22, 22)
    dense = network.advise(Conv(**sizes, r=3, s=3, pad=3, layout="nhwc"), "H100")
    assert "phases" in dense.tried and "phases" not in [item.kind for item in dense]


def test_a_quick_layer_is_promised_nothing_and_told_its_time():
    conv = Conv(n=1, c=1024, w=24, k=1024, s=4, pad=3, groups=1024, dtype="bf16")
    advice = network.advise(conv, "H100")
    assert not advice and 1 < advice.expected_us < 10
    assert f"about {advice.expected_us:.1f} us" in nothing_to_suggest(advice)


@pytest.mark.parametrize("pass_", ["fwd", "wgrad"])
@pytest.mark.parametrize("n", [240, 4000])
def test_a_split_names_the_largest_batch(n, pass_):
    conv = Conv(n=n, c=1, h=3000, w=3000, k=1, r=3, s=3, pad=1, dtype="fp16", pass_=pass_)
    (item,) = advice_of(conv, "split")
    assert (item.value, item.saving_us) == ("samples", 0) and "at most 238:" in item.message


def test_a_layer_that_no_algorithm_takes_is_to_be_split():
    model = copy.copy(choose_model("H100", None, "engine"))
    model.engines = None
    conv = Conv(n=9, c=64, h=2048, w=2048, k=64, r=3, s=3, dtype="fp16")
    assert [item.kind for item in network.advise(conv, model=model)] == ["split"]
