import pickle
from itertools import product

import numpy as np
import pytest
import scipy.sparse
import torch

import nopad
from nopad import RowSparse
from tests.ops.dot.operands import FORMATS, as_tensor, dense, draw, format_of, from_tensor, mask

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize(("storage", "out_format"), list(product(FORMATS, FORMATS)))
def test_conversions(storage, out_format, rng):
    for shape in [(0, 3), (3, 0), (1, 1), (9, 2), (7, 12)] * 4:
        a = draw(rng, storage, shape)
        stored = dense(a) != 0
        if storage == out_format:
            stored = mask(a)
        elif out_format != "csr":
            stored |= stored.any(1, keepdims=True) | (out_format == "dense")
        leaf = as_tensor(a)
        tensor = nopad.to_format(leaf, out_format)
        for result in nopad.to_format(a, out_format), from_tensor(tensor):
            assert format_of(result) == out_format
            np.testing.assert_array_equal(dense(result), dense(a), strict=True)
            np.testing.assert_array_equal(mask(result), stored)
        weights = draw(rng, "dense", shape)
        (gradient,) = torch.autograd.grad(tensor.to_dense(), leaf, torch.from_numpy(weights))
        np.testing.assert_array_equal(gradient.to_dense(), weights * stored * mask(a))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", "complex128"])
@pytest.mark.parametrize("out_format", FORMATS)
def test_dtype_is_kept(dtype, out_format):
    a = np.array([[0, 1], [0, 0]], dtype)
    np.testing.assert_array_equal(
        nopad.to_format(nopad.to_format(a, out_format), "dense"), a, strict=True
    )


def test_float16_becomes_float32_for_scipy():
    assert nopad.to_format(np.eye(2, dtype="float16"), "csr").dtype == np.float32


@pytest.mark.parametrize("shape", [(6,), (6, 2, 3)])
def test_row_sparse_of_any_rank(shape):
    a = np.zeros(shape)
    a[[1, 4]] = np.nan
    for rows in (
        nopad.to_format(a, "row_sparse"),
        from_tensor(nopad.to_format(torch.from_numpy(a), "row_sparse")),
    ):
        assert rows.indices.tolist() == [1, 4]
        np.testing.assert_array_equal(rows.to_dense(), a)
    with pytest.raises(ValueError, match="'csr' needs a matrix"):
        nopad.to_format(a, "csr")


def test_a_dense_result_too_large_is_refused():
    with pytest.raises(MemoryError):
        nopad.to_format(scipy.sparse.csr_array((10, 2**45)), "dense")


def test_retain():
    rows = RowSparse(np.array([[1], [2], [3]]), [0, 2, 5], (7, 1))
    kept = rows.retain([6, 2, 1, 2])
    assert (kept.indices.tolist(), kept.values.tolist()) == ([1, 2, 6], [[0], [2], [0]])
    assert rows.retain([]).retain([1]).indices.tolist() == []
    with pytest.raises(IndexError, match=r"rows\[0\] is 7"):
        rows.retain([7])


def test_row_sparse_owns_its_indices_and_pickles_publicly():
    indices = np.array([1, 2])
    rows = RowSparse(np.ones((2, 3)), indices, (4, 3))
    indices[0] = 99
    assert not rows.indices.flags.writeable
    assert b"tensors" not in pickle.dumps(rows)
    assert pickle.loads(pickle.dumps(rows)).to_dense().sum(1).tolist() == [0, 3, 3, 0]
    with pytest.raises(TypeError, match="to_dense"):
        np.asarray(rows)


@pytest.mark.parametrize(
    ("values", "indices", "shape", "error", "message"),
    [
        (np.ones((2, 3)), [2, 1], (4, 3), ValueError, "2 is followed by 1"),
        (np.ones((2, 3)), [1, 1], (4, 3), ValueError, "indices must rise"),
        (np.ones((2, 3)), [1, 4], (4, 3), IndexError, r"indices\[1\] is 4"),
        (np.ones((2, 3)), [1], (4, 3), ValueError, r"must be \(1, 3\)"),
        (np.ones((2, 3)), [1, 2], 4, ValueError, "shape must be a tuple"),
        (torch.ones(2, 3), [1, 2], (4, 3), TypeError, "sparse_coo_tensor"),
    ],
)
def test_bad_row_sparse(values, indices, shape, error, message):
    with pytest.raises(error, match=message):
        RowSparse(values, indices, shape)
