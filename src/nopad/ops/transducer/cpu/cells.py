"""Lists of cells, and the steps between a cell's logits and its place on the `tape`."""

from typing import NamedTuple

import numpy as np

from nopad.cpu.jit import inline, routine
from nopad.ops.rows.cpu import softmax
from nopad.ops.rows.cpu.indices import search
from nopad.ops.transducer.tape import BLANK, LABEL, NO_LABEL, REST, SHIFT
from nopad.tensors.arrays import HostArray

BLOCK = 96  # cells in a list: whole tiles of the product, whose operand then stays in L2
# A listed cell: where it is on the tape, its frame and its prefix, and the label that follows.
PLACE, FRAME, PREFIX, NEXT = range(FIELDS := 4)


class Batch(NamedTuple):
    frame_offsets: HostArray
    label_offsets: HostArray
    cell_offsets: HostArray
    order: HostArray  # the most frames first
    labels: HostArray
    blank: int
    least_share: float


class Grid(NamedTuple):
    """One utterance, and where its cells, frames and prefixes begin in the batch."""

    first_cell: int
    first_frame: int
    first_prefix: int
    frames: int
    prefixes: int
    labels: HostArray


@inline
def grid_of(batch: Batch, utterance: int) -> Grid:
    frame, label = batch.frame_offsets[utterance], batch.label_offsets[utterance]
    labels = batch.labels[label : batch.label_offsets[utterance + 1]]
    frames = batch.frame_offsets[utterance + 1] - frame
    return Grid(
        batch.cell_offsets[utterance], frame, label + utterance, frames, len(labels) + 1, labels
    )


@inline
def is_negligible(tape: HostArray, place: int, least_share: float) -> bool:
    """NaN is not."""
    return tape[BLANK, place] + tape[LABEL, place] < least_share


@inline
def list_cells(
    grid: Grid, first: int, last: int, tape: HostArray, least_share: float, cells: HostArray
) -> tuple[int, int]:
    """Fill `cells` from the grid's cells `first` to `last`, and return how many, and the next.

    It leaves out those with less than `least_share`. If that is 0, it does not read the tape.
    """
    frame, prefix = divmod(first, grid.prefixes)
    row, count = (frame + prefix) % grid.frames, 0
    while first < last and count < len(cells):
        place = grid.first_cell + row * grid.prefixes + prefix
        if least_share == 0 or not is_negligible(tape, place, least_share):
            cells[count, PLACE], cells[count, FRAME], cells[count, PREFIX] = place, frame, prefix
            cells[count, NEXT] = grid.labels[prefix] if prefix < len(grid.labels) else NO_LABEL
            count += 1
        first, prefix, row = first + 1, prefix + 1, row + 1 if row + 1 < grid.frames else 0
        if prefix == grid.prefixes:
            frame, prefix, row = frame + 1, 0, frame + 1
    return count, first


@inline
def list_next(
    batch: Batch, first: int, last: int, tape: HostArray, room: HostArray
) -> tuple[int, HostArray]:
    """The utterance of the batch's cell `first`, and a list of its cells from there to `last`."""
    utterance = search(batch.cell_offsets, 1, len(batch.order), first + 1) - 1
    grid, end = grid_of(batch, utterance), min(last, batch.cell_offsets[utterance + 1])
    count, _ = list_cells(grid, first - grid.first_cell, end - grid.first_cell, tape, 0.0, room)
    return utterance, room[:count]


@routine
def record(
    logits: HostArray, cells: HostArray, blank: int, norms: HostArray, tape: HostArray
) -> None:
    """Put each listed cell's numbers on the tape, from its row of `logits`. `norms` is scratch."""
    some = softmax.frames_per_block(logits)
    for first in range(0, len(cells), some):
        last = min(first + some, len(cells))
        softmax.fill_norms(logits[first:last], norms[first:])
        for i in range(first, last):
            place, label = cells[i, PLACE], cells[i, NEXT]
            tape[SHIFT, place] = norms[i, softmax.SHIFT]
            tape[REST, place] = 1 / norms[i, softmax.SCALE] - 1
            tape[BLANK, place] = logits[i, blank]
            tape[LABEL, place] = -np.inf if label == NO_LABEL else logits[i, label]


@inline
def fill_slopes(
    scores: HostArray,
    first_class: int,
    cell: HostArray,
    blank: int,
    tape: HostArray,
    weight: float,
    out: HostArray,
) -> None:
    """The gradient of `weight` times the loss at some of a cell's logits. `out` may be `scores`."""
    place, size = cell[PLACE], len(scores)
    by_blank, by_label = weight * tape[BLANK, place], weight * tape[LABEL, place]
    shift, factor = tape[SHIFT, place], (by_blank + by_label) / (1 + tape[REST, place])
    softmax.fill_softmax(scores, shift, factor, out)
    if 0 <= blank - first_class < size:
        out[blank - first_class] -= by_blank
    if 0 <= cell[NEXT] - first_class < size:
        out[cell[NEXT] - first_class] -= by_label
