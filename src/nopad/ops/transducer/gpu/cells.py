"""The kernels between rows of logits and their cells' places on the `tape`.

Cell i of `count` has its logits in row `rows[i]`, lies at `places[i]`, and is followed by the label
`nexts[i]`. The tape's planes are `cells` apart.
"""

import triton
import triton.language as tl

from nopad.ops.transducer import tape as planes

SHIFT, REST, BLANK, LABEL = map(
    tl.constexpr, (planes.SHIFT, planes.REST, planes.BLANK, planes.LABEL)
)


@triton.jit(do_not_specialize=["count", "cells", "classes", "blank"])
def record(
    tape: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    nexts: tl.tensor,
    count: tl.int64,
    cells: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
    CELLS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    exists, lanes = at < count, tl.arange(0, CLASSES)[None, :]
    row = logits + tl.load(rows + at, exists, 0) * classes
    tops = tl.full((CELLS, CLASSES), -float("inf"), logits.dtype.element_ty)
    for first in range(0, classes, CLASSES):
        inside = exists[:, None] & (first + lanes < classes)
        tops = tl.maximum(tops, tl.load(row[:, None] + first + lanes, inside, -float("inf")))
    top = tl.max(tops, 1)
    shift = tl.where(top == -float("inf"), 0.0, top)
    # The terms that are 1 are counted apart, or the small ones would be lost beside them.
    sums, ones = tl.zeros_like(tops), tl.zeros((CELLS, CLASSES), tl.int32)
    for first in range(0, classes, CLASSES):
        inside = exists[:, None] & (first + lanes < classes)
        gaps = tl.load(row[:, None] + first + lanes, inside, -float("inf")) - shift[:, None]
        sums += tl.where(gaps == 0, 0.0, tl.exp(gaps))
        ones += (gaps == 0).to(tl.int32)
    rest = tl.sum(sums, 1) + tl.maximum(tl.sum(ones, 1) - 1, 0).to(sums.dtype)
    cell, label = tape + tl.load(places + at, exists, 0), tl.load(nexts + at, exists, -1)
    tl.store(cell + SHIFT * cells, shift, exists)
    tl.store(cell + REST * cells, rest, exists)
    tl.store(cell + BLANK * cells, tl.load(row + blank, exists), exists)
    tl.store(cell + LABEL * cells, tl.load(row + label, label >= 0, -float("inf")), exists)


@triton.jit(do_not_specialize=["count", "cells", "classes", "blank"])
def fill_slopes(
    out: tl.tensor,
    weights: tl.tensor,
    tape: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    nexts: tl.tensor,
    count: tl.int64,
    cells: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
    CELLS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """The gradient at cell i's logits of `weights[i]` times its loss. `out` may be `logits`."""
    at = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)[:, None]
    exists, weight = at < count, tl.load(weights + at, at < count, 0.0)
    row, label = tl.load(rows + at, exists, 0) * classes, tl.load(nexts + at, exists, -1)
    cell = tape + tl.load(places + at, exists, 0)
    by_blank = weight * tl.load(cell + BLANK * cells, exists, 0.0)
    by_label = weight * tl.load(cell + LABEL * cells, exists, 0.0)
    shift = tl.load(cell + SHIFT * cells, exists, 0.0)
    factor = (by_blank + by_label) / (1 + tl.load(cell + REST * cells, exists, 0.0))
    for first in range(0, classes, CLASSES):
        own = first + tl.arange(0, CLASSES)[None, :]
        inside = exists & (own < classes)
        slopes = tl.exp(tl.load(logits + row + own, inside, 0.0) - shift) * factor
        slopes -= tl.where(own == blank, by_blank, tl.where(own == label, by_label, 0.0))
        tl.debug_barrier()  # where threads share an element, all read it before one writes it
        tl.store(out + row + own, slopes, inside)
