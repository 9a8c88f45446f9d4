"""Products of bfloat16 operands, summed in float32.

An operand is an int32 array whose words each hold two neighbours along the product's depth. So it
has the layout of a float32 operand of half the depth, and shares its packing and its tile.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nopad.cpu import target
from nopad.cpu.jit import expose
from nopad.cpu.simd import Vector, fma, from_bits, load, shuffle, store, to_bits, where
from nopad.cpu.tracing import Value, VectorType, builder, call_llvm, coerce, ir_type, loop, traced
from nopad.tensors.arrays import HostArray

_QUIET_NAN = 0x7FC0


class _BFloat(ir.Type):
    """llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()  # one instance, as types are compared by identity


def to_pairs(matrix: HostArray) -> HostArray:
    """Round the rows of a float32 matrix to nearest, ties to even, and pair up their entries."""
    bits = matrix.view(np.uint32)
    halves = np.zeros((len(matrix), matrix.shape[1] + matrix.shape[1] % 2), np.uint16)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    halves[:, : matrix.shape[1]] = np.where(np.isnan(matrix), _QUIET_NAN, rounded)
    return halves.view(np.int32)


@traced
def fill_pairs(pairs: Any, a: Any, rows: Any, depth: Any) -> Any:
    """`to_pairs` from the `Rows` `a` into `pairs`, if that has data. Return the new depth."""
    if pairs.data is None:
        return depth
    size, words = a.data.lanes, (depth + 1) >> 1
    with loop(rows) as row, loop((words + size - 1) >> size.bit_length() - 1) as vector:
        first, k = a.at[row] + a.shift, 2 * size * vector
        low, high = (load(a.data, first + at, depth - at) for at in (k, k + size))
        x = shuffle(low, high, range(2 * size))
        bits = to_bits(x)
        rounded = where(x != x, _QUIET_NAN, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        kind = VectorType(types.int32, size)
        joined = Value(kind, builder().bitcast(rounded.astype(types.int16).code, ir_type(kind)))
        store(pairs.data, pairs.at[row] + size * vector, joined)
    return words


def pairs_or(pairs: Any, plain: Any) -> Any:
    """The `Rows` `pairs`, if that has data. The choice is made when the kernel is compiled."""
    return plain if pairs.data is None else pairs


expose(
    pairs_or,
    lambda kinds: kinds[kinds[0][0] == types.none],
    lambda context, into, signature, values: values[signature.args[0][0] == types.none],
)


def add_pair_products(word: Value, words: Vector, sums: Vector) -> Vector:
    """To each lane of `sums`, add both products of a pair with that lane's pair."""
    repeated = coerce(word, words.kind)
    if target.HAS_BFLOAT16:
        kind = ir.VectorType(_BFLOAT, 2 * words.lanes)
        operands = (builder().bitcast(value.code, kind) for value in (repeated, words))
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return Value(sums.kind, call_llvm(name, sums.code.type, sums.code, *operands))
    # The instruction's own order, so that any processor can test the code around it.
    sums = fma(from_bits(repeated & -0x10000), from_bits(words & -0x10000), sums)
    return fma(from_bits(repeated << 16), from_bits(words << 16), sums)
