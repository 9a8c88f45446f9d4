"""`dot`, `to_format` and sparse `take` on the GPU, against the CPU path. Every sum is exact."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

import nopad
from tests.ops.dot.operands import FORMATS, as_tensor, dense, draw, from_tensor, mask, untidy_csr

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def assert_as_on_cpu(function, operands, device, upstream_of=None):
    """The same storage, entries and gradients, all on the device."""
    outcomes = []
    for place in "cpu", device:
        leaves = [as_tensor(x).detach().to(place).requires_grad_() for x in operands]
        result = function(*leaves)
        if upstream_of is None:
            weights = as_tensor(draw(np.random.default_rng(0), "dense", result.shape))
            found = torch.autograd.grad(result.to_dense(), leaves, weights.to(place))
        else:
            found = torch.autograd.grad(result, leaves, as_tensor(upstream_of).detach().to(place))
        outcomes.append([result, *found])
    for expected, got in zip(*outcomes, strict=True):
        assert (got.device, got.layout) == (device, expected.layout)
        if got.layout == torch.sparse_csr:
            assert got.crow_indices().device == got.col_indices().device == device
        got, expected = from_tensor(got.detach().cpu()), from_tensor(expected)
        np.testing.assert_array_equal(mask(got), mask(expected))
        np.testing.assert_array_equal(dense(got), dense(expected), strict=True)


@pytest.mark.parametrize("formats", list(product(FORMATS, FORMATS)), ids="-".join)
def test_every_product(formats, device, rng):
    options = list(product([False, True], [False, True], FORMATS))
    # The interpreter is slow. Every other case still has each pair of flips, and each format.
    for flip_a, flip_b, out_format in options[:: 1 if device.type == "cuda" else 2]:
        m, k, n = rng.choice([0, 1, 3, 5, 6, 7, 8, 8], 3).tolist()
        a = draw(rng, formats[0], (k, m) if flip_a else (m, k))
        b = draw(rng, formats[1], (n, k) if flip_b else (k, n))
        dot = partial(nopad.dot, transpose_a=flip_a, transpose_b=flip_b, out_format=out_format)
        assert_as_on_cpu(dot, (a, b), device)


@pytest.mark.parametrize("rows", [1, 130])
def test_dense_times_csr_as_csr(rows, device, rng):
    operands = draw(rng, "dense", (rows, 6)), untidy_csr(rng, (6, 14))
    assert_as_on_cpu(partial(nopad.dot, out_format="csr"), operands, device)


@pytest.mark.parametrize("other", ["dense", "csr"])
def test_a_scipy_operand_may_be_untidy(other, device, rng):
    matrix = untidy_csr(rng, (7, 7), 0.8)
    operand = draw(rng, "dense", (7, 7)) if other == "dense" else untidy_csr(rng, (7, 7), 0.8)
    for function in partial(nopad.dot, matrix), partial(nopad.dot, b=matrix):
        assert_as_on_cpu(function, [operand], device)


@pytest.mark.parametrize("out_format", ["csr", "row_sparse"])
@pytest.mark.parametrize("storage", FORMATS)
def test_upstream_gradient_may_have_any_pattern(out_format, storage, device, rng):
    upstream = untidy_csr(rng, (6, 7)) if storage == "csr" else draw(rng, storage, (6, 7))
    if storage == "csr" and out_format != "csr":  # the layouts that torch lets through
        upstream = upstream.tocoo()
    dot = partial(nopad.dot, b=untidy_csr(rng, (5, 7)), out_format=out_format)
    assert_as_on_cpu(dot, [draw(rng, "dense", (6, 5))], device, upstream)


def test_vectors_and_sparse_gradients(device, rng):
    matrix = untidy_csr(rng, (6, 9))
    assert_as_on_cpu(nopad.dot, (draw(rng, "row_sparse", (6,)), matrix), device)
    dot = partial(nopad.dot, sparse_grad=True)
    assert_as_on_cpu(dot, (matrix, draw(rng, "dense", (9,))), device)


@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize("out_format", FORMATS)
def test_to_format(storage, out_format, device, rng):
    operand = untidy_csr(rng, (6, 7)).T if storage == "csr" else draw(rng, storage, (6, 7))
    assert_as_on_cpu(partial(nopad.to_format, out_format=out_format), [operand], device)


def test_rows_of_a_sparse_matrix(device, rng):
    def take(a):
        return nopad.take(a, torch.tensor([4, -1, 4, 0], device=a.device))

    assert_as_on_cpu(take, [untidy_csr(rng, (6, 7), 0.6)], device)


def test_nan_reaches_only_the_sums_that_read_it(device):
    b = torch.tensor([[torch.nan, -torch.inf], [2, 3]], device=device)
    identity = torch.eye(2).to_sparse_csr().to(device)
    for result in nopad.dot(identity, b), nopad.dot(b, identity):
        np.testing.assert_array_equal(result.cpu(), b.cpu())


def test_mixed_devices_are_refused(device):
    matrix, b = torch.eye(2).to_sparse_csr(), torch.eye(2)
    for operands in (matrix.to(device), b), (matrix, b.to(device)), (b.to(device), b):
        with pytest.raises(ValueError, match=r"dot: a is on .*, but b is on"):
            nopad.dot(*operands)
