"""What `load` returns for an ONNX file. Nothing here needs the onnx package."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from nopad.io.loaded import Loaded

if TYPE_CHECKING:
    from nopad.io.onnx.graph import Graph


class OnnxArrays(dict[str, Loaded]):
    """Arrays by name, with the graph that gives them meaning: None once they are converted."""

    def __init__(self, arrays: Mapping[str, Loaded], graph: "Graph | None") -> None:
        super().__init__(arrays)
        self.graph = graph

    def copy(self) -> "OnnxArrays":
        return OnnxArrays(self, self.graph)
