"""Attention's operators: their schemas, back ends, shape rules and gradient."""

from typing import TYPE_CHECKING, Any

from nopad.ops.attention.cpu.operators import backward, forward
from nopad.ops.operator import Cuts, Gradient, Operator, back_ends

if TYPE_CHECKING:
    from nopad.ops.attention import onnx, portable
else:
    gpu, onnx, portable = back_ends(__package__)

_SEQUENCES = "Tensor q_offsets, Tensor k_offsets, Tensor v_offsets"
_ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, Tensor? bias, {_SEQUENCES}, Tensor? seed, "
    "int before, int after, int chunk, str? align, float scale, float dropout"
)
_OFFSETS = {f"{name}_offsets": Cuts(name, "attention", f"{name}.offsets") for name in "qkv"}


def _fake(q: Any, k: Any, v: Any, *_: Any) -> tuple[Any, Any]:
    rows, heads, _width = q.shape
    return q.new_empty((rows, heads, v.shape[2])), q.new_empty((heads, 2, rows))


def _fake_backward(
    _d_out: Any, _out: Any, norms: Any, q: Any, k: Any, v: Any, bias: Any, *_: Any
) -> tuple[Any, ...]:
    d_bias = norms.new_empty((0, 0) if bias is None else bias.shape)
    return *(x.new_empty(x.shape) for x in (q, k, v)), d_bias


def _differentiate(saved: Any, _needs: Any, d_out: Any) -> Any:
    return _BACKWARD(d_out, *saved)


ATTENTION = Operator(
    f"attention_v2({_ARGUMENTS}) -> (Tensor, Tensor)",
    cpu=forward,
    portable=portable.attention,
    onnx=onnx.attention,
    fake=_fake,
    gradient=Gradient(lambda inputs, output: (*output, *inputs), _differentiate),
    offsets=_OFFSETS,
)
_BACKWARD: Operator = Operator(
    f"attention_backward(Tensor d_out, Tensor out, Tensor norms, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    cpu=backward,
    fake=_fake_backward,
    offsets=_OFFSETS,
)


def _upgraded(args: Any) -> tuple[Any, ...]:
    return *args[:3], None, *args[3:9], 0, "start", *args[9:]


# Users' exported and traced files name this one, so its arguments can never change.
_STORED = Operator(
    f"attention(Tensor q, Tensor k, Tensor v, {_SEQUENCES}, Tensor? seed, "
    "int before, int after, float scale, float dropout) -> (Tensor, Tensor)",
    cpu=lambda *args: forward(*_upgraded(args)),
    portable=lambda *args: portable.attention(*_upgraded(args)),
    onnx=lambda g, *args: onnx.attention(g, *_upgraded(args)),
    fake=_fake,
    gradient=Gradient(lambda inputs, output: (*output, *_upgraded(inputs)), _differentiate),
    offsets=_OFFSETS,
)
