"""Attention's operators: their schemas, back ends, shape rules and gradient."""

from typing import TYPE_CHECKING, Any

from nopad.ops.attention.cpu.operators import backward, forward
from nopad.ops.operator import Cuts, Gradient, Operator, back_ends

if TYPE_CHECKING:
    from nopad.ops.attention import onnx, portable
else:
    gpu, onnx, portable = back_ends(__package__)

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, Tensor v_offsets, "
    "Tensor? seed, int before, int after, float scale, float dropout"
)
_OFFSETS = {f"{name}_offsets": Cuts(name, "attention", f"{name}.offsets") for name in "qkv"}


def _fake(q: Any, k: Any, v: Any, *_: Any) -> tuple[Any, Any]:
    rows, heads, _width = q.shape
    return q.new_empty((rows, heads, v.shape[2])), q.new_empty((heads, 2, rows))


ATTENTION = Operator(
    f"attention({_ARGUMENTS}) -> (Tensor, Tensor)",
    cpu=forward,
    portable=portable.attention,
    onnx=onnx.attention,
    fake=_fake,
    gradient=Gradient(
        lambda inputs, output: (*output, *inputs),
        lambda saved, needs, d_out: _BACKWARD(d_out, *saved),
    ),
    offsets=_OFFSETS,
)
_BACKWARD: Operator = Operator(
    f"attention_backward(Tensor d_out, Tensor out, Tensor norms, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor)",
    cpu=backward,
    fake=lambda *args: tuple(x.new_empty(x.shape) for x in args[3:6]),
    offsets=_OFFSETS,
)
