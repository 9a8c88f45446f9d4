"""Fluid's single steps of a GRU and an LSTM."""

from nopad.compat.paddle.activations import activation_named, sigmoid
from nopad.compat.paddle.parameters import as_parameter
from nopad.tensors.arrays import Array, namespace
from nopad.tensors.checks import as_array, as_floats, as_int, check_shape, in_dtype_of


def gru_unit(
    input: Array,
    hidden: Array,
    size: int,
    param_attr: Array | None = None,
    bias_attr: Array | bool | None = None,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    origin_mode: bool = False,
) -> tuple[Array, Array, Array]:
    """One step of `dynamic_gru`. Return the new state, r times the old one, and the gates u, r, c.

    Args:
        input: `(N, size)`, where `size` is 3H.
        hidden: `(N, H)`.
        param_attr: `(H, 3H)`, laid out as for `dynamic_gru`.
        bias_attr: `(1, 3H)`, or False for no bias.
        activation: Only the default, as for `gate_activation`, since fluid ignored both.
    """
    if (activation, gate_activation) != ("tanh", "sigmoid"):
        raise ValueError(
            f"gru_unit: activation is {activation!r} and gate_activation {gate_activation!r}, but "
            "fluid's layer used tanh and sigmoid whatever it was given. For a model that it "
            "trained, pass neither. To apply them, use dynamic_gru or FrozenRNN.step."
        )
    return gru_cell(
        input, hidden, size, param_attr, bias_attr, activation, gate_activation, origin_mode
    )


def gru_cell(
    input: Array,
    hidden: Array,
    size: int,
    param_attr: Array | None,
    bias_attr: Array | bool | None,
    activation: str,
    gate_activation: str,
    origin_mode: bool,
) -> tuple[Array, Array, Array]:
    """The operator `gru_unit`, which unlike the layer applies the activations that it is given."""
    op = "gru_unit"
    width, extra = divmod(as_int(op, "size", size, least=3), 3)
    if extra:
        raise ValueError(f"{op}: size must be 3 times the hidden size, but is {size}.")
    squash = activation_named(op, "activation", activation)
    gate = activation_named(op, "gate_activation", gate_activation)
    input = as_array(op, "input", input)
    x, h, weight, bias = as_floats(
        op,
        input=input,
        hidden=as_array(op, "hidden", hidden),
        param_attr=as_parameter(op, "param_attr", param_attr, width, size),
        bias_attr=None if bias_attr is False else as_parameter(op, "bias_attr", bias_attr, 1, size),
    )
    check_shape(op, "input", x, "batch", size)
    check_shape(op, "hidden", h, len(x), width)
    x = x if bias is None else x + bias
    memory, split = weight.reshape(-1), 2 * width * width
    gates = gate(x[:, : 2 * width] + h @ memory[:split].reshape(width, 2 * width))
    update, reset_hidden = gates[:, :width], gates[:, width:] * h
    candidate = squash(x[:, 2 * width :] + reset_hidden @ memory[split:].reshape(width, width))
    chosen, other = (h, candidate) if origin_mode else (candidate, h)
    return (
        in_dtype_of(update * chosen + (1 - update) * other, input),
        in_dtype_of(reset_hidden, input),
        in_dtype_of(namespace(x).concatenate([gates, candidate], -1), input),
    )


def lstm_unit(
    x_t: Array,
    hidden_t_prev: Array,
    cell_t_prev: Array,
    forget_bias: float = 0.0,
    param_attr: Array | None = None,
    bias_attr: Array | bool | None = None,
    name: str | None = None,
) -> tuple[Array, Array]:
    """Return the new hidden and cell states. Unlike in `dynamic_lstm`, the blocks are i, f, o, g.

    Args:
        x_t: `(N, I)`. The states are `(N, H)`.
        param_attr: `(I + H, 4H)`.
        bias_attr: `(4H,)`, or False for no bias.
    """
    op = "lstm_unit"
    x_t = as_array(op, "x_t", x_t)
    h, c = as_array(op, "hidden_t_prev", hidden_t_prev), as_array(op, "cell_t_prev", cell_t_prev)
    check_shape(op, "x_t", x_t, "batch", "inputs")
    check_shape(op, "hidden_t_prev", h, len(x_t), "hidden")
    check_shape(op, "cell_t_prev", c, *h.shape)
    size = 4 * h.shape[1]
    x, h, c, weight, bias = as_floats(
        op,
        x_t=x_t,
        hidden_t_prev=h,
        cell_t_prev=c,
        param_attr=as_parameter(op, "param_attr", param_attr, x_t.shape[1] + h.shape[1], size),
        bias_attr=None if bias_attr is False else as_parameter(op, "bias_attr", bias_attr, size),
    )
    blocks = namespace(x).concatenate([x, h], -1) @ weight
    h, c = lstm_cell(blocks if bias is None else blocks + bias, c, forget_bias=forget_bias)
    return in_dtype_of(h, x_t), in_dtype_of(c, x_t)


def lstm_cell(blocks: Array, cell: Array, *, forget_bias: float = 0.0) -> tuple[Array, Array]:
    """What `lstm_unit` does after its product, which is the operator of that name."""
    width, tanh = cell.shape[1], namespace(cell).tanh
    check_shape("lstm_unit", "the gates", blocks, len(cell), 4 * width)
    i, f, o, g = (blocks[:, k * width : (k + 1) * width] for k in range(4))
    cell = sigmoid(f + forget_bias) * cell + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(cell), cell
