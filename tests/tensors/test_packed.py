import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from nopad import Ragged
from tests.tensors.test_ragged import as_lists


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.booleans())
def test_both_directions_match_torch(lengths, presorted):
    lengths = sorted(lengths, reverse=True) if presorted else lengths
    ragged = Ragged.from_lengths(torch.randn(sum(lengths), 2), lengths)
    theirs, ours = pack_sequence(ragged.to_list(), enforce_sorted=presorted), ragged.to_packed()
    assert as_lists(Ragged.from_packed(theirs)) == as_lists(ragged)
    assert [item.tolist() for item in unpack_sequence(ours)] == as_lists(ragged)
    assert torch.equal(ours.batch_sizes, theirs.batch_sizes)


def test_gradients_pass_through():
    values, weights = torch.randn(6, requires_grad=True), torch.arange(6.0)
    (Ragged.from_packed(Ragged(values, [0, 1, 4, 6]).to_packed()).values @ weights).backward()
    assert torch.equal(values.grad, weights)


@pytest.mark.parametrize(
    ("rows", "lod", "message"),
    [(2, [[0, 2, 2]], "sequence 1 is empty"), (0, [[0]], "batch"), (2, [[0, 1], [0, 2]], "level")],
)
def test_what_cannot_be_packed_is_refused(rows, lod, message):
    with pytest.raises(ValueError, match=message):
        Ragged(np.ones(rows), *lod).to_packed()


@pytest.mark.parametrize(
    ("sizes", "order", "message"),
    [
        ([2, 2], [0, 1], "add up to 4"),
        ([1, 2], [0], "never rise"),
        ([3, 0], [0, 1, 2], "positive"),
        ([2, 1], [1, 1], "must order all 2 sequences"),
    ],
)
def test_inconsistent_packing_is_refused(sizes, order, message):
    packed = PackedSequence(torch.ones(3), torch.tensor(sizes), torch.tensor(order))
    with pytest.raises(ValueError, match=message):
        Ragged.from_packed(packed)
