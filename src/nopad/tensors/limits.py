"""How much memory a result may take."""

import ctypes
import functools
import os
import sys
from pathlib import Path


def check_fits(size: int) -> None:
    """Refuse now what the system would grant, only to kill the process when it is written."""
    if size > _memory_limit():
        raise MemoryError(
            f"The operation needs {size / 2**30:,.1f} GiB, but this machine has "
            f"{_memory_limit() / 2**30:,.1f} GiB. Split the input into smaller batches."
        )


@functools.cache
def _memory_limit() -> float:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, then the memory's
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # not in a container, or one without a limit
        return limit
