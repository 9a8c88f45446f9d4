"""Batches of about equal work. With no padding, that is a sum of lengths, and needs no sorting."""

import heapq
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import HostArray, to_host
from nopad.tensors.checks import as_int, as_integers, check_shape, first_outside


class TokenBudgetSampler:
    """A `batch_sampler` for `DataLoader` that fills each batch up to a number of tokens.

    Every rank gets the same number of batches, so none waits for ever on the others. To even the
    count, the largest batches are split; no sample is dropped, and one is repeated only if there
    are too few samples to split.

    Args:
        lengths: The number of tokens in each sample of the data set.
        max_tokens: The most that the lengths in one rank's batch may add up to.
        shuffle: Whether to draw a new order for each epoch. Call `set_epoch` before each.
        seed: The seed of that order, which must be the same on all ranks.
        num_replicas: The number of ranks. The default is that of `torch.distributed`, or else 1.
        rank: This process's rank. The default is that of `torch.distributed`, or else 0.

    Example:
        >>> list(TokenBudgetSampler([3, 2, 4, 1, 5], max_tokens=5, shuffle=False))
        [[0, 1], [2, 3], [4]]
    """

    __module__ = "nopad.data"  # pickles name the public path, which never moves

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        op = "TokenBudgetSampler"
        self._lengths = to_host(as_integers(op, "lengths", lengths)).copy()
        check_shape(op, "lengths", self._lengths, "samples")
        self._max_tokens = as_int(op, "max_tokens", max_tokens, least=1)
        if (bad := first_outside(self._lengths, 0, self._max_tokens + 1)) is not None:
            raise ValueError(
                f"{op}: sample {bad} has length {self._lengths[bad]}, but lengths must be in "
                f"[0, {max_tokens}]. Raise max_tokens, or cut or drop the sample."
            )
        self._shuffle, self._seed = shuffle, as_int(op, "seed", seed, least=0)
        self._num_replicas, self._rank = _place_in_group(op, num_replicas, rank)
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. The number of batches may differ a little from epoch to epoch."""
        epoch = as_int("TokenBudgetSampler.set_epoch", "epoch", epoch, least=0)
        order = np.arange(len(self._lengths))
        if self._shuffle:
            np.random.default_rng([self._seed, epoch]).shuffle(order)
        offsets = plans.from_lengths(self._lengths[order])
        spans = _even_out(_fill(offsets, self._max_tokens), offsets, self._num_replicas)
        self._order, self._spans = order, spans[self._rank :: self._num_replicas]

    def __len__(self) -> int:
        return len(self._spans)

    def __iter__(self) -> Iterator[list[int]]:
        order = self._order
        return (order[first:last].tolist() for first, last in self._spans)


def _place_in_group(op: str, num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        num_replicas = group.get_world_size() if num_replicas is None else num_replicas
        rank = group.get_rank() if rank is None and num_replicas != 1 else rank
    num_replicas = as_int(op, "num_replicas", 1 if num_replicas is None else num_replicas, least=1)
    if rank is None and num_replicas > 1:
        raise ValueError(
            f"{op}: num_replicas is {num_replicas}, but the rank is unknown. "
            "Pass rank, or initialise torch.distributed first."
        )
    rank = as_int(op, "rank", rank or 0, least=0)
    if rank >= num_replicas:
        raise ValueError(f"{op}: rank must be below num_replicas, {num_replicas}, but is {rank}.")
    return num_replicas, rank


def _fill(offsets: HostArray, max_tokens: int) -> list[tuple[int, int]]:
    """Cut the samples into runs, each as long as the budget allows."""
    cuts, total = [0], int(offsets[-1])
    while cuts[-1] < len(offsets) - 1:
        cuts.append(plans.sequence_of(offsets, min(int(offsets[cuts[-1]]) + max_tokens, total)))
    return list(pairwise(cuts))


def _even_out(
    spans: list[tuple[int, int]], offsets: HostArray, ranks: int
) -> list[tuple[int, int]]:
    """Bring the number of batches up to a multiple of `ranks`."""
    wanted = len(spans) + -len(spans) % ranks

    def entry(first: int, last: int) -> tuple[bool, int, int, int]:
        # The heap's top is the batch with the most tokens, among those that can be split.
        return last - first == 1, int(offsets[first] - offsets[last]), first, last

    heap = [entry(*span) for span in spans]
    heapq.heapify(heap)
    while len(heap) < min(wanted, len(offsets) - 1):
        *_, first, last = heapq.heappop(heap)
        middle = (first + last) // 2
        heapq.heappush(heap, entry(first, middle))
        heapq.heappush(heap, entry(middle, last))
    spans = sorted((first, last) for *_, first, last in heap)
    return [spans[i % len(spans)] for i in range(wanted)]
