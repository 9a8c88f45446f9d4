"""Pooling and softmax: every tile shape, special values, accuracy and tracing."""

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from tests.ops.sequence import reference
from tests.ops.sequence.entries import ragged
from tests.table import as_torch, assert_close, assert_same_bits, gradients

LENGTHS = [0, 1, 7, 8, 31, 32, 33, 0, 70, 600]
OPERATORS = {mode: (nopad.sequence_pool, reference.pool, [mode]) for mode in reference.POOLS}
OPERATORS["softmax"] = (nopad.sequence_softmax, reference.softmax, [])


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-13)])
def test_every_tile_and_tail(name, dtype, tolerance, rng):
    call, exact, options = OPERATORS[name]
    for row_shape in [
        (),
        (0,),
        (1,),
        (2,),
        (3,),
        (8,),
        (16,),
        (23,),
        (41,),
        (4, 16),
        (67,),
        (128,),
        (255,),
    ]:
        sample = ragged(rng, LENGTHS, *row_shape)
        x, x64 = as_torch(sample, dtype), as_torch(sample, "float64")
        got, expected = call(x, *options), exact(x64, *options)
        assert_close(got, expected, tolerance)
        assert_close(gradients(got, x), gradients(expected, x64), tolerance)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("width", [1, 3, 150])
def test_result_ignores_batch_companions(name, width, rng):
    call, _, options = OPERATORS[name]
    x = Ragged.from_lengths(rng.standard_normal((sum(LENGTHS), width), np.float32), LENGTHS)
    whole = call(x, *options)
    for i in range(len(x)):
        assert_same_bits(call(x[i : i + 1], *options), whole[i : i + 1])


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "softmax"])
@pytest.mark.parametrize("width", [1, 3, 150])
def test_nan_reaches_its_own_column_of_its_own_sequence(name, width, rng):
    call, _, options = OPERATORS[name]
    for row in range(2, 42):
        x = ragged(rng, [2, 40, 3], width)
        x.values[row, -1] = np.nan
        result, expected = call(x, *options), np.zeros((3, width), bool)
        expected[1, -1] = True
        if name == "softmax":
            result, expected = result.values, expected.repeat(x.lengths, axis=0)
        np.testing.assert_array_equal(np.isnan(result), expected)


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_gradient_goes_to_the_first_extreme(width, mode, sign):
    column = sign * torch.tensor([1, 5, 5, -np.inf, -np.inf, 9, np.nan, np.nan])
    values = column[:, None].repeat(1, width).requires_grad_()
    pooled = nopad.sequence_pool(Ragged.from_lengths(values, [3, 2, 3]), mode)
    pooled.sum().backward()
    np.testing.assert_array_equal(sign * pooled.detach()[:, -1], [5, -np.inf, np.nan])
    assert values.grad[:, -1].tolist() == [0, 1, 0, 1, 0, 0, 1, 0]


def test_first_and_last_copy_exactly():
    x = Ragged.from_list([[-0.0, np.nan, np.inf]])
    assert np.signbit(nopad.sequence_pool(x, "first")).all()
    assert nopad.sequence_pool(x, "last").tolist() == [np.inf]


@pytest.mark.parametrize("width", [1, 9])
def test_long_float32_sums_stay_accurate(width, rng):
    x = Ragged.from_lengths(rng.random((1_000_000, width), np.float32), [1_000_000])
    exact = x.values.sum(0, np.float64)
    np.testing.assert_allclose(nopad.sequence_pool(x, "sum")[0], exact, rtol=1e-7)
    np.testing.assert_allclose(nopad.sequence_softmax(x).values.sum(0, np.float64), 1, rtol=2e-7)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrt"])
@pytest.mark.parametrize("width", [1, 2, 17, 40, 150])
@pytest.mark.parametrize("length", [3, 16, 17, 49, 1000])
def test_pooled_sums_are_carried_in_float64(mode, width, length):
    values = np.tile(np.arange(1, width + 1, dtype=np.float32), (length, 1))
    divisor = {"sum": 1, "mean": length, "sqrt": np.sqrt(length)}[mode]
    values[0], values[-1] = 1e10, -1e10
    expected = (values.sum(0, np.float64) / divisor).astype(np.float32)
    assert_same_bits(nopad.sequence_pool(Ragged.from_lengths(values, [length]), mode)[0], expected)


def test_mean_is_finite_where_the_sum_is_not():
    x = Ragged.from_lengths(np.full((4, 2), 3e38, np.float32), [4])
    assert_same_bits(nopad.sequence_pool(x, "mean"), x.values[:1])


def test_softmax_of_extreme_scores():
    x = Ragged.from_list([[1e30, -np.inf, 1e30], [-1e30], [-np.inf, -np.inf]])
    expected = [0.5, 0, 0.5, 1, np.nan, np.nan]
    np.testing.assert_array_equal(nopad.sequence_softmax(x).values, expected)


def test_pooling_drops_one_level():
    x = Ragged(np.arange(4.0), [0, 2, 2, 3], [0, 1, 1, 4])
    inner = nopad.sequence_pool(x, "sum", pad_value=-1)
    assert [part.tolist() for part in inner] == [[0, -1], [], [6]]
    assert nopad.sequence_pool(inner, "max").tolist() == [0, 0, 6]


def test_bad_options():
    x = Ragged.from_list([[1.0]])
    with pytest.raises(ValueError, match="mode must be one of 'sum'"):
        nopad.sequence_pool(x, "average")
    with pytest.raises(TypeError, match="pad_value must be one number"):
        nopad.sequence_pool(x, "sum", pad_value=[1, 2])
