"""The convolution's operators: their schemas, back ends, shape rules and gradient."""

from typing import TYPE_CHECKING, Any

from nopad.ops.conv.cpu import operators
from nopad.ops.conv.geometry import Geometry
from nopad.ops.operator import Cuts, Gradient, Operator, back_ends
from nopad.tensors.arrays import unknown_size

if TYPE_CHECKING:
    from nopad.ops.conv import onnx, portable
else:
    gpu, onnx, portable = back_ends(__package__)

_LAYOUT = "Tensor offsets, int groups, int stride, int dilation, int before, int after"


def _offsets(rows: str) -> dict[str, Cuts]:
    return {"offsets": Cuts(rows, "sequence_conv", "x.offsets")}


def _fake(x: Any, weight: Any, bias: Any, offsets: Any, groups: int, *steps: int) -> Any:
    rows = x.shape[0] if Geometry(weight.shape[2], *steps).keeps_lengths() else unknown_size()
    return x.new_empty((rows, weight.shape[0]))


def _differentiate(saved: Any, needs: Any, d_out: Any) -> tuple[Any, ...]:
    x, weight, *layout = saved
    d_out = d_out.contiguous()  # once for all three
    return (
        _INPUT_GRADIENT(d_out, weight, x.shape[0], *layout) if needs[0] else None,
        _WEIGHT_GRADIENT(d_out, x, weight.shape[2], *layout) if needs[1] else None,
        _BIAS_GRADIENT(d_out) if needs[2] else None,
    )


CONV = Operator(
    f"sequence_conv(Tensor x, Tensor weight, Tensor? bias, {_LAYOUT}) -> Tensor",
    cpu=operators.forward,
    portable=portable.convolve,
    onnx=onnx.convolve,
    fake=_fake,
    gradient=Gradient(lambda inputs, output: (*inputs[:2], *inputs[3:]), _differentiate),
    offsets=_offsets("x"),
)
_INPUT_GRADIENT = Operator(
    f"sequence_conv_input_gradient(Tensor d_out, Tensor weight, SymInt rows, {_LAYOUT}) -> Tensor",
    cpu=operators.input_gradient,
    fake=lambda d_out, weight, rows, offsets, groups, *_: d_out.new_empty(
        (rows, groups * weight.shape[1])
    ),
    offsets=_offsets("rows"),
)
_WEIGHT_GRADIENT = Operator(
    f"sequence_conv_weight_gradient(Tensor d_out, Tensor x, SymInt taps, {_LAYOUT}) -> Tensor",
    cpu=operators.weight_gradient,
    fake=lambda d_out, x, taps, offsets, groups, *_: x.new_empty(
        (d_out.shape[1], x.shape[1] // groups, taps)
    ),
    offsets=_offsets("x"),
)
_BIAS_GRADIENT = Operator(
    "sequence_conv_bias_gradient(Tensor d_out) -> Tensor",
    cpu=operators.bias_gradient,
    fake=lambda d_out: d_out.new_empty(d_out.shape[1]),
)
