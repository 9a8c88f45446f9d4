"""`@kernel`: a serial function of one task, and the compiled code that deals tasks to threads.

Of W workers, worker w takes tasks w, w + W and so on, and then any that the others have not begun.
So a repeated job finds its data in the same core's cache, and a slow or absent thread still holds
nobody up. `threads.Team` decides which threads those are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nopad.cpu import target
from nopad.cpu.atomics import LINE, fetch_add, read
from nopad.cpu.jit import EntryPoint, expose, inline
from nopad.cpu.pool import call_routine, share
from nopad.cpu.tracing import Value, builder, traced
from nopad.tensors.arrays import HostArray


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
    def work(counters: Any, tasks: Any, workers: int, thread_number: int, args: Any) -> None:
        first, last, total = tasks
        worker = _call_number(thread_number) if thread_number else fetch_add(counters, 0, 1)
        if worker >= workers:
            return
        for turn in range(worker, worker + workers):
            owner = turn if turn < workers else turn - workers
            queue, start = (1 + owner) * LINE, first + owner
            while start + read(counters, queue) * workers < last:
                number = start + fetch_add(counters, queue, 1) * workers
                if number < last:
                    function(Task(number, total, worker), *args)

    def launch(tasks: Any, workers: int, openmp: Any, mailbox: HostArray, args: Any) -> None:
        parallel, thread_number, threads = openmp
        # How many workers have come, and how many of each one's tasks have been taken.
        counters = _new_counters((1 + workers) * LINE)
        for queue in range(1 + workers):
            counters[queue * LINE] = 0
        routine, job = _bind(work, (counters, tasks, workers, thread_number, args))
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


@traced
def _call_number(function: Any) -> Any:
    """Call `int function(void)`, given its address."""
    kind = ir.FunctionType(ir.IntType(32), [])
    number = builder().call(builder().inttoptr(function.code, kind.as_pointer()), [])
    return Value(types.int32, number).astype(types.int64)


def _new_counters(count: int) -> Any:
    """An uninitialised int64 vector on the caller's stack."""


def _emit_counters(context: Any, into: Any, signature: Any, values: Any) -> Any:
    integer = ir.IntType(64)
    array = context.make_array(signature.return_type)(context, into)
    data = into.alloca(integer, values[0])
    context.populate_array(
        array, data=data, shape=[values[0]], strides=[integer(8)], itemsize=8, meminfo=None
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
