"""Fluid's two embedding layers, which differ in what they do with the last axis of the ids."""

from collections.abc import Sequence
from typing import Any

import nopad
from nopad.compat.paddle.parameters import as_parameter
from nopad.tensors.arrays import Array, like, namespace, to_host
from nopad.tensors.checks import as_int, as_integers, first_outside
from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.forms import unless_traced


def embedding(
    input: Array | Ragged,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Array | None = None,
    dtype: Any = "float32",
) -> Array | Ragged:
    """`fluid.layers.embedding`: ids `(..., 1)` give `(..., D)`. A vector of ids counts as a column.

    Args:
        size: `(V, D)`, the shape of the table `param_attr`.
        is_sparse: Give the table a row-sparse gradient.
        padding_idx: The id that gives 0, and no gradient. A negative one counts from the end.
    """
    op = "embedding"
    ids = as_integers(op, "input", input.values if isinstance(input, Ragged) else input)
    if ids.ndim > 1 and ids.shape[-1] != 1:
        raise ValueError(
            f"{op}: input has shape {tuple(ids.shape)}, but its last axis must have size 1. "
            "To keep every axis, use fluid_embedding."
        )
    ids = ids[..., 0] if ids.ndim > 1 else ids
    rows = _look_up(op, ids, size, is_sparse, padding_idx, param_attr)
    return input.with_values(rows) if isinstance(input, Ragged) else rows


def fluid_embedding(
    input: Array | Ragged,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Array | None = None,
    dtype: Any = "float32",
) -> Array | Ragged:
    """`fluid.embedding`: as `embedding`, but it keeps every axis of the ids, and adds one."""
    op = "fluid_embedding"
    ids = as_integers(op, "input", input.values if isinstance(input, Ragged) else input)
    rows = _look_up(op, ids, size, is_sparse, padding_idx, param_attr)
    return input.with_values(rows) if isinstance(input, Ragged) else rows


def _look_up(
    op: str, ids: Any, size: Sequence[int], is_sparse: bool, padding_idx: int | None, table: Any
) -> Array:
    if not isinstance(size, Sequence) or len(size) != 2:
        raise TypeError(f"{op}: size must be the pair (rows, width), but is {size!r}.")
    count, width = (as_int(op, "size", part, least=1) for part in size)
    table = as_parameter(op, "param_attr", table, count, width)
    ids = _within(ids, op, count)
    rows = nopad.take(table, ids, sparse_grad=bool(is_sparse))
    if padding_idx is None:
        return rows
    if not -count <= as_int(op, "padding_idx", padding_idx) < count:
        raise ValueError(f"{op}: padding_idx must be in [{-count}, {count}), but is {padding_idx}.")
    return namespace(rows).where(like(ids, rows)[..., None] == padding_idx % count, 0, rows)


# `take` counts a negative id from the end, but refuses this one.
@unless_traced(lambda ids, _, count: ids.where(ids >= 0, count))
def _within(ids: Array, op: str, count: int) -> Array:
    if (bad := first_outside(to_host(ids), 0, count)) is not None:
        raise IndexError(
            f"{op}: id {bad} of input is {to_host(ids).flat[bad]}, but the table has {count} rows, "
            f"so ids must be in [0, {count}). Map unknown tokens to a reserved row."
        )
    return ids
