"""A call of a known kind skips its checks, and must not be told apart from one that runs them."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import nopad
import nopad.nn
from nopad import Ragged
from nopad.ops import prepared
from nopad.ops.rnn.api import recur
from nopad.ops.sequence import api as sequence
from nopad.tensors import levels

KINDS = pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])


def _batch(kind, lengths, *row, dtype="float32"):
    values = np.sin(np.arange(sum(lengths) * np.prod(row, dtype=int))).reshape(-1, *row)
    return Ragged.from_lengths(kind(values.astype(dtype)), lengths)


def _files_run_by(call):
    root, files = Path(nopad.__file__).parent, set()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {file.relative_to(root).as_posix() for file in files if file.is_relative_to(root)}


def test_a_warm_loss_runs_through_the_files_that_the_manual_lists(use_threads, monkeypatch):
    monkeypatch.setattr(levels, "_keeps_levels", False)  # an earlier torch.compile has set it
    use_threads(2)
    scores = [torch.zeros(shape, requires_grad=True) for shape in [(17, 17), 17, 17]]

    def loss_of(lengths):
        emissions = _batch(torch.as_tensor, lengths, 17)
        tags = Ragged.from_lengths(torch.zeros(sum(lengths), dtype=torch.int64), lengths)
        return lambda: nopad.crf_loss(emissions, tags, *scores)

    held = loss_of([500, 300, 7])()
    del held  # its memory is used again
    files = _files_run_by(loss_of([300, 400, 100, 2]))
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    path = page.partition("### The path of a call")[2].partition("###")[0]
    assert files == {row.split("`")[1] for row in path.splitlines() if row.startswith("| `")}
    assert len(files) <= 8


@KINDS
def test_sizes_that_stop_agreeing_are_refused_after_a_call_in_which_they_did(kind):
    q = _batch(kind, [2, 3], 2, 4)
    nopad.attention(q, q, q)
    with pytest.raises(ValueError, match="k has 1 sequences, but q has 2"):
        nopad.attention(q, _batch(kind, [5], 2, 4), q)
    with pytest.raises(ValueError, match=r"v.values has shape \(6, 2, 4\)"):
        nopad.attention(q, q, _batch(kind, [3, 3], 2, 4))
    with pytest.raises(ValueError, match="sequence 0 has 2 rows in k, but 3 in v"):
        nopad.attention(q, q, _batch(kind, [3, 2], 2, 4))

    table, weights = kind(np.ones((9, 4))), kind(np.ones(3))
    nopad.embedding_bag(table, Ragged(kind([0, 1, 2]), [0, 3]), "sum", weights=weights)
    with pytest.raises(ValueError, match=r"weights has shape \(3,\), but must be \(5,\)"):
        nopad.embedding_bag(table, Ragged(kind([0, 1, 2, 3, 4]), [0, 5]), "sum", weights=weights)


@KINDS
def test_one_array_in_two_places_is_not_taken_for_a_rule(kind):
    q, other = _batch(kind, [3, 4], 1, 5), _batch(kind, [3, 4], 1, 5)
    nopad.attention(q, q, q)
    doubled = nopad.attention(q, q, other.with_values(2 * other.values)).values
    np.testing.assert_array_equal(doubled, 2 * nopad.attention(q, q, q).values)


@KINDS
def test_options_that_compare_equal_are_told_apart(kind):
    x = _batch(kind, [2, 0], 1, 3)
    nopad.attention(x, x, x, window=(1, 1))
    with pytest.raises(TypeError, match="window must be an integer"):
        nopad.attention(x, x, x, window=(1, True))
    for zero in 0.0, -0.0, 0.0:
        filler = nopad.sequence_pool(x, "sum", pad_value=zero)[1, 0, 0]
        assert np.signbit(float(filler)) == np.signbit(zero)


def test_a_call_that_needs_a_gradient_gets_one_after_calls_that_did_not():
    x, labels = _batch(torch.as_tensor, [4], 3), Ragged(torch.tensor([1]), [0, 1])
    nopad.ctc_loss(x, labels)
    x.values.requires_grad_()
    with torch.no_grad():
        assert not nopad.ctc_loss(x, labels).requires_grad
    first, second = (torch.autograd.grad(nopad.ctc_loss(x, labels), x.values)[0] for _ in range(2))
    assert first.any()
    assert torch.equal(first, second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_network_gives_the_same_on_lent_memory_as_in_training(dtype):
    lstm = nopad.nn.LSTM(3, 4, 2, bidirectional=True, peepholes=True, dtype=dtype)
    x, state = _batch(torch.as_tensor, [2, 0, 3], 3).to(dtype), torch.randn(2, 4, 3, 4).to(dtype)

    def results():
        y, cells, (h, c) = lstm.with_cells(x, tuple(state))
        return y.values, cells.values, h, c

    for _ in range(2):
        with torch.no_grad():
            served = results()
        trained = results()
        assert all(result.requires_grad for result in trained)
        torch.testing.assert_close(served, trained, rtol=0, atol=0)


@torch.no_grad()
def test_dropout_acts_in_each_call_that_wants_no_gradient():
    gru, x = nopad.nn.GRU(3, 8, 2, dropout=0.5), _batch(torch.as_tensor, [9], 3)
    whole = gru.eval()(x)[0].values
    for _ in range(2):
        assert not torch.equal(gru.train()(x)[0].values, whole)


def test_a_weight_that_hides_a_parameter_is_the_one_in_use():
    table = nopad.nn.Embedding(3, 2)
    vars(table)["weight"] = torch.ones(3, 2)
    assert table(torch.tensor([1])).tolist() == [[1, 1]]
    hidden = {"weight": property(lambda _: torch.zeros(3, 2))}
    table = nopad.nn.Embedding(3, 2)
    table.__class__ = type("Hidden", (nopad.nn.Embedding,), hidden)
    assert table(torch.tensor([1])).tolist() == [[0, 0]]


def test_weights_in_another_order_keep_their_roles_after_a_call_that_tied_them(rng):
    shapes = {"weight_ih_l0": (6, 3), "weight_hh_l0": (6, 2), "bias_hh_l0": 6, "bias_ih_l0": 6}
    weights = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    x = _batch(np.asarray, [4], 3, dtype="float64")
    recur("gru", "gru", x, None, weights | {"bias_ih_l0": weights["bias_hh_l0"]})
    found = recur("gru", "gru", x, None, weights)[0]
    np.testing.assert_array_equal(found.values, nopad.FrozenRNN("gru", weights)(x)[0].values)


def test_kinds_do_not_pile_up():
    x = _batch(np.asarray, [1], 2)
    for number in range(2 * prepared._MOST_KINDS):
        nopad.sequence_pool(x, "sum", pad_value=number)
    assert len(sequence._pool.__self__._ways) <= prepared._MOST_KINDS


def test_the_offsets_become_a_tensor_only_when_asked_for(run_python):
    """And a batch that was made before any compiler had loaded can still be compiled."""
    code = """
import torch, nopad, nopad.nn
from nopad import Ragged
ids = [Ragged.from_lengths(torch.arange(n + 2), [n, 2]) for n in (2, 3, 4)]
embed, lstm = nopad.nn.Embedding(9, 4), nopad.nn.LSTM(4, 4)
def model(ids):
    return nopad.sequence_pool(lstm(embed(ids))[0], "max")
expected = [model(it) for it in ids]
assert all(it._shape.tensor is None for it in ids)
graphs = []
compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
assert all(torch.equal(compiled(it), y) for it, y in zip(ids, expected))
compiled(Ragged.from_lengths(torch.arange(9), [2, 7]))
print(len(graphs))
"""
    assert run_python("-c", code).strip() == "2"  # for the first sizes, and then for any
