"""`take` and its gradients on the host."""

import math
from collections.abc import Sequence

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.scheduler import Task, run, span, task_count, team_for
from nopad.cpu.simd import lanes, load, store
from nopad.ops.rows.cpu.gather import gather_along
from nopad.ops.rows.cpu.indices import NO_KEY, all_below, group_into, renumber, resolve
from nopad.ops.rows.cpu.long_loops import fill, poll_at
from nopad.ops.rows.cpu.row_sums import Terms, sum_rows
from nopad.tensors.arrays import HostArray


def take(a: HostArray, indices: HostArray, axis: int, mode: str, *_: object) -> HostArray:
    return gather_along(a, indices, axis, mode)


def dense_gradient(
    upstream: HostArray,
    indices: HostArray,
    shape: Sequence[int],
    axis: int,
    mode: str,
    frozen_row: int | None,
    average: bool,
) -> HostArray:
    """The gradient of an array of `shape`. The last two options are an embedding's, for axis 0."""
    slabs, size, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    rows = _as_reals(upstream.reshape(slabs, indices.size, width))
    out = memory.empty((slabs, size, rows.shape[2]), rows.dtype)
    skipped = NO_KEY if frozen_row is None else frozen_row
    add = _sum_repeats if slabs == 1 else _scatter_add
    args = (rows[0], out[0], size, skipped, average) if slabs == 1 else (rows, out)
    if not add(indices.ravel(), *args):
        add(resolve(indices, size, mode), *args)
    return out.view(upstream.dtype).reshape(shape)


def sparse_gradient(
    upstream: HostArray,
    indices: HostArray,
    shape: Sequence[int],
    mode: str,
    frozen_row: int | None,
    average: bool,
) -> tuple[HostArray, HostArray]:
    """The rows that a take along axis 0 touched, rising, and the gradient of each."""
    keys, ranks = renumber(indices, shape[0], mode)
    touched, skipped = keys, NO_KEY
    if frozen_row is not None and frozen_row in keys:
        touched, skipped = keys[keys != frozen_row], int(keys.searchsorted(frozen_row))
    rows = _as_reals(upstream.reshape(indices.size, math.prod(shape[1:])))
    out = memory.empty((len(touched), rows.shape[1]), rows.dtype)
    _sum_repeats(ranks, rows, out, len(keys), skipped, average)
    return touched, out.view(upstream.dtype).reshape(len(touched), *shape[1:])


def _as_reals(array: HostArray) -> HostArray:
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array


@entry
def _sum_repeats(
    call: Call,
    keys: HostArray,
    rows: HostArray,
    out: HostArray,
    bound: int,
    skipped: int,
    average: bool,
) -> bool:
    """Add up the rows of each key, if all are below `bound`. `out` may lack key `skipped`."""
    if not all_below(call, keys, bound):
        return False
    offsets, order = allocate(call, bound + 1, np.int64), allocate(call, len(keys), np.int64)
    group_into(call, keys, skipped, offsets, order)
    sums, width = out.shape
    if sums < bound:
        for key in range(skipped, bound):
            offsets[key] = offsets[key + 1]
    sum_rows(call, Terms(offsets[: sums + 1], order[: offsets[sums]], None), rows, out)
    for key in range(sums if average else 0):
        count = offsets[key + 1] - offsets[key]
        for at in range(0, width if count > 1 else 0, lanes(out)):
            store(out[key], at, load(out[key], at, width - at) / count, width - at)
        poll_at(call, key, width)
    return True


@entry
def _scatter_add(call: Call, positions: HostArray, rows: HostArray, out: HostArray) -> bool:
    if not all_below(call, positions, out.shape[1]):
        return False
    team = team_for(call, rows.size + 0.25 * out.size)
    run(team, _scatter_slabs, task_count(team, len(out)), positions, rows, out)
    return True


@inline
def _scatter_slabs(task: Task, positions: HostArray, rows: HostArray, out: HostArray) -> None:
    # A slab has one writer, so its repeats add up in order without any sorting.
    first, last = span(task, len(out))
    width = out.shape[2]
    for slab in range(first, last):
        source, sums = rows[slab], out[slab]
        fill(task, sums, 0)
        for row in range(len(positions)):
            poll_at(task, row, width)
            if width == 1:
                sums[positions[row], 0] += source[row, 0]
                continue
            for column in range(0, width, lanes(out)):
                at, count = positions[row] * width + column, width - column
                total = load(sums, at, count) + load(source, row * width + column, count)
                store(sums, at, total, count)
                poll_at(task, column // lanes(out), 8)
