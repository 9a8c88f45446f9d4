"""Scaled dot-product attention (Vaswani et al., 2017)."""

import math
import numbers
from typing import Any, Literal

import numpy as np

from nopad.gpu.routing import on_gpu
from nopad.ops.attention.definitions import ATTENTION
from nopad.ops.attention.sight import UNLIMITED, Options
from nopad.ops.prepared import prepared
from nopad.tensors.arrays import Array, ArrayT, is_torch, namespace
from nopad.tensors.checks import as_array, as_floats, as_int, check_choice, check_shape, in_dtype_of
from nopad.tensors.ragged import Ragged, check_ragged, count_sequences, with_result

_OP = "attention"
_SEEDS = 1 << 31


def attention(
    q: Ragged[ArrayT],
    k: Ragged,
    v: Ragged,
    *,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    align: Literal["start", "end"] | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Ragged[ArrayT]:
    """`softmax(scale * q @ k.T + bias) @ v`, for each innermost sequence and each head.

    Args:
        q: `(N, H, D)`: N queries with H heads of width D.
        k: `(M, G, D)` keys, in as many sequences, of any lengths. G divides H, and query head h
            uses key head `h // (H // G)`.
        v: `(M, G, E)` values, in the sequences of `k`.
        causal: Whether the query at position i sees only the keys up to i.
        window: Query i sees the keys from `i - before` to `i + after`. Give `(before, after)`,
            with None for no limit, or one number for both.
        chunk: With `causal`, a query also sees the rest of its chunk of so many positions.
        align: Whether the first query stands at the first key, `"start"`, or the last at the last,
            `"end"`. Unequal lengths need it beside `causal`, `window` or `bias`.
        bias: `(H, 2R + 1)`. The score of query i and key j gains column `R + clip(j - i, -R, R)`.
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
    if isinstance(q, Ragged) and on_gpu(q.values) and q.values.dtype.itemsize == 2:
        from nopad.ops.attention.gpu import half  # its kernels need no wider copy

        bias, options = _check(q, k, v, bias, causal, window, chunk, align, scale, dropout)
        out: Any = half.attention(q, k, v, bias, _new_seed(q.values) if dropout else None, options)
        return q.with_values(out if out.dtype == q.values.dtype else in_dtype_of(out, q.values))
    return with_result(q, _attend(q, k, v, bias, causal, window, chunk, align, scale, dropout))


@prepared(ATTENTION)
def _attend(q: Ragged, k: Ragged, v: Ragged, bias: Any, *given: Any) -> tuple[Any, ...]:
    bias, options = _check(q, k, v, bias, *given)
    floats = as_floats(_OP, q=q.values, k=k.values, v=v.values, bias=bias)
    return *floats, q, k, v, _new_seed(floats[0]) if options.dropout else None, options


def _check(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    bias: Any,
    causal: bool,
    window: Any,
    chunk: Any,
    align: Any,
    scale: Any,
    dropout: Any,
) -> tuple[Any, Options]:
    """Returns the bias as an array, and the operator's options."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_ragged(_OP, name, x)
        if count_sequences(x) != count_sequences(q):
            raise ValueError(
                f"{_OP}: {name} has {count_sequences(x)} sequences, but q has "
                f"{count_sequences(q)}. Give each sequence of queries its own, even if empty."
            )
    _check_heads(q.values, k.values, v.values)
    before, after, chunk = _reach(causal, window, chunk)
    if align is not None:
        check_choice(_OP, "align", align, ("start", "end"))
    elif before == after == UNLIMITED and bias is None:  # positions do not matter
        align = "start"
    scale = int(q.values.shape[2]) ** -0.5 if scale is None else _as_number("scale", scale)
    dropout = _as_number("dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"{_OP}: dropout must be from 0 to 1, but is {dropout}.")
    bias = None if bias is None else _as_bias(bias, q.values.shape[1])
    return bias, Options(before, after, chunk, align, scale, dropout)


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


def _as_bias(bias: Any, heads: int) -> Array:
    bias = as_array(_OP, "bias", bias)
    check_shape(_OP, "bias", bias, heads, "2R + 1")
    if bias.shape[1] % 2 == 0:
        raise ValueError(
            f"{_OP}: bias has {bias.shape[1]} columns, but needs an odd number: one for each "
            "distance from -R to R."
        )
    return bias


def _reach(causal: bool, window: Any, chunk: Any) -> tuple[int, int, int]:
    """How many keys a query sees before its own position and after it, and the chunk or 0."""
    if not isinstance(causal, (bool, np.bool_)):
        raise TypeError(f"{_OP}: causal must be True or False, but is {causal!r}.")
    sides = window if isinstance(window, (tuple, list)) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"{_OP}: window must be a number or (before, after), but is {window!r}.")
    before, after = [
        UNLIMITED if side is None else min(as_int(_OP, "window", side, least=0), UNLIMITED)
        for side in sides
    ]
    if chunk is None:
        return before, 0 if causal else after, 0
    chunk = min(as_int(_OP, "chunk", chunk, least=1), UNLIMITED)
    if not causal:
        raise ValueError(
            f"{_OP}: chunk is {chunk}, but causal is False, so later chunks are seen anyway. "
            "Pass causal=True."
        )
    return before, min(after, chunk - 1), chunk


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
