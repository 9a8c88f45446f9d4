"""What reaches a cell in an MXNet graph: which step of a sequence, and which initial state."""

import re
from collections.abc import Collection, Iterable, Mapping

from nopad.io.mxnet.symbol import Node
from nopad.io.recurrent.layer import is_zero

Link = tuple[Node, int]  # a node, and the number of one of its outputs

_JOINS = {"Concat", "concat", "stack", "_npi_concatenate", "_npi_stack"}
_FLIPS = {"SequenceReverse", "reverse", "flip", "_npi_flip", "_npx_sequence_reverse"}
# These move the elements of their first input.
_MOVES = {"Dropout", "split", "expand_dims", "squeeze", "SwapAxis", "transpose", "Reshape"}
_MOVES |= {"reshape", "SequenceMask", "identity", "_copy", "BlockGrad", "Cast", "amp_cast"}
_MOVES |= {"_npi_swapaxes", "_npi_transpose", "_npx_reshape", "slice", "slice_axis", "take"}
CARRIERS = _JOINS | _FLIPS | (_MOVES - {"transpose", "slice", "slice_axis", "take"})
_SPREADS = {"broadcast_to", "broadcast_axis", "broadcast_like", "tile", "repeat", "slice_like"}
_SPREADS |= {"reshape_like", "SequenceLast", "sum", "mean", "_mul_scalar", "tanh"}
_ZEROS = {"_zeros", "zeros_like", "_npi_zeros", "_np_zeros_like", "_zeros_without_dtype"}


def may_be_reversed(node: Node) -> bool:
    """Whether a whole sequence was flipped on its way to `node`, along whichever axis."""
    while node.inputs and node.kind in _MOVES | _FLIPS:
        steps_back = node.kind == "slice" and "-" in node.attributes.get("step", "")
        if node.kind in _FLIPS or steps_back:
            return True
        node = node.inputs[0][0]
    return False


class Clock:
    """The step of the model's input that each value belongs to, where the graph tells.

    Args:
        step_inputs: For the output of each step of a cell, what that step reads.
    """

    def __init__(self, nodes: list[Node], step_inputs: Mapping[Node, Link]) -> None:
        self._times: dict[Node, int | None] = {}
        self._strides: dict[Node, int] = {}  # of a whole sequence, or of a split of one
        self._flipped: set[Node] = set()
        for node in nodes:
            links = [step_inputs[node]] if node in step_inputs else node.inputs
            self._add(node, links if node.kind in _JOINS or node.kind == "add" else links[:1])

    def direction(self, pairs: Iterable[tuple[Link, Link]]) -> int | None:
        """1 or -1, from what successive steps read; 0 if unclear, and None with no evidence."""
        signs = set()
        for before, after in pairs:
            if after[0] in self._flipped:
                return 0
            start, end = self._time(before), self._time(after)
            if start is not None and end is not None and start != end:
                signs.add(1 if start < end else -1)
        return None if not signs else signs.pop() if len(signs) == 1 else 0

    def _time(self, link: Link) -> int | None:
        node, output = link
        if self._times[node] is None and node.kind == "split":
            return output * self._strides[node]
        return self._times[node]

    def _add(self, node: Node, links: list[Link]) -> None:
        times = [it for it in map(self._time, links) if it is not None]
        time, stride = times[0] if times else None, self._strides[links[0][0]] if links else 1
        if node.kind in _JOINS and len({*times}) > 1:  # steps become a sequence again
            time, stride = None, 1 if times[0] < times[-1] else -1
        elif node.kind == "null":  # a variable for each step has its number
            numbered = re.search(r"(^|_)t\d+_|[/_]\d+$", node.name)
            time = _number(numbered[0]) if numbered else None
        elif time is None and node.kind in ("slice_axis", "slice"):
            time = _number(node.attributes.get("begin", ""))
        self._times[node], self._strides[node] = time, stride
        is_cut = node.kind in ("split", "slice_axis", "slice")
        if links and (links[0][0] in self._flipped or (is_cut and may_be_reversed(node))):
            self._flipped.add(node)


def state_origins(
    states: Iterable[Node], arrays: Mapping[str, object], outputs: Collection[Node]
) -> set[str]:
    """What makes these states other than zeros, the model's inputs or a cell's `outputs`."""
    pending, seen, origins = [*states], set(), set()
    while pending:
        if (node := pending.pop()) in seen or node in outputs or node.kind in _ZEROS | {"RNN"}:
            continue
        seen.add(node)
        sources = [source for source, _ in node.inputs]
        if node.kind == "null":
            if node.name in arrays and not is_zero(arrays[node.name]):
                origins.add(node.name)
        elif node.kind in _MOVES | _SPREADS | _FLIPS:
            pending += sources[:1]
        elif node.kind in _JOINS or node.kind in ("add", "mul"):
            pending += sources
        else:
            origins.add(node.name)
    return origins


def _number(text: str) -> int | None:
    """The largest that it holds."""
    return max(map(int, re.findall(r"\d{1,9}", text)), default=None)
