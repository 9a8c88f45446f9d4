"""Find recurrent layers in an MXNet graph: its `RNN` operators, and cells that are unrolled."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nopad.io.mxnet import symbol
from nopad.io.mxnet.symbol import Node
from nopad.io.recurrent import by_name, flat, mxnet_cells, mxnet_flow
from nopad.io.recurrent.layer import Arrays, Layer, torch_name, trim
from nopad.io.recurrent.mxnet_cells import Step
from nopad.ops.rnn.options import Options
from nopad.ops.rnn.shapes import Network
from nopad.tensors.errors import FormatError, blaming

_GATES = {"lstm": "ifgo", "gru": "rzn", "rnn_tanh": "h", "rnn_relu": "h"}
_TRUE = ("True", "true", "1")


class _Cell(NamedTuple):
    mode: str
    gates: str
    roles: dict[str, str]
    inputs: list[Node]  # of each step, as is `outputs`
    outputs: list[Node]
    direction: int | None  # as `Clock.direction` gives it
    state: set[str]  # the origins of an initial state of its own


def find(path: Path, arrays: Arrays) -> list[Layer]:
    """The layers that the graph beside the weights tells of."""
    if (graph_path := symbol.find(path)) is None:
        return []
    nodes = symbol.read(graph_path)
    saved = {name.removeprefix("arg:"): name for name in arrays}
    values = {name.removeprefix("arg:").removeprefix("aux:"): it for name, it in arrays.items()}
    named, layers = by_name.find(arrays, {}), []
    with blaming(graph_path):
        for node in nodes:
            if node.kind == "RNN" and (fused := _fused(node, saved, named)):
                states = [it for it, _ in node.inputs[2 : 4 if fused.mode == "lstm" else 3]]
                fused.ask_about_state(mxnet_flow.state_origins(states, values, ()))
                if mxnet_flow.may_be_reversed(node.inputs[0][0]):
                    fused.ask_about_direction()
                layers.append(fused)
    cells = {cell.roles["weight_hh"]: cell for cell in _cells(nodes, saved, values)}
    used = {saved.get(node.name) for node in nodes if node.readers}
    for layer in named:
        own = {role: names[0] for role, names in layer.roles.items() if "weight_hh" in role}
        if own and all(name in cells for name in own.values()):
            # Only the graph tells whether a lone cell is in a stack, or several really are one.
            is_lone = layer.is_cell and len(own) == 1
            if not is_lone and _is_one_layer({role: cells[name] for role, name in own.items()}):
                layers.append(_confirmed(layer, {role: cells.pop(it) for role, it in own.items()}))
        elif not layer.traced and ("gates" in layer.questions or used & {*own.values()}):
            layer.ask_about_gates(f"{graph_path.name} shows no plain cell with these arrays")
            layers.append(layer)
    return [*layers, *_stacks([*cells.values()])]


def _fused(node: Node, saved: Mapping[str, str], named: list[Layer]) -> Layer | None:
    given = {key: value for key, value in node.attributes.items() if value != "None"}
    try:
        vector, mode = node.inputs[1][0], given["mode"]
        gates, layers, hidden = _GATES[mode], int(given["num_layers"]), int(given["state_size"])
        directions = 2 if given.get("bidirectional") in _TRUE else 1
        projection = int(given.get("projection_size", 0))
        options: dict[str, Any] = {}
        if "lstm_state_clip_min" in given:
            bounds = float(given["lstm_state_clip_min"]), float(given["lstm_state_clip_max"])
            options = {"cell_clip": bounds, "clip_nan": given.get("lstm_state_clip_nan") in _TRUE}
    except (IndexError, KeyError, ValueError):
        raise FormatError(
            f"its RNN operator {node.name!r} lacks its weights, mode or sizes."
        ) from None
    # Gluon joins separate arrays in the graph. FusedRNNCell may have been saved gate by gate.
    joined = [piece.inputs[0][0] if piece.inputs else piece for piece, _ in vector.inputs]
    pieces = joined or [vector]
    names = [saved[piece.name] for piece in pieces if piece.name in saved]
    prefix = trim(_shared_start([it.name for it in pieces]).removesuffix("parameters"))
    for layer in named:
        if not layer.fault and (layer.names == {*names} or (not names and layer.prefix == prefix)):
            break
    else:
        if len(names) != len(pieces):
            return None
        network = Network(Options(mode), layers, directions, 0, hidden, projection, bias=True)
        unpack = partial(flat.unpack, network)
        layer = Layer(trim(prefix.removesuffix("rnn_param")), {"flat": names}, unpack)
    layer.mode, layer.gates, layer.options = mode, gates, options
    layer.traced = True
    layer.questions.pop("gates", None)
    return layer


def _cells(nodes: list[Node], saved: Mapping[str, str], values: Arrays) -> Iterator[_Cell]:
    by_weights = defaultdict(list)
    for step in mxnet_cells.steps(nodes):
        if all(len(product.inputs) > 1 for product in step.products):
            by_weights[frozenset(it.inputs[1][0] for it in step.products)].append(step)
    runs = [steps for group in by_weights.values() if (steps := _with_input_first(group))]
    reads = {step.output: step.products[0].inputs[0] for steps in runs for step in steps}
    clock = mxnet_flow.Clock(nodes, reads)
    # An LSTM's cell state goes on to the tanh that its output is made of.
    made = {*reads} | {c for h in reads for it, _ in h.inputs for c, _ in it.inputs[:1]}
    for steps in runs:
        roles = {
            f"{role}_{link}": saved.get(variable.name, variable.name)
            for link, product in zip(("ih", "hh"), steps[0].products, strict=True)
            for role, (variable, _) in zip(("weight", "bias"), product.inputs[1:], strict=False)
        }
        outputs = [step.output for step in steps]
        before = [_state_read(step.products[1]) for step in steps]
        own = {*outputs}
        pairs = [(reads[h], reads[it]) for h, it in zip(before, outputs, strict=True) if h in own]
        firsts = [step for h, step in zip(before, steps, strict=True) if h not in own]
        starts = [step.products[1].inputs[0][0] for step in firsts]
        starts += filter(None, [step.cell_state for step in firsts])
        if roles["weight_hh"] in saved.values():
            yield _Cell(
                steps[0].mode,
                steps[0].gates,
                roles,
                [reads[output][0] for output in outputs],
                outputs,
                clock.direction(pairs),
                mxnet_flow.state_origins(starts, values, made),
            )


def _with_input_first(steps: list[Step]) -> list[Step]:
    """Put each step's product of the state last. No steps, if none can be told to be that."""
    outputs = {step.output for step in steps}
    products = [product for step in steps for product in step.products]
    weights = {product.inputs[1][0] for product in products}
    # The state's weight is the one that meets the cell's own output. One step has only names.
    looped = {it.inputs[1][0] for it in products if _state_read(it) in outputs}
    if len(steps) == 1:
        looped = {weight for weight in weights if "h2h" in weight.name}
    if len(looped) != 1 or len(weights) != 2:
        return []
    return [
        step._replace(products=step.products[::-1])
        if step.products[0].inputs[1][0] in looped
        else step
        for step in steps
    ]


def _state_read(product: Node) -> Node:
    """What a product reads, from before any dropout or projection."""
    node = _undropped(product.inputs[0][0])
    if node.kind == "FullyConnected" and any("h2r" in it.name for it, _ in node.inputs[1:2]):
        return node.inputs[0][0]
    return node


def _is_one_layer(cells: dict[str, _Cell]) -> bool:
    """Whether the graph joins the cells as their roles say."""
    ahead = {it.direction for role, it in cells.items() if not role.endswith("_reverse")} - {None}
    back = {it.direction for role, it in cells.items() if role.endswith("_reverse")}
    if len({(it.mode, it.gates) for it in cells.values()}) > 1 or len(ahead) > 1 or 1 in back:
        return False
    for role, cell in cells.items():
        depth = int(role.removeprefix("weight_hh_l").removesuffix("_reverse"))
        if (below := cells.get(f"weight_hh_l{depth - 1}")) and not _feeds(below, cell):
            return False
    return not (back and -1 in ahead)


def _confirmed(layer: Layer, cells: dict[str, _Cell]) -> Layer:
    """Complete what the names say with the graph."""
    for recurrent_role, cell in cells.items():
        place = recurrent_role.removeprefix("weight_hh")
        layer.roles |= {role + place: [name] for role, name in cell.roles.items()}
    return _as_traced(layer, [cells[role] for role in sorted(cells)])


def _as_traced(layer: Layer, cells: list[_Cell]) -> Layer:
    """The first of `cells` is the lowest."""
    layer.mode, layer.gates, layer.traced = cells[0].mode, cells[0].gates, True
    layer.questions = {}
    layer.options = {"reverse": True} if cells[0].direction == -1 else {}
    layer.ask_about_state({origin for cell in cells for origin in cell.state})
    if cells[0].direction == 0:
        layer.ask_about_direction()
    return layer


def _stacks(cells: list[_Cell]) -> Iterator[Layer]:
    """Group cells whose names tell nothing. They come in the order of the graph."""
    stacks: list[list[_Cell]] = []
    for cell in cells:
        below = [it for it in stacks if _is_like(it[-1], cell) and _in_step(it[-1], cell)]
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
        yield _as_traced(Layer(prefix, roles), stack)


def _shared_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071  (these are names, not paths)


def _undropped(node: Node) -> Node:
    while node.kind == "Dropout" and node.inputs:
        node = node.inputs[0][0]
    return node


def _is_like(one: _Cell, other: _Cell) -> bool:
    return (one.mode, one.gates) == (other.mode, other.gates)


def _in_step(below: _Cell, above: _Cell) -> bool:
    return _undropped(above.inputs[0]) is below.outputs[0]


def _feeds(below: _Cell, above: _Cell) -> bool:
    if _undropped(above.inputs[0]) in below.outputs:  # then it must not start from the other end
        return _in_step(below, above)
    pending, seen = [above.inputs[0]], set()
    while pending:
        if (node := pending.pop()) in below.outputs:
            return True
        if node.kind in mxnet_flow.CARRIERS and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.inputs]
    return False
