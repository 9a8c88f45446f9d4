"""CRFs in plain float64: by recursion in torch, and by listing every path."""

import itertools
import math

import numpy as np
import torch


def _log_sum(scores, dim):
    """Unlike torch's, its gradient is 0 rather than NaN where every score is -inf."""
    dead = (scores == -math.inf).all(dim, keepdim=True)
    return scores.masked_fill(dead, 0).logsumexp(dim).masked_fill(dead.squeeze(dim), -math.inf)


def _forward(rows, transitions, start):
    """The log-sum of the paths that reach each row and tag, without that row's emission."""
    arriving = [start]
    for row in rows.unbind()[:-1]:
        arriving.append(_log_sum((arriving[-1] + row)[:, None] + transitions, 0))
    return torch.stack(arriving)


def _log_z(rows, transitions, start, end):
    return _log_sum(_forward(rows, transitions, start)[-1] + rows[-1] + end, 0)


def loss(emissions, tags, transitions, start, end, unknown_tag=None):
    losses = [emissions.values.new_zeros(0)]
    for rows, gold in zip(emissions.to_list(), tags.to_list(), strict=True):
        if not len(rows):
            losses.append(rows.new_zeros(1))
            continue
        fits = gold[:, None] == torch.arange(len(start))
        if unknown_tag is not None:
            fits |= gold[:, None] == unknown_tag
        fitting = _log_z(rows.masked_fill(~fits, -math.inf), transitions, start, end)
        if fitting == -math.inf:
            losses.append(rows.new_full((1,), math.inf))
        else:
            losses.append((_log_z(rows, transitions, start, end) - fitting)[None])
    return torch.cat(losses)


def marginals(emissions, transitions, start, end):
    parts = [emissions.values[:0]]
    for rows in filter(len, emissions.to_list()):
        after = _forward(rows.flip(0), transitions.T, end).flip(0)
        parts.append((_forward(rows, transitions, start) + rows + after).softmax(1))
    return emissions.with_values(torch.cat(parts))


def decode(emissions, transitions, start, end):
    tags = []
    for rows in filter(len, emissions.to_list()):
        best, sources = start + rows[0], []
        for row in rows[1:]:
            candidates = best[:, None] + transitions
            sources.append(candidates.argmax(0))
            best = candidates.amax(0) + row
        path = [int((best + end).argmax())]
        for source in reversed(sources):
            path.append(int(source[path[-1]]))
        tags += reversed(path)
    return emissions.with_values(torch.tensor(tags, dtype=torch.int64))


def log_probabilities(rows, transitions, start, end):
    """Every allowed path of one sequence, best first; among equals, lowest last tags first."""
    scores = {}
    for path in itertools.product(range(len(start)), repeat=len(rows)):
        moves = sum(transitions[move] for move in itertools.pairwise(path))
        score = start[path[0]] + rows[range(len(path)), path].sum() + moves + end[path[-1]]
        if score > -math.inf:
            scores[path] = score
    log_z = np.logaddexp.reduce(list(scores.values()))
    ranked = sorted(scores, key=lambda path: (-scores[path], path[::-1]))
    return {path: scores[path] - log_z for path in ranked}


def long_gradients(rows, tags, transitions, start, end):
    """The loss's gradients for one sequence, by forward-backward in NumPy's longest floats."""
    rows, transitions, start, end = (
        np.asarray(array, np.longdouble) for array in (rows, transitions, start, end)
    )
    before, after = np.empty_like(rows), np.empty_like(rows)
    before[0], after[-1] = start + rows[0], end
    for step in range(1, len(rows)):
        before[step] = np.logaddexp.reduce(before[step - 1, :, None] + transitions) + rows[step]
        after[-step - 1] = np.logaddexp.reduce(transitions + after[-step] + rows[-step], axis=1)
    log_z = np.logaddexp.reduce(before[-1] + end)
    gold = np.eye(len(start))[tags]
    d_rows = np.exp(before + after - log_z) - gold
    pairs = before[:-1, :, None] + transitions + (rows + after)[1:, None]
    d_transitions = np.exp(pairs - log_z).sum(0) - gold[:-1].T @ gold[1:]
    return [array.astype(np.float64) for array in (d_rows, d_transitions, d_rows[0], d_rows[-1])]
