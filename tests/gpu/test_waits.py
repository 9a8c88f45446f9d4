"""How often a call makes the host wait for the device, as the pretend one counts."""

import pytest
import torch

import nopad
from nopad import Ragged, nn
from tests.gpu.pretend import waits

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="only the pretend device counts"),
    pytest.mark.filterwarnings("ignore:Sparse"),
]


def waits_of(function):
    waits.clear()
    result = function()
    result.sum().backward()
    return list(waits), result.detach().cpu()


def test_each_kind_of_wait_is_counted(device):
    def wasteful():
        x = torch.ones(2, requires_grad=True).to(device, non_blocking=True).detach()
        x.cpu(), x.tolist(), x[torch.tensor([0])], x.nonzero(), x[0].item()
        return torch.tensor([1.0], device=device, requires_grad=True)

    expected = ["fetch", "fetch", "upload", "nonzero", "_local_scalar_dense", "upload"]
    assert waits_of(wasteful)[0] == expected


LOSSES = {
    "padded ctc": lambda crf, x, y, n: nn.CTCLoss()(x, y[:2].T, n, n - 2),
    "ragged ctc": lambda crf, x, y, n: nn.CTCLoss()(
        Ragged(x.flatten(0, 1), [0, 5, 8]), Ragged(y[:, 0], [0, 2, 4])
    ),
    "padded crf": lambda crf, x, y, n: crf(x, y, torch.arange(4, device=n.device)[:, None] < n),
    "unmasked crf": lambda crf, x, y, n: crf(x, y),
    "ragged crf": lambda crf, x, y, n: crf(
        Ragged(x.flatten(0, 1), [0, 5, 8]), Ragged(y.flatten(), [0, 5, 8])
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("labels_on_device", [True, False])
def test_a_loss_waits_only_to_fetch_labels(name, labels_on_device, device):
    crf, scores = nn.CRF(3), torch.randn(4, 2, 3)
    integers = torch.tensor([[1, 2], [2, 1], [1, 1], [2, 2]]), torch.tensor([4, 3])
    expected = LOSSES[name](crf, scores, *integers)
    crf, scores = crf.to(device), scores.to(device).requires_grad_()
    integers = [part.to(device) if labels_on_device else part for part in integers]
    found, loss = waits_of(lambda: LOSSES[name](crf, scores, *integers))
    assert found == ["fetch"] * labels_on_device
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_pattern_is_fetched_once_and_its_edits_are_seen(dtype, device, monkeypatch):
    indptr, indices = (torch.tensor(v, dtype=dtype, device=device) for v in ([0, 1, 2], [0, 2]))
    values, dense = (torch.ones(2, device=device), torch.eye(3, device=device))
    matrix = torch.sparse_csr_tensor(indptr, indices, values, (2, 3)).requires_grad_()

    def multiply():
        return waits_of(lambda: nopad.dot(matrix, dense.requires_grad_()))

    assert multiply()[0].count("fetch") == 2
    with monkeypatch.context() as patch:
        patch.delattr("nopad.tensors.sparse.csr.first_outside")  # any check of a pattern calls it
        patch.delattr("nopad.ops.dot.gpu.operators.device_copy")
        assert multiply()[0] == ["_local_scalar_dense"]
    matrix.col_indices().data[1] = 1
    assert multiply()[1].tolist() == [[1, 0, 0], [0, 1, 0]]
    matrix.col_indices().data[1] = 3
    with pytest.raises(ValueError, match="has an entry in column 3"):
        multiply()


def test_indices_from_the_host_are_uploaded_without_a_wait(device):
    x = Ragged(torch.randn(3, 2, device=device, requires_grad=True), [0, 1, 3])
    assert waits_of(lambda: nopad.sequence_reverse(x).values)[0] == []
