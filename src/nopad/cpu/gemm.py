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
from nopad.cpu.jit import subroutine
from nopad.cpu.simd import fma, lanes, load, prefetch, store
from nopad.cpu.tracing import Variable, loop, traced, when
from nopad.tensors.arrays import HostArray

PANEL_VECTORS = 2
TILE_ROWS = 6
DEPTH_BLOCK = 256  # a panel of this depth stays in L1 while all rows pass over it
_LINE_BYTES = 64

# How many panels a tile spans, by its height. Two FMA units with a latency of 4 need 8 sums in
# flight, and the sums must leave room for the operands: 12 registers of 16, or 24 of 32.
_SPANS = (0, 4, 4, 2, 2, 2, 2) if target.VECTOR_REGISTERS == 32 else (0, 4, 2, 2, 1, 1, 1)


class Rows(NamedTuple):
    """A matrix whose rows lie anywhere: row r starts at flat position `at[r] + shift` of `data`."""

    data: HostArray
    at: HostArray
    shift: int


def panel_width(dtype: Any) -> int:
    return PANEL_VECTORS * target.VECTOR_BYTES // np.dtype(dtype).itemsize


def padded(size: int, dtype: Any) -> int:
    """Round a number of columns up to whole panels."""
    width = panel_width(dtype)
    return -(-size // width) * width


def _tile(height: int, span: int) -> Callable[..., None]:
    """Make the tile of `height` rows by `span` panels, whose sums all stay in registers."""

    def tile(c: Rows, start: Rows, a: Rows, a_step: Any, b: Any, place: Any) -> None:
        row, column, b_at, b_panel, b_ahead, depth = place
        width = lanes(b)
        vectors = range(span * PANEL_VECTORS)
        sums = [
            [Variable(load(start.data, first + v * width)) for v in vectors]
            for first in (start.at[row + r] + start.shift + column for r in range(height))
        ]
        a_at = [a.at[row + r] + a.shift for r in range(height)]
        with loop(depth) as k:
            weight_at = [
                b_at + b_panel * panel + (k * PANEL_VECTORS + part) * width
                for panel, part in product(range(span), range(PANEL_VECTORS))
            ]
            if height > 1:
                for at in weight_at[:: max(1, _LINE_BYTES // target.VECTOR_BYTES)]:
                    prefetch(b, at + b_ahead)
            # Operands are loaded at first use, and the fewer kind is the one held in registers.
            factor = cache(lambda r: a.data[a_at[r] + k * a_step])
            weight = cache(lambda v: load(b, weight_at[v]))
            pairs = product(range(height), vectors)
            for r, v in sorted(pairs, key=lambda pair: pair[len(vectors) > height]):
                sums[r][v].value = fma(factor(r), weight(v), sums[r][v].value)
        for r in range(height):
            first = c.at[row + r] + c.shift + column
            for v in vectors:
                store(c.data, first + v * width, sums[r][v].value)

    return tile


_TILES = {
    (height, span): _tile(height, span)
    for height in range(1, TILE_ROWS + 1)
    for span in sorted({1, _SPANS[height]})
}


@traced
def _run_tile(height: Any, span: Any, *operands: Any) -> None:
    for (rows, panels), tile in _TILES.items():
        with when((height == rows) & (span == panels)):
            tile(*operands)


@subroutine
def multiply(
    c: Rows, start: Rows, a: Rows, a_step: int, b: HostArray, rows: int, depth: int, columns: int
) -> None:
    """Set `c = start + a @ b`.

    Args:
        c, start: `rows` by `columns`. They may be the same, and all rows of `start` may be one.
        a: `rows` by `depth`, with `a_step` elements between neighbours in a row.
        b: Flat panels, each `depth` rows of one panel's width.
        columns: A whole number of panels, so that no tile has an edge to handle.
    """
    width = PANEL_VECTORS * lanes(b)
    panels, b_panel = columns // width, depth * width
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    if tiles == 0:
        return
    # Even heights: 8 rows are 4 + 4, since a tile of 2 would wait on its own sums.
    low, taller = rows // tiles, rows % tiles
    widest = _SPANS[low]
    blocks = 1 if tiles == 1 else max(1, (depth + DEPTH_BLOCK - 1) // DEPTH_BLOCK)
    for block in range(blocks):
        first = depth * block // blocks
        count = depth * (block + 1) // blocks - first
        a_block = Rows(a.data, a.at, a.shift + first * a_step)
        for strip in range(0, panels, widest):
            end, row = min(strip + widest, panels), 0
            for tile in range(tiles):
                height = low + (tile < taller)
                span = _SPANS[height] if end - strip == widest else 1
                for panel in range(strip, end, span):
                    b_at = panel * b_panel + first * width
                    place = (row, panel * width, b_at, b_panel, widest * b_panel, count)
                    _run_tile(height, span, c, start, a_block, a_step, b, place)
                row += height
        start = c
