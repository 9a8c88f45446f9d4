import numpy as np
import pytest
import torch
import torch._dynamo.testing
import torch.nn.functional as F
from scipy.special import logsumexp

import nopad
from nopad import Ragged
from nopad.tensors.ragged import trusted
from tests.ops.ctc import reference
from tests.ops.ctc.entries import labelled, random_labels, random_logits
from tests.table import as_torch, assert_close, assert_same_bits


def loss_and_gradient(logits, labels, dtype="float64", function=nopad.ctc_loss, **options):
    logits = as_torch(logits, dtype)
    losses = function(logits, labels, **options)
    (gradient,) = torch.autograd.grad(losses, logits.values, torch.ones_like(losses))
    return losses.detach(), logits.with_values(gradient)


@pytest.mark.parametrize("blank", range(3))
@pytest.mark.parametrize("frames", range(6))
def test_equals_enumeration(frames, blank, rng):
    scores = rng.normal(size=(frames, 3))
    scores[rng.random(scores.shape) < 0.15] = -np.inf
    paths = reference.every_path(scores, blank)
    logits, labels = Ragged.from_list([scores] * len(paths)), Ragged.from_list(paths)
    losses, gradient = loss_and_gradient(logits, labels, blank=blank, normalize=False)
    for i, spelling in enumerate(paths.values()):
        total, expected = logsumexp([score for score, _ in spelling]), np.zeros_like(scores)
        for score, path in spelling if total > -np.inf else []:
            expected[range(frames), list(path)] -= np.exp(score - total)
        assert_close([losses[i], gradient[i]], [np.array(-total), expected], 1e-12)


def test_every_tight_fit_across_vector_edges(rng):
    sizes = [size for size in range(36) for _ in range(4)]
    labels = random_labels(rng, sizes, 5)
    needed = [len(row) + np.count_nonzero(np.diff(row) == 0) for row in labels]
    logits = random_logits(rng, np.maximum(0, needed + np.tile([-1, 0, 1, 9], 36)), 5)
    expected = loss_and_gradient(logits, labels, function=reference.ctc_loss)
    assert_close(loss_and_gradient(logits, labels), expected, 1e-11)


@pytest.mark.parametrize(("scale", "holes"), [(1, False), (1, True), (1000, False), (1000, True)])
def test_float32_is_exact_on_long_sequences(scale, holes, rng):
    scores = rng.uniform(-scale, scale, (20_000, 8)).astype(np.float32)
    scores[:, 1:][rng.random((20_000, 7)) < 0.2 * holes] = -np.inf
    logits, labels = Ragged.from_list([scores]), random_labels(rng, [100], 8)
    expected = loss_and_gradient(logits, labels, function=reference.ctc_loss)
    assert expected[0].isfinite().all()
    assert_close(loss_and_gradient(logits, labels, "float32"), expected, 1e-5)


def test_confident_frames_keep_their_small_loss():
    logits = Ragged.from_list([np.tile(np.float32([18] + [0] * 31), (5000, 1))])
    loss = nopad.ctc_loss(logits, Ragged.from_list([[]]))
    np.testing.assert_allclose(loss, 5000 * np.log1p(31 * np.exp(-18.0)), rtol=1e-5)


@pytest.mark.parametrize("classes", [2, 8, 33, 1500])
def test_agrees_with_torch(classes, rng):
    frames, sizes = [70, 9, 131], [30, 0, 41]
    logits, labels = random_logits(rng, frames, classes), random_labels(rng, sizes, classes)

    def theirs(logits, labels):
        log_probs = logits.to_padded().transpose(0, 1).log_softmax(-1)
        return F.ctc_loss(log_probs, torch.tensor(labels.values), frames, sizes, reduction="none")

    expected = loss_and_gradient(logits, labels, function=theirs)
    assert_close(loss_and_gradient(logits, labels), expected, 1e-10)
    assert_close(loss_and_gradient(logits, labels, "float32"), expected, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("normalize", [True, False])
def test_huge_scores(dtype, normalize, rng):
    def masked(label, value):
        scores = np.random.default_rng(0).normal(size=(40, 4))
        scores[label] = value
        logits, labels = Ragged.from_list([scores]), Ragged.from_list([[1, 2, 2]])
        return loss_and_gradient(logits, labels, dtype, normalize=normalize)

    avoidable = rng.random((40, 4)) < [0, 0.4, 0.4, 0.4]
    for value in (-1e9, -1e30, np.finfo(dtype).min):
        assert_close(masked(avoidable, value), masked(avoidable, -np.inf), 1e-12)
    with pytest.raises(ValueError, match="every path of sequence 0 meets a score near -1e"):
        masked(np.s_[:, 1], -1e30)
    logits = Ragged.from_list([np.array([[0, -1e30, 0]] * 4, dtype)])
    loss = nopad.ctc_loss(logits, Ragged.from_list([[1]]), normalize=normalize)
    np.testing.assert_allclose(loss, 1e30, rtol=1e-6)  # which needs no gradient


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_labels_that_cannot_fit(zero_infinity, rng):
    logits = random_logits(rng, [2, 6, 0, 3])
    logits[3][1] = -np.inf
    labels = Ragged.from_list([[1, 1], [1, 2], [3], []])
    losses, gradient = loss_and_gradient(logits, labels, zero_infinity=zero_infinity)
    assert losses[[0, 2, 3]].tolist() == [0 if zero_infinity else np.inf] * 3
    assert not gradient[[0, 2, 3]].values.any()
    assert_same_bits((losses[1:2], gradient[1:2]), loss_and_gradient(logits[1:2], labels[1:2]))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_stays_in_its_sequence(poison, normalize, rng):
    logits, labels = labelled(rng, [40, 50, 30])
    clean = loss_and_gradient(logits, labels, normalize=normalize)
    logits[1][7, 0] = poison
    losses, gradient = loss_and_gradient(logits, labels, normalize=normalize, zero_infinity=True)
    assert losses[1].isnan()
    assert gradient[1].isnan().all()
    assert_same_bits((losses[::2], gradient[::2]), (clean[0][::2], clean[1][::2]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_checkpoints_and_companions_change_no_bit(dtype, rng, treat_as_long):
    logits, labels = labelled(rng, [200, 0, 77, 1, 130, 20, 64, 199])
    losses, gradient = loss_and_gradient(logits, labels, dtype)
    alone = loss_and_gradient(logits[2:3], labels[2:3], dtype)
    assert_same_bits(alone, (losses[2:3], gradient[2:3]))
    treat_as_long()
    assert_same_bits(loss_and_gradient(logits, labels, dtype), (losses, gradient))
    assert_same_bits(
        nopad.ctc_loss(logits.with_values(logits.values.astype(dtype)), labels), losses
    )


def test_backward_twice(rng):
    logits, labels = as_torch(labelled(rng, [9, 30]), "float32")
    loss = 3 * nopad.ctc_loss(logits, labels).sum()
    assert_same_bits(*(torch.autograd.grad(loss, logits.values, retain_graph=True) for _ in "12"))


def test_labels_overwritten_before_backward_are_checked(rng):
    logits, labels = labelled(rng, [9, 30])
    loss = nopad.ctc_loss(as_torch(logits, "float32"), labels).sum()
    labels.values[-1] = 10**9
    with pytest.raises(IndexError, match="sequence 1"):
        loss.backward()


@pytest.mark.parametrize("offsets", [[0, 9, 8], [0, 4, 9]])
@pytest.mark.parametrize("broken", range(2))
def test_offsets_are_checked_inside_the_operator(offsets, broken, rng):
    args = [random_logits(rng, [4, 4]), random_labels(rng, [4, 4])]
    args[broken] = trusted(args[broken].values, [np.array(offsets)])
    with pytest.raises(ValueError, match=r"ctc_loss: .*offsets.*sequence 1"):
        nopad.ctc_loss(*as_torch(args, "float32"))


def test_compiles_without_a_graph_per_batch(rng):
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(nopad.ctc_loss, backend=counter, fullgraph=True, dynamic=True)
    for _ in range(12):
        logits, labels = labelled(rng, rng.integers(4, 14, rng.integers(2, 6)))
        labels = as_torch(labels, "float32")
        got = loss_and_gradient(logits, labels, "float32", compiled)
        assert_same_bits(got, loss_and_gradient(logits, labels, "float32"))
    assert counter.frame_count <= 2


@pytest.mark.parametrize("classes", [5, 70, 1500])
def test_sharing_one_sequences_softmax_among_threads_changes_no_bit(classes, rng, use_threads):
    batch = random_logits(rng, [300, 2], classes), random_labels(rng, [40, 1], classes)
    use_threads(1)
    expected = loss_and_gradient(*batch, "float32")
    use_threads(3)
    assert_same_bits(loss_and_gradient(*batch, "float32"), expected)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_probabilities_are_refused_in_any_sequence(kind, normalize):
    chances, labels = np.array([[0.98, 0.01, 0.01]] * 6), Ragged.from_list([[1], [], [2]])
    logits = Ragged.from_list([kind(np.log(chances)), kind(chances[:0]), kind(chances)])
    with pytest.raises(ValueError, match="sequence 2 of logits holds probabilities"):
        nopad.ctc_loss(logits, labels, normalize=normalize)
    small = Ragged.from_list([kind(chances / 2)] * 3)  # in [0, 1], yet they are scores
    assert np.isfinite(np.asarray(nopad.ctc_loss(small, labels, normalize=normalize))).all()
