"""Running a recursion over a batch, in launches short enough that Ctrl-C is noticed.

A `Team` can only pause between sequences. So the steps of long sequences are also cut into windows.
A recursion keeps its whole state in its tables, so the cuts change no bit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from nopad.cpu.jit import inline
from nopad.cpu.threads import Team
from nopad.tensors.arrays import HostArray
from nopad.tensors.offsets import to_lengths

_WINDOW_NANOSECONDS = 100_000_000


class Window(NamedTuple):
    """A sweeping kernel's second argument: the steps of each sequence to take now."""

    low: int
    high: int
    is_only: bool


class Rows(NamedTuple):
    """A sequence has the rows `[first, last)`, of which `[low, high)` are in the window."""

    first: int
    low: int
    high: int
    last: int


class Sweep:
    """A pass over all sequences, at about `step_nanoseconds` a row, on `workers` threads."""

    def __init__(self, offsets: HostArray, step_nanoseconds: float) -> None:
        rows = int(offsets[-1])
        self._team = Team(rows * step_nanoseconds)
        self._tasks = self._team.task_count(len(offsets) - 1)
        is_quick = rows * step_nanoseconds < _WINDOW_NANOSECONDS
        self._windows = windows(rows if is_quick else to_lengths(offsets).max(), step_nanoseconds)
        self.workers = self._team.size

    def run(self, kernel: Callable[..., None], *args: Any) -> None:
        """Call `kernel(task, window, *args)` for each window in turn."""
        for window in self._windows:
            self._team.run(kernel, self._tasks, window, *args)


def windows(steps: int, step_nanoseconds: float) -> list[Window]:
    steps, size = int(steps), int(_WINDOW_NANOSECONDS // step_nanoseconds) + 1
    return [Window(low, min(low + size, steps), steps <= size) for low in range(0, steps, size)]


@inline
def rows_in(window: Window, offsets: HostArray, sequence: int) -> Rows:
    first, last = offsets[sequence], offsets[sequence + 1]
    return Rows(first, min(first + window.low, last), min(first + window.high, last), last)
