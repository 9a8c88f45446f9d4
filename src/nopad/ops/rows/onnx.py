"""The look-up in ONNX."""

from typing import Any

from nopad.ops.rows.cpu.indices import ID_MODES
from nopad.torch_bridge.export.graph import Graph, Value


def take(g: Graph, a: Value, indices: Value, axis: int, mode: str, *_: Any) -> Value:
    size = g.size(a, axis)
    if mode == "clip":
        indices = g.Clip(indices, 0, g.Sub(size, 1))
    elif mode == "wrap":
        indices = g.Mod(indices, size)
    elif mode in ID_MODES:  # Gather would count a negative id from the end, not refuse it
        indices = g.Where(g.Less(indices, 0), size, indices)
    return g.Gather(a, indices, axis=axis)
