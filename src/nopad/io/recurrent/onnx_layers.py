"""Pick the node, or the stack of nodes, of an ONNX model that the caller means."""

import re
from itertools import groupby

import numpy as np

from nopad.io.onnx.graph import Graph
from nopad.io.onnx.values import Values
from nopad.io.recurrent import onnx_nodes, onnx_stacks
from nopad.io.recurrent.layer import Arrays, Layer, Weights, torch_name
from nopad.io.recurrent.onnx_nodes import Node

_GATES = {"lstm": "iofg", "gru": "zrn"}


def choose(op: str, graph: Graph, arrays: Arrays, prefix: str | None) -> Layer:
    values = Values(graph, arrays)
    if not (nodes := onnx_nodes.find(values)):
        raise ValueError(
            f"{op}: the ONNX model has no LSTM, GRU or RNN node. A cell that was exported as "
            "separate matrix products is not recognised. If it is torch's cell, and its weights "
            "keep torch's names, pass dict(io.load(path)) to find it by those."
        )
    stacks = onnx_stacks.group(nodes, values)
    fitting = stacks if prefix is None else _matching(stacks, prefix, values)
    # A layer that the model runs twice, or in both branches of an If, is still one.
    if fitting and all(_same(fitting[0], stack) for stack in fitting[1:]):
        if sum(it.size for node in fitting[0] for it in node.weights.values()) > values.limit:
            raise ValueError(
                f"{op}: the stack repeats its weights to over {values.limit:,} values, the limit "
                "for a file of this size. Choose one node with prefix=."
            )
        return _as_layer(fitting[0], [node for stack in fitting for node in stack])
    found = [_label(stack) for stack in fitting or stacks]
    if not fitting:
        raise ValueError(f"{op}: prefix is {prefix!r}, but the recurrent layers are {found}.")
    faults = "".join(f" Note that {it.fault}" for stack in fitting for it in stack if it.fault)
    raise ValueError(
        f"{op}: the model holds the recurrent layers {found}, which do not form one stack of "
        f"like layers. Choose one with prefix=.{faults}"
    )


def outline(graph: Graph, arrays: Arrays) -> list[str]:
    """A line for each layer, with the prefix that chooses it."""
    values, lines = Values(graph, arrays), []
    for stack in onnx_stacks.group(onnx_nodes.find(values), values):
        if stack[0].fault:
            lines.append(f"{_label(stack)}  cannot be built: {stack[0].fault}")
            continue
        directions, _, hidden = stack[0].weights["weight_hh"].shape
        sizes = {"inputs": stack[0].weights["weight_ih"].shape[2], "hidden": hidden}
        sizes |= {"layers": len(stack), "directions": directions} | _as_layer(stack, []).options
        settings = ", ".join(f"{name}={value!r}" for name, value in sizes.items())
        lines.append(f"{_label(stack)}  {stack[0].mode}, {settings}")
    return lines


def _label(stack: list[Node]) -> str:
    return stack[0].name + (f"..{stack[-1].name}" if stack[1:] else "")


def _matching(stacks: list[list[Node]], prefix: str, values: Values) -> list[list[Node]]:
    if exact := [stack for stack in stacks if _label(stack) == prefix]:
        return exact
    if exact := [[node] for stack in stacks for node in stack if node.name == prefix]:
        return exact
    starts = f"{_dotted(prefix)}.", f"{_dotted(prefix)}_"

    def fits(node: Node) -> bool:
        return any(f"{name}.".startswith(starts) for name in _names(node, values))

    return [[*run] for stack in stacks for is_fit, run in groupby(stack, fits) if is_fit]


def _names(node: Node, values: Values) -> set[str]:
    """Its own, its weights', and that of its module, which torch's dynamo exporter notes."""
    names = {node.name}
    for role in "WRB":
        names.update(filter(values.is_stored, values.lineage(node.inputs[role])))
    for note in node.proto.metadata_props:
        if note.key == "pkg.torch.onnx.name_scopes":
            names.update(re.findall(r"'([^']+)'", str(note.value))[:-1])
    return {_dotted(name) for name in names}


def _dotted(name: str) -> str:
    return name.replace("/", ".").strip("._")


def _same(first: list[Node], second: list[Node]) -> bool:
    return len(first) == len(second) and all(
        (a.fault, a.mode, a.options, [*a.weights]) == (b.fault, b.mode, b.options, [*b.weights])
        and all(np.array_equal(a.weights[role], b.weights[role]) for role in a.weights)
        for a, b in zip(first, second, strict=True)
    )


def _as_layer(stack: list[Node], uses: list[Node]) -> Layer:
    # Torch's layers have a bias, or peepholes, everywhere or nowhere.
    examples = {role: weight for node in stack for role, weight in node.weights.items()}
    weights: Weights = {}
    for depth, node in enumerate(stack):
        for role, example in examples.items():
            both = node.weights[role] if role in node.weights else np.zeros_like(example)
            weights |= {torch_name(role, depth, back): it for back, it in enumerate(both)}
    first = stack[0]
    layer = Layer(
        _label(stack),
        unpack=lambda op, parts: (weights, {}),
        mode=first.mode,
        gates=_GATES.get(first.mode),
        options=first.options | ({"peepholes": True} if "weight_peephole" in examples else {}),
        traced=True,
        fault=first.fault,
    )
    layer.ask_about_state({origin for node in uses for origin in node.state})
    if any(node.may_be_reversed for node in uses):
        layer.ask_about_direction()
    return layer
