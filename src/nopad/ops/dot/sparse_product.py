"""The product of two compressed tensors. Its pattern depends on contents, so nothing traces it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nopad.gpu.routing import on_gpu
from nopad.ops.dot.cpu import operators as cpu
from nopad.ops.dot.definitions import multiply
from nopad.ops.rows.api import by_row, pick, take_rows
from nopad.tensors.arrays import HostArray, to_host, to_torch
from nopad.tensors.sparse.csr import Csr, checked_csr
from nopad.tensors.sparse.tensors import values_at
from nopad.torch_bridge import eager


def multiply_sparse(left: Csr, right: Csr) -> Csr:
    """The product of two compressed matrices, with every entry that their patterns reach."""
    if on_gpu(left.values):
        return _multiply_term_by_term(by_row(left), by_row(right))
    # SciPy drops the sums that are zero, but those have gradients too.
    marks = [x._replace(values=np.ones(len(x.indices), bool)) for x in (left, right)]
    reached = cpu.multiply_sparse(*marks)
    values = _SparseProduct.apply(left.values, right.values, left, right, reached)
    return reached._replace(values=values)


def _multiply_term_by_term(left: Csr, right: Csr) -> Csr:
    """The host lists the terms of each entry, which makes the values a matrix times a vector."""
    (rows, inner), shape = left.coordinates(), (left.shape[0], right.shape[1])
    terms = take_rows(right._replace(values=np.arange(len(right.indices))), inner)
    in_left, columns = terms.coordinates()
    order = np.lexsort((columns, rows[in_left]))
    in_left, in_right, columns = in_left[order], terms.values[order], columns[order]
    rows = rows[in_left]
    starts = np.flatnonzero(np.diff(rows, prepend=-1) | np.diff(columns, prepend=-1))
    sizes = len(starts), len(right.indices)
    sums = Csr(np.append(starts, len(order)), in_right, pick(left.values, in_left), sizes)
    values = multiply(sums, right.values[:, None], on_right=False)[:, 0]
    indptr = np.searchsorted(rows[starts], np.arange(shape[0] + 1))
    return Csr(indptr, columns[starts], values, shape)


def _keys(csr: Csr) -> HostArray:
    rows, columns = csr.coordinates()
    return rows * csr.shape[1] + columns


def _holding(pattern: Csr, values: Tensor) -> Csr:
    return pattern._replace(values=to_host(values))


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, left: Csr, right: Csr, out: Csr) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.patterns = left, right, out
        sums = cpu.multiply_sparse(_holding(left, a), _holding(right, b))
        return values_at(_keys(out), _keys(sums), to_torch(sums.values))

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> tuple[Tensor | None, ...]:
        eager.refuse_second_derivative("dot", "for two sparse operands. Make one dense.")
        held = map(_holding, ctx.patterns, (*ctx.saved_tensors, upstream))
        left, right, out = (checked_csr("dot", "a sparse operand", csr) for csr in held)
        d_left = d_right = None
        if ctx.needs_input_grad[0]:
            rows, inner = left.coordinates()
            d_left = to_torch(cpu.row_products(out, rows, right, inner))
        if ctx.needs_input_grad[1]:
            inner, columns = right.coordinates()
            d_right = to_torch(cpu.row_products(out.T, columns, left.T, inner))
        return d_left, d_right, None, None, None
