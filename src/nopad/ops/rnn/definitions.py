"""One recurrent layer as an operator. A state of None is zeros, and so is a gradient of None."""

from typing import TYPE_CHECKING, Any

from nopad.gpu.routing import on_gpu
from nopad.ops.operator import Cuts, Gradient, Operator, Record, back_ends
from nopad.ops.rnn.cpu import layer as cpu
from nopad.ops.rnn.cpu.layout import layout_of, tape_width
from nopad.ops.rnn.gpu import layout as gpu_layout
from nopad.ops.rnn.shapes import Network, from_plain, state_shapes, to_plain
from nopad.tensors.arrays import dtype_name

if TYPE_CHECKING:
    from nopad.ops.rnn import onnx, portable
    from nopad.ops.rnn.gpu import operators as gpu
else:
    gpu, onnx, portable = back_ends(__package__)

_OFFSETS = {"offsets": Cuts("x", "rnn", "x.offsets")}
_LAYER, _RECORD = "SymInt[] layer, float[] clips", Record(2, to_plain, from_plain)


def _fake_forward(x: Any, offsets: Any, *args: Any) -> tuple[Any, ...]:
    *_, with_cells, taped, layer = args
    rows, directions = x.shape[0], layer.directions
    if on_gpu(x):
        width = gpu_layout.tape_width(layer)
    else:
        width = tape_width(layout_of(layer, dtype_name(x)), x.element_size())
    return (
        x.new_empty(rows, directions * layer.outputs),
        x.new_empty(rows, directions * layer.hidden * with_cells),
        *map(x.new_empty, state_shapes(layer, offsets.shape[0] - 1)),
        x.new_empty(directions, rows, width * taped),
    )


def _fake_backward(*args: Any) -> list[Any]:
    *_, x, offsets, _, weights, needs_x, needs_weights, layer = args
    shapes = [x.shape if needs_x else (0,), *state_shapes(layer, offsets.shape[0] - 1)]
    return [x.new_empty(shape) for shape in shapes + [w.shape for w in weights if needs_weights]]


def _save(inputs: Any, output: Any) -> tuple[Any, ...]:
    x, offsets, _, _, weights, with_cells, taped, layer = inputs
    return with_cells, taped, layer, x, offsets, output[4], *weights


def _differentiate(saved: Any, needs: Any, d_y: Any, d_cells: Any, *d_state: Any) -> Any:
    layer: Network
    with_cells, taped, layer, x, offsets, tape, *weights = saved
    if not taped:
        raise RuntimeError(
            "rnn_layer: backward needs the tape, but the call had taped=False. To train an "
            "exported model, export it outside torch.no_grad(), with weights that require grad."
        )
    upstream = d_y, d_cells if with_cells else None, *d_state
    d_x, d_h, d_c, *d_weights = _LAYER_BACKWARD(
        *upstream, x, offsets, tape, weights, needs[0], any(needs[4]), layer
    )
    return d_x, None, d_h, d_c, d_weights


LAYER = Operator(
    "rnn_layer(Tensor x, Tensor offsets, Tensor? h, Tensor? c, Tensor[] weights, bool with_cells, "
    f"bool taped, {_LAYER}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    cpu=cpu.forward,
    gpu=gpu.forward,
    portable=portable.forward,
    fake=_fake_forward,
    gradient=Gradient(_save, _differentiate, results=4),
    offsets=_OFFSETS,
    record=_RECORD,
    onnx=onnx.forward,
)
_LAYER_BACKWARD = Operator(
    "rnn_layer_backward(Tensor? d_y, Tensor? d_cells, Tensor? d_h, Tensor? d_c, Tensor x, "
    "Tensor offsets, Tensor tape, Tensor[] weights, bool needs_x, bool needs_weights, "
    f"{_LAYER}) -> Tensor[]",
    cpu=cpu.backward,
    gpu=gpu.backward,
    fake=_fake_backward,
    offsets=_OFFSETS,
    record=_RECORD,
    lead="x",
)
