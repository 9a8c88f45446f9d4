"""`@kernel`: a serial function of one task, and the compiled code that deals tasks to threads.

Each thread takes the next task from an atomic counter until none is left. `threads.Team` decides
which threads those are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nopad.cpu import target
from nopad.cpu.atomics import fetch_add
from nopad.cpu.jit import EntryPoint, expose, inline
from nopad.cpu.pool import call_routine, share
from nopad.cpu.tracing import builder, traced
from nopad.tensors.arrays import HostArray

_NEXT_TASK, _NEXT_WORKER = 0, 1


class Task(NamedTuple):
    """A kernel's first argument."""

    number: int
    total: int
    worker: int  # below the size of the team: it picks the thread's scratch memory


@inline
def span(task: Task, size: int) -> tuple[int, int]:
    """The part of `range(size)` that falls to a task, when all take equal parts."""
    return size * task.number // task.total, size * (task.number + 1) // task.total


@inline
def _first_at_cost(offsets: HostArray, cost: int) -> int:
    low, high = 0, len(offsets) - 1
    while low < high:
        middle = (low + high) // 2
        if offsets[middle] + middle < cost:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def sequence_span(task: Task, offsets: HostArray) -> tuple[int, int]:
    """The sequences that fall to a task, when all take about equally many rows."""
    count = len(offsets) - 1
    first, last = span(task, offsets[count] + count)  # an empty sequence costs something too
    return _first_at_cost(offsets, first), _first_at_cost(offsets, last)


def kernel(function: Callable[..., None]) -> EntryPoint:
    """Mark `function(task, *args)` as the body of a job for `Team.run`.

    It must not raise, and its results must not depend on which worker runs which task.
    """
    inline(function)

    @inline
    def work(counters: Any, tasks: tuple[int, int, int], workers: int, args: Any) -> None:
        first, last, total = tasks
        worker = fetch_add(counters, _NEXT_WORKER, 1)
        while worker < workers:
            number = first + fetch_add(counters, _NEXT_TASK, 1)
            if number >= last:
                break
            function(Task(number, total, worker), *args)

    def launch(tasks: Any, workers: int, openmp: Any, mailbox: HostArray, args: Any) -> None:
        routine, job = _bind(work, (_new_counters(), tasks, workers, args))
        parallel, threads = openmp
        if workers == 1:
            call_routine(routine, job)
        elif parallel:
            _call_openmp(parallel, routine, job, threads)
        else:
            share(mailbox, routine, job, workers - 1)

    def launch_checked(tasks: Any, workers: int, openmp: Any, mailbox: Any, args: Any) -> None:
        for number in range(tasks[0], tasks[1]):
            function(Task(number, tasks[2], number % workers), *args)

    entry = launch_checked if target.CHECK_BOUNDS else launch
    # The name keys the disk cache and the linker's symbols.
    entry.__module__, entry.__qualname__ = function.__module__, function.__qualname__
    return EntryPoint(entry)


@traced
def _call_openmp(parallel: Any, routine: Any, job: Any, threads: Any) -> None:
    """Call `GOMP_parallel(routine, job, threads, 0)`, given its address."""
    unsigned = ir.IntType(32)
    args = [routine.code, job.code, builder().trunc(threads.code, unsigned), unsigned(0)]
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder().call(builder().inttoptr(parallel.code, kind.as_pointer()), args)


def _new_counters() -> Any:
    """Two zeroed counters on the caller's stack."""


def _emit_counters(context: Any, into: Any, signature: Any, _: Any) -> Any:
    integer = ir.IntType(64)
    slots = cgutils.alloca_once_value(into, ir.Constant(ir.ArrayType(integer, 2), None))
    array = context.make_array(signature.return_type)(context, into)
    data = into.bitcast(slots, integer.as_pointer())
    context.populate_array(
        array, data=data, shape=[integer(2)], strides=[integer(8)], itemsize=8, meminfo=None
    )
    return array._getvalue()


def _bind(function: Callable[..., None], args: tuple[Any, ...]) -> Any:
    """Return the addresses of a C routine and of its job, such that it runs `function(*args)`.

    The job lives on the caller's stack. Unlike a `cfunc`, the routine is cached with the caller.
    """


def _emit_bind(context: Any, into: Any, signature: Any, values: Any) -> Any:
    function, arg_types = signature.args
    address = ir.IntType(64)
    job = cgutils.alloca_once_value(into, values[1])

    convention = context.call_conv.get_function_type(types.none, ())
    kind = ir.FunctionType(convention.return_type, [*convention.args, job.type])
    body = ir.Function(into.module, kind, into.module.get_unique_name("job_body"))
    inner = ir.IRBuilder(body.append_basic_block())
    call = context.typing_context.resolve_function_type(function, tuple(arg_types), {})
    args = cgutils.unpack_tuple(inner, inner.load(body.args[-1]))
    context.get_function(function, call)(inner, args)
    context.call_conv.return_native_none(inner)

    kind = ir.FunctionType(ir.VoidType(), [address])
    routine = ir.Function(into.module, kind, into.module.get_unique_name("job_routine"))
    inner = ir.IRBuilder(routine.append_basic_block())
    outputs = [cgutils.alloca_once(inner, output.pointee) for output in convention.args]
    inner.call(body, [*outputs, inner.inttoptr(routine.args[0], job.type)])
    inner.ret_void()

    body.linkage = routine.linkage = "internal"
    addresses = [into.ptrtoint(pointer, address) for pointer in (routine, job)]
    return context.make_tuple(into, signature.return_type, addresses)


expose(_new_counters, lambda _: types.int64[::1], _emit_counters)
expose(_bind, lambda _: types.UniTuple(types.int64, 2), _emit_bind)
