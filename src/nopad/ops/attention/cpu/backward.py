"""The backward pass, which computes each block of weights again (Dao et al., 2022).

One task owns a key head, with all the query heads that share it. A long sequence is also dealt into
S *stripes*, a chunk of rows to each in turn, and takes S phases: in phase p, stripe s's queries
meet the keys of stripe s + p. So each gradient has one writer at a time, and one order of summing.
"""

import math
from typing import NamedTuple

import numpy as np

from nopad.cpu.jit import inline, subroutine
from nopad.cpu.packing import clear
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, poll, run, task_count
from nopad.cpu.simd import fma, lanes, load, load_two, prefetch, splat, store, sum_lanes, where
from nopad.cpu.vecmath import exp_nonpositive
from nopad.ops.attention.cpu.bias import add_bias, add_diagonals, columns_of
from nopad.ops.attention.cpu.blocks import (
    CHUNK,
    KEYS,
    NANOSECONDS_PER_MULTIPLY_ADD,
    SCORE_ROW,
    TILE,
    Block,
    Problem,
    copy_in,
    dots,
    drop,
    hide,
    mark_seen,
    plan,
    row_room,
    share_of,
    transpose,
    visible,
    whole,
)
from nopad.ops.attention.cpu.product import guarded_product
from nopad.tensors.arrays import HostArray

_MOST_PARTS = 32  # of one sequence: its key heads times its stripes


class _Results(NamedTuple):
    d_q: HostArray
    d_k: HostArray
    d_v: HostArray
    # For each head, each stripe's own sums for the columns of the bias that its sequence reaches.
    bias_sums: HostArray
    bias_starts: HostArray


class _Part(NamedTuple):
    sequence: int
    k_head: int
    stripe: int
    stripes: int
    phase: int


@entry
def differentiate(call: Call, problem: Problem, given: tuple, gradients: tuple) -> None:
    """From the output's gradient, the output and its norms, find those of q, k, v and the bias."""
    flush_denormals(call)
    team, costs, scratch = plan(call, problem, 5, 13)
    sequences, phases = len(costs) - 1, 1
    starts, due = allocate_zeros(call, len(costs), np.int64), allocate(call, len(costs), np.int64)
    for i in range(sequences):
        stripes, (first, end) = _count_stripes(problem, i), columns_of(problem, i)
        starts[i + 1], phases = starts[i] + stripes * (end - first), max(phases, stripes)
    sums = allocate_zeros(call, (len(gradients[3]), starts[sequences]), np.float64)
    results = _Results(gradients[0], gradients[1], gradients[2], sums, starts)
    due[0] = 0
    for phase in range(phases):
        for i in range(sequences):
            stripes = _count_stripes(problem, i)
            due[i + 1] = due[i] + ((costs[i + 1] - costs[i]) // stripes if phase < stripes else 0)
        tasks = task_count(team, due[sequences]) * min(team.size, 4)
        run(team, _differentiate_some, tasks, problem, phase, due, scratch, given, results)
    _sum_bias(call, problem, results, gradients[3])


@inline
def _count_stripes(problem: Problem, sequence: int) -> int:
    pairs = whole(problem, sequence)
    chunks = min(pairs.queries, pairs.keys) // CHUNK
    return 1 if chunks < 2 else max(min(chunks, _MOST_PARTS // problem.k.shape[1]), 1)


@inline
def _sum_bias(call: Call, problem: Problem, results: _Results, d_bias: HostArray) -> None:
    starts, totals = results.bias_starts, allocate(call, d_bias.shape[1], np.float64)
    for head in range(len(d_bias)):
        totals[:] = 0
        for sequence in range(len(starts) - 1):
            first, end = columns_of(problem, sequence)
            for at in range(starts[sequence], starts[sequence + 1], max(end - first, 1)):
                for j in range(end - first):
                    totals[first + j] += results.bias_sums[head, at + j]
        for column in range(len(totals)):
            d_bias[head, column] = totals[column]


@inline
def _differentiate_some(
    task: Task,
    problem: Problem,
    phase: int,
    costs: HostArray,
    scratch: HostArray,
    given: tuple,
    results: _Results,
) -> None:
    k_heads = problem.k.shape[1]
    group = problem.q.shape[1] // k_heads
    for sequence in range(len(costs) - 1):
        if costs[sequence] == costs[sequence + 1]:
            continue
        rows, stripes = whole(problem, sequence).queries, _count_stripes(problem, sequence)
        first, last = share_of(task, costs, sequence, k_heads * stripes)
        for number in range(first, last):
            k_head, stripe = divmod(number, stripes)
            part, is_first = _Part(sequence, k_head, stripe, stripes, phase), phase == 0
            if is_first:
                _clear_unseen(problem, part, results)
            for head in range(k_head * group, (k_head + 1) * group):
                for query in range(stripe * CHUNK, rows, stripes * CHUNK):
                    place = head, query, min(CHUNK, rows - query), is_first
                    _chunk(task, problem, part, place, scratch[task.worker], given, results)
                    is_first = False


@inline
def _clear_unseen(problem: Problem, part: _Part, results: _Results) -> None:
    """A stripe's first chunk sets the gradients of the keys that it sees. The rest start at 0."""
    pairs, start = whole(problem, part.sequence), part.stripe * CHUNK
    count, k_row = min(CHUNK, pairs.queries - start), problem.k_offsets[part.sequence]
    seen = visible(problem, pairs.query + start, count, 0, pairs.keys)
    end = seen.key + seen.keys if count and problem.q.shape[1] else 0
    for span in range(start, pairs.keys, part.stripes * CHUNK):
        for key in range(span, min(span + CHUNK, pairs.keys)):
            if not seen.key <= key < end:
                results.d_k[k_row + key, part.k_head] = 0
                results.d_v[k_row + key, part.k_head] = 0


@inline
def _chunk(
    task: Task,
    problem: Problem,
    part: _Part,
    place: tuple,
    own: HostArray,
    given: tuple,
    results: _Results,
) -> None:
    """Some queries of one head, with the keys of this phase's stripe."""
    (sequence, k_head, stripe, stripes, phase), (head, query, count, is_first) = part, place
    keys, values, d_queries, d_keys, d_values = own[4], own[5], own[8], own[9], own[10]
    pairs, room, period = whole(problem, sequence), row_room(problem), stripes * CHUNK
    row, k_row = problem.q_offsets[sequence] + query, problem.k_offsets[sequence]
    seen = visible(problem, pairs.query + query, count, 0, pairs.keys)
    start, stop = (stripe + phase) % stripes * CHUNK, seen.key + seen.keys
    start += (seen.key - start - CHUNK + period) // period * period  # past the spans out of sight
    if phase and start >= stop:
        return
    has_wild_queries = _load_queries(problem, (row, count, head), own, given)
    clear(d_queries, 0, count * room)
    first_column, end_column = columns_of(problem, sequence)
    sums_at = results.bias_starts[sequence] + stripe * (end_column - first_column) - first_column
    for span in range(start, stop, period):
        for key in range(max(span, seen.key), min(span + CHUNK, stop), KEYS):
            end = min(key + KEYS, span + CHUNK, stop)
            is_wild = copy_in(problem.k, k_row + key, end - key, k_head, 1.0, keys, room)
            is_wild |= copy_in(problem.v, k_row + key, end - key, k_head, 1.0, values, room)
            clear(d_keys, 0, (end - key) * room)
            clear(d_values, 0, (end - key) * room)
            for i in range(0, count, TILE):
                block = visible(problem, seen.query + i, min(TILE, count - i), key, end)
                if block.keys > 0:
                    at = head, row + i, i, block.key - key
                    _block(problem, block, at, is_wild | has_wild_queries, own, given[2])
                    if len(results.bias_sums):
                        add_diagonals(problem, block, own[7], results.bias_sums[head], sums_at)
            _copy_out(d_keys, room, 1.0, results.d_k[k_row + key : k_row + end], k_head, is_first)
            _copy_out(d_values, room, 1.0, results.d_v[k_row + key : k_row + end], k_head, is_first)
            poll(task, 5 * count * KEYS * room * NANOSECONDS_PER_MULTIPLY_ADD)
    _copy_out(d_queries, room, problem.scale, results.d_q[row : row + count], head, phase == 0)


@inline
def _load_queries(problem: Problem, place: tuple, own: HostArray, given: tuple) -> int:
    """Returns 1 if any of them, its result or that result's gradient is wild."""
    (row, count, head), (d_out, out, _), room = place, given, row_room(problem)
    queries, queries_t, upstream, upstream_t, means = own[0], own[1], own[2], own[3], own[11]
    width, out_width = problem.q.shape[2], out.shape[2]
    is_wild = copy_in(problem.q, row, count, head, problem.scale, queries, room)
    is_wild |= copy_in(d_out, row, count, head, 1.0, upstream, room)
    transpose(queries, count, width, queries_t, room)
    transpose(upstream, count, out_width, upstream_t, room)
    for i in range(count):  # the weighted mean of the gradients of a query's weights
        line, total = out[row + i, head], splat(0, out)
        for j in range(0, out_width, lanes(out)):
            prefetch(line, out_width + j)
            total = fma(load(line, j, out_width - j), load(upstream, i * room + j), total)
        means[i] = mean = sum_lanes(total)
        is_wild |= int(mean - mean != 0)
    return is_wild


@inline
def _block(
    problem: Problem, block: Block, place: tuple, is_wild: int, own: HostArray, norms: HostArray
) -> None:
    """Add a block's terms to the gradients in the buffers, and leave the scores' own there."""
    (head, row, i, j), room = place, row_room(problem)
    at, key_at, width, out_width = i * room, j * room, problem.q.shape[2], problem.v.shape[2]
    queries, queries_t, upstream, upstream_t = own[0, at:], own[1, at:], own[2, at:], own[3, at:]
    keys, values, weights, d_scores = own[4, key_at:], own[5, key_at:], own[6], own[7]
    d_queries, d_keys, d_values = own[8, at:], own[9, key_at:], own[10, key_at:]
    means, marks = own[11, i:], own[12]
    dots(block, keys, room, queries_t, width, weights)
    dots(block, values, room, upstream_t, out_width, d_scores)
    add_bias(problem, block, head, weights)
    hide(problem, block, weights, -math.inf)
    drop(problem, block, row - block.query, head, d_scores)
    _through_softmax(block, weights, d_scores, norms[head], row, means)
    drop(problem, block, row - block.query, head, weights)
    if is_wild:
        mark_seen(problem, block, marks)
        _keep_what_counts(block, upstream_t, out_width, marks, d_scores)
    by_key, sizes = (weights, SCORE_ROW, 1), (block.keys, out_width, block.queries)
    guarded_product(is_wild, marks, (d_values, room), by_key, (upstream, room), sizes, True)
    by_key, sizes = (d_scores, SCORE_ROW, 1), (block.keys, width, block.queries)
    guarded_product(is_wild, marks, (d_keys, room), by_key, (queries, room), sizes, True)
    by_query, sizes = (d_scores, 1, SCORE_ROW), (block.queries, width, block.keys)
    guarded_product(is_wild, marks, (d_queries, room), by_query, (keys, room), sizes, True)


@subroutine
def _keep_what_counts(
    block: Block, upstream_t: HostArray, width: int, marks: HostArray, d_scores: HostArray
) -> None:
    """Unmark the queries whose results the loss ignores, and clear all that is not marked."""
    for i in range(0, block.queries, lanes(marks)):
        size = splat(0, marks)
        for j in range(width):
            size += abs(load(upstream_t, j * TILE + i))
        for at in range(i, block.keys * SCORE_ROW, SCORE_ROW):
            mark = where(size == 0, 0, load(marks, at))
            store(marks, at, mark)
            store(d_scores, at, where(mark == 0, 0, load(d_scores, at)))


@inline
def _through_softmax(
    block: Block, scores: HostArray, slopes: HostArray, norms: HostArray, row: int, means: HostArray
) -> None:
    """Turn scores into weights, and the weights' gradients into the scores'."""
    for i in range(0, block.queries, 2 * lanes(scores)):
        left, mean = block.queries - i, load_two(means, i)
        peak, factor = load_two(norms[0], row + i, left), load_two(norms[1], row + i, left)
        for at in range(i, block.keys * SCORE_ROW, SCORE_ROW):
            weight = exp_nonpositive(load_two(scores, at) - peak) * factor
            store(scores, at, weight)
            store(slopes, at, weight * (load_two(slopes, at) - mean))


@subroutine
def _copy_out(
    source: HostArray, room: int, factor: float, out: HostArray, head: int, sets: bool
) -> None:
    """Set the rows of a head, or add to them."""
    (rows, heads, width), scale = out.shape, splat(factor, out)
    for i in range(rows):
        at = (i * heads + head) * width
        for j in range(0, width, lanes(out)):
            prefetch(out, at + width + j)
            part = load(source, i * room + j) * scale
            if not sets:
                part += load(out, at + j, width - j)
            store(out, at + j, part, width - j)
