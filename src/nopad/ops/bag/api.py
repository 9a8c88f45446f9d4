"""Looking rows up and pooling them, with no row per id in between."""

from typing import Any

from nopad.ops.bag.definitions import BAG
from nopad.ops.prepared import prepared
from nopad.ops.rows.api import look_up
from nopad.tensors.alignment import aligned
from nopad.tensors.arrays import Array, ArrayT, concatenate, full, namespace
from nopad.tensors.checks import (
    as_array,
    as_floats,
    as_int,
    as_integers,
    check_choice,
    check_shape,
    on_one_device,
)
from nopad.tensors.ragged import Ragged, check_ragged, without_innermost

_OP = "embedding_bag"
MODES = ("sum", "mean", "max")


def embedding_bag(
    table: ArrayT,
    ids: Ragged,
    mode: str = "mean",
    *,
    weights: Ragged | Array | None = None,
    padding_idx: int | None = None,
    sparse_grad: bool = False,
) -> ArrayT | Any:
    """Pool the rows of `table` that each innermost sequence of `ids` names.

    Args:
        table: `(V, D)` floats.
        ids: N integers in `[0, V)`. Each sequence is a bag, and an empty one gives zeros.
        mode: "sum", "mean" or "max". The gradient of a maximum goes to the first id that holds it.
        weights: For "sum", a factor per id: a `Ragged` with the offsets of `ids`, or N numbers.
        padding_idx: An id that is left out of every bag, and of a mean's count. If negative, it
            counts from the end of the table.
        sparse_grad: Whether the table's gradient is row-sparse. It then stores each id once.

    Returns:
        `(bags, D)`: a plain array if `ids` has one level, else a `Ragged` with the others.

    Example:
        >>> embedding_bag([[1.0], [2.0], [6.0]], Ragged.from_list([[0, 2, 2], [], [1]]), "sum")
        array([[13.],
               [ 0.],
               [ 2.]])
    """
    return pool_bags(table, ids, mode, weights, padding_idx, sparse_grad, False)


def pool_bags(
    table: Any, ids: Ragged, mode: str, weights: Any, padding: Any, sparse_grad: bool, average: bool
) -> Any:
    """`embedding_bag`, where `average` divides each row's gradient by its repeats."""
    if isinstance(weights, Ragged) and isinstance(ids, Ragged):
        weights = aligned(f"{_OP}: ids and weights", ids, weights)
    return without_innermost(ids, _pool(table, ids, weights, mode, padding, sparse_grad, average))


@prepared(BAG)
def _pool(
    table: Any, ids: Ragged, weights: Any, mode: str, padding: Any, sparse_grad: bool, average: bool
) -> tuple[Any, ...]:
    check_ragged(_OP, "ids", ids)
    check_choice(_OP, "mode", mode, MODES)
    table, keys = as_array(_OP, "table", table), as_integers(_OP, "ids", ids.values)
    check_shape(_OP, "table", table, "rows", "width")
    check_shape(_OP, "ids.values", keys, "ids")
    weights = None if weights is None else _as_weights(weights, ids, mode)
    padding = None if padding is None else _as_row(padding, table.shape[0])
    table, keys, weights = on_one_device(_OP, table=table, ids=keys, weights=weights).values()
    if table.dtype.itemsize == 2:  # widening it whole would cost far more than the bags do
        table, keys, padding = _own_rows(table, keys, padding, sparse_grad, average)
        sparse_grad = average = False
    table, weights = as_floats(_OP, table=table, weights=weights)
    return table, keys, ids, weights, mode, padding, sparse_grad, average


def _as_weights(weights: Any, ids: Ragged, mode: str) -> Any:
    if mode != "sum":
        raise ValueError(
            f"{_OP}: weights need mode='sum', but mode is {mode!r}. For a weighted mean, divide "
            "the weights by their sum or their number first."
        )
    weights = as_array(_OP, "weights", weights.values if isinstance(weights, Ragged) else weights)
    check_shape(_OP, "weights", weights, ids.values.shape[0])
    return weights


def _as_row(padding: Any, size: int) -> int:
    if not -size <= (padding := as_int(_OP, "padding_idx", padding)) < size:
        raise IndexError(f"{_OP}: padding_idx is {padding}, but the table has {size} rows.")
    return padding if padding >= 0 else padding + size


def _own_rows(
    table: Any, keys: Any, padding: int | None, sparse_grad: bool, average: bool
) -> tuple[Any, Any, int]:
    """A table of a blank row and then a row per id, the ids into it, and its padding: the blank."""
    rows = look_up(table, keys, 0, _OP, sparse_grad, padding, average)
    places = namespace(keys).arange(1, keys.shape[0] + 1, device=keys.device)
    rows = concatenate([full((1, rows.shape[1]), 0, rows), rows])
    return rows, places if padding is None else places * (keys != padding), 0
