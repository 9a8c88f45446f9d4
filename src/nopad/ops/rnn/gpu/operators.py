"""One layer with any options, as a product and a cell kernel per step: the torch operator's body.

Both directions share each launch. So arrays here are `(sequences or rows, directions, width)`, in
the order of the plan, in which a step's sequences are a prefix of the state.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nopad.gpu.launch import launch
from nopad.ops.rnn.gpu import cell_gradients, cells
from nopad.ops.rnn.gpu.layout import second_operand, tape_width
from nopad.ops.rnn.gpu.plan import plan_of
from nopad.ops.rnn.gpu.pointwise import BLOCK
from nopad.ops.rnn.portable import with_zeros
from nopad.ops.rnn.shapes import Network
from nopad.tensors.offsets import from_lengths
from nopad.tensors.shape import Shape
from nopad.torch_bridge.transfers import current_stream


class _Layer:
    """What the forward and backward passes share: the weights, the plan and the launches."""

    def __init__(self, x: Tensor, shape: Shape, weights: list[Tensor], network: Network) -> None:
        self.network = network
        self.options = options = network.options
        self.plan = plan_of(shape, x.device, network.directions, options.reverse)
        starts = from_lengths(self.plan.batch_sizes).tolist()
        self.steps = [slice(*ends) for ends in itertools.pairwise(starts)]
        names = network.roles()
        self.weights = {role: torch.stack(weights[i :: len(names)]) for i, role in enumerate(names)}
        self.gate_width = options.cell.gates * network.hidden
        is_gru = options.mode == "gru"
        self.reset_after = is_gru and options.reset_after
        self.reset_before = is_gru and not options.reset_after
        # The gates that h feeds directly, and the one that waits for the reset.
        self.direct = slice(2 * network.hidden if self.reset_before else None)
        self.candidate = slice(2 * network.hidden, None)
        self.cell_bounds = _bounds(options.cell_clip, x.dtype, x.device, current_stream(x.device))
        self.proj_bounds = _bounds(options.proj_clip, x.dtype, x.device, current_stream(x.device))
        self._x = x

    def empty(self, count: int, width: int) -> Tensor:
        return self._x.new_empty(count, self.network.directions, width)

    def ranked(self, state: Tensor) -> Tensor:
        """A copy of a state in the plan's order."""
        return state.transpose(0, 1).index_select(0, self.plan.order).contiguous()

    def unranked(self, state: Tensor) -> Tensor:
        return state.transpose(0, 1).index_select(1, self.plan.ranks).contiguous()

    def bind(self, kernel: Any, *tensors: Tensor | None) -> Callable[[slice], None]:
        """A function that starts `kernel` on one step, with the constants that it names."""
        network, options, is_lstm = self.network, self.options, self.options.mode == "lstm"
        known = {
            "H": network.hidden,
            "P": network.outputs,
            "TAPE": tape_width(network),
            "DIRECTIONS": network.directions,
            "GATE": options.gate_activation,
            "CANDIDATE": options.candidate_activation,
            "CELL": options.cell_activation,
            "ACTIVATION": options.proj_activation if is_lstm else options.candidate_activation,
            "CLIP_NAN": options.clip_nan,
            "RESET_AFTER": options.reset_after,
            "KEEPS_STATE": options.update_keeps_state,
        }
        constants = {name: known[name] for name in kernel.arg_names if name in known}
        width = network.hidden if "H" in constants else network.outputs

        def start(step: slice) -> None:
            first, count = step.start * network.directions, _size(step) * network.directions
            grid = (-(-count * width // BLOCK.value),)
            launch(kernel, grid, *tensors, self.plan.places, first, count, **constants)

        return start


def _product(
    source: Tensor, weight: Tensor, out: Tensor, *, by_record: bool = False, add: bool = False
) -> Callable[[slice], None]:
    """A function that multiplies one step of `source`, a state or records, into the state `out`."""
    source, out = source.transpose(0, 1), out.transpose(0, 1)

    def multiply(step: slice) -> None:
        active = slice(_size(step))
        out[:, active].baddbmm_(source[:, step if by_record else active], weight, beta=int(add))

    return multiply


def forward(
    x: Tensor,
    shape: Shape,
    h: Tensor | None,
    c: Tensor | None,
    weights: list[Tensor],
    with_cells: bool,
    taped: bool,
    network: Network,
) -> tuple[Tensor, ...]:
    """Return y, the cell states, the final h and c, and the tape. Those not asked for are empty."""
    layer, rows = _Layer(x, shape, weights, network), len(x)
    h, c = [layer.ranked(part) for part in with_zeros(network, shape.sequences, x, h, c)]
    y = x.new_empty(rows, network.directions * network.outputs)
    kept = x.new_empty(rows, network.directions * network.hidden * with_cells)
    tape = x.new_empty(network.directions, rows, tape_width(network) * taped)
    with torch.autocast(x.device.type, enabled=False):
        work = _forward_step(
            layer, x, h, c, y, kept if with_cells else None, tape if taped else None
        )
    for step in layer.steps:
        for part in work:
            part(step)
    return y, kept, layer.unranked(h), layer.unranked(c), tape


def _forward_step(
    layer: _Layer,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    y: Tensor,
    kept: Tensor | None,
    tape: Tensor | None,
) -> list[Callable[[slice], None]]:
    """The products and kernels of a step, in order."""
    from_x, bias_hn = _input_product(layer, x)
    network, w_hh = layer.network, layer.weights["weight_hh"]
    from_h, operand = layer.empty(len(h), layer.gate_width), layer.empty(len(h), network.hidden)
    work = [_product(h, w_hh[:, layer.direct].mT, from_h[..., layer.direct])]
    if layer.options.mode == "lstm":
        shared = from_x, from_h, layer.weights.get("weight_peephole"), layer.cell_bounds, c
        if not network.projection:
            return [*work, layer.bind(cells.lstm, *shared, h, y, kept, tape)]
        projected = torch.empty_like(h)
        return [
            *work,
            layer.bind(cells.lstm, *shared, operand, None, kept, tape),
            _product(operand, layer.weights["weight_hr"].mT, projected),
            layer.bind(cells.plain, projected, None, layer.proj_bounds, h, y, tape),
        ]
    if layer.reset_before:
        work += [
            layer.bind(cells.gru_reset, from_x, from_h, h, operand, tape),
            _product(operand, w_hh[:, layer.candidate].mT, from_h[..., layer.candidate]),
        ]
    if layer.options.mode == "gru":
        return [*work, layer.bind(cells.gru, from_x, from_h, bias_hn, h, y, tape)]
    return [*work, layer.bind(cells.plain, from_h, from_x, None, h, y, tape)]


def _input_product(layer: _Layer, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return every row's input product with its biases, and the one bias that a reset scales."""
    weights, bias, bias_hn = layer.weights, None, None
    if layer.network.bias:
        bias = weights["bias_ih"] + weights["bias_hh"]
        if layer.reset_after:
            bias[:, layer.candidate] = weights["bias_ih"][:, layer.candidate]
            bias_hn = weights["bias_hh"][:, layer.candidate].contiguous()
        bias = bias.flatten()
    if layer.options.preprojected:
        return x if bias is None else x + bias, bias_hn
    return torch.nn.functional.linear(x, weights["weight_ih"].flatten(0, 1), bias), bias_hn


def backward(
    d_y: Tensor | None,
    d_cells: Tensor | None,
    d_h: Tensor | None,
    d_c: Tensor | None,
    x: Tensor,
    shape: Shape,
    tape: Tensor,
    weights: list[Tensor],
    needs_x: bool,
    needs_weights: bool,
    network: Network,
) -> list[Tensor]:
    """Return the gradients of x (empty unless needed), of h and c, and if needed of the weights."""
    layer, rows = _Layer(x, shape, weights, network), len(x)
    tape = tape.view(rows, network.directions, tape_width(network))
    d_h, d_c = [layer.ranked(d) for d in with_zeros(network, shape.sequences, x, d_h, d_c)]
    records = _Gradients(
        from_h=layer.empty(rows, layer.gate_width),
        candidate=layer.empty(rows, network.hidden) if layer.reset_after else None,
        peepholes=layer.empty(rows, 3 * network.hidden) if layer.options.peepholes else None,
        projected=layer.empty(rows, network.projection),
    )
    work = _backward_step(layer, tape, d_y, d_cells, d_h, d_c, records)
    for step in reversed(layer.steps):
        for part in work:
            part(step)

    with torch.autocast(x.device.type, enabled=False):
        d_gates = records.from_h
        if records.candidate is not None:
            d_gates = torch.cat([d_gates[..., : 2 * network.hidden], records.candidate], 2)
        d_from_x = d_gates.flatten(0, 1).index_select(0, layer.plan.visits).view(d_gates.shape)
        d_x = d_from_x.flatten(1) if needs_x else x.new_empty(0)
        if needs_x and not layer.options.preprojected:
            d_x = d_x @ layer.weights["weight_ih"].flatten(0, 1)
        gradients = [d_x, layer.unranked(d_h), layer.unranked(d_c)]
        for direction in range(network.directions if needs_weights else 0):
            own = [None if part is None else part[:, direction] for part in records]
            gradients += _weight_gradients(
                layer, x, tape[:, direction], d_from_x[:, direction], _Gradients._make(own)
            )
    return gradients


class _Gradients(NamedTuple):
    """What backward finds for each record, for the weight gradients to sum."""

    from_h: Tensor
    candidate: Tensor | None
    peepholes: Tensor | None
    projected: Tensor


def _backward_step(
    layer: _Layer,
    tape: Tensor,
    d_y: Tensor | None,
    d_cells: Tensor | None,
    d_h: Tensor,
    d_c: Tensor,
    records: _Gradients,
) -> list[Callable[[slice], None]]:
    """The kernels and products of a step, in order."""
    mode, w_hh, d_from_h = layer.options.mode, layer.weights["weight_hh"], records.from_h
    d_operand = layer.empty(len(d_h), layer.network.hidden)
    work = []
    if mode == "lstm":
        upstream = d_y, d_cells, d_h
        if layer.network.projection:
            arguments = tape, layer.proj_bounds, d_y, d_h, records.projected
            work += [
                layer.bind(cell_gradients.plain_gradient, *arguments),
                _product(records.projected, layer.weights["weight_hr"], d_operand, by_record=True),
            ]
            upstream = None, d_cells, d_operand
        given = tape, layer.weights.get("weight_peephole"), layer.cell_bounds, *upstream, d_c
        work.append(layer.bind(cell_gradients.lstm_gradient, *given, d_from_h, records.peepholes))
    elif mode == "gru":
        work.append(
            layer.bind(cell_gradients.gru_gradient, tape, d_y, d_h, d_from_h, records.candidate)
        )
    else:
        work.append(layer.bind(cell_gradients.plain_gradient, tape, None, d_y, d_h, d_from_h))
    if layer.reset_before:
        d_n, w_hn = d_from_h[..., layer.candidate], w_hh[:, layer.candidate]
        work += [
            _product(d_n, w_hn, d_operand, by_record=True),
            layer.bind(cell_gradients.gru_reset_gradient, tape, d_operand, d_h, d_from_h),
        ]
    d_direct, w_direct = d_from_h[..., layer.direct], w_hh[:, layer.direct]
    # Only a GRU's h reaches the next step other than through the product.
    return [*work, _product(d_direct, w_direct, d_h, by_record=True, add=mode == "gru")]


def _weight_gradients(
    layer: _Layer, x: Tensor, tape: Tensor, d_from_x: Tensor, records: _Gradients
) -> list[Tensor]:
    """Those of one direction, in the order of the roles."""
    network = layer.network
    previous_h, operand = tape[:, : network.outputs], tape[:, second_operand(network)]
    found = {"weight_hh": records.from_h[:, layer.direct].T @ previous_h}
    if layer.reset_before:
        d_w_hn = records.from_h[:, layer.candidate].T @ operand
        found["weight_hh"] = torch.cat([found["weight_hh"], d_w_hn])
    if not layer.options.preprojected:
        found["weight_ih"] = d_from_x.T @ x
    if network.bias:
        found["bias_ih"], found["bias_hh"] = d_from_x.sum(0), records.from_h.sum(0)
    if network.projection:
        found["weight_hr"] = records.projected.T @ operand
    if records.peepholes is not None:
        found["weight_peephole"] = records.peepholes.sum(0).view(3, network.hidden)
    return [found[role] for role in layer.weights]


def _size(step: slice) -> int:
    return step.stop - step.start


@functools.lru_cache(32)
def _bounds(
    clip: tuple[float, float] | None, dtype: torch.dtype, device: torch.device, _stream: Any
) -> Tensor:
    """Streams share none, for the reason that `kept_on` gives."""
    bounds = torch.tensor(clip or (-math.inf, math.inf), dtype=torch.float64, device="cpu")
    return bounds.to(dtype).to(device)
