"""`Block`, which describes an operand or a result of any storage, and conversions from it."""

import math
from typing import Any, NamedTuple

import numpy as np

from nopad.gpu.routing import on_gpu
from nopad.ops.rows.api import by_row, pick, take_rows
from nopad.ops.rows.cpu.indices import renumber
from nopad.tensors import offsets
from nopad.tensors.arrays import Array, HostArray, check_room, is_torch, like, to_host
from nopad.tensors.sparse import row_sparse
from nopad.tensors.sparse.csr import Csr, index_dtype
from nopad.tensors.sparse.row_sparse import RowSparse

_TABLE_SLOTS_PER_ENTRY = 16  # a longer look-up table costs more than searching does


class Block(NamedTuple):
    """An array of `shape` that is zero, except that `core` fills some of its rows and columns.

    `rows` and `columns` rise, and None stands for all, as it always does beside a `Csr` core.
    """

    core: Array | Csr
    shape: tuple[int, ...]
    rows: HostArray | None = None
    columns: HostArray | None = None

    @staticmethod
    def of(operand: Array | Csr | RowSparse) -> "Block":
        if isinstance(operand, RowSparse):
            return Block(operand.values, operand.shape, operand.indices)
        return Block(operand, tuple(operand.shape))

    @property
    def T(self) -> "Block":
        return Block(self.core.T, (self.shape[1], self.shape[0]), self.columns, self.rows)

    @property
    def values(self) -> Array:
        return self.core.values if isinstance(self.core, Csr) else self.core

    def with_values(self, values: Array) -> "Block":
        core = self.core._replace(values=values) if isinstance(self.core, Csr) else values
        return Block(core, self.shape, self.rows, self.columns)


def drop_empty_rows(csr: Csr) -> tuple[HostArray, Csr]:
    """The rows that store anything, and the matrix of those alone. No value moves."""
    if csr.by_column:
        rows, ranks = renumber(csr.indices, csr.shape[0])
        return rows, csr._replace(indices=ranks, shape=(len(rows), csr.shape[1]))
    rows = np.flatnonzero(offsets.to_lengths(csr.indptr))
    indptr = np.concatenate([csr.indptr[rows], csr.indptr[-1:]])
    return rows, csr._replace(indptr=indptr, shape=(len(rows), csr.shape[1]))


def keep_rows(csr: Csr, rows: HostArray) -> Csr:
    """The matrix of the rising `rows` alone."""
    if not csr.by_column:
        return take_rows(csr, rows)
    if csr.shape[0] > _TABLE_SLOTS_PER_ENTRY * len(csr.indices):
        entries, ranks = row_sparse.locate(csr.indices, rows)
    else:
        table = np.full(csr.shape[0], -1)
        table[rows] = np.arange(len(rows))
        ranks = table[csr.indices]
        ranks = ranks[entries := np.flatnonzero(ranks >= 0)]
    return _keep_entries(csr, entries, ranks)._replace(shape=(len(rows), csr.shape[1]))


def to_dense(block: Block) -> Array:
    core, shape, rows, columns = block
    if isinstance(core, Csr):
        out = _zeros((math.prod(shape),), core.values)
        entry_rows, entry_columns = core.coordinates()
        places = entry_rows * shape[1] + entry_columns
        if is_torch(out):
            return out.index_add_(0, like(places, out), core.values).reshape(shape)
        np.add.at(out, places, core.values)
        return out.reshape(shape)
    if rows is None and columns is None:
        return core
    out = _zeros(shape, core)
    where: Any
    if columns is None:
        where = like(rows, out)
    else:
        where = slice(None) if rows is None else like(rows[:, None], out), like(columns, out)
    out[where] = core
    return out


def to_row_sparse(block: Block, keep_zeros: bool) -> RowSparse:
    """Unless `keep_zeros`, only the rows that hold a nonzero are stored."""
    core, shape, rows, columns = block
    if isinstance(core, Csr):
        rows, core = drop_empty_rows(core)
    rows = np.arange(shape[0]) if rows is None else rows
    values = to_dense(Block(core, (len(rows), *shape[1:]), None, columns))
    if not keep_zeros:
        kept = np.flatnonzero(_is_nonzero(values).any(tuple(range(1, len(shape)))))
        values, rows = pick(values, kept), rows[kept]
    return row_sparse.trusted(values, rows, shape)


def to_csr(block: Block, keep_zeros: bool) -> Csr:
    """Unless `keep_zeros`, only the nonzero entries are stored.

    The result is for `pack` alone, as its indices may already be on the GPU.
    """
    core, (height, width), rows, columns = block
    if isinstance(core, Csr):
        if not keep_zeros:
            entries = np.flatnonzero(_is_nonzero(core.values))
            core = _keep_entries(core, entries, core.indices[entries])
        return by_row(core)
    values, count = core.reshape(-1), core.shape[1]
    columns = np.arange(count) if columns is None else columns
    if keep_zeros:
        columns = columns.astype(index_dtype(len(values), block.shape))
        row = like(columns, core) if on_gpu(core) else columns
        indices = pick(row[None], np.zeros(len(core), np.int64)).reshape(-1)
        row_lengths = np.full(len(core), count)
    else:
        stored = _is_nonzero(core)
        entries, row_lengths = np.flatnonzero(stored), np.count_nonzero(stored, axis=1)
        values, indices = pick(values, entries), columns[entries % count]
    lengths = np.zeros(height, np.int64)
    lengths[slice(None) if rows is None else rows] = row_lengths
    return Csr(offsets.from_lengths(lengths), indices, values, (height, width))


def _keep_entries(csr: Csr, entries: HostArray, indices: HostArray) -> Csr:
    """Keep the rising `entries`, and give them new `indices`."""
    indptr = np.searchsorted(entries, csr.indptr)
    return csr._replace(indptr=indptr, indices=indices, values=pick(csr.values, entries))


def _is_nonzero(values: Any) -> HostArray:
    return to_host(values != 0)


def _zeros(shape: tuple[int, ...], model: Any) -> Any:
    check_room(shape, model)
    return model.new_zeros(shape) if is_torch(model) else np.zeros(shape, model.dtype)
