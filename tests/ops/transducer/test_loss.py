"""What the operator table leaves out."""

import math

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from nopad.ops.operator import Operator
from nopad.ops.transducer import tape
from nopad.ops.transducer.cpu import operators
from nopad.torch_bridge import internals
from tests.ops.transducer import reference
from tests.ops.transducer.entries import as_cells, with_joiner, with_logits
from tests.ops.transducer.outcomes import JOINED, outcome
from tests.table import as_numpy, as_torch, assert_close, assert_same_bits, gradients


@pytest.fixture(params=["kernels", "portable"])
def _either_form(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(internals, "WATCHERS", [lambda: True])
        monkeypatch.setattr(Operator, "has_back_end", lambda *_: False)


@pytest.mark.parametrize("recursion", [reference.by_rows, reference.by_cells])
@pytest.mark.parametrize(("frames", "size"), [(1, 0), (1, 3), (4, 0), (6, 5)])
def test_the_references_agree_with_the_enumeration(recursion, frames, size):
    logits, labels = torch.randn(frames, size + 1, 4).double(), torch.randint(1, 4, (size,))
    assert_close(recursion(logits, labels), reference.by_enumeration(logits, labels), 1e-13)


def test_every_shape_of_grid(loss, rng):
    """Labels may outnumber frames, and end anywhere in a strip."""
    shapes = [(frames, size) for frames in (1, 2, 9) for size in (0, 3, 4, 7, 8, 15, 16, 17, 35)]
    args = loss.sample(rng, *zip(*shapes, strict=True))
    assert_close(outcome(loss.call, args), outcome(loss.reference, args), 1e-11)


@pytest.mark.parametrize(("classes", "width"), [(2, 1), (32, 16), (257, 33), (530, 70)])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_every_size_of_joiner(classes, width, activation, rng):
    """The longest utterance has several blocks, and several pieces."""
    args = with_joiner(rng, [70, 2], [19, 1], classes, width, blank=classes - 1)
    options = {"blank": classes - 1, "activation": activation}
    expected = outcome(JOINED.reference, args, **options)
    assert_close(outcome(JOINED.call, args, **options), expected, 1e-10)
    assert_close(outcome(JOINED.call, args, "float32", **options), expected, 3e-5)


def test_float32_is_exact_over_thousands_of_frames(rng):
    args = as_numpy(with_logits(rng, [4000], [60], 4), "float32")
    args[0].values[:] *= 4
    assert_close(
        outcome(nopad.rnnt_loss, args, "float32"), outcome(reference.rnnt_loss, args), 1e-6
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_equal_scores_count_the_paths(dtype):
    frames, size = 3000, 700
    zeros = (Ragged.from_list([np.zeros((rows, 1), dtype)]) for rows in (frames, size + 1))
    losses = nopad.transducer_loss(*zeros, Ragged.from_list([[1] * size]), np.ones((3, 1)))
    expected = (frames + size) * math.log(3) - math.log(math.comb(frames - 1 + size, size))
    np.testing.assert_allclose(losses, expected, rtol=4 * np.finfo(dtype).eps)


def test_a_confident_model_keeps_its_small_loss():
    logits = as_cells(np.float32([[20, 0, 0]] * 1000), [1000], [0])
    losses = nopad.rnnt_loss(logits, Ragged.from_list([[]]))
    np.testing.assert_allclose(losses, 2000 * math.exp(-20), rtol=1e-6)


@pytest.mark.usefixtures("_either_form")
def test_no_frames_spell_only_no_labels(loss, rng):
    args = loss.sample(rng, [0, 3, 0], [2, 1, 0])
    found = outcome(loss.call, args)
    assert found[0][[0, 2]].tolist() == [math.inf, 0]
    assert_close(found, outcome(loss.reference, args), 1e-12)


@pytest.mark.usefixtures("_either_form")
def test_scores_that_are_not_finite_stay_in_their_utterance(rng):
    logits, targets = with_logits(rng, [3] * 6, [1] * 6, 4)
    cells = logits.values.reshape(6, 3, 2, 4)
    cells[0, 0, 1] = cells[0, 0, 0, targets[0]] = -np.inf  # other paths avoid these
    cells[1, :, 0, targets[1]] = -np.inf
    cells[2, 2, 1] = -np.inf
    cells[3, 0, 1, 3], cells[4, 1, 0, 2] = np.nan, np.inf
    losses, slopes = outcome(nopad.rnnt_loss, (logits, targets))
    slopes = slopes.reshape(6, -1)
    assert losses[1:3].tolist() == [math.inf] * 2
    assert not slopes[1:3].any()
    assert losses[3:5].isnan().all()
    assert slopes[3:5].isnan().any(1).all()
    np.nan_to_num(cells, copy=False, posinf=0, neginf=-1e3)
    cells[0, 0, 1, 1:] = 0  # a row of only -inf has no move
    expected = outcome(reference.rnnt_loss, (logits, targets))
    assert_close(
        (losses[::5], slopes[::5]), (expected[0][::5], expected[1].reshape(6, -1)[::5]), 1e-11
    )


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_nan_in_the_joiner_spoils_one_utterance_and_the_parameters(activation, rng):
    args = with_joiner(rng, [4, 3, 5])
    clean = outcome(nopad.transducer_loss, args, activation=activation)
    args[0][1][2, 0] = np.nan
    losses, d_encoded, _, d_weight, _ = outcome(nopad.transducer_loss, args, activation=activation)
    assert losses.isnan().tolist() == [False, True, False]
    assert d_encoded[4:7].isnan().any(1).all()
    assert d_weight.isnan().all()
    assert_same_bits((losses[::2], d_encoded[7:]), (clean[0][::2], clean[1][7:]))


def test_a_class_that_the_bias_forbids_makes_its_utterance_impossible(rng):
    encoded, predicted, _, weight, bias = with_joiner(rng, [4, 3], [1, 1])
    bias[2] = -np.inf
    batch = encoded, predicted, Ragged.from_list([[1], [2]])
    found = outcome(nopad.transducer_loss, (*batch, weight, bias))
    alone = outcome(reference.transducer_loss, (*(part[:1] for part in batch), weight, bias))
    assert found[0][1] == math.inf
    assert not torch.cat([found[1][4:], found[2][2:]]).any()
    assert_close([found[0][:1], found[1][:4], found[2][:2], *found[3:]], alone, 1e-12)


@pytest.mark.usefixtures("_either_form")
def test_a_finite_mask_that_every_path_meets_has_no_gradient(rng):
    logits, targets = with_logits(rng, [3], [2], 4)
    logits.values[:, 1:] = -1e30
    with pytest.raises(ValueError, match="every path of sequence 0 meets a score near -2e"):
        outcome(nopad.rnnt_loss, (logits, targets))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_finite_mask_is_minus_infinity_or_an_error(dtype, rng):
    logits, targets = with_logits(rng, [12], [5], 4)

    def masked(where, value):
        return logits.with_values(np.where(where, value, logits.values).astype(dtype)), targets

    avoidable = rng.random(logits.values.shape) < [0, 0.3, 0.3, 0.3]
    expected = outcome(nopad.rnnt_loss, masked(avoidable, -np.inf), dtype)
    assert expected[0].isfinite()
    for value in (-1e9, -1e30, np.finfo(dtype).min):
        assert_close(outcome(nopad.rnnt_loss, masked(avoidable, value), dtype), expected, 1e-12)
    labels = masked(np.arange(4) > 0, -1e30)
    np.testing.assert_allclose(nopad.rnnt_loss(*labels), 5e30, rtol=1e-6)
    with pytest.raises(ValueError, match="every path of sequence 0 meets a score near -5e"):
        outcome(nopad.rnnt_loss, labels, dtype)


@pytest.mark.usefixtures("_either_form")
def test_probabilities_are_refused_and_their_logarithms_are_not(rng):
    logits, targets = as_torch(with_logits(rng, [3, 0, 4]), "float64")
    expected = nopad.rnnt_loss(logits, targets)
    assert_close(nopad.rnnt_loss(logits.log_softmax(-1), targets), expected, 1e-12)
    mixed = torch.cat([logits.values[:6], logits.values[6:].softmax(1)])
    with pytest.raises(ValueError, match="sequence 2 of logits holds probabilities"):
        nopad.rnnt_loss(logits.with_values(mixed), targets)


def test_leaving_out_cells_changes_the_gradient_by_no_more_than_rounding(rng, monkeypatch):
    args = list(with_joiner(rng, [120], [40]))
    args[3] *= 5
    seen = []
    monkeypatch.setattr(
        operators.gradients, "backward", lambda *given: seen.append(given[2].copy())
    )
    outcome(nopad.transducer_loss, args, "float32")
    assert (seen[0][tape.BLANK] + seen[0][tape.LABEL] < tape.least_share(4)).mean() > 0.5
    monkeypatch.undo()
    found = outcome(nopad.transducer_loss, args, "float32")
    monkeypatch.setattr(operators, "least_share", lambda _: 0.0)
    for ours, whole in zip(found, outcome(nopad.transducer_loss, args, "float32"), strict=True):
        assert (ours - whole).abs().max() <= 1e-6 * whole.abs().max()


def test_neither_threads_nor_companions_change_a_bit(loss, rng, use_threads):
    args = loss.sample(rng, [5, 150, 0, 90, 33], [9, 40, 0, 25, 2])
    use_threads(1)
    whole = outcome(loss.call, args, "float32")
    for count in (2, 7):
        use_threads(count)
        assert_same_bits(outcome(loss.call, args, "float32"), whole)
    alone = [part[3:4] if isinstance(part, Ragged) else part for part in args]
    losses, slopes, *_ = outcome(loss.call, alone, "float32")
    assert_same_bits((losses, slopes), (whole[0][3:4], args[0].with_values(whole[1])[3:4].values))
    assert_same_bits(loss.call(*as_numpy(args, "float32")), whole[0])


def test_rounds_of_slots_change_no_bit(rng, use_threads):
    """With so large a weight, there are fewer slots than pieces."""
    args, found = with_joiner(rng, [2, 1, 3, 2, 1, 2, 4], classes=1100, width=500), []
    for count in (1, 2, 3):
        use_threads(count)
        found.append(outcome(nopad.transducer_loss, args, "float32"))
    assert_same_bits(found[1:], found[:1] * 2)


def test_a_frozen_weight_leaves_the_other_gradients_as_they_are(rng):
    args = with_joiner(rng, [9, 4])
    expected = outcome(nopad.transducer_loss, args)
    found = outcome(
        lambda *a: nopad.transducer_loss(*a[:3], torch.tensor(args[3]), a[3]), (*args[:3], args[4])
    )
    assert_same_bits(found, [*expected[:3], expected[4]])


def test_targets_that_change_before_backward_are_checked_again(loss, rng):
    args = as_torch(loss.sample(rng, [4, 2]), "float32")
    losses = loss.call(*args)
    args[1 if len(args) == 2 else 2].values.data[0] = 10**9
    with pytest.raises(IndexError, match="label 0 of sequence 0 is 1000000000"):
        losses.sum().backward()


def test_autocast_keeps_a_float32_loss(loss, rng):
    args = as_torch(loss.sample(rng, [4, 2]), "bfloat16")
    with torch.autocast("cpu"):
        losses = loss.call(*args)
    assert_same_bits(losses, loss.call(*as_torch(args, "float32")))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_one_compiled_graph_serves_every_batch(loss, fullgraph, rng):
    torch.compiler.reset()
    compiled = torch.compile(loss.call, fullgraph=fullgraph, dynamic=True, backend="aot_eager")
    for at, frames in enumerate([[9, 0, 14, 4], [6, 7, 8], [0, 11, 5, 30, 2, 2]]):
        args = as_torch(loss.sample(rng, frames, classes=17), "float32")
        with torch.compiler.set_stance("fail_on_recompile" if at > 1 else "default"):
            found, expected = compiled(*args), loss.call(*args)
        assert_same_bits((found, gradients(found, args)), (expected, gradients(expected, args)))
