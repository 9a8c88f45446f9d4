"""The marks that make a function kernel code.

That is Python on numbers, tuples and contiguous arrays, marked by one of:

- `@inline` and `@subroutine`: helpers, of which each caller gets a copy.
- `@routine`: compiled once, by itself, and called by its address.
- `@serial`: called from Python. `call.entry` adds threads, an arena and a floating-point mode.

The first three take positional arguments, from kernel code or from traced code.
"""

from typing import Any, cast

from numba import types

from nopad.cpu.compiler.numba_internals import function_type
from nopad.cpu.compiler.tracing import Function, builder, traced, unwrap
from nopad.cpu.compiler.units import Inline, Routine, Serial, Subroutine, emit_call

routine = Routine
serial = Serial


def inline(function: Function) -> Function:
    """Mark a small helper, to be merged into each caller."""
    return cast(Function, Inline(function))


def subroutine(function: Function) -> Function:
    """Mark a large helper, of which a unit gets one copy however often it calls it."""
    return cast(Function, Subroutine(function))


@traced
def call_routine(address: Any, *args: Any) -> None:
    """Call a routine that Python has chosen. It must return None."""
    values = [unwrap(arg) for arg in args]
    kind = function_type(types.none, [value.kind for value in values])
    emit_call(builder().inttoptr(address.code, kind.as_pointer()), [value.code for value in values])
