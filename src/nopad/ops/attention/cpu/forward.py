"""The forward pass, with an online softmax (Milakov and Gimelshein, 2018)."""

import math

from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime.call import Call, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, poll, run, task_count
from nopad.cpu.simd import lanes, load, load_two, maximum, prefetch, splat, store, where
from nopad.cpu.vecmath import exp_nonpositive
from nopad.ops.attention.cpu.bias import add_bias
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
    look_ahead,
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

# Where a buffer keeps each query's largest score, its sum of weights, and what rescales its result.
_PEAK, _TOTAL, _FACTOR = 0, CHUNK, 2 * CHUNK
BUFFERS = 7


@entry
def attend(call: Call, problem: Problem, out: HostArray, norms: HostArray) -> None:
    """`norms` is `(heads, 2, rows)`: a weight is `exp(score - first) * second`."""
    flush_denormals(call)
    team, costs, scratch = plan(call, problem, 2, BUFFERS)
    tasks = task_count(team, costs[len(costs) - 1]) * min(team.size, 2)
    run(team, attend_some, tasks, problem, costs, scratch, (out, norms))


@routine
def attend_some(
    task: Task, problem: Problem, costs: HostArray, scratch: HostArray, results: tuple
) -> None:
    """A task's share of as many heads as the norms have. The rows of the arrays may hold more.

    A query is read before its result is written, so the two may lie in the same place.
    """
    for sequence in range(len(costs) - 1):
        rows = problem.q_offsets[sequence + 1] - problem.q_offsets[sequence]
        chunks = (rows + CHUNK - 1) // CHUNK
        first, last = share_of(task, costs, sequence, chunks * len(results[1]))
        for part in range(first, last):
            head, chunk = divmod(part, chunks)
            place = sequence, head, chunk * CHUNK, min(CHUNK, rows - chunk * CHUNK)
            _attend_chunk(task, problem, place, scratch[task.worker], results)


@inline
def _attend_chunk(
    task: Task, problem: Problem, place: tuple, own: HostArray, results: tuple
) -> None:
    (sequence, head, query, count), (out, norms) = place, results
    queries, keys, values, scores, sums, state = own[0], own[1], own[2], own[3], own[4], own[5]
    marks, pairs = own[6], whole(problem, sequence)
    (_, heads, width), out_width, room = problem.q.shape, out.shape[2], row_room(problem)
    q_row, k_row = problem.q_offsets[sequence], problem.k_offsets[sequence]
    k_head = head * problem.k.shape[1] // heads
    copy_in(problem.q, q_row + query, count, head, problem.scale, sums, room)
    transpose(sums, count, width, queries, room)
    for i in range(0, count, lanes(out)):
        store(state, _PEAK + i, splat(-math.inf, out))
        store(state, _TOTAL + i, splat(0, out))

    seen = visible(problem, pairs.query + query, count, 0, pairs.keys)
    for key in range(seen.key, seen.key + seen.keys, KEYS):
        end = min(key + KEYS, seen.key + seen.keys)
        copy_in(problem.k, k_row + key, end - key, k_head, 1.0, keys, room)
        is_wild = copy_in(problem.v, k_row + key, end - key, k_head, 1.0, values, room)
        for i in range(0, count, TILE):
            block = visible(problem, seen.query + i, min(TILE, count - i), key, end)
            if block.keys <= 0:
                continue
            skipped, tile = (block.key - key) * room, sums[i * room :]
            dots(block, keys[skipped:], room, queries[i * room :], width, scores)
            add_bias(problem, block, head, scores)
            hide(problem, block, scores, -math.inf)
            _to_weights(block, scores, state[i:])
            drop(problem, block, q_row - pairs.query, head, scores)
            has_begun = block.key > max(0, block.query - problem.before)
            if has_begun:
                _rescale(tile, block.queries, room, state[_FACTOR + i :])
            if is_wild:
                mark_seen(problem, block, marks)
            weights, sizes = (scores, 1, SCORE_ROW), (block.queries, out_width, block.keys)
            rows = values[skipped:], room
            guarded_product(is_wild, marks, (tile, room), weights, rows, sizes, has_begun)
        poll(task, 2 * count * KEYS * room * NANOSECONDS_PER_MULTIPLY_ADD)

    for i in range(0, count, lanes(out)):
        peak, total, row = load(state, _PEAK + i), load(state, _TOTAL + i), q_row + query + i
        factor = where(total == 0, 0, 1 / total)
        store(state, _FACTOR + i, factor)
        store(norms[head, 0], row, where(total == 0, 0, peak), count - i)
        store(norms[head, 1], row, factor, count - i)
    for i in range(count):
        at = ((q_row + query + i) * heads + head) * out_width
        factor = splat(state[_FACTOR + i], out)
        for j in range(0, out_width, lanes(out)):
            prefetch(out, at + look_ahead(out, count) + j)
            # A query that saw no key has no sums.
            mean = where(factor == 0, 0, load(sums, i * room + j) * factor)
            store(out, at + j, mean, out_width - j)


@inline
def _to_weights(block: Block, scores: HostArray, state: HostArray) -> None:
    """Replace scores by their exponentials, relative to the largest so far."""
    for i in range(0, block.queries, 2 * lanes(scores)):
        last = i + (block.keys - 1) * SCORE_ROW
        old = load_two(state, _PEAK + i)
        even = odd = old
        for at in range(i, last + 1, 2 * SCORE_ROW):  # two chains, so that neither waits
            even = maximum(load_two(scores, at), even)
            odd = maximum(load_two(scores, min(at + SCORE_ROW, last)), odd)
        peak, total = maximum(even, odd), splat(0, old)
        shift = where(peak == -math.inf, 0, peak)
        for at in range(i, last + 1, SCORE_ROW):
            weight = exp_nonpositive(load_two(scores, at) - shift)
            store(scores, at, weight)
            total += weight
        factor = exp_nonpositive(old - shift)
        store(state, _PEAK + i, peak)
        store(state, _TOTAL + i, load_two(state, _TOTAL + i) * factor + total)
        store(state, _FACTOR + i, factor)


@inline
def _rescale(sums: HostArray, rows: int, room: int, factors: HostArray) -> None:
    for i in range(rows):
        factor = splat(factors[i], sums)
        for at in range(i * room, (i + 1) * room, lanes(sums)):
            store(sums, at, load(sums, at) * factor)
