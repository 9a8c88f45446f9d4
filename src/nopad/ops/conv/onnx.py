"""The convolution in ONNX: one `Conv`, on a padded batch."""

from nopad.torch_bridge.export.graph import Graph, Value
from nopad.torch_bridge.export.padding import Padding, lengths_of


def convolve(
    g: Graph,
    x: Value,
    weight: Value,
    bias: Value | None,
    offsets: Value,
    groups: int,
    stride: int,
    dilation: int,
    before: int,
    after: int,
) -> Value:
    reach, lengths = g.Mul(g.Sub(g.size(weight, 2), 1), dilation), lengths_of(g, offsets, g.size(x))
    room = g.Max(g.Sub(g.Add(lengths, before + after + stride - 1), reach), 0)
    counts = g.Mul(g.Div(room, stride), g.Min(lengths, 1))
    new_offsets = g.CumSum(g.Concat([0], counts, axis=0), 0)
    result = Padding(g, new_offsets, g.Gather(new_offsets, -1))
    padded = g.Transpose(Padding(g, offsets, g.size(x)).pad(x), perm=[1, 2, 0])
    # Conv fails unless some window fits.
    padded = g.Pad(padded, g.vector(0, 0, 0, 0, 0, reach))
    parameters = [weight] if bias is None else [weight, bias]
    steps = {"strides": [stride], "dilations": [dilation], "pads": [before, after]}
    out = g.Transpose(g.Conv(padded, *parameters, group=groups, **steps), perm=[2, 0, 1])
    return result.unpad(g.Slice(out, [0], g.vector(result.steps)))
