"""What work along sequences is made of: each row's place, look-ups, pooling and spreading.

All is spelled alike in NumPy and torch, so that it can be traced. Indices stay on the host.
"""

from typing import Any

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import is_torch, like, namespace, to_torch
from nopad.tensors.ragged import Ragged, count_levels, shape_of, with_rows
from nopad.torch_bridge.forms import as_size, unless_exported, unless_traced


def sequence_ids(x: Ragged) -> Any:
    """The innermost sequence of each row."""
    return _sequence_ids(x.values, x)


def positions(x: Ragged) -> Any:
    """The step of each row within its innermost sequence."""
    return _positions(x.values, x)


def _owners_by_operator(offsets: Any, total: int | None) -> Any:
    """The exporters get `repeat_interleave` wrong."""
    from nopad.ops.sequence.api import sequence_expand

    blank = offsets.new_zeros(as_size(offsets[-1]) if total is None else total)
    return sequence_expand(count_to(offsets.shape[0] - 1, offsets), Ragged(blank, offsets))


@unless_exported(_owners_by_operator)
def _owners(offsets: Any, total: int | None) -> Any:
    if is_torch(offsets):
        return namespace(offsets).repeat_interleave(offsets[1:] - offsets[:-1], output_size=total)
    return plans.sequence_ids(offsets)


@unless_traced(lambda values, x: _owners(x.offsets, values.shape[0]))
def _sequence_ids(values: Any, x: Ragged) -> Any:
    ids = shape_of("Ragged", "offsets", x).sequence_ids.copy()
    return to_torch(ids) if is_torch(values) else ids


@unless_traced(lambda values, x: places(x.offsets, values.shape[0])[1])
def _positions(values: Any, x: Ragged) -> Any:
    steps = shape_of("Ragged", "offsets", x).positions.copy()
    return to_torch(steps) if is_torch(values) else steps


def places(offsets: Any, total: int | None = None) -> tuple[Any, Any]:
    """The sequence and the step of each item that new `offsets` cut, `total` if that is known."""
    ids = _owners(offsets, total)
    return ids, count_to(ids.shape[0], ids) - offsets[ids]


def count_to(end: int, model: Any) -> Any:
    return namespace(model).arange(end, device="cpu")


def running_sum(counts: Any) -> Any:
    """From 0 on, so that lengths give offsets."""
    xp, sums = namespace(counts), counts.cumsum(0)
    zero = xp.zeros((1, *sums.shape[1:]), dtype=sums.dtype, device=sums.device)
    return xp.concatenate([zero, sums])


def column(numbers: Any, values: Any) -> Any:
    """A number for each row of `values`, beside it and ready to broadcast."""
    return like(numbers, values)[(slice(None), *[None] * (values.ndim - 1))]


def take(values: Any, rows: Any) -> Any:
    """`values[rows]`, with a gradient that has the same bits on every run."""
    if not is_torch(values):
        return values[rows]
    from nopad.ops.rows.api import look_up

    return look_up(values, rows)


def take_along(values: Any, rows: Any) -> Any:
    """The same with a row for each element."""
    if is_torch(values):
        return values.gather(0, rows)
    return namespace(values).take_along_axis(values, rows, 0)


def pool(x: Ragged, values: Any, mode: str) -> Any:
    """A row for each innermost sequence of `x`, from floats in place of its own."""
    from nopad.ops.sequence.api import sequence_pool

    pooled = sequence_pool(with_rows(x, values), mode)
    return pooled.values if isinstance(pooled, Ragged) else pooled


def spread(rows: Any, x: Ragged, level: int = -1) -> Any:
    """Give each row of `x` the one of `rows` that stands for its sequence at `level`."""
    ids = sequence_ids(x)
    for outer in reversed(range(level % count_levels(x), count_levels(x) - 1)):
        ids = _owners(x.lod[outer], x.lod[outer + 1].shape[0] - 1)[ids]
    return take(rows, ids)
