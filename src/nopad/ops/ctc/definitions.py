"""CTC's operators: their schemas, back ends, shape rules and gradients.

The loss keeps the occupancy of each class that a sequence uses, so the backward pass is one sweep
over the logits, and the lattice is not held between the two.
"""

from typing import TYPE_CHECKING, Any

from nopad.ops.ctc.cpu import gradient, greedy, loss
from nopad.ops.operator import Cuts, Gradient, Operator, back_ends
from nopad.tensors.arrays import empty, unknown_size

if TYPE_CHECKING:
    from nopad.ops.ctc import portable
    from nopad.ops.ctc.gpu import operators as gpu
else:
    gpu, onnx, portable = back_ends(__package__)

_BATCH = "Tensor logits, Tensor offsets, Tensor labels, Tensor label_offsets"
_OFFSETS = {
    "offsets": Cuts("logits", "ctc_loss", "logits.offsets"),
    "label_offsets": Cuts("labels", "ctc_loss", "labels.offsets"),
}


def _fake_loss(logits: Any, offsets: Any, *rest: Any) -> tuple[Any, ...]:
    frames, slots = logits.shape[0], rest[-1] if rest[-1] >= 0 else unknown_size()
    losses = logits.new_empty(offsets.shape[0] - 1)
    return losses, empty((frames, 2), logits, "float64"), logits.new_empty((frames, slots))


LOSS = Operator(
    f"ctc_loss({_BATCH}, int blank, bool normalize, bool zero_infinity, SymInt slots)"
    " -> (Tensor, Tensor, Tensor)",
    cpu=loss.forward,
    gpu=gpu.forward,
    portable=portable.loss,
    fake=_fake_loss,
    gradient=Gradient(
        lambda inputs, output: (*inputs[:4], *output[1:], *inputs[4:6]),
        lambda saved, needs, weights: [_LOSS_BACKWARD(weights, *saved)],
    ),
    offsets=_OFFSETS,
)
_LOSS_BACKWARD: Operator = Operator(
    f"ctc_loss_backward(Tensor weights, {_BATCH}, Tensor norms, Tensor occupancy, int blank, "
    "bool normalize) -> Tensor",
    cpu=gradient.backward,
    gpu=gpu.backward,
    fake=lambda weights, logits, *_: logits.new_empty(logits.shape),
    offsets=_OFFSETS,
)
GREEDY_DECODE = Operator(
    "ctc_greedy_decode(Tensor logits, Tensor offsets, int blank) -> (Tensor, Tensor)",
    cpu=greedy.decode,
    gpu=gpu.greedy_decode,
    fake=lambda logits, offsets, _: (
        empty((unknown_size(),), logits, "int64"),
        offsets.new_empty(offsets.shape),
    ),
    offsets={"offsets": Cuts("logits", "ctc_greedy_decode", "logits.offsets")},
)
