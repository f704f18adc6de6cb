"""Each kind of attention gets the time of the kernel that it runs, or of the one most like it."""

import pytest

from seer import network

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.attention.bias import causal_lower_right  # noqa: E402
from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # noqa: E402

from tests.network import networks  # noqa: E402

attend = nn.functional.scaled_dot_product_attention
LENGTH = 1024
SCORE_BYTES = 4 * 2 * 8 * LENGTH**2


def predict(function, train=True, **options):
    module = networks.Calling(lambda x, layer: function(layer(x)))
    module.layer = nn.Linear(64, 64)
    return network.predict(module, (2, 8, LENGTH, 64), "H100", dtype="bf16", train=train, **options)


def kernels(function, **options):
    """Return the sizes of the queries and keys of each fused kernel."""
    module = networks.Calling(lambda x, layer: function(layer(x)))
    module.layer = nn.Linear(64, 64)
    trace = network.trace(module, (2, 8, LENGTH, 64), dtype="bf16", train=True, **options)
    calls = [op.device_op.call for op in trace.ops if "attention" in op.device_op.call.name]
    assert [call.name for call in calls] == ["attention", "attention_backward"]
    return {(call.args[0].sizes[2], call.args[1].sizes[2]) for call in calls}


def test_compiled_flex_attention_skips_the_masked_blocks():
    compiled = torch.compile(flex_attention)
    causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, LENGTH, LENGTH, "cpu")
    assert kernels(lambda x: compiled(x, x, x)) == {(LENGTH, LENGTH)}
    assert kernels(lambda x: compiled(x, x, x, block_mask=causal)) == {(LENGTH, LENGTH * 36 // 64)}
    grouped = lambda x: flex_attention(x, x[:, :2], x[:, :2], enable_gqa=True)  # noqa: E731
    assert kernels(grouped, compile=True) == {(LENGTH, LENGTH)}


def test_a_mask_without_a_batch_axis_keeps_the_fused_kernel():
    def masked(x):
        return attend(x, x, x, attn_mask=x.new_zeros(8, LENGTH, LENGTH))

    assert kernels(masked) == {(LENGTH, LENGTH)}


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", [nn.GRU, nn.TransformerEncoderLayer])
def test_the_batch_is_the_axis_that_a_layer_takes_for_it(kind, batch_first):
    layer = kind(64, 8, batch_first=batch_first)
    small, large = ((n, 50, 64) if batch_first else (50, n, 64) for n in (4, 16))
    assert network.predict(layer, small, "H100").batch == 4
    changed = network.predict(layer, small, "H100", batch=16)
    given = network.predict(layer, large, "H100")
    assert (changed.batch, changed.peak_bytes) == (16, given.peak_bytes)
    assert changed.device_us == given.device_us


def test_eager_flex_attention_holds_all_scores():
    eager, fused = (predict(lambda x: flex_attention(x, x, x), compile=c) for c in (False, True))
    assert eager.peak_bytes > fused.peak_bytes + 2 * SCORE_BYTES
    assert eager.device_us > 3 * fused.device_us


def test_a_block_mask_of_computed_values_gets_a_warning():
    def by_document(x):
        ids = x[0, 0, :, 0].long()
        mask = create_block_mask(lambda b, h, q, k: ids[q] == ids[k], 1, 1, LENGTH, LENGTH, "cpu")
        return flex_attention(x, x, x, block_mask=mask)

    assert any("masked nothing" in text for text in predict(by_document, compile=True).warnings)


def test_packed_sequences_attend_only_to_themselves():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    starts = torch.tensor([0, 512, 2048], dtype=torch.int32)

    def packed(x):
        x = x.transpose(1, 2).flatten(0, 1)
        return varlen.varlen_attn(x, x, x, starts, starts, 1536, 1536)

    assert kernels(packed) == {(2048, (512**2 + 1536**2) // 2048)}


def test_a_causal_bias_and_a_chosen_backend():
    bias = causal_lower_right(512, LENGTH)
    assert kernels(lambda x: attend(x[:, :, :512], x, x, bias)) == {(512, 768)}
    assert kernels(sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(lambda x: attend(x, x, x)))
    assert predict(sdpa_kernel(SDPBackend.MATH)(lambda x: attend(x, x, x))).peak_bytes > SCORE_BYTES


@pytest.mark.parametrize("compile", [False, True])
def test_a_learned_bias_gets_a_gradient_for_every_score(compile):
    def report(is_learned):
        module = networks.Calling(lambda x, layer, table: attend(layer(x), x, x, table.weight))
        module.layer = nn.Linear(64, 64)
        module.table = nn.Embedding(LENGTH, LENGTH).requires_grad_(is_learned)
        return network.predict(module, (2, 8, LENGTH, 64), "H100", train=True, compile=compile)

    fixed, learned = report(False), report(True)
    assert learned.memory.gradients == fixed.memory.gradients + 4 * LENGTH**2
    assert 0.75 < (learned.peak_bytes - fixed.peak_bytes) / SCORE_BYTES < 1.1
    assert {"attention", "attention_backward"} <= {row.operator for row in learned.layers}


def test_grouped_queries_are_fused_only_in_16_bits():
    def grouped(x):
        return attend(x, x[:, :2], x[:, :2], enable_gqa=True)

    assert kernels(grouped) == {(LENGTH, LENGTH)}
    report = network.predict(networks.Calling(grouped), (2, 8, LENGTH, 64), "H100")
    assert report.peak_bytes > 2 * SCORE_BYTES
