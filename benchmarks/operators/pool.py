"""`sequence_pool` beside NumPy's `reduceat`, and torch's `segment_reduce` and `embedding_bag`."""

from functools import partial

import numpy as np
import torch

from benchmarks.contest import Contest, row
from benchmarks.operators.inputs import floats, text
from benchmarks.without_torch import pooled


def pool(rng, mode, count, width):
    lengths = text(rng, count)
    x, starts = floats(rng, lengths.sum(), width), lengths.cumsum() - lengths
    rows, counts = torch.from_numpy(x), torch.from_numpy(lengths)
    bag = torch.arange(len(x)), rows, torch.from_numpy(starts)
    peers = {
        "numpy": partial({"sum": np.add, "max": np.maximum}[mode].reduceat, x, starts),
        "torch segment": partial(torch.segment_reduce, rows, mode, lengths=counts),
        "torch bag": partial(torch.nn.functional.embedding_bag, *bag, mode=mode),
    }
    ours, expected = partial(pooled, x, lengths, mode), peers["numpy"]()
    return Contest(ours, expected, peers, traffic=x.nbytes + expected.nbytes, is_numpy=True)


ROWS = {
    "pool-sum": row(1.0, pool, "sum", 2048, 128),
    "pool-max": row(20, pool, "max", 2048, 128),
}
