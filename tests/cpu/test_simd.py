"""The SIMD layer and the matrix tile. `test_widths.py` runs this again at every vector width."""

import numpy as np
import pytest

from nopad.cpu import simd, vecmath
from nopad.cpu.compiler import target
from nopad.cpu.gemm import Rows, leading, multiply, padded, panel_width
from nopad.cpu.jit import serial
from nopad.cpu.packing import pack, pack_transposed
from nopad.cpu.simd import flat, lanes, load, store

both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])

# name: (its row in the results, the exact function, the bound in ulp, whether subnormals may be 0)
FUNCTIONS = {
    "exp": (0, np.exp, 1.5, False),
    "log": (1, np.log, 1.5, False),
    "sigmoid": (2, lambda x: 1 / (1 + np.exp(-x)), 3, True),
    "tanh": (3, np.tanh, 3.5, False),
    "exp_nonpositive": (4, lambda x: np.exp(-abs(x)), 1.5, True),
}


@serial
def _apply(x, out):
    for at in range(0, len(x), lanes(x)):
        left = len(x) - at
        v = load(x, at, left)
        store(out[0], at, vecmath.exp(v), left)
        store(out[1], at, vecmath.log(v), left)
        store(out[2], at, vecmath.sigmoid(v), left)
        store(out[3], at, vecmath.tanh(v), left)
        store(out[4], at, vecmath.exp_nonpositive(-abs(v)), left)


@both_dtypes
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_bounds(name, dtype, rng):
    row, exact, bound, may_flush = FUNCTIONS[name]
    info = np.finfo(dtype)
    if np.finfo(np.longdouble).eps >= info.eps:
        pytest.skip("this platform has no wider float to compare with")
    any_bits = np.frombuffer(rng.bytes(100_000 * info.bits // 8), dtype)
    spreads = [rng.standard_normal(50_001) * scale for scale in (1e-4, 0.5, 5, 60, 500)]
    edges = [0, -0.0, 1, np.inf, -np.inf, np.nan, info.max, info.min, info.smallest_subnormal]
    with np.errstate(all="ignore"):
        x = np.concatenate([any_bits, *spreads, 1 + spreads[0], edges], dtype=dtype)
        out = np.empty((5, len(x)), dtype)
        _apply(x, out)
        got, expected = out[row], exact(x.astype(np.longdouble))
        rounded = expected.astype(dtype)
        special = ~np.isfinite(rounded) | np.isinf(x)
        np.testing.assert_array_equal(got[special], rounded[special])
        errors = abs(got - expected) / np.spacing(np.minimum(abs(rounded), info.max / 2))
    flushed = may_flush & (got == 0) & (abs(expected) < info.smallest_normal)
    assert errors[~special & ~flushed].max() <= bound


@serial
def _tails(x, count, out):
    store(out[0], 0, load(x, 0, count, -1))
    store(out[1], 0, load(x, 0), count)
    store(out[2], 0, simd.shift_in(load(x, 0) * 10, load(x, 0)))
    store(out[3], 0, simd.where(simd.lanes_below(count, x), simd.iota(x), 0.5))
    v = load(x, 0)
    return simd.sum_lanes(v), simd.max_lanes(v), simd.min_lanes(v), simd.first_lane(v > count)


@both_dtypes
def test_tails_and_reductions(dtype):
    size = target.VECTOR_BYTES // np.dtype(dtype).itemsize
    x = np.arange(1, size + 1, dtype=dtype)
    for count in range(-1, size + 2):
        out, kept = np.zeros((4, size), dtype), np.arange(size) < count
        first_above = max(count, 0) if count < size else 64
        assert _tails(x, count, out) == (x.sum(), size, 1, first_above)
        expected = np.where(kept, x, -1), x * kept, [10 * size, *x[:-1]], np.where(kept, x - 1, 0.5)
        np.testing.assert_array_equal(out, expected)


@serial
def _product(a, a_at, b, b_transposed, panels, c, c_at):
    depth, width = len(b), 2 * lanes(b)
    pack(flat(b), 0, b.shape[1], depth, b.shape[1], panels[0], depth)
    for column in range(0, c.shape[1], width):
        pack_transposed(b_transposed, column, b.shape[1] - column, panels[1][column * depth :])
    rows = Rows(flat(c), c_at, 0)
    multiply(
        rows, rows, Rows(flat(a), a_at, 0), 1, panels[0], len(a_at), depth, leading(c.shape[1])
    )


@both_dtypes
@pytest.mark.parametrize(("depth", "panels"), [(1, 1), (37, 7), (600, 5)])
def test_product_is_right_and_independent_of_the_tile(depth, panels, dtype, rng):
    columns = panels * panel_width(dtype) - 3
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in ((20, depth), (depth, columns)))

    def product(rows):
        c = np.ones((len(rows), padded(columns, dtype)), dtype)
        packed = np.full((2, c.shape[1] * depth), np.nan, dtype)
        _product(a, rows * depth, b, b.T.copy(), packed, c, np.arange(len(rows)) * c.shape[1])
        np.testing.assert_array_equal(packed[0], packed[1])
        return c[:, :columns]

    whole = product(np.arange(20))
    exact = 1 + a.astype(np.longdouble) @ b
    assert (abs(whole - exact) <= 8 * np.finfo(dtype).eps * (1 + abs(a) @ abs(b))).all()
    for count in range(15):
        rows = rng.permutation(20)[:count]
        np.testing.assert_array_equal(product(rows), whole[rows])
