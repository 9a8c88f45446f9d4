"""The two losses and their gradients: each checks contents, allocates, and enters compiled code.

Backward checks again, since the caller may have changed the targets.
"""

import numpy as np

from nopad.cpu.runtime import memory
from nopad.ops.ctc.checks import refuse_probabilities
from nopad.ops.transducer.checks import check_cells, check_prefixes
from nopad.ops.transducer.cpu import gradients, joiner, logits as on_logits
from nopad.ops.transducer.cpu.cells import Batch
from nopad.ops.transducer.tape import PLANES, cell_offsets, least_share
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import refuse_finite_masks
from nopad.tensors.shape import Shape


def loss(
    logits: HostArray,
    rows: Shape,
    _frame_count: int,
    frames: Shape,
    targets: HostArray,
    labels: Shape,
    blank: int,
    goes_back: bool,
) -> tuple[HostArray, HostArray]:
    """Return the losses and the tape."""
    check_cells(rows, frames, targets, labels, logits.shape[1], blank)
    batch = _batch_of(frames, targets, labels, blank, logits)
    refuse_probabilities("rnnt_loss", logits, batch.cell_offsets)
    losses, tape = _results_for(batch, logits)
    on_logits.forward(batch, logits, goes_back, tape, losses)
    if goes_back:  # the loss itself is right
        refuse_finite_masks("rnnt_loss", -losses)
    return losses, tape


def loss_backward(
    weights: HostArray,
    tape: HostArray,
    logits: HostArray,
    rows: Shape,
    _frame_count: int,
    frames: Shape,
    targets: HostArray,
    labels: Shape,
    blank: int,
) -> HostArray:
    """The gradient of the losses times `weights`."""
    check_cells(rows, frames, targets, labels, logits.shape[1], blank)
    batch = _batch_of(frames, targets, labels, blank, logits)
    gradient = memory.empty(logits.shape, logits.dtype)
    on_logits.backward(batch, logits, tape, weights, gradient)
    return gradient


def joined_loss(
    encoded: HostArray,
    predicted: HostArray,
    weight: HostArray,
    bias: HostArray | None,
    frames: Shape,
    prefixes: Shape,
    targets: HostArray,
    labels: Shape,
    blank: int,
    activation: str,
    goes_back: bool,
) -> tuple[HostArray, HostArray]:
    """Return the losses and the tape."""
    check_prefixes(prefixes, targets, labels, len(weight), blank)
    batch = _batch_of(frames, targets, labels, blank, encoded)
    losses, tape = _results_for(batch, encoded)
    layer = _joiner_of(encoded, predicted, weight, bias, activation)
    joiner.forward(batch, layer, goes_back, tape, losses)
    if goes_back:
        refuse_finite_masks("transducer_loss", -losses)
    return losses, tape


def joined_loss_backward(
    weights: HostArray,
    tape: HostArray,
    encoded: HostArray,
    predicted: HostArray,
    weight: HostArray,
    bias: HostArray | None,
    frames: Shape,
    prefixes: Shape,
    targets: HostArray,
    labels: Shape,
    blank: int,
    activation: str,
    needs_weight: bool,
) -> tuple[HostArray, ...]:
    """The four gradients of the losses times `weights`. The weight's is 0 if it is not needed."""
    check_prefixes(prefixes, targets, labels, len(weight), blank)
    batch = _batch_of(frames, targets, labels, blank, encoded)
    shapes = encoded.shape, predicted.shape, weight.shape, weight.shape[:1]
    out = gradients.Gradients(*(memory.zeros(shape, encoded.dtype) for shape in shapes))
    layer = _joiner_of(encoded, predicted, weight, bias, activation)
    gradients.backward(batch, layer, tape, weights, needs_weight, out)
    return tuple(out)


def _batch_of(
    frames: Shape, targets: HostArray, labels: Shape, blank: int, like: HostArray
) -> Batch:
    offsets = frames.offsets, labels.offsets, cell_offsets(frames, labels)
    return Batch(*offsets, frames.order, targets, blank, least_share(like.itemsize))


def _results_for(batch: Batch, like: HostArray) -> tuple[HostArray, HostArray]:
    tape = memory.empty((PLANES, int(batch.cell_offsets[-1])), like.dtype)
    return memory.empty(len(batch.order), like.dtype), tape


def _joiner_of(
    encoded: HostArray,
    predicted: HostArray,
    weight: HostArray,
    bias: HostArray | None,
    activation: str,
) -> joiner.Joiner:
    bias = np.empty(0, weight.dtype) if bias is None else bias
    return joiner.Joiner(encoded, predicted, weight, bias, activation == "tanh")
