"""A step of training of transformers' BERT, with `unpad`, and padded in buckets."""

import copy

import torch

from benchmarks.contest import Contest, row
from benchmarks.operators.buckets import bucketings
from benchmarks.operators.inputs import between, gradients, text


def finetune(rng, draw, count, width=384):
    import transformers  # it takes seconds

    from nopad.compat.transformers import unpad

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 3}
    config = transformers.BertConfig(vocab_size=2000, num_labels=9, **sizes)
    padded = transformers.BertForTokenClassification(config).eval()  # dropout would differ
    lengths = torch.from_numpy(draw(rng, count))
    mask = torch.arange(lengths.max()) < lengths[:, None]
    ids = torch.from_numpy(rng.integers(1, 2000, mask.shape)) * mask
    labels = (ids % 9).masked_fill(~mask, -100)

    def step(model, buckets):
        parts = [(members, slice(lengths[members].max())) for members in buckets.members]
        batches = [(ids[part], mask[part].long(), labels[part]) for part in parts]

        def call():
            loss = sum(model(x, real, labels=y).loss * real.sum() for x, real, y in batches)
            return gradients(loss / mask.sum(), *model.parameters())[0]

        return call

    ways = bucketings(lengths.numpy())
    peers = {buckets.label("transformers"): step(padded, buckets) for buckets in ways}
    return Contest(step(unpad(copy.deepcopy(padded)), ways[0]), step(padded, ways[-1])(), peers)


ROWS = {
    "finetune-text": row(1.2, finetune, text, 32),
    "finetune-equal": row(0.95, finetune, between(64, 64), 8),
}
