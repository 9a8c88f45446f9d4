"""Put the bodies of a model's functions in the place of their calls."""

import graphlib
from collections.abc import Iterable, Iterator

import onnx.inliner

from nopad.tensors.errors import FormatError

_FREE_BYTES = 2**22  # that inlining may add, beside as much again as the model has
_Key = tuple[str, str, str]


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Functions that call each other twice double in size at each level, so count first."""
    bodies = {(it.domain, it.name, it.overload): it for it in model.functions}
    calls = {key: [it for it in _calls(body.node) if it in bodies] for key, body in bodies.items()}
    sizes: dict[_Key, int] = {}
    for key in graphlib.TopologicalSorter(calls).static_order():
        sizes[key] = bodies[key].ByteSize() + sum(sizes[callee] for callee in calls[key])
    limit = _FREE_BYTES + model.ByteSize()
    if sum(sizes.get(key, 0) for key in _calls(model.graph.node)) > limit:
        raise FormatError(f"its functions expand to over {limit:,} bytes, the limit for its size.")
    return onnx.inliner.inline_local_functions(model)


def _calls(nodes: Iterable[onnx.NodeProto]) -> Iterator[_Key]:
    for node in nodes:
        yield node.domain, node.op_type, node.overload
        for attribute in node.attribute:
            for graph in attribute.g, *attribute.graphs:
                yield from _calls(graph.node)
