"""The one scheduler: it deals the tasks of a job to threads, and stops them for Ctrl-C.

Of W workers, worker w takes tasks w, w + W and so on, and then any that the others have not begun.
So a repeated job finds its data in the same core's cache, and a slow or absent thread still holds
nobody up. Worker 0 is the calling thread.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from nopad.cpu.compiler.numba_internals import STATUS as STATUS_TYPE, alloca
from nopad.cpu.compiler.tracing import (
    Buffer,
    Value,
    builder,
    call_address,
    on_stack,
    traced,
    unwrap,
    when,
    wrap,
    writing,
)
from nopad.cpu.instructions import float_mode, set_float_mode
from nopad.cpu.jit import inline, routine, subroutine
from nopad.cpu.runtime import pool
from nopad.cpu.runtime.atomics import APART, fetch_add, read, relax, replace_if, sleep_a_millisecond
from nopad.cpu.runtime.call import (
    CALLERS_MODE,
    FLOAT_MODE,
    MAILBOX,
    OPENMP_SIZE,
    PARALLEL,
    PER_POLL,
    PER_THREAD,
    RECRUIT,
    STATE_SIZE,
    STATUS,
    THREAD_NUMBER,
    THREADS,
    WAKE,
    Call,
    ask_python,
    note_work,
    stop_if_failed,
)
from nopad.cpu.simd import maximum, minimum, where
from nopad.tensors.arrays import HostArray

_WORD = ir.IntType(64)
_ARRIVED, _WORKING = 0, 1  # on a job's board, ahead of how many tasks each worker's queue has lost
_SPINS_BEFORE_SLEEP = 500_000


class Team(NamedTuple):
    call: Call
    size: int
    nanoseconds: float


class Task(NamedTuple):
    """A kernel's first argument."""

    number: int
    total: int
    worker: int  # below the size of the team: it picks the thread's scratch memory
    call: Call


class _Job(NamedTuple):
    call: Call
    kernel: tuple[int, int]  # the addresses of its code, and of its arguments
    tasks: int
    workers: int
    nanoseconds: float  # of a task
    board: HostArray


@traced
def team_for(call: Call, nanoseconds: Any) -> Team:
    """The threads for a job that one core would finish in about `nanoseconds`.

    The estimate only decides how the work is shared, so it may be off by a factor of a few.
    """
    state, nanoseconds = call.state, unwrap(nanoseconds).astype(types.float64)
    worthwhile = nanoseconds / state[PER_THREAD]
    with when((worthwhile >= 2) & (state[THREADS] == 0)):
        state[THREADS] = ask_python(call, RECRUIT, 0.0)
        stop_if_failed(call)
    size = maximum(minimum(state[THREADS], worthwhile), 1)
    return Team(call, size.astype(types.int64), nanoseconds)


@traced
def task_count(team: Any, items: Any) -> Any:
    """Into how many tasks to cut even pieces of work: enough for a slow core, and for Ctrl-C."""
    for_balance = where(team.size > 1, 4 * team.size, 1)
    return minimum(for_balance + team.nanoseconds / team.call.state[PER_POLL], items).astype(
        types.int64
    )


@traced
def run(team: Any, kernel: Callable[..., None], tasks: Any, *args: Any) -> None:
    """Call `kernel(task, *args)` for each of `tasks` tasks, the low numbers first.

    The kernel is an `@inline` function, whose results must not depend on which worker runs it.
    """

    def run_task(args: Any, number: Any, total: Any, worker: Any, state: Any) -> None:
        call = Call(Buffer.at_address(state, types.int64, [STATE_SIZE]))
        kernel(Task(number, total, worker, call), *args)

    _run_job(team, _bind(run_task, args, 4), unwrap(tasks).astype(types.int64))
    stop_if_failed(team.call)


@traced
def poll(caller: Any, nanoseconds: Any) -> None:
    """Stop here if Ctrl-C was pressed. A loop that may run for long calls this as it goes.

    `caller` is a `Task`, or outside a job the `Call`. It has worked for `nanoseconds` more.
    """
    if isinstance(caller, Call):
        note_work(caller, nanoseconds)
        stop_if_failed(caller)
        return
    with when(caller.worker == 0):
        note_work(caller.call, nanoseconds)
    stop_if_failed(caller.call)


@inline
def part_of(number: int, total: int, size: int) -> tuple[int, int]:
    """One of `total` equal parts of `range(size)`."""
    return size * number // total, size * (number + 1) // total


@inline
def span(task: Task, size: int) -> tuple[int, int]:
    """The part of `range(size)` that falls to a task, when all take equal parts."""
    return part_of(task.number, task.total, size)


@inline
def _first_at_cost(offsets: HostArray, cost: int) -> int:
    low, high = 0, len(offsets) - 1
    while low < high:
        middle = (low + high) >> 1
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


@routine
def _run_job(team: Team, kernel: tuple[int, int], tasks: int) -> None:
    call, workers, state = team.call, min(team.size, tasks), team.call.state
    board = on_stack((1 + workers) * APART)
    board[:] = 0
    job = _Job(call, kernel, tasks, workers, team.nanoseconds / max(tasks, 1), board)
    code, data = _as_thread_routine(_arrive, job)
    if workers > 1 and state[PARALLEL]:
        # Always torch's full team: OpenMP ends and restarts threads when the size changes.
        set_float_mode(state[CALLERS_MODE])  # any thread that it starts keeps this one for good
        _call_openmp(state[PARALLEL], code, data, state[OPENMP_SIZE])
        set_float_mode(state[FLOAT_MODE])
        return
    mailbox = _mailbox_at(state[MAILBOX])
    is_shared = workers > 1 and pool.post(mailbox, code, data, workers - 1)
    if is_shared and pool.count_awake(mailbox) < workers - 1:
        ask_python(call, WAKE, float(workers - 1))
    _work(job, 0)
    if is_shared:
        pool.withdraw(mailbox, workers - 1)


@inline
def _arrive(job: _Job) -> None:
    state = job.call.state
    if state[PARALLEL]:
        _work(job, _call_number(state[THREAD_NUMBER]))
    else:
        _work(job, 1 + fetch_add(job.board, _ARRIVED, 1))


@subroutine
def _work(job: _Job, worker: int) -> None:
    call, kernel, tasks, workers, nanoseconds, board = job
    if worker >= workers:
        return
    fetch_add(board, _WORKING, 1)
    mode = float_mode()
    set_float_mode(call.state[FLOAT_MODE])
    owner, queues_left = worker, workers
    while queues_left and not read(call.state, STATUS):
        number = owner + fetch_add(board, (1 + owner) * APART, 1) * workers
        if number >= tasks:
            owner, queues_left = owner + 1 if owner + 1 < workers else 0, queues_left - 1
            continue
        status = _call_bound(kernel, number, tasks, worker, call.state.address)
        if status:
            replace_if(call.state, STATUS, 0, status)
        if worker == 0:
            note_work(call, nanoseconds)
    set_float_mode(mode)
    fetch_add(board, _WORKING, -1)
    # A helper may yet arrive. It is `withdraw`, or OpenMP's barrier, that keeps the board alive for
    # that one, and that makes every helper's results visible to the caller.
    spins = 0
    while worker == 0 and read(board, _WORKING):  # only this thread can hear Ctrl-C for the rest
        if spins < _SPINS_BEFORE_SLEEP:
            relax(spins)
        else:
            sleep_a_millisecond()
            note_work(call, 1_000_000)
        spins += 1


def _bind(function: Callable[..., None], held: Any, numbers: int) -> tuple[Value, Value]:
    """The addresses of `code` and `data`, such that `code(data, *n)` runs `function(held, *n)`.

    The code returns a status. The data live on the stack of the function being written.
    """
    packed, module = unwrap(held), builder().module
    data = alloca(builder(), packed.code.type)
    builder().store(packed.code, data)
    kind = ir.FunctionType(STATUS_TYPE, [_WORD] * (1 + numbers))
    code = ir.Function(module, kind, module.get_unique_name(f"{module.name}.bound"))
    with writing(code):
        loaded = builder().load(builder().inttoptr(code.args[0], data.type))
        function(wrap(packed.kind, loaded), *(Value(types.int64, n) for n in code.args[1:]))
        builder().ret(STATUS_TYPE(0))
    first, second = (Value(types.int64, builder().ptrtoint(at, _WORD)) for at in (code, data))
    return first, second


@traced
def _call_bound(bound: Any, *numbers: Any) -> Any:
    codes = [number.code for number in (bound[1], *numbers)]
    return Value(types.int32, call_address(bound[0], STATUS_TYPE, *codes))


@traced
def _as_thread_routine(function: Callable[..., None], job: _Job) -> Any:
    return _bind(function, job, 0)


@traced
def _call_openmp(parallel: Any, code: Any, data: Any, threads: Any) -> None:
    size, flags = threads.astype(types.int32).code, ir.IntType(32)(0)
    call_address(parallel, ir.VoidType(), code.code, data.code, size, flags)


@traced
def _call_number(function: Any) -> Any:
    return Value(types.int32, call_address(function, ir.IntType(32))).astype(types.int64)


@traced
def _mailbox_at(address: Any) -> Any:
    return Buffer.at_address(address, types.int64, [pool.MAILBOX_SIZE])
