"""What the table's short samples do not reach: many blocks, dropout, NaN and memory."""

import tracemalloc

import numpy as np
import pytest
import torch

import nopad.nn  # which registers the operators
from nopad import Ragged
from nopad.gpu import routing
from nopad.ops.attention import portable
from nopad.ops.attention.definitions import ATTENTION
from nopad.ops.attention.sight import Options
from nopad.tensors.ragged import shape_of
from tests.ops.attention import reference
from tests.ops.attention.entries import attention, sample
from tests.ops.attention.hidden import MASKS, assert_hidden_key_is_ignored
from tests.table import as_numpy, as_torch, assert_close, assert_same_bits, gradients

QUERIES, KEYS = [300, 0, 65, 17, 530, 64, 800], [290, 9, 200, 0, 70, 64, 1100]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-11)])
@pytest.mark.parametrize(
    ("options", "heads", "widths"),
    [
        ({}, (2, 2), (32, 32)),
        ({"causal": True}, (2, 1), (64, 64)),
        ({"window": 0}, (1, 1), (1, 3)),
        ({"window": (70, 5)}, (4, 2), (20, 83)),
        ({"window": (3, None)}, (1, 1), (48, 7)),
        ({"causal": True, "align": "end"}, (2, 1), (8, 8)),
        ({"causal": True, "chunk": 100, "window": (30, None), "align": "end"}, (2, 2), (8, 8)),
        ({"causal": True, "chunk": 7, "window": 4}, (1, 1), (8, 8)),
    ],
)
def test_many_blocks(options, heads, widths, dtype, tolerance, rng):
    args = as_torch(sample(rng, QUERIES, KEYS, heads, widths), dtype)
    exact = as_torch(args, "float64")
    options = {"align": "start"} | options
    result, expected = nopad.attention(*args, **options), reference.attention(*exact, **options)
    assert_close(result, expected, tolerance)
    assert_close(gradients(result, args), gradients(expected, exact), tolerance)


@pytest.mark.parametrize("reach", [0, 20, 2000])
@pytest.mark.parametrize("options", [{"align": "start"}, {"align": "end", "window": (300, 9)}])
def test_a_bias_over_many_blocks(reach, options, rng):
    drawn = *sample(rng, QUERIES, KEYS, (2, 1)), rng.standard_normal((2, 2 * reach + 1))
    args = as_torch(drawn, "float64")
    result, expected = attention(*args, **options), reference.attention(*args, **options)
    assert_close(result, expected, 1e-11)
    assert_close(gradients(result, args), gradients(expected, args), 1e-11)


def test_bits_depend_on_neither_threads_nor_companions(rng, use_threads):
    drawn = *sample(rng, QUERIES, KEYS, (4, 2), (24, 24)), rng.standard_normal((4, 41))
    args, options, outcomes = as_torch(drawn, "float32"), {"window": 400, "align": "end"}, []
    for count in (1, 3):
        use_threads(count)
        result = attention(*args, **options)
        outcomes.append((result, gradients(result, args)))
    assert_same_bits(*outcomes)
    for i in range(len(QUERIES)):
        alone = attention(*(x[i : i + 1] for x in args[:3]), args[3], **options)
        assert_same_bits(alone.values, result[i])


@pytest.mark.parametrize("options", [{"causal": True}, {"window": 9}, {"bias": np.zeros((2, 1))}])
def test_positions_on_unequal_lengths_need_align(options, rng):
    for _ in range(2):  # the second call is prepared
        nopad.attention(*sample(rng, [2, 3], [2, 3]), **options)
    with pytest.raises(ValueError, match=r'sequence 0 has 2 rows in q and 3 in k.*align="end"'):
        nopad.attention(*sample(rng, [2, 3], [3, 2]), **options)


@pytest.mark.parametrize("form", ["kernel", "portable"])
@pytest.mark.parametrize("wild", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("options", MASKS)
def test_what_is_hidden_reaches_no_result_and_no_gradient(options, wild, form, rng, monkeypatch):
    if form == "portable":
        monkeypatch.setattr(routing, "interpreted", "meta")  # so that no call is prepared
        monkeypatch.setattr(ATTENTION, "has_back_end", lambda _: False)
    assert_hidden_key_is_ignored(options, wild, 150, rng)


@pytest.mark.parametrize("poisoned", range(3))
def test_nan_stays_in_its_sequence(poisoned, rng):
    clean = sample(rng, [20, 70, 3])
    dirty = as_numpy(clean, "float64")
    dirty[poisoned].values[25] = np.nan
    outcomes = []
    for args in (as_torch(dirty, "float32"), as_torch(clean, "float32")):
        result = nopad.attention(*args)
        assert result[1].isnan().any() == (not outcomes)
        outcomes.append([(x[:20], x[90:]) for x in (result.values, *gradients(result, args))])
    assert_same_bits(*outcomes)


def test_causal_attention_ignores_a_later_nan_value():
    zeros = Ragged.from_lengths(np.zeros((4, 1, 1), np.float32), [4])  # so rows are plain means
    v = zeros.with_values(np.float32([1, 3, 5, np.nan]).reshape(4, 1, 1))
    found = nopad.attention(zeros, zeros, v, causal=True).values.ravel()
    np.testing.assert_allclose(found, [1, 2, 3, np.nan], rtol=1e-6)


def test_the_operator_that_stored_files_name(rng):
    args = as_torch(sample(rng, [3, 5], [6, 2]), "float64")
    given = *(x.values for x in args), *(x.offsets for x in args), None, 2, 0, 0.5, 0.0, "any/512"
    result = torch.ops.nopad.attention(*given)[0]
    expected = reference.attention(*args, causal=True, window=2, scale=0.5).values
    assert_close((result, gradients(result, args)), (expected, gradients(expected, args)), 1e-11)


def test_huge_and_infinite_scores():
    q = Ragged.from_lengths(np.ones((2, 1, 1), np.float32), [1, 1])
    scores = np.float32([-np.inf] * 70 + [1e30, -1e30, 1e30, -np.inf])
    k = Ragged.from_lengths(scores.reshape(-1, 1, 1), [73, 1])
    v = k.with_values(np.arange(74.0).reshape(-1, 1, 1))
    assert nopad.attention(q, k, v).values.ravel().tolist() == [71, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_portable_form_drops_the_same_weights(dtype, rng):
    args = as_torch(sample(rng, QUERIES, KEYS, (4, 2)), dtype)
    shapes = [shape_of("test", "x", x) for x in args]
    given = *(x.values for x in args), None, *shapes, torch.tensor([2**31 - 5])
    given += (Options(90, 40, 0, "end", 0.5, 0.3),)
    result, expected = ATTENTION(*given)[0], portable.attention(*given)
    assert_close(result, expected, 1e-5)
    assert_close(gradients(result, args), gradients(expected, args), 1e-5)


def test_dropout_is_fair_and_follows_the_seed():
    q = Ragged.from_lengths(torch.zeros(400, 2, 1), [200, 200])
    v = q.with_values(torch.eye(200).repeat(2, 1)[:, None].expand(-1, 2, -1))

    def weights(seed, rate=0.25):
        torch.manual_seed(seed)
        return nopad.attention(q, q, v, dropout=rate).values * 200

    kept = (first := weights(0)) > 0
    assert torch.equal(first, weights(0))
    assert_close(first, kept / 0.75, 1e-6)
    assert kept.float().mean() == pytest.approx(0.75, abs=0.005)
    for other in (weights(1) > 0, kept.roll(200, 0), *(kept.roll(1, axis) for axis in range(3))):
        assert (kept & other).float().mean() == pytest.approx(0.75**2, abs=0.007)
    assert not weights(0, rate=1).any()


def test_memory_follows_the_rows(rng):
    def run(rows):
        args = as_torch(sample(rng, [rows], heads=(1, 1), widths=(8, 8)), "float32")
        args = *args, torch.zeros(1, 2 * rows + 1, requires_grad=True)
        return gradients(attention(*args, causal=True), args)

    run(3)
    tracemalloc.start()
    found = run(30_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30_000 * 1000
    assert all(gradient.isfinite().all() for gradient in found)


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"window": -1}, ValueError, "window must be at least 0"),
        ({"window": (1, 2, 3)}, ValueError, r"\(before, after\)"),
        ({"window": 1.5}, TypeError, "window must be an integer"),
        ({"chunk": 4}, ValueError, "Pass causal=True"),
        ({"chunk": 0, "causal": True}, ValueError, "chunk must be at least 1"),
        ({"align": "left"}, ValueError, "align must be one of 'start', 'end'"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"dropout": 1.5}, ValueError, "dropout must be from 0 to 1"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be one number"),
    ],
)
def test_bad_options(options, error, pattern, rng):
    with pytest.raises(error, match=pattern):
        nopad.attention(*sample(rng, [2]), **options)
