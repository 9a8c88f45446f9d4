"""The arguments of the two losses, and the checks of contents that each back end makes of them."""

from typing import Any, NamedTuple

from nopad.ops.ctc.checks import check_labels
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


class Logits(NamedTuple):
    """What both passes of `rnnt_loss` take, in their schemas' order. Arrays may be tensors."""

    logits: Any
    rows: Shape  # cut into frames
    frame_count: int
    frames: Shape  # cut into utterances
    targets: Any
    labels: Shape
    blank: int

    def check(self, targets: HostArray) -> None:
        """`targets` are its own, on the host."""
        logits, rows, _, frames, _, labels, blank = self
        wanted = (labels.lengths + 1).repeat(frames.lengths)
        if (is_wrong := rows.lengths != wanted).any():
            at = int(is_wrong.argmax())
            raise ValueError(
                f"rnnt_loss: frame {frames.positions[at]} of utterance {frames.sequence_ids[at]} "
                f"of logits has {rows.lengths[at]} rows, but its {wanted[at] - 1} targets need "
                f"{wanted[at]}. Give each frame a row for each prefix, the empty one first."
            )
        check_labels("rnnt_loss", targets, labels.offsets, logits.shape[1], blank)


class Joined(NamedTuple):
    """The same for `transducer_loss`."""

    encoded: Any
    predicted: Any
    weight: Any
    bias: Any  # or None
    frames: Shape
    prefixes: Shape
    targets: Any
    labels: Shape
    blank: int
    activation: str

    def check(self, targets: HostArray) -> None:
        prefixes, labels, classes = self.prefixes, self.labels, len(self.weight)
        if (is_wrong := prefixes.lengths != labels.lengths + 1).any():
            at = int(is_wrong.argmax())
            raise ValueError(
                f"transducer_loss: sequence {at} of predicted has {prefixes.lengths[at]} rows, but "
                f"its {labels.lengths[at]} targets need {labels.lengths[at] + 1}. Give it a row "
                "for each prefix, the empty one first."
            )
        check_labels("transducer_loss", targets, labels.offsets, classes, self.blank, "weight")
