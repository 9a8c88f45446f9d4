"""The operator behind `embedding_bag`, and the gradients of its table and its weights."""

from typing import TYPE_CHECKING, Any

from nopad.ops.bag.cpu import backward, forward
from nopad.ops.operator import Cuts, Gradient, Operator, back_ends
from nopad.tensors.arrays import empty, unknown_size

if TYPE_CHECKING:
    from nopad.ops.bag import onnx, portable
    from nopad.ops.bag.gpu import operators as gpu
else:
    gpu, onnx, portable = back_ends(__package__)

_BAGS = "Tensor ids, Tensor offsets"
_OPTIONS = "str mode, int? padding, bool sparse_grad, bool average"
_OFFSETS = {"offsets": Cuts("ids", "embedding_bag", "ids.offsets")}


def _fake(table: Any, ids: Any, offsets: Any, weights: Any, mode: str, *_: Any) -> tuple[Any, Any]:
    bags, width = offsets.shape[0] - 1, table.shape[1]
    winners = empty((bags if mode == "max" else 0, width), table, "int64")
    return table.new_empty((bags, width)), winners


def _fake_table_gradient(upstream: Any, *args: Any) -> tuple[Any, Any]:
    *_, size, _mode, _padding, sparse_grad, _average = args
    stored = unknown_size() if sparse_grad else size
    rows = empty((stored if sparse_grad else 0,), upstream, "int64")
    return rows, upstream.new_empty((stored, upstream.shape[1]))


def _save(inputs: Any, output: Any) -> tuple[Any, ...]:
    table, ids, offsets, weights, *options = inputs
    # Unless it is needed, the table may be edited before backward, as `max_norm` does.
    kept = table if weights is not None and weights.requires_grad else None
    return [], kept, table.shape[0], ids, offsets, weights, output[1], *options


def _differentiate(saved: Any, needs: Any, upstream: Any) -> list[Any]:
    from nopad.tensors.sparse.tensors import row_sparse_tensor

    held, table, size, ids, offsets, weights, winners, *options = saved
    _mode, padding, sparse_grad, _average = options
    d_table = d_weights = None
    if needs[0]:
        rows, d_table = _TABLE_GRADIENT(upstream, ids, offsets, weights, winners, size, *options)
        if sparse_grad:  # torch keeps the coalesced flag only of a gradient that is held
            held[:] = [d_table := row_sparse_tensor(d_table, rows, (size, upstream.shape[1]))]
    if table is not None:
        d_weights = _WEIGHT_GRADIENT(upstream, table, ids, offsets, padding)
    return [d_table, None, None, d_weights]


# For "max", the second result says which id won each column, counting those that are not padding.
BAG = Operator(
    f"embedding_bag(Tensor table, {_BAGS}, Tensor? weights, {_OPTIONS}) -> (Tensor, Tensor)",
    cpu=forward.pool,
    gpu=gpu.pool,
    portable=portable.pool,
    onnx=onnx.pool,
    fake=_fake,
    gradient=Gradient(_save, _differentiate, is_sparse=lambda inputs: inputs[6]),
    offsets=_OFFSETS,
)
_TABLE_GRADIENT: Operator = Operator(
    f"embedding_bag_table_gradient(Tensor upstream, {_BAGS}, Tensor? weights, Tensor winners, "
    f"SymInt size, {_OPTIONS}) -> (Tensor, Tensor)",
    cpu=backward.table_gradient,
    gpu=gpu.table_gradient,
    fake=_fake_table_gradient,
    offsets=_OFFSETS,
)
_WEIGHT_GRADIENT: Operator = Operator(
    f"embedding_bag_weight_gradient(Tensor upstream, Tensor table, {_BAGS}, int? padding)"
    " -> Tensor",
    cpu=backward.weight_gradient,
    gpu=gpu.weight_gradient,
    fake=lambda upstream, table, ids, *_: upstream.new_empty(ids.shape),
    offsets=_OFFSETS,
)
