"""Recurrent layers in ONNX, at other sizes than those of the example."""

import pytest
import torch
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
)
from torch.testing import assert_close

from nopad import Ragged, nn
from tests.torch_bridge.export.files import OTHER_LENGTHS, Exported, batch

pytestmark = pytest.mark.filterwarnings("ignore")

BOTH = {"bidirectional": True}
ODD = {"gate_activation": "tanh", "candidate_activation": "identity"}
# What ONNX's own nodes can express. In float64, the same options take the loop.
NODES = [
    (nn.LSTM, {"peepholes": True, "num_layers": 2, **BOTH}),
    (nn.LSTM, {"reverse": True, "bias": False, "cell_activation": "relu", **ODD}),
    (nn.GRU, BOTH | ODD),
    (nn.GRU, {"reset_after": False, "update_keeps_state": False, "reverse": True}),
    (nn.RNN, {"nonlinearity": "relu", **BOTH}),
    (nn.RNN, {"reverse": True, "bias": False}),
]
LOOPS = [
    (nn.LSTM, {"proj_size": 2, "proj_activation": "tanh", "proj_clip": 0.1, **BOTH}),
    (nn.LSTM, {"cell_clip": (-0.1, 0.2), "clip_nan": True, "peepholes": True}),
    (nn.GRU, {"update_keeps_state": False, **ODD}),
    (nn.RNN, {"candidate_activation": "sigmoid"}),
    (nn.GRU, {"preprojected": True, **BOTH}),
]
WIDTH, HIDDEN = 18, 3  # a preprojected GRU takes 2 directions of 3 gates


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


@pytest.mark.parametrize(
    ("table", "dtype", "operators"),
    [
        (NODES, torch.float32, {"LSTM", "GRU", "RNN"}),
        (NODES[1:4], torch.float64, {"Loop"}),
        (LOOPS, torch.float32, {"Loop"}),
    ],
    ids=["nodes", "float64", "loops"],
)
def test_every_option_on_ragged_input(table, dtype, operators, dynamo):
    layers = torch.nn.ModuleList(kind(WIDTH, HIDDEN, dtype=dtype, **own) for kind, own in table)

    def run(values, offsets, state):
        results = []
        for layer in layers:
            c = state[: layer.num_layers * (1 + layer.bidirectional)]
            h = c[..., : layer.proj_size or HIDDEN].cos()
            y, final = layer(Ragged(values, offsets), (h, c) if layer.mode == "LSTM" else h)
            results += [y.values, *parts(final)]
        return results

    def inputs(lengths):
        return *batch(lengths, WIDTH, dtype=dtype), torch.rand(4, len(lengths), HIDDEN, dtype=dtype)

    exported = Exported(dynamo, run, inputs([2, 3, 2]), [[0], [0], [1]], layers)
    assert exported.operators & {"LSTM", "GRU", "RNN", "Loop"} == operators
    for lengths in OTHER_LENGTHS:
        exported.assert_agrees(*inputs(lengths))


def test_dense_and_unbatched_input(dynamo):
    layers = torch.nn.ModuleList([nn.LSTM(3, 4), nn.GRU(3, 4, batch_first=True, **BOTH)])

    def run(x, one):
        y, (h, c) = layers[0](x)
        return y, h, c, *layers[1](x), *layers[1](one), layers[0].with_cells(x)[1]

    exported = Exported(
        dynamo, run, (torch.randn(5, 2, 3), torch.randn(4, 3)), [[0, 1], [0]], layers
    )
    for first, second in (9, 3), (1, 1):
        exported.assert_agrees(torch.randn(first, second, 3), torch.randn(first, 3))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_packing_inside_a_traced_model(is_sorted):
    layers = torch.nn.ModuleList([nn.LSTM(3, 4, **BOTH), nn.GRU(8, 2)])

    def run(x, lengths, state):
        y, (h, c) = layers[0](pack_padded_sequence(x, lengths, True, is_sorted), (state, -state))
        return pad_packed_sequence(layers[1](y)[0], True)[0], h, c

    def inputs(lengths):
        lengths = torch.tensor(sorted(lengths, reverse=True) if is_sorted else lengths)
        return torch.randn(len(lengths), max(lengths), 3), lengths, torch.randn(2, len(lengths), 4)

    exported = Exported(False, run, inputs([2, 5]), [[0, 1], [0], [1]], layers)
    exported.assert_agrees(*inputs([3, 1, 7, 2]))


def test_dynamo_refuses_packing_inside_the_model():
    gru, example = nn.GRU(3, 4), (torch.randn(5, 2, 3), torch.tensor([5, 2]))
    with pytest.raises(Exception, match="cannot translate pack_padded_sequence"):
        Exported(True, lambda *x: gru(pack_padded_sequence(*x))[1], example, [[0, 1], [0]], gru)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_packed_input_by_dynamo(is_sorted):
    gru = nn.GRU(3, 4, **BOTH)

    def run(*fields):
        y, h = gru(PackedSequence(*fields))
        return y.data, h

    def inputs(lengths):
        lengths = sorted(lengths, reverse=True) if is_sorted else lengths
        packed = pack_sequence([torch.randn(length, 3) for length in lengths], is_sorted)
        return tuple(field for field in packed if field is not None)

    example = inputs([2, 5])
    Exported(True, run, example, [[0]] * len(example), gru).assert_agrees(*inputs([3, 1, 7, 2]))


def test_a_ragged_argument_becomes_values_and_offsets():
    class Model(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    model, free = Model(3, 4).eval(), {0: torch.export.Dim.DYNAMIC}
    example, other = Ragged(*batch([2, 3], 3)), Ragged(*batch([4, 0, 3], 3))
    program = torch.onnx.export(model, (example,), dynamic_shapes=([free, (free,)],))
    values, offsets = program(other.values, other.offsets)
    assert_close((values, offsets), (model(other).values, other.offsets))
