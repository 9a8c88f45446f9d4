"""Find recurrent layers in an MXNet graph: its `RNN` operators, and cells that are unrolled."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nopad.io.mxnet import symbol
from nopad.io.mxnet.symbol import Node
from nopad.io.recurrent import by_name, flat, mxnet_cells
from nopad.io.recurrent.layer import Layer, torch_name, trim
from nopad.tensors.errors import FormatError, blaming

_GATES = {"lstm": "ifgo", "gru": "rzn", "rnn_tanh": "h", "rnn_relu": "h"}
_TRUE = ("True", "true", "1")
# These hand a layer's output to the next without changing it.
_CARRIERS = {"Dropout", "Concat", "concat", "stack", "split", "expand_dims", "SwapAxis", "Reshape"}
_CARRIERS |= {"SequenceReverse", "SequenceMask", "reverse", "identity", "_copy", "BlockGrad"}


class _Cell(NamedTuple):
    mode: str
    gates: str
    roles: dict[str, str]
    inputs: list[Node]  # of each step, as is `outputs`
    outputs: list[Node]


def find(path: Path, arrays: Mapping[str, Any]) -> list[Layer]:
    """The layers that the graph beside the weights tells of."""
    if (graph_path := symbol.find(path)) is None:
        return []
    nodes = symbol.read(graph_path)
    saved = {name.removeprefix("arg:"): name for name in arrays}
    named = by_name.find(arrays, {})
    with blaming(graph_path):
        layers = [_fused(node, saved, named) for node in nodes if node.kind == "RNN"]
    cells = {cell.roles["weight_hh"]: cell for cell in _cells(nodes, saved)}
    for layer in named:
        own = {role: names[0] for role, names in layer.roles.items() if "weight_hh" in role}
        if own and all(name in cells for name in own.values()):
            if layer.is_cell and len(own) == 1:  # only the graph tells whether it is in a stack
                continue
            if len({cells[name].gates for name in own.values()}) > 1:  # unlike cells are no stack
                continue
            layers.append(_confirmed(layer, {role: cells.pop(name) for role, name in own.items()}))
        elif layer.doubt and not any(layer is other for other in layers):
            layer.doubt = f"{graph_path.name} does not show a plain LSTM with these arrays"
            layers.append(layer)
    return [*filter(None, layers), *_stacks([*cells.values()], named)]


def _fused(node: Node, saved: Mapping[str, str], named: list[Layer]) -> Layer | None:
    given = {key: value for key, value in node.attributes.items() if value != "None"}
    try:
        vector, mode = node.inputs[1][0], given["mode"]
        unpack = partial(
            flat.unpack,
            gates=len(_GATES[mode]),
            hidden=int(given["state_size"]),
            projection=int(given.get("projection_size", 0)),
            layers=int(given["num_layers"]),
            both=given.get("bidirectional") in _TRUE,
        )
        options: dict[str, Any] = {}
        if "lstm_state_clip_min" in given:
            bounds = float(given["lstm_state_clip_min"]), float(given["lstm_state_clip_max"])
            options = {"cell_clip": bounds, "clip_nan": given.get("lstm_state_clip_nan") in _TRUE}
    except (IndexError, KeyError, ValueError):
        raise FormatError(
            f"its RNN operator {node.name!r} lacks its weights, mode or sizes."
        ) from None
    # Gluon joins separate arrays in the graph. FusedRNNCell may have been saved gate by gate.
    pieces = [piece.inputs[0][0] if piece.inputs else piece for piece, _ in vector.inputs] or [
        vector
    ]
    names = [saved[piece.name] for piece in pieces if piece.name in saved]
    prefix = trim(_shared_start([it.name for it in pieces]).removesuffix("parameters"))
    for layer in named:
        if not layer.fault and (layer.names == {*names} or (not names and layer.prefix == prefix)):
            break
    else:
        if len(names) != len(pieces):
            return None
        layer = Layer(trim(prefix.removesuffix("rnn_param")), {"flat": names}, unpack)
    layer.mode, layer.gates, layer.options = mode, _GATES[mode], options
    layer.doubt, layer.traced = None, True
    return layer


def _cells(nodes: list[Node], saved: Mapping[str, str]) -> Iterator[_Cell]:
    by_weights = defaultdict(list)
    for step in mxnet_cells.steps(nodes):
        if all(len(product.inputs) > 1 for product in step.products):
            by_weights[frozenset(it.inputs[1][0] for it in step.products)].append(step)
    for weights, steps in by_weights.items():
        outputs = [step.output for step in steps]
        products = [product for step in steps for product in step.products]
        # The state's weight is the one that meets the cell's own output. One step has only names.
        looped = {it.inputs[1][0] for it in products if it.inputs[0][0] in outputs}
        looped = looped or {weight for weight in weights if "h2h" in weight.name}
        if len(looped) != 1 or len(weights) != 2:
            continue
        roles, inputs = {}, []
        for product in products:
            (data, _), *parameters = product.inputs
            link = "hh" if parameters[0][0] in looped else "ih"
            inputs += [data] if link == "ih" else []
            for role, (variable, _) in zip(("weight", "bias"), parameters, strict=False):
                roles[f"{role}_{link}"] = saved.get(variable.name, variable.name)
        if roles["weight_hh"] in saved.values():
            yield _Cell(steps[0].mode, steps[0].gates, roles, inputs, outputs)


def _confirmed(layer: Layer, cells: dict[str, _Cell]) -> Layer:
    """Complete what the names say with the graph, or find that it contradicts them."""
    first = next(iter(cells.values()))
    layer.mode, layer.gates, layer.doubt, layer.caveat = first.mode, first.gates, None, None
    layer.traced = True
    for recurrent_role, cell in cells.items():
        place = recurrent_role.removeprefix("weight_hh")
        layer.roles |= {role + place: [name] for role, name in cell.roles.items()}
        depth = int(place.removeprefix("_l").removesuffix("_reverse"))
        below = cells.get(f"weight_hh_l{depth - 1}")
        if below and not _feeds(below, cell):
            layer.fault = (
                f"by their names, {sorted(it.roles['weight_hh'] for it in cells.values())} are one "
                "stack, but the graph joins them in another way. Name one cell with prefix=."
            )
    return layer


def _stacks(cells: list[_Cell], named: list[Layer]) -> Iterator[Layer]:
    """Group cells whose names tell nothing. They come in the order of the graph."""
    stacks: list[list[_Cell]] = []
    for cell in cells:
        below = [it for it in stacks if it[-1].gates == cell.gates and _in_step(it[-1], cell)]
        if len(below) == 1:
            below[0].append(cell)
        else:
            stacks.append([cell])
    for stack in stacks:
        roles = {
            torch_name(role, depth, False): [name]
            for depth, cell in enumerate(stack)
            for role, name in cell.roles.items()
        }
        prefix = trim(_shared_start([name for (name,) in roles.values()]))
        layer = Layer(prefix, roles, mode=stack[0].mode, gates=stack[0].gates, traced=True)
        layer.stems = {stem for other in named if other.names & layer.names for stem in other.stems}
        yield layer


def _shared_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071  (these are names, not paths)


def _first_input(cell: _Cell) -> Node:
    node = cell.inputs[0]
    while node.kind == "Dropout" and node.inputs:
        node = node.inputs[0][0]
    return node


def _in_step(below: _Cell, above: _Cell) -> bool:
    return _first_input(above) is below.outputs[0]


def _feeds(below: _Cell, above: _Cell) -> bool:
    if _first_input(above) in below.outputs:  # then it must not start from the other end
        return _in_step(below, above)
    pending, seen = [above.inputs[0]], set()
    while pending:
        if (node := pending.pop()) in below.outputs:
            return True
        if node.kind in _CARRIERS and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.inputs]
    return False
