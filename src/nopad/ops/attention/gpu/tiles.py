"""Triton's helpers for a tile of scores, which has a row per query and a column per key.

A *place* is some rows of one head: `(first, end, head)`. A tile takes TILE rows from its first on,
and SLAB columns of them at a time, so heads may have any width.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Call(NamedTuple):
    """What every kernel reads. Each of `q`, `k` and `v` is `(values, heads, width)`."""

    q: Any
    k: Any
    v: Any
    sight: Any  # a `Sight` with a row per query
    factors: Any  # the scale and dropout's gain, in the working dtype
    bias: Any
    reach: int  # of the bias, or -1 without one
    seed: Any
    threshold: int  # of dropout, or -1 without it


@triton.jit
def read_tile(tiles: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its first row and end, those of the rows that it meets, and its sequence's first key."""
    at = tiles + 5 * number.to(tl.int64)
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def cells_of(
    x: tl.tuple, place: tl.tuple, column: tl.tensor, TILE: tl.constexpr, SLAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a slab, and which of them exist."""
    rows, columns = place[0] + tl.arange(0, TILE)[:, None], column + tl.arange(0, SLAB)[None, :]
    exists = (rows >= 0) & (rows < place[1]) & (columns < x[2])
    return x[0] + (rows * x[1] + place[2]) * x[2] + columns, exists


@triton.jit
def load_slab(
    x: tl.tuple, place: tl.tuple, column: tl.tensor, TILE: tl.constexpr, SLAB: tl.constexpr
) -> tl.tensor:
    cells, exists = cells_of(x, place, column, TILE, SLAB)
    return tl.load(cells, exists, 0.0)


@triton.jit
def store_slab(x: tl.tuple, place: tl.tuple, column: tl.tensor, slab: tl.tensor) -> None:
    cells, exists = cells_of(x, place, column, slab.shape[0], slab.shape[1])
    tl.store(cells, slab.to(x[0].dtype.element_ty), exists)


@triton.jit
def _add_product(total: tl.tensor, a: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """TF32 holds both half precisions exactly, and unlike them has room for any gradient."""
    precision: tl.constexpr = "tf32" if rows.dtype.primitive_bitwidth == 16 else "ieee"
    kind: tl.constexpr = total.dtype
    return tl.dot(a.to(kind), rows.to(kind), total, input_precision=precision, out_dtype=kind)


@triton.jit
def mix(
    total: tl.tensor, weights: tl.tensor, counts: tl.tensor, rows: tl.tensor, careful: tl.tensor
) -> tl.tensor:
    """Add `weights @ rows`. A weight of 0 hides no NaN, so with care only what `counts` does."""
    if careful:
        wide = rows.to(total.dtype)
        rises, falls = ~(wide < float("inf")), ~(wide > -float("inf"))
        codes = (tl.where(rises, 1.0, 0.0) + tl.where(falls, 128.0, 0.0)).to(tl.float16)
        met = tl.dot(tl.where(counts, 1.0, 0.0).to(tl.float16), codes).to(tl.int32)
        total += tl.where(met % 128 > 0, float("inf"), 0.0) - tl.where(
            met >= 128, float("inf"), 0.0
        )
        rows = tl.where(rises | falls, 0.0, wide).to(rows.dtype)
    return _add_product(total, weights, rows)


@triton.jit
def next_attempt(attempt: tl.tensor, results: tl.tensor) -> tl.tensor:
    """Attempt 0 is the last, unless a result is not finite. Then attempt 1 is careful."""
    return attempt + tl.min(tl.where(tl.abs(results) < float("inf"), 2, 1))


@triton.jit
def dots(
    call: Call,
    a: tl.tuple,
    queries: tl.tuple,
    b: tl.tuple,
    keys: tl.tuple,
    TILE: tl.constexpr,
    SLAB: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((TILE, TILE), call.factors.dtype.element_ty)
    for column in range(0, a[2], SLAB):
        right = tl.trans(load_slab(b, keys, column, TILE, SLAB))
        total = _add_product(total, load_slab(a, queries, column, TILE, SLAB), right)
    return total


@triton.jit
def score(
    call: Call, queries: tl.tuple, keys: tl.tuple, TILE: tl.constexpr, SLAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, with -inf where a query does not see a key, and where it does."""
    rows, key = queries[0] + tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    sight, exists = call.sight + 3 * rows, rows < queries[1]
    first = (tl.load(sight + 1, exists, 0) - keys[0]).to(tl.int32)
    end = (tl.load(sight + 2, exists, 0) - keys[0]).to(tl.int32)
    is_seen = (key >= first) & (key < end)
    scores = dots(call, call.q, queries, call.k, keys, TILE, SLAB) * tl.load(call.factors)
    if call.reach >= 0:
        ahead = key - (tl.load(sight, exists, 0) - keys[0]).to(tl.int32)
        middle = call.bias + queries[2].to(tl.int64) * (2 * call.reach + 1) + call.reach
        scores += tl.load(middle + tl.minimum(tl.maximum(ahead, -call.reach), call.reach))
    return tl.where(is_seen, scores, -float("inf")), is_seen


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def gains(call: Call, queries: tl.tuple, position: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """What dropout multiplies the weights by. The draws are those of `attention.dropout`."""
    lanes = tl.arange(0, TILE)
    start = _scramble(tl.load(call.seed).to(tl.uint32) + queries[2].to(tl.uint32) * 0x61C88647)
    streams = _scramble((queries[0] + lanes).to(tl.uint32) + start)
    levels = _scramble(streams[:, None] + (position + lanes).to(tl.uint32)[None, :] * 0x61C88647)
    return tl.where((levels >> 8).to(tl.int32) >= call.threshold, tl.load(call.factors + 1), 0.0)
