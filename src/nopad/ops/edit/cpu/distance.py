"""Edit distance by Myers's bit-vector method (1999).

Neighbouring cells of the usual table differ by -1, 0 or 1, so 64 rows of a column fit two words.
The table is filled in stripes of 64 reference tokens. Matches are found by vector comparison, so
tokens may be any integers and need no alphabet.
"""

from typing import Any

import numpy as np

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.scheduler import Task, poll, run, team_for
from nopad.cpu.simd import lanes, load, mask_bits
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

_STRIPE = 64


def levenshtein(
    hypotheses: HostArray, shape: Shape, references: HostArray, reference_shape: Shape
) -> HostArray:
    distances = memory.empty(shape.sequences, np.int64)
    batch = hypotheses, shape.offsets, references, reference_shape.offsets, shape.order
    _measure_batch(batch, distances)
    return distances


@entry
def _measure_batch(call: Call, batch: Any, distances: HostArray) -> None:
    hypotheses, _, references, _, _ = batch
    columns, pairs = len(hypotheses), len(distances)
    team = team_for(call, 0.2 * columns * (len(references) / max(pairs, 1) + 20))
    run(team, _measure_pair, pairs, batch, allocate(call, columns, np.int8), distances)


@inline
def _measure_pair(task: Task, batch: Any, all_rises: HostArray, distances: HostArray) -> None:
    hypotheses, offsets, references, reference_offsets, order = batch
    pair = order[task.number]
    first, last = offsets[pair], offsets[pair + 1]
    reference = references[reference_offsets[pair] : reference_offsets[pair + 1]]
    rises = all_rises[first:last]  # from each column to the next, in the last row done
    rises[:] = 1
    for top in range(0, len(reference), _STRIPE):
        _fill_stripe(reference[top : top + _STRIPE], hypotheses[first:last], rises)
        poll(task, 10 * len(rises))
    distance = len(reference)
    for column in range(len(rises)):
        distance += rises[column]
    distances[pair] = distance


@traced
def _next_column(up: Any, down: Any, matches: Any, rise: Any, bottom: Any) -> tuple[Any, Any, Any]:
    """Bit i of `up` or `down` says that row i is one more or one less than the row above.

    `rise` is the step from the last column to this one, above the stripe. Return the new words, and
    the same step at row `bottom`. It is traced because Numba's signed addition may not wrap.
    """
    enters_up, enters_down = (rise + 1) >> 1, rise >> 63
    seeds = matches | enters_down
    level = (((seeds & up) + up) ^ up) | seeds
    rose, fell = down | ~(level | up), up & level
    rise = (rose >> bottom & 1) - (fell >> bottom & 1)
    rose, fell, kept = rose << 1 | enters_up, fell << 1 | enters_down, matches | down
    return fell | ~(kept | rose), rose & kept, rise


@inline
def _fill_stripe(stripe: HostArray, tokens: HostArray, rises: HostArray) -> None:
    up, down = -1, 0
    for column in range(len(tokens)):
        matches = 0  # bits past the stripe's end are never read, nor carried downwards
        for at in range(0, len(stripe), lanes(stripe)):
            matches |= mask_bits(load(stripe, at, len(stripe) - at) == tokens[column]) << at
        rise = int(rises[column])
        up, down, rises[column] = _next_column(up, down, matches, rise, len(stripe) - 1)
