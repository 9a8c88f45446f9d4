"""The sizes of one layer, and what its tape holds.

The tape has a *record* for each entry of the plan's `places`. A record begins with the previous h.
Blocks of `hidden` columns follow, and with a projection its result before the clip comes last:

    plain RNN   the new h
    GRU         r, z, n, and W_hn h + b_hn if the reset comes after, or else r * h
    LSTM        i, f, g, o, the previous c, the unclipped c, and with a projection its input
"""

from torch import Tensor

from nopad.ops.rnn.options import GATES, from_text
from nopad.ops.rnn.shapes import Network


def network_of(weights: list[Tensor], roles: str, options: str) -> Network:
    """Describe one layer, whose weights repeat `roles` for each direction."""
    parsed, named = from_text(options), dict(zip(roles.split(), weights, strict=False))
    rows, outputs = map(int, named["weight_hh"].shape)
    directions = len(weights) // len(named)
    return Network(
        options=parsed._replace(preprojected="weight_ih" not in named),
        layers=1,
        directions=directions,
        inputs=int(named["weight_ih"].shape[1]) if "weight_ih" in named else directions * rows,
        hidden=rows // GATES[parsed.mode],
        projection=outputs if "weight_hr" in named else 0,
        bias="bias_ih" in named,
    )


def tape_width(layer: Network) -> int:
    blocks = {"lstm": 7 if layer.projection else 6, "gru": 4}.get(layer.options.mode, 1)
    return layer.outputs + blocks * layer.hidden + layer.projection


def second_operand(layer: Network) -> slice:
    """The columns of a record that a step's second product read: its last block."""
    end = tape_width(layer) - layer.projection
    return slice(end - layer.hidden, end)
