"""One recurrent layer in ONNX: its LSTM, GRU or RNN node, or a loop for what those lack."""

from functools import partial
from typing import Any

import numpy as np

from nopad.ops.rnn.options import Options
from nopad.ops.rnn.shapes import Network
from nopad.torch_bridge.export.graph import Graph, Value
from nopad.torch_bridge.export.padding import Padding

_Weights = dict[str, Value]  # those of one direction, by role

_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu", "identity": "Affine"}
_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}  # ONNX has i, o, f, g and z, r, n
_PEEPHOLE_ORDER = [0, 2, 1]


def forward(
    g: Graph,
    x: Value,
    offsets: Value,
    h: Value,
    c: Value,
    weights: list[Value],
    with_cells: bool,
    taped: bool,
    layer: Network,
) -> tuple[Value, ...]:
    padding, dtype, roles = Padding(g, offsets, g.size(x)), g.dtype(x), list(layer.roles())
    by_direction = [
        dict(zip(roles, weights[at : at + len(roles)], strict=True))
        for at in range(0, len(weights), len(roles))
    ]
    state = [
        g.Expand(np.zeros((), dtype), g.vector(layer.directions, padding.sequences, width))
        if given is None
        else padding.pad_sequences(given, 1)
        for given, width in [(h, layer.outputs), (c, layer.hidden)]
    ][: 1 + layer.options.cell.has_cell_state]
    # ONNX Runtime has no recurrent nodes in float64.
    run = _node if dtype == "float32" and _has_node(layer) and not with_cells else _loops
    steps, final = run(g, layer, padding, padding.pad(x), state, by_direction, dtype)

    def unused(*shape: Any) -> Value:
        return g.Expand(np.zeros((), dtype), g.vector(*shape, 0))

    final = [padding.unpad_sequences(part, 1) for part in final]
    return (
        padding.unpad(steps[0]),
        padding.unpad(steps[1]) if with_cells else unused(g.size(x)),
        final[0],
        final[1] if final[1:] else unused(layer.directions, g.size(final[0], 1)),
        unused(layer.directions, g.size(x)),  # the tape
    )


def _has_node(layer: Network) -> bool:
    options = layer.options
    return not (
        layer.projection
        or options.preprojected
        or options.cell_clip  # ONNX's `clip` bounds the gates' inputs instead
        or (not options.update_keeps_state and options.gate_activation != "sigmoid")
        or (options.cell.gates == 1 and options.candidate_activation not in ("tanh", "relu"))
    )


def _node(
    g: Graph,
    layer: Network,
    padding: Padding,
    x: Value,
    state: list[Value],
    weights: list[_Weights],
    dtype: str,
) -> tuple[list[Value], list[Value]]:
    options, hidden = layer.options, layer.hidden
    gates = np.array(_GATE_ORDER.get(options.mode, [0]))
    order = (gates[:, None] * hidden + np.arange(hidden)).reshape(1, -1).astype(np.int64)

    def stacked(role: str) -> Value:
        found = g.Concat(*[g.Gather(own[role], order) for own in weights], axis=0)
        if options.update_keeps_state:
            return found
        signs = np.repeat([-1, 1, 1], hidden).astype(dtype)  # 1 - sigmoid(a) = sigmoid(-a)
        return g.Mul(found, signs if role.startswith("bias") else signs[:, None])

    bias = g.Concat(stacked("bias_ih"), stacked("bias_hh"), axis=1) if layer.bias else None
    lengths = g.cast(g.Max(padding.lengths, 1), "int32")
    inputs = [x, stacked("weight_ih"), stacked("weight_hh"), bias, lengths, *state]
    if options.peepholes:
        rows = [g.Gather(own["weight_peephole"], _PEEPHOLE_ORDER) for own in weights]
        inputs.append(g.Reshape(g.Concat(*rows, axis=0), [layer.directions, -1]))
    op = getattr(g, options.mode.partition("_")[0].upper())
    y, *final = op(*inputs, outputs=1 + len(state), **_attributes(layer))
    y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])
    is_empty = g.Unsqueeze(g.Equal(padding.lengths, 0), [1])
    return [y], [g.Where(is_empty, *pair) for pair in zip(state, final, strict=True)]


def _attributes(layer: Network) -> dict[str, Any]:
    options = layer.options
    used = [options.gate_activation] * (options.cell.gates > 1) + [options.candidate_activation]
    used = (used + [options.cell_activation] * options.cell.has_cell_state) * layer.directions
    one_way = "reverse" if options.reverse else "forward"
    found: dict[str, Any] = {
        "hidden_size": layer.hidden,
        "direction": "bidirectional" if layer.directions == 2 else one_way,
        "activations": [_ACTIVATIONS[name] for name in used],
    }
    if count := used.count("identity"):
        found |= {"activation_alpha": [1.0] * count, "activation_beta": [0.0] * count}
    if options.mode == "gru":
        found["linear_before_reset"] = int(options.reset_after)
    return found


def _loops(
    g: Graph,
    layer: Network,
    padding: Padding,
    x: Value,
    state: list[Value],
    weights: list[_Weights],
    dtype: str,
) -> tuple[list[Value], list[Value]]:
    """Return h and any c at every step, and after the last."""

    def advance(
        products: Value, times: Value, own: _Weights, g: Graph, index: Value, *state: Value
    ) -> list[Value]:
        time, cell = g.Gather(times, index), _Cell(g, layer, own, dtype)
        new = getattr(cell, layer.options.mode.partition("_")[0])(g.Gather(products, time), *state)
        live = g.Unsqueeze(g.Gather(padding.live, time), [1])
        return [g.Where(live, *pair) for pair in zip(new, state, strict=True)] + new

    width, steps, finals = layer.options.cell.gates * layer.hidden, [], []
    for direction, own in enumerate(weights):
        if layer.options.preprojected:
            products = g.part(x, direction * width, (direction + 1) * width, 2)
        else:
            products = g.MatMul(x, g.Transpose(own["weight_ih"], perm=[1, 0]))
        products = g.Add(products, own["bias_ih"]) if layer.bias else products
        times = g.Range(0, padding.steps, 1)
        if direction or layer.options.reverse:
            times = g.Sub(g.Sub(padding.steps, 1), times)
        start = [g.Gather(part, direction) for part in state]
        found = g.loop(padding.steps, start, partial(advance, products, times, own))
        finals.append([g.Unsqueeze(part, [0]) for part in found[: len(state)]])
        steps.append([g.Gather(part, times) for part in found[len(state) :]])
    return (
        [g.Concat(*parts, axis=2) for parts in zip(*steps, strict=True)],
        [g.Concat(*parts, axis=0) for parts in zip(*finals, strict=True)],
    )


class _Cell:
    """The equations of docs/rnn.md. Each mode takes the input's product `a`, and the state."""

    def __init__(self, g: Graph, layer: Network, weights: _Weights, dtype: str) -> None:
        self.g, self.hidden, self.weights, self.dtype = g, layer.hidden, weights, dtype
        self.options: Options = layer.options

    def rnn(self, a: Value, h: Value) -> list[Value]:
        return [self._activate("candidate", self.g.Add(a, self._product(h)))]

    def gru(self, a: Value, h: Value) -> list[Value]:
        g, b = self.g, self._product(h)
        r, z = (self._activate("gate", self._gate(g.Add(a, b), at)) for at in (0, 1))
        if self.options.reset_after:
            past = g.Mul(r, self._gate(b, 2))
        else:
            past = self._gate(self._product(g.Mul(r, h)), 2)
        n = self._activate("candidate", g.Add(self._gate(a, 2), past))
        by_z, other = (h, n) if self.options.update_keeps_state else (n, h)
        return [g.Add(g.Mul(z, by_z), g.Mul(g.Sub(np.ones((), self.dtype), z), other))]

    def lstm(self, a: Value, h: Value, c: Value) -> list[Value]:
        g, options = self.g, self.options
        total = g.Add(a, self._product(h))

        def gate(at: int, peephole: int, c: Value) -> Value:
            found = self._gate(total, at)
            if options.peepholes:
                found = g.Add(found, g.Mul(g.Gather(self.weights["weight_peephole"], peephole), c))
            return self._activate("gate", found)

        candidate = self._activate("candidate", self._gate(total, 2))
        c = g.Add(g.Mul(gate(1, 1, c), c), g.Mul(gate(0, 0, c), candidate))
        if options.clip_nan:
            c = g.Where(g.Equal(c, c), c, np.array(-np.inf, self.dtype))
        c = self._clip(c, options.cell_clip)
        h = g.Mul(gate(3, 2, c), self._activate("cell", c))
        if "weight_hr" in self.weights:
            h = self._activate("proj", g.Gemm(h, self.weights["weight_hr"], transB=1))
        return [self._clip(h, options.proj_clip), c]

    def _product(self, h: Value) -> Value:
        bias = [self.weights["bias_hh"]] if "bias_hh" in self.weights else []
        return self.g.Gemm(h, self.weights["weight_hh"], *bias, transB=1)

    def _gate(self, x: Value, at: int) -> Value:
        return self.g.part(x, at * self.hidden, (at + 1) * self.hidden, 1)

    def _activate(self, role: str, x: Value) -> Value:
        name = getattr(self.options, f"{role}_activation")
        return x if name == "identity" else getattr(self.g, _ACTIVATIONS[name])(x)

    def _clip(self, x: Value, bounds: tuple[float, float] | None) -> Value:
        return x if bounds is None else self.g.Clip(x, *[np.array(b, self.dtype) for b in bounds])
