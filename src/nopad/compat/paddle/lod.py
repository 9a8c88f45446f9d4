"""Fluid's operators on levels, and those that `IfElse` and `DynamicRNN` were made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nopad.compat.arguments import without_column
from nopad.ops.sequence import api as sequence
from nopad.ops.sequence.items import as_batch, as_level
from nopad.ops.sequence.steps import RankTable, check_table
from nopad.tensors.arrays import Array, to_host
from nopad.tensors.checks import as_array, as_integers, check_shape
from nopad.tensors.offsets import check_lod
from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.forms import on_contents


def lod_reset(x: Array | Ragged, y: Any = None, target_lod: Sequence[int] | None = None) -> Ragged:
    """The rows of `x` under the levels of `y`, else its values as offsets, else `target_lod`."""
    op = "lod_reset"
    if y is None and target_lod is None:
        raise ValueError(f"{op}: y and target_lod are both None. Pass the new offsets as one.")
    lod = _levels(op, "target_lod", target_lod) if y is None else _levels(op, "y", y)
    return _checked(op, as_batch(op, "x", x).values, lod)


def lod_append(x: Array | Ragged, level: Any) -> Ragged:
    """Add the offsets `level` as a new last level. Its sequences are what the old last counts.

    As in fluid, a `Ragged` given as `level` adds nothing: its levels replace those of `x`.
    """
    op = "lod_append"
    values, lod = as_batch(op, "x", x)
    kept = () if isinstance(level, Ragged) else lod
    return _checked(op, values, [*kept, *_levels(op, "level", level)])


def split_lod_tensor(
    input: Array | Ragged, mask: Any, level: int = 0
) -> tuple[Array | Ragged, Array | Ragged]:
    """The items of `level` where the `(items, 1)` mask is true, and those where it is false."""
    mask = without_column(as_array("split_lod_tensor", "mask", mask))
    return sequence.sequence_split(input, mask, level=level)


def merge_lod_tensor(
    in_true: Array | Ragged, in_false: Array | Ragged, x: Array | Ragged, mask: Any, level: int = 0
) -> Array | Ragged:
    """Undo `split_lod_tensor`, taking the levels above `level` from `x`."""
    op = "merge_lod_tensor"
    lod, mask = as_batch(op, "x", x).lod, without_column(as_array(op, "mask", mask))
    outer = lod[: as_level(op, level, "x", len(lod))]
    in_true, in_false = _with_levels_of(in_false, in_true), _with_levels_of(in_true, in_false)
    return sequence.sequence_merge(in_true, in_false, mask, outer=outer)


def lod_rank_table(x: Ragged, level: int = 0) -> RankTable:
    """`nopad.rank_table`: fluid's (index, length) pairs are its `order` and `lengths`."""
    return sequence.rank_table(x, level=level)


def lod_tensor_to_array(x: Ragged, table: RankTable) -> list[Array | Ragged]:
    """`nopad.to_steps`."""
    return sequence.to_steps(x, table)


def array_to_lod_tensor(x: Sequence[Array | Ragged], table: RankTable) -> Ragged:
    """`nopad.from_steps`."""
    return sequence.from_steps(x, table)


def shrink_memory(x: Array | Ragged, i: Any, table: RankTable) -> Array | Ragged:
    """The first items of `x`, one for each sequence that has a step `i`."""
    op = "shrink_memory"
    check_table(op, table)
    step = to_host(as_integers(op, "i", i))
    if step.size != 1:
        raise ValueError(f"{op}: i must be one step number, but has shape {step.shape}.")
    return table.shrink(x, step.item())


def reorder_lod_tensor_by_rank(x: Array | Ragged, rank_table: RankTable) -> Array | Ragged:
    """The outermost items of `x`, in the table's order."""
    check_table("reorder_lod_tensor_by_rank", rank_table)
    return rank_table.reorder(x)


def _levels(op: str, name: str, value: Any) -> Sequence[Array]:
    if isinstance(value, Ragged):
        return value.lod
    offsets = without_column(as_integers(op, name, value))
    offsets = offsets[0] if offsets.ndim == 2 and offsets.shape[0] == 1 else offsets
    check_shape(op, name, offsets, "sequences + 1")
    return [offsets]


def _checked(op: str, values: Array, lod: Sequence[Array]) -> Ragged:
    _check_levels(values, op, lod)
    return Ragged(values, *lod)


@on_contents
def _check_levels(values: Array, op: str, lod: Sequence[Array]) -> None:
    check_lod(op, [to_host(level) for level in lod], values.shape[0])


def _with_levels_of(other: Any, side: Any) -> Any:
    """Give back the LoD that fluid drops from the empty side of a split."""
    if isinstance(other, Ragged) and not isinstance(side, Ragged) and np.shape(side)[:1] == (0,):
        return Ragged(side, *[[0]] * len(other.lod))
    return side
