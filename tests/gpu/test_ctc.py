"""What the operator table leaves out. Blocks are shrunk, so that short cases span several."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nopad
from nopad import Ragged
from tests.ops.ctc.entries import labelled, random_labels, random_logits
from tests.table import as_torch, assert_close, assert_same_bits

pytest.importorskip("triton")
from nopad.ops.ctc.gpu import operators as loss
from nopad.torch_bridge import internals


def outcome(logits, labels, device="cpu", dtype="float64", **options):
    """The losses, and the gradient of their sum."""
    logits, labels = as_torch((logits, labels), dtype, device)
    losses = nopad.ctc_loss(logits, labels, **options)
    (gradient,) = torch.autograd.grad(losses.sum(), logits.values)
    return losses.detach().cpu(), logits.with_values(gradient.cpu())


@pytest.mark.parametrize(
    ("classes", "dtype", "tolerance"), [(5, "float64", 1e-11), (600, "float32", 1e-5)]
)
def test_labels_and_classes_beyond_one_block(classes, dtype, tolerance, device, rng, monkeypatch):
    monkeypatch.setattr(loss, "_PAIR_BLOCKS", (16,))
    monkeypatch.setattr(loss, "_OCCUPANCY_TILE", {"FRAMES": 16, "LABELS": 16, "SLOTS": 16})
    # No label repeats at once, and the last is the first of its block.
    labels = Ragged.from_list([np.cumsum(rng.integers(1, 4, 17)) % 4])
    scores = rng.uniform(-1000, 1000, (19, classes)) if dtype == "float32" else rng.random((19, 5))
    args = Ragged.from_list([scores.astype(dtype)]), labels
    expected = outcome(*args, blank=classes - 1)
    assert expected[0].isfinite().all()
    assert_close(outcome(*args, device, dtype, blank=classes - 1), expected, tolerance)


def test_checkpoints_companions_and_reruns_change_no_bit(device, rng, monkeypatch):
    monkeypatch.setattr(loss, "_PAIR_BLOCKS", (4,))
    logits, labels = random_logits(rng, [7, 0, 3]), Ragged.from_list([[1, 1, 2, 1], [], [3]])
    whole = outcome(logits, labels, device)
    assert_close(whole, outcome(logits, labels), 1e-12)
    assert_same_bits(outcome(logits[2:], labels[2:], device), (whole[0][2:], whole[1][2:]))
    with torch.no_grad():
        assert_same_bits(nopad.ctc_loss(*as_torch((logits, labels), "float64", device)), whole[0])
    monkeypatch.setattr(loss, "_WORKSPACE_BYTES", 0)
    assert_same_bits(outcome(logits, labels, device), whole)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-6)])
def test_scores_that_are_not_finite(normalize, dtype, tolerance, device, rng):
    logits = random_logits(rng, [4, 2, 2, 2, 2, 2, 0], 4)
    labels = Ragged.from_list([[1, 2], [1, 1], [1], [1, 2], [1], [1], [3]])
    logits[0][[0, 1, 3], [0, 2, 0]] = -np.inf
    logits[2][1] = -np.inf
    logits[3][1, 1] = np.nan  # too late for any path to meet it
    logits[4][0, 0] = np.inf
    logits[5][0, 3] = np.nan  # in a class that only the softmax reads
    options = {"normalize": normalize, "zero_infinity": normalize}
    losses, gradient = outcome(logits, labels, device, dtype, **options)
    assert_close((losses, gradient), outcome(logits, labels, **options), tolerance)
    assert losses.isnan().tolist() == [False, False, False, True, True, normalize, False]
    assert not gradient[0][logits[0] == -np.inf].any()


@pytest.mark.usefixtures("either_wide_kind")
def test_huge_scores_leave_the_gradient_finite(device, rng):
    logits, labels = random_logits(rng, [4, 2], 3), Ragged.from_list([[1, 2], [2, 1]])
    logits[0][:, 1] = -1e6
    logits[1][:, 1:] = -3e38  # the loss overflows float32
    losses, gradient = outcome(logits, labels, device, "float32")
    in_float64 = outcome(logits[:1], labels[:1])[0].item()
    assert 1e6 < in_float64 < 1e6 + 100
    assert losses.tolist() == pytest.approx([in_float64, np.inf])
    assert gradient[0].isfinite().all()
    assert not gradient[1].any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too long for the interpreter")
@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("size", [100, 3000])
@pytest.mark.usefixtures("either_wide_kind")
def test_float32_is_exact_on_long_sequences(scale, size, device, rng):
    logits = Ragged.from_list([rng.uniform(-scale, scale, (20_000, 8)).astype(np.float32)])
    labels = random_labels(rng, [size], 8)
    got = outcome(logits, labels, device, "float32")
    assert_close(got, outcome(logits, labels), 1e-5)
    assert_same_bits(outcome(logits, labels, device, "float32"), got)


def test_backward_stays_in_bounds_whatever_became_of_the_labels(device, rng, monkeypatch):
    monkeypatch.setattr(internals, "WATCHERS", [lambda: True])  # a graph saves the offsets
    batch = random_logits(rng, [3]), Ragged.from_list([[1, 2]])
    logits, labels = as_torch(batch, "float64", device)
    total = nopad.ctc_loss(logits, labels).sum()
    labels.values.data.copy_(torch.tensor([1 << 40, -(1 << 40)]))  # unseen by autograd
    assert torch.autograd.grad(total, logits.values, retain_graph=True)[0].isfinite().all()
    for name, ragged in ("labels", labels), ("logits", logits):
        ragged.offsets.data[-1] = 1 << 40
        with pytest.raises(ValueError, match=f"ctc_loss: {name}.offsets"):
            total.backward(retain_graph=True)


def test_greedy_decoding_of_ties_nan_and_runs_across_sequences(device):
    rows = [[0, 1, 1], [0, 1, 0], [9, 0, np.nan], [-np.inf] * 3, [0, 0, 1]]
    logits = as_torch(Ragged.from_lengths(np.array(rows), [1, 0, 4, 0]), "float32", device)
    best = nopad.ctc_greedy_decode(logits)
    assert best.values.device == device
    assert [row.tolist() for row in best.to_list()] == [[1], [], [1, 2, 2], []]


def test_host_searches_answer_on_the_device(device, rng):
    logits, labels = labelled(rng, [5, 3])
    [expected], _ = nopad.ctc_beam_search(logits)
    logits, _ = as_torch((logits, labels), "float64", device)
    stream = nopad.CTCStream()
    stream.feed(logits[0])
    for [found] in (nopad.ctc_beam_search(logits)[0], stream.hypotheses()):
        assert found.labels.device == found.frames.device == device
        assert found.labels.tolist() == expected.labels.tolist()


@pytest.mark.parametrize("form", ["padded", "host targets", "ragged"])
def test_module(form, device):
    logits, targets = torch.randn(4, 2, 5).requires_grad_(), torch.tensor([[1, 2], [3, -1]])
    lengths = torch.tensor([4, 2]), torch.tensor([2, 1])
    expected = F.ctc_loss(logits.log_softmax(2), targets, *lengths)
    log_probs = logits.to(device).log_softmax(2)
    if form == "padded":
        args = log_probs, *(tensor.to(device) for tensor in (targets, *lengths))
    elif form == "host targets":
        args = log_probs, targets[targets > 0], *(tensor.tolist() for tensor in lengths)
    else:
        args = map(Ragged.from_padded, (log_probs.transpose(0, 1), targets.to(device)), lengths)
    got = nopad.nn.CTCLoss()(*args)
    assert got.device == device
    assert_close(*([x, *torch.autograd.grad(x, logits)] for x in (got, expected)), 1e-5)


def test_a_finite_mask_that_every_path_meets_has_no_gradient(device, rng):
    logits, labels = random_logits(rng, [3]), Ragged.from_list([[1]])
    logits.values[:, 1] = -1e30
    if torch.cuda.is_available():
        pytest.skip("a failed assertion would end the device's context")
    with pytest.raises(RuntimeError, match="ctc_loss: every path of a sequence meets"):
        outcome(logits, labels, device, "float32")
