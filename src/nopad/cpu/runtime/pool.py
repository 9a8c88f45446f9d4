"""Our own thread pool, for processes in which torch's OpenMP threads cannot be borrowed.

The caller posts a job in a mailbox with some open seats, and starts on it at once. Helpers spin in
compiled code for a moment after each job, then sleep. One that wakes late finds no seat, so the
caller never waits for a thread to start. One job is served at a time.
"""

import atexit
import functools
import os
import queue
import threading
from typing import Any

import numpy as np
from llvmlite import ir

from nopad.cpu.compiler.tracing import call_address, traced
from nopad.cpu.jit import inline, serial
from nopad.cpu.runtime.atomics import APART, exchange, fetch_add, read, relax, replace_if
from nopad.tensors.arrays import HostArray

_SEATS, _ROUTINE, _JOB, _FINISHED, _IS_TAKEN, _AWAKE = 0, 1, 2, APART, 2 * APART, 2 * APART + 1
MAILBOX_SIZE = 3 * APART
_SPINS = 16_000  # about half a millisecond


@inline
def post(mailbox: HostArray, routine: int, job: int, seats: int) -> bool:
    """Offer `routine(job)` to some helpers, unless another caller has them."""
    if not replace_if(mailbox, _IS_TAKEN, 0, 1):
        return False
    # Plain stores: the last job's helpers are done with them, and opening the seats publishes them.
    mailbox[_ROUTINE], mailbox[_JOB], mailbox[_FINISHED] = routine, job, 0
    exchange(mailbox, _SEATS, seats)
    return True


@inline
def count_awake(mailbox: HostArray) -> int:
    """After `post`. A helper that is counted is sure to see the seats, even as it leaves."""
    # The caller writes the seats and then looks here; a leaving helper does the reverse. Two reads
    # could both miss the other's write. Of two updates of one counter, the later sees the earlier.
    return fetch_add(mailbox, _AWAKE, 0)


@inline
def withdraw(mailbox: HostArray, seats: int) -> None:
    """Close the seats that are left, and wait for the helpers that came."""
    came, spins = seats - exchange(mailbox, _SEATS, 0), 0
    while read(mailbox, _FINISHED) < came:
        relax(spins)
        spins += 1
    exchange(mailbox, _IS_TAKEN, 0)


@traced
def _call(routine: Any, job: Any) -> None:
    call_address(routine, ir.VoidType(), job.code)


@serial
def _serve(mailbox: HostArray, patience: int) -> bool:
    """Return whether a job was posted too late to see that this helper has left."""
    fetch_add(mailbox, _AWAKE, 1)
    spins = 0
    while spins < patience:
        seats = read(mailbox, _SEATS)
        if seats > 0 and replace_if(mailbox, _SEATS, seats, seats - 1):
            # Read only with a seat, which may be one of a later job than `seats` counted.
            _call(mailbox[_ROUTINE], mailbox[_JOB])
            fetch_add(mailbox, _FINISHED, 1)  # publishes the results, and lets go of the job
            spins = 0
        relax(spins)
        spins += 1
    fetch_add(mailbox, _AWAKE, -1)
    return read(mailbox, _SEATS) > 0


class Pool:
    """Ctrl-C may cut any method short, so none leaves a count for another to rely on."""

    def __init__(self) -> None:
        self.mailbox = np.zeros(MAILBOX_SIZE, np.int64)
        self.address: int = self.mailbox.ctypes.data
        self._helpers: list[threading.Thread] = []
        self._alarms: queue.SimpleQueue[bool] = queue.SimpleQueue()
        _serve(self.mailbox, 0)  # compile here, where an error reaches the caller
        atexit.register(self._close)

    def wake(self, count: int) -> None:
        """See that `count` helpers are awake, or on their way."""
        awake = int(self.mailbox[_AWAKE]) + self._alarms.qsize()
        for _ in range(min(count, len(self._helpers)) - awake):
            self._alarms.put(True)
        while len(self._helpers) < count:
            helper = threading.Thread(target=self._help, name="nopad", daemon=True)
            try:
                helper.start()
            except RuntimeError:  # no more threads to be had: those present do the job
                return
            self._helpers.append(helper)

    def _help(self) -> None:
        while _serve(self.mailbox, _SPINS) or self._alarms.get():
            pass

    def _close(self) -> None:
        # A helper must not be in compiled code when the interpreter frees that code.
        for _ in range(2 * len(self._helpers)):
            self._alarms.put(False)
        for helper in self._helpers:
            helper.join(timeout=1)


@functools.cache
def the_pool() -> Pool:
    return Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=the_pool.cache_clear)
