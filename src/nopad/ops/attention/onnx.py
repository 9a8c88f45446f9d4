"""Attention in ONNX, on a padded batch."""

import numpy as np

from nopad.torch_bridge.export.graph import Graph, Value
from nopad.torch_bridge.export.padding import Padding


def attention(
    g: Graph,
    q: Value,
    k: Value,
    v: Value,
    q_offsets: Value,
    k_offsets: Value,
    v_offsets: Value,
    seed: Value | None,
    before: int,
    after: int,
    scale: float,
    dropout: float,
) -> tuple[Value, Value]:
    if dropout:
        raise NotImplementedError(
            "attention: dropout cannot be exported to ONNX. Call model.eval(), or pass dropout=0."
        )
    zero, hidden, factor = (np.array(x, g.dtype(q)) for x in (0, -np.inf, scale))
    unpaired = g.zero_unless(g.Not(g.Equal(k_offsets, v_offsets)), "k and v must have one shape")
    queries, keys = Padding(g, q_offsets, g.size(q)), Padding(g, k_offsets, g.size(k))
    heads = g.size(q, 1)
    shared = g.Div(g.Mul(g.Range(unpaired, heads, 1), g.size(k, 1)), heads)
    scores = g.MatMul(
        g.Transpose(g.Mul(queries.pad(q), factor), perm=[1, 2, 0, 3]),
        g.Transpose(g.Gather(keys.pad(k), shared, axis=2), perm=[1, 2, 3, 0]),
    )
    ahead = g.Sub(g.Range(0, keys.steps, 1), g.Unsqueeze(g.Range(0, queries.steps, 1), [1]))
    in_window = g.And(g.GreaterOrEqual(ahead, -before), g.LessOrEqual(ahead, after))
    is_real = g.Unsqueeze(g.Transpose(keys.live, perm=[1, 0]), [1, 2])
    scores = g.Where(g.And(is_real, in_window), scores, hidden)
    # Not Softmax, which has no answer for a query that sees no key.
    peak = g.Unsqueeze(g.reduce("ReduceMax", scores, 3), [3])
    weights = g.Exp(g.Sub(scores, g.Where(g.Equal(peak, hidden), zero, peak)))
    total = g.Unsqueeze(g.reduce("ReduceSum", weights, 3), [3])
    sums = g.MatMul(weights, g.Transpose(g.Gather(keys.pad(v), shared, axis=2), perm=[1, 2, 0, 3]))
    means = g.Where(g.Equal(total, zero), zero, g.Div(sums, total))
    norms = g.Expand(zero, g.vector(heads, 2, g.size(q)))  # only backward reads them
    return queries.unpad(g.Transpose(means, perm=[2, 0, 1, 3])), norms
