"""Attention and convolution, beside torch on padded buckets and on one sequence at a time."""

from functools import partial
from itertools import chain

import torch
from torch.nn.functional import scaled_dot_product_attention

import nopad
import nopad.nn
from benchmarks.contest import Contest, row
from benchmarks.operators.buckets import bucketings
from benchmarks.operators.inputs import between, floats, gradients, text
from nopad import Ragged


def _finish(train, y, *leaves):
    return gradients(y.square().sum(), *leaves) if train else y


def _finish_each(train, outputs, *leaves):
    return gradients(sum(y.square().sum() for y in outputs), *leaves) if train else outputs


def _padded(x, buckets, train):
    """Torch's layout for both layers: positions are the third axis."""
    return [each.movedim(0, 2).contiguous().requires_grad_(train) for each in buckets.pad(x)]


def _contest(ours, on_buckets, one_by_one, lengths, train):
    peers, layouts = {"torch loop": one_by_one}, {}
    for buckets in bucketings(lengths):

        def as_ours(outputs, buckets=buckets):
            return buckets.unpad(y.movedim(2, 0) for y in outputs)

        # In training, the outputs at padded positions reach this peer's gradients.
        label = buckets.label("torch")
        peers[label], layouts[label] = on_buckets(buckets), None if train else as_ours
    return Contest(ours, one_by_one(), peers, layouts=layouts)


def attention(rng, draw, count, heads, width, train=False, causal=False):
    lengths = draw(rng, count)
    qkv = [torch.from_numpy(floats(rng, lengths.sum(), heads, width)) for _ in "qkv"]
    qkv = [x.requires_grad_(train) for x in qkv]

    def ours():
        y = nopad.attention(*(Ragged.from_lengths(x, lengths) for x in qkv), causal=causal)
        return _finish(train, y.values, *qkv)

    def theirs(buckets):
        padded = [_padded(x, buckets, train) for x in qkv]
        masks = [None if causal or it.all() else it.T[:, None, None] for it in buckets.masks()]
        masks = [it if it is None else it.contiguous() for it in masks]
        attend, leaves = partial(scaled_dot_product_attention, is_causal=causal), [*chain(*padded)]
        return lambda: _finish_each(train, [*map(attend, *padded, masks)], *leaves)

    def one_by_one():
        parts = zip(*(x.transpose(0, 1)[None].split(lengths.tolist(), 2) for x in qkv), strict=True)
        y = torch.cat([scaled_dot_product_attention(*part, is_causal=causal) for part in parts], 2)
        return _finish(train, y[0].transpose(0, 1), *qkv)

    return _contest(ours, theirs, one_by_one, lengths, train)


def convolution(rng, draw, count, channels, taps, train=False, groups=1):
    lengths = draw(rng, count)
    x = torch.from_numpy(floats(rng, lengths.sum(), channels)).requires_grad_(train)
    layer, peer = (
        kind(channels, channels, taps, padding=taps // 2, groups=groups).requires_grad_(train)
        for kind in (nopad.nn.Conv1d, torch.nn.Conv1d)
    )
    layer.load_state_dict(peer.state_dict())

    def ours():
        return _finish(train, layer(Ragged.from_lengths(x, lengths)).values, x, *layer.parameters())

    def theirs(buckets):
        padded = _padded(x, buckets, train)
        return lambda: _finish_each(train, [*map(peer, padded)], *padded, *peer.parameters())

    def one_by_one():
        y = torch.cat([peer(rows.T).T for rows in x.split(lengths.tolist())])
        return _finish(train, y, x, *peer.parameters())

    return _contest(ours, theirs, one_by_one, lengths, train)


_SPEECH = between(100, 400)
ROWS = {
    "attention-text": row(2.0, attention, text, 64, 12, 32),
    "attention-text-train": row(2.0, attention, text, 64, 12, 32, train=True),
    "attention-speech": row(1.5, attention, _SPEECH, 16, 4, 64),
    "attention-causal-train": row(
        2.0, attention, between(50, 700), 8, 8, 64, train=True, causal=True
    ),
    "attention-equal": row(1.2, attention, between(128, 128), 16, 12, 64),
    "conv-text": row(1.2, convolution, text, 64, 256, 3),
    "conv-text-train": row(1.2, convolution, text, 64, 256, 3, train=True),
    "conv-depthwise-train": row(9.0, convolution, _SPEECH, 16, 256, 31, train=True, groups=256),
}
