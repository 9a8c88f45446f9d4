"""How many threads a job gets, and whose they are.

Beside torch, jobs run on torch's own OpenMP threads, since a second pool would fight them while
they spin. Otherwise, after a fork, and where torch has more threads than a CPU quota pays for, they
run on a pool of ours. Numba's threading layer is never started.
"""

import ctypes
import functools
import os
import sys
from pathlib import Path

from nopad.cpu.runtime.quota import cores_in_quota
from nopad.tensors.checks import as_int

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process

chosen_count: int | None = None
_was_forked = False


def set_num_threads(n: int | None) -> None:
    """Set how many threads the operators use; None restores the default. Torch's count is kept."""
    global chosen_count
    chosen_count = None if n is None else as_int("set_num_threads", "n", n, least=1)


def get_num_threads() -> int:
    """The count from `set_num_threads`, else torch's, else `OMP_NUM_THREADS`, else the cores.

    Torch's count and the cores are cut to a container's CPU quota, unless that variable is set.
    """
    if chosen_count is not None:
        return chosen_count
    torch_count = getattr(sys.modules.get("torch"), "get_num_threads", int)()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = torch_count or _count_in_environment() or cores or 1
    return min(count, most_by_default())


@functools.cache
def most_by_default() -> int:
    """Torch and the affinity mask count the host's cores, of which a container may get a share."""
    return sys.maxsize if _count_in_environment() else int(min(cores_in_quota(), sys.maxsize))


def _count_in_environment() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() else 0


@functools.cache
def openmp() -> tuple[int, ...]:
    """Two functions of the OpenMP runtime that torch has loaded, if that can serve."""
    try:
        # A forked child has none of the parent's threads, and OpenMP would wait for them forever.
        # The system is asked, because nopad may have been imported only after the fork.
        status = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        runtime = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        functions = runtime.GOMP_parallel, runtime.omp_get_thread_num
    except (AttributeError, OSError):
        return ()
    if _was_forked or int(status[6]) & _FORKED_WITHOUT_EXEC:
        return ()
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def _after_fork() -> None:
    global _was_forked
    _was_forked = True
    openmp.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
