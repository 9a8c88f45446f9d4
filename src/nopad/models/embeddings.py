"""From ids to the first rows."""

from typing import NamedTuple

import numpy as np

from nopad.cpu.runtime import memory
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


class Embeddings(NamedTuple):
    words: HostArray  # float16 stays so, since this table may outweigh all the layers
    positions: HostArray | None
    types: HostArray | None
    padding: int | None  # if positions count on from this id, and skip its tokens
    longest: int

    def __call__(self, ids: HostArray, token_types: HostArray | None, shape: Shape) -> HostArray:
        rows = memory.empty((len(ids), self.words.shape[1]), np.float32)
        rows[...] = self.words[ids]
        if self.types is not None:
            rows += self.types[0 if token_types is None else token_types]
        if self.positions is not None:
            rows += self.positions[self._places(ids, shape)]
        return rows

    def _places(self, ids: HostArray, shape: Shape) -> HostArray:
        if self.padding is None:
            return shape.positions
        is_real = ids != self.padding
        counts = np.concatenate([[0], is_real.cumsum()])
        before = np.repeat(counts[shape.offsets[:-1]], shape.lengths)
        return self.padding + is_real * (counts[1:] - before)
