"""The CRF's operators: their schemas, back ends, shape rules and gradients."""

from typing import TYPE_CHECKING, Any

from nopad.ops.crf.cpu.chain import padded_width
from nopad.ops.crf.cpu.loss import loss, loss_backward
from nopad.ops.crf.cpu.marginals import marginals, marginals_backward
from nopad.ops.crf.cpu.search import decode
from nopad.ops.operator import Cuts, Gradient, Operator, back_ends
from nopad.tensors.arrays import empty

if TYPE_CHECKING:
    from nopad.ops.crf import onnx, portable
    from nopad.ops.crf.gpu import operators as gpu
else:
    gpu, onnx, portable = back_ends(__package__)

_PARAMETERS = "Tensor transitions, Tensor start, Tensor end"
_SCORES = f"Tensor emissions, {_PARAMETERS}, Tensor offsets"
_GRADIENTS = "(Tensor, Tensor, Tensor, Tensor)"


def _offsets(op: str, rows: str = "emissions") -> dict[str, Cuts]:
    return {"offsets": Cuts(rows, op, "emissions.offsets")}


def _like(*tensors: Any) -> tuple[Any, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def _fake_loss(emissions: Any, *args: Any) -> tuple[Any, ...]:
    *_, offsets, _, _, unknown_tag = args
    (rows, size), sequences = emissions.shape, offsets.shape[0] - 1
    lattices = 1 if unknown_tag is None else 2
    return (
        emissions.new_empty(sequences),
        empty((lattices, 2, rows, padded_width(size)), emissions, "float64"),
        empty((lattices, sequences), emissions, "bool"),
    )


def _fake_loss_backward(*args: Any) -> tuple[Any, ...]:
    *_, transitions, start, end, _, tags, _ = args
    return start.new_empty((tags.shape[0], start.shape[0])), *_like(transitions, start, end)


LOSS = Operator(
    f"crf_loss({_SCORES}, Tensor tags, Tensor tag_offsets, SymInt? unknown_tag)"
    " -> (Tensor, Tensor, Tensor)",
    cpu=loss,
    gpu=gpu.loss,
    portable=portable.loss,
    fake=_fake_loss,
    gradient=Gradient(
        # The losses are copied, so that the caller may scale them in place.
        lambda inputs, output: (output[0].clone(), *output[1:], *inputs[1:6]),
        lambda saved, needs, d_losses: _LOSS_BACKWARD(d_losses, *saved, needs[1]),
    ),
    offsets=_offsets("crf_loss") | {"tag_offsets": Cuts("tags", "crf_loss", "tags.offsets")},
)
_LOSS_BACKWARD: Operator = Operator(
    "crf_loss_backward(Tensor d_losses, Tensor losses, Tensor tables, Tensor in_logs, "
    f"{_PARAMETERS}, Tensor offsets, Tensor tags, bool needs_transitions) -> {_GRADIENTS}",
    cpu=loss_backward,
    gpu=gpu.loss_backward,
    fake=_fake_loss_backward,
    offsets=_offsets("crf_loss", "tags"),
)
MARGINALS = Operator(
    f"crf_marginals({_SCORES}) -> Tensor",
    cpu=marginals,
    gpu=gpu.marginals,
    portable=portable.marginals,
    fake=lambda emissions, *_: emissions.new_empty(emissions.shape),
    gradient=Gradient(
        lambda inputs, output: inputs,
        lambda saved, needs, d_marginals: _MARGINALS_BACKWARD(d_marginals, *saved, needs[1]),
    ),
    offsets=_offsets("crf_marginals"),
    onnx=onnx.marginals,
)
_MARGINALS_BACKWARD: Operator = Operator(
    f"crf_marginals_backward(Tensor d_marginals, {_SCORES}, bool needs_transitions)"
    f" -> {_GRADIENTS}",
    cpu=marginals_backward,
    gpu=gpu.marginals_backward,
    fake=lambda _, *args: _like(*args[:4]),
    offsets=_offsets("crf_marginals"),
)
DECODE = Operator(
    f"crf_decode({_SCORES}) -> Tensor",
    cpu=decode,
    gpu=gpu.decode,
    fake=lambda emissions, *_: empty(emissions.shape[:1], emissions, "int64"),
    offsets=_offsets("crf_decode"),
    onnx=onnx.decode,
)
