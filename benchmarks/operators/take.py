"""`take` beside NumPy and torch, and a step of a sparse embedding beside torch's."""

from functools import partial

import numpy as np
import torch

import nopad.nn
from benchmarks.contest import Contest, row
from benchmarks.operators.inputs import floats


def take(rng, shape, axis, count):
    a, indices = floats(rng, *shape), rng.integers(0, shape[axis], count)
    peers = {
        "numpy": partial(np.take, a, indices, axis),
        "torch": partial(torch.index_select, torch.from_numpy(a), axis, torch.from_numpy(indices)),
    }
    ours, expected = partial(nopad.take, a, indices, axis), peers["numpy"]()
    return Contest(ours, expected, peers, traffic=2 * expected.nbytes, is_numpy=True)


def embedding_train(rng, rows, width, count):
    ids = torch.from_numpy(rng.zipf(1.1, count) % rows)
    upstream = torch.from_numpy(floats(rng, count, width))

    def gradient(table):
        result = torch.autograd.grad(table(ids), table.weight, upstream)[0]
        return result.coalesce() if result.is_sparse else result

    peers = {
        f"torch sparse={sparse}": partial(gradient, torch.nn.Embedding(rows, width, sparse=sparse))
        for sparse in (True, False)
    }
    ours = nopad.nn.Embedding(rows, width, sparse=True)
    return Contest(partial(gradient, ours), peers["torch sparse=False"](), peers)


ROWS = {
    "take-rows": row(1.1, take, (100_000, 128), 0, 20_000),
    "take-middle": row(2.0, take, (32, 1024, 128), 1, 512),
    "take-last": row(3.0, take, (512, 4096), 1, 2048),
    "take-embedding-train": row(3.0, embedding_train, 100_000, 128, 20_000),
}
