"""The two losses and their gradients: each checks contents, allocates, and enters compiled code.

Backward checks again, since the caller may have changed the targets.
"""

from typing import Any

import numpy as np

from nopad.cpu.runtime import memory
from nopad.ops.ctc.checks import refuse_probabilities
from nopad.ops.transducer.cpu import gradients, joiner, logits as on_logits
from nopad.ops.transducer.cpu.cells import Batch
from nopad.ops.transducer.inputs import Joined, Logits
from nopad.ops.transducer.tape import PLANES, cell_offsets, least_share
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import refuse_finite_masks


def loss(*args: Any) -> tuple[HostArray, HostArray]:
    """Return the losses and the tape."""
    given, goes_back = Logits(*args[:-1]), args[-1]
    batch = _checked_batch(given)
    refuse_probabilities("rnnt_loss", given.logits, batch.cell_offsets)
    losses, tape = _results_for(batch, given.logits)
    on_logits.forward(batch, given.logits, goes_back, tape, losses)
    if goes_back:  # the loss itself is right
        refuse_finite_masks("rnnt_loss", -losses)
    return losses, tape


def loss_backward(weights: HostArray, tape: HostArray, *args: Any) -> HostArray:
    """The gradient of the losses times `weights`."""
    batch = _checked_batch(given := Logits(*args))
    gradient = memory.empty(given.logits.shape, tape.dtype)
    on_logits.backward(batch, given.logits, tape, weights, gradient)
    return gradient


def joined_loss(*args: Any) -> tuple[HostArray, HostArray]:
    """Return the losses and the tape."""
    given, goes_back = Joined(*args[:-1]), args[-1]
    batch = _checked_batch(given)
    losses, tape = _results_for(batch, given.encoded)
    joiner.forward(batch, _joiner_of(given), goes_back, tape, losses)
    if goes_back:
        refuse_finite_masks("transducer_loss", -losses)
    return losses, tape


def joined_loss_backward(weights: HostArray, tape: HostArray, *args: Any) -> tuple[HostArray, ...]:
    """The four gradients of the losses times `weights`. The weight's is 0 if it is not needed."""
    given, needs_weight = Joined(*args[:-1]), args[-1]
    batch = _checked_batch(given)
    shapes = given.encoded.shape, given.predicted.shape, given.weight.shape, given.weight.shape[:1]
    out = gradients.Gradients(*(memory.zeros(shape, tape.dtype) for shape in shapes))
    gradients.backward(batch, _joiner_of(given), tape, weights, needs_weight, out)
    return tuple(out)


def _checked_batch(given: Logits | Joined) -> Batch:
    given.check(given.targets)
    frames, labels = given.frames, given.labels
    offsets = frames.offsets, labels.offsets, cell_offsets(frames, labels)
    return Batch(*offsets, frames.order, given.targets, given.blank, least_share(given[0].itemsize))


def _results_for(batch: Batch, like: HostArray) -> tuple[HostArray, HostArray]:
    tape = memory.empty((PLANES, int(batch.cell_offsets[-1])), like.dtype)
    return memory.empty(len(batch.order), like.dtype), tape


def _joiner_of(given: Joined) -> joiner.Joiner:
    encoded, predicted, weight, bias = given[:4]
    bias = np.empty(0, weight.dtype) if bias is None else bias
    return joiner.Joiner(encoded, predicted, weight, bias, given.activation == "tanh")
