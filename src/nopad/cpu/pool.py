"""Our own thread pool, for processes in which torch's OpenMP threads cannot be borrowed.

The caller posts a job in a mailbox with some open seats, and starts on it at once. Helpers spin in
compiled code for a moment after each job, then sleep. One that wakes late finds no seat, so the
caller never waits for a thread to start.
"""

import atexit
import queue
import threading
from typing import Any

import numpy as np
from llvmlite import ir

from nopad.cpu.atomics import LINE, exchange, fetch_add, read, relax, replace_if, wait_until
from nopad.cpu.jit import inline, serial
from nopad.cpu.tracing import builder, traced
from nopad.tensors.arrays import HostArray

_SEATS, _ROUTINE, _JOB, _FINISHED = 0, 1, 2, LINE
_SPINS = 20_000  # about half a millisecond


@traced
def call_routine(routine: Any, job: Any) -> None:
    """Call `void routine(void *job)`, both given as addresses."""
    kind = ir.FunctionType(ir.VoidType(), [job.code.type])
    builder().call(builder().inttoptr(routine.code, kind.as_pointer()), [job.code])


@inline
def share(mailbox: HostArray, routine: int, job: int, seats: int) -> None:
    """Run a job on this thread and on up to `seats` helpers, and wait for those that came."""
    mailbox[_ROUTINE], mailbox[_JOB], mailbox[_FINISHED] = routine, job, 0
    exchange(mailbox, _SEATS, seats)
    call_routine(routine, job)
    wait_until(mailbox, _FINISHED, seats - exchange(mailbox, _SEATS, 0))


@serial
def _serve(mailbox: HostArray, patience: int) -> None:
    spins = 0
    while spins < patience:
        seats = read(mailbox, _SEATS)
        if seats > 0 and replace_if(mailbox, _SEATS, seats, seats - 1):
            call_routine(mailbox[_ROUTINE], mailbox[_JOB])
            fetch_add(mailbox, _FINISHED, 1)
            spins = 0
        relax(spins)
        spins += 1


class Pool:
    """Serves one job at a time, that of the thread which holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.mailbox = np.zeros(2 * LINE, np.int64)
        self._helpers: list[threading.Thread] = []
        self._sleepers: list[None] = []  # a counter whose append and pop are atomic
        self._alarms: queue.SimpleQueue[bool] = queue.SimpleQueue()
        _serve(self.mailbox, 0)  # compile here, where an error reaches the caller
        atexit.register(self._close)

    def wake(self, count: int) -> None:
        """See that `count` helpers are awake, or on their way."""
        while self._sleepers and len(self._helpers) - len(self._sleepers) < count:
            self._sleepers.pop()
            self._alarms.put(True)
        while len(self._helpers) < count:
            helper = threading.Thread(target=self._help, name="nopad", daemon=True)
            try:
                helper.start()
            except RuntimeError:  # no more threads to be had: those present do the job
                return
            self._helpers.append(helper)

    def _help(self) -> None:
        while True:
            _serve(self.mailbox, _SPINS)
            self._sleepers.append(None)
            if not self._alarms.get():
                return

    def _close(self) -> None:
        # A helper must not be in compiled code when the interpreter frees that code.
        for _ in self._helpers:
            self._alarms.put(False)
        for helper in self._helpers:
            helper.join(timeout=1)
