"""Recognise the steps of a cell that is unrolled in an MXNet graph."""

from typing import NamedTuple

from nopad.io.mxnet.symbol import Node


class Step(NamedTuple):
    mode: str
    gates: str
    products: tuple[Node, Node]  # of the input and of the state, though not always in that order
    output: Node
    cell_state: Node | None = None  # the one that an LSTM's step starts from


def steps(nodes: list[Node]) -> list[Step]:
    splits = [node for node in nodes if node.kind == "split" and node.inputs]
    gated = [step for split in splits if (step := _lstm(split) or _gru(split))]
    return gated + [step for node in nodes if (step := _plain(node))]


def _plain(output: Node) -> Step | None:
    """Match h' = tanh(x + s), or its relu."""
    if output.kind not in ("tanh", "relu") or [it.kind for it in _sources(output)] != ["add"]:
        return None
    products = _sources(output.inputs[0][0])
    if [node.kind for node in products] != ["FullyConnected"] * 2:
        return None
    return Step(f"rnn_{output.kind}", "h", (products[0], products[1]), output)


def _lstm(split: Node) -> Step | None:
    """Match c' = f c + i g and h' = o tanh(c'), on four blocks of the sum of two products."""
    total = split.inputs[0][0]
    products = _sources(total)
    if total.kind != "add" or [node.kind for node in products] != ["FullyConnected"] * 2:
        return None
    blocks = {node: node.inputs[0][1] for node in split.readers}
    if sorted(node.kind for node in blocks) != ["sigmoid"] * 3 + ["tanh"]:
        return None
    g = next(node for node in blocks if node.kind == "tanh")
    written = _reader(g, "mul")
    cell = _reader(written, "add")
    kept = _other(cell, written)
    squashed = _reader(cell, "tanh")
    output = _reader(squashed, "mul")
    if kept is None or kept.kind != "mul" or output is None:
        return None
    f = next((node for node in _sources(kept) if node in blocks), None)
    gates = [_other(written, g), f, g, _other(output, squashed)]
    order = _order("ifgo", [blocks.get(gate) if gate else None for gate in gates])
    pair = products[0], products[1]
    return Step("lstm", order, pair, output, _other(kept, f)) if order else None


def _gru(split: Node) -> Step | None:
    """Match n = tanh(x + r s) and h' = (1 - z) n + z h, from the split of the state's product."""
    scaled = _reader(split, "mul")
    r, total = _other(scaled, split), _reader(scaled, "add")
    x_split, n = _other(total, scaled), _reader(total, "tanh")
    fresh = _reader(n, "mul")
    complement, output = _other(fresh, n), _reader(fresh, "add")
    if not (scaled and r and x_split and x_split.inputs and complement and output):
        return None
    products = x_split.inputs[0][0], split.inputs[0][0]
    if complement.kind not in ("_rminus_scalar", "_npi_rsubtract_scalar") or not complement.inputs:
        return None
    blocks = [_block(gate, split) for gate in (r, complement.inputs[0][0])]
    order = _order("rzn", [*blocks, dict(scaled.inputs)[split]])
    is_plain = order and all(node.kind == "FullyConnected" for node in products)
    return Step("gru", order, products, output) if is_plain else None


def _block(gate: Node, split: Node) -> int | None:
    """Which block of `split` a GRU's gate is the sigmoid of, once the input's is added."""
    is_gate = gate.kind == "sigmoid" and [node.kind for node in _sources(gate)] == ["add"]
    return dict(gate.inputs[0][0].inputs).get(split) if is_gate else None


def _order(letters: str, blocks: list[int | None]) -> str:
    places = range(len(letters))
    return "".join(letters[blocks.index(k)] for k in places) if {*blocks} == {*places} else ""


def _sources(node: Node) -> list[Node]:
    return [source for source, _ in node.inputs]


def _reader(node: Node | None, kind: str) -> Node | None:
    return next((it for it in node.readers if it.kind == kind), None) if node else None


def _other(node: Node | None, operand: Node | None) -> Node | None:
    others = [it for it in _sources(node) if it is not operand] if node else []
    return others[0] if len(others) == 1 else None
