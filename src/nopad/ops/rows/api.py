"""Looking rows up, and rearranging a compressed matrix. Gradients follow the values that move."""

from typing import Any

import numpy as np

from nopad.cpu.runtime import memory
from nopad.ops.rows.cpu.gather import gather_along
from nopad.ops.rows.cpu.indices import group
from nopad.ops.rows.definitions import TAKE
from nopad.tensors import offsets
from nopad.tensors.arrays import HostArray, to_host, to_torch
from nopad.tensors.sparse.csr import Csr


def look_up(
    a: Any,
    indices: Any,
    axis: int = 0,
    mode: str = "raise",
    sparse_grad: bool = False,
    frozen_row: int | None = None,
    average: bool = False,
) -> Any:
    """`take` for checked arguments; `indices` may be on the host, wherever `a` is.

    Row `frozen_row` gets no gradient, and `average` divides each row's by its repeats.
    """
    indices = indices if isinstance(a, np.ndarray) else to_torch(indices)
    return TAKE(a, indices, axis, mode, sparse_grad, frozen_row, average)


def pick(values: Any, positions: HostArray, axis: int = 0) -> Any:
    """`look_up`, for a vector of int64 positions known to be in range."""
    if isinstance(values, np.ndarray):
        return gather_along(values, to_host(positions), axis)
    return look_up(values, positions, axis)


def by_row(csr: Csr) -> Csr:
    """The same matrix, with rows as its lines."""
    if not csr.by_column:
        return csr
    indptr, order = group(csr.indices, csr.shape[0])
    columns = pick(offsets.sequence_ids(csr.indptr), order)
    return Csr(indptr, columns, pick(csr.values, order), csr.shape)


def take_rows(csr: Csr, rows: HostArray) -> Csr:
    """The given rows, in the given order, with every entry that they store."""
    csr = by_row(csr)
    starts = csr.indptr[rows].astype(np.int64)
    indptr = offsets.from_lengths(csr.indptr[rows + 1] - starts)
    memory.check_fits(int(indptr[-1]) * (16 + csr.values.itemsize))  # positions, columns, values
    entries = offsets.ranges(starts, indptr)
    shape = len(rows), csr.shape[1]
    return Csr(indptr, pick(csr.indices, entries), pick(csr.values, entries), shape)
