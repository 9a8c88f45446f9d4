"""What no recorded case covers: padded input, Paddle's bugs, and bad input."""

from functools import partial

import numpy as np
import pytest
import torch

from nopad import Ragged
from nopad.compat import paddle
from tests.table import assert_same_bits, map_arrays


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_padded_input_matches_ragged(kind, rng):
    x = Ragged.from_lengths(rng.standard_normal((7, 4)), [3, 0, 4])
    tags, label = x.with_values(rng.integers(0, 4, (7, 1))), Ragged.from_list([[1], [], [2, 3]])
    x, tags, label, moves = map_arrays(kind, (x, tags, label, rng.standard_normal((6, 4))))
    frames, n = paddle.sequence_pad(x, 9.0, maxlen=5)
    padded_tags, padded_label, m = tags.to_padded(length=5), label.to_padded(), label.lengths

    def as_padded(tokens):
        return tokens.to_padded(length=5)[..., 0], tokens.lengths[:, None]

    pairs = [
        (
            paddle.linear_chain_crf(frames, padded_tags, moves, n),
            paddle.linear_chain_crf(x, tags, moves),
        ),
        (paddle.crf_decoding(frames, moves, length=n), as_padded(paddle.crf_decoding(x, moves))[0]),
        (
            paddle.warpctc(frames.swapaxes(0, 1), padded_label, 0, False, n, m),
            paddle.warpctc(x, label),
        ),
        (paddle.ctc_greedy_decoder(frames, 0, n), as_padded(paddle.ctc_greedy_decoder(x, 0))),
        (paddle.ctc_align(padded_tags, input_length=n), as_padded(paddle.ctc_align(tags))),
        (
            paddle.edit_distance(padded_tags, padded_label, True, None, n, m),
            paddle.edit_distance(tags, label),
        ),
    ]
    for padded, ragged in pairs:
        assert_same_bits(padded, ragged)


def test_lstmp_gradients_with_cells_and_an_empty_sequence():
    def run(x, weight, projection, bias, h, c):
        x = Ragged.from_lengths(x, [2, 0, 1])
        results = paddle.dynamic_lstmp(x, 8, 1, (weight, projection), bias, h_0=h, c_0=c)
        return tuple(result.values for result in results)

    shapes = (3, 8), (1, 8), (2, 1), (1, 14), (3, 1), (3, 2)
    assert torch.autograd.gradcheck(run, [torch.randn(s).double().requires_grad_() for s in shapes])


def test_activations_that_paddle_did_not_apply_are_refused():
    weights = np.ones((3, 8)), np.ones((2, 3))
    run = partial(paddle.dynamic_lstmp, Ragged(np.ones((1, 8)), [0, 1]), 8, 3, weights)
    with pytest.raises(ValueError, match="pass proj_activation='relu'"):
        run(np.ones((1, 14)), cell_activation="relu")
    linear, squashed = (run(np.ones((1, 14)), proj_activation=it)[0] for it in ("identity", "tanh"))
    np.testing.assert_allclose(squashed.values, np.tanh(linear.values))
    with pytest.raises(ValueError, match="pass neither"):
        paddle.gru_unit(np.ones((1, 3)), np.ones((1, 1)), 3, np.ones((1, 3)), False, "relu")


def test_gru_without_bias(rng):
    x, weight = Ragged(rng.standard_normal((3, 6)), [0, 3]), rng.standard_normal((2, 6))
    assert_same_bits(*(paddle.dynamic_gru(x, 2, weight, b) for b in (False, np.zeros((1, 6)))))


@pytest.mark.parametrize("score", [100, -120])
def test_crf_takes_large_transitions(score):
    x, tags = Ragged(np.zeros((3, 2), np.float32), [0, 3]), Ragged([0, 1, 0], [0, 3])
    loss = paddle.linear_chain_crf(x, tags, np.full((4, 2), score, np.float32))
    np.testing.assert_allclose(loss, [[np.log(8)]], rtol=2e-5)


def test_norm_by_times_keeps_an_infinite_loss_from_the_gradient():
    logits = torch.zeros(3, 3, requires_grad=True)
    x, label = Ragged(logits, [0, 1, 1, 3]), Ragged.from_list([[1, 2], [], [1]])
    losses = paddle.warpctc(x, label, norm_by_times=True)
    losses.sum().backward()
    assert losses[:2, 0].tolist() == [np.inf, 0]
    assert logits.grad.isfinite().all()
    assert logits.grad.any(1).tolist() == [False, True, True]


def test_ctc_align_merges_within_a_sequence_only():
    aligned = paddle.ctc_align(Ragged.from_list([[1, 1], [], [1, 0, 1]]))
    assert [part.tolist() for part in aligned] == [[[1]], [], [[1], [1]]]
    assert paddle.ctc_align(Ragged.from_list([[0], [0]])).values.shape == (0, 1)


def test_ctc_align_keeps_int32():
    assert paddle.ctc_align(Ragged(np.int32([1, 1]), [0, 2])).values.dtype == np.int32


def test_merge_takes_an_empty_side_that_lost_its_lod():
    x, none = Ragged(np.ones((3, 2)), [0, 2], [0, 1, 3]), np.ones((0, 2))
    assert_same_bits(paddle.merge_lod_tensor(x, none, x, [[True]]), x)
    assert_same_bits(paddle.merge_lod_tensor(none, x, x, [[False]]), x)


@pytest.mark.parametrize("y", [[0, 1, 3], [[0, 1, 3]], [[0], [1], [3]]])
def test_offsets_may_be_a_row_or_a_column(y):
    assert paddle.lod_reset(np.ones(3), y).lengths.tolist() == [1, 2]


def test_normalised_distance_to_an_empty_label():
    pair = Ragged.from_list([[1, 2], [1]]), Ragged.from_list([[], [1, 3]])
    assert paddle.edit_distance(*pair)[0].tolist() == [[2], [0.5]]


X = Ragged(np.zeros((3, 8)), [0, 1, 3])
WEIGHTS = {"param_attr": np.zeros((2, 8)), "bias_attr": np.zeros((1, 14))}


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: paddle.dynamic_lstm(X, 8), TypeError, "param_attr must be the weights"),
        (lambda: paddle.dynamic_lstm(X, 6, **WEIGHTS), ValueError, "4 times the hidden size"),
        (lambda: paddle.dynamic_lstm(X.values, 8, **WEIGHTS), TypeError, "must be a Ragged"),
        (lambda: paddle.dynamic_lstm(X, 8, np.zeros(2), **WEIGHTS), ValueError, "h_0 has shape"),
        (
            lambda: paddle.dynamic_lstm(X, 8, **WEIGHTS, use_peepholes=False),
            ValueError,
            r"bias_attr has shape \(1, 14\), but must be \(1, 8\)",
        ),
        (lambda: paddle.dynamic_lstmp(X, 8, 2, **WEIGHTS), TypeError, "the pair"),
        (lambda: paddle.dynamic_gru(X, 2, np.zeros((2, 6)), False), ValueError, "input has shape"),
        (lambda: paddle.crf_decoding(X, np.zeros((8, 8))), ValueError, r"must be \(10, 8\)"),
        (
            lambda: paddle.crf_decoding(X, np.zeros((10, 8)), Ragged([0, 0, 0], [0, 2, 3])),
            ValueError,
            "needs the lengths of input",
        ),
        (lambda: paddle.warpctc(X.values, X), TypeError, "without input_length, input must be"),
        (lambda: paddle.lod_reset(X), ValueError, "both None"),
        (lambda: paddle.lod_reset(X, [2, 1]), ValueError, "lod_reset: offsets must start at 0"),
        (lambda: paddle.lod_reset(X, [[0, 1], [1, 3]]), ValueError, r"y has shape \(2, 2\)"),
        (lambda: paddle.lod_append(X, [0, 3]), ValueError, "level 0 must cover all 1 sequences"),
        (lambda: paddle.sequence_pool(X, "mean"), ValueError, "pool_type must be one of"),
        (lambda: paddle.sequence_unpad(X.values, [1, 9, 1]), ValueError, r"length\[1\] is 9"),
        (lambda: paddle.broadcast_tensors(X.values), TypeError, "input must be a list"),
    ],
)
def test_bad_input(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()
