"""The CTC loss of a batch, and the occupancy from which `gradient` works."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, run, team_for
from nopad.cpu.wide import Row
from nopad.ops.ctc.checks import as_slots, check_labels, refuse_probabilities
from nopad.ops.ctc.cpu import lattice as lattices, recursion
from nopad.ops.ctc.cpu.gradient import fill
from nopad.ops.ctc.cpu.lattice import Batch
from nopad.ops.ctc.cpu.recursion import Segment, advance, retreat, start_in_blank, tabulate
from nopad.ops.rows.cpu.softmax import MARGIN, SCALE, SHIFT, fill_all_norms, padded
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import SWALLOWS, refuse_finite_masks
from nopad.tensors.shape import Shape

# Above this, over all threads, a sequence is cut into segments, each recomputed from a checkpoint
# on the way back. The bits are the same either way.
_WORKSPACE_BYTES = 256 << 20
_FORWARD_ONLY_SEGMENT = 64  # with no way back, emissions need not outlive the cache
_FORWARD, _BACKWARD, _CHECKPOINTS = range(3)


class _Options(NamedTuple):
    normalize: bool
    zero_infinity: bool
    goes_back: bool
    budget: int


class _Workspace(NamedTuple):
    """Every array has a row for each worker."""

    segment: int
    lattices: HostArray
    emissions: HostArray
    trail_mantissas: HostArray
    trail_exponents: HostArray
    states: HostArray


def forward(
    logits: HostArray,
    shape: Shape,
    labels: HostArray,
    label_shape: Shape,
    blank: int,
    normalize: bool,
    zero_infinity: bool,
    slots: int,
) -> tuple[HostArray, HostArray, HostArray]:
    """Return the losses, and the norms and `(frames, slots)` occupancy that `backward` needs.

    The norms' SCALE is 0 throughout a sequence whose loss is infinite, and NaN where it is NaN.
    """
    slots = as_slots(slots, logits.shape[1], label_shape)
    losses = memory.empty(shape.sequences, logits.dtype)
    norms = memory.empty((len(logits), 2), np.float64)
    occupancy = memory.empty((len(logits), slots), logits.dtype)
    batch = lattices.batch_of(logits, shape, labels, label_shape, blank)
    options = _Options(normalize, zero_infinity, slots > 0, _WORKSPACE_BYTES)
    if not _sum_batch(batch, options, (losses, norms, occupancy if slots else None)):
        check_labels("ctc_loss", labels, label_shape.offsets, logits.shape[1], blank)
        refuse_probabilities("ctc_loss", logits, shape.offsets)
        if slots:  # the loss itself is right
            refuse_finite_masks("ctc_loss", -losses)
    return losses, norms, occupancy


@entry
def _sum_batch(call: Call, batch: Batch, options: _Options, results: Any) -> bool:
    """Return False at a bad label, if the logits may be probabilities, or at a huge loss."""
    flush_denormals(call)
    if lattices.has_bad_label(batch):
        return False
    logits, norms, sequences = batch.logits, results[1], len(batch.order)
    cells = len(logits) * (batch.most_labels + 16.0)
    team = team_for(call, 0.5 * logits.size + (3 if options.goes_back else 1) * cells)
    work = _allocate(call, min(team.size, max(sequences, 1)), batch, options)
    # Sequences fill their own norms, unless one is so long that other threads would wait for it.
    has_norms = not options.normalize or batch.most_frames * team.size > 1.5 * len(logits)
    if not options.normalize:
        for frame in range(len(norms)):
            norms[frame, SHIFT], norms[frame, SCALE] = 0, 1
    elif has_norms:
        fill_all_norms(call, logits, norms)
    run(team, _sum_paths, sequences, batch, options, has_norms, work, results)
    for sequence in range(sequences):
        if results[0][sequence] > SWALLOWS:
            return False
    return not _may_hold_probabilities(logits, batch.offsets)


@inline
def _may_hold_probabilities(logits: HostArray, offsets: HostArray) -> bool:
    """Whether some sequence starts with a frame in [0, 1]. Logits leave it at once."""
    for sequence in range(len(offsets) - 1):
        if offsets[sequence] < offsets[sequence + 1]:
            frame, at = logits[offsets[sequence]], 0
            while at < len(frame) and frame[at] >= 0 and frame[at] < 1.5:
                at += 1
            if at == len(frame):
                return True
    return False


@inline
def _allocate(call: Call, workers: int, batch: Batch, options: _Options) -> _Workspace:
    frames, pairs = batch.most_frames, padded(batch.most_labels + 1)
    table = 2 * min(padded(batch.logits.shape[1]), pairs)
    segment, trail, checkpoints = min(frames, _FORWARD_ONLY_SEGMENT), 0, 0
    if options.goes_back:
        affordable = options.budget // (workers * (8 * table + (8 + batch.logits.itemsize) * pairs))
        # Below the square root, checkpoints would outweigh the trail that they save.
        segment = min(frames, max(affordable, int(math.sqrt(2.0 * frames))))
        trail, checkpoints = segment * pairs, (frames - 1) // segment
    return _Workspace(
        segment,
        lattices.allocate_lattices(call, workers, batch),
        allocate(call, (workers, segment, table), np.float64),
        allocate(call, (workers, trail), batch.logits),
        allocate(call, (workers, trail), np.float64),
        allocate(call, (workers, _CHECKPOINTS + checkpoints, 4, pairs + 2 * MARGIN), np.float64),
    )


@inline
def _sum_paths(
    task: Task, batch: Batch, options: _Options, has_norms: bool, work: _Workspace, results: Any
) -> None:
    losses, all_norms, occupancy = results
    number, worker, segment = batch.order[task.number], task.worker, work.segment
    begin, end = batch.offsets[number], batch.offsets[number + 1]
    logits, norms, frames = batch.logits[begin:end], all_norms[begin:end], end - begin
    lattice = lattices.build_lattice(batch, number, work.lattices[worker])
    emissions, states = work.emissions[worker], work.states[worker]
    trail = Row(work.trail_mantissas[worker], work.trail_exponents[worker])

    start_in_blank(states[_FORWARD], lattice.labels, 0)
    has_nan = length = 0
    for first in range(0, frames, segment):
        part = Segment(first, min(first + segment, frames), frames)
        leaves_trail = options.goes_back and part.last == frames
        if options.goes_back and not leaves_trail:
            checkpoint = states[_CHECKPOINTS + first // segment]
            lattices.copy_states(states[_FORWARD], checkpoint, lattice.labels)
        scores = logits[first : part.last]
        has_nan |= tabulate(task, scores, norms[first:], has_norms, lattice, emissions)
        length = advance(task, lattice, part, emissions, states[_FORWARD], trail, leaves_trail)

    total = recursion.total_at_end(states[_FORWARD], lattice.labels)
    loss = _log_normalizer(norms) - (math.log(total[0]) + total[1] * math.log(2.0))
    losses[number] = np.nan if has_nan else loss
    loss = losses[number]  # it may have overflowed float32
    if not math.isfinite(loss):
        for frame in range(frames):
            norms[frame, SCALE] = 0 if math.isinf(loss) else np.nan
    if options.zero_infinity and loss == np.inf:
        losses[number] = 0
    sequence = logits, norms, lattice, segment, emissions, trail, length, states, total
    _unless_none(_fill_occupancy, occupancy, begin, task, sequence)


@traced
def _unless_none(function: Callable[..., None], first: Any, *rest: Any) -> None:
    """Choose by type, so that a loss without a gradient does not compile the way back."""
    if first is not None:
        function(first, *rest)


@inline
def _fill_occupancy(occupancy: HostArray, begin: int, task: Task, sequence: Any) -> None:
    """Go back through the segments. The last one's emissions and trail are still at hand."""
    logits, norms, lattice, segment, emissions, trail, length, states, total = sequence
    frames = len(logits)
    start_in_blank(states[_BACKWARD], lattice.labels, lattice.labels - 1)
    for index in range((frames - 1) // segment, -1, -1):
        first = index * segment
        part = Segment(first, min(first + segment, frames), frames)
        rows = occupancy[begin + first : begin + part.last]
        fill(rows, 0.0)
        if not norms[0, SCALE] > 0:
            continue
        if part.last < frames:
            tabulate(task, logits[first : part.last], norms[first:], True, lattice, emissions)
            checkpoint = states[_CHECKPOINTS + index]
            length = advance(task, lattice, part, emissions, checkpoint, trail, True)
        retreat(task, lattice, part, emissions, states[_BACKWARD], trail, length, total, rows)


@inline
def _log_normalizer(norms: HostArray) -> float:
    """The sum of `-log(SCALE)`, with one logarithm for many frames."""
    result, product = 0.0, 1.0
    for frame in range(len(norms)):
        product *= norms[frame, SCALE]
        if product < 1e-200:
            result, product = result - math.log(product), 1.0
    return result - math.log(product)
