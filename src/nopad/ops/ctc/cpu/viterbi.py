"""The best path through the CTC lattice, in far less memory than the lattice has cells.

The first sweep keeps only the states at the start of each segment of frames. The path is then
traced back a segment at a time. A path gains at most one pair a frame, so just a narrow cone below
its known end is recomputed, now with two bits per pair that record the moves.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.jit import inline, subroutine
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.scheduler import Task, poll, run, team_for
from nopad.cpu.simd import gather, lanes, load, mask_bits, maximum, shift_in, splat, store, where
from nopad.ops.ctc.checks import check_labels
from nopad.ops.ctc.cpu import lattice as lattices
from nopad.ops.ctc.cpu.lattice import Batch, Lattice, band
from nopad.ops.rows.cpu.softmax import MARGIN, SCALE, SHIFT, fill_all_norms, padded
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

_SHORTEST_SEGMENT = 1024
_BLANKS, _LABELS = 0, 1
_NO_PATH = -1


class _Workspace(NamedTuple):
    segment: int
    norms: HostArray
    failed: HostArray  # of each sequence
    # The rest have a row for each worker.
    lattices: HostArray
    emissions: HostArray  # of one frame's slots
    states: HostArray  # at the start of each segment, and at the end
    moves: HostArray  # per frame and vector, a byte of lanes for the blanks and one for the labels


def align_where_possible(
    logits: HostArray, shape: Shape, labels: HostArray, label_shape: Shape, blank: int
) -> tuple[tuple[HostArray, HostArray, HostArray, HostArray], dict[int, str]]:
    """Return the path, scores, spans and confidences, and why any sequence's are left unset."""
    offsets, failed = label_shape.offsets, np.zeros(shape.sequences, np.int8)
    path, spans = memory.empty(len(logits), np.int64), memory.empty((len(labels), 2), np.int64)
    scores = memory.empty(shape.sequences, logits.dtype)
    found = path, scores, spans, memory.empty(len(labels), logits.dtype)
    batch = lattices.batch_of(logits, shape, labels, label_shape, blank)
    if not _align_batch(batch, found, failed, _SHORTEST_SEGMENT):
        check_labels("ctc_align", labels, offsets, logits.shape[1], blank)
    return found, {
        bad: _why_no_path(shape.lengths[bad], labels[offsets[bad] : offsets[bad + 1]])
        for bad in failed.nonzero()[0].tolist()
    }


def _why_no_path(frames: int, labels: HostArray) -> str:
    needed = len(labels) + np.count_nonzero(labels[1:] == labels[:-1])
    if needed > frames:
        return f"its {len(labels)} labels need {needed} frames, but it has {frames}"
    return "every path meets a score of -inf"


@entry
def _align_batch(
    call: Call, batch: Batch, found: Any, failed: HostArray, shortest_segment: int
) -> bool:
    """Return False at a bad label."""
    if lattices.has_bad_label(batch):
        return False
    logits, sequences = batch.logits, len(batch.order)
    frames, labels = batch.most_frames, batch.most_labels
    # Checkpoints take frames * labels / segment, and moves segment**2: the cube root balances them.
    segment = min(frames, max(shortest_segment, int(math.pow(float(frames) * labels, 1 / 3))))
    pairs, segments = padded(labels + 1), (frames - 1) // segment + 1
    cone = min(pairs, padded(segment) + 2 * MARGIN)
    team = team_for(call, len(logits) * (labels + 32.0))
    workers = min(team.size, sequences)
    work = _Workspace(
        segment,
        allocate(call, (len(logits), 2), np.float64),
        failed,
        lattices.allocate_lattices(call, workers, batch),
        allocate(call, (workers, pairs), np.float64),
        allocate(call, (workers, segments + 1, 2, MARGIN + pairs), np.float64),
        allocate(call, (workers, segment, cone // lanes(np.float64)), np.uint16),
    )
    fill_all_norms(call, logits, work.norms)
    run(team, _find_path, sequences, batch, work, found)
    return True


@inline
def _find_path(task: Task, batch: Batch, work: _Workspace, found: Any) -> None:
    paths, scores, spans, confidences = found
    sequence, worker, segment = batch.order[task.number], task.worker, work.segment
    begin, end = batch.offsets[sequence], batch.offsets[sequence + 1]
    logits, norms, path = batch.logits[begin:end], work.norms[begin:end], paths[begin:end]
    lattice = lattices.build_lattice(batch, sequence, work.lattices[worker])
    emissions, states, moves = work.emissions[worker], work.states[worker], work.moves[worker]
    labels, segments = lattice.labels, (len(path) + segment - 1) // segment
    for part in range(2):
        states[0, part, : labels + 3 * MARGIN] = -np.inf
    states[0, _BLANKS, MARGIN] = 0

    goal = 0, labels - 1, labels
    for index in range(segments):
        first, last = index * segment, min((index + 1) * segment, len(path))
        frames = logits[first:last], norms[first:last], first
        goal = len(path) - last, labels - 1, labels
        lattices.copy_states(states[index], states[index + 1], labels)
        _sweep(task, lattice, frames, goal, emissions, states[index + 1], moves, last == len(path))
    state = _best_ending(states[segments], labels)
    work.failed[sequence] = state == _NO_PATH
    if state == _NO_PATH:
        return
    for index in range(segments - 1, -1, -1):
        first, last = index * segment, min((index + 1) * segment, len(path))
        if last < len(path):  # the last segment's moves are still at hand
            frames = logits[first:last], norms[first:last], first
            goal = 0, state // 2, state // 2
            _sweep(task, lattice, frames, goal, emissions, states[index], moves, True)
        state = _trace_back(lattice, first, goal, moves, state, path[:last])

    first = batch.label_offsets[sequence]
    scores[sequence] = _describe(lattice, logits, norms, path, (spans[first:], confidences[first:]))


@subroutine
def _sweep(
    task: Task,
    lattice: Lattice,
    frames: tuple[HostArray, HostArray, int],
    goal: tuple[int, int, int],
    emissions: HostArray,
    states: HostArray,
    moves: HostArray,
    record: bool,
) -> None:
    """Move `states` through logits with their norms and the number of their first frame.

    Paths must reach `goal`: so many frames after these, a pair from a lowest to a highest.
    """
    (logits, norms, first), (frames_after, lowest, highest) = frames, goal
    blanks, labels, width = states[_BLANKS], states[_LABELS], lanes(states)
    for frame in range(len(logits)):
        for at in range(0, lattice.slot_count, width):
            scores = gather(logits[frame], 0, lattice.classes, at, states) - norms[frame, SHIFT]
            # A frame with NaN favours no class, so that a path still exists.
            store(emissions, at, where(norms[frame, SCALE] > 0, scores, 0))
        low, high = band(first + frame, frames_after + len(logits) - 1 - frame, lowest, highest)
        blank_emission, before = splat(emissions[0], states), load(labels, MARGIN + low - width)
        for at in range(low, high, width):
            blank, label = load(blanks, MARGIN + at), load(labels, MARGIN + at)
            neighbour, before = shift_in(before, label), label
            into_blank = maximum(neighbour, blank)
            entering = where(load(lattice.skips, at) < 0, into_blank, blank)
            emission = gather(emissions, 0, lattice.slots, at, states)
            store(blanks, MARGIN + at, into_blank + blank_emission)
            store(labels, MARGIN + at, maximum(entering, label) + emission)
            if record:
                moved = mask_bits(neighbour > blank) | mask_bits(entering > label) << 8
                moves[frame, (at - low) // width] = moved
        poll(task, high - low + 32)


@inline
def _best_ending(states: HostArray, labels: int) -> int:
    blank, label = states[_BLANKS, MARGIN + labels], states[_LABELS, MARGIN + labels - 1]
    if label > blank:
        return 2 * labels - 1
    return 2 * labels if blank > -np.inf else _NO_PATH


@inline
def _trace_back(
    lattice: Lattice, first: int, goal: Any, moves: HostArray, state: int, path: HostArray
) -> int:
    """Write the states of `path[first:]`, given the last, and return the one before.

    State 2i is the blank of pair i, and 2i + 1 its label.
    """
    last, width = len(path), lanes(np.float64)
    for frame in range(last - 1, first - 1, -1):
        path[frame], pair = state, state // 2
        low, _ = band(frame, last - 1 - frame, goal[1], goal[2])
        moved = int(moves[frame - first, (pair - low) // width]) >> pair % width
        blank_moved, label_moved = moved & 1, moved >> 8 & 1
        if state % 2 == 0:
            state -= blank_moved
        elif label_moved:
            state -= 1 + (blank_moved & lattice.skips[pair])
    return state


@inline
def _describe(
    lattice: Lattice, logits: HostArray, norms: HostArray, path: HostArray, per_label: Any
) -> float:
    """Turn a path's states into classes, fill in its labels' results, and return its score."""
    (spans, confidences), total, in_span, following = per_label, 0.0, 0.0, -1
    for frame in range(len(path) - 1, -1, -1):
        state = path[frame]
        label, in_label = state // 2, state % 2 == 1
        path[frame] = chosen = lattice.classes[lattice.slots[label] if in_label else 0]
        score = logits[frame, chosen] - norms[frame, SHIFT] + math.log(norms[frame, SCALE])
        total += score
        if in_label:
            if state != following:
                spans[label, 1], in_span = frame + 1, 0.0
            spans[label, 0], in_span = frame, in_span + math.exp(score)
            confidences[label] = in_span / (spans[label, 1] - frame)
        following = state
    return total
