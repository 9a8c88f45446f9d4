from itertools import chain, pairwise

import pytest
import torch
from hypothesis import given, settings, strategies as st

from nopad.data import TokenBudgetSampler


@settings(max_examples=200)
@given(st.lists(st.integers(0, 10), max_size=40), st.integers(10, 30), st.integers(1, 6))
def test_ranks_get_equally_many_batches_within_the_budget(lengths, budget, ranks):
    samplers = [
        TokenBudgetSampler(lengths, budget, num_replicas=ranks, rank=r) for r in range(ranks)
    ]
    assert len({*map(len, samplers), *(len(list(sampler)) for sampler in samplers)}) == 1
    batches = list(chain(*samplers))
    assert all(batch and sum(lengths[i] for i in batch) <= budget for batch in batches)
    drawn = list(chain(*batches))
    assert set(drawn) == set(range(len(lengths)))
    assert len(drawn) == max(len(lengths), len(batches))  # repeats only when nothing can be split


def test_batches_are_full(rng):
    lengths = rng.integers(0, 20, 500)
    for batch, following in pairwise(TokenBudgetSampler(lengths, 64)):
        assert lengths[batch].sum() + lengths[following[0]] > 64


def test_the_order_depends_on_seed_and_epoch_alone():
    def batches(seed, epoch):
        sampler = TokenBudgetSampler([1] * 50, 8, seed=seed)
        sampler.set_epoch(epoch)
        return list(sampler)

    assert batches(0, 1) == batches(0, 1)
    assert batches(0, 0) != batches(0, 1) != batches(1, 0) != batches(0, 0)


def test_the_process_group_gives_the_defaults(monkeypatch):
    for name, value in {"is_initialized": True, "get_world_size": 2, "get_rank": 1}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert list(TokenBudgetSampler([1] * 4, 2, shuffle=False)) == [[2, 3]]
    assert list(TokenBudgetSampler([1] * 4, 2, shuffle=False, num_replicas=1)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [1, 9]}, "sample 1 has length 9"),
        ({"lengths": [-1]}, "sample 0 has length -1"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"num_replicas": 2}, "the rank is unknown"),
        ({"num_replicas": 2, "rank": 2}, "rank must be below"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        TokenBudgetSampler(**{"lengths": [1], "max_tokens": 8} | arguments)
