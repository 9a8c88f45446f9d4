"""MXNet's graphs: the `-symbol.json` file that is saved beside a checkpoint."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nopad.tensors.errors import FormatError, blaming
from nopad.tensors.text import read_json

# Each release spelled these differently.
_SYNONYMS = {
    "add": "elemwise_add _Plus _plus _add broadcast_add broadcast_plus _npi_add add_n",
    "mul": "elemwise_mul _Mul _mul broadcast_mul _npi_multiply",
    "split": "SliceChannel _split_v2 _npi_split",
    "RNN": "_npx_rnn",
    "FullyConnected": "_npx_fully_connected",
    "tanh": "_npi_tanh",
    "sigmoid": "_npx_sigmoid",
    "relu": "_npx_relu",
}
_KINDS = {name: kind for kind, names in _SYNONYMS.items() for name in names.split()}


@dataclass(eq=False, repr=False)
class Node:
    """`kind` is the operator, or an activation's own name. A variable's is "null"."""

    kind: str
    name: str
    attributes: dict[str, str]
    inputs: list[tuple["Node", int]]  # each with the number of its output
    readers: list["Node"] = field(default_factory=list)


def find(weights: Path) -> Path | None:
    """`model-0012.params` and `model.params` both belong to `model-symbol.json`.

    But `model-2.params` belongs to `model-2-symbol.json`, if there is one.
    """
    for stem in weights.stem, re.sub(r"-\d+$", "", weights.stem):
        if (path := weights.parent / f"{stem}-symbol.json").is_file():
            return path
    return None


def read(path: Path) -> list[Node]:
    """Every node comes after its inputs."""
    graph = read_json(path)
    with blaming(path):
        if not isinstance(graph, dict) or not isinstance(graph.get("nodes"), list):
            raise FormatError("it has no list of nodes, so it is no MXNet symbol.")
        nodes: list[Node] = []
        for entry in graph["nodes"]:
            nodes.append(_node(entry, nodes))
        return nodes


def _node(entry: Any, earlier: list[Node]) -> Node:
    damage = FormatError(f"node {len(earlier)} is damaged.")
    match entry:
        case {"op": str(operator), "name": str(name), "inputs": list(links)}:
            node = Node(_KINDS.get(operator, operator), name, {}, [])
        case _:
            raise damage
    for group in (entry.get(key, {}) for key in ("param", "attr", "attrs")):
        if not isinstance(group, dict):
            raise damage
        node.attributes |= {key: str(value) for key, value in group.items()}
    if operator in ("Activation", "_npx_activation"):
        node.kind = node.attributes.get("act_type", operator)
    for link in links:
        match link:
            case [int(source), int(output), *_] if 0 <= source < len(earlier):
                node.inputs.append((earlier[source], output))
                earlier[source].readers.append(node)
            case _:
                raise damage
    return node
