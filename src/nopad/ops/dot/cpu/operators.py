"""The products of a compressed matrix on the host, and the gradients of its entries."""

from typing import Any

import numpy as np
from numba import types

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.scheduler import Task, run, sequence_span, span, task_count, team_for
from nopad.cpu.simd import flat
from nopad.ops.dot.cpu.fill import check_product_fits
from nopad.ops.dot.cpu.transpose import transpose
from nopad.ops.rows.api import by_row
from nopad.ops.rows.cpu.indices import NO_KEY, advance, search, start_cursors
from nopad.ops.rows.cpu.long_loops import poll_at
from nopad.ops.rows.cpu.row_dots import dot_rows
from nopad.ops.rows.cpu.row_sums import Terms, sum_rows, write_sums
from nopad.tensors.arrays import HostArray, to_host
from nopad.tensors.sparse.csr import Csr
from nopad.tensors.sparse.formats import to_scipy

_PANEL_BYTES = 256  # how much of each column of the dense operand one pass over the entries uses
_BLOCK_COLUMNS = 512  # their sums wait in L2, then reach each row of the result as one long run


def multiply(csr: Csr, dense: HostArray, on_right: bool) -> HostArray:
    """`csr @ dense`, or if `on_right`, `dense @ csr.T`."""
    sums = csr.shape[0]
    out = memory.empty((len(dense), sums) if on_right else (sums, dense.shape[1]), dense.dtype)
    if out.size:
        matrix = _terms(csr), sums if csr.by_column else None
        if not on_right:
            _sum_rows(*matrix, dense, out)
        elif len(dense) == 1:
            _sum_rows(*matrix, dense.T, out.T)
        else:
            _sum_columns(*matrix, dense, out)
    return out


def _terms(csr: Csr) -> Terms:
    indptr, indices = csr.indptr, csr.indices
    if indptr.dtype != indices.dtype:  # a mixed pair would need kernels of its own
        indptr, indices = (part.astype(np.int64, copy=False) for part in (indptr, indices))
    return Terms(indptr, indices, to_host(csr.values))


@traced
def _by_row(call: Any, lines: Any, rows: Any) -> Any:
    """`rows` is None if the lines are rows already, and the sort is then never compiled."""
    if rows is None:
        return lines
    entries = lines.rows.size
    offsets, columns = (allocate(call, size, types.int64) for size in (rows + 1, entries))
    terms = Terms(offsets, columns, allocate(call, entries, lines.weights))
    _sort_entries(call, lines, terms)
    return terms


@routine
def _sort_entries(call: Call, columns: Any, out: Any) -> None:
    start_cursors(call, columns.rows, NO_KEY, out.offsets)
    for column in range(len(columns.offsets) - 1):
        for at in range(columns.offsets[column], columns.offsets[column + 1]):
            place = advance(out.offsets, columns.rows[at])
            out.rows[place], out.weights[place] = column, columns.weights[at]
            poll_at(call, at, 8)
        poll_at(call, column, 1)


@entry
def _sum_rows(call: Call, lines: Terms, sums: int | None, dense: HostArray, out: HostArray) -> None:
    sum_rows(call, _by_row(call, lines, sums), dense, out)


@entry
def _sum_columns(
    call: Call, lines: Terms, sums: int | None, dense: HostArray, out: HostArray
) -> None:
    # Vectors run across the rows of `dense`: a panel of it is transposed, summed by the kernel of
    # CSR x dense, and transposed back. So both products add in the same order.
    terms, (rows, columns) = _by_row(call, lines, sums), out.shape
    height = min(rows, _PANEL_BYTES // dense.itemsize)
    panels = (rows + height - 1) // height

    packed, team = allocate(call, dense.shape, dense), team_for(call, 0.5 * dense.size)
    run(team, _pack, task_count(team, panels), dense, packed, height)

    team = team_for(call, rows * (0.125 * len(terms.rows) + 0.5 * columns))
    scratch = allocate(call, (team.size, height * min(columns, _BLOCK_COLUMNS)), dense)
    tasks = (task_count(team, panels * columns) + panels - 1) // panels * panels
    run(team, _multiply_panels, tasks, terms, packed, out, scratch, height)


@inline
def _pack(task: Task, dense: HostArray, packed: HostArray, height: int) -> None:
    rows, depth = dense.shape
    first, last = span(task, (rows + height - 1) // height)
    for top in range(first * height, last * height, height):
        count = min(height, rows - top)
        transpose(task, flat(dense[top:]), depth, flat(packed[top:]), count, count, depth)


@inline
def _multiply_panels(
    task: Task, terms: Terms, packed: HostArray, out: HostArray, scratch: HostArray, height: int
) -> None:
    rows, columns = out.shape
    panels = (rows + height - 1) // height
    # Tasks that run together take different panels, so that they fault in different pages.
    top = task.number % panels * height
    part = Task(task.number // panels, task.total // panels, task.worker, task.call)
    first, last = sequence_span(part, terms.offsets)
    count, sums = min(height, rows - top), scratch[task.worker]
    for start in range(first, last, _BLOCK_COLUMNS):
        stop = min(start + _BLOCK_COLUMNS, last)
        write_sums(task, terms, start, stop, flat(packed[top:]), sums, count)
        transpose(task, sums, count, flat(out[top:])[start:], columns, stop - start, count)


def multiply_sparse(left: Csr, right: Csr) -> Csr:
    """SciPy's product of two compressed matrices: sorted, and without the sums that are zero."""
    check_product_fits(left, right)
    product = (to_scipy(left) @ to_scipy(right)).tocsr()
    product.sort_indices()
    return Csr(product.indptr, product.indices, product.data, (left.shape[0], right.shape[1]))


def sample(indptr: HostArray, indices: HostArray, left: HostArray, right: HostArray) -> HostArray:
    """The entries of `left @ right.T` that a CSR pattern stores."""
    out = memory.empty(len(indices), left.dtype)
    _sample(Terms(indptr, indices, out), left, right)
    return out


@entry
def _sample(call: Call, terms: Terms, left: HostArray, right: HostArray) -> None:
    dot_rows(call, terms, left, right)


def row_products(left: Csr, left_rows: HostArray, right: Csr, right_rows: HostArray) -> HostArray:
    """The inner product of each pair of rows. Those of `left` must be sorted, without repeats."""
    out = memory.empty(len(left_rows), left.values.dtype)
    _row_products(_terms(by_row(left)), left_rows, _terms(by_row(right)), right_rows, out)
    return out


@entry
def _row_products(
    call: Call,
    left: Terms,
    left_rows: HostArray,
    right: Terms,
    right_rows: HostArray,
    out: HostArray,
) -> None:
    team = team_for(call, 20 * len(out) * (1 + len(right.rows) / len(right.offsets)))
    run(team, _multiply_pairs, task_count(team, len(out)), left, left_rows, right, right_rows, out)


@inline
def _multiply_pairs(
    task: Task, left: Any, left_rows: HostArray, right: Any, right_rows: HostArray, out: HostArray
) -> None:
    first, last = span(task, len(out))
    for pair in range(first, last):
        start, stop = left.offsets[left_rows[pair]], left.offsets[left_rows[pair] + 1]
        total = 0.0
        for place in range(right.offsets[right_rows[pair]], right.offsets[right_rows[pair] + 1]):
            at = search(left.rows, start, stop, right.rows[place])
            if at < stop and left.rows[at] == right.rows[place]:
                total += left.weights[at] * right.weights[place]
            poll_at(task, place, 20)
        out[pair] = total
        poll_at(task, pair, 100)
