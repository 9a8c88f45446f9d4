"""`frozen_rnn` and `rnn_state_dict`."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from nopad.extras import require
from nopad.io.formats import has_graph, load
from nopad.io.loaded import BesideGraph
from nopad.io.onnx.arrays import OnnxArrays
from nopad.io.recurrent import choice, fluid_layers, gates as gate_orders, leftovers
from nopad.io.recurrent.layer import Arrays, Layer, Weights, dense
from nopad.io.source import add_once
from nopad.ops.rnn import needs
from nopad.ops.rnn.options import parse_options
from nopad.tensors.arrays import to_torch
from nopad.tensors.checks import as_int

if TYPE_CHECKING:
    from torch import Tensor

    from nopad import FrozenRNN

Saved: TypeAlias = Arrays | str | os.PathLike[str]


class _Answers(NamedTuple):
    """What the caller says of the layer."""

    prefix: str | None
    fc: str | Literal[False] | None
    gates: str | None
    layers: int | None
    rename: Mapping[str, str | None] | None
    ignore_state: bool
    options: dict[str, Any]


def frozen_rnn(
    mode: str,
    arrays: Saved,
    *,
    prefix: str | None = None,
    fc: str | Literal[False] | None = None,
    gates: str | None = None,
    layers: int | None = None,
    rename: Mapping[str, str | None] | None = None,
    ignore_state: bool = False,
    **options: Any,
) -> "FrozenRNN":
    """Build a `FrozenRNN` from the saved weights of an MXNet, Paddle, torch or ONNX layer.

    Args:
        mode: "lstm", "gru", "rnn_tanh" or "rnn_relu".
        arrays: What `load` returned, the path that it takes, or a dict of your own. Any graph
            beside the weights gives each array's role, the order of the gates and the options.
        prefix: What the layer's names start with, such as "encoder.lstm" or "lstm_0". It is
            needed only if there are several recurrent layers. For ONNX, also a node's name.
        fc: For fluid, the prefix of the `fc` layer that fed the recurrent one, such as "fc_0".
            The result then takes that layer's input. With False it takes that layer's output,
            as it does by default, unless `arrays` is a path whose program tells the layer.
        gates: The order of the saved gate blocks, in the letters "ifgo" or "rzn".
        layers: How many layers the numbered cells form, of one direction or two.
        rename: For a saved name, the one to read it under, or None to leave the array out.
        ignore_state: Build the layer though the graph gives it an initial state of its own.
            Each call must then be given that state.
        **options: For `FrozenRNN`. The defaults are the graph's, or else the original's.

    Raises:
        ValueError: If the files leave the layer open. It names the arguments that settle it.
    """
    from nopad import FrozenRNN

    op = "io.frozen_rnn"
    answers = _Answers(prefix, fc, gates, layers, rename, ignore_state, options)
    layer, weights = _load_layer(op, arrays, answers)
    if layer.mode not in (None, mode):
        raise ValueError(f"{op}: mode is {mode!r}, but the graph says {layer.mode!r}.")
    return FrozenRNN(mode, weights, **layer.options)


def rnn_state_dict(
    arrays: Saved,
    *,
    prefix: str | None = None,
    fc: str | Literal[False] | None = None,
    gates: str | None = None,
    layers: int | None = None,
    rename: Mapping[str, str | None] | None = None,
    ignore_state: bool = False,
    **options: Any,
) -> dict[str, "Tensor"]:
    """Copy the saved weights of an MXNet, Paddle, torch or ONNX layer to a torch `state_dict`.

    The arguments are those of `frozen_rnn`. Each option of the layer that torch lacks adds a key,
    such as "needs reset_after=False", so that only a `nopad.nn` module with that option loads it.
    """
    op = "io.rnn_state_dict"
    require("torch", extra="torch", purpose=op)
    answers = _Answers(prefix, fc, gates, layers, rename, ignore_state, options)
    layer, weights = _load_layer(op, arrays, answers)
    mode = layer.mode or {4: "lstm", 3: "gru"}.get(gate_orders.count(weights), "rnn_tanh")
    parsed = parse_options(op, mode, layer.options)
    weights = weights | dict.fromkeys(needs.keys(parsed), np.empty(0, np.float32))
    tensors = OrderedDict((name, to_torch(weight.copy())) for name, weight in weights.items())
    if layer.traced:
        vars(tensors)["_metadata"] = {"": {needs.METADATA_KEY: needs.equations(parsed)}}
    return tensors


def _load_layer(op: str, saved: Saved, answers: _Answers) -> tuple[Layer, Weights]:
    """Return the layer with all its options, and its weights as torch has them."""
    _check(op, answers)
    gates = None if answers.gates is None else gate_orders.parse(op, answers.gates)
    path = Path(saved) if isinstance(saved, str | os.PathLike) else None
    arrays = saved if path is None else load(path)
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"{op}: arrays must be a path or the dict from io.load, not {type(arrays).__name__}."
        )
    if isinstance(saved, BesideGraph) and not has_graph(path := saved.path):
        raise ValueError(
            f"{op}: the graph that lay beside {path} is gone, and with it the layer's gates and "
            "options. Load the files again, or pass dict(arrays) to go by names alone."
        )
    arrays = _renamed(op, arrays, answers.rename) if answers.rename else arrays
    if isinstance(arrays, OnnxArrays):
        found = [layer := choice.choose_onnx(op, arrays, answers.prefix)]
    else:
        found = choice.find_layers(path, arrays)
        layer = choice.choose(op, found, arrays, answers.prefix)
    if layer.fault:
        raise ValueError(f"{op}: {layer.fault}")
    if answers.fc is None and layer.is_fluid and isinstance(saved, Mapping):
        answers = answers._replace(fc=False)  # whether or not this dict still knows its program
    if answers.fc is not None:
        layer = choice.with_fc(op, layer, arrays, answers.fc)
    if answers.layers is not None:
        layer = choice.regrouped(layer, answers.layers)
    weights, implied = _gather(op, layer, arrays)
    count = gate_orders.count(weights)
    spare = leftovers.complaints(layer, found, weights, arrays)
    if unsettled := [*_unanswered(layer, answers, count), *_unmet(layer, answers, arrays), *spare]:
        raise ValueError(f"{op}: {' Also, '.join(unsettled)}")
    depth = sum(it.startswith("weight_hh") and not it.endswith("_reverse") for it in weights)
    if answers.layers not in (None, depth):
        raise ValueError(f"{op}: layers is {answers.layers}, but {layer.prefix!r} has {depth}.")
    options = implied | layer.options | answers.options
    if layer.is_fluid and "proj_activation" not in answers.options:
        options = fluid_layers.as_paddle_ran(options)
    order = _saved_order(op, layer, count, gates)
    return replace(layer, options=options), gate_orders.in_torch_order(op, weights, order)


def _check(op: str, answers: _Answers) -> None:
    for name, value in {"prefix": answers.prefix, "fc": answers.fc}.items():
        if not isinstance(value, str | None) and (name != "fc" or value is not False):
            raise TypeError(f"{op}: {name} must be the text that names start with, not {value!r}.")
    if answers.layers is not None:
        as_int(op, "layers", answers.layers, least=1)
    if not isinstance(answers.ignore_state, bool):
        raise TypeError(f"{op}: ignore_state must be True or False, not {answers.ignore_state!r}.")
    rename = {} if answers.rename is None else answers.rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(rename[k], str | None) for k in rename
    ):
        raise TypeError(f"{op}: rename must map saved names to names or None, not be {rename!r}.")


def _renamed(op: str, arrays: Arrays, rename: Mapping[str, str | None]) -> Arrays:
    if isinstance(arrays, OnnxArrays):
        raise ValueError(f"{op}: an ONNX graph gives each array its role. Drop rename.")
    if absent := [name for name in rename if name not in arrays]:
        raise ValueError(f"{op}: rename has {absent}, but no array is named so.")
    renamed: dict[str, object] = {}
    for name, array in arrays.items():
        if (new_name := rename.get(name, name)) is not None:
            add_once(renamed, new_name, array)
    return renamed


def _unanswered(layer: Layer, answers: _Answers, gate_count: int) -> list[str]:
    is_settled = {
        "fc": answers.fc is False,
        "gates": answers.gates is not None or gate_count not in gate_orders.TORCH_ORDERS,
        "layers": answers.layers is not None,
        "ignore_state": answers.ignore_state,
        "reverse": "reverse" in answers.options,
    }
    return [question for name, question in layer.questions.items() if not is_settled[name]]


def _unmet(layer: Layer, answers: _Answers, arrays: Arrays) -> list[str]:
    """Weights that went through `rnn_state_dict` name the options that torch lacks."""
    start = f"{layer.prefix}.{needs.MARK}".removeprefix(".")
    needed = [name.removeprefix(start) for name in arrays if name.startswith(start)]
    missing = ", ".join(it for it in needed if it.partition("=")[0] not in answers.options)
    return (
        [f"these weights are for other equations than torch's. Pass {missing}."] if missing else []
    )


def _gather(op: str, layer: Layer, arrays: Arrays) -> tuple[Weights, dict[str, Any]]:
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


def _saved_order(op: str, layer: Layer, count: int, given: str | None) -> str:
    """The order of the gates in the gathered weights, "" being torch's."""
    if given is None:
        return layer.gates or ""
    if len(given) != count:
        raise ValueError(f"{op}: gates is {given!r}, but the weights have {count} gate blocks.")
    if layer.is_fluid:
        if given not in fluid_layers.GATES.values():
            raise ValueError(f"{op}: gates is {given!r}, but fluid has only one order. Drop it.")
        return ""
    if layer.gates not in (None, given):
        raise ValueError(f"{op}: gates is {given!r}, but the files say {layer.gates!r}. Drop it.")
    return given
