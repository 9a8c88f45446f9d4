"""Atomic operations on int64 arrays, by which tasks and threads wait for each other.

Every read acquires, and every update both acquires and releases. So a thread that sees an update
also sees all that was written before it, on Arm as on x86, and other data need only plain stores.
There is no atomic store: only updates keep that chain whole when several threads add to a counter.
"""

import sys
from typing import Any

from llvmlite import ir
from numba import types

from nopad.cpu.compiler import target
from nopad.cpu.compiler.tracing import Value, builder, call_llvm, coerce, traced, when
from nopad.cpu.instructions import pause

APART = 2 * target.CACHE_LINE_BYTES // 8
"""Counters this many entries apart share no cache line, nor a pair of lines fetched together."""

_YIELD, _SLEEP, _MILLISECOND = (
    ("SwitchToThread", "Sleep", 1) if sys.platform == "win32" else ("sched_yield", "usleep", 1000)
)


def _update(operation: str, counters: Any, at: Any, operand: Any) -> Value:
    code = coerce(operand, types.int64).code
    return Value(
        types.int64, builder().atomic_rmw(operation, counters.pointer(at), code, "acq_rel")
    )


@traced
def fetch_add(counters: Any, at: Any, amount: Any) -> Any:
    return _update("add", counters, at, amount)


@traced
def exchange(counters: Any, at: Any, value: Any) -> Any:
    """Set a counter, publishing all that this thread wrote before. Return its old value."""
    return _update("xchg", counters, at, value)


@traced
def replace_if(counters: Any, at: Any, expected: Any, value: Any) -> Any:
    """Set a counter if it holds `expected`, and return whether it did."""
    old, new = (coerce(number, types.int64).code for number in (expected, value))
    outcome = builder().cmpxchg(counters.pointer(at), old, new, "acq_rel", "acquire")
    return Value(types.boolean, builder().extract_value(outcome, 1))


@traced
def read(counters: Any, at: Any) -> Any:
    return Value(types.int64, builder().load_atomic(counters.pointer(at), "acquire", 8))


@traced
def relax(spins: Any) -> None:
    """One turn of a wait. Now and then it gives up the core, which the awaited thread may need."""
    pause()
    with when(spins & 63 == 63):
        call_llvm(_YIELD, ir.IntType(32))


@traced
def sleep_a_millisecond() -> None:
    call_llvm(_SLEEP, ir.VoidType(), ir.IntType(32)(_MILLISECOND))
