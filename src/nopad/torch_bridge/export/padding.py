"""Between rows and `(steps, sequences, ...)`, which is what ONNX's operators work on."""

from typing import Any

from nopad.torch_bridge.export.graph import Graph, Value


def lengths_of(g: Graph, offsets: Value, rows: Value) -> Value:
    """The length of each sequence. The file fails on offsets that an eager call would refuse."""
    lengths = g.Sub(g.part(offsets, 1), g.part(offsets, 0, -1))
    ends_fit = g.Equal(g.Gather(offsets, [0, -1]), g.vector(0, rows))
    faults = g.Concat(g.Less(lengths, 0), g.Not(ends_fit), axis=0)
    return g.Add(lengths, g.zero_unless(faults, "offsets must rise from 0 to the number of rows"))


class Padding:
    """It has at least one step and one sequence, since runtimes mishandle an axis of size 0."""

    def __init__(self, g: Graph, offsets: Value, rows: Value) -> None:
        lengths = lengths_of(g, offsets, rows)
        self._g, self._count = g, g.size(lengths)
        self.sequences = g.Max(self._count, 1)
        self._kept = g.vector(self.sequences)
        self.lengths = g.Slice(g.Concat(lengths, [0], axis=0), [0], self._kept)
        self.steps = g.Max(g.reduce("ReduceMax", self.lengths, 0), 1)
        step = g.Unsqueeze(g.Range(0, self.steps, 1), [1])
        self.live = g.Less(step, self.lengths)  # (steps, sequences)
        self._starts = g.Slice(offsets, [0], self._kept)
        self._rows = g.Where(self.live, g.Add(self._starts, step), rows)
        sequence_and_step = g.NonZero(g.cast(g.Transpose(self.live, perm=[1, 0]), "int32"))
        self.sequence_ids = g.Gather(sequence_and_step, 0)
        self.positions = g.Gather(sequence_and_step, 1)

    def pad(self, x: Value, filler: Any = None) -> Value:
        """`x` as `(steps, sequences, ...)`, with zeros or the scalar `filler` where no row is."""
        return self._g.Gather(self._one_more(x, 0, filler), self._rows)

    def pick(self, x: Value, positions: Value) -> Value:
        """One row of each sequence. That of an empty one is arbitrary."""
        return self._g.Gather(self._one_more(x, 0), self._g.Add(self._starts, positions))

    def unpad(self, padded: Value) -> Value:
        g = self._g
        places = g.Add(g.Mul(self.positions, self.sequences), self.sequence_ids)
        count = g.vector(g.Mul(self.steps, self.sequences))
        flat = g.Concat(count, g.part(g.Shape(padded), 2), axis=0)
        return g.Gather(g.Reshape(padded, flat), places)

    def pad_sequences(self, x: Value, axis: int) -> Value:
        """Give `x`, which has an item per sequence on `axis`, one for an empty batch too."""
        return self._g.Slice(self._one_more(x, axis), [0], self._kept, [axis])

    def unpad_sequences(self, x: Value, axis: int = 0) -> Value:
        return self._g.Slice(x, [0], self._g.vector(self._count), [axis])

    def _one_more(self, x: Value, axis: int, filler: Any = None) -> Value:
        g = self._g
        rank = g.rank(x)
        return g.Pad(x, [int(at == rank + axis) for at in range(2 * rank)], filler)
