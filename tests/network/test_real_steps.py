"""Steps as people run them: autocast, optimizers, checkpoints, compiling, and their memory."""

import json
from dataclasses import astuple
from functools import partial

import pytest

import seer
from seer import InputError, network
from seer.network.memory import needed_bytes, usable_bytes
from seer.network.step_predictor import StepPredictor
from seer.network.workloads import StepChange
from tests.conftest import assert_refused

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from tests.network import networks  # noqa: E402

HERE = "tests.network.networks"
LARGE = (64, 64, 56, 56)


def predict(module, sizes=LARGE, **options):
    return network.predict(module, sizes, "H100", **options)


def calls(report, operator):
    return sum(row.calls for row in report.layers if row.operator == operator)


def conv_dtypes(report):
    return {row.problem.dtype for row in report.layers if row.problem}


def test_autocast_inside_a_model_is_the_same_as_the_option():
    inside = predict(networks.Autocasting())
    outside = predict(nn.Conv2d(64, 64, 3, padding=1), autocast=torch.float16)
    assert inside.layers == outside.layers and calls(inside, "_to_copy") == 3
    assert conv_dtypes(inside) == {"fp16"} and "fp16 autocast" in inside.includes
    assert seer.shapes(networks.Autocasting(), LARGE)[0].conv.dtype == "fp16"
    advice = network.advise(network.trace(networks.Autocasting(), LARGE), "H100")
    assert "precision" not in advice.tried
    assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")


def test_autocast_follows_the_rules_for_cuda():
    seen = {}

    def forward(x, linear, attention):
        y = linear(linear(x))
        with torch.autocast(x.device.type, enabled=False):
            seen["off"] = linear(x)
        seen.update(linear=y, softmax=y.softmax(-1), square=y**2, relu=y.relu(), product=y @ y.mT)
        seen.update(norm=nn.functional.layer_norm(y, (64,)), attention=attention(x, x, x)[0])

    module = networks.Calling(forward)
    module.linear, module.attention = nn.Linear(64, 64), nn.MultiheadAttention(64, 4)
    report = predict(module, (8, 16, 64), autocast="bf16")
    in_16_bits = {name for name, tensor in seen.items() if tensor.dtype == torch.bfloat16}
    assert in_16_bits == {"linear", "relu", "product", "attention"}
    # The input, the weight and the bias are cast for the first call, and nothing for the second.
    assert [r.calls for r in report.layers if (r.layer, r.operator) == ("linear", "_to_copy")] == [
        3
    ]


def test_an_autocast_that_pytorch_has_turned_off_is_warned_of():
    with pytest.warns(UserWarning, match="CUDA"):
        decorated = torch.autocast("cuda")(lambda x: x @ x)
    warnings = predict(networks.Calling(decorated), (64, 64)).warnings
    assert any("name the network as file.py:factory" in line for line in warnings)


@pytest.mark.parametrize(("optimizer", "states"), [(None, 0), ("sgd", 1), ("adamw", 2)])
def test_the_peak_is_split_five_ways(optimizer, states):
    layers = nn.Sequential(*(nn.Linear(4096, 4096, False, device="meta") for _ in range(3)))
    layers[0].requires_grad_(False)
    report = predict(layers, (512, 4096), train=True, autocast="bf16", optimizer=optimizer)
    size, memory = 4 * 4096**2, report.memory
    assert astuple(memory)[:3] == (3 * size, 2 * size, 2 * size * states)
    assert min(astuple(memory)[3:]) > 0 and sum(astuple(memory)) == report.peak_bytes
    update_us = sum(total.time_us for total in report.kinds if total.name == "optimizer")
    passes = states and 3 + 2 * states
    assert update_us == pytest.approx(passes * 2 * size / 2.9e6, rel=0.1)
    assert ("loss: cross_entropy" in report.includes) == bool(optimizer)
    assert ("no optimizer" in report.includes) == (not optimizer)


def test_accumulation_repeats_all_but_the_update():
    one, four = (
        predict(networks.classifier(), train=True, optimizer="adam", accumulate=n) for n in (1, 4)
    )
    assert calls(four, "convolution_fwd") == 16 and calls(four, "_fused_adam_") == 1
    assert four.device_us == pytest.approx(4 * one.device_us, rel=0.03)
    assert four.samples_per_s == pytest.approx(one.samples_per_s, rel=0.03)
    assert four.peak_bytes == pytest.approx(one.peak_bytes, rel=0.03)


@pytest.mark.parametrize("names", [True, "Sequential", ["?"]])
def test_checkpoints_trade_time_for_memory(names):
    module = nn.Sequential(*(networks.block().append(nn.Dropout()) for _ in range(6)))
    plain, saving = (
        predict(module, train=True, autocast="bf16", checkpoint=value) for value in (False, names)
    )
    assert "6 checkpointed modules" in saving.includes and conv_dtypes(saving) == {"bf16"}
    assert saving.device_us > 1.15 * plain.device_us
    assert saving.memory.activations < 0.7 * plain.memory.activations


def test_a_step_function_is_traced_and_its_optimizer_is_left_alone():
    module = networks.classifier()
    optimizer = torch.optim.AdamW(module.parameters())
    module(torch.ones(2, 64, 4, 4)).sum().backward()
    before = module[-1].weight.clone()

    def step(model, x):
        networks.logged_step(model, x)
        optimizer.step()

    report = predict(module, train=True, step=step)
    assert {"foreach AdamW", "bf16 autocast", "your step function"} <= set(report.includes)
    assert calls(report, "convolution_wgrad") == 4
    assert report.memory.optimizer == 2 * report.memory.gradients > 0
    assert torch.equal(before, module[-1].weight) and optimizer.param_groups
    with pytest.raises(InputError, match="weights outside the module"):
        predict(module, train=True, step=lambda _, x: module(x).sum().backward())
    with pytest.raises(InputError, match="leave out --optimizer"):
        predict(module, train=True, step=step, optimizer="sgd")


def test_wall_time_is_that_of_the_slower_of_the_host_and_the_gpu():
    small, large = (predict(networks.classifier(), (n, 64, 56, 56), train=True) for n in (1, 256))
    assert small.step_us == pytest.approx(small.host_us) and small.step_us > 2 * small.device_us
    assert large.device_us < large.step_us < 1.03 * large.device_us
    assert all(item.low_us < item.step_us < item.high_us for item in (small, large))


def test_reading_a_value_keeps_the_host_from_running_ahead():
    def step(model, x, read):
        for _ in range(50):
            x[0, 0, 0].neg()
        total = model(x).sum()
        return read(total)

    free, waiting, synchronized = (
        predict(networks.block(), (256, 64, 56, 56), step=lambda *a, read=read: step(*a, read))
        for read in (id, torch.Tensor.item, lambda _: torch.cuda.synchronize())
    )
    assert waiting.step_us > free.step_us + 500 and waiting.device_us == free.device_us
    assert synchronized.step_us == waiting.step_us


def test_kernels_on_several_streams_count_once():
    layer = nn.Conv3d(128, 128, 3, padding=1, groups=128, bias=False)
    trace = network.trace(layer, (2, 128, 24, 24, 24), dtype="bf16", layout="nhwc", train=True)
    wgrad = StepPredictor("H100").estimate(trace.ops)[-1]
    # cuDNN runs each group by itself here, and the kernels add up to seven times the call.
    assert wgrad.default.estimate.launches > 128 and wgrad.in_step_factor < 2


def test_a_compiled_model_gets_the_compiled_time():
    options = {"train": True, "autocast": "bf16"}
    eager, compiled = (predict(networks.classifier(), compile=on, **options) for on in (0, 1))
    assert (eager.includes[-1], compiled.includes[-1]) == ("eager", "compiled")
    assert eager.device_us / 4 < compiled.device_us < 0.8 * eager.device_us
    assert 0.5 * eager.peak_bytes < compiled.peak_bytes <= eager.peak_bytes
    assert any("torch.compile generates" in line for line in compiled.warnings)
    in_place, by_forward, in_part = (networks.classifier() for _ in range(3))
    in_place.compile(backend="eager")
    by_forward.forward = torch.compile(by_forward.forward, backend="eager")
    for module in (torch.compile(networks.classifier(), backend="eager"), in_place, by_forward):
        assert predict(module, **options).layers == compiled.layers
    in_part[1] = torch.compile(in_part[1], backend="eager")
    report = predict(in_part, **options)
    assert report.includes[-1] == "compiled in part" and "1.first" in {
        r.layer for r in report.layers
    }
    assert compiled.device_us < report.device_us < eager.device_us


def test_a_chain_of_elementwise_operators_is_one_kernel():
    module = networks.Calling(lambda x: (x.sin() * x + 1).relu().tanh())
    (row,) = predict(module, compile=True).layers
    moved_bytes = 2 * 4 * 64**2 * 56**2
    assert row.calls == 1 and 1 < row.time_us / (moved_bytes / 3.35e6) < 2
    slower = network.predict(module, LARGE, "L4", compile=True)
    assert moved_bytes / 0.3e6 < slower.device_us < row.time_us * 3350 / 300
    decorated = networks.Calling(torch.compile(module.function, backend="eager"))
    assert predict(decorated).layers == [row]


def test_the_largest_batch_fits_and_a_larger_one_does_not():
    trace = network.trace(networks.classifier(), LARGE, train=True, optimizer="adamw")
    largest = network.predict(trace, gpu="H100", batch="max")
    full, predictor = trace.changed(StepChange(batch=largest.batch)), StepPredictor("H100")
    needed, usable = needed_bytes(full, predictor), usable_bytes(predictor)
    assert largest.fits and largest.peak_bytes <= needed == pytest.approx(usable, rel=0.02)
    larger = network.predict(trace, gpu="H100", batch=round(1.03 * largest.batch))
    assert larger.fits is False and any("80 GiB" in line for line in larger.warnings)
    huge = nn.Linear(80_000, 80_000, device="meta")
    with pytest.raises(InputError, match="no batch fits the H100"):
        predict(huge, (4, 80_000), train=True, optimizer="adamw", batch="max")


def test_a_step_does_not_fit_if_the_allocator_cannot_reuse_its_memory():
    def forward(x, then):
        """A tensor of 1 GiB goes into the segment that one of 40 has left, and so keeps it."""
        kept = (x.expand(40, -1) + 1).sum() + x
        return kept.expand(then, -1) + 1

    within, beyond = (
        predict(networks.Calling(partial(forward, then=n)), (1 << 28,)) for n in (39, 40)
    )
    assert within.fits and beyond.fits is False and beyond.peak_bytes < 43 << 30
    assert "about 8" in beyond.warnings[-1] and "expandable_segments" in beyond.warnings[-1]


def test_a_pass_without_room_for_its_workspace_fits_on_a_slower_engine():
    layer = nn.Conv2d(128, 128, 3, padding=1, bias=False)
    roomy, tight = (predict(layer, (n, 128, 1024, 1024), dtype="bf16") for n in (50, 100))
    assert roomy.fits and roomy.memory.workspace > 12 << 30 and "no room" not in str(roomy.warnings)
    assert tight.fits and tight.memory.workspace <= 64 << 20 and "no room" in tight.warnings[-1]
    assert tight.device_us == tight.device_us_with_seer > 3 * roomy.device_us
    advice = network.advise(network.trace(layer, (100, 128, 1024, 1024), dtype="bf16"), "H100")
    assert [item.kind for item in advice] == ["split"]


def test_advice_says_when_the_gpu_is_too_full_to_try_anything():
    trace = network.trace(nn.Conv2d(128, 128, 3, padding=1), (15, 128, 1024, 1024), dtype="bf16")
    (advice,) = network.advise(trace, "RTX-3060")
    assert (advice.kind, advice.saving_us) == ("memory", 0) and "smaller batch" in advice.message


def test_a_constant_is_not_taken_for_a_tensor_that_has_been_freed():
    def forward(x):
        for _ in range(50):
            x = x.sin().cos() * torch.tensor(2.0).sqrt()
        return x

    calls = network.trace(networks.Calling(forward), (8, 64)).traced.forward_calls
    written = {item.storage for call in calls if call.name != "lift_fresh" for item in call.writes}
    constants = [call.reads[0].storage for call in calls if call.name == "sqrt"]
    assert len(constants) == 50 and written.isdisjoint(constants)


def test_advice_saves_wall_time_and_keeps_the_weights_that_an_optimizer_needs():
    options = {"train": True, "optimizer": "adamw"}
    trace = network.trace(networks.classifier(), (256, 64, 56, 56), **options)
    (advice,) = [item for item in network.advise(trace, "H100") if item.kind == "precision"]
    before = network.predict(trace, gpu="H100").step_us
    after = predict(networks.classifier(), (256, 64, 56, 56), autocast="bf16", **options).step_us
    assert "autocast" in advice.message and advice.saving_us == pytest.approx(before - after, 0.01)
    assert advice.share == pytest.approx(1 - after / before, abs=0.01)


def test_a_vocabulary_is_padded():
    def trace(width):
        head = nn.Linear(768, width, False, device="meta")
        return network.trace(head, (8, 1024, 768), dtype="bf16", train=True, loss="cross_entropy")

    first = network.advise(trace(50257), "H100")[0]
    before, after = (network.predict(trace(n), gpu="H100").step_us for n in (50257, 50304))
    assert first.kind == "features" and "50257 to 50304" in first.message
    assert first.saving_us == pytest.approx(before - after, rel=0.02)


def test_the_command_says_what_it_includes_and_what_it_tried(cli):
    command = ("network", f"{HERE}:classifier", "--gpu", "H100", "--input", "2x64x8x8", "--train")
    text = " ".join(cli(*command, "--step", f"{HERE}:logged_step").stdout.split())
    assert "float32 weights, bf16 autocast, no optimizer, eager." in text
    assert "seer tried other engines, rewrites, the other layout" in text
    recipe = ("--autocast", "bf16", "--optimizer", "sgd", "--compile", "--accumulate", "2")
    report = json.loads(cli(*command, *recipe, "--format", "json", "--no-advice").stdout)
    assert sum(report["memory"].values()) == report["peak_bytes"] and report["fits"] is True
    assert {"2 accumulated batches", "compiled"} <= set(report["includes"])
    command = ("network", f"{HERE}:block", "--input", "2x64x256x256", "--format", "json")
    small, large = json.loads(cli(*command, "--gpu", "L4,H100", "--batch", "max").stdout)
    assert 3 * small["batch"] < large["batch"] < 4 * small["batch"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--optimizer", "adamw"), "add --train"),
        (("--train", "--optimizer", "lion"), "one of adamw, adam, sgd"),
        (("--autocast", "fp8"), "one of bf16, fp16"),
        (("--train", "--accumulate", "0"), "whole number"),
        (("--train", "--checkpoint", "absent"), "finds no submodule"),
        (("--step", "train"), "file.py:name"),
        (("--step", f"{HERE}:absent"), "cannot be loaded"),
    ],
)
def test_bad_options_are_refused(cli, arguments, words):
    command = ("network", f"{HERE}:block", "--gpu", "H100", "--input", "2x64x8x8")
    assert_refused(cli(*command, *arguments), words)


def test_what_a_module_keeps_is_still_there_in_the_next_step():
    class Keeping(nn.Module):
        def forward(self, x):
            self.kept = x.sin().cos()

    plain = predict(networks.Calling(lambda x: x.sin().cos()))
    assert predict(Keeping()).peak_bytes == plain.peak_bytes + 4 * 64**2 * 56**2


@pytest.mark.parametrize("accumulate", [1, 4])
def test_each_update_of_a_step_function_counts(accumulate):
    def step(model, x):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()

    report = predict(nn.Linear(64, 64), (8, 64), train=True, step=step, accumulate=accumulate)
    assert calls(report, "_foreach_adamw_") == 3
    assert report.memory.optimizer == 2 * report.memory.gradients


def test_a_loss_that_a_step_function_would_not_use_is_refused():
    with pytest.raises(InputError, match="leave out --loss"):
        predict(nn.Linear(64, 64), (8, 64), train=True, step=networks.logged_step, loss="mse")


def test_the_largest_batch_says_when_memory_is_not_its_limit():
    fixed = network.trace(networks.Calling(lambda x: x.view(8, 64) + 1), (8, 64))
    report = network.predict(fixed, gpu="H100", batch="max")
    assert report.batch == 8 and "not limited by memory: Calling fails" in report.warnings[0]
    assert not fixed.warnings
    assert "no batch above" in predict(nn.ReLU(), (8, 64), batch="max").warnings[0]
    huge = nn.Sequential(nn.Linear(80_000, 80_000, device="meta"), nn.BatchNorm1d(80_000))
    with pytest.raises(InputError, match=r"no batch fits the H100: a batch of [23] needs"):
        predict(huge, (4, 80_000), train=True, optimizer="adamw", batch="max")


@pytest.mark.parametrize(
    ("points", "limit"),
    [((1, 9), 1_376_235), ((7, 7), 262_140), ((9, 9), 196_605), ((12, 12), 65_535), ((9, 9), None)],
)
def test_the_largest_batch_is_one_that_cudnns_grid_sample_takes(points, limit):
    """These limits were measured on an H200. Without `align_corners`, cuDNN is not used."""

    def forward(x):
        rows = x[..., :4].reshape(-1, 1, 2, 2)
        grid = rows.new_zeros(len(rows), *points, 2)
        return nn.functional.grid_sample(rows, grid, align_corners=bool(limit))

    report = predict(networks.Calling(forward), (4, 7040, 4096), batch="max")
    if limit:
        assert report.batch == limit // 7040 and f"at most {limit:,}" in str(report.warnings)
    else:
        assert report.batch > 200 and "at most" not in str(report.warnings)


def test_a_table_of_positions_is_not_padded():
    module = networks.Calling(lambda x, table: (x + table.weight) @ x.mT)
    module.table = nn.Embedding(77, 512)
    trace = network.trace(module, (4096, 77, 512), dtype="bf16", train=True)
    assert "features" not in network.advise(trace, "H100").tried
    module.function = lambda x, table: nn.functional.linear(x, table.weight)
    tied = network.trace(module, (4096, 77, 512), autocast="bf16", train=True)
    assert "features" in network.advise(tied, "H100").tried
