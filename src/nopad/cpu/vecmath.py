"""exp, log, sigmoid, tanh and GELU, for vectors and scalars of float32 or float64.

The error bounds, in units in the last place, are tested. NaN gives NaN, and the infinities give
their limits. A lane's result does not depend on its neighbours.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nopad.cpu.compiler.tracing import Value, traced
from nopad.cpu.simd import (
    Vector,
    copysign,
    each_lane,
    fma,
    from_bits,
    maximum,
    minimum,
    to_bits,
    where,
)


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    ln2_high: float  # so short that multiplying it by an exponent is exact
    ln2_low: float
    exp_degree: int  # the first Taylor term left out is under a tenth of an ulp
    log_terms: int

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves that integer in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {
    32: _Format(23, 127, 0.693145751953125, 1.4286068203094173e-06, 7, 4),
    64: _Format(52, 1023, 0.6931471803691238, 1.9082149292705877e-10, 13, 10),
}


# A minimax fit of `1 / Phi(-x) ** (1 / 16)`, in the form of Abramowitz and Stegun's 7.1.28.
_NORMAL_TAIL = (
    1.04427378,
    0.0520760319,
    0.0220688224,
    0.00344720063,
    7.53790169e-06,
    7.15144319e-05,
    -5.3055665e-07,
    6.96533156e-07,
)


def _format(x: Value) -> _Format:
    return _FORMATS[x.dtype.bitwidth]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result  # type: ignore[return-value]


def _reduce(x: Value) -> tuple[Value, Value]:
    """Return `m` and `n + rounder`, where `exp(x) = (1 + m) * 2**n`."""
    form = _format(x)
    shifted = fma(x, math.log2(math.e), form.rounder)
    n = shifted - form.rounder
    r = fma(n, -form.ln2_low, fma(n, -form.ln2_high, x))
    # Even and odd terms apart: as many instructions as one chain, and half the wait.
    terms, square = [1 / math.factorial(k) for k in range(3, form.exp_degree + 1)], r * r
    tail = fma(_polynomial(square, terms[1::2]), r, _polynomial(square, terms[::2]))
    return fma(square, fma(tail, r, 0.5), r), shifted


def _power_of_two(shifted: Value) -> Value:
    form = _format(shifted)
    return from_bits((to_bits(shifted) + form.bias) << form.fraction_bits)


@traced
def exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """Return `m` in [0.7, 1.42] and a whole `n` with `exp(x) = m * 2**n`, free of overflow.

    `x` must be finite, and below 2e6 in size for float32 or 1e15 for float64.
    """
    m, shifted = _reduce(x)
    return m + 1, shifted - _format(x).rounder


@traced
def exp(x: Vector) -> Vector:
    """Within 1.5 ulp, through the subnormal range too."""
    form = _format(x)
    limit = (form.bias + form.fraction_bits + 2) * math.log(2)
    m, shifted = _reduce(minimum(limit, maximum(-limit, x)))
    # 2**n is applied in two halves, so that each is a normal number.
    n = shifted - form.rounder
    half = fma(n, 0.5, form.rounder)
    rest = shifted - (half - form.rounder)
    return (m + 1) * _power_of_two(half) * _power_of_two(rest)


@traced
def exp_nonpositive(x: Vector) -> Vector:
    """A faster `exp` for `x <= 0`, as in a softmax. It gives 0 for some subnormal results."""
    m, shifted = _reduce(maximum(-_format(x).bias * math.log(2), x))
    scale = _power_of_two(shifted)
    return fma(m, scale, scale)


@traced
def sigmoid(x: Vector) -> Vector:
    """Within 3 ulp. It gives 0 for some subnormal results."""
    decay = exp_nonpositive(-abs(x))
    return where(x < 0, decay, 1) / (decay + 1)


@traced
def tanh(x: Vector) -> Vector:
    """Within 3.5 ulp, near 0 too, because it goes through `exp(2x) - 1` without cancelling."""
    m, shifted = _reduce(2 * minimum(20, abs(x)))
    scale = _power_of_two(shifted)
    grown = fma(m, scale, scale - 1)
    return copysign(grown / (grown + 2), x)


@traced
def gelu(x: Vector) -> Vector:
    """`x * Phi(x)`, for vectors. In float32 it is within 5e-7, or 1 ulp if that is more."""
    size = minimum(40, abs(x))
    if x.dtype.bitwidth == 64:
        return maximum(0, x) - 0.5 * size * each_lane("erfc", size * math.sqrt(0.5))
    inverse = _polynomial(size, _NORMAL_TAIL)
    for _ in range(4):
        inverse *= inverse
    return maximum(0, x) - size / inverse


@traced
def log(x: Vector) -> Vector:
    """Within 1.5 ulp, for subnormal arguments too."""
    form = _format(x)
    boost = form.fraction_bits + 1
    is_tiny = x < 2.0 ** (1 - form.bias)
    bits = to_bits(where(is_tiny, x * 2.0**boost, x))
    # Split as 2**n * (1 + f) with 1 + f in [sqrt(1/2), sqrt(2)), so that f is small and exact.
    one = form.bias << form.fraction_bits
    biased = (bits + int((2 - math.sqrt(2)) * 2**form.fraction_bits)) >> form.fraction_bits
    f = from_bits(bits - (biased << form.fraction_bits) + one) - 1
    n = from_bits(biased + ((form.bias + form.fraction_bits) << form.fraction_bits))
    n = n - (2.0**form.fraction_bits + form.bias)
    n = where(is_tiny, n - boost, n)
    # log(1 + f) = 2 atanh(s), rearranged so that the exact f leads.
    s = f / (f + 2)
    series = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    small = fma(s, series - f, n * form.ln2_low)
    result = fma(n, form.ln2_high, f + small)
    special = where(x < 0, math.nan, where(x == 0, -math.inf, x))
    return where((x > 0) & (x < math.inf), result, special)
