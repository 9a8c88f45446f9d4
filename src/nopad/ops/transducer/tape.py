"""The tape: the four numbers that the loss keeps for each cell, laid out alike on every device.

An utterance of T frames and U labels has T * (U + 1) cells: one for each frame and each prefix of
its labels. They are numbered frame by frame. On the tape, cell `(t, u)` lies in row `(t + u) % T`
and column u of its utterance's part. So a row holds a diagonal, whose cells do not wait on each
other, and there is no padding.

A cell's softmax is `exp(score - SHIFT) / (1 + REST)`: apart from the 1, the small terms beside a
confident class keep their digits. BLANK and LABEL first hold the scores of the two moves out of the
cell. If a gradient is wanted, the lattice replaces each by the share of the paths that make that
move: 0 throughout an utterance whose loss is infinite, and NaN where it is NaN.
"""

from nopad.tensors.arrays import HostArray
from nopad.tensors.offsets import from_lengths
from nopad.tensors.shape import Shape

SHIFT, REST, BLANK, LABEL = range(PLANES := 4)
NO_LABEL = -1  # after the whole transcript, only the blank is left


def cell_offsets(frames: Shape, labels: Shape) -> HostArray:
    """Where each utterance's cells begin."""
    return from_lengths(frames.lengths * (labels.lengths + 1))


def least_share(itemsize: int) -> float:
    """A cell with less of the paths is left out of the gradient: beside 1, it would round away."""
    return 2.0**-24 if itemsize == 4 else 2.0**-53
