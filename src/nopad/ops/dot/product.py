"""The product of two blocks: it is narrowed to what both store, then given to a kernel."""

from typing import Any

import numpy as np

from nopad.ops.dot import definitions
from nopad.ops.dot.cpu import operators as cpu
from nopad.ops.dot.storage import Block, drop_empty_rows, keep_rows
from nopad.ops.rows.api import pick
from nopad.tensors.arrays import Array, HostArray, check_room, is_torch
from nopad.tensors.sparse.csr import Csr, index_dtype
from nopad.tensors.sparse.row_sparse import locate


def multiply(left: Block, right: Block, out_format: str) -> Block:
    """For a sparse `out_format`, the result omits what a compressed operand leaves empty."""
    a, b = _share_inner_axis(left, right)
    shape, rows, columns = (left.shape[0], right.shape[1]), left.rows, right.columns
    if isinstance(a, Csr) and isinstance(b, Csr):
        return Block(_multiply_sparse(a, b), shape)
    if isinstance(a, Csr):
        if out_format != "dense":
            rows, a = drop_empty_rows(a)
        _check_fits(b, a.shape[0] * b.shape[1], shape, out_format)
        return Block(definitions.multiply(a, b, on_right=False), shape, rows, columns)
    if isinstance(b, Csr):
        b = b.T
        if out_format != "dense":
            columns, b = drop_empty_rows(b)
        _check_fits(a, a.shape[0] * b.shape[0], shape, out_format)
        return Block(definitions.multiply(b, a, on_right=True), shape, rows, columns)
    _check_fits(a, a.shape[0] * b.shape[1], shape, out_format)
    return Block(a @ b, shape, rows, columns)


def _share_inner_axis(left: Block, right: Block) -> tuple[Array | Csr, Array | Csr]:
    a, b = left.core, right.core
    if left.columns is not None and right.rows is not None:
        in_left, in_right = locate(left.columns, right.rows)
        return pick(a, in_left, 1), pick(b, in_right)
    if left.columns is not None:
        return a, _narrow(b, left.columns, 0)
    return (a if right.rows is None else _narrow(a, right.rows, 1)), b


def _narrow(core: Array | Csr, kept: HostArray, axis: int) -> Array | Csr:
    if not isinstance(core, Csr):
        return pick(core, kept, axis)
    return keep_rows(core.T, kept).T if axis else keep_rows(core, kept)


def _check_fits(model: Any, entries: int, shape: tuple[int, int], out_format: str) -> None:
    index_bytes = np.dtype(index_dtype(entries, shape)).itemsize if out_format == "csr" else 0
    check_room((entries,), model, model.itemsize + index_bytes)


def _multiply_sparse(a: Csr, b: Csr) -> Csr:
    if is_torch(a.values):
        from nopad.ops.dot.sparse_product import multiply_sparse

        return multiply_sparse(a, b)
    return cpu.multiply_sparse(a, b)
