"""Fluid's recurrent layers, and the `fc` that feeds each, as the arguments of `FrozenRNN`."""

from typing import Any

import numpy as np

from nopad.io.paddle.program import Operation
from nopad.io.recurrent.layer import Weights
from nopad.ops.rnn import fluid_layout
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import check_shape

MODES = {"lstm": "lstm", "lstmp": "lstm", "gru": "gru"}
GATES = {"lstm": "gifo", "gru": "zrn"}
# An operator's slots, and their names.
PARTS = {"Weight": "w_0", "ProjWeight": "w_1", "Bias": "b_0"}
_MOST_GROWTH = 64  # of the weights that stand in for an fc, over the layer's own


def options_of(operation: Operation) -> dict[str, Any]:
    """The options under which `FrozenRNN` computes what Paddle did."""
    given = operation.attributes

    def activation(name: str, default: str) -> Any:
        return given.get(name, default) or "identity"

    options = {
        "reverse": given.get("is_reverse", False),
        "gate_activation": activation("gate_activation", "sigmoid"),
    }
    if operation.type == "gru":
        options["candidate_activation"] = activation("activation", "tanh")
        return options | {"update_keeps_state": given.get("origin_mode", False)}
    options |= {
        name: activation(name, "tanh") for name in ("candidate_activation", "cell_activation")
    }
    options["peepholes"] = given.get("use_peepholes", True)
    if operation.type == "lstmp":
        options["proj_activation"] = activation("proj_activation", "tanh")
        options |= {name: given[name] for name in ("cell_clip", "proj_clip") if given.get(name)}
    return as_paddle_ran(options)


def as_paddle_ran(options: dict[str, Any]) -> dict[str, Any]:
    """Paddle applies the cell's activation in place of any that the projection asks for."""
    if options.get("proj_activation", "identity") == "identity":
        return options
    return options | {"proj_activation": options.get("cell_activation", "tanh")}


def reorder_gates(mode: str, blocks: HostArray) -> Any:
    """Move the gate blocks of the last axis from fluid's order to torch's."""
    return fluid_layout.gru_gates(blocks) if mode == "gru" else fluid_layout.lstm_gates(blocks)


def own_weights(op: str, parts: Weights) -> tuple[str, Weights, dict[str, Any]]:
    """The mode, and the weights and options for input that is already projected."""
    weight, bias, projection = parts["w_0"], parts.get("b_0"), parts.get("w_1")
    if projection is None and weight.ndim == 2 and weight.shape[1] == 3 * len(weight):
        options: dict[str, Any] = {"reset_after": False, "update_keeps_state": False}
        return "gru", fluid_layout.gru_weights(op, weight, bias), options
    if bias is None:
        raise ValueError(
            f"{op}: a fluid LSTM always has a bias, but there is no b_0 beside its w_0. "
            "If the model gave it another name, pass the model's path, or rename it in arrays."
        )
    weights = fluid_layout.lstm_weights(op, weight, bias, projection)
    options = {"peepholes": "weight_peephole_l0" in weights}
    return "lstm", weights, options | ({} if projection is None else {"proj_activation": "tanh"})


def unpack(op: str, parts: Weights) -> tuple[Weights, dict[str, Any]]:
    """`own_weights`, with the parts "fc.w_0" and "fc.b_0" as the input weights."""
    mode, weights, options = own_weights(op, parts)
    width, dtype = parts["w_0"].shape[1], parts["w_0"].dtype
    if "fc.w_0" not in parts and width**2 > max(2**22, _MOST_GROWTH * parts["w_0"].size):
        raise ValueError(
            f"{op}: with no fc, this layer needs {width} x {width} input weights, over "
            f"{_MOST_GROWTH} times its own. Pass fc=, or use compat.paddle.dynamic_lstmp."
        )
    # With no fc, the input weights only move fluid's gate blocks to where torch has them.
    fc_weight = parts["fc.w_0"] if "fc.w_0" in parts else np.eye(width, dtype=dtype)
    check_shape(op, "the weight of fc", fc_weight, "inputs", width)
    weights["weight_ih_l0"] = reorder_gates(mode, fc_weight).T
    if (fc_bias := parts.get("fc.b_0")) is not None:
        fc_bias = fc_bias[0] if fc_bias.shape == (1, width) else fc_bias
        check_shape(op, "the bias of fc", fc_bias, width)
        own_bias = weights.get("bias_ih_l0", np.zeros(width, dtype))
        weights |= {"bias_ih_l0": reorder_gates(mode, fc_bias), "bias_hh_l0": own_bias}
    return weights, options
