"""Calls so small that their time is the way to the kernel, beside torch's. A row makes 50."""

import torch
from torch.nn.functional import scaled_dot_product_attention

import nopad.nn
from benchmarks.contest import Contest, row
from benchmarks.operators.inputs import floats, twins
from nopad import Ragged

_REPEATS = 50


def _contest(ours, theirs):
    def repeated(call):
        return torch.no_grad()(lambda: [call() for _ in range(_REPEATS)][-1])

    return Contest(repeated(ours), repeated(theirs)(), {"torch": repeated(theirs)})


def _one(values):
    return Ragged.from_lengths(values, [len(values)])


def embedding(rng):
    (theirs, ours), ids = twins("Embedding", 1000, 64), torch.arange(16)
    x = _one(ids)
    return _contest(lambda: ours(x).values, lambda: theirs(ids))


def bag(rng):
    theirs, ours = twins("EmbeddingBag", 1000, 32)
    ids, starts = torch.arange(64), torch.arange(0, 64, 8)
    return _contest(lambda: ours(Ragged.from_lengths(ids, [8] * 8)), lambda: theirs(ids, starts))


def lstm(rng):
    (theirs, ours), rows = twins("LSTM", 32, 32), torch.from_numpy(floats(rng, 8, 32))
    return _contest(lambda: ours(_one(rows))[0].values, lambda: theirs(rows)[0])


def attention(rng):
    rows = torch.from_numpy(floats(rng, 8, 4, 16))
    x, dense = _one(rows), rows.transpose(0, 1)[None]
    return _contest(
        lambda: nopad.attention(x, x, x).values,
        lambda: scaled_dot_product_attention(dense, dense, dense)[0].transpose(0, 1),
    )


def block(rng):
    layers = torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.Linear(32, 32), torch.nn.GELU())
    rows = torch.from_numpy(floats(rng, 8, 32))
    x = _one(rows)
    return _contest(lambda: (x + layers(x)).values, lambda: rows + layers(rows))


ROWS = {
    "call-embedding": row(0.6, embedding),
    "call-bag": row(0.8, bag),
    "call-lstm": row(2.5, lstm),
    "call-attention": row(1.0, attention),
    "call-block": row(0.65, block),
}
