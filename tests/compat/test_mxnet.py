"""What no recorded case covers: options that MXNet ignored on CPU, its bugs, and bad input."""

from functools import partial

import numpy as np
import pytest
import torch

from nopad import RowSparse
from nopad.compat import mxnet

LSTM = {"mode": "lstm", "state_size": 2, "num_layers": 1}


def clipped_lstm(data, parameters, low, high):
    w_x, w_h, b_x, b_h = parameters.split([24, 16, 8, 8])
    h = c = data.new_zeros(data.shape[1], 2)
    outputs = []
    for x in data:
        i, f, g, o = (x @ w_x.view(8, 3).T + h @ w_h.view(8, 2).T + b_x + b_h).chunk(4, 1)
        c = (f.sigmoid() * c + i.sigmoid() * g.tanh()).clamp(low, high)
        outputs.append(h := o.sigmoid() * c.tanh())
    return torch.stack(outputs)


def test_state_clipping():
    inputs = [torch.randn(shape).double().requires_grad_() for shape in [(6, 4, 3), (56,)]]
    got = mxnet.RNN(*inputs, **LSTM, lstm_state_clip_min=-0.1, lstm_state_clip_max=0.3)
    expected = clipped_lstm(*inputs, -0.1, 0.3)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (got, expected)))


@pytest.mark.parametrize(("clip_nan", "expected"), [(False, np.nan), (True, -0.5)])
def test_clip_nan(clip_nan, expected, rng):
    clip = {"lstm_state_clip_min": -0.5, "lstm_state_clip_max": 1, "lstm_state_clip_nan": clip_nan}
    inputs = np.ones((1, 1, 3)), rng.standard_normal(56), None, np.full((1, 1, 2), np.nan)
    *_, cell = mxnet.RNN(*inputs, **LSTM, **clip, state_outputs=True)
    np.testing.assert_array_equal(cell, np.full((1, 1, 2), expected))


def test_dropout_acts_only_while_recording():
    data, parameters = torch.randn(4, 5, 2), torch.randn(24, requires_grad=True)

    def run(p, *inputs):
        return mxnet.RNN(*inputs, mode="rnn_tanh", state_size=2, num_layers=2, p=p)

    plain = run(0, data, parameters)
    assert not torch.equal(run(0.5, data, parameters), plain)
    assert torch.equal(run(1, data, parameters), run(1, -data, parameters))
    with torch.no_grad():
        assert torch.equal(run(0.5, data, parameters), plain)
    torch.testing.assert_close(torch.tensor(run(0.5, data.numpy(), parameters.data.numpy())), plain)


def test_an_empty_sequence_keeps_its_state(rng):
    data, h, c = np.full((3, 2, 3), np.nan), *rng.standard_normal((2, 1, 2, 2))
    data[:2, 1] = 1
    options = {"use_sequence_length": True, "state_outputs": True}
    out, h_out, c_out = mxnet.RNN(data, rng.standard_normal(56), h, c, [0, 2.0], **LSTM, **options)
    assert out.any(axis=2).tolist() == [[False, True], [False, True], [False, False]]
    np.testing.assert_array_equal([h_out[:, 0], c_out[:, 0]], [h[:, 0], c[:, 0]])


def test_dense_products_of_any_rank(rng):
    a, b = rng.standard_normal((2, 3, 4)), rng.standard_normal((4, 5, 2))
    np.testing.assert_allclose(mxnet.dot(a, b), np.tensordot(a, b, 1))
    np.testing.assert_allclose(mxnet.dot(a, b, True, True), np.tensordot(a, b, (0, 2)))
    assert mxnet.dot([1.0, 2.0], [3.0, 4.0]).tolist() == [11]


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("forward_stype", [None, "default", "csr", "row_sparse"])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("lhs_stype", ["default", "csr", "row_sparse"])
@pytest.mark.parametrize("rhs_stype", ["default", "csr", "row_sparse"])
def test_dot_has_the_dense_gradient(lhs_stype, rhs_stype, transpose_a, transpose_b, forward_stype):
    stypes, upstream = (lhs_stype, rhs_stype), torch.randn(4, 4)
    dense = [torch.randn(4, 4) * torch.tensor([1, 0, 1, 1]).outer(torch.arange(4)) for _ in stypes]
    a, b = [x.requires_grad_() for x in dense]
    expected = (a.T if transpose_a else a) @ (b.T if transpose_b else b)
    operands = map(mxnet.cast_storage, dense, stypes)
    got = mxnet.dot(*operands, transpose_a, transpose_b, forward_stype).to_dense(masked_grad=False)
    torch.testing.assert_close(got, expected)
    grads = [torch.autograd.grad(y, dense, upstream) for y in (got, expected)]
    for x, stype, ours, exact in zip(dense, stypes, *grads, strict=True):
        torch.testing.assert_close(ours, exact * (x != 0) if stype == "csr" else exact)


def test_combinations_that_mxnet_rejects():
    dense, vector = np.array([[1.0, 0], [2, 0]]), np.array([1.0, 10])
    csr = mxnet.cast_storage(dense, "csr")
    assert mxnet.dot(vector, csr).tolist() == [21, 0]
    assert mxnet.dot(csr, vector).tolist() == [1, 2]
    assert mxnet.dot(csr, vector, transpose_a=True).to_dense().tolist() == [21, 0]
    assert mxnet.cast_storage(csr, "row_sparse").to_dense().tolist() == dense.tolist()


def test_retain_sorts_its_rows():
    dense = np.arange(8.0).reshape(4, 2)
    kept = mxnet.retain(mxnet.cast_storage(dense, "row_sparse"), [3.0, 1, 3])
    tensor = mxnet.retain(torch.tensor(dense).to_sparse(1), [3.0, 1, 3])
    assert kept.indices.tolist() == tensor.indices()[0].tolist() == [1, 3]
    assert kept.values.tolist() == tensor.values().tolist() == [[2, 3], [6, 7]]


def test_take_truncates_before_it_checks():
    assert mxnet.take([5, 6, 7], [-0.5, 2.5], mode="raise").tolist() == [5, 7]


@pytest.mark.parametrize("axis", [0, 1])
def test_take_keeps_csr(axis):
    taken = mxnet.take(mxnet.cast_storage(np.eye(3), "csr"), [2, 0], axis, "raise")
    assert taken.format == "csr"
    np.testing.assert_array_equal(taken.toarray(), np.eye(3).take([2, 0], axis))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_columns_of_csr_have_a_gradient():
    dense = torch.tensor([[1.0, 0, 2], [0, 3, 4]], requires_grad=True)
    taken = mxnet.take(mxnet.cast_storage(dense, "csr"), [2, 0, 2], axis=1).to_dense()
    taken.sum().backward()
    assert taken.tolist() == [[2, 1, 2], [4, 0, 4]]
    assert dense.grad.tolist() == [[1, 0, 2], [0, 0, 2]]


def test_sparse_embedding_clips_in_backward_too():
    weight = torch.zeros(3, 1, requires_grad=True)
    mxnet.Embedding([9, -4, 2], weight, 3, 1, sparse_grad=True).sum().backward()
    assert weight.grad.is_sparse
    assert weight.grad.to_dense().tolist() == [[1], [0], [2]]


def test_look_ups_in_a_row_sparse_table():
    table = RowSparse([[1.0, 2], [3, 4]], [0, 2], (3, 2))
    assert mxnet.Embedding([2, 1, 9], table, 3, 2).tolist() == [[3, 4], [0, 0], [3, 4]]
    assert mxnet.take(table, [1], axis=1).tolist() == [[2], [0], [4]]
    weight = torch.tensor(table.to_dense()).to_sparse(1).requires_grad_()
    mxnet.Embedding([2, 1, 9], weight, 3, 2, sparse_grad=True).sum().backward()
    assert weight.grad.to_dense().tolist() == [[0, 0], [1, 1], [2, 2]]


def test_positional_lengths_follow_the_last_input_in_use(rng):
    data, label, lengths = rng.standard_normal((3, 2, 3)), [[1, 2], [2, 1]], [1, 2]
    gru = partial(mxnet.RNN, data, np.ones(42), np.ones((1, 2, 2)), **LSTM | {"mode": "gru"})
    np.testing.assert_array_equal(
        gru(lengths, use_sequence_length=True),
        gru(sequence_length=lengths, use_sequence_length=True),
    )
    loss = partial(mxnet.CTCLoss, data, label, use_label_lengths=True)
    np.testing.assert_array_equal(loss(lengths), loss(label_lengths=lengths))


def test_a_label_that_cannot_fit_costs_infinity():
    losses = mxnet.CTCLoss(np.zeros((2, 2, 3)), [[1.0, 1, 0], [1, 2, 0]])
    np.testing.assert_allclose(losses, [np.inf, np.log(9)])


def rnn(**options):
    return mxnet.RNN(np.zeros((2, 1, 3)), np.zeros(56), **LSTM | options)


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: rnn(state_size=3), ValueError, r"shape \(56,\), but must be \(96,\)"),
        (lambda: rnn(num_layers=None), TypeError, "num_layers must be an integer"),
        (lambda: rnn(mode="LSTM"), ValueError, "mode must be one of"),
        (lambda: rnn(state_outputs="False"), TypeError, "state_outputs must be True or False"),
        (lambda: mxnet.dot([1], [1], "False"), TypeError, "transpose_a must be True or False"),
        (lambda: rnn(p="0.5"), ValueError, "p must be .* '0.5'"),
        (lambda: rnn(p=2), ValueError, r"p must be in \[0, 1\]"),
        (lambda: rnn(mode="gru", projection_size=1), ValueError, "only for mode 'lstm'"),
        (lambda: rnn(lstm_state_clip_max=1), ValueError, "both lstm_state_clip_min"),
        (lambda: rnn(sequence_length=[1]), ValueError, "use_sequence_length=True"),
        (lambda: rnn(sequence_length=[3], use_sequence_length=True), ValueError, r"\[0\] is 3"),
        (lambda: mxnet.take([1], [-1], mode="raise"), IndexError, "holds -1"),
        (lambda: mxnet.take([1], [np.nan]), ValueError, "holds NaN"),
        (lambda: mxnet.Embedding([0], np.ones((2, 3)), 3, 2), ValueError, "weight has shape"),
        (lambda: mxnet.dot([1], [1], forward_stype="dense"), ValueError, "forward_stype"),
        (lambda: mxnet.retain(np.eye(2), [0]), TypeError, "must be row-sparse"),
        (lambda: mxnet.retain(RowSparse([1], [0], (2,)), [2]), IndexError, "is 2"),
        (lambda: mxnet.retain(torch.eye(2).to_sparse(1), [2]), IndexError, "is 2"),
        (lambda: mxnet.CTCLoss(np.ones((2, 1, 3)), [[1]], [2]), ValueError, "use_data_lengths"),
    ],
)
def test_bad_input(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()
