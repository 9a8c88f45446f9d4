"""The matrix product: one register tile, over a right operand that `packing` has laid out.

Every result is one chain of multiply-adds in order of k, whatever the tile's shape or the blocking.
So a row's bits do not depend on the rows computed beside it.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu import target
from nopad.cpu.bfloat16 import add_pair_products
from nopad.cpu.jit import inline, subroutine
from nopad.cpu.simd import fma, lanes, load, minimum, prefetch, store, where
from nopad.cpu.tracing import Variable, loop, traced, when
from nopad.tensors.arrays import HostArray

PANEL_VECTORS = 2
# A strip of panels stays in L2 while all rows pass over it. Fitting L1 instead was 5% slower.
_STRIP_BYTES = 64 << 10
_CACHED_BYTES = 8 << 20  # a larger operand may come from memory, so is fetched a strip ahead
_LINE_BYTES = 64

# How many panels a tile spans, by its height. Two FMA units with a latency of 4 need 8 sums in
# flight, and the sums must leave room for the operands: 12 registers of 16, or 24 of 32.
_SPANS: tuple[int, ...] = (
    (0, 4, 4, 2, 2, 2, 2) if target.VECTOR_REGISTERS == 32 else (0, 4, 2, 2, 1, 1, 1)
)
# SSE has no fused multiply-add, so its products need registers too, and more so if unrolled.
_IS_SSE = target.VECTOR_REGISTERS == 16 and target.VECTOR_BITS == 128
if _IS_SSE:
    _SPANS = (0, 4, 2, 1, 1, 1)
TILE_ROWS = len(_SPANS) - 1


class Rows(NamedTuple):
    """A matrix whose rows lie anywhere: row r starts at flat position `at[r] + shift` of `data`."""

    data: Any
    at: HostArray
    shift: int


class Columns(NamedTuple):
    """Columns `first` to `last` of each of `blocks` blocks, which start `block` columns apart.

    All are whole panels, so that no tile has an edge to handle.
    """

    first: int
    last: int
    blocks: int
    block: int
    descending: bool  # alternating this begins each product with what the last left in cache


class _Order(NamedTuple):
    columns: Columns
    width: int
    per_block: int
    panels: int
    reciprocal: int


def panel_width(dtype: Any) -> int:
    return PANEL_VECTORS * target.VECTOR_BYTES // np.dtype(dtype).itemsize


def padded(size: int, dtype: Any) -> int:
    """Round a number of columns up to whole panels."""
    width = panel_width(dtype)
    return -(-size // width) * width


@traced
def _column_of(order: _Order, panel: Any) -> Any:
    """The first column of the panel that is visited `panel`-th."""
    columns = order.columns
    panel = minimum(panel, order.panels - 1)
    panel = where(columns.descending, order.panels - 1 - panel, panel)
    block = (panel * order.reciprocal) >> 32  # a division would outlast a shallow tile
    return block * columns.block + columns.first + (panel - block * order.per_block) * order.width


def _tile(height: int, span: int) -> Callable[..., None]:
    """Make the tile of `height` rows by `span` panels, whose sums all stay in registers."""

    def tile(c: Rows, start: Rows, a: Rows, a_step: Any, b: Any, order: _Order, place: Any) -> None:
        row, panel, depth, first_k, count, ahead = place
        size, accumulate = lanes(b), fma if b.dtype == c.data.dtype else add_pair_products
        panels = [_column_of(order, panel + p) for p in range(span)]
        vectors = list(product(panels, range(0, PANEL_VECTORS * size, size)))
        sums = [
            [Variable(load(start.data, first + column + part)) for column, part in vectors]
            for first in (start.at[row + r] + start.shift for r in range(height))
        ]
        a_at = [a.at[row + r] + a.shift + first_k * a_step for r in range(height)]
        for r in range(height):
            prefetch(c.data, c.at[row + r] + c.shift + _column_of(order, panel + span))

        def step(k: Any, fetches: bool) -> None:
            below = (first_k + k) * (PANEL_VECTORS * size)
            b_at = [column * depth + below + part for column, part in vectors]
            if fetches:
                for at in b_at[:: max(1, _LINE_BYTES // target.VECTOR_BYTES)]:
                    prefetch(b, at + ahead)
            # Operands are loaded at first use, and the fewer kind is the one held in registers.
            factor = cache(lambda r: a.data[a_at[r] + k * a_step])
            weight = cache(lambda v: load(b, b_at[v]))
            pairs = product(range(height), range(len(vectors)))
            for r, v in sorted(pairs, key=lambda pair: pair[len(vectors) > height]):
                sums[r][v].value = accumulate(factor(r), weight(v), sums[r][v].value)

        # A core that is shared with another thread is short of issue slots: this loop saves a
        # sixth of them, with its unrolling and by leaving prefetching to the hardware.
        unrolled = 0
        if height >= 3 and span == _SPANS[height] and not _IS_SSE:
            unrolled = where(ahead == 0, count & -4, 0)
            with loop(unrolled >> 2) as four:
                for i in range(4):
                    step(4 * four + i, fetches=False)
        with loop(count - unrolled) as k:
            step(k + unrolled, fetches=height > 1)
        for r in range(height):
            first = c.at[row + r] + c.shift
            for total, (column, part) in zip(sums[r], vectors, strict=True):
                store(c.data, first + column + part, total.value)

    return tile


_TILES = {
    (height, span): _tile(height, span)
    for height in range(1, TILE_ROWS + 1)
    for span in (1, 2, 4)
    if span <= _SPANS[height]
}


@traced
def _run_tile(height: Any, span: Any, *operands: Any) -> None:
    for (rows, panels), tile in _TILES.items():
        with when((height == rows) & (span == panels)):
            tile(*operands)


@inline
def leading(count: int) -> Columns:
    return Columns(0, count, 1, 0, False)


@subroutine
def multiply(
    c: Rows,
    start: Rows,
    a: Rows,
    a_step: int,
    b: HostArray,
    rows: int,
    depth: int,
    columns: Columns,
) -> None:
    """Set `c = start + a @ b`, in the given columns.

    Args:
        c, start: They may be the same, and all rows of `start` may be one.
        a: `rows` by `depth`, with `a_step` elements between neighbours in a row.
        b: Flat panels, each `depth` rows of one panel's width. Both may be pairs of `bfloat16`.
    """
    width = PANEL_VECTORS * lanes(b)
    per_block = (columns.last - columns.first) // width
    if rows == 0 or per_block == 0:
        return
    order = _Order(columns, width, per_block, per_block * columns.blocks, 2**32 // per_block + 1)
    # Even heights: 8 rows are 4 + 4, since a tile of 2 would wait on its own sums.
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    low, taller = divmod(rows, tiles)
    panel_bytes = depth * PANEL_VECTORS * target.VECTOR_BYTES
    layers = 1 if tiles == 1 else max(0, panel_bytes * _SPANS[low] - 1) // _STRIP_BYTES + 1
    for layer in range(layers):
        first_k = depth * layer // layers
        count = depth * (layer + 1) // layers - first_k
        strip, widest = 0, _SPANS[low]
        while strip < order.panels:
            while strip + widest > order.panels:
                widest //= 2
            end, row = strip + widest, 0
            ahead = 0
            if panel_bytes * order.panels > _CACHED_BYTES:
                ahead = (_column_of(order, end) - _column_of(order, strip)) * depth
            for tile in range(tiles):
                height = low + (tile < taller)
                panel, span = strip, min(_SPANS[height], widest)
                while panel < end:
                    place = row, panel, depth, first_k, count, ahead
                    _run_tile(height, span, c, start, a, a_step, b, order, place)
                    panel += span
                row += height
            strip = end
        start = c
