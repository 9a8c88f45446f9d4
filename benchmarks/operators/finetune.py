"""A step of training of transformers' BERT, with `unpad` and without."""

import copy

import torch

from benchmarks.contest import Contest, row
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

    def step(model):
        return lambda: gradients(model(ids, mask.long(), labels=labels).loss, *model.parameters())[
            0
        ]

    ours, theirs = step(unpad(copy.deepcopy(padded))), step(padded)
    return Contest(ours, theirs(), {"transformers": theirs})


ROWS = {
    "finetune-text": row(2.8, finetune, text, 32),
    "finetune-equal": row(0.95, finetune, between(64, 64), 8),
}
