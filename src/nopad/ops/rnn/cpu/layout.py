"""The sizes and options of one layer as kernels read them, and where each quantity is kept.

Every row of x has a *record* per direction. Its blocks are padded to whole panels:

    gates                | aux      | projected | saved
    i f g o, r z n, or h | see below | LSTM only | forward: the previous h, then the previous c
                                                  backward: the three peephole gradients

Some cells need a second product within a step. `aux` is then the LSTM's output before projection,
the GRU's `W_hn h + b_hn` if the reset comes after, or its `r * h` if the reset comes before.
Training keeps all records, as the *tape*, and backward fills a gradient record for each.
"""

import functools
import math
from typing import NamedTuple

from nopad.cpu.gemm import padded, row_stride
from nopad.ops.rnn.options import ACTIVATIONS
from nopad.ops.rnn.shapes import Network

# The cells, as far as their data flow differs.
PLAIN, LSTM, LSTM_PROJECTED, GRU_RESET_AFTER, GRU_RESET_BEFORE = range(5)
IDENTITY, SIGMOID, TANH, RELU = map(ACTIVATIONS.index, ("identity", "sigmoid", "tanh", "relu"))

Span = tuple[int, int]
"""Some of a block's units, from the first to one past the last, in whole panels."""


class Layout(NamedTuple):
    cell: int
    directions: int
    reverse: bool
    inputs: int  # 0 if x is already multiplied by the input weights
    hidden: int
    outputs: int  # the width of h
    gates: int
    recurrent_gates: int  # those in a step's first product: a GRU's n waits for the second
    stages: int  # 2 if the second product needs the first's result for every unit
    block: int  # `hidden`, padded
    out_block: int  # `outputs`, padded
    state_width: int  # h and then c, padded
    aux: int  # from here to `saved`: positions in a record
    projected: int
    saved: int
    gate_activation: int
    candidate_activation: int
    cell_activation: int
    proj_activation: int
    peepholes: bool
    update_keeps_state: bool
    clip_nan: bool
    cell_clip: tuple[float, float]
    proj_clip: tuple[float, float]


@functools.lru_cache(maxsize=256)
def layout_of(layer: Network, dtype: str) -> Layout:
    options, hidden, outputs = layer.options, layer.hidden, layer.outputs
    gates = options.cell.gates
    block, out_block = padded(hidden, dtype), padded(outputs, dtype)
    cell = {
        "lstm": LSTM_PROJECTED if layer.projection else LSTM,
        "gru": GRU_RESET_AFTER if options.reset_after else GRU_RESET_BEFORE,
    }.get(options.mode, PLAIN)
    projected = (gates + (cell >= LSTM_PROJECTED)) * block
    return Layout(
        cell=cell,
        directions=layer.directions,
        reverse=options.reverse,
        inputs=0 if options.preprojected else layer.inputs,
        hidden=hidden,
        outputs=outputs,
        gates=gates,
        recurrent_gates=2 if options.mode == "gru" else gates,
        stages=2 if cell in (LSTM_PROJECTED, GRU_RESET_BEFORE) else 1,
        block=block,
        out_block=out_block,
        state_width=out_block + block * (options.mode == "lstm"),
        aux=gates * block,
        projected=projected,
        saved=projected + out_block * (cell == LSTM_PROJECTED),
        gate_activation=ACTIVATIONS.index(options.gate_activation),
        candidate_activation=ACTIVATIONS.index(options.candidate_activation),
        cell_activation=ACTIVATIONS.index(options.cell_activation),
        proj_activation=ACTIVATIONS.index(options.proj_activation),
        peepholes=options.peepholes,
        update_keeps_state=options.update_keeps_state,
        clip_nan=options.clip_nan,
        cell_clip=options.cell_clip or (-math.inf, math.inf),
        proj_clip=options.proj_clip or (-math.inf, math.inf),
    )


def tape_width(layout: Layout, itemsize: int) -> int:
    return row_stride(layout.saved + layout.state_width, itemsize)
