"""Random networks, and one way to call them that returns what the reference does."""

from dataclasses import dataclass, field

import numpy as np

from nopad import FrozenRNN, Ragged
from nopad.ops.rnn.api import recur
from tests.ops.rnn import reference

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@dataclass(frozen=True)
class Case:
    mode: str
    options: dict = field(default_factory=dict)
    hidden: int = 7
    inputs: int = 5
    layers: int = 1
    directions: int = 1
    projection: int = 0
    bias: bool = True

    def __str__(self):
        sizes = {
            name: getattr(self, name)
            for name in ("hidden", "layers", "directions", "projection", "bias")
        }
        changed = {name: size for name, size in sizes.items() if size != getattr(Case, name)}
        return "-".join([self.mode, *(f"{k}={v}" for k, v in (changed | self.options).items())])

    def sample(self, rng, lengths):
        """(x, state, weights)"""
        rows, width = GATES[self.mode] * self.hidden, self.projection or self.hidden
        inputs = self.directions * rows if self.options.get("preprojected") else self.inputs
        weights = {}
        for layer in range(self.layers):
            shapes = {"weight_hh": (rows, width)}
            if layer or not self.options.get("preprojected"):
                shapes["weight_ih"] = (rows, self.directions * width if layer else inputs)
            if self.bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            if self.projection:
                shapes["weight_hr"] = (width, self.hidden)
            if self.options.get("peepholes"):
                shapes["weight_peephole"] = (3, self.hidden)
            for suffix in ["", "_reverse"][: self.directions]:
                for role, shape in shapes.items():
                    weights[f"{role}_l{layer}{suffix}"] = (
                        rng.uniform(-1, 1, shape) / shape[-1] ** 0.5
                    )
        x = Ragged.from_lengths(rng.uniform(-1, 1, (sum(lengths), inputs)), lengths)
        count = self.layers * self.directions
        h, c = (rng.uniform(-1, 1, (count, len(lengths), size)) for size in (width, self.hidden))
        return x, (h, c) if self.mode == "lstm" else h, weights

    def call(self, x, state, weights):
        with_cells = self.mode == "lstm"
        y, cells, state = recur(
            "rnn", self.mode, x, state, weights, with_cells=with_cells, **self.options
        )
        return (y, cells, state) if with_cells else (y, state)

    def call_frozen(self, x, state, weights):
        rnn = FrozenRNN(self.mode, weights, **self.options)
        return rnn.with_cells(x, state) if self.mode == "lstm" else rnn(x, state)

    def reference(self, x, state, weights):
        return reference.recur(self.mode, x, state, weights, **self.options)


def _each(mode, name, values, **sizes):
    return [Case(mode, {name: value}, **sizes) for value in values]


_ACTIVATIONS = list(reference.ACTIVATIONS)
SINGLE_OPTIONS = [
    *(
        case
        for mode in GATES
        for case in [
            Case(mode),
            Case(mode, bias=False),
            Case(mode, layers=3, directions=2),
            Case(mode, {"reverse": True}, layers=2),
            Case(mode, {"preprojected": True}, layers=2, directions=2),
        ]
    ),
    *_each("lstm", "peepholes", [True]),
    *_each("lstm", "cell_clip", [0.3, (-0.1, 0.4)]),
    Case("lstm", {"cell_clip": 0.3, "clip_nan": True}),
    Case("lstm", projection=3),
    Case("lstm", projection=40, layers=2),
    *_each("lstm", "proj_clip", [0.05, (0.0, 0.1)], projection=3),
    *_each("lstm", "proj_activation", _ACTIVATIONS[:3], projection=3),
    *_each("lstm", "cell_activation", _ACTIVATIONS),
    *(c for mode in ("lstm", "gru") for c in _each(mode, "gate_activation", _ACTIVATIONS[1:])),
    *(
        c
        for mode in ("lstm", "gru", "rnn_tanh")
        for c in _each(mode, "candidate_activation", _ACTIVATIONS)
    ),
    *_each("gru", "reset_after", [False]),
    *_each("gru", "update_keeps_state", [False]),
]


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    mode, directions = pick("lstm", "lstm", "gru", "gru", "rnn_tanh", "rnn_relu"), pick(1, 2)
    projection = pick(0, 0, 2, 19) if mode == "lstm" else 0
    options = {
        "reverse": directions == 1 and pick(False, True),
        "preprojected": pick(False, False, True),
        "candidate_activation": pick(*_ACTIVATIONS),
    }
    if mode in ("lstm", "gru"):
        options["gate_activation"] = pick("sigmoid", "sigmoid", "tanh")
    if mode == "gru":
        options |= {"reset_after": pick(False, True), "update_keeps_state": pick(False, True)}
    if mode == "lstm":
        options |= {"peepholes": pick(False, True), "cell_activation": pick(*_ACTIVATIONS)}
        options["cell_clip"] = pick(None, 0.5, (-0.2, 0.3))
        options["clip_nan"] = bool(options["cell_clip"]) and pick(False, True)
    if projection:
        options |= {"proj_activation": pick(*_ACTIVATIONS), "proj_clip": pick(None, 0.1)}
    sizes = pick(1, 6, 17, 33), pick(1, 9, 20), pick(1, 2), directions, projection
    return Case(mode, options, *sizes, bias=pick(True, True, False))
