"""Where the values of an ONNX graph come from, and what those are that need no input."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from nopad.io.onnx.graph import STANDARD, Graph
from nopad.tensors.arrays import HostArray

# These only move the elements of their first input. The other inputs say where to.
MOVES = {"Cast", "CastLike", "Dropout", "Expand", "Flatten", "Gather", "Identity", "Reshape"}
MOVES |= {"ReverseSequence", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_NEED_ONLY_SHAPES = ("ConstantOfShape", "Shape", "Size")
_NOT_CONSTANT = ("Bernoulli", "If", "Loop", "Multinomial", "Random", "Scan")
_FIRST_QUANTISING_OPSET = 19  # that the evaluator implements; earlier ones mean the same


class NotConstant(ValueError):
    """The message says what stands in the way."""


class Values:
    """A graph, with its weights as the caller's dict now has them."""

    def __init__(self, graph: Graph, arrays: Mapping[str, Any]) -> None:
        self.graph, self._arrays = graph, arrays

    def is_stored(self, name: str) -> bool:
        return name in self.graph.saved or name in self.graph.constants

    def sources(self, name: str) -> list[str]:
        """The values whose elements, and not merely shapes, make up this one."""
        if name in self.graph.choices:
            return self.graph.choices[name]
        node = self.graph.producers.get(name)
        if node is None or node.op_type in _NEED_ONLY_SHAPES:
            return []
        return [it for it in (node.input[:1] if node.op_type in MOVES else node.input) if it]

    def lineage(self, name: str, *, through: set[str] | None = None) -> Iterator[str]:
        """The value, its sources, theirs and so on, past all operators or those in `through`."""
        pending, seen = [name] if name else [], set()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                yield name
                node = self.graph.producers.get(name)
                if through is None or (node is not None and node.op_type in through):
                    pending += self.sources(name)

    def evaluate(self, name: str, given: Mapping[str, HostArray] | None = None) -> HostArray:
        known, pending = dict(given or {}), [name]
        while pending:
            if (wanted := pending[-1]) in known:
                pending.pop()
            elif self.is_stored(wanted):
                known[wanted] = self._stored(wanted)
            elif (node := self.graph.producers.get(wanted)) is None:
                raise NotConstant(f"it depends on the model's input {wanted!r}")
            elif node.domain not in STANDARD or node.op_type.startswith(_NOT_CONSTANT):
                raise NotConstant(f"it comes from the operator {node.op_type}")
            elif missing := [it for it in node.input if it and it not in known]:
                pending += missing
            else:
                known |= self._run(node, known)
        return known[name]

    def _stored(self, name: str) -> HostArray:
        if name in self.graph.constants:
            return self.graph.constants[name]
        if name not in self._arrays:
            raise NotConstant(f"the array {name!r} is missing")
        return np.asarray(self._arrays[name]).astype(self.graph.saved[name], copy=False)

    def _run(self, node: onnx.NodeProto, known: Mapping[str, HostArray]) -> dict[str, HostArray]:
        opset = self.graph.opset
        if node.op_type in ("DequantizeLinear", "QuantizeLinear"):
            opset = max(opset, _FIRST_QUANTISING_OPSET)
        feeds = {name: known[name] for name in node.input if name}
        outputs = [name for name in node.output if name]
        ends = [[helper.make_empty_tensor_value_info(it) for it in end] for end in (feeds, outputs)]
        try:
            alone = helper.make_graph([node], "alone", ends[0], ends[1])
            results = ReferenceEvaluator(alone, opsets={node.domain: opset}).run(None, feeds)
            return dict(zip(outputs, map(np.asarray, results), strict=True))
        except Exception as error:  # the evaluator's operators raise whatever NumPy does
            raise NotConstant(f"its {node.op_type} node fails: {error}") from None
