"""Products of small blocks.

`gemm.multiply` works in packed panels of two vectors, and plans each call. A sentence's scores are
often one vector wide, and take less time than that plan.
"""

from typing import Any

from nopad.cpu.compiler import target
from nopad.cpu.compiler.tracing import Variable, loop, traced, when
from nopad.cpu.jit import inline, routine
from nopad.cpu.simd import fma, lanes, load, splat, store
from nopad.tensors.arrays import HostArray

# The sums take 24 registers of 32, or 12 of 16.
_HEIGHT, _VECTORS = 6, 4 if target.VECTOR_REGISTERS == 32 else 2


def _tile(height: int, vectors: int, operands: Any, row: Any, column: Any) -> None:
    (c, c_row), (a, a_row, a_step), (b, b_row), depth, adds = operands
    columns = [column + v * lanes(c) for v in range(vectors)]
    places = [[(row + r) * c_row + at for at in columns] for r in range(height)]
    sums = [[Variable(splat(0, c)) for _ in columns] for _ in places]
    cells = [(sums[r][v], places[r][v]) for r in range(height) for v in range(vectors)]
    with loop(depth) as k:
        right = [load(b, k * b_row + at) for at in columns]
        for r, line in enumerate(sums):
            left = splat(a[(row + r) * a_row + k * a_step], c)
            for total, vector in zip(line, right, strict=True):
                total.value = fma(left, vector, total.value)
    with when(adds):  # last, so that rounding grows with the number of blocks, not of terms
        for total, at in cells:
            total.value += load(c, at)
    for total, at in cells:
        store(c, at, total.value)


@traced
def _run_tile(height: Any, vectors: Any, operands: Any, row: Any, column: Any) -> None:
    for wide in range(1, _VECTORS + 1):
        with when(vectors == wide):
            for high in range(1, _HEIGHT + 1):
                with when(height == high):
                    _tile(high, wide, operands, row, column)


@routine
def product(
    c: tuple[HostArray, int],
    a: tuple[HostArray, int, int],
    b: tuple[HostArray, int],
    sizes: tuple[int, int, int],
    adds: bool,
) -> None:
    """Set `c` to `a @ b`, or add that to it.

    Args:
        c, b: A vector, and the distance between rows, which have room for whole vectors.
        a: The same, and then the distance between columns.
        sizes: The rows and columns of `c`, and the columns of `a`.
    """
    (rows, columns, depth), size = sizes, lanes(c[0])
    for column in range(0, columns, _VECTORS * size):
        row, vectors = 0, min(_VECTORS, (columns - column + size - 1) // size)
        while row < rows:
            left = rows - row  # 8 rows are 4 + 4, since a tile of 2 would wait on its own sums
            height = left if left <= _HEIGHT else min(_HEIGHT, (left + 1) >> 1)
            _run_tile(height, vectors, (c, a, b, depth, adds), row, column)
            row += height


@inline
def guarded_product(
    is_wild: int, marks: HostArray, c: tuple, a: tuple, b: tuple, sizes: tuple, adds: bool
) -> None:
    """`product`. A weight of 0 hides no NaN, so beside wild numbers only marked terms count."""
    if is_wild:
        _marked_product(marks, c, a, b, sizes, adds)
    else:
        product(c, a, b, sizes, adds)


@routine
def _marked_product(
    marks: HostArray, c: tuple, a: tuple, b: tuple, sizes: tuple, adds: bool
) -> None:
    """`marks` is laid out as `a` is. The order is `product`'s, so clean rows keep their bits."""
    (out, out_row), (left, left_row, left_step), (right, right_row) = c, a, b
    rows, columns, depth = sizes
    for row in range(rows):
        for column in range(0, columns, lanes(out)):
            total, out_at = splat(0, out), row * out_row + column
            for k in range(depth):
                at = row * left_row + k * left_step
                if marks[at] != 0:
                    total = fma(splat(left[at], out), load(right, k * right_row + column), total)
            store(out, out_at, total + load(out, out_at) if adds else total)
