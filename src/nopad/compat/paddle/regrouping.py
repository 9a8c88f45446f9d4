"""Fluid's operators that change how many rows each sequence has."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import nopad
from nopad.compat.arguments import without_column
from nopad.compat.paddle.labelling import as_tokens, kept_tokens
from nopad.tensors.arrays import Array, astype, dtype_name, to_host
from nopad.tensors.checks import as_array, as_int, as_integers, check_shape
from nopad.tensors.offsets import from_lengths, ranges
from nopad.tensors.ragged import Ragged, check_ragged


def sequence_slice(input: Ragged, offset: Any, length: Any, name: str | None = None) -> Ragged:
    """`length[i]` rows of innermost sequence i, from its row `offset[i]`."""
    op = "sequence_slice"
    check_ragged(op, "input", input)
    offsets = to_host(input.offsets)
    sizes = np.diff(offsets)
    starts = without_column(to_host(as_integers(op, "offset", offset)))
    lengths = without_column(to_host(as_integers(op, "length", length)))
    check_shape(op, "offset", starts, len(sizes))
    check_shape(op, "length", lengths, len(sizes))
    if (outside := (starts < 0) | (lengths < 0) | (lengths > sizes - starts)).any():
        bad = outside.argmax()
        raise ValueError(
            f"{op}: offset[{bad}] is {starts[bad]} and length[{bad}] is {lengths[bad]}, "
            f"but the slice must lie within that sequence's {sizes[bad]} rows."
        )
    cuts = from_lengths(lengths)
    rows = ranges(offsets[:-1] + starts, cuts)
    return Ragged(nopad.take(input.values, rows), *input.lod[:-1], cuts)


def sequence_reshape(input: Ragged, new_dim: int) -> Ragged:
    """The values of each innermost sequence, in rows of `new_dim`."""
    op = "sequence_reshape"
    check_ragged(op, "input", input)
    check_shape(op, "input", input.values, "rows", "width")
    new_dim, ends = as_int(op, "new_dim", new_dim, least=1), to_host(input.offsets)
    ends = ends * input.values.shape[1]
    if (extra := np.diff(ends) % new_dim).any():
        bad = np.flatnonzero(extra)[0]
        raise ValueError(
            f"{op}: sequence {bad} holds {np.diff(ends)[bad]} values, "
            f"which new_dim must divide, but it is {new_dim}."
        )
    cuts = ends // new_dim
    return Ragged(input.values.reshape(int(cuts[-1]), new_dim), *input.lod[:-1], cuts)


def sequence_expand_as(x: Array | Ragged, y: Ragged, name: str | None = None) -> Ragged:
    """Row i of `x`, once for each row of innermost sequence i of `y`, under the levels of `y`."""
    op = "sequence_expand_as"
    check_ragged(op, "y", y)
    rows = x.values if isinstance(x, Ragged) else as_array(op, "x", x)
    check_shape(op, "x", rows, len(y.offsets) - 1, *rows.shape[1:])
    return y.with_values(nopad.sequence_expand(rows, y))


def sequence_erase(input: Ragged, tokens: Sequence[int], name: str | None = None) -> Ragged:
    """Drop every id that is among `tokens`."""
    op = "sequence_erase"
    check_ragged(op, "input", input)
    ids = as_tokens(op, "input", input, "lengths", None)
    unwanted = to_host(as_integers(op, "tokens", tokens))
    kept = kept_tokens(ids, ~np.isin(to_host(ids.values), unwanted))
    return kept.with_values(astype(kept.values, dtype_name(input.values))[:, None])
