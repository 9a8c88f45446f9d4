"""Random operands of every storage. Their values are small integers, so every sum is exact."""

import numpy as np
import scipy.sparse
import torch

from nopad import RowSparse

FORMATS = ("dense", "csr", "row_sparse")


def untidy_csr(rng, shape, density=0.3):
    """With empty rows, stored zeros, and unsorted and repeated entries."""
    lengths = rng.binomial(shape[1], density, shape[0]) * (rng.random(shape[0]) < 0.7)
    indices = rng.integers(0, max(shape[1], 1), lengths.sum())
    values = rng.integers(-2, 3, len(indices)).astype(float)
    matrix = scipy.sparse.csr_array((values, indices, np.r_[0, lengths.cumsum()]), shape)
    dtype = rng.choice([np.int32, np.int64])
    matrix.indptr, matrix.indices = matrix.indptr.astype(dtype), matrix.indices.astype(dtype)
    return matrix


def draw(rng, storage, shape):
    if storage == "csr":
        density = rng.choice([0, 0.05, 0.4, 0.4])
        matrices = untidy_csr(rng, shape, density), untidy_csr(rng, shape[::-1], density).T
        return (*matrices, matrices[0].tocoo())[rng.integers(3)]
    values = rng.integers(-2, 3, shape).astype(float)
    if storage == "dense":
        return values
    rows = np.flatnonzero(rng.random(shape[0]) < 0.5)
    return RowSparse(values[rows], rows, shape)


def as_tensor(operand):
    """A leaf of the same storage. Torch allows no unsorted or repeated entries in CSR or CSC."""
    if isinstance(operand, np.ndarray):
        return torch.tensor(operand, requires_grad=True)
    options = {"size": operand.shape, "check_invariants": False, "requires_grad": True}
    if isinstance(operand, RowSparse):
        return torch.sparse_coo_tensor(operand.indices[None].copy(), operand.values, **options)
    if operand.format == "coo":
        return torch.sparse_coo_tensor(np.stack(operand.coords), operand.data, **options)
    tidy = operand.copy()
    tidy.sum_duplicates()
    build = getattr(torch, f"sparse_{tidy.format}_tensor")
    return build(tidy.indptr, tidy.indices, tidy.data, **options)


def from_tensor(tensor):
    tensor = tensor.detach()
    if tensor.layout == torch.strided:
        return tensor.numpy()
    tensor = tensor.to_sparse_coo().coalesce()
    values, indices = tensor.values().numpy(), tensor.indices().numpy()
    if tensor.sparse_dim() == 1:
        return RowSparse(values, indices[0], tensor.shape)
    return scipy.sparse.csr_array((values, tuple(indices)), tensor.shape)


def format_of(operand):
    if isinstance(operand, np.ndarray):
        return "dense"
    return "row_sparse" if isinstance(operand, RowSparse) else "csr"


def dense(operand):
    if isinstance(operand, np.ndarray):
        return operand
    return operand.to_dense() if isinstance(operand, RowSparse) else operand.toarray()


def mask(operand):
    """Which entries are stored."""
    stored = np.full(operand.shape, isinstance(operand, np.ndarray))
    if isinstance(operand, RowSparse):
        stored[operand.indices] = True
    elif scipy.sparse.issparse(operand):
        stored[operand.tocoo().coords] = True
    return stored
