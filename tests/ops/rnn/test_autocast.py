"""Under CPU autocast, products take bfloat16 operands. Any processor can emulate them."""

import pytest
import torch

from nopad import Ragged, nn
from nopad.ops.rnn import api

LAYERS = {
    "lstm": lambda: nn.LSTM(21, 19, 2, bidirectional=True, peepholes=True),
    "projected": lambda: nn.LSTM(21, 19, proj_size=7),
    "gru": lambda: nn.GRU(21, 33),
    "gru-reset-before": lambda: nn.GRU(21, 19, reset_after=False),
    "preprojected": lambda: nn.RNN(21, 21, preprojected=True),
}
LENGTHS = [40, 0, 1, *[23] * 22]  # the weights' gradient takes two passes, the last of odd depth


@pytest.fixture(autouse=True)
def _with_the_instruction(monkeypatch):
    monkeypatch.setattr(api, "HAS_BFLOAT16", True)


def _results(layer, rows, *, autocast, call=None):
    x = Ragged.from_lengths(rows.clone().requires_grad_(), LENGTHS)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = (layer if call is None else call)(x)[0].values
    return y, *torch.autograd.grad(y.sin().sum(), [x.values, *layer.parameters()])


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_have_the_error_of_bfloat16_operands(name, use_threads):
    layer, rows = LAYERS[name](), torch.randn(sum(LENGTHS), 21)
    use_threads(1)
    found = _results(layer, rows, autocast=True)
    use_threads(3)
    assert all(map(torch.equal, found, _results(layer, rows, autocast=True)))
    exact = _results(layer.double(), rows.double(), autocast=False)
    for ours, expected in zip(found, exact, strict=True):
        assert ours.dtype == torch.float32
        assert 1e-5 < (ours - expected).norm() / expected.norm() < 2**-7


def test_forward_has_the_bits_of_the_frozen_network():
    layer, rows = LAYERS["lstm"](), torch.randn(sum(LENGTHS), 21)
    frozen = layer.freeze(precision="bfloat16")(Ragged.from_lengths(rows, LENGTHS))[0]
    assert torch.equal(_results(layer, rows, autocast=True)[0], frozen.values)


def test_a_compiled_layer_rounds_alike():
    layer, rows = LAYERS["gru"](), torch.randn(sum(LENGTHS), 21)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    found = _results(layer, rows, autocast=True, call=compiled)
    assert all(map(torch.equal, found, _results(layer, rows, autocast=True)))


def test_other_processors_stay_in_float32(monkeypatch):
    monkeypatch.setattr(api, "HAS_BFLOAT16", False)
    layer, rows = LAYERS["gru"](), torch.randn(sum(LENGTHS), 21)
    found = _results(layer, rows, autocast=True)
    assert all(map(torch.equal, found, _results(layer, rows, autocast=False)))
