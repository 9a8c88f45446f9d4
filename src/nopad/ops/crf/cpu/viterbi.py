"""The best path, and the next best ones.

The forward pass keeps only maxima, which vectorises. Each argmax is found on the way back, for
just the one tag that needs it.
"""

import math
from typing import Any, NamedTuple

from nopad.cpu.compiler.tracing import Variable, loop, traced, when
from nopad.cpu.jit import inline, routine, subroutine
from nopad.cpu.runtime.call import Call, allocate
from nopad.cpu.runtime.scheduler import Task, poll
from nopad.cpu.simd import any_lane, first_lane, load, max_lanes, maximum, splat, store
from nopad.ops.crf.cpu.chain import LANES, Batch, Chain, add_emissions, transposed
from nopad.ops.crf.cpu.sweep import step_nanoseconds
from nopad.tensors.arrays import HostArray

_STRIP = 8 * LANES  # two arithmetic units with a latency of 4 need 8 maxima in flight


class Search(NamedTuple):
    chain: Chain
    moves_into: HostArray  # a row for each target tag
    emissions: HostArray
    table: HostArray  # (rows, width), of which each task may use those of its sequences


class Offers(NamedTuple):
    """For each path that has been found, the next detour from it.

    Each path but the first is a detour from a better one: it keeps that path's tags after some
    step, takes another tag at that step, and the best way to it. So each arises once. A path
    offers only its cheapest unused detour, so the next path is the best of these offers.
    """

    free_steps: HostArray  # a detour must leave at a step below this
    detours: HostArray  # `step * tags + tag`
    regrets: HostArray  # the score that it gives up


@inline
def plan_search(call: Call, chain: Chain, batch: Batch) -> Search:
    table = allocate(call, (len(batch.emissions), len(chain.shift)), chain.shift)
    return Search(chain, transposed(call, chain.moves), batch.emissions, table)


@traced
def _max_plus(chain: Any, vector: Any, out: Any, column: Any) -> None:
    """`out[j] = max(vector[i] + moves[i, j])`, passing over NaN, for one strip of columns."""
    left = out.size - column
    for span in range(LANES, _STRIP + 1, LANES):
        with when(left >= span if span == _STRIP else left == span):
            tops = {at: Variable(splat(-math.inf, out)) for at in range(0, span, LANES)}
            with loop(chain.size) as source:
                score, moves = splat(vector[source], out), chain.moves[source, column:]
                for at, top in tops.items():
                    top.value = maximum(score + load(moves, at), top.value)
            for at, top in tops.items():
                store(out, column + at, top.value)


@routine
def best_path(
    task: Task, search: Search, first: int, best: HostArray, path: HostArray, score: HostArray
) -> None:
    """Fill `path` and `score[0]`, for the sequence that starts at row `first`.

    It leaves the score of the best way to each tag in `best[step, tag]`.
    """
    chain, last, peak = search.chain, len(path) - 1, 0.0
    for step in range(len(path)):
        poll(task, step_nanoseconds(chain.size))
        for column in range(0, best.shape[1] if step else 0, _STRIP):
            _max_plus(chain, best[step - 1], best[step], column)
        base = best[step] if step else chain.start
        peak = add_emissions(chain, search.emissions[first + step], step == last, base, best[step])
    score[0] = peak
    if len(path):
        path[last] = 0
        for tag in range(chain.size - 1, -1, -1):
            if best[last, tag] == peak:
                path[last] = tag
        _trace_back(chain.size, search.moves_into, best, last, path)


@routine
def _trace_back(
    size: int, moves_into: HostArray, best: HostArray, known: int, path: HostArray
) -> None:
    """Fill the steps of `path` before step `known`."""
    for step in range(known - 1, -1, -1):
        scores, moves = best[step], moves_into[path[step + 1]]
        peaks = splat(-math.inf, best)
        for tag in range(0, size, LANES):
            peaks = maximum(load(scores, tag) + load(moves, tag), peaks)
        peak, chosen = max_lanes(peaks), 0
        for tag in range(0, size, LANES):
            is_peak = load(scores, tag) + load(moves, tag) == peak
            if any_lane(is_peak):
                chosen = tag + first_lane(is_peak)
                break
        path[step] = chosen if chosen < size else 0  # NaN can leave only padding to choose


@inline
def rank_paths(
    task: Task, search: Search, first: int, best: HostArray, offers: Offers, out: Any
) -> int:
    """After `best_path`, find a sequence's next paths and scores, and count them all."""
    size, moves_into, (free_steps, detours, regrets) = search.chain.size, search.moves_into, offers
    paths, scores = out
    scores[1:] = -math.inf
    if scores[0] == -math.inf:
        return 0
    last, free_steps[0] = first + len(best), len(best)
    path = paths[0, first:last]
    for rank in range(1, len(scores)):
        poll(task, 3 * best.size + rank)
        regrets[rank - 1], detours[rank - 1] = _next_detour(
            size, moves_into, best, path, free_steps[rank - 1], -math.inf, 0
        )
        parent = 0
        for other in range(rank):
            if scores[other] - regrets[other] > scores[rank]:
                parent, scores[rank] = other, scores[other] - regrets[other]
        if scores[rank] == -math.inf:
            return rank
        path, followed = paths[rank, first:last], paths[parent, first:last]
        step, tag = divmod(detours[parent], size)
        free_steps[rank], path[step] = step, tag
        for later in range(step + 1, len(path)):
            path[later] = followed[later]
        _trace_back(size, moves_into, best, step, path)
        regrets[parent], detours[parent] = _next_detour(
            size, moves_into, best, followed, free_steps[parent], regrets[parent], detours[parent]
        )
    return len(scores)


@subroutine
def _next_detour(
    size: int,
    moves_into: HostArray,
    best: HostArray,
    path: HostArray,
    free_steps: int,
    used_regret: float,
    used: int,
) -> tuple[float, int]:
    """The detour that follows the one used, in order of regret and then of number."""
    least, chosen = math.inf, 0
    for step in range(free_steps):
        is_last = step == len(path) - 1
        moves = moves_into[0 if is_last else path[step + 1]]
        kept = best[step, path[step]] + (0.0 if is_last else moves[path[step]])
        for tag in range(size):
            regret = kept - (best[step, tag] + (0.0 if is_last else moves[tag]))
            if regret < least and tag != path[step]:
                detour = step * size + tag
                if regret > used_regret or (regret == used_regret and detour > used):
                    least, chosen = regret, detour
    return least, chosen
