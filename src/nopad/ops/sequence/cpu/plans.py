"""Index plans: which rows to take, worked out from offsets on the host.

These are the steps that read contents, so each is an operator for traced code to call.
"""

from collections.abc import Sequence

import numpy as np

from nopad.tensors.arrays import HostArray
from nopad.tensors.offsets import check_lod, select
from nopad.tensors.shape import Shape


def reversed_rows(shape: Shape, rows: int) -> HostArray:
    return np.repeat(shape.offsets[:-1] + shape.offsets[1:] - 1, shape.lengths) - np.arange(rows)


def repeated_items(shape: Shape, total: int) -> HostArray:
    """List each sequence's index as often as the sequence is long."""
    return shape.sequence_ids.copy()


def merged_items(mask: HostArray, true_count: int, false_count: int) -> HostArray:
    """For each entry of the mask, its place among the true items followed by the false ones."""
    found = np.count_nonzero(mask)
    if (found, len(mask) - found) != (true_count, false_count):
        raise ValueError(
            f"sequence_merge: mask has {found} true and {len(mask) - found} false entries, but "
            f"if_true has {true_count} items and if_false has {false_count}. "
            "Pass the mask of the split, and its results in the same order."
        )
    trues_so_far = np.cumsum(mask, dtype=np.int64)
    return np.where(mask, trues_so_far - 1, true_count + np.arange(len(mask)) - trues_so_far)


def interleaved_items(lods: Sequence[HostArray], inputs: int) -> HostArray:
    """Deal out the innermost sequences of the inputs in turn. `lods` is all their levels."""
    depth, count = len(lods) // inputs, len(lods[-1]) - 1
    for which in range(1, inputs):
        for level in range(depth - 1):
            if not np.array_equal(lods[which * depth + level], lods[level]):
                raise ValueError(
                    f"sequence_concat: inputs 0 and {which} differ in level {level}, but only the "
                    "innermost may differ. Drop the other levels with x.with_lod(x.offsets)."
                )
    return np.arange(inputs * count).reshape(inputs, count).T.flatten()


def selected_rows(
    op: str, lod: Sequence[HostArray], rows: int, items: HostArray
) -> list[HostArray]:
    """The offsets of these outermost items, level by level, and last the rows that they hold."""
    check_lod(op, lod, rows)
    chosen, taken = select(lod, items)
    return [*chosen, taken]
