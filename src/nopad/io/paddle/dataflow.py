"""Following values through a Paddle program: who makes each, and which `fc` layer that ends."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nopad.io.paddle.program import Operation


class Affine(NamedTuple):
    """An `fc` without an activation: the sum of each input times its weight, plus a bias."""

    inputs: list[str]
    weights: list[str]
    bias: str | None
    made: list[str]  # its result, and the values on the way to that


def single_assignment(operations: Iterable[Operation], given: Iterable[str]) -> list[Operation]:
    """Rename each later value of a variable, so that a name stands for one value.

    Paddle's memory optimiser reuses names. The `given` variables have a value from the start.
    """
    versions, current = Counter(given), dict[str, str]()

    def write(name: str) -> str:
        versions[name] += 1
        current[name] = name if versions[name] == 1 else f"{name}\0{versions[name]}"
        return current[name]

    renamed = []
    for operation in operations:
        reads, writes = operation.inputs.items(), operation.outputs.items()
        inputs = {slot: [current.get(name, name) for name in names] for slot, names in reads}
        outputs = {slot: [*map(write, names)] for slot, names in writes}
        renamed.append(operation._replace(inputs=inputs, outputs=outputs))
    return renamed


def variable_of(value: str) -> str:
    """Undo the renaming of `single_assignment`."""
    return value.partition("\0")[0]


def values_in(slots: Mapping[str, list[str]]) -> list[str]:
    return [name for names in slots.values() for name in names]


def makers(operations: Iterable[Operation]) -> dict[str, Operation]:
    return {name: operation for operation in operations for name in values_in(operation.outputs)}


def affine_ending_in(
    value: str, made_by: Mapping[str, Operation], arrays: Mapping[str, Any]
) -> Affine | None:
    """The `fc` layer whose result is `value`, if there is one and `arrays` has its parameters."""
    made = [value]
    bias: Any = None
    match made_by.get(value):
        case Operation("elementwise_add", {"X": [product], "Y": [bias]}, _, attributes):
            rank = _rank(arrays.get(bias))
            if not rank or attributes.get("axis", -1) not in (-1, 2 - rank):
                return None
            made.append(product)
    match made_by.get(made[-1]):
        case Operation("sum", {"X": products}):
            made += products
        case _:
            products = [made[-1]]
    inputs, weights = [], []
    for product in products:
        match made_by.get(product):
            case Operation("mul", {"X": [x], "Y": [weight]}, _, attributes) if (
                _rank(arrays.get(weight)) == 2 and attributes.get("x_num_col_dims", 1) == 1
            ):
                inputs.append(x)
                weights.append(weight)
            case _:
                return None
    width = arrays[weights[0]].shape[1]
    if any(arrays[weight].shape[1] != width for weight in weights):
        return None
    if bias is not None and arrays[bias].shape not in ((width,), (1, width)):
        return None
    return Affine(inputs, weights, bias, made)


def _rank(array: object) -> int:
    return array.ndim if isinstance(array, np.ndarray) else 0
