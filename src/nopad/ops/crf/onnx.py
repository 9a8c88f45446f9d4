"""Viterbi's search and the marginals in ONNX: a loop over the steps each way, in float64."""

from collections.abc import Callable

import numpy as np

from nopad.torch_bridge.export.graph import Graph, Value
from nopad.torch_bridge.export.padding import Padding


def decode(
    g: Graph, emissions: Value, transitions: Value, start: Value, end: Value, offsets: Value
) -> Value:
    padding = Padding(g, offsets, g.size(emissions))
    scores, moves = _step_scores(g, padding, emissions, start, end), g.cast(transitions, "float64")
    best = _sweep(g, padding, scores, moves, lambda g, paths: g.reduce("ReduceMax", paths, 1))
    best, into = g.Add(best, scores), g.Transpose(moves, perm=[1, 0])
    last_steps = g.Sub(padding.lengths, 1)

    def step_back(g: Graph, index: Value, later: Value) -> list[Value]:
        step = g.Sub(g.Sub(padding.steps, 1), index)
        goes_on = g.Unsqueeze(g.Less(step, last_steps), [1])
        here = g.Gather(best, step)
        paths = g.Where(goes_on, g.Add(here, g.Gather(into, later)), here)
        return [g.ArgMax(paths, axis=1, keepdims=0)] * 2

    _, tags = g.loop(padding.steps, [g.Mul(padding.lengths, 0)], step_back)
    tags = g.Add(_flipped(g, tags), _check_paths(g, padding, g.reduce("ReduceMax", best, 2)))
    return padding.unpad(tags)


def marginals(
    g: Graph, emissions: Value, transitions: Value, start: Value, end: Value, offsets: Value
) -> Value:
    padding = Padding(g, offsets, g.size(emissions))
    scores, moves = _step_scores(g, padding, emissions, start, end), g.cast(transitions, "float64")
    before = _sweep(g, padding, scores, moves, _log_sum_exp)
    after = _sweep(g, padding, scores, g.Transpose(moves, perm=[1, 0]), _log_sum_exp, True)
    through = g.Add(g.Add(before, scores), after)
    log_z = _log_sum_exp(g, through, 2)
    log_z = g.Add(log_z, g.cast(_check_paths(g, padding, log_z), "float64"))
    found = g.Exp(g.Sub(through, g.Unsqueeze(log_z, [2])))
    return padding.unpad(g.cast(found, g.dtype(emissions)))


def _step_scores(g: Graph, padding: Padding, emissions: Value, start: Value, end: Value) -> Value:
    """The padded emissions, with `start` and `end` added to the steps that they score."""
    scores = g.cast(padding.pad(emissions), "float64")
    steps = g.Reshape(g.Range(0, padding.steps, 1), [-1, 1, 1])
    for step, extra in (0, start), (g.Unsqueeze(g.Sub(padding.lengths, 1), [1]), end):
        scores = g.Where(g.Equal(steps, step), g.Add(scores, g.cast(extra, "float64")), scores)
    return scores


def _sweep(
    g: Graph,
    padding: Padding,
    scores: Value,
    moves: Value,
    join: Callable[[Graph, Value], Value],
    backwards: bool = False,
) -> Value:
    """For each step and tag, the score of the paths that arrive there, less the step's own."""
    zeros = g.Expand(np.array(0.0), g.part(g.Shape(scores), 1))

    def advance(g: Graph, index: Value, arriving: Value) -> list[Value]:
        step = g.Sub(g.Sub(padding.steps, 1), index) if backwards else index
        leaving = g.Unsqueeze(g.Add(arriving, g.Gather(scores, step)), [2])
        live = g.Unsqueeze(g.Gather(padding.live, step), [1])
        return [g.Where(live, join(g, g.Add(leaving, moves)), arriving), arriving]

    _, found = g.loop(padding.steps, [zeros], advance)
    return _flipped(g, found) if backwards else found


def _log_sum_exp(g: Graph, x: Value, axis: int = 1) -> Value:
    # A finite shift, so that a sum of nothing but -inf is -inf.
    top = g.Max(g.reduce("ReduceMax", x, axis), np.array(np.finfo(np.float64).min))
    total = g.reduce("ReduceSum", g.Exp(g.Sub(x, g.Unsqueeze(top, [axis]))), axis)
    return g.Add(g.Log(total), top)


def _check_paths(g: Graph, padding: Padding, totals: Value) -> Value:
    blocked = g.And(padding.live, g.Equal(totals, np.array(-np.inf)))
    return g.zero_unless(blocked, "a sequence has no allowed path")


def _flipped(g: Graph, x: Value) -> Value:
    return g.Slice(x, [-1], [-(2**62)], [0], [-1])
