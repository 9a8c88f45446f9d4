"""One LSTM, GRU or RNN node of an ONNX graph, as weights and options."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from nopad.io.onnx.graph import STANDARD, unused_name
from nopad.io.onnx.values import NotConstant, Values
from nopad.io.recurrent import onnx_flow, onnx_options
from nopad.io.recurrent.layer import Weights
from nopad.io.recurrent.onnx_options import Unsupported
from nopad.ops.rnn.options import CELLS
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError

_QUANTISED = "DynamicQuantizeLSTM"
_KINDS = {(domain, it): it for domain in STANDARD for it in ("LSTM", "GRU", "RNN")}
_KINDS["com.microsoft", _QUANTISED] = "LSTM"
_MOST_NODES = 1024
_INPUTS = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]
_INPUTS += ["W_scale", "W_zero_point", "R_scale", "R_zero_point"]


@dataclass(eq=False)
class Node:
    """`weights` has torch's roles, each with a leading axis of directions, in ONNX's gate order."""

    name: str
    proto: onnx.NodeProto
    inputs: dict[str, str]
    mode: str = ""
    batch_first: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    weights: Weights = field(default_factory=dict)
    state: set[str] = field(default_factory=set)  # the origins of an initial state of its own
    may_be_reversed: bool = False
    fault: str | None = None


def find(values: Values) -> list[Node]:
    nodes: list[Node] = []
    taken: dict[str, int] = {}
    for proto in values.graph.nodes:
        if kind := _KINDS.get((proto.domain, proto.op_type)):
            if len(nodes) == _MOST_NODES:
                raise FormatError(f"the ONNX model has over {_MOST_NODES} recurrent nodes.")
            name = unused_name(proto.name or f"{kind}_{len(nodes)}", taken)
            inputs = dict.fromkeys(_INPUTS, "") | dict(zip(_INPUTS, proto.input, strict=False))
            nodes.append(node := Node(name, proto, inputs))
            try:
                _fill(node, kind, values)
            except Unsupported as error:
                node.fault = f"the {proto.op_type} node {name!r} {error}"
            except NotConstant as error:
                node.fault = f"the {proto.op_type} node {name!r} is too large: {error}."
    return nodes


def _fill(node: Node, kind: str, values: Values) -> None:
    try:
        attributes = {it.name: onnx.helper.get_attribute_value(it) for it in node.proto.attribute}
        node.mode, node.options = onnx_options.translate(kind, attributes)
    except Unsupported:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise Unsupported(f"has an attribute of the wrong type: {error}.") from None
    node.batch_first = bool(attributes.get("layout"))
    saved = {
        role: _weight(node, role, values) for role in "WRBP" if role in "WR" or node.inputs[role]
    }
    if node.proto.op_type == _QUANTISED:
        saved |= {role: _dequantised(node, role, saved[role], values) for role in "WR"}
    _check_shapes(saved, node.mode, attributes)
    node.weights = {"weight_ih": saved["W"], "weight_hh": saved["R"]}
    if "B" in saved:
        node.weights["bias_ih"], node.weights["bias_hh"] = np.split(saved["B"], 2, axis=1)
    if "P" in saved:  # from i, o, f
        node.weights["weight_peephole"] = saved["P"].reshape(len(saved["P"]), 3, -1)[:, [0, 2, 1]]
    for role in ("initial_h", "initial_c"):
        node.state |= onnx_flow.state_origins(node.inputs[role], node.inputs["X"], values)
    if flips := onnx_flow.flips_before(node.inputs["X"], values):
        # As tf2onnx writes the backward half of a Keras layer.
        is_plain = len(flips) == len(saved["R"]) == 1 and not node.batch_first
        is_plain = is_plain and "reverse" not in node.options and not node.inputs["sequence_lens"]
        if is_plain and onnx_flow.runs_backwards(node.proto, flips[0], values):
            node.options["reverse"] = True
        else:
            node.may_be_reversed = True


def _weight(node: Node, role: str, values: Values) -> HostArray:
    if not node.inputs[role]:
        raise Unsupported(f"lacks its input {role}.")
    try:
        return values.weight(node.inputs[role])
    except NotConstant as error:
        raise Unsupported(f"has no constant {role}: {error}.") from None


def _dequantised(node: Node, role: str, weight: HostArray, values: Values) -> HostArray:
    """ONNX Runtime stores it transposed, with a scale for each direction or for each unit."""
    scale, zero = (_weight(node, f"{role}_{it}", values) for it in ("scale", "zero_point"))
    fitting = (weight.shape[:1], weight.shape[::2])
    if (
        weight.ndim != 3
        or not weight.size
        or scale.shape not in fitting
        or zero.shape not in fitting
    ):
        raise Unsupported(f"has a {role}_scale or {role}_zero_point that does not fit {role}.")
    values.reserve(weight.size)
    scale, zero = (it.reshape(len(weight), -1, 1) for it in (scale, zero))
    return (weight.transpose(0, 2, 1).astype(np.float32) - zero) * scale


def _check_shapes(saved: Weights, mode: str, attributes: dict[str, Any]) -> None:
    for role, weight in saved.items():
        if weight.dtype.kind != "f" or weight.ndim != (3 if role in "WR" else 2) or not weight.size:
            raise Unsupported(f"has an unusable {role}: {weight.dtype} of shape {weight.shape}.")
    count = onnx_options.directions(attributes)
    hidden = saved["R"].shape[2]
    if attributes.get("hidden_size", hidden) != hidden:
        raise Unsupported(f"has hidden_size={attributes['hidden_size']}, but R has {hidden} units.")
    rows = CELLS[mode].gates * hidden
    wanted = {"W": (rows, saved["W"].shape[2]), "R": (rows, hidden)}
    for role, shape in (wanted | {"B": (2 * rows,), "P": (3 * hidden,)}).items():
        if role in saved and saved[role].shape != (count, *shape):
            raise Unsupported(f"has {role} of shape {saved[role].shape}, not {(count, *shape)}.")
