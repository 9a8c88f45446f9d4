import pickle

import numpy as np
import pytest
import torch

from nopad import FrozenLinear, Ragged
from nopad.cpu import instructions
from tests.ops.linear.reference import ACTIVATIONS, linear
from tests.table import assert_same_bits

ERRORS = {"full": 1e-6, "bfloat16": 5e-3, "int8": 0.025}
every_precision = pytest.mark.parametrize("precision", ERRORS)


def _sample(rng, rows, inputs, outputs):
    shapes = (rows, inputs), (outputs, inputs), (outputs,)
    x, weight, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return x, weight / inputs**0.5, bias


def _error(got, expected):
    """Of the worst row."""
    return (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@every_precision
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 9), (37, 70), (128, 64), (700, 333)])
def test_it_is_right_with_the_same_bits_in_any_batch(precision, inputs, outputs, rng, use_threads):
    x, weight, bias = _sample(rng, 330, inputs, outputs)
    layer = FrozenLinear(weight, bias, precision=precision, activation="tanh")
    use_threads(1)
    y = layer(x)
    assert _error(y, linear(x, weight, bias, "tanh")) < ERRORS[precision] * (1 + (inputs == 1))
    use_threads(3)
    for rows in (0, 1, 7, 100, 330):
        assert_same_bits(layer(x[len(x) - rows :]), y[len(x) - rows :])


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 5e-7), (np.float64, 2e-15)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation, dtype, bound):
    x = np.concatenate([np.linspace(-12, 12, 20_001), [-1e10, 1e10, np.nan]], dtype=dtype)[:, None]
    y = FrozenLinear([[1.0]], activation=activation)(x)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, linear(x, [[1]], 0, activation), bound / 2, bound)


@pytest.mark.parametrize("kind", ["outliers", "quiet features", "positive", "dead features"])
def test_int8_needs_no_calibration(kind, rng):
    x, weight, _ = _sample(rng, 50, 256, 128)
    if kind == "outliers":  # to which the weights pay little heed, as in a trained transformer
        x[:, [7, 200]] *= 30
        weight[:, [7, 200]] /= 10
    if kind == "quiet features":
        x, weight = x * np.geomspace(1, 1e-4, 256), weight / np.geomspace(1, 1e-4, 256)
    if kind == "positive":
        x, weight = abs(x) + 1, weight + 0.05
    if kind == "dead features":
        weight[:, ::3], weight[5] = 0, 0
    assert _error(FrozenLinear(weight, precision="int8")(x), linear(x, weight)) < 0.035


@every_precision
def test_nan_stays_in_its_row(precision, rng):
    x, weight, bias = _sample(rng, 5, 20, 3)
    x[2, 19] = np.nan
    y = FrozenLinear(weight, bias, precision=precision)(x)
    assert np.isnan(y).sum(axis=1).tolist() == [0, 0, 3, 0, 0]


@every_precision
def test_the_input_sets_the_kind_of_the_result(precision):
    module = torch.nn.Linear(6, 4)
    layer, x = FrozenLinear(module.weight, module.bias, precision=precision), torch.randn(2, 3, 6)
    y = layer(x)
    torch.testing.assert_close(y, module(x), atol=0.05, rtol=0)
    assert [layer(x.to(it)).dtype for it in (torch.float64, torch.bfloat16)] == [
        torch.float64,
        torch.bfloat16,
    ]
    assert_same_bits(layer(x[1, 2].numpy()), y[1, 2].numpy())
    assert_same_bits(layer(x.transpose(0, 1)), y.transpose(0, 1))
    assert_same_bits(layer(Ragged.from_lengths(x[0], [0, 3])), Ragged.from_lengths(y[0], [0, 3]))


@pytest.mark.parametrize(("precision", "size"), [("full", 4), ("bfloat16", 2), ("int8", 1)])
def test_a_pickle_holds_the_rounded_weights_and_gives_the_same_bits(precision, size, rng):
    x, weight, bias = _sample(rng, 4, 512, 50)
    layer = FrozenLinear(weight, bias, precision=precision, activation="gelu")
    stored = pickle.dumps(layer)
    assert len(stored) < 1.15 * size * weight.size
    assert b"nopad." not in stored
    assert_same_bits(pickle.loads(stored)(x), layer(x))


def test_a_pickle_from_a_processor_with_wider_sums_never_saturates(rng, monkeypatch):
    x, weight, _ = _sample(rng, 200, 256, 64)
    monkeypatch.setattr(instructions, "largest_pair_sum", lambda: 256)
    stored = pickle.dumps(FrozenLinear(weight, precision="int8"))
    monkeypatch.setattr(instructions, "largest_pair_sum", lambda: 128)
    layer = pickle.loads(stored)
    whole = layer.__getstate__()["weights"][0]["words"].view(np.int8)[:, :256]
    assert abs(whole.reshape(-1, 2).sum(axis=1)).max() <= 128
    assert _error(layer(x), linear(x, weight)) < ERRORS["int8"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: FrozenLinear(w[0]), r"weight has shape \(3,\)"),
        (lambda w: FrozenLinear(w[:0]), "with no value"),
        (lambda w: FrozenLinear(w, np.ones(3)), r"bias has shape \(3,\), but must be \(2,\)"),
        (lambda w: FrozenLinear(w, activation="swish"), "activation must be one of"),
        (lambda w: FrozenLinear(w, precision="half"), "precision must be one of"),
        (lambda w: FrozenLinear(w * 1e300, precision="int8"), r"weight\[0, 0\] is inf"),
        (lambda w: FrozenLinear(np.ones((1, 70_000)), precision="int8"), "sums at most"),
        (lambda w: FrozenLinear(w)(w.T), r"x has shape \(3, 2\), but must be \(3, 3\)"),
        (lambda w: FrozenLinear(w)(Ragged.from_lengths(w[0], [3])), "x.values has shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 3)))
