"""What an ONNX graph does around a recurrent node: its initial state, and the order of steps."""

import numpy as np
import onnx
from onnx import helper

from nopad.io.onnx.values import MOVES, NotConstant, Values

_RECURRENT = {"LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"}
# Of zeros, these make zeros.
_KEEP_ZEROS = MOVES | {"Concat", "If", "Add", "Sub", "Mul", "Neg", "Tanh", "Where"}
_KEEP_ZEROS |= {"ReduceSum", "ReduceMean"}
_KEEP_AXES = {"Cast", "CastLike", "Dropout", "Identity"}
_FAR = 2**31 - 1  # a Slice that ends before minus this takes all steps


def state_origins(state: str, steps: str, values: Values) -> set[str]:
    """What makes a state other than zeros, an input of its own or another layer's result."""
    of_steps = {*values.lineage(steps, through=MOVES)}
    pending, seen, origins = [state], {""}, set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        node, sources = values.graph.producers.get(name), values.sources(name)
        kind = "" if node is None else node.op_type
        if kind == "Mul" and any(_is_zero(it, values) for it in sources):
            continue
        if name in of_steps and kind not in _RECURRENT:  # such as their mean
            origins.add(name)
        elif kind in _KEEP_ZEROS or (node is None and not values.is_stored(name)):
            pending += sources[:1] if kind.startswith("Reduce") else sources[kind == "Where" :]
        elif kind not in _RECURRENT and not _is_zero(name, values):
            origins.add(name)
    return origins


def flips_before(name: str, values: Values) -> list[onnx.NodeProto]:
    """The nodes that may have reversed the steps of a value, where it is otherwise only moved."""
    moves = map(values.graph.producers.get, values.lineage(name, through=MOVES))
    return [move for move in moves if move is not None and _may_flip(move, values)]


def runs_backwards(node: onnx.NodeProto, flip: onnx.NodeProto, values: Values) -> bool:
    """Whether `flip` reverses the steps of a time-major node, and its output is reversed again."""
    name, axis = node.input[0], 0
    while (move := values.graph.producers[name]) is not flip:
        if move.op_type == "Transpose" and len(order := _setting(move, "perm", [])) > axis >= 0:
            axis = order[axis]
        elif move.op_type not in _KEEP_AXES:
            return False
        name = move.input[0]
    if not node.output or not _reverses(flip, axis, values):
        return False
    name, axis = node.output[0], 0
    while len(readers := values.graph.readers.get(name, [])) == 1 and readers[0].output:
        move = readers[0]
        if _may_flip(move, values):
            is_alike = move.op_type == flip.op_type == "Slice" or move.input[1:] == flip.input[1:]
            return is_alike and _reverses(move, axis, values)
        if move.op_type == "Transpose" and axis in (order := _setting(move, "perm", [])):
            axis = order.index(axis)
        elif move.op_type not in _KEEP_AXES and (move.op_type, axis) != ("Squeeze", 0):
            return False
        name = move.output[0]
    return False


def _may_flip(move: onnx.NodeProto, values: Values) -> bool:
    if move.op_type == "Slice" and any(move.input[4:]):
        steps = values.integers(move.input[4])
        return steps is None or min(steps, default=0) < 0
    if move.op_type == "Gather" and move.input[1:] and not values.is_stored(move.input[0]):
        if (indices := values.integers(move.input[1])) is not None:
            return indices != sorted(indices)
        return "Range" in map(values.maker, values.lineage(move.input[1]))
    return move.op_type == "ReverseSequence"


def _reverses(move: onnx.NodeProto, axis: int, values: Values) -> bool:
    """Whether it surely reverses all of that axis, and does nothing else."""
    if move.op_type == "ReverseSequence":
        return _setting(move, "time_axis", [0]) == [axis]
    if move.op_type != "Slice":
        return False
    starts, ends, axes, steps = map(values.integers, move.input[1:5])
    return (starts, axes, steps) == ([-1], [axis], [-1]) and bool(ends and ends[0] <= -_FAR)


def _setting(node: onnx.NodeProto, name: str, default: list[int]) -> list[int]:
    for attribute in node.attribute:
        if attribute.name == name and attribute.type in (attribute.INT, attribute.INTS):
            return np.ravel(helper.get_attribute_value(attribute)).tolist()
    return default


def _is_zero(name: str, values: Values) -> bool:
    if (kind := values.maker(name)) == "ConstantOfShape":
        attributes = values.graph.producers[name].attribute
        return not any(onnx.numpy_helper.to_array(it.t).any() for it in attributes)
    if kind not in (None, "Constant"):
        return False
    try:
        return not values.evaluate(name).any()
    except NotConstant:
        return False
