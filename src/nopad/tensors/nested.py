"""Between `Ragged` and torch's jagged nested tensors, which have the same layout."""

from typing import Any

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import is_torch, is_traced, like, to_host, to_torch
from nopad.tensors.checks import first_outside
from nopad.tensors.ragged import Ragged, check_one_level, trusted


def from_nested(nested: Any) -> Ragged:
    op = "Ragged.from_nested"
    if not is_torch(nested) or not nested.is_nested:
        raise TypeError(
            f"{op}: nested must be a nested tensor, not a plain {type(nested).__name__}. "
            "For a padded batch, use Ragged.from_padded."
        )
    import torch

    if nested.layout != torch.jagged:
        return Ragged.from_list(nested.unbind())
    if nested._ragged_idx != 1:
        raise ValueError(
            f"{op}: nested must be ragged along axis 1, but has shape {tuple(nested.shape)}. "
            "Transpose it back."
        )
    # Torch takes two nested tensors to have one shape only if they share the offsets object, so
    # it is kept: `nested + result.to_nested()` then works.
    values, offsets = nested.values(), nested.offsets().to("cpu", torch.int64)
    if nested.lengths() is None and is_traced(values):
        return trusted(values, [offsets])
    bounds = to_host(offsets)
    lengths = plans.to_lengths(bounds) if nested.lengths() is None else to_host(nested.lengths())
    starts = bounds[: len(lengths)]
    for extent in (starts, lengths, starts + lengths):
        if (bad := first_outside(extent, 0, len(values) + 1)) is not None:
            raise ValueError(
                f"{op}: sequence {bad} starts at row {starts[bad]} and has length {lengths[bad]}, "
                f"but there are {len(values)} rows."
            )
    if nested.lengths() is not None:  # there may be gaps between the sequences
        closed = plans.from_lengths(lengths)
        return trusted(values[like(plans.ranges(starts, closed), values)], [closed])
    if bounds[0] != 0 or bounds[-1] != len(values):
        return trusted(values[bounds[0] : bounds[-1]], [bounds - bounds[0]])
    return trusted(values, [offsets])


def to_nested(ragged: Ragged) -> Any:
    import torch

    check_one_level("Ragged.to_nested", ragged, "a nested tensor")
    values = to_torch(ragged.values)
    offsets = like(ragged.offsets, values)
    if is_traced(values) or not len(ragged):
        return torch.nested.nested_tensor_from_jagged(values, offsets)
    # Without the longest length, torch pads every sequence to the total number of rows.
    lengths = plans.to_lengths(to_host(ragged.offsets))
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=int(lengths.min()), max_seqlen=int(lengths.max())
    )
