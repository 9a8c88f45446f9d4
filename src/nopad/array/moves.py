"""Moving rows within each innermost sequence. Each works out indices, and looks them up once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nopad.array import refusals
from nopad.array.operands import beside_tensors
from nopad.array.refusals import refusal
from nopad.array.rows import (
    column,
    count_to,
    places,
    positions,
    running_sum,
    sequence_ids,
    take,
    take_along,
)
from nopad.array.rules import Function
from nopad.tensors.alignment import aligned
from nopad.tensors.arrays import astype, concatenate, full, like, namespace
from nopad.tensors.checks import as_array, as_int, as_integers, check_choice
from nopad.tensors.ragged import Ragged, count_levels, count_sequences, trusted, with_rows
from nopad.torch_bridge.forms import provided

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def reverse(x: Ragged) -> Ragged:
    from nopad.ops.sequence.api import sequence_reverse

    return sequence_reverse(x)


def roll(x: Ragged, shift: int) -> Ragged:
    ids, shift = sequence_ids(x), as_int("roll", "the shift", shift)
    steps = (positions(x) - shift) % x.lengths[ids]
    return with_rows(x, take(x.values, x.offsets[ids] + steps))


def gather(x: Ragged, index: Any, *, sparse_grad: bool = False) -> Any:
    if sparse_grad:
        raise ValueError("gather: along a sequence, the gradient is dense. Leave sparse_grad out.")
    return _gather("gather", x, index, broadcasts=False)


def take_along_axis(x: Ragged, indices: Any) -> Any:
    return _gather("take_along_axis", x, indices, broadcasts=True)


def _gather(op: str, x: Ragged, index: Any, *, broadcasts: bool) -> Any:
    """A dense `index` takes equally many steps of each sequence, and a `Ragged` any number."""
    values, levels, xp = x.values, count_levels(x), namespace(x.values)
    index = index if isinstance(index, Ragged) else as_array(op, "index", index)
    if isinstance(index, Ragged) and count_levels(index) == levels and index.ndim == x.ndim:
        index = beside_tensors(_with_outer_levels(op, x, index), [x])
        steps, ids, outer = index.values, sequence_ids(index), index.values.shape[:1]
    else:
        dense = _per_sequence(op, x, index, "index")
        outer = dense.shape[:2]
        steps = dense.reshape(outer[0] * outer[1], *dense.shape[2:])
        ids = places(count_to(outer[0] + 1, values) * outer[1], steps.shape[0])[0]
    steps = like(as_integers(op, "index", steps), values)
    lengths = column(x.lengths[ids], values)
    if broadcasts:
        steps = xp.where(steps < 0, steps + lengths, steps)
    message = f"{op}: an index is outside its sequence, and an empty sequence has no step."
    steps = provided((steps >= 0) & (steps < lengths), steps, IndexError, message)
    at = steps + column(x.offsets[ids], values)
    if broadcasts:  # torch's own function would fix the number of rows in a graph
        row = [m if n == 1 else n for m, n in zip(values.shape[1:], at.shape[1:], strict=True)]
        values, at = (xp.broadcast_to(it, (it.shape[0], *row)) for it in (values, at))
    found = take_along(values[(slice(None), *[slice(size) for size in at.shape[1:]])], at)
    if isinstance(index, Ragged) and len(outer) == 1:
        return with_rows(index, found)
    found = found.reshape(*outer, *found.shape[1:])
    return trusted(found, x.lod[:-1]) if levels > 1 else found


def join_steps(op: str, lead: Ragged, parts: Sequence[Any]) -> Ragged:
    """A dense part gives each sequence equally many steps."""
    from nopad.ops.sequence.api import sequence_concat

    inputs = []
    for part in parts:
        if not isinstance(part, Ragged) or count_levels(part) != count_levels(lead):
            dense = _per_sequence(op, lead, part, "a part")
            sequences, steps = dense.shape[:2]
            flat = dense.reshape(sequences * steps, *dense.shape[2:])
            part = trusted(flat, [*lead.lod[:-1], count_to(sequences + 1, flat) * steps])
        inputs.append(part)
    return sequence_concat(inputs)


def join_items(op: str, parts: Sequence[Any]) -> Ragged:
    from nopad.ops.sequence.items import as_batch, join

    batches = {f"part {i}": as_batch(op, f"part {i}", it) for i, it in enumerate(parts)}
    return join(op, batches).result()


def _per_sequence(op: str, x: Ragged, other: Any, name: str) -> Any:
    """`(sequences, steps, ...)`, from what has the shape of `x` with a size for its last level."""
    levels = count_levels(x)
    if isinstance(other, Ragged):
        if other.ndim == x.ndim and count_levels(other) == levels - 1:
            return aligned(op, x, other, levels - 1).values
    else:
        other = as_array(op, name, other)
        if other.ndim == x.ndim and levels == 1 and other.shape[0] == count_sequences(x):
            return other
    raise ValueError(
        f"{op}: {name} has shape {tuple(other.shape)}, but must have the axes of {x.shape}, and "
        "its sizes before the last ragged one."
    )


def _with_outer_levels(op: str, x: Ragged, other: Ragged) -> Ragged:
    """`other`, once it is known to have a sequence for each of `x`."""
    if count_sequences(other) != count_sequences(x):
        raise ValueError(
            f"{op}: index has {count_sequences(other)} sequences, but the input has "
            f"{count_sequences(x)}. They must be equal."
        )
    if (levels := count_levels(x)) == 1:
        return other
    ends = aligned(op, x, trusted(other.offsets[1:], other.lod[:-1]), levels - 1).values
    return trusted(other.values, [*x.lod[:-1], concatenate([other.offsets[:1], ends])])


def pad(
    op: str, function: Function, x: Ragged, /, pad: Any, mode: str = "constant", value: Any = None
) -> Ragged:
    """Torch's, which lists the sizes before and after each axis, from the last."""
    check_choice(op, "mode", mode, _PAD_MODES.values())
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"{op}: pad must have two sizes for each of at most {x.ndim} axes.")
    if all(size == 0 for size in pad):  # still a copy, which the caller may write to
        return with_rows(x, concatenate([x.values]))
    features = 2 * (x.values.ndim - 1)
    if any(size != 0 for size in pad[:features]):
        x = with_rows(x, function(x.values, pad[:features], mode, value))
    return _pad_steps(op, x, [*pad[features:], 0, 0], mode, 0 if value is None else value)


def numpy_pad(
    op: str, _: Function, x: Ragged, /, pad_width: Any, mode: str = "constant", **options: Any
) -> Ragged:
    value = options.get("constant_values", 0)
    if mode not in _PAD_MODES or options.keys() - {"constant_values"} or np.ndim(value):
        raise refusal(op, x, f"it takes the modes {list(_PAD_MODES)}, and one constant at most")
    widths, first = np.broadcast_to(pad_width, (x.ndim, 2)).tolist(), count_levels(x) + 1
    if np.min(widths) < 0:
        raise ValueError(f"{op}: pad_width must not be negative, but is {pad_width}.")
    x = with_rows(x, np.pad(x.values, [(0, 0), *widths[first:]], mode, **options))  # type: ignore[call-overload]
    sizes = [size for pair in reversed(widths[:first]) for size in pair]
    return _pad_steps(op, x, sizes, _PAD_MODES[mode], value)


def _pad_steps(op: str, x: Ragged, sizes: Sequence[int], mode: str, value: Any) -> Ragged:
    if any(size != 0 for size in sizes[2:]):
        raise refusal(op, x, f"in shape {x.shape}, only the last ragged axis and features can grow")
    before, after = as_int(op, "a size", sizes[0]), as_int(op, "a size", sizes[1])
    if mode == "circular" and min(before, after) < 0:  # torch wraps around what the cut leaves
        x = _pad_steps(op, x, [min(before, 0), min(after, 0)], "constant", 0)
        before, after = max(before, 0), max(after, 0)
    if before == 0 and after == 0:
        return x
    values, xp, count = x.values, namespace(x.values), count_sequences(x)
    least = max(-min(before, 0) - min(after, 0), int(mode != "constant"))
    message = f"{op}: a sequence is too short to cut, or has no row to repeat."
    lengths = provided(x.lengths >= least, x.lengths, ValueError, message)
    offsets = running_sum(lengths + (before + after))
    ids, steps = places(offsets, values.shape[0] + count * (before + after))
    steps, lengths, starts = steps - before, lengths[ids], x.offsets[ids]
    if mode == "constant":
        at = xp.where((steps >= 0) & (steps < lengths), starts + steps, values.shape[0])
        values = concatenate([values, full((1, *values.shape[1:]), value, values)])
    elif mode == "reflect":
        period = (2 * lengths - 2).clip(1)
        at = starts + xp.minimum(steps % period, period - steps % period)
    elif mode == "circular":
        at = starts + steps % lengths
    else:
        at = starts + xp.minimum(steps, lengths - 1).clip(0)
    return trusted(take(values, at), [*x.lod[:-1], offsets])


def group_by(x: Ragged, ids: Any) -> Ragged:
    op = "Ragged.group_by"
    if not isinstance(ids, Ragged):
        dense, one_each = as_array(op, "ids", ids), with_rows(x, positions(x))
        raise refusals.dense_misfit(f"{op} takes a Ragged", one_each, dense, broadcasts=False)
    if ids.values.ndim != 1:
        raise ValueError(f"{op}: ids has shape {ids.shape}, but must have one id for each row.")
    labels, xp = like(aligned(op, x, ids).values, x.offsets), namespace(x.values)
    begins = (positions(x) == 0) | (labels != concatenate([labels[:1], labels[:-1]]))
    runs = running_sum(astype(begins, "int64"))[x.offsets]
    inner = xp.concatenate([xp.where(begins)[0], x.offsets[-1:]])
    return trusted(x.values, [*x.lod[:-1], runs, inner])
