"""`take` and `Embedding` on the GPU, against the CPU path. Sums of small integers are exact."""

import numpy as np
import pytest
import torch

import nopad
from nopad.nn import Embedding
from nopad.ops.rows.gpu import operators as back_end
from tests.ops.take.test_embedding import OPTIONS


def twins(device, **options):
    here, there = Embedding(12, 10, **options), Embedding(12, 10, **options).to(device)
    there.load_state_dict(here.state_dict())
    return here, there


@pytest.mark.parametrize(
    "options", [*OPTIONS, {"sparse": True, "scale_grad_by_freq": True}], ids=str
)
@pytest.mark.parametrize("shape", [(), (0,), (3, 7)])
def test_embedding(options, shape, device):
    ids, upstream = torch.randint(12, shape), torch.randint(-8, 8, (*shape, 10)).float()
    outcomes = []
    for table in twins(device, **options):
        out = table(ids.to(table.weight.device))
        out.backward(upstream.to(out.device))
        outcomes.append([out, table.weight, table.weight.grad])
    for expected, got in zip(*outcomes, strict=True):
        assert got.device == device
        torch.testing.assert_close(got.cpu(), expected)
    assert not table.sparse or table.weight.grad.is_coalesced()


@pytest.mark.parametrize("bad", [-1, 12])
@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_a_bad_id_changes_nothing(bad, max_norm, device):
    here, there = twins(device, max_norm=max_norm)
    with pytest.raises(IndexError, match=rf"Embedding: input\[1\] is {bad}.*\[0, 12\)"):
        there(torch.tensor([3, bad], device=device))
    assert torch.equal(there.weight.cpu(), here.weight)


@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("row_shape", [(), (0,), (2, 65)])
def test_a_frequent_row_is_summed_in_pieces(sparse_grad, row_shape, device, rng, monkeypatch):
    monkeypatch.setattr(back_end, "_PIECE", 4)  # so the pieces' own sums are cut up too
    ids = rng.permutation(np.repeat([1, 2, 5, 6], [4, 37, 5, 1]))
    upstream = torch.randint(-8, 8, (len(ids), *row_shape)).float()
    a = torch.zeros(7, *row_shape, device=device, requires_grad=True)
    nopad.take(a, ids, sparse_grad=sparse_grad).backward(upstream.to(device))
    expected = torch.zeros(a.shape).index_add_(0, torch.from_numpy(ids), upstream)
    assert torch.equal(a.grad.cpu().to_dense(), expected)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "uint64", "float16", "complex128"])
def test_any_dtype(dtype, device, rng):
    a = rng.integers(0, 3, (4, 5)).astype(dtype)
    out = nopad.take(torch.from_numpy(a).to(device), [[4, -5]], 1)
    np.testing.assert_array_equal(out.cpu().numpy(), a[:, [[4, 0]]], strict=True)


def test_complex_gradient(device):
    a = torch.zeros(2, 2, dtype=torch.complex64, device=device, requires_grad=True)
    nopad.take(a, [1, 1], 1).backward(torch.tensor([[1j, 2], [3, 4j]], device=device))
    assert a.grad.tolist() == [[0, 2 + 1j], [0, 3 + 4j]]


def test_mixed_devices_are_refused(device):
    a, ids = torch.eye(3), torch.tensor([0])
    for call in [
        lambda: nopad.take(a.to(device), ids),
        lambda: nopad.take(a, ids.to(device)),
        lambda: nopad.take(a.to_sparse().to(device), ids),
        lambda: Embedding(3, 3).to(device)(ids),
    ]:
        with pytest.raises(ValueError, match=r"is on .*, but .* is on .*Move them to one device"):
            call()
