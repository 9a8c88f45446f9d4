"""Attention's operators: their schemas, back ends, shape rules and gradient."""

from typing import TYPE_CHECKING, Any

from nopad.ops.attention.cpu.operators import backward, forward
from nopad.ops.attention.sight import Options
from nopad.ops.operator import Cuts, Gradient, Operator, Record, back_ends
from nopad.tensors.arrays import empty

if TYPE_CHECKING:
    from nopad.ops.attention import onnx, portable
    from nopad.ops.attention.gpu import operators as gpu
else:
    gpu, onnx, portable = back_ends(__package__)

_SEQUENCES = "Tensor q_offsets, Tensor k_offsets, Tensor v_offsets"
_ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, Tensor? bias, {_SEQUENCES}, Tensor? seed, "
    "int before, int after, int chunk, str? align, float scale, float dropout"
)
_OFFSETS = {f"{name}_offsets": Cuts(name, "attention", f"{name}.offsets") for name in "qkv"}
_RECORD = Record(len(Options._fields), list, Options)


def _fake(q: Any, k: Any, v: Any, *_: Any) -> tuple[Any, Any]:
    rows, heads, _width = q.shape
    norms = empty((heads, 2, rows), q, "float64" if q.dtype.itemsize == 8 else "float32")
    return q.new_empty((rows, heads, v.shape[2])), norms


def _fake_backward(_d_out: Any, _out: Any, norms: Any, needs_bias: bool, *args: Any) -> Any:
    d_bias = norms.new_empty(args[3].shape if needs_bias else (0, 0))
    return *(x.new_empty(x.shape) for x in args[:3]), d_bias


def _differentiate(saved: Any, needs: Any, d_out: Any) -> Any:
    return _BACKWARD(d_out, *saved[:2], bool(needs[3]), *saved[2:])


ATTENTION = Operator(
    f"attention_v2({_ARGUMENTS}) -> (Tensor, Tensor)",
    cpu=forward,
    gpu=gpu.forward,
    portable=portable.attention,
    onnx=onnx.attention,
    fake=_fake,
    gradient=Gradient(lambda inputs, output: (*output, *inputs), _differentiate),
    offsets=_OFFSETS,
    record=_RECORD,
)
_BACKWARD: Operator = Operator(
    f"attention_backward(Tensor d_out, Tensor out, Tensor norms, bool needs_bias, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    cpu=backward,
    gpu=gpu.backward,
    fake=_fake_backward,
    offsets=_OFFSETS,
    record=_RECORD,
)


def _upgraded(args: Any) -> tuple[Any, ...]:
    return *args[:3], None, *args[3:7], Options(args[7], args[8], 0, "start", *args[9:])


# Users' exported and traced files name this one, so its arguments can never change.
_STORED = Operator(
    f"attention(Tensor q, Tensor k, Tensor v, {_SEQUENCES}, Tensor? seed, "
    "int before, int after, float scale, float dropout) -> (Tensor, Tensor)",
    cpu=lambda *args: forward(*_upgraded(args)),
    gpu=lambda *args: gpu.forward(*_upgraded(args)),
    portable=lambda *args: portable.attention(*_upgraded(args)),
    onnx=lambda g, *args: onnx.attention(g, *_upgraded(args)),
    fake=_fake,
    gradient=Gradient(lambda inputs, output: (*output, *_upgraded(inputs)), _differentiate),
    offsets=_OFFSETS,
)
