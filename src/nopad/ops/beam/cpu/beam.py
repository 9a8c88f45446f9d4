"""Prefix beam search over a batch, and the results of any search."""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.scheduler import Task, run, team_for
from nopad.ops.beam.cpu import reading, slots, steps, words
from nopad.ops.beam.cpu.slots import ALIAS, PREVIOUS, TOTAL, Beam
from nopad.ops.beam.cpu.steps import Search, log_add
from nopad.ops.beam.cpu.words import NONE, SUMS
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

_FROM_FRAMES, _FROM_END = slots.NEXT_LABEL, slots.NEXT_BLANK  # columns that are idle between frames


class Found(NamedTuple):
    """The best hypotheses of each sequence. Their marks end where the sequence's frames do."""

    scores: HostArray  # (sequences, n_best, 1 + SUMS): from the frames, then a reading's sums
    contexts: HostArray  # (sequences, n_best, state): the model's, before the end mark
    lengths: HostArray  # (sequences, n_best), NONE where there are fewer hypotheses
    marks: HostArray  # (n_best, frames, columns)

    def of(self, sequence: int, end: int) -> list["Result"]:
        scores, contexts = self.scores[sequence].tolist(), self.contexts[sequence]
        return [
            Result(self.marks[rank, end - length : end], scores[rank], contexts[rank])
            for rank, length in enumerate(self.lengths[sequence].tolist())
            if length != NONE
        ]


class Result(NamedTuple):
    """One hypothesis of `Found`. Its arrays are views."""

    marks: HostArray
    scores: list[float]
    context: HostArray


def search_batch(
    logits: HostArray, shape: Shape, search: Search, n_best: int
) -> list[list[Result]]:
    found = new_found(shape.sequences, n_best, len(logits), search)
    _search_batch((logits, shape.offsets, shape.order), search, shape.longest, found)
    return [found.of(i, end) for i, end in enumerate(shape.offsets[1:].tolist())]


def new_found(sequences: int, n_best: int, frames: int, search: Search) -> Found:
    columns, state = slots.mark_columns(search.scorer), len(search.scorer.model.start)
    memory.check_fits(8 * n_best * ((2 + SUMS + state) * sequences + columns * frames))
    return Found(
        memory.empty((sequences, n_best, 1 + SUMS), np.float64),
        memory.empty((sequences, n_best, state), np.int32),
        memory.empty((sequences, n_best), np.int64),
        memory.empty((n_best, frames, columns), np.int64),
    )


@entry
def _search_batch(call: Call, batch: Any, search: Search, longest: int, found: Found) -> None:
    (logits, _, order), width = batch, search.pruning.width
    team = team_for(call, len(logits) * steps.nanoseconds_per_frame(width, logits.shape[1]))
    workers = min(team.size, len(order))
    rooms = allocate(call, (workers, slots.room_for(width, search.scorer)), np.int64)
    marks = allocate(call, (workers, longest * width, found.marks.shape[2]), np.int64)
    run(team, _search_sequence, len(order), batch, search, rooms, marks, found)


@inline
def _search_sequence(
    task: Task, batch: Any, search: Search, rooms: HostArray, marks: HostArray, found: Found
) -> None:
    logits, offsets, order = batch
    sequence = order[task.number]
    beam = slots.beam_in(
        rooms[task.worker], marks[task.worker], search.pruning.width, search.scorer
    )
    steps.restart(beam, search.scorer)
    steps.consume(task, beam, search, logits[offsets[sequence] : offsets[sequence + 1]])
    report(beam, search, found, sequence, offsets[sequence + 1])


@routine
def report(beam: Beam, search: Search, found: Found, sequence: int, end: int) -> None:
    """End the sequence, in a way that lets the search go on afterwards."""
    found.lengths[sequence], found.scores[sequence] = NONE, 0
    is_text, readings = words.reads_text(search.scorer), beam.readings
    count = _end_texts(beam, search.scorer) if is_text else beam.counts[slots.SIZE]
    for rank in range(min(count, len(found.marks))):
        slot, scores = beam.members[rank], found.scores[sequence, rank]
        scores[0] = beam.scores[slot, TOTAL]
        if is_text:
            if beam.ranks[0, rank] < beam.ranks[0, 0] - search.pruning.margin:
                return
            slot = beam.order[0, rank]
            row = reading.ended(search.scorer, readings, 2 * slot)
            scores[0] = beam.scores[slot, _FROM_FRAMES]
            for part in range(SUMS):
                scores[1 + part] = readings.sums[row, part]
            scores[1 + words.FROM_MODEL] += beam.scores[slot, _FROM_END]
            for at in range(found.contexts.shape[2]):
                found.contexts[sequence, rank, at] = readings.contexts[row, at]
        mark, at = beam.links[slot, slots.BEST_MARK], end
        while mark != NONE:
            at -= 1
            for column in range(found.marks.shape[2]):
                found.marks[rank, at, column] = beam.marks[mark, column]
            mark = beam.marks[mark, PREVIOUS]
        found.lengths[sequence, rank] = end - at


@inline
def _end_texts(beam: Beam, scorer: words.Scorer) -> int:
    """Rank the beam's distinct texts as candidates, and return how many there are."""
    scores, readings, order, count = beam.scores, beam.readings, beam.order[0], 0
    contexts, by_labels = readings.contexts, scorer.model.unit == words.SUBWORDS
    slots.clear_table(beam)
    for rank in range(beam.counts[slots.SIZE]):
        slot = beam.members[rank]
        row = reading.ended(scorer, readings, 2 * slot)
        if words.earned(readings, row) == -np.inf:
            continue
        beam.links[slot, ALIAS] = readings.places[row, words.TEXT]
        first = slot if by_labels else slots.enter(beam, ALIAS, slot)
        if first == slot:
            spare = contexts[len(contexts) - 1]
            ending = words.model_score(scorer, contexts[row], scorer.model.end, spare)
            scores[slot, _FROM_FRAMES], scores[slot, _FROM_END] = scores[slot, TOTAL], ending
            order[count], count = slot, count + 1
        else:
            scores[first, _FROM_FRAMES] = log_add(scores[first, _FROM_FRAMES], scores[slot, TOTAL])
    for at in range(count):
        slot = order[at]
        earned = words.earned(readings, reading.ended(scorer, readings, 2 * slot))
        beam.ranks[0, at] = scores[slot, _FROM_FRAMES] + scores[slot, _FROM_END] + earned
    slots.sort_candidates(beam.order, beam.ranks, count)
    kept = 0
    for at in range(count):
        slot = order[at]
        # A text's spellings have different scores from a model of subwords, so its best stands.
        is_new = not by_labels or slots.enter(beam, ALIAS, slot) == slot
        if is_new and (at == 0 or not beam.links[slot, slots.REVIVED]):
            order[kept], beam.ranks[0, kept] = slot, beam.ranks[0, at]
            kept += 1
    return kept
