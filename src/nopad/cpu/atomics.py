"""Atomic operations on int64 arrays, by which tasks and threads wait for each other."""

import ctypes
import sys
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types

from nopad.cpu import target
from nopad.cpu.jit import inline
from nopad.cpu.tracing import Value, builder, call_llvm, coerce, traced
from nopad.tensors.arrays import HostArray

LINE = 16
"""Counters this many entries apart share no cache line, nor a pair of lines fetched together."""

if sys.platform == "win32":
    _os_yield = ctypes.windll.kernel32.SwitchToThread
else:
    _os_yield = ctypes.CDLL(None).sched_yield
llvm.add_symbol("nopad_yield", ctypes.cast(_os_yield, ctypes.c_void_p).value)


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
def _pause() -> None:
    if target.IS_X86:
        call_llvm("llvm.x86.sse2.pause", ir.VoidType())
    elif target.IS_ARM:
        call_llvm("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))


@traced
def _yield_core() -> None:
    call_llvm("nopad_yield", ir.IntType(32))


@inline
def relax(spins: int) -> None:
    """One turn of a wait. Now and then it gives up the core, which the awaited thread may need."""
    if spins % 256 == 255:
        _yield_core()
    else:
        _pause()


@inline
def wait_until(counters: HostArray, at: int, least: int) -> None:
    """Wait for a counter to reach `least`. Only work that some thread has begun is sure to end."""
    spins = 0
    while read(counters, at) < least:
        relax(spins)
        spins += 1
