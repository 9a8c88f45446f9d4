import numpy as np
import pytest
import torch
from torch.nested import narrow, nested_tensor, nested_tensor_from_jagged

from nopad import Ragged
from tests.tensors.test_ragged import as_lists


@pytest.mark.parametrize("lengths", [[2, 0, 1], [0, 0], []])
def test_round_trip_shares_the_values(lengths):
    ragged = Ragged.from_lengths(torch.randn(sum(lengths), 4), lengths)
    back = Ragged.from_nested(ragged.to_nested())
    assert as_lists(back) == as_lists(ragged)
    assert back.values.data_ptr() == ragged.values.data_ptr()


def test_torch_pads_the_result_to_the_longest():
    ragged = Ragged.from_lengths(np.arange(6.0).reshape(3, 2), [2, 0, 1])
    assert ragged.to_nested().to_padded_tensor(0).tolist() == ragged.to_padded().tolist()


def test_a_result_can_be_added_to_its_source():
    nested = nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    ragged = Ragged.from_nested(nested)
    assert (nested + ragged.with_values(2 * ragged.values).to_nested()).values().eq(3).all()


def test_gaps_and_margins_are_left_out():
    padded = torch.arange(12.0).reshape(3, 4, 1)
    gaps = narrow(padded, 1, torch.tensor([1, 0, 2]), torch.tensor([2, 0, 1]), layout=torch.jagged)
    assert as_lists(Ragged.from_nested(gaps)) == [[[1], [2]], [], [[10]]]
    margins = nested_tensor_from_jagged(padded[0], torch.tensor([1, 2, 3], dtype=torch.int32))
    assert as_lists(Ragged.from_nested(margins)) == [[[1]], [[2]]]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_strided_layout_is_copied():
    nested = nested_tensor([torch.ones(2), torch.zeros(1)])
    assert as_lists(Ragged.from_nested(nested)) == [[1, 1], [0]]


def test_gradients_pass_through():
    values = torch.randn(3, 2, requires_grad=True)
    Ragged.from_nested(Ragged(values, [0, 1, 3]).to_nested() * 3).values.sum().backward()
    assert values.grad.eq(3).all()


def test_bad_arguments():
    values = torch.ones(3, 2, 2)
    with pytest.raises(TypeError, match="must be a nested tensor"):
        Ragged.from_nested(values)
    with pytest.raises(ValueError, match="ragged along axis 1"):
        Ragged.from_nested(Ragged(values, [0, 1, 3]).to_nested().transpose(1, 2))
    with pytest.raises(ValueError, match="sequence 1 starts at row 1 and has length 3"):
        Ragged.from_nested(nested_tensor_from_jagged(values, torch.tensor([0, 1, 4])))
    with pytest.raises(ValueError, match="has one level, but this has 2"):
        Ragged(values, [0, 1], [0, 3]).to_nested()
