"""What a task of the time loop needs to know about its run: which rows, and which units."""

from typing import NamedTuple

from nopad.cpu.crew import NO_PART, Crew, first_part, next_part
from nopad.cpu.gemm import PANEL_VECTORS
from nopad.cpu.jit import inline, subroutine
from nopad.cpu.launch import Task, span
from nopad.cpu.packing import copy, copy_padded
from nopad.cpu.simd import lanes
from nopad.ops.rnn.cpu.layout import Layout, Span
from nopad.ops.rnn.cpu.plan import Groups
from nopad.tensors.arrays import HostArray


class Run(NamedTuple):
    offsets: HostArray
    members: HostArray  # its sequences, longest first
    direction: int
    backwards: bool
    first_step: int
    last_step: int
    slot: int  # which scratch memory is the run's
    crew: Crew


@inline
def run_of(
    task: Task, layout: Layout, groups: Groups, window: tuple[int, int], boards: HostArray
) -> Run:
    """`window` is a number, and how many there are."""
    number, seat = divmod(task.number, groups.crew)
    group, direction = divmod(number, layout.directions)
    offsets, members = groups.offsets, groups.order[groups.bounds[group] : groups.bounds[group + 1]]
    first, last = span(Task(window[0], window[1], 0), length_of(offsets, members[0]))
    backwards = layout.reverse or direction == 1
    slot = number if groups.crew > 1 else task.worker
    crew = Crew(boards[number], seat, groups.crew)
    return Run(offsets, members, direction, backwards, first, last, slot, crew)


@inline
def length_of(offsets: HostArray, sequence: int) -> int:
    return offsets[sequence + 1] - offsets[sequence]


@inline
def count_live(run: Run, step: int) -> int:
    """How many of the run's sequences are longer than `step`."""
    low, high = 0, len(run.members)
    while low < high:
        middle = (low + high) >> 1
        if length_of(run.offsets, run.members[middle]) > step:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def row_of(run: Run, member: int, step: int) -> int:
    sequence = run.members[member]
    return run.offsets[sequence + 1] - 1 - step if run.backwards else run.offsets[sequence] + step


@inline
def units_of(part: int, parts: int, block: int, like: HostArray) -> Span:
    if parts == 1:
        return 0, block
    width = PANEL_VECTORS * lanes(like)
    first, last = span(Task(part, parts, 0), block // width)
    return first * width, last * width


@subroutine
def move_states(
    layout: Layout,
    run: Run,
    goal: int,
    parts: tuple[HostArray, HostArray],
    states: HostArray,
    fetch: bool,
) -> int:
    """As a phase of the crew, fetch or return the run's rows of h and c. Return the new goal.

    `states` has them joined and padded, in one buffer, or in two that the steps write in turn.
    """
    crew, cell_block = run.crew, layout.state_width - layout.out_block
    goal += crew.size
    part = first_part(crew, goal)
    while part != NO_PART:
        first, last = span(Task(part, crew.size, 0), len(run.members))
        for i in range(first, last):
            sequence, step = run.members[i], run.first_step
            if not fetch:
                step = max(step, min(length_of(run.offsets, sequence), run.last_step))
            h, c, state = parts[0][sequence], parts[1][sequence], states[step % len(states), i]
            if fetch:
                copy_padded(h, 0, len(h), state, 0, layout.out_block)
                copy_padded(c, 0, len(c), state, layout.out_block, cell_block)
            else:
                copy(state, 0, h, 0, len(h))
                copy(state, layout.out_block, c, 0, len(c))
        part = next_part(crew, goal, part)
    return goal
