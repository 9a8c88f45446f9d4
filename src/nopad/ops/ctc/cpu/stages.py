"""Sharing out sequences whose work is serial, and may take minutes.

A kernel cuts a sequence's work into stages, and keeps what passes between them in one row of its
scratch arrays. Most sequences run all their stages as one task. Slow ones go a stage per call, so
that Ctrl-C is noticed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.launch import Task
from nopad.cpu.threads import Team
from nopad.tensors.arrays import HostArray

STAGE_NANOSECONDS = 200_000_000
_EVERY_STAGE = -1


class Turn(NamedTuple):
    """A staged kernel's second argument."""

    sequences: HostArray
    stage: int


class Schedule:
    """The order of sequences that take about `nanoseconds` each. Scratch needs `rows` rows."""

    def __init__(self, nanoseconds: HostArray) -> None:
        self._team = Team(float(nanoseconds.sum()))
        self._order = (-nanoseconds).argsort()  # the longest first, so that threads end together
        self._slow = int(np.count_nonzero(nanoseconds > STAGE_NANOSECONDS))
        self._quick_groups = self._group(nanoseconds)
        self.rows = max(1, min(self._team.size, len(nanoseconds)))

    def run(self, kernel: Callable[..., None], stages: int, *args: Any) -> None:
        """Call `kernel(task, turn, *args)` until all have had their stages, `stages` at most."""
        slow = self._order[: self._slow]
        for first in range(0, len(slow), self.rows):
            group = slow[first : first + self.rows]
            for stage in range(stages):
                self._team.run(kernel, len(group), Turn(group, stage), *args)
        for group in self._quick_groups:
            self._team.run(kernel, len(group), Turn(group, _EVERY_STAGE), *args)

    def _group(self, nanoseconds: HostArray) -> list[HostArray]:
        """Cut the quick sequences by cost, since a team takes its tasks to be equal."""
        quick, budget = self._order[self._slow :], 4 * self._team.size * STAGE_NANOSECONDS
        if nanoseconds.sum() <= budget:
            return [quick]
        turns = np.cumsum(nanoseconds[quick]) // budget
        return np.split(quick, np.flatnonzero(np.diff(turns)) + 1)


@inline
def assignment(task: Task, turn: Turn) -> tuple[int, int]:
    """A task's sequence, and its row of scratch."""
    return turn.sequences[task.number], task.worker if turn.stage == _EVERY_STAGE else task.number


@inline
def due(turn: Turn, stages: int) -> range:
    """Which of a sequence's stages to run now."""
    if turn.stage == _EVERY_STAGE:
        return range(stages)
    return range(turn.stage, min(turn.stage + 1, stages))


@inline
def count_segments(size: int, segment: int) -> int:
    """An empty sequence has a segment too, in which its result is written."""
    return max(1, (size + segment - 1) // segment)
