"""`Graph`: what a rule writes ONNX nodes into, whichever exporter has called it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

Value: TypeAlias = Any  # the exporter's own handle of a tensor in the graph

ELEMENT_TYPES = {"float32": 1, "int32": 6, "int64": 7, "bool": 9, "float64": 11}
LEAST_OPSET = 14


class Graph(ABC):
    """`g.Add(a, b)` adds that node, and returns its output, or a list if `outputs=` is above 1.

    Keywords are attributes. Among the inputs, None is one left out, and a NumPy array, an integer
    or a list of integers is a constant.
    """

    opset: int

    @abstractmethod
    def node(self, op: str, inputs: list[Value], outputs: int, **attributes: Any) -> list[Value]:
        """Add a node whose inputs are all in the graph."""

    @abstractmethod
    def constant(self, array: Any) -> Value:
        """Add a NumPy array."""

    @abstractmethod
    def loop(
        self, count: Value, state: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Repeat `step(g, index, *state)`, which returns the next state, then values to stack.

        Returns the last state, then the stacks. `count` must be above 0, or they have no shape.
        """

    @abstractmethod
    def dtype(self, argument: Value) -> str:
        """NumPy's name for the type of one of the rule's own arguments."""

    @abstractmethod
    def rank(self, argument: Value) -> int:
        """The number of axes of one of the rule's own arguments."""

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self._add, op)

    def _add(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        found = self.node(op, [self._value(given) for given in inputs], outputs, **attributes)
        return found[0] if outputs == 1 else found

    def _value(self, given: Any) -> Value:
        if isinstance(given, int | list):
            given = np.array(given, np.int64)
        return self.constant(given) if isinstance(given, np.ndarray) else given

    def cast(self, x: Value, dtype: str) -> Value:
        return self.Cast(x, to=ELEMENT_TYPES[dtype])

    def size(self, x: Value, axis: int = 0) -> Value:
        return self.Gather(self.Shape(x), axis)

    def vector(self, *sizes: Any) -> Value:
        """A shape, from integers and scalars."""
        parts = [[size] if isinstance(size, int) else self.Unsqueeze(size, [0]) for size in sizes]
        return self.Concat(*parts, axis=0)

    def part(self, x: Value, first: int, last: int | None = None, axis: int = 0) -> Value:
        return self.Slice(x, [first], [2**62 if last is None else last], [axis])

    def reduce(self, op: str, x: Value, axis: int) -> Value:
        if op == "ReduceSum" or self.opset >= 18:
            return self._add(op, x, [axis], keepdims=0)
        return self._add(op, x, axes=[axis], keepdims=0)

    def extreme(self, mode: str, x: Value, dtype: str) -> Value:
        """The "max" or "min" along axis 0, with NaN passed on, which ONNX leaves to the runtime."""
        nans = self.reduce("ReduceSum", self.cast(self.Not(self.Equal(x, x)), "int32"), 0)
        found = self.reduce(f"Reduce{mode.title()}", x, 0)
        return self.Where(self.cast(nans, "bool"), np.array(np.nan, dtype), found)

    def zero_unless(self, faults: Value, message: str) -> Value:
        """0, or a failure at run time if any of `faults` is true. Add it to what needs the check.

        ONNX has no assertion, but an index out of range is an error, which names its node.
        """
        count = self.ReduceSum(self.cast(faults, "int64"), keepdims=0)
        return self.named(self.Gather([0], count), message)

    def named(self, value: Value, name: str) -> Value:
        """Put `name` into that of the node which made `value`, where the exporter keeps it."""
        return value  # the one that traces names nodes after their modules
