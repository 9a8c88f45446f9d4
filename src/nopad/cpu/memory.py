"""Allocation of results and workspaces: aligned, checked against the machine, and recycled.

Fresh pages cost more to fault in than most kernels spend filling them, and `malloc` returns large
blocks to the system at once. So a bounded number of large blocks wait here to be used again.
"""

import ctypes
import functools
import math
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nopad.tensors.arrays import HostArray

_ALIGNMENT = 64
_SMALL_BYTES = 16 << 10  # below this, aligning costs more than it gains
_RECYCLED_BYTES = range(128 << 10, 128 << 20)
_IDLE_BYTES, _IDLE_BLOCKS = 256 << 20, 32

# Blocks come back from the garbage collector, at any moment, so these take no lock: each step
# on them is one atomic dict operation.
_idle: dict[int, memoryview] = {}
_leases: dict[int, weakref.ref[HostArray]] = {}


def empty(shape: int | tuple[int, ...], dtype: Any, align_from: int = _SMALL_BYTES) -> HostArray:
    """An uninitialised C-contiguous array, which starts on a cache line unless it is small."""
    dtype = np.dtype(dtype)
    count = math.prod(map(int, shape)) if isinstance(shape, tuple) else int(shape)
    size = count * dtype.itemsize
    if size < align_from:
        return np.empty(shape, dtype)
    if size < _RECYCLED_BYTES.start:
        return _aligned(shape, dtype, size)
    check_fits(size)
    if size < _RECYCLED_BYTES.stop:
        return _lease(count, dtype, size).reshape(shape)
    return _aligned(shape, dtype, size)


def allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], HostArray]:
    """`empty` with its arguments bound, which for a small array is quicker."""
    is_small = math.prod(shape) * dtype.itemsize < _SMALL_BYTES
    return functools.partial(np.empty if is_small else empty, shape, dtype)


def zeros(shape: int | tuple[int, ...], dtype: Any) -> HostArray:
    array = empty(shape, dtype)
    array.fill(0)
    return array


def check_fits(size: int) -> None:
    """Refuse now what the system would grant, only to kill the process when it is written."""
    if size > _memory_limit():
        raise MemoryError(
            f"The operation needs {size / 2**30:,.1f} GiB, but this machine has "
            f"{_memory_limit() / 2**30:,.1f} GiB. Split the input into smaller batches."
        )


@functools.cache
def _memory_limit() -> float:
    limit = math.inf
    if hasattr(os, "sysconf"):
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # not in a container, or one without a limit
        return limit


def _aligned(shape: int | tuple[int, ...], dtype: Any, size: int) -> HostArray:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # faster than `raw.ctypes`
    return np.ndarray(shape, dtype, raw, -address % _ALIGNMENT)


def _lease(count: int, dtype: Any, size: int) -> HostArray:
    for key, block in reversed(_idle.copy().items()):
        if size <= len(block) <= 1.5 * size and _idle.pop(key, None) is not None:
            break
    else:
        roomy = size + size // 8  # the next batch may be a little larger
        block = _aligned(roomy, np.uint8, roomy).data
    # Every view of this array keeps it alive, so its death means that the block is free.
    lease = np.frombuffer(block, dtype, count)
    _leases[id(block)] = weakref.ref(lease, lambda _: _release(block))
    return lease


def _release(block: memoryview) -> None:
    del _leases[id(block)]
    _idle[id(block)] = block
    waiting = _idle.copy()
    total, count = sum(map(len, waiting.values())), len(waiting)
    for key, oldest in waiting.items():
        if total <= _IDLE_BYTES and count <= _IDLE_BLOCKS:
            break
        _idle.pop(key, None)
        total, count = total - len(oldest), count - 1
