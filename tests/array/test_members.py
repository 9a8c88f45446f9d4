"""A Ragged as a Python object: its members, iteration, and its use as an index."""

import operator
import tracemalloc

import numpy as np
import pytest
import torch

from nopad import Ragged

TABLE = torch.arange(20.0).reshape(5, 4)


class Tokens(Ragged):
    pass


def test_everyday_members():
    x = Ragged.from_lengths(torch.ones(3, 2), [2, 0, 1])
    assert (x.numel(), torch.numel(x), np.size(x.numpy()), x.element_size()) == (6, 6, 6, 4)
    assert (x.requires_grad, x.grad, x.is_cuda, x.is_floating_point()) == (False, None, False, True)
    (2 * x.requires_grad_()).sum().backward()
    assert x.requires_grad
    assert x.grad.tolist() == [[[2, 2], [2, 2]], [], [[2, 2]]]
    wide = x.type_as(torch.ones(1).double())
    assert {wide.dtype, x.type_as(wide).dtype, TABLE.type_as(wide).dtype} == {torch.float64}
    assert wide.new_zeros(2).dtype == torch.float64
    assert [len(item) for item in reversed(x)] == [1, 0, 2]


@pytest.mark.parametrize("kind", [Ragged, Tokens])
@pytest.mark.parametrize("lengths", [[2, 1], [3], [0, 3], [0] * 40 + [3]])
def test_a_tensor_takes_ragged_ids_as_rows(kind, lengths):
    ids = kind(torch.tensor([1, 2, 3]), np.cumsum([0, *lengths]))
    for got in (TABLE[ids], operator.getitem(TABLE, ids.numpy()), TABLE[ids, :]):
        assert got.tolist() == [TABLE[it].tolist() for it in ids]
    table = torch.zeros(5, 4)
    table[ids] = 1
    assert table[:, 0].tolist() == [0, 1, 1, 1, 0]
    table[ids] = TABLE[ids]
    assert torch.equal(table[1:4], TABLE[1:4])
    with pytest.raises(ValueError, match="does not line up"):
        table[ids] = TABLE[:3]


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_the_first_item_comes_without_the_rest(kind):
    x = Ragged.from_lengths(kind(np.arange(50_000)), np.ones(50_000, int))
    tracemalloc.start()
    first = next(iter(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first.tolist() == [0]
    assert peak < 50_000
    assert [int(item[0]) for item in x[:500]] == list(range(500))


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_unsigned_integers_sum_exactly(kind):
    x = Ragged.from_lengths(kind(np.array([2**63, 1, 2**63 + 5], np.uint64)), [2, 1])
    assert x.sum(1).tolist() == [2**63 + 1, 2**63 + 5]


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_assignment_takes_a_view_of_the_values(kind):
    r = Ragged.from_lengths(kind(np.arange(6)), [2, 2, 2])
    r[0] += 10
    r[1:] = r[:2]
    r[0] = r[2]
    assert r.tolist() == [[2, 3], [10, 11], [2, 3]]
    r[r > 10] = r[0][0]
    assert r.tolist() == [[2, 3], [10, 2], [2, 3]]


def test_assignment_writes_to_the_values():
    x = Ragged.from_list([[1, 2, 3], [4, 5]])
    values = x.values
    x[x > 3] += 10
    x[:, 0] = [-1, -2]
    x[0] = x[0] * 2
    x[:, ::-1] = x + 0
    assert values.tolist() == [6, 4, -2, 15, -2]
