"""Edits by their kind, which the bit vectors of `distance` cannot tell."""

from typing import Any

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.scheduler import Task, poll, run, team_for
from nopad.tensors.arrays import HostArray

# An edit costs this, and a substitution 1 more. One minimum then finds the fewest edits, and among
# those the fewest substitutions.
_EDIT = 1 << 32


def count_edits(
    hypotheses: HostArray, offsets: HostArray, references: HostArray, reference_offsets: HostArray
) -> tuple[int, int]:
    """All edits, and the substitutions among them, summed over the pairs."""
    costs = np.empty(len(offsets) - 1, np.int64)
    _cost_batch((hypotheses, offsets, references, reference_offsets), costs)
    return int((costs // _EDIT).sum()), int((costs % _EDIT).sum())


@entry
def _cost_batch(call: Call, batch: Any, costs: HostArray) -> None:
    hypotheses, _, references, _ = batch
    columns, pairs = len(hypotheses), len(costs)
    team = team_for(call, 2.0 * columns * len(references) / max(pairs, 1))
    run(team, _cost_pair, pairs, batch, allocate(call, columns + pairs, np.int64), costs)


@inline
def _cost_pair(task: Task, batch: Any, rows: HostArray, costs: HostArray) -> None:
    hypotheses, offsets, references, reference_offsets = batch
    pair = task.number
    tokens, row = hypotheses[offsets[pair] : offsets[pair + 1]], rows[offsets[pair] + pair :]
    for column in range(len(tokens) + 1):
        row[column] = column * _EDIT
    for at in range(reference_offsets[pair], reference_offsets[pair + 1]):
        wanted, diagonal, cost = references[at], row[0], row[0] + _EDIT
        row[0] = cost
        for column in range(len(tokens)):
            above = row[column + 1]
            paired = diagonal + (0 if tokens[column] == wanted else _EDIT + 1)
            cost = min(min(paired, above + _EDIT), cost + _EDIT)
            row[column + 1], diagonal = cost, above
        poll(task, 2 * len(tokens))
    costs[pair] = row[len(tokens)]
