"""The items of a `Ragged`, its outermost sequences: picking them, and going through them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import HostArray, check_room, is_torch, to_host
from nopad.tensors.checks import as_array, as_integers, first_outside
from nopad.tensors.ragged import Ragged, count_levels, host_lod, trusted
from nopad.torch_bridge.forms import uncompiled, unless_compiled

_OP = "Ragged"
_FIRST_RUN = 64


def listed(x: Ragged) -> list[Any]:
    if count_levels(x) == 1 and is_torch(x.values) and len(x):
        return list(x.values.split(x.lengths.tolist()))  # one backward node, not many
    return [_item(x, at) for at in range(len(x))]


@unless_compiled(lambda x: iter(listed(x)))
def one_by_one(x: Ragged) -> Iterator[Any]:
    """In runs that double, so the first comes at once, and all take few backward nodes."""
    first, count = 0, len(host_lod(x)[0]) - 1
    while first < count:
        last = min(2 * first + _FIRST_RUN, count)
        yield from listed(x if last - first == count else _run(x, first, last))
        first = last


@uncompiled
def picked(x: Ragged, key: Any) -> Any:
    """Index the outermost level by an integer, a slice, a mask or a vector of integers."""
    count = len(host_lod(x)[0]) - 1
    if isinstance(key, slice):
        items = range(count)[key]
        if items.step == 1:
            return _run(x, items.start, items.start + len(items))
        key = np.array(items, np.int64)
    chosen = _as_items(key, count)
    if chosen.ndim == 0:
        return _item(x, int(chosen))
    lod, rows = plans.select(host_lod(x), chosen)
    check_room((len(rows), *x.values.shape[1:]), x.values)
    return trusted(x.values[rows], lod)


def _as_items(key: Any, count: int) -> HostArray:
    """Turn an integer, a mask or a vector of integers into indices in `[0, count)`."""
    key = to_host(as_array(_OP, "the index", key))
    if key.ndim > 1:
        raise IndexError(f"{_OP}: the index must be a vector at most, but has shape {key.shape}.")
    if key.dtype == bool:
        if key.shape != (count,):
            raise IndexError(f"{_OP}: the mask has shape {key.shape}, but there are {count} items.")
        return np.flatnonzero(key)
    key = as_integers(_OP, "the index", key)
    if (bad := first_outside(key, -count, count)) is not None:
        raise IndexError(f"{_OP}: index {key.flat[bad]} is out of range for {count} items.")
    return np.where(key < 0, key + count, key)


@uncompiled
def _run(x: Ragged, first: int, last: int) -> Ragged:
    lod, rows = plans.narrow(host_lod(x), first, last)
    return trusted(x.values[rows], lod)


@uncompiled
def _item(x: Ragged, at: int) -> Any:
    (_, *lod), rows = plans.narrow(host_lod(x), at, at + 1)
    return trusted(x.values[rows], lod) if lod else x.values[rows]
