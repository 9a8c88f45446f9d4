"""Rules for `torch.onnx.export(dynamo=True)`, which builds ONNX Script's graphs."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnxscript import evaluator, ir

from nopad.torch_bridge.export.graph import Graph, Value

_numbers = itertools.count()  # a loop's body may not reuse a name from outside it


def translation(rule: Callable[..., Any]) -> Callable[..., Any]:
    def translate(*args: Any) -> Any:
        recorder: Any = evaluator.default()
        return rule(_Graph(recorder.nodes, recorder.opset.version), *args)

    return translate


def _named(values: Sequence[Value]) -> list[Value]:
    for value in values:
        value.name = f"nopad_{next(_numbers)}"
    return list(values)


def _scalar(dtype: Any) -> Value:
    return ir.Value(type=ir.TensorType(dtype), shape=ir.Shape([]))


class _Graph(Graph):
    def __init__(self, nodes: list[Any], opset: int) -> None:
        self._nodes, self.opset = nodes, opset

    def node(self, op: str, inputs: list[Value], outputs: int, **attributes: Any) -> list[Value]:
        listed = ir.convenience.convert_attributes(attributes)
        self._nodes.append(ir.Node("", op, inputs, listed, num_outputs=outputs, version=self.opset))
        return _named(self._nodes[-1].outputs)

    def constant(self, array: Any) -> Value:
        return self.node("Constant", [], 1, value=ir.tensor(array))[0]

    def loop(
        self, count: Value, state: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        inner = _Graph([], self.opset)
        inputs = [_scalar(ir.DataType.INT64), _scalar(ir.DataType.BOOL)]
        index, goes_on, *carried = inputs = _named(inputs + [ir.Value() for _ in state])
        # Each output needs a node of its own.
        results = [inner.Identity(value) for value in (goes_on, *step(inner, index, *carried))]
        body = ir.Graph(inputs, results, nodes=inner._nodes, name=f"step_{next(_numbers)}")
        always = self.constant(np.array(True))
        return self.node("Loop", [count, always, *state], len(results) - 1, body=body)

    def dtype(self, argument: Value) -> str:
        return argument.dtype.numpy().name

    def rank(self, argument: Value) -> int:
        return len(argument.shape)

    def named(self, value: Value, name: str) -> Value:
        value.producer().name = f"{name} ({value.name})"
        return value
