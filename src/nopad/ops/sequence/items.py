"""Cutting, joining and gathering the items of a batch, for the operators that only move rows.

A batch is a `Ragged`, whose items are its outermost sequences with all that is nested in them, or
a plain array, whose items are its rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nopad.ops.operator import Operator
from nopad.ops.rows.api import look_up
from nopad.ops.sequence.definitions import PERMUTED_ROWS, SELECTED_ROWS
from nopad.tensors.arrays import Array, concatenate, is_torch, namespace, to_host, to_torch
from nopad.tensors.checks import as_array, as_int, check_shape, on_one_device
from nopad.tensors.ragged import Ragged, trusted
from nopad.torch_bridge.forms import unless_traced


class Batch(NamedTuple):
    """Rows and any number of levels, none included."""

    values: Any
    lod: tuple[Any, ...]

    @property
    def items(self) -> int:
        return self.lod[0].shape[0] - 1 if self.lod else self.values.shape[0]

    def below(self, level: int) -> "Batch":
        """The same rows, without the levels above `level`."""
        return Batch(self.values, self.lod[level:])

    def result(self, outer: Sequence[Array] = ()) -> Any:
        """What the caller gets, under the levels `outer`."""
        return trusted(self.values, [*outer, *self.lod]) if outer or self.lod else self.values


def as_batch(op: str, name: str, value: Any) -> Batch:
    if isinstance(value, Ragged):
        return Batch(value.values, value.lod)
    values = as_array(op, name, value)
    check_shape(op, name, values, "rows", *values.shape[1:])
    return Batch(values, ())


def as_level(op: str, level: Any, name: str, depth: int) -> int:
    """Check a level's number, which may count from the end. A plain array has only level 0."""
    level, levels = as_int(op, "level", level), max(depth, 1)
    if not -levels <= level < levels:
        raise IndexError(
            f"{op}: level is {level}, but {name} has {depth} levels of offsets, so it must be in "
            f"[{-levels}, {levels})."
        )
    return level % levels


def plan(operator: Operator, model: Array, *args: Any) -> Any:
    """Work out an index plan: on tensors if `model` is being traced, else on NumPy arrays."""
    return operator(*[_converted(arg, model) for arg in args])


@unless_traced(lambda _, array: to_torch(array).cpu())
def for_planning(_model: Array, array: Array) -> Any:
    return to_host(array)


def _converted(arg: Any, model: Array) -> Any:
    if isinstance(arg, list | tuple):
        return [for_planning(model, array) for array in arg]
    return for_planning(model, arg) if is_torch(arg) or isinstance(arg, np.ndarray) else arg


def gather(op: str, batch: Batch, items: Array, *, permutes: bool = False) -> Batch:
    """Copy out the listed items, which must be in range."""
    lod: list[Array] = []
    if batch.lod:
        operator = PERMUTED_ROWS if permutes else SELECTED_ROWS
        *lod, items = plan(operator, batch.values, op, batch.lod, batch.values.shape[0], items)
    # The plan stays on the host, where checking it needs no wait.
    return Batch(look_up(batch.values, items), tuple(lod))


def join(op: str, batches: dict[str, Batch]) -> Batch:
    """The items of all the named batches, end to end."""
    first, model = next(iter(batches.items()))
    for name, batch in batches.items():
        if len(batch.lod) != len(model.lod):
            raise ValueError(
                f"{op}: {name} has {len(batch.lod)} levels of offsets, but {first} has "
                f"{len(model.lod)}. They must have equally many."
            )
        check_shape(op, name, batch.values, "rows", *model.values.shape[1:])
    parts = list(on_one_device(op, **{name: b.values for name, b in batches.items()}).values())
    xp = namespace(parts[0])
    convert = to_torch if is_torch(parts[0]) else to_host
    lod = []
    for level in range(len(model.lod)):
        pieces, total = [convert(model.lod[level][:1])], 0
        for batch in batches.values():
            pieces.append(convert(batch.lod[level][1:]) + total)
            total += batch.below(level + 1).items
        lod.append(xp.concatenate(pieces))
    return Batch(concatenate(parts), tuple(lod))


def split_rows(values: Array, sizes: Sequence[int]) -> list[Any]:
    """Cut into consecutive views. Slices would each cost a whole array in the backward pass."""
    if is_torch(values):
        return list(values.split(list(sizes)))
    return np.split(values, np.cumsum(sizes)[:-1])
