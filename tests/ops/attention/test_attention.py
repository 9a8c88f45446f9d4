"""What the table's short samples do not reach: many blocks, dropout, NaN and memory."""

import tracemalloc

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from nopad.ops.attention import portable
from nopad.ops.attention.definitions import ATTENTION
from nopad.tensors.ragged import shape_of
from tests.ops.attention import reference
from tests.ops.attention.entries import sample
from tests.table import as_numpy, as_torch, assert_close, assert_same_bits, gradients

QUERIES, KEYS = [300, 0, 65, 17, 530, 64], [290, 9, 200, 0, 70, 64]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-11)])
@pytest.mark.parametrize(
    ("options", "heads", "widths"),
    [
        ({}, (2, 2), (32, 32)),
        ({"causal": True}, (2, 1), (64, 64)),
        ({"window": 0}, (1, 1), (1, 3)),
        ({"window": (70, 5)}, (4, 2), (20, 83)),
        ({"window": (3, None)}, (1, 1), (48, 7)),
    ],
)
def test_many_blocks(options, heads, widths, dtype, tolerance, rng):
    args = as_torch(sample(rng, QUERIES, KEYS, heads, widths), dtype)
    exact = as_torch(args, "float64")
    result, expected = nopad.attention(*args, **options), reference.attention(*exact, **options)
    assert_close(result, expected, tolerance)
    assert_close(gradients(result, args), gradients(expected, exact), tolerance)


def test_bits_depend_on_neither_threads_nor_companions(rng, use_threads):
    args = as_torch(sample(rng, QUERIES, KEYS, (4, 2), (24, 24)), "float32")
    outcomes = []
    for count in (1, 3):
        use_threads(count)
        result = nopad.attention(*args, window=100)
        outcomes.append((result, gradients(result, args)))
    assert_same_bits(*outcomes)
    for i in range(len(QUERIES)):
        alone = nopad.attention(*(x[i : i + 1] for x in args), window=100)
        assert_same_bits(alone.values, result[i])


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
    given = *(x.values for x in args), *shapes, torch.tensor([2**31 - 5]), 90, 40, 0.5, 0.3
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
        return gradients(nopad.attention(*args, causal=True), args)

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
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"dropout": 1.5}, ValueError, "dropout must be from 0 to 1"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be one number"),
    ],
)
def test_bad_options(options, error, pattern, rng):
    with pytest.raises(error, match=pattern):
        nopad.attention(*sample(rng, [2]), **options)
