import copy
import math
import pickle

import pytest
import torch
import torchcrf

from nopad import Ragged, crf_constraints
from nopad.nn import CRF
from tests.table import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:where received a uint8")  # from pytorch-crf


def twins(batch_first=False):
    modules = []
    for kind in (CRF, torchcrf.CRF):
        torch.manual_seed(0)
        modules.append(kind(5, batch_first).double())
    return modules


def batch(batch_first=False):
    mask = torch.arange(7)[:, None] < torch.tensor([7, 1, 4])
    arrays = torch.randn(7, 3, 5, dtype=torch.float64), torch.randint(5, (7, 3)), mask
    return [array.transpose(0, 1) if batch_first else array for array in arrays]


def test_same_parameters_as_pytorch_crf():
    ours, theirs = twins()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same_bits(dict(ours.state_dict()), dict(theirs.state_dict()))
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("mask_type", [None, torch.bool, torch.uint8])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
def test_same_results_as_pytorch_crf(batch_first, mask_type, reduction):
    emissions, tags, mask = batch(batch_first)
    mask = mask_type and mask.to(mask_type)
    emissions.requires_grad_()
    outcomes, paths = [], []
    for module in twins(batch_first):
        result = module(emissions, tags, mask=mask, reduction=reduction)
        leaves = [emissions, *module.parameters()]
        outcomes.append((result, torch.autograd.grad(result.square().sum(), leaves)))
        paths.append(module.decode(emissions, mask=mask))
    assert_close(*outcomes, 1e-12)
    assert paths[0] == paths[1]


def test_training_follows_pytorch_crf():
    emissions, tags, mask = batch()
    modules = twins()
    for module in modules:
        optimiser = torch.optim.Adam(module.parameters(), 0.1)
        for _ in range(10):
            optimiser.zero_grad()
            (-module(emissions, tags, mask)).backward()
            optimiser.step()
    assert_close(*(list(module.parameters()) for module in modules), 1e-8)


def test_gaps_are_skipped_whatever_they_hold():
    module = CRF(5, batch_first=True)
    emissions, tags, _ = batch(batch_first=True)
    mask = torch.tensor([[0, 1, 1, 0, 0, 1, 0], [0] * 7, [1, 0, 1, 0, 1, 0, 1]]).bool()
    emissions[~mask], tags[~mask] = math.nan, -100
    rows = Ragged.from_lengths(emissions[mask], [3, 0, 4])
    for reduction in ("none", "token_mean"):
        expected = module(rows, rows.with_values(tags[mask]), reduction=reduction)
        assert_same_bits(module(emissions, tags, mask, reduction), expected)
    assert module.decode(emissions, mask) == [path.tolist() for path in module.decode(rows)]


def test_constraints_hold_through_training_and_copies():
    module = CRF(3, constraints=crf_constraints(["O", "B", "I"]))
    assert list(module.state_dict()) == list(torchcrf.CRF(3).state_dict())
    rows = Ragged.from_lengths(torch.tensor([[0.0, 5, 9]] * 2), [2])
    optimiser = torch.optim.AdamW(module.parameters(), weight_decay=0.1)
    (-module(rows, rows.with_values([1, 2]))).backward()
    optimiser.step()
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    for same in (module, copy.deepcopy(module).double(), pickle.loads(pickle.dumps(module))):
        assert same.decode(rows).values.tolist() == [1, 2]
        assert same(rows, rows.with_values([0, 2])) == -math.inf


def test_autocast_keeps_the_likelihood_in_float32():
    emissions, tags, mask = batch()
    with torch.autocast("cpu"):
        assert CRF(5)(emissions.bfloat16(), tags, mask).dtype == torch.float32


def test_bad_input():
    module, (emissions, tags, mask) = CRF(5), batch()
    rows = Ragged.from_lengths(emissions[0], [3])
    for call, error, pattern in [
        (lambda: CRF(0), ValueError, "num_tags must be at least 1"),
        (lambda: CRF(5, constraints=crf_constraints(["O"])), ValueError, r"constraints\[0\] has"),
        (lambda: CRF(5, constraints=torch.zeros(5, 5)), ValueError, "the 3 masks"),
        (lambda: CRF(1, constraints=([[True]], [0.0], [0.0])), TypeError, "must hold scores"),
        (lambda: module(emissions[..., 1:], tags), ValueError, r"must be \(steps, batch, 5\)"),
        (lambda: module(emissions.numpy(), tags), TypeError, "a tensor or a Ragged"),
        (lambda: module(emissions, tags.T), ValueError, "tags has shape"),
        (lambda: module(emissions, tags, mask.T), ValueError, "mask has shape"),
        (lambda: module(emissions, tags, reduction="max"), ValueError, "reduction must be"),
        (lambda: module(rows, tags[0]), TypeError, "tags must be a Ragged"),
        (lambda: module.decode(rows, mask), ValueError, "mask is for padded input"),
    ]:
        with pytest.raises(error, match=pattern):
            call()


def test_half_emissions_beside_float32_parameters_do_not_overflow():
    ours, theirs = (module.float() for module in twins())
    emissions, tags = 3000 * torch.randn(20, 3, 5).half(), torch.randint(5, (20, 3))
    likelihood = ours(emissions, tags)
    assert likelihood < -torch.finfo(torch.half).max
    torch.testing.assert_close(likelihood, theirs(emissions.float(), tags))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_marginals_are_the_slopes_of_the_partition_function(batch_first, masked):
    crf, scores = CRF(3, batch_first).double(), torch.randn(4, 2, 3).double().requires_grad_()
    mask = torch.tensor([[1, 0], [0, 1], [1, 1], [1, 0]]).bool() if masked else None
    # The log-likelihood's slope is 1 at the given tag, less the marginals.
    (slopes,) = torch.autograd.grad(crf(scores, torch.zeros(4, 2, dtype=int), mask), scores)
    slopes[..., 0] -= mask.double() if masked else 1
    torch.testing.assert_close(crf.marginals(scores, mask), -slopes)
    rows = scores[0] if batch_first else scores[:, 0]
    found = crf.marginals(Ragged.from_lengths(rows, [len(rows)])).values
    torch.testing.assert_close(found, crf.marginals(scores).select(int(not batch_first), 0))
