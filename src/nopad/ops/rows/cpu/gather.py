"""The look-up itself. It copies words, so one kernel per word size serves every dtype."""

import math

import numpy as np

from nopad.cpu.compiler.target import CACHE_LINE_BYTES
from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, entry
from nopad.cpu.runtime.scheduler import Task, run, span, task_count, team_for
from nopad.cpu.simd import gather, lanes, load, prefetch, store
from nopad.ops.rows.cpu.indices import all_below, resolve
from nopad.ops.rows.cpu.long_loops import poll_at
from nopad.tensors.arrays import HostArray, to_host

_WORDS = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
_ROWS_AHEAD = 8
_PREFETCHED_BYTES = 1024  # further into a row, the processor's own prefetcher has caught on


def gather_along(a: HostArray, indices: HostArray, axis: int, mode: str = "raise") -> HostArray:
    """`a.take(indices, axis)`, for contiguous int64 indices and a `mode` of `resolve`.

    `a` may have any strides, and is copied only if it is smaller than the result.
    """
    size, after = a.shape[axis], a.shape[axis + 1 :]
    out = memory.empty(a.shape[:axis] + indices.shape + after, a.dtype)
    if not out.size or (indices.size < size and not (a.flags.c_contiguous and a.flags.aligned)):
        positions = resolve(indices, size, mode).reshape(indices.shape)
        out[...] = a[(slice(None),) * axis + (positions,)]
        return out
    row_bytes = math.prod(after) * a.itemsize
    source = to_host(a).ravel().view(_WORDS[math.gcd(row_bytes, 8)])
    if not source.flags.aligned:
        source = source.view(_WORDS[math.gcd(a.dtype.alignment, 8)])
    args = source, out.ravel().view(source.dtype), size, row_bytes // source.itemsize
    if not _gather(indices.ravel(), *args):
        _gather(resolve(indices, size, mode), *args)
    return out


@entry
def _gather(
    call: Call, positions: HostArray, a: HostArray, out: HostArray, size: int, width: int
) -> bool:
    """Flat, `a` is (slabs, size, width) and `out` is (slabs, len(positions), width)."""
    if not all_below(call, positions, size):
        return False
    rows = len(out) // width
    team = team_for(call, 0.5 * rows + 0.1 * len(out) * out.itemsize)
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
