"""Rules for `torch.onnx.export(dynamo=False)`, which builds TorchScript's graphs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from nopad.torch_bridge.export.graph import LEAST_OPSET, Graph, Value

_SUFFIXES = {int: "i", float: "f", str: "s"}


def register(name: str, kinds: Sequence[str], rule: Callable[..., Any]) -> None:
    def symbolic(context: Any, *args: Value) -> Any:
        if context.opset < LEAST_OPSET:
            raise ValueError(
                f"{name}: opset_version is {context.opset}, but must be at least {LEAST_OPSET}."
            )
        traced = context.original_node
        olds = list(traced.inputs())
        types = {arg: old.type() for arg, old in zip(args, olds, strict=True)}
        results = rule(_Graph(context, types), *map(_argument, kinds, args, olds))
        listed = results if isinstance(results, tuple) else [results]
        for result, old in zip(listed, traced.outputs(), strict=True):
            # A result of unknown rank would be given the sizes of the example.
            if not isinstance(result.type(), torch.TensorType) or result.type().dim() is None:
                result.setType(old.type().with_sizes([None] * old.type().dim()))
        return results

    torch.onnx.register_custom_op_symbolic(f"nopad::{name}", symbolic, 9)


def _argument(kind: str, value: Value, traced: Value) -> Any:
    """A tensor stays in the graph. Anything else is the example's."""
    if traced.node().mustBeNone():
        return None
    if kind.startswith("Tensor"):
        return list(value.node().inputs()) if kind == "Tensor[]" else value
    if traced.node().kind() == "prim::ListConstruct":
        return [item.toIValue() for item in traced.node().inputs()]
    constant = traced.toIValue()
    # The exporter has turned numbers into tensors.
    return constant.tolist() if isinstance(constant, torch.Tensor) else constant


class _Graph(Graph):
    def __init__(self, context: Any, types: dict[Value, Any]) -> None:
        self._context, self._types, self.opset = context, types, context.opset

    def node(self, op: str, inputs: list[Value], outputs: int, **attributes: Any) -> list[Value]:
        typed = {
            f"{name}_{_SUFFIXES[type(value[0] if isinstance(value, list) else value)]}": value
            for name, value in attributes.items()
        }
        inputs = [self._absent() if value is None else value for value in inputs]
        found = self._context.op(op, *inputs, outputs=outputs, **typed)
        return [found] if outputs == 1 else list(found)

    def _absent(self) -> Value:
        return self._context.op("prim::Constant").setType(torch.OptionalType.ofTensor())

    def constant(self, array: Any) -> Value:
        return self._context.op("Constant", value_t=torch.tensor(array))

    def loop(
        self, count: Value, state: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        inputs = [count, self.constant(np.array(True)), *state]
        node = self._context.op("Loop", *inputs).node()
        block = node.addBlock()
        inner = _Graph(dataclasses.replace(self._context, block=block), self._types)
        index, goes_on, *carried = [block.addInputToBlock().setType(v.type()) for v in inputs]
        results = [inner.Identity(value) for value in (goes_on, *step(inner, index, *carried))]
        for value in results:
            block.registerOutput(value)
        outputs = [node.output(), *[node.addOutput() for _ in results[2:]]]
        for output, value in zip(outputs, results[1:], strict=True):
            output.setType(value.type().with_sizes(None))
        return outputs

    def dtype(self, argument: Value) -> str:
        return str(self._types[argument].dtype()).removeprefix("torch.")

    def rank(self, argument: Value) -> int:
        return self._types[argument].dim()
