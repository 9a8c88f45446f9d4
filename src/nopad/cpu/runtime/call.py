"""`@entry`: a whole pass of an operator as one call of compiled code.

Its first argument is a `Call`, through which it gets scratch memory, threads and Ctrl-C. For each
of those it calls back into Python only when it must: for a large block, for the first job that is
worth sharing, and after each tenth of a second of work.
"""

import ctypes
import functools
import math
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nopad.cpu.compiler import target
from nopad.cpu.compiler.boundary import call_python
from nopad.cpu.compiler.numba_internals import PYTHON_ERROR, fingerprint
from nopad.cpu.compiler.tracing import Buffer, Variable, coerce, stop_if, traced, when
from nopad.cpu.compiler.units import Serial
from nopad.cpu.instructions import EXACT_MODE, FLUSHING_MODE, float_mode, set_float_mode
from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime import memory, threads
from nopad.cpu.runtime.atomics import APART, exchange, read
from nopad.cpu.runtime.pool import the_pool
from nopad.cpu.simd import where
from nopad.tensors.arrays import HostArray
from nopad.tensors.limits import check_fits

_ARENA_BYTES = 16 << 20  # pages that no call touches cost nothing
_NANOSECONDS_PER_THREAD = 15_000  # less than this is not worth another thread
_NANOSECONDS_PER_POLL = 100_000_000

# The state of a call. Every thread reads the first two; the rest are the calling thread's.
STATUS, FLOAT_MODE = 0, 1
THREADS, PARALLEL, THREAD_NUMBER, OPENMP_SIZE, MAILBOX = range(APART, APART + 5)
RECRUIT, WAKE, _BORROW, _ATTEND = range(APART + 5, APART + 9)
PER_THREAD, PER_POLL, _SINCE_POLL, _NEXT_FREE, _ARENA_END = range(APART + 9, APART + 14)
CALLERS_MODE = APART + 14
STATE_SIZE = 2 * APART


class Call(NamedTuple):
    state: Any


class _Host:
    """Python's side of a call. It serves one at a time, and waits in `_idle` between them."""

    def __init__(self) -> None:
        self._arena = np.empty(_ARENA_BYTES, np.uint8)
        self.borrowed: list[HostArray] = []
        self.state = state = np.zeros(STATE_SIZE, np.int64)
        self._fields = state.data  # quicker to write to
        self._services = self._recruit, self._wake, self._borrow, self._attend
        state[RECRUIT : _ATTEND + 1] = [id(service) for service in self._services]
        state[PER_THREAD], state[PER_POLL] = _NANOSECONDS_PER_THREAD, _NANOSECONDS_PER_POLL
        state[_ARENA_END] = self._arena.ctypes.data + _ARENA_BYTES

    def _recruit(self, _: float) -> int:
        fields, team = self._fields, getattr(sys.modules.get("torch"), "get_num_threads", int)()
        most = threads.most_by_default()
        count = threads.chosen_count or min(team, most) or threads.get_num_threads()
        # OpenMP wakes its whole team, whose idle members would spin a quota away.
        openmp = threads.openmp() if count <= team <= most else ()
        fields[PARALLEL], fields[THREAD_NUMBER], fields[OPENMP_SIZE] = *(openmp or (0, 0)), team
        if count > 1 and not openmp:
            fields[MAILBOX] = the_pool().address
        return count

    def _wake(self, helpers: float) -> int:
        the_pool().wake(int(helpers))
        return 0

    def _borrow(self, size: float) -> int:
        check_fits(int(size) + sum(map(len, self.borrowed)))
        self.borrowed.append(memory.empty(int(size) + target.CACHE_LINE_BYTES, np.uint8))
        return self.borrowed[-1].ctypes.data

    def _attend(self, _: float) -> int:
        return ctypes.pythonapi.PyErr_CheckSignals()


_idle: deque[_Host] = deque(maxlen=16)


class Entry(Serial):
    """Python calls it without the first argument. Arguments are as for `jit.serial`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        body = inline(function)

        def enter(state: HostArray, args: Any) -> Any:
            return _enter(body, state, args)

        enter.__module__, enter.__qualname__ = function.__module__, function.__qualname__
        super().__init__(enter)

    def __call__(self, *args: Any) -> Any:
        return _run(
            self._callables.get(kind := fingerprint(args)) or self._learn(kind, args), *args
        )

    def of_kind(self, kind: Any, *args: Any) -> Any:
        """A call in which `kind` settles the types of all arguments, so none is looked at."""
        return _run(self._callables.get(kind) or self._learn(kind, args), *args)

    def pin(self, *examples: Any) -> Callable[..., Any]:
        """For arguments that can be read as the examples' types. Named tuples may be plain ones."""
        return functools.partial(_run, self._learn(fingerprint(examples), examples))

    def _learn(self, kind: Any, args: tuple[Any, ...]) -> Callable[..., Any]:
        return self._callables.setdefault(kind, self.resolve((np.zeros(1, np.int64), args)))


entry = Entry


def _run(code: Callable[..., Any], *args: Any) -> Any:
    try:
        host = _idle.pop()
    except IndexError:
        host = _Host()
    try:
        return code((host.state, args))
    finally:
        host.borrowed.clear()
        _idle.append(host)


@traced
def _enter(body: Callable[..., Any], state: Any, args: Any) -> Any:
    state[STATUS] = state[THREADS] = state[_SINCE_POLL] = 0
    state[FLOAT_MODE], state[_NEXT_FREE] = EXACT_MODE, state[_ARENA_END] - _ARENA_BYTES
    state[CALLERS_MODE] = float_mode()
    set_float_mode(EXACT_MODE)
    return body(Call(state), *args)


@traced
def flush_denormals(call: Call) -> None:
    """Take denormal numbers for zeros in the rest of the call, on every thread.

    Gradients and probabilities decay into them, and Intel's processors then run ten times slower.
    """
    call.state[FLOAT_MODE] = FLUSHING_MODE
    set_float_mode(FLUSHING_MODE)


@routine
def ask_python(call: Call, service: int, argument: float) -> int:
    """Only on the calling thread. An exception marks the call as failed."""
    if read(call.state, STATUS):
        return 0
    set_float_mode(call.state[CALLERS_MODE])
    answer = call_python(call.state[service], argument)
    set_float_mode(call.state[FLOAT_MODE])
    if answer < 0:
        exchange(call.state, STATUS, PYTHON_ERROR)
    return answer


@traced
def stop_if_failed(call: Call) -> None:
    status = read(call.state, STATUS)
    stop_if(status != 0, status)


@traced
def note_work(call: Call, nanoseconds: Any) -> None:
    """On the calling thread: let Python handle its signals, if they have waited long enough."""
    state = call.state
    state[_SINCE_POLL] += coerce(nanoseconds, types.int64)
    with when(state[_SINCE_POLL] >= state[PER_POLL]):
        state[_SINCE_POLL] = 0
        ask_python(call, _ATTEND, 0.0)


@traced
def allocate(call: Call, shape: Any, like: Any) -> Any:
    """Uninitialised scratch memory that starts on a cache line, and lasts until the call ends.

    `like` is an array or a NumPy scalar type. Tasks cannot allocate: give each worker a row.
    """
    shape, dtype = shape if isinstance(shape, tuple) else (shape,), getattr(like, "dtype", like)
    state, line, itemsize = call.state, target.CACHE_LINE_BYTES, getattr(dtype, "bitwidth", 8) // 8
    # As a float, a size cannot wrap around.
    size: Any = math.prod((coerce(axis, types.float64) for axis in shape), start=float(itemsize))
    start = Variable(state[_NEXT_FREE])
    fits = size + line <= state[_ARENA_END] - start.value
    state[_NEXT_FREE] = where(fits, start.value + line + size.astype(types.int64), start.value)
    with when(~fits):
        start.value = ask_python(call, _BORROW, size)
        stop_if_failed(call)
    return Buffer.at_address(start.value + (line - 1) & -line, dtype, shape)


@traced
def allocate_zeros(call: Call, shape: Any, like: Any) -> Any:
    array = allocate(call, shape, like)
    array[:] = 0
    return array
