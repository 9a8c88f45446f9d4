"""Hearing Ctrl-C in loops whose steps are too short to poll at each."""

from typing import Any

from nopad.cpu.compiler.tracing import builder, loop, traced
from nopad.cpu.runtime.scheduler import poll
from nopad.cpu.simd import splat, store

_STEPS_PER_POLL = 1024  # two nested loops that both stop short of it take milliseconds


@traced
def poll_at(caller: Any, step: Any, nanoseconds: Any) -> None:
    """`poll` now and then. `step` rises by one each time, and a step takes `nanoseconds`."""
    is_due = (step + 1) & (_STEPS_PER_POLL - 1) == 0
    with builder().if_then(is_due.code, likely=False):
        poll(caller, nanoseconds * _STEPS_PER_POLL)


@traced
def fill(caller: Any, out: Any, value: Any) -> None:
    """`out[:] = value`, for an array that may be huge."""
    with loop((out.size + out.lanes - 1) // out.lanes) as step:
        store(out, step * out.lanes, splat(value, out), out.size - step * out.lanes)
        poll_at(caller, step, 4)
