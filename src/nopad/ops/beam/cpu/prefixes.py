"""A stream's prefixes as release bd263b0 pickled them. Those pickles name `Beam` in this module."""

from typing import NamedTuple

from nopad.tensors.arrays import HostArray


class Beam(NamedTuple):
    """Only the side `frames % 2` of `scores` and `links` is current."""

    scores: HostArray  # (2, 3, width): in all, in a blank, and in the last label
    links: HostArray  # (2, 9, width): three marks, the last label, its hash and its parent's, ...
    marks: HostArray
    counts: HostArray  # of prefixes, marks and frames
    buckets: HostArray  # this and the rest are scratch
    stays: HostArray
    ranked: HostArray
    origins: HostArray


class Stream:
    _beam: Beam
