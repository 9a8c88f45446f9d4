"""The one vector in which MXNet's `RNN` operator keeps all its weights."""

import math
from typing import Any

import numpy as np

from nopad.io.recurrent.layer import Weights
from nopad.ops.rnn.shapes import Network


def layout(network: Network) -> dict[str, tuple[int, ...]]:
    """Torch's name and the shape of each weight. MXNet has all matrices first, then all biases."""
    return dict(sorted(network.shapes().items(), key=lambda weight: weight[0].startswith("bias")))


def unpack(network: Network, op: str, parts: Weights) -> tuple[Weights, dict[str, Any]]:
    """Cut up the part "flat". A graph omits the input's width, which is what the rest leaves."""
    flat, layers, hidden = parts["flat"].ravel(), network.layers, network.hidden
    inputs = extra = 0
    if hidden > 0 and network.projection >= 0 and 0 < layers <= len(flat):
        left = len(flat) - sum(map(math.prod, layout(network._replace(inputs=0)).values()))
        inputs, extra = divmod(left, network.directions * network.options.cell.gates * hidden)
    if extra or inputs < 1:
        raise ValueError(
            f"{op}: the graph has {layers} layers of {hidden} units, which no input width fits to "
            f"the {len(flat)} saved values. The two files belong to different models."
        )
    shapes = layout(network._replace(inputs=inputs))
    pieces = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    return {name: it.reshape(shapes[name]) for name, it in zip(shapes, pieces, strict=True)}, {}
