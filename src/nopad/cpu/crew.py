"""A crew: tasks that work on one job together, in phases whose parts may run side by side.

A barrier would need every member to be running, which no thread pool promises. Here a member does
its own part of a phase, so that its data stay in its cache, and then any part that nobody has
begun. So any member alone can finish the job, and one that comes late only catches up.

    goal = 0
    for phase in phases:
        goal += crew.size
        part = first_part(crew, goal)
        while part != NO_PART:
            work(phase, part)
            part = next_part(crew, goal, part)
"""

from typing import NamedTuple

import numpy as np

from nopad.cpu.atomics import LINE, fetch_add, read, replace_if, wait_until
from nopad.cpu.jit import inline, subroutine
from nopad.tensors.arrays import HostArray

NO_PART = -1
_DONE = 0


class Crew(NamedTuple):
    """One member's view."""

    board: HostArray  # how many parts are done, then for each part the last goal that claimed it
    seat: int
    size: int


def new_boards(crews: int, size: int) -> HostArray:
    """A board for each crew. They must be zeroed again between jobs."""
    return np.zeros((crews, (1 + size) * LINE if size > 1 else 0), np.int64)


@subroutine
def next_part(crew: Crew, goal: int, finished: int) -> int:
    """Report a part as finished, if any, and claim another, or else wait for the phase to end.

    `goal` counts the parts of all phases up to and including this one.
    """
    if crew.size == 1:
        return 0 if finished == NO_PART else NO_PART
    done = read(crew.board, _DONE) if finished == NO_PART else fetch_add(crew.board, _DONE, 1) + 1
    if done >= goal:
        return NO_PART
    for turn in range(crew.seat, crew.seat + crew.size):
        part = turn if turn < crew.size else turn - crew.size
        claim = read(crew.board, (1 + part) * LINE)
        if claim < goal and replace_if(crew.board, (1 + part) * LINE, claim, goal):
            return part
    wait_until(crew.board, _DONE, goal)
    return NO_PART


@inline
def first_part(crew: Crew, goal: int) -> int:
    return next_part(crew, goal, NO_PART)
