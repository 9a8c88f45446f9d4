"""Transposing a block of a matrix, a square of vectors at a time."""

from nopad.cpu.jit import routine
from nopad.cpu.packing import transpose_square
from nopad.cpu.runtime.scheduler import Task
from nopad.cpu.simd import lanes
from nopad.ops.rows.cpu.long_loops import poll_at
from nopad.tensors.arrays import HostArray


@routine
def transpose(
    task: Task,
    source: HostArray,
    source_step: int,
    out: HostArray,
    out_step: int,
    rows: int,
    columns: int,
) -> None:
    """Set `out[c * out_step + r] = source[r * source_step + c]`, along the rows of `out`."""
    side = lanes(source)
    if rows < side or columns < side:
        for column in range(columns):
            for row in range(rows):
                out[column * out_step + row] = source[row * source_step + column]
            poll_at(task, column, rows)
        return
    # At the edges, a square overlaps the one before it.
    for first_column in range(0, columns, side):
        column = min(first_column, columns - side)
        for first_row in range(0, rows, side):
            row = min(first_row, rows - side)
            source_at, out_at = row * source_step + column, column * out_step + row
            transpose_square(source, source_at, source_step, out, out_at, out_step)
        poll_at(task, first_column // side, rows * side)
