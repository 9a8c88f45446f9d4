"""The backward pass. Each gradient has a kernel in which it has one writer, so none is atomic."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nopad.ops.attention.gpu.tiles import (
    Call,
    dots,
    gains,
    load_slab,
    mix,
    next_attempt,
    read_tile,
    score,
    store_slab,
)


class Upstream(NamedTuple):
    d_out: Any  # `(values, heads, width)`
    norms: Any
    means: Any  # for each row and head, the weighted mean of the gradients of its weights
    is_used: Any  # and whether its result has any gradient. If not, its NaN must reach none


@triton.jit
def _slopes(
    call: Call,
    upstream: Upstream,
    rows: tl.tensor,
    queries: tl.tuple,
    keys: tl.tuple,
    origin: tl.tensor,
    TILE: tl.constexpr,
    SLAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights after dropout, the gradients of the scores, and which pairs count."""
    own, head = queries[0] + tl.arange(0, TILE)[:, None], queries[2]
    exists, at, norms = own < queries[1], own * call.q[1] + head, upstream.norms + 2 * head * rows
    scores, is_seen = score(call, queries, keys, TILE, SLAB)
    counts = is_seen & (tl.load(upstream.is_used + at, exists, 0) != 0)
    peak, factor = tl.load(norms + own, exists, 0.0), tl.load(norms + rows + own, exists, 0.0)
    weights = tl.exp(scores - peak) * factor
    kept, d_weights = weights, dots(call, upstream.d_out, queries, call.v, keys, TILE, SLAB)
    if call.threshold >= 0:
        gain = gains(call, queries, keys[0] - origin, TILE)
        kept, d_weights = weights * gain, d_weights * gain
    d_scores = weights * (d_weights - tl.load(upstream.means + at, exists, 0.0))
    return tl.where(counts, kept, 0.0), tl.where(counts, d_scores, 0.0), counts


@triton.jit(do_not_specialize=["rows"])
def differentiate_queries(
    d_q: tl.tensor,
    tiles: tl.tensor,
    call: Call,
    upstream: Upstream,
    rows: tl.int64,
    TILE: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """A program for each tile of queries, head and slab."""
    first, end, first_key, end_key, origin = read_tile(tiles, tl.program_id(0))
    head, column = tl.program_id(1), tl.program_id(2) * SLAB
    queries, k_head = (first, end, head), head // (call.q[1] // call.k[1])
    attempt = tl.zeros((), tl.int32)
    while attempt < 2:
        sums = tl.zeros((TILE, SLAB), call.factors.dtype.element_ty)
        for key in range(first_key, end_key, TILE):
            keys = (key, end_key, k_head)
            _kept, d_scores, counts = _slopes(
                call, upstream, rows, queries, keys, origin, TILE, SLAB
            )
            slab = load_slab(call.k, keys, column, TILE, SLAB)
            sums = mix(sums, d_scores, counts, slab, attempt > 0)
        store_slab((d_q, call.q[1], call.q[2]), queries, column, sums * tl.load(call.factors))
        attempt = next_attempt(attempt, sums)


@triton.jit(do_not_specialize=["rows"])
def differentiate_keys(
    d_k: tl.tensor,
    d_v: tl.tensor,
    tiles: tl.tensor,
    call: Call,
    upstream: Upstream,
    rows: tl.int64,
    TILE: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """A program for each tile of keys, key head and slab."""
    first, end, first_query, end_query, origin = read_tile(tiles, tl.program_id(0))
    k_head, column, group = tl.program_id(1), tl.program_id(2) * SLAB, call.q[1] // call.k[1]
    keys, attempt = (first, end, k_head), tl.zeros((), tl.int32)
    while attempt < 2:
        d_keys = tl.zeros((TILE, SLAB), call.factors.dtype.element_ty)
        d_values = tl.zeros((TILE, SLAB), call.factors.dtype.element_ty)
        for member in range(group):
            for query in range(first_query, end_query, TILE):
                queries = (query, end_query, k_head * group + member)
                kept, d_scores, counts = _slopes(
                    call, upstream, rows, queries, keys, origin, TILE, SLAB
                )
                slab = load_slab(upstream.d_out, queries, column, TILE, SLAB)
                d_values = mix(d_values, tl.trans(kept), tl.trans(counts), slab, attempt > 0)
                slab = load_slab(call.q, queries, column, TILE, SLAB)
                d_keys = mix(d_keys, tl.trans(d_scores), tl.trans(counts), slab, attempt > 0)
        store_slab((d_k, call.k[1], call.k[2]), keys, column, d_keys * tl.load(call.factors))
        store_slab((d_v, call.v[1], call.v[2]), keys, column, d_values)
        attempt = next_attempt(attempt, d_keys + d_values)


@triton.jit(do_not_specialize=["rows", "count", "nearest"])
def differentiate_distances(
    sums: tl.tensor,
    tiles: tl.tensor,
    call: Call,
    upstream: Upstream,
    rows: tl.int64,
    count: tl.int64,
    nearest: tl.int64,
    TILE: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """Add up the gradients of the scores by distance: a program for each band, head and group.

    In band b, the first key is `nearest + b * TILE` ahead of the first query, so all its tiles have
    the same distances. `sums` is `(groups, heads, TILE, distances)`, from `nearest - TILE + 1` on.
    """
    band, head, group = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    total, k_head = tl.zeros((TILE, TILE), sums.dtype.element_ty), head // (call.q[1] // call.k[1])
    number = group.to(tl.int64)
    while number < count:
        first, end, first_key, end_key, origin = read_tile(tiles, number)
        key = tl.load(call.sight + 3 * first) + nearest + band * TILE
        if (key < end_key) & (key + TILE > first_key):
            queries, keys = (first, end, head), (key, end_key, k_head)
            total += _slopes(call, upstream, rows, queries, keys, origin, TILE, SLAB)[1]
        number += tl.num_programs(2)
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    line = (group.to(tl.int64) * call.q[1] + head) * TILE + i
    tl.store(sums + (line * (tl.num_programs(0) + 1) + band) * TILE + (TILE - 1 + j - i), total)
