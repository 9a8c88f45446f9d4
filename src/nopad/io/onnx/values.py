"""Where the values of an ONNX graph come from, and what those are that need no input."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from nopad.io.onnx import tensors
from nopad.io.onnx.graph import STANDARD, Graph
from nopad.tensors.arrays import HostArray

# These only move the elements of their first input. The other inputs say where to.
MOVES = {"Cast", "CastLike", "Dropout", "Expand", "Flatten", "Gather", "Identity", "Reshape"}
MOVES |= {"ReverseSequence", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_NEED_ONLY_SHAPES = ("ConstantOfShape", "Shape", "Size")
# What exporters compute weights and shapes with. Each costs about as much as its result is large.
_EVALUATED = MOVES | {*_NEED_ONLY_SHAPES, "Concat", "Constant", "Range", "Pad", "Where", "Equal"}
_EVALUATED |= {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Sqrt", "Pow", "Exp", "Reciprocal"}
_EVALUATED |= {"Clip", "Min", "Max", "Round", "Floor", "Ceil", "Sign", "Relu", "Sigmoid", "Tanh"}
_EVALUATED |= {"Less", "Greater", "Not", "MatMul", "Gemm", "DequantizeLinear", "QuantizeLinear"}
_EVALUATED |= {f"Reduce{it}" for it in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")}
_FREE_VALUES, _MOST_GROWTH = 2**21, 16  # so many may be computed, and that for each stored one
_LONGEST_SHAPE = 1024  # inference is shown the values of inputs up to this size
_FIRST_QUANTISING_OPSET = 19  # that the evaluator implements; earlier ones mean the same


class NotConstant(ValueError):
    """The message says what stands in the way."""


class Values:
    """A graph, with its weights as the caller's dict now has them."""

    def __init__(self, graph: Graph, arrays: Mapping[str, object]) -> None:
        self.graph, self._arrays = graph, arrays
        stored = (*arrays.values(), *graph.constants.values())
        self.limit = _FREE_VALUES + _MOST_GROWTH * sum(getattr(it, "size", 0) for it in stored)
        self._room = self.limit
        self._known: dict[str, HostArray] = {}
        self._widened: dict[str, HostArray] = {}

    def is_stored(self, name: str) -> bool:
        return name in self.graph.saved or name in self.graph.constants

    def maker(self, name: str) -> str | None:
        """The type of the operator that computes this value, if any does."""
        node = self.graph.producers.get(name)
        return None if node is None else node.op_type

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
                if through is None or self.maker(name) in through:
                    pending += self.sources(name)

    def weight(self, name: str) -> HostArray:
        """Its value in a type of NumPy's own, made once however many nodes read it."""
        if name not in self._widened:
            self._widened[name] = tensors.widened(self.evaluate(name))
        return self._widened[name]

    def evaluate(self, name: str) -> HostArray:
        return self._evaluate(name, self._known)

    def integers(self, name: str) -> list[int] | None:
        """Its elements, if it is constant and of the kind that shapes and indices are."""
        try:
            value = self.evaluate(name)
        except NotConstant:
            return None
        return value.ravel().tolist() if value.dtype.kind == "i" else None

    def evaluate_with(self, name: str, given: Mapping[str, HostArray]) -> HostArray:
        """A trial, of which nothing is kept."""
        room = self._room
        try:
            return self._evaluate(name, dict(given))
        finally:
            self._room = room

    def reserve(self, count: int) -> None:
        """Call this before making so many values."""
        if count > self._room:
            raise NotConstant(
                f"it takes {count:,} values to compute, but a file of this size may compute "
                f"{self.limit:,} in all. It is damaged, or must be exported with folded constants"
            )
        self._room -= count

    def _evaluate(self, name: str, known: dict[str, HostArray]) -> HostArray:
        pending = [name]
        while pending:
            if (wanted := pending[-1]) in known:
                pending.pop()
            elif self.is_stored(wanted):
                known[wanted] = self._stored(wanted)
            elif (node := self.graph.producers.get(wanted)) is None:
                raise NotConstant(f"it depends on the model's input {wanted!r}")
            elif node.domain not in STANDARD or node.op_type not in _EVALUATED:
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
            self.reserve(_result_size(node, feeds, opset))
            alone = helper.make_graph([node], "alone", ends[0], ends[1])
            results = ReferenceEvaluator(alone, opsets={node.domain: opset}).run(None, feeds)
            return dict(zip(outputs, map(np.asarray, results), strict=True))
        except NotConstant:
            raise
        except Exception as error:  # the evaluator's operators raise whatever NumPy does
            raise NotConstant(f"its {node.op_type} node fails: {error}") from None


def _result_size(node: onnx.NodeProto, feeds: Mapping[str, HostArray], opset: int) -> int:
    """How many values a node will make, found without running it."""
    if node.op_type in ("Cast", "CastLike", "Dropout", "Identity", "Reshape", "Slice", "Squeeze"):
        return feeds[node.input[0]].size  # at most
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(it.dtype), it.shape)
        for name, it in feeds.items()
    }
    small = {k: numpy_helper.from_array(it) for k, it in feeds.items() if it.size <= _LONGEST_SHAPE}
    if node.op_type in ("ConstantOfShape", "Expand", "Tile") and node.input[-1] not in small:
        raise NotConstant(f"its {node.op_type} node is given an impossible shape")
    schema = onnx.defs.get_schema(node.op_type, opset)
    results = onnx.shape_inference.infer_node_outputs(
        schema, node, types, small, opset_imports=[helper.make_opsetid("", opset)]
    )
    count = 0
    for name in filter(None, node.output):
        kind = results[name].tensor_type
        if not kind.HasField("shape") or not all(it.HasField("dim_value") for it in kind.shape.dim):
            raise NotConstant(f"nothing tells how large the result of its {node.op_type} node is")
        count += math.prod(abs(it.dim_value) or 1 for it in kind.shape.dim)
    return count
