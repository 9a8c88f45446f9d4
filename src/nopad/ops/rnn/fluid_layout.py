"""Paddle fluid's recurrent layouts, rewritten as torch's. NumPy or torch, and differentiable.

Fluid multiplies as `h @ weight`, and orders the gate blocks g, i, f, o (LSTM) and u, r, c (GRU).
Its layers take input that is already projected, so the weights here are for `preprojected=True`.
"""

from typing import Any

from nopad.tensors.arrays import Array, namespace
from nopad.tensors.checks import check_shape


def lstm_gates(blocks: Array) -> Array:
    """Reorder the last axis from g, i, f, o to i, f, g, o."""
    return _reorder(blocks, (1, 2, 0, 3))


def gru_gates(blocks: Array) -> Array:
    """Reorder the last axis from u, r, c to r, z, n."""
    return _reorder(blocks, (1, 0, 2))


def lstm_weights(
    op: str, weight: Array, bias: Array | None = None, proj_weight: Array | None = None
) -> dict[str, Any]:
    """Name and lay out the weights of `dynamic_lstm` or `dynamic_lstmp` as torch's.

    Args:
        op: The caller's name, for errors.
        weight: `(H, 4H)`, or `(P, 4H)` with a projection.
        bias: `(1, 4H)`, or `(1, 7H)` with peepholes, which become `weight_peephole_l0`.
        proj_weight: `(H, P)`.
    """
    check_shape(op, "weight", weight, "outputs", "4 * hidden")
    if proj_weight is not None:
        check_shape(op, "proj_weight", proj_weight, "hidden", weight.shape[0])
    hidden = (weight if proj_weight is None else proj_weight).shape[0]
    check_shape(op, "weight", weight, weight.shape[0], 4 * hidden)
    weights = {"weight_hh_l0": lstm_gates(weight).T}
    if bias is not None:
        if tuple(bias.shape) not in ((1, 4 * hidden), (1, 7 * hidden)):
            raise ValueError(
                f"{op}: bias has shape {tuple(bias.shape)}, but must be (1, {4 * hidden}), "
                f"or (1, {7 * hidden}) with peepholes."
            )
        weights |= _biases(lstm_gates(bias[0, : 4 * hidden]))
        if bias.shape[1] > 4 * hidden:
            weights["weight_peephole_l0"] = bias[0, 4 * hidden :].reshape(3, hidden)
    if proj_weight is not None:
        weights["weight_hr_l0"] = proj_weight.T
    return weights


def gru_weights(op: str, weight: Array, bias: Array | None = None) -> dict[str, Any]:
    """Name and lay out the weights of `dynamic_gru` as torch's.

    They need `reset_after=False`, and `update_keeps_state` equal to fluid's `origin_mode`.

    Args:
        op: The caller's name, for errors.
        weight: `(H, 3H)` in shape, but in memory an `(H, 2H)` matrix and then an `(H, H)` one.
        bias: `(1, 3H)`.
    """
    check_shape(op, "weight", weight, "hidden", "3 * hidden")
    hidden = weight.shape[0]
    check_shape(op, "weight", weight, hidden, 3 * hidden)
    memory, split = weight.reshape(-1), 2 * hidden * hidden
    matrices = [memory[:split].reshape(hidden, 2 * hidden), memory[split:].reshape(hidden, hidden)]
    weights = {"weight_hh_l0": gru_gates(namespace(weight).concatenate(matrices, -1)).T}
    if bias is not None:
        check_shape(op, "bias", bias, 1, 3 * hidden)
        weights |= _biases(gru_gates(bias[0]))
    return weights


def _reorder(blocks: Array, order: tuple[int, ...]) -> Array:
    size = blocks.shape[-1] // len(order)
    parts = [blocks[..., i * size : (i + 1) * size] for i in order]
    return namespace(blocks).concatenate(parts, -1)


def _biases(bias: Array) -> dict[str, Any]:
    """Fluid has one bias where torch has two."""
    return {"bias_ih_l0": bias, "bias_hh_l0": namespace(bias).zeros_like(bias)}
