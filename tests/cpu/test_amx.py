"""The product in int8 and bfloat16 at the edges of AMX's registers. Other processors run it too."""

import sys

import numpy as np
import pytest

from nopad.cpu.compiler import target
from nopad.cpu.formats import BFLOAT16, INT8
from nopad.cpu.gemm import Columns, Rows, multiply, panel_width
from nopad.cpu.jit import serial

WIDTH = panel_width(np.float32)


@serial
def _add_product(c, a, b, rows, depth, columns):
    multiply(c, c, a, 1, b, rows, depth, columns)


def _operands(form, rows, depth, units, rng):
    """Small whole numbers, so that every order of summing is exact, and their words."""
    x, weight = rng.integers(0, 9, (rows, depth)), rng.integers(-8, 9, (units, depth))
    if form is BFLOAT16:
        return x @ weight.T, *(form.encode_weights(it.astype(np.float32)) for it in (x, weight))
    a, b = (np.zeros((len(it), form.words(depth)), np.uint32) for it in (x, weight))
    a.view(np.int8)[:, :depth], b.view(np.int8)[:, :depth] = x + 3, weight
    a[:, -2], b.view(np.int32)[:, -2] = 3, -weight.sum(1)
    a.view(np.float32)[:, -1], b.view(np.float32)[:, -1] = 4, 0.25
    return x @ weight.T, a, b


def _panels(words):
    return words.reshape(-1, WIDTH, words.shape[1]).swapaxes(1, 2).flatten()


def _rows(matrix, order):
    return Rows(matrix.reshape(-1), order * matrix.shape[1], 0)


@pytest.mark.parametrize("form", [INT8, BFLOAT16], ids=["int8", "bfloat16"])
@pytest.mark.parametrize("depth", [1, 32, 64, 65, 200])
def test_each_row_and_column_is_added_once(form, depth, rng):
    for rows in (1, 2, 7, 16, 17, 31, 32, 33, 47, 49, 97, 257):
        expected, a, b = _operands(form, rows, depth, 6 * WIDTH, rng)
        c, order = np.ones(expected.shape, np.float32), np.arange(rows)
        columns = Columns(WIDTH, 3 * WIDTH, 2, 3 * WIDTH, rows % 2 == 1)
        _add_product(_rows(c, order), _rows(a, order), _panels(b), rows, a.shape[1], columns)
        expected.reshape(rows, 2, 3, WIDTH)[:, :, 0] = 0
        np.testing.assert_array_equal(c, expected + 1)


def test_rows_of_int8_may_lie_anywhere(rng):
    expected, a, b = _operands(INT8, 40, 70, WIDTH, rng)
    c, order = np.zeros(expected.shape, np.float32), rng.permutation(40)
    columns = Columns(0, WIDTH, 1, 0, False)
    _add_product(_rows(c, order), _rows(a, order), _panels(b), 40, a.shape[1], columns)
    np.testing.assert_array_equal(c, expected)


def test_nothing_beyond_the_depth_is_multiplied(rng):
    expected, a, b = _operands(BFLOAT16, 20, 38, 2 * WIDTH, rng)
    a[1::2] = b[WIDTH:] = 0x7FC07FC0  # NaN, just after each row and the panel
    c, order = np.zeros(expected.shape, np.float32), np.arange(0, 20, 2)
    columns = Columns(0, WIDTH, 1, 0, False)
    _add_product(_rows(c, order), _rows(a, order), _panels(b), 10, a.shape[1], columns)
    np.testing.assert_array_equal(c[::2, :WIDTH], expected[::2, :WIDTH])


@pytest.mark.skipif(not target.IS_X86, reason="the instructions are x86's")
def test_it_compiles_on_any_x86(run_python):
    code = """if True:
        from nopad.cpu import amx
        from tests.cpu.tiles import *
        sums, at = Rows(np.empty(0, np.float32), np.empty(0, int), 0), np.empty(0, int)
        for words in np.empty(0, np.uint32), np.empty(0, np.int32):
            args = sums, sums, Rows(words, at, 0), words, 0, 0, leading(0)
            text = linker.assembly(amx._multiply.build(tuple(map(kind_of, args))))
            print(*set(re.findall(r"\\ttdp\\w+", text)))
    """
    name, features = target.BASELINES[512][-1]
    variables = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NOPAD_VECTOR_BITS": ""}
    assert run_python("-c", code, **variables).split() == ["tdpbusd", "tdpbf16ps"]


@pytest.mark.skipif(
    sys.platform != "linux" or "+amx-tile" not in target.CPU_FEATURES, reason="needs AMX"
)
def test_a_process_that_linux_denies_it_runs_no_cached_kernel_that_uses_it(run_python):
    code = """if True:
        import ctypes, sys
        import numpy as np, nopad
        stack = ctypes.create_string_buffer(int(sys.argv[1]))  # for signals
        record = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
        assert not ctypes.CDLL(None).sigaltstack(record, None)
        linear = nopad.FrozenLinear(np.ones((3, 64), np.float32), precision="bfloat16")
        total = linear(np.ones((9, 64), np.float32)).sum()
        from nopad.cpu.compiler import target
        print(total, target.has("amx-tile"))
    """
    assert run_python("-c", code, 1 << 16).split() == ["1728.0", "True"]
    assert run_python("-c", code, 1 << 13).split() == ["1728.0", "False"]
