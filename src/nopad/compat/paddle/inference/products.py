"""Products with saved weights as `FrozenLinear`s, whose results do not depend on the batch."""

from functools import partial
from typing import Any

import numpy as np

import nopad
from nopad.compat.paddle.inference import room
from nopad.compat.paddle.inference.arithmetic import as_matrix
from nopad.compat.paddle.inference.rules import Rule, plain
from nopad.io.paddle.program import Operation
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import check_shape

RULE = "its own rule"  # the attribute of a frozen operation
# The slots of the input and the weight, and the attributes that arrange each.
_FORMS = {
    "mul": ("X", "Y", "x_num_col_dims", "y_num_col_dims"),
    "fc": ("Input", "W", "in_num_col_dims", ""),
    "matmul": ("X", "Y", "transpose_X", "transpose_Y"),
    "matmul_v2": ("X", "Y", "trans_x", "trans_y"),
}


def freeze(
    operations: list[Operation], constants: dict[str, Any], precision: str
) -> list[Operation]:
    layers: dict[Any, nopad.FrozenLinear] = {}  # an unrolled loop uses one weight many times
    return [_frozen(it, constants, precision, layers) or it for it in operations]


def _frozen(
    operation: Operation, constants: dict[str, Any], precision: str, layers: dict[Any, Any]
) -> Operation | None:
    if operation.type not in _FORMS:
        return None
    op, attributes = operation.type, operation.attributes
    x_slot, weight_slot, _, weight_key = _FORMS[op]
    names = [*operation.inputs[weight_slot], *operation.inputs.get("Bias", [])]
    if not all(name in constants for name in names):
        return None
    weight, *biases = (plain(constants[name]) for name in names)
    is_matmul, axis = op.startswith("matmul"), 1
    if is_matmul and attributes.get(weight_key):
        weight = weight.T
    if op == "mul":
        axis = attributes.get(weight_key, 1)
    matrix, tail = as_matrix(weight, axis), weight.shape[axis:]
    if (
        weight.dtype.char not in "fd"
        or not weight.size
        or (is_matmul and weight.ndim not in (1, 2))
    ):
        return None
    activation = attributes.get("activation_type") or None
    if (key := (*names, op, attributes.get(weight_key), activation)) not in layers:
        room.current.get().take(weight.size)
        bias = biases[0].ravel() if biases else None
        layers[key] = nopad.FrozenLinear(matrix.T, bias, precision=precision, activation=activation)
    rule = Rule(partial(_multiply, operation, layers[key], len(matrix), tail, weight.dtype), x_slot)
    return operation._replace(inputs={x_slot: operation.inputs[x_slot]}, attributes={RULE: rule})


def _multiply(
    operation: Operation,
    layer: "nopad.FrozenLinear",
    depth: int,
    tail: tuple[int, ...],
    dtype: np.dtype[Any],
    x: HostArray,
) -> HostArray:
    op, (slot, _, key, _) = operation.type, _FORMS[operation.type]
    kept = -1 if op.startswith("matmul") else operation.attributes.get(key, 1)
    if op.startswith("matmul") and operation.attributes.get(key) and x.ndim > 1:
        x = x.mT
    rows = as_matrix(x, kept).astype(np.result_type(x, dtype), copy=False)
    check_shape(op, f"{slot}, as a matrix,", rows, "rows", depth)
    room.check(len(rows), *tail)
    out = layer(rows).reshape(x.shape[:kept] + tail)
    return np.atleast_1d(out) * operation.attributes.get("alpha", 1) if op == "matmul" else out
