import pytest
import torch

from nopad import Ragged, nn
from tests.ops.transducer import reference
from tests.ops.transducer.entries import with_logits
from tests.table import as_torch, assert_close, gradients


def padded(frames=(4, 2, 0, 3), sizes=(1, 3, 0, 0)):
    """NaN and impossible labels fill the padding."""
    logits = torch.full((len(frames), max(frames), max(sizes) + 1, 6), torch.nan).double()
    targets = torch.full((len(frames), max(sizes)), -1, dtype=torch.int32)
    for at, (count, size) in enumerate(zip(frames, sizes, strict=True)):
        logits[at, :count, : size + 1].normal_()
        targets[at, :size].random_(1, 5)
    return logits.requires_grad_(), targets, torch.tensor(frames).int(), torch.tensor(sizes).int()


@pytest.mark.parametrize(("options", "blank"), [({}, 5), ({"blank": 0}, 0), ({"blank": -6}, 0)])
def test_padding_is_never_read(options, blank):
    logits, targets, frames, sizes = args = padded()
    expected = torch.stack(
        [
            reference.by_enumeration(x[:count, : size + 1], y[:size].long(), blank)
            for x, y, count, size in zip(logits, targets, frames, sizes.tolist(), strict=True)
        ]
    )
    losses = nn.RNNTLoss(reduction="none", **options)(*args)
    assert_close((losses, gradients(losses, args)), (expected, gradients(expected, args)), 1e-12)


def test_reductions_of_a_ragged_batch(rng):
    args = as_torch(with_logits(rng, [3, 5, 2]), "float64")
    expected = reference.rnnt_loss(*args)
    assert_close(nn.RNNTLoss(0)(*args), expected.mean(), 1e-12)
    assert_close(nn.RNNTLoss(0, reduction="sum")(*args), expected.sum(), 1e-12)


def test_it_compiles_whole():
    module, args = nn.RNNTLoss(reduction="none"), padded()
    found = torch.compile(module, fullgraph=True, backend="aot_eager")(*args)
    assert_close(
        (found, gradients(found, args)), (module(*args), gradients(module(*args), args)), 0
    )


@pytest.mark.parametrize(
    ("at", "value", "error", "pattern"),
    [
        (0, torch.zeros(4, 4, 6), ValueError, "logits has shape"),
        (1, torch.ones(4, 2).long(), ValueError, r"target_lengths is 3 .* \[0, 2\]"),
        (1, Ragged.from_list([[1]] * 4), TypeError, "two Ragged with no lengths"),
        (2, None, TypeError, "both logit_lengths and target_lengths"),
        (2, [4, 5, 0, 3], ValueError, "logit_lengths is 5 for utterance 1"),
        (3, [1, 4, 0, 0], ValueError, "target_lengths is 4 for utterance 1"),
        (3, [1, 3], ValueError, "target_lengths has shape"),
    ],
)
def test_bad_input(at, value, error, pattern):
    args = list(padded())
    args[at] = value
    with pytest.raises(error, match=pattern):
        nn.RNNTLoss()(*args)
