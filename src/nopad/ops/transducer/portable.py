"""The transducer loss in plain torch operations, in log space. It holds all the logits."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from nopad.ops.ctc.checks import refuse_probabilities
from nopad.ops.rows.scan import log_sum, scan, widened
from nopad.ops.transducer.inputs import Joined, Logits
from nopad.ops.transducer.tape import cell_offsets
from nopad.tensors.arrays import HostArray, like
from nopad.tensors.checks import refuse_finite_masks
from nopad.tensors.offsets import from_lengths, positions, sequence_ids
from nopad.tensors.shape import Shape
from nopad.torch_bridge.transfers import each_sample


def loss(*args: Any) -> Tensor:
    given, goes_back = Logits(*args[:-1]), args[-1]
    for sample in each_sample(given.targets):
        given.check(sample)
    for sample in each_sample(given.logits):
        refuse_probabilities("rnnt_loss", sample, cell_offsets(given.frames, given.labels))
    return _checked("rnnt_loss", _sum_paths(given.logits, given), goes_back)


def joined_loss(*args: Any) -> Tensor:
    given, goes_back = Joined(*args[:-1]), args[-1]
    encoded, predicted, weight, bias, frames, prefixes, targets, labels, _, activation = given
    for sample in each_sample(targets):
        given.check(sample)
    utterance, t, u = _cells(frames, labels)
    frame, prefix = frames.offsets[utterance] + t, prefixes.offsets[utterance] + u
    hidden = encoded[like(frame, encoded)] + predicted[like(prefix, encoded)]
    logits = linear(hidden.tanh() if activation == "tanh" else hidden.relu(), weight, bias)
    return _checked("transducer_loss", _sum_paths(logits, given), goes_back)


def _checked(op: str, losses: Tensor, goes_back: bool) -> Tensor:
    if goes_back:  # the loss itself is right
        for sample in each_sample(losses):
            refuse_finite_masks(op, -sample)
    return losses


def _cells(frames: Shape, labels: Shape) -> tuple[HostArray, ...]:
    """Each cell's utterance, and its frame and prefix there."""
    utterance = sequence_ids(offsets := cell_offsets(frames, labels))
    return utterance, *np.divmod(positions(offsets), labels.lengths[utterance] + 1)


def _sum_paths(logits: Tensor, given: Logits | Joined) -> Tensor:
    frames, targets, labels, blank = given.frames, given.targets, given.labels, given.blank
    utterance, t, u = _cells(frames, labels)
    # After the last label comes a move that leads nowhere, so any class will do for it.
    following = pad(targets, (0, 1), value=blank)[like(labels.offsets[utterance] + u, targets)]
    classes = like(torch.stack([torch.full_like(following, blank), following], 1), logits)
    is_dead = (logits == -torch.inf).all(1, keepdim=True)
    scores = torch.where(is_dead, 0, widened(logits)).log_softmax(1).gather(1, classes)
    scores = pad(scores.masked_fill(is_dead, -torch.inf), (0, 0, 0, 1), value=-torch.inf)

    # A step is a diagonal. Where that has no cell, it reads the last row, of -inf.
    offsets = from_lengths(frames.lengths + labels.lengths)
    diagonals = Shape("rnnt_loss", "the diagonals", offsets, int(offsets[-1]))
    places = np.full((diagonals.rows, labels.longest + 1), len(logits))
    places[offsets[utterance] + t + u, u] = np.arange(len(logits))
    start = pad(scores.new_zeros((frames.sequences, 1)), (0, labels.longest), value=-torch.inf)
    _, (final,) = scan(_advance, [start], [scores[like(places, scores)]], diagonals)
    losses = (0 - final.gather(1, like(labels.lengths[:, None], final))[:, 0]).to(logits.dtype)
    return losses.masked_fill(losses == torch.inf, torch.inf)  # float32 may have overflowed


def _advance(reached: Tensor, scores: Tensor) -> list[Tensor]:
    by_blank, by_label = (reached[..., None] + scores).unbind(2)
    by_label = pad(by_label, (1, 0), value=-torch.inf)[:, :-1]
    return [log_sum(torch.stack([by_blank, by_label]), 0)]
