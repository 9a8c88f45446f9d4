"""Numbers, bit fields and hash tables that lie at any place in an array of bytes.

Hashes are traced because Numba's signed arithmetic may not wrap.
"""

from typing import Any

import numpy as np
from numba import types

from nopad.cpu.compiler.numba_internals import ir_type
from nopad.cpu.compiler.tracing import Value, Variable, builder, coerce, loop, traced, when
from nopad.cpu.jit import inline
from nopad.tensors.arrays import HostArray


def _pointer(data: Any, at: Any, dtype: Any) -> Any:
    return builder().bitcast(data.pointer(at, dtype.bitwidth // 8), ir_type(dtype).as_pointer())


@traced
def read_at(data: Any, at: Any, dtype: Any) -> Any:
    return Value(dtype, builder().load(_pointer(data, at, dtype), align=1))


@traced
def write_at(data: Any, at: Any, dtype: Any, value: Any) -> None:
    builder().store(coerce(value, dtype).code, _pointer(data, at, dtype), align=1)


@traced
def read_bits(data: Any, start: Any, bit: Any, count: Any) -> Any:
    """Up to 57 bits, from `bit` bits after byte `start`. It touches 8 bytes."""
    word = read_at(data, start + (bit >> 3), types.int64)
    return word >> (bit & 7) & (coerce(1, types.int64) << count) - 1


@traced
def home_slot(key: Any, slots: Any) -> Any:
    return Value(types.int64, builder().urem(key.code, slots.code))


@inline
def find_slot(data: HostArray, start: int, slots: int, width: int, key: int) -> int:
    """The place of the slot that starts with `key`, or else with 0; or -1 in a full table."""
    slot = home_slot(key, slots)
    for _ in range(slots):
        found = read_at(data, start + slot * width, np.int64)
        if found == key or found == 0:
            return start + slot * width
        slot = slot + 1 if slot + 1 < slots else 0
    return -1


@traced
def hash_bytes(data: Any, first: Any, last: Any) -> Any:
    """Austin Appleby's MurmurHash64A with a seed of 0, by which KenLM's files know a word."""
    factor, size = 0xC6A4A7935BD1E995 - 2**64, last - first
    state, tail = Variable(size * factor), Variable(coerce(0, types.int64))
    with loop(size >> 3) as block:
        mixed = read_at(data, first + 8 * block, types.int64) * factor
        state.value = (state.value ^ (mixed ^ mixed >> 47) * factor) * factor
    with loop(size & 7) as back:
        tail.value = tail.value << 8 | data[last - 1 - back].astype(types.int64)
    with when(size & 7 != 0):
        state.value = (state.value ^ tail.value) * factor
    mixed = (state.value ^ state.value >> 47) * factor
    return mixed ^ mixed >> 47
