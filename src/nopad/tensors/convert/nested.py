"""Between `Ragged` and torch's jagged nested tensors, which have the same layout."""

from typing import Any

import numpy as np

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import Array, HostArray, is_torch, like, to_host, to_torch
from nopad.tensors.checks import first_outside
from nopad.tensors.convert.lists import join
from nopad.torch_bridge.forms import unless_traced

_OP = "Ragged.from_nested"


def from_nested(nested: Any) -> tuple[Array, list[Array]]:
    if not is_torch(nested) or not nested.is_nested:
        raise TypeError(
            f"{_OP}: nested must be a nested tensor, not a plain {type(nested).__name__}. "
            "For a padded batch, use Ragged.from_padded."
        )
    import torch

    from nopad.torch_bridge.internals import ragged_axis

    if nested.layout != torch.jagged:
        parts = nested.unbind()
        return join(_OP, parts), [plans.from_lengths(np.array(list(map(len, parts)), np.int64))]
    if ragged_axis(nested) != 1:
        raise ValueError(
            f"{_OP}: nested must be ragged along axis 1, but has shape {tuple(nested.shape)}. "
            "Transpose it back."
        )
    # Torch takes two nested tensors to have one shape only if they share the offsets object, so
    # it is kept: `nested + result.to_nested()` then works.
    values, offsets = nested.values(), nested.offsets().to("cpu", torch.int64)
    if nested.lengths() is None:
        return _trimmed(values, offsets)
    lengths = to_host(nested.lengths())
    starts, closed = to_host(offsets)[: len(lengths)], plans.from_lengths(lengths)
    _check_extents(values, starts, lengths)
    return values[like(plans.ranges(starts, closed), values)], [closed]


@unless_traced(lambda values, offsets: (values, [offsets]))
def _trimmed(values: Array, offsets: Array) -> tuple[Array, list[Array]]:
    bounds = to_host(offsets)
    _check_extents(values, bounds[:-1], plans.to_lengths(bounds))
    if bounds[0] != 0 or bounds[-1] != len(values):
        return values[bounds[0] : bounds[-1]], [bounds - bounds[0]]
    return values, [offsets]


def _check_extents(values: Array, starts: HostArray, lengths: HostArray) -> None:
    for extent in (starts, lengths, starts + lengths):
        if (bad := first_outside(extent, 0, len(values) + 1)) is not None:
            raise ValueError(
                f"{_OP}: sequence {bad} starts at row {starts[bad]} and has length {lengths[bad]}, "
                f"but there are {len(values)} rows."
            )


def to_nested(values: Array, bounds: Array) -> Any:
    import torch

    values = to_torch(values)
    extremes = _extreme_lengths(values, bounds)
    return torch.nested.nested_tensor_from_jagged(values, like(bounds, values), **extremes)


@unless_traced(lambda *_: {})
def _extreme_lengths(_values: Array, bounds: Array) -> dict[str, Any]:
    """Without the longest length, torch pads every sequence to the total number of rows."""
    lengths = plans.to_lengths(to_host(bounds)).tolist()
    return {"min_seqlen": min(lengths), "max_seqlen": max(lengths)} if lengths else {}
