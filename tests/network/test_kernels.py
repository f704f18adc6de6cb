"""The kernels that PyTorch and Inductor launch for a step, and what they cost the host."""

from pathlib import Path

import pytest

from seer import network
from seer.network.operators import fit_times, tables
from seer.network.operators.lowering import FUSED
from seer.network.step_predictor import StepPredictor

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from tests.network.networks import Calling  # noqa: E402


def time_us(function, sizes, operator, **options):
    report = network.predict(Calling(function), sizes, "H100", **options)
    return sum(row.time_us for row in report.layers if row.operator == operator)


def generated_bytes(module, sizes, **options):
    calls = (op.device_op.call for op in network.trace(module, sizes, compile=True, **options).ops)
    return sum(x.args[0].bytes + x.results[0].bytes for x in calls if x.name == FUSED)


@pytest.mark.parametrize("batch", [1, 2])
def test_tokens_that_become_an_image_have_the_strides_of_real_tensors(batch):
    seen = []

    def forward(tokens, residual):
        image = tokens.transpose(1, 2).reshape(residual.shape)
        mixed = (image + residual) / 2
        results = image, mixed, mixed.relu(), mixed * mixed, residual + mixed
        results += tuple(F.interpolate(item, scale_factor=2.0) for item in results)
        seen.append([item.stride() for item in results])
        return results

    inputs = torch.ones(batch, 16, 8), torch.ones(batch, 8, 4, 4)
    forward(*inputs)
    network.trace(nn.Identity(), inputs, step=lambda _, *x: forward(*x))
    assert seen[0] == seen[1]


def test_wide_heads_lose_the_fast_kernels_of_attention():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    narrow, wide = (
        time_us(attend, (1, 512 // width, 8192, width), "attention", dtype="bf16")
        for width in (128, 512)
    )
    assert 2 * narrow < wide < 4 * narrow


def test_upsampling_from_few_pixels_has_a_slow_gradient_even_when_compiled():
    def gradient_us(side, **options):
        module = nn.Sequential(nn.Conv2d(8, 64, 1), nn.Upsample(64, mode="bilinear"))
        report = network.predict(module, (16, 8, side, side), "H100", train=True, **options)
        return sum(x.time_us for x in report.layers if x.operator == "upsample_bilinear2d_backward")

    assert gradient_us(1) > 10 * gradient_us(8) > 10 * gradient_us(32)
    assert gradient_us(1, compile=True) == gradient_us(1)


def test_compiling_drops_what_no_result_needs():
    module, sizes = Calling(lambda x: [x @ x, x @ x.T]), (256, 256)

    def products(**options):
        return sum(
            x.device_op.call.name == "mm" for x in network.trace(module, sizes, **options).ops
        )

    assert products(compile=True) == products(step=lambda model, x: model(x)[0]) == 2
    assert products(compile=True, step=lambda model, x: model(x)[0]) == 1
    assert products(compile=True, step=lambda model, x: model(x)[0].sum().item()) == 1


def test_a_batch_norm_is_stored_in_float32_for_the_mean_of_its_silu():
    def passes(activation):
        module = nn.Sequential(nn.BatchNorm2d(64), activation, nn.AdaptiveAvgPool2d(1))
        return generated_bytes(module, (32, 64, 32, 32), dtype="fp16") / (2 * 32 * 64 * 32 * 32)

    assert passes(nn.ReLU()) == pytest.approx(1, abs=0.01)
    assert passes(nn.SiLU()) == pytest.approx(3, abs=0.01)


def test_a_reduction_waits_for_the_statistics_that_it_needs():
    module = nn.Sequential(nn.BatchNorm2d(64, affine=False), nn.AdaptiveAvgPool2d(1))
    module.append(nn.Flatten()).append(nn.Linear(64, 1))
    size = 4 * 32 * 64 * 32 * 32
    assert generated_bytes(module, (32, 64, 32, 32), train=True) == pytest.approx(2 * size, 0.01)


def test_compiled_code_converts_filters_to_channels_last_in_every_step():
    layer, sizes, filter_bytes = nn.Conv2d(512, 512, 3, bias=False), (1, 512, 3, 3), 36 * 512**2
    assert generated_bytes(layer, sizes) == 2 * filter_bytes
    assert generated_bytes(layer, sizes, layout="nhwc") == 0


def test_narrow_groups_of_a_few_samples_waste_what_they_fetch_in_channels_last():
    module = nn.Sequential(nn.Conv2d(128, 128, 1, bias=False), nn.GroupNorm(32, 128))
    one, many = (generated_bytes(module, (n, 128, 64, 64), dtype="bf16") / n for n in (1, 16))
    assert one - many == pytest.approx(7 * 2 * 128 * 64 * 64, 0.01)


def test_a_compiled_grid_sample_reads_only_what_it_samples():
    def sample(_, x, grid):
        return F.grid_sample(x, grid, align_corners=True)

    inputs = torch.empty(4, 8, 512, 512, device="meta"), torch.empty(4, 8, 8, 2, device="meta")
    assert generated_bytes(nn.Identity(), inputs, step=sample) == 4 * 4 * 8 * 8 * (4 * 8 + 2 + 8)


def test_the_shipped_host_costs_are_those_that_the_measured_steps_give():
    fitted = fit_times._fit_host_costs(
        tables.read(Path(__file__).parents[2] / "data/h100/operators")
    )
    assert StepPredictor("H100").operator_model.host_us == pytest.approx(fitted, rel=0.02)


def test_the_host_pays_more_for_a_launch_than_for_a_view_and_most_for_cudnn():
    def host_us(function):
        module = Calling(lambda x: [x + 1, *(function(x) for _ in range(100))])
        return network.predict(module, (1, 8, 1, 1), "H100").host_us

    weight = torch.ones(8, 8, 1, 1)
    view, launch = host_us(lambda x: x.mT), host_us(torch.neg)
    assert 2 * view < launch < host_us(lambda x: F.conv2d(x, weight)) / 2
