"""Operators that reorder, repeat or regroup sequences. They keep any dtype, and are linear."""

from collections.abc import Sequence
from typing import Any

from nopad.ops.sequence.items import Batch, as_batch, as_level, gather, join, plan
from nopad.tensors.arrays import Array, dtype_name, is_traced, namespace, to_host, to_torch
from nopad.tensors.checks import as_array, check_shape
from nopad.tensors.ragged import Ragged, check_ragged, trusted


def sequence_reverse(x: Ragged) -> Ragged:
    """Reverse the rows of each innermost sequence.

    Example:
        >>> sequence_reverse(Ragged.from_list([[1, 2, 3], [4, 5]])).values
        array([3, 2, 1, 5, 4])
    """
    op = "sequence_reverse"
    check_ragged(op, "x", x)
    rows = plan("reversed_rows", x.values, x.offsets, x.values.shape[0])
    return trusted(gather(op, Batch(x.values, ()), rows).values, x.lod)


def sequence_expand(x: Array | Ragged, y: Ragged, *, level: int = -1) -> Array | Ragged:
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
    items = plan("repeated_items", batch.values, y.lod[level], counts.below(1).items)
    return gather(op, batch, items).result()


def sequence_concat(inputs: Sequence[Ragged]) -> Ragged:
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
    items = plan("interleaved_items", joined.values, lods, len(inputs))
    values, (offsets,) = gather(op, joined, items, permutes=True)
    return trusted(values, [*inputs[0].lod[:-1], offsets[:: len(inputs)]])


def sequence_split(
    x: Array | Ragged, mask: Any, *, level: int = 0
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
    if_true: Array | Ragged, if_false: Array | Ragged, mask: Any, *, outer: Sequence[Any] = ()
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
    items = plan("merged_items", joined.values, mask, *[part.items for part in parts.values()])
    merged = gather(op, joined, items, permutes=True)
    if not isinstance(outer, list | tuple):
        raise TypeError(f"{op}: outer must be a list of offsets, not {type(outer).__name__}.")
    if not outer:
        return merged.result()
    try:
        return Ragged(merged.values, *outer, *merged.lod)
    except ValueError as error:
        raise ValueError(f"{op}: outer must list offsets that fit the result. {error}") from None


def _as_mask(op: str, mask: Any, values: Array, size: int | str) -> Array:
    mask = as_array(op, "mask", mask)
    # An empty list has no dtype of its own.
    if dtype_name(mask) != "bool" and 0 not in mask.shape:
        raise TypeError(
            f"{op}: mask must hold booleans, but has dtype {dtype_name(mask)}. Pass mask != 0."
        )
    check_shape(op, "mask", mask, size)
    return (to_torch(mask).cpu() if is_traced(values) else to_host(mask)) != 0
