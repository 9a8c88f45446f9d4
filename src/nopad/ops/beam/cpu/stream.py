"""Prefix beam search of one sequence that arrives in chunks."""

import copy
import threading
from typing import Any

import numpy as np

from nopad.cpu.compiler.jit import inline, serial
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, entry
from nopad.ops.beam.cpu import prefixes, slots, steps
from nopad.ops.beam.cpu.beam import Found, Result, new_found, report
from nopad.ops.beam.cpu.slots import BEST_MARK, FRAMES, LABEL_MARK, MARKS, PREVIOUS, SIZE, Beam
from nopad.ops.beam.cpu.steps import Search
from nopad.ops.beam.cpu.words import NONE
from nopad.ops.ctc.checks import refuse_probable_chunk
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import check_pickle_version, check_shape

_PICKLE_VERSION = 2  # the first is in `prefixes`
_RESERVED_FRAMES = 1024  # room is made for the marks of so many frames at a time


class Stream:
    """One search that goes on. It drops dead marks, so its memory follows the labels found.

    Kernels run without the GIL and trust the state, so a lock guards every use of it.
    """

    def __init__(self, search: Search) -> None:
        self._search, self._width, self._lock = search, search.pruning.width, threading.Lock()
        self._classes: int | str = "classes"
        self._marks = np.empty((0, slots.mark_columns(search.scorer) + 1), np.int64)
        # It starts with the counts.
        self._room = memory.empty(slots.room_for(self._width, search.scorer), np.int64)
        _restart((self._room, self._marks, search))

    def feed(self, op: str, logits: HostArray) -> None:
        with self._lock:
            check_shape(op, "logits", logits, "frames", self._classes)
            refuse_probable_chunk(op, logits, is_first=self._room[FRAMES] == 0)
            self._classes = logits.shape[1]
            while len(logits := logits[_feed((self._room, self._marks, self._search), logits) :]):
                self._reserve(min(len(logits), _RESERVED_FRAMES))

    def best(self, n_best: int) -> list[Result]:
        with self._lock:
            longest = int(min(self._room[MARKS], self._room[FRAMES]))
            found = new_found(1, n_best, longest, self._search)
            _report((self._room, self._marks, self._search), found, longest)
        return found.of(0, longest)

    def _reserve(self, frames: int) -> None:
        used, columns = int(self._room[MARKS]), self._marks.shape[1]
        wanted = 2 * (used + self._width * frames)
        memory.check_fits(self._room.nbytes + 8 * columns * (wanted + used))
        marks = memory.empty((wanted, columns), np.int64)
        marks[:used] = self._marks[:used]
        self._marks = marks

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            marks = self._marks[: self._room[MARKS]]
            return _PICKLE_VERSION, self._search, self._classes, self._room.copy(), marks.copy()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version("stream", state[0], _PICKLE_VERSION)
        self._search, self._classes, self._room, self._marks = state[1:]
        self._width, self._lock = self._search.pruning.width, threading.Lock()

    def __deepcopy__(self, _: object) -> "Stream":
        """The search never changes, and its model may take gigabytes, so copies share it."""
        return copy.copy(self)

    def restarted(self) -> "Stream":
        return Stream(self._search)

    def resume(self, old: prefixes.Beam, classes: int | str) -> None:
        """Go on from where a pickle of release bd263b0 stopped."""
        size, marks, frames = old.counts.tolist()
        self._classes, self._marks = classes, np.pad(old.marks[:marks], [(0, 0), (0, 1)])
        scores, links = (part[frames % 2, :, :size].T.copy() for part in (old.scores, old.links))
        _resume((self._room, self._marks, self._search), scores, links, frames)


@inline
def _beam_of(state: Any) -> tuple[Beam, Search]:
    room, marks, search = state
    return slots.beam_in(room, marks, search.pruning.width, search.scorer), search


@serial
def _restart(state: Any) -> None:
    beam, search = _beam_of(state)
    steps.restart(beam, search.scorer)


@serial
def _resume(state: Any, scores: HostArray, links: HostArray, frames: int) -> None:
    beam, _ = _beam_of(state)
    beam.counts[SIZE] = beam.counts[slots.SLOTS] = len(scores)
    beam.counts[MARKS], beam.counts[FRAMES] = len(beam.marks), frames
    columns = BEST_MARK, slots.BLANK_MARK, LABEL_MARK, slots.LAST, slots.KEY, slots.PARENT_KEY
    for slot in range(len(scores)):
        beam.members[slot], beam.links[slot, slots.KEPT] = slot, frames
        beam.scores[slot, slots.BONUS] = 0
        for at in range(scores.shape[1]):
            beam.scores[slot, at] = scores[slot, at]
        for at in range(len(columns)):
            beam.links[slot, columns[at]] = links[slot, at]


@serial
def _report(state: Any, found: Found, end: int) -> None:
    beam, search = _beam_of(state)
    report(beam, search, found, 0, end)


@entry
def _feed(call: Call, state: Any, logits: HostArray) -> int:
    """Return how many frames it took before the marks needed more room."""
    beam, search = _beam_of(state)
    for first in range(0, len(logits), _RESERVED_FRAMES):
        frames = logits[first : first + _RESERVED_FRAMES]
        needed = len(frames) * search.pruning.width
        if beam.counts[MARKS] + needed > len(beam.marks):
            _drop_dead_marks(beam)
            # Keeping half of the room free makes the sweeps a constant cost per mark.
            if 2 * (beam.counts[MARKS] + needed) > len(beam.marks):
                return first
        steps.consume(call, beam, search, frames)
    return len(logits)


@inline
def _drop_dead_marks(beam: Beam) -> None:
    """Move the marks that the beam still reaches to the front."""
    marks, links, members = beam.marks[: beam.counts[MARKS]], beam.links, beam.members
    moved_to = marks.shape[1] - 1  # a column that only a stream's marks have
    for mark in range(len(marks)):
        marks[mark, moved_to] = NONE
    for rank in range(beam.counts[SIZE]):
        for kind in range(BEST_MARK, LABEL_MARK + 1):
            mark = links[members[rank], kind]
            while mark != NONE and marks[mark, moved_to] == NONE:
                marks[mark, moved_to], mark = 0, marks[mark, PREVIOUS]
    count = 0
    for mark in range(len(marks)):
        if marks[mark, moved_to] != NONE:
            previous = marks[mark, PREVIOUS]  # it is earlier, and so has already moved
            for column in range(moved_to):
                marks[count, column] = marks[mark, column]
            marks[count, PREVIOUS] = NONE if previous == NONE else marks[previous, moved_to]
            marks[mark, moved_to] = count
            count += 1
    for rank in range(beam.counts[SIZE]):
        for kind in range(BEST_MARK, LABEL_MARK + 1):
            if links[members[rank], kind] != NONE:
                links[members[rank], kind] = marks[links[members[rank], kind], moved_to]
    beam.counts[MARKS] = count
