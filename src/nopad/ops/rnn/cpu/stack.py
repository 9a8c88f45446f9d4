"""All the layers of a network, packed once for inference in one dtype and one operand format."""

import functools
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.formats import FLOAT, INT8, Format
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, entry
from nopad.ops.rnn.cpu import rounding
from nopad.ops.rnn.cpu.forward import Batch, Engine, run_forward
from nopad.ops.rnn.cpu.layer import engine_of
from nopad.ops.rnn.cpu.layout import LSTM_PROJECTED, Layout
from nopad.ops.rnn.cpu.runs import State
from nopad.ops.rnn.cpu.weights import Packed, by_direction, pack_for_forward, shaped
from nopad.ops.rnn.shapes import Network, layers_of, state_shapes
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

_MATRICES = ("weight_ih", "weight_hh", "weight_hr")


class Stack:
    def __init__(
        self, network: Network, weights: list[HostArray], dtype: Any, form: Format
    ) -> None:
        self._layers = []
        for number, (layer, places) in enumerate(layers_of(network)):
            engine = engine_of(layer, dtype, form)
            own = [weight.astype(dtype, copy=False) for weight in weights[places]]
            if form is INT8:
                packed = _guarded(engine.layout, layer, own, is_first=number == 0)
            else:
                packed = _packed(engine.layout, layer, _encoded(layer, own, form), form)
            self._layers.append((engine, packed, number * network.directions))
        (self._states, _, self._h_width), (_, _, self._c_width) = state_shapes(network, 0)
        self._y_width, self._cells_width = (
            network.directions * n for n in (self._h_width, self._c_width)
        )
        self._dtype, self._absent = dtype, np.empty((0, 0, 0), dtype)
        self._no_cells = np.empty((0, 0), dtype)
        self._code: Any = None

    def run(
        self, x: HostArray, shape: Shape | None, h: Any, c: Any, with_cells: bool
    ) -> tuple[HostArray, ...]:
        """Return y, the cell states, and the final h and c.

        A shape of None makes each row a sequence, and a state of None is zeros.
        """
        rows, dtype, absent, new = len(x), self._dtype, self._absent, memory.empty
        shape = shape or _one_step_each(rows)
        states = self._states, shape.sequences
        initial = absent if h is None else h, absent if c is None else c
        final = new((*states, self._h_width), dtype), new((*states, self._c_width), dtype)
        cells = new((rows, self._cells_width), dtype) if with_cells else self._no_cells
        for engine, packed, first_state in self._layers:
            y = new((rows, self._y_width), dtype)
            batch = x, shape.offsets, first_state, initial, final, y, cells, absent
            # A stream calls this at every step, so the types are looked at only once.
            if self._code is None:
                self._code = _serve.pin(engine, packed, _named(batch))
            self._code(engine, packed, batch)
            x = y
            del batch  # frees this layer's input before the next output is made
        return x, cells, *final


class Widened(NamedTuple):
    """A float32 stack that serves float64 input."""

    stack: Stack

    def run(
        self, x: HostArray, shape: Shape | None, h: Any, c: Any, with_cells: bool
    ) -> tuple[HostArray, ...]:
        h, c = [None if given is None else given.astype(np.float32) for given in (h, c)]
        results = self.stack.run(x.astype(np.float32), shape, h, c, with_cells)
        return tuple([result.astype(np.float64) for result in results])


def _named(parts: tuple[Any, ...]) -> Batch:
    batch = Batch._make(parts)
    return batch._replace(initial=State(*batch.initial), final=State(*batch.final))


@functools.lru_cache(maxsize=64)
def _one_step_each(streams: int) -> Shape:
    return Shape("FrozenRNN.step", "offsets", np.arange(streams + 1), streams)


def _roles(layer: Network) -> list[str]:
    return list(layer.roles()) * layer.directions


def _encoded(layer: Network, weights: list[HostArray], form: Format) -> list[HostArray]:
    return [
        form.encode_weights(weight).view(weight.dtype) if role in _MATRICES else weight
        for role, weight in zip(_roles(layer), weights, strict=True)
    ]


def _guarded(layout: Layout, layer: Network, weights: list[HostArray], is_first: bool) -> Packed:
    encoded, guards = list(weights), {role: list[Any]() for role in _MATRICES}
    for number, role in enumerate(_roles(layer)):
        if role in _MATRICES:
            tolerance = rounding.STATE_TOLERANCE
            if is_first and role == "weight_ih":
                tolerance = rounding.tolerance_for_input(layer.inputs, layer.hidden)
            words, *guard = rounding.rounded(weights[number], tolerance)
            encoded[number] = words.view(np.float32)
            guards[role].append(guard)
    small, floats = _packed(layout, layer, encoded, INT8), _packed(layout, layer, weights, FLOAT)
    roles = "weight_ih", "weight_hh", "weight_hr" if layout.cell == LSTM_PROJECTED else "weight_hh"
    matrices = []
    for role, *panels in zip(roles, small.matrices, floats.matrices, strict=True):
        # A product that the layer lacks has no panels, so any guard will do for it.
        sizes, noise = map(np.stack, zip(*(guards[role] or guards["weight_hh"]), strict=True))
        matrices.append(rounding.Guarded(panels[0], panels[1], sizes, noise))
    return Packed(tuple(matrices), floats.vectors)


def _packed(layout: Layout, layer: Network, encoded: list[HostArray], form: Format) -> Packed:
    """Packing only moves words, so it takes those of any format for floats."""
    dtype, directions = encoded[0].dtype, by_direction(layer, encoded)
    (w_ih, w_hh, w_hr, *_), is_gru = directions[0], layout.recurrent_gates < layout.gates
    second = layout.block * w_hh.shape[1] if is_gru else layout.out_block * w_hr.shape[1]
    first = layout.gates * layout.block * w_ih.shape[1]
    sizes = first, layout.recurrent_gates * layout.block * w_hh.shape[1], second
    matrices = tuple(memory.aligned((layer.directions, size), dtype) for size in sizes)
    vectors = memory.aligned((layer.directions, layout.saved + 3 * layout.block), dtype)
    vectors.fill(0)
    _pack(layout, directions, Packed(matrices, vectors))
    return Packed(tuple(matrix.view(form.word or dtype) for matrix in matrices), vectors)


@entry
def _pack(call: Call, layout: Layout, weights: Any, out: Packed) -> None:
    pack_for_forward(call, layout, shaped(layout, weights, True), out)


@entry
def _serve(call: Call, engine: Engine, weights: Packed, batch: Batch) -> None:
    run_forward(call, engine, weights, batch)
