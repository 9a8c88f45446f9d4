"""Both losses, for tests that treat them alike."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import nopad
from tests.ops.transducer import entries, reference
from tests.table import arrays_of, as_torch, is_float


class Loss(NamedTuple):
    call: Callable
    reference: Callable
    sample: Callable  # (rng, frames, labels, classes)


ON_LOGITS = Loss(nopad.rnnt_loss, reference.rnnt_loss, entries.with_logits)
JOINED = Loss(nopad.transducer_loss, reference.transducer_loss, entries.with_joiner)


def outcome(function, args, dtype="float64", device="cpu", **options):
    """The losses, then the gradients of their sum."""
    args = as_torch(args, dtype, device)
    losses = function(*args, **options)
    slopes = torch.autograd.grad(losses.sum(), list(filter(is_float, arrays_of(args))))
    return [tensor.detach().cpu() for tensor in (losses, *slopes)]
