"""Embedding bags on the GPU. Sums run on the kernel of `take`'s gradient, and the rest on torch's.

Torch's own `embedding_bag` would give a sparse gradient with a row per id, and unmerged.
"""

from typing import Any

import torch
from torch import Tensor

from nopad.gpu.launch import device_offsets
from nopad.ops.bag.portable import maxima
from nopad.ops.rows.gpu.operators import checked_positions, divisors, group, sum_rows
from nopad.tensors.shape import Shape


def pool(
    table: Tensor,
    ids: Tensor,
    shape: Shape,
    weights: Tensor | None,
    mode: str,
    padding: int | None,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    ids = checked_positions(ids, len(table), "embedding_bag")
    offsets, ids, weights = _real_terms(ids, shape, weights, padding)
    if mode == "max":
        is_real = torch.ones_like(ids, dtype=torch.bool)[:, None]
        return maxima(table[ids], _bags(offsets, ids), shape.sequences, is_real)
    out = sum_rows(offsets, ids, weights, table)
    return out.div_(divisors(offsets)) if mode == "mean" else out, ids.new_empty((0, out.shape[1]))


def table_gradient(
    upstream: Tensor,
    ids: Tensor,
    shape: Shape,
    weights: Tensor | None,
    winners: Tensor,
    size: int,
    mode: str,
    padding: int | None,
    sparse_grad: bool,
    average: bool,
) -> tuple[Tensor, Tensor]:
    offsets, ids, weights = _real_terms(ids, shape, weights, padding)
    sources = _bags(offsets, ids)
    if mode == "max":  # an id wins a column of its bag at most once, so this adds nothing up
        won = upstream.new_zeros((len(ids) + 1, upstream.shape[1])).scatter_(0, winners, upstream)
        upstream, sources = won, torch.arange(len(ids), device=ids.device)
    elif mode == "mean":
        upstream = upstream / divisors(offsets)
    rows, groups, order = group(ids, size, sparse=sparse_grad)
    sums = sum_rows(groups, sources[order], None if weights is None else weights[order], upstream)
    if average:
        sums.div_(divisors(groups))
    return rows if sparse_grad else ids.new_empty(0), sums


def weight_gradient(
    upstream: Tensor, table: Tensor, ids: Tensor, shape: Shape, padding: int | None
) -> Tensor:
    dots = (table[ids] * upstream[_bags(device_offsets(shape, ids.device), ids)]).sum(1)
    return dots if padding is None else dots.masked_fill_(ids == padding, 0)


def _real_terms(
    ids: Tensor, shape: Shape, weights: Tensor | None, padding: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The offsets, ids and weights, with the padding taken out."""
    offsets = device_offsets(shape, ids.device)
    if padding is None:
        return offsets, ids, weights
    kept = (ids != padding).nonzero()[:, 0].contiguous()
    return torch.searchsorted(kept, offsets), ids[kept], None if weights is None else weights[kept]


def _bags(offsets: Tensor, ids: Tensor) -> Tensor:
    return torch.repeat_interleave(offsets.diff(), output_size=len(ids))
