"""Between `Ragged` and torch's `PackedSequence`.

A packed batch is time-major: step 0 of every sequence, longest sequence first, then step 1 of
those that have one, and so on. The layouts differ, so either direction is one gather.
"""

from typing import Any

import numpy as np

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import Array, HostArray, check_room, like, to_host, to_torch
from nopad.tensors.offsets import inverse
from nopad.tensors.shape import Shape


def packed_plan(
    batch_sizes: HostArray, sorted_indices: HostArray | None
) -> tuple[HostArray, HostArray]:
    """Plan an unpacking: `data[rows]`, cut at `offsets`, is the sequences in the caller's order.

    `sorted_indices[k]` is the caller's index of the k-th longest sequence; None means k.

    Example:
        >>> packed_plan(np.array([2, 1]), np.array([1, 0]))
        (array([0, 1, 3]), array([1, 0, 2]))
    """
    ranks = _checked_ranks(batch_sizes, sorted_indices)
    # A sequence is as long as the number of steps whose batch reaches its rank.
    offsets = plans.from_lengths(np.searchsorted(-batch_sizes, -ranks))
    sequences, steps = plans.padded_positions(offsets)
    return offsets, plans.from_lengths(batch_sizes)[steps] + ranks[sequences]


def from_packed(packed: Any) -> tuple[Array, list[Array]]:
    op = "Ragged.from_packed"
    if not hasattr(packed, "batch_sizes"):
        raise TypeError(f"{op}: packed must be a PackedSequence, not {type(packed).__name__}.")
    data, order = packed.data, packed.sorted_indices
    batch_sizes = to_host(packed.batch_sizes)
    if batch_sizes.sum() != len(data):
        raise ValueError(
            f"{op}: batch_sizes add up to {batch_sizes.sum()}, but data has {len(data)} rows."
        )
    offsets, rows = packed_plan(batch_sizes, None if order is None else to_host(order))
    return data.index_select(0, like(rows, data)), [offsets]


def to_packed(values: Array, shape: Shape) -> Any:
    from torch.nn.utils.rnn import PackedSequence

    op, lengths = "Ragged.to_packed", shape.lengths
    if not len(lengths) or not lengths.all():
        culprit = f"sequence {lengths.argmin()}" if len(lengths) else "the batch"
        remedy = "Drop empty sequences with r[r.lengths > 0]." if shape.rows else "Skip this batch."
        raise ValueError(
            f"{op}: {culprit} is empty, which a PackedSequence cannot express. {remedy}"
        )
    sizes, ranks, values = shape.batch_sizes, inverse(shape.order), to_torch(values)
    places = plans.from_lengths(sizes)[shape.positions] + ranks[shape.sequence_ids]
    check_room(values.shape, values)
    data = values.index_select(0, like(inverse(places), values))
    return PackedSequence(data, to_torch(sizes), like(shape.order, data), like(ranks, data))


def _checked_ranks(batch_sizes: HostArray, sorted_indices: HostArray | None) -> HostArray:
    """Anyone can build a `PackedSequence` by hand, and torch checks none of this."""
    remedy = "Build it with torch.nn.utils.rnn.pack_sequence."
    if batch_sizes.ndim != 1 or (np.diff(batch_sizes, append=1) > 0).any():
        raise ValueError(
            "PackedSequence: batch_sizes must be a vector of positive sizes that never rise, "
            f"but is {batch_sizes}. {remedy}"
        )
    count = int(batch_sizes[0]) if len(batch_sizes) else 0
    if sorted_indices is not None and not np.array_equal(np.sort(sorted_indices), np.arange(count)):
        raise ValueError(
            f"PackedSequence: sorted_indices must order all {count} sequences, "
            f"but is {sorted_indices}. {remedy}"
        )
    return np.arange(count) if sorted_indices is None else inverse(sorted_indices)
