"""The CTC loss in plain torch operations, in log space."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from nopad.ops.ctc.checks import check_labels, refuse_probabilities
from nopad.ops.rows.scan import log_sum, scan, widened
from nopad.tensors.arrays import like
from nopad.tensors.checks import refuse_finite_masks
from nopad.tensors.shape import Shape
from nopad.torch_bridge.transfers import each_sample


def loss(
    logits: Tensor,
    shape: Shape,
    labels: Tensor,
    label_shape: Shape,
    blank: int,
    normalize: bool,
    zero_infinity: bool,
    slots: int,
) -> Tensor:
    for sample in each_sample(labels):
        check_labels("ctc_loss", sample, label_shape.offsets, logits.shape[1], blank)
    for sample in each_sample(logits):
        refuse_probabilities("ctc_loss", sample, shape.offsets)
    # Odd states spell the labels, and the others blanks. Those past a sequence's end do no harm.
    places = np.full((shape.sequences, 2 * label_shape.longest + 1), label_shape.rows)
    places[label_shape.sequence_ids, 2 * label_shape.positions + 1] = np.arange(label_shape.rows)
    classes = pad(labels, (0, 1), value=blank)[like(places, labels)]
    cannot_skip = classes == pad(classes, (2, 0), value=blank)[:, :-2]

    scores = widened(logits).log_softmax(1) if normalize else widened(logits)
    sequence, states = like(shape.sequence_ids, scores), like(np.arange(places.shape[1]), scores)
    start = scores.new_zeros(places.shape).masked_fill(states > 0, -torch.inf)
    frames = [scores.gather(1, classes[sequence]), cannot_skip[sequence]]
    _, (final,) = scan(_advance, [start], frames, shape)

    last = like(2 * label_shape.lengths[:, None], scores)
    losses = -log_sum(final.masked_fill((states != last) & (states != last - 1), -torch.inf), 1)
    for sample in each_sample(losses) if slots else ():  # the loss itself is right
        refuse_finite_masks("ctc_loss", -sample)
    losses = losses.masked_fill(losses == torch.inf, 0) if zero_infinity else losses
    return losses.to(logits.dtype)


def _advance(reached: Tensor, emitted: Tensor, cannot_skip: Tensor) -> list[Tensor]:
    earlier = pad(reached, (2, 0), value=-torch.inf)
    skipping = torch.where(cannot_skip, -torch.inf, earlier[:, :-2])
    return [log_sum(torch.stack([reached, earlier[:, 1:-1], skipping]), 0) + emitted]
