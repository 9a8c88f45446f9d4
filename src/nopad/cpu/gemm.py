"""The matrix product: one register tile, over a right operand that `packing` has laid out.

Every result is one chain of multiply-adds in order of k, whatever the tile's shape or the blocking.
So a row's bits do not depend on the rows computed beside it.
"""

from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu import amx
from nopad.cpu.compiler import target
from nopad.cpu.compiler.tracing import (
    Buffer,
    Value,
    Variable,
    VectorType,
    coerce,
    loop,
    on_stack,
    traced,
    when,
)
from nopad.cpu.formats import format_of, trailer_of
from nopad.cpu.jit import inline, routine
from nopad.cpu.simd import lanes, load, prefetch, store, where
from nopad.tensors.arrays import HostArray

PANEL_VECTORS = 2
_SPANS = 1, 2, 4  # how many panels a tile may have
# A strip of panels stays in L2 while all rows pass over it. Fitting L1 instead was 5% slower.
_STRIP_BYTES = 64 << 10
_CACHED_BYTES = 256 << 10  # a larger operand may come from beyond L2, so is fetched a strip ahead


@traced
def _spans_for(b: Any) -> tuple[int, ...]:
    """How many panels a tile spans, by its height.

    Two FMA units with a latency of 4 need 8 sums in flight, and the sums must leave room for the
    operands: 24 registers of 32, or 12 of 16. With no fused multiply-add, products need room too.
    """
    if target.VECTOR_REGISTERS == 32:
        return 0, 4, 4, 2, 2, 2, 2
    return (0, 4, 2, 2, 1, 1, 1) if format_of(b).is_fused() else (0, 4, 2, 1, 1)


class Rows(NamedTuple):
    """A matrix whose rows lie anywhere: row r starts at flat position `at[r] + shift` of `data`."""

    data: HostArray  # a vector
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


class _Fetch(NamedTuple):
    """At its step k, a tile asks for the line that is `ahead + k * pace` past a panel's start."""

    ahead: int
    pace: int


def panel_width(dtype: Any) -> int:
    return PANEL_VECTORS * target.VECTOR_BYTES // np.dtype(dtype).itemsize


def padded(size: int, dtype: Any) -> int:
    """Round a number of columns up to whole panels."""
    width = panel_width(dtype)
    return -(-size // width) * width


@inline
def whole_panels(size: int, like: HostArray) -> int:
    """`padded`, in kernel code."""
    width = PANEL_VECTORS * lanes(like)
    return (size + width - 1) & -width


@inline
def row_stride(width: int, itemsize: int) -> int:
    """Round up to an odd number of cache lines, so that the rows of a tile share no cache set."""
    line = target.CACHE_LINE_BYTES // itemsize
    return (width + line - 1) & -line | line


def _from(array: Buffer, at: Any) -> Buffer:
    """`array[at:]`, as an opaque address: LLVM would take the sum apart, and spill the parts."""
    return Buffer.at_address(array.address + at * array.itemsize, array.dtype, [array.size - at])


def _tile(height: int, span: int, operands: Any, place: Any) -> None:
    """The tile of `height` rows by `span` panels, whose sums all stay in registers."""
    (c, start, a, a_step, b), (row, firsts, depth, first_k, count, fetch) = operands, place
    form, size, width = format_of(b), lanes(b), PANEL_VECTORS * lanes(b)
    *panels, upcoming = (firsts[p] for p in range(span + 1))
    columns = [first + part for first in panels for part in range(0, width, size)]
    given, out = (
        [_from(it.data, it.at[row + r] + it.shift) for r in range(height)] for it in (start, c)
    )
    left = [_from(a.data, a.at[row + r] + a.shift + first_k * a_step) for r in range(height)]
    right = [_from(b, first * depth + first_k * width) for first in panels]
    ahead = [_from(own, fetch.ahead) for own in right]
    # Operands are loaded at first use, and the fewer kind is the one held in registers.
    cells = sorted(
        product(range(height), range(len(columns))), key=lambda cell: cell[len(columns) > height]
    )

    def words_at(k: Value, stride: Any = a_step) -> tuple[Any, Any]:
        across, down, kind = k * stride, k * width, VectorType(b.dtype, size)
        return (
            cache(lambda r: coerce(left[r][across], kind)),
            cache(lambda v: load(right[v // PANEL_VECTORS], down + v % PANEL_VECTORS * size)),
        )

    def ends() -> Any:
        """For each sum, what the format needs in order to begin or finish it."""
        trailer = cache(lambda i: words_at(count + i))
        for r, v in cells:
            first = partial(load, given[r], columns[v])
            yield r, v, (first, lambda i, r=r: trailer(i)[0](r), lambda i, v=v: trailer(i)[1](v))

    def step(k: Value, stride: Any, fetches: bool) -> None:
        for own in ahead * fetches:
            for at in range(0, width, target.CACHE_LINE_BYTES // b.itemsize):
                prefetch(own, at + k * fetch.pace)
        factor, weight = words_at(k, stride)
        for r, v in cells:
            sums[r, v].value = form.accumulate(factor(r), weight(v), sums[r, v].value)

    sums = {(r, v): Variable(form.begin(*needs)) for r, v, needs in ends()}
    for own in out:
        prefetch(own, upcoming)
    # With AVX2, a core that is shared with another thread is short of issue slots, and unrolling
    # saves a sixth of them. Wider tiles have no need of it. The stride must be a constant, or the
    # addresses would not fit in registers.
    unrolled = 0
    if target.VECTOR_BITS == 256 and form.is_fused() and height * span >= 4 and height >= 3:
        unrolled = where((2 * fetch.pace <= width) & (a_step == 1), count & -4, 0)
        with loop(unrolled >> 2) as four:
            for i in range(4):
                step(4 * four + i, 1, fetches=i % 2 == 0)
    with loop(count - unrolled) as k:
        step(unrolled + k, a_step, fetches=height > 2)
    for r, v, needs in ends():
        store(out[r], columns[v], form.finish(sums[r, v].value, *needs))


@traced
def _run_tile(height: Any, span: Any, operands: Any, place: Any) -> None:
    for rows, widest in enumerate(_spans_for(operands[4])):
        for panels in _SPANS:
            if panels <= widest:
                with when((height == rows) & (span == panels)):
                    _tile(rows, panels, operands, place)


@inline
def leading(count: int) -> Columns:
    return Columns(0, count, 1, 0, False)


@routine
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
        a: `rows` by `depth`, with `a_step` elements between neighbours in a row. Only floats may
            have gaps there. Rows of bfloat16 must be evenly spaced.
        b: Flat panels, each `depth` rows of one panel's width. Both are words of one of the
            `formats`, which `depth` counts.
    """
    width = PANEL_VECTORS * lanes(b)
    per_block = (columns.last - columns.first) // width
    if rows == 0 or per_block == 0 or amx.tried(c, start, a, b, rows, depth, columns):
        return
    # Even heights: 8 rows are 4 + 4, since a tile of 2 would wait on its own sums.
    spans = _spans_for(b)
    tiles = (rows - 1) // (len(spans) - 1) + 1
    low, taller = divmod(rows, tiles)
    panels, panel_bytes = per_block * columns.blocks, depth * PANEL_VECTORS * target.VECTOR_BYTES
    layers, summed = 1, depth - trailer_of(b)
    if tiles > 1 and summed == depth:  # integer sums have no place to wait between layers
        layers = max(0, panel_bytes * spans[low] - 1) // _STRIP_BYTES + 1
    # Between them, the tiles of a strip fetch the next one, so that memory is never idle.
    pace = (width + tiles - 1) // tiles if panel_bytes * panels > _CACHED_BYTES else 0
    origin, step, gap = columns.first, width, columns.block - per_block * width
    if columns.descending:
        origin, step, gap = (columns.blocks - 1) * columns.block + columns.last - width, -step, -gap
    firsts = on_stack(_SPANS[2] + 1)  # the first column of each panel of a strip, and of the next
    for layer in range(layers):
        first_k = summed * layer // layers
        count = summed * (layer + 1) // layers - first_k
        share, widest = count * width // tiles if pace else 0, spans[low]
        column, left, left_in_block = origin, panels, per_block
        while left:
            while widest > left:
                widest >>= 1
            for panel in range(widest):
                firsts[panel], left_in_block = column, left_in_block - 1
                column += step if left_in_block else step + gap
                left_in_block = left_in_block or per_block
            firsts[widest], left = column, left - widest
            row, ahead = 0, (column - firsts[0]) * depth if pace else 0
            for tile in range(tiles):
                height = low + (tile < taller)
                panel, span = 0, min(spans[height], widest)
                while panel < widest:
                    place = row, firsts[panel:], depth, first_k, count, _Fetch(ahead, pace)
                    _run_tile(height, span, (c, start, a, a_step, b), place)
                    panel += span
                row, ahead = row + height, ahead + share
        start = c
