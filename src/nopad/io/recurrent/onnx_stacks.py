"""Tell which recurrent nodes of an ONNX graph are the layers of one stack."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from nopad.io.onnx.values import MOVES, NotConstant, Values
from nopad.io.recurrent.onnx_nodes import Node
from nopad.tensors.arrays import HostArray

_StandIns = dict[int | str, int]
_JOINS = MOVES | {"Concat"}
_FREE_SIZES = (3, 5)  # for the steps and the batch, where the model does not fix them
_LARGEST_PROBE = 2**14  # of rows times their width. Beyond it, fixed sizes are shrunk too.


def group(nodes: list[Node], values: Values) -> list[list[Node]]:
    makers = {node.proto.output[0]: node for node in nodes if node.proto.output}
    above: dict[Node, list[Node]] = {node: [] for node in nodes}
    for upper in nodes:
        for origin in _origins(upper.inputs["X"], values) & makers.keys():
            if _feeds(makers[origin], upper, values):
                above[makers[origin]].append(upper)
    stacks: list[list[Node]] = []
    for node in nodes:
        if below := [stack for stack in stacks if above[stack[-1]] == [node]]:
            below[0].append(node)
        else:
            stacks.append([node])
    return stacks


def _feeds(lower: Node, upper: Node, values: Values) -> bool:
    if lower.fault or upper.fault or (lower.mode, lower.options) != (upper.mode, upper.options):
        return False
    directions, _, hidden = shape = lower.weights["weight_hh"].shape
    outputs = {name for name in lower.proto.output if name}
    lengths = [_lengths(it, values) for it in (lower, upper)]
    states = [upper.inputs["initial_h"], upper.inputs["initial_c"]]
    return (
        upper.weights["weight_hh"].shape == shape
        and upper.weights["weight_ih"].shape[2] == directions * hidden
        and _origins(upper.inputs["X"], values) == outputs & {*lower.proto.output[:1]} != set()
        and lengths[0] == lengths[1]
        and not any(outputs.intersection(values.lineage(state)) for state in states)
        and _passes_rows_on(lower, upper, values)
    )


def _origins(name: str, values: Values) -> set[str]:
    """The values that this one merely rearranges."""
    return {it for it in values.lineage(name, through=_JOINS) if values.maker(it) not in _JOINS}


def _lengths(node: Node, values: Values) -> set[str]:
    """Where its lengths come from, unless from a shape, which makes every sequence whole."""
    origins = _origins(node.inputs["sequence_lens"], values)
    return {it for it in origins if values.maker(it) != "Shape"}


def _passes_rows_on(lower: Node, upper: Node, values: Values) -> bool:
    """Exporters spell the join in many ways, and a near miss is another model. So run it."""
    directions, _, hidden = lower.weights["weight_hh"].shape
    sizes, stand_ins = _probe_sizes(lower, directions * hidden, values)
    # Whole numbers that survive a cast to any float type.
    rows = np.random.default_rng(0).integers(-128, 128, (*sizes, directions, hidden), np.int8)
    probe, given = rows.astype(np.float32), _shaped_values(stand_ins, values)
    for name in values.lineage(upper.inputs["X"], through=_JOINS):
        given.pop(name, None)
        if (move := values.graph.producers.get(name)) is None:
            continue
        if move.op_type == "Slice" and any(_is_far_in(it, values) for it in move.input[1:3]):
            return False
        if move.op_type == "Reshape" and move.input[1:]:
            with suppress(NotConstant):  # an exporter may have written fixed sizes into it
                target = values.evaluate(move.input[1]).ravel().tolist()
                given[move.input[1]] = np.array(_replaced(target, stand_ins))
    given[lower.proto.output[0]] = probe if lower.batch_first else probe.swapaxes(1, 2)
    try:
        arrived = values.evaluate_with(upper.inputs["X"], given)
    except NotConstant:
        return False
    wanted, same_layout = probe.reshape(*sizes, -1), lower.batch_first == upper.batch_first
    return np.array_equal(arrived, wanted if same_layout else wanted.swapaxes(0, 1))


def _probe_sizes(lower: Node, width: int, values: Values) -> tuple[list[int], _StandIns]:
    """The steps and batch to try, and the size that stands in for each symbol or large size."""
    axes = values.graph.shapes.get(lower.inputs["X"], [])[:2]
    pairs = [*zip(axes if len(axes) == 2 else ["", ""], _FREE_SIZES, strict=True)]
    stand_ins: _StandIns = {axis: free for axis, free in pairs if axis and isinstance(axis, str)}
    sizes = [axis if isinstance(axis, int) else free for axis, free in pairs]
    if math.prod(sizes) * width <= _LARGEST_PROBE:
        return sizes, stand_ins
    stand_ins |= {axis: free for axis, free in pairs if isinstance(axis, int) and axis > free}
    small = [stand_ins.get(axis, size) for (axis, _), size in zip(pairs, sizes, strict=True)]
    if all(isinstance(axis, int) for axis, _ in pairs):
        stand_ins.setdefault(math.prod(sizes), math.prod(small))
    return small, stand_ins


def _shaped_values(stand_ins: _StandIns, values: Values) -> dict[str, HostArray]:
    """A Reshape may take its sizes from an earlier value, of which only the shape matters."""
    given: dict[str, HostArray] = {}
    for node in values.graph.nodes:
        if node.op_type == "Shape" and node.input and node.input[0] in values.graph.shapes:
            declared = _replaced(values.graph.shapes[node.input[0]], stand_ins)
            if len(shape := [it for it in declared if isinstance(it, int)]) == len(declared):
                with suppress(ValueError):  # a shape that NumPy cannot express
                    given[node.input[0]] = np.broadcast_to(np.float32(0), shape)
    return given


def _replaced(shape: Sequence[int | str], stand_ins: _StandIns) -> list[int | str]:
    """A number may be the steps or the batch only on the first two axes, and never on the last."""
    lead = min(2, len(shape) - 1)
    return [
        stand_ins.get(size, size) if axis < lead or isinstance(size, str) else size
        for axis, size in enumerate(shape)
    ]


def _is_far_in(bounds: str, values: Values) -> bool:
    """Whether a Slice may drop steps of a long input, which a small probe would not show."""
    with suppress(NotConstant):
        return any(2 < abs(it) < 2**31 - 1 for it in values.evaluate(bounds).ravel().tolist())
    return False
