import numpy as np
import pytest
import scipy.sparse
import torch

import nopad
from nopad import Ragged
from tests.ops.dot.operands import as_tensor, from_tensor, mask, untidy_csr
from tests.ops.take import reference

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "float16", ">f4", "int64", "complex64", "clongdouble"]
)
@pytest.mark.parametrize("mode", ["raise", "clip", "wrap"])
def test_matches_numpy(dtype, mode, rng, use_threads):
    use_threads(3)
    for _ in range(60):
        shape = rng.choice([1, 2, 3, 7, 33], rng.integers(1, 4))
        a, axis = rng.integers(0, 99, shape).astype(dtype), rng.integers(-len(shape), len(shape))
        reach = shape[axis] * (1 if mode == "raise" else 3)
        indices = rng.integers(-reach, reach, [(), (0,), (1,), (150,), (4, 5)][rng.integers(5)])
        result = nopad.take(a, indices, axis, mode=mode)
        assert result.dtype == a.dtype
        np.testing.assert_array_equal(result, np.take(a, indices, axis, mode=mode))


def test_nothing_from_an_empty_axis():
    assert nopad.take(np.ones((0, 3)), []).shape == (0, 3)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.complex64])
def test_tensor_dtypes(dtype):
    a = torch.arange(12).reshape(4, 3).to(dtype)
    assert torch.equal(nopad.take(a, [3, 0]), a[[3, 0]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("shape", [(9,), (9, 0), (9, 150), (2, 9, 1), (1, 9, 3), (0, 9, 3)])
def test_gradient_adds_up_repeats(dtype, shape, rng):
    axis = shape.index(9)
    a = torch.zeros(shape, dtype=dtype, requires_grad=True)
    indices = torch.from_numpy(rng.integers(-9, 5, (6, 7)))
    result = nopad.take(a, indices, axis)
    upstream = torch.randn_like(result)
    (expected,) = torch.autograd.grad(reference.take(a, indices, axis), a, upstream)
    torch.testing.assert_close(torch.autograd.grad(result, a, upstream)[0], expected)


@pytest.mark.parametrize("rows", [64, 1000, 300_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_gradient_has_the_bits_of_the_dense_one(rows, dtype, rng, use_threads, polls):
    a = torch.zeros(rows, 3, 3, dtype=dtype, requires_grad=True)
    indices = np.r_[rng.zipf(1.3, 200) % rows, -1, 63]
    upstream = torch.randn(202, 3, 3, dtype=dtype)
    (expected,) = torch.autograd.grad(nopad.take(a, indices), a, upstream)
    for count in 1, 4:
        use_threads(count)
        (gradient,) = torch.autograd.grad(nopad.take(a, indices, sparse_grad=True), a, upstream)
        assert gradient.is_coalesced()
        np.testing.assert_array_equal(gradient.indices()[0], np.unique(indices % rows))
        assert torch.equal(gradient.to_dense(), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex64"])
def test_table_that_starts_within_a_word(dtype):
    memory = np.zeros(200, np.int64).view(np.uint8)
    a = memory[np.dtype(dtype).alignment :][: 24 * np.dtype(dtype).itemsize].view(dtype)
    a[:] = np.arange(24)
    np.testing.assert_array_equal(nopad.take(a.reshape(3, 8), [2, 0]), a.reshape(3, 8)[[2, 0]])


def test_second_derivative_in_bfloat16():
    a = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    (slope,) = torch.autograd.grad(nopad.take(a, [0, 0]).square().sum(), a, create_graph=True)
    assert torch.autograd.grad(slope.sum(), a)[0].tolist() == [4, 0]


@pytest.mark.parametrize("storage", ["csr", "csc", "coo"])
@pytest.mark.parametrize("mode", ["raise", "clip", "wrap"])
def test_rows_of_a_sparse_matrix(storage, mode, rng):
    matrix, indices = untidy_csr(rng, (9, 14)).asformat(storage), rng.integers(-9, 9, 20)
    rows, leaf = np.arange(9).take(indices, mode=mode), as_tensor(matrix)
    tensor = nopad.take(leaf, indices, mode=mode)
    for result in nopad.take(matrix, indices, mode=mode), from_tensor(tensor):
        assert type(result) is scipy.sparse.csr_array
        np.testing.assert_array_equal(result.toarray(), matrix.toarray()[rows])
        np.testing.assert_array_equal(mask(result), mask(matrix)[rows])
    (gradient,) = torch.autograd.grad(tensor.values().sum(), leaf)
    repeats = np.bincount(rows, minlength=9)[:, None]
    np.testing.assert_array_equal(gradient.to_dense(), repeats * mask(matrix))
    assert type(nopad.take(scipy.sparse.csr_matrix(matrix), [])) is scipy.sparse.csr_matrix


@pytest.mark.parametrize(
    ("a", "indices", "options", "error", "message"),
    [
        (np.eye(3), [[0, 1], [3, 0]], {}, IndexError, r"indices\[1, 0\] is 3"),
        (np.eye(3), -4, {}, IndexError, r"indices\[\(\)\] is -4"),
        (np.ones((0, 0)), [0], {"mode": "wrap"}, IndexError, "axis is empty"),
        (np.eye(3), [True], {}, TypeError, "must hold integers"),
        (np.eye(3), [0], {"axis": 2}, ValueError, r"must be in \[-2, 2\)"),
        (np.eye(3), [0], {"mode": "embedding"}, ValueError, "mode must be one of"),
        (np.eye(3), [0], {"axis": 1, "sparse_grad": True}, ValueError, "needs axis 0"),
        (np.eye(3), Ragged([0], [0, 1]), {"axis": 1}, ValueError, "needs axis 0"),
        (scipy.sparse.csr_array((3, 3)), [3], {}, IndexError, r"indices\[0\] is 3"),
        (scipy.sparse.csr_array((3, 3)), [[0]], {}, ValueError, r"must be \(rows,\)"),
        (scipy.sparse.csr_array((3, 3)), [0], {"axis": 1}, ValueError, "axis must be 0"),
        (nopad.RowSparse([], [], (3,)), [0], {}, TypeError, "is row-sparse"),
    ],
)
def test_bad_arguments(a, indices, options, error, message):
    with pytest.raises(error, match=message):
        nopad.take(a, indices, **options)


def test_dense_arrays_load_neither_torch_nor_sparse_scipy(run_python):
    code = (
        "import sys, nopad; nopad.take([1], [0]); print({'torch', 'scipy.sparse'} & {*sys.modules})"
    )
    assert run_python("-c", code).strip() == "set()"


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.complex32])
def test_dtypes_that_numpy_lacks(dtype):
    a = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).to(dtype).requires_grad_()
    taken = nopad.take(a, [1, 1])
    assert taken.dtype == dtype
    assert taken.tolist() == [[3, 4], [3, 4]]
    taken.backward(taken.detach())
    assert a.grad.tolist() == [[0, 0], [6, 8]]
