"""Scaled dot-product attention (Vaswani et al., 2017)."""

import math
import numbers
from typing import Any

import numpy as np

from nopad.gpu.routing import on_gpu
from nopad.ops.attention.definitions import ATTENTION
from nopad.ops.prepared import prepared
from nopad.tensors.arrays import Array, ArrayT, is_torch, namespace
from nopad.tensors.checks import as_floats, as_int, check_shape, in_dtype_of
from nopad.tensors.ragged import Ragged, check_ragged, count_sequences

_OP = "attention"
_UNLIMITED = 1 << 40  # longer than any sequence, and far from overflow
_SEEDS = 1 << 31


def attention(
    q: Ragged[ArrayT],
    k: Ragged,
    v: Ragged,
    *,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Ragged[ArrayT]:
    """`softmax(scale * q @ k.T) @ v`, for each innermost sequence and each head.

    Args:
        q: `(N, H, D)`: N queries with H heads of width D.
        k: `(M, G, D)` keys, in as many sequences, of any lengths. G divides H, and query head h
            uses key head `h // (H // G)`.
        v: `(M, G, E)` values, in the sequences of `k`.
        causal: Whether query i sees only the keys up to i. Both count from their sequence's start.
        window: Query i sees the keys from `i - before` to `i + after`. Give `(before, after)`,
            with None for no limit, or one number for both.
        scale: By default `1 / sqrt(D)`.
        dropout: The chance that a weight is dropped; the rest grow to make up for it. It applies
            whenever it is above 0, and follows `torch.manual_seed`, or for arrays `np.random.seed`.

    Returns:
        `(N, H, E)` in the sequences of `q`. A query that sees no key gives zeros.

    Example:
        >>> q = Ragged.from_lengths(np.zeros((3, 1, 1)), [2, 1])
        >>> attention(q, q, q.with_values([[[1.0]], [[3.0]], [[7.0]]])).values.ravel()
        array([2., 2., 7.])
    """
    if isinstance(q, Ragged) and on_gpu(q.values):  # whose kernel takes half precision as it is
        import nopad.ops.attention.gpu as gpu

        options = _as_options(q, k, v, causal, window, scale, dropout)
        out: Any = gpu.attention(q, k, v, _new_seed(q.values) if dropout else None, *options)
        return q.with_values(in_dtype_of(out, q.values))
    rows = _attend(q, k, v, causal, window, scale, dropout)
    return q.with_values(rows)


@prepared(ATTENTION)
def _attend(
    q: Ragged, k: Ragged, v: Ragged, causal: bool, window: Any, scale: Any, dropout: Any
) -> tuple[Any, ...]:
    options = _as_options(q, k, v, causal, window, scale, dropout)
    floats = as_floats(_OP, q=q.values, k=k.values, v=v.values)
    return *floats, q, k, v, _new_seed(floats[0]) if dropout else None, *options


def _as_options(
    q: Ragged, k: Ragged, v: Ragged, causal: bool, window: Any, scale: Any, dropout: Any
) -> tuple[int, int, float, float]:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_ragged(_OP, name, x)
        if count_sequences(x) != count_sequences(q):
            raise ValueError(
                f"{_OP}: {name} has {count_sequences(x)} sequences, but q has "
                f"{count_sequences(q)}. Give each sequence of queries its own, even if empty."
            )
    _check_heads(q.values, k.values, v.values)
    before, after = _reach(causal, window)
    scale = int(q.values.shape[2]) ** -0.5 if scale is None else _as_number("scale", scale)
    dropout = _as_number("dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"{_OP}: dropout must be from 0 to 1, but is {dropout}.")
    return before, after, scale, dropout


def _check_heads(q: Array, k: Array, v: Array) -> None:
    check_shape(_OP, "q.values", q, "rows", "heads", "width")
    check_shape(_OP, "k.values", k, "rows", "heads", q.shape[2])
    check_shape(_OP, "v.values", v, k.shape[0], k.shape[1], "width")
    if q.shape[2] == 0:
        raise ValueError(f"{_OP}: the heads of q and k have width 0, but need at least 1.")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"{_OP}: q has {q.shape[1]} heads, which the {k.shape[1]} of k must divide evenly."
        )


def _reach(causal: bool, window: Any) -> tuple[int, int]:
    """How many keys a query sees before its own position, and after it."""
    if not isinstance(causal, (bool, np.bool_)):
        raise TypeError(f"{_OP}: causal must be True or False, but is {causal!r}.")
    sides = window if isinstance(window, (tuple, list)) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"{_OP}: window must be a number or (before, after), but is {window!r}.")
    before, after = [
        _UNLIMITED if side is None else min(as_int(_OP, "window", side, least=0), _UNLIMITED)
        for side in sides
    ]
    return before, 0 if causal else after


def _as_number(name: str, value: Any) -> float:
    if not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{_OP}: {name} must be one number, but is {value!r}.")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{_OP}: {name} must be finite, but is {value}.")
    return float(value)


def _new_seed(like: Any) -> Any:
    if is_torch(like):
        return namespace(like).randint(_SEEDS, (1,), device=like.device)
    return np.random.randint(_SEEDS, size=1, dtype=np.int64)
