"""The options of a call, and which keys they let each query see, worked out on the host."""

from typing import NamedTuple

import numpy as np

from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

UNLIMITED = 1 << 40  # longer than any sequence, and far from overflow


class Options(NamedTuple):
    before: int  # how many keys a query sees before its own position
    after: int
    chunk: int  # 0 for none
    align: str | None
    scale: float
    dropout: float


class Sight(NamedTuple):
    """For each query, in rows of the keys: where it stands, and the range that it sees."""

    own: HostArray
    first: HostArray
    end: HostArray


def sight_of(
    queries: Shape, keys: Shape, before: int, after: int, chunk: int, align: str | None
) -> Sight:
    ids = queries.sequence_ids
    start, count = keys.offsets[ids], keys.lengths[ids]
    own = queries.positions + (count - queries.lengths[ids] if align == "end" else 0)
    end = own + after + 1
    if chunk:
        end = np.minimum(end, (own // chunk + 1) * chunk)
    return Sight(start + own, start + (own - before).clip(0, count), start + end.clip(0, count))
