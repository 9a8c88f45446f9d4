"""What `load` returns for an ONNX file. Only its graph needs the onnx package."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nopad.io.loaded import Loaded
from nopad.tensors.checks import check_pickle_version

if TYPE_CHECKING:
    from nopad.io.onnx.graph import Graph

_PICKLE_VERSION = 1


class OnnxArrays(dict[str, Loaded]):
    """Arrays by name, with the graph that gives them meaning: None once they are converted."""

    __module__ = "nopad.io"

    def __init__(self, arrays: Mapping[str, Loaded], graph: "Graph | None") -> None:
        super().__init__(arrays)
        self.graph = graph

    def copy(self) -> "OnnxArrays":
        """A shallow copy, with the same graph."""
        return OnnxArrays(self, self.graph)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, "graph": self.graph and self.graph.stored()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version("OnnxArrays", state.get("version", 1), _PICKLE_VERSION)
        self.graph = None
        if stored := state["graph"]:
            from nopad.io.onnx.graph import Graph

            # nopad 0.1 stored the graph itself, which now arrives as a `StandIn`.
            self.graph = Graph.from_stored(stored if "version" in state else stored.state)
