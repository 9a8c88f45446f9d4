"""Probabilities of unlimited range: a float64 mantissa times 2 to a whole float64 exponent.

Log space costs an exp and a log per sum, and a scale shared by a frame's states underflows on long
sequences. Here a sum costs a dozen plain instructions and keeps all 53 bits. Zero has exponent
-inf. Any other mantissa is at least 1, so no product is subnormal; mantissas only grow, and
`renormalized` brings them back to [1, 2).
"""

import math
from typing import Any, NamedTuple, TypeAlias

from numba import types

from nopad.cpu.compiler.tracing import VectorType, coerce, traced
from nopad.cpu.simd import (
    Vector,
    fma,
    from_bits,
    lanes,
    load,
    load_as,
    maximum,
    shift_in,
    shuffle,
    splat,
    store,
    to_bits,
    where,
)
from nopad.cpu.vecmath import exp_parts

Wide: TypeAlias = tuple[Vector, Vector]
_BIAS, _FRACTION_BITS = 1023, 52


class Row(NamedTuple):
    """An array of wide numbers."""

    mantissas: Any
    exponents: Any


@traced
def power_of_two(n: Vector) -> Vector:
    """`2**n` for whole `n`. It is 0 on underflow, and for the NaN of -inf minus -inf."""
    biased = maximum(n, -_BIAS) + (2.0**_FRACTION_BITS + _BIAS)
    return from_bits(to_bits(biased) << _FRACTION_BITS)


@traced
def plus(a: Wide, b: Wide) -> Wide:
    top = maximum(a[1], b[1])
    return fma(a[0], power_of_two(a[1] - top), b[0] * power_of_two(b[1] - top)), top


@traced
def times(a: Wide, b: Wide) -> Wide:
    return a[0] * b[0], a[1] + b[1]


@traced
def either(mask: Vector, a: Wide, b: Wide) -> Wide:
    return where(mask, a[0], b[0]), where(mask, a[1], b[1])


@traced
def renormalized(a: Wide) -> Wide:
    bits = to_bits(a[0])
    mantissa = from_bits(bits & (2**_FRACTION_BITS - 1) | _BIAS << _FRACTION_BITS)
    biased = from_bits(bits >> _FRACTION_BITS | (_BIAS + _FRACTION_BITS) << _FRACTION_BITS)
    return mantissa, a[1] + (biased - (2.0**_FRACTION_BITS + _BIAS))


@traced
def from_log(x: Vector) -> Wide:
    """`exp(x)`, with a mantissa below 3."""
    mantissa, exponent = exp_parts(x)
    huge = abs(x) > 1e15  # the exponent alone then holds all the digits that x has
    return where(huge, 1, mantissa + mantissa), where(huge, x * math.log2(math.e), exponent - 1)


@traced
def shift_up(before: Wide, a: Wide) -> Wide:
    """Lane i is lane i - 1 of `a`, which follows `before`."""
    return shift_in(before[0], a[0]), shift_in(before[1], a[1])


@traced
def shift_down(a: Wide, after: Wide) -> Wide:
    """Lane i is lane i + 1 of `a`, which `after` follows."""
    order = range(1, a[0].lanes + 1)
    return shuffle(a[0], after[0], order), shuffle(a[1], after[1], order)


@traced
def read(row: Row, at: Any) -> Wide:
    return load_as(types.float64, row.mantissas, at), load(row.exponents, at)


@traced
def write(row: Row, at: Any, a: Wide) -> None:
    store(row.mantissas, at, a[0])
    store(row.exponents, at, a[1])


# A table interleaves mantissas and exponents, so that a lookup is one load.


@traced
def write_table(table: Any, at: Any, a: Wide) -> None:
    width = a[0].lanes
    store(table, 2 * at, shuffle(*a, [i + half for i in range(width) for half in (0, width)]))


@traced
def repeat_entry(table: Any, at: Any) -> Wide:
    return splat(table[2 * at], table), splat(table[2 * at + 1], table)


@traced
def look_up(table: Any, indices: Any, at: Any) -> Wide:
    """Lane i is entry `indices[at + i]`."""
    width, entry = lanes(table), coerce(0, VectorType(types.float64, 2))
    entries = [load_as(entry, table, 2 * indices[at + i]) for i in range(width)]
    # Joined in this order, no lane then crosses a 128-bit boundary.
    even, odd = _joined(entries[::2]), _joined(entries[1::2])
    order = [i + half for i in range(0, width, 2) for half in (0, width)]
    return shuffle(even, odd, order), shuffle(even, odd, [i + 1 for i in order])


def _joined(parts: list[Vector]) -> Vector:
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))
