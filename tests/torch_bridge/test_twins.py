"""Our layers beside torch's: `convert`, `to_torch`, and the cells."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from nopad import Ragged, nn


def _floats(*shape):
    return torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape)


_IDS = torch.tensor([[1, 2], [3, 1]])
# name: (the constructor's arguments, a call's)
CALLS = {
    "Conv1d": ((3, 4, 2, 2, 1), [_floats(2, 3, 5)]),
    "CTCLoss": ((), [_floats(5, 2, 4).log_softmax(2), _IDS, (5, 4), (2, 1)]),
    "Embedding": ((5, 3, 1), [_IDS]),
    "EmbeddingBag": ((5, 3), [_IDS]),
    "GRU": ((3, 4, 2, False, True), [_floats(2, 5, 3)]),
    "GRUCell": ((3, 4), [_floats(2, 3), _floats(2, 4)]),
    "LSTM": ((3, 4, 2, True, False, 0, True, 2), [_floats(5, 2, 3)]),
    "LSTMCell": ((3, 4, False), [_floats(3)]),
    "MultiheadAttention": ((4, 2), [_floats(5, 2, 4)] * 3),
    "RNN": ((3, 4, 1, "relu"), [_floats(5, 3)]),
}
NAMESAKES = [name for name in nn.__all__ if hasattr(torch.nn, name)]


@pytest.mark.parametrize("name", NAMESAKES)
def test_convert_keeps_the_parameters_and_the_results(name):
    options, args = CALLS[name]
    model = torch.nn.ModuleList([getattr(torch.nn, name)(*options)])
    weights, expected = list(map(id, model.parameters())), model[0](*args)
    assert nn.convert(model) is model
    assert type(model[0]) is getattr(nn, name)
    assert list(map(id, model.parameters())) == weights
    assert_close(model[0](*args), expected)
    assert_close(pickle.loads(pickle.dumps(model))[0](*args), expected)


@pytest.mark.parametrize("name", NAMESAKES)
def test_to_torch_leaves_nothing_of_ours(name):
    options, args = CALLS[name]
    layer = getattr(nn, name)(*options)
    weights, expected = list(map(id, layer.parameters())), layer(*args)
    assert type(nn.to_torch(layer)) is getattr(torch.nn, name)
    assert list(map(id, layer.parameters())) == weights
    assert_close(layer(*args), expected)
    assert b"nopad" not in pickle.dumps(layer)


@pytest.mark.parametrize("name", [name for name in NAMESAKES if name != "CTCLoss"])
def test_skip_init(name):
    options, _ = CALLS[name]
    assert next(torch.nn.utils.skip_init(getattr(nn, name), *options).parameters()).is_cpu


def test_a_parametrised_layer_goes_there_and_back():
    lstm, x = parametrizations.weight_norm(torch.nn.LSTM(3, 4), "weight_hh_l0"), _floats(5, 2, 3)

    def slopes():
        return torch.autograd.grad(lstm(x)[0].sum(), list(lstm.parameters()))

    expected = slopes()
    assert isinstance(nn.convert(lstm), nn.LSTM)
    assert_close(slopes(), expected)
    assert_close(copy.deepcopy(lstm)(x), lstm(x))
    assert isinstance(nn.to_torch(lstm.to("cpu")), torch.nn.LSTM)
    assert_close(slopes(), expected)


@pytest.mark.parametrize(
    ("layer", "pattern"),
    [
        (lambda: nn.LSTM(3, 4, peepholes=True), "1, of class LSTM, has peepholes=True"),
        (lambda: nn.GRU(3, 4, reset_after=False), "has reset_after=False"),
        (lambda: nn.Conv1d(3, 4, 2, padding="causal"), "has padding='causal'"),
        (lambda: nn.Conv1d(3, 4, 2, padding=(2, 0)), r"has padding=\(2, 0\)"),
        (lambda: type("Mine", (nn.GRU,), {})(3, 4), "of class Mine, extends"),
    ],
)
def test_to_torch_names_what_torch_lacks_and_changes_nothing(layer, pattern):
    model = torch.nn.ModuleList([nn.GRU(3, 4), layer()])
    with pytest.raises(ValueError, match=pattern):
        nn.to_torch(model)
    assert type(model[0]) is nn.GRU


def test_convert_leaves_a_subclass_and_to_torch_a_crf():
    mine = type("Mine", (torch.nn.GRU,), {})
    model = torch.nn.ModuleList([mine(3, 4), nn.CRF(3)])
    assert [type(layer) for layer in nn.to_torch(nn.convert(model))] == [mine, nn.CRF]


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
class TestCells:
    @staticmethod
    def state(name, wrap):
        h, c = wrap(_floats(3, 4)), wrap(-_floats(3, 4))
        return (h, c) if name == "LSTMCell" else h

    def test_a_step_from_each_row(self, name):
        cell, x = getattr(nn, name)(2, 4), Ragged.from_lengths(_floats(3, 2), [2, 0, 1])
        expected = nn.to_torch(copy.deepcopy(cell))(x.values, self.state(name, torch.clone))
        found = cell(x, self.state(name, x.with_values))
        pairs = zip(found, expected, strict=True) if name == "LSTMCell" else [(found, expected)]
        for ours, theirs in pairs:
            assert ours.lengths.tolist() == [2, 0, 1]
            assert_close(ours.values, theirs)

    def test_a_state_of_other_lengths_is_refused(self, name):
        state = self.state(name, lambda rows: Ragged.from_lengths(rows, [1, 2]))
        with pytest.raises(ValueError, match="different offsets"):
            getattr(nn, name)(2, 4)(Ragged.from_lengths(_floats(3, 2), [2, 1]), state)

    def test_vmap_over_unbatched_steps(self, name):
        cell, args = getattr(nn, name)(2, 4), (_floats(3, 2), self.state(name, torch.clone))
        assert_close(torch.vmap(cell)(*args), cell(*args))
        with pytest.raises(ValueError, match="the state h has shape"):
            torch.vmap(cell, (0, None))(*args)
