"""The checks that read contents. They run inside the registered operators, on the host."""

from typing import Any

import numpy as np

from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import first_outside, refuse_finite_masks
from nopad.tensors.offsets import sequence_of
from nopad.tensors.shape import Shape


def check_same_lengths(shape: Shape, tag_shape: Shape) -> None:
    if shape is tag_shape or shape.has_offsets(tag_shape.offsets):
        return
    remedy = "Build tags with emissions.with_values."
    if shape.sequences != tag_shape.sequences:
        raise ValueError(
            f"crf_loss: tags has {tag_shape.sequences} sequences, but emissions has "
            f"{shape.sequences}. {remedy}"
        )
    bad = np.argmax(shape.lengths != tag_shape.lengths)
    raise ValueError(
        f"crf_loss: sequence {bad} has {tag_shape.lengths[bad]} tags, but {shape.lengths[bad]} "
        f"rows of emissions. {remedy}"
    )


def check_tags(tags: HostArray, offsets: HostArray, size: int, unknown_tag: int | None) -> None:
    known = tags if unknown_tag is None else np.where(tags == unknown_tag, 0, tags)
    if (bad := first_outside(known, 0, size)) is not None:
        sequence = sequence_of(offsets, bad)
        raise IndexError(
            f"crf_loss: tags holds {tags[bad]} at step {bad - offsets[sequence]} of sequence "
            f"{sequence}, but emissions has {size} columns, so tags must be in [0, {size}). "
            "For a step that has no label, set unknown_tag."
        )


def check_paths_exist(
    op: str, scores: HostArray, emissions: Any, offsets: HostArray, *parameters: Any
) -> None:
    """Report the first sequence whose score is -inf, unless NaN or +inf may be the cause."""
    refuse_finite_masks(op, scores)
    for sequence in (scores == -np.inf).nonzero()[0]:
        own = emissions[offsets[sequence] : offsets[sequence + 1]]
        if all((array < np.inf).all() for array in (own, *parameters)):
            raise ValueError(
                f"{op}: sequence {sequence} has no allowed path: all of them meet a score of -inf "
                "in emissions, transitions, start or end. Relax a constraint, or leave it out."
            )
