"""`nn.EmbeddingBag` beside torch's, on a large table whose ids follow Zipf's law."""

import torch

import nopad.nn
from benchmarks.contest import Contest, row
from benchmarks.operators.inputs import between, gradients
from nopad import Ragged


def bag(rng, rows, width, count, train=False):
    lengths = between(10, 230)(rng, count)
    ids = torch.from_numpy(rng.zipf(1.1, lengths.sum()) % rows)
    starts = torch.from_numpy(lengths.cumsum() - lengths)
    theirs = torch.nn.EmbeddingBag(rows, width, sparse=True).requires_grad_(train)
    ours = nopad.nn.EmbeddingBag.from_pretrained(theirs.weight.data.clone(), not train, sparse=True)

    def step(layer, *inputs):
        pooled = layer(*inputs)
        if not train:
            return pooled
        # An optimiser needs the gradient merged.
        return gradients(pooled.square().sum(), layer.weight)[0].coalesce().values()

    return Contest(
        lambda: step(ours, Ragged.from_lengths(ids, lengths)),
        step(theirs, ids, starts),
        {"torch": lambda: step(theirs, ids, starts)},
    )


ROWS = {
    "bag-infer": row(1.1, bag, 2_000_000, 32, 256),
    "bag-train": row(3.5, bag, 2_000_000, 32, 256, train=True),
}
