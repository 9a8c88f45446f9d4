"""Time steps of a ragged batch, for recurrent cells written without padding.

With the sequences sorted longest first, those that are still running at any step come first. A
state then only ever loses its last rows.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from nopad.ops.sequence.items import Batch, as_batch, as_level, gather, join, split_rows
from nopad.tensors import offsets as plans
from nopad.tensors.arrays import Array, HostArray, to_host
from nopad.tensors.checks import as_int
from nopad.tensors.ragged import Ragged, check_lod, check_ragged
from nopad.tensors.uncompiled import uncompiled


class RankTable:
    """The sequences of one level, longest first and with ties in their old order.

    Attributes:
        level: The level, counted from the outermost.
        order: `order[k]` is the index of the sequence that has rank k.
        lengths: Their numbers of direct children, in that order.
        batch_sizes: `batch_sizes[t]` sequences have a step t.
    """

    def __init__(self, lod: Sequence[HostArray]) -> None:
        self._lod = tuple(lod)  # the ranked level, and those above it
        self.level = len(lod) - 1
        lengths = plans.to_lengths(lod[-1])
        self.order = np.argsort(-lengths, kind="stable")
        self.lengths = lengths[self.order]
        self.batch_sizes = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]
        for array in (self.order, self.lengths, self.batch_sizes):
            array.setflags(write=False)

    @uncompiled
    def reorder(self, x: Array | Ragged) -> Array | Ragged:
        """Put rows or outermost sequences, one per ranked sequence, in the table's order."""
        return self._permute("RankTable.reorder", x, self.order)

    @uncompiled
    def restore(self, x: Array | Ragged) -> Array | Ragged:
        """Undo `reorder`."""
        return self._permute("RankTable.restore", x, _inverse(self.order))

    @uncompiled
    def shrink(self, state: Array | Ragged, step: int) -> Array | Ragged:
        """Of a state in the table's order, view the part whose sequences have a step `step`."""
        op = "RankTable.shrink"
        batch, step = as_batch(op, "state", state), as_int(op, "step", step, least=0)
        live = int(self.batch_sizes[step]) if step < len(self.batch_sizes) else 0
        if not live <= batch.items <= len(self):
            raise ValueError(
                f"{op}: state has {batch.items} items, but {live} of {len(self)} sequences are "
                f"live at step {step}. Start from one item per sequence, and go forwards."
            )
        return batch.result()[:live]

    def __len__(self) -> int:
        return len(self.order)

    def __repr__(self) -> str:
        return f"RankTable(level={self.level}, order={self.order}, lengths={self.lengths})"

    def _permute(self, op: str, x: Array | Ragged, order: HostArray) -> Array | Ragged:
        batch = as_batch(op, "x", x)
        if batch.items != len(self):
            raise ValueError(
                f"{op}: x has {batch.items} items, but the table ranks {len(self)} sequences. "
                "x needs one item for each."
            )
        return gather(op, batch, order, permutes=True).result()

    def _step_sizes(self) -> list[int]:
        # Without any rows there is still one step, to carry a dtype and a row shape.
        return self.batch_sizes.tolist() or [0]

    def _by_time(self) -> HostArray:
        """The index of each child, listed step by step."""
        steps, ranks = plans.padded_positions(plans.from_lengths(self.batch_sizes))
        return self._lod[-1][self.order][ranks] + steps


@uncompiled
def rank_table(x: Ragged, *, level: int = 0) -> RankTable:
    """Rank the sequences of a level by length, for `to_steps` and `from_steps`.

    Example:
        >>> table = rank_table(Ragged.from_list([[1], [2, 3, 4], [5, 6]]))
        >>> table.order, table.batch_sizes
        (array([1, 2, 0]), array([3, 2, 1]))
    """
    op = "rank_table"
    check_ragged(op, "x", x)
    level = as_level(op, level, "x", len(x.lod))
    lod = [to_host(offsets).copy() for offsets in x.lod]
    check_lod(op, lod, x.values.shape[0])
    return RankTable(lod[: level + 1])


@uncompiled
def to_steps(x: Ragged, table: RankTable) -> list[Array | Ragged]:
    """Split into time steps: step t holds child t of each sequence that has one, in rank order.

    A step is an array if the table ranks the innermost level, else a `Ragged` with the levels
    below. If no sequence has a child, there is one empty step.

    Example:
        >>> x = Ragged.from_list([[1], [2, 3, 4], [5, 6]])
        >>> to_steps(x, rank_table(x))
        [array([2, 5, 1]), array([3, 6]), array([4])]
    """
    op = "to_steps"
    check_ragged(op, "x", x)
    check_table(op, table)
    if table.level >= len(x.lod) or not np.array_equal(to_host(x.lod[table.level]), table._lod[-1]):
        raise ValueError(
            f"{op}: table ranks other sequences than those of level {table.level} of x. "
            "Build it with rank_table(x)."
        )
    children = Batch(x.values, x.lod[table.level + 1 :])
    values, lod = gather(op, children, table._by_time(), permutes=True)
    if not lod:
        return split_rows(values, table._step_sizes())
    bounds = pairwise(plans.from_lengths(np.array(table._step_sizes())))
    steps = [plans.narrow(lod, first, last) for first, last in bounds]
    parts = split_rows(values, [rows.stop - rows.start for _, rows in steps])
    return [Batch(part, tuple(step[0])).result() for part, step in zip(parts, steps, strict=True)]


@uncompiled
def from_steps(steps: Iterable[Array | Ragged], table: RankTable) -> Ragged:
    """Undo `to_steps`, restoring the order and the levels that the table was built from.

    The steps may hold anything, as long as each has as many items as `to_steps` gave it.

    Example:
        >>> x = Ragged.from_list([[1], [2, 3]])
        >>> table = rank_table(x)
        >>> from_steps([10 * step for step in to_steps(x, table)], table).to_list()
        [array([10]), array([20, 30])]
    """
    op = "from_steps"
    check_table(op, table)
    batches = {f"step {t}": as_batch(op, f"step {t}", step) for t, step in enumerate(steps)}
    sizes = table._step_sizes()
    if len(batches) != len(sizes):
        raise ValueError(
            f"{op}: got {len(batches)} steps, but to_steps gives {len(sizes)} for this table."
        )
    for (name, batch), size in zip(batches.items(), sizes, strict=True):
        if batch.items != size:
            raise ValueError(
                f"{op}: {name} has {batch.items} items, but {size} sequences are live there. "
                "Cut a state down with table.shrink."
            )
    children = gather(op, join(op, batches), _inverse(table._by_time()), permutes=True)
    return children.result(outer=[offsets.copy() for offsets in table._lod])


def check_table(op: str, table: Any) -> None:
    if not isinstance(table, RankTable):
        raise TypeError(f"{op}: table must come from rank_table, but is {type(table).__name__}.")


def _inverse(permutation: HostArray) -> HostArray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse
