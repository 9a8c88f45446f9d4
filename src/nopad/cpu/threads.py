"""How many threads a job gets, and whose they are.

Beside torch, jobs run on torch's own OpenMP threads, since a second pool would fight them while
they spin. Otherwise, and after a fork, they run on a pool of ours. Numba's threading layer is never
started.
"""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nopad.tensors.checks import as_int

if TYPE_CHECKING:
    from nopad.cpu.pool import Pool

_NANOSECONDS_PER_THREAD = 15_000  # less than this is not worth another thread
_NANOSECONDS_PER_SLICE = 200_000_000  # Ctrl-C is noticed between slices
_NO_OPENMP = (0, 0, 0)
_NO_MAILBOX = np.zeros(0, np.int64)

_chosen_count: int | None = None
_forked = False


def set_num_threads(n: int | None) -> None:
    """Set how many threads the operators use; None restores the default. Torch's count is kept."""
    global _chosen_count
    _chosen_count = None if n is None else as_int("set_num_threads", "n", n, least=1)


def get_num_threads() -> int:
    """The count from `set_num_threads`, else torch's, else `OMP_NUM_THREADS`, else the cores."""
    if _chosen_count is not None:
        return _chosen_count
    if torch_count := _torch_count():
        return torch_count
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() and int(asked) else cores or 1


class Team:
    """The threads for a job that one core would finish in about `nanoseconds`.

    The estimate only decides how the work is shared, so it may be off by a factor of a few.
    """

    __slots__ = ("_slices", "size")

    def __init__(self, nanoseconds: float) -> None:
        worthwhile = int(nanoseconds // _NANOSECONDS_PER_THREAD)
        self.size = min(worthwhile, get_num_threads()) if worthwhile > 1 else 1
        self._slices = int(nanoseconds // (self.size * _NANOSECONDS_PER_SLICE)) + 1

    def task_count(self, items: int) -> int:
        """Into how many tasks to cut `items` even pieces of work: enough to absorb a slow core."""
        return min(items, self._slices * (4 * self.size if self.size > 1 else 1))

    def run(self, kernel: Callable[..., None], tasks: int, *args: Any) -> None:
        """Call `kernel(task, *args)` for each of `tasks` tasks, the low numbers first."""
        if tasks and self.size == self._slices == 1:
            kernel((0, tasks, tasks), 1, _NO_OPENMP, _NO_MAILBOX, args)
            return
        step = self.size * math.ceil(tasks / (self.size * self._slices)) or 1
        for first in range(0, tasks, step):
            last = min(first + step, tasks)
            _launch(kernel, (first, last, tasks), min(self.size, last - first), args)


def _launch(kernel: Callable[..., None], tasks: Any, workers: int, args: Any) -> None:
    if workers > 1 and not _forked and workers <= (threads := _torch_count()) and _openmp():
        # Always torch's full team: OpenMP ends and restarts threads when the size changes.
        kernel(tasks, workers, (*_openmp(), threads), _NO_MAILBOX, args)
    elif workers > 1 and (pool := _pool()).lock.acquire(blocking=False):
        try:
            pool.wake(workers - 1)
            kernel(tasks, workers, _NO_OPENMP, pool.mailbox, args)
        finally:
            pool.lock.release()
    else:  # a small job, or another caller has the pool and so keeps the cores busy
        kernel(tasks, 1, _NO_OPENMP, _NO_MAILBOX, args)


def _torch_count() -> int:
    """Torch's thread count, or 0 until torch has loaded."""
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return count() if count else 0


@functools.cache
def _openmp() -> tuple[int, ...]:
    """The addresses of two functions of the OpenMP runtime that torch links to, if it has them."""
    try:
        runtime = ctypes.CDLL(sys.modules["torch"]._C.__file__)
        functions = runtime.GOMP_parallel, runtime.omp_get_thread_num
    except (AttributeError, OSError):
        return ()
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


@functools.cache
def _pool() -> "Pool":
    from nopad.cpu.pool import Pool  # it loads Numba

    return Pool()


def _after_fork() -> None:
    # The child has none of the parent's threads, and OpenMP would wait for them forever.
    global _forked
    _forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
