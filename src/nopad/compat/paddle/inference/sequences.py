"""The LoD operators, as calls of their layers. Parameters are named as Paddle's attributes."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from nopad.compat.paddle import chunks, labelling, lod, lookup, regrouping, sequence, units, windows
from nopad.compat.paddle.inference import room
from nopad.compat.paddle.inference.arithmetic import DType, as_matrix
from nopad.compat.paddle.inference.rules import Value, plain
from nopad.io.paddle.fluid import DTYPES
from nopad.tensors.arrays import Array, astype, dtype_name
from nopad.tensors.ragged import Ragged

_UNIT_ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")


def lookup_table(ids: Value, table: Array, *, padding_idx: int = -1) -> Value:
    padding = None if padding_idx == -1 else padding_idx
    room.check(*plain(ids).shape, *table.shape[1:])
    return lookup.embedding(ids, table.shape, padding_idx=padding, param_attr=table)


def lookup_table_v2(ids: Value, table: Array, *, padding_idx: int = -1) -> Value:
    padding = None if padding_idx == -1 else padding_idx
    room.check(*plain(ids).shape, *table.shape[1:])
    return lookup.fluid_embedding(ids, table.shape, padding_idx=padding, param_attr=table)


def embedding_pool(
    ids: Ragged, table: Array, *, combiner: Literal["sum"] = "sum", padding_idx: int = -1
) -> Value:
    rows: Any = lookup_table_v2(ids, table, padding_idx=padding_idx)
    return as_matrix(plain(sequence.sequence_pool(rows, "sum")), 1)


def sequence_pool(
    x: Ragged,
    *,
    pooltype: Literal["AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST"] = "AVERAGE",
    pad_value: float = 0.0,
) -> Value:
    room.check(_count(x), *plain(x).shape[1:])
    return sequence.sequence_pool(x, pooltype, pad_value=pad_value)


def sequence_conv(
    x: Ragged,
    weight: Array,
    *,
    contextLength: int,
    contextStart: int = 0,
    contextStride: Literal[1] = 1,
) -> Ragged:
    room.check(len(plain(x)), weight.shape[-1])
    return windows.sequence_conv(
        x, weight.shape[-1], contextLength, padding_start=contextStart, param_attr=weight
    )


def row_conv(x: Value, weight: Array) -> Value:
    return windows.row_conv(x, len(weight) - 1, weight)


def sequence_enumerate(x: Ragged, *, win_size: int, pad_value: int = 0) -> Ragged:
    room.check(len(plain(x)), win_size)
    return windows.sequence_enumerate(x, win_size, pad_value)


def sequence_erase(x: Ragged, *, tokens: Sequence[int]) -> Ragged:
    return regrouping.sequence_erase(x, tokens)


def sequence_reshape(x: Ragged, *, new_dim: int) -> Ragged:
    return regrouping.sequence_reshape(x, new_dim)


def sequence_expand(x: Value, y: Ragged, *, ref_level: int = -1) -> Value:
    if isinstance(y, Ragged) and -len(y.lod) <= ref_level < len(y.lod):
        repeats = np.diff(y.lod[ref_level])
        if isinstance(x, Ragged) and _count(x) == len(repeats):
            repeats = repeats * np.diff(x.offsets)
        room.check(repeats.sum(), *plain(x).shape[1:])
    return sequence.sequence_expand(x, y, ref_level)


def sequence_expand_as(x: Value, y: Ragged) -> Ragged:
    room.check(len(plain(y)), *plain(x).shape[1:])
    return regrouping.sequence_expand_as(x, y)


def sequence_concat(parts: list[Ragged]) -> Ragged:
    room.check(sum(plain(part).size for part in parts))
    return sequence.sequence_concat(parts)


def sequence_pad(x: Ragged, pad: Value, *, padded_length: int = -1) -> tuple[Array, Array]:
    if isinstance(x, Ragged):
        steps = max(padded_length, np.diff(x.offsets).max(initial=0))
        room.check(_count(x), steps, *x.values.shape[1:])
    return sequence.sequence_pad(x, plain(pad), padded_length)


def sequence_mask(x: Array, longest: Array | None, *, out_dtype: DType, maxlen: int = -1) -> Array:
    steps = np.max(longest) if longest is not None else maxlen
    room.check(*x.shape, np.max(x, initial=0) if steps < 0 else steps)
    mask = sequence.sequence_mask(x, max(maxlen, -1) if longest is None else longest, "bool")
    return np.asarray(mask, DTYPES[out_dtype])


def lod_reset(
    x: Value, y: Value | None, *, target_lod: Sequence[int] = (), append: bool = False
) -> Ragged:
    levels = target_lod if y is None else y
    return lod.lod_append(x, levels) if append else lod.lod_reset(x, levels)


def crf_decoding(x: Value, transitions: Array, label: Any, length: Any) -> Value:
    if length is None:
        return labelling.crf_decoding(x, transitions, label)
    return labelling.crf_decoding(plain(x), transitions, plain(label), plain(length).ravel())


def ctc_align(
    x: Value, length: Any, *, blank: int = 0, merge_repeated: bool = True, padding_value: int = 0
) -> tuple[Any, Any]:
    if isinstance(x, Ragged):
        out: Any = labelling.ctc_align(x, blank, merge_repeated)
        return out, out.lengths[:, None]
    padded, lengths = labelling.ctc_align(x, blank, merge_repeated, plain(length), padding_value)
    return padded, astype(lengths, dtype_name(x))


def edit_distance(
    x: Value, label: Value, x_length: Any, label_length: Any, *, normalized: bool = False
) -> tuple[Array, Array]:
    return labelling.edit_distance(x, label, normalized, None, x_length, label_length)


def chunk_eval(
    x: Value,
    label: Value,
    length: Any,
    *,
    num_chunk_types: int,
    chunk_scheme: Literal["IOB", "IOE", "IOBES", "plain"] = "IOB",
    excluded_chunk_types: Sequence[int] = (),
) -> tuple[Array, ...]:
    return chunks.chunk_eval(x, label, chunk_scheme, num_chunk_types, excluded_chunk_types, length)


def gru_unit(
    x: Array,
    hidden: Array,
    weight: Array,
    bias: Array | None,
    *,
    activation: Literal[0, 1, 2, 3] = 2,
    gate_activation: Literal[0, 1, 2, 3] = 1,
    origin_mode: bool = False,
) -> tuple[Array, ...]:
    names = _UNIT_ACTIVATIONS[activation], _UNIT_ACTIVATIONS[gate_activation]
    bias_attr = False if bias is None else bias
    return units.gru_cell(x, hidden, weight.shape[-1], weight, bias_attr, *names, origin_mode)


def _count(x: Value) -> int:
    return len(x.offsets) - 1 if isinstance(x, Ragged) else 0
