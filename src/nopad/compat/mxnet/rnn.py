"""MXNet's fused recurrent operator: time-major, padded, with all weights in one vector."""

import math
import numbers
from typing import Any

from nopad.compat.arguments import check_flags, check_in_use, unpadded
from nopad.io.recurrent import flat
from nopad.ops.rnn.api import recur
from nopad.ops.rnn.options import CELLS, Options
from nopad.ops.rnn.shapes import Network
from nopad.ops.sequence.items import split_rows
from nopad.tensors.arrays import Array
from nopad.tensors.checks import as_array, as_int, check_choice, check_shape
from nopad.torch_bridge.forms import may_train

_OP = "RNN"


def RNN(
    data: Array,
    parameters: Array,
    state: Array | None = None,
    state_cell: Array | None = None,
    sequence_length: Any = None,
    state_size: int | None = None,
    num_layers: int | None = None,
    bidirectional: bool = False,
    mode: str | None = None,
    p: float = 0.0,
    state_outputs: bool = False,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
    *,
    name: str | None = None,
) -> Array | list[Array]:
    """Run `num_layers` layers over `(T, N, I)` data. `state_size` and `mode` are required too.

    Args:
        parameters: Flat. For each layer and direction, the input, recurrent and any projection
            matrix; then, for each again, the input and recurrent bias.
        state: `(layers * directions, N, width)`, as is `state_cell`. None stands for zeros.
        sequence_length: `(N,)`, with `use_sequence_length`. The output is 0 past each length.
        p: Dropout between layers. It acts only while autograd records the call, as in MXNet.
        lstm_state_clip_min: With `lstm_state_clip_max`, the range that each new cell state is
            clamped to. `lstm_state_clip_nan` then turns NaN into the minimum.

    Returns:
        `(T, N, directions * width)`; with `state_outputs`, a list of that and the final states.
    """
    check_choice(_OP, "mode", mode, CELLS)
    check_flags(
        _OP,
        bidirectional=bidirectional,
        state_outputs=state_outputs,
        lstm_state_clip_nan=lstm_state_clip_nan,
        use_sequence_length=use_sequence_length,
    )
    if not isinstance(p, numbers.Real) or not 0 <= p <= 1:
        raise ValueError(f"{_OP}: p must be in [0, 1], but is {p!r}.")
    if use_sequence_length and sequence_length is None and mode != "lstm":
        state_cell, sequence_length = None, state_cell  # MXNet counts only the inputs in use
    check_in_use(_OP, "sequence_length", sequence_length, use_sequence_length)
    if (lstm_state_clip_min is None) != (lstm_state_clip_max is None):
        raise ValueError(f"{_OP}: pass both lstm_state_clip_min and _max, or neither.")
    for_lstm = {
        "state_cell": state_cell,
        "projection_size": projection_size,
        "lstm_state_clip_min": lstm_state_clip_min,
    }
    for which, value in for_lstm.items():
        if value is not None and mode != "lstm":
            raise ValueError(f"{_OP}: {which} is only for mode 'lstm', not {mode!r}. Drop it.")
    options: dict[str, Any] = {}
    if lstm_state_clip_min is not None:
        bounds = lstm_state_clip_min, lstm_state_clip_max
        options = {"cell_clip": bounds, "clip_nan": bool(lstm_state_clip_nan)}

    data = as_array(_OP, "data", data)
    check_shape(_OP, "data", data, "steps", "batch", "inputs")
    network = Network(
        Options(str(mode)),
        as_int(_OP, "num_layers", num_layers, least=1),
        2 if bidirectional else 1,
        data.shape[2],
        as_int(_OP, "state_size", state_size, least=1),
        0 if projection_size is None else as_int(_OP, "projection_size", projection_size, least=1),
        bias=True,
    )
    y, _, final = recur(
        _OP,
        str(mode),
        unpadded(_OP, "sequence_length", data.swapaxes(0, 1), sequence_length),
        (state, state_cell) if mode == "lstm" else state,
        _unflatten(as_array(_OP, "parameters", parameters), flat.layout(network)),
        dropout=p if may_train(data, parameters, state, state_cell) else 0.0,
        **options,
    )
    if use_sequence_length:
        out = y.to_padded(length=data.shape[0]).swapaxes(0, 1)
    else:
        out = y.values.reshape(data.shape[1], data.shape[0], y.values.shape[1]).swapaxes(0, 1)
    return [out, *(final if mode == "lstm" else [final])] if state_outputs else out


def _unflatten(parameters: Array, shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    sizes = [math.prod(shape) for shape in shapes.values()]
    if tuple(parameters.shape) != (sum(sizes),):
        raise ValueError(
            f"{_OP}: parameters has shape {tuple(parameters.shape)}, but must be ({sum(sizes)},) "
            f"to hold {shapes}. Check mode, state_size, num_layers and bidirectional."
        )
    parts = zip(shapes, split_rows(parameters, sizes), strict=True)
    return {name: part.reshape(shapes[name]) for name, part in parts}
