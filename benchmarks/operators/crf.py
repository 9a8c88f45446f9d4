"""The CRF's loss with all its gradients, and Viterbi decoding, beside pytorch-crf."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torchcrf import CRF

import nopad
from benchmarks.contest import Contest, row
from benchmarks.operators.inputs import floats, gradients, leaf, sequences, text, unpadded
from nopad import Ragged


def crf(rng, count, size, decode=False, device="cpu"):
    lengths = text(rng, count)
    x = leaf(floats(rng, lengths.sum(), size), device)
    tags = torch.from_numpy(rng.integers(0, size, lengths.sum())).to(device)
    peer = CRF(size).to(device)
    scores = peer.transitions, peer.start_transitions, peer.end_transitions
    padded = pad_sequence(sequences(x, lengths)).requires_grad_()
    padded_tags = pad_sequence(sequences(tags, lengths))
    mask = (torch.arange(lengths.max())[:, None] < torch.from_numpy(lengths)).to(device)

    @torch.no_grad()
    def their_tags():
        return peer.decode(padded, mask)

    @torch.no_grad()
    def our_tags():
        return nopad.crf_decode(Ragged.from_lengths(x, lengths), *scores).values

    def theirs():
        return gradients(-peer(padded, padded_tags, mask), padded, *scores)

    def ours():
        emissions = Ragged.from_lengths(x, lengths)
        loss = nopad.crf_loss(emissions, emissions.with_values(tags), *scores)
        return gradients(loss.sum(), x, *scores)

    def as_ours(result):
        return np.concatenate(result) if decode else (unpadded(result[0], lengths), *result[1:])

    call, peer_call = (our_tags, their_tags) if decode else (ours, theirs)
    peers, layouts = {"pytorch-crf": peer_call}, {"pytorch-crf": as_ours}
    return Contest(call, as_ours(peer_call()), peers, layouts=layouts)


# The target on the CPU; sequences, tags, and whether to decode.
_WORKLOADS = {
    "crf-train-17": (40, 32, 17, False),
    "crf-train-128": (50, 32, 128, False),
    "crf-decode-45": (80, 64, 45, True),
}
ROWS = {name: row(target, crf, *shape) for name, (target, *shape) in _WORKLOADS.items()}
GPU_ROWS = {name: row(20, crf, *shape, "cuda") for name, (_, *shape) in _WORKLOADS.items()}
