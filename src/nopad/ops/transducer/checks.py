"""The transducer's checks of contents, which every back end makes on the host."""

from nopad.ops.ctc.checks import check_labels
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


def check_cells(
    rows: Shape, frames: Shape, targets: HostArray, labels: Shape, classes: int, blank: int
) -> None:
    """For `rnnt_loss`, whose `rows` are cut into frames, and `frames` into utterances."""
    wanted = (labels.lengths + 1).repeat(frames.lengths)
    if (is_wrong := rows.lengths != wanted).any():
        at = int(is_wrong.argmax())
        raise ValueError(
            f"rnnt_loss: frame {frames.positions[at]} of utterance {frames.sequence_ids[at]} of "
            f"logits has {rows.lengths[at]} rows, but its {wanted[at] - 1} targets need "
            f"{wanted[at]}. Give each frame a row for each prefix, the empty one first."
        )
    check_labels("rnnt_loss", targets, labels.offsets, classes, blank)


def check_prefixes(
    prefixes: Shape, targets: HostArray, labels: Shape, classes: int, blank: int
) -> None:
    """For `transducer_loss`."""
    if (is_wrong := prefixes.lengths != labels.lengths + 1).any():
        at = int(is_wrong.argmax())
        raise ValueError(
            f"transducer_loss: sequence {at} of predicted has {prefixes.lengths[at]} rows, but its "
            f"{labels.lengths[at]} targets need {labels.lengths[at] + 1}. Give it a row for each "
            "prefix, the empty one first."
        )
    check_labels("transducer_loss", targets, labels.offsets, classes, blank, "weight")
