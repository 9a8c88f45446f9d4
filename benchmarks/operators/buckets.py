"""A batch sorted into buckets of similar lengths, which is how a padded peer does best."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.operators.inputs import sequences

_COUNTS = 2, 4, 8


@dataclass
class Buckets:
    lengths: np.ndarray
    members: list[np.ndarray]  # of each bucket, as positions in the batch

    def __iter__(self):
        """The lengths in each bucket."""
        return (self.lengths[members] for members in self.members)

    @property
    def padded_rows(self):
        return sum(len(lengths) * lengths.max() for lengths in self)

    def label(self, peer):
        return f"{peer}, {len(self.members)} buckets" if len(self.members) > 1 else peer

    def pad(self, x):
        """For each bucket, its rows as `(steps, sequences, ...)`."""
        each = sequences(x, self.lengths)
        return [pad_sequence([each[at] for at in members]) for members in self.members]

    def masks(self):
        """For each bucket, which of its `(steps, sequences)` are real."""
        return self.pad(torch.ones(self.lengths.sum(), dtype=torch.bool))

    def unpad(self, padded):
        """The inverse of `pad`."""
        each = {
            at: torch.as_tensor(bucket)[: self.lengths[at], column]
            for members, bucket in zip(self.members, padded, strict=True)
            for column, at in enumerate(members)
        }
        return torch.cat([each[at] for at in sorted(each)])


def bucketings(lengths):
    """The whole batch, and then more and more buckets, where they save a twentieth of the rows."""
    members = [np.argsort(lengths, kind="stable")]
    ways = [Buckets(lengths, members)]
    while len(members) < min(_COUNTS[-1], len(lengths)):
        _, at, cut = max(
            (cut * (lengths[bucket[-1]] - lengths[bucket[cut - 1]]), at, cut)  # the padding saved
            for at, bucket in enumerate(members)
            for cut in range(1, len(bucket))
        )
        members = [*members[:at], *np.split(members[at], [cut]), *members[at + 1 :]]
        way = Buckets(lengths, members)
        if len(members) in _COUNTS and way.padded_rows < 0.95 * ways[-1].padded_rows:
            ways.append(way)
    return ways
