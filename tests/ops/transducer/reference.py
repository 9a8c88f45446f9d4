"""The transducer loss in float64: by listing every path, and where those are too many, by rows."""

import itertools
import math

import torch

_MOST_PATHS = 5000


def _moves(logits, labels, blank):
    """From `(frames, prefixes, classes)`, the log-probabilities of the blanks and the labels."""
    scores = logits.log_softmax(2)
    return scores[:, :, blank], scores[:, torch.arange(len(labels)), labels]


def by_enumeration(logits, labels, blank=0):
    """A path is the frame at which each label is given."""
    frames, size = len(logits), len(labels)
    if frames == 0:
        return logits.sum() + (math.inf if size else 0)
    blanks, emits = _moves(logits, labels, blank)
    paths = list(itertools.combinations_with_replacement(range(frames), size))
    times = torch.tensor(paths, dtype=torch.int64).reshape(len(paths), size)
    given = (times[:, None, :] <= torch.arange(frames)[:, None]).sum(2)  # by each frame's end
    scores = emits[times, torch.arange(size)].sum(1) + blanks[torch.arange(frames), given].sum(1)
    return -scores.logsumexp(0)


def by_rows(logits, labels, blank=0):
    """For finite logits, one prefix after another. The tests hold it to the enumeration."""
    blanks, emits = _moves(logits, labels, blank)
    waits = torch.cat([blanks.new_zeros(1, blanks.shape[1]), blanks.cumsum(0)[:-1]]).unbind(1)
    reached = waits[0]
    for wait, emit in zip(waits[1:], emits.unbind(1), strict=True):
        reached = wait + (reached + emit - wait).logcumsumexp(0)
    return -(reached[-1] + blanks[-1, -1])


def by_cells(logits, labels, blank=0):
    """Slower than `by_rows`, but its second derivatives are sound."""
    blanks, emits = _moves(logits, labels, blank)
    reached = {(0, 0): 0}
    for t, u in itertools.product(*map(range, blanks.shape)):
        ways = [reached[t - 1, u] + blanks[t - 1, u]] if t else []
        ways += [reached[t, u - 1] + emits[t, u - 1]] if u else []
        reached[t, u] = torch.stack(ways).logsumexp(0) if ways else 0
    return -(reached[t, u] + blanks[t, u])


def _losses(grids, targets, blank, for_many):
    losses = [torch.zeros(0, dtype=torch.float64)]
    for logits, labels in zip(grids, targets.to_list(), strict=True):
        is_few = (
            not len(logits) or math.comb(len(logits) - 1 + len(labels), len(labels)) <= _MOST_PATHS
        )
        losses.append((by_enumeration if is_few else for_many)(logits, labels, blank)[None])
    return torch.cat(losses)


def rnnt_loss(logits, targets, blank=0, for_many=by_rows):
    shapes = list(zip(logits.lod[-2].diff().tolist(), (targets.lengths + 1).tolist(), strict=True))
    parts = (
        logits.values.split([frames * prefixes for frames, prefixes in shapes]) if shapes else []
    )
    grids = [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]
    return _losses(grids, targets, blank, for_many)


def transducer_loss(
    encoded, predicted, targets, weight, bias=None, blank=0, activation="tanh", for_many=by_rows
):
    grids = [
        getattr(torch, activation)(frames[:, None] + prefixes) @ weight.T
        + (0 if bias is None else bias)
        for frames, prefixes in zip(encoded.to_list(), predicted.to_list(), strict=True)
    ]
    return _losses(grids, targets, blank, for_many)
