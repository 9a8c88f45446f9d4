"""Embedding bags in ONNX, which pools only rectangles."""

from typing import Any

import numpy as np

from nopad.ops.rows.onnx import take
from nopad.torch_bridge.export.graph import Graph, Value
from nopad.torch_bridge.export.padding import Padding


def pool(
    g: Graph,
    table: Value,
    ids: Value,
    offsets: Value,
    weights: Value | None,
    mode: str,
    padding_idx: int | None,
    *_: Any,
) -> tuple[Value, Value]:
    padding, dtype = Padding(g, offsets, g.size(ids)), g.dtype(table)
    keys, is_real = padding.pad(ids), padding.live
    if padding_idx is not None:
        is_real = g.And(is_real, g.Not(g.Equal(keys, padding_idx)))
    rows, is_real = take(g, table, keys, 0, "embedding_bag"), g.Unsqueeze(is_real, [2])
    if weights is not None:
        rows = g.Mul(rows, g.Unsqueeze(padding.pad(weights), [2]))
    rows = g.Where(is_real, rows, np.array(-np.inf if mode == "max" else 0, dtype))
    pooled = g.extreme(mode, rows, dtype) if mode == "max" else g.reduce("ReduceSum", rows, 0)
    counts = g.reduce("ReduceSum", g.cast(is_real, "int64"), 0)
    if mode == "mean":
        pooled = g.Div(pooled, g.cast(g.Max(counts, 1), dtype))
    elif mode == "max":
        pooled = g.Where(g.Greater(counts, 0), pooled, np.array(0, dtype))
    return padding.unpad_sequences(pooled), g.constant(np.zeros((0, 0), np.int64))
