"""Attention in plain torch operations. Sequences of similar lengths are padded and run as one.

A weight of 0 hides no NaN, in either pass. So what is differentiated has only finite numbers, and
the others are added to the results of the queries that see them.
"""

import math

import numpy as np
import torch
from torch import Tensor

from nopad.ops.attention.checks import check_lengths
from nopad.ops.attention.dropout import draw, stream_of, threshold_and_gain
from nopad.ops.attention.sight import Options, sight_of
from nopad.tensors.arrays import Array, HostArray, like
from nopad.tensors.shape import Shape


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    q_shape: Shape,
    k_shape: Shape,
    v_shape: Shape,
    seed: Tensor | None,
    options: Options,
) -> Tensor:
    before, after, chunk, align, scale, dropout = options
    check_lengths(q_shape, k_shape, v_shape, align)
    heads, sight = q.shape[1], sight_of(q_shape, k_shape, before, after, chunk, align)
    given, working = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q = q.to(working)
    k, v = (x.to(working).repeat_interleave(heads // k.shape[1], 1) for x in (k, v))
    rises, falls = (sees_any(~it, sight.first, sight.end) for it in (v < math.inf, v > -math.inf))
    q, k, v = (torch.cat([x, x.new_zeros((1, *x.shape[1:]))]) for x in (q * scale, k, v))
    bounds = like(np.pad(sight, ((0, 0), (0, 1))), q)  # the row of padding sees nothing
    parts, places, done = [], np.empty(q_shape.rows, np.int64), 0
    for members in _groups(q_shape, k_shape):
        rows, key_rows = _padded_rows(q_shape, members), _padded_rows(k_shape, members)
        places[rows[rows >= 0]] = done + np.flatnonzero(rows >= 0)
        done += rows.size
        at, key_at = like(rows, q), like(key_rows, q)
        (own, first, end), key = bounds[:, at[:, None, :, None]], key_at[:, None, None]
        added = None if bias is None else _look_up(bias, (key - own)[:, 0])
        weights, is_lost = _weights(q[at], k[key_at], added, (key >= first) & (key < end))
        if seed is not None:
            threshold, gain = threshold_and_gain(dropout)
            head = torch.arange(heads, device=q.device)[:, None, None]
            j = torch.arange(key_rows.shape[1], device=q.device)
            levels = draw(stream_of(seed, head, at[:, None, :, None]), j)
            weights = weights * (levels >= threshold) * gain
        mixed = _plus(weights @ _finite(v[key_at]).transpose(1, 2), is_lost, math.nan)
        parts.append(mixed.transpose(1, 2).flatten(0, 1))
    out = torch.cat(parts)[like(places, q)]
    return _plus(_plus(out, rises, math.inf), falls, -math.inf).to(given)


def _finite(x: Tensor) -> Tensor:
    return x.masked_fill(~x.isfinite(), 0)


def sees_any(flags: Tensor, first: Array, end: Array) -> Tensor:
    """For each query, whether a flag is set in any of the keys' rows from `first` to `end`."""
    counts = torch.cat([flags.new_zeros((1, *flags.shape[1:])), flags]).cumsum(0, dtype=torch.int32)
    return counts[like(end, flags)] > counts[like(first, flags)]


def _plus(x: Tensor, where: Tensor, number: float) -> Tensor:
    return x + torch.where(where, number, 0).to(x.dtype)


def _look_up(bias: Tensor, ahead: Tensor) -> Tensor:
    reach = bias.shape[1] // 2
    return bias[:, reach + ahead.clamp(-reach, reach)].transpose(0, 1)


def _weights(q: Tensor, k: Tensor, bias: Tensor | None, is_seen: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the finite scores, and which queries see one that is NaN or +inf."""
    raw = torch.einsum("bihd,bjhd->bhij", q.detach(), k.detach())
    scores = torch.einsum("bihd,bjhd->bhij", _finite(q), _finite(k))
    if bias is not None:
        raw, scores = raw + bias.detach(), scores + bias
    counts = is_seen & raw.isfinite()
    is_blind = ~counts.any(-1, keepdim=True)
    weights = scores.masked_fill(~counts, -math.inf).masked_fill(is_blind, 0).softmax(-1)
    return weights.masked_fill(~counts, 0), (is_seen & ~(raw < math.inf)).any(-1, keepdim=True)


def _groups(queries: Shape, keys: Shape) -> list[HostArray]:
    """Sets of sequences whose lengths are within a factor of 2. There is always one."""
    sizes = np.frexp(queries.lengths)[1] * 64 + np.frexp(keys.lengths)[1]
    return [np.flatnonzero(sizes == size) for size in np.unique(sizes).tolist() or [0]]


def _padded_rows(shape: Shape, members: HostArray) -> HostArray:
    """`(members, longest)` row numbers, with -1 past a sequence's end."""
    lengths = shape.lengths[members, None]
    steps = np.arange(lengths.max(initial=0))
    return np.where(steps < lengths, shape.offsets[members, None] + steps, -1)
