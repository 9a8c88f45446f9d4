"""A stack of layers as Python sees it: packed from plain weights, called on rows, and stored."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.formats import FORMATS
from nopad.cpu.runtime import memory
from nopad.models.layers import Layers, run_layers
from nopad.ops.linear.cpu.rows import ACTIVATIONS
from nopad.ops.linear.cpu.weights import Matrix, pack, repack, rounded, unpack
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

PRODUCTS = ("qkv", "attended", "widen", "narrow")
NO_WINDOW = 1 << 40


class Recipe(NamedTuple):
    """All of `Layers` but the matrices, in plain terms."""

    norms: HostArray
    replacing_norms: int
    epsilon: float
    heads: int
    activation: str
    windows: Sequence[int]
    rotary_bases: Sequence[float] = ()  # one for each layer, if positions turn queries and keys
    longest: int = 0  # the most positions that are turned
    bias: HostArray = np.empty((0, 0), np.float32)


class Stack:
    def __init__(self, recipe: Recipe, matrices: Sequence[Matrix], precision: str) -> None:
        self.precision, self.width, self.count = precision, matrices[0].depth, len(recipe.windows)
        self._recipe = recipe
        bases, tables = np.unique(np.array(recipe.rotary_bases, np.float32), return_inverse=True)
        self._layers = Layers(
            **dict(zip(PRODUCTS, matrices, strict=True)),
            norms=recipe.norms,
            replacing_norms=recipe.replacing_norms,
            epsilon=float(recipe.epsilon),
            heads=recipe.heads,
            activation=ACTIVATIONS.index(recipe.activation),
            windows=np.array(recipe.windows, np.int64),
            turns=_turns(bases, recipe.longest, self.width // recipe.heads),
            tables=tables.astype(np.int64),
            bias=recipe.bias,
        )

    @classmethod
    def of_weights(
        cls, recipe: Recipe, read: Callable[[str, int], tuple[HostArray, HostArray]], precision: str
    ) -> "Stack":
        """`read(product, layer)` gives a weight and its bias. Only one is held at a time."""
        layers, form = range(len(recipe.windows)), FORMATS[precision]

        def packed(name: str) -> Matrix:
            weights = (rounded(f"layer {k}", name, *read(name, k), form) for k in layers)
            return pack(weights, len(layers))

        return cls(recipe, [packed(name) for name in PRODUCTS], precision)

    def __call__(self, rows: HostArray, shape: Shape) -> HostArray:
        """The states of `(rows, width)` float32, which may be overwritten."""
        x, columns = rows, self._layers.narrow.bias.shape[1]
        if columns > self.width:
            x = memory.zeros((len(rows), columns), np.float32)
            x[:, : self.width] = rows
        if len(x):
            run_layers(self._layers, x, shape.offsets, shape.positions)
        return np.ascontiguousarray(x[:, : self.width])

    def stored(self) -> dict[str, Any]:
        matrices = [unpack(getattr(self._layers, name)) for name in PRODUCTS]
        return {"recipe": self._recipe._asdict(), "matrices": matrices, "precision": self.precision}

    @classmethod
    def of_stored(cls, stored: dict[str, Any]) -> "Stack":
        matrices = [repack(each, FORMATS[stored["precision"]]) for each in stored["matrices"]]
        return cls(Recipe(**stored["recipe"]), matrices, stored["precision"])


def _turns(bases: HostArray, longest: int, size: int) -> HostArray:
    # Angles are rounded to float32, as they were in training.
    rates = 1 / bases[:, None, None] ** (np.arange(0, size, 2, dtype=np.float32) / size)
    angles = np.arange(longest, dtype=np.float32)[:, None] * rates
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=2)
