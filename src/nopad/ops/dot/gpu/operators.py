"""The products of a compressed matrix on the GPU, and the gradients of its entries.

Patterns arrive on the host, and are checked there unless the device has a checked copy. The sums
are `take`'s, not cuSPARSE's: they must have a fixed order and accept unsorted and repeated entries.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nopad.gpu.launch import device_copy, launch
from nopad.gpu.tiles import tile_for
from nopad.ops.rows.gpu.operators import group, sum_rows
from nopad.tensors.sparse.csr import Csr, checked_pattern
from nopad.tensors.sparse.kept_patterns import on_device


def multiply(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    dense: Tensor,
    rows: int,
    by_column: bool,
    on_right: bool,
) -> Tensor:
    """`csr @ dense`, or if `on_right`, `dense @ csr.T`, for a matrix of `rows` rows."""
    source = dense.T.contiguous() if on_right else dense
    csr = Csr(indptr, indices, values, (rows, len(source)), by_column)  # type: ignore[arg-type]
    indptr, indices = _checked_pattern(csr, dense.device)
    if by_column:
        _, by_row, order = group(indices, rows)
        indptr, indices, values = by_row, _lines(indptr, order), values[order]
    out = sum_rows(indptr, indices, values, source)
    # `contiguous` may return a view, which the caller could not modify in place.
    return out.T.contiguous().detach() if on_right else out


def sample(indptr: Tensor, indices: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The entries of `left @ right.T` that a CSR pattern stores."""
    pattern = Csr(indptr, indices, indices, (len(left), len(right)))  # type: ignore[arg-type]
    indptr, indices = _checked_pattern(pattern, left.device)
    count, width = len(indices), left.shape[1]
    out, (height, columns) = left.new_empty(count), tile_for(width)
    rows = _lines(indptr, torch.arange(count, device=left.device))
    args = out, left, rows, right, indices, count, width
    launch(_sample, (triton.cdiv(count, height),), *args, ENTRIES=height, COLUMNS=columns)
    return out


def _checked_pattern(csr: Any, device: torch.device) -> tuple[Tensor, ...]:
    by_line = csr.T if csr.by_column else csr
    kept = on_device(csr.indptr, csr.indices, by_line.shape, device)
    if kept and csr.values.shape == csr.indices.shape:
        return kept
    csr = checked_pattern(*csr)
    return device_copy(csr.indptr, device), device_copy(csr.indices, device)


def _lines(indptr: Tensor, entries: Tensor) -> Tensor:
    return torch.searchsorted(indptr, entries, right=True) - 1


@triton.jit(do_not_specialize=["count"])
def _sample(
    out: tl.tensor,
    left: tl.tensor,
    left_rows: tl.tensor,
    right: tl.tensor,
    right_rows: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entries = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    live = entries < count
    left_starts = tl.load(left_rows + entries, live, 0)[:, None] * width
    right_starts = tl.load(right_rows + entries, live, 0)[:, None] * width
    total = tl.full((ENTRIES, COLUMNS), 0, out.dtype.element_ty)
    for column in range(0, width, COLUMNS):
        columns = (column + tl.arange(0, COLUMNS))[None, :]
        inside = live[:, None] & (columns < width)
        factors = tl.load(left + left_starts + columns, inside, 0)
        total += factors * tl.load(right + right_starts + columns, inside, 0)
    tl.store(out + entries, tl.sum(total, 1), live)
