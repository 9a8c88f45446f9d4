"""Allocation of results and workspaces: aligned, checked against the machine, and recycled.

Fresh pages cost more to fault in than most kernels spend filling them, and `malloc` returns large
blocks to the system at once. So a bounded number of large blocks wait here to be used again.
"""

import functools
import math
import os
import weakref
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
_idle: dict[int, HostArray] = {}
_leases: dict[int, weakref.ref[HostArray]] = {}


def empty(shape: int | tuple[int, ...], dtype: Any) -> HostArray:
    """An uninitialised C-contiguous array, which starts on a cache line unless it is small."""
    dtype = np.dtype(dtype)
    size = dtype.itemsize * (math.prod(map(int, shape)) if isinstance(shape, tuple) else int(shape))
    return np.empty(shape, dtype) if size < _SMALL_BYTES else _allocate(shape, dtype, size)


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """As `empty`, but on a cache line at any size: for scratch memory that is used many times."""
    return _allocate(shape, dtype, dtype.itemsize * math.prod(shape))


def _allocate(shape: int | tuple[int, ...], dtype: np.dtype[Any], size: int) -> HostArray:
    check_fits(size)
    block = _lease(size) if size in _RECYCLED_BYTES else _aligned_block(size)
    return block[:size].view(dtype).reshape(shape)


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


def _aligned_block(size: int) -> HostArray:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size]


def _lease(size: int) -> HostArray:
    for key, block in reversed(_idle.copy().items()):
        if size <= block.size <= 1.5 * size and _idle.pop(key, None) is not None:
            break
    else:
        block = _aligned_block(size + size // 8)  # the next batch may be a little larger
    # Every view of this array keeps it alive, so its death means that the block is free.
    lease = np.frombuffer(block.data, np.uint8)
    _leases[id(block)] = weakref.ref(lease, lambda _: _release(block))
    return lease


def _release(block: HostArray) -> None:
    del _leases[id(block)]
    _idle[id(block)] = block
    waiting = _idle.copy()
    total, count = sum(idle.size for idle in waiting.values()), len(waiting)
    for key, oldest in waiting.items():
        if total <= _IDLE_BYTES and count <= _IDLE_BLOCKS:
            break
        _idle.pop(key, None)
        total, count = total - oldest.size, count - 1
