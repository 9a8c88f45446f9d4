"""Allocation of results: aligned, checked against the machine, and recycled.

Fresh pages cost more to fault in than most kernels spend filling them, and `malloc` returns large
blocks to the system at once. So the large blocks that were handed out last are remembered here, and
used again once they are free.
"""

import ctypes
import itertools
import math
import weakref
from typing import Any

import numpy as np

from nopad.tensors.arrays import HostArray
from nopad.tensors.limits import check_fits

_ALIGNMENT = 64  # a cache line
_FEW_ELEMENTS = 16_384  # below this, aligning costs more than it gains
_RECYCLED_BYTES = range(128 << 10, 128 << 20)
_KEPT_BYTES, _KEPT_BLOCKS = 256 << 20, 32

# Each block with the array that it was lent as, the oldest first. Threads take no lock: each step
# is one atomic dict operation. No callback tells of an array's end, as it would swallow Ctrl-C.
_kept: dict[int, tuple[memoryview, weakref.ref[HostArray]]] = {}
_loan_numbers = itertools.count()


def empty(shape: int | tuple[int, ...], dtype: Any) -> HostArray:
    """An uninitialised C-contiguous array, which starts on a cache line unless it is small."""
    count = math.prod(shape, start=1.0) if isinstance(shape, tuple) else shape
    if count < _FEW_ELEMENTS:
        return np.empty(shape, dtype)
    count = int(count)  # as a float, it could not wrap around
    size = count * np.dtype(dtype).itemsize
    if size in _RECYCLED_BYTES:
        return _lease(count, dtype, size).reshape(shape)
    if size > _RECYCLED_BYTES.start:
        check_fits(size)
    return aligned(shape, dtype)


def zeros(shape: int | tuple[int, ...], dtype: Any) -> HostArray:
    array = empty(shape, dtype)
    array.fill(0)
    return array


def aligned(shape: int | tuple[int, ...], dtype: Any) -> HostArray:
    """New memory that starts on a cache line, whatever its size."""
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    raw = np.empty(count * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # faster than `raw.ctypes`
    return np.ndarray(shape, dtype, raw, -address % _ALIGNMENT)


def _lease(count: int, dtype: Any, size: int) -> HostArray:
    for key, (block, borrower) in reversed(_kept.copy().items()):
        fits = size <= len(block) <= 1.5 * size
        if fits and borrower() is None and _kept.pop(key, None) is not None:
            break
    else:
        check_fits(size)
        roomy = min(size + size // 8, _RECYCLED_BYTES.stop)  # the next batch may be a little larger
        block = aligned(roomy, np.uint8).data
        _make_room(roomy)
    # Every view of this array keeps it alive, so its death means that the block is free.
    lease = np.frombuffer(block, dtype, count)
    _kept[next(_loan_numbers)] = block, weakref.ref(lease)
    return lease


def _make_room(size: int) -> None:
    kept = _kept.copy()
    total, count = size + sum(len(block) for block, _ in kept.values()), 1 + len(kept)
    for key, (oldest, _) in kept.items():
        if total <= _KEPT_BYTES and count <= _KEPT_BLOCKS:
            break
        _kept.pop(key, None)
        total, count = total - len(oldest), count - 1
