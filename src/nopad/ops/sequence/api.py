"""Reductions within sequences, broadcasting, rearrangements and time steps."""

import numbers
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from nopad.ops.prepared import prepared
from nopad.ops.sequence import definitions
from nopad.ops.sequence.cpu.pool import MODES
from nopad.ops.sequence.items import (
    Batch,
    as_batch,
    as_level,
    for_planning,
    gather,
    join,
    plan,
    split_rows,
)
from nopad.ops.sequence.steps import RankTable, check_table
from nopad.tensors import offsets as plans
from nopad.tensors.arrays import Array, ArrayLike, ArrayT, dtype_name, namespace, to_host
from nopad.tensors.checks import as_array, as_floats, check_choice, check_shape, on_one_device
from nopad.tensors.ragged import Ragged, check_ragged, trusted, with_result, without_innermost
from nopad.torch_bridge.forms import uncompiled


def sequence_pool(x: Ragged[ArrayT], mode: str, *, pad_value: float = 0) -> ArrayT | Any:
    """Reduce each innermost sequence to one row.

    Args:
        x: `(rows, ...)` floats.
        mode: "sum", "mean", "sqrt" (the sum over the square root of the length), "max", "min",
            "first" or "last". The gradient of an extreme goes to the first row that holds it,
            and NaN counts as both extremes.
        pad_value: What an empty sequence gives, in any mode.

    Returns:
        `(sequences, ...)`: a plain array if `x` has one level, else a `Ragged` with the others.

    Example:
        >>> sequence_pool(Ragged.from_list([[1.0, 3.0], [], [5.0]]), "mean")
        array([2., 0., 5.])
    """
    return without_innermost(x, _pool(x, mode, pad_value))


@prepared(definitions.POOL)
def _pool(x: Ragged, mode: str, pad_value: float) -> tuple[object, ...]:
    op = "sequence_pool"
    check_ragged(op, "x", x)
    check_choice(op, "mode", mode, MODES)
    if not isinstance(pad_value, (int, float, numbers.Real)):
        raise TypeError(f"{op}: pad_value must be one number, but is {pad_value!r}.")
    return *as_floats(op, x=x.values), x, mode, float(pad_value)


def sequence_softmax(x: Ragged[ArrayT]) -> Ragged[ArrayT]:
    """Take the softmax down the rows of each innermost sequence, for each column separately.

    Args:
        x: `(rows, ...)` floats. -inf gets weight 0, unless the whole column is -inf: that is NaN.

    Example:
        >>> sequence_softmax(Ragged.from_list([[7.0, 7.0], [-3.0]])).values
        array([0.5, 0.5, 1. ])
    """
    return with_result(x, _softmax(x))


@prepared(definitions.SOFTMAX)
def _softmax(x: Ragged) -> tuple[object, ...]:
    check_ragged("sequence_softmax", "x", x)
    return *as_floats("sequence_softmax", x=x.values), x


def running_sums(x: Ragged[ArrayT]) -> Ragged[ArrayT]:
    """`x.cumsum` along each innermost sequence, for floats."""
    return with_result(x, _scan(x))


@prepared(definitions.SCAN)
def _scan(x: Ragged) -> tuple[object, ...]:
    return *as_floats("cumsum", x=x.values), x, False


def broadcast_tensors(*arrays: ArrayLike) -> tuple[Array, ...]:
    """Stretch arrays to one shape by NumPy's rules. If any is a tensor, all become tensors.

    The results are views that keep their dtypes, so copy one before writing to it. The gradient
    sums over the stretched axes.

    Example:
        >>> [a.shape for a in broadcast_tensors([[1], [2]], [1, 2, 3])]
        [(2, 3), (2, 3)]
    """
    op = "broadcast_tensors"
    named = {f"array {i}": as_array(op, f"array {i}", array) for i, array in enumerate(arrays)}
    checked = list(on_one_device(op, **named).values())
    shape = [1] * max([0, *(array.ndim for array in checked)])
    for i, array in enumerate(checked):
        for axis in range(-array.ndim, 0):
            if shape[axis] == 1:
                shape[axis] = array.shape[axis]
            elif array.shape[axis] != 1 and array.shape[axis] != shape[axis]:
                raise ValueError(
                    f"{op}: array {i} has shape {tuple(array.shape)}, but its axis {axis} must "
                    f"have size 1 or {shape[axis]} to match the arrays before it."
                )
    return tuple([namespace(array).broadcast_to(array, shape) for array in checked])


def sequence_reverse(x: Ragged[ArrayT]) -> Ragged[ArrayT]:
    """Reverse the rows of each innermost sequence.

    Example:
        >>> sequence_reverse(Ragged.from_list([[1, 2, 3], [4, 5]])).values
        array([3, 2, 1, 5, 4])
    """
    op = "sequence_reverse"
    check_ragged(op, "x", x)
    rows = plan(definitions.REVERSED_ROWS, x.values, x.offsets, x.values.shape[0])
    return x.with_values(gather(op, Batch(x.values, ()), rows).values)


def sequence_expand(x: ArrayLike | Ragged, y: Ragged, *, level: int = -1) -> Array | Ragged:
    """Repeat item i of `x` as many times as sequence i of `y` is long, which may be 0.

    Args:
        x: An array, whose items are rows, or a `Ragged`, whose items are its outermost sequences.
        y: Only its offsets are read.
        level: The level of `y` whose lengths count.

    Returns:
        The copies, each an item of its own, with as many levels as `x` has.

    Example:
        >>> sequence_expand([7, 8, 9], Ragged.from_list([[0, 0], [], [0]]))
        array([7, 7, 9])
    """
    op = "sequence_expand"
    batch = as_batch(op, "x", x)
    check_ragged(op, "y", y)
    level = as_level(op, level, "y", len(y.lod))
    counts = Batch(y.values, y.lod[level:])
    if batch.items != counts.items:
        raise ValueError(
            f"{op}: x has {batch.items} items, but level {level} of y has {counts.items} "
            "sequences. x needs one item for each."
        )
    items = plan(definitions.REPEATED_ITEMS, batch.values, y.lod[level], counts.below(1).items)
    return gather(op, batch, items).result()


def sequence_concat(inputs: Sequence[Ragged[ArrayT]]) -> Ragged[ArrayT]:
    """Join innermost sequence i of every input, in order, into sequence i of the result.

    The inputs must agree in their number of sequences, their row shape and any outer levels.

    Example:
        >>> a, b = Ragged.from_list([[1], [2, 3]]), Ragged.from_list([[8], [9]])
        >>> sequence_concat([a, b]).to_list()
        [array([1, 8]), array([2, 3, 9])]
    """
    op = "sequence_concat"
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"{op}: inputs must be a list of Ragged, not {type(inputs).__name__}.")
    if not inputs:
        raise ValueError(f"{op}: inputs is empty, but needs at least one Ragged.")
    sizes = []
    for i, x in enumerate(inputs):
        check_ragged(op, f"input {i}", x)
        sizes.append([level.shape[0] - 1 for level in x.lod])
        if sizes[i] != sizes[0]:
            raise ValueError(
                f"{op}: input {i} has {sizes[i]} sequences by level, but input 0 has {sizes[0]}. "
                "They must be equal."
            )
    joined = join(op, {f"input {i}": Batch(x.values, x.lod[-1:]) for i, x in enumerate(inputs)})
    lods = [level for x in inputs for level in x.lod]
    items = plan(definitions.INTERLEAVED_ITEMS, joined.values, lods, len(inputs))
    values, (offsets,) = gather(op, joined, items, permutes=True)
    return trusted(values, [*inputs[0].lod[:-1], offsets[:: len(inputs)]])


def sequence_split(
    x: ArrayLike | Ragged, mask: ArrayLike, *, level: int = 0
) -> tuple[Array | Ragged, Array | Ragged]:
    """Part the sequences of one level, with all that is nested in them, by a mask.

    Args:
        x: A `Ragged`, or an array whose rows are parted.
        mask: One boolean per sequence of that level.
        level: The levels above it are dropped; `sequence_merge` can put them back.

    Returns:
        The sequences where `mask` is true, and those where it is false, each in their old order.

    Example:
        >>> x = Ragged.from_list([[1], [2, 3], [4]])
        >>> [part.to_list() for part in sequence_split(x, [True, False, True])]
        [[array([1]), array([4])], [array([2, 3])]]
    """
    op = "sequence_split"
    batch = as_batch(op, "x", x)
    batch = batch.below(as_level(op, level, "x", len(batch.lod)))
    mask = _as_mask(op, mask, batch.values, batch.items)
    where = namespace(mask).where
    return gather(op, batch, where(mask)[0]).result(), gather(op, batch, where(~mask)[0]).result()


def sequence_merge(
    if_true: ArrayLike | Ragged,
    if_false: ArrayLike | Ragged,
    mask: ArrayLike,
    *,
    outer: Sequence[Any] = (),
) -> Array | Ragged:
    """Undo `sequence_split`: take the next item of one input or the other, as the mask says.

    Args:
        if_true: One item per true entry. Its lengths and row shape may have changed since a split.
        if_false: One item per false entry, with the levels and row shape of `if_true`.
        mask: One boolean per item.
        outer: Offsets to put above the result, such as `x.lod[:level]` after a split at `level`.

    Example:
        >>> sequence_merge([1, 2], [9], [True, False, True])
        array([1, 9, 2])
    """
    op = "sequence_merge"
    parts = {"if_true": as_batch(op, "if_true", if_true)}
    parts["if_false"] = as_batch(op, "if_false", if_false)
    joined = join(op, parts)
    mask = _as_mask(op, mask, joined.values, "items")
    counts = [part.items for part in parts.values()]
    items = plan(definitions.MERGED_ITEMS, joined.values, mask, *counts)
    merged = gather(op, joined, items, permutes=True)
    if not isinstance(outer, list | tuple):
        raise TypeError(f"{op}: outer must be a list of offsets, not {type(outer).__name__}.")
    if not outer:
        return merged.result()
    try:
        return Ragged(merged.values, *outer, *merged.lod)
    except ValueError as error:
        raise ValueError(f"{op}: outer must list offsets that fit the result. {error}") from None


@uncompiled
def rank_table(x: Ragged, *, level: int = 0) -> RankTable:
    """Rank the sequences of a level by length, for `to_steps` and `from_steps`.

    Example:
        >>> table = rank_table(Ragged.from_list([[1], [2, 3, 4], [5, 6]]))
        >>> table.order, table.batch_sizes
        (array([1, 2, 0]), array([3, 2, 1]))
    """
    op = "rank_table"
    check_ragged(op, "x", x)
    level = as_level(op, level, "x", len(x.lod))
    lod = [to_host(offsets).copy() for offsets in x.lod]
    plans.check_lod(op, lod, x.values.shape[0])
    return RankTable(lod[: level + 1])


@uncompiled
def to_steps(x: Ragged, table: RankTable) -> list[Array | Ragged]:
    """Split into time steps: step t holds child t of each sequence that has one, in rank order.

    A step is an array if the table ranks the innermost level, else a `Ragged` with the levels
    below. If no sequence has a child, there is one empty step.

    Example:
        >>> x = Ragged.from_list([[1], [2, 3, 4], [5, 6]])
        >>> to_steps(x, rank_table(x))
        [array([2, 5, 1]), array([3, 6]), array([4])]
    """
    op = "to_steps"
    check_ragged(op, "x", x)
    check_table(op, table)
    if table.level >= len(x.lod) or not np.array_equal(to_host(x.lod[table.level]), table._lod[-1]):
        raise ValueError(
            f"{op}: table ranks other sequences than those of level {table.level} of x. "
            "Build it with rank_table(x)."
        )
    children = Batch(x.values, x.lod[table.level + 1 :])
    values, lod = gather(op, children, table._by_time(), permutes=True)
    if not lod:
        return split_rows(values, table._step_sizes())
    bounds = pairwise(plans.from_lengths(np.array(table._step_sizes())))
    steps = [plans.narrow(lod, first, last) for first, last in bounds]
    parts = split_rows(values, [rows.stop - rows.start for _, rows in steps])
    return [Batch(part, tuple(step[0])).result() for part, step in zip(parts, steps, strict=True)]


@uncompiled
def from_steps(steps: Iterable[Array | Ragged], table: RankTable) -> Ragged:
    """Undo `to_steps`, restoring the order and the levels that the table was built from.

    The steps may hold anything, as long as each has as many items as `to_steps` gave it.

    Example:
        >>> x = Ragged.from_list([[1], [2, 3]])
        >>> table = rank_table(x)
        >>> from_steps([10 * step for step in to_steps(x, table)], table).to_list()
        [array([10]), array([20, 30])]
    """
    op = "from_steps"
    check_table(op, table)
    batches = {f"step {t}": as_batch(op, f"step {t}", step) for t, step in enumerate(steps)}
    sizes = table._step_sizes()
    if len(batches) != len(sizes):
        raise ValueError(
            f"{op}: got {len(batches)} steps, but to_steps gives {len(sizes)} for this table."
        )
    for (name, batch), size in zip(batches.items(), sizes, strict=True):
        if batch.items != size:
            raise ValueError(
                f"{op}: {name} has {batch.items} items, but {size} sequences are live there. "
                "Cut a state down with table.shrink."
            )
    children = gather(op, join(op, batches), plans.inverse(table._by_time()), permutes=True)
    return children.result(outer=[offsets.copy() for offsets in table._lod])


def _as_mask(op: str, mask: Any, values: Array, size: int | str) -> Any:
    mask = as_array(op, "mask", mask)
    # An empty list has no dtype of its own.
    if dtype_name(mask) != "bool" and 0 not in mask.shape:
        raise TypeError(
            f"{op}: mask must hold booleans, but has dtype {dtype_name(mask)}. Pass mask != 0."
        )
    check_shape(op, "mask", mask, size)
    return for_planning(values, mask) != 0
