"""Sparse tensors to and from `Csr` and `RowSparse`, with gradients that keep their pattern."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nopad.tensors import offsets
from nopad.tensors.arrays import HostArray, lasting_view, like, to_host, to_torch
from nopad.tensors.sparse import row_sparse
from nopad.tensors.sparse.csr import Csr, check_coordinates, checked_csr
from nopad.tensors.sparse.kept_patterns import checked_once
from nopad.tensors.sparse.row_sparse import RowSparse
from nopad.torch_bridge.internals import stored_indices
from nopad.torch_bridge.transfers import is_on_host


def from_tensor(op: str, name: str, tensor: Tensor) -> Csr | RowSparse:
    shape: Any = tuple(tensor.shape)
    is_matrix = len(shape) == 2 and tensor.dense_dim() == 0
    checked = checked_csr if is_on_host(tensor) else checked_once
    if tensor.layout == torch.sparse_csr and is_matrix:
        parts: Any = tensor.crow_indices(), tensor.col_indices()
        return checked(op, name, Csr(parts[0], parts[1], _values(tensor), shape))
    if tensor.layout == torch.sparse_csc and is_matrix:
        parts = tensor.ccol_indices(), tensor.row_indices()
        return checked(op, name, Csr(parts[0], parts[1], _values(tensor), shape, True))
    if tensor.layout != torch.sparse_coo or not (is_matrix or tensor.sparse_dim() == 1):
        raise TypeError(
            f"{op}: {name} must be a CSR, CSC or COO matrix, or COO with one sparse dimension, but "
            f"is {tensor.layout} with shape {shape} and {tensor.dense_dim()} dense dimensions."
        )
    check_coordinates(op, name, list(to_host(stored_indices(tensor))), shape)
    tensor = tensor.coalesce()
    rows, *columns = lasting_view(tensor.indices())
    if not is_matrix:
        row_sparse.check_rising(op, f"the rows of {name}, which is marked coalesced,", rows)
        return row_sparse.trusted(tensor.values(), rows, shape)
    if (rows[1:] < rows[:-1]).any():
        raise ValueError(f"{op}: {name} is malformed: it is marked coalesced, but its rows fall.")
    indptr = offsets.from_lengths(np.bincount(rows, minlength=shape[0]))
    return Csr(indptr, columns[0], tensor.values(), shape)


def to_tensor(stored: Csr | RowSparse) -> Tensor:
    if isinstance(stored, Csr):
        pattern = like(stored.indptr, stored.values), like(stored.indices, stored.values)
        return _BuildCsr.apply(stored.values, *pattern, stored.shape)
    return _BuildRows.apply(stored.values, like(stored.indices, stored.values), stored.shape)


def row_sparse_tensor(values: Tensor, rows: Tensor, shape: Sequence[int]) -> Tensor:
    """A hybrid COO tensor, from rows known to rise."""
    return torch.sparse_coo_tensor(
        rows[None],
        values,
        tuple(shape),
        device=values.device,
        is_coalesced=True,
        check_invariants=False,
    )


def values_at(wanted: HostArray, stored: HostArray, values: Tensor) -> Tensor:
    """For each key of `wanted`, its value among the rising keys `stored`, or zero."""
    if np.array_equal(wanted, stored):
        return values
    found, places = (like(part, values) for part in row_sparse.locate(wanted, stored))
    return values.new_zeros((len(wanted), *values.shape[1:])).index_copy(0, found, values[places])


def _values(compressed: Tensor) -> Tensor:
    return _Values.apply(compressed) if compressed.requires_grad else compressed.values()


# Torch's own `values` of a compressed matrix has a first derivative, but fails at the second.
class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        ctx.by_column = matrix.layout == torch.sparse_csc
        by_row = matrix.detach().t() if ctx.by_column else matrix.detach()
        ctx.pattern = by_row.crow_indices(), by_row.col_indices(), by_row.shape
        return by_row.values().detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        by_row = _BuildCsr.apply(upstream.contiguous(), *ctx.pattern)
        return by_row.t() if ctx.by_column else by_row


# The backward passes of torch's own constructors go through a dense array of the whole shape.
class _BuildCsr(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, indptr: Tensor, indices: Tensor, shape: Any) -> Tensor:
        ctx.save_for_backward(indptr, indices)
        return torch.sparse_csr_tensor(
            indptr, indices, values, shape, device=values.device, check_invariants=False
        )

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> tuple[Tensor | None, ...]:
        indptr, indices = ctx.saved_tensors
        if (
            upstream.layout == torch.sparse_csr
            and torch.equal(upstream.crow_indices(), indptr)
            and torch.equal(upstream.col_indices(), indices)
        ):
            return _values(upstream), None, None, None
        rows, columns = Csr(to_host(indptr), to_host(indices), None, upstream.shape).coordinates()
        if upstream.layout == torch.strided:
            return upstream[to_torch(rows), to_torch(columns)], None, None, None
        upstream, width = upstream.to_sparse_coo().coalesce(), upstream.shape[1]
        if upstream.sparse_dim() == 1:
            found, places = row_sparse.locate(rows, to_host(upstream.indices()[0]))
            gradient = upstream.values().new_zeros(len(rows))
            gradient[found] = upstream.values()[places, columns[found]]
            return gradient, None, None, None
        its_rows, its_columns = to_host(upstream.indices())
        keys = rows * width + columns, its_rows * width + its_columns
        return values_at(*keys, upstream.values()), None, None, None


class _BuildRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Tensor, shape: Any) -> Tensor:
        ctx.save_for_backward(rows)
        return row_sparse_tensor(values, rows, shape)

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        if not upstream.is_sparse or upstream.sparse_dim() != 1:
            return upstream.index_select(0, rows).to_dense(), None, None
        upstream = upstream.coalesce()
        keys = to_host(rows), to_host(upstream.indices()[0])
        return values_at(*keys, upstream.values()), None, None
