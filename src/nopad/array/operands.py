"""Lines the operands of a call up with the rows of a `Ragged`."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from nopad.array import refusals
from nopad.array.rows import spread
from nopad.tensors.alignment import aligned, share_offsets
from nopad.tensors.arrays import is_torch, like
from nopad.tensors.ragged import Ragged, count_levels, count_sequences, with_rows
from nopad.torch_bridge.forms import is_symbol, unless_jit_traced


def is_dense(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value)


def is_number(value: object) -> bool:
    return isinstance(value, (int, float, numbers.Number, np.bool_)) or is_symbol(value)


def values_of(operand: Any) -> Any:
    return operand.values if isinstance(operand, Ragged) else operand


def beside_tensors(x: Ragged, operands: Sequence[Any]) -> Ragged:
    """If any operand is a tensor, NumPy values become one too."""
    if not is_torch(x.values):
        for operand in operands:
            if is_torch(values_of(operand)):
                return x.with_values(like(x.values, values_of(operand)))
    return x


def line_up(op: str, operands: Sequence[Any]) -> tuple[Ragged, list[Any]]:
    """The `Ragged` that has the most levels, and each operand as it meets those rows."""
    lead: Any = None
    for it in operands:
        if isinstance(it, Ragged) and (lead is None or it._values.ndim < lead._values.ndim):
            lead = it
    if isinstance(lead._values, np.ndarray):
        lead = beside_tensors(lead, operands)
    return lead, [lead._values if it is lead else rows_of(op, lead, it) for it in operands]


def rows_of(op: str, lead: Ragged, other: Any) -> Any:
    """`other` in a form that broadcasts with `lead.values`, as it does with `lead.shape`."""
    if isinstance(other, Ragged):
        ours, theirs = lead._values, other._values
        if type(ours) is type(theirs) and ours.ndim == theirs.ndim and share_offsets(lead, other):
            return theirs
        return _rows_of_ragged(op, lead, other)
    if other is None or isinstance(other, (int, float, str)):
        return other
    if isinstance(other, (list, tuple, range)):
        other = np.asarray(other)
    if is_dense(other):
        return _rows_of_dense(op, lead, _beside(other, lead))
    if hasattr(other, "__len__") and not isinstance(other, np.dtype):
        raise TypeError(f"{op}: a Ragged does not combine with {type(other)}.")
    return other


def same_rows(op: str, lead: Ragged, other: Ragged) -> Any:
    """The values of a `Ragged` that must have the offsets and the rank of `lead`."""
    other = aligned(op, lead, other)
    if other.ndim != lead.ndim:
        raise refusals.other_rank(op, lead, other)
    return _beside(other.values, lead)


def wrap(lead: Ragged, result: Any) -> Any:
    """Cut a result, or each of several, as `lead` is."""
    if isinstance(result, (list, tuple)):
        return type(result)([with_rows(lead, part) for part in result])
    return result if result is NotImplemented else with_rows(lead, result)


def _beside(array: Any, lead: Ragged) -> Any:
    return like(array, lead.values) if isinstance(array, np.ndarray) else array


def _rows_of_ragged(op: str, lead: Ragged, other: Ragged) -> Any:
    if other.ndim != lead.ndim and count_levels(other) != count_levels(lead):
        fewer, more = (lead, other) if count_levels(lead) < count_levels(other) else (other, lead)
        raise refusals.other_rank(op, more, aligned(op, more, fewer, count_levels(fewer)))
    levels, sizes = count_levels(other), other.values.shape
    kept = count_levels(lead) - levels  # by a reduction with keepdim
    if kept <= 0 or any(size != 1 for size in sizes[1 : kept + 1]):
        return same_rows(op, lead, other)
    rows = _beside(aligned(op, lead, other, levels).values, lead)
    return spread(rows.reshape(sizes[0], *sizes[kept + 1 :]), lead, levels)


def _rows_of_dense(op: str, lead: Ragged, other: Any) -> Any:
    """Beside `values`, an array with more axes than a row would meet the rows by accident."""
    outer = other.ndim - (lead.values.ndim - 1)
    if outer <= 0:
        return other
    first = other.shape[0]
    if other.ndim <= lead.ndim and all(size == 1 for size in other.shape[1:outer]):
        rows = other.reshape(first, *other.shape[outer:])
        if other.ndim == lead.ndim and (first == count_sequences(lead, 0) or first == 1):
            return _for_each_item(rows, lead)
        if first == 1:
            return rows
    raise refusals.dense_misfit(op, lead, other)


# A trace's example may have one item, and later batches more.
@unless_jit_traced(lambda rows, x: spread(rows.expand(x.shape[0], *rows.shape[1:]), x, 0))
def _for_each_item(rows: Any, x: Ragged) -> Any:
    return rows if rows.shape[0] == 1 else spread(rows, x, 0)
