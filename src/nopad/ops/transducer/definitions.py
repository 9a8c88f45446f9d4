"""The transducer's operators: their schemas, back ends, shape rules and gradients.

Each loss also returns the `tape`. With `goes_back` that has each move's share of the paths, so the
backward pass needs no lattice.
"""

from typing import TYPE_CHECKING, Any

from nopad.ops.operator import Cuts, Gradient, Operator, back_ends
from nopad.ops.transducer.cpu import operators as cpu
from nopad.ops.transducer.tape import PLANES
from nopad.tensors.arrays import unknown_size

if TYPE_CHECKING:
    from nopad.ops.transducer import portable
    from nopad.ops.transducer.gpu import operators as gpu
else:
    gpu, onnx, portable = back_ends(__package__)

_LABELS = "Tensor targets, Tensor target_offsets, int blank"
_LOGITS = f"Tensor logits, Tensor offsets, SymInt frames, Tensor frame_offsets, {_LABELS}"
_LOGITS_OFFSETS = {
    "offsets": Cuts("logits", "rnnt_loss", "logits.offsets"),
    "frame_offsets": Cuts("frames", "rnnt_loss", "logits.lod[-2]"),
    "target_offsets": Cuts("targets", "rnnt_loss", "targets.offsets"),
}
_JOINER = (
    "Tensor encoded, Tensor predicted, Tensor weight, Tensor? bias, Tensor frame_offsets, "
    f"Tensor prefix_offsets, {_LABELS}, str activation"
)
_JOINER_OFFSETS = {
    "frame_offsets": Cuts("encoded", "transducer_loss", "encoded.offsets"),
    "prefix_offsets": Cuts("predicted", "transducer_loss", "predicted.offsets"),
    "target_offsets": Cuts("targets", "transducer_loss", "targets.offsets"),
}


def _fake_results(like: Any, frame_offsets: Any, cells: Any) -> tuple[Any, Any]:
    return like.new_empty(frame_offsets.shape[0] - 1), like.new_empty((PLANES, cells))


def _fake_gradients(_weights: Any, _tape: Any, *args: Any) -> tuple[Any, ...]:
    shapes = *(tensor.shape for tensor in args[:3]), args[2].shape[:1]
    return tuple(args[0].new_empty(shape) for shape in shapes)


def _save(inputs: Any, output: Any) -> tuple[Any, ...]:
    return output[1], *inputs[:-1]


LOSS = Operator(
    f"rnnt_loss({_LOGITS}, bool goes_back) -> (Tensor, Tensor)",
    cpu=cpu.loss,
    gpu=gpu.loss,
    portable=portable.loss,
    fake=lambda logits, *rest: _fake_results(logits, rest[2], logits.shape[0]),
    gradient=Gradient(_save, lambda saved, needs, weights: [_LOSS_BACKWARD(weights, *saved)]),
    offsets=_LOGITS_OFFSETS,
)
_LOSS_BACKWARD: Operator = Operator(
    f"rnnt_loss_backward(Tensor weights, Tensor tape, {_LOGITS}) -> Tensor",
    cpu=cpu.loss_backward,
    gpu=gpu.loss_backward,
    fake=lambda weights, tape, logits, *_: logits.new_empty(logits.shape),
    offsets=_LOGITS_OFFSETS,
)
JOINED_LOSS = Operator(
    f"transducer_loss({_JOINER}, bool goes_back) -> (Tensor, Tensor)",
    cpu=cpu.joined_loss,
    gpu=gpu.joined_loss,
    portable=portable.joined_loss,
    fake=lambda encoded, *rest: _fake_results(encoded, rest[3], unknown_size()),
    gradient=Gradient(
        _save, lambda saved, needs, weights: _JOINED_LOSS_BACKWARD(weights, *saved, needs[2])
    ),
    offsets=_JOINER_OFFSETS,
)
_JOINED_LOSS_BACKWARD: Operator = Operator(
    f"transducer_loss_backward(Tensor weights, Tensor tape, {_JOINER}, bool needs_weight)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    cpu=cpu.joined_loss_backward,
    gpu=gpu.joined_loss_backward,
    fake=_fake_gradients,
    offsets=_JOINER_OFFSETS,
)
