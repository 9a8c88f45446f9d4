"""The lattice of CTC paths, which the loss sums over and the alignment searches.

L labels make L + 1 pairs of states: label i, and the blank before it. The last pair has only its
blank. A path may stay in a state, move to the next, or skip a blank between two different labels.
The distinct classes of a sequence are numbered as slots, with the blank in slot 0, so that work per
frame follows the labels and not the vocabulary.
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime.call import Call, allocate
from nopad.cpu.simd import lanes, load, store
from nopad.ops.rows.cpu.softmax import MARGIN, padded
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


class Batch(NamedTuple):
    logits: HostArray
    offsets: HostArray
    order: HostArray  # the longest first, so that threads end together
    most_frames: int
    labels: HostArray
    label_offsets: HostArray
    most_labels: int
    blank: int


class Lattice(NamedTuple):
    """One sequence's labels. Whole vectors can be read past the ends of the arrays."""

    labels: int
    slot_count: int
    classes: HostArray  # of each slot
    slots: HostArray  # of each label
    skips: HostArray  # -1 where a label may directly follow the one before, else 0


def batch_of(logits: HostArray, shape: Shape, labels: HostArray, cuts: Shape, blank: int) -> Batch:
    frames = shape.offsets, shape.order, shape.longest or 1
    return Batch(logits, *frames, labels, cuts.offsets, cuts.longest, blank)


@inline
def has_bad_label(batch: Batch) -> bool:
    labels, classes, found = batch.labels, batch.logits.shape[1], False
    for at in range(len(labels)):
        found |= (labels[at] < 0) | (labels[at] >= classes) | (labels[at] == batch.blank)
    return found


@inline
def allocate_lattices(call: Call, workers: int, batch: Batch) -> HostArray:
    """A row of room for each worker's `build_lattice`."""
    room = padded(3 * (batch.most_labels + MARGIN + 1) + batch.logits.shape[1])
    return allocate(call, (workers, room), np.int64)


@inline
def build_lattice(batch: Batch, sequence: int, room: HostArray) -> Lattice:
    labels = batch.labels[batch.label_offsets[sequence] : batch.label_offsets[sequence + 1]]
    size = len(labels) + MARGIN + 1
    arrays = room[:size], room[size : 2 * size], room[2 * size : 3 * size]
    count = _number_slots(labels, batch.blank, arrays, room[3 * size :])
    return Lattice(len(labels), count, *arrays)


@routine
def _number_slots(labels: HostArray, blank: int, arrays: Any, slot_of: HostArray) -> int:
    classes, slots, skips = arrays
    for at in range(len(classes)):
        classes[at], slots[at], skips[at] = blank, 0, 0
    count, previous = 1, blank
    for at in range(len(labels)):
        label = labels[at]
        # `slot_of` is never cleared: an entry counts only if `classes` agrees with it.
        slot = min(max(slot_of[label], 0), count)
        slot = slot if classes[slot] == label else count
        slots[at], slot_of[label], classes[slot] = slot, slot, label
        skips[at] = -int(label != previous)
        count, previous = max(count, slot + 1), label
    return count


@inline
def band(frame: int, frames_left: int, lowest: int, highest: int) -> tuple[int, int]:
    """The pairs that matter at `frame`, if a path must end in `[lowest, highest]`.

    A path gains at most one pair a frame. The range is widened to whole vectors; what the extra
    lanes compute never reaches a path.
    """
    width = lanes(np.float64)
    return max(0, lowest - frames_left) & -width, (min(frame, highest) + width) & -width


@inline
def copy_states(source: HostArray, target: HostArray, labels: int) -> None:
    """Copy the part that a sequence uses, of each row."""
    for part in range(len(source)):
        for at in range(0, min(labels + 3 * MARGIN, source.shape[1]), lanes(source)):
            store(target[part], at, load(source[part], at))
