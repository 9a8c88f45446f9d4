"""One recurrent layer in plain torch operations. docs/rnn.md gives the equations."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from nopad.ops.rnn.options import Options
from nopad.ops.rnn.shapes import Network, state_shapes
from nopad.ops.rows.scan import scan
from nopad.tensors.shape import Shape

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
}
_Weights = dict[str, Tensor]


def forward(
    x: Tensor,
    shape: Shape,
    h: Tensor | None,
    c: Tensor | None,
    weights: list[Tensor],
    with_cells: bool,
    taped: bool,
    layer: Network,
) -> tuple[Tensor, ...]:
    """Return y, the cell states if asked for, and the final h and c."""
    options, roles, results = layer.options, list(layer.roles()), []
    state = with_zeros(layer, shape.sequences, x, h, c)
    for direction in range(layer.directions):
        own = dict(zip(roles, weights[direction * len(roles) :], strict=False))
        if options.preprojected:
            products = x.chunk(layer.directions, 1)[direction] + own.get("bias_ih", 0)
        else:
            products = linear(x, own["weight_ih"], own.get("bias_ih"))
        step = functools.partial(STEPS.get(options.mode, _plain_step), options, own)
        start, reverse = [part[direction] for part in state], options.reverse or direction == 1
        every, final = scan(step, start, [products], shape, reverse)
        results.append(every + final)
    y, cells, final_h, final_c = zip(*results, strict=True)
    cell_states = torch.cat(cells, 1) if with_cells else x.new_empty(shape.rows, 0)
    return torch.cat(y, 1), cell_states, torch.stack(final_h), torch.stack(final_c)


def with_zeros(network: Network, sequences: int, x: Tensor, *state: Tensor | None) -> list[Tensor]:
    """h and c, with zeros for one that is None."""
    pairs = zip(state, state_shapes(network, sequences), strict=True)
    return [x.new_zeros(sizes) if part is None else part for part, sizes in pairs]


def _lstm_step(options: Options, own: _Weights, h: Tensor, c: Tensor, x: Tensor) -> list[Tensor]:
    gate = _ACTIVATIONS[options.gate_activation]
    i, f, g, o = (x + linear(h, own["weight_hh"], own.get("bias_hh"))).chunk(4, 1)
    if options.peepholes:
        i, f = i + own["weight_peephole"][0] * c, f + own["weight_peephole"][1] * c
    c = gate(f) * c + gate(i) * _ACTIVATIONS[options.candidate_activation](g)
    if options.cell_clip:
        c = c.masked_fill(c.isnan(), options.cell_clip[0]) if options.clip_nan else c
        c = c.clamp(*options.cell_clip)
    if options.peepholes:
        o = o + own["weight_peephole"][2] * c
    h = gate(o) * _ACTIVATIONS[options.cell_activation](c)
    if "weight_hr" in own:
        h = _ACTIVATIONS[options.proj_activation](linear(h, own["weight_hr"]))
    return [h.clamp(*options.proj_clip) if options.proj_clip else h, c]


def _gru_step(options: Options, own: _Weights, h: Tensor, c: Tensor, x: Tensor) -> list[Tensor]:
    def recurrent(state: Tensor) -> tuple[Tensor, ...]:
        return linear(state, own["weight_hh"], own.get("bias_hh")).chunk(3, 1)

    gate = _ACTIVATIONS[options.gate_activation]
    (x_r, x_z, x_n), (h_r, h_z, h_n) = x.chunk(3, 1), recurrent(h)
    r, z = gate(x_r + h_r), gate(x_z + h_z)
    h_n = r * h_n if options.reset_after else recurrent(r * h)[2]
    n = _ACTIVATIONS[options.candidate_activation](x_n + h_n)
    return [z * h + (1 - z) * n if options.update_keeps_state else (1 - z) * h + z * n, c]


def _plain_step(options: Options, own: _Weights, h: Tensor, c: Tensor, x: Tensor) -> list[Tensor]:
    total = x + linear(h, own["weight_hh"], own.get("bias_hh"))
    return [_ACTIVATIONS[options.candidate_activation](total), c]


STEPS = {"lstm": _lstm_step, "gru": _gru_step}
