"""Training's products in the format of `Engine.words`: floats, or under autocast bfloat16 pairs.

Weights and activations are packed as floats either way, and then rounded where they lie.
"""

from typing import Any

from nopad.cpu.compiler.tracing import Buffer, traced
from nopad.cpu.formats import BFLOAT16, FLOAT, encoded, format_of
from nopad.cpu.gemm import PANEL_VECTORS, multiply, whole_panels
from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime.scheduler import Task, run, team_for
from nopad.cpu.simd import lanes, load, store
from nopad.ops.rnn.cpu.weights import Packed
from nopad.tensors.arrays import HostArray


@traced
def as_words(array: Any, like: Any) -> Any:
    return Buffer.at_address(array.address, like.dtype, array.shape)


@traced
def product(
    c: Any, start: Any, a: Any, b: Any, rows: Any, depth: Any, columns: Any, room: Any
) -> None:
    """`multiply` for rows of floats, which `room` may hold in the format of `b`."""
    words, length = encoded(a, rows, depth, room)
    multiply(c, start, words, 1, b, rows, length, columns)


@traced
def round_panels(panels: Any, depth: Any, like: Any) -> None:
    if format_of(like) is not FLOAT:
        _pair_rows(panels, depth, as_words(panels, like))


@traced
def _pair(even: Any, odd: Any) -> Any:
    return BFLOAT16.pair(even, odd)


@routine
def _pair_rows(panels: HostArray, depth: int, out: HostArray) -> None:
    """`out` may be the same memory, since no word is written ahead of what has been read."""
    size = lanes(panels)
    width, words = PANEL_VECTORS * size, (depth + 1) // 2
    for panel in range(len(panels) // max(depth * width, 1)):
        for k in range(words):
            at, odd_count = (panel * depth + 2 * k) * width, size * (2 * k + 1 < depth)
            for part in range(0, width, size):
                odd = load(panels, at + width + part, odd_count)
                store(out, (panel * words + k) * width + part, _pair(load(panels, at + part), odd))


@traced
def rounded(call: Any, packed: Any, weights: Any, transposed: bool, like: Any) -> Packed:
    """The packed weights in the format of `like`."""
    if format_of(like) is FLOAT:
        return packed
    team = team_for(call, sum(matrix.size for matrix in packed.matrices) // 4)
    matrices, tasks = weights[0].matrices, 3 * packed.vectors.shape[0]
    run(team, _round_matrix, tasks, packed.matrices, matrices, transposed, like)
    return Packed(tuple(as_words(matrix, like) for matrix in packed.matrices), packed.vectors)


@inline
def _round_matrix(task: Task, packed: Any, plain: Any, transposed: bool, like: HostArray) -> None:
    direction, number = divmod(task.number, 3)
    (gates, units, columns), panels = plain[number].shape, packed[number][direction]
    round_panels(panels, columns if transposed else gates * whole_panels(units, panels), like)
