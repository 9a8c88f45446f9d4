"""From a list of sequences to their rows, and the lengths at each level."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nopad.tensors.arrays import Array, concatenate, is_torch, to_host
from nopad.tensors.checks import as_array, as_int, check_shape, on_one_device
from nopad.tensors.offsets import to_lengths

_OP = "Ragged.from_list"


def from_list(items: Sequence[Any], levels: int | None, above: int = 0) -> tuple[Array, list[Any]]:
    """The types of the items and `levels` say how many levels there are. Their lengths never do."""
    levels = None if levels is None else as_int(_OP, "levels", levels, least=1)
    depths = {len(item.lod) if hasattr(item, "lod") else 0 for item in items}
    if len(depths) > 1:
        raise ValueError(f"{_OP}: items must have equally many levels, not {sorted(depths)}.")
    if depth := max(depths, default=0):
        if levels not in (None, depth + 1):
            raise TypeError(f"{_OP}: these items give {depth + 1} levels. Leave levels out.")
        inner = [[to_lengths(to_host(item.lod[at])) for item in items] for at in range(depth)]
        values = join(_OP, [item.values for item in items])
        return values, [[len(item) for item in items], *map(np.concatenate, inner)]
    if levels is not None and levels > 1:
        if not all(isinstance(item, list | tuple) for item in items):
            raise TypeError(f"{_OP}: to give more levels, each item must be a list.")
        children = [child for item in items for child in item]
        values, lengths = from_list(children, levels - 1, above + 1)
        return values, [[len(item) for item in items], *lengths]
    try:
        values = join(_OP, items)
    except ValueError:
        if (needed := _levels_needed(items)) == 1:
            raise
        raise ValueError(
            f"{_OP}: the lists inside the items differ in length, so they are not rows. To have "
            f"them as sequences, pass levels={above + needed}."
        ) from None
    # `len` would fix the lengths of a trace's example.
    return values, [[item.shape[0] if hasattr(item, "shape") else len(item) for item in items]]


def _levels_needed(items: Sequence[Any]) -> int:
    """For an error: the fewest levels that leave rows of one shape, or 1 if none do."""
    levels = 1
    while items and all(isinstance(item, list | tuple) for item in items):
        items, levels = [child for item in items for child in item], levels + 1
        try:
            join(_OP, items)
        except (TypeError, ValueError):
            continue
        return levels
    return 1


def join(op: str, items: Sequence[Any]) -> Array:
    arrays = [as_array(op, f"item {i}", item) for i, item in enumerate(items)]
    # An empty list has no dtype or row shape of its own, nor has the array or tensor made of one.
    typed = (
        {i: array for i, array in enumerate(arrays) if array.shape != (0,)}
        or {i: array for i, array in enumerate(arrays) if hasattr(items[i], "dtype")}
        or dict(enumerate(arrays))
    )
    if not typed:
        return np.empty(0, np.float32)
    first, model = next(iter(typed.items()))
    for i, array in typed.items():
        if is_torch(array) != is_torch(model):
            raise TypeError(f"{op}: only one of items {first} and {i} is a tensor. Convert them.")
        check_shape(op, f"item {i}", array, "length", *model.shape[1:])
    on_one_device(op, **{f"item {i}": array for i, array in typed.items()})
    return concatenate(list(typed.values()))
