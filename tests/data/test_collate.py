from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from nopad import Ragged
from nopad.data import TokenBudgetSampler, collate
from tests.tensors.test_ragged import as_lists

Pair = namedtuple("Pair", ["ids", "speaker"])


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize("lists", [[[1, 2], [3]], [[1, 2], [3, 4]]])
def test_sequences_are_ragged_whatever_their_lengths(kind, lists):
    batch = collate(map(kind, lists))
    assert (as_lists(batch), batch.values.dtype) == (lists, torch.int64)


def test_fields_keep_their_structure():
    def sample(n):
        frames = np.ones((n, 2), np.float16)
        return {"x": (frames, torch.tensor(n)), "w": n / 2, "text": ["a"] * n, "id": None}

    batch = collate([sample(1), sample(0), sample(2)])
    frames, counts = batch["x"]
    assert (frames.values.shape, frames.values.dtype) == ((3, 2), torch.float16)
    assert frames.lengths.tolist() == counts.tolist() == [1, 0, 2]
    assert (batch["w"].tolist(), batch["w"].dtype) == ([0.5, 0, 1], torch.float32)
    assert (batch["text"], batch["id"]) == ([["a"], [], ["a", "a"]], [None] * 3)


@pytest.mark.parametrize("kind", [list, Ragged.from_list, lambda item: [*map(np.array, item)]])
def test_sequences_of_sequences_have_two_levels(kind):
    lists = [[[1], [], [2, 3]], [], [[4]]]
    batch = collate(map(kind, lists))
    assert (as_lists(batch), len(batch.lod), batch.values.dtype) == (lists, 2, torch.int64)


def test_empty_lists_are_integers():
    batch = collate([[], []])
    assert (as_lists(batch), batch.values.dtype) == ([[], []], torch.int64)


def test_stacked_fields_are_dense():
    batch = collate([Pair([1], np.ones(4)), Pair([2], np.ones(4))], stack=["speaker"])
    assert (type(batch), type(batch.ids), batch.speaker.shape) == (Pair, Ragged, (2, 4))


@pytest.mark.parametrize(
    ("samples", "stack", "message"),
    [
        ([], (), "samples is empty"),
        ([{"a": 1}, {"a": 1, "b": 2}], (), r"\['a', 'b'\] in sample 1"),
        ([(1, 2), (1,)], (), "A tuple is read as fields"),
        (
            [{"a": np.ones((1, 2))}, {"a": np.ones((1, 3))}],
            (),
            r"sample\['a'\] .* item 1 has shape",
        ),
        ([{"a": ([1],)}], ["b"], r"stack names \['b'\], but .* \['a', 0\]"),
        ([{"id": 1}, {"id": 2**63}], (), "fit neither int64"),
        ([[2**70]], (), "fit neither int64"),
        ([([1],), ([1, 2],)], [0], r"\(2,\) in sample 1"),
    ],
)
def test_samples_that_disagree_are_refused(samples, stack, message):
    with pytest.raises(ValueError, match=message):
        collate(samples, stack=stack)


@pytest.mark.parametrize("stack", [(), ["a"]])
def test_a_missing_value_among_numbers_is_refused(stack):
    with pytest.raises(TypeError, match=r"sample\['a'\].*NoneType"):
        collate([{"a": [1]}, {"a": None}], stack=stack)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_delivers_every_sample(workers):
    samples = [(np.full(n % 5, n), n) for n in range(20)]
    sampler = TokenBudgetSampler([len(ids) for ids, _ in samples], 8)
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=collate, num_workers=workers)
    seen = {int(n): ids.tolist() for batch in loader for ids, n in zip(*batch, strict=True)}
    assert seen == {n: ids.tolist() for ids, n in samples}
