"""What a task of the time loop needs to know about its run: which rows, and which units."""

from typing import Any, NamedTuple

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.gemm import PANEL_VECTORS
from nopad.cpu.jit import inline, routine
from nopad.cpu.packing import copy, copy_padded
from nopad.cpu.runtime.crew import NO_PART, Crew, first_part, next_part
from nopad.cpu.runtime.scheduler import part_of
from nopad.cpu.simd import lanes, where
from nopad.ops.rnn.cpu.layout import Span
from nopad.tensors.arrays import HostArray


class Run(NamedTuple):
    offsets: HostArray
    members: HostArray  # its sequences, longest first
    direction: int
    backwards: bool
    slot: int  # which scratch memory is the run's
    crew: Crew


class State(NamedTuple):
    """Each is `(layers * directions, sequences, width)`. A width of 0 stands for zeros."""

    h: HostArray
    c: HostArray


@traced
def run_of(task: Any, layout: Any, plan: Any) -> Run:
    number = task.number // plan.crew
    group = number // layout.directions
    seat, direction = task.number - number * plan.crew, number - group * layout.directions
    members = plan.order[plan.bounds[group] : plan.bounds[group + 1]]
    crew = Crew(plan.boards[number], seat, plan.crew, task.call)
    slot = where(plan.crew > 1, number, task.worker)
    return Run(plan.offsets, members, direction, layout.reverse | (direction == 1), slot, crew)


@traced
def length_of(run: Any, member: Any) -> Any:
    return run.offsets[run.members[member] + 1] - run.offsets[run.members[member]]


@traced
def row_of(run: Any, member: Any, step: Any) -> Any:
    sequence = run.members[member]
    return where(run.backwards, run.offsets[sequence + 1] - 1 - step, run.offsets[sequence] + step)


@inline
def count_live(run: Run, step: int) -> int:
    """How many of the run's sequences are longer than `step`."""
    low, high = 0, len(run.members)
    while low < high:
        middle = (low + high) >> 1
        if length_of(run, middle) > step:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def units_of(part: int, parts: int, block: int, like: HostArray) -> Span:
    if parts == 1:
        return 0, block
    width = PANEL_VECTORS * lanes(like)
    first, last = part_of(part, parts, block // width)
    return first * width, last * width


@routine
def move_states(
    run: Run, goal: int, given: State, layer: int, own: HostArray, blocks: Span, fetch: bool
) -> int:
    """As a phase of the crew, fetch or return the run's rows of h and c. Return the new goal.

    `own` has them side by side, padded to end at `blocks`. It is one buffer, or two that the steps
    write in turn.
    """
    crew, at = run.crew, layer + run.direction
    goal += crew.size
    part = first_part(crew, goal)
    while part != NO_PART:
        first, last = part_of(part, crew.size, len(run.members))
        for i in range(first, last):
            row, start = own[0 if fetch else length_of(run, i) & (len(own) - 1), i], 0
            for k in range(2):
                states, width = given[k], given[k].shape[2]
                place = (at * states.shape[1] + run.members[i]) * width
                if fetch:
                    copy_padded(states, place, width, row, start, blocks[k] - start)
                else:
                    copy(row, start, states, place, width)
                start = blocks[k]
        part = next_part(crew, goal)
    return goal
