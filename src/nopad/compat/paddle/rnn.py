"""Fluid's recurrent layers. Their input is already multiplied by the input weights."""

from typing import Any

from nopad.compat.paddle.parameters import as_parameter
from nopad.ops.rnn import fluid_layout
from nopad.ops.rnn.api import recur
from nopad.tensors.arrays import Array
from nopad.tensors.checks import as_array, as_int, check_shape
from nopad.tensors.ragged import Ragged, check_ragged


def dynamic_lstm(
    input: Ragged,
    size: int,
    h_0: Array | None = None,
    c_0: Array | None = None,
    param_attr: Array | None = None,
    bias_attr: Array | None = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    dtype: Any = "float32",
    name: str | None = None,
) -> tuple[Ragged, Ragged]:
    """Return every hidden state and every cell state. Gate blocks are g, i, f, o.

    Args:
        input: `(rows, size)`, where `size` is 4H.
        h_0: `(sequences, H)`, as is `c_0`. None stands for zeros.
        param_attr: The `(H, 4H)` weight.
        bias_attr: `(1, 7H)` with peepholes, else `(1, 4H)`.
    """
    op = "dynamic_lstm"
    hidden = _hidden_size(op, size)
    weight = as_parameter(op, "param_attr", param_attr, hidden, size)
    bias = as_parameter(op, "bias_attr", bias_attr, 1, (7 if use_peepholes else 4) * hidden)
    return _lstm(
        op,
        input,
        (h_0, c_0),
        fluid_layout.lstm_weights(op, weight, bias),
        peepholes=bool(use_peepholes),
        reverse=bool(is_reverse),
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
    )


def dynamic_lstmp(
    input: Ragged,
    size: int,
    proj_size: int,
    param_attr: tuple[Array, Array] | None = None,
    bias_attr: Array | None = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_activation: str = "tanh",
    dtype: Any = "float32",
    name: str | None = None,
    h_0: Array | None = None,
    c_0: Array | None = None,
    cell_clip: float | None = None,
    proj_clip: float | None = None,
) -> tuple[Ragged, Ragged]:
    """`dynamic_lstm` with its output projected to `proj_size`, P. A clip of 0 is no clip.

    Args:
        param_attr: The pair of the `(P, 4H)` weight and the `(H, P)` projection.
        h_0: `(sequences, P)`.
    """
    op = "dynamic_lstmp"
    hidden, proj_size = _hidden_size(op, size), as_int(op, "proj_size", proj_size, least=1)
    if proj_activation not in ("identity", cell_activation):
        raise ValueError(
            f"{op}: proj_activation is {proj_activation!r}, but Paddle applied cell_activation in "
            f"its place. For a model that it trained, pass proj_activation={cell_activation!r}. "
            "To apply two different ones, use FrozenRNN or nn.LSTM."
        )
    if not isinstance(param_attr, tuple | list) or len(param_attr) != 2:
        raise TypeError(
            f"{op}: param_attr must be the pair (weight, projection), which fluid saves as w_0 "
            f"and w_1, but is {type(param_attr).__name__}."
        )
    weight = as_parameter(op, "param_attr[0]", param_attr[0], proj_size, size)
    projection = as_parameter(op, "param_attr[1]", param_attr[1], hidden, proj_size)
    bias = as_parameter(op, "bias_attr", bias_attr, 1, (7 if use_peepholes else 4) * hidden)
    return _lstm(
        op,
        input,
        (h_0, c_0),
        fluid_layout.lstm_weights(op, weight, bias, projection),
        peepholes=bool(use_peepholes),
        reverse=bool(is_reverse),
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
        proj_activation=proj_activation,
        cell_clip=cell_clip or None,
        proj_clip=proj_clip or None,
    )


def dynamic_gru(
    input: Ragged,
    size: int,
    param_attr: Array | None = None,
    bias_attr: Array | None = None,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    h_0: Array | None = None,
    origin_mode: bool = False,
) -> Ragged:
    """Return every hidden state. Gate blocks are u, r, c, and r acts before the product.

    Args:
        input: `(rows, 3H)`, where `size` is H.
        param_attr: `(H, 3H)` in shape, but in memory an `(H, 2H)` matrix and an `(H, H)` one.
        bias_attr: `(1, 3H)`, or False for no bias.
        origin_mode: Whether h' = u h + (1 - u) c, rather than (1 - u) h + u c.
    """
    op = "dynamic_gru"
    size = as_int(op, "size", size, least=1)
    weight = as_parameter(op, "param_attr", param_attr, size, 3 * size)
    bias = None if bias_attr is False else as_parameter(op, "bias_attr", bias_attr, 1, 3 * size)
    _check_input(op, input, 3 * size)
    return recur(
        op,
        "gru",
        input.with_values(fluid_layout.gru_gates(input.values)),
        _as_state(op, "h_0", h_0, input, size),
        fluid_layout.gru_weights(op, weight, bias),
        preprojected=True,
        reverse=bool(is_reverse),
        gate_activation=gate_activation,
        candidate_activation=candidate_activation,
        reset_after=False,
        update_keeps_state=bool(origin_mode),
    )[0]


def _lstm(
    op: str, input: Ragged, state: tuple[Any, Any], weights: dict[str, Array], **options: Any
) -> tuple[Ragged, Ragged]:
    size, outputs = weights["weight_hh_l0"].shape
    _check_input(op, input, size)
    x = input.with_values(fluid_layout.lstm_gates(input.values))
    h, c = _as_state(op, "h_0", state[0], x, outputs), _as_state(op, "c_0", state[1], x, size // 4)
    return recur(op, "lstm", x, (h, c), weights, with_cells=True, preprojected=True, **options)[:2]


def _hidden_size(op: str, size: int) -> int:
    if as_int(op, "size", size, least=4) % 4:
        raise ValueError(f"{op}: size must be 4 times the hidden size, but is {size}.")
    return size // 4


def _check_input(op: str, input: Ragged, width: int) -> None:
    check_ragged(op, "input", input)
    check_shape(op, "input", input.values, "rows", width)


def _as_state(op: str, name: str, state: Any, input: Ragged, width: int) -> Array | None:
    if state is None:
        return None
    state = as_array(op, name, state)
    check_shape(op, name, state, input.offsets.shape[0] - 1, width)
    return state[None]
