"""The order in which the GPU visits a ragged batch.

It is that of a `PackedSequence`: step 0 of every sequence, longest first, then step 1 of those
that have one, and so on. A sequence that is read backwards has its last row as step 0.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nopad.gpu.launch import cached_per_stream, device_copy
from nopad.tensors.arrays import HostArray, to_host
from nopad.tensors.offsets import check_offsets, from_lengths, padded_positions, to_lengths
from nopad.tensors.packed import inverse


class Plan(NamedTuple):
    batch_sizes: HostArray  # how many sequences have each step; the rest is on the device
    places: Tensor  # for each step, sequence and direction: row * directions + direction
    visits: Tensor  # its inverse
    order: Tensor  # the sequences, longest first
    ranks: Tensor  # its inverse


def plan_of(x: Tensor, offsets: Tensor, directions: int, reverse: bool) -> Plan:
    """Check the offsets, and plan their batch. Layers and backward passes share one plan."""
    host = to_host(offsets)
    check_offsets("rnn", "x.offsets", host, len(x))
    return _plan(host.tobytes(), directions, reverse, x.device)


@cached_per_stream(8)
def _plan(contents: bytes, directions: int, reverse: bool, device: torch.device) -> Plan:
    offsets = np.frombuffer(contents, np.int64)
    lengths = to_lengths(offsets)
    order = np.argsort(-lengths, kind="stable")
    batch_sizes = np.searchsorted(-lengths[order], -np.arange(lengths.max(initial=0)))
    steps, ranks = padded_positions(from_lengths(batch_sizes))
    places = np.empty((len(steps), directions), np.int64)
    for direction in range(directions):
        backwards = reverse or direction == 1
        rows = offsets[order + 1][ranks] - 1 - steps if backwards else offsets[order][ranks] + steps
        places[:, direction] = rows * directions + direction
    # One upload. `places` leads, so that its alignment, on which Triton specialises, never varies.
    parts = [places.ravel(), inverse(places.ravel()), order, inverse(order)]
    uploaded = device_copy(np.concatenate(parts), device).split([len(part) for part in parts])
    return Plan(batch_sizes, *uploaded)
