"""Pooling bags on the CPU. A bag's result stays in registers while later rows are prefetched."""

import math
from typing import Any

import numpy as np
from numba import types

from nopad.cpu.compiler.target import CACHE_LINE_BYTES
from nopad.cpu.compiler.tracing import Value, Variable, coerce, loop, traced, when
from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, entry
from nopad.cpu.runtime.scheduler import Task, Team, run, sequence_span, task_count, team_for
from nopad.cpu.simd import flat, lanes, load, minimum, prefetch, splat, store, where
from nopad.ops.bag.cpu.padding import real_terms
from nopad.ops.rows.cpu.indices import NO_KEY, all_below, resolve
from nopad.ops.rows.cpu.long_loops import fill, poll_at
from nopad.ops.rows.cpu.row_sums import ENTRIES_AHEAD, Terms, write_sums
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

_TILE_VECTORS = 4  # of maxima; their int64 winners fill up to twice as many registers


def pool(
    table: HostArray,
    ids: HostArray,
    shape: Shape,
    weights: HostArray | None,
    mode: str,
    padding: int | None,
    *_: object,
) -> tuple[HostArray, HostArray]:
    terms = real_terms(ids, shape, weights, padding)
    out = memory.empty((shape.sequences, table.shape[1]), table.dtype)
    winners = memory.empty((len(out) if mode == "max" else 0, table.shape[1]), np.int64)
    if mode == "max":
        is_in_range = _maximise(terms, table, out, winners)
    else:
        is_in_range = _add_up(terms, table, mode == "mean", out)
    if not is_in_range:
        resolve(ids, len(table), "embedding_bag")
    return out, winners


@inline
def _team_for_rows(call: Call, rows: int, width: int) -> Team:
    return team_for(call, rows * (2 + 0.25 * width))


@entry
def _add_up(call: Call, terms: Terms, table: HostArray, is_mean: bool, out: HostArray) -> bool:
    if not all_below(call, terms.rows, len(table)):
        return False
    team = _team_for_rows(call, len(terms.rows) + len(out), out.shape[1])
    run(team, _add_up_some, task_count(team, len(out)), terms, table, is_mean, out)
    return True


@inline
def _add_up_some(task: Task, terms: Terms, table: HostArray, is_mean: bool, out: HostArray) -> None:
    (first, last), width = sequence_span(task, terms.offsets), out.shape[1]
    write_sums(task, terms, first, last, flat(table), flat(out)[first * width :], width)
    for bag in range(first, last if is_mean else first):
        count = terms.offsets[bag + 1] - terms.offsets[bag]
        for at in range(0, width if count > 1 else 0, lanes(out)):
            store(out[bag], at, load(out[bag], at, width - at) / count, width - at)
        poll_at(task, bag, width)


@entry
def _maximise(
    call: Call, terms: Terms, table: HostArray, out: HostArray, winners: HostArray
) -> bool:
    if not all_below(call, terms.rows, len(table)):
        return False
    team = _team_for_rows(call, len(terms.rows) + len(out), 2 * out.shape[1])
    run(team, _maximise_some, task_count(team, len(out)), terms, table, out, winners)
    return True


@inline
def _maximise_some(
    task: Task, terms: Terms, table: HostArray, out: HostArray, winners: HostArray
) -> None:
    first, last = sequence_span(task, terms.offsets)
    for bag in range(first, last):
        start, stop = terms.offsets[bag], terms.offsets[bag + 1]
        if start == stop:
            fill(task, out[bag], 0)
            fill(task, winners[bag], NO_KEY)
        else:
            _write_maxima(task, terms.rows, start, stop, flat(table), out[bag], winners[bag])
        poll_at(task, bag, out.shape[1])


@traced
def _write_maxima(
    task: Any, ids: Any, start: Any, stop: Any, table: Any, out: Any, winners: Any
) -> None:
    """The first NaN of a column wins it, or else the first of its largest values."""
    width, lanes = out.size, table.lanes

    def tile(columns: list[Value], count: Value | None = None) -> None:
        lines = [*columns[:: CACHE_LINE_BYTES // table.itemsize // lanes], columns[-1] + lanes - 1]
        lowest = splat(-math.inf, table)
        tops = [Variable(lowest) for _ in columns]
        holders = [Variable(coerce(start, lowest.kind_with(types.int64))) for _ in columns]
        with loop(stop - start) as step:
            at = start + step
            upcoming = ids[minimum(at + ENTRIES_AHEAD, ids.size - 1)] * width
            for column in lines:
                prefetch(table, upcoming + column)
            row = ids[at] * width
            for column, top, holder in zip(columns, tops, holders, strict=True):
                best, vector = top.value, load(table, row + column, count)
                wins = ~(vector <= best) & (best == best)
                top.value = where(wins, vector, best)
                holder.value = where(wins, at, holder.value)
            poll_at(task, step, 10)
        for column, top, holder in zip(columns, tops, holders, strict=True):
            store(out, column, top.value, count)
            store(winners, column, holder.value, count)

    with when(width <= lanes):
        tile([0 * width], width)
    size = _TILE_VECTORS * lanes
    with when(width > lanes), loop((width + size - 1) // size) as step:
        # At the edge, the vectors overlap, which saves masked accesses.
        columns = [minimum(step * size + at, width - lanes) for at in range(0, size, lanes)]
        is_half = width - step * size <= size // 2
        with when(is_half):
            tile(columns[: _TILE_VECTORS // 2])
        with when(~is_half):
            tile(columns)
        poll_at(task, step, 10 * (stop - start))
