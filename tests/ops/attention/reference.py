"""Attention by its definition, a sequence at a time."""

import torch


def sight(queries, keys, causal=False, window=None, chunk=None, align=None):
    """How far each key is ahead of each query, and whether it is seen."""
    before, after = window if isinstance(window, tuple) else (window, window)
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    i = i + (keys - queries) * (align == "end")
    seen = j // (chunk or 1) <= i // (chunk or 1) if causal else torch.ones(queries, keys) > 0
    if before is not None:
        seen &= j >= i - before
    if after is not None:
        seen &= j <= i + after
    return j - i, seen


def attention(q, k, v, bias=None, *, scale=None, **options):
    heads, width = q.values.shape[1:]
    shared = torch.arange(heads) // (heads // k.values.shape[1])
    results = [q.values.new_zeros(0, heads, v.values.shape[2])]
    for queries, keys, values in zip(q, k, v, strict=True):
        ahead, seen = sight(len(queries), len(keys), **options)
        scores = queries.transpose(0, 1) @ keys[:, shared].permute(1, 2, 0)
        scores = scores * (width**-0.5 if scale is None else scale)
        if bias is not None:
            reach = bias.shape[1] // 2
            scores = scores + bias[:, reach + ahead.clip(-reach, reach)]
        weights = scores.exp() * seen
        weights = weights / (weights.sum(-1, keepdim=True) + ~seen.any(-1, keepdim=True))
        results.append((weights @ values[:, shared].transpose(0, 1)).transpose(0, 1))
    return q.with_values(torch.cat(results))
