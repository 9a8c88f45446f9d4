"""`frozen_rnn` and `rnn_state_dict`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nopad.extras import require
from nopad.io.formats import load
from nopad.io.onnx.arrays import OnnxArrays
from nopad.io.recurrent import choice, fluid_layers, gates as gate_orders, leftovers
from nopad.io.recurrent.layer import Layer, Weights, dense
from nopad.tensors.arrays import to_torch
from nopad.warning import warn_caller

if TYPE_CHECKING:
    from nopad import FrozenRNN

Saved: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]


def frozen_rnn(
    mode: str,
    arrays: Saved,
    *,
    prefix: str | None = None,
    fc: str | None = None,
    gates: str | None = None,
    **options: Any,
) -> "FrozenRNN":
    """Build a `FrozenRNN` from the saved weights of an MXNet, `paddle.nn`, fluid or ONNX layer.

    Args:
        mode: "lstm", "gru", "rnn_tanh" or "rnn_relu".
        arrays: What `load` returned, or better the path that it takes. The graph beside the
            weights then gives each array's role, the order of the gates and the options.
        prefix: What the layer's names start with, such as "encoder.lstm" or "lstm_0". It is
            needed only if there are several recurrent layers. For ONNX, also a node's name.
        fc: For fluid, the prefix of the `fc` layer that fed the recurrent one, such as "fc_0".
            The result then takes that layer's input. Otherwise it takes that layer's output,
            unless a graph tells which it is.
        gates: The order of the saved gate blocks, where it is not "ifgo" or "rzn".
        **options: For `FrozenRNN`. The defaults are the graph's, or else the original's.

    Warns:
        UserWarning: If the files leave the layer in doubt, or an array of it is left out.
    """
    from nopad import FrozenRNN

    op = "io.frozen_rnn"
    layer, weights, implied = _load_layer(op, arrays, prefix, fc, gates)
    if layer.mode not in (None, mode):
        raise ValueError(f"{op}: mode is {mode!r}, but the graph says {layer.mode!r}.")
    return FrozenRNN(mode, weights, **(implied | layer.options | options))


def rnn_state_dict(
    arrays: Saved, *, prefix: str | None = None, fc: str | None = None, gates: str | None = None
) -> dict[str, Any]:
    """Copy the saved weights of an MXNet, `paddle.nn`, fluid or ONNX layer to a torch `state_dict`.

    The arguments are those of `frozen_rnn`. Fluid's cells differ from torch's, so their weights
    need a `nopad.nn` module with the matching options. A warning names any unusual ones that a
    graph records.
    """
    op = "io.rnn_state_dict"
    require("torch", extra="torch", purpose=op)
    layer, weights, implied = _load_layer(op, arrays, prefix, fc, gates)
    usual = fluid_layers.DEFAULTS | implied
    if unusual := {name: it for name, it in layer.options.items() if it != usual.get(name)}:
        warn_caller(f"{op}: a state_dict holds no options, so give the module {unusual}.")
    return {name: to_torch(weight.copy()) for name, weight in weights.items()}


def _load_layer(
    op: str, arrays: Saved, prefix: str | None, fc: str | None, gates: str | None
) -> tuple[Layer, Weights, dict[str, Any]]:
    """Return the layer, its weights as torch has them, and the options that they imply."""
    for name, value in {"prefix": prefix, "fc": fc}.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{op}: {name} must be the text that names start with, not {value!r}.")
    gates = None if gates is None else gate_orders.parse(op, gates)
    path = None
    if isinstance(arrays, str | os.PathLike):
        path = Path(arrays)
        arrays = load(path)
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"{op}: arrays must be a path or the dict from io.load, not {type(arrays).__name__}."
        )
    if isinstance(arrays, OnnxArrays):
        layers = [layer := choice.choose_onnx(op, arrays, prefix)]
    else:
        layers = choice.find_layers(path, arrays)
        layer = choice.choose(op, layers, arrays, prefix)
    if layer.fault:
        raise ValueError(f"{op}: {layer.fault}")
    if fc is not None:
        layer = choice.with_fc(op, layer, arrays, fc)
    weights, implied = _gather(op, layer, arrays)
    order, doubt = _saved_order(op, layer, gate_orders.count(weights), gates)
    complaints = [layer.caveat, doubt, *leftovers.complaints(layer, layers, weights, arrays)]
    for complaint in filter(None, complaints):
        warn_caller(f"{op}: {complaint}")
    return layer, gate_orders.in_torch_order(op, weights, order), implied


def _gather(op: str, layer: Layer, arrays: Mapping[str, Any]) -> tuple[Weights, dict[str, Any]]:
    parts = {}
    for role, names in layer.roles.items():
        pieces = [dense(op, arrays, name) for name in names]
        pieces = [piece.ravel() for piece in pieces] if role == "flat" else pieces
        parts[role] = np.concatenate(pieces) if pieces[1:] else pieces[0]
    if layer.unpack is not None:
        return layer.unpack(op, parts)
    if layer.traced and any(role.startswith("bias") for role in parts):
        # A graph may leave the bias off one product, where torch has both or neither.
        for role in [role for role in parts if role.startswith(("weight_ih", "weight_hh"))]:
            zeros = np.zeros(parts[role].shape[:1], parts[role].dtype)
            parts.setdefault(role.replace("weight", "bias"), zeros)
    return parts, {}


def _saved_order(op: str, layer: Layer, count: int, given: str | None) -> tuple[str, str | None]:
    """The order of the gates in the gathered weights, "" being torch's, and any doubt of it."""
    if given is None:
        if layer.doubt is None or count != 4:
            return layer.gates or "", None
        return "", (
            f"the gates of {layer.prefix!r} are taken to be in the order 'ifgo', but "
            f"{layer.doubt}. Confirm it with gates='ifgo', pass gates='igfo' for the order of "
            "MXNet's old examples, or pass the path, with the -symbol.json file beside it."
        )
    if len(given) != count:
        raise ValueError(f"{op}: gates is {given!r}, but the weights have {count} gate blocks.")
    if layer.is_fluid:
        if given not in fluid_layers.GATES.values():
            raise ValueError(f"{op}: gates is {given!r}, but fluid has only one order. Drop it.")
        return "", None
    if layer.gates in (None, given):
        return given, None
    return given, f"gates={given!r} is followed, but the files say {layer.gates!r}."
