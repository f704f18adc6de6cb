import csv
import io
import json
import shutil
import zipfile

import pytest

import seer
from seer import InputError, network
from seer.network.operators import tables
from seer.network.operators.calls import contiguous_meta
from seer.network.operators.heuristic import EngineProbability, HeuristicModel
from seer.network.operators.lowering import optimizer_op
from seer.network.step_ops import StepOp
from seer.network.step_predictor import StepPredictor
from seer.network.workloads import StepChange
from seer.prediction.registry import find_model
from tests.conftest import ROOT, assert_refused

torch = pytest.importorskip("torch")

from tests.network import networks  # noqa: E402

BLOCK = "tests.network.networks:block"
LARGE = (64, 64, 56, 56)
TENSOR_BYTES = 4 * 64 * 64 * 56 * 56


@pytest.fixture(scope="module")
def training():
    return network.trace(networks.block(), LARGE, train=True)


def test_a_step_adds_up_by_layer_kind_and_direction(training):
    report = network.predict(training, gpu="H100")
    for parts in (report.layers, report.kinds):
        assert sum(part.time_us for part in parts) == pytest.approx(report.device_us)
    assert report.forward_us + report.backward_us == pytest.approx(report.device_us)
    assert 0 < report.conv_us < report.device_us >= report.device_us_with_seer
    assert report.samples_per_s == pytest.approx(64e6 / report.device_us)
    assert [(row.layer, row.operator) for row in report.layers if row.direction == "backward"] == [
        *[("second", "convolution_dgrad"), ("second", "convolution_wgrad"), ("second", "sum")],
        *[("act", "threshold_backward"), ("norm", "cudnn_batch_norm_backward")],
        ("first", "convolution_wgrad"),
    ]
    assert not report.unmodelled and not report.host_bound and not report.warnings


@pytest.mark.parametrize(("probability", "warned"), [(0.3, True), (0.05, False)])
def test_a_slow_engine_that_cudnn_may_pick_is_named(monkeypatch, probability, warned):
    fast, slow = "eng67_k2=16_k13=0_k18=0_k25=1_k27=2_k28=1", "eng70_k2=2_k18=0"
    likely = [EngineProbability(fast, 1 - probability), EngineProbability(slow, probability)]
    monkeypatch.setattr(HeuristicModel, "predict", lambda _, convs: [likely] * len(convs))
    layer = torch.nn.Sequential(torch.nn.Conv2d(48, 48, 3, 2, 1, groups=2, bias=False))
    report = network.predict(layer, (64, 48, 112, 112), "H100")
    assert any(f"{slow} for 0 (fwd)" in line for line in report.warnings) == warned
    assert report.high_us > 1.1 * report.device_us or not warned


def test_tensors_are_held_only_as_long_as_pytorch_holds_them():
    chain = torch.nn.Sequential(torch.nn.PReLU(), *(torch.nn.Sigmoid() for _ in range(8)))
    peaks = [network.predict(chain, LARGE, "H100", train=train).peak_bytes for train in (0, 1)]
    # The input and two results; or the input, eight results, and three gradients.
    assert [round(peak / TENSOR_BYTES, 2) for peak in peaks] == [3, 12]


def test_alexnet_takes_about_what_the_h100_took():
    nn, layers = torch.nn, []
    for i, sizes in enumerate(
        [
            (3, 64, 11, 4, 2),
            (64, 192, 5, 1, 2),
            (192, 384, 3, 1, 1),
            (384, 256, 3, 1, 1),
            (256, 256, 3, 1, 1),
        ]
    ):
        layers += [nn.Conv2d(*sizes), nn.ReLU(True), *[nn.MaxPool2d(3, 2)] * (i in (0, 1, 4))]
    layers += [nn.AdaptiveAvgPool2d(6), nn.Flatten()]
    for width in (9216, 4096):
        layers += [nn.Dropout(), nn.Linear(width, 4096, device="meta"), nn.ReLU(True)]
    alexnet = nn.Sequential(*layers, nn.Linear(4096, 1000, device="meta"))
    report = network.predict(alexnet, "16x3x224x224", "H100", dtype="fp32", train=True)
    steps = tables.read(ROOT / "data/h100/operators").steps.set_index("case")
    measured = steps.loc["alexnet-16x3x224x224-fp32-nchw-train"]
    assert sum(row.calls for row in report.layers) == measured["pieces"]
    assert report.device_us == pytest.approx(measured["device_us"], rel=0.15)
    assert report.peak_bytes == pytest.approx(measured["peak_bytes"], rel=0.15)


def test_a_gpu_runs_other_operators_than_a_cpu():
    layer = torch.nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
    report = network.predict(layer, (8, 50, 64), "H100", dtype="fp16", train=True)
    operators = {row.operator for row in report.layers}
    assert {"attention", "attention_backward", "native_dropout"} <= operators
    assert report.host_bound and "the host will bound" in report.warnings[0]
    layers = torch.nn.Sequential(torch.nn.GroupNorm(2, 64), torch.nn.Conv2d(64, 64, 7, groups=64))
    rows = network.predict(layers[:1], LARGE, "H100", layout="nhwc").layers
    assert [row.operator for row in rows] == ["clone", "native_group_norm"]
    assert [row.default for row in network.predict(layers[1], LARGE, "H100").layers] == ["pytorch"]


def test_an_operator_without_a_model_is_counted_and_named():
    report = network.predict(networks.Sorting(), (64, 8, 256, 256), "H100")
    (total,) = report.unmodelled
    assert total.name == "cumsum" and total.time_us > 2 * 4 * 64 * 8 * 256**2 / 3.35e6
    assert f"{total.share:.1%} of the time" in report.warnings[0]


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_layer_pays_for_each_step_and_for_its_arithmetic(kind):
    def report(width, steps, **settings):
        layer = getattr(torch.nn, kind)(width, width, 2, batch_first=True, device="meta")
        return network.predict(layer, (256, steps, width), "H100", **settings)

    assert report(8, 500).device_us > 2 * 500 * 2
    learning = report(2048, 4, train=True, dtype="fp32")
    least_us = 2 * 256 * 4 * (4 * 2048**2) / 67e6
    assert learning.forward_us > least_us and learning.backward_us > 2 * least_us
    assert learning.unmodelled[0].name.startswith(kind.lower())


@pytest.mark.parametrize(
    ("kind", "width", "batch", "measured_us"),
    [("LSTM", 256, 16, 15_052), ("LSTM", 1024, 128, 16_529), ("GRU", 512, 64, 16_465)],
)
def test_a_recurrent_layer_waits_for_the_host_as_on_the_h100(kind, width, batch, measured_us):
    report = network.predict(
        getattr(torch.nn, kind)(width, width, 2, device="meta"),
        (200, batch, width),
        "H100",
        **{"train": True, "autocast": "bf16", "optimizer": "adamw"},
    )
    assert report.low_us < measured_us < report.high_us
    assert report.step_us == pytest.approx(measured_us, rel=0.25)


def lstm(width):
    return torch.nn.LSTM(width, width, device="meta")


@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_a_recurrent_layer_uses_tf32_unless_convolutions_do_not(gpu):
    default, strict = (
        network.predict(lstm(1024), (200, 256, 1024), gpu, dtype=dtype).device_us
        for dtype in ("float32", "fp32")
    )
    assert strict > 3 * default


@pytest.mark.parametrize(
    ("gpu", "bytes_per_us", "l2_mib", "width"), [("H100", 3.35e6, 50, 4096), ("L4", 3e5, 48, 2048)]
)
def test_recurrent_weights_beyond_the_l2_are_read_at_each_step(gpu, bytes_per_us, l2_mib, width):
    report = network.predict(lstm(width), (1000, 1, width), gpu)
    least_us = 1000 * (16 * width**2 - (l2_mib << 20)) / bytes_per_us
    assert least_us < report.device_us < 3 * least_us


def test_a_recurrent_layer_needs_room_for_its_gates_in_inference_too():
    assert network.predict(lstm(256), (1000, 64, 256), "H100").peak_bytes > 6 * 4 * 1000 * 64 * 256


def test_a_recurrent_layer_runs_while_the_host_launches_it():
    def step(model, x):
        model(x)[0].sum().item()

    report = network.predict(lstm(1024), (400, 256, 1024), "H100", dtype="bf16", step=step)
    times_us = report.host_us, report.device_us
    assert max(times_us) < 1.5 * min(times_us) and report.step_us < 1.1 * max(times_us)


@pytest.mark.parametrize("settings", [{"dtype": "bf16"}, {"autocast": "bf16"}])
def test_products_in_bf16_need_ampere_even_without_a_convolution(settings):
    layer = torch.nn.Linear(512, 512)
    assert network.predict(layer, (64, 512), "A10", **settings).device_us
    with pytest.raises(InputError, match="the V100 has no bf16"):
        network.predict(layer, (64, 512), "V100", **settings)


def update_us(count, size):
    weight = contiguous_meta("float32", (size,))
    op = StepOp(optimizer_op("_fused_adamw_", [weight] * count), "", True)
    return StepPredictor("H100").total_us([op])


@pytest.mark.parametrize("count", [5, 50, 400])
def test_a_large_update_runs_at_the_rate_of_the_largest_measured_ones(count):
    size = 4096**2
    assert 2.4e6 < 28 * count * size / update_us(count, size) < 2.9e6


def test_an_update_of_many_tiny_weights_pays_for_its_launches():
    assert update_us(36_000, 16) > 1000 * 2


def operator_us(function, sizes, name):
    report = network.predict(networks.Calling(function), sizes, "H100")
    (time_us,) = (row.time_us for row in report.layers if row.operator == name)
    return time_us


def test_cross_entropy_is_serial_only_if_it_reduces():
    def time_us(reduction, classes):
        def loss(x):
            labels = x.new_zeros(len(x), dtype=torch.int64)
            return torch.nn.functional.cross_entropy(x, labels, reduction=reduction)

        return operator_us(loss, (1 << 20, classes), "nll_loss_forward")

    assert time_us("mean", 13) > 10 * time_us("none", 13)
    assert time_us("mean", 8000) > 0.8 * time_us("mean", 13)


def test_sampling_a_grid_takes_longer_with_more_channels():
    def sample(x):
        return torch.nn.functional.grid_sample(x, x.new_empty(16, 512, 512, 2), align_corners=False)

    times_us = [operator_us(sample, (16, c, 512, 512), "grid_sampler_2d") for c in (1, 3, 8, 32)]
    assert times_us == sorted(times_us)


def test_a_convolution_in_float64_pays_for_its_arithmetic():
    layer = torch.nn.Conv2d(64, 64, 7, padding=3).double()
    assert network.predict(layer, LARGE, "H100").device_us > 2 * 64**3 * 56**2 * 49 / 67e6


def test_operators_without_an_input_or_a_result_count():
    @torch.library.custom_op("seer_tests::double", mutates_args=("x",))
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    module = networks.Calling(lambda x: double(torch.normal(0, 1, x.shape)))
    names = {total.name for total in network.predict(module, (4, 4), "H100").unmodelled}
    assert names == {"randn", "seer_tests::double"}


def test_a_lazy_layer_takes_as_long_as_the_one_it_becomes():
    lazy, plain = (
        network.predict(layer, LARGE, "H100", dtype="fp16").layers
        for layer in (torch.nn.LazyConv2d(8, 3), torch.nn.Conv2d(64, 8, 3))
    )
    assert lazy == plain


def test_a_checkpoint_is_run_again_under_its_layers_names():
    from torch.utils.checkpoint import checkpoint

    module = networks.Calling(lambda x, block: checkpoint(block, x, use_reentrant=False))
    module.block = networks.block()
    report = network.predict(module, LARGE, "H100", train=True)
    rows = report.layers
    assert "the network's own checkpoints" in report.includes
    again = [r.layer for r in rows if (r.direction, r.operator) == ("backward", "convolution_fwd")]
    assert again[0] == "block.first"


def test_a_trace_and_its_module_leave_each_other_alone():
    module = networks.block().eval()
    before = {name: item.clone() for name, item in module.state_dict().items()}
    trace = network.trace(module, LARGE, train=True)
    assert not module.training and all(
        map(torch.equal, before.values(), module.state_dict().values())
    )
    module.half()
    convs = [op.conv for op in trace.changed(StepChange(layout="nhwc")).ops]
    assert {conv.dtype for conv in convs if conv} == {"float32"}


def test_a_layer_that_is_called_twice_needs_its_workspace_once():
    layer = torch.nn.Conv2d(64, 64, 3, padding=1, bias=False)
    trace = network.trace(torch.nn.Sequential(layer, layer), LARGE)
    (free,) = network.predict(trace, gpu="H100", workspace="1TiB").layers
    assert free.workspace_bytes
    assert network.predict(trace, gpu="H100", total_workspace=free.workspace_bytes).layers == [free]


def test_picks_keep_the_workspace_limits(training):
    def picked(**limits):
        report = network.predict(training, gpu="H100", **limits)
        return report.device_us_with_seer, [r.workspace_bytes for r in report.layers if r.problem]

    free_us, free = picked(workspace="1TiB")
    shared_us, shared = picked(total_workspace=max(free))
    tight_us, tight = picked(workspace="1MiB")
    assert max(tight) <= 2**20 < sum(shared) <= max(free) < sum(free)
    assert free_us < shared_us < tight_us


def test_advice_is_ranked_and_its_savings_are_those_of_the_changed_step(training):
    advice = network.advise(training, "H100")
    assert [item.saving_us for item in advice] == sorted(
        (i.saving_us for i in advice), reverse=True
    )
    assert all(item.saving_us > item.noise_us > 0 for item in advice)
    kinds = {item.kind: item for item in advice}
    assert (kinds["layout"].changes, kinds["precision"].changes) == ("nothing", "numerics")
    before, after = (
        network.predict(BLOCK, LARGE, "H100", layout=layout, train=True)
        for layout in ("nchw", "nhwc")
    )
    saving_us = min(before.device_us - after.device_us, before.step_us - after.step_us)
    assert kinds["layout"].saving_us == pytest.approx(saving_us, abs=0.2)


def test_a_good_network_gets_no_advice_and_odd_channels_do():
    def advice(module):
        return network.advise(
            network.trace(module, (64, 64, 64, 64), dtype="fp16", layout="nhwc"), "H100"
        )

    good = networks.block()
    good.second.bias = None  # A rewrite would fuse it.
    assert advice(good) == []
    first = advice(networks.odd())[0]
    assert (first.kind, first.value, first.changes) == ("channels", "45", "architecture")
    normed = networks.odd()
    normed.norm = torch.nn.GroupNorm(5, 45)  # Five groups cannot share 48 channels.
    assert "channels" not in [item.kind for item in advice(normed)]


def test_a_named_algorithm_is_advised_on_by_its_own_time():
    conv = seer.Conv(n=32, c=64, h=56, w=56, k=64, r=3, s=3)
    slowest = seer.predict(conv, "H100")[-1]
    row = seer.parsing.shapes.counter.Shape(conv, 1, slowest.candidate, None, None)
    first = network.advise([row], "H100")[0]
    assert first.kind == "engine" and first.saving_us > slowest.time_us / 2


def test_a_problem_and_a_table_get_advice(cli, tmp_path):
    problem = "--input 96x432x14x14 --filter 432x3x3 --pad 1 --groups 18 --dtype fp16 --layout nhwc"
    done = cli("advise", "--gpu", "H100", "--format", "json", *problem.split())
    once = {item["kind"]: item for item in json.loads(done.stdout)}
    assert once["engine"]["value"].startswith("eng") and "group_width" in once
    (table := tmp_path / "layers.csv").write_text(
        "n,c,h,w,k,r,s,pad,groups,dtype,layout,calls\n96,432,14,14,432,3,3,1,18,fp16,nhwc,10\n"
    )
    done = cli("advise", "--gpu", "H100", "--problems", table, "--format", "csv")
    rows = {row["kind"]: row for row in csv.DictReader(io.StringIO(done.stdout))}
    assert float(rows["engine"]["saving_us"]) == pytest.approx(
        10 * once["engine"]["saving_us"], 1e-3
    )
    table.write_text(table.read_text().replace(",10\n", ",many\n"))
    assert_refused(cli("advise", "--gpu", "H100", "--problems", table), "line 2", "calls")
    assert_refused(cli("advise", "--gpu", "H100"), "give a trace")


def test_a_slow_call_in_a_trace_is_held_against_the_best_engine():
    conv = seer.Conv(n=32, c=64, h=56, w=56, k=64, r=3, s=3, pad=1, dtype="fp16", layout="nhwc")
    best = seer.predict(conv, "H100", level="engine")[0]
    row = seer.parsing.shapes.counter.Shape(conv, 3, None, 5 * best.time_us, None)
    first = network.advise([row], "H100")[0]
    assert (first.kind, first.value) == ("engine", best.candidate)
    assert first.saving_us == pytest.approx(3 * 4 * best.time_us, rel=0.05)
    assert not [item for item in network.advise(conv, "H100") if item.kind == "engine"]


def test_the_command_prints_a_step_in_every_format(cli):
    command = ("network", BLOCK, "--gpu", "H100", "--input", "256x64x56x56", "--dtype", "fp16")
    report = json.loads(cli(*command, "--format", "json").stdout)
    assert report["conv_us"] < report["device_us"] >= report["device_us_with_seer"]
    assert report["layers"][0]["problem"]["dtype"] == "fp16" and report["advice"]
    rows = list(csv.DictReader(io.StringIO(cli(*command, "--format", "csv").stdout)))
    assert sum(float(row["time_us"]) for row in rows) == pytest.approx(report["device_us"])
    text = cli(*command).stdout
    assert f"{report['device_us'] / 1e3:.3f}".rstrip("0") in text
    assert max(map(len, text.splitlines())) <= 80


def test_gpus_and_batches_are_compared_and_a_borrowed_model_is_warned_of(cli):
    lists = ("--gpu", "H100,V100", "--batch", "16,64", "--format", "csv")
    done = cli("network", BLOCK, "--input", "1x64x56x56", *lists)
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    times = {(row["gpu"], int(row["batch"])): float(row["device_us"]) for row in rows}
    assert times["H100", 16] < times["H100", 64] < times["V100", 64] > times["V100", 16]
    assert [(row["basis"], row["operators_from"]) for row in rows[2:]] == [("spec", "H100")] * 2
    assert done.stderr.count("the V100 has no model of its own") == 1


def test_a_gpu_that_cannot_run_a_step_is_left_out_of_a_comparison(cli):
    command = ("network", BLOCK, "--input", "8x64x9x9", "--dtype", "bf16", "--format", "json")
    done = cli(*command, "--gpu", "H100,V100,h100")
    assert [report["gpu"] for report in json.loads(done.stdout)] == ["H100"]
    assert "V100, batch 8 is left out" in done.stderr
    assert_refused(cli(*command, "--gpu", "V100", "--batch", "2,4"), "the V100 has no bf16")


def test_the_batch_that_is_replaced_need_not_run(cli):
    command = ("network", BLOCK, "--gpu", "H100", "--input", "1x64x1x1", "--train")
    assert json.loads(cli(*command, "--batch", "8", "--format", "json").stdout)["batch"] == 8


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((BLOCK,), "needs --input"),
        ((BLOCK, "--input", "2x3x8x8"), "fails on an input of 2x3x8x8"),
        ((BLOCK, "--input", "2x64x8x8", "--batch", "0"), "whole number"),
        ((BLOCK, "--input", "x=0.5"), "only a scalar input of an ONNX file"),
        (("torch.nn:Identity", "--input", "2x3"), "runs no operator"),
        (("resnet50",), "torchvision:resnet50"),
        ((ROOT / "README.md",), "not an ONNX file"),
    ],
)
def test_bad_input_is_refused(cli, arguments, words):
    assert_refused(cli("network", *arguments, "--gpu", "H100"), words)


def test_a_damaged_or_newer_operator_model_is_refused(training, tmp_path):
    folder = shutil.copytree(find_model("H100"), tmp_path / "model")
    path = folder / "operators" / "times.npz"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"times\.npz is damaged"):
        network.predict(training, model=folder)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("about.json", '{"format": 2}')
    with pytest.raises(InputError, match="upgrade seer"):
        network.predict(training, model=folder)
