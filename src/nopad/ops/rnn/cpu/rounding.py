"""The products of a step, and what keeps them right in int8.

One scale serves all of a row, so two things protect features that differ in size. Each is first
multiplied by the size of its weights, which measures it by its effect. Then the error that rounding
would add to a gate is foreseen, from that row alone, and a row with too much is multiplied in
floats. That covers what weights cannot tell: offsets, bursts and features that saturate a gate.
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.formats import INT8, encoded, feature_sizes
from nopad.cpu.gemm import Columns, Rows, multiply
from nopad.cpu.jit import inline, routine
from nopad.cpu.simd import from_bits, where
from nopad.tensors.arrays import HostArray

# The standard deviation of the error in the worst unit, beyond which a row takes floats. Trained
# layers have 0.01 to 0.03 from their states, and bear that better than less from raw features.
INPUT_TOLERANCE, STATE_TOLERANCE = 1 / 64, 1 / 16


class Guarded(NamedTuple):
    """A matrix in int8 and in floats. Each array has a row per direction."""

    words: HostArray
    floats: HostArray
    sizes: HostArray
    noise: HostArray  # the share of the tolerance that a row's squared norm and scale each take


class Left(NamedTuple):
    """The left operand of a product."""

    words: Rows
    length: int  # in words
    floats: Rows
    depth: int
    height: int
    rough: int  # how many rows take floats


def tolerance_for_input(inputs: int, hidden: int) -> float:
    """The narrower the input, the less int8 saves on it, and so the less it may cost."""
    return INPUT_TOLERANCE * min(1, inputs / hidden)


def rounded(matrix: HostArray, tolerance: float) -> tuple[HostArray, HostArray, HostArray]:
    """The words, sizes and noise of one direction."""
    sizes = feature_sizes(matrix)
    even = matrix / sizes
    words = INT8.encode_weights(even)
    steps, norms = words[:, -1].view(np.float32), np.linalg.norm(even.astype(float), axis=1)
    # Rounding to a step of 1 has a variance of 1/12.
    noise = np.square([float(steps.max()), norms.max()]) / (12 * tolerance**2)
    return words, sizes, noise


@traced
def words_of(matrix: Any) -> Any:
    return matrix.words if isinstance(matrix, Guarded) else matrix


@traced
def of_direction(matrix: Any, direction: Any) -> Any:
    if isinstance(matrix, Guarded):
        return Guarded(*(part[direction] for part in matrix))
    return matrix[direction]


@traced
def left_of(matrix: Any, rows: Any, height: Any, depth: Any, room: Any) -> Left:
    """The first `height` of some `Rows`, ready for `matrix`."""
    if isinstance(matrix, Guarded):
        rough = _round_rows(rows, height, matrix, room)
        return Left(room, INT8.words(depth), rows, depth, height, rough)
    words, length = encoded(rows, height, depth, room)
    return Left(words, length, rows, depth, height, 0)


@traced
def _round_row(values: Any, matrix: Any, out: Any) -> Any:
    """Whether the row is too rough. Its scale is then 0, which no other's is."""
    squares, last = INT8.encode_row(values, out, matrix.sizes), INT8.words(values.size) - 1
    scale = from_bits(out[last]).astype(matrix.noise.dtype)
    is_fine = matrix.noise[0] * squares + matrix.noise[1] * scale * scale <= 1  # NaN is not
    out[last] = where(is_fine, out[last], 0)
    return ~is_fine


@routine
def _round_rows(rows: Rows, height: int, matrix: Guarded, out: Rows) -> int:
    rough = 0
    for row in range(height):
        first = rows.at[row] + rows.shift
        values = rows.data[first : first + len(matrix.sizes)]
        rough += _round_row(values, matrix, out.data[out.at[row] + out.shift :])
    return rough


@traced
def product(c: Any, start: Any, left: Any, matrix: Any, columns: Any, spare: Any) -> None:
    """Set `c = start + left @ matrix`. `spare` has room for three index vectors."""
    if isinstance(matrix, Guarded):
        _guarded_product(c, start, left, matrix, columns, spare)
    else:
        multiply(c, start, left.words, 1, matrix, left.height, left.length, columns)


@inline
def _guarded_product(
    c: Rows, start: Rows, left: Left, matrix: Guarded, columns: Columns, spare: HostArray
) -> None:
    if left.rough:
        _mixed_product(c, start, left, matrix, columns, spare)
    else:
        multiply(c, start, left.words, 1, matrix.words, left.height, left.length, columns)


@routine
def _mixed_product(
    c: Rows, start: Rows, left: Left, matrix: Guarded, columns: Columns, spare: HostArray
) -> None:
    """Sort the rows by their kind, so that each kind fills its tiles."""
    words, floats, rough = left.words, left.floats, left.rough
    next_rough, next_fine = 0, rough
    for row in range(left.height):
        if words.data[words.at[row] + words.shift + left.length - 1]:
            place, next_fine = next_fine, next_fine + 1
            spare[2, place] = words.at[row]
        else:
            place, next_rough = next_rough, next_rough + 1
            spare[2, place] = floats.at[row]
        spare[0, place], spare[1, place] = c.at[row], start.at[row]
    out, first, a = _at(c, spare[0]), _at(start, spare[1]), _at(floats, spare[2])
    multiply(out, first, a, 1, matrix.floats, rough, left.depth, columns)
    out, first = _at(c, spare[0, rough:]), _at(start, spare[1, rough:])
    fine = _at(words, spare[2, rough:])
    multiply(out, first, fine, 1, matrix.words, left.height - rough, left.length, columns)


@inline
def _at(rows: Rows, at: HostArray) -> Rows:
    return Rows(rows.data, at, rows.shift)
