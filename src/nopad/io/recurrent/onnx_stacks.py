"""Tell which recurrent nodes of an ONNX graph are the layers of one stack."""

import numpy as np

from nopad.io.onnx.values import MOVES, NotConstant, Values
from nopad.io.recurrent.onnx_nodes import Node

_JOINS = MOVES | {"Concat"}
_FREE_SIZES = (3, 5)  # for the steps and the batch, where the model does not fix them


def group(nodes: list[Node], values: Values) -> list[list[Node]]:
    above = {it: [other for other in nodes if _feeds(it, other, values)] for it in nodes}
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
    producers = values.graph.producers
    lineage = values.lineage(name, through=_JOINS)
    return {it for it in lineage if it not in producers or producers[it].op_type not in _JOINS}


def _lengths(node: Node, values: Values) -> set[str]:
    """Where its lengths come from, unless from a shape, which makes every sequence whole."""
    producers = values.graph.producers
    origins = _origins(node.inputs["sequence_lens"], values)
    return {it for it in origins if it not in producers or producers[it].op_type != "Shape"}


def _passes_rows_on(lower: Node, upper: Node, values: Values) -> bool:
    """Exporters spell the join in many ways, and a near miss is another model. So run it."""
    directions, _, hidden = lower.weights["weight_hh"].shape
    shapes = values.graph.shapes
    axes = shapes.get(lower.inputs["X"], [])[:2]
    axes = axes if len(axes) == 2 else ["", ""]
    sizes = [
        it if isinstance(it, int) else free for it, free in zip(axes, _FREE_SIZES, strict=True)
    ]
    symbols = {axis: size for axis, size in zip(axes, sizes, strict=True) if axis}
    # Whole numbers that survive a cast to any float type.
    rows = np.random.default_rng(0).integers(-128, 128, (*sizes, directions, hidden), np.int8)
    probe = rows.astype(np.float32)
    given = {}
    for node in values.graph.nodes:  # a Reshape may take its sizes from an earlier value
        if node.op_type == "Shape" and node.input and node.input[0] in shapes:
            shape = [symbols.get(axis, axis) for axis in shapes[node.input[0]]]
            if len(known := [it for it in shape if isinstance(it, int)]) == len(shape):
                given[node.input[0]] = np.broadcast_to(np.float32(0), known)
    for name in values.lineage(upper.inputs["X"], through=_JOINS):
        given.pop(name, None)
    given[lower.proto.output[0]] = probe if lower.batch_first else probe.swapaxes(1, 2)
    wanted = probe.reshape(*sizes, -1)
    try:
        arrived = values.evaluate(upper.inputs["X"], given)
    except NotConstant:
        return False
    same_layout = lower.batch_first == upper.batch_first
    return np.array_equal(arrived, wanted if same_layout else wanted.swapaxes(0, 1))
