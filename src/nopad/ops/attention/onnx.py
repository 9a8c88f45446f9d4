"""Attention in ONNX, on a padded batch."""

import numpy as np

from nopad.ops.attention.sight import UNLIMITED, Options
from nopad.torch_bridge.export.graph import Graph, Value
from nopad.torch_bridge.export.padding import Padding

_LONGEST = 1 << 30  # positions then fit 32 bits, should a runtime narrow them


def attention(
    g: Graph,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    q_offsets: Value,
    k_offsets: Value,
    v_offsets: Value,
    seed: Value | None,
    options: Options,
) -> tuple[Value, Value]:
    before, after, chunk, align, scale, dropout = options
    if dropout:
        raise NotImplementedError(
            "attention: dropout cannot be exported to ONNX. Call model.eval(), or pass dropout=0."
        )
    zero, hidden, factor = (np.array(x, g.dtype(q)) for x in (0, -np.inf, scale))
    unpaired = g.zero_unless(g.Not(g.Equal(k_offsets, v_offsets)), "k and v must have one shape")
    if align is None:
        unequal = g.Not(g.Equal(q_offsets, k_offsets))
        unpaired = g.Add(unpaired, g.zero_unless(unequal, "q and k of unequal lengths need align"))
    queries, keys = Padding(g, q_offsets, g.size(q)), Padding(g, k_offsets, g.size(k))
    heads = g.size(q, 1)
    shared = g.Div(g.Mul(g.Range(unpaired, heads, 1), g.size(k, 1)), heads)
    scores = g.MatMul(
        g.Transpose(g.Mul(queries.pad(q), factor), perm=[1, 2, 0, 3]),
        g.Transpose(g.Gather(keys.pad(k), shared, axis=2), perm=[1, 2, 3, 0]),
    )
    # These three are `(sequences, queries)`. Like `key`, they count from a sequence's first key.
    shift = g.Mul(g.Sub(keys.lengths, queries.lengths), int(align == "end"))
    own = g.Add(g.Range(0, queries.steps, 1), g.Unsqueeze(shift, [1]))
    first, end = _sight(g, own, g.Unsqueeze(keys.lengths, [1]), before, after, chunk)
    key = g.Range(0, keys.steps, 1)
    if bias is not None:
        reach, ahead = g.Div(g.size(bias, 1), 2), g.Sub(key, g.Unsqueeze(own, [2]))
        columns = g.Add(
            reach, g.Where(g.Less(g.Abs(ahead), reach), ahead, g.Mul(g.Sign(ahead), reach))
        )
        scores = g.Add(scores, g.Transpose(g.Gather(bias, columns, axis=1), perm=[1, 0, 2, 3]))
    too_early, in_time = (g.Less(key, g.Unsqueeze(bound, [1, 3])) for bound in (first, end))
    scores = g.Where(g.And(g.Not(too_early), in_time), scores, hidden)
    # Not Softmax, which has no answer for a query that sees no key.
    peak = g.Unsqueeze(g.reduce("ReduceMax", scores, 3), [3])
    weights = g.Exp(g.Sub(scores, g.Where(g.Equal(peak, hidden), zero, peak)))
    total = g.Unsqueeze(g.reduce("ReduceSum", weights, 3), [3])
    values, hides_keys = keys.pad(v), min(before, after) < UNLIMITED
    if hides_keys:  # a weight of 0 would hide no NaN
        values = g.Where(g.Less(g.Abs(values), np.array(np.inf, g.dtype(v))), values, zero)
    sums = g.MatMul(weights, g.Transpose(g.Gather(values, shared, axis=2), perm=[1, 2, 0, 3]))
    means = g.Where(g.Equal(total, zero), zero, g.Div(sums, total))
    out = queries.unpad(g.Transpose(means, perm=[2, 0, 1, 3]))
    if hides_keys:
        start = g.Gather(k_offsets, queries.sequence_ids)
        rows = [g.Add(start, queries.unpad(g.Transpose(x, perm=[1, 0]))) for x in (first, end)]
        out = g.Add(out, g.Gather(_sum_of_nonfinite(g, v, *rows), shared, axis=1))
    return out, g.Expand(zero, g.vector(heads, 2, g.size(q)))  # only backward reads the norms


def _sight(
    g: Graph, own: Value, count: Value, before: int, after: int, chunk: int
) -> tuple[Value, Value]:
    """The range of the keys that the queries at positions `own` see."""
    before, after, chunk = (min(size, _LONGEST) for size in (before, after, chunk))
    end = g.Add(own, after + 1)
    if chunk:
        end = g.Min(end, g.Mul(g.Div(g.Add(own, chunk), chunk), chunk))
    return g.Min(g.Max(g.Sub(own, before), 0), count), g.Min(g.Max(end, 0), count)


def _sum_of_nonfinite(g: Graph, v: Value, first: Value, end: Value) -> Value:
    """For each range of rows, what its NaNs and infinities add up to, or 0."""
    zero, top, bottom = (np.array(x, g.dtype(v)) for x in (0, np.inf, -np.inf))
    padded, terms = g.Pad(v, [1, 0, 0, 0, 0, 0]), []
    for limit, is_short in ((top, g.Less(padded, top)), (bottom, g.Greater(padded, bottom))):
        counts = g.CumSum(g.cast(g.Not(is_short), "int32"), 0)
        terms.append(
            g.Where(g.Greater(g.Gather(counts, end), g.Gather(counts, first)), limit, zero)
        )
    return g.Add(*terms)
