"""Forced alignment: the most probable path that spells given labels."""

from typing import NamedTuple

from nopad.ops.ctc.checks import as_scores, as_tokens, check_paired
from nopad.ops.ctc.cpu import viterbi
from nopad.tensors.arrays import Array, is_torch, like, to_host
from nopad.tensors.checks import in_dtype_of
from nopad.tensors.ragged import Ragged, check_ragged
from nopad.tensors.uncompiled import uncompiled


class Alignment(NamedTuple):
    path: Ragged  # a class per frame
    scores: Array  # the log-probability of each sequence's path
    spans: Ragged  # per label, its first frame and one past its last, within its sequence
    confidences: Ragged  # per label, its mean probability over its span


@uncompiled
def ctc_align(logits: Ragged, labels: Ragged, *, blank: int = 0) -> Alignment:
    """Find the most probable path that spells each sequence's labels, with no pruning.

    Of equally probable paths, it takes the one that is furthest along, reading from the end. A
    sequence that holds NaN gets some valid path, with NaN for its score.

    Args:
        logits: `(T, C)` floats: T frames in N sequences, with a score for each of C classes.
            Each frame goes through a log-softmax, which leaves log-probabilities as they are.
        labels: N sequences of integers in `[0, C)`, none of them the blank.
        blank: The class that spells nothing.

    Returns:
        `.path`, `.scores`, `.spans` and `.confidences`. None is differentiable.

    Raises:
        ValueError: If no path spells a sequence's labels.

    Example:
        >>> import numpy as np
        >>> logits = Ragged.from_list([5 * np.eye(3)[[0, 1, 1, 0, 2]]])
        >>> ctc_align(logits, Ragged.from_list([[1, 2]])).spans[0].tolist()
        [[1, 3], [4, 5]]
    """
    op = "ctc_align"
    check_ragged(op, "logits", logits)
    scores, blank = as_scores(op, logits.values, blank)
    tokens = as_tokens(op, "labels", labels)
    check_paired(op, logits=logits, labels=labels)
    found = viterbi.align(
        to_host(scores), to_host(logits.offsets), to_host(tokens), to_host(labels.offsets), blank
    )
    model = tokens if is_torch(tokens) and not is_torch(scores) else scores
    path, totals, spans, confidences = (like(array, model) for array in found)
    return Alignment(
        logits.with_values(path),
        in_dtype_of(totals, logits.values),
        labels.with_values(spans),
        labels.with_values(in_dtype_of(confidences, logits.values)),
    )
