"""What both passes do to blocks of rows and of scores.

A block of scores has a row per key and a *lane* per query. So the softmax sums down the rows, never
across a vector, and only queries are transposed. Lanes past the last query hold anything, and reach
no result. Blocks start at fixed positions of a sequence, so its bits depend on nothing else.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nopad.cpu.compiler import target
from nopad.cpu.compiler.tracing import VectorType, coerce, traced
from nopad.cpu.jit import inline, routine, subroutine
from nopad.cpu.packing import transpose_square
from nopad.cpu.runtime.call import Call, allocate
from nopad.cpu.runtime.scheduler import Task, Team, span, team_for
from nopad.cpu.simd import any_lane, iota, lanes, load, prefetch, splat, store, to_bits, where
from nopad.ops.attention.cpu.product import product
from nopad.ops.attention.dropout import draw, stream_of
from nopad.tensors.arrays import HostArray

KEYS = 64  # in a block: at a width of 64 they fill half of L1
TILE = 64 if target.VECTOR_BITS == 512 else 32  # queries in a block
CHUNK = 256  # queries that share one copy of a block of keys
SCORE_ROW = TILE + 16  # an odd number of cache lines, so that a column fills no cache set
STRIP = KEYS * SCORE_ROW  # after a block of scores, there is room for a number per diagonal
NANOSECONDS_PER_MULTIPLY_ADD = 1 / 40
_ROWS_AHEAD = 8
_STAGGER = 336  # keeps the starts of a worker's buffers in different cache sets
_SETUP_ROWS = 12  # copying a row in and out costs as much as this many scores


class Problem(NamedTuple):
    q: HostArray
    k: HostArray
    v: HostArray
    q_offsets: HostArray
    k_offsets: HostArray
    before: int  # the query at position i sees the keys from `i - before` to `i + after`
    after: int
    scale: float
    seed: int
    threshold: int
    gain: float
    bias: HostArray  # `(heads, 2R + 1)`, or `(0, 0)`
    chunk: int  # unless it is 0, a query sees no key in a later chunk of so many positions
    aligns_ends: bool


class Block(NamedTuple):
    """Positions in a sequence, which count from its first key."""

    query: int
    queries: int
    key: int
    keys: int


@inline
def row_room(problem: Problem) -> int:
    """The distance between rows in a buffer."""
    size = lanes(problem.q)
    return (max(problem.q.shape[2], problem.v.shape[2]) + size - 1) & -size


@inline
def plan(call: Call, problem: Problem, products: int, buffers: int) -> tuple[Team, Any, Any]:
    """The team, the running cost of the sequences, and each worker's buffers."""
    costs = running_costs(call, problem)
    each = problem.q.shape[1] * (products * row_room(problem) + 16) * NANOSECONDS_PER_MULTIPLY_ADD
    team = team_for(call, costs[len(costs) - 1] * each)
    return team, costs, new_buffers(team, problem, buffers)


@inline
def running_costs(call: Call, problem: Problem) -> HostArray:
    q_at, k_at = problem.q_offsets, problem.k_offsets
    costs, total = allocate(call, len(q_at), np.int64), 0
    costs[0] = 0
    for i in range(len(q_at) - 1):
        queries, keys = q_at[i + 1] - q_at[i], k_at[i + 1] - k_at[i]
        seen = min(keys, problem.before + problem.after + TILE)
        total += (queries + 1) * (seen + _SETUP_ROWS) + keys
        costs[i + 1] = total
    return costs


@inline
def new_buffers(team: Team, problem: Problem, count: int) -> HostArray:
    size = max(CHUNK * row_room(problem), STRIP + KEYS + TILE) + _STAGGER
    return allocate(team.call, (team.size, count, size), problem.q)


@inline
def share_of(task: Task, costs: HostArray, sequence: int, parts: int) -> tuple[int, int]:
    """Which of a sequence's equal parts fall to a task, when all tasks cost the same."""
    first, last = span(task, costs[len(costs) - 1])
    start, cost = costs[sequence], costs[sequence + 1] - costs[sequence]
    if last <= start or first >= start + cost:
        return 0, 0
    return int(max(first - start, 0) / cost * parts), int(min(last - start, cost) / cost * parts)


@inline
def whole(problem: Problem, sequence: int) -> Block:
    """All the queries and keys of a sequence."""
    queries = problem.q_offsets[sequence + 1] - problem.q_offsets[sequence]
    keys = problem.k_offsets[sequence + 1] - problem.k_offsets[sequence]
    return Block(keys - queries if problem.aligns_ends else 0, queries, 0, keys)


@inline
def _end_of_sight(problem: Problem, query: int) -> int:
    end, chunk = query + problem.after + 1, problem.chunk
    return min(end, (query + chunk) // chunk * chunk) if chunk else end


@inline
def visible(problem: Problem, query: int, queries: int, key: int, end: int) -> Block:
    """The queries, with those keys from `key` to `end` that any of them sees. There may be none."""
    first = max(key, query - problem.before)
    end = min(end, _end_of_sight(problem, query + queries - 1))
    return Block(query, queries, first, end - first)


@inline
def look_ahead(x: HostArray, rows: int) -> int:
    """How far to prefetch in a head's rows: to a later one or, if they are few, the next head."""
    return x.shape[2] * (_ROWS_AHEAD * x.shape[1] if rows >= KEYS else 1)


@routine
def copy_in(
    x: HostArray, row: int, rows: int, head: int, factor: float, out: HostArray, room: int
) -> int:
    """Copy a head's rows side by side: in `x` they lie so far apart that they share cache sets.

    Returns 1 if they are *wild*: if one holds a NaN, or a number whose square is infinite.
    """
    _, heads, width = x.shape
    scale, wild = splat(factor, x), to_bits(splat(0, x))
    for i in range(rows):
        at = ((row + i) * heads + head) * width
        for j in range(0, width, lanes(x)):
            prefetch(x, at + look_ahead(x, rows) + j)
            part = load(x, at + j, width - j) * scale
            store(out, i * room + j, part)
            wild |= to_bits(part * part * 0)
    return int(any_lane(wild != 0))


@routine
def transpose(source: HostArray, rows: int, width: int, out: HostArray, room: int) -> None:
    """Each tile of rows becomes `width` rows of `TILE` lanes, and starts where it did."""
    for i in range(0, rows, lanes(out)):
        lane = i & (TILE - 1)
        for j in range(0, width, lanes(out)):
            at = (i - lane) * room + j * TILE + lane
            transpose_square(source, i * room + j, room, out, at, TILE)


@inline
def dots(
    block: Block, keys: HostArray, room: int, queries: HostArray, width: int, out: HostArray
) -> None:
    """A block of products of rows of keys with transposed queries."""
    sizes = block.keys, block.queries, width
    product((out, SCORE_ROW), (keys, room, 1), (queries, TILE), sizes, False)


@inline
def hide(problem: Problem, block: Block, scores: HostArray, filler: float) -> None:
    """Put `filler` where a query must not see a key."""
    sees_first = block.query + block.queries - 1 - problem.before <= block.key
    if sees_first and block.key + block.keys <= _end_of_sight(problem, block.query):
        return
    for j in range(block.keys):
        key = block.key + j
        ahead = min(problem.after, key % problem.chunk) if problem.chunk else problem.after
        first, last = key - block.query - ahead, key - block.query + problem.before
        if first > 0 or last < block.queries - 1:
            for i in range(0, block.queries, lanes(scores)):
                at, lane = j * SCORE_ROW + i, iota(scores)
                is_seen = (lane >= first - i) & (lane <= last - i)
                store(scores, at, where(is_seen, load(scores, at), filler))


@subroutine
def mark_seen(problem: Problem, block: Block, marks: HostArray) -> None:
    """1 where a query sees a key, and 0 elsewhere."""
    marks[: block.keys * SCORE_ROW] = 1
    hide(problem, block, marks, 0.0)


@traced
def _streams(seed: Any, head: Any, row: Any, like: Any) -> Any:
    words = coerce(0, VectorType(types.int32, lanes(like)))
    return stream_of(words + seed, head, iota(words) + row)


@traced
def _draws(streams: Any, key: Any) -> Any:
    return draw(streams, key)


@inline
def drop(problem: Problem, block: Block, first_row: int, head: int, weights: HostArray) -> None:
    """Apply dropout. `first_row` is the row that a query at position 0 has."""
    if problem.gain == 1:
        return
    for i in range(0, block.queries, lanes(weights)):
        streams = _streams(problem.seed, head, first_row + block.query + i, weights)
        for j in range(block.keys):
            is_kept, at = _draws(streams, block.key + j) >= problem.threshold, j * SCORE_ROW + i
            store(weights, at, load(weights, at) * where(is_kept, splat(problem.gain, weights), 0))
