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
            part = next_part(crew, goal)
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime.atomics import APART, fetch_add, read, relax, replace_if
from nopad.cpu.runtime.call import Call, allocate_zeros, stop_if_failed
from nopad.tensors.arrays import HostArray

NO_PART = -1
_DONE = 0
_PATIENCE = 24  # turns of a wait


class Crew(NamedTuple):
    """One member's view."""

    board: HostArray  # how many parts are done, then for each part the last goal that claimed it
    seat: int
    size: int
    call: Call


@inline
def new_boards(call: Call, crews: int, size: int) -> HostArray:
    """A board for each crew, for one job."""
    return allocate_zeros(call, (crews, (1 + size) * APART if size > 1 else 0), np.int64)


@inline
def first_part(crew: Crew, goal: int) -> int:
    """`goal` counts the parts of all phases up to and including this one."""
    return 0 if crew.size == 1 else _claim(crew, goal, False)


@inline
def next_part(crew: Crew, goal: int) -> int:
    """Report a part as finished and claim another, or else wait for the phase to end."""
    return NO_PART if crew.size == 1 else _claim(crew, goal, True)


@inline
def phase(crew: Crew, goal: int, work: Any, args: Any) -> int:
    """The loop above, for `work(part, parts, args)`. From the last goal, it returns its own."""
    goal += crew.size
    part = first_part(crew, goal)
    while part != NO_PART:
        work(part, crew.size, args)
        part = next_part(crew, goal)
    return goal


@routine
def _claim(crew: Crew, goal: int, has_finished: bool) -> int:
    # A part's results are published by its addition to _DONE. Nobody leaves a phase without having
    # acquired the last of those, so a claim orders nothing, and a stale look at one only fails.
    board, part = crew.board, crew.seat
    if (fetch_add(board, _DONE, 1) + 1 if has_finished else read(board, _DONE)) >= goal:
        return NO_PART
    spins = 0
    while read(board, _DONE) < goal:
        # A look at another's part takes its line away, so that waits until it seems to be absent.
        if (spins == 0 and not has_finished) or _PATIENCE <= spins < _PATIENCE + crew.size:
            claim = read(board, (1 + part) * APART)
            if claim < goal and replace_if(board, (1 + part) * APART, claim, goal):
                return part
            part = part + 1 if part + 1 < crew.size else 0
        else:
            relax(spins)
            stop_if_failed(crew.call)
        spins += 1
    return NO_PART
