"""The gradients of bags on the CPU.

A table's row gets a weighted sum of the gradients of the bags that name it. So the ids are sorted,
and the forward pass's kernel then reads those gradients in place.
"""

from typing import Any

import numpy as np

from nopad.cpu.compiler.tracing import coerce, traced
from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.scheduler import Task, run, span, task_count, team_for
from nopad.ops.bag.cpu.padding import real_terms
from nopad.ops.rows.cpu.indices import NO_KEY, advance, all_below, renumber, resolve, start_cursors
from nopad.ops.rows.cpu.long_loops import fill, poll_at
from nopad.ops.rows.cpu.row_dots import dot_rows
from nopad.ops.rows.cpu.row_sums import Terms, sum_rows
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


def table_gradient(
    upstream: HostArray,
    ids: HostArray,
    shape: Shape,
    weights: HostArray | None,
    winners: HostArray,
    size: int,
    mode: str,
    padding: int | None,
    sparse_grad: bool,
    average: bool,
) -> tuple[HostArray, HostArray]:
    """The rows that a sparse gradient stores, rising, and their values; or none, and all values."""
    terms, stored = real_terms(ids, shape, weights, padding), np.empty(0, np.int64)
    if sparse_grad:
        stored, ranks = renumber(terms.rows, size, "embedding_bag")
        terms = Terms(terms.offsets, ranks, terms.weights)
    out = memory.empty((len(stored) if sparse_grad else size, upstream.shape[1]), upstream.dtype)
    if mode == "max":
        is_in_range = _route(terms.rows, winners, upstream, out)
    else:
        is_in_range = _sum_by_id(terms, upstream, mode == "mean", average, out)
    if not is_in_range:  # the ids were edited behind autograd's back
        resolve(ids, size, "embedding_bag")
    return stored, out


def weight_gradient(
    upstream: HostArray, table: HostArray, ids: HostArray, shape: Shape, padding: int | None
) -> HostArray:
    out = memory.empty(len(ids), upstream.dtype)
    if not _dot(Terms(shape.offsets, ids, out), upstream, table):
        resolve(ids, len(table), "embedding_bag")
    if padding is not None:
        out[ids == padding] = 0
    return out


@entry
def _sum_by_id(
    call: Call, bags: Terms, upstream: HostArray, is_mean: bool, average: bool, out: HostArray
) -> bool:
    if not all_below(call, bags.rows, len(out)):
        return False
    offsets = allocate(call, len(out) + 1, np.int64)
    sources, shares = allocate(call, len(bags.rows), np.int64), allocate(call, len(bags.rows), out)
    start_cursors(call, bags.rows, NO_KEY, offsets)
    for bag in range(len(upstream)):
        start, stop = bags.offsets[bag], bags.offsets[bag + 1]
        share = 1 / max(stop - start, 1) if is_mean else 1.0
        for at in range(start, stop):
            place = advance(offsets, bags.rows[at])
            sources[place], shares[place] = bag, _weight_or(share, bags.weights, at, out)
            poll_at(call, at, 5)
        poll_at(call, bag, 5)
    for row in range(len(out) if average else 0):
        for place in range(offsets[row], offsets[row + 1]):
            shares[place] /= offsets[row + 1] - offsets[row]
            poll_at(call, place, 3)
        poll_at(call, row, 1)
    sum_rows(call, Terms(offsets, sources, shares), upstream, out)
    return True


@traced
def _weight_or(default: Any, weights: Any, at: Any, like: Any) -> Any:
    return coerce(default, like.dtype) if weights is None else weights[at]


@entry
def _route(
    call: Call, keys: HostArray, winners: HostArray, upstream: HostArray, out: HostArray
) -> bool:
    if not all_below(call, keys, len(out)):
        return False
    team = team_for(call, 0.25 * out.size)
    run(team, _clear_some, task_count(team, len(out)), out)
    # Each column goes to a row of its own, so there is no vector to add. It is also little work.
    for bag in range(len(upstream)):
        for column in range(out.shape[1]):
            winner = winners[bag, column]
            if 0 <= winner < len(keys):
                out[keys[winner], column] += upstream[bag, column]
            poll_at(call, bag * out.shape[1] + column, 5)
    return True


@inline
def _clear_some(task: Task, out: HostArray) -> None:
    first, last = span(task, len(out))
    fill(task, out[first:last], 0)


@entry
def _dot(call: Call, bags: Terms, upstream: HostArray, table: HostArray) -> bool:
    if not all_below(call, bags.rows, len(table)):
        return False
    dot_rows(call, bags, upstream, table)
    return True
