"""Taking the padding out of bags, so that no kernel tests for it or reads its row."""

import numpy as np

from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, entry
from nopad.ops.rows.cpu.long_loops import poll_at
from nopad.ops.rows.cpu.row_sums import Terms
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


def real_terms(
    ids: HostArray, shape: Shape, weights: HostArray | None, padding: int | None
) -> Terms:
    if padding is None:
        return Terms(shape.offsets, ids, weights)
    offsets, kept = memory.empty(shape.sequences + 1, np.int64), memory.empty(len(ids), np.int64)
    _drop(ids, shape.offsets, padding, kept, offsets)
    weights = None if weights is None else weights.compress(ids != padding)
    return Terms(offsets, kept[: offsets[-1]], weights)


@entry
def _drop(
    call: Call, ids: HostArray, offsets: HostArray, padding: int, kept: HostArray, ends: HostArray
) -> None:
    count = ends[0] = 0
    for bag in range(len(offsets) - 1):
        for at in range(offsets[bag], offsets[bag + 1]):
            kept[count] = ids[at]  # with no branch: the next id overwrites padding
            count += ids[at] != padding
            poll_at(call, at, 1)
        ends[bag + 1] = count
        poll_at(call, bag, 2)
