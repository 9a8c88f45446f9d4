"""The result of a forced alignment."""

from typing import NamedTuple

from nopad.moved import public
from nopad.tensors.arrays import Array
from nopad.tensors.ragged import Ragged


@public("nopad")
class Alignment(NamedTuple):
    """The result of `ctc_align`.

    Attributes:
        path: A class per frame.
        scores: The log-probability of each sequence's path.
        spans: Per label, its first frame and one past its last, within its sequence.
        confidences: Per label, its mean probability over its span.
    """

    path: Ragged
    scores: Array
    spans: Ragged
    confidences: Ragged
