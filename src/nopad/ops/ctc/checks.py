"""The argument checks of the CTC family. Those of host arrays read contents; the rest trace."""

from typing import Any

import numpy as np

from nopad.tensors.arrays import Array, HostArray
from nopad.tensors.checks import as_floats, as_int, as_integers, check_shape, first_outside
from nopad.tensors.offsets import sequence_of
from nopad.tensors.ragged import Ragged, check_ragged, count_sequences
from nopad.tensors.shape import Shape

_MANY_SCORES = 8
AS_NEEDED = -1  # for the loss's `slots`
_ROUNDED = 0.02  # how far a frame's sum may be from 1, in half precision or from a text file
_BITS_BEYOND_HALF = 2**13 - 1  # of a float32


def as_scores(op: str, values: Any, blank: int) -> tuple[Array, int]:
    """Return `(frames, classes)` scores in their working dtype, and the checked blank."""
    (scores,) = as_floats(op, logits=values)
    check_shape(op, "logits", scores, "frames", "classes")
    blank, classes = as_int(op, "blank", blank), scores.shape[1]
    if not 0 <= blank < classes:
        raise IndexError(
            f"{op}: blank is {blank}, but logits has {classes} classes, so it must be in "
            f"[0, {classes}). For the last class, pass {classes - 1}."
        )
    return scores, blank


def are_probabilities(scores: HostArray) -> bool:
    """Whether every frame has no score below 0, and sums to 1. One-hot frames do."""
    if len(scores) == 0 or scores.shape[1] < 2 or not 0 <= scores[0].min() <= 1:
        return False
    if not 0 <= scores.min() <= scores.max() <= 1 + _ROUNDED:
        return False
    slack = _ROUNDED
    if scores.size < _MANY_SCORES:  # so few logits might come near by chance
        was_half = not (scores.astype(np.float32).view(np.int32) & _BITS_BEYOND_HALF).any()
        slack = 2.0**-8 if was_half else 1e-6
    return bool((abs(scores.sum(1) - 1) <= slack).all())


def refuse_probabilities(op: str, scores: HostArray, offsets: HostArray | None = None) -> None:
    """Refuse a batch in which any sequence holds probabilities. Without offsets, there is one."""
    if offsets is None:
        if are_probabilities(scores):
            raise _probabilities_error(op, "logits")
        return
    if len(scores) == 0:
        return
    # A first frame with a score below 0 clears its sequence, which is nearly always.
    least = scores.take(offsets[:-1], 0, mode="clip").min(1)
    for at in (least >= 0).nonzero()[0].tolist():
        if are_probabilities(scores[offsets[at] : offsets[at + 1]]):
            raise _probabilities_error(op, f"sequence {at} of logits")


def refuse_probable_chunk(op: str, scores: HostArray, *, is_first: bool) -> None:
    """A stream that began with logits may bring millions of tiny chunks, so those prove nothing."""
    if is_first or scores.size >= _MANY_SCORES:
        refuse_probabilities(op, scores)


def _probabilities_error(op: str, what: str) -> ValueError:
    return ValueError(
        f"{op}: {what} holds probabilities: each frame sums to 1, with no score below 0. A second "
        "softmax would flatten them. Pass their logarithm, or the scores before the softmax."
    )


def as_tokens(op: str, name: str, tokens: Ragged) -> Array:
    """Return the values of a `Ragged` of integers as an int64 vector."""
    check_ragged(op, name, tokens)
    values = as_integers(op, name, tokens.values)
    check_shape(op, name, values, "tokens")
    return values


def check_paired(op: str, **pair: Ragged) -> None:
    (first, one), (second, two) = pair.items()
    count, other = count_sequences(one), count_sequences(two)
    if count != other:
        raise ValueError(
            f"{op}: {first} has {count} sequences, but {second} has {other}. "
            "Pass one of each for every example."
        )


def check_labels(
    op: str, labels: HostArray, offsets: HostArray, classes: int, blank: int, owner: str = "logits"
) -> None:
    """Check that every label is one of `owner`'s classes, other than the blank."""

    def describe(at: int) -> str:
        sequence = sequence_of(offsets, at)
        return f"{op}: label {at - offsets[sequence]} of sequence {sequence} is {labels[at]}"

    if (bad := first_outside(labels, 0, classes)) is not None:
        raise IndexError(
            f"{describe(bad)}, but {owner} has {classes} classes, so labels must be in "
            f"[0, {classes}). Remove any padding, or add classes."
        )
    if (is_blank := labels == blank).any():
        raise ValueError(
            f"{describe(int(is_blank.argmax()))}, which is the blank. Remove any padding, "
            "or reserve another class with blank=."
        )


def as_slots(slots: int, classes: int, labels: Shape) -> int:
    """0 when no gradient is wanted, else at least the most classes that a sequence may use."""
    needed = min(classes, labels.longest + 1)
    if 0 < slots < needed:
        raise ValueError(f"ctc_loss: slots must be 0 or at least {needed}, but is {slots}.")
    return needed if slots == AS_NEEDED else slots
