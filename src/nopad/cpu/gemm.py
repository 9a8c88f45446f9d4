"""The matrix product: one register tile, over a right operand that `packing` has laid out.

Every result is one chain of multiply-adds in order of k, whatever the tile's shape or the blocking.
So a row's bits do not depend on the rows computed beside it.
"""

from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler import target
from nopad.cpu.compiler.tracing import Value, Variable, VectorType, coerce, loop, traced, when
from nopad.cpu.formats import format_of, trailer_of
from nopad.cpu.jit import inline, routine
from nopad.cpu.simd import lanes, load, minimum, prefetch, store, where
from nopad.tensors.arrays import HostArray

PANEL_VECTORS = 2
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


class _Order(NamedTuple):
    columns: Columns
    width: int
    per_block: int
    panels: int
    reciprocal: int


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
def _column_of(order: _Order, panel: int) -> int:
    """The first column of the panel that is visited `panel`-th."""
    columns = order.columns
    panel = minimum(panel, order.panels - 1)
    panel = where(columns.descending, order.panels - 1 - panel, panel)
    block = (panel * order.reciprocal) >> 32  # a division would outlast a shallow tile
    return block * columns.block + columns.first + (panel - block * order.per_block) * order.width


def _tile(height: int, span: int, operands: Any, place: Any) -> None:
    """The tile of `height` rows by `span` panels, whose sums all stay in registers."""
    (c, start, a, a_step, b, order), (row, panel, depth, first_k, count, fetch) = operands, place
    form, size, width = format_of(b), lanes(b), PANEL_VECTORS * lanes(b)
    *panels, upcoming = (_column_of(order, panel + p) for p in range(span + 1))
    columns = [first + part for first in panels for part in range(0, width, size)]
    b_at = [first * depth + part for first in panels for part in range(0, width, size)]
    c_at, start_at, a_at = (
        [rows.at[row + r] + rows.shift for r in range(height)] for rows in (c, start, a)
    )
    # Operands are loaded at first use, and the fewer kind is the one held in registers.
    cells = sorted(
        product(range(height), range(len(columns))), key=lambda cell: cell[len(columns) > height]
    )

    def words_at(k: Value, stride: Any = a_step) -> tuple[Any, Any]:
        across, down, kind = k * stride, k * width, VectorType(b.dtype, size)
        return (
            cache(lambda r: coerce(a.data[a_at[r] + across], kind)),
            cache(lambda v: load(b, b_at[v] + down)),
        )

    def ends() -> Any:
        """For each sum, what the format needs in order to begin or finish it."""
        trailer = cache(lambda i: words_at(depth - (form.trailer - i)))
        for r, v in cells:
            first = partial(lambda r, v: load(start.data, start_at[r] + columns[v]), r, v)
            yield r, v, (first, lambda i, r=r: trailer(i)[0](r), lambda i, v=v: trailer(i)[1](v))

    def step(k: Value, stride: Any, fetches: bool) -> None:
        for at in b_at[:: max(1, target.CACHE_LINE_BYTES // target.VECTOR_BYTES)] * fetches:
            prefetch(b, at + (fetch.ahead + k * fetch.pace))
        factor, weight = words_at(first_k + k, stride)
        for r, v in cells:
            sums[r, v].value = form.accumulate(factor(r), weight(v), sums[r, v].value)

    sums = {(r, v): Variable(form.begin(*given)) for r, v, given in ends()}
    for at in c_at:
        prefetch(c.data, at + upcoming)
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
    for r, v, given in ends():
        store(c.data, c_at[r] + columns[v], form.finish(sums[r, v].value, *given))


@traced
def _run_tile(height: Any, span: Any, operands: Any, place: Any) -> None:
    for rows, widest in enumerate(_spans_for(operands[4])):
        for panels in (1, 2, 4):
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
        a: `rows` by `depth`, with `a_step` elements between neighbours in a row.
        b: Flat panels, each `depth` rows of one panel's width. Both are words of one of the
            `formats`, which `depth` counts.
    """
    width = PANEL_VECTORS * lanes(b)
    per_block = (columns.last - columns.first) // width
    if rows == 0 or per_block == 0:
        return
    order = _Order(columns, width, per_block, per_block * columns.blocks, 2**32 // per_block + 1)
    # Even heights: 8 rows are 4 + 4, since a tile of 2 would wait on its own sums.
    spans = _spans_for(b)
    tiles = (rows - 1) // (len(spans) - 1) + 1
    low, taller = divmod(rows, tiles)
    panel_bytes = depth * PANEL_VECTORS * target.VECTOR_BYTES
    layers, summed = 1, depth - trailer_of(b)
    if tiles > 1 and summed == depth:  # integer sums have no place to wait between layers
        layers = max(0, panel_bytes * spans[low] - 1) // _STRIP_BYTES + 1
    # Between them, the tiles of a strip fetch the next one, so that memory is never idle.
    pace = (width + tiles - 1) // tiles if panel_bytes * order.panels > _CACHED_BYTES else 0
    for layer in range(layers):
        first_k = summed * layer // layers
        count = summed * (layer + 1) // layers - first_k
        strip, widest, share = 0, spans[low], count * width // tiles
        while strip < order.panels:
            while strip + widest > order.panels:
                widest //= 2
            end, row = strip + widest, 0
            ahead = (_column_of(order, end) - _column_of(order, strip)) * depth + first_k * width
            for tile in range(tiles):
                height = low + (tile < taller)
                fetch = _Fetch(ahead + tile * share, pace) if pace else _Fetch(0, 0)
                panel, span = strip, min(spans[height], widest)
                while panel < end:
                    place = row, panel, depth, first_k, count, fetch
                    _run_tile(height, span, (c, start, a, a_step, b, order), place)
                    panel += span
                row += height
            strip = end
        start = c
