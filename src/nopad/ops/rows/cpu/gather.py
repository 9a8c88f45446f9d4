"""The look-up itself. It copies words, so one kernel per word size serves every dtype."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nopad.cpu.compiler.target import CACHE_LINE_BYTES
from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, entry
from nopad.cpu.runtime.scheduler import Task, run, span, task_count, team_for
from nopad.cpu.simd import flat, gather, lanes, load, prefetch, store
from nopad.ops.rows.cpu.indices import all_below, resolve
from nopad.ops.rows.cpu.long_loops import poll_at
from nopad.tensors.arrays import HostArray, to_host

_ROWS_AHEAD = 8
_PREFETCHED_BYTES = 1024  # further into a row, the processor's own prefetcher has caught on


def gather_along(a: HostArray, indices: HostArray, axis: int, mode: str = "raise") -> HostArray:
    """`a.take(indices, axis)`, for contiguous int64 indices and a `mode` of `resolve`.

    `a` may have any strides, and is copied only if it is smaller than the result.
    """
    shape, flags = a.shape, a.flags
    size, out = shape[axis], memory.empty(shape[:axis] + indices.shape + shape[axis + 1 :], a.dtype)
    is_dense = flags.c_contiguous and flags.aligned
    if not out.size or (indices.size < size and not is_dense):
        positions = resolve(indices, size, mode).reshape(indices.shape)
        out[...] = a[(slice(None),) * axis + (positions,)]
        return out
    copy, a = _gather_for(indices.dtype, a.dtype.alignment), a if is_dense else to_host(a)
    sizes = math.prod(shape[:axis]), size, indices.size, out.nbytes
    if not copy(indices, a, out, sizes):
        copy(resolve(indices, size, mode), a, out, sizes)
    return out


@functools.cache
def _gather_for(index_type: Any, alignment: int) -> Callable[..., bool]:
    """An example with no axes stands for any array's address, so that no views are needed."""
    words = np.empty((), f"u{math.gcd(alignment, 8)}")
    return _gather.pin(np.empty((), index_type), words, words, (0, 0, 0, 0))


@entry
def _gather(call: Call, indices: Any, source: Any, result: Any, sizes: tuple[int, ...]) -> bool:
    """Flat, `a` is (slabs, size, width) and `out` is (slabs, len(positions), width)."""
    slabs, size, count, nbytes = sizes
    positions, out = flat(indices, count), flat(result, nbytes // result.itemsize)
    if not all_below(call, positions, size):
        return False
    rows, width = slabs * count, len(out) // (slabs * count)
    team, a = team_for(call, 0.5 * rows + 0.1 * nbytes), flat(source, slabs * size * width)
    run(team, _gather_some, task_count(team, rows), positions, a, out, size, width)
    return True


@inline
def _gather_some(
    task: Task, positions: HostArray, a: HostArray, out: HostArray, size: int, width: int
) -> None:
    count = len(positions)
    first, last = span(task, len(out) // width)
    for slab in range(first // count, (last + count - 1) // count):
        start, stop = max(first - slab * count, 0), min(last - slab * count, count)
        source = a[slab * size * width : (slab + 1) * size * width]
        target = out[(slab * count + start) * width : (slab * count + stop) * width]
        if width == 1:
            _gather_words(source, positions[start:stop], target)
        elif width < lanes(a):
            _gather_short_rows(source, positions[start:stop], target, width)
        else:
            _gather_rows(task, source, positions[start:stop], target, width)


@inline
def _gather_words(a: HostArray, positions: HostArray, out: HostArray) -> None:
    vectors = len(out) // lanes(a)
    # Scattered reads give the processor no pattern to follow, so the next slab, which lies just
    # after this one, is fetched in order meanwhile: all of it, if most of its lines will be read.
    step = len(a) // max(vectors, 1)
    if step * a.itemsize > 2 * CACHE_LINE_BYTES:
        step = 0
    for vector in range(vectors):
        prefetch(a, len(a) + vector * step)
        prefetch(a, len(a) + vector * step + step // 2)
        store(out, vector * lanes(a), gather(a, 0, positions, vector * lanes(a), a))
    for at in range(vectors * lanes(a), len(out)):
        out[at] = a[positions[at]]


@inline
def _gather_short_rows(a: HostArray, positions: HostArray, out: HostArray, width: int) -> None:
    for row in range(len(positions)):
        source, target = positions[row] * width, row * width
        if source + lanes(a) <= len(a) and target + lanes(a) <= len(out):
            store(out, target, load(a, source))  # the rows that follow overwrite the excess
        else:
            for word in range(width):
                out[target + word] = a[source + word]


@inline
def _gather_rows(
    task: Task, a: HostArray, positions: HostArray, out: HostArray, width: int
) -> None:
    prefetched = min(width, _PREFETCHED_BYTES // a.itemsize)
    for row in range(len(positions)):
        upcoming = positions[min(row + _ROWS_AHEAD, len(positions) - 1)] * width
        for at in range(0, prefetched, CACHE_LINE_BYTES // a.itemsize):
            prefetch(a, upcoming + at)
        prefetch(a, upcoming + prefetched - 1)  # a row that starts within a line touches one more
        source, target = positions[row] * width, row * width
        for vector in range((width - 1) // lanes(a)):
            store(out, target + vector * lanes(a), load(a, source + vector * lanes(a)))
            poll_at(task, vector, 6)
        # The last vector overlaps the one before it, which saves a masked store.
        store(out, target + width - lanes(a), load(a, source + width - lanes(a)))
