"""What the operator table leaves out. Strips and chunks are shrunk, so short cases span several."""

import math

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from tests.ops.transducer.entries import as_cells, with_joiner, with_logits
from tests.ops.transducer.outcomes import JOINED, ON_LOGITS, outcome
from tests.table import as_numpy, as_torch, assert_close, assert_same_bits

pytest.importorskip("triton")
from nopad.ops.transducer.gpu import operators


@pytest.mark.parametrize("loss", [ON_LOGITS, JOINED], ids=["rnnt_loss", "transducer_loss"])
def test_several_strips_chunks_and_tiles(loss, device, rng, monkeypatch):
    monkeypatch.setattr(operators, "_STRIPS", (4,))
    monkeypatch.setattr(operators, "_CHUNK_BYTES", 8000)
    monkeypatch.setattr(operators, "_TILE_CLASSES", 8)
    args = loss.sample(rng, [3, 0, 5], [8, 1, 3])
    assert_close(outcome(loss.call, args, device=device), outcome(loss.call, args), 1e-12)


def test_companions_and_the_way_back_change_no_bit(device, rng):
    logits, targets = with_logits(rng, [2, 3], [2, 1])
    losses, slopes = outcome(nopad.rnnt_loss, (logits, targets), "float32", device)
    alone = outcome(nopad.rnnt_loss, (logits[1:], targets[1:]), "float32", device)
    assert_same_bits(alone, [losses[1:], slopes[6:]])
    with torch.no_grad():
        assert_same_bits(nopad.rnnt_loss(*as_torch((logits, targets), "float32", device)), losses)


def test_float32_stays_exact_where_the_loss_is_huge(device, rng):
    """Plain float32 logarithms of this size would be wrong by 0.01, and so would the shares."""
    logits, targets = as_numpy(with_logits(rng, [24], [3], 5), "float32")
    logits.values[:, 4] += 1e4
    args = logits, targets.with_values(np.array([1, 2, 3]))
    expected = outcome(nopad.rnnt_loss, args)
    assert expected[0] > 2e5
    assert_close(outcome(nopad.rnnt_loss, args, "float32", device), expected, 1e-6)


def test_a_confident_model_keeps_its_small_loss(device):
    args = as_cells(np.float32([[20, 0, 0]] * 3), [3], [0]), Ragged.from_list([[]])
    losses = nopad.rnnt_loss(as_torch(args[0], "float32", device), args[1])
    np.testing.assert_allclose(losses.detach().cpu(), 6 * math.exp(-20), rtol=1e-5)


def test_scores_that_are_not_finite(device, rng):
    logits, targets = args = with_logits(rng, [2] * 6, [1] * 6, 4)
    cells = logits.values.reshape(6, 2, 2, 4)
    cells[0, 0, 1] = cells[1, :, 0, targets[1]] = cells[2, 1, 1] = -np.inf
    cells[3, 0, 1, 3], cells[4, 1, 0, 2], cells[5, 0, 0, 0] = np.nan, np.inf, -1e30
    expected = outcome(nopad.rnnt_loss, args, "float32")
    assert_close(outcome(nopad.rnnt_loss, args, "float32", device), expected, 1e-6)


def test_probabilities_are_refused(device, rng):
    logits, targets = as_torch(with_logits(rng, [2]), "float32", device)
    if torch.cuda.is_available():
        pytest.skip("a failed assertion would end the device's context")
    with pytest.raises(RuntimeError, match="logits holds probabilities"):
        nopad.rnnt_loss(logits.softmax(-1), targets)


def test_a_finite_mask_that_every_path_meets_has_no_gradient(device, rng):
    logits, targets = with_logits(rng, [2], [1], 4)
    logits.values[:, 1:] = -1e30
    if torch.cuda.is_available():
        pytest.skip("a failed assertion would end the device's context")
    with pytest.raises(RuntimeError, match="rnnt_loss: every path of a sequence meets"):
        outcome(nopad.rnnt_loss, (logits, targets), "float32", device)


def test_only_a_chunk_of_logits_is_made_at_a_time(device, rng, monkeypatch):
    sizes, join = [], operators._join

    def measured(*args):
        sizes.append((result := join(*args))[1].nbytes)
        return result

    monkeypatch.setattr(operators, "_join", measured)
    monkeypatch.setattr(operators, "_CHUNK_BYTES", 4000)
    outcome(nopad.transducer_loss, with_joiner(rng, [4], [2], 200), "float32", device)
    assert max(sizes) <= 4000 < sum(sizes) / 2


def test_autocast_changes_nothing(device, rng):
    args = with_joiner(rng, [2])
    with torch.autocast(device.type, torch.bfloat16):
        found = outcome(nopad.transducer_loss, args, "float32", device)
    assert_close(found, outcome(nopad.transducer_loss, args), 1e-5)
