"""`take` and its gradients on the GPU. Torch gathers and sorts, and one kernel adds up rows.

Indices may be on the host, as the plans of other operators are. Checking those needs no wait.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nopad.gpu.launch import device_copy, launch
from nopad.gpu.routing import on_gpu
from nopad.gpu.tiles import tile_for
from nopad.ops.rows.cpu.indices import ID_MODES, resolve
from nopad.tensors.arrays import to_host

_PIECE = 256  # a longer sum is cut up, so that one frequent id does not leave the GPU idle
_GATHERED_AS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def take(a: Tensor, indices: Tensor, axis: int, mode: str, *_: Any) -> Tensor:
    _check(indices, a.shape[axis], mode)
    shape = (*a.shape[:axis], *indices.shape, *a.shape[axis + 1 :])
    if 0 in shape:
        return a.new_empty(shape)
    source = a.view(_GATHERED_AS.get(a.dtype, a.dtype))
    out = source.index_select(axis, _positions(indices, a.shape[axis], mode, a.device))
    return out.view(a.dtype).view(shape).detach()  # a view could not be modified in place


def checked_positions(indices: Tensor, size: int, mode: str) -> Tensor:
    _check(indices, size, mode)
    return _positions(indices, size, mode, indices.device)


def dense_gradient(
    upstream: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    axis: int,
    mode: str,
    frozen_row: int | None,
    average: bool,
) -> Tensor:
    size, slabs, width = shape[axis], math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    _, offsets, order = group(_positions(indices, size, mode, upstream.device), size, frozen_row)
    rows = upstream.view(slabs, len(order), width).transpose(0, 1).flatten(1).contiguous()
    sums = _sum_repeats(offsets, order, rows, average)
    return sums.view(size, slabs, width).transpose(0, 1).contiguous().view(tuple(shape))


def sparse_gradient(
    upstream: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    mode: str,
    frozen_row: int | None,
    average: bool,
) -> tuple[Tensor, Tensor]:
    positions = _positions(indices, shape[0], mode, upstream.device)
    distinct, offsets, order = group(positions, shape[0], frozen_row, sparse=True)
    sums = _sum_repeats(offsets, order, upstream.view(len(order), math.prod(shape[1:])), average)
    return distinct, sums.view(len(sums), *shape[1:])


def _check(indices: Tensor, size: int, mode: str) -> None:
    """Raise what the CPU path would. A bad index on the device would end the process's GPU work."""
    if not indices.numel() or (size and mode in ("clip", "wrap")):
        return
    low, high = torch.stack(indices.aminmax()).tolist()
    if low < (0 if mode in ID_MODES else -size) or high >= size:
        resolve(to_host(indices), size, mode)


def _positions(indices: Tensor, size: int, mode: str, device: torch.device) -> Tensor:
    """Flat, and in range whatever `indices` holds, so a backward pass need not check again."""
    flat = indices.view(-1) if on_gpu(indices) else device_copy(indices.view(-1), device)
    return flat.clamp(0, size - 1) if mode == "clip" else flat % size


def group(
    keys: Tensor, size: int, left_out: int | None = None, *, sparse: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Group the places of equal keys: each group's key, its offsets, and the places in order.

    Every key below `size` has a group, or if `sparse`, every key that occurs.
    """
    if left_out is not None:  # renamed `size`, it comes after the last group
        keys = keys.masked_fill(keys == left_out, size)
    keys, order = torch.sort(keys, stable=True)
    if sparse:
        wanted = torch.cat([keys, keys.new_full((1,), size)]).unique_consecutive()
    else:
        wanted = torch.arange(size + 1, device=keys.device)
    return wanted[:-1], torch.searchsorted(keys, wanted), order


def divisors(offsets: Tensor) -> Tensor:
    """The column that turns the sums of `sum_rows` into means."""
    return offsets.diff().clamp_(min=1)[:, None]


def _sum_repeats(offsets: Tensor, order: Tensor, rows: Tensor, average: bool) -> Tensor:
    if rows.is_complex():
        sums = _sum_repeats(offsets, order, torch.view_as_real(rows).flatten(1), average)
        return torch.view_as_complex(sums.view(len(sums), rows.shape[1], 2))
    sums = sum_rows(offsets, order, None, rows)
    return sums.div_(divisors(offsets)) if average else sums


def sum_rows(offsets: Tensor, rows: Tensor, weights: Tensor | None, source: Tensor) -> Tensor:
    """Row s adds `weights[e] * source[rows[e]]` for e from `offsets[s]` to `offsets[s + 1]`.

    None stands for weights of 1. The order of a sum depends on nothing but its number of terms.
    """
    if len(rows) > _PIECE and len(offsets) > 1 and offsets.diff().max() > _PIECE:
        pieces, piece_offsets = _cut(offsets)
        partial = sum_rows(piece_offsets, rows, weights, source)
        return sum_rows(pieces, torch.arange(len(partial), device=rows.device), None, partial)
    count, width = len(offsets) - 1, source.shape[1]
    out = source.new_empty((count, width))
    height, columns = tile_for(width)
    grid = (triton.cdiv(count, height) * triton.cdiv(width, columns),)
    args = out, offsets, rows, weights, source, count, width
    launch(_sum_rows, grid, *args, SUMS=height, COLUMNS=columns)
    return out


def _cut(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Cut sums into pieces. Returns where each sum starts in pieces, and each piece in terms."""
    counts = (offsets.diff() + (_PIECE - 1)) // _PIECE
    pieces = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    sums = torch.repeat_interleave(counts)
    numbers = torch.arange(len(sums), device=sums.device) - pieces[sums]
    return pieces, torch.cat([offsets[sums] + numbers * _PIECE, offsets[-1:]])


@triton.jit(do_not_specialize=["count"])
def _sum_rows(
    out: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    SUMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Each element of the tile is a whole sum, so the tile's shape does not affect the bits.
    program, strips = tl.program_id(0).to(tl.int64), (width + COLUMNS - 1) // COLUMNS
    sums = program // strips * SUMS + tl.arange(0, SUMS)
    columns = (program % strips * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    first = tl.load(offsets + sums, sums < count, 0)
    last = tl.load(offsets + sums + 1, sums < count, 0)
    total = tl.full((SUMS, COLUMNS), 0, out.dtype.element_ty)
    for step in range(0, tl.max(last - first), 4):
        for ahead in tl.static_range(4):  # so that several loads are in flight
            entries = first + step + ahead
            live = entries < last
            starts = tl.load(rows + entries, live, 0)[:, None] * width
            terms = tl.load(source + starts + columns, live[:, None] & (columns < width), 0)
            if weights is not None:
                terms *= tl.load(weights + entries, live, 0)[:, None]
            total += terms
    wanted = (sums < count)[:, None] & (columns < width)
    tl.store(out + sums[:, None] * width + columns, total, wanted)
