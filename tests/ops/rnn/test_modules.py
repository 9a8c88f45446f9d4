"""The modules as replacements for torch's."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import nopad.nn
from nopad import Ragged
from tests.table import arrays_of, assert_close, assert_same_bits, gradients, map_arrays

SETTINGS = [
    ("LSTM", {"hidden_size": 1}),
    ("LSTM", {"hidden_size": 17, "num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("LSTM", {"hidden_size": 150, "bias": False}),
    ("LSTM", {"hidden_size": 300, "proj_size": 270, "num_layers": 2}),
    ("GRU", {"hidden_size": 1, "batch_first": True}),
    ("GRU", {"hidden_size": 17, "bias": False}),
    ("GRU", {"hidden_size": 150, "num_layers": 2, "bidirectional": True}),
    ("RNN", {"hidden_size": 17, "bidirectional": True}),
    ("RNN", {"hidden_size": 150, "nonlinearity": "relu", "num_layers": 3}),
]


def _twins(name, **settings):
    modules = []
    for package in (nopad.nn, torch.nn):
        torch.manual_seed(1)
        modules.append(getattr(package, name)(6, dtype=torch.float64, **settings))
    return modules


def _ragged(dtype=torch.float32):
    return Ragged.from_lengths(torch.randn(12, 6, dtype=dtype), [3, 0, 7, 2])


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_same_initialisation_and_state_dict(name, settings):
    ours, theirs = _twins(name, **settings)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same_bits(ours.state_dict(), theirs.state_dict())
    assert repr(ours) == repr(theirs)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
@pytest.mark.parametrize("form", ["dense", "unbatched", "sorted", "unsorted"])
def test_calls_agree_with_torch(name, settings, form):
    modules = _twins(name, **settings)
    x = torch.randn(4, 9, 6, dtype=torch.float64, requires_grad=True)

    def arrange():
        if form in ("dense", "unbatched"):
            return x if form == "dense" else x[0]
        lengths = [9, 5, 5, 1] if form == "sorted" else [5, 1, 9, 5]
        return pack_sequence([s[:n] for s, n in zip(x, lengths, strict=True)], form == "sorted")

    state = map_arrays(
        lambda part: torch.randn_like(part).requires_grad_(), modules[1](arrange())[1]
    )
    outcomes = []
    for module in modules:
        y, final = module(arrange(), state)
        assert isinstance(y, PackedSequence) == form.endswith("sorted")
        result = y, final, module(arrange())
        outcomes.append((result, gradients(result, (x, state, list(module.parameters())))))
    assert_close(*outcomes, 1e-11)


def test_cells_come_in_the_form_of_the_input():
    lstm, x = nopad.nn.LSTM(6, 4), torch.randn(5, 3, 6)
    y, cells, (_, c) = lstm.with_cells(x)
    assert y.is_contiguous()
    assert_same_bits(cells[-1], c[0])
    assert_same_bits(lstm.with_cells(x[:, 1])[1], cells[:, 1])
    assert_same_bits(lstm.with_cells(pack_sequence(x.unbind(1)))[1].data, cells.flatten(0, 1))


def test_dropout_follows_the_seed_and_is_off_in_eval():
    gru, x = nopad.nn.GRU(6, 8, num_layers=2, dropout=0.5), _ragged()

    def run(seed):
        torch.manual_seed(seed)
        return gru(x)[0].values

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))
    assert run(1).all()  # the last layer's output is never dropped
    gru.eval()
    assert_same_bits(run(1), gru.freeze()(x)[0].values)
    run(1).sum().backward()
    assert gru.weight_ih_l0.grad.any()


def test_several_calls_before_one_backward_and_backward_twice():
    ours, theirs = _twins("LSTM", hidden_size=5)
    xs = torch.randn(3, 4, 2, 6, dtype=torch.float64)
    results = []
    for module in (ours, theirs):
        loss, state = 0, None
        for x in xs:
            y, state = module(x, state)
            loss = loss + y.square().sum()
        parameters = list(module.parameters())
        results += [torch.autograd.grad(loss, parameters, retain_graph=True) for _ in range(2)]
    assert_same_bits(results[0], results[1])
    assert_close(results[0], results[2], 1e-11)


@pytest.mark.parametrize("update", ["data", "fused"])
def test_weights_are_never_stale(update):
    lstm, x = nopad.nn.LSTM(6, 5), _ragged()
    before = lstm(x)[0].values
    before.sum().backward()
    if update == "data":
        lstm.weight_hh_l0.data.copy_(torch.randn(20, 5))
    else:
        torch.optim.Adam(lstm.parameters(), 0.1, fused=True).step()
    assert not torch.equal(lstm(x)[0].values, before)
    assert_same_bits(lstm(x), lstm.freeze()(x))


@pytest.mark.parametrize("needed", ["x", "weight_hh_l0", "state"])
def test_any_one_input_may_ask_for_its_gradient(needed):
    lstm, x = nopad.nn.LSTM(6, 5), _ragged()
    state = torch.randn(1, 4, 5), torch.randn(1, 4, 5)
    leaves = {"x": x.values, "state": state[1], **dict(lstm.named_parameters())}
    results = []
    for everything in (True, False):
        for name, leaf in leaves.items():
            leaf.requires_grad_(everything or name == needed)
        results.append(torch.autograd.grad(lstm(x, state)[1][0].sum(), leaves[needed]))
    assert_same_bits(*results)


def test_options_add_and_remove_parameters_and_survive_copies():
    lstm = nopad.nn.LSTM(
        6 * 4, 3, 2, bidirectional=True, peepholes=True, preprojected=True, cell_clip=0.1
    )
    assert lstm.state_dict()["weight_peephole_l1_reverse"].shape == (3, 3)
    assert "weight_ih_l0" not in lstm.state_dict()
    x = Ragged.from_lengths(torch.randn(5, 24), [2, 3])
    stored = pickle.dumps(lstm)
    assert stored.count(b"nopad.") == stored.count(b"nopad.nn") == 1
    for twin in (pickle.loads(stored), copy.deepcopy(lstm), lstm.freeze()):
        assert_same_bits(twin(x), lstm(x))
    assert all(a.dtype == torch.float64 for a in arrays_of(lstm.double()(x.to(torch.float64))))


def test_bad_input():
    lstm = nopad.nn.LSTM(6, 5)
    with pytest.raises(ValueError, match=r"\(3, 2, 7\), but must be \(steps, batch, 6\)"):
        lstm(torch.zeros(3, 2, 7))
    with pytest.raises(ValueError, match=r"h has shape \(1, 1, 5\), but must be \(1, 5\)"):
        lstm(torch.zeros(3, 6), (torch.zeros(1, 1, 5),) * 2)
    with pytest.raises(TypeError, match="a Ragged, a PackedSequence or a tensor, not list"):
        lstm([torch.zeros(3, 6)])
    with pytest.raises(TypeError, match=r"input is a nested tensor.*Ragged.from_nested"):
        lstm(_ragged().to_nested())
    with pytest.raises(TypeError, match="the state h must hold numbers"):
        lstm(torch.zeros(3, 6), ("h", "c"))
    with pytest.raises(ValueError, match=r"input_size must be .* = 15, but is 6"):
        nopad.nn.GRU(6, 5, preprojected=True)
    with pytest.raises(ValueError, match="reverse=True is for one direction"):
        nopad.nn.RNN(6, 5, bidirectional=True, reverse=True)
    x = _ragged()
    x.offsets[2] = 99
    with pytest.raises(ValueError, match="sequence 2 runs from 99 to 10"):
        lstm(x)


def test_a_weight_set_to_none_is_missing():
    lstm = nopad.nn.LSTM(6, 5)
    lstm.bias_hh_l0 = None
    with pytest.raises(ValueError, match=r"'bias_hh_l0', of shape \(20,\), is missing"):
        lstm(_ragged())


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_a_module_takes_its_own_dict_as_state(name):
    module, x = getattr(nopad.nn, name)(6, 5, reverse=True), torch.randn(3, 2, 6)
    before = module(x)[0]
    module.__setstate__(module.__dict__)
    assert torch.equal(module(x)[0], before)
