"""Time steps of a ragged batch, for recurrent cells written without padding.

With the sequences sorted longest first, those that are still running at any step come first. A
state then only ever loses its last rows.
"""

from collections.abc import Sequence
from typing import Any

from nopad.moved import public
from nopad.ops.sequence.items import as_batch, gather
from nopad.tensors import offsets as plans
from nopad.tensors.arrays import Array, HostArray
from nopad.tensors.checks import as_int
from nopad.tensors.ragged import Ragged
from nopad.tensors.shape import Shape
from nopad.torch_bridge.forms import uncompiled


@public("nopad")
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
        shape = Shape("rank_table", "x.offsets", lod[-1], int(lod[-1][-1]))
        self.order, self.batch_sizes = shape.order, shape.batch_sizes
        self.lengths = shape.lengths[self.order]
        self.lengths.setflags(write=False)

    @uncompiled
    def reorder(self, x: Array | Ragged) -> Array | Ragged:
        """Put rows or outermost sequences, one per ranked sequence, in the table's order."""
        return self._permute("RankTable.reorder", x, self.order)

    @uncompiled
    def restore(self, x: Array | Ragged) -> Array | Ragged:
        """Undo `reorder`."""
        return self._permute("RankTable.restore", x, plans.inverse(self.order))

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


def check_table(op: str, table: Any) -> None:
    if not isinstance(table, RankTable):
        raise TypeError(f"{op}: table must come from rank_table, but is {type(table).__name__}.")
