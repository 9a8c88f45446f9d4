"""The backward pass, which computes each block of weights again (Dao et al., 2022).

One task owns a sequence's key head, with all the query heads that share it. So each gradient has
one writer, and one order of summing.
"""

from nopad.cpu.compiler.jit import inline, subroutine
from nopad.cpu.packing import clear
from nopad.cpu.runtime.call import Call, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, poll, run, task_count
from nopad.cpu.simd import fma, lanes, load, prefetch, splat, store, sum_lanes
from nopad.cpu.vecmath import exp_nonpositive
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
    plan,
    row_room,
    share_of,
    transpose,
    visible,
)
from nopad.ops.attention.cpu.product import product
from nopad.tensors.arrays import HostArray


@entry
def differentiate(call: Call, problem: Problem, given: tuple, results: tuple) -> None:
    """From the output's gradient, the output and its norms, find the gradients of q, k and v."""
    flush_denormals(call)
    team, costs, scratch = plan(call, problem, 5, 12)
    tasks = task_count(team, costs[len(costs) - 1]) * min(team.size, 4)
    run(team, _differentiate_some, tasks, problem, costs, scratch, given, results)


@inline
def _differentiate_some(
    task: Task, problem: Problem, costs: HostArray, scratch: HostArray, given: tuple, results: tuple
) -> None:
    q_at, k_at, k_heads = problem.q_offsets, problem.k_offsets, problem.k.shape[1]
    group = problem.q.shape[1] // k_heads
    for sequence in range(len(costs) - 1):
        rows = q_at[sequence + 1] - q_at[sequence]
        first, last = share_of(task, costs, sequence, k_heads)
        for k_head in range(first, last):
            written = 0  # keys whose gradients have been begun
            for head in range(k_head * group, (k_head + 1) * group):
                for query in range(0, rows, CHUNK):
                    place = sequence, head, k_head, query, min(CHUNK, rows - query), written
                    end = _chunk(task, problem, place, scratch[task.worker], given, results)
                    written = max(written, end)
            for row in range(k_at[sequence] + written, k_at[sequence + 1]):
                results[1][row, k_head] = 0
                results[2][row, k_head] = 0


@inline
def _chunk(
    task: Task, problem: Problem, place: tuple, own: HostArray, given: tuple, results: tuple
) -> int:
    """Returns the end of the keys that these queries see."""
    sequence, head, k_head, query, count, written = place
    (d_out, out, norms), (d_q, d_k, d_v) = given, results
    queries, queries_t, upstream, upstream_t = own[0], own[1], own[2], own[3]
    keys, values, weights, d_scores = own[4], own[5], own[6], own[7]
    d_queries, d_keys, d_values, means = own[8], own[9], own[10], own[11]
    width, out_width, room = d_q.shape[2], out.shape[2], row_room(problem)
    q_row, k_row = problem.q_offsets[sequence], problem.k_offsets[sequence]
    row = q_row + query
    copy_in(problem.q, row, count, head, problem.scale, queries, room)
    copy_in(d_out, row, count, head, 1.0, upstream, room)
    transpose(queries, count, width, queries_t, room)
    transpose(upstream, count, out_width, upstream_t, room)
    clear(d_queries, 0, count * room)
    for i in range(count):  # the weighted mean of the gradients of a query's weights
        line, total = out[row + i, head], splat(0, out)
        for j in range(0, out_width, lanes(out)):
            prefetch(line, out_width + j)
            total = fma(load(line, j, out_width - j), load(upstream, i * room + j), total)
        means[i] = sum_lanes(total)

    seen = visible(problem, query, count, 0, problem.k_offsets[sequence + 1] - k_row)
    for key in range(seen.key, seen.key + seen.keys, KEYS):
        end = min(key + KEYS, seen.key + seen.keys)
        copy_in(problem.k, k_row + key, end - key, k_head, 1.0, keys, room)
        copy_in(problem.v, k_row + key, end - key, k_head, 1.0, values, room)
        clear(d_keys, 0, (end - key) * room)
        clear(d_values, 0, (end - key) * room)
        for i in range(0, count, TILE):
            block = visible(problem, query + i, min(TILE, count - i), key, end)
            if block.keys <= 0:
                continue
            at, skipped = i * room, (block.key - key) * room
            dots(block, keys[skipped:], room, queries_t[at:], width, weights)
            dots(block, values[skipped:], room, upstream_t[at:], out_width, d_scores)
            hide(problem, block, weights)
            drop(problem, block, q_row, head, d_scores)
            _through_softmax(block, weights, d_scores, norms[head], row + i, means[i:])
            drop(problem, block, q_row, head, weights)
            by_key, sizes = (weights, SCORE_ROW, 1), (block.keys, out_width, block.queries)
            product((d_values[skipped:], room), by_key, (upstream[at:], room), sizes, True)
            by_key, sizes = (d_scores, SCORE_ROW, 1), (block.keys, width, block.queries)
            product((d_keys[skipped:], room), by_key, (queries[at:], room), sizes, True)
            by_query, sizes = (d_scores, 1, SCORE_ROW), (block.queries, width, block.keys)
            product((d_queries[at:], room), by_query, (keys[skipped:], room), sizes, True)
        _copy_out(d_keys, room, 1.0, d_k[k_row + key : k_row + end], k_head, written - key)
        _copy_out(d_values, room, 1.0, d_v[k_row + key : k_row + end], k_head, written - key)
        poll(task, 5 * count * KEYS * room * NANOSECONDS_PER_MULTIPLY_ADD)
    _copy_out(d_queries, room, problem.scale, d_q[row : row + count], head, 0)
    return seen.key + seen.keys


@inline
def _through_softmax(
    block: Block, scores: HostArray, slopes: HostArray, norms: HostArray, row: int, means: HostArray
) -> None:
    """Turn scores into weights, and the weights' gradients into the scores'."""
    for i in range(0, block.queries, lanes(scores)):
        left, mean = block.queries - i, load(means, i)
        peak, factor = load(norms[0], row + i, left), load(norms[1], row + i, left)
        for at in range(i, block.keys * SCORE_ROW, SCORE_ROW):
            weight = exp_nonpositive(load(scores, at) - peak) * factor
            store(scores, at, weight)
            store(slopes, at, weight * (load(slopes, at) - mean))


@subroutine
def _copy_out(
    source: HostArray, room: int, factor: float, out: HostArray, head: int, begun: int
) -> None:
    """Add to the first `begun` rows of a head, and set the rest."""
    (rows, heads, width), scale = out.shape, splat(factor, out)
    for i in range(rows):
        at = (i * heads + head) * width
        for j in range(0, width, lanes(out)):
            prefetch(out, at + width + j)
            part = load(source, i * room + j) * scale
            if i < begun:
                part += load(out, at + j, width - j)
            store(out, at + j, part, width - j)
