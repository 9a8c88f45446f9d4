"""Cuts each utterance into pieces of whole frames, with about equally many cells that matter.

The cuts depend on that utterance alone. So do the sums that follow them.
"""

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros
from nopad.cpu.runtime.scheduler import Task, poll, run, team_for
from nopad.ops.transducer.cpu.cells import Batch, grid_of, is_negligible
from nopad.tensors.arrays import HostArray

# A piece: its utterance, its first frame and one past its last, and how many cells matter.
UTTERANCE, FIRST, LAST, CELLS = range(4)


@inline
def cut(call: Call, batch: Batch, tape: HostArray, most_cells: int) -> HostArray:
    """A piece passes `most_cells` by less than a frame's. Where nothing matters, there is none."""
    utterances = len(batch.order)
    counts = allocate_zeros(call, batch.frame_offsets[utterances], np.int64)
    run(team_for(call, tape.shape[1]), _count_cells, utterances, batch, tape, counts)
    pieces, made = allocate(call, (len(counts), 4), np.int64), 0
    for utterance in range(utterances):
        own = counts[batch.frame_offsets[utterance] : batch.frame_offsets[utterance + 1]]
        left = first = held = 0
        for frame in range(len(own)):
            left += own[frame]
        for frame in range(len(own)):
            held += own[frame]
            if held and held * ((left - 1) // most_cells + 1) >= left:
                piece = pieces[made]
                piece[UTTERANCE], piece[FIRST], piece[LAST] = utterance, first, frame + 1
                piece[CELLS] = held
                made, left, first, held = made + 1, left - held, frame + 1, 0
    return pieces[:made]


@inline
def _count_cells(task: Task, batch: Batch, tape: HostArray, counts: HostArray) -> None:
    grid = grid_of(batch, batch.order[task.number])
    for row in range(grid.frames):
        place, frame = grid.first_cell + row * grid.prefixes, row
        for prefix in range(grid.prefixes):
            matters = not is_negligible(tape, place + prefix, batch.least_share)
            counts[grid.first_frame + frame] += matters
            frame = frame - 1 if frame > 0 else grid.frames - 1
        poll(task, grid.prefixes)
