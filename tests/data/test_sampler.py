from itertools import chain, pairwise

import pytest
import torch
from hypothesis import given, settings, strategies as st

from nopad.data import TokenBudgetSampler

LENGTHS = [1 + 7 * at % 10 for at in range(100)]


@pytest.fixture
def join(monkeypatch):
    """Pretend that `torch.distributed` has started."""

    def join(rank, size):
        for name, value in {
            "is_initialized": True,
            "get_world_size": size,
            "get_rank": rank,
        }.items():
            monkeypatch.setattr(torch.distributed, name, lambda value=value: value)

    return join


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


def test_the_process_group_gives_the_defaults(join):
    earlier = TokenBudgetSampler([1] * 4, 2, shuffle=False)
    join(1, 2)
    assert (len(earlier), list(earlier)) == (1, [[2, 3]])
    assert list(TokenBudgetSampler([1] * 4, 2, shuffle=False)) == [[2, 3]]
    assert list(TokenBudgetSampler([1] * 4, 2, shuffle=False, num_replicas=1)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("lengths", [LENGTHS, [1, 12] * 4, [], [12]])
def test_every_epoch_has_every_sample_in_equally_many_batches(lengths):
    sampler = TokenBudgetSampler(lengths, 12)
    count = len(sampler)
    for epoch in range(30):
        sampler.set_epoch(epoch)
        assert len(sampler) == len(list(sampler)) == count
        assert sorted(chain(*sampler)) == list(range(len(lengths)))
        assert all(sum(lengths[i] for i in batch) <= 12 for batch in sampler)


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("is_placed", [False, True])
def test_accelerate_deals_each_sample_once_in_a_new_order(processes, is_placed):
    accelerate = pytest.importorskip("accelerate")
    accelerate.PartialState(cpu=True)
    loaders = []
    for rank in range(processes):
        place = {"num_replicas": processes, "rank": rank} if is_placed else {}
        sampler = TokenBudgetSampler(LENGTHS, 24, **place)
        loader = torch.utils.data.DataLoader(range(100), batch_sampler=sampler, collate_fn=list)
        prepare = accelerate.data_loader.prepare_data_loader
        loaders.append(prepare(loader, num_processes=processes, process_index=rank))
    epochs = [[list(loader) for loader in loaders] for _ in range(2)]
    assert epochs[0] != epochs[1]
    for ranks in epochs:
        assert {*map(len, ranks)} == {len(loaders[0])}
        assert sorted(chain(*chain(*ranks))) == list(range(100))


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
