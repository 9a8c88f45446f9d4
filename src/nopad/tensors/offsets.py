"""Offsets: where each sequence starts, followed by where the last one ends.

Lengths `[2, 0, 1]` are offsets `[0, 2, 2, 3]`. The innermost level counts rows, and each other
level counts the sequences of the next. All functions here work on int64 host arrays.
"""

from collections.abc import Sequence

import numpy as np

from nopad.tensors.arrays import HostArray

_INT64 = np.dtype(np.int64)
_FEW = 200  # up to here, Python checks a list sooner than NumPy gets started


def from_lengths(lengths: HostArray) -> HostArray:
    offsets = np.zeros(len(lengths) + 1, _INT64)
    np.add.accumulate(lengths, 0, None, offsets[1:])  # keywords would cost as much as the sum
    return offsets


def to_lengths(offsets: HostArray) -> HostArray:
    return offsets[1:] - offsets[:-1]


def sequence_of(offsets: HostArray, row: int) -> int:
    """The index of the sequence that holds `row`."""
    return int(np.searchsorted(offsets, row, side="right")) - 1


def check_offsets(op: str, name: str, offsets: HostArray, total: int, unit: str = "rows") -> None:
    """Check that `offsets` rise from 0 to `total`, which kernels take for granted."""
    if offsets.ndim != 1 or not offsets.size or offsets.dtype != _INT64:
        raise ValueError(
            f"{op}: {name} must be an int64 vector with one entry more than there are sequences, "
            f"but is {offsets.dtype} with shape {offsets.shape}. An empty batch has offsets [0]."
        )
    if len(offsets) <= _FEW:
        listed = offsets.tolist()
        if listed[0] == 0 and listed[-1] == total and listed == sorted(listed):
            return
    if offsets[0] != 0:
        raise ValueError(
            f"{op}: {name} must start at 0, but sequence 0 starts at {offsets[0]}. "
            "If these are lengths, use Ragged.from_lengths."
        )
    falls = offsets[1:] < offsets[:-1]
    if np.count_nonzero(falls):
        bad = int(falls.argmax())
        raise ValueError(
            f"{op}: {name} must not fall, but sequence {bad} runs from {offsets[bad]} to "
            f"{offsets[bad + 1]}, so its length is {int(offsets[bad + 1]) - int(offsets[bad])}."
        )
    if offsets[-1] != total:
        last = len(offsets) - 2
        ending = f"sequence {last}, the last, ends at {offsets[-1]}" if last >= 0 else "hold none"
        raise ValueError(f"{op}: {name} must cover all {total} {unit}, but {ending}.")


def ranges(starts: HostArray | int, offsets: HostArray) -> HostArray:
    """Join runs of consecutive integers: run i begins at `starts[i]` and fills sequence i."""
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], to_lengths(offsets))


def select(lod: Sequence[HostArray], items: HostArray) -> tuple[list[HostArray], HostArray]:
    """Plan a gather of the outermost `items`: return their offsets, and the rows to take."""
    chosen = []
    for offsets in lod:
        starts = offsets[items]
        chosen.append(from_lengths(offsets[items + 1] - starts))
        items = ranges(starts, chosen[-1])
    return chosen, items


def narrow(lod: Sequence[HostArray], first: int, last: int) -> tuple[list[HostArray], slice]:
    """Plan a slice of the outermost level: return its offsets, and the rows that it spans."""
    chosen = []
    for offsets in lod:
        chosen.append(offsets[first : last + 1] - offsets[first])
        first, last = int(offsets[first]), int(offsets[last])
    return chosen, slice(first, last)


def sequence_ids(offsets: HostArray) -> HostArray:
    """The sequence of each row."""
    return np.arange(len(offsets) - 1).repeat(to_lengths(offsets))


def positions(offsets: HostArray) -> HostArray:
    """The step of each row within its sequence."""
    return ranges(0, offsets)


def padded_positions(offsets: HostArray) -> tuple[HostArray, HostArray]:
    return sequence_ids(offsets), positions(offsets)


def check_lod(op: str, lod: Sequence[HostArray], rows: int) -> None:
    """Check every level, from the innermost out."""
    total, unit = rows, "rows"
    for level in reversed(range(len(lod))):
        name = f"the offsets of level {level}" if len(lod) > 1 else "offsets"
        check_offsets(op, name, lod[level], total, unit)
        total, unit = len(lod[level]) - 1, f"sequences of level {level}"


def inverse(permutation: HostArray) -> HostArray:
    """The gather that undoes another: `data[rows][inverse(rows)]` is `data`."""
    undo = np.empty(len(permutation), np.int64)
    undo[permutation] = np.arange(len(permutation))
    return undo
