"""The sequence family's operators, and its index plans, which traced code calls as operators."""

from typing import TYPE_CHECKING, Any

from nopad.ops.operator import Cuts, Gradient, Operator, back_ends
from nopad.ops.sequence.cpu import plans, pool, scan, softmax
from nopad.tensors.arrays import empty, unknown_size

if TYPE_CHECKING:
    from nopad.ops.sequence import onnx, portable
    from nopad.ops.sequence.gpu import operators as gpu
else:
    gpu, onnx, portable = back_ends(__package__)


def _offsets(op: str, rows: str) -> dict[str, Cuts]:
    return {"offsets": Cuts(rows, op, "x.offsets")}


def _save_pool(inputs: Any, output: Any) -> tuple[Any, ...]:
    x, offsets, mode, _ = inputs
    if mode in pool.EXTREMES:
        return mode, offsets, x, output
    return mode, offsets, mode, x.shape[0]


def _differentiate_pool(saved: Any, _: Any, grad: Any) -> list[Any]:
    backward = _POOL_EXTREME_BACKWARD if saved[0] in pool.EXTREMES else _POOL_SUM_BACKWARD
    return [backward(grad, *saved[1:])]


POOL = Operator(
    "sequence_pool(Tensor x, Tensor offsets, str mode, float pad_value) -> Tensor",
    cpu=pool.forward,
    gpu=gpu.pool,
    portable=portable.pool,
    fake=lambda x, offsets, mode, pad_value: x.new_empty((offsets.shape[0] - 1, *x.shape[1:])),
    gradient=Gradient(
        _save_pool, _differentiate_pool, is_linear=lambda inputs: inputs[2] not in pool.EXTREMES
    ),
    offsets=_offsets("sequence_pool", "x"),
    onnx=onnx.pool,
)
_POOL_SUM_BACKWARD = Operator(
    "sequence_pool_sum_backward(Tensor grad, Tensor offsets, str mode, SymInt rows) -> Tensor",
    cpu=pool.sum_backward,
    gpu=gpu.pool_sum_backward,
    fake=lambda grad, offsets, mode, rows: grad.new_empty((rows, *grad.shape[1:])),
    offsets=_offsets("sequence_pool", "rows"),
)
_POOL_EXTREME_BACKWARD = Operator(
    "sequence_pool_extreme_backward(Tensor grad, Tensor offsets, Tensor x, Tensor out) -> Tensor",
    cpu=pool.extreme_backward,
    gpu=gpu.pool_extreme_backward,
    fake=lambda grad, offsets, x, out: x.new_empty(x.shape),
    offsets=_offsets("sequence_pool", "x"),
)
SOFTMAX = Operator(
    "sequence_softmax(Tensor x, Tensor offsets) -> Tensor",
    cpu=softmax.forward,
    gpu=gpu.softmax,
    portable=portable.softmax,
    fake=lambda x, offsets: x.new_empty(x.shape),
    gradient=Gradient(
        lambda inputs, output: (inputs[1], output),
        lambda saved, needs, grad: [_SOFTMAX_BACKWARD(grad, *saved)],
    ),
    offsets=_offsets("sequence_softmax", "x"),
    onnx=onnx.softmax,
)
_SOFTMAX_BACKWARD: Operator = Operator(
    "sequence_softmax_backward(Tensor grad, Tensor offsets, Tensor y) -> Tensor",
    cpu=softmax.backward,
    gpu=gpu.softmax_backward,
    fake=lambda grad, offsets, y: y.new_empty(y.shape),
    offsets=_offsets("sequence_softmax", "y"),
)
SCAN: Operator = Operator(
    "sequence_scan(Tensor x, Tensor offsets, bool reverse) -> Tensor",
    cpu=scan.forward,
    portable=portable.scan,
    fake=lambda x, offsets, reverse: x.new_empty(x.shape),
    gradient=Gradient(
        lambda inputs, output: (inputs[1], not inputs[2]),
        lambda saved, needs, grad: [SCAN(grad, *saved)],
        is_linear=lambda inputs: True,
    ),
    offsets=_offsets("cumsum", "x"),
    onnx=onnx.scan,
)


def _fake_selection(op: str, lod: list[Any], rows: int, items: Any) -> list[Any]:
    return [items.new_empty(size) for size in (items.shape[0] + 1, *(unknown_size() for _ in lod))]


REVERSED_ROWS = Operator(
    "reversed_rows(Tensor offsets, SymInt rows) -> Tensor",
    cpu=plans.reversed_rows,
    fake=lambda offsets, rows: offsets.new_empty(rows),
    offsets=_offsets("sequence_reverse", "rows"),
    onnx=onnx.reversed_rows,
)
REPEATED_ITEMS = Operator(
    "repeated_items(Tensor offsets, SymInt total) -> Tensor",
    cpu=plans.repeated_items,
    fake=lambda offsets, total: offsets.new_empty(total),
    offsets={"offsets": Cuts("total", "sequence_expand", "the offsets of y")},
    onnx=onnx.repeated_items,
)
MERGED_ITEMS = Operator(
    "merged_items(Tensor mask, SymInt true_count, SymInt false_count) -> Tensor",
    cpu=plans.merged_items,
    fake=lambda mask, true_count, false_count: empty(mask.shape, mask, "int64"),
)
INTERLEAVED_ITEMS = Operator(
    "interleaved_items(Tensor[] lods, int inputs) -> Tensor",
    cpu=plans.interleaved_items,
    fake=lambda lods, inputs: lods[-1].new_empty(inputs * (lods[-1].shape[0] - 1)),
)
SELECTED_ROWS = Operator(
    "selected_rows(str op, Tensor[] lod, SymInt rows, Tensor items) -> Tensor[]",
    cpu=plans.selected_rows,
    fake=_fake_selection,
)
PERMUTED_ROWS = Operator(  # the same for a permutation, where tracing can tell the sizes
    "permuted_rows(str op, Tensor[] lod, SymInt rows, Tensor items) -> Tensor[]",
    cpu=plans.selected_rows,
    fake=lambda op, lod, rows, items: [
        *(at.new_empty(at.shape) for at in lod),
        items.new_empty(rows),
    ],
)
