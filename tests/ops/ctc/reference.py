"""CTC written plainly in float64: by enumeration, and by the textbook recursions."""

import itertools
from collections import defaultdict

import numpy as np
import torch

from nopad import Ragged


def spell(path, blank=0):
    return tuple(int(label) for label, _ in itertools.groupby(path) if label != blank)


def log_softmax(logits):
    return torch.as_tensor(logits, dtype=torch.float64).log_softmax(-1).numpy()


def every_path(scores, blank=0):
    """Map each labelling to the `(score, path)` of all the paths that spell it."""
    paths = defaultdict(list)
    for path in itertools.product(range(scores.shape[1]), repeat=len(scores)):
        paths[spell(path, blank)].append((sum(scores[t, c] for t, c in enumerate(path)), path))
    return paths


def _states(labels, blank):
    """The class of each state, and the penalty for reaching it by skipping a state."""
    classes = np.full(2 * len(labels) + 1, blank)
    classes[1::2] = labels
    skip = np.full(len(classes), -np.inf)
    skip[2:][classes[2:] != classes[:-2]] = 0
    return classes, skip


def _arriving(scores, labels, blank, combine):
    """Row t scores the ways into each state at frame t; an extra row leaves the last frame."""
    classes, skip = _states(labels, blank)
    rows = np.full((len(scores) + 1, len(classes)), -np.inf)
    rows[0, :2] = 0
    for t, frame in enumerate(scores):
        left = np.concatenate([[-np.inf, -np.inf], rows[t] + frame[classes]])
        rows[t + 1] = combine(combine(left[2:], left[1:-1]), left[:-2] + skip)
    return rows


def loss_and_gradient(scores, labels, blank=0):
    """For scores taken as they are."""
    alpha = _arriving(scores, labels, blank, np.logaddexp)
    total, gradient = alpha[-1, -1], np.zeros_like(scores)
    if total > -np.inf:
        beta = _arriving(scores[::-1], labels[::-1], blank, np.logaddexp)[:-1][::-1, ::-1]
        classes, _ = _states(labels, blank)
        shares = np.exp(alpha[:-1] + scores[:, classes] + beta - total)
        gradient -= shares @ np.eye(scores.shape[1])[classes]
    return -total, gradient


def ctc_loss(logits, labels, blank=0, normalize=True):
    """Differentiable to first order: each loss carries the gradient found above."""
    losses = [logits.values.new_zeros(0)]
    for scores, tokens in zip(logits, labels, strict=True):
        scores = scores.log_softmax(-1) if normalize else scores
        loss, gradient = loss_and_gradient(scores.detach().numpy(), np.asarray(tokens), blank)
        linear = (scores.nan_to_num(neginf=0) * torch.from_numpy(gradient)).sum()
        losses.append((linear - linear.detach() + loss)[None])
    return torch.cat(losses)


def short_ctc_loss(logits, labels, blank=0, normalize=True):
    """Differentiable to any order. In probabilities, which a long sequence underflows."""
    losses = [logits.values.new_zeros(0)]
    for scores, tokens in zip(logits, labels, strict=True):
        classes, skip = _states(np.asarray(tokens), blank)
        size = len(classes)
        moves = torch.from_numpy(
            np.eye(size) + np.eye(size, k=1) + np.eye(size, k=2) * np.exp(skip)
        )
        arriving = (torch.arange(size) < 2).double()
        for frame in scores.softmax(-1) if normalize else scores.exp():
            arriving = (arriving * frame[classes]) @ moves
        losses.append(-arriving[-1:].log())
    return torch.cat(losses)


def greedy_decode(logits, blank=0):
    spelled = [spell(scores.argmax(-1).tolist(), blank) for scores in logits]
    labels = np.array([label for labels in spelled for label in labels], np.int64)
    return Ragged.from_lengths(labels, [len(labels) for labels in spelled])


def ctc_align(logits, labels, blank=0):
    """Return the path, scores, spans and confidences. There must be no ties."""
    path, totals, spans, confidences = [], [], [], []
    for scores, tokens in zip(logits, labels, strict=True):
        scores, tokens = log_softmax(scores.detach()), np.asarray(tokens)
        classes, _ = _states(tokens, blank)
        alpha = _arriving(scores, tokens, blank, np.maximum)
        beta = _arriving(scores[::-1], tokens[::-1], blank, np.maximum)[:-1][::-1, ::-1]
        states = (alpha[:-1] + scores[:, classes] + beta).argmax(-1)
        path += classes[states].tolist()
        totals.append(alpha[-1, -1])
        for i, label in enumerate(tokens):
            frames = np.flatnonzero(states == 2 * i + 1)
            spans.append([frames[0], frames[-1] + 1])
            confidences.append(np.exp(scores[frames, label]).mean())
    return (
        logits.with_values(np.array(path, np.int64)),
        np.array(totals),
        labels.with_values(np.array(spans, np.int64).reshape(-1, 2)),
        labels.with_values(np.array(confidences)),
    )
