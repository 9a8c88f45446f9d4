"""Cuts each sequence into tiles, and finds the rows that each tile meets."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nopad.gpu.launch import device_copy, kept_on
from nopad.ops.attention.sight import sight_of
from nopad.tensors.arrays import HostArray
from nopad.tensors.offsets import from_lengths, positions, sequence_ids
from nopad.tensors.shape import Shape

TILE = 32


class Plan(NamedTuple):
    sight: Tensor  # `(queries, 3)`
    query_tiles: Tensor  # `(tiles, 5)`, for `read_tile`
    key_tiles: Tensor
    ahead: range  # how far any key that a tile sees may be ahead of its first query


def plan_for(queries: Shape, keys: Shape, device: torch.device, *mask: Any) -> Plan:
    """`mask` is what `sight_of` takes. Self-attention has one plan for all its layers."""
    if queries is keys or queries.has_offsets(keys.offsets):
        return kept_on(queries, _plan, device, None, *mask)
    return _plan(queries, device, keys, *mask)


def _plan(queries: Shape, device: torch.device, keys: Shape | None, *mask: Any) -> Plan:
    keys = keys or queries
    sight = sight_of(queries, keys, *mask)
    first, end, ids = _cut(queries)
    low, high, own = sight.first[first], sight.end[end - 1], sight.own[first]
    query_tiles = first, end, low, high, keys.offsets[ids]
    ahead = range((low - own).min(initial=0), (high - own).max(initial=0))
    first, end, ids = _cut(keys)
    # Both ends of the queries' sight only ever move on.
    low, high = sight.end.searchsorted(first, "right"), sight.first.searchsorted(end)
    key_tiles = first, end, low, high, keys.offsets[ids]
    tables = [np.stack(it, 1) for it in (sight, query_tiles, key_tiles)]
    on_device = [device_copy(table, device).view(table.shape) for table in tables]
    return Plan(on_device[0], on_device[1], on_device[2], ahead)


def _cut(shape: Shape) -> tuple[HostArray, HostArray, HostArray]:
    """Each tile's first row, end and sequence. A sequence is cut as it would be alone."""
    tiles = from_lengths(-(-shape.lengths // TILE))
    ids = sequence_ids(tiles)
    first = shape.offsets[ids] + positions(tiles) * TILE
    return first, np.minimum(first + TILE, shape.offsets[ids + 1]), ids
