"""What a task of the time loop needs to know about its run: which rows, and which units."""

from typing import NamedTuple

from nopad.cpu.crew import Crew
from nopad.cpu.gemm import PANEL_VECTORS
from nopad.cpu.jit import inline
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


@inline
def fetch_state(layout: Layout, h: HostArray, c: HostArray, state: HostArray) -> None:
    """Join a sequence's `h` and `c`, padded."""
    copy_padded(h, 0, len(h), state, 0, layout.out_block)
    copy_padded(c, 0, len(c), state, layout.out_block, layout.state_width - layout.out_block)


@inline
def return_state(layout: Layout, state: HostArray, h: HostArray, c: HostArray) -> None:
    copy(state, 0, h, 0, len(h))
    copy(state, layout.out_block, c, 0, len(c))
