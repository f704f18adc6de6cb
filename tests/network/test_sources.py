"""The networks that people have: example tensors, configs, and steps that depend on data."""

import json
import sys
from collections import UserDict
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest

from seer import InputError, network
from tests.conftest import assert_refused

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from tests.network import networks  # noqa: E402


def operators(module, inputs, **options):
    return {row.operator for row in network.predict(module, inputs, "H100", **options).layers}


class Nested(nn.Linear):
    def forward(self, batch, scale=1.0):
        x = super().forward(batch["pair"][0] + batch["pair"][1]) * scale
        x[batch["mask"]] = self.bias  # Its gradient's size depends on the mask.
        return x[:, : int(batch["lengths"].max())]


def test_example_tensors_keep_their_nesting_and_the_values_that_steer_a_step():
    x = torch.zeros(4, 100, 64)
    batch = {
        "pair": (x, x),
        "mask": torch.eye(4, 100).bool(),
        "lengths": torch.tensor([5, 9, 7, 3]),
    }
    by_position = network.predict(Nested(64, 64), (batch, 2.0), "H100", train=True)
    keywords = {"batch": batch, "scale": 2.0}
    by_keyword = network.predict(Nested(64, 64), inputs=keywords, gpu="H100", train=True)
    assert by_position == by_keyword and by_keyword.batch == 4 and not by_keyword.missing
    assert network.predict(Nested(64, 64), keywords, "H100", train=True, batch=10).batch == 10


class Encoding(UserDict):
    x = property(lambda self: self["x"])


@pytest.mark.parametrize("holder", [make_dataclass("Batch", ["x"]), SimpleNamespace, Encoding])
def test_examples_may_be_attributes_of_an_object(holder):
    batch = holder(x=(x := torch.ones(8, 64)))
    assert network.trace(networks.Calling(lambda item: item.x + 1), (batch,)).batch == 8
    assert batch.x is x


@pytest.mark.parametrize(
    "mask",
    [
        {"mask": nn.Transformer.generate_square_subsequent_mask(100)},
        {"src_key_padding_mask": torch.zeros(8, 100).bool()},
    ],
)
def test_pytorchs_transformer_takes_masks(mask):
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, batch_first=True), 1)
    report = network.predict(module, mask | {"src": torch.ones(8, 100, 64)}, "H100")
    assert "attention" in {row.operator for row in report.layers}
    assert report.batch == 8 and not report.missing


def test_a_mixture_of_experts_has_the_arithmetic_of_one_expert():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(4, 64, 32))

        def forward(self, x):
            return torch._grouped_mm(x, self.weight, offs=x[:4, 0].int())

    trace = network.trace(Experts(), (128, 64), train=True)
    assert sum(op.device_op.flops for op in trace.ops) == 3 * 2 * 128 * 64 * 32


def test_an_example_is_like_its_sizes_and_keeps_its_layout():
    x = torch.empty(8, 64, 16, 16)
    assert network.predict(networks.block(), x, "H100") == network.predict(
        networks.block(), tuple(x.shape), "H100"
    )
    report = network.predict(networks.block(), x.to(memory_format=torch.channels_last), "H100")
    assert {row.problem.layout for row in report.layers if row.problem} == {"nhwc"}
    with pytest.raises(InputError, match="hold no tensor"):
        network.trace(networks.block(), {"x": 3})


@pytest.mark.parametrize("train", [False, True])
def test_a_detector_is_answered_in_part(train):
    images = [torch.empty(3, 64, 64) for _ in range(2)]
    report = network.predict(networks.Detector(), images, "H100", train=train)
    missing = report.missing
    assert (missing.layer, missing.operator, missing.layers) == ("select", "nonzero", ["head"])
    assert missing.weights_share == pytest.approx(216 / 440, abs=1e-3)
    assert "only in part" in report.warnings[0] and report.fits is None and report.batch == 2
    assert ("convolution_wgrad" in {row.operator for row in report.layers}) == train
    with pytest.raises(InputError, match="needs the whole step"):
        network.predict(networks.Detector(), images, "H100", batch="max")


def test_a_detector_of_torchvision_trains_without_targets():
    class Boxes(nn.Conv2d):
        __module__ = "torchvision.models.detection.stand_in"

        def forward(self, images, targets=None):
            assert len(targets) == len(images) and targets[0]["boxes"].max() > 0
            return super().forward(images)

    assert "convolution_wgrad" in operators(Boxes(3, 8, 3), (2, 3, 64, 64), train=True)


def test_rms_norm_and_attention_run_as_fused_kernels():
    assert operators(nn.RMSNorm(64), (8, 50, 64)) == {"native_layer_norm"}
    attend = nn.functional.scaled_dot_product_attention
    for function in (
        lambda x: attend(x, x, x[..., :32]),
        lambda x: attend(x, x[:, :2], x[:, :2], enable_gqa=True, is_causal=True),
    ):
        assert operators(networks.Calling(function), (2, 8, 128, 64), dtype="bf16") == {"attention"}


def test_a_recurrent_layer_keeps_its_gates_and_takes_packed_sequences():
    layer = nn.LSTM(256, 256, 2)
    report = network.predict(layer, (100, 64, 256), "H100", train=True)
    assert report.memory.activations > 2 * 4 * 4 * 100 * 64 * 256
    packed = nn.utils.rnn.pack_padded_sequence(torch.empty(100, 64, 256), [100] * 64)
    assert network.predict(layer, (packed,), "H100").device_us > 2 * 100 * 2


class Configured(nn.Linear):
    def __init__(self, config):
        super().__init__(8, config.width)
        self.config = config
        self.register_buffer("kept", torch.tensor(3))

    def forward(self, x):
        return super().forward(x)[: int(self.kept)]

    @classmethod
    def from_config(cls, fields):
        return cls(Config(**fields))


class Config(SimpleNamespace):
    __module__ = "transformers.stand_in"
    from_dict = classmethod(lambda cls, fields: cls(**fields))


@pytest.mark.parametrize("prefix", ["hf", "diffusers"])
def test_a_network_is_built_from_its_config_and_never_from_remote_code(
    cli, tmp_path, monkeypatch, prefix
):
    library = SimpleNamespace(Configured=Configured, CONFIG_MAPPING={"known": Config})
    monkeypatch.setitem(sys.modules, "transformers" if prefix == "hf" else prefix, library)
    command = ("network", f"{prefix}:{tmp_path}", "--gpu", "H100", "--input", "4x8")
    assert_refused(cli(*command), "config.json cannot be read")
    fields = {"model_type": "known", "architectures": ["Configured"], "_class_name": "Configured"}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"width": 1 << 20}))
    report = json.loads(cli(*command, "--format", "json", "--no-advice").stdout)
    assert report["memory"]["weights"] == pytest.approx(4 * 9 << 20, abs=1024)
    (tmp_path / "config.json").write_text('{"model_type": "new", "auto_map": {"AutoModel": "a.B"}}')
    assert_refused(cli(*command), "runs no code")


def test_counts_that_were_lost_on_the_meta_device_come_from_the_config():
    with torch.device("meta"):
        module = Configured(Config(width=16))
    assert network.predict(module, (4, 8), "H100").missing is None and module.kept.is_meta


def test_the_batch_is_that_of_the_first_input_that_is_no_scalar():
    class Scaled(nn.Linear):
        def forward(self, scale, x):
            return super().forward(x) * scale

    def predict(rows, **options):
        inputs = torch.tensor(2.0), torch.ones(rows, 64)
        return network.predict(Scaled(64, 64), inputs, "H100", **options)

    assert predict(8).batch == 8 and predict(8, batch=32) == predict(32)
    with pytest.raises(InputError, match="every input is a scalar"):
        network.predict(nn.ReLU(), torch.tensor(2.0), "H100", batch=32)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *(("mask", sizes) for sizes in [(50, 50), (1, 1, 50, 50), (1, 50)]),
        *(("rope_cos", (50, 16)), ("other", (50, 50)), ("other", (64,)), ("timestep", (1,))),
    ],
)
def test_an_input_without_a_batch_does_not_give_the_batch(name, sizes):
    class Masked(nn.Linear):
        def forward(self, x, **others):
            assert others[name].shape == sizes
            return super().forward(x)

    def predict(rows, **options):
        inputs = {name: torch.ones(sizes), "x": torch.ones(rows, 50, 64)}
        return network.predict(Masked(64, 64), inputs, "H100", **options)

    assert [predict(rows).batch for rows in (1, 8)] == [1, 8]
    assert predict(8, batch=32) == predict(32)


@pytest.mark.parametrize(
    ("inputs", "batch"),
    [
        ({"mask": (8, 50), "input_ids": (8, 50)}, 8),
        ({"mask": (50, 50), "input_ids": (8, 50)}, 8),
        ({"input_ids": (1, 50), "mask": (50, 50)}, 1),
        ({"mask": (8, 32, 32), "weights": (10,)}, 8),
        ({"image": (1, 3, 32, 32), "boxes": (20, 5)}, 1),
        ({"x": (64, 64), "prototypes": (10, 64)}, 64),
    ],
)
def test_the_batch_among_inputs_of_other_sizes(inputs, batch):
    class Sums(nn.Module):
        def forward(self, **tensors):
            return [item.sum() for item in tensors.values()]

    given = {name: torch.ones(sizes) for name, sizes in inputs.items()}
    assert network.trace(Sums(), given).batch == batch


def test_a_config_that_names_an_unknown_class_is_refused(monkeypatch, tmp_path):
    config = SimpleNamespace(from_dict=lambda fields: SimpleNamespace(**fields))
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(CONFIG_MAPPING={"a": config}))
    (path := tmp_path / "config.json").write_text('{"model_type": "a", "architectures": ["Mine"]}')
    with pytest.raises(InputError, match=r"has no network .Mine"):
        network.trace(f"hf:{path}", (2, 8))


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_may_be_sparse_and_asks_for_integers(kind):
    module = kind(1000, 64, sparse=True)
    report = network.predict(module, "8x20:int64", "H100", train=True)
    assert report.memory.gradients == 4 * 1000 * 64 and "as a dense one" in report.warnings[0]
    with pytest.raises(InputError, match="8x512:int64"):
        network.predict(module, "8x20", "H100")
