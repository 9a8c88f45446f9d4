"""Wide numbers for Triton: float64, or for cards that run that slowly, the sum of two float32.

The two are packed into an int64, so that loads, stores, `tl.where` and broadcasting serve both
kinds, and 0 is 0. Only the functions here may compute with them. In a pair, a sum keeps 47 bits and
the rest about 30, over float32's range. None depends on how a card approximates `exp` or `log`, nor
on whether it fuses a product into a sum. The sums are Knuth's and Dekker's (1971).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nopad.gpu.support import has_fast_float64


def kind_for(scores: Tensor) -> torch.dtype:
    """The dtype of tables of wide numbers that are computed from `scores`."""
    is_paired = scores.dtype == torch.float32 and not has_fast_float64(scores)
    return torch.int64 if is_paired else torch.float64


def as_float64(table: Tensor) -> Tensor:
    if table.dtype == torch.float64:
        return table
    return table[..., None].view(torch.float32).sum(-1, dtype=torch.float64)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _pair(large: tl.tensor, small: tl.tensor) -> tl.tensor:
    """The rounded sum, and what the rounding lost. Beside an infinity or a NaN, that is 0."""
    high = large + tl.where(tl.abs(large) < float("inf"), small, 0.0)
    low = tl.where(tl.abs(high) < float("inf"), small - (high - large), 0.0)
    return _bits(high) | (_bits(low) << 32)


@triton.jit
def widen(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A float as a wide number. Only float64 has room for a float64."""
    if x.dtype == KIND:
        result = x
    elif tl.int64 == KIND:
        result = _bits(x.to(tl.float32))
    else:
        result = x.to(tl.float64)
    return result


@triton.jit
def full(shape: tl.constexpr, value: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    return widen(tl.full(shape, value, tl.float32), KIND)


@triton.jit
def load(cells: tl.tensor, mask: tl.tensor, other: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Floats or wide numbers."""
    return tl.where(mask, widen(tl.load(cells, mask), KIND), full((), other, KIND))


@triton.jit
def rounded(a: tl.tensor) -> tl.tensor:
    """A float, to compare or to store as a result."""
    return _float(a) if a.dtype == tl.int64 else a


@triton.jit
def to_float64(a: tl.tensor) -> tl.tensor:
    return _float(a).to(tl.float64) + _float(a >> 32) if a.dtype == tl.int64 else a


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.int64:
        x, y = _float(a), _float(b)
        high = x + y
        part = high - x
        result = _pair(
            high, ((x - (high - part)) + (y - part)) + (_float(a >> 32) + _float(b >> 32))
        )
    else:
        result = a + b
    return result


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return add(a, b ^ -0x7FFFFFFF80000000) if a.dtype == tl.int64 else a - b  # both sign bits


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.int64:
        x, y = _float(a & -4096), _float(b & -4096)  # 12 bits each, so their product is exact
        x_rest, y_rest = (_float(a) - x) + _float(a >> 32), (_float(b) - y) + _float(b >> 32)
        result = _pair(x * y, x * y_rest + x_rest * _float(b))
    else:
        result = a * b
    return result


@triton.jit
def exp(a: tl.tensor) -> tl.tensor:
    """A pair gives 0 below -87, and grows no further above 87."""
    if a.dtype == tl.int64:
        given = _float(a)
        is_inside = tl.abs(given) <= 87
        x = tl.where(is_inside, given, 87.0)
        n = tl.floor(x * 1.4426950408889634 + 0.5)
        r = x - n * 0.693145751953125  # so much of log 2 leaves this exact
        coarse = tl.floor(r * 2048 + 0.5) * (1 / 2048)  # and so few bits, the series' first terms
        fine = (r - coarse) + (
            tl.where(is_inside, _float(a >> 32), 0.0) - n * 1.4286068203094173e-06
        )
        r = coarse + fine
        tail = 1 / 720 + r * (1 / 5040 + r * (1 / 40320 + r * (1 / 362880)))
        tail = r * r * r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * tail)))
        scale = _float((n.to(tl.int32) + 127) << 23)
        scale = tl.where(given >= -87, scale, tl.where(given == given, 0.0, given))
        small = tail + (fine + fine * (coarse + 0.5 * fine))
        result = _pair((1 + coarse + 0.5 * coarse * coarse) * scale, small * scale)
    else:
        result = tl.exp(a)
    return result


@triton.jit
def log(a: tl.tensor) -> tl.tensor:
    """For a pair, the range is that of `exp`."""
    if a.dtype == tl.int64:
        guess = tl.log(_float(a))
        result = _pair(guess, _float(subtract(a, exp(_bits(guess)))) / _float(a))  # a Newton step
    else:
        result = tl.log(a)
    return result


@triton.jit
def sum_along(a: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Of at most 512 numbers."""
    if a.dtype == tl.int64:
        # Rounded to a grid that follows from the largest, the leading parts add up exactly.
        x = _float(a)
        grid = tl.max(tl.abs(x), AXIS, keep_dims=True) * 2048
        coarse = tl.where(grid < float("inf"), (x + grid) - grid, x)
        fine = tl.sum((x - coarse) + _float(a >> 32), AXIS)
        result = add(_bits(tl.sum(coarse, AXIS)), _bits(tl.where(fine == fine, fine, 0.0)))
    else:
        result = tl.sum(a, AXIS)
    return result


@triton.jit
def max_along(a: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """It may miss a NaN."""
    if a.dtype == tl.int64:
        leads = _float(a) == tl.max(_float(a), AXIS, keep_dims=True)
        low = tl.max(tl.where(leads, _float(a >> 32), -float("inf")), AXIS)
        result = _bits(tl.max(_float(a), AXIS)) | (_bits(low) << 32)
    else:
        result = tl.max(a, AXIS)
    return result


@triton.jit
def is_at_least(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.int64:
        result = tl.where(
            _float(a) == _float(b), _float(a >> 32) >= _float(b >> 32), _float(a) > _float(b)
        )
    else:
        result = a >= b
    return result


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(is_at_least(a, b), a, b)


@triton.jit
def as_shift(top: tl.tensor) -> tl.tensor:
    """What to subtract from logarithms, of which `top` is the largest."""
    return tl.where(rounded(top) == -float("inf"), 0, top)


@triton.jit
def add_logs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`log(exp(a) + exp(b))`, with any NaN."""
    leads = is_at_least(a, b)
    top, other = tl.where(leads, a, b), tl.where(leads, b, a)
    return add(top, log(add(full((), 1.0, a.dtype), exp(subtract(other, as_shift(top))))))
