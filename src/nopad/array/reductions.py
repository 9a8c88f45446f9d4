"""Reductions, softmax and running sums along each innermost sequence.

Each is made of pooling, spreading and one scan. A reduction gives a row for each sequence.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from nopad.array.refusals import refusal
from nopad.array.rows import column, pool, positions, running_sum, spread, take_along
from nopad.tensors.arrays import astype, concatenate, dtype_name, full, is_torch, like, namespace
from nopad.tensors.checks import as_floats, in_dtype_of
from nopad.tensors.ragged import Ragged, trusted, with_rows, without_innermost
from nopad.torch_bridge.forms import may_train

_T = TypeVar("_T")


class Extreme(NamedTuple, Generic[_T]):
    """What `max` and `min` give along sequences of tensors."""

    values: _T
    indices: _T


def reduce(
    op: str, x: Ragged, features: Sequence[int], args: Sequence[Any], options: dict[str, Any]
) -> Any:
    """Reduce each sequence, and those axes of its rows. `args` are torch's, after the axis."""
    if op not in _REDUCTIONS:
        raise refusal(op, x, "it is not defined along a sequence")
    names = ["unbiased", "keepdim"] if op in ("var", "std") else ["keepdim"]
    if len(args) > len(names) or not all(isinstance(it, bool) for it in args):
        raise TypeError(f"{op}: along a sequence, pass the options after the axis by name.")
    options = {**options, **dict(zip(names, args, strict=False))}
    keeps = any([options.pop("keepdim", False), options.pop("keepdims", False)])
    dtype = options.pop("dtype", None)
    known = ("unbiased", "correction", "ddof") if op in ("var", "std") else ()
    if unknown := [name for name in options if name not in known]:
        raise refusal(op, x, f"along a sequence, {unknown[0]}= is not supported")
    if features and (op.startswith("arg") or (op in ("max", "min") and is_torch(x.values))):
        raise TypeError(f"{op}: an index counts along one axis, but several are named.")
    result = _REDUCTIONS[op](_into_rows(with_rows(x, _cast(x.values, dtype)), features), **options)
    kept = [1 if axis in (0, *features) else size for axis, size in enumerate(x.values.shape)]

    def finish(rows: Any) -> Any:
        return without_innermost(x, rows.reshape(rows.shape[0], *kept) if keeps else rows)

    if isinstance(result, tuple):
        return Extreme(finish(result[0]), finish(result[1]))
    return finish(_cast(result, dtype))


def softmax(x: Ragged, dtype: Any = None) -> Ragged:
    from nopad.ops.sequence.api import sequence_softmax

    return sequence_softmax(with_rows(x, _cast(x.values, dtype)))


def softmin(x: Ragged, dtype: Any = None) -> Ragged:
    return softmax(with_rows(x, -x.values), dtype)


def log_softmax(x: Ragged, dtype: Any = None) -> Ragged:
    values = _cast(x.values, dtype)
    _, shifted, logs = _log_sums(x, _as_floats("log_softmax", values))
    return with_rows(x, in_dtype_of(shifted - spread(logs, x), values))


def cumsum(x: Ragged, dtype: Any = None) -> Ragged:
    values = _cast(x.values, dtype)
    if _is_whole(values):
        sums = _exact_running_sum(values)
        sums = _as_total(sums[1:] - spread(sums[like(x.offsets[:-1], sums)], x), values)
        return with_rows(x, _cast(sums, dtype))
    from nopad.ops.sequence.api import running_sums

    return running_sums(with_rows(x, values))


def _sum(x: Ragged) -> Any:
    if not _is_whole(x.values):
        return pool(x, x.values, "sum")
    sums = _exact_running_sum(x.values)[like(x.offsets, x.values)]
    return _as_total(sums[1:] - sums[:-1], x.values)


def _count_nonzero(x: Ragged) -> Any:
    return _sum(with_rows(x, x.values != 0))


def _mean(x: Ragged) -> Any:
    return in_dtype_of(pool(x, _as_floats("mean", x.values), "mean"), x.values)


def _variance(
    x: Ragged, *, unbiased: Any = None, correction: Any = None, ddof: Any = None, root: bool = False
) -> Any:
    given = [it for it in (unbiased, correction, ddof) if it is not None]
    lost = float(given[0] if given else is_torch(x.values))  # torch's default, or NumPy's
    values, where = _as_floats("var", x.values), namespace(x.values).where
    centred = values - spread(pool(x, values, "mean"), x)
    counts = astype(column(x.lengths, values), dtype_name(values))
    result = pool(x, centred * centred, "sum") / where(counts > 0, (counts - lost).clip(0), 1)
    if root:  # its slope at 0 counts as 0, as in torch
        result = where(result == 0, 0, where(result == 0, 1, result) ** 0.5)
    return in_dtype_of(result, x.values)


def _logsumexp(x: Ragged) -> Any:
    values = x.values
    if _is_whole(values):
        values = astype(values, "float32" if is_torch(values) else "float64")
    peaks, _, logs = _log_sums(x, _as_floats("logsumexp", values))
    return in_dtype_of(peaks + logs, values)


def _log_sums(x: Ragged, values: Any) -> tuple[Any, Any, Any]:
    """Each sequence's peak, the rows less that, and the log of the sum of their exponentials."""
    xp, peaks = namespace(values), pool(x, _detached(values), "max")
    peaks = xp.where(xp.isinf(peaks), 0, peaks)
    shifted = values - spread(peaks, x)
    sums = pool(x, xp.exp(shifted), "sum")
    return peaks, shifted, xp.where(sums == 0, -math.inf, xp.log(xp.where(sums == 0, 1, sums)))


def _place_of(x: Ragged, mode: str) -> Any:
    """The first step that holds each extreme, or -1. NaN counts as both extremes."""
    xp, keys = namespace(x.values), _as_keys(_detached(x.values))
    holds = _holds(x, keys[0], mode)
    for key in keys[1:]:
        holds = _holds(x, xp.where(holds, key, -math.inf if mode == "max" else math.inf), mode)
    steps = column(astype(positions(x) + 1, "float64"), x.values)
    return astype(pool(x, xp.where(holds, steps, math.inf), "min"), "int64") - 1


def _holds(x: Ragged, values: Any, mode: str) -> Any:
    return (values == spread(pool(x, values, mode), x)) | (values != values)


def _as_keys(values: Any) -> list[Any]:
    """Floats that order as `values` do, the weightiest first. No float holds 64 bits."""
    if not _is_whole(values):
        return [values]
    wide = astype(values, "int64")
    if values.dtype.itemsize < 8:
        return [astype(wide, "float64")]
    high = (wide >> 32) % 2**32 if dtype_name(values) == "uint64" else wide >> 32
    return [astype(high, "float64"), astype(wide % 2**32, "float64")]


def _picked(x: Ragged, mode: str) -> tuple[Any, Any]:
    """Each extreme, or 0, and its step."""
    values, steps = x.values, _place_of(x, mode)
    if not _is_whole(values):
        return _cast(pool(x, values, mode), values.dtype), steps
    rows = namespace(steps).where(steps < 0, values.shape[0], column(x.offsets[:-1], steps) + steps)
    return take_along(concatenate([values, full((1, *values.shape[1:]), 0, values)]), rows), steps


def _extreme(x: Ragged, mode: str) -> Any:
    if _is_whole(x.values):
        return _picked(x, mode)[0]
    if not may_train(x.values):
        return pool(x, x.values, mode)
    # Pooling gives the gradient to the first of equal rows, and torch shares it out. So add the
    # mean of their distances from the first, which is 0.
    values, xp = _as_floats(mode, x.values), namespace(x.values)
    gaps = values - spread(first := pool(x, values, mode), x)
    ties = pool(x, astype(gaps == 0, dtype_name(values)), "sum").clip(1)
    return in_dtype_of(first + pool(x, xp.where(gaps == 0, gaps, 0), "sum") / ties, x.values)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "count_nonzero": _count_nonzero,
    "any": lambda x: _count_nonzero(x) > 0,
    "all": lambda x: _sum(with_rows(x, x.values == 0)) == 0,
    "mean": _mean,
    "var": _variance,
    "std": lambda x, **options: _variance(x, **options, root=True),
    "logsumexp": _logsumexp,
    "amax": lambda x: _extreme(x, "max"),
    "amin": lambda x: _extreme(x, "min"),
    "max": lambda x: (_picked if is_torch(x.values) else _extreme)(x, "max"),
    "min": lambda x: (_picked if is_torch(x.values) else _extreme)(x, "min"),
    "argmax": lambda x: _place_of(x, "max"),
    "argmin": lambda x: _place_of(x, "min"),
}


def _into_rows(x: Ragged, features: Sequence[int]) -> Ragged:
    """Make those axes of the rows a part of the sequences."""
    if not features:
        return x
    sizes, count = x.values.shape, math.prod([x.values.shape[axis] for axis in features])
    moved = namespace(x.values).moveaxis(x.values, features, list(range(1, len(features) + 1)))
    rows = moved.reshape(sizes[0] * count, *moved.shape[len(features) + 1 :])
    return trusted(rows, [x.offsets * count])


def _exact_running_sum(values: Any) -> Any:
    """It runs over all rows and may wrap around, yet its differences are exact."""
    return running_sum(astype(values, "int64"))


def _as_total(sums: Any, values: Any) -> Any:
    """NumPy keeps the sum of unsigned integers unsigned. Torch has a sign where there is room."""
    is_unsigned = dtype_name(values).startswith("uint64" if is_torch(values) else "uint")
    return astype(sums, "uint64") if is_unsigned else sums


def _is_whole(values: Any) -> bool:
    return dtype_name(values).startswith(("bool", "int", "uint"))


def _as_floats(op: str, values: Any) -> Any:
    """NumPy takes integers for float64 here, and torch refuses them."""
    if isinstance(values, np.ndarray) and _is_whole(values):
        return astype(values, "float64")
    return as_floats(op, x=values)[0]


def _cast(values: Any, dtype: Any) -> Any:
    if dtype is None:
        return values
    return values.to(dtype) if is_torch(values) else values.astype(dtype, copy=False)


def _detached(values: Any) -> Any:
    return values.detach() if is_torch(values) else values
