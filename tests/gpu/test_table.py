"""The promises that every operator makes on the GPU, checked for each row of the table."""

import pytest
import torch

from nopad import Ragged
from tests.gpu.runs import CASES, OPERATORS, run, sample
from tests.table import arrays_of, as_torch, assert_close, assert_same_bits, gradients, is_float
from tests.test_operators import TOLERANCE

every_operator = pytest.mark.parametrize("op", OPERATORS, ids=str)


def levels_of(tree):
    if isinstance(tree, Ragged):
        return list(tree.lod)
    return [at for item in tree for at in levels_of(item)] if isinstance(tree, tuple | list) else []


@every_operator
@pytest.mark.parametrize(("batch", "dtype"), CASES)
def test_values_and_gradients(op, batch, dtype, device):
    args, result, derivatives = run(op, batch, dtype, device)
    exact_args = as_torch(args, "float64")
    expected = op.reference(*exact_args)
    assert_close(result, expected, TOLERANCE[dtype])
    if op.differentiable:
        assert_close(derivatives, gradients(expected, exact_args), TOLERANCE[dtype])
    for array in arrays_of((result, derivatives)):
        assert array.device == device
        assert not is_float(array) or array.dtype == getattr(torch, dtype)
    assert all(level.device == torch.device("cpu") for level in levels_of(result))
    assert_same_bits(args, as_torch(sample(op, batch), dtype))


@every_operator
def test_results_may_be_modified_in_place(op, device):
    """Autograd forbids that if a back end returns a view, so it must `detach` one."""
    autograd = torch._C._autograd
    for array in arrays_of(run(op, "short", "float64", device)[1]):
        if array.requires_grad and array._is_view():
            assert autograd._get_creation_meta(array) != autograd.CreationMeta.IN_CUSTOM_FUNCTION


@every_operator
def test_bad_input(op, device):
    for args, error, pattern in op.bad(*sample(op, "mixed")):
        with pytest.raises(error, match=pattern):
            op.call(*as_torch(args, "float32", device))
