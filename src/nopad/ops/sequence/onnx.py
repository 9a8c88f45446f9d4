"""The sequence family in ONNX."""

import numpy as np

from nopad.torch_bridge.export.graph import Graph, Value
from nopad.torch_bridge.export.padding import Padding


def pool(g: Graph, x: Value, offsets: Value, mode: str, pad_value: float) -> Value:
    padding, dtype = Padding(g, offsets, g.size(x)), g.dtype(x)
    lengths = g.Reshape(padding.lengths, [-1] + [1] * (g.rank(x) - 1))
    if mode in ("max", "min"):
        padded = padding.pad(x, np.array(-np.inf if mode == "max" else np.inf, dtype))
        pooled = g.extreme(mode, padded, dtype)
    elif mode in ("first", "last"):
        pooled = padding.pick(x, 0 if mode == "first" else g.Sub(padding.lengths, 1))
    else:
        pooled = g.reduce("ReduceSum", padding.pad(x), 0)
        if mode != "sum":
            counts = g.cast(lengths, dtype)
            pooled = g.Div(pooled, g.Sqrt(counts) if mode == "sqrt" else counts)
    pooled = g.Where(g.Greater(lengths, 0), pooled, np.array(pad_value, dtype))
    return padding.unpad_sequences(pooled)


def softmax(g: Graph, x: Value, offsets: Value) -> Value:
    padding = Padding(g, offsets, g.size(x))
    padded = padding.pad(x, np.array(-np.inf, g.dtype(x)))
    # ONNX Runtime's Softmax gives -inf a small weight, and no NaN where a column has no other.
    weights = g.Exp(g.Sub(padded, g.reduce("ReduceMax", padded, 0)))
    return padding.unpad(g.Div(weights, g.reduce("ReduceSum", weights, 0)))


def scan(g: Graph, x: Value, offsets: Value, reverse: bool) -> Value:
    padding = Padding(g, offsets, g.size(x))
    return padding.unpad(g.CumSum(padding.pad(x), 0, reverse=int(reverse)))


def reversed_rows(g: Graph, offsets: Value, rows: Value) -> Value:
    padding = _padding(g, offsets, rows)
    ends = g.Gather(offsets, g.Add(padding.sequence_ids, 1))
    return g.Sub(g.Sub(ends, 1), padding.positions)


def repeated_items(g: Graph, offsets: Value, total: Value) -> Value:
    return _padding(g, offsets, total).sequence_ids


def _padding(g: Graph, offsets: Value, rows: Value | int) -> Padding:
    # The tracing exporter hands over the example's count, which must not reach the file.
    return Padding(g, offsets, g.Gather(offsets, -1) if isinstance(rows, int) else rows)
