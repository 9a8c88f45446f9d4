"""Embedding bags, one bag at a time."""

from itertools import pairwise

import torch


def embedding_bag(table, ids, mode, *, weights=None, padding_idx=None):
    pooled = [table[:0]]
    for start, stop in pairwise(ids.offsets.tolist()):
        places = [at for at in range(start, stop) if ids.values[at] != padding_idx]
        rows = table[ids.values[places]]
        if weights is not None:
            rows = rows * weights.values[places, None]
        if mode == "max" and places:
            pooled.append(rows.max(0, keepdim=True).values)
        else:
            pooled.append(rows.sum(0, keepdim=True) / max(len(places) * (mode == "mean"), 1))
    return torch.cat(pooled)
