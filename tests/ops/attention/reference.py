"""Attention by its definition, a sequence at a time."""

import torch


def attention(q, k, v, *, causal=False, window=None, scale=None):
    before, after = window if isinstance(window, tuple) else (window, window)
    heads, width = q.values.shape[1:]
    shared = torch.arange(heads) // (heads // k.values.shape[1])
    results = [q.values.new_zeros(0, heads, v.values.shape[2])]
    for queries, keys, values in zip(q, k, v, strict=True):
        i, j = torch.arange(len(queries))[:, None], torch.arange(len(keys))
        seen = j <= i if causal else j + i >= 0
        if before is not None:
            seen &= j >= i - before
        if after is not None:
            seen &= j <= i + after
        scores = queries.transpose(0, 1) @ keys[:, shared].permute(1, 2, 0)
        weights = (scores * (width**-0.5 if scale is None else scale)).exp() * seen
        weights = weights / (weights.sum(-1, keepdim=True) + ~seen.any(-1, keepdim=True))
        results.append((weights @ values[:, shared].transpose(0, 1)).transpose(0, 1))
    return q.with_values(torch.cat(results))
