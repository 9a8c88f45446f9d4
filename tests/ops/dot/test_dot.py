from itertools import product

import numpy as np
import pytest
import scipy.sparse
import torch

import nopad
from nopad import RowSparse
from nopad.ops.dot.cpu import fill, operators as cpu
from nopad.tensors import limits
from nopad.tensors.sparse import csr
from tests.ops.dot import reference
from tests.ops.dot.operands import (
    FORMATS,
    as_tensor,
    dense,
    draw,
    format_of,
    from_tensor,
    mask,
    untidy_csr,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
every_pair = pytest.mark.parametrize("formats", list(product(FORMATS, FORMATS)), ids="-".join)
TRANSPOSES = list(product([False, True], repeat=2))


def cases(rng, formats, repeats):
    for transposes, out_format, _ in product(TRANSPOSES, FORMATS, range(repeats)):
        m, k, n = rng.choice([0, 1, 2, 5, 9, 17, 40], 3).tolist()
        a = draw(rng, formats[0], (k, m) if transposes[0] else (m, k))
        b = draw(rng, formats[1], (n, k) if transposes[1] else (k, n))
        options = {"transpose_a": transposes[0], "transpose_b": transposes[1]}
        yield a, b, transposes, {**options, "out_format": out_format}


def assert_product(result, a, b, transposes, out_format):
    expected = reference.dot(dense(a), dense(b), *transposes)
    assert format_of(result) == out_format
    np.testing.assert_array_equal(dense(result), expected, strict=True)
    if out_format != "dense":
        formats = format_of(a), format_of(b)
        masks = [mask(a), mask(b)]
        if formats[1] == "row_sparse":  # a stored row counts even if it has no columns
            masks[1] = np.isin(np.arange(b.shape[0]), b.indices)[:, None]
        stored = reference.stored(expected, masks, formats, transposes, out_format)
        if out_format == "csr":
            assert result.has_canonical_format
            np.testing.assert_array_equal(mask(result), stored)
        else:
            np.testing.assert_array_equal(result.indices, np.flatnonzero(stored))


@every_pair
def test_values_and_stored_entries(formats, rng):
    for a, b, transposes, options in cases(rng, formats, 15):
        assert_product(nopad.dot(a, b, **options), a, b, transposes, options["out_format"])


@every_pair
def test_tensors_and_gradients(formats, rng):
    for a, b, transposes, options in cases(rng, formats, 6):
        leaves = as_tensor(a), as_tensor(b)
        result = nopad.dot(*leaves, **options)
        assert_product(from_tensor(result), a, b, transposes, options["out_format"])

        weights = torch.from_numpy(draw(rng, "dense", result.shape))
        gradients = torch.autograd.grad(result.to_dense(), leaves, weights)
        exact = as_tensor(dense(a)), as_tensor(dense(b))
        weights *= torch.from_numpy(mask(from_tensor(result)))
        expected = torch.autograd.grad(reference.dot(*exact, *transposes), exact, weights)
        for operand, leaf, got, want in zip((a, b), leaves, gradients, expected, strict=True):
            assert got.layout == leaf.layout
            np.testing.assert_array_equal(mask(from_tensor(got)), mask(operand))
            np.testing.assert_array_equal(dense(from_tensor(got)), want.numpy() * mask(operand))


@pytest.mark.parametrize("out_format", ["csr", "row_sparse"])
@pytest.mark.parametrize("storage", FORMATS)
def test_upstream_gradient_may_have_any_pattern(out_format, storage, rng):
    a, b = as_tensor(draw(rng, "dense", (9, 7))), untidy_csr(rng, (7, 11))
    result, upstream = nopad.dot(a, b, out_format=out_format), draw(rng, storage, (9, 11))
    if storage == "csr":  # the layouts that torch lets through
        upstream = upstream.asformat("csr" if out_format == "csr" else "coo")
    (gradient,) = torch.autograd.grad(result, a, as_tensor(upstream).detach())
    expected = (dense(upstream) * mask(from_tensor(result))) @ b.toarray().T
    np.testing.assert_array_equal(gradient, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_width_of_tile(dtype, rng, use_threads):
    use_threads(3)
    matrix = untidy_csr(rng, (1100, 21)).astype(dtype)
    for width in [*range(1, 20), *range(23, 150, 7), 128, 257]:
        b = draw(rng, "dense", (21, width)).astype(dtype)
        np.testing.assert_array_equal(nopad.dot(matrix, b), matrix @ b, strict=True)
        np.testing.assert_array_equal(nopad.dot(b.T, matrix.T), (matrix @ b).T, strict=True)


def test_a_row_does_not_depend_on_its_companions(rng):
    a, b = rng.standard_normal((70, 50), np.float32), untidy_csr(rng, (50, 30)) / 3
    whole = nopad.dot(a, b)
    for count in (1, 3, 20):
        np.testing.assert_array_equal(nopad.dot(a[:count], b), whole[:count])


@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize("vector_storage", ["dense", "row_sparse"])
@pytest.mark.parametrize("out_format", ["dense", "row_sparse"])
def test_vectors(storage, vector_storage, out_format, rng):
    matrix, left, right = (
        draw(rng, storage, (9, 12)),
        *(draw(rng, vector_storage, (size,)) for size in (9, 12)),
    )
    for a, b in (left, matrix), (matrix, right):
        result = nopad.dot(a, b, out_format=out_format)
        np.testing.assert_array_equal(dense(result), dense(a) @ dense(b), strict=True)
        result = nopad.dot(as_tensor(a), as_tensor(b), out_format=out_format)
        np.testing.assert_array_equal(dense(from_tensor(result)), dense(a) @ dense(b), strict=True)
    assert nopad.dot(left, left, transpose_a=True) == dense(left) @ dense(left)


@pytest.mark.parametrize("convert", [list, np.array])
def test_dense_times_csr_stores_whole_columns(convert):
    b = scipy.sparse.csr_array([[0, 3, 0], [0, 4, 0]])
    result = nopad.dot(convert([[1, 2], [0, 0]]), b, out_format="csr")
    assert (result.indptr.tolist(), result.indices.tolist()) == ([0, 1, 2], [1, 1])
    assert result.data.tolist() == [11, 0]


@every_pair
def test_default_format(formats, rng):
    result = nopad.dot(*(draw(rng, storage, (4, 4)) for storage in formats), transpose_a=True)
    assert format_of(result) == ("csr" if formats == ("csr", "csr") else "dense")


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_scipy_kind_is_kept(kind):
    matrix = kind(np.eye(3))
    assert type(nopad.dot(np.eye(3), matrix, out_format="csr")) is kind
    assert type(nopad.dot(matrix.tocsc(), matrix)) is kind
    assert type(nopad.dot(matrix, np.eye(3))) is np.ndarray


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("float32", "float64", "float32"),
        ("float64", "float32", "float64"),
        ("int64", "float32", "float32"),
        ("bool", "float16", "float16"),
        ("float32", "bool", "float32"),
        ("int32", "uint8", "float64"),
    ],
)
def test_first_float_sets_the_dtype(a, b, expected):
    result = nopad.dot(scipy.sparse.csr_array(np.eye(2, dtype=a)), np.ones((2, 3), b))
    np.testing.assert_array_equal(result, np.ones((2, 3), expected), strict=True)


def test_nan_reaches_only_the_sums_that_read_it():
    matrix = scipy.sparse.csr_array([[1.0, 0], [0, 1]])
    b = np.array([[np.nan, -np.inf], [2, 3]])
    np.testing.assert_array_equal(nopad.dot(matrix, b), b)
    np.testing.assert_array_equal(nopad.dot(b, matrix), b)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("row_shape", [(), (5,)])
def test_sparse_gradient_stores_the_rows_that_were_read(transpose, row_shape, rng):
    a = untidy_csr(rng, (30, 30), 0.05)
    b = as_tensor(draw(rng, "dense", (30, *row_shape)))
    result = nopad.dot(a, b, transpose_a=transpose, sparse_grad=True)
    assert torch.equal(result, nopad.dot(a, b, transpose_a=transpose))
    upstream = draw(rng, "dense", result.shape)
    result.backward(torch.from_numpy(upstream))
    a = a if transpose else a.T
    assert b.grad.is_coalesced()
    np.testing.assert_array_equal(b.grad.indices()[0], np.flatnonzero(mask(a).any(1)))
    np.testing.assert_array_equal(b.grad.to_dense(), a @ upstream)


def test_nothing_has_the_dense_size_of_a_sparse_operand():
    size = 2**40
    wide = torch.sparse_csr_tensor(
        [0, 1, 2], [5, size - 1], [2.0, 3.0], (2, size), requires_grad=True
    )
    ones = torch.ones(2, 2, requires_grad=True)
    nopad.dot(ones, wide, out_format="csr").values().sum().backward()
    tall = nopad.dot(wide, ones, transpose_a=True, out_format="row_sparse")
    assert tall.indices().tolist() == [[5, size - 1]]
    assert wide.grad.values().tolist() == [2, 2]
    (gradient,) = torch.autograd.grad(nopad.dot(wide, tall.detach()).sum(), wide)
    assert gradient.values().tolist() == [2 + 2, 3 + 3]  # the sums of the rows of `tall`


def test_large_results_get_wide_indices(monkeypatch):
    a, b = np.ones((10, 2)), scipy.sparse.csr_array(np.ones((2, 10)))
    assert nopad.dot(a, b, out_format="csr").indices.dtype == np.int32
    monkeypatch.setattr(csr, "_INT32_LIMIT", 100)
    result = nopad.dot(a, b, out_format="csr")
    assert result.indices.dtype == result.indptr.dtype == np.int64
    np.testing.assert_array_equal(result.toarray(), np.full((10, 10), 2))


def test_a_result_too_large_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(cpu, "multiply", None)
    row = scipy.sparse.csr_array(np.ones((1, 10**6)))
    for out_format in FORMATS:
        with pytest.raises(MemoryError, match="GiB"):
            nopad.dot(np.ones((10**6, 1)), row, out_format=out_format)
    monkeypatch.setattr(limits, "_memory_limit", lambda: 10**7)  # the values alone would fit
    with pytest.raises(MemoryError):
        nopad.dot(np.ones((1, 1)), row, out_format="csr")


@pytest.mark.parametrize("convert", [lambda matrix: matrix, as_tensor], ids=["scipy", "torch"])
def test_a_huge_product_of_two_csr_is_refused_at_once(convert):
    row = convert(scipy.sparse.csr_array(np.ones((1, 10**6))))
    with pytest.raises(MemoryError, match="GiB"):
        nopad.dot(row, row, transpose_a=True)


@pytest.mark.parametrize("density", [0.03, 0.1, 0.5])
@pytest.mark.parametrize("layouts", list(product(["csr", "csc"], repeat=2)))
def test_two_csr_are_refused_only_if_their_product_is_too_large(density, layouts, rng, monkeypatch):
    a, b = (
        scipy.sparse.random_array(shape, density=density, format=layout, random_state=rng)
        for shape, layout in zip([(30, 40), (40, 50)], layouts, strict=True)
    )
    b = type(b)((b.data.repeat(2), b.indices.repeat(2), 2 * b.indptr), b.shape)
    entries = np.count_nonzero(a.toarray() @ b.toarray())
    monkeypatch.setattr(fill, "_ENTRIES_AT_ONCE", 64)
    monkeypatch.setattr(limits, "_memory_limit", lambda: 12 * entries)
    assert nopad.dot(a, b).nnz == entries
    monkeypatch.setattr(limits, "_memory_limit", lambda: 12 * entries - 1)
    with pytest.raises(MemoryError):
        nopad.dot(a, b)


@pytest.mark.parametrize(
    ("part", "contents", "message"),
    [
        ("indptr", [0, 2, 1, 3], "indptr must not fall, but row 1 runs from 2 to 1"),
        ("indptr", [0, 1, 2, 9], "must run from 0 to its 3 entries"),
        ("indptr", [-1, 1, 2, 3], "must run from 0"),
        ("indptr", [0, 3], r"indptr must have shape \(4,\)"),
        ("indices", [0, 3, 2], "row 1 has an entry in column 3"),
        ("indices", [0, 1, -1], "row 2 has an entry in column -1"),
        ("data", [1], "vectors of one length"),
    ],
)
def test_malformed_csr(part, contents, message):
    matrix = scipy.sparse.csr_array(np.eye(3))
    setattr(matrix, part, np.array(contents, getattr(matrix, part).dtype))
    tensor = torch.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data, (3, 3))
    for bad in matrix, tensor:
        for call, args in [
            (nopad.dot, (bad, np.eye(3))),
            (nopad.dot, (np.eye(3), bad)),
            (nopad.to_format, (bad, "dense")),
            (nopad.take, (bad, [0])),
        ]:
            with pytest.raises(ValueError, match=f"{call.__name__}: . is malformed.*{message}"):
                call(*args)


def test_malformed_coo():
    matrix = scipy.sparse.coo_array(np.eye(3))
    matrix.row[1] = 7
    rows = torch.sparse_coo_tensor([[0, 7]], torch.ones(2, 3), (3, 3))
    for bad in matrix, as_tensor(matrix), rows:
        with pytest.raises(ValueError, match="entry 1 is at 7 on axis 0"):
            nopad.dot(bad, np.eye(3))


def test_a_pattern_spoilt_after_the_forward_pass_is_caught():
    matrix, b = scipy.sparse.csr_array(np.eye(3)), as_tensor(np.eye(3))
    result = nopad.dot(matrix, b)
    matrix.indices[0] = 99
    with pytest.raises(ValueError, match="malformed"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("a", "options", "error", "message"),
    [
        (np.ones((2, 2, 2)), {}, ValueError, "a must be a matrix or a vector"),
        (np.ones((3, 2)), {"transpose_a": True}, ValueError, r"\(2, 3\) once transposed"),
        (np.ones(2), {"out_format": "csr"}, ValueError, "'csr' needs a matrix"),
        (np.eye(2), {"out_format": "coo"}, ValueError, "out_format must be one of"),
        (np.eye(2), {"sparse_grad": True}, ValueError, "needs a CSR a"),
        (np.eye(2, dtype=complex), {}, TypeError, "complex128"),
        (scipy.sparse.lil_array((2, 2)), {}, TypeError, "is LIL. Call .tocsr"),
        (RowSparse(np.ones((0, 3)), [], (2, 3)), {}, ValueError, "inner sizes 3 and 2"),
    ],
)
def test_bad_arguments(a, options, error, message):
    with pytest.raises(error, match=message):
        nopad.dot(a, np.eye(2), **options)


def test_compiled_code_can_call_it(rng):
    matrix, b = untidy_csr(rng, (5, 4)), as_tensor(draw(rng, "dense", (4, 3)))
    doubled = torch.compile(lambda a, b: 2 * nopad.dot(a, b), backend="aot_eager")
    for a in matrix, as_tensor(matrix):
        assert torch.equal(doubled(a, b), 2 * nopad.dot(matrix, b))
    gram = torch.compile(
        lambda b: nopad.dot(b, b, transpose_a=True),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    assert torch.equal(gram(b), b.T @ b)
