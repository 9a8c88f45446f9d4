"""Batches of about equal work. With no padding, that is a sum of lengths, and needs no sorting."""

import functools
import heapq
import sys
import traceback
from collections.abc import Iterator
from itertools import islice, pairwise
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import HostArray, to_host
from nopad.tensors.checks import as_int, as_integers, check_shape, first_outside

Span = tuple[int, int]

# The order that needs most batches sets their number, so that about 8 in 9 others fit.
_TRIAL_ORDERS = 8


class TokenBudgetSampler:
    """A `batch_sampler` for `DataLoader` that fills each batch up to a number of tokens.

    Every rank gets the same number of batches in every epoch, so none waits for ever on the others.
    To even the count, the largest batches are split; no sample is dropped, and one is repeated only
    if there are too few samples to split.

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
    _epoch, _awaits_group = 0, False  # for pickles that lack them
    _rank: int | None  # None for the batches of all ranks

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
        self._awaits_group = num_replicas is None and rank is None and _group() is None
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. Lightning, accelerate and transformers' `Trainer` do so themselves."""
        self._epoch = as_int("TokenBudgetSampler.set_epoch", "epoch", epoch, least=0)
        count = self._count
        for order, offsets, spans in self._draws(self._epoch):  # most epochs take the first
            if len(spans) == count or (len(spans) < count and self._epoch > 0):
                spans = _even_out(spans, offsets, count + -count % self._num_replicas)
                mine = spans if self._rank is None else spans[self._rank :: self._num_replicas]
                self._order, self._spans = order, mine
                return

    def __len__(self) -> int:
        self._join_a_new_group()
        return len(self._spans)

    def __iter__(self) -> Iterator[list[int]]:
        self._join_a_new_group()
        order = self._order
        for first, last in self._spans:
            yield order[first:last].tolist()

    @property
    def sampler(self) -> SimpleNamespace:
        """Where trainers look for `set_epoch`, as in torch's `BatchSampler`."""
        self._leave_the_dealing_to_accelerate()
        return SimpleNamespace(set_epoch=self.set_epoch)

    @property
    def drop_last(self) -> bool:
        """False: no sample is dropped."""
        self._leave_the_dealing_to_accelerate()
        return False

    @functools.cached_property
    def _count(self) -> int:
        """The batches in each epoch, over all ranks. Trainers ask once, and stop there."""
        draws = islice(self._draws(0), _TRIAL_ORDERS if self._shuffle else 1)
        return max(len(spans) for *_, spans in draws)

    def _draws(self, epoch: int) -> Iterator[tuple[HostArray, HostArray, list[Span]]]:
        """Orders without end, each with its running sum of lengths and its batches."""
        count, random = len(self._lengths), np.random.default_rng([self._seed, epoch])
        while True:
            order = random.permutation(count) if self._shuffle else np.arange(count)
            offsets = plans.from_lengths(self._lengths[order])
            yield order, offsets, _fill(offsets, self._max_tokens)

    def _join_a_new_group(self) -> None:
        """Lightning starts its processes only after it has been given the loader."""
        if self._awaits_group and (group := _group()) is not None:
            self._place(group.get_world_size(), group.get_rank())

    def _leave_the_dealing_to_accelerate(self) -> None:
        """It deals the batches out to the ranks, so it must get them all.

        Its only sign of that is to read an attribute as it prepares a loader.
        """
        for frame, _ in islice(traceback.walk_stack(sys._getframe(2)), 2):
            is_accelerate = frame.f_globals.get("__name__") == "accelerate.data_loader"
            if is_accelerate and (processes := frame.f_locals.get("num_processes")):
                self._place(processes, None)

    def _place(self, num_replicas: int, rank: int | None) -> None:
        self._num_replicas, self._rank, self._awaits_group = num_replicas, rank, False
        self.set_epoch(self._epoch)


def _group() -> ModuleType | None:
    group = sys.modules.get("torch.distributed")
    return group if group is not None and group.is_available() and group.is_initialized() else None


def _place_in_group(op: str, num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    if (group := _group()) is not None:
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


def _fill(offsets: HostArray, max_tokens: int) -> list[Span]:
    """Cut the samples into runs, each as long as the budget allows."""
    cuts, total = [0], int(offsets[-1])
    while cuts[-1] < len(offsets) - 1:
        cuts.append(plans.sequence_of(offsets, min(int(offsets[cuts[-1]]) + max_tokens, total)))
    return list(pairwise(cuts))


def _even_out(spans: list[Span], offsets: HostArray, wanted: int) -> list[Span]:
    """Bring the number of batches up to `wanted`."""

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
