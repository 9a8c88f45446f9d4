"""An ONNX model as one flat list of nodes, subgraphs included, in which no name is used twice."""

from collections import ChainMap
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nopad.io.onnx import tensors as onnx_tensors
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError

STANDARD = ("", "ai.onnx")
_STORED = "opset", "nodes", "constants", "saved", "choices", "shapes"  # a pickle's names


class Graph:
    """The nodes of a model, and what is known of the values between them.

    Attributes:
        producers: The node that computes each value.
        readers: The nodes whose first input each value is.
        constants: The values that the file holds. Those in `saved`, with their dtypes in the file,
            are the weights, which move to the dict that `load` returns.
        choices: What a value may be that leaves an `If`, or enters the body of a loop.
        shapes: Each axis is a size, a symbol, or "" if unknown.
    """

    def __init__(self, model: onnx.ModelProto, path: Path) -> None:
        versions = [it.version for it in model.opset_import if it.domain in STANDARD]
        if not versions and any(node.domain in STANDARD for node in model.graph.node):
            raise FormatError("it is truncated or damaged: it lacks the version of its operators.")
        self.opset = max(versions, default=1)
        self.nodes: list[onnx.NodeProto] = []
        self.producers: dict[str, onnx.NodeProto] = {}
        self.readers: dict[str, list[onnx.NodeProto]] = {}
        self.constants: dict[str, HostArray] = {}
        self.saved: dict[str, np.dtype[np.generic]] = {}
        self.choices: dict[str, list[str]] = {}
        self.shapes: dict[str, list[int | str]] = {}
        self._tensors = onnx_tensors.TensorReader(path)
        self._taken: dict[str, int] = {}
        # Shapes only help to recognise stacks, so a model that defeats inference still loads.
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = onnx.shape_inference.infer_shapes(model)
        self._add_graph(model.graph, ChainMap(), [])

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Graph":
        graph = cls.__new__(cls)
        vars(graph).update({name: stored[name] for name in _STORED})
        graph.nodes, graph.producers, graph.readers = [], {}, {}
        for node in stored["nodes"]:
            graph._append(node)
        return graph

    def _append(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        for name in filter(None, node.input[:1]):
            self.readers.setdefault(name, []).append(node)
        self.producers |= {name: node for name in node.output if name}

    def _add_graph(
        self, graph: onnx.GraphProto, outer: ChainMap[str, str], passed: list[str]
    ) -> list[str]:
        """Return the names of its outputs."""
        scope = outer.new_child()
        if graph.sparse_initializer:
            raise FormatError("it has a sparse_initializer, which is not read.")
        for tensor in graph.initializer:
            value = self._tensors.read(tensor, tensor.name)
            self._add_constant(self._define(tensor.name, scope), value, is_weight=True)
        for place, entry in enumerate(graph.input):
            if entry.name not in scope.maps[0]:
                name = self._define(entry.name, scope)
                if any(start := passed[place : place + 1]):
                    self.choices[name] = start
        for node in graph.node:
            self._add_node(node, scope)
        for entry in (*graph.input, *graph.value_info, *graph.output):
            if entry.name in scope.maps[0] and entry.type.tensor_type.HasField("shape"):
                axes = entry.type.tensor_type.shape.dim
                sizes = [it.dim_value if it.dim_value > 0 else it.dim_param for it in axes]
                self.shapes[scope[entry.name]] = sizes
        return [_look_up(entry.name, scope) for entry in graph.output]

    def _add_node(self, node: onnx.NodeProto, scope: ChainMap[str, str]) -> None:
        if not all(isinstance(text, str) for text in (node.name, node.op_type, node.domain)):
            raise FormatError("it is damaged: the name of a node is not text.")
        inputs = [name and _look_up(name, scope) for name in node.input]
        flat = helper.make_node(node.op_type, inputs, [], node.name, domain=node.domain)
        flat.metadata_props.extend(node.metadata_props)
        branches = []
        for attribute in node.attribute:
            if attribute.HasField("g"):
                branches.append(self._add_graph(attribute.g, scope, inputs))
            elif attribute.HasField("t"):
                # Read here, so that the evaluator never opens a file.
                value = self._tensors.read(attribute.t, node.output[0])
                if node.op_type == "Constant":
                    # Paddle2ONNX stores weights in this way. Wide integers are only shapes.
                    is_weight = value.ndim > 0 and value.dtype not in (np.int32, np.int64, bool)
                    self._add_constant(self._define(node.output[0], scope), value, is_weight)
                    return
                tensor = numpy_helper.from_array(value)
                flat.attribute.append(helper.make_attribute(attribute.name, tensor))
            else:
                flat.attribute.append(attribute)
        flat.output.extend(name and self._define(name, scope) for name in node.output)
        self._append(flat)
        if node.op_type == "If":
            for name, *results in zip(flat.output, *branches, strict=True):
                self.choices[name] = results

    def _add_constant(self, name: str, value: HostArray, is_weight: bool) -> None:
        if is_weight and value.dtype.kind not in "OSUT":
            self.saved[name] = value.dtype
            value = onnx_tensors.widened(value)
        self.constants[name] = value

    def _define(self, name: str, scope: ChainMap[str, str]) -> str:
        if not isinstance(name, str) or name in scope.maps[0]:
            raise FormatError(f"it is damaged: the name {name!r} is repeated, or is not text.")
        scope[name] = unused_name(name, self._taken)
        return scope[name]


def unused_name(name: str, taken: dict[str, int]) -> str:
    """Take `name`, or else the next free one of `name#2`, `name#3` and so on."""
    unique = name
    while unique in taken:
        taken[name] += 1
        unique = f"{name}#{taken[name]}"
    taken[unique] = 1
    return unique


def _look_up(name: str, scope: ChainMap[str, str]) -> str:
    if name not in scope:
        raise FormatError(f"it is damaged: the value {name!r} is used before anything defines it.")
    return scope[name]
