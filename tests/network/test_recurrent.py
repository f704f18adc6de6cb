"""Recurrent layers with their states, cells and packed sequences, and the CTC loss."""

import pytest

from seer import InputError, network

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence  # noqa: E402

from tests.network import networks  # noqa: E402


def predict(module, inputs, **options):
    return network.predict(module, inputs, "H100", train=True, **options)


def calls(report, operator):
    return sum(row.calls for row in report.layers if row.operator == operator)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("old", [2, 8])
def test_another_batch_reaches_the_states(batch_first, old):
    def inputs(n):
        x = torch.ones((n, 50, 64) if batch_first else (50, n, 64))
        return x, (torch.ones(2, n, 128), torch.ones(2, n, 128))

    layer = nn.LSTM(64, 128, 2, batch_first=batch_first)
    assert predict(layer, inputs(old), batch=32) == predict(layer, inputs(32))


@pytest.mark.parametrize("swaps", [False, True])
def test_a_batch_as_large_as_the_length_changes_alone(swaps):
    module = networks.Calling(lambda x, layer: layer(x.transpose(0, 1) if swaps else x)[0])
    module.layer = nn.GRU(64, 64)
    given = predict(module, (32, 16, 64) if swaps else (16, 32, 64))
    assert predict(module, (16, 16, 64), batch=32) == given and given.batch == 32


class Packing(nn.LSTM):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), self.batch_first, enforce_sorted=False)
        return pad_packed_sequence(super().forward(packed)[0], self.batch_first)[0]


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_network_packs_sequences_of_known_lengths(batch_first):
    module = Packing(64, 128, batch_first=batch_first)
    x = torch.ones((4, 50, 64) if batch_first else (50, 4, 64))
    trace = network.trace(module, (x, torch.tensor([20, 40, 20, 7])), train=True)
    (layer,) = [op.device_op for op in trace.ops if op.device_op.flops and not op.backward]
    assert layer.flops == 2 * 87 * 4 * 128 * (64 + 128) and layer.launches == 2 * 40
    report = network.predict(trace, gpu="H100", batch=8)
    assert report.batch == 8 and not report.missing and calls(report, "lstm_backward")
    with pytest.raises(InputError, match="lengths, from 1 to 50"):
        predict(module, (x, torch.tensor([20, 51, 20, 7])))


@pytest.mark.parametrize(("kind", "name"), [(nn.LSTMCell, "lstm_cell"), (nn.GRUCell, "gru_cell")])
@pytest.mark.parametrize("bias", [False, True])
def test_a_cell_is_two_products_and_one_kernel(kind, name, bias):
    def unrolled(x, cell):
        state = None
        for item in x.unbind():
            state = cell(item, state)
        return state[0] if kind is nn.LSTMCell else state

    module = networks.Calling(unrolled)
    module.cell = kind(128, 256, bias)
    report = predict(module, (5, 64, 128))
    forward = {row.operator: row.calls for row in report.layers if row.direction == "forward"}
    assert forward == {"zeros": 1, "mm": 10, name: 5} and calls(report, f"{name}_backward") == 5
    assert report.memory.gradients == report.memory.weights


def test_the_ctc_loss_is_traced_with_its_table_of_alignments():
    def loss(length):
        def function(y):
            targets, lengths = torch.ones(8, 200).long(), torch.full((8,), length)
            return nn.functional.ctc_loss(y.log_softmax(-1), targets, [500] * 8, lengths)

        return predict(nn.Linear(16, 32), (500, 8, 16), loss=function)

    short, long = loss(100), loss(200)
    assert not long.missing and calls(long, "ctc_loss") == calls(long, "ctc_loss_backward") == 1
    assert long.peak_bytes - short.peak_bytes == pytest.approx(4 * 8 * 500 * 200, abs=512)
