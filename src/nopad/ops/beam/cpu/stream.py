"""Prefix beam search of one sequence that arrives in chunks."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from nopad.cpu.jit import inline, serial
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, entry
from nopad.ops.beam.cpu import slots, steps, words
from nopad.ops.beam.cpu.beam import Found, Result, new_found, report
from nopad.ops.beam.cpu.slots import BEST_MARK, FRAMES, LABEL_MARK, MARKS, PREVIOUS, SIZE, Beam
from nopad.ops.beam.cpu.snapshot import Snapshot, empty_snapshot
from nopad.ops.beam.cpu.steps import Search
from nopad.ops.beam.cpu.words import NONE
from nopad.ops.ctc.checks import refuse_probable_chunk
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import check_shape

_RESERVED_FRAMES = 1024  # room is made for the marks of so many frames at a time


class Stream:
    """One search that goes on. It drops dead marks, so its memory follows the labels found.

    Kernels run without the GIL and trust the state, so a lock guards every use of it.
    """

    def __init__(self, search: Search) -> None:
        self.search, self._width, self._lock = search, search.pruning.width, threading.Lock()
        self._classes: int | None = None
        self._marks = np.empty((0, slots.mark_columns(search.scorer) + 1), np.int64)
        # It starts with the counts.
        self._room = memory.empty(slots.room_for(self._width, search.scorer), np.int64)
        _restart(self._state)

    @property
    def _state(self) -> tuple[HostArray, HostArray, Search]:
        return self._room, self._marks, self.search

    def feed(self, op: str, logits: HostArray) -> None:
        with self._lock:
            check_shape(op, "logits", logits, "frames", self._classes or "classes")
            refuse_probable_chunk(op, logits, is_first=self._room[FRAMES] == 0)
            self._classes = logits.shape[1]
            while len(logits := logits[_feed(self._state, logits) :]):
                self._reserve(min(len(logits), _RESERVED_FRAMES))

    def best(self, n_best: int) -> list[Result]:
        with self._lock:
            longest = int(min(self._room[MARKS], self._room[FRAMES]))
            found = new_found(1, n_best, longest, self.search)
            _report(self._state, found, longest)
        return found.of(0, longest)

    def take_settled(self, find_cut: Callable[[HostArray], int]) -> tuple[HostArray, int]:
        """Return the marks that all prefixes share and the cut among them, and forget those before.

        `find_cut` gives 0 or an index into their labels. Prefixes that cannot win are dropped
        first, or an early near tie would stay open for ever.
        """
        with self._lock:
            self._resume(self._snapshot().without_outdone())
            snapshot = self._snapshot()
            shared = snapshot.marks[: snapshot.count_shared()]
            self._resume(snapshot.without_first(cut := find_cut(shared[:, slots.LABEL])))
        return shared, cut

    def stored(self) -> dict[str, Any]:
        """The state as plain values. Streams that took the same frames give the same."""
        with self._lock:
            is_text = words.reads_text(self.search.scorer)
            return {"classes": self._classes, **self._snapshot().by_name(is_text=is_text)}

    @classmethod
    def from_stored(cls, search: Search, stored: dict[str, Any]) -> "Stream":
        """Undo `stored`. If that lacks the readings of the texts, they are read from the labels."""
        stream = cls(search)
        snapshot = empty_snapshot(len(stored["total"]), len(stored["label"]), search.scorer)
        stream._classes = stored["classes"]
        stream._resume(snapshot := snapshot.filled(stored))
        if words.reads_text(search.scorer) and "context" not in stored:
            for slot in range(len(snapshot.scores)):
                _read_again(stream._state, slot, snapshot.labels_of(slot))
        return stream

    def _snapshot(self) -> Snapshot:
        _sweep(self._state)
        size, marks, frames = self._room[[SIZE, MARKS, FRAMES]].tolist()
        snapshot = empty_snapshot(size, marks, self.search.scorer)._replace(frames=frames)
        snapshot.marks[:] = self._marks[:marks, :-1]
        _copy_out(self._state, snapshot)
        return snapshot

    def _resume(self, snapshot: Snapshot) -> None:
        marks = np.zeros((len(snapshot.marks), self._marks.shape[1]), np.int64)
        marks[:, :-1] = snapshot.marks
        _copy_in((room := self._room.copy(), marks, self.search), snapshot)
        self._room, self._marks = room, marks  # together, so that Ctrl-C leaves a whole state

    def _reserve(self, frames: int) -> None:
        used, columns = int(self._room[MARKS]), self._marks.shape[1]
        wanted = 2 * (used + self._width * frames)
        memory.check_fits(self._room.nbytes + 8 * columns * (wanted + used))
        marks = memory.empty((wanted, columns), np.int64)
        marks[:used] = self._marks[:used]
        self._marks = marks


@inline
def _beam_of(state: Any) -> tuple[Beam, Search]:
    room, marks, search = state
    return slots.beam_in(room, marks, search.pruning.width, search.scorer), search


@serial
def _restart(state: Any) -> None:
    beam, search = _beam_of(state)
    steps.restart(beam, search.scorer)


@serial
def _sweep(state: Any) -> None:
    _drop_dead_marks(_beam_of(state)[0])


@inline
def _copy_row(source: HostArray, row: int, target: HostArray, to: int) -> None:
    for at in range(source.shape[1]):
        target[to, at] = source[row, at]


@serial
def _copy_out(state: Any, snapshot: Snapshot) -> None:
    beam, _ = _beam_of(state)
    for rank in range(len(snapshot.scores)):
        slot = beam.members[rank]
        _copy_row(beam.scores, slot, snapshot.scores, rank)
        _copy_row(beam.links, slot, snapshot.links, rank)
        _copy_row(beam.readings.places, 2 * slot, snapshot.places, rank)
        _copy_row(beam.readings.sums, 2 * slot, snapshot.sums, rank)
        _copy_row(beam.readings.contexts, 2 * slot, snapshot.contexts, rank)


@serial
def _copy_in(state: Any, snapshot: Snapshot) -> None:
    beam, _ = _beam_of(state)
    counts, readings = beam.counts, beam.readings
    counts[SIZE] = counts[slots.SLOTS] = len(snapshot.scores)
    counts[MARKS], counts[FRAMES], counts[slots.SPARES] = len(beam.marks), snapshot.frames, 0
    for slot in range(len(snapshot.scores)):
        _copy_row(snapshot.scores, slot, beam.scores, slot)
        _copy_row(snapshot.links, slot, beam.links, slot)
        _copy_row(snapshot.places, slot, readings.places, 2 * slot)
        _copy_row(snapshot.sums, slot, readings.sums, 2 * slot)
        _copy_row(snapshot.contexts, slot, readings.contexts, 2 * slot)
        beam.members[slot], beam.links[slot, slots.KEPT] = slot, snapshot.frames
        readings.places[2 * slot + 1, words.LETTERS] = NONE


@serial
def _read_again(state: Any, slot: int, labels: HostArray) -> None:
    beam, search = _beam_of(state)
    spare, links = beam.counts[SIZE], beam.links
    # Two slots take turns, so that the last label lands in `slot`.
    source, target = (spare, slot) if len(labels) % 2 else (slot, spare)
    words.begin(search.scorer, beam.readings, source)
    links[source, slots.KEY] = 0
    for at in range(len(labels)):
        bonus, key = steps.read_label(beam, search.scorer, source, labels[at], target)
        beam.scores[target, slots.BONUS], links[target, slots.KEY] = bonus, key
        links[target, slots.PARENT_KEY] = links[source, slots.KEY]
        source, target = target, source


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
