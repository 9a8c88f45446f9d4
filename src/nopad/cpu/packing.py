"""Copies into the panel layout that `gemm` reads: `depth` rows, each one panel wide."""

from typing import Any

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.gemm import PANEL_VECTORS
from nopad.cpu.jit import inline, routine
from nopad.cpu.simd import lanes, load, shuffle, splat, store
from nopad.tensors.arrays import HostArray


@inline
def copy(source: HostArray, at: int, out: HostArray, out_at: int, count: int) -> None:
    for j in range(0, count, lanes(out)):
        store(out, out_at + j, load(source, at + j, count - j), count - j)


@inline
def copy_padded(
    source: HostArray, at: int, count: int, out: HostArray, out_at: int, width: int
) -> None:
    """Copy `count` elements, then zeros up to `width`, which is a whole number of vectors."""
    for j in range(0, width, lanes(out)):
        store(out, out_at + j, load(source, at + j, count - j))


@inline
def clear(out: HostArray, at: int, width: int) -> None:
    for j in range(0, width, lanes(out)):
        store(out, at + j, splat(0, out))


@routine
def pack(
    source: HostArray, at: int, stride: int, rows: int, columns: int, out: HostArray, depth: int
) -> None:
    """Fill the first `rows` rows of panels that are `depth` deep; columns are padded with zeros.

    Row k of the matrix starts at `at + k * stride` of the vector `source`.
    """
    width = PANEL_VECTORS * lanes(out)
    # A few rows at a time: panels lie a multiple of 4 KB apart, so their lines share a cache set.
    for first in range(0, rows, 8):
        for column in range(0, columns, width):
            for k in range(first, min(first + 8, rows)):
                start, out_at = at + k * stride + column, column * depth + k * width
                copy_padded(source, start, columns - column, out, out_at, width)


@traced
def transpose_square(
    source: Any, at: Any, stride: Any, out: Any, out_at: Any, out_stride: Any
) -> None:
    """Transpose `lanes` by `lanes` elements, by swapping ever smaller blocks."""
    size = lanes(out)
    rows = [load(source, at + stride * r) for r in range(size)]
    gap = size // 2
    while gap:
        low = [i + size - gap if i & gap else i for i in range(size)]
        high = [i + size if i & gap else i + gap for i in range(size)]
        for r in (r for r in range(size) if not r & gap):
            pair = rows[r], rows[r + gap]
            rows[r], rows[r + gap] = shuffle(*pair, low), shuffle(*pair, high)
        gap //= 2
    for k, row in enumerate(rows):
        store(out, out_at + out_stride * k, row)


@routine
def pack_transposed(source: HostArray, first: int, count: int, out: HostArray) -> None:
    """Make one panel, whose columns are up to a panel's width of the rows of `source`."""
    size, depth = lanes(out), source.shape[1]
    width = PANEL_VECTORS * size
    for column in range(0, width, size):
        squares = depth // size if column + size <= count else 0
        for k in range(0, squares * size, size):
            at = (first + column) * depth + k
            transpose_square(source, at, depth, out, k * width + column, width)
        for k in range(squares * size, depth):
            for n in range(column, column + size):
                out[k * width + n] = source[first + n, k] if n < count else 0
